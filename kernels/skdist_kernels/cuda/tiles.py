"""The tile loop of src/tile.cuh for one formula, and the launches of its sinks."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import RUN, Kernel, ceil_div, plain_kernel
from skdist_kernels.cuda.neighbours import Neighbours
from skdist_kernels.cuda.panels import PANEL, Packer
from skdist_kernels.cuda.render import LEAVES, PAIR, Scope, results_in, type_of
from skdist_kernels.cuda.rows import element_dtype, totals_kernel
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import bounded_cache

# As in src/.
_SIDE, _DEPTH, _SPLIT_RUN, _MIRROR_TILE = 16, 8, 1024, 32
MAX_TILE = 128
_PAGE_BYTES = 40 * 1024  # Of the 48 KiB of static shared memory; a sink needs the rest.
_LONG_TERM, _LONG_EPILOGUE = 16, 24  # Instructions, from which on unrolling only fills the cache.
_NO_DIAGONAL = 2**62


@dataclass(frozen=True)
class TileRows:
    """Rows of shape (items, rows, features), their own reductions, and their panels, if any."""

    rows: DeviceArray
    totals: DeviceArray
    panels: DeviceArray

    def __getitem__(self, rows: slice) -> TileRows:
        """With panels, ``rows`` must start on a whole tile."""
        assert not (self.panels.size and rows.start % PANEL)
        totals = self.totals[:, rows] if self.totals.size else self.totals
        panels = self.panels[:, rows.start // PANEL :] if self.panels.size else self.panels
        return TileRows(self.rows[:, rows], totals, panels)


@bounded_cache
def _span(formula: Formula, dtype: np.dtype, is_small: bool) -> int:
    """The side of a thread's square of pairs: the largest whose sums fit in its registers."""
    contraction = formula.contraction
    registers = len(contraction.joint) * (1 if formula.reads_words else dtype.itemsize // 4)
    if contraction.term_cost >= _LONG_TERM or registers > 4:
        return 2
    is_light = registers <= 1 and contraction.term_cost <= 4 and dtype.itemsize == 4
    has_few_channels = sum(map(len, contraction.channels.values())) <= 2
    return 8 if is_light and has_few_channels and not is_small else 4


@bounded_cache
def _tile_kernel(name: str, dtype: np.dtype, element: np.dtype, rendered: str) -> Kernel:
    return Kernel(name, {"Real": dtype, "Element": element}, rendered)


class TileLoop:
    """The kernels of one formula for one size of tile. The size does not change a bit."""

    def __init__(self, formula: Formula, dtype: np.dtype, span: int, one_run: bool) -> None:
        self.formula, self.dtype, self.tile = formula, dtype, _SIDE * span
        self._element = element_dtype([formula.value], dtype)
        self._totals = {
            side: totals_kernel(nodes, formula, dtype)
            for side, nodes in formula.contraction.totals.items()
            if nodes
        }
        scope = Scope(dtype, formula.parameters)
        scope.write(f"constexpr int SPAN = {span};")
        scope.write(f"constexpr bool ONE_RUN = {int(one_run)};")
        scope.declare_sums("Sums", formula.contraction.joint)
        self._write_contraction(scope)
        self._write_epilogue(scope)
        self._rendered = scope.text

    def _channels(self) -> dict[str, list[Expr]]:
        """The formula's channels, or the bare features if those would not fit in the pages."""
        bare = {side: [leaves[self.formula.reads_words]] for side, leaves in LEAVES.items()}
        chosen = {side: self.formula.contraction.channels[side] or bare[side] for side in bare}
        each = 2 * _DEPTH * (self.tile * self._element.itemsize + 16)
        return chosen if each * sum(map(len, chosen.values())) <= _PAGE_BYTES else bare

    def _write_contraction(self, scope: Scope) -> None:
        at_feature = "ParamBuffer<Real> param_buffer, Index feature"
        staged: dict[Expr, str] = {}
        for side, nodes in self._channels().items():
            with scope.block(f"struct {side.upper()}Side", tail=";"):
                scope.write(f"static constexpr int CHANNELS = {len(nodes)};")
                head = f"static void channels({at_feature}, Element value, Element* out)"
                with scope.block(head, dict.fromkeys(LEAVES[side], "value")):
                    for index, node in enumerate(nodes):
                        scope.write(f"out[{index}] = {scope.evaluate(node)};")
            staged |= {node: f"{side}[{index}]" for index, node in enumerate(nodes)}
        arguments = f"Sums& sums, {at_feature}, const Element* x, const Element* y"
        with scope.block(f"__forceinline__ void add_terms({arguments})", staged):
            scope.add_terms(self.formula.contraction.joint)
        scope.write('#include "contraction.cuh"')

    def _write_epilogue(self, scope: Scope) -> None:
        formula, contraction = self.formula, self.formula.contraction
        known = results_in("sums", contraction.joint)
        for side, nodes in contraction.totals.items():
            with scope.block(f"struct {side.upper()}Totals", tail=";"):
                for at, node in enumerate(nodes):
                    scope.write(f"{type_of(node)} t{at};")
                    known[node] = f"{side}_totals.t{at}"
                with scope.block("void read(const double* stored, int row)"):
                    for at in range(len(nodes)):
                        scope.write(f"t{at} = stored[{len(nodes)} * row + {at}];")
        inlining = (
            "__noinline__" if contraction.epilogue_cost >= _LONG_EPILOGUE else "__forceinline__"
        )
        arguments = "Sums sums, ParamBuffer<Real> param_buffer, XTotals x_totals, YTotals y_totals"
        scope.write("struct Epilogue { Real value; bool is_accurate; };")
        with scope.block(f"{inlining} Epilogue epilogue({arguments})", known):
            is_accurate = "true"
            if formula.fallback:
                is_accurate = scope.evaluate(functools.reduce(operator.or_, formula.guards))
            scope.write(f"return {{{scope.evaluate(formula.value)}, {is_accurate}}};")
        scope.write(f"constexpr bool HAS_FALLBACK = {int(formula.fallback is not None)};")
        if formula.fallback:
            scope.define_pair_value("fallback_value", formula.fallback)
        else:
            scope.write(f"Real fallback_value({PAIR});")

    def kernel(self, name: str, more: str = "") -> Kernel:
        """``more`` is rendered text that the sink needs."""
        return _tile_kernel(name, self.dtype, self._element, f"{self._rendered}\n{more}")

    def block(self, gpu: Gpu, side: str, rows: DeviceArray, param_buffers: DeviceArray) -> TileRows:
        """Make ``rows`` ready to be the operand "x" or "y"."""
        if side in self._totals:
            totals = self._totals[side](gpu, rows, param_buffers)
        else:
            totals = gpu.xp.empty((1, 1, 0), np.float64)
        return TileRows(rows, totals, self._panels(gpu, side, rows, param_buffers))

    def _panels(
        self, gpu: Gpu, side: str, rows: DeviceArray, param_buffers: DeviceArray
    ) -> DeviceArray:
        return gpu.xp.empty((1, 1, 0), np.int32)

    def run_on_tiles(
        self, gpu: Gpu, kernel: Kernel, n_items: int, x: TileRows, y: TileRows, *rest: object
    ) -> None:
        """Launch a kernel with a block for each tile of each batch item."""
        kernel(gpu, n_items * self._count_tiles(x, y), x.rows, y.rows, x.totals, y.totals, *rest)

    def _count_tiles(self, *blocks: TileRows) -> int:
        return functools.reduce(
            operator.mul, (ceil_div(b.rows.shape[1], self.tile) for b in blocks)
        )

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
    ) -> None:
        """Fill the block whose first pair is at ``corner`` in the whole matrix.

        ``out`` is the block's own part. If condensed, it is the whole result for ``n`` rows, with
        shape (items, 1, pairs).
        """
        assert out.shape[2] <= 1 or out.strides[2] == out.itemsize
        own = (x.panels, y.panels, out, layout, *corner, n)
        self.run_on_tiles(gpu, self.kernel("store"), len(out), x, y, param_buffers, *own)

    def nearest(
        self,
        gpu: Gpu,
        x: TileRows,
        y: TileRows,
        param_buffers: DeviceArray,
        lists: Neighbours,
        column0: int,
        selves: DeviceArray,
    ) -> None:
        """Offer the rows of ``y``, numbered from ``column0``, to the lists of the rows of ``x``.

        ``lists`` has shape (rows, lists, k), and blocks must come in rising order. ``selves``, of
        shape (1, 1, rows) unless it is empty, has the number that each row leaves out.
        """
        n_blocks = lists.distances.shape[1] * self._count_tiles(x)
        spare = gpu.xp.empty((1, n_blocks, self.tile**2), self.dtype)
        own = (column0, selves, lists.distances, lists.indices, spare)
        self.kernel("nearest")(
            gpu, n_blocks, x.rows, y.rows, x.totals, y.totals, param_buffers, *own
        )

    def within(
        self,
        gpu: Gpu,
        x: TileRows,
        y: TileRows,
        param_buffers: DeviceArray,
        radius: float,
        skipped: int | None,
        capacity: int,
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The rows and columns, of shape (2, pairs), and the distances within ``radius``.

        They are on the host and in no order. None if there are more than ``capacity``. The pairs
        (i, i + ``skipped``) are left out.
        """
        count = gpu.xp.zeros((1, 1, 1), np.int64)
        places = gpu.xp.empty((1, 2, capacity), np.int64)
        values = gpu.xp.empty((1, 1, capacity), self.dtype)
        own = (radius, _NO_DIAGONAL if skipped is None else skipped, count, places, values)
        self.run_on_tiles(gpu, self.kernel("within"), 1, x, y, param_buffers, *own)
        found = gpu.download(count)().item()
        if found > capacity:
            return None
        return gpu.download(places[0, :, :found])(), gpu.download(values[0, 0, :found])()


class SplitProductLoop(TileLoop):
    """On tensor cores, for a float32 formula whose one joint reduction is a dot product.

    It can only ``store``.
    """

    def __init__(self, formula: Formula, one_run: bool) -> None:
        super().__init__(formula, np.dtype(np.float32), PANEL // _SIDE, one_run)
        self.packers = {
            side: Packer(factor, formula.parameters, self.dtype, n_parts=2)
            for side, (factor,) in formula.contraction.channels.items()
        }

    def _write_contraction(self, scope: Scope) -> None:
        scope.write('#include "split_product.cuh"')

    def _panels(
        self, gpu: Gpu, side: str, rows: DeviceArray, param_buffers: DeviceArray
    ) -> DeviceArray:
        return self.packers[side](gpu, side, rows, param_buffers)


_tile_loop, _split_product_loop = bounded_cache(TileLoop), bounded_cache(SplitProductLoop)


def split_product_loop(formula: Formula, n_features: int) -> SplitProductLoop:
    return _split_product_loop(formula, n_features <= _SPLIT_RUN)


def tile_loop(
    formula: Formula, dtype: np.dtype, n_features: int, is_small: bool = False
) -> TileLoop:
    """``is_small`` is for a matrix that would not fill the largest tiles, or the GPU with them."""
    span = _span(formula, dtype, is_small)
    # Only the largest tile is short of registers, so only it is worth a second compilation.
    return _tile_loop(formula, dtype, span, span == 8 and n_features <= RUN)


def mirror(gpu: Gpu, squares: DeviceArray) -> None:
    """Copy (i, j) to (j, i) where j > i, in an array of shape (items, n, n)."""
    n_blocks = len(squares) * ceil_div(squares.shape[1], _MIRROR_TILE) ** 2
    plain_kernel("mirror", squares.dtype)(gpu, n_blocks, squares)
