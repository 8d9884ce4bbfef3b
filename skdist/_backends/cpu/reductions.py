"""Reductions of whole rows on the CPU.

A task owns some rows, and takes their columns in rising order, in blocks that start on whole runs.
So no bit depends on how the work is cut. For narrow rows a sink sits in the tile loop. Otherwise
the distances take far longer than a block's way through the cache, so any source's block will do.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Generator, Iterator
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

from skdist._backends.cpu.blocks import MAX_BLOCK_NS, Limits, cut_matrix
from skdist._backends.cpu.sources.base import BlockSource
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._core.folds import RowFold
from skdist._core.problem import Problem
from skdist._core.silhouette import Silhouette
from skdist._utils.chunking import UNBATCHED, Block, gen_slices, item_groups, length, round_up
from skdist._utils.options import MIB
from skdist._utils.reporting import progress_bar
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import run_yielding_tasks
from skdist_kernels.cpu.block_loops import feed_loop, transpose_loop
from skdist_kernels.cpu.dense.tile_loop import tile_loop
from skdist_kernels.cpu.sinks.base import Sink, StoreArguments
from skdist_kernels.cpu.sinks.fold import RUN, FoldArguments, FoldSink, lanes_for
from skdist_kernels.cpu.sinks.histogram import label_sums_loop
from skdist_kernels.cpu.sinks.span import MAX_LANES, new_spare
from skdist_kernels.expression import cost

_BLOCK_BYTES = 2 * MIB
_MIN_SYMMETRIC_BYTES = 192  # In a row. Below this, a transpose takes longer than the distances.
_MAX_FUSED_FEATURES, _MAX_FUSED_OUTPUTS, _MIN_FUSED_PAIRS = 23, 16, 2**22
_FUSED_SHAPE = 192, 8192
"""The tile loop's order follows a block's shape, so this must not depend on the options."""

Values = Callable[[], np.ndarray]


def padded_block(shape: tuple[int, ...], dtype: np.dtype, empty: Any = np.empty) -> np.ndarray:
    """Its rows end on whole vectors. They are no power of two apart, which would thrash a cache."""
    pitch = round_up(shape[-1], lanes_for(dtype))
    return empty((*shape[:-1], pitch + 16 * (pitch % 128 == 0)), dtype)[..., : shape[-1]]


class _Buffer(threading.local):
    """Each thread's memory for one block after another. New pages would take longer to touch."""

    memory = np.empty(0)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if len(self.memory) < (size := math.prod(shape)):
            self.memory = np.empty(size, dtype)
        return self.memory[:size].reshape(shape)


