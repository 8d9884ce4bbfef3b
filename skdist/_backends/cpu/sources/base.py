"""What a source of blocks offers the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from skdist._backends.cpu.blocks import Costs
from skdist._utils.chunking import UNBATCHED, Block
from skdist_kernels.cpu.block_loops import feed_loop
from skdist_kernels.cpu.sinks.base import STORE, Sink, StoreArguments
from skdist_kernels.layout import Layout

Search = Callable[[slice, Any], Iterator[None] | None]
"""Offers some columns to the sink with these arguments: at once, or in the steps of an iterator."""


class BlockSource(Costs):
    """Computes blocks of a matrix. A subclass gives ``values``, or overrides all that use it."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.pair_bytes = dtype, dtype.itemsize

    def values(self, block: Block, above_diagonal: bool) -> np.ndarray:
        """An array (items, rows, columns) with contiguous rows.

        With ``above_diagonal``, only the entries whose column is past their row are read.
        """
        raise NotImplementedError

    def paired(self, rows: slice) -> np.ndarray:
        """The distances from row i to row i."""
        raise NotImplementedError

    def prepare_to_store(self) -> None:
        """Make once, before the threads start, the choices that all blocks must share."""

    def store(self, block: Block, arguments: StoreArguments) -> None:
        values = self.values(block, above_diagonal=arguments.layout == Layout.CONDENSED)
        feed_loop(STORE, self.dtype)((values, *arguments))

    def search(self, rows: slice, sink: Sink, n_wanted: int) -> Search:
        """Get ready to search for ``rows``, each of which will keep about ``n_wanted`` columns."""

        def offer(columns: slice, arguments: Any) -> None:
            values = self.values(Block(UNBATCHED, rows, columns), above_diagonal=False)
            feed_loop(sink, self.dtype)((values, *arguments))

        return offer
