"""The base class of the estimators that keep reference rows: checks, the rows and the pickle."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from skdist._backends.cpu import fast_path
from skdist._backends.dispatch import select_engine
from skdist._core.problem import Problem
from skdist._core.references import PreparedReferences
from skdist._core.requests import Request
from skdist._core.results import as_graph
from skdist._core.validation import as_operand_for, make_problem
from skdist._inputs.arrays import is_frame
from skdist._inputs.convert import check_finite
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import on_host
from skdist._inputs.labels import in_column_order
from skdist._inputs.operand import ObjectOperand, Operand
from skdist._inputs.types import Array, ArrayInput, SparseMatrix
from skdist._metrics import PRECOMPUTED, MetricArgument, find_spec
from skdist._metrics.parameters import as_floats
from skdist._metrics.spec import Params
from skdist._ops.entry import make_call
from skdist._ops.pytorch.tensors import as_constant
from skdist._utils.linalg import inverse
from skdist._utils.memory import snapshot
from skdist._utils.options import FLOAT64, OptionValues, RawOptions

if TYPE_CHECKING:
    from sklearn.utils import Tags

NEWEST_FORMAT = 2
"""The highest version of a pickled state that can be loaded.

Format 2 adds groups and removed rows. A state without either has format 1, so that earlier releases
can load it too.
"""
FORMAT_KEY = "_skdist_format"


def lists_as_graph(values: Array, indices: Array, n_columns: int) -> SparseMatrix:
    """Return the graph of neighbours that are given as two arrays of shape (n_queries, k).

    An index of ``n_columns`` is padding, and gives no edge.
    """
    values = on_host(values)
    indices = on_host(indices)
    n_queries, k = values.shape
    if indices[:, -1].max() < n_columns:
        return as_graph(values.ravel(), indices.ravel(), np.arange(n_queries + 1) * k, n_columns)
    is_edge = indices < n_columns
    starts = np.concatenate([[0], is_edge.sum(axis=1).cumsum()])
    return as_graph(values[is_edge], indices[is_edge], starts, n_columns)


def _check_values_before_width(operand: Operand, metric: MetricArgument, n_fit: int) -> None:
    """Raise for NaN in a precomputed matrix of the wrong width, as scikit-learn does first."""
    if find_spec(metric) is PRECOMPUTED and operand.n_features != n_fit:
        check_finite(operand, FLOAT64, allow_nan=False, n_jobs=1)


def _inverse_of_covariance(V: object, operand: Operand) -> np.ndarray:
    """Return mahalanobis's ``VI`` for the covariance matrix ``V`` of an operand's columns."""
    if operand.columns:
        V = in_column_order("V", V, operand.columns, may_lack=False)
    covariance = np.atleast_2d(as_floats("V", as_constant(V, "V")))
    shape = (operand.n_features, operand.n_features)
    if covariance.shape != shape:
        raise ValueError(f"V must be a covariance matrix of shape {shape}, got {covariance.shape}.")
    if not np.isfinite(covariance).all():
        raise ValueError("V must be finite, but it holds NaN or infinity.")
    try:
        return inverse(covariance / 2 + covariance.T / 2)  # The sum could overflow.
    except np.linalg.LinAlgError:
        raise ValueError(
            "V must be positive definite, so that it has an inverse. For a singular covariance "
            "matrix, pass VI=np.linalg.pinv(V) in its place."
        ) from None


class FittedRows(BaseEstimator):
    """An estimator that keeps the rows it was fitted on, and measures distances to them.

    A method that changes the estimator does all of its change or none. It works on a ``_draft``,
    and ends with ``_commit``, which is a single assignment. The draft shares its attributes' values
    with the estimator, so it may replace them, but must never change them in place.

    Attributes
    ----------
    metric, p, metric_params
        Parameters that every subclass has.
    _references
        The fitted rows as plain data.
    _metric
        The metric of the last fit, which a later ``set_params`` does not change.
    _columns : list or None
        The labels of the fitted columns. ``feature_names_in_`` holds them only if they are strings.
    _prepared : PreparedReferences
        The rows as an operand, with their index. It is not pickled.
    """

    metric: MetricArgument
    p: float
    metric_params: Params | None
    dtype: DTypeLike | None

    _is_eager: ClassVar[bool] = False
    """Whether the first search builds the index, and not the first for which it pays."""

    def _draft(self) -> Self:
        """Return a shallow copy. Unlike ``copy.copy``, it keeps what is left out of a pickle."""
        draft = object.__new__(type(self))
        draft.__dict__.update(self.__dict__)
        return draft

    def _commit(self, draft: Self) -> None:
        """Take on the whole state of a draft, in one step that cannot be interrupted."""
        self.__dict__ = draft.__dict__

    def _given_params(self, operand: Operand) -> Params:
        """Return the parameters for the rows to fit, in the form that the metric takes."""
        if self.metric_params is not None and not isinstance(self.metric_params, Mapping):
            raise TypeError(f"metric_params must be a dict or None, got {self.metric_params!r}.")
        params = dict(self.metric_params or {})
        name = find_spec(self.metric).name if isinstance(self.metric, str) else None
        if name == "minkowski":
            params.setdefault("p", self.p)
        if name == "mahalanobis":
            # scikit-learn's estimators take the covariance too, and ignore it if VI is given.
            covariance = params.pop("V", None)
            if covariance is not None and params.get("VI") is None:
                params["VI"] = _inverse_of_covariance(covariance, operand)
        return params

    def _as_operand(self, X: object, metric: MetricArgument, name: str = "X") -> Operand:
        advice = "pairwise_distances, kneighbors and radius_neighbors work on Dask arrays."
        refuse_dask(type(self).__name__, advice, X=X)
        return as_operand_for(find_spec(metric), X, name)

    def _check_features(self, X: ArrayInput, operand: Operand, reset: bool) -> None:
        """Set ``n_features_in_`` and ``feature_names_in_``, or compare the input with them."""
        if isinstance(operand, ObjectOperand):
            # Objects such as strings have no features.
            if reset:
                self.__dict__.pop("n_features_in_", None)
                self.__dict__.pop("feature_names_in_", None)
            return
        if operand.columns is None:
            is_as_fitted = self.__dict__.get("n_features_in_") == operand.n_features
            if is_as_fitted and not reset and "feature_names_in_" not in self.__dict__:
                return  # scikit-learn would take a tenth of a millisecond to find nothing wrong.
            # scikit-learn cannot find the shape of every container, and needs nothing else of it.
            X = np.broadcast_to(0, operand.shape)
        validate_data(self, X, reset=reset, skip_check_array=True)

    def _problem_to_fit(self, X: ArrayInput, options: RawOptions) -> Problem:
        """Check the rows to fit, and return the problem of their distances to each other."""
        operand = self._as_operand(X, self.metric)
        _check_values_before_width(operand, self.metric, operand.n_rows)
        call = make_call(self.metric, self._given_params(operand), options)
        problem = make_problem(call, operand)
        # An unusable device and bad parameters are errors of the fit, not of the first query.
        select_engine(problem)
        _ = problem.binding.metric
        return problem

    def _keep_rows(self, X: ArrayInput, problem: Problem) -> Params:
        """Keep a copy of the rows, and return a copy of the parameters, learned ones included."""
        operand = problem.x
        self._check_features(X, operand, reset=True)
        self._references = operand.copy_of_data(problem.options.n_jobs)
        self.n_samples_fit_ = operand.n_rows
        self._metric = self.metric
        self._columns = operand.columns
        self._prepare_references()
        return {name: snapshot(value) for name, value in problem.fitted_params.items()}

    def _kept_operand(self, data: object) -> Operand:
        """Return the operand for some of the kept rows, with the fitted labels of the columns."""
        operand = self._as_operand(data, self._metric, "Y")
        operand.columns = self._columns
        return operand

    def _prepare_references(self) -> None:
        operand = self._kept_operand(self._references)
        self._prepared = PreparedReferences(operand, is_eager=self._is_eager)

    def _queries(self, X: ArrayInput) -> Operand:
        """Convert new rows to an operand, and check that they have the fitted features."""
        # A frame's names are checked first, as that error is clearer than those of converting it.
        # But a lone column may hold whole rows, and then only its operand knows the features.
        has_named_features = is_frame(X) and len(X.columns) > 1  # type: ignore[union-attr]
        if has_named_features:
            validate_data(self, X, reset=False, skip_check_array=True)
        queries = self._as_operand(X, self._metric)
        _check_values_before_width(queries, self._metric, self.n_samples_fit_)
        if not has_named_features:
            self._check_features(X, queries, reset=False)
        return queries

    def _problem(self, queries: Operand, params: Params, options: RawOptions) -> Problem:
        """Return the problem of the distances from the queries to the fitted rows."""
        return make_problem(make_call(self._metric, params, options), queries, self._prepared)

    def _on_fast_path(
        self, request: Request, X: object, params: Params, options: OptionValues
    ) -> Any:
        """Return the result for a few plain rows, or None if the general path must compute it."""
        # If the fitted columns have names, the general path compares them with those of X.
        if self._columns or "feature_names_in_" in self.__dict__:
            return None
        inputs = (X, self._prepared)
        return fast_path.run(request, inputs, self._metric, params, options, sklearn=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        try:
            spec = find_spec(self.metric)
        except (TypeError, ValueError):
            return tags  # Tags are read before fit, which is where that error belongs.
        tags.input_tags.allow_nan = spec.allows_nan
        tags.input_tags.positive_only = spec.non_negative_input
        tags.input_tags.pairwise = spec is PRECOMPUTED
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        state.pop("_prepared", None)
        state[FORMAT_KEY] = 1
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if state.pop(FORMAT_KEY) > NEWEST_FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was saved by a newer skdist. Upgrade to load it."
            )
        super().__setstate__(state)
        if "_references" in state:
            self._prepare_references()
            # A loaded estimator mostly serves queries, none of which but the first should stall.
            self._prepared.is_eager = True
