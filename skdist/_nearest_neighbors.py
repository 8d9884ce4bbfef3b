"""The estimator that searches for neighbours among fitted rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from sklearn import neighbors
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skdist._backends.dispatch import select_engine
from skdist._core.filters import ALL_PAIRS, SKIP_SELF, Filter
from skdist._core.problem import Problem
from skdist._core.results import as_graph
from skdist._core.searches import InRadius, KNearest
from skdist._fitted import FittedRows, lists_as_graph
from skdist._inputs.appending import Appender
from skdist._inputs.operand import Operand
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.types import Array, ArrayInput, SparseMatrix
from skdist._metrics import PRECOMPUTED, MetricArgument, find_spec
from skdist._metrics.spec import Params
from skdist._neighbors import check_radii, nearest_request
from skdist._ops.operation import solve
from skdist._ops.pytorch.compat import untraced
from skdist._ops.pytorch.tensors import as_constant, as_guest, on_arrays, to_arrays
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import RawOptions, check_choice, check_count

Result = TypeVar("Result")
_CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The values, the indices and the row starts of a graph."""

GRAPH_MODES = ("connectivity", "distance")
_ALGORITHMS = ("auto", "ball_tree", "kd_tree", "brute")
_NAMED_POWERS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
"""The names that scikit-learn's ``effective_metric_`` has for Minkowski metrics, by their power."""

_WARM_UP_SIZES = (1, 8)
"""A lone query and a tile of queries run different kernels, so ``fit`` searches for both."""

_MASK_PREFIX_PER_NEIGHBOR = 64
"""The start of a mask mostly has enough true values, which saves counting those of the rest."""


def _call_on_array(function: Callable[[Any], Result], X: object) -> Result:
    """Call a function with ``X``, or with its array if it is a tensor.

    Unlike ``on_arrays``, this leaves the result as it is.
    """
    if type(X) is np.ndarray:
        return untraced(function, X)

    def call() -> Result:
        with as_guest(X):
            (array,) = to_arrays({"X": X})
            return function(array)

    return untraced(call)


def rows_of(X: Any) -> ArrayInput:
    """Return the rows that a fitted search or a tree holds. Anything else is returned as it is."""
    if isinstance(X, NearestNeighbors):
        return X._references
    if isinstance(X, neighbors.KDTree | neighbors.BallTree):
        return np.asarray(X.data)
    # scikit-learn's estimators have no public way to give their rows back.
    return getattr(X, "_fit_X", X)


def fitted_for_one_search(X: ArrayInput, settings: Params) -> NearestNeighbors:
    """Return an estimator that is fitted without a warm-up, as its one search follows at once."""
    model = NearestNeighbors(**settings)
    _call_on_array(model._learn, rows_of(X))
    return model


def _named_minkowski(params: Params) -> str | None:
    """Return the metric that equals minkowski with these parameters and takes none, if one does."""
    if params.keys() - {"p", "w"} or params.get("w") is not None:
        return None
    return _NAMED_POWERS.get(params["p"])


def _split_rows(values: np.ndarray, starts: list[int]) -> np.ndarray:
    """Return an object array with a view of ``values`` for each row of a CSR graph."""
    views = (values[start:stop] for start, stop in pairwise(starts))
    return np.fromiter(views, object, len(starts) - 1)


def _in_order_of_indices(graph: _CsrArrays, n_columns: int) -> _CsrArrays:
    """Return a graph with each row sorted by its indices. The given arrays may be overwritten."""
    values, indices, starts = graph
    if len(starts) == 2:
        # There is one row, and a sparse matrix takes longer to make than that row took to find.
        order = indices.argsort()
        return values[order], indices[order], starts
    matrix = as_graph(values, indices, starts, n_columns)
    matrix.sort_indices()
    return matrix.data, matrix.indices, matrix.indptr


def _is_sparse_graph(problem: Problem) -> bool:
    return problem.spec is PRECOMPUTED and isinstance(problem.x, SparseOperand)


def _search_filter(skip_self: bool, mask: np.ndarray | None) -> Filter:
    if mask is not None:
        return Filter(skip_self=skip_self, allowed=mask)
    return SKIP_SELF if skip_self else ALL_PAIRS


def _check_enough_allowed(mask: np.ndarray, k: int, skip_self: bool) -> None:
    """Raise if the mask may leave a query fewer than ``k`` rows to find."""
    n_needed = k + 1 if skip_self else k
    if np.count_nonzero(mask[: _MASK_PREFIX_PER_NEIGHBOR * k]) >= n_needed:
        return
    n_true = np.count_nonzero(mask)
    if n_true < n_needed:
        reason = ", and a row does not find itself" if skip_self else ""
        raise ValueError(
            f"n_neighbors={k} is too large: mask has only {n_true} true values{reason}."
        )


