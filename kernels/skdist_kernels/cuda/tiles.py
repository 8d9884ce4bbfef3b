"""The tile loop of src/tile.cuh for one formula, and the launches of its sinks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from skdist_kernels.cuda.filters import DeviceFilter
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import (
    RUN,
    Kernel,
    ceil_div,
    empty_argument,
    plain_kernel,
    resident_blocks,
)
from skdist_kernels.cuda.neighbours import Neighbours
from skdist_kernels.cuda.panels import PANEL, Packer
from skdist_kernels.cuda.rows import element_dtype, totals_kernel
from skdist_kernels.cuda.tile_source import SIDE, render_tile
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import bounded_cache

# A thread holds a square of pairs, whose side is one of these spans.
_SMALL_SPAN = 2
_MEDIUM_SPAN = 4
_LARGE_SPAN = 8

MIN_TILE = SIDE * _SMALL_SPAN
MAX_TILE = SIDE * _LARGE_SPAN

_MAX_SUM_REGISTERS = 64
"""The registers that a thread can spare for the sums of its pairs."""

_SHORT_TERM_INSTRUCTIONS = 4
"""Up to this length a term is limited by its loads, which the largest span shares best."""

_LONG_TERM_INSTRUCTIONS = 16
"""From this length on, unrolling a term for many pairs only fills the code cache."""

_SPLIT_PRODUCT_RUN = 1024
"""The features in a run of src/split_product.cuh."""

_MIRROR_TILE = 32
"""The side of the tile of src/mirror.cu."""


@dataclass(frozen=True)
class TileRows:
    """Rows that are ready to be one side of a tile loop.

    Attributes
    ----------
    rows : array of shape (items, rows, features)
        The prepared rows.
    totals : array of shape (items, rows, reductions), or empty
        The reductions that need one row alone, such as its norm.
    panels : array of shape (items, panels, words), or empty
        The rows as tensor cores take them.
    """

    rows: DeviceArray
    totals: DeviceArray
    panels: DeviceArray

    def __getitem__(self, rows: slice) -> TileRows:
        """Return some of the rows. If there are panels, ``rows`` must start on a whole one."""
        totals = self.totals[:, rows] if self.totals.size else self.totals
        panels = self.panels
        if panels.size:
            assert rows.start % PANEL == 0
            panels = panels[:, rows.start // PANEL :]
        return TileRows(rows=self.rows[:, rows], totals=totals, panels=panels)


class Hits(NamedTuple):
    """Pairs within a radius, in no order, as three arrays of one length on the host."""

    rows: np.ndarray
    columns: np.ndarray
    distances: np.ndarray


@bounded_cache
def _tile_kernel(name: str, dtype: np.dtype, element: np.dtype, rendered: str) -> Kernel:
    return Kernel(name, {"Real": dtype, "Element": element}, rendered)


class TileLoop:
    """The kernels of one formula for one size of tile, which changes no bit of a result.

    ``span`` and ``one_run`` are as for :func:`render_tile`.

    Attributes
    ----------
    tile : int
        The side of the square of pairs that one thread block computes.
    """

    _on_tensor_cores: ClassVar[bool] = False

    def __init__(self, formula: Formula, dtype: np.dtype, span: int, one_run: bool) -> None:
        self.formula = formula
        self.dtype = dtype
        self.tile = SIDE * span
        self._element = element_dtype([formula.value], dtype)
        self._rendered = render_tile(formula, dtype, span, one_run, self._on_tensor_cores)
        self._totals_kernels = {
            side: totals_kernel(nodes, formula, dtype)
            for side, nodes in formula.contraction.totals.items()
            if nodes
        }

    def kernel(self, name: str, sink_text: str = "") -> Kernel:
        """Return this loop with the sink of src/``name``.cu, and any rendered text of that sink."""
        return _tile_kernel(name, self.dtype, self._element, f"{self._rendered}\n{sink_text}")

    def block(self, gpu: Gpu, side: str, rows: DeviceArray, param_buffers: DeviceArray) -> TileRows:
        """Make prepared rows ready to be the side "x" or "y"."""
        if side in self._totals_kernels:
            totals = self._totals_kernels[side](gpu, rows, param_buffers)
        else:
            totals = empty_argument(gpu, np.float64)
        panels = self._pack(gpu, side, rows, param_buffers)
        return TileRows(rows=rows, totals=totals, panels=panels)

    def _pack(
        self, gpu: Gpu, side: str, rows: DeviceArray, param_buffers: DeviceArray
    ) -> DeviceArray:
        """Return the panels of some rows. Ordinary cores read the rows in place, and need none."""
        return empty_argument(gpu, np.int32)

    def _count_tiles(self, block: TileRows) -> int:
        return ceil_div(block.rows.shape[1], self.tile)

    def run_on_tiles(
        self,
        gpu: Gpu,
        kernel: Kernel,
        n_items: int,
        x: TileRows,
        y: TileRows,
        *other_arguments: DeviceArray | float,
    ) -> None:
        """Launch a kernel of this loop, with a thread block for each tile of each batch item.

        ``other_arguments`` are those that follow the rows and the totals in its signature.
        """
        n_blocks = n_items * self._count_tiles(x) * self._count_tiles(y)
        kernel(gpu, n_blocks, x.rows, y.rows, x.totals, y.totals, *other_arguments)

    def store(
        self,
        gpu: Gpu,
        x: TileRows,
        y: TileRows,
        param_buffers: DeviceArray,
        out: DeviceArray,
        layout: Layout = Layout.FULL,
        corner: tuple[int, int] = (0, 0),
        n: int = 0,
        differs: DeviceArray | None = None,
    ) -> None:
        """Fill the block whose first pair is at ``corner`` in the whole matrix.

        ``out`` is the block's own part, of shape (items, rows, columns). For the condensed layout
        it is the whole result for ``n`` rows, of shape (items, 1, pairs). If the flag ``differs``
        says that the operands are equal, only the pairs from the diagonal on are stored.
        """
        assert out.shape[2] <= 1 or out.strides[2] == out.itemsize
        first_row, first_column = corner
        self.run_on_tiles(
            gpu,
            self.kernel("store"),
            len(out),
            x,
            y,
            param_buffers,
            x.panels,
            y.panels,
            out,
            layout,
            empty_argument(gpu, np.int64) if differs is None else differs,
            first_row,
            first_column,
            n,
        )

    def nearest(
        self,
        gpu: Gpu,
        x: TileRows,
        y: TileRows,
        param_buffers: DeviceArray,
        lists: Neighbours,
        first_index: int,
        pair_filter: DeviceFilter,
    ) -> None:
        """Offer the rows of ``y``, whose indices start at ``first_index``, to the lists of ``x``.

        ``lists`` has shape (items * rows, partial lists, k). Blocks of y must come in rising order,
        which is what breaks ties.
        """
        n_queries, n_lists, _ = lists.distances.shape
        n_items = n_queries // x.rows.shape[1]
        n_blocks = n_items * n_lists * self._count_tiles(x)
        candidates = gpu.xp.empty((1, n_blocks, self.tile**2), self.dtype)
        self.kernel("nearest")(
            gpu,
            n_blocks,
            x.rows,
            y.rows,
            x.totals,
            y.totals,
            param_buffers,
            *pair_filter,
            first_index,
            lists.distances,
            lists.indices,
            candidates,
        )

    def within(
        self,
        gpu: Gpu,
        x: TileRows,
        y: TileRows,
        param_buffers: DeviceArray,
        *,
        first_index: int,
        pair_filter: DeviceFilter,
        capacity: int,
    ) -> Hits | None:
        """Wait for the pairs that a filter admits. Return None if they exceed ``capacity``.

        The filter's ``max_distance`` is the radius. The columns count from ``first_index``.
        """
        count = gpu.xp.zeros((1, 1, 1), np.int64)
        positions = gpu.xp.empty((1, 2, capacity), np.int64)
        distances = gpu.xp.empty((1, 1, capacity), self.dtype)
        kernel = self.kernel("within")
        lists = (count, positions, distances)
        self.run_on_tiles(gpu, kernel, 1, x, y, param_buffers, *pair_filter, first_index, *lists)

        wait_for_count = gpu.download(count)
        n_hits = wait_for_count().item()
        if n_hits > capacity:
            return None
        wait_for_positions = gpu.download(positions[0, :, :n_hits])
        wait_for_distances = gpu.download(distances[0, 0, :n_hits])
        rows, columns = wait_for_positions()
        return Hits(rows=rows, columns=columns, distances=wait_for_distances())


class SplitProductLoop(TileLoop):
    """A tile loop on tensor cores, for a float32 formula whose one joint sum is a dot product.

    Only ``store`` passes the panels on to its kernel, so it is the only sink that works here.
    """

    _on_tensor_cores = True

    def __init__(self, formula: Formula, one_run: bool) -> None:
        super().__init__(formula, np.dtype(np.float32), PANEL // SIDE, one_run)
        self.packers = {
            side: Packer(factor, formula.parameters, self.dtype, n_parts=2)
            for side, (factor,) in formula.contraction.channels.items()
        }

    def _pack(
        self, gpu: Gpu, side: str, rows: DeviceArray, param_buffers: DeviceArray
    ) -> DeviceArray:
        return self.packers[side](gpu, side, rows, param_buffers)


_cached_tile_loop = bounded_cache(TileLoop)
_cached_split_product_loop = bounded_cache(SplitProductLoop)


@bounded_cache
def _choose_span(formula: Formula, dtype: np.dtype, is_small: bool) -> int:
    """Return the side of a thread's square of pairs: the largest that fits in its registers."""
    contraction = formula.contraction
    registers_per_sum = 1 if formula.reads_words else dtype.itemsize // 4
    max_pairs = _MAX_SUM_REGISTERS // max(len(contraction.joint) * registers_per_sum, 1)
    if contraction.term_cost >= _LONG_TERM_INSTRUCTIONS or max_pairs < _MEDIUM_SPAN**2:
        return _SMALL_SPAN

    # The largest span leaves room for one 32-bit channel of each side, and for little else.
    n_channels = len(contraction.channels["x"]) + len(contraction.channels["y"])
    fits_large_span = (
        max_pairs >= _LARGE_SPAN**2
        and contraction.term_cost <= _SHORT_TERM_INSTRUCTIONS
        and dtype == np.float32
        and n_channels <= 2
    )
    return _LARGE_SPAN if fits_large_span and not is_small else _MEDIUM_SPAN


