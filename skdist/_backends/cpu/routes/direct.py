"""The routes that store dense blocks: the direct form, and a guarded form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from skdist._backends.cpu.preparation import CpuPreparation
from skdist._core.binding import Binding
from skdist._metrics.spec import BoundMetric, Params
from skdist._utils.chunking import gen_slices, length
from skdist._utils.routes import RouteName, note_route
from skdist_kernels.cpu.block_loops import feed_loop, transpose_loop
from skdist_kernels.cpu.dense.order import MIN_INTERLEAVED_FEATURES
from skdist_kernels.cpu.dense.pair_loop import pair_loop
from skdist_kernels.cpu.dense.tile_loop import TileLoop, tile_loop
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.cpu.sinks.base import Sink, StoreArguments
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property

_NS_PER_INSTRUCTION_BYTE = 0.003
ITEM_NS = 80
"""The time to set up the loops of one batch item."""
_MAX_RECOMPUTED = 0.03
_MIN_TILED_PAIRS, _PAIRS_A_PACKED_ROW = 24, 5  # Up to these, packing costs more than it saves.
_FEW_TERMS, _MANY_ITEMS = 64, 100
_LONG_SIDE, _TRANSPOSED_ROWS = 512, 4096
_FULL = int(Layout.FULL)


class DirectRoute:
    """Runs a metric's own formula by whichever loop is faster. All give the same bits."""

    def __init__(self, binding: Binding, formula: Formula | None = None) -> None:
        """Another ``formula`` may stand in for the metric's, on the same prepared rows."""
        metric, dtype = binding.metric, binding.dtype
        assert isinstance(metric, BoundMetric)
        self.formula, self.dtype = formula or metric.formula, dtype
        self.param_buffer = self.formula.parameters.to_buffer(metric.values, dtype)
        self.prepare = CpuPreparation(metric, dtype, binding.n_features)
        parts = self.formula.contraction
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

    def store(self, x: np.ndarray, y: np.ndarray, arguments: StoreArguments) -> None:
        """Run blocks of shape (items, rows, features), whose first axis may be left out."""
        n, m, is_full = x.shape[-2], y.shape[-2], arguments.layout == _FULL
        if self._is_interleaved:
            # A square on the diagonal has half the pairs, and tiles there are half wasted.
            is_thin = n * m <= (n + m) * _PAIRS_A_PACKED_ROW * (1 if is_full or n != m else 4)
        else:
            is_thin = n * m <= _MIN_TILED_PAIRS or (m <= 3 and n < _LONG_SIDE)
        if is_thin:
            is_batch = x.ndim == 3 and _MANY_ITEMS * n <= len(x) == len(y)
            if is_batch and is_full and n * m <= self._few_pairs:
                note_route(RouteName.ACROSS_ITEMS)
                self._store_across_items(x, y, arguments)
            else:
                note_route(RouteName.PAIR_LOOP)
                self.pair_loop((x, y, self.param_buffer, 0) + arguments)
        elif n < _LONG_SIDE > m:
            note_route(RouteName.TILES)
            self.tile_loop(x, y, self.param_buffer, arguments)
        elif is_full and self._is_tall(n, m):
            note_route(RouteName.TRANSPOSED_TILES)
            self._store_transposed(x, y, arguments)
        else:
            note_route(RouteName.TILES)
            self._tiles(self.formula, n, m)(x, y, self.param_buffer, arguments)

    def values(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The distances between two blocks of shape (items, rows, features)."""
        out = np.empty((max(len(x), len(y)), x.shape[1], y.shape[1]), self.dtype)
        self.store(x, y, StoreArguments(0, 0, out))
        return out

    def paired(self, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
        """Store the distance from row i to row i in ``out``, of shape (items, rows, 1)."""
        note_route(RouteName.PAIR_LOOP)
        self.pair_loop((x, y, self.param_buffer, 1, *StoreArguments(0, 0, out)))

    def feed(self, x: np.ndarray, y: np.ndarray, sink: Sink, arguments: Any) -> None:
        """Compute every pair of one item, and hand them all to a sink."""
        note_route(RouteName.EVERY_PAIR)
        values = np.empty((x.shape[-2], y.shape[-2]), self.dtype)
        self.store(x, y, StoreArguments(0, 0, values))
        sink.prime(values, arguments)
        feed_loop(sink, self.dtype)((values, *arguments))

    def _tiles(self, formula: Formula, n: int, m: int) -> TileLoop:
        if n == 1 and m >= _LONG_SIDE:
            return tile_loop(formula, self.dtype, single_row=True)
        return self.tile_loop if formula is self.formula else tile_loop(formula, self.dtype)

    def _store_across_items(self, x: np.ndarray, y: np.ndarray, arguments: StoreArguments) -> None:
        """Setting up an item would take longer than its pairs, so the items become paired rows."""
        top, left, out, *_ = arguments
        for i in range(x.shape[1]):
            target = out[:, top + i, left : left + y.shape[1]].T[..., None]
            self.paired(x[:, i], y.swapaxes(0, 1), target)

    def _store_transposed(self, x: np.ndarray, y: np.ndarray, arguments: StoreArguments) -> None:
        """So few columns would leave most lanes of a tile idle, while the rows can fill them."""
        (top, left, out, *_), n, m = arguments, x.shape[-2], y.shape[-2]
        target = out[..., top : top + n, left : left + m]
        loop = self._tiles(self.formula.exchanged, m, n)
        for rows in gen_slices(0, n, _TRANSPOSED_ROWS):
            values = np.empty((*out.shape[:-2], m, length(rows)), self.dtype)
            loop(y, x[..., rows, :], self.param_buffer, StoreArguments(0, 0, values))
            transpose_loop(self.dtype)((values, target[..., rows, :]))


class GuardedRoute:
    """Runs a guarded form, whose ``values`` suit each item of a ``sample`` of the references."""

    def __init__(
        self,
        formula: Formula,
        values: Callable[[np.ndarray], Params],
        sample: np.ndarray,
        name: RouteName = RouteName.GUARDED,
    ) -> None:
        self._name = name
        self._formula, self._values, self._sample = formula, values, sample
        self._loop = tile_loop(formula, sample.dtype)
        self._param_buffer = formula.parameters.to_buffer(values(sample), sample.dtype)

    def centred_on(self, sample: np.ndarray) -> GuardedRoute:
        """The same form for other batch items."""
        return GuardedRoute(self._formula, self._values, sample, self._name)

    def is_faster_for(self, x: np.ndarray) -> bool:
        """Whether few pairs between these rows and the sample fail the guard."""
        out = np.empty((x.shape[-2], self._sample.shape[-2]), x.dtype)
        n_recomputed = self._loop(x, self._sample, self._param_buffer, StoreArguments(0, 0, out))
        return n_recomputed <= _MAX_RECOMPUTED * out.size

    def store(self, x: np.ndarray, y: np.ndarray, arguments: StoreArguments) -> int:
        note_route(self._name)
        return self._loop(x, y, self._param_buffer, arguments)
