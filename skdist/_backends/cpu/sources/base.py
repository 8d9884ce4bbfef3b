"""What a source of blocks offers the engine."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from skdist._backends.cpu.blocks import Workload
from skdist._utils.chunking import UNBATCHED, Block
from skdist_kernels.cpu.block_loops import feed_loop
from skdist_kernels.cpu.sinks.base import STORE, BlockArguments, Sink, StoreArguments
from skdist_kernels.layout import Layout

Feed = Callable[[slice, BlockArguments], None]
"""Hands the pairs of some rows with these columns to a sink, which gets these arguments."""


class BlockSource(Workload):
    """Computes blocks of a matrix. A subclass gives ``values``, or overrides all that use it."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.pair_bytes = dtype.itemsize

    def values(self, block: Block, above_diagonal: bool) -> np.ndarray:
        """Return an array of shape (items, rows, columns) with contiguous rows.

        With ``above_diagonal``, only the entries whose column is past their row are read.
        """
        raise NotImplementedError

    def paired(self, rows: slice) -> np.ndarray:
        """Return the distances from row i to row i."""
        raise NotImplementedError

    def prepare_to_store(self) -> None:
        """Make once, before the threads start, the choices that all blocks must share."""

    def store(self, block: Block, arguments: StoreArguments) -> None:
        """Write a block to its place in the result."""
        values = self.values(block, above_diagonal=arguments.layout == Layout.CONDENSED)
        feed_loop(STORE, self.dtype)((values, *arguments))

    def feed_rows(self, rows: slice, sink: Sink) -> Feed:
        """Get some rows ready, and return the function that hands their pairs to a sink."""

        def feed(columns: slice, arguments: BlockArguments) -> None:
            values = self.values(Block(UNBATCHED, rows, columns), above_diagonal=False)
            feed_loop(sink, self.dtype)((values, *arguments))

        return feed
