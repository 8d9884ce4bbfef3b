"""The fitted search."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn import neighbors
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skdist._backends.cpu.search.index import update_indexes
from skdist._backends.dispatch import select_engine
from skdist._core.filters import Filter
from skdist._core.problem import Problem
from skdist._core.results import as_graph
from skdist._core.searches import InRadius, KNearest
from skdist._fitted import FittedRows, lists_as_graph
from skdist._inputs.sparse import SparseOperand
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._metrics.spec import Params
from skdist._neighbors import check_radii
from skdist._ops.operation import solve
from skdist._ops.pytorch.tensors import as_constant, as_guest, on_arrays, to_arrays, untraced
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_choice, check_count

GRAPH_MODES = "connectivity", "distance"
_ALGORITHMS = "auto", "ball_tree", "kd_tree", "brute"
_NAMED_POWERS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
_WARMING_QUERIES = 1, 8  # A lone query and a tile of them have kernels of their own.


def _on_array(function: Callable[[Any], Any], X: Any) -> Any:
    """Call a function of an array. Its result stays as it is, even if ``X`` is a tensor."""

    def call() -> Any:
        with as_guest(X):
            return function(*to_arrays({"X": X}))

    return untraced(call)


def rows_of(X: Any) -> Any:
    if isinstance(X, neighbors.KDTree | neighbors.BallTree):
        return np.asarray(X.data)
    # scikit-learn's estimators have no public way to give their rows back.
    return X._references if isinstance(X, NearestNeighbors) else getattr(X, "_fit_X", X)


def _by_row(values: np.ndarray, starts: list[int]) -> np.ndarray:
    return np.fromiter(map(values.__getitem__, map(slice, starts, starts[1:])), object)


class NearestNeighbors(FittedRows):
    """Exact neighbour search among fitted rows, in the place of scikit-learn's.

    ``fit`` builds the structure that is fastest for the data. Whichever that is, the result is
    that of :func:`skdist.kneighbors`, to the bit.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many :meth:`kneighbors` finds, unless it is told.
    radius : float, default=1.0
        How far :meth:`radius_neighbors` looks, unless it is told.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        It is checked, and has no effect.
    leaf_size : int, default=30
        It is checked, and has no effect.
    metric : str, Metric or callable, default="minkowski"
        Any that :func:`pairwise_distances` takes.
    p : float, default=2
        The power for ``metric="minkowski"``.
    metric_params : dict, default=None
        The metric's other parameters. ``V``, ``VI`` and gower's ranges are learned if not given.
    n_jobs : int, default=None
        The most CPU threads to use. None takes all that there are.
    dtype : {np.float32, np.float64}, default=None
        The dtype of the arithmetic, to which queries are converted. None gives float32 for fitted
        rows of float32, float16 or bfloat16, and otherwise float64.
    device : str, default="auto"
        As in :func:`pairwise_distances`.
    working_memory : float, default=None
        The most scratch memory of a search, in MiB. The index comes on top.
    progress : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    effective_metric_ : str or callable
        The metric, under the name of its own if it is a Minkowski metric that has one.
    effective_metric_params_ : dict
        Its parameters, learned ones included.
    n_samples_fit_ : int
        The number of fitted rows.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (``n_features_in_``,)
        Their names, if ``X`` was a DataFrame whose column names are all strings.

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
        metric: Any = "minkowski",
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

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep a copy of the rows, and build their index.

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
        _on_array(self._fit, rows_of(X))
        return self

    @available_if(lambda self: self.metric != "precomputed")
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Append rows. The dtype and the learned parameters stay as the first call set them.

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
        _on_array(self._append if hasattr(self, "_prepared") else self._fit, X)
        return self

    @with_shared_docs
    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        mask: Any = None,
    ) -> Any:
        """Find the nearest fitted rows. A tie goes to the lower index.

        Parameters
        ----------
        {queries}
        n_neighbors : int, default=None
            How many to find for each query. None takes the estimator's.
        return_distance : bool, default=True
            Whether to return the distances too.
        {mask}

        Returns
        -------
        distances : array of shape (n_queries, n_neighbors)
            In rising order along each row. Only with ``return_distance``.
        indices : int64 array of shape (n_queries, n_neighbors)
            The fitted rows that they lead to.
        """
        if type(X) is np.ndarray:
            found = self._nearest(X, n_neighbors, mask)
        else:
            found = on_arrays(lambda X: self._nearest(X, n_neighbors, mask), X=X)
        return found if return_distance else found[1]

    @with_shared_docs
    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        mask: Any = None,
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
            An array for each query. Only with ``return_distance``.
        indices : object array of shape (n_queries,)
            An int64 array of fitted rows for each query.
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        graph = self.radius_neighbors_graph(X, radius, "distance", sort_results, mask=mask)
        starts = graph.indptr.tolist()
        found = _by_row(graph.indices.astype(np.int64, copy=False), starts)
        return (_by_row(graph.data, starts), found) if return_distance else found

    @with_shared_docs
    def kneighbors_graph(
        self,
        X: Any = None,
        n_neighbors: int | None = None,
        mode: str = "connectivity",
        *,
        mask: Any = None,
    ) -> Any:
        """Give the result of :meth:`kneighbors` as a graph.

        Parameters
        ----------
        {queries}
        n_neighbors : int, default=None
            How many to find for each query. None takes the estimator's.
        {graph_mode}
        {mask}

        Returns
        -------
        CSR matrix of shape (n_queries, ``n_samples_fit_``)
            Each row has its nearest first.
        """
        check_choice("mode", mode, GRAPH_MODES)

        def graph(X: Any) -> Any:
            distances, indices = self._nearest(X, n_neighbors, mask)
            values = distances if mode == "distance" else np.ones(indices.shape)
            return lists_as_graph(values, indices, self.n_samples_fit_)

        return _on_array(graph, X)

    @with_shared_docs
    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
        *,
        mask: Any = None,
    ) -> Any:
        """Give the result of :meth:`radius_neighbors` as a graph.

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
            An edge for each pair within the radius.
        """
        check_choice("mode", mode, GRAPH_MODES)
        values, indices, starts = _on_array(lambda X: self._within(X, radius, mask), X)
        values = values if mode == "distance" else np.ones(len(values))
        graph = as_graph(values, indices, starts, self.n_samples_fit_)
        if not sort_results:
            graph.sort_indices()
        return graph

    def _options(self, dtype: Any) -> tuple[Any, ...]:
        return dtype, "auto", self.device, self.n_jobs, self.working_memory, self.progress

    def _fit(self, X: Any) -> None:
        check_choice("algorithm", self.algorithm, _ALGORITHMS)
        check_count("leaf_size", self.leaf_size)
        if self.n_neighbors is not None:
            check_count("n_neighbors", self.n_neighbors)
        if self.radius is not None:
            check_radii(self.radius, find_spec(self.metric).signed)
        problem = self._among_rows(X, self._options(self.dtype))
        self._params = self._keep(X, problem)
        self._dtype, self._n_first = problem.dtype, problem.n_rows
        self.effective_metric_, self.effective_metric_params_ = self.metric, dict(self._params)
        if isinstance(self.metric, str) and self.metric == "minkowski":
            p, w = self._params["p"], self.effective_metric_params_.setdefault("w", None)
            if w is None and p in _NAMED_POWERS and len(self._params) < 3:
                self.effective_metric_, self.effective_metric_params_ = _NAMED_POWERS[p], {}
                self._metric, self._params = self.effective_metric_, {}
        self._warm_up()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_n_first" in state and self._n_first < self.n_samples_fit_:
            self._view_first_rows()

    def _view_first_rows(self) -> None:
        # Only a metric that takes a centre reads them, and sparse rows would have to be copied.
        if isinstance(self._references, np.ndarray) or find_spec(self._metric).samples_references:
            self._prepared.first = self._kept_operand(self._references[: self._n_first])

    def _warm_up(self) -> None:
        """Search for some of the rows, which builds the index and compiles the kernels."""
        spec, options = find_spec(self._metric), (*self._options(self._dtype)[:-1], False)
        for count in () if spec.is_function or spec is PRECOMPUTED else _WARMING_QUERIES:
            queries = self._kept_operand(self._prepared.operand.data_of(slice(0, count)))
            engine = select_engine(self._problem(queries, self._params, options))
            for request in (KNearest(1), InRadius(0)):
                engine.run(request)

    def _append(self, X: Any) -> None:
        prepared, added = self._prepared, self._queries(X)
        self._problem(added, self._params, self._options(self._dtype))  # It checks the values.
        self._references = prepared.appender.joined(prepared.operand, added)
        self.n_samples_fit_ += added.n_rows
        prepared.grow_to(self._kept_operand(self._references))
        self._view_first_rows()
        update_indexes(prepared)

    def _check_mask(self, mask: Any) -> np.ndarray | None:
        if "_prepared" not in self.__dict__:
            check_is_fitted(self)
        if mask is None:
            return None
        mask = np.asarray(as_constant(mask, "mask"))
        if mask.dtype != bool or mask.shape != (self.n_samples_fit_,):
            raise ValueError(
                f"mask must have one bool for each of the {self.n_samples_fit_} fitted rows, got "
                f"dtype {mask.dtype} and shape {mask.shape}."
            )
        return np.ascontiguousarray(mask)

    def _search_problem(self, X: Any, options: tuple[Any, ...]) -> Problem:
        queries = self._prepared.operand if X is None else self._queries(X)
        return self._problem(queries, self._params, options)

    def _graph_reader(self, problem: Problem, mask: Any) -> Any:
        """A sparse precomputed graph needs no distances, so scikit-learn reads it."""
        if not (problem.spec is PRECOMPUTED and isinstance(problem.x, SparseOperand)):
            return None
        if mask is not None:
            raise ValueError("mask does not work on a sparse precomputed graph. Drop its entries.")
        return neighbors.NearestNeighbors(metric="precomputed").fit(self._references)

    def _nearest(self, X: Any, k: Any, mask: Any) -> Any:
        mask, options = self._check_mask(mask), self._options(self._dtype)
        k = check_count("n_neighbors", self.n_neighbors if k is None else k)
        # The first values mostly show that there are enough, which saves a pass over the rest.
        if mask is not None and np.count_nonzero(mask[: 64 * k]) <= k:
            n_true = np.count_nonzero(mask)
            if n_true < k + (X is None):
                own = ", and a row does not find itself" if X is None else ""
                raise ValueError(
                    f"n_neighbors={k} is too large: mask has only {n_true} true values{own}."
                )
        found = self._nearest_at_once(X, k, mask, self._params, options)
        if found is not None:
            return found
        if mask is not None:  # Only the CPU's kernels read one.
            options = (*options[:2], "cpu", *options[3:])
        problem = self._search_problem(X, options)
        if reader := self._graph_reader(problem, mask):
            return reader.kneighbors(X, k)
        return solve(problem, KNearest(k, Filter(X is None, mask)))

    def _within(self, X: Any, radius: Any, mask: Any) -> Any:
        """The values, the indices and the row starts of the graph."""
        mask = self._check_mask(mask)
        problem = self._search_problem(X, self._options(self._dtype))
        radius = check_radii(self.radius if radius is None else radius, problem.spec.signed)
        if reader := self._graph_reader(problem, mask):
            if np.ndim(radius):
                raise ValueError("A sparse precomputed graph takes one radius for all queries.")
            graph = reader.radius_neighbors_graph(X, radius, "distance", sort_results=True)
            return graph.data, graph.indices, graph.indptr
        values, indices, starts = solve(problem, InRadius(radius, Filter(X is None)))
        if mask is None:
            return values, indices, starts
        kept = np.flatnonzero(mask[indices])
        return values[kept], indices[kept], kept.searchsorted(starts)


# Pickles name the class by this, so that it can move between private modules.
NearestNeighbors.__module__ = "skdist"
