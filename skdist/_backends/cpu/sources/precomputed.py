"""Blocks of a matrix of distances that the caller gave."""

from __future__ import annotations

import numpy as np

from skdist._backends.cpu.sources.base import BlockSource
from skdist._core.problem import Problem
from skdist._inputs.operand import as_contiguous
from skdist._utils.chunking import UNBATCHED, Block
from skdist._utils.routes import RouteName, note_route


class PrecomputedBlocks(BlockSource):
    """Reads whole rows of the matrix, and converts the columns of a block."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.dtype)
        self._matrix = problem.x
        if not self._matrix.reads_in_place(self.dtype):
            self.row_bytes = self._matrix.n_features * self._matrix.dtype.itemsize

    def values(self, block: Block, above_diagonal: bool) -> np.ndarray:
        note_route(RouteName.PRECOMPUTED)
        rows = self._matrix.read(UNBATCHED, block.rows)
        return as_contiguous(rows[..., block.columns], self.dtype)
