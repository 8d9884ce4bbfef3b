"""The estimator that searches for neighbours among fitted rows."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn import neighbors
from sklearn.utils.metaestimators import available_if

from skdist._core.results import as_graph
from skdist._fitted.rows import lists_as_graph
from skdist._fitted.search import FittedSearch, Limits
from skdist._inputs.types import ArrayInput, SparseMatrix
from skdist._metrics import MetricArgument
from skdist._metrics.spec import Params
from skdist._ops.pytorch.tensors import call_on_array, on_arrays
from skdist._ops.search_options import (
    GRAPH_MODES,
    Among,
)
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_choice


def rows_of(X: Any) -> ArrayInput:
    """Return the rows that a fitted search or a tree holds. Anything else is returned as it is."""
    if isinstance(X, NearestNeighbors):
        if X._ledger.has_removals:
            raise ValueError(
                "This NearestNeighbors has had rows removed. Pass the rows themselves."
            )
        return X._references
    if isinstance(X, neighbors.KDTree | neighbors.BallTree):
        return np.asarray(X.data)
    # scikit-learn's estimators have no public way to give their rows back.
    return getattr(X, "_fit_X", X)


def fitted_for_one_search(X: ArrayInput, settings: Params) -> NearestNeighbors:
    """Return an estimator that is fitted without a warm-up, as its one search follows at once."""
    model = NearestNeighbors(**settings)
    call_on_array(partial(model._learn, groups=None), rows_of(X))
    return model


def _split_rows(values: np.ndarray, starts: list[int]) -> np.ndarray:
    """Return an object array with a view of ``values`` for each row of a CSR graph."""
    views = (values[start:stop] for start, stop in pairwise(starts))
    return np.fromiter(views, object, len(starts) - 1)


class NearestNeighbors(FittedSearch):
    """Exact neighbour search among fitted rows, in the place of scikit-learn's.

    ``fit`` builds the kind of index that is fastest for the data. The index changes only the speed:
    the result is exactly that of :func:`skdist.kneighbors`.

    Parameters
    ----------
    n_neighbors : int, default=5
        Number of neighbours that :meth:`kneighbors` returns by default.
    radius : float, default=1.0
        Radius that :meth:`radius_neighbors` searches by default.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Accepted for compatibility with scikit-learn. It is checked, and has no effect.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn. It is checked, and has no effect.
    metric : str, Metric or callable, default="minkowski"
        The metric, which may be any that :func:`pairwise_distances` takes.
    p : float, default=2
        The power for ``metric="minkowski"``.
    metric_params : dict, default=None
        The metric's other parameters. ``V``, ``VI`` and gower's ranges are learned if not given.
        mahalanobis takes either the covariance matrix ``V`` or its inverse ``VI``.
    n_jobs : int, default=None
        Number of CPU threads, as in :func:`pairwise_distances`. None means all cores.
    dtype : {np.float32, np.float64}, default=None
        The dtype of the arithmetic, to which queries are converted. None gives float32 for fitted
        rows of float32, float16 or bfloat16, and otherwise float64.
    device : str, default="auto"
        Where to compute, as in :func:`pairwise_distances`.
    working_memory : float, default=None
        Scratch memory of a search, in MiB. The index does not count towards it.
    progress : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    effective_metric_ : str or callable
        The metric in use. A plain minkowski with a ``p`` of 1, 2 or infinity is called
        "manhattan", "euclidean" or "chebyshev".
    effective_metric_params_ : dict
        The parameters of that metric, learned ones included.
    n_samples_fit_ : int
        The number of fitted rows, removed ones included.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (``n_features_in_``,)
        The names of the features, if ``X`` was a DataFrame whose column names are all strings.

    Examples
    --------
    >>> from skdist import NearestNeighbors
    >>> model = NearestNeighbors(n_neighbors=2).fit([[0], [4], [9]]).partial_fit([[2]])
    >>> model.kneighbors([[3]])
    (array([[1., 1.]]), array([[1, 3]]))
    """

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: MetricArgument = "minkowski",
        p: float = 2,
        metric_params: Params | None = None,
        n_jobs: int | None = None,
        dtype: DTypeLike | None = None,
        device: str = "auto",
        working_memory: float | None = None,
        progress: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.dtype = dtype
        self.device = device
        self.working_memory = working_memory
        self.progress = progress

    def fit(self, X: ArrayInput, y: object = None, *, groups: ArrayInput | None = None) -> Self:
        """Keep a copy of the rows, and build their index.

        If this fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The reference rows, which keep their dtype. A read-only ``np.memmap`` stays mapped.
        y : None
            Ignored.
        groups : array-like of shape (n_samples,), default=None
            The group of each row, as integers or strings. Only a search with ``among`` reads them.

        Returns
        -------
        NearestNeighbors
            This estimator.
        """
        call_on_array(partial(self._fit, groups=groups), rows_of(X))
        return self

    @available_if(lambda self: self.metric != "precomputed")
    def partial_fit(
        self, X: ArrayInput, y: object = None, *, groups: ArrayInput | None = None
    ) -> Self:
        """Append rows. The dtype and the learned parameters stay as the first call set them.

        If this fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The further rows, whose indices go on from ``n_samples_fit_``.
        y : None
            Ignored.
        groups : array-like of shape (n_samples,), default=None
            The group of each further row. It is needed if the earlier rows have groups.

        Returns
        -------
        NearestNeighbors
            This estimator.
        """
        is_fitted = "_prepared" in self.__dict__
        call_on_array(partial(self._append if is_fitted else self._fit, groups=groups), X)
        return self

    def remove(self, indices: ArrayInput) -> Self:
        """Make some fitted rows unfindable. All other rows keep their indices.

        If this fails or is interrupted, the estimator finds what it found before. A later pickle
        does not hold the values of the removed rows.

        Parameters
        ----------
        indices : int or array-like of int
            The indices of the rows. Removing a row a second time does nothing.

        Returns
        -------
        NearestNeighbors
            This estimator.

        Examples
        --------
        >>> from skdist import NearestNeighbors
        >>> NearestNeighbors().fit([[0], [4], [9]]).remove([1]).kneighbors([[5]], 1)
        (array([[4.]]), array([[2]]))
        """
        self._remove(indices)
        return self

    @with_shared_docs
    def kneighbors(
        self,
        X: ArrayInput | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        mask: ArrayInput | None = None,
        among: Among | None = None,
        query_groups: ArrayInput | None = None,
        max_distance: float | None = None,
    ) -> Any:
        """Find the nearest fitted rows. A tie goes to the lower index.

        Parameters
        ----------
        {queries}
        n_neighbors : int, default=None
            Number of neighbours to find for each query. None means the estimator's ``n_neighbors``.
        return_distance : bool, default=True
            Whether to return the distances too.
        {mask}
        {fitted groups}
        {max_distance}

        Returns
        -------
        distances : array of shape (n_queries, n_neighbors)
            The distances to the neighbours, in rising order along each row. They are returned only
            if ``return_distance`` is true.
        indices : int64 array of shape (n_queries, n_neighbors)
            The indices of the neighbours among the fitted rows.
        """
        limits = Limits(mask, among, query_groups)
        if type(X) is np.ndarray:
            distances, indices = self._nearest(n_neighbors, limits, max_distance, X)
        else:
            search = partial(self._nearest, n_neighbors, limits, max_distance)
            distances, indices = on_arrays(search, X=X)
        return (distances, indices) if return_distance else indices

    @with_shared_docs
    def radius_neighbors(
        self,
        X: ArrayInput | None = None,
        radius: ArrayInput | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        mask: ArrayInput | None = None,
        among: Among | None = None,
        query_groups: ArrayInput | None = None,
    ) -> Any:
        """Find the fitted rows within a radius.

        Parameters
        ----------
        {queries}
        {radii}
        return_distance : bool, default=True
            Whether to return the distances too.
        sort_results : bool, default=False
            Whether the nearest come first. Otherwise the order is that of the indices.
        {mask}
        {fitted groups}

        Returns
        -------
        distances : object array of shape (n_queries,)
            An array of distances for each query. It is returned only if ``return_distance`` is
            true.
        indices : object array of shape (n_queries,)
            An int64 array for each query, with the indices of its neighbours.
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        limits = Limits(mask, among, query_groups)
        values, indices, starts = self._within(X, radius, sort_results, limits)
        edges = starts.tolist()
        indices_by_row = _split_rows(indices.astype(np.int64, copy=False), edges)
        if not return_distance:
            return indices_by_row
        return _split_rows(values, edges), indices_by_row

    @with_shared_docs
    def kneighbors_graph(
        self,
        X: ArrayInput | None = None,
        n_neighbors: int | None = None,
        mode: str = "connectivity",
        *,
        mask: ArrayInput | None = None,
        among: Among | None = None,
        query_groups: ArrayInput | None = None,
        max_distance: float | None = None,
    ) -> SparseMatrix:
        """Return the result of :meth:`kneighbors` as a graph.

        Parameters
        ----------
        {queries}
        n_neighbors : int, default=None
            Number of neighbours to find for each query. None means the estimator's ``n_neighbors``.
        {graph_mode}
        {mask}
        {fitted groups}
        {max_distance}

        Returns
        -------
        CSR matrix of shape (n_queries, ``n_samples_fit_``)
            The graph, with the nearest neighbour first in each row. Padding gives no edge.
        """
        check_choice("mode", mode, GRAPH_MODES)
        limits = Limits(mask, among, query_groups)

        def graph(X: ArrayInput | None) -> SparseMatrix:
            distances, indices = self._nearest(n_neighbors, limits, max_distance, X)
            values = distances if mode == "distance" else np.ones(indices.shape)
            return lists_as_graph(values, indices, self.n_samples_fit_)

        return call_on_array(graph, X)

    @with_shared_docs
    def radius_neighbors_graph(
        self,
        X: ArrayInput | None = None,
        radius: ArrayInput | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
        *,
        mask: ArrayInput | None = None,
        among: Among | None = None,
        query_groups: ArrayInput | None = None,
    ) -> SparseMatrix:
        """Return the result of :meth:`radius_neighbors` as a graph.

        Parameters
        ----------
        {queries}
        {radii}
        {graph_mode}
        sort_results : bool, default=False
            Whether the nearest come first. Otherwise the order is that of the indices.
        {mask}
        {fitted groups}

        Returns
        -------
        CSR matrix of shape (n_queries, ``n_samples_fit_``)
            The graph, with an edge for each pair within the radius.
        """
        check_choice("mode", mode, GRAPH_MODES)
        limits = Limits(mask, among, query_groups)
        distances, indices, starts = self._within(X, radius, sort_results, limits)
        values = distances if mode == "distance" else np.ones(len(distances))
        return as_graph(values, indices, starts, self.n_samples_fit_)


# Pickles name the class by this, so that it can move between private modules.
NearestNeighbors.__module__ = "skdist"
