"""How a job is cut to fit a GPU's memory, and to let Ctrl-C through."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from skdist._utils.chunking import Items, gen_slices, item_groups, length
from skdist._utils.options import MIB
from skdist_kernels.cuda.tiles import MAX_TILE

_MAX_INSTRUCTION_BYTES = 2**39  # Milliseconds on a large GPU, and under a second on a small one.
_MAX_PAIRS = 2**34
_MAX_STREAMED_BYTES = 64 * MIB  # Small enough that copying overlaps computing.
_MAX_ROW_BYTES = 1024 * MIB
MAX_STRIP_ROWS = 2**16


def whole_tiles(count: float) -> int:
    return max(int(count) // MAX_TILE, 1) * MAX_TILE


@dataclass(frozen=True)
class GpuLimits:
    """The most rows of each side, and the most pairs, that a block may have."""

    rows: int
    columns: int
    pairs: int

    @classmethod
    def of(
        cls, budget: int, row_bytes: tuple[int, int], pair_bytes: int, pair_cost: int
    ) -> GpuLimits:
        """A quarter of the budget goes to each side, and half to the pairs.

        ``pair_cost`` is the instructions for one pair, times the bytes of the dtype.
        """
        lengths = (whole_tiles(min(budget // 4, _MAX_ROW_BYTES) / max(n, 1)) for n in row_bytes)
        rows, columns = lengths
        pairs = min(_MAX_INSTRUCTION_BYTES // max(pair_cost, 1), _MAX_PAIRS)
        if pair_bytes:
            pairs = min(pairs, min(budget // 2, 4 * _MAX_STREAMED_BYTES) // pair_bytes)
        return cls(rows, columns, max(pairs, MAX_TILE**2))

    def shape(self, n: int, m: int) -> tuple[int, int]:
        """The height and width of the blocks of an n by m matrix, each whole or in whole tiles."""
        if n <= self.rows and m <= self.columns and n * m <= self.pairs:
            return max(n, 1), max(m, 1)
        # Wide blocks are the quickest to copy, but columns that do not stay on the GPU have to
        # be sent again for each strip.
        lowest = MAX_TILE if m <= self.columns else math.isqrt(self.pairs)
        height = min(n, self.rows, whole_tiles(max(self.pairs / min(m, self.columns), lowest)))
        return height, min(m, self.columns, whole_tiles(self.pairs / height))

    def items(self, n: int, m: int) -> int:
        """How many batch items go into one block."""
        tiled = max(n, MAX_TILE // 4) * max(m, MAX_TILE // 4)
        return max(min(self.pairs // tiled, self.rows // max(n, 1), self.columns // max(m, 1)), 1)


def cut_for_gpu(
    limits: GpuLimits, batch: tuple[int, ...], rows: slice, m: int, upper: bool
) -> Iterator[tuple[Items, slice, slice]]:
    """Cover ``rows`` of a matrix, or of its upper triangle, where a strip starts with a square."""
    height, width = limits.shape(length(rows), m)
    if upper:
        height = min(height, limits.columns, whole_tiles(math.isqrt(limits.pairs) + MAX_TILE))
    for items in item_groups(batch, limits.items(length(rows), m)):
        for strip in gen_slices(rows.start, rows.stop, height):
            if upper:
                yield items, strip, strip
            for columns in gen_slices(strip.stop if upper else 0, m, width):
                yield items, strip, columns


def condensed_rows(n: int, rows: slice, columns: slice) -> Iterator[tuple[Any, Any]]:
    """For each row of a block, the index of its pairs j > i there and in the condensed form."""
    for i in range(rows.start, min(rows.stop, columns.stop - 1)):
        first, start = max(columns.start, i + 1), i * (n - 1) - i * (i + 1) // 2 - 1
        in_block = np.s_[:, i - rows.start, first - columns.start :]
        yield in_block, np.s_[:, start + first : start + columns.stop]