class Feeder:
    """Gets blocks of distances to a sink, in steps that let Ctrl-C through."""

    def __init__(self, problem: Problem, source: BlockSource, sink_ns: float) -> None:
        self.problem, self.source, self.batch = problem, source, problem.batch
        n, m, n_items = problem.n_rows, problem.n_columns, math.prod(problem.batch)
        self.n_pairs = n_items * n * m
        source.prepare_to_store()
        sizes = self.n_pairs, n_items * (n + m), self.n_pairs * sink_ns
        self.limits = limits = Limits.of(source, problem.options, *sizes)
        n_bytes = min(max(limits.budget // 4, MIB // 8), _BLOCK_BYTES)
        # Thousands of outputs leave the cache, and take far longer than the distances.
        self.sink_pairs = max(int(MAX_BLOCK_NS / 4 / sink_ns), 16 * RUN)
        self.max_pairs = min(n_bytes // problem.dtype.itemsize, limits.pairs, self.sink_pairs)
        is_narrow = isinstance(source, DenseBlocks) and source.x.n_features <= _MAX_FUSED_FEATURES
        self.can_fuse = is_narrow and not problem.batch and n * m >= _MIN_FUSED_PAIRS
        self._for_values, self._for_transposed = _Buffer(), _Buffer()

    def transposed(self, values: np.ndarray) -> np.ndarray:
        shape = len(values), values.shape[2], values.shape[1]
        out = padded_block(shape, values.dtype, self._for_transposed.empty)
        transpose_loop(values.dtype)((values, out))
        return out

    def values(self, block: Block) -> Generator[int, None, np.ndarray]:
        note_route(RouteName.CACHED_BLOCKS)
        items, rows, columns = block
        shape = block.n_items, length(rows), length(columns)
        out, limits = padded_block(shape, self.problem.dtype, self._for_values.empty), self.limits
        for strip in gen_slices(rows.start, rows.stop, limits.side):
            width = min(limits.side, max(2 * limits.pairs // length(strip), 1))
            for part in gen_slices(columns.start, columns.stop, width):
                corner = strip.start - rows.start, part.start - columns.start
                self.source.store(Block(items, strip, part), StoreArguments(*corner, out))
                yield 0
        return out

    def feed(self, block: Block, sink: Sink, arguments: Any, is_fused: bool) -> Iterator[int]:
        source, dtype = self.source, self.problem.dtype
        if is_fused:
            note_route(RouteName.FUSED_TILE)
            assert isinstance(source, DenseBlocks)
            x, y = map(source.prepare, (source.x, source.y), [UNBATCHED] * 2, block[1:])
            tile_loop(source.route.formula, dtype, sink)(x, y, source.route.param_buffer, arguments)
        else:
            values = yield from self.values(block)
            feed_loop(sink, dtype)((values, *arguments))

    def run(self, work: Callable[[Any], Iterator[int]], *rounds: Any) -> None:
        """Each round of tasks ends before the next begins."""
        with progress_bar(self.problem.options.progress, self.n_pairs) as report:
            for tasks in rounds:
                run_yielding_tasks(work, tasks, self.limits.n_threads, report)

    def blocks(self, upper: bool) -> Iterator[Block]:
        """Cover the matrix or its upper triangle, for a sink that takes pairs in any order."""
        limits, problem = self.limits._replace(pairs=self.max_pairs), self.problem
        rows = slice(0, problem.n_rows)
        return cut_matrix(self.source, limits, self.batch, rows, problem.n_columns, upper)


class _Rows(Protocol):
    """The running state of the rows of a block."""

    def add(self, columns: slice, values: Values, transposed: Values) -> None:
        """Take in the next columns, in whichever of the two forms suits."""

    def deliver(self) -> None: ...


class _RowWalk:
    """Takes each row across all columns. ``start`` makes the state for the rows of a block."""

    def __init__(
        self, feeder: Feeder, start: Callable[[Block], _Rows], row_bytes: int, column_bytes: int = 1
    ) -> None:
        self.feeder, self.start, self.row_bytes = feeder, start, row_bytes
        self.max_width = min(feeder.limits.side, feeder.limits.budget // 4 // column_bytes)
        self.n, self.m = feeder.problem.n_rows, feeder.problem.n_columns

    def run(self) -> None:
        if self._can_use_symmetry():
            self._run_symmetric()
        else:
            self.feeder.run(self._walk, self._strips())

    def _strips(self) -> Iterator[Block]:
        feeder, limits, n, m = self.feeder, self.feeder.limits, self.n, self.m
        max_rows = max(limits.budget // 4 // self.row_bytes, 1)
        height = min(feeder.max_pairs // round_up(min(m, 2 * RUN), 32), limits.side, max_rows)
        n_items = min(height // n, feeder.max_pairs // (n * m), limits.side // m)
        n_strips = math.ceil(n / max(height, 1))
        if math.prod(feeder.batch) < limits.n_threads:
            n_strips = round_up(n_strips, limits.n_threads)
        for items in item_groups(feeder.batch, max(n_items, 1)):
            for rows in gen_slices(0, n, math.ceil(n / n_strips)):
                yield Block(items, rows, slice(0, m))

    def _walk(self, strip: Block) -> Iterator[int]:
        feeder, state = self.feeder, self.start(strip)
        width = min(feeder.max_pairs // length(strip.rows), self.max_width)
        for columns in gen_slices(0, self.m, max(width // RUN, 1) * RUN):
            values = yield from feeder.values(strip._replace(columns=columns))
            state.add(columns, values.view, partial(feeder.transposed, values))
            yield values.size
        state.deliver()

    def _can_use_symmetry(self) -> bool:
        problem, source, limits = self.feeder.problem, self.feeder.source, self.feeder.limits
        if problem.batch or not isinstance(source, DenseBlocks):
            return False
        pays = (
            source.route.row_bytes >= _MIN_SYMMETRIC_BYTES and self.n > 2 * RUN * limits.n_threads
        )
        fits = 4 * RUN**2 * problem.dtype.itemsize <= limits.budget
        fits &= self.n * self.row_bytes <= problem.options.budget // 4
        fits &= self.feeder.sink_pairs >= RUN**2
        return pays and fits and problem.is_symmetric

    def _run_symmetric(self) -> None:
        """The blocks (i, j) with one sum i + j share no row, and come in each row's own order."""
        note_route(RouteName.SYMMETRIC_BLOCKS)
        strips = list(gen_slices(0, self.n, RUN))
        states = [self.start(Block(UNBATCHED, rows, slice(0, self.n))) for rows in strips]

        def work(place: tuple[int, int]) -> Iterator[int]:
            i, j = place
            values = yield from self.feeder.values(Block(UNBATCHED, strips[i], strips[j]))
            transposed = cache(partial(self.feeder.transposed, values))
            states[i].add(strips[j], values.view, transposed)
            if i != j:
                states[j].add(strips[i], transposed, values.view)
            yield values.size * (1 if i == j else 2)

        def blocks_with(total: int) -> Iterator[tuple[int, int]]:
            return ((i, total - i) for i in range(max(total + 1 - len(strips), 0), total // 2 + 1))

        self.feeder.run(work, *map(blocks_with, range(2 * len(strips) - 1)))
        for state in states:
            state.deliver()


class _FoldedRows:
    def __init__(self, feeder: Feeder, request: RowFold, results: Any, strip: Block) -> None:
        self.problem, self.request = feeder.problem, request
        self.results, self.strip = results, strip
        self.states = request.fold.new_states(strip.n_items, length(strip.rows), request.n_outputs)
        self.sink = FoldSink(request.fold, self.problem.dtype)
        self.runs = np.empty((request.n_outputs, 2, MAX_LANES), self.problem.dtype)
        self.runs[:] = np.reshape(request.fold.empty, (2, 1))

    def arguments(self, columns: slice) -> FoldArguments:
        request, block = self.request, self.strip._replace(columns=columns)
        corner = block.rows.start, columns.start, int(request.diagonal(self.problem))
        states = (
            self.states.reshape(*self.states.shape[:2], -1),
            new_spare(self.problem.dtype),
            self.runs.ravel(),
        )
        return FoldArguments(*corner, *states, *request.arrays(self.problem, block, MAX_LANES))

    def add(self, columns: slice, values: Values, transposed: Values) -> None:
        feed_loop(self.sink, self.problem.dtype)((values(), *self.arguments(columns)))

    def deliver(self) -> None:
        self.request.deliver(self.results, self.states, self.strip)


def fold_rows(problem: Problem, source: BlockSource, request: RowFold) -> Any:
    results = request.new_results(problem)
    work = cost(request.fold.of_pair) + cost(request.fold.merged_in_run) * request.n_outputs
    feeder = Feeder(problem, source, max(work, 1) * problem.dtype.itemsize / 200)
    start = partial(_FoldedRows, feeder, request, results)

    def walk_fused(rows: slice) -> Iterator[int]:
        state = start(Block(UNBATCHED, rows, slice(0, problem.n_columns)))
        for columns in gen_slices(0, problem.n_columns, _FUSED_SHAPE[1]):
            block = Block(UNBATCHED, rows, columns)
            yield from feeder.feed(block, state.sink, state.arguments(columns), is_fused=True)
            yield length(rows) * length(columns)
        state.deliver()

    is_thin = min(problem.n_rows, problem.n_columns) < 2 * _FUSED_SHAPE[0]
    if feeder.can_fuse and not is_thin and request.n_outputs <= _MAX_FUSED_OUTPUTS:
        feeder.run(walk_fused, gen_slices(0, problem.n_rows, _FUSED_SHAPE[0]))
    else:
        n_outputs = request.n_outputs
        _RowWalk(feeder, start, 32 * n_outputs, problem.dtype.itemsize * n_outputs).run()
    return tuple(results) if request.wants_columns else results[0]


class _ClusterSums:
    """With a row of sums for each cluster, the time is the same however many there are."""

    def __init__(self, request: Silhouette, result: np.ndarray, strip: Block) -> None:
        self.request, self.result, self.rows = request, result, strip.rows
        self.sums = np.zeros((len(request.sizes), length(strip.rows)))

    def add(self, columns: slice, values: Values, transposed: Values) -> None:
        block, rows = transposed()[0], self.rows
        if self.request.skip_self:
            own = np.arange(max(rows.start, columns.start), min(rows.stop, columns.stop))
            block[own - columns.start, own - rows.start] = 0
        label_sums_loop(block.dtype)((block, self.request.of_columns[:, columns], self.sums))

    def deliver(self) -> None:
        self.result[self.rows] = self.request.from_sums(self.sums.T, self.rows)


def silhouette(problem: Problem, source: BlockSource, request: Silhouette) -> np.ndarray:
    [result] = request.new_results(problem)
    feeder = Feeder(problem, source, 0.5 + len(request.starts) / 4)
    _RowWalk(feeder, partial(_ClusterSums, request, result), 16 * len(request.sizes)).run()
    return result
