"""Searches that are so brief that they need no strips and no threads, for the fast path.

They take prepared queries, and use the same index, segments and sinks as any other search. A lone
query takes a few microseconds, so every call and every allocation here counts.
"""

from __future__ import annotations

import numpy as np

from skdist._backends.cpu.routes.direct import DirectRoute
from skdist._backends.cpu.search.index import Index
from skdist._backends.cpu.search.nearest import mark_empty_places
from skdist._backends.cpu.search.plan import segment_for
from skdist._core.filters import Filter
from skdist._core.searches import GraphArrays, KNearest, NeighborLists
from skdist._costs import costs
from skdist._utils.threads import NO_PROGRESS
from skdist_kernels.cpu.search.sort_loop import sort_loop
from skdist_kernels.cpu.sinks.selections import Nearest, nearest_sink, within_sink


def is_brief(index: Index, n_queries: int, max_ns: float) -> bool:
    """Count a search, and say whether the index is built and more threads would not pay."""
    if not index.segments and not index.build_if_amortized(n_queries):
        return False
    # One query in a tree or in codes cannot be shared among threads, however long it takes.
    n_shareable = n_queries - 1 if index.segments[0].has_structure else n_queries
    return n_shareable * index.query_ns <= max_ns


def _sort_heaps(distances: np.ndarray, indices: np.ndarray) -> None:
    """Sort lists that are too long for the sink to have kept them in order."""
    n_queries, k = distances.shape
    mark_empty_places(indices)
    starts = np.arange(n_queries + 1, dtype=np.int64) * k
    sort_loop(distances.dtype, indices.dtype)(distances.ravel(), indices.ravel(), starts)


def nearest_of_all_pairs(
    route: DirectRoute, x: np.ndarray, y: np.ndarray, request: KNearest
) -> NeighborLists:
    """The k nearest of the prepared rows ``y``, for a request whose lists all fill up."""
    k = request.k
    sink_filter = request.filter.for_sink(route.dtype)
    sink = nearest_sink(sink_filter.rules)
    distances, indices = sink.new_lists(len(x), k, route.dtype)
    route.feed(x, y, sink, sink.arguments(sink_filter, distances, indices))
    if k > Nearest.MAX_SORTED:
        _sort_heaps(distances, indices)
    return request.finish((distances, indices))


class NearestInIndex:
    """A search for the k nearest of ``n_queries`` rows in a built index, which can be run again."""

    def __init__(self, index: Index, request: KNearest, n_queries: int) -> None:
        k = request.k
        dtype = index.references.dtype
        self.request = request
        self._sink_filter = request.filter.for_sink(dtype)
        self._sink = nearest_sink(self._sink_filter.rules)
        self._segments = [
            segment_for(each, request.filter, k, n_queries) for each in index.segments
        ]
        self._empty_lists = self._sink.new_lists(n_queries, k, dtype, request.bound(dtype))

    def run(self, x: np.ndarray) -> NeighborLists:
        """Return the lists of the prepared queries ``x``."""
        k = self.request.k
        sink = self._sink
        # Copying short lists takes a third of the time of making and filling them.
        empty_distances, empty_indices = self._empty_lists
        distances = empty_distances.copy()
        indices = empty_indices.copy()
        arguments = sink.arguments(self._sink_filter, distances, indices)
        for segment in self._segments:
            segment.scan(x, sink, arguments, k, NO_PROGRESS)
        if k > Nearest.MAX_SORTED:
            _sort_heaps(distances, indices)
        return self.request.finish((distances, indices))


def within_in_index(
    index: Index, x: np.ndarray, radii: np.ndarray, pair_filter: Filter
) -> GraphArrays | None:
    """The sorted radius graph from a built index, or None if it has too many entries to be brief.

    ``radii`` has the dtype of the distances, and one element or one for each query.
    """
    table = costs().search
    dtype = index.references.dtype
    sink_filter = pair_filter.for_sink(dtype)
    sink = within_sink(sink_filter.rules)

    # The sink counts all hits, so if the first lists are too short, the second are just right.
    capacity = table.first_hit_entries * len(x)
    while True:
        pairs, values = sink.new_lists(capacity, dtype)
        arguments = sink.arguments(sink_filter, radii, pairs, values)
        for segment in index.segments:
            segment_for(segment, pair_filter, 0, len(x)).scan(x, sink, arguments, 0, NO_PROGRESS)
        n_hits = int(arguments.n_found[0])
        if n_hits <= capacity:
            break
        if n_hits > table.max_brief_hit_entries:
            return None
        capacity = n_hits

    starts = np.zeros(len(x) + 1, np.int64)
    if len(x) == 1:
        starts[1] = n_hits
        values = values[:n_hits].copy()
        indices = pairs[:n_hits, 1].copy()
    else:
        rows = pairs[:n_hits, 0]
        starts[1:] = np.bincount(rows, minlength=len(x)).cumsum()
        by_row = rows.argsort()
        values = values[by_row]
        indices = pairs[by_row, 1]
    sort_loop(dtype, indices.dtype)(values, indices, starts)
    return values, indices, starts
