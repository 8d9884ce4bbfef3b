"""The direct route for dense blocks, by whichever loop is faster. Both give the same bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._backends.cpu.preparation import Preparation
from skdist._metrics.spec import BoundMetric
from skdist._utils.chunking import gen_slices, length
from skdist_kernels.cpu.block_loops import feed_loop, transpose_loop
from skdist_kernels.cpu.order import MIN_INTERLEAVED_FEATURES
from skdist_kernels.cpu.pair_loop import pair_loop
from skdist_kernels.cpu.sinks import SinkType
from skdist_kernels.cpu.target import current_target
from skdist_kernels.cpu.tile_loop import TileLoop, tile_loop
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property

_NS_PER_INSTRUCTION_BYTE = 0.003
ITEM_NS = 80
"""For setting up the loops of one batch item."""
_MIN_TILED_PAIRS, _PAIRS_A_PACKED_ROW = 24, 5  # Up to these, packing costs more than it saves.
_FEW_TERMS, _MANY_ITEMS = 64, 100
_LONG_SIDE, _TRANSPOSED_ROWS = 512, 4096
_FULL = int(Layout.FULL)


class DirectRoute:
    """A metric bound to a dtype and a number of features. It holds no data."""

    def __init__(self, metric: BoundMetric, dtype: np.dtype, n_features: int) -> None:
        self.formula, self.dtype = metric.formula, dtype
        self.param_buffer = metric.formula.parameters.to_buffer(metric.values, dtype)
        self.prepare = Preparation(metric, dtype, n_features)
        parts = metric.formula.contraction
        self.row_bytes = self.prepare.width * self.prepare.dtype.itemsize
        self.packed_bytes = self.row_bytes * max(1, *map(len, parts.channels.values()))
        instructions = self.row_bytes * parts.term_cost + dtype.itemsize * parts.epilogue_cost
        self.pair_ns = _NS_PER_INSTRUCTION_BYTE * instructions + dtype.itemsize / 10
        self.row_ns = self.prepare.row_ns + 2 + self.row_bytes / 16
        # The pair loop is quick only on rows that are long enough to fill its vectors.
        self._is_interleaved = self.prepare.width >= MIN_INTERLEAVED_FEATURES
        self._few_pairs = max(_FEW_TERMS // max(self.prepare.width, 4), 1)
        self._few_columns = 2 * current_target().vector_bytes // dtype.itemsize * 5 // 8

    @cached_property
    def pair_loop(self) -> Any:
        return pair_loop(self.formula, self.dtype)

    @cached_property
    def tile_loop(self) -> Any:
        return tile_loop(self.formula, self.dtype)

    def scratch_bytes(self, n: int, m: int) -> int:
        """About the most that :meth:`store` takes, beyond a block that fits the cache."""
        if self._is_interleaved and min(n, m) <= _PAIRS_A_PACKED_ROW:
            return 0
        return (m if self._is_tall(n, m) else n) * self.packed_bytes

    def _is_tall(self, n: int, m: int) -> bool:
        return n >= _LONG_SIDE and m <= self._few_columns

    def store(self, x: np.ndarray, y: np.ndarray, sink: tuple[Any, ...]) -> None:
        """Run blocks of shape (items, rows, features), whose first axis may be left out."""
        n, m, is_full = x.shape[-2], y.shape[-2], sink[3] == _FULL
        if self._is_interleaved:
            # A square on the diagonal has half the pairs, and tiles there are half wasted.
            is_thin = n * m <= (n + m) * _PAIRS_A_PACKED_ROW * (1 if is_full or n != m else 4)
        else:
            is_thin = n * m <= _MIN_TILED_PAIRS or (m <= 3 and n < _LONG_SIDE)
        if is_thin:
            is_batch = x.ndim == 3 and _MANY_ITEMS * n <= len(x) == len(y)
            if is_batch and is_full and n * m <= self._few_pairs:
                self._store_across_items(x, y, sink)
            else:
                self.pair_loop((x, y, self.param_buffer, 0) + sink)
        elif n < _LONG_SIDE > m:
            self.tile_loop(x, y, self.param_buffer, sink)
        elif is_full and self._is_tall(n, m):
            self._store_transposed(x, y, sink)
        else:
            self._tiles(self.formula, n, m)(x, y, self.param_buffer, sink)

    def feed(
        self, x: np.ndarray, y: np.ndarray, sink_type: SinkType, sink: tuple[Any, ...]
    ) -> None:
        """Compute every pair of one item, and hand them all to a selection."""
        values = np.empty((x.shape[-2], y.shape[-2]), self.dtype)
        self.store(x, y, (0, 0, values, _FULL, 0))
        sink_type.expect(values, sink)
        feed_loop(sink_type, self.dtype)((values, *sink))

    def _tiles(self, formula: Formula, n: int, m: int) -> TileLoop:
        if n == 1 and m >= _LONG_SIDE:
            return tile_loop(formula, self.dtype, single_row=True)
        return self.tile_loop if formula is self.formula else tile_loop(formula, self.dtype)

    def _store_across_items(self, x: np.ndarray, y: np.ndarray, sink: tuple[Any, ...]) -> None:
        """Setting up an item would take longer than its pairs, so the items become paired rows."""
        top, left, out, *_ = sink
        for i in range(x.shape[1]):
            target = out[:, top + i, left : left + y.shape[1]].T[..., None]
            self.pair_loop(
                (x[:, i], y.swapaxes(0, 1), self.param_buffer, 1, 0, 0, target, _FULL, 0)
            )

    def _store_transposed(self, x: np.ndarray, y: np.ndarray, sink: tuple[Any, ...]) -> None:
        """So few columns would leave most lanes of a tile idle, while the rows can fill them."""
        (top, left, out, *_), n, m = sink, x.shape[-2], y.shape[-2]
        target = out[..., top : top + n, left : left + m]
        loop = self._tiles(self.formula.exchanged, m, n)
        for rows in gen_slices(0, n, _TRANSPOSED_ROWS):
            values = np.empty((*out.shape[:-2], m, length(rows)), self.dtype)
            loop(y, x[..., rows, :], self.param_buffer, (0, 0, values, _FULL, 0))
            transpose_loop(self.dtype)((values, target[..., rows, :]))
