"""The k nearest on a GPU. Each strip of queries is taken across all the references."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from skdist._backends.common.bounds import UNDERFLOW, squared_limit
from skdist._backends.common.expanded import guard_values
from skdist._backends.cuda.blocks import GpuLimits
from skdist._backends.cuda.filters import upload_filter
from skdist._backends.cuda.preparation import upload_params
from skdist._backends.cuda.route import Pairs, Route
from skdist._backends.cuda.streaming import ResultQueue, queued_results
from skdist._core.searches import KNearest
from skdist._costs import costs
from skdist._inputs.devices import few_on_host
from skdist._inputs.types import Array
from skdist._utils.chunking import Items, count_items, gen_slices, item_groups, length, round_up
from skdist._utils.routes import RouteName, note_route
from skdist_kernels.cuda.filters import DeviceFilter
from skdist_kernels.cuda.gpu import DeviceArray
from skdist_kernels.cuda.launch import ceil_div
from skdist_kernels.cuda.neighbours import Neighbours, entry_bytes, mergeable_count
from skdist_kernels.cuda.panels import packed_row_bytes
from skdist_kernels.cuda.prefilter import SearchState, list_capacity, prefilter_kernels
from skdist_kernels.cuda.tiles import MAX_TILE

_LIST_COPIES = 3
"""An allowance for the copies of a query's list: in the search, merged, and on its way out."""


def find_nearest(
    route: Route, budget: int, request: KNearest, distances: Array, indices: Array
) -> None:
    """Fill ``distances`` and ``indices``, of shape (..., queries, k), on the GPU or on the host."""
    n_pairs = math.prod(route.problem.batch) * route.x.n_rows * route.y.n_rows
    with queued_results(route, n_pairs) as queue:
        if _prefilter_is_faster(route, request.k):
            _PrefilteredSearch(route, budget, request, queue).run(distances, indices)
        else:
            _DirectSearch(route, budget, request, queue).run(distances, indices)


class _Strip(NamedTuple):
    """Some queries of some batch items, and their filter."""

    items: Items
    rows: slice
    filter: DeviceFilter

    @property
    def n_items(self) -> int:
        return count_items(self.items)

    def part_of(self, array: Array) -> Array:
        """Return the strip's part of an array of shape (..., queries), or (..., queries, k)."""
        return array[(*self.items, self.rows)]


def _strips(route: Route, request: KNearest, limits: GpuLimits, max_items: int) -> Iterator[_Strip]:
    """Cut the queries of the whole batch into strips."""
    n = route.x.n_rows
    max_distance = request.bound(route.dtype)
    height = min(limits.rows, costs().cuda.max_strip_rows)
    pair_filter = None
    for items in item_groups(route.problem.batch, max_items):
        if pair_filter is None or request.filter.varies_by_item:
            own_filter = request.filter.for_item(items)
            pair_filter = upload_filter(route.gpu, own_filter, n, route.dtype, max_distance)
        for rows in gen_slices(0, n, height):
            yield _Strip(items, rows, pair_filter.for_queries(rows))


def _send(queue: ResultQueue, found: Neighbours, strip: _Strip, lists: Neighbours) -> None:
    """Queue the copy of a strip's neighbours, of shape (items * queries, k), into the result."""
    for values, result in ((found.distances, lists.distances), (found.indices, lists.indices)):
        target = strip.part_of(result)
        queue.send(values.reshape(target.shape), target)
    queue.end_block(0)


