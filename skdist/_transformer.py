"""The scikit-learn transformer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from skdist._backends.common.elementwise import decay
from skdist._backends.cpu import fast_path
from skdist._backends.dispatch import select_engine
from skdist._core.problem import PAIRWISE, Problem
from skdist._core.requests import Condensed, KNearest, Matrix
from skdist._core.results import as_graph
from skdist._core.validation import as_operand_for, make_problem
from skdist._inputs.arrays import is_frame
from skdist._inputs.convert import check_finite
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import gpu_index, on_host
from skdist._inputs.mixed import indexable_data
from skdist._inputs.operand import ObjectOperand, Operand
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._metrics.spec import Params
from skdist._neighbors import radius_graph
from skdist._ops.entry import make_call
from skdist._ops.operation import Operation, solve
from skdist._ops.tensors import on_arrays
from skdist._utils.chunking import sample_rows
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.memory import snapshot
from skdist._utils.options import (
    FLOAT64,
    check_count,
    check_number,
    check_radius,
)

_MODES = ("distance", "knn", "radius", "kernel")
_FORMAT, _FORMAT_KEY = 1, "_skdist_format"
_MEDIAN_ROWS = 1000


def _check_values_before_width(operand: Operand, metric: Any, n_fit: int) -> None:
    """In a precomputed matrix with both faults, scikit-learn expects to hear of NaN first."""
    if find_spec(metric) is PRECOMPUTED and operand.n_features != n_fit:
        check_finite(operand, FLOAT64, allow_nan=False, n_jobs=1)


def _inverse_median(distances: np.ndarray) -> float:
    distances = abs(distances[np.isfinite(distances)]).astype(FLOAT64)
    # Where most rows are duplicates, the scale is that of the pairs that differ.
    for candidates in (distances, distances[distances > 0]):
        # np.median would add the middle two, which can overflow.
        if len(candidates) and (median := float(np.quantile(candidates, 0.5))) > 0:
            if 1 / median == math.inf:
                raise ValueError(
                    f"gamma cannot be learned: 1 over the median distance, {median:.3g}, is beyond "
                    "the range of float64. Scale the data up."
                )
            return 1 / median
    return 1.0


@with_shared_docs
class PairwiseDistanceTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Turn rows into their distances to the rows seen in ``fit``.

    Parameters
    ----------
    {metric}
    p : float, default=2
        The power for ``metric="minkowski"``. Other metrics ignore it.
    metric_params : dict, default=None
        The metric's other parameters. ``V``, ``VI`` and gower's ranges are learned if not given.
    mode : {"distance", "knn", "radius", "kernel"}, default="distance"
        What ``transform`` gives: the dense matrix; a CSR graph of the ``n_neighbors + 1`` nearest,
        so that a row can be its own first; a CSR graph of those within ``radius``; or the dense
        ``exp(-gamma * distance)``.
    n_neighbors : int, default=5
        For ``mode="knn"``. It must be at least the next estimator's.
    radius : float, default=1.0
        For ``mode="radius"``. It must be at least the next estimator's.
    gamma : float, default=None
        For ``mode="kernel"``. None learns 1 over the median distance between fitted rows: all of
        them if they are fewer than 2,000, and otherwise at least 1,000 evenly spaced ones.
    {options}

    Attributes
    ----------
    effective_metric_params_ : dict
        The metric's parameters, learned ones included.
    gamma_ : float
        The ``gamma`` in use. Only with ``mode="kernel"``.
    n_samples_fit_ : int
        The number of fitted rows, which is the number of output columns.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (``n_features_in_``,)
        Their names, if ``X`` was a DataFrame whose column names are all strings.

    Examples
    --------
    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> from sklearn.pipeline import make_pipeline
    >>> from skdist import PairwiseDistanceTransformer
    >>> model = make_pipeline(
    ...     PairwiseDistanceTransformer("cityblock"),
    ...     KNeighborsClassifier(1, metric="precomputed"),
    ... )
    >>> model.fit([[0], [1], [8], [9]], [0, 0, 1, 1]).predict([[2], [7]])
    array([0, 1])
    """

    def __init__(
        self,
        metric: Any = "euclidean",
        *,
        p: float = 2,
        metric_params: Params | None = None,
        mode: str = "distance",
        n_neighbors: int = 5,
        radius: float = 1.0,
        gamma: float | None = None,
        dtype: DTypeLike | None = None,
        method: str = "auto",
        device: str = "auto",
        n_jobs: int | None = None,
        working_memory: float | None = None,
        progress: bool = False,
    ) -> None:
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.gamma = gamma
        self.dtype = dtype
        self.method = method
        self.device = device
        self.n_jobs = n_jobs
        self.working_memory = working_memory
        self.progress = progress

    def fit(self, X: Any, y: Any = None) -> PairwiseDistanceTransformer:
        """Keep a copy of the rows, and learn the parameters that were not given.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The reference rows. A read-only ``np.memmap`` stays mapped.
        y : None
            Ignored.

        Returns
        -------
        PairwiseDistanceTransformer
            This transformer.
        """
        on_arrays(self._fit, X=X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and give the distances among the fitted rows at half the cost.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The reference rows.
        y : None
            Ignored.

        Returns
        -------
        array or CSR matrix of shape (n_samples, n_samples)
            What ``mode`` asks for.
        """
        return on_arrays(lambda X: self._present(self._solve(self._fit(X))), X=X)

    def transform(self, X: Any) -> Any:
        """Give the distances from ``X`` to the fitted rows.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        array or CSR matrix of shape (n_queries, ``n_samples_fit_``)
            What ``mode`` asks for.
        """
        check_is_fitted(self)
        return on_arrays(lambda X: self._present(self._transform(X)), X=X)

    def _transform(self, X: Any) -> Any:
        options, metric, params = (
            self._check_settings(),
            self._metric,
            self.effective_metric_params_,
        )
        if is_frame(X):  # An error about the names is clearer than the one that they lead to.
            self._check_features(X, None, reset=False)
        queries = self._as_operand(X, metric)
        _check_values_before_width(queries, metric, self.n_samples_fit_)
        if not is_frame(X):
            self._check_features(X, queries, reset=False)
        result: Any = None
        if self.mode == "knn":
            k = int(self.n_neighbors) + 1
            result = fast_path.nearest(X, self._references, k, False, metric, params, options)
        elif self.mode != "radius":
            result = fast_path.matrix(X, self._references, metric, params, options, None, PAIRWISE)
        if result is not None:
            return result
        references = self._as_operand(self._references, metric, "Y")
        references.columns = self._columns  # scikit-learn checks only names that are strings.
        return self._solve(make_problem(make_call(metric, params, options), queries, references))

    def _as_operand(self, X: Any, metric: Any, name: str = "X") -> Operand:
        advice = "pairwise_distances, kneighbors and radius_neighbors work on Dask arrays."
        refuse_dask(type(self).__name__, advice, X=X)
        return as_operand_for(find_spec(metric), X, name)

    def _check_features(self, X: Any, operand: Operand | None, reset: bool) -> None:
        if not isinstance(operand, ObjectOperand):
            described = (
                X if operand is None or hasattr(X, "columns") else np.broadcast_to(0, operand.shape)
            )
            validate_data(self, described, reset=reset, skip_check_array=True)
        elif reset:
            for name in ("n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)

    def _check_settings(self) -> tuple[Any, ...]:
        """Check the transformer's own settings, and return the shared options."""
        if not isinstance(self.mode, str) or self.mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, got {self.mode!r}.")
        if self.metric_params is not None and not isinstance(self.metric_params, Mapping):
            raise TypeError(f"metric_params must be a dict or None, got {self.metric_params!r}.")
        check_count("n_neighbors", self.n_neighbors)
        check_radius(self.radius, find_spec(self.metric).signed)
        if self.gamma is not None and check_number("gamma", self.gamma, positive=True) == math.inf:
            raise ValueError("gamma must be finite, got inf.")
        return self.dtype, self.method, self.device, self.n_jobs, self.working_memory, self.progress

    def _fit(self, X: Any) -> Problem:
        options, params = self._check_settings(), dict(self.metric_params or {})
        if find_spec(self.metric).name == "minkowski":
            params.setdefault("p", self.p)
        operand = self._as_operand(X, self.metric)
        _check_values_before_width(operand, self.metric, operand.n_rows)
        problem = make_problem(make_call(self.metric, params, options), operand)
        _ = select_engine(problem), problem.binding.metric
        gamma = self._fit_gamma(problem) if self.mode == "kernel" else None
        references = operand.copy_of_data()
        # Nothing is set before all has gone well, so that a failed refit leaves the old fit whole.
        self._check_features(X, operand, reset=True)
        self._references, self.n_samples_fit_ = references, operand.n_rows
        # The parameters mean something only to this metric, whatever set_params does later.
        self._metric, self._columns = self.metric, operand.columns
        self.effective_metric_params_ = {n: snapshot(v) for n, v in problem.fitted_params.items()}
        if gamma is not None:
            self.gamma_ = gamma
        elif hasattr(self, "gamma_"):
            del self.gamma_
        return problem

    def _fit_gamma(self, problem: Problem) -> float:
        if self.gamma is not None:
            return float(self.gamma)
        rows = sample_rows(problem.n_rows, _MEDIAN_ROWS)
        x, is_matrix = problem.x, problem.spec is PRECOMPUTED
        sample = indexable_data(x)[rows, rows] if is_matrix else x.data_of(rows)
        call = replace(problem.call, params=problem.fitted_params).with_options(progress=False)
        return _inverse_median(on_host(Operation(call, Condensed()).forward(sample)))

    def _solve(self, problem: Problem) -> Any:
        if self.mode == "radius":
            return radius_graph(problem, self.radius, skip_self=False)
        if self.mode != "knn":
            return solve(problem, Matrix())
        k, n_fit = int(self.n_neighbors) + 1, problem.n_columns
        if k > n_fit:
            raise ValueError(
                f"n_neighbors={self.n_neighbors} needs at least {k} fitted rows, since a row's "
                f"own entry comes on top, but n_samples = {n_fit}."
            )
        return solve(problem, KNearest(k))

    def _present(self, result: Any) -> Any:
        """Turn distances or neighbours into what ``mode`` and ``set_output`` ask for."""
        if self.mode == "knn":
            distances, indices = map(on_host, result)
            starts = np.arange(len(distances) + 1) * distances.shape[1]
            return as_graph(distances.ravel(), indices.ravel(), starts, self.n_samples_fit_)
        if self.mode == "kernel":
            check_is_fitted(self, "gamma_")
            decay(result, self.gamma_)
        if gpu_index(result) is None:
            return result
        # scikit-learn has no public way to read what set_output was given.
        output = getattr(self, "_sklearn_output_config", {}).get("transform")
        return result if (output or get_config()["transform_output"]) == "default" else result.get()

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        try:
            spec = find_spec(self.metric)
            if self.dtype is not None:
                tags.transformer_tags.preserves_dtype = [np.dtype(self.dtype).name]
        except (TypeError, ValueError):  # Tags are read before fit, which is where errors belong.
            return tags
        tags.input_tags.allow_nan = spec.allows_nan
        tags.input_tags.positive_only = spec.non_negative_input
        tags.input_tags.pairwise = spec is PRECOMPUTED
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), _FORMAT_KEY: _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if state.pop(_FORMAT_KEY) > _FORMAT:
            raise ValueError(
                "This transformer was saved by a newer skdist. Upgrade skdist to load it."
            )
        super().__setstate__(state)


# Pickles name the class by this, so that it can move between private modules.
PairwiseDistanceTransformer.__module__ = "skdist"
