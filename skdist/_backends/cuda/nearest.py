"""The k nearest on a GPU. Each strip of queries is taken across all the references."""

from __future__ import annotations

from skdist._backends.common.bounds import UNDERFLOW, squared_limit
from skdist._backends.common.expanded import guard_values
from skdist._backends.cuda.filters import upload_filter
from skdist._backends.cuda.preparation import upload_params
from skdist._backends.cuda.route import Route
from skdist._backends.cuda.streaming import ResultQueue, queued_results
from skdist._core.searches import KNearest
from skdist._costs import costs
from skdist._inputs.types import Array
from skdist._utils.chunking import UNBATCHED, gen_slices, length
from skdist._utils.routes import RouteName, note_route
from skdist_kernels.cuda.filters import DeviceFilter
from skdist_kernels.cuda.gpu import DeviceArray
from skdist_kernels.cuda.launch import ceil_div
from skdist_kernels.cuda.neighbours import Neighbours, entry_bytes, mergeable_count
from skdist_kernels.cuda.panels import packed_row_bytes
from skdist_kernels.cuda.prefilter import list_capacity, prefilter_kernels
from skdist_kernels.cuda.tiles import MAX_TILE

_LIST_COPIES = 3
"""An allowance for the copies of a query's list: in the search, merged, and on its way out."""


def find_nearest(
    route: Route, budget: int, request: KNearest, distances: Array, indices: Array
) -> None:
    """Fill ``distances`` and ``indices``, of shape (queries, k), on the GPU or on the host."""
    n, m = route.x.n_rows, route.y.n_rows
    max_distance = request.bound(route.dtype)
    pair_filter = upload_filter(route.gpu, request.filter, n, route.dtype, max_distance)
    search: _DirectSearch | _PrefilteredSearch
    if _prefilter_is_faster(route, request.k):
        search = _PrefilteredSearch(route, budget, request.k)
    else:
        search = _DirectSearch(route, budget, request.k)

    height = min(search.limits.rows, costs().cuda.max_strip_rows)
    with queued_results(route.gpu, route.problem.options, n * m) as queue:
        for rows in gen_slices(0, n, height):
            queries = route.prepare(route.x, UNBATCHED, rows)
            found = search.run(queue, queries, pair_filter.for_queries(rows))
            queue.send(found.distances, distances[rows])
            queue.send(found.indices, indices[rows])
            queue.end_block(0)
            # These are freed before the next strip is made.
            del queries, found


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

    def __init__(self, route: Route, budget: int, k: int) -> None:
        self._route = route
        self._budget = budget
        self._k = k
        # Beside each list, the kernel keeps the candidates from one row of a tile.
        self._list_bytes = k * entry_bytes(route.dtype) + MAX_TILE * route.dtype.itemsize
        self.limits = route.limits(budget, row_bytes=(_LIST_COPIES * self._list_bytes, 0))
        self._pairs = route.direct(UNBATCHED, self.limits)

    def run(
        self,
        queue: ResultQueue,
        queries: DeviceArray,
        pair_filter: DeviceFilter,
        reports: bool = True,
    ) -> Neighbours:
        """Return the sorted neighbours, of shape (queries, k), of a block of prepared queries.

        With ``reports``, the pairs count towards the progress bar.
        """
        gpu = self._route.gpu
        pairs = self._pairs
        n, m = queries.shape[1], self._route.y.n_rows
        width = min(self.limits.columns, max(self.limits.pairs // n, pairs.loop.tile))
        n_lists = self._count_partial_lists(n, min(width, m))
        shape = (n, n_lists, self._k)
        lists = Neighbours.empty(gpu, shape, self._route.dtype, pair_filter.max_distance)

        x = pairs.loop.block(gpu, "x", queries, pairs.param_buffers)
        for columns in gen_slices(0, m, width):
            pairs.loop.nearest(
                gpu, x, pairs.y(columns), pairs.param_buffers, lists, columns.start, pair_filter
            )
            queue.end_block(n * length(columns) if reports else 0)
        return lists.merged(gpu)

    def _count_partial_lists(self, n_queries: int, n_columns: int) -> int:
        """Return how many lists each query gets, for blocks of that height and width."""
        table = costs().cuda
        tile = self._pairs.loop.tile
        n_query_tiles = ceil_div(n_queries, tile)
        wanted_blocks = table.search_blocks_per_processor * self._route.gpu.n_processors

        enough_to_fill_gpu = wanted_blocks // n_query_tiles
        most_for_columns = n_columns // (table.min_partial_list_tiles * tile)
        most_for_memory = self._budget // 2 // (n_query_tiles * tile * self._list_bytes)
        n_lists = min(enough_to_fill_gpu, most_for_columns, most_for_memory)
        return mergeable_count(max(n_lists, 1))


class _PrefilteredSearch:
    """A search that computes only the pairs which pass a prefilter on the tensor cores.

    A query for which more pairs pass than its list holds is searched again, directly.
    """

    def __init__(self, route: Route, budget: int, k: int) -> None:
        metric = route.metric
        dtype = route.dtype
        assert metric.pruning_radius is not None
        self._route = route
        self._k = k
        limit = squared_limit(metric.pruning_radius)
        self._kernels = prefilter_kernels(metric.formula, limit, dtype)

        sample = route.sample_references(UNBATCHED)
        values = {**guard_values(metric, sample), **UNDERFLOW[dtype]}
        self._param_buffers = upload_params(route.gpu, self._kernels.parameters, values, dtype)

        # The prefilter keeps nothing for a pair, so that half of the budget is free for this.
        self._direct = _DirectSearch(route, budget // 2, k)

        panel_bytes = packed_row_bytes(route.prepare.width, n_parts=1)
        query_bytes = list_capacity(k) * entry_bytes(dtype) + panel_bytes
        # An eighth more allows for the panels of the smaller subsamples.
        reference_bytes = panel_bytes + panel_bytes // 8
        self.limits = route.limits(budget, row_bytes=(query_bytes, reference_bytes))

    def run(
        self, queue: ResultQueue, queries: DeviceArray, pair_filter: DeviceFilter
    ) -> Neighbours:
        """Return the sorted neighbours, as :meth:`_DirectSearch.run` does."""
        note_route(RouteName.CUDA_PREFILTER)
        route = self._route
        gpu = route.gpu
        n_queries = queries.shape[1]
        max_pairs = costs().cuda.prefilter_speedup_factor * self.limits.pairs
        width = min(self.limits.columns, max_pairs // n_queries + 1)

        state = self._kernels.start(gpu, queries, self._param_buffers, pair_filter, self._k)
        for columns in gen_slices(0, route.y.n_rows, width):
            references = route.prepare(route.y, UNBATCHED, columns)
            self._kernels.offer(gpu, state, references, self._param_buffers, columns.start)
            del references
            queue.end_block(n_queries * length(columns))

        found = state.found[0, :, : self._k]
        overflowed = state.overflowed_queries(gpu)
        for part in gen_slices(0, len(overflowed), self._direct.limits.rows):
            chosen = gpu.upload(overflowed[part])
            found[chosen] = self._direct.run(
                queue, queries[:, chosen], pair_filter.for_queries(chosen), reports=False
            )
        return found
