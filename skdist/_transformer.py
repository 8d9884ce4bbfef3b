"""The scikit-learn transformer that turns rows into their distances to the fitted rows."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn import get_config
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from skdist._backends.common.elementwise import decay
from skdist._backends.cpu import fast_path
from skdist._core.filters import ALL_PAIRS
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Matrix
from skdist._core.searches import KNearest
from skdist._fitted.rows import FittedRows, lists_as_graph
from skdist._inputs.devices import gpu_index, on_host
from skdist._inputs.mixed import indexable_data
from skdist._inputs.types import Array, ArrayInput, SparseMatrix
from skdist._metrics import PRECOMPUTED, MetricArgument, find_spec
from skdist._metrics.spec import Params
from skdist._neighbors import radius_graph
from skdist._ops.connected_graph import connected_graph, graph_of_queries
from skdist._ops.operation import Operation, solve
from skdist._ops.pytorch.tensors import on_arrays
from skdist._ops.search_options import nearest_request
from skdist._utils.chunking import sample_rows
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import (
    FLOAT64,
    RawOptions,
    check_choice,
    check_count,
    check_number,
    check_radius,
)
from skdist._utils.reporting import warn

if TYPE_CHECKING:
    from sklearn.utils import Tags

_MODES = ("distance", "knn", "radius", "connected", "kernel")
_MEDIAN_ROWS = 1000
"""``gamma`` is learned from the distances among at least this many rows, if there are as many."""


def _inverse_median(distances: np.ndarray) -> float:
    """Return 1 over the median size of the finite distances, or 1 if none is above 0."""
    sizes = abs(distances[np.isfinite(distances)]).astype(FLOAT64)
    if not sizes.any():
        return 1.0
    # np.median would add the middle two, which can overflow.
    median = float(np.quantile(sizes, 0.5))
    if median == 0:
        # Most rows are duplicates, so the scale is that of the pairs that differ.
        median = float(np.quantile(sizes[sizes > 0], 0.5))
    if 1 / median == math.inf:
        raise ValueError(
            f"gamma cannot be learned: 1 over the median distance, {median:.3g}, is beyond "
            "the range of float64. Scale the data up."
        )
    return 1 / median


def _learned_gamma(problem: Problem) -> float:
    """Return the default ``gamma`` for the problem among the fitted rows."""
    rows = sample_rows(problem.n_rows, _MEDIAN_ROWS)
    if problem.spec is PRECOMPUTED:
        sample = indexable_data(problem.x)[rows, rows]
    else:
        sample = problem.x.data_of(rows)
    call = replace(problem.call, params=problem.fitted_params).with_options(progress=False)
    distances = Operation(call, Condensed()).forward(sample)
    return _inverse_median(on_host(distances))


@with_shared_docs
class PairwiseDistanceTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, FittedRows):
    """Turn rows into their distances to the rows seen in ``fit``.

    Parameters
    ----------
    {metric}
    p : float, default=2
        The power for ``metric="minkowski"``. Other metrics ignore it, with a warning.
    metric_params : dict, default=None
        The metric's other parameters. ``V``, ``VI`` and gower's ranges are learned if not given.
        mahalanobis takes either the covariance matrix ``V`` or its inverse ``VI``.
    mode : {"distance", "knn", "radius", "connected", "kernel"}, default="distance"
        What ``transform`` returns:

        - ``"distance"``: the dense matrix.
        - ``"knn"``: a CSR graph of the ``n_neighbors + 1`` nearest rows, so that a fitted row can
          be its own first neighbour.
        - ``"radius"``: a CSR graph of the rows within ``radius``.
        - ``"connected"``: the symmetric CSR graph of the nearest rows and of a minimum spanning
          tree. A zero is stored as the smallest normal number.
        - ``"kernel"``: the dense matrix ``exp(-gamma * distance)``.
    n_neighbors : int, default=5
        Number of neighbours. Under ``mode="knn"`` it must be at least that of the next estimator.
        Under ``mode="connected"`` it must equal HDBSCAN's ``min_samples``, or be 1 for single
        linkage.
    radius : float, default=1.0
        Radius under ``mode="radius"``. It must be at least that of the next estimator.
    gamma : float, default=None
        Factor of the distance under ``mode="kernel"``. None learns 1 over the median distance
        between fitted rows: all of them if they are fewer than 2,000, and otherwise at least 1,000
        evenly spaced ones.
    {options}

    Attributes
    ----------
    effective_metric_params_ : dict
        The metric's parameters, learned ones included.
    gamma_ : float
        The ``gamma`` in use. It exists only under ``mode="kernel"``.
    n_samples_fit_ : int
        The number of fitted rows, which is the number of output columns.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (``n_features_in_``,)
        The names of the features, if ``X`` was a DataFrame whose column names are all strings.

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
        metric: MetricArgument = "euclidean",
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

    def fit(self, X: ArrayInput, y: object = None) -> Self:
        """Keep a copy of the rows, and learn the parameters that were not given.

        If this fails or is interrupted, the transformer stays as it was.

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

    def fit_transform(self, X: ArrayInput, y: object = None) -> Any:
        """Fit, and compute the distances among the fitted rows at half the cost.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The reference rows.
        y : None
            Ignored.

        Returns
        -------
        array or CSR matrix of shape (n_samples, n_samples)
            The distances, in the form that ``mode`` asks for.
        """
        return on_arrays(self._fit_transform, X=X)

    def transform(self, X: ArrayInput) -> Any:
        """Compute the distances from ``X`` to the fitted rows.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        array or CSR matrix of shape (n_queries, ``n_samples_fit_``)
            The distances, in the form that ``mode`` asks for.
        """
        check_is_fitted(self)
        return on_arrays(self._transform, X=X)

    def _check_settings(self) -> RawOptions:
        """Check the transformer's own settings, and return the options that all functions share."""
        check_choice("mode", self.mode, _MODES)
        check_count("n_neighbors", self.n_neighbors)
        check_radius(self.radius, find_spec(self.metric).signed)
        if self.gamma is not None and check_number("gamma", self.gamma, positive=True) == math.inf:
            raise ValueError("gamma must be finite, got inf.")
        return RawOptions(
            dtype=self.dtype,
            method=self.method,
            device=self.device,
            n_jobs=self.n_jobs,
            working_memory=self.working_memory,
            progress=self.progress,
        )

    def _fit(self, X: ArrayInput) -> None:
        draft = self._draft()
        draft._learn(X)
        self._commit(draft)

    def _fit_transform(self, X: ArrayInput) -> Array | SparseMatrix:
        draft = self._draft()
        problem, graph = draft._learn(X)
        result = draft._solve(problem) if graph is None else graph
        output = draft._as_output(result)
        self._commit(draft)
        return output

    def _learn(self, X: ArrayInput) -> tuple[Problem, SparseMatrix | None]:
        """Set all the fitted attributes, one after another.

        Return the problem among the rows, and their graph if the mode has had to compute it.
        """
        problem = self._problem_to_fit(X, self._check_settings())
        is_default_power = isinstance(self.p, Real) and self.p == 2
        if not is_default_power and "p" not in problem.call.params:
            warn(
                f"p={self.p!r} has no effect on metric={problem.spec.name!r}. "
                "Pass metric='minkowski' to use it.",
                UserWarning,
            )
        self.effective_metric_params_ = self._keep_rows(X, problem)

        # An earlier fit may have been in another mode.
        self.__dict__.pop("gamma_", None)
        self.__dict__.pop("_graph_pattern", None)
        if self.mode == "kernel":
            self.gamma_ = _learned_gamma(problem) if self.gamma is None else float(self.gamma)
        if self.mode != "connected":
            return problem, None
        graph = connected_graph(problem, self._n_listed(problem) - 1)
        self._graph_pattern = (graph.indices.copy(), graph.indptr.copy())
        return problem, graph

    def _transform(self, X: ArrayInput) -> Array | SparseMatrix:
        options = self._check_settings()
        params = self.effective_metric_params_
        queries = self._queries(X)
        result = None
        if self.mode == "knn":
            request = nearest_request(int(self.n_neighbors) + 1, skip_self=False)
            result = self._on_fast_path(request, X, params, options)
        elif self.mode in ("distance", "kernel"):
            # The names of the columns have been checked, so the rows can go as a plain array.
            inputs = (X, self._references)
            result = fast_path.run(Matrix(), inputs, self._metric, params, options, sklearn=True)
        if result is None:
            result = self._solve(self._problem(queries, params, options))
        return self._as_output(result)

    def _solve(self, problem: Problem) -> Any:
        """Return what the mode needs of a problem: a matrix, lists of neighbours, or a graph."""
        if self.mode in ("distance", "kernel"):
            return solve(problem, Matrix())
        if self.mode == "radius":
            return radius_graph(problem, self.radius, ALL_PAIRS)
        if self.mode == "knn":
            return solve(problem, KNearest(self._n_listed(problem)))
        check_is_fitted(self, "_graph_pattern")
        distances, indices = solve(problem, KNearest(self._n_listed(problem)))
        nearest = (on_host(distances), on_host(indices))
        return graph_of_queries(problem, nearest, self._graph_pattern)

    def _n_listed(self, problem: Problem) -> int:
        """Return the number of entries in a row of the "knn" graph, the row's own included."""
        k = int(self.n_neighbors) + 1
        if k > problem.n_columns:
            raise ValueError(
                f"n_neighbors={self.n_neighbors} needs at least {k} fitted rows, but n_samples = "
                f"{problem.n_columns}. The graph has one more entry a row, for the row itself."
            )
        return k

    def _as_output(self, result: Any) -> Array | SparseMatrix:
        """Turn the result of ``_solve`` into what ``mode`` and ``set_output`` ask for."""
        if self.mode == "knn":
            distances, indices = result
            return lists_as_graph(distances, indices, self.n_samples_fit_)
        if self.mode == "kernel":
            check_is_fitted(self, "gamma_")
            decay(result, self.gamma_)
        if gpu_index(result) is not None and self._outputs_frames():
            return on_host(result)
        return result

    def _outputs_frames(self) -> bool:
        """Return whether scikit-learn will wrap the result in a frame, which needs a host array."""
        # scikit-learn has no public way to read what set_output was given.
        own_setting = getattr(self, "_sklearn_output_config", {}).get("transform")
        return (own_setting or get_config()["transform_output"]) != "default"

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        if self.dtype is not None:
            with contextlib.suppress(TypeError, ValueError):  # A bad dtype is an error of fit.
                tags.transformer_tags.preserves_dtype = [np.dtype(self.dtype).name]
        return tags


# Pickles name the class by this, so that it can move between private modules.
PairwiseDistanceTransformer.__module__ = "skdist"
