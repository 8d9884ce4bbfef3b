"""The k nearest on a GPU: strips of queries, each walked across the references."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._backends.common.bounds import UNDERFLOW, squared_limit
from skdist._backends.cuda.blocks import MAX_STRIP_ROWS
from skdist._backends.cuda.preparation import upload_params
from skdist._backends.cuda.route import Route
from skdist._backends.cuda.streaming import ResultQueue, queued_results
from skdist._costs import costs
from skdist._utils.chunking import UNBATCHED, gen_slices, length
from skdist._utils.routes import RouteName, note_route
from skdist_kernels.cuda.gpu import DeviceArray
from skdist_kernels.cuda.launch import ceil_div
from skdist_kernels.cuda.neighbours import Neighbours, mergeable
from skdist_kernels.cuda.panels import packed_row_bytes
from skdist_kernels.cuda.prefilter import capacity_for, prefilter_kernels
from skdist_kernels.cuda.tiles import MAX_TILE

_BLOCKS_PER_PROCESSOR = 4
_TILES_PER_LIST = 2  # Every pair of a list's first tile passes its bound.
_PREFILTER_SPEEDUP = 8


def find_nearest(route: Route, budget: int, skip_self: bool, distances: Any, indices: Any) -> None:
    """Fill two arrays of shape (rows, k)."""
    gpu, (n, k), m = route.gpu, distances.shape, route.y.n_rows
    kind = _PrefilteredSearch if _prefilter_is_faster(route, k) else _DirectSearch
    search = kind(route, budget, k)
    with queued_results(gpu, route.problem.options, n * m) as queue:
        for rows in gen_slices(0, n, min(search.limits.rows, MAX_STRIP_ROWS)):
            x = route.prepare(route.x, UNBATCHED, rows)
            selves = gpu.xp.empty((1, 1, 0), np.int64)
            if skip_self:
                selves = gpu.upload(np.arange(rows.start, rows.stop, dtype=np.int64)[None, None])
            found = search.run(queue, x, selves)
            queue.send(found.distances, distances[rows])
            queue.send(found.indices, indices[rows])
            queue.end_block(0)
            del x, found


def _prefilter_is_faster(route: Route, k: int) -> bool:
    row_cost = route.y.n_rows * route.pair_instructions
    return (
        route.y.n_rows >= costs().cuda.prefilter_min_references_per_neighbor * k
        and row_cost >= costs().cuda.prefilter_min_query_instructions
        and row_cost * max(route.x.n_rows, MAX_TILE // 2)
        >= costs().cuda.prefilter_min_call_instructions
        and route.metric.pruning_radius is not None
        and route.fits_tensor_cores
    )


class _DirectSearch:
    """Computes every pair."""

    def __init__(self, route: Route, budget: int, k: int) -> None:
        self._route, self._budget, self._k = route, budget, k
        self._list_bytes = k * (route.dtype.itemsize + 8) + MAX_TILE * route.dtype.itemsize
        self.limits = route.limits(budget, row_bytes=(3 * self._list_bytes, 0))
        self._pairs = route.direct(UNBATCHED, self.limits)

    def run(
        self, queue: ResultQueue, rows: DeviceArray, selves: DeviceArray, reports: bool = True
    ) -> Neighbours:
        """The sorted neighbours (rows, k) of prepared rows, which leave out ``selves``."""
        gpu, pairs, limits = self._route.gpu, self._pairs, self.limits
        n, m, tile = rows.shape[1], self._route.y.n_rows, pairs.loop.tile
        width, n_tiles = min(limits.columns, max(limits.pairs // n, tile)), ceil_div(n, tile)
        n_lists = min(
            _BLOCKS_PER_PROCESSOR * gpu.n_processors // n_tiles,
            min(width, m) // (_TILES_PER_LIST * tile),
            self._budget // 2 // (n_tiles * tile * self._list_bytes),
        )
        lists = Neighbours.empty(gpu, (n, mergeable(max(n_lists, 1)), self._k), self._route.dtype)
        x = pairs.loop.block(gpu, "x", rows, pairs.param_buffers)
        for columns in gen_slices(0, m, width):
            pairs.loop.nearest(
                gpu, x, pairs.y(columns), pairs.param_buffers, lists, columns.start, selves
            )
            queue.end_block(n * length(columns) if reports else 0)
        return lists.merged(gpu)


class _PrefilteredSearch:
    """Computes the pairs that pass a prefilter, and every pair of a row for which too many do."""

    def __init__(self, route: Route, budget: int, k: int) -> None:
        metric, dtype, self._route, self._k = route.metric, route.dtype, route, k
        assert metric.pruning_radius is not None
        limit = squared_limit(metric.pruning_radius)
        self._kernels = prefilter_kernels(metric.formula, limit, dtype)
        values = {**route.references(UNBATCHED)[1], **UNDERFLOW[dtype]}
        self._param_buffers = upload_params(route.gpu, self._kernels.parameters, values, dtype)
        # The half of the budget that is for pairs goes to the rows whose lists overflow.
        self._direct = _DirectSearch(route, budget // 2, k)
        packed = packed_row_bytes(route.prepare.width, n_parts=1)
        query_bytes = capacity_for(k) * (dtype.itemsize + 8) + packed
        self.limits = route.limits(budget, row_bytes=(query_bytes, packed + packed // 8))

    def run(self, queue: ResultQueue, rows: DeviceArray, selves: DeviceArray) -> Neighbours:
        note_route(RouteName.CUDA_PREFILTER)
        route, gpu, k, n = self._route, self._route.gpu, self._k, rows.shape[1]
        queries = self._kernels.start(gpu, rows, self._param_buffers, selves, k)
        width = min(self.limits.columns, _PREFILTER_SPEEDUP * self.limits.pairs // n + 1)
        for columns in gen_slices(0, route.y.n_rows, width):
            y = route.prepare(route.y, UNBATCHED, columns)
            self._kernels.offer(gpu, queries, y, self._param_buffers, columns.start)
            del y
            queue.end_block(n * length(columns))
        found = queries.found[0, :, :k]
        overflowed = np.flatnonzero(gpu.download(queries.counts)() != k)
        for part in gen_slices(0, len(overflowed), self._direct.limits.rows):
            chosen = gpu.upload(overflowed[part])
            own = selves[:, :, chosen] if selves.size else selves
            found[chosen] = self._direct.run(queue, rows[:, chosen], own, reports=False)
        return found
