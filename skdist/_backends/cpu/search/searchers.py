"""Neighbour search: strips of queries, each walked across the references block by block."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from skdist._backends.cpu.blocks import Limits, even_step, fed_pairs, keeps_many
from skdist._backends.cpu.search.index import indexed_blocks
from skdist._backends.cpu.search.segments import Wanted
from skdist._backends.cpu.sources.base import BlockSource, Search
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._core.problem import Problem
from skdist._core.results import graph_index_dtype
from skdist._core.searches import InRadius, KNearest
from skdist._utils.chunking import Items, gen_slices, item_groups, length, sample_rows
from skdist._utils.memory import GRAPH_ADVICE, allocate, check_fits, machine_memory
from skdist._utils.options import MIB
from skdist._utils.reporting import progress_bar
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import run_yielding_tasks
from skdist_kernels.cpu.block_loops import feed_loop, scatter_loop
from skdist_kernels.cpu.search.sort_loop import sort_loop
from skdist_kernels.cpu.sinks.selections import (
    ALL_COLUMNS,
    NEAREST,
    WITHIN,
    Nearest,
    NearestArguments,
    WithinArguments,
)

_INT64 = np.dtype(np.int64)
_GOOD_HEIGHT = 256  # So many queries amortise packing the references.
_ENTRY_BYTES = 24
_MAX_ITEM_PAIRS = 2**18

Strip = tuple[slice, slice]
Hits = tuple[np.ndarray, np.ndarray]


class Searcher:
    def __init__(self, problem: Problem, source: BlockSource, wanted: Wanted) -> None:
        self.options, self.dtype, self.k = problem.options, problem.dtype, wanted.k
        self.n, self.m = n, m = problem.n_rows, problem.n_columns
        indexed = self._indexed(source, wanted)
        self.source = indexed or source
        n_rows, other_ns = (n, 0) if indexed else (n + m, n * wanted.selection_ns)
        self.limits = Limits.of(self.source, self.options, n * m, n_rows, other_ns)

    def _indexed(self, source: BlockSource, wanted: Wanted) -> BlockSource | None:
        return indexed_blocks(source, wanted)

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
        # One query packs nothing that would be read again, so its blocks need not fit the cache.
        most = self.limits.budget // 4 // max(self.source.row_bytes, 1) if self.n == 1 else 0
        side = min(max(most, self.limits.side), 4 * self.limits.side)
        width = min(side, min(self.limits.pairs, max_pairs) / length(rows))
        return gen_slices(columns.start, columns.stop, even_step(length(columns), width, 16))

    def _run(self, work: Callable[[Strip], Iterator[int]], strips: list[Strip]) -> None:
        n_pairs = sum(length(rows) * length(columns) for rows, columns in strips)
        with progress_bar(self.options.progress, n_pairs) as report:
            run_yielding_tasks(work, strips, min(self.limits.n_threads, len(strips)), report)

    def _sort_rows(self, values: np.ndarray, indices: np.ndarray, starts: np.ndarray) -> None:
        sort = sort_loop(self.dtype, indices.dtype)
        n_threads = self.limits.n_threads if len(values) > 20_000 else 1
        edges = starts.searchsorted([*range(0, len(values), 2**14), len(values)]).tolist()

        def work(rows: tuple[int, int]) -> Iterator[int]:
            yield sort(values, indices, starts[rows[0] : rows[1] + 1])

        run_yielding_tasks(work, itertools.pairwise(edges), n_threads)


class NearestSearcher(Searcher):
    sink = NEAREST

    def __init__(self, problem: Problem, source: BlockSource, request: KNearest) -> None:
        k, self._skip_self = request.k, int(request.filter.skip_self)
        self._allowed = ALL_COLUMNS if request.filter.allowed is None else request.filter.allowed
        n_bytes = problem.n_rows * k * (problem.dtype.itemsize + 8)
        check_fits(n_bytes, f"A result of shape {problem.n_rows, k}", GRAPH_ADVICE)
        super().__init__(problem, source, Wanted.nearest(k, problem.n_columns, problem.dtype))

    def _arguments(self, *first: Any) -> Any:
        """The sink's arguments, from those up to ``n_met``."""
        return NearestArguments._make((*first, self._skip_self, self._allowed, 1))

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
            offer = self.source.search(rows, self.sink, k)
            # Long lists make each pair slower.
            for block in self._blocks(strip, 2**21 if k > 100 else math.inf):
                n_met = block.start - columns.start
                arguments = self._arguments(rows.start, block.start, *lists, n_met)
                yield from (0 for _ in offer(block, arguments) or ())
                yield length(rows) * length(block)

        self._run(work, strips)
        if len(parts) == 1 and k <= Nearest.MAX_SORTED:
            return distances, indices
        self._sort_rows(
            distances.ravel(), indices.ravel(), np.arange(n + 1, dtype=_INT64) * distances.shape[1]
        )
        return np.ascontiguousarray(distances[:, :k]), np.ascontiguousarray(indices[:, :k])


def _found_minima(values: np.ndarray, distances: np.ndarray, indices: np.ndarray) -> bool:
    """Fill lists of one neighbour, with no branch to mispredict. It fails where a row has NaN."""
    places = values.argmin(axis=-1, keepdims=True)
    starts = np.arange(0, values.size, values.shape[-1]).reshape(places.shape)
    indices[:], distances[:] = places, values.take(starts + places)
    return not np.isnan(distances).any()


