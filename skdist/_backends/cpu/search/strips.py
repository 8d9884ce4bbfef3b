"""How a search is shared among threads: in strips of queries, each walked across the references."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from skdist._backends.cpu.blocks import Limits, even_step
from skdist._backends.cpu.search.estimate import keeps_many, max_stored_pairs
from skdist._backends.cpu.search.plan import SearchPlan
from skdist._core.problem import Problem
from skdist._costs import costs
from skdist._utils.chunking import gen_slices, length
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.cpu.search.sort_loop import sort_loop

_COLUMN_MULTIPLE = 16
"""The width of a block is a multiple of this, so that few of its tiles are partly empty."""


class Strip(NamedTuple):
    """One task of a search: some queries, and all the references or a part of them."""

    rows: slice
    columns: slice

    @property
    def n_pairs(self) -> int:
        return length(self.rows) * length(self.columns)


class Schedule:
    """Cuts the matrix of a planned search into strips and blocks, and runs the strips.

    Attributes
    ----------
    limits : the number of threads, and the largest size of a block.
    list_bytes : the memory that each thread may take for lists beside the result.
    """

    def __init__(self, problem: Problem, plan: SearchPlan) -> None:
        self._problem = problem
        self._workload = plan.workload
        self._k = plan.estimate.k
        n, m = problem.n_rows, problem.n_columns
        if plan.is_indexed:
            # The references are ready, and the time of a pair includes the selection.
            self.limits = Limits.of(plan.workload, problem.options, n * m, n)
        else:
            selection_ns = n * plan.estimate.selection_ns
            self.limits = Limits.of(plan.workload, problem.options, n * m, n + m, selection_ns)
        # Limits leaves half of a thread's budget to its pairs, and the lists take half of that.
        self.list_bytes = min(self.limits.budget // 4, costs().search.max_list_bytes)

    def _max_height(self) -> int:
        """The most queries of a strip."""
        table = costs().search
        problem = self._problem
        m = problem.n_columns
        height = self.limits.pairs // min(m, table.min_block_columns)
        if self._workload.holds_columns:
            height = min(height, self.limits.pairs // m)
        elif keeps_many(m, self._k):  # The sink is quickest if it sees whole rows at once.
            height = min(height, max_stored_pairs(problem.options, problem.dtype) // m)
        return min(max(height, table.min_strip_rows), table.max_strip_rows, self.limits.side)

    def _splits_references(self) -> bool:
        """Whether there are so few queries that the threads should share out the references."""
        table = costs().search
        n, m = self._problem.n_rows, self._problem.n_columns
        n_threads = self.limits.n_threads
        if n_threads == 1 or self._workload.holds_columns:
            return False
        if keeps_many(m, self._k) and n >= n_threads:
            return False
        return n < n_threads * table.amortizing_strip_rows and n < m // table.split_rows_per_query

    def strips(self, may_split: bool = True) -> list[Strip]:
        """Cover the matrix. Only with ``may_split`` can several strips have the same queries."""
        table = costs().search
        n, m = self._problem.n_rows, self._problem.n_columns
        n_threads = self.limits.n_threads
        max_height = self._max_height()
        if may_split and self._splits_references():
            parts = list(gen_slices(0, m, math.ceil(m / n_threads)))
            queries = gen_slices(0, n, even_step(n, max_height))
            return [Strip(rows, columns) for rows in queries for columns in parts]

        n_rounds_needed = math.ceil(n / max_height / n_threads)
        n_rounds_amortized = n // (n_threads * table.amortizing_strip_rows)
        n_rounds = max(n_rounds_needed, min(n_rounds_amortized, table.strips_per_thread))
        height = math.ceil(n / (n_rounds * n_threads))
        return [Strip(rows, slice(0, m)) for rows in gen_slices(0, n, height)]

    def blocks(self, strip: Strip, max_pairs: float = math.inf) -> Iterator[slice]:
        """Cut the references of a strip into the blocks that are offered at a time."""
        rows, columns = strip
        if self._workload.holds_columns:
            return iter([columns])
        limits = self.limits
        max_width = limits.side
        if self._problem.n_rows == 1:
            # One query packs nothing that is read again, so its blocks need not fit the cache.
            in_budget = limits.budget // 4 // max(self._workload.row_bytes, 1)
            max_width = max(in_budget, limits.side)
            if self._workload.copies_rows:
                max_width = min(max_width, costs().search.lone_query_block_factor * limits.side)
        width = min(max_width, min(limits.pairs, max_pairs) / length(rows))
        step = even_step(length(columns), width, _COLUMN_MULTIPLE)
        return gen_slices(columns.start, columns.stop, step)

    def run(self, work: Callable[[Strip, Progress], None], strips: list[Strip]) -> None:
        """Call ``work`` for each strip, under a progress bar that counts pairs."""
        n_pairs = sum(strip.n_pairs for strip in strips)
        with progress_bar(self._problem.options.progress, n_pairs) as report:
            run_tasks(work, strips, min(self.limits.n_threads, len(strips)), report)

    def threads_for_entries(self, n_entries: int) -> int:
        """Return the threads that share a pass over so many entries of the result."""
        is_large = n_entries > costs().search.min_threaded_entries
        return self.limits.n_threads if is_large else 1

    def sort_rows(self, distances: np.ndarray, indices: np.ndarray, starts: np.ndarray) -> None:
        """Sort each row of a graph in place, by distance and then by index."""
        table = costs().search
        sort = sort_loop(distances.dtype, indices.dtype)
        n_entries = len(distances)
        n_threads = self.threads_for_entries(n_entries)
        for_even_load = n_entries // (n_threads * table.strips_per_thread) + 1
        entries_at_once = min(for_even_load, table.sort_task_entries)
        first_entries = [*range(0, n_entries, entries_at_once), n_entries]
        first_rows = starts.searchsorted(first_entries).tolist()
        tasks = [slice(first, stop) for first, stop in itertools.pairwise(first_rows)]

        def sort_some(rows: slice, progress: Progress) -> None:
            sort(distances, indices, starts[rows.start : rows.stop + 1])

        run_tasks(sort_some, tasks, min(n_threads, max(len(tasks), 1)))
