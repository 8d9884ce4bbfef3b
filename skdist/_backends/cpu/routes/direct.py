"""The routes that store dense blocks: the direct form, and a guarded form.

Blocks of rows have the shape (items, rows, features), whose first axis may be left out. ``n`` is
the number of rows of ``x``, and ``m`` that of ``y``.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from skdist._backends.cpu.preparation import CpuPreparation
from skdist._core.binding import Binding
from skdist._costs import costs
from skdist._metrics.spec import BoundMetric, Params
from skdist._utils.chunking import gen_slices, length
from skdist._utils.routes import RouteName, note_route
from skdist_kernels.cpu.block_loops import feed_loop, transpose_loop
from skdist_kernels.cpu.dense.order import MIN_INTERLEAVED_FEATURES
from skdist_kernels.cpu.dense.pair_loop import pair_loop
from skdist_kernels.cpu.dense.tile_loop import TileLoop, tile_loop
from skdist_kernels.cpu.llvm.compile import Kernel
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.cpu.sinks.base import Sink, StoreArguments
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property

_FULL = int(Layout.FULL)  # A plain integer is quicker to look up and to compare.

# The pair loop's fourth argument says which pairs it computes.
_ALL_PAIRS = 0
_PAIRED_ROWS = 1


class DirectRoute:
    """The direct form of a metric, run by whichever loop is fastest. All give the same bits.

    Another ``formula`` may stand in for the metric's own, on the same prepared rows.

    Attributes
    ----------
    prepare : CpuPreparation
        Turns rows into the blocks that the methods take.
    pair_ns, row_ns : float
        The rough time for one pair, and for preparing and packing one row.
    row_bytes, packed_bytes : int
        The size of a prepared row, and of its packed copy.
    """

    def __init__(self, binding: Binding, formula: Formula | None = None) -> None:
        metric = binding.metric
        assert isinstance(metric, BoundMetric)
        self.formula = formula or metric.formula
        self.dtype = binding.dtype
        self.param_buffer = self.formula.parameters.to_buffer(metric.values, self.dtype)
        self.prepare = CpuPreparation(metric, self.dtype, binding.n_features)

        parts = self.formula.contraction
        width = self.prepare.width
        n_channels = max(len(channels) for channels in parts.channels.values())
        self.row_bytes = width * self.prepare.dtype.itemsize
        self.packed_bytes = self.row_bytes * max(n_channels, 1)

        table = costs().routes
        itemsize = self.dtype.itemsize
        instruction_bytes = self.row_bytes * parts.term_cost + itemsize * parts.epilogue_cost
        arithmetic_ns = instruction_bytes * table.instruction_byte_ns
        self.pair_ns = arithmetic_ns + itemsize * table.stored_byte_ns
        packing_ns = table.packed_row_ns + self.row_bytes * table.packed_byte_ns
        self.row_ns = self.prepare.row_ns + packing_ns

        self._table = table
        # The pair loop is quick only on rows that are long enough to fill its vectors.
        self._has_wide_rows = width >= MIN_INTERLEAVED_FEATURES
        counted_width = max(width, table.min_counted_features)
        self._max_across_pairs = max(table.max_across_terms // counted_width, 1)
        n_lanes = current_target().vector_bytes // itemsize
        self._max_transposed_columns = int(table.max_transposed_vectors * n_lanes)

    @cached_property
    def pair_loop(self) -> Kernel:
        """The kernel that computes a few pairs at a time, from rows that are not packed."""
        return pair_loop(self.formula, self.dtype)

    @cached_property
    def tile_loop(self) -> TileLoop:
        """The kernel that packs the rows and computes them in register tiles."""
        return tile_loop(self.formula, self.dtype)

    def scratch_bytes(self, n: int, m: int) -> int:
        """Return about the most that :meth:`store` takes, beyond a block that fits the cache."""
        if self._has_wide_rows and min(n, m) <= self._table.thin_pairs_per_row:
            return 0
        n_packed = m if self._is_tall(n, m) else n
        return n_packed * self.packed_bytes

    def store(self, x: np.ndarray, y: np.ndarray, arguments: StoreArguments) -> None:
        """Store the distances between two blocks, by the loop that suits their shape.

        The common choices are written out here, because a small call has no time for more calls.
        """
        n, m = x.shape[-2], y.shape[-2]
        table = self._table
        long_side = table.long_side_rows
        is_full = arguments.layout == _FULL

        # A block is thin if packing it would cost more than tiles save.
        if self._has_wide_rows:
            max_thin_pairs = (n + m) * table.thin_pairs_per_row
            if n == m and not is_full:
                max_thin_pairs *= table.thin_diagonal_ratio
            is_thin = n * m <= max_thin_pairs
        else:
            has_few_columns = m <= table.max_thin_columns and n < long_side
            is_thin = has_few_columns or n * m <= table.max_thin_pairs

        if is_thin:
            if x.ndim == 3 and is_full and self._are_many_tiny_items(x, y):
                note_route(RouteName.ACROSS_ITEMS)
                self._store_across_items(x, y, arguments)
            else:
                note_route(RouteName.PAIR_LOOP)
                self.pair_loop((x, y, self.param_buffer, _ALL_PAIRS) + arguments)
        elif n < long_side and m < long_side:
            note_route(RouteName.TILES)
            self.tile_loop(x, y, self.param_buffer, arguments)
        elif is_full and self._is_tall(n, m):
            note_route(RouteName.TRANSPOSED_TILES)
            self._store_transposed(x, y, arguments)
        else:
            note_route(RouteName.TILES)
            self._tile_loop_for(self.formula, n, m)(x, y, self.param_buffer, arguments)

    def values(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the distances between two blocks of shape (items, rows, features)."""
        out = np.empty((max(len(x), len(y)), x.shape[1], y.shape[1]), self.dtype)
        self.store(x, y, StoreArguments(0, 0, out))
        return out

    def paired(self, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
        """Store the distance from row i to row i in ``out``, of shape (items, rows, 1)."""
        note_route(RouteName.PAIR_LOOP)
        self.pair_loop((x, y, self.param_buffer, _PAIRED_ROWS) + StoreArguments(0, 0, out))

    def feed(self, x: np.ndarray, y: np.ndarray, sink: Sink, arguments: tuple) -> None:
        """Compute every pair of one item, and hand them all to a sink with these arguments."""
        note_route(RouteName.EVERY_PAIR)
        values = np.empty((x.shape[-2], y.shape[-2]), self.dtype)
        self.store(x, y, StoreArguments(0, 0, values))
        sink.prime(values, arguments)
        feed_loop(sink, self.dtype)((values,) + arguments)

    def _is_tall(self, n: int, m: int) -> bool:
        return n >= self._table.long_side_rows and m <= self._max_transposed_columns

    def _are_many_tiny_items(self, x: np.ndarray, y: np.ndarray) -> bool:
        """Say whether setting up each batch item would take longer than its pairs."""
        n, m = x.shape[-2], y.shape[-2]
        has_many = len(x) == len(y) and len(x) >= n * self._table.min_across_items_per_row
        return has_many and n * m <= self._max_across_pairs

    def _tile_loop_for(self, formula: Formula, n: int, m: int) -> TileLoop:
        if n == 1 and m >= self._table.long_side_rows:
            return tile_loop(formula, self.dtype, single_row=True)
        if formula is self.formula:
            return self.tile_loop
        return tile_loop(formula, self.dtype)

    def _store_across_items(self, x: np.ndarray, y: np.ndarray, arguments: StoreArguments) -> None:
        """Store a batch with its items as paired rows, and the rows of ``y`` as the batch."""
        top, left = arguments.row0, arguments.column0
        columns = slice(left, left + y.shape[1])
        y_by_row = y.swapaxes(0, 1)
        for row in range(x.shape[1]):
            target = arguments.out[:, top + row, columns].T
            self.paired(x[:, row], y_by_row, target[..., None])

    def _store_transposed(self, x: np.ndarray, y: np.ndarray, arguments: StoreArguments) -> None:
        """Store a tall block by way of its transpose, which fills the lanes of a tile."""
        n, m = x.shape[-2], y.shape[-2]
        top, left = arguments.row0, arguments.column0
        target = arguments.out[..., top : top + n, left : left + m]
        loop = self._tile_loop_for(self.formula.exchanged, m, n)
        for rows in gen_slices(0, n, self._table.transposed_strip_rows):
            values = np.empty((*target.shape[:-2], m, length(rows)), self.dtype)
            loop(y, x[..., rows, :], self.param_buffer, StoreArguments(0, 0, values))
            transpose_loop(self.dtype)((values, target[..., rows, :]))


class GuardedRoute:
    """A guarded form, whose parameters are fitted to a sample of the references.

    Parameters
    ----------
    formula : Formula
        The form, with its guard and with the direct form as its fallback.
    values_for : callable
        Gives the formula's parameters, such as the centre, for each item of a sample.
    sample : ndarray of shape (..., rows, features)
        Some of the references.
    name : RouteName
        The name under which the route is recorded.
    """

    def __init__(
        self,
        formula: Formula,
        values_for: Callable[[np.ndarray], Params],
        sample: np.ndarray,
        name: RouteName = RouteName.GUARDED,
    ) -> None:
        self._formula = formula
        self._values_for = values_for
        self._sample = sample
        self._name = name
        self._loop = tile_loop(formula, sample.dtype)
        self._param_buffer = formula.parameters.to_buffer(values_for(sample), sample.dtype)

    def centred_on(self, sample: np.ndarray) -> GuardedRoute:
        """Return the same form for the batch items of another sample."""
        return GuardedRoute(self._formula, self._values_for, sample, self._name)

    def is_faster_for(self, x: np.ndarray) -> bool:
        """Say whether few pairs between these rows and the sample fail the guard."""
        out = np.empty((x.shape[-2], self._sample.shape[-2]), x.dtype)
        n_recomputed = self._loop(x, self._sample, self._param_buffer, StoreArguments(0, 0, out))
        return n_recomputed <= costs().forms.max_recomputed_share * out.size

    def store(self, x: np.ndarray, y: np.ndarray, arguments: StoreArguments) -> int:
        """Store the distances between two blocks, and return how many failed the guard."""
        note_route(self._name)
        return self._loop(x, y, self._param_buffer, arguments)
