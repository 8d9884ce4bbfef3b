"""The tile loop of src/contraction.cuh for one formula, and the launches of its sinks."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from functools import cache

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import THREADS, Kernel, parts
from skdist_kernels.cuda.render import LEAVES, PAIR, Scope, cast, results_in
from skdist_kernels.cuda.rows import element_dtype, totals_kernel
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout

# As in src/.
_SIDE, _DEPTH, _RUN, _MIRROR_TILE = 16, 8, 128, 32
LARGEST_TILE = 128
_PAGE_BYTES = 40 * 1024  # Of the 48 KiB of static shared memory; a sink needs the rest.
_LONG_TERM, _LONG_FINISH = 16, 24  # Instructions, from which on unrolling only fills the cache.
_NO_DIAGONAL = 2**62
_NO_INDEX = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Block:
    """Rows of shape (items, rows, features), and their own reductions."""

    rows: DeviceArray
    totals: DeviceArray

    def __getitem__(self, rows: slice) -> Block:
        return Block(self.rows[:, rows], self.totals[:, rows] if self.totals.size else self.totals)


def _span(formula: Formula, dtype: np.dtype, is_small: bool) -> int:
    """The side of a thread's square of pairs: the largest whose sums fit in its registers."""
    contraction = formula.contraction
    registers = len(contraction.joint) * (1 if formula.reads_words else dtype.itemsize // 4)
    if contraction.term_cost >= _LONG_TERM or registers > 4:
        return 2
    is_light = registers <= 1 and contraction.term_cost <= 4 and dtype.itemsize == 4
    has_few_channels = sum(map(len, contraction.channels.values())) <= 2
    return 8 if is_light and has_few_channels and not is_small else 4


class TileLoop:
    """The kernels of one formula for one size of tile. The size does not change a bit."""

    def __init__(self, formula: Formula, dtype: np.dtype, span: int, one_run: bool) -> None:
        self.formula, self.dtype, self.tile = formula, dtype, _SIDE * span
        self._element = element_dtype([formula.value], dtype)
        self._totals = {
            side: totals_kernel(nodes, formula.parameters, dtype)
            for side, nodes in formula.contraction.totals.items()
            if nodes
        }
        scope = Scope(dtype, formula.parameters)
        scope.write(f"constexpr int SPAN = {span};")
        scope.write(f"constexpr bool ONE_RUN = {int(one_run)};")
        self._write_terms(scope)
        self._write_finish(scope)
        self._rendered = scope.text
        self._kernels: dict[str, Kernel] = {}

    def _channels(self) -> dict[str, list[Expr]]:
        """The formula's channels, or the bare features if those would not fit in the pages."""
        bare = {side: [leaves[self.formula.reads_words]] for side, leaves in LEAVES.items()}
        chosen = {side: self.formula.contraction.channels[side] or bare[side] for side in bare}
        each = 2 * _DEPTH * (self.tile * self._element.itemsize + 16)
        return chosen if each * sum(map(len, chosen.values())) <= _PAGE_BYTES else bare

    def _write_terms(self, scope: Scope) -> None:
        at_feature = "Table<Real> table, Index feature"
        staged: dict[Expr, str] = {}
        for side, nodes in self._channels().items():
            with scope.block(f"struct {side.upper()}Side", tail=";"):
                scope.write(f"static constexpr int CHANNELS = {len(nodes)};")
                head = f"static void channels({at_feature}, Element value, Element* out)"
                with scope.block(head, dict.fromkeys(LEAVES[side], "value")):
                    for index, node in enumerate(nodes):
                        scope.write(f"out[{index}] = {scope.evaluate(node)};")
            staged |= {node: f"{side}[{index}]" for index, node in enumerate(nodes)}
        scope.declare_sums("Sums", self.formula.contraction.joint)
        arguments = f"Sums& sums, {at_feature}, const Element* x, const Element* y"
        with scope.block(f"__forceinline__ void add_terms({arguments})", staged):
            scope.add_terms(self.formula.contraction.joint)

    def _write_finish(self, scope: Scope) -> None:
        formula, contraction = self.formula, self.formula.contraction
        known = results_in("sums", contraction.joint)
        for side, nodes in contraction.totals.items():
            known |= {node: cast(node, f"{side}_totals[{at}]") for at, node in enumerate(nodes)}
        inlining = "__noinline__" if contraction.finish_cost >= _LONG_FINISH else "__forceinline__"
        arguments = "Sums sums, Table<Real> table, const double* x_totals, const double* y_totals"
        scope.write("struct Finished { Real value; bool trusted; };")
        with scope.block(f"{inlining} Finished finish({arguments})", known):
            trusted = "true"
            if formula.fallback:
                trusted = scope.evaluate(functools.reduce(operator.or_, formula.trusted))
            scope.write(f"return {{{scope.evaluate(formula.value)}, {trusted}}};")
        scope.write(f"constexpr bool HAS_FALLBACK = {int(formula.fallback is not None)};")
        if formula.fallback:
            scope.define_pair_value("fallback_value", formula.fallback)
        else:
            scope.write(f"Real fallback_value({PAIR});")

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            types = {"Real": self.dtype, "Element": self._element}
            self._kernels[name] = Kernel(name, types, self._rendered)
        return self._kernels[name]

    def block(self, gpu: Gpu, side: str, rows: DeviceArray, tables: DeviceArray) -> Block:
        """Make ``rows`` ready to be the operand "x" or "y"."""
        if side in self._totals:
            return Block(rows, self._totals[side](gpu, rows, tables))
        return Block(rows, gpu.xp.empty((1, 1, 0), np.float64))

    def _run(self, gpu: Gpu, name: str, n_blocks: int, x: Block, y: Block, *rest: object) -> None:
        self.kernel(name)(gpu, n_blocks, x.rows, y.rows, x.totals, y.totals, *rest)

    def _count_tiles(self, *blocks: Block) -> int:
        return functools.reduce(operator.mul, (parts(b.rows.shape[1], self.tile) for b in blocks))

    def store(
        self,
        gpu: Gpu,
        x: Block,
        y: Block,
        tables: DeviceArray,
        out: DeviceArray,
        layout: Layout = Layout.FULL,
        corner: tuple[int, int] = (0, 0),
        n: int = 0,
    ) -> None:
        """Fill the block whose first pair is at ``corner`` in the whole matrix.

        ``out`` is the block's own part. If condensed, it is the whole result for ``n`` rows, with
        shape (items, 1, pairs).
        """
        n_blocks = len(out) * self._count_tiles(x, y)
        self._run(gpu, "store", n_blocks, x, y, tables, out, layout, *corner, n)

    def nearest(
        self,
        gpu: Gpu,
        x: Block,
        y: Block,
        tables: DeviceArray,
        lists: NeighbourLists,
        column0: int,
        skipped: int | None,
    ) -> None:
        """Offer the rows of ``y``, numbered from ``column0``, to the lists of the rows of ``x``.

        Blocks must come in rising order. Pair (i, i + ``skipped``) of the block is left out.
        """
        n_blocks = len(lists.distances) * self._count_tiles(x)
        spare = gpu.xp.empty((1, n_blocks, self.tile**2), self.dtype)
        own = (column0, _diagonal(skipped), lists.distances, lists.indices, spare)
        self._run(gpu, "nearest", n_blocks, x, y, tables, *own)

    def within(
        self,
        gpu: Gpu,
        x: Block,
        y: Block,
        tables: DeviceArray,
        radius: float,
        skipped: int | None,
        capacity: int,
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The rows and columns, of shape (2, pairs), and the distances within ``radius``.

        They are on the host and in no order. None if there are more than ``capacity``.
        """
        count = gpu.xp.zeros((1, 1, 1), np.int64)
        places = gpu.xp.empty((1, 2, capacity), np.int64)
        values = gpu.xp.empty((1, 1, capacity), self.dtype)
        own = (radius, _diagonal(skipped), count, places, values)
        self._run(gpu, "within", self._count_tiles(x, y), x, y, tables, *own)
        found = gpu.download(count)().item()
        if found > capacity:
            return None
        return gpu.download(places[0, :, :found])(), gpu.download(values[0, 0, :found])()


def _diagonal(skipped: int | None) -> int:
    return _NO_DIAGONAL if skipped is None else skipped


_tile_loop = cache(TileLoop)


def tile_loop(formula: Formula, dtype: np.dtype, n_rows: int, n_features: int) -> TileLoop:
    """The loop for a matrix whose shorter side has ``n_rows``."""
    span = _span(formula, dtype, is_small=n_rows <= LARGEST_TILE // 2)
    # Only the largest tile is short of registers, so only it is worth a second compilation.
    return _tile_loop(formula, dtype, span, span == 8 and n_features <= _RUN)


@cache
def plain_kernel(name: str, dtype: np.dtype) -> Kernel:
    """A kernel that knows no formula."""
    return Kernel(name, {"Real": dtype})


class NeighbourLists:
    """For each row, ``n_lists`` partial lists of the ``k`` nearest."""

    def __init__(self, gpu: Gpu, n_lists: int, n_rows: int, k: int, dtype: np.dtype) -> None:
        self.distances = gpu.xp.full((n_lists, n_rows, k), np.nan, dtype)
        self.indices = gpu.xp.full((n_lists, n_rows, k), _NO_INDEX, np.int64)

    def merged(self, gpu: Gpu) -> tuple[DeviceArray, DeviceArray]:
        """The sorted distances and indices, of shape (rows, k). This uses the lists up."""
        n_blocks = parts(self.distances.shape[1], THREADS)
        plain_kernel("merge", self.distances.dtype)(gpu, n_blocks, self.distances, self.indices)
        return self.distances[0], self.indices[0]


def mirror(gpu: Gpu, squares: DeviceArray) -> None:
    """Copy (i, j) to (j, i) where j > i, in an array of shape (items, n, n)."""
    n_blocks = len(squares) * parts(squares.shape[1], _MIRROR_TILE) ** 2
    plain_kernel("mirror", squares.dtype)(gpu, n_blocks, squares)
