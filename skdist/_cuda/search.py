"""Neighbour search on a card: strips of queries, each walked across the references."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._cuda.delivery import delivering
from skdist._cuda.route import Pairs, Route
from skdist._progress import progress_bar
from skdist._results import GRAPH_WAYS_OUT, check_fits, graph_index_dtype
from skdist._spans import UNBATCHED, length, spans
from skdist_kernels.cuda.launch import parts
from skdist_kernels.cuda.tiles import LARGEST_TILE, NeighbourLists

_BLOCKS_PER_PROCESSOR = 4
_TILES_PER_LIST = 2  # Every pair of a list's first tile passes its bound.
_TALLEST = 2**16
_HIT_BYTES, _MOST_HITS = 96, 2**20  # As found, in pinned memory, joined and sorted.


def _skipped(skip_self: bool, rows: slice, columns: slice) -> int | None:
    return rows.start - columns.start if skip_self else None


def find_nearest(route: Route, budget: int, skip_self: bool, distances: Any, indices: Any) -> None:
    """Fill two arrays of shape (rows, k)."""
    gpu, (n, k), m = route.gpu, distances.shape, route.y.n_rows
    list_bytes = k * (route.dtype.itemsize + 8) + LARGEST_TILE * route.dtype.itemsize
    limits = route.limits(budget, row_bytes=(3 * list_bytes, 0))
    height = min(n, limits.rows, _TALLEST, limits.pairs // LARGEST_TILE)
    width = min(limits.columns, limits.pairs // height)
    pairs = route.direct(UNBATCHED, limits)
    tile = pairs.loop.tile
    with delivering(gpu, route.problem.options.progress, n * m) as delivery:
        for rows in spans(0, n, height):
            n_tiles = parts(length(rows), tile)
            n_lists = min(
                _BLOCKS_PER_PROCESSOR * gpu.n_processors // n_tiles,
                min(width, m) // (_TILES_PER_LIST * tile),
                budget // 2 // (n_tiles * tile * list_bytes),
            )
            lists = NeighbourLists(gpu, max(n_lists, 1), length(rows), k, route.dtype)
            for columns in spans(0, m, width):
                blocks = pairs.x(rows), pairs.y(columns)
                skipped = _skipped(skip_self, rows, columns)
                pairs.loop.nearest(gpu, *blocks, pairs.tables, lists, columns.start, skipped)
                del blocks
                if columns.stop == m:
                    for found, result in zip(lists.merged(gpu), (distances, indices), strict=True):
                        delivery.send(found, result[rows])
                delivery.end_block(length(rows) * length(columns))
            del lists


class RadiusSearch:
    """Builds the graph on the host, from strips low enough for their hits to fit the budget."""

    def __init__(self, route: Route, budget: int, radius: Any, skip_self: bool) -> None:
        self._route, self._radius, self._skip_self = route, radius, skip_self
        self._limits = route.limits(budget)
        # One row always fits.
        self._capacity = max(min(budget // 2 // _HIT_BYTES, _MOST_HITS), route.y.n_rows)

    def run(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        route, limits = self._route, self._limits
        n, m = route.x.n_rows, route.y.n_rows
        pairs, counts = route.direct(UNBATCHED, limits), np.zeros(n + 1, np.int64)
        values = np.empty(0, route.dtype)
        indices: np.ndarray = np.empty(0, graph_index_dtype(0, (n, m)))
        height = tallest = min(n, limits.rows, _TALLEST, limits.pairs // LARGEST_TILE)
        first = 0
        with progress_bar(route.problem.options.progress, n * m) as report:
            while first < n:
                rows = slice(first, min(first + height, n))
                hits = self._strip(pairs, rows)
                if hits is None:
                    height = parts(length(rows), 4)
                    continue
                i, j, found = hits
                order, start = np.lexsort((j, found, i)), len(values)
                size = start + len(found)
                what = f"A radius graph of at least {size:,} entries"
                check_fits(size * (values.itemsize + indices.itemsize), what, GRAPH_WAYS_OUT)
                for whole, part in ((values, found), (indices, j)):
                    whole.resize(size, refcheck=False)  # In place, and so never beside a copy.
                    whole[start:] = part[order]
                counts[1:][rows] = np.bincount(i, minlength=length(rows))
                if 4 * len(found) < self._capacity:
                    height = min(2 * height, tallest)
                if report is not None:
                    report(length(rows) * m)
                first = rows.stop
        return values, indices, np.cumsum(counts, out=counts)

    def _strip(self, pairs: Pairs, rows: slice) -> list[np.ndarray] | None:
        """The rows within the strip, the columns and the values, or None if there are too many."""
        route, room, hits = self._route, self._capacity, []
        width = min(self._limits.columns, self._limits.pairs // length(rows))
        for columns in spans(0, route.y.n_rows, width):
            own = self._radius, _skipped(self._skip_self, rows, columns)
            capacity = min(room, length(rows) * length(columns))
            found = pairs.loop.within(
                route.gpu, pairs.x(rows), pairs.y(columns), pairs.tables, *own, capacity
            )
            if found is None:
                return None
            (i, j), values = found
            hits.append((i, j + columns.start, values))
            room -= len(values)
        return [np.concatenate(each) for each in zip(*hits, strict=True)]
