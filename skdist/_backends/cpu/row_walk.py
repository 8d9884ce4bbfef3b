"""The walk that takes each row of the matrix across all its columns, in stored blocks.

Every row meets its columns in rising order, in blocks that start on whole runs. So no bit of a
result depends on how the work is cut, or on whether a block also serves its transpose.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from skdist._backends.cpu.feeder import BUDGET_PARTS, Feeder
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._costs import costs
from skdist._utils.chunking import UNBATCHED, Block, gen_slices, item_groups, length, round_up
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import Progress
from skdist_kernels.cpu.sinks.fold import RUN

_TYPICAL_PADDING = 32
"""About the multiple to which ``padded_block`` rounds a row up."""
_STOP_CHECK_SECONDS = 0.05
"""A thread that waits for its turn looks this often whether the run has been stopped."""


class StoredBlock:
    """The distances of a block, whose transpose is made when it is first asked for."""

    def __init__(self, feeder: Feeder, values: np.ndarray) -> None:
        self._feeder = feeder
        self._values = values
        self._transposed: np.ndarray | None = None

    def by_rows(self) -> np.ndarray:
        """Return the distances with shape (items, rows, columns)."""
        return self._values

    def by_columns(self) -> np.ndarray:
        """Return the distances with shape (items, columns, rows)."""
        if self._transposed is None:
            self._transposed = self._feeder.transposed(self._values)
        return self._transposed

    def mirrored(self) -> StoredBlock:
        """Return the block at the mirror image of this one's place in a symmetric matrix."""
        mirror = StoredBlock(self._feeder, self.by_columns())
        mirror._transposed = self._values
        return mirror


class RowStates(Protocol):
    """The running state of a reduction for a strip of rows."""

    def add(self, columns: slice, block: StoredBlock) -> None:
        """Take in the next columns."""

    def deliver(self) -> None:
        """Store the results, once all columns have been added."""


class _StripPair(NamedTuple):
    """The place of a block on or above the diagonal, counted in strips."""

    row: int
    column: int


