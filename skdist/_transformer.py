"""The scikit-learn transformer."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from sklearn import get_config
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from skdist._backends.common.elementwise import decay
from skdist._backends.cpu import fast_path
from skdist._core.problem import PAIRWISE, Problem
from skdist._core.requests import Condensed, Matrix
from skdist._core.searches import KNearest
from skdist._fitted import FittedRows, lists_as_graph
from skdist._inputs.devices import gpu_index, on_host
from skdist._inputs.mixed import indexable_data
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._metrics.spec import Params
from skdist._neighbors import radius_graph
from skdist._ops.connected_graph import connected_graph, graph_of_queries
from skdist._ops.operation import Operation, solve
from skdist._ops.pytorch.tensors import on_arrays
from skdist._utils.chunking import sample_rows
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import (
    FLOAT64,
    check_choice,
    check_count,
    check_number,
    check_radius,
)
from skdist._utils.reporting import warn

_MODES = ("distance", "knn", "radius", "connected", "kernel")
_MEDIAN_ROWS = 1000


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
class PairwiseDistanceTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, FittedRows):
    """Turn rows into their distances to the rows seen in ``fit``.

    Parameters
    ----------
    {metric}
    p : float, default=2
        The power for ``metric="minkowski"``. Other metrics ignore it, with a warning.
    metric_params : dict, default=None
        The metric's other parameters. ``V``, ``VI`` and gower's ranges are learned if not given.
    mode : {"distance", "knn", "radius", "connected", "kernel"}, default="distance"
        What ``transform`` gives: the dense matrix; a CSR graph of the ``n_neighbors + 1`` nearest,
        so that a row can be its own first; a CSR graph of those within ``radius``; the symmetric
        CSR graph of the nearest and of a minimum spanning tree, in which a zero is stored as the
        smallest normal number; or the dense ``exp(-gamma * distance)``.
    n_neighbors : int, default=5
        For ``mode="knn"``. It must be at least the next estimator's. For ``mode="connected"``
        it must equal HDBSCAN's ``min_samples``, and be 1 for single linkage.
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
        return on_arrays(lambda X: self._present(self._fit_transform(X)), X=X)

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

    def _fit_transform(self, X: Any) -> Any:
        problem, graph = self._fit(X)
        return self._solve(problem) if graph is None else graph

    def _transform(self, X: Any) -> Any:
        options, params = self._check_settings(), self.effective_metric_params_
        queries, result = self._queries(X), None
        if self.mode == "knn":
            result = self._nearest_at_once(X, int(self.n_neighbors) + 1, None, params, options)
        elif self.mode in ("distance", "kernel"):
            given = self._metric, params, options, None, PAIRWISE
            result = fast_path.matrix(X, self._references, *given)
        return self._solve(self._problem(queries, params, options)) if result is None else result

    def _check_settings(self) -> tuple[Any, ...]:
        """Check the transformer's own settings, and return the shared options."""
        check_choice("mode", self.mode, _MODES)
        check_count("n_neighbors", self.n_neighbors)
        check_radius(self.radius, find_spec(self.metric).signed)
        if self.gamma is not None and check_number("gamma", self.gamma, positive=True) == math.inf:
            raise ValueError("gamma must be finite, got inf.")
        return self.dtype, self.method, self.device, self.n_jobs, self.working_memory, self.progress

    def _fit(self, X: Any) -> tuple[Problem, Any]:
        """Return the problem among the rows, and their graph if the mode has to keep one."""
        problem = self._among_rows(X, self._check_settings())
        if "p" not in problem.call.params and not (isinstance(self.p, Real) and self.p == 2):
            warn(
                f"p={self.p!r} has no effect on metric={problem.spec.name!r}. "
                "Pass metric='minkowski' to use it.",
                UserWarning,
            )
        gamma = self._fit_gamma(problem) if self.mode == "kernel" else None
        graph = None
        if self.mode == "connected":
            graph = connected_graph(problem, self._n_listed(problem) - 1)
        self.effective_metric_params_ = self._keep(X, problem)
        self.__dict__.pop("_graph_pattern", None)
        if graph is not None:
            self._graph_pattern = graph.indices.copy(), graph.indptr.copy()
        if gamma is not None:
            self.gamma_ = gamma
        elif hasattr(self, "gamma_"):
            del self.gamma_
        return problem, graph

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
        if self.mode == "knn":
            return solve(problem, KNearest(self._n_listed(problem)))
        if self.mode != "connected":
            return solve(problem, Matrix())
        check_is_fitted(self, "_graph_pattern")
        distances, indices = solve(problem, KNearest(self._n_listed(problem)))
        nearest = on_host(distances), on_host(indices)
        return graph_of_queries(problem, nearest, self._graph_pattern)

    def _n_listed(self, problem: Problem) -> int:
        k, n_fit = int(self.n_neighbors) + 1, problem.n_columns
        if k > n_fit:
            raise ValueError(
                f"n_neighbors={self.n_neighbors} needs at least {k} fitted rows, since a row's "
                f"own entry comes on top, but n_samples = {n_fit}."
            )
        return k

    def _present(self, result: Any) -> Any:
        """Turn distances or neighbours into what ``mode`` and ``set_output`` ask for."""
        if self.mode == "knn":
            return lists_as_graph(result[0], result[1], self.n_samples_fit_)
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
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        if self.dtype is not None:
            with contextlib.suppress(TypeError, ValueError):  # It is for fit to refuse.
                tags.transformer_tags.preserves_dtype = [np.dtype(self.dtype).name]
        return tags


# Pickles name the class by this, so that it can move between private modules.
PairwiseDistanceTransformer.__module__ = "skdist"
