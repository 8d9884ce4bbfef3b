"""Searches for so few queries that they need no strips, for the fast path.

They take prepared queries, and use the same index, segments and sinks as any other search. A lone
query takes a few microseconds, so every call and every allocation here counts.
"""

from __future__ import annotations

import numpy as np

from skdist._backends.cpu.blocks import threads_for
from skdist._backends.cpu.routes.direct import DirectRoute
from skdist._backends.cpu.search.index import Index
from skdist._backends.cpu.search.nearest import mark_empty_places
from skdist._backends.cpu.search.plan import segment_for
from skdist._backends.cpu.search.segments import Segment
from skdist._core.filters import Filter
from skdist._core.searches import GraphArrays, KNearest, NeighborLists
from skdist._costs import costs
from skdist._utils.options import Options, OptionValues, check_options
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import NO_PROGRESS, Progress, run_tasks
from skdist_kernels.cpu.search.sort_loop import sort_loop
from skdist_kernels.cpu.sinks.selections import Nearest, nearest_sink, within_sink


def is_brief(index: Index, n_queries: int, max_ns: float, splits_index: bool) -> bool:
    """Count a search, and say whether the index is built and the general path would gain nothing.

    ``splits_index`` says whether the caller's own threads can share out the references.
    """
    if not index.segments and not index.build_if_amortized(n_queries):
        return False
    # The general path shares out the queries, and the references only if they have no structure.
    is_first_query_served = splits_index or index.segments[0].has_structure
    n_shareable = n_queries - 1 if is_first_query_served else n_queries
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
    """A search for the k nearest of ``n_queries`` rows in a built index, which can be run again.

    A few queries spend their time on reading the index, and one core cannot use all the bandwidth
    of the memory. So if the index is large, each thread reads a part of it into lists of its own.
    """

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

        table = costs()
        self._duration = self._segments[0].splittable_ns(n_queries) * table.search.split_factor
        pays_for_threads = self._duration > table.blocks.min_threaded_ns
        # Longer lists are heaps, which would have to be sorted before they could be merged.
        has_sorted_lists = k <= Nearest.MAX_SORTED
        self._may_split = pays_for_threads and has_sorted_lists

    def _count_threads(self, options: Options) -> int:
        """Return the threads that pay, of which each may hold a block of rows and its distances."""
        table = costs()
        thread_bytes = table.blocks.cached_bytes + table.search.max_stored_bytes
        n_affordable = options.budget // thread_bytes
        return min(threads_for(self._duration, options.n_jobs), n_affordable)

    def run(self, x: np.ndarray, options: OptionValues) -> NeighborLists:
        """Return the lists of the prepared queries ``x``."""
        n_threads = self._count_threads(check_options(options)) if self._may_split else 1
        if n_threads > 1:
            return self.request.finish(self._scan_in_parts(x, n_threads))
        return self.request.finish(self._scan(x, self._segments, NO_PROGRESS))

    def _scan(self, x: np.ndarray, segments: list[Segment], progress: Progress) -> NeighborLists:
        """Return the sorted lists of the nearest within some segments."""
        k = self.request.k
        sink = self._sink
        # Copying short lists takes a third of the time of making and filling them.
        empty_distances, empty_indices = self._empty_lists
        distances = empty_distances.copy()
        indices = empty_indices.copy()
        arguments = sink.arguments(self._sink_filter, distances, indices)
        for segment in segments:
            segment.scan(x, sink, arguments, k, progress)
        if k > Nearest.MAX_SORTED:
            _sort_heaps(distances, indices)
        return distances, indices

    def _scan_in_parts(self, x: np.ndarray, n_threads: int) -> NeighborLists:
        """Share out the first segment, which has most of the rows. The rest are one more task."""
        note_route(RouteName.SPLIT_INDEX)
        largest, *others = self._segments
        tasks = [[part] for part in largest.parts(n_threads)]
        if others:
            tasks.append(others)
        found = []

        def scan_task(segments: list[Segment], progress: Progress) -> None:
            found.append(self._scan(x, segments, progress))

        run_tasks(scan_task, tasks, n_threads)
        return self.request.merge(*found)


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
