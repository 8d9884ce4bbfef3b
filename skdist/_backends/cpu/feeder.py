"""The two ways in which a reduction's sink gets its distances on the CPU.

For narrow dense rows the sink sits in the tile loop. For any other input the distances take far
longer than a trip through the cache, so a block is stored by whichever source suits, and then fed
to the sink. That way the kernels of metrics and of sinks add up and do not multiply.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from skdist._backends.cpu.blocks import Limits, cut_matrix
from skdist._backends.cpu.sources.base import BlockSource
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._core.problem import Problem
from skdist._costs import costs
from skdist._utils.chunking import UNBATCHED, Block, gen_slices, length, round_up
from skdist._utils.reporting import progress_bar
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.cpu.block_loops import feed_loop, transpose_loop
from skdist_kernels.cpu.dense.tile_loop import tile_loop
from skdist_kernels.cpu.sinks.base import Sink, StoreArguments
from skdist_kernels.cpu.sinks.fold import lanes_for

Task = TypeVar("Task")
Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]

BUDGET_PARTS = 4
"""A thread's memory goes in equal parts to the prepared rows, a block, the states and weights."""

_CONFLICTING_PITCH = 128
"""Rows that lie a multiple of so many values apart compete for a few sets of the cache."""

_PITCH_SHIFT = 16
"""The values that are added to such a pitch. That is a whole number of cache lines."""


def padded_block(
    shape: tuple[int, ...], dtype: np.dtype, empty: Allocator = np.empty
) -> np.ndarray:
    """Allocate a block after whose rows a kernel may read and write up to a whole vector."""
    *leading, n_columns = shape
    pitch = round_up(n_columns, lanes_for(dtype))
    if pitch % _CONFLICTING_PITCH == 0:
        pitch += _PITCH_SHIFT
    return empty((*leading, pitch), dtype)[..., :n_columns]


class BlockBuffer(threading.local):
    """Each thread's memory for one block after another. New pages would take longer to touch."""

    memory = np.empty(0)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape)
        if len(self.memory) < size:
            self.memory = np.empty(size, dtype)
        return self.memory[:size].reshape(shape)


class Feeder:
    """Gets the distances of a problem to a sink, in steps that let Ctrl-C through.

    Parameters
    ----------
    problem : Problem
    source : BlockSource
        The source of the problem's distances.
    sink_ns : float
        The time that the sink takes for one pair.

    Attributes
    ----------
    limits : Limits
        The threads, and the blocks that the source can compute in one step.
    max_sink_pairs : int
        The most pairs that the sink may take in one step.
    max_block_pairs : int
        The most pairs in a stored block.
    can_fuse : bool
        Whether it pays to put a sink in the tile loop.
    """

    def __init__(self, problem: Problem, source: BlockSource, sink_ns: float) -> None:
        self.problem = problem
        self.source = source
        table = costs()
        n, m = problem.n_rows, problem.n_columns
        n_items = math.prod(problem.batch)
        self._n_pairs = n_items * n * m

        source.prepare_to_store()
        n_rows = n_items * (n + m)
        total_sink_ns = self._n_pairs * sink_ns
        self.limits = Limits.of(source, problem.options, self._n_pairs, n_rows, total_sink_ns)

        # A fold with thousands of outputs takes far longer than its distances do.
        max_sink_ns = table.blocks.max_block_ns * table.reductions.sink_share_of_block_time
        self.max_sink_pairs = max(int(max_sink_ns / sink_ns), table.reductions.min_sink_pairs)

        block_bytes = max(self.limits.budget // BUDGET_PARTS, table.reductions.min_block_bytes)
        block_bytes = min(block_bytes, table.reductions.max_block_bytes)
        cached_pairs = block_bytes // problem.dtype.itemsize
        self.max_block_pairs = min(cached_pairs, self.limits.pairs, self.max_sink_pairs)

        self.can_fuse = (
            isinstance(source, DenseBlocks)
            and source.x.n_features <= table.fusion.max_features
            and not problem.batch
            and n * m >= table.fusion.min_pairs
        )
        self._values_buffer = BlockBuffer()
        self._transposed_buffer = BlockBuffer()

    def room_for(self, block: Block) -> np.ndarray:
        """Return this thread's memory for the distances of a block, which ``stored`` fills."""
        shape = block.n_items, length(block.rows), length(block.columns)
        return padded_block(shape, self.problem.dtype, self._values_buffer.empty)

    def stored(self, block: Block, progress: Progress) -> np.ndarray:
        """Return a block's distances, of shape (items, rows, columns).

        They are valid until this thread's next call.
        """
        note_route(RouteName.CACHED_BLOCKS)
        items, rows, columns = block
        room = self.room_for(block)
        # Items that differ only in their weights or offsets share one matrix.
        out = room if self.problem.varies_along(items) else room[:1]
        for strip in gen_slices(rows.start, rows.stop, self.limits.side):
            # A block that was rounded up to whole runs may be a little over the limit. Allowing
            # twice the limit keeps it in one part.
            width = min(self.limits.side, max(2 * self.limits.pairs // length(strip), 1))
            for part in gen_slices(columns.start, columns.stop, width):
                arguments = StoreArguments(
                    row0=strip.start - rows.start, column0=part.start - columns.start, out=out
                )
                self.source.store(Block(items, strip, part), arguments)
                progress.step()
        return out if len(out) == len(room) else np.broadcast_to(out, room.shape)

    def transposed(self, values: np.ndarray) -> np.ndarray:
        """Return a stored block's transpose, which is valid until this thread's next call."""
        n_items, n_rows, n_columns = values.shape
        shape = n_items, n_columns, n_rows
        out = padded_block(shape, values.dtype, self._transposed_buffer.empty)
        transpose_loop(values.dtype)((values, out))
        return out

    def feed_fused(self, block: Block, sink: Sink, arguments: NamedTuple) -> None:
        """Compute a block with the sink in the tile loop. That needs ``can_fuse``."""
        note_route(RouteName.FUSED_TILE)
        source = self.source
        assert isinstance(source, DenseBlocks)
        x = source.prepare(source.x, UNBATCHED, block.rows)
        y = source.prepare(source.y, UNBATCHED, block.columns)
        loop = tile_loop(source.route.formula, self.problem.dtype, sink)
        loop(x, y, source.route.param_buffer, arguments)

    def feed_stored(self, values: np.ndarray, sink: Sink, arguments: NamedTuple) -> None:
        """Hand a stored block to the sink."""
        feed_loop(sink, self.problem.dtype)((values, *arguments))

    def blocks(self, is_upper: bool) -> Iterator[Block]:
        """Cover the matrix or its upper triangle, for a sink that takes pairs in any order."""
        problem = self.problem
        limits = self.limits._replace(pairs=self.max_block_pairs)
        rows = slice(0, problem.n_rows)
        return cut_matrix(self.source, limits, problem.batch, rows, problem.n_columns, is_upper)

    def run(self, work: Callable[[Task, Progress], None], tasks: Iterable[Task]) -> None:
        """Work on all tasks, under a progress bar that counts the pairs of the whole matrix."""
        with progress_bar(self.problem.options.progress, self._n_pairs) as report:
            run_tasks(work, tasks, self.limits.n_threads, report)
