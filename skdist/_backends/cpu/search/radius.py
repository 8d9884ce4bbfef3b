"""The drivers of the search for all references within a radius. A pair that it finds is a *hit*."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from skdist._backends.cpu.search.estimate import SearchEstimate
from skdist._backends.cpu.search.plan import Offer, SearchPlan, plan_scan, plan_search
from skdist._backends.cpu.search.strips import Schedule, Strip
from skdist._backends.cpu.sources.base import BlockSource
from skdist._core.problem import Problem
from skdist._core.results import graph_index_dtype
from skdist._core.searches import CountInRadius, GraphArrays, InRadius
from skdist._costs import costs
from skdist._utils.chunking import length
from skdist._utils.memory import GRAPH_ADVICE, allocate, check_fits, machine_memory
from skdist._utils.threads import NO_PROGRESS, Progress, run_tasks
from skdist_kernels.cpu.block_loops import scatter_loop
from skdist_kernels.cpu.sinks.selections import counting_sink, within_sink

_HIT_BYTES = 24
"""A listed hit has two int64 indices and a distance of up to 8 bytes."""
_GRAPH_INDEX_BYTES = 4
"""The least that a graph needs for the column of an entry."""

# The size of a huge graph is estimated from so many random patches of its matrix, of this shape.
_N_PATCHES = 256
_PATCH_ROWS = 8
_PATCH_COLUMNS = 32
_SAMPLING_ERROR_FACTOR = 2
"""The estimate must exceed the machine's memory by this factor before the search is refused."""


class Hits(NamedTuple):
    """Some hits of one strip.

    Attributes
    ----------
    pairs : shape (hits, 2). Each has a row and a column of the matrix.
    values : their distances.
    """

    pairs: np.ndarray
    values: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return self.pairs[:, 0]

    @property
    def columns(self) -> np.ndarray:
        return self.pairs[:, 1]

    def copy(self) -> Hits:
        return Hits(self.pairs.copy(), self.values.copy())


Visitor = Callable[[Hits], None]
"""Takes some hits, whose arrays are overwritten once it has returned."""


