"""Fitted rows that can be searched, appended to and removed from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from skdist._backends.dispatch import select_engine
from skdist._core.filters import ALL_PAIRS, Filter
from skdist._core.requests import is_sparse_graph
from skdist._core.results import as_graph
from skdist._core.searches import GraphArrays, InRadius, KNearest, NeighborLists
from skdist._core.validation import make_problem
from skdist._costs import costs
from skdist._fitted.ledger import Ledger, SavedLedger
from skdist._fitted.rows import FORMAT_KEY, NEWEST_FORMAT
from skdist._fitted.searched import SearchedRows
from skdist._inputs.appending import Appender
from skdist._inputs.operand import Operand
from skdist._inputs.picking import picked
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.types import ArrayInput, SparseMatrix
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._ops.entry import make_call
from skdist._ops.operation import solve
from skdist._ops.pytorch.compat import untraced
from skdist._ops.pytorch.tensors import as_constant, call_on_array
from skdist._ops.search_options import (
    ALGORITHMS,
    Among,
    check_max_distance,
    check_partners,
    check_radii,
    host_labels,
    nearest_request,
)
from skdist._utils.options import check_choice, check_count

_WARM_UP_SIZES = (1, 8)
"""A lone query and a tile of queries run different kernels, so ``fit`` searches for both."""


@dataclass(slots=True)
class Limits:
    """The arguments of a search that limit what it may find, as the caller gave them."""

    mask: ArrayInput | None
    among: Among | None
    query_groups: ArrayInput | None


def _in_order_of_indices(graph: GraphArrays, n_columns: int) -> GraphArrays:
    """Return a graph with each row sorted by its indices. The given arrays may be overwritten."""
    values, indices, starts = graph
    if len(starts) == 2:
        # There is one row, and a sparse matrix takes longer to make than that row took to find.
        order = indices.argsort()
        return values[order], indices[order], starts
    matrix = as_graph(values, indices, starts, n_columns)
    matrix.sort_indices()
    return matrix.data, matrix.indices, matrix.indptr


def _check_indices(indices: ArrayInput, n_rows: int) -> np.ndarray:
    """Return the indices of rows to remove, as a flat array."""
    array = np.asarray(as_constant(indices, "indices")).ravel()
    if array.size == 0:
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        advice = " For a mask, pass np.flatnonzero(mask)." if array.dtype == bool else ""
        raise TypeError(f"indices must be integers, got dtype {array.dtype}.{advice}")
    for end in (int(array.min()), int(array.max())):
        if not 0 <= end < n_rows:
            raise ValueError(
                f"The index {end} is out of range for {n_rows} fitted rows. Nothing was removed."
            )
    return array.astype(np.int64)


def _without_rows_and_columns(matrix: np.ndarray | SparseMatrix, is_live: np.ndarray) -> Any:
    """Return a copy of a precomputed matrix, in which all distances of removed rows are 0."""
    if isinstance(matrix, np.ndarray):
        return np.where(is_live[:, None] & is_live, matrix, np.zeros((), matrix.dtype))
    return matrix.multiply(is_live[:, None]).multiply(is_live).tocsr()


class FittedSearch(SearchedRows):
    """The state of ``NearestNeighbors``, and the steps behind its public methods.

    A user knows a row by its *index*, which never changes. The engines know it by its *place* among
    the stored rows. The two differ once removed rows have been dropped.

    Attributes
    ----------
    _ledger : Ledger
        The groups and the removals, and the index of each place.
    _appender : Appender
        The spare room behind the stored rows, which makes an append quick.
    _n_first : int
        How many stored rows come from the first fit.
    """

    n_neighbors: int
    radius: float
    algorithm: str
    leaf_size: int

    _is_eager = True
    _ledger: Ledger

    def _fit(self, X: ArrayInput, groups: ArrayInput | None) -> None:
        draft = self._draft()
        draft._learn(X, groups)
        draft._warm_up()
        self._commit(draft)

    def _check_settings(self) -> None:
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        check_count("leaf_size", self.leaf_size)
        if self.n_neighbors is not None:
            check_count("n_neighbors", self.n_neighbors)
        if self.radius is not None:
            check_radii(self.radius, find_spec(self.metric).signed)

    def _learn(self, X: ArrayInput, groups: ArrayInput | None) -> None:
        """Set all the fitted attributes, one after another."""
        self._check_settings()
        problem = self._problem_to_fit(X, self._options(self.dtype))
        labels = None if groups is None else host_labels(groups, "groups")
        self._ledger = Ledger(problem.n_rows, labels)
        self._n_first = problem.n_rows
        self._params = self._keep_rows(X, problem)
        self._dtype = problem.dtype
        self._appender = Appender()
        self._name_metric()

    def _warm_up(self) -> None:
        """Build the index and compile the kernels of ``kneighbors``, by a search for a few rows.

        A radius search may never come, so its kernels are left to its first call.
        """
        spec = find_spec(self._metric)
        if spec.is_function or spec is PRECOMPUTED or not self._ledger.n_stored:
            return
        options = self._options(self._dtype)._replace(progress=False)
        for n_queries in _WARM_UP_SIZES:
            rows = self._prepared.operand.data_of(slice(0, n_queries))
            problem = self._problem(self._kept_operand(rows), self._params, options)
            select_engine(problem).run(KNearest(1))

    def _append(self, X: ArrayInput, groups: ArrayInput | None) -> None:
        added = self._queries(X)
        labels = None if groups is None else host_labels(groups, "groups")
        self._check_values(added)

        draft = self._draft()
        draft._ledger = self._ledger.appended(added.n_rows, labels)
        draft._appender = self._appender.copy()
        draft._references = draft._appender.joined(self._prepared.operand, added)
        draft.n_samples_fit_ = self.n_samples_fit_ + added.n_rows
        draft._n_first = self._n_first or added.n_rows
        if isinstance(self._prepared.operand, SparseOperand):
            # Checking all the sparse rows again would take time in proportion to them.
            operand: Operand = SparseOperand.of_canonical(draft._references, "Y")
        else:
            operand = draft._kept_operand(draft._references)
        draft._prepared = self._prepared.extended(operand, draft._first_rows(operand))
        if not self._ledger.n_stored:
            draft._prepare_references()
        self._commit(draft)

    def _remove(self, indices: ArrayInput) -> None:
        """Mark rows as removed, or store the rest anew once the marked ones cost too much time."""
        self._check_fitted()
        ledger = self._ledger
        places = ledger.live_places(_check_indices(indices, self.n_samples_fit_))
        if not len(places):
            return
        n_removed = ledger.n_marked + len(places)
        if self._can_drop_rows and n_removed > ledger.n_stored * costs().search.max_removed_share:
            draft = self._keeping(ledger.places_left(removed=places))
            untraced(draft._warm_up)
            self._commit(draft)
        else:
            self._ledger = ledger.ready_to_mark(len(places))
            self._ledger.mark(places)

    def _check_values(self, rows: Operand) -> None:
        """Check the values of new rows or of queries, as making a problem of them does."""
        options = self._options(self._dtype)
        if self._ledger.n_stored:
            self._problem(rows, self._params, options)
        else:
            make_problem(make_call(self._metric, self._params, options), rows)

    @property
    def _can_drop_rows(self) -> bool:
        """Whether removed rows can go. A precomputed query has a column for every index."""
        return find_spec(self._metric) is not PRECOMPUTED

    def _keeping(self, places: np.ndarray) -> Self:
        """Return a draft that stores only the rows at these places, and has no index yet."""
        draft = self._draft()
        draft._ledger = self._ledger.keeping(places)
        draft._references = picked(self._prepared.operand, places).data
        draft._n_first = int(places.searchsorted(self._n_first)) or len(places)
        draft._appender = Appender()
        draft._prepare_references()
        return draft

    def _prepare_references(self) -> None:
        super()._prepare_references()
        if 0 < self._n_first < self._prepared.operand.n_rows:
            self._prepared.first = self._first_rows(self._prepared.operand)

    def _first_rows(self, all_rows: Operand) -> Operand:
        """Return the rows of the first fit, from which a metric takes its centre.

        Sparse rows would have to be copied, so all of them stand in if the metric takes no centre.
        """
        is_view = isinstance(self._references, np.ndarray)
        if is_view or find_spec(self._metric).samples_references:
            return self._kept_operand(self._references[: self._n_first])
        return all_rows

    def _check_mask(self, mask: ArrayInput) -> np.ndarray:
        """Return a mask as a contiguous host array."""
        array = np.asarray(as_constant(mask, "mask"))
        if array.dtype != bool or array.shape != (self.n_samples_fit_,):
            raise ValueError(
                f"mask must have one bool for each of the {self.n_samples_fit_} fitted rows, got "
                f"dtype {array.dtype} and shape {array.shape}."
            )
        return np.ascontiguousarray(array)

    def _filter(self, limits: Limits, skip_self: bool) -> Filter:
        """Check the limits of a search, and return its filter among the stored rows."""
        mask = limits.mask
        among = limits.among
        query_groups = limits.query_groups
        if mask is None and among is None and query_groups is None and not skip_self:
            return self._ledger.live_filter
        check_partners(among, self._ledger.groups is not None, query_groups, skip_self)
        allowed = None if mask is None else self._check_mask(mask)
        labels = None if query_groups is None else host_labels(query_groups, "query_groups")
        return self._ledger.filter(skip_self, allowed, among, labels)

    def _without_marked_rows(self) -> Self:
        """Return the estimator, or a draft of it in which no removed row is stored."""
        if self._ledger.is_live is None or not self._can_drop_rows:
            return self
        draft = self._keeping(self._ledger.places_left())
        draft._prepared.is_eager = False
        return draft

    def _count_queries(self, X: ArrayInput | None) -> int:
        """Check the queries of a search that has no rows left to find, and return their number."""
        if X is None:
            return 0
        queries = self._queries(X)
        self._check_values(queries)
        return queries.n_rows

    def _nearest(
        self,
        n_neighbors: int | None,
        limits: Limits,
        max_distance: float | None,
        X: ArrayInput | None,
    ) -> NeighborLists:
        """Return the distances and the indices of each query's nearest rows."""
        self._check_fitted()
        k = check_count("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors)
        # A removed row is no query, so it must not count as one that has too few neighbours.
        model = self._without_marked_rows() if X is None else self
        ledger = model._ledger
        pair_filter = model._filter(limits, skip_self=X is None)
        if max_distance is None and pair_filter is ALL_PAIRS:
            request = nearest_request(k, False)
        else:
            limit = check_max_distance(max_distance, find_spec(self._metric).signed)
            padding_index = None if limit is None else ledger.n_stored
            request = KNearest(k, pair_filter, limit, padding_index)
        if ledger.n_stored:
            found = model._nearest_stored(request, X)
        else:
            found = model._nearest_of_no_rows(request, X)
        return ledger.lists_by_index(found, is_self=X is None) if ledger.has_removals else found

    def _nearest_of_no_rows(self, request: KNearest, X: ArrayInput | None) -> NeighborLists:
        """Return lists that are all padding, or raise if the request allows none."""
        shape = (self._count_queries(X), request.k)
        if X is not None and request.max_distance is None:
            raise ValueError(
                f"n_neighbors={request.k} is too large: all the rows have been removed. To get "
                "padded lists, pass max_distance=np.inf."
            )
        return np.full(shape, np.inf, self._dtype), np.zeros(shape, np.int64)

    def _within(
        self, X: ArrayInput | None, radius: ArrayInput | None, by_distance: bool, limits: Limits
    ) -> GraphArrays:
        """Return the radius graph, with each row in the order of its distances or its indices."""
        self._check_fitted()
        model = self._without_marked_rows() if X is None else self
        ledger = model._ledger
        is_signed = find_spec(self._metric).signed
        radii = check_radii(self.radius if radius is None else radius, is_signed)
        if X is None and isinstance(radii, np.ndarray):
            radii = ledger.radii_by_place(radii)
        request = InRadius(radii, model._filter(limits, skip_self=X is None))
        graph = call_on_array(partial(model._search_radius, request), X)
        if ledger.has_removals:
            graph = ledger.graph_by_index(graph, is_self=X is None)
        return graph if by_distance else _in_order_of_indices(graph, self.n_samples_fit_)

    def _search_radius(self, request: InRadius, X: ArrayInput | None) -> GraphArrays:
        """Return the graph of the places of stored rows, each row in the order of its distances."""
        if not self._ledger.n_stored:
            starts = np.zeros(self._count_queries(X) + 1, np.int64)
            return np.empty(0, self._dtype), np.empty(0, np.int64), starts
        found = self._on_fast_path(request, X, self._params, self._option_values(self._dtype))
        if found is not None:
            return found
        problem = self._search_problem(X)
        if not is_sparse_graph(problem):
            return solve(problem, request)
        reader = self._graph_reader(request)
        if np.ndim(request.radius) > 0:
            raise ValueError("A sparse precomputed graph takes one radius for all queries.")
        graph = reader.radius_neighbors_graph(X, request.radius, "distance", sort_results=True)
        return graph.data, graph.indices, graph.indptr

    def __getstate__(self) -> dict[str, Any]:
        if "_ledger" not in self.__dict__:
            return super().__getstate__()
        model = self._without_marked_rows()
        state = super(FittedSearch, model).__getstate__()
        del state["_appender"]
        ledger = state.pop("_ledger")
        if ledger.is_live is not None:
            state["_references"] = _without_rows_and_columns(self._references, ledger.is_live)
        if ledger.has_removals or ledger.groups is not None:
            state["_saved_ledger"] = ledger.saved()._asdict()
            state[FORMAT_KEY] = NEWEST_FORMAT
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        saved = state.pop("_saved_ledger", None)
        super().__setstate__(state)
        if "_references" in state:
            self._appender = Appender()
            n_stored = self._prepared.operand.n_rows
            if saved is None:
                self._ledger = Ledger(n_stored)
            else:
                self._ledger = Ledger.loaded(n_stored, SavedLedger(**saved))
