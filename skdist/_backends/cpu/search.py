"""Neighbour search: strips of queries, each walked across the references block by block."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from skdist._backends.cpu.blocks import BlockSource, Limits, even_step, fed_pairs, keeps_many
from skdist._backends.cpu.kd_tree import Trial, kd_tree_blocks
from skdist._core.problem import Problem
from skdist._core.requests import InRadius, KNearest
from skdist._core.results import graph_index_dtype
from skdist._utils.chunking import gen_slices, length
from skdist._utils.memory import GRAPH_ADVICE, allocate, check_fits, machine_memory
from skdist._utils.options import MIB
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import run_tasks
from skdist_kernels.cpu.block_loops import scatter_loop
from skdist_kernels.cpu.selections import (
    NEAREST,
    WITHIN,
    Nearest,
    NearestArguments,
    Selection,
    WithinArguments,
)
from skdist_kernels.cpu.sort_loop import sort_loop

_INT64 = np.dtype(np.int64)
_GOOD_HEIGHT = 256  # So many queries amortise packing the references.
_ENTRY_BYTES = 24
_INSERTION_NS = 30

Strip = tuple[slice, slice]
Hits = tuple[np.ndarray, np.ndarray]


def _selection_ns(m: int, k: int) -> float:
    """About the time that a query spends on the references that enter its list."""
    each = _INSERTION_NS + min(k, Nearest.MAX_SORTED) / 8
    return k * each + m if keeps_many(m, k) else 2 * k * each * math.log(m / max(k, 1))


class Searcher:
    """A subclass gives its ``sink`` and arguments for a trial, and keeps about ``k`` a query."""

    sink: Selection

    def __init__(self, problem: Problem, source: BlockSource, skip_self: bool, k: int) -> None:
        self.options, self.dtype, self.k = problem.options, problem.dtype, k
        self.n, self.m, self.skip_self = problem.n_rows, problem.n_columns, int(skip_self)
        selection_ns = _selection_ns(self.m, k)
        tree = kd_tree_blocks(source, Trial(self.sink, self._trial_arguments, k, selection_ns))
        self.source = tree or source
        n_rows, other_ns = (self.n, 0) if tree else (self.n + self.m, self.n * selection_ns)
        self.limits = Limits.of(self.source, self.options, self.n * self.m, n_rows, other_ns)

    def _trial_arguments(self, n_rows: int) -> Any:
        raise NotImplementedError

    def _strips(self, may_split: bool = True) -> list[Strip]:
        """Queries are shared among the threads if there are enough, and references otherwise."""
        n_threads, n, m = self.limits.n_threads, self.n, self.m
        max_height = min(
            self.limits.side, 8 * _GOOD_HEIGHT, max(self.limits.pairs // min(m, 64), 16)
        )
        if self.source.holds_columns:
            max_height, may_split = min(max_height, max(self.limits.pairs // m, 16)), False
        elif keeps_many(m, self.k):  # A sink is quickest if it can see whole rows at once.
            max_height = min(max_height, max(fed_pairs(self.options, self.dtype) // m, 16))
            may_split &= n < n_threads
        if may_split and n_threads > 1 and n < min(n_threads * _GOOD_HEIGHT, m // 8):
            parts = list(gen_slices(0, m, math.ceil(m / n_threads)))
            return [
                (rows, part)
                for rows in gen_slices(0, n, even_step(n, max_height))
                for part in parts
            ]
        rounds = max(math.ceil(n / max_height / n_threads), min(n // (n_threads * _GOOD_HEIGHT), 2))
        return [
            (rows, slice(0, m)) for rows in gen_slices(0, n, math.ceil(n / (rounds * n_threads)))
        ]

    def _blocks(self, strip: Strip, max_pairs: float = math.inf) -> Iterator[slice]:
        rows, columns = strip
        if self.source.holds_columns:
            return iter([columns])
        width = min(self.limits.side, min(self.limits.pairs, max_pairs) / length(rows))
        return gen_slices(columns.start, columns.stop, even_step(length(columns), width, 16))

    def _run(self, work: Callable[[Strip], Iterator[int]], strips: list[Strip]) -> None:
        n_pairs = sum(length(rows) * length(columns) for rows, columns in strips)
        with progress_bar(self.options.progress, n_pairs) as report:
            run_tasks(work, strips, min(self.limits.n_threads, len(strips)), report)

    def _sort_rows(self, values: np.ndarray, indices: np.ndarray, starts: np.ndarray) -> None:
        sort = sort_loop(self.dtype, indices.dtype)
        n_threads = self.limits.n_threads if len(values) > 20_000 else 1
        edges = starts.searchsorted([*range(0, len(values), 2**14), len(values)]).tolist()

        def work(rows: tuple[int, int]) -> Iterator[int]:
            yield sort(values, indices, starts[rows[0] : rows[1] + 1])

        run_tasks(work, itertools.pairwise(edges), n_threads)


class NearestSearcher(Searcher):
    sink = NEAREST

    def __init__(self, problem: Problem, source: BlockSource, request: KNearest) -> None:
        k, skip_self = request.k, request.skip_self
        n_bytes = problem.n_rows * k * (problem.dtype.itemsize + 8)
        check_fits(n_bytes, f"A result of shape {problem.n_rows, k}", GRAPH_ADVICE)
        super().__init__(problem, source, skip_self, k)

    def _trial_arguments(self, n_rows: int) -> Any:
        distances, indices = NEAREST.new_lists(n_rows, self.k, self.dtype)
        return NearestArguments(0, 0, distances, indices, first=0, skip_self=0)

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        n, k, limits = self.n, self.k, self.limits
        strips = self._strips(may_split=n * k * 16 < min(limits.budget // 4, 4 * MIB))
        parts = sorted({columns.start for _, columns in strips})
        # Each part of the references has lists of its own, side by side in one row.
        distances = allocate((n, len(parts) * k), self.dtype, GRAPH_ADVICE)
        indices = allocate(distances.shape, _INT64, GRAPH_ADVICE)

        def work(strip: Strip) -> Iterator[int]:
            rows, columns = strip
            first = parts.index(columns.start) * k
            lists = distances[rows, first : first + k], indices[rows, first : first + k]
            lists[0][:], lists[1][:] = np.nan, Nearest.NO_INDEX
            offer = self.source.search(rows, NEAREST, k)
            # Long lists make each pair slower.
            for block in self._blocks(strip, 2**21 if k > 100 else math.inf):
                arguments = NearestArguments(
                    rows.start, block.start, *lists, columns.start, self.skip_self
                )
                yield from (0 for _ in offer(block, arguments) or ())
                yield length(rows) * length(block)

        self._run(work, strips)
        if len(parts) == 1 and k <= Nearest.MAX_SORTED:
            return distances, indices
        self._sort_rows(
            distances.ravel(), indices.ravel(), np.arange(n + 1, dtype=_INT64) * distances.shape[1]
        )
        return np.ascontiguousarray(distances[:, :k]), np.ascontiguousarray(indices[:, :k])


class RadiusSearcher(Searcher):
    """Counts first, keeping what fits in the budget. What does not is found a second time.

    So the graph is allocated once, at its exact size, and is never copied.
    """

    sink = WITHIN

    def __init__(self, problem: Problem, source: BlockSource, request: InRadius) -> None:
        self._radius, self._lock = np.array([request.bound(problem.dtype)]), threading.Lock()
        super().__init__(problem, source, request.skip_self, k=0)
        self._capacity = max(min(self.limits.budget // 4, 4 * MIB) // _ENTRY_BYTES, 4096)

    def _lists(self, capacity: int) -> Hits:
        return np.empty((capacity, 2), np.int64), np.empty(capacity, self.dtype)

    def _trial_arguments(self, n_rows: int) -> Any:
        return WithinArguments(0, 0, self._radius, np.zeros(1, np.int64), *self._lists(0), 0)

    def run(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._check_estimate()
        strips = self._strips()
        starts, kept = self._count(strips)
        index_dtype = np.dtype(graph_index_dtype(starts[-1], (self.n, self.m)))
        values = allocate((int(starts[-1]),), self.dtype, GRAPH_ADVICE)
        indices = allocate(values.shape, index_dtype, GRAPH_ADVICE)
        cursors, scatter = starts[:-1].copy(), scatter_loop(self.dtype, index_dtype)

        def place(rows: slice, hits: Hits) -> None:
            with self._lock:
                scatter((*hits, cursors[rows], values, indices))

        def find_again(strip: Strip) -> Iterator[int]:
            for hits, n_pairs in self._find(strip):
                place(strip[0], hits)
                yield n_pairs

        dropped = [strip for strip in strips if _key(strip) not in kept]
        for strip in strips:
            for hits in kept.pop(_key(strip), ()):
                place(strip[0], hits)
        if dropped:
            self._run(find_again, dropped)
        if not np.array_equal(cursors, starts[1:]):
            raise ValueError("The metric gave different distances for the same two rows.")
        self._sort_rows(values, indices, starts)
        return values, indices, starts

    def _count(self, strips: list[Strip]) -> tuple[np.ndarray, dict[tuple[int, int], list[Hits]]]:
        """The start of each row, and the hits of the strips that could be kept whole."""
        counts = np.zeros(self.n + 1, np.int64)
        kept: dict[tuple[int, int], list[Hits]] = {}
        n_found, room = 0, self.options.budget // 2 // _ENTRY_BYTES

        def work(strip: Strip) -> Iterator[int]:
            nonlocal n_found
            rows, pieces = strip[0], []
            for (pairs, found), n_pairs in self._find(strip):
                with self._lock:
                    counts[1:][rows] += np.bincount(pairs[:, 0], minlength=length(rows))
                    n_found += len(found)
                self._check_size(n_found, "at least")
                if n_found <= room and len(found):
                    pieces.append((pairs.copy(), found.copy()))
                yield n_pairs
            if n_found <= room:
                kept[_key(strip)] = pieces

        self._run(work, strips)
        return np.cumsum(counts, out=counts), kept

    def _check_size(self, n_entries: float, how: str) -> None:
        what = f"A radius graph of {how} {n_entries:,.0f} entries"
        check_fits(n_entries * (self.dtype.itemsize + 4), what, GRAPH_ADVICE)

    def _check_estimate(self) -> None:
        """Fail at once if scattered patches of the matrix show that the graph is far too large."""
        if self.n * self.m * _ENTRY_BYTES < machine_memory():
            return
        corners = np.random.default_rng(0).integers((self.n, self.m), size=(256, 2)).tolist()
        found = seen = 0
        for i, j in corners:
            patch = slice(i, min(i + 8, self.n)), slice(j, min(j + 32, self.m))
            for (_, values), n_pairs in self._find(patch):
                found, seen = found + len(values), seen + n_pairs
        # One patch may be dense by chance, and the factor of 2 covers the sampling error.
        estimate = max(found - 8 * 32, 0) / seen * self.n * self.m
        if estimate * (self.dtype.itemsize + 4) > 2 * machine_memory():
            self._check_size(estimate, "about")

    def _find(self, strip: Strip) -> Iterator[tuple[Hits, int]]:
        """Yield the hits of each block, in buffers that the next one reuses, and its size."""
        rows = strip[0]
        capacity = max(min(self._capacity, length(rows) * length(strip[1])), length(rows))
        pairs, found = self._lists(capacity)
        offer = self.source.search(rows, WITHIN, 0)

        first, stop = strip[1].start, strip[1].stop
        max_width = length(next(self._blocks(strip)))
        width = (
            max_width if self.source.holds_columns else min(max_width, 8 * capacity // length(rows))
        )
        while first < stop:
            columns, count = slice(first, min(first + width, stop)), np.zeros(1, np.int64)
            arguments = WithinArguments(
                rows.start, first, self._radius, count, pairs, found, self.skip_self
            )
            yield from (((pairs[:0], found[:0]), 0) for _ in offer(columns, arguments) or ())
            n_hits = int(count[0])
            # Aim to fill half the buffers next time. A block that overflowed them is done again.
            width = min(max(length(columns) * capacity // (2 * n_hits + 1), 1), max_width)
            if n_hits <= capacity:
                first = columns.stop
                yield (pairs[:n_hits], found[:n_hits]), length(rows) * length(columns)


def _key(strip: Strip) -> tuple[int, int]:
    return strip[0].start, strip[1].start