def _next_size(size: int, n_hits: int, capacity: int) -> int:
    """The rows or columns that would half fill the lists, if ``size`` of them gave so many hits."""
    return max(size * capacity // (2 * n_hits + 1), 1)


class _HitFinder:
    """Finds the hits of a strip, a block at a time, in lists of a bounded size.

    Nobody knows beforehand how many hits a block has. So each block is sized by the hits of the
    last, and a block that overflows the lists is done again in smaller ones.
    """

    def __init__(self, problem: Problem, source: BlockSource, request: InRadius) -> None:
        self._problem = problem
        self._source = source
        self._radii = np.broadcast_to(request.bound(problem.dtype), problem.n_rows)
        self._sink_filter = request.filter.for_sink(problem.dtype)
        self._sink = within_sink(self._sink_filter.rules)
        estimate = SearchEstimate.of_radii(self._radii, within_sink(()))
        self.plan = plan_search(source, estimate, request.filter)
        self.schedule = Schedule(problem, self.plan)
        self._capacity = max(self.schedule.list_bytes // _HIT_BYTES, costs().search.min_hit_entries)

    def find(self, strip: Strip, visit: Visitor, progress: Progress) -> None:
        """Call ``visit`` with all the hits of a strip, some at a time."""
        if self.plan.workload.holds_columns:
            self._find_by_rows(strip, visit, progress)
        else:
            self._find_by_columns(strip, visit, progress)

    def estimate_hits(self) -> float:
        """A low estimate of the number of hits, from scattered patches of the matrix."""
        n, m = self._problem.n_rows, self._problem.n_columns
        scan: SearchPlan = plan_scan(self._source, self.plan.estimate)
        pairs, values = self._sink.new_lists(0, self._problem.dtype)
        corners = np.random.default_rng(0).integers((n, m), size=(_N_PATCHES, 2))
        n_hits = 0
        n_pairs = 0
        for top, left in corners.tolist():
            rows = slice(top, min(top + _PATCH_ROWS, n))
            patch = Strip(rows, slice(left, min(left + _PATCH_COLUMNS, m)))
            offer = scan.start(rows, self._sink)
            n_hits += self._list_hits(offer, patch, pairs, values, NO_PROGRESS)
            n_pairs += patch.n_pairs
        # One patch may be full by chance, so that many hits are not counted.
        n_hits = max(n_hits - _PATCH_ROWS * _PATCH_COLUMNS, 0)
        return n_hits / n_pairs * n * m

    def _list_hits(
        self, offer: Offer, block: Strip, pairs: np.ndarray, values: np.ndarray, progress: Progress
    ) -> int:
        """Fill the lists with a block's hits, and return their number, which may not fit."""
        rows, columns = block
        radii = np.ascontiguousarray(self._radii[rows])
        arguments = self._sink.arguments(
            self._sink_filter, radii, pairs, values, row0=rows.start, column0=columns.start
        )
        offer(columns, arguments, progress)
        return int(arguments.n_found[0])

    def _find_by_columns(self, strip: Strip, visit: Visitor, progress: Progress) -> None:
        """Walk all the queries of a strip across its references."""
        rows = strip.rows
        # The lists hold at least one whole column, so the narrowest block cannot overflow them.
        capacity = max(min(self._capacity, strip.n_pairs), length(rows))
        pairs, values = self._sink.new_lists(capacity, self._problem.dtype)
        offer = self.plan.start(rows, self._sink)
        max_width = length(next(self.schedule.blocks(strip)))
        width = int(capacity / costs().search.expected_hit_share) // length(rows)

        first = strip.columns.start
        while first < strip.columns.stop:
            columns = slice(first, min(first + min(width, max_width), strip.columns.stop))
            block = Strip(rows, columns)
            n_hits = self._list_hits(offer, block, pairs, values, progress)
            width = _next_size(length(columns), n_hits, capacity)
            if n_hits <= capacity:
                visit(Hits(pairs[:n_hits], values[:n_hits]))
                progress.step(block.n_pairs)
                first = columns.stop

    def _find_by_rows(self, strip: Strip, visit: Visitor, progress: Progress) -> None:
        """Search all the references at once, for some queries of a strip at a time."""
        dtype = self._problem.dtype
        pairs, values = self._sink.new_lists(min(self._capacity, strip.n_pairs), dtype)
        height = costs().search.first_radius_rows

        first = strip.rows.start
        while first < strip.rows.stop:
            rows = slice(first, min(first + height, strip.rows.stop))
            block = Strip(rows, strip.columns)
            offer = self.plan.start(rows, self._sink)
            n_hits = self._list_hits(offer, block, pairs, values, progress)
            height = _next_size(length(rows), n_hits, len(values))
            if n_hits <= len(values):
                visit(Hits(pairs[:n_hits], values[:n_hits]))
                progress.step(block.n_pairs)
                first = rows.stop
            elif length(rows) == 1:  # No block is smaller, so the lists must grow.
                pairs, values = self._sink.new_lists(n_hits, dtype)


class _KeptStrip(NamedTuple):
    """A strip, and all the hits that the first pass has found in it."""

    strip: Strip
    hits: list[Hits]


class _GraphBuilder:
    """Builds the radius graph, which is allocated once, at its exact size, and never copied.

    A first pass counts the hits of each row, and keeps as many as fit in half the budget. The
    strips whose hits did not fit are searched a second time.
    """

    def __init__(self, problem: Problem, finder: _HitFinder) -> None:
        self._problem = problem
        self._finder = finder
        self._strips = finder.schedule.strips()
        # Two strips have either the same rows or none in common.
        self._row_locks = {strip.rows.start: threading.Lock() for strip in self._strips}
        self._lock = threading.Lock()
        self._n_found = 0
        self._kept: list[_KeptStrip] = []
        self._dropped: list[Strip] = []
        self._sampling_time: float = time.monotonic_ns() + costs().search.unsampled_search_ns

    def build(self) -> GraphArrays:
        problem = self._problem
        schedule = self._finder.schedule
        starts = self._count_hits()

        n_entries = int(starts[-1])
        index_dtype = np.dtype(graph_index_dtype(n_entries, (problem.n_rows, problem.n_columns)))
        values = allocate((n_entries,), problem.dtype, GRAPH_ADVICE)
        indices = allocate((n_entries,), index_dtype, GRAPH_ADVICE)
        cursors = starts[:-1].copy()

        def place_kept(kept: _KeptStrip, progress: Progress) -> None:
            while kept.hits:
                self._scatter(kept.strip, cursors, values, indices, kept.hits.pop())
                progress.step()

        def find_again(strip: Strip, progress: Progress) -> None:
            place = partial(self._scatter, strip, cursors, values, indices)
            self._finder.find(strip, place, progress)

        run_tasks(place_kept, self._kept, schedule.threads_for_entries(n_entries))
        if self._dropped:
            schedule.run(find_again, self._dropped)
        if not np.array_equal(cursors, starts[1:]):
            raise ValueError(
                "The metric gave different distances when it was asked twice about the same two "
                "rows. A radius search needs a function that always gives the same result."
            )
        schedule.sort_rows(values, indices, starts)
        return values, indices, starts

    def _scatter(
        self, strip: Strip, cursors: np.ndarray, values: np.ndarray, indices: np.ndarray, hits: Hits
    ) -> None:
        """Write each hit at the cursor of its row, if that place exists, and advance the cursor."""
        scatter = scatter_loop(values.dtype, indices.dtype)
        with self._row_locks[strip.rows.start]:
            scatter((hits.pairs, hits.values, cursors, values, indices))

    def _count_hits(self) -> np.ndarray:
        """Run the first pass, and return where each row of the graph starts, and where it ends."""
        problem = self._problem
        starts = np.zeros(problem.n_rows + 1, np.int64)
        row_counts = starts[1:]
        no_values = np.empty(0, problem.dtype)
        no_indices = np.empty(0, np.int32)
        max_kept = problem.options.budget // 2 // _HIT_BYTES

        def count_strip(strip: Strip, progress: Progress) -> None:
            copies = []

            def count(hits: Hits) -> None:
                # With no places to write to, a scatter only counts.
                self._scatter(strip, row_counts, no_values, no_indices, hits)
                self._add_to_total(len(hits.values))
                if self._n_found <= max_kept and len(hits.values):
                    copies.append(hits.copy())

            self._finder.find(strip, count, progress)
            # The count only grows. If it is still within the limit, no copy has been left out.
            with self._lock:
                if self._n_found <= max_kept:
                    self._kept.append(_KeptStrip(strip, copies))
                else:
                    self._dropped.append(strip)

        self._finder.schedule.run(count_strip, self._strips)
        return np.cumsum(starts, out=starts)

    def _add_to_total(self, n_hits: int) -> None:
        """Count some more hits, and raise MemoryError if the graph is sure not to fit."""
        with self._lock:
            self._n_found += n_hits
            # The sample takes one thread some milliseconds, which a brief search is spared.
            if time.monotonic_ns() >= self._sampling_time:
                self._sampling_time = math.inf
                self._refuse_huge_graph()
        self._check_size(self._n_found, "at least")

    def _graph_bytes(self, n_entries: float) -> float:
        return n_entries * (self._problem.dtype.itemsize + _GRAPH_INDEX_BYTES)

    def _check_size(self, n_entries: float, qualifier: str) -> None:
        what = f"A radius graph of {qualifier} {n_entries:,.0f} entries"
        check_fits(self._graph_bytes(n_entries), what, GRAPH_ADVICE)

    def _refuse_huge_graph(self) -> None:
        """Raise MemoryError if a sample shows that the graph is far too large."""
        if self._problem.n_rows * self._problem.n_columns * _HIT_BYTES < machine_memory():
            return
        n_entries = self._finder.estimate_hits()
        if self._graph_bytes(n_entries) > _SAMPLING_ERROR_FACTOR * machine_memory():
            self._check_size(n_entries, "about")


def find_within(problem: Problem, source: BlockSource, request: InRadius) -> GraphArrays:
    """The sorted radius graph of a problem that has no batch."""
    return _GraphBuilder(problem, _HitFinder(problem, source, request)).build()


def count_within(problem: Problem, source: BlockSource, request: CountInRadius) -> np.ndarray:
    """The number of hits of each query, for a problem that has no batch."""
    radii = np.broadcast_to(request.bound(problem.dtype), problem.n_rows)
    sink_filter = request.filter.for_sink(problem.dtype)
    sink = counting_sink(sink_filter.rules)
    plan = plan_search(source, SearchEstimate.of_radii(radii, counting_sink(())), request.filter)
    schedule = Schedule(problem, plan)
    counts = np.zeros(problem.n_rows, np.int64)
    lock = threading.Lock()

    def count_strip(strip: Strip, progress: Progress) -> None:
        rows = strip.rows
        own_radii = np.ascontiguousarray(radii[rows])
        own_counts = np.zeros(length(rows), np.int64)
        offer = plan.start(rows, sink)
        for block in schedule.blocks(strip):
            arguments = sink.arguments(
                sink_filter, own_radii, own_counts, row0=rows.start, column0=block.start
            )
            offer(block, arguments, progress)
            progress.step(length(rows) * length(block))
        with lock:
            counts[rows] += own_counts

    schedule.run(count_strip, schedule.strips())
    return counts


def visit_pairs_within(
    problem: Problem, source: BlockSource, request: InRadius, visit: Visitor
) -> bool:
    """Call ``visit`` with all hits, from several threads, if a tree or an index can find them.

    The result says whether that was so. If not, nothing has been visited, and the caller does
    better to compute every pair.
    """
    finder = _HitFinder(problem, source, request)
    if not finder.plan.is_indexed:
        return False

    def visit_strip(strip: Strip, progress: Progress) -> None:
        finder.find(strip, visit, progress)

    finder.schedule.run(visit_strip, finder.schedule.strips())
    return True