def tile_loop(
    formula: Formula, dtype: np.dtype, n_features: int, is_small: bool = False
) -> TileLoop:
    """Return the loop of a formula on the ordinary cores.

    ``is_small`` is for a matrix that would not fill the largest tiles, or the GPU with them.
    """
    span = _choose_span(formula, dtype, is_small)
    # Only the largest tile is short of registers, so only it is worth a second compilation.
    one_run = span == _LARGE_SPAN and n_features <= RUN
    return _cached_tile_loop(formula, dtype, span, one_run)


def split_product_loop(formula: Formula, n_features: int) -> SplitProductLoop:
    """Return the loop of a formula on the tensor cores."""
    return _cached_split_product_loop(formula, n_features <= _SPLIT_PRODUCT_RUN)


def mirror(gpu: Gpu, squares: DeviceArray, differs: DeviceArray | None = None) -> None:
    """Copy (i, j) to (j, i) where j > i, in an array of shape (items, n, n).

    Nothing is copied if the flag ``differs`` says that the operands are not equal.
    """
    n_items, n, _ = squares.shape
    n_blocks = min(n_items * ceil_div(n, _MIRROR_TILE) ** 2, resident_blocks(gpu))
    flag = empty_argument(gpu, np.int64) if differs is None else differs
    plain_kernel("mirror", squares.dtype)(gpu, n_blocks, squares, flag, n_blocks)