def _prefilter_is_faster(route: Route, k: int) -> bool:
    """Return whether the metric has a prefilter, and the search is large enough to repay it."""
    table = costs().cuda
    query_instructions = route.y.n_rows * route.pair_instructions
    # A direct search of a few queries takes as long as one of a small tile of them.
    call_instructions = query_instructions * max(route.x.n_rows, MAX_TILE // 2)
    return (
        route.y.n_rows >= table.prefilter_min_references_per_neighbor * k
        and query_instructions >= table.prefilter_min_query_instructions
        and call_instructions >= table.prefilter_min_call_instructions
        and route.metric.pruning_radius is not None
        and route.fits_tensor_cores
    )


class _DirectSearch:
    """A search that computes every pair.

    Each query has several partial lists, which take different tiles of the references, so that a
    few queries can still fill the GPU. The lists are merged at the end.
    """

    def __init__(self, route: Route, budget: int, request: KNearest, queue: ResultQueue) -> None:
        self._route = route
        self._budget = budget
        self._request = request
        self._queue = queue
        # Beside each list, the kernel keeps the candidates from one row of a tile.
        self._list_bytes = request.k * entry_bytes(route.dtype) + MAX_TILE * route.dtype.itemsize
        self.limits = route.limits(budget, row_bytes=(_LIST_COPIES * self._list_bytes, 0))
        self._pairs: Pairs | None = None

    def run(self, distances: Array, indices: Array) -> None:
        """Search for all queries. Many small items of a batch share each launch."""
        route = self._route
        # The candidates of an item take whole tiles, however few queries it has.
        padded_queries = round_up(route.x.n_rows, MAX_TILE)
        max_items = self.limits.items(padded_queries, route.y.n_rows)
        for strip in _strips(route, self._request, self.limits, max_items):
            queries = route.prepare(route.x, strip.items, strip.rows)
            _send(self._queue, self.search(strip, queries), strip, Neighbours(distances, indices))
            del queries  # They are freed before the next strip is made.

    def search(self, strip: _Strip, queries: DeviceArray, reports: bool = True) -> Neighbours:
        """Return the sorted neighbours, of shape (items * queries, k), of some prepared queries.

        They have the strip's items and filter. With ``reports``, they count in the progress bar.
        """
        route = self._route
        gpu = route.gpu
        if self._pairs is None or self._pairs.items != strip.items:
            self._pairs = route.direct(strip.items, self.limits)
        pairs = self._pairs
        tile = pairs.loop.tile

        m = route.y.n_rows
        n_queries = strip.n_items * queries.shape[1]
        n_query_tiles = strip.n_items * ceil_div(queries.shape[1], tile)
        width = min(self.limits.columns, max(self.limits.pairs // n_queries, tile))
        n_lists = self._count_partial_lists(n_query_tiles, min(width, m), tile)
        shape = (n_queries, n_lists, self._request.k)
        lists = Neighbours.empty(gpu, shape, route.dtype, strip.filter.max_distance)

        x = pairs.loop.block(gpu, "x", queries, pairs.param_buffers)
        for columns in gen_slices(0, m, width):
            pairs.loop.nearest(
                gpu, x, pairs.y(columns), pairs.param_buffers, lists, columns.start, strip.filter
            )
            self._queue.end_block(n_queries * length(columns) if reports else 0)
        return lists.merged(gpu)

    def _count_partial_lists(self, n_query_tiles: int, n_columns: int, tile: int) -> int:
        """Return how many lists each query gets, for blocks of that height and width."""
        table = costs().cuda
        wanted_blocks = table.search_blocks_per_processor * self._route.gpu.n_processors

        enough_to_fill_gpu = wanted_blocks // n_query_tiles
        most_for_columns = n_columns // (table.min_partial_list_tiles * tile)
        most_for_memory = self._budget // 2 // (n_query_tiles * tile * self._list_bytes)
        n_lists = min(enough_to_fill_gpu, most_for_columns, most_for_memory)
        return mergeable_count(max(n_lists, 1))


class _PrefilteredSearch:
    """A search that computes only the pairs which pass a prefilter on the tensor cores.

    It takes one batch item at a time. A query for which more pairs pass than its list holds is
    searched again, directly. The host looks for such queries once, after all the others are queued.
    """

    def __init__(self, route: Route, budget: int, request: KNearest, queue: ResultQueue) -> None:
        metric = route.metric
        dtype = route.dtype
        assert metric.pruning_radius is not None
        self._route = route
        self._request = request
        self._queue = queue
        limit = squared_limit(metric.pruning_radius)
        self._kernels = prefilter_kernels(metric.formula, limit, dtype)

        no_sample = np.zeros((1, 1, route.prepare.width), dtype)
        values = {**guard_values(metric, no_sample), **UNDERFLOW[dtype]}
        self._uncentred = upload_params(route.gpu, self._kernels.parameters, values, dtype)

        # The prefilter keeps nothing for a pair, so that half of the budget is free for this.
        self._direct = _DirectSearch(route, budget // 2, request, queue)

        panel_bytes = packed_row_bytes(route.prepare.width, n_parts=1)
        query_bytes = list_capacity(request.k) * entry_bytes(dtype) + panel_bytes
        # An eighth more allows for the panels of the smaller subsamples.
        reference_bytes = panel_bytes + panel_bytes // 8
        self._limits = route.limits(budget, row_bytes=(query_bytes, reference_bytes))

    def run(self, distances: Array, indices: Array) -> None:
        """Search for all queries."""
        note_route(RouteName.CUDA_PREFILTER)
        route = self._route
        lists = Neighbours(distances, indices)
        has_overflowed = route.gpu.xp.empty(distances.shape[:-1], bool)
        for strip in _strips(route, self._request, self._limits, max_items=1):
            if strip.rows.start == 0:
                param_buffers = route.centred(
                    self._uncentred, self._kernels.parameters, strip.items
                )
            state = self._search(strip, param_buffers)
            strip.part_of(has_overflowed)[...] = state.has_overflowed
            _send(self._queue, state.found[0, :, : self._request.k], strip, lists)
            del state  # It is freed before the next strip is made.

        if few_on_host(has_overflowed.any()):
            on_host = has_overflowed.get()
            for strip in _strips(route, self._request, self._limits, max_items=1):
                self._search_again(strip, np.flatnonzero(strip.part_of(on_host)), lists)

    def _search(self, strip: _Strip, param_buffers: DeviceArray) -> SearchState:
        """Take the queries of a strip across all the references."""
        route = self._route
        gpu = route.gpu
        n_queries = length(strip.rows)
        max_pairs = costs().cuda.prefilter_speedup_factor * self._limits.pairs
        width = min(self._limits.columns, max_pairs // n_queries + 1)

        queries = route.prepare(route.x, strip.items, strip.rows)
        state = self._kernels.start(gpu, queries, param_buffers, strip.filter, self._request.k)
        for columns in gen_slices(0, route.y.n_rows, width):
            references = route.prepare(route.y, strip.items, columns)
            self._kernels.offer(gpu, state, references, param_buffers, columns.start)
            del references
            self._queue.end_block(n_queries * length(columns))
        return state

    def _search_again(self, strip: _Strip, rows: np.ndarray, lists: Neighbours) -> None:
        """Replace the neighbours of some rows of a strip by those of a direct search."""
        if not len(rows):
            return
        route = self._route
        gpu = route.gpu
        queries = route.prepare(route.x, strip.items, strip.rows)
        for part in gen_slices(0, len(rows), self._direct.limits.rows):
            chosen = gpu.upload(rows[part])
            own_strip = strip._replace(filter=strip.filter.for_queries(chosen))
            found = self._direct.search(own_strip, queries[:, chosen], reports=False)
            for values, result in (
                (found.distances, lists.distances),
                (found.indices, lists.indices),
            ):
                target = strip.part_of(result)[0]
                if gpu.holds(target):
                    target[chosen] = values
                else:
                    self._queue.hand_over(values, partial(target.__setitem__, rows[part]))
            self._queue.end_block(0)
