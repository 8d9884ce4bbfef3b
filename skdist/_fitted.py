"""What the estimators that keep reference rows share: checks, the kept rows and the pickle."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from skdist._backends.cpu import fast_path
from skdist._backends.dispatch import select_engine
from skdist._core.problem import Problem
from skdist._core.references import PreparedReferences
from skdist._core.results import as_graph
from skdist._core.validation import as_operand_for, make_problem
from skdist._inputs.arrays import is_frame
from skdist._inputs.convert import check_finite
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import on_host
from skdist._inputs.operand import ObjectOperand, Operand
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._metrics.spec import Params
from skdist._ops.entry import make_call
from skdist._utils.memory import snapshot
from skdist._utils.options import FLOAT64

_FORMAT, _FORMAT_KEY = 1, "_skdist_format"


def _check_values_before_width(operand: Operand, metric: Any, n_fit: int) -> None:
    """In a precomputed matrix with both faults, scikit-learn expects to hear of NaN first."""
    if find_spec(metric) is PRECOMPUTED and operand.n_features != n_fit:
        check_finite(operand, FLOAT64, allow_nan=False, n_jobs=1)


def lists_as_graph(values: Any, indices: Any, n_columns: int) -> Any:
    """The graph of neighbours that are given as two arrays of shape (queries, k)."""
    values, indices = on_host(values), on_host(indices)
    starts = np.arange(len(values) + 1) * values.shape[1]
    return as_graph(values.ravel(), indices.ravel(), starts, n_columns)


class FittedRows(BaseEstimator):
    """A subclass has the parameters ``metric``, ``p``, ``metric_params`` and ``dtype``."""

    metric: Any
    p: Any
    metric_params: Params | None
    dtype: Any
    _is_eager = False

    def _given_params(self) -> Params:
        if self.metric_params is not None and not isinstance(self.metric_params, Mapping):
            raise TypeError(f"metric_params must be a dict or None, got {self.metric_params!r}.")
        params = dict(self.metric_params or {})
        if find_spec(self.metric).name == "minkowski":
            params.setdefault("p", self.p)
        return params

    def _as_operand(self, X: Any, metric: Any, name: str = "X") -> Operand:
        advice = "pairwise_distances, kneighbors and radius_neighbors work on Dask arrays."
        refuse_dask(type(self).__name__, advice, X=X)
        return as_operand_for(find_spec(metric), X, name)

    def _check_features(self, X: Any, operand: Operand | None, reset: bool) -> None:
        if not isinstance(operand, ObjectOperand):
            if operand is not None and operand.columns is None:
                X = np.broadcast_to(0, operand.shape)
            validate_data(self, X, reset=reset, skip_check_array=True)
        elif reset:
            for name in ("n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)

    def _among_rows(self, X: Any, options: tuple[Any, ...]) -> Problem:
        """Check the rows to fit, and give the problem of their distances to each other."""
        params, operand = self._given_params(), self._as_operand(X, self.metric)
        _check_values_before_width(operand, self.metric, operand.n_rows)
        problem = make_problem(make_call(self.metric, params, options), operand)
        _ = select_engine(problem), problem.binding.metric
        return problem

    def _keep(self, X: Any, problem: Problem) -> Params:
        """Keep a copy of the rows, and return one of the parameters, learned ones included."""
        operand, references = problem.x, problem.x.copy_of_data()
        # Nothing is set before all has gone well, so that a failed refit leaves the old fit whole.
        self._check_features(X, operand, reset=True)
        self._references, self.n_samples_fit_ = references, operand.n_rows
        # The parameters mean something only to this metric, whatever set_params does later.
        self._metric, self._columns = self.metric, operand.columns
        self._prepare()
        return {name: snapshot(value) for name, value in problem.fitted_params.items()}

    def _kept_operand(self, data: Any) -> Operand:
        operand = self._as_operand(data, self._metric, "Y")
        operand.columns = self._columns  # scikit-learn checks only names that are strings.
        return operand

    def _prepare(self) -> None:
        self._prepared = PreparedReferences(self._kept_operand(self._references), self._is_eager)

    def _queries(self, X: Any) -> Operand:
        # An error about the names is clearer than the one that they lead to. A lone column may
        # hold whole rows, so only its operand knows the features.
        is_named = is_frame(X) and len(X.columns) > 1
        if is_named:
            self._check_features(X, None, reset=False)
        queries = self._as_operand(X, self._metric)
        _check_values_before_width(queries, self._metric, self.n_samples_fit_)
        if not is_named:
            self._check_features(X, queries, reset=False)
        return queries

    def _problem(self, queries: Operand, params: Params, options: tuple[Any, ...]) -> Problem:
        return make_problem(make_call(self._metric, params, options), queries, self._prepared)

    def _nearest_at_once(
        self, X: Any, k: int, allowed: np.ndarray | None, params: Params, options: tuple[Any, ...]
    ) -> Any:
        """The neighbours of a few plain rows, or None if the general path must find them."""
        if "feature_names_in_" in self.__dict__ or self._columns:
            return None
        given = self._metric, params, options
        found = fast_path.nearest_fitted(X, self._prepared, k, allowed, *given)
        # The plain fast path would take a metric's centre from the appended rows too.
        if found is None and allowed is None and self._prepared.first is self._prepared.operand:
            return fast_path.nearest(X, self._references, k, False, *given)
        return found

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        try:
            spec = find_spec(self.metric)
        except (TypeError, ValueError):  # Tags are read before fit, which is where errors belong.
            return tags
        tags.input_tags.allow_nan = spec.allows_nan
        tags.input_tags.positive_only = spec.non_negative_input
        tags.input_tags.pairwise = spec is PRECOMPUTED
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), _FORMAT_KEY: _FORMAT}
        state.pop("_prepared", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if state.pop(_FORMAT_KEY) > _FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was saved by a newer skdist. Upgrade to load it."
            )
        super().__setstate__(state)
        if "_references" in state:
            self._prepare()