class NearestNeighbors(FittedRows):
    """Exact neighbour search among fitted rows, in the place of scikit-learn's.

    ``fit`` builds the structure that is fastest for the data. Whichever that is, the result is
    that of :func:`skdist.kneighbors`, to the bit.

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
        The number of fitted rows.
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

    _is_eager = True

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

    def fit(self, X: ArrayInput, y: object = None) -> Self:
        """Keep a copy of the rows, and build their index.

        If this fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The reference rows, which keep their dtype. A read-only ``np.memmap`` stays mapped.
        y : None
            Ignored.

        Returns
        -------
        NearestNeighbors
            This estimator.
        """
        _call_on_array(self._fit, rows_of(X))
        return self

    @available_if(lambda self: self.metric != "precomputed")
    def partial_fit(self, X: ArrayInput, y: object = None) -> Self:
        """Append rows. The dtype and the learned parameters stay as the first call set them.

        If this fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            The further rows, whose indices go on from ``n_samples_fit_``.
        y : None
            Ignored.

        Returns
        -------
        NearestNeighbors
            This estimator.
        """
        is_fitted = "_prepared" in self.__dict__
        _call_on_array(self._append if is_fitted else self._fit, X)
        return self

    @with_shared_docs
    def kneighbors(
        self,
        X: ArrayInput | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        mask: ArrayInput | None = None,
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

        Returns
        -------
        distances : array of shape (n_queries, n_neighbors)
            The distances to the neighbours, in rising order along each row. They are returned only
            if ``return_distance`` is true.
        indices : int64 array of shape (n_queries, n_neighbors)
            The indices of the neighbours among the fitted rows.
        """
        if type(X) is np.ndarray:
            distances, indices = self._nearest(X, n_neighbors, mask)
        else:
            search = partial(self._nearest, n_neighbors=n_neighbors, mask=mask)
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
        values, indices, starts = self._within(X, radius, sort_results, mask)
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
    ) -> SparseMatrix:
        """Return the result of :meth:`kneighbors` as a graph.

        Parameters
        ----------
        {queries}
        n_neighbors : int, default=None
            Number of neighbours to find for each query. None means the estimator's ``n_neighbors``.
        {graph_mode}
        {mask}

        Returns
        -------
        CSR matrix of shape (n_queries, ``n_samples_fit_``)
            The graph, with the nearest neighbour first in each row.
        """
        check_choice("mode", mode, GRAPH_MODES)

        def graph(X: ArrayInput | None) -> SparseMatrix:
            distances, indices = self._nearest(X, n_neighbors, mask)
            values = distances if mode == "distance" else np.ones(indices.shape)
            return lists_as_graph(values, indices, self.n_samples_fit_)

        return _call_on_array(graph, X)

    @with_shared_docs
    def radius_neighbors_graph(
        self,
        X: ArrayInput | None = None,
        radius: ArrayInput | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
        *,
        mask: ArrayInput | None = None,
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

        Returns
        -------
        CSR matrix of shape (n_queries, ``n_samples_fit_``)
            The graph, with an edge for each pair within the radius.
        """
        check_choice("mode", mode, GRAPH_MODES)
        distances, indices, starts = self._within(X, radius, sort_results, mask)
        values = distances if mode == "distance" else np.ones(len(distances))
        return as_graph(values, indices, starts, self.n_samples_fit_)

    def _options(self, dtype: DTypeLike | None) -> RawOptions:
        # The fields are given by position, as keywords would slow down a lone query.
        return RawOptions(
            dtype, "auto", self.device, self.n_jobs, self.working_memory, self.progress
        )

    def _fit(self, X: ArrayInput) -> None:
        draft = self._draft()
        draft._learn(X)
        draft._warm_up()
        self._commit(draft)

    def _check_settings(self) -> None:
        check_choice("algorithm", self.algorithm, _ALGORITHMS)
        check_count("leaf_size", self.leaf_size)
        if self.n_neighbors is not None:
            check_count("n_neighbors", self.n_neighbors)
        if self.radius is not None:
            check_radii(self.radius, find_spec(self.metric).signed)

    def _learn(self, X: ArrayInput) -> None:
        """Set all the fitted attributes, one after another."""
        self._check_settings()
        problem = self._problem_to_fit(X, self._options(self.dtype))
        self._params = self._keep_rows(X, problem)
        self._dtype = problem.dtype
        self._n_first = problem.n_rows
        self._appender = Appender()

        self.effective_metric_params_ = dict(self._params)
        if isinstance(self.metric, str) and self.metric == "minkowski":
            name = _named_minkowski(self._params)
            if name is None:
                self.effective_metric_params_.setdefault("w", None)  # scikit-learn lists it too.
            else:
                self._metric = name
                self._params = {}
                self.effective_metric_params_ = {}
        self.effective_metric_ = self._metric

    def _warm_up(self) -> None:
        """Build the index and compile the kernels of ``kneighbors``, by a search for a few rows.

        A radius search may never come, so its kernels are left to its first call.
        """
        spec = find_spec(self._metric)
        if spec.is_function or spec is PRECOMPUTED:
            return
        options = self._options(self._dtype)._replace(progress=False)
        for n_queries in _WARM_UP_SIZES:
            rows = self._prepared.operand.data_of(slice(0, n_queries))
            problem = self._problem(self._kept_operand(rows), self._params, options)
            select_engine(problem).run(KNearest(1))

    def _append(self, X: ArrayInput) -> None:
        added = self._queries(X)
        # Making the problem checks the values of the new rows.
        self._problem(added, self._params, self._options(self._dtype))

        draft = self._draft()
        draft._appender = self._appender.copy()
        draft._references = draft._appender.joined(self._prepared.operand, added)
        draft.n_samples_fit_ = self.n_samples_fit_ + added.n_rows
        operand = draft._kept_operand(draft._references)
        draft._prepared = self._prepared.extended(operand, draft._first_rows(operand))
        self._commit(draft)

    def _first_rows(self, all_rows: Operand) -> Operand:
        """Return the rows of the first fit, from which a metric takes its centre.

        Sparse rows would have to be copied, so all of them stand in if the metric takes no centre.
        """
        is_view = isinstance(self._references, np.ndarray)
        if is_view or find_spec(self._metric).samples_references:
            return self._kept_operand(self._references[: self._n_first])
        return all_rows

    def _check_fitted(self) -> None:
        # The test for the attribute is far quicker than scikit-learn's.
        if "_prepared" not in self.__dict__:
            check_is_fitted(self)

    def _check_mask(self, mask: ArrayInput) -> np.ndarray:
        """Return a mask as a contiguous host array."""
        array = np.asarray(as_constant(mask, "mask"))
        if array.dtype != bool or array.shape != (self.n_samples_fit_,):
            raise ValueError(
                f"mask must have one bool for each of the {self.n_samples_fit_} fitted rows, got "
                f"dtype {array.dtype} and shape {array.shape}."
            )
        return np.ascontiguousarray(array)

    def _search_problem(self, X: ArrayInput | None, options: RawOptions) -> Problem:
        queries = self._prepared.operand if X is None else self._queries(X)
        return self._problem(queries, self._params, options)

    def _graph_reader(self, mask: ArrayInput | None) -> neighbors.NearestNeighbors:
        """Return scikit-learn's estimator, to search a sparse graph of precomputed distances.

        Such a search computes no distance, so there is nothing to gain on it.
        """
        if mask is not None:
            raise ValueError("mask does not work on a sparse precomputed graph. Drop its entries.")
        return neighbors.NearestNeighbors(metric="precomputed").fit(self._references)

    def _nearest(
        self, X: ArrayInput | None, n_neighbors: int | None, mask: ArrayInput | None
    ) -> tuple[Array, Array]:
        """Return the distances and the indices of each query's nearest rows."""
        self._check_fitted()
        k = check_count("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors)
        skip_self = X is None
        if mask is None:
            request = nearest_request(k, skip_self)
        else:
            allowed = self._check_mask(mask)
            _check_enough_allowed(allowed, k, skip_self)
            request = KNearest(k, _search_filter(skip_self, allowed))

        options = self._options(self._dtype)
        found = self._on_fast_path(request, X, self._params, options)
        if found is not None:
            return found
        problem = self._search_problem(X, options)
        if _is_sparse_graph(problem):
            return self._graph_reader(mask).kneighbors(X, k)
        return solve(problem, request)

    def _within(
        self,
        X: ArrayInput | None,
        radius: ArrayInput | None,
        by_distance: bool,
        mask: ArrayInput | None,
    ) -> _CsrArrays:
        """Return the radius graph, with each row in the order of its distances or its indices."""
        self._check_fitted()
        allowed = None if mask is None else self._check_mask(mask)
        is_signed = find_spec(self._metric).signed
        radii = check_radii(self.radius if radius is None else radius, is_signed)
        request = InRadius(radii, _search_filter(X is None, allowed))
        graph = _call_on_array(partial(self._search_radius, request), X)
        return graph if by_distance else _in_order_of_indices(graph, self.n_samples_fit_)

    def _search_radius(self, request: InRadius, X: ArrayInput | None) -> _CsrArrays:
        """Return the radius graph, with each row in the order of its distances."""
        options = self._options(self._dtype)
        found = self._on_fast_path(request, X, self._params, options)
        if found is not None:
            return found
        problem = self._search_problem(X, options)
        if not _is_sparse_graph(problem):
            return solve(problem, request)
        reader = self._graph_reader(request.filter.allowed)
        if np.ndim(request.radius) > 0:
            raise ValueError("A sparse precomputed graph takes one radius for all queries.")
        graph = reader.radius_neighbors_graph(X, request.radius, "distance", sort_results=True)
        return graph.data, graph.indices, graph.indptr

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_appender", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_references" in state:
            self._appender = Appender()
            if self._n_first < self.n_samples_fit_:
                self._prepared.first = self._first_rows(self._prepared.operand)


# Pickles name the class by this, so that it can move between private modules.
NearestNeighbors.__module__ = "skdist"
