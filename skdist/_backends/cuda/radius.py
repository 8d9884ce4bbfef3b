"""The radius graph, found on a GPU and sorted on the host."""

from __future__ import annotations

import numpy as np

from skdist._backends.cuda.blocks import MAX_STRIP_ROWS
from skdist._backends.cuda.route import Pairs, Route
from skdist._core.results import graph_index_dtype
from skdist._core.searches import InRadius
from skdist._utils.chunking import UNBATCHED, gen_slices, length
from skdist._utils.memory import GRAPH_ADVICE, check_fits, grow
from skdist._utils.reporting import progress_bar
from skdist_kernels.cuda.launch import ceil_div
from skdist_kernels.cuda.tiles import MAX_TILE

_HIT_BYTES, _MAX_HITS = 96, 2**20  # A hit is copied four times on its way.


class RadiusSearch:
    """Builds the graph on the host, from strips of queries whose hits fit the budget."""

    def __init__(self, route: Route, budget: int, request: InRadius) -> None:
        self._route = route
        self._radii = np.broadcast_to(request.bound(route.dtype), route.x.n_rows)
        self._skip_self = request.filter.skip_self
        self._limits = route.limits(budget)
        # One row always fits.
        self._capacity = max(min(budget // 2 // _HIT_BYTES, _MAX_HITS), route.y.n_rows)

    def run(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        route, limits = self._route, self._limits
        n, m = route.x.n_rows, route.y.n_rows
        pairs, counts = route.direct(UNBATCHED, limits), np.zeros(n + 1, np.int64)
        values = np.empty(0, route.dtype)
        indices: np.ndarray = np.empty(0, graph_index_dtype(0, (n, m)))
        height = max_height = min(n, limits.rows, MAX_STRIP_ROWS, limits.pairs // MAX_TILE)
        first = 0
        with progress_bar(route.problem.options.progress, n * m) as report:
            while first < n:
                rows = slice(first, min(first + height, n))
                hits = self._strip(pairs, rows)
                if hits is None:
                    height = ceil_div(length(rows), 4)
                    continue
                i, j, found = hits
                order, start = np.lexsort((j, found, i)), len(values)
                size = start + len(found)
                what = f"A radius graph of at least {size:,} entries"
                check_fits(size * (values.itemsize + indices.itemsize), what, GRAPH_ADVICE)
                for whole, part in ((values, found), (indices, j)):
                    grow(whole, size, what, GRAPH_ADVICE)
                    whole[start:] = part[order]
                counts[1:][rows] = np.bincount(i, minlength=length(rows))
                if 4 * len(found) < self._capacity:
                    height = min(2 * height, max_height)
                report(length(rows) * m)
                first = rows.stop
        return values, indices, np.cumsum(counts, out=counts)

    def _strip(self, pairs: Pairs, rows: slice) -> list[np.ndarray] | None:
        """The rows within the strip, the columns and the values, or None if there are too many."""
        route, room, hits, radii = self._route, self._capacity, [], self._radii[rows]
        width = min(self._limits.columns, self._limits.pairs // length(rows))
        for columns in gen_slices(0, route.y.n_rows, width):
            own = radii.max(), rows.start - columns.start if self._skip_self else None
            capacity = min(room, length(rows) * length(columns))
            found = pairs.loop.within(
                route.gpu, pairs.x(rows), pairs.y(columns), pairs.param_buffers, *own, capacity
            )
            if found is None:
                return None
            (i, j), values = found
            kept = values <= radii[i]
            hits.append((i[kept], j[kept] + columns.start, values[kept]))
            room -= len(values)
        return [np.concatenate(each) for each in zip(*hits, strict=True)]
