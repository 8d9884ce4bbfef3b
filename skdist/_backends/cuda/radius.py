"""Radius searches on a GPU: the graph, which is sorted on the host, and the counts of its rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from skdist._backends.cuda.filters import upload_filter
from skdist._backends.cuda.route import Pairs, Route
from skdist._backends.cuda.streaming import queued_blocks
from skdist._core.results import graph_index_dtype
from skdist._core.searches import GraphArrays, RadiusSearch
from skdist._costs import costs
from skdist._inputs.types import Array
from skdist._utils.chunking import UNBATCHED, gen_slices, length
from skdist._utils.memory import GRAPH_ADVICE, check_fits, grow
from skdist._utils.reporting import progress_bar
from skdist_kernels.cuda.launch import ceil_div
from skdist_kernels.cuda.tiles import MAX_TILE, Hits

_HIT_BYTES = 4 * 24
"""The scratch for one hit: its row, column and distance, which are copied four times."""

_OVERFLOW_DIVISOR = 4
"""A strip with too many hits is made this many times shorter.

A strip that fills less than this part of the room is made twice as tall, so it does not overflow
at once.
"""


def count_within(request: RadiusSearch, result: Array, route: Route, budget: int) -> None:
    """Fill the number of pairs within each query's radius, on the GPU or on the host."""
    gpu = route.gpu
    n, m = route.x.n_rows, route.y.n_rows
    pair_filter = upload_filter(gpu, request.filter, n, route.dtype)
    radii = gpu.upload(np.array(request.bound(route.dtype), route.dtype, ndmin=3))
    has_one_radius = radii.shape[2] == 1

    limits = route.limits(budget, row_bytes=(result.itemsize, 0))
    for block, pairs, queue in queued_blocks(route, limits, route.direct, slice(0, n), upper=False):
        rows = block.rows
        if block.columns.start == 0:
            counts = gpu.xp.zeros((1, 1, length(rows)), np.int64)
        pairs.loop.run_on_tiles(
            gpu,
            pairs.loop.kernel("count_within"),
            block.n_items,
            pairs.x(rows),
            pairs.y(block.columns),
            pairs.param_buffers,
            *pair_filter.for_queries(rows),
            block.columns.start,
            radii if has_one_radius else radii[:, :, rows],
            counts,
        )
        if block.columns.stop == m:
            queue.send(counts[0, 0], result[rows])


class HitSearch:
    """A search that brings the pairs within a radius to the host, one strip of queries at a time.

    A hit is a pair within the radius. Their number is not known in advance, so the height of the
    strips adapts until the hits of a strip fit the budget.
    """

    def __init__(self, route: Route, budget: int, request: RadiusSearch) -> None:
        self._route = route
        self._radii = np.broadcast_to(request.bound(route.dtype), route.x.n_rows)
        self._filter = upload_filter(route.gpu, request.filter, route.x.n_rows, route.dtype)
        self._limits = route.limits(budget)
        affordable_hits = min(budget // 2 // _HIT_BYTES, costs().cuda.max_strip_hits)
        # The hits of one query always fit.
        self._max_hits = max(affordable_hits, route.y.n_rows)

    def graph(self) -> GraphArrays:
        route = self._route
        graph = _GrowingGraph(route.x.n_rows, route.y.n_rows, route.dtype)
        for rows, hits in self._strips():
            graph.append(rows, hits)
        return graph.finish()

    def _strips(self) -> Iterator[tuple[slice, Hits]]:
        """Yield the strips of queries in their order, each with its hits."""
        route = self._route
        limits = self._limits
        n, m = route.x.n_rows, route.y.n_rows
        pairs = route.direct(UNBATCHED, limits)

        max_height = min(n, limits.rows, costs().cuda.max_strip_rows, limits.pairs // MAX_TILE)
        height = max_height
        first_row = 0
        with progress_bar(route.problem.options.progress, n * m) as report:
            while first_row < n:
                rows = slice(first_row, min(first_row + height, n))
                hits = self._search_strip(pairs, rows)
                if hits is None:
                    height = ceil_div(length(rows), _OVERFLOW_DIVISOR)
                    continue
                yield rows, hits
                if _OVERFLOW_DIVISOR * len(hits.distances) < self._max_hits:
                    height = min(2 * height, max_height)
                report(length(rows) * m)
                first_row = rows.stop

    def _search_strip(self, pairs: Pairs, rows: slice) -> Hits | None:
        """Return a strip's hits, whose rows count from its first, or None if there are too many."""
        route = self._route
        radii = self._radii[rows]
        width = min(self._limits.columns, self._limits.pairs // length(rows))
        room = self._max_hits
        parts = []
        # The kernel takes one radius, so each query's own is applied afterwards.
        pair_filter = self._filter.for_queries(rows)._replace(max_distance=radii.max())
        for columns in gen_slices(0, route.y.n_rows, width):
            hits = pairs.loop.within(
                route.gpu,
                pairs.x(rows),
                pairs.y(columns),
                pairs.param_buffers,
                first_index=columns.start,
                pair_filter=pair_filter,
                capacity=min(room, length(rows) * length(columns)),
            )
            if hits is None:
                return None
            room -= len(hits.distances)
            is_kept = hits.distances <= radii[hits.rows]
            kept = Hits(
                rows=hits.rows[is_kept],
                columns=hits.columns[is_kept],
                distances=hits.distances[is_kept],
            )
            parts.append(kept)
        return Hits(
            rows=np.concatenate([part.rows for part in parts]),
            columns=np.concatenate([part.columns for part in parts]),
            distances=np.concatenate([part.distances for part in parts]),
        )


class _GrowingGraph:
    """The three arrays of an n by m CSR graph, to which strips of rows are appended in order."""

    def __init__(self, n: int, m: int, dtype: np.dtype) -> None:
        self._distances = np.empty(0, dtype)
        self._indices: np.ndarray = np.empty(0, graph_index_dtype(0, (n, m)))
        # The length of row i is at i + 1, so that a cumulative sum gives the row starts.
        self._row_lengths = np.zeros(n + 1, np.int64)

    def append(self, rows: slice, hits: Hits) -> None:
        """Add the hits of a strip. Each row is sorted by distance, and then by index."""
        order = np.lexsort((hits.columns, hits.distances, hits.rows))
        old_size = len(self._distances)
        new_size = old_size + len(order)
        description = f"A radius graph of at least {new_size:,} entries"
        entry_bytes = self._distances.itemsize + self._indices.itemsize
        check_fits(new_size * entry_bytes, description, GRAPH_ADVICE)

        grow(self._distances, new_size, description, GRAPH_ADVICE)
        self._distances[old_size:] = hits.distances[order]
        grow(self._indices, new_size, description, GRAPH_ADVICE)
        self._indices[old_size:] = hits.columns[order]
        row_lengths = np.bincount(hits.rows, minlength=length(rows))
        self._row_lengths[rows.start + 1 : rows.stop + 1] = row_lengths

    def finish(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        row_starts = np.cumsum(self._row_lengths, out=self._row_lengths)
        return self._distances, self._indices, row_starts
