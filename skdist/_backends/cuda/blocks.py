"""How a job is cut into blocks that fit a GPU's memory and let Ctrl-C through."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from skdist._costs import costs
from skdist._utils.chunking import Block, gen_slices, item_groups, length
from skdist_kernels.cuda.tiles import MAX_TILE, MIN_TILE


def whole_tiles(count: float) -> int:
    """Round a number of rows down to whole tiles of the largest size, but keep at least one."""
    return max(int(count) // MAX_TILE, 1) * MAX_TILE


@dataclass(frozen=True)
class GpuLimits:
    """The most rows, columns and pairs that a block of the matrix may have.

    If ``is_tall``, the pairs go into the height of a block before its width.
    """

    rows: int
    columns: int
    pairs: int
    is_tall: bool = False

    @classmethod
    def within(
        cls, budget: int, *, row_bytes: int, column_bytes: int, pair_bytes: float, pair_work: int
    ) -> GpuLimits:
        """Give a quarter of ``budget`` bytes to each side of a block, and half to its pairs.

        The three sizes are the scratch for one row, one column and one pair. ``pair_work`` is the
        instructions for one pair, times the bytes of the dtype. One tile is always allowed.
        """
        table = costs().cuda
        side_budget = min(budget // 4, table.max_block_side_bytes)
        pairs = min(table.max_block_instruction_bytes // max(pair_work, 1), table.max_block_pairs)
        if pair_bytes:
            pair_budget = min(budget // 2, table.max_block_pair_scratch_bytes)
            pairs = min(pairs, int(pair_budget / pair_bytes))
        return cls(
            rows=whole_tiles(side_budget / max(row_bytes, 1)),
            columns=whole_tiles(side_budget / max(column_bytes, 1)),
            pairs=max(pairs, MAX_TILE**2),
        )

    def shape(self, n: int, m: int) -> tuple[int, int]:
        """Return the height and the width of the blocks of an n by m matrix.

        Each is either the whole side of the matrix, or a whole number of tiles.
        """
        if n <= self.rows and m <= self.columns and n * m <= self.pairs:
            return max(n, 1), max(m, 1)

        # Wide blocks are the quickest to copy. But columns that do not all fit on the GPU are sent
        # again for each strip of rows, so the blocks are then at least as tall as a square.
        max_width = min(m, self.columns)
        min_height = MAX_TILE if m <= self.columns else math.isqrt(self.pairs)
        wanted_width = (
            min(max_width, costs().cuda.tall_block_columns) if self.is_tall else max_width
        )
        wanted_height = whole_tiles(max(self.pairs / wanted_width, min_height))
        height = min(n, self.rows, wanted_height)
        width = min(max_width, whole_tiles(self.pairs / height))
        return height, width

    def items(self, n: int, m: int) -> int:
        """Return how many batch items, each an n by m matrix, go into one block."""
        # However small an item is, it takes the time of one tile.
        item_pairs = max(n, MIN_TILE) * max(m, MIN_TILE)
        count = min(self.pairs // item_pairs, self.rows // max(n, 1), self.columns // max(m, 1))
        return max(count, 1)


def cut_for_gpu(
    limits: GpuLimits, batch: tuple[int, ...], rows: slice, m: int, upper: bool
) -> Iterator[Block]:
    """Cover some rows of a batch of matrices with blocks, a strip of rows at a time.

    With ``upper`` the blocks cover only the upper triangle, and each strip starts with the square
    block that lies on the diagonal.
    """
    height, width = limits.shape(length(rows), m)
    if upper:
        # Only half of a square on the diagonal is computed, so it may be a little larger.
        max_square_side = whole_tiles(math.isqrt(limits.pairs) + MAX_TILE)
        height = min(height, limits.columns, max_square_side)
    for items in item_groups(batch, limits.items(length(rows), m)):
        for strip in gen_slices(rows.start, rows.stop, height):
            first_column = 0
            if upper:
                yield Block(items, strip, strip)
                first_column = strip.stop
            for columns in gen_slices(first_column, m, width):
                yield Block(items, strip, columns)


class CondensedRow(NamedTuple):
    """Where the pairs j > i of one row i lie, as an index into each of two arrays."""

    in_block: tuple[slice, int, slice]
    """The index into a block of shape (items, rows, columns)."""
    in_condensed: tuple[slice, slice]
    """The index into the condensed form, of shape (items, pairs)."""


def condensed_rows(n: int, rows: slice, columns: slice) -> Iterator[CondensedRow]:
    """Locate each row of a block of an n by n matrix in the condensed form."""
    all_items = slice(None)
    for i in range(rows.start, min(rows.stop, columns.stop - 1)):
        first_column = max(columns.start, i + 1)
        # The pair (i, j) is at row_offset + j in the condensed form.
        row_offset = i * (n - 1) - i * (i + 1) // 2 - 1
        yield CondensedRow(
            in_block=(all_items, i - rows.start, slice(first_column - columns.start, None)),
            in_condensed=(all_items, slice(row_offset + first_column, row_offset + columns.stop)),
        )
