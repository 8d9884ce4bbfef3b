"""The walk that takes each row of the matrix across all its columns, in stored blocks.

Every row meets its columns in rising order, in blocks that start on whole runs. So no bit of a
result depends on how the work is cut, or on whether a block also serves its transpose.
"""

from __future__ import annotations

import math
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


def _antidiagonal(total: int, n_strips: int) -> Iterator[_StripPair]:
    """Yield the places on or above the diagonal whose row and column add up to ``total``."""
    first_row = max(total - (n_strips - 1), 0)
    for row in range(first_row, total // 2 + 1):
        yield _StripPair(row, total - row)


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
        if self._should_use_symmetry():
            self._run_symmetric()
        else:
            self._feeder.run(self._walk_strip, self._strips())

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

    def _should_use_symmetry(self) -> bool:
        """Whether it is possible, and faster, to let each block also serve its transpose."""
        problem = self._problem
        source = self._feeder.source
        limits = self._feeder.limits
        if problem.batch or not isinstance(source, DenseBlocks):
            return False
        table = costs().reductions
        is_faster = (
            source.route.row_bytes >= table.min_symmetric_row_bytes
            and problem.n_rows > table.min_symmetric_thread_rows * limits.n_threads
        )
        # The blocks are one run square, and the states of all rows are held at once.
        fits = (
            RUN**2 * problem.dtype.itemsize <= limits.budget // BUDGET_PARTS
            and self._feeder.max_sink_pairs >= RUN**2
            and problem.n_rows * self._row_bytes <= problem.options.budget // BUDGET_PARTS
        )
        return is_faster and fits and problem.is_symmetric

    def _run_symmetric(self) -> None:
        """Compute only the blocks on and above the diagonal, an antidiagonal at a time.

        The blocks of one antidiagonal share no row, so threads can take them without locks. From
        one antidiagonal to the next, each row moves on to its next columns.
        """
        note_route(RouteName.SYMMETRIC_BLOCKS)
        feeder = self._feeder
        n = self._problem.n_rows
        strips = list(gen_slices(0, n, RUN))
        states = [self._new_states(Block(UNBATCHED, rows, slice(0, n))) for rows in strips]

        def work(place: _StripPair, progress: Progress) -> None:
            rows = strips[place.row]
            columns = strips[place.column]
            values = feeder.stored(Block(UNBATCHED, rows, columns), progress)
            block = StoredBlock(feeder, values)
            states[place.row].add(columns, block)
            progress.step(values.size)
            if place.row != place.column:
                states[place.column].add(rows, block.mirrored())
                progress.step(values.size)

        rounds = [_antidiagonal(total, len(strips)) for total in range(2 * len(strips) - 1)]
        feeder.run(work, *rounds)
        for strip_states in states:
            strip_states.deliver()