def nearest_in_batch(problem: Problem, source: BlockSource, request: KNearest) -> Any:
    """Search many batch items at a time. The result is None unless they are dense and small."""
    n, m, k, dtype = problem.n_rows, problem.n_columns, request.k, problem.dtype
    if not isinstance(source, DenseBlocks) or n * m > _MAX_ITEM_PAIRS or k > Nearest.MAX_SORTED:
        return None
    note_route(RouteName.BATCHED_SEARCH)
    n_items, shape = math.prod(problem.batch), request.shape(problem)
    distances, indices = (allocate(shape, each, GRAPH_ADVICE) for each in (dtype, _INT64))
    selection_ns = n_items * n * Wanted.nearest(k, m, dtype).selection_ns
    limits = Limits.of(source, problem.options, n_items * n * m, n_items * (n + m), selection_ns)
    size = min(_MAX_ITEM_PAIRS // (n * m), limits.side // (n + m), n_items // limits.n_threads)

    def work(items: Items) -> Iterator[int]:
        x, y = (source.prepare(each, items, slice(None)) for each in (source.x, source.y))
        lists = distances[items], indices[items]
        values = source.route.values(x, y)
        if k > 1 or request.filter.skip_self or not _found_minima(values, *lists):
            lists[0][:], lists[1][:] = np.nan, Nearest.NO_INDEX
            arguments = NearestArguments(0, 0, *lists, 0, request.filter.skip_self)
            feed_loop(NEAREST, dtype)((values, *arguments))
        yield values.size

    with progress_bar(problem.options.progress, n_items * n * m) as report:
        groups = item_groups(problem.batch, max(size, 1)) if n_items else ()
        run_yielding_tasks(work, groups, limits.n_threads, report)
    return distances, indices


class RadiusSearcher(Searcher):
    """Counts first, keeping what fits in the budget. What does not is found a second time.

    So the graph is allocated once, at its exact size, and is never copied.
    """

    def __init__(self, problem: Problem, source: BlockSource, request: InRadius) -> None:
        self._radii = np.broadcast_to(request.bound(problem.dtype), problem.n_rows)
        self._skip_self, self._plain, self._lock = (
            int(request.filter.skip_self),
            source,
            threading.Lock(),
        )
        self._allowed = ALL_COLUMNS if request.filter.allowed is None else request.filter.allowed
        typical = np.sort(self._radii[sample_rows(problem.n_rows, 16)])
        typical = typical[len(typical) // 2 :][:1]
        super().__init__(problem, source, Wanted(WITHIN, lambda n: WITHIN.counting(typical), 0, 0))
        self._capacity = max(min(self.limits.budget // 4, 4 * MIB) // _ENTRY_BYTES, 4096)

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
            for (_, values), n_pairs in self._find_by_columns(self._plain, patch):
                found, seen = found + len(values), seen + n_pairs
        # One patch may be dense by chance, and the factor of 2 covers the sampling error.
        estimate = max(found - 8 * 32, 0) / seen * self.n * self.m
        if estimate * (self.dtype.itemsize + 4) > 2 * machine_memory():
            self._check_size(estimate, "about")

    def _find(self, strip: Strip) -> Iterator[tuple[Hits, int]]:
        """Yield the hits of each block, in buffers that the next one reuses, and its size."""
        if self.source.holds_columns:
            return self._find_by_rows(strip)
        return self._find_by_columns(self.source, strip)

    def _list(self, offer: Search, block: Strip, lists: Hits) -> Generator[Any, None, int]:
        """Fill the lists, yielding no hits meanwhile. Return the count, which may exceed them."""
        (rows, columns), count = block, np.zeros(1, np.int64)
        radii = np.ascontiguousarray(self._radii[rows])
        given = WithinArguments(rows.start, columns.start, radii, count, *lists, self._skip_self)
        given = given._replace(allowed=self._allowed)
        yield from (((lists[0][:0], lists[1][:0]), 0) for _ in offer(columns, given) or ())
        return int(count[0])

    def _find_by_columns(self, source: BlockSource, strip: Strip) -> Iterator[tuple[Hits, int]]:
        rows, first, stop = strip[0], strip[1].start, strip[1].stop
        capacity = max(min(self._capacity, length(rows) * length(strip[1])), length(rows))
        pairs, found = lists = WITHIN.new_lists(capacity, self.dtype)
        offer, max_width = source.search(rows, WITHIN, 0), length(next(self._blocks(strip)))
        width = min(max_width, 8 * capacity // length(rows))
        while first < stop:
            columns = slice(first, min(first + width, stop))
            n_hits = yield from self._list(offer, (rows, columns), lists)
            width = min(_next_size(length(columns), n_hits, capacity), max_width)
            if n_hits <= capacity:
                first = columns.stop
                yield (pairs[:n_hits], found[:n_hits]), length(rows) * length(columns)

    def _find_by_rows(self, strip: Strip) -> Iterator[tuple[Hits, int]]:
        first, stop, height = strip[0].start, strip[0].stop, 64
        capacity = min(self._capacity, length(strip[0]) * self.m)
        pairs, found = WITHIN.new_lists(capacity, self.dtype)
        while first < stop:
            rows = slice(first, min(first + height, stop))
            offer = self.source.search(rows, WITHIN, 0)
            n_hits = yield from self._list(offer, (rows, strip[1]), (pairs, found))
            height = _next_size(length(rows), n_hits, len(found))
            if n_hits <= len(found):
                pairs[:n_hits, 0] += first - strip[0].start
                first = rows.stop
                yield (pairs[:n_hits], found[:n_hits]), length(rows) * self.m
            elif length(rows) == 1:
                pairs, found = WITHIN.new_lists(n_hits, self.dtype)


def _next_size(size: int, n_hits: int, capacity: int) -> int:
    """Aim to fill half the lists next time. A block that overflowed them is done again."""
    return max(size * capacity // (2 * n_hits + 1), 1)


def _key(strip: Strip) -> tuple[int, int]:
    return strip[0].start, strip[1].start