def _by_antidiagonals(n_strips: int) -> Iterator[_StripPair]:
    """Yield the places on or above the diagonal, in the order of the sum of row and column.

    Every strip then meets the others in rising order. The places of one antidiagonal share no
    strip, so the threads that take them in turn seldom wait for each other.
    """
    for total in range(2 * n_strips - 1):
        first_row = max(total - (n_strips - 1), 0)
        for row in range(first_row, total // 2 + 1):
            yield _StripPair(row, total - row)


class _OrderedStates:
    """The states of a strip, to which several threads add blocks in the order of their columns."""

    def __init__(self, states: RowStates, n_columns: int) -> None:
        self._states = states
        self._n_columns = n_columns
        self._next_column = 0
        self._has_moved_on = threading.Condition()

    def add(self, columns: slice, block: StoredBlock, progress: Progress) -> None:
        """Wait until all earlier columns are in, and add these. The last ones deliver the result.

        The earlier columns belong to earlier tasks, which other threads have already taken.
        """
        with self._has_moved_on:
            while self._next_column != columns.start:
                progress.step()
                self._has_moved_on.wait(_STOP_CHECK_SECONDS)
            self._states.add(columns, block)
            self._next_column = columns.stop
            self._has_moved_on.notify_all()
        if columns.stop == self._n_columns:
            self._states.deliver()


class RowWalk:
    """Runs a reduction whose rows each have a state.

    Parameters
    ----------
    feeder : Feeder
    new_states : callable
        It returns the empty states for a strip, which is a block with all the columns.
    row_bytes, column_bytes : int
        The memory that the reduction needs for each row of a strip and each column of a block.
    """

    def __init__(
        self,
        feeder: Feeder,
        new_states: Callable[[Block], RowStates],
        row_bytes: int,
        column_bytes: int = 1,
    ) -> None:
        self._feeder = feeder
        self._problem = feeder.problem
        self._new_states = new_states
        self._row_bytes = row_bytes
        self._column_bytes = column_bytes

    def run(self) -> None:
        side = self._symmetric_side()
        if side is None:
            self._feeder.run(self._walk_strip, self._strips())
        else:
            self._run_symmetric(side)

    def _strips(self) -> Iterator[Block]:
        """Cut the batch and the rows into the strips that tasks own."""
        limits = self._feeder.limits
        max_pairs = self._feeder.max_block_pairs
        batch = self._problem.batch
        n, m = self._problem.n_rows, self._problem.n_columns

        width = round_up(min(m, costs().reductions.preferred_block_columns), _TYPICAL_PADDING)
        max_states = max(limits.budget // BUDGET_PARTS // self._row_bytes, 1)
        height = min(max_pairs // width, limits.side, max_states)
        max_columns = min(limits.side, limits.budget // BUDGET_PARTS // self._column_bytes)
        n_items = min(height // n, max_pairs // (n * m), max_columns // m)

        n_strips = math.ceil(n / max(height, 1))
        if math.prod(batch) < limits.n_threads:
            n_strips = round_up(n_strips, limits.n_threads)
        for items in item_groups(batch, max(n_items, 1)):
            for rows in gen_slices(0, n, math.ceil(n / n_strips)):
                yield Block(items, rows, slice(0, m))

    def _walk_strip(self, strip: Block, progress: Progress) -> None:
        feeder = self._feeder
        max_width = min(
            feeder.max_block_pairs // length(strip.rows),
            feeder.limits.side,
            feeder.limits.budget // BUDGET_PARTS // self._column_bytes,
        )
        width = max(max_width // RUN, 1) * RUN
        states = self._new_states(strip)
        for columns in gen_slices(0, self._problem.n_columns, width):
            values = feeder.stored(strip._replace(columns=columns), progress)
            states.add(columns, StoredBlock(feeder, values))
            progress.step(values.size)
        states.deliver()

    def _symmetric_side(self) -> int | None:
        """Return the side of blocks that also serve their transposes, or None if none should."""
        table = costs().reductions
        problem = self._problem
        feeder = self._feeder
        source = feeder.source
        if problem.batch or not isinstance(source, DenseBlocks):
            return None
        if source.route.row_bytes < table.min_symmetric_row_bytes:
            return None
        # The states of all rows are held at once.
        if problem.n_rows * self._row_bytes > problem.options.budget // BUDGET_PARTS:
            return None

        pairs_in_budget = feeder.limits.budget // BUDGET_PARTS // problem.dtype.itemsize
        max_pairs = min(pairs_in_budget, feeder.max_sink_pairs)
        n_threads = feeder.limits.n_threads
        n_blocks_needed = table.min_symmetric_thread_blocks * n_threads
        # The smallest blocks stay in the cache, but many threads would wait for the GIL after each.
        has_many_threads = n_threads > table.max_small_block_threads
        max_runs = table.max_symmetric_side_runs if has_many_threads else 1
        for n_runs in range(max_runs, 0, -1):
            side = n_runs * RUN
            n_blocks = (problem.n_rows / side) ** 2 / 2
            if side**2 <= max_pairs and n_blocks >= n_blocks_needed:
                return side if problem.is_symmetric else None
        return None

    def _run_symmetric(self, side: int) -> None:
        """Compute only the blocks on and above the diagonal, and add each to both its strips."""
        note_route(RouteName.SYMMETRIC_BLOCKS)
        feeder = self._feeder
        n = self._problem.n_rows
        strips = list(gen_slices(0, n, side))
        states = [
            _OrderedStates(self._new_states(Block(UNBATCHED, rows, slice(0, n))), n)
            for rows in strips
        ]

        def work(place: _StripPair, progress: Progress) -> None:
            rows = strips[place.row]
            columns = strips[place.column]
            values = feeder.stored(Block(UNBATCHED, rows, columns), progress)
            block = StoredBlock(feeder, values)
            # The transpose is made first, so that no other thread has to wait for it.
            mirror = None if place.row == place.column else block.mirrored()
            states[place.row].add(columns, block, progress)
            progress.step(values.size)
            if mirror is not None:
                states[place.column].add(rows, mirror, progress)
                progress.step(values.size)

        feeder.run(work, _by_antidiagonals(len(strips)))
