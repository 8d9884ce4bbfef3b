"""A problem's recipe on a card: the formula to run, and the blocks to run it on."""

from __future__ import annotations

import math

import numpy as np

from skdist._backends.common.expanded import (
    candidate_formula,
    guard_values,
    keeps_product,
    product_formula,
    safe_share,
    trial_rows,
)
from skdist._backends.cuda.blocks import Limits
from skdist._backends.cuda.preparation import Preparation, upload_tables
from skdist._core.problem import Problem
from skdist._inputs.operand import Operand
from skdist._metrics.spec import SQUARES, Params, Recipe
from skdist._utils.chunking import Items, item_groups
from skdist._utils.options import FLOAT32
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import parts
from skdist_kernels.cuda.panels import WIDEST_PACKED, packed_row_bytes
from skdist_kernels.cuda.tiles import LARGEST_TILE, Block, TileLoop, split_product_loop, tile_loop
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property

# Far fewer than on a CPU: a thread that recomputes a pair holds up its whole warp.
_MOST_RECOMPUTED = 0.005
_FEWEST_PRODUCT_TERMS = 2**32  # Its trial, norms and packing take the host a fixed time.
# A split product leaves out low × low, which is not 0 if two whole numbers both exceed 2¹¹. With
# this share they are then too far apart for their squared distance to be promised exact.
_EXACT_SHARE = 1 / 2


class Route:
    """Make it with the card selected."""

    def __init__(self, gpu: Gpu, problem: Problem, recipe: Recipe) -> None:
        self.gpu, self.problem, self.recipe, self.dtype = gpu, problem, recipe, problem.dtype
        self.x, self.y = problem.encoded
        self.prepare = Preparation(gpu, recipe, self.dtype, self.x.n_features)
        costs = recipe.formula.contraction
        self.pair_instructions = self.prepare.width * costs.term_cost + costs.finish_cost

    @property
    def fits_tensor_cores(self) -> bool:
        is_suitable = self.recipe.euclidean is not None and self.prepare.width <= WIDEST_PACKED
        return is_suitable and self.gpu.has_tensor_cores

    @property
    def _splits(self) -> bool:
        return self.dtype == FLOAT32 and self.fits_tensor_cores

    @cached_property
    def tables(self) -> DeviceArray:
        return self._tables(self.recipe.formula, self.recipe.values)

    def _tables(self, formula: Formula, values: Params) -> DeviceArray:
        return upload_tables(self.gpu, formula.parameters, values, self.dtype)

    def loop(self, formula: Formula) -> TileLoop:
        sides = self.problem.n_rows, self.problem.n_columns
        n_tiles = math.prod([*self.problem.batch, *(parts(side, LARGEST_TILE) for side in sides)])
        is_small = min(sides) <= LARGEST_TILE // 2 or n_tiles < self.gpu.n_processors
        return tile_loop(formula, self.dtype, self.prepare.width, is_small)

    def limits(
        self, budget: int, pair_bytes: int = 0, row_bytes: tuple[int, int] = (0, 0)
    ) -> Limits:
        """For a job with that much scratch of its own for each pair, and for a row of each side."""
        x_bytes, y_bytes = (self.prepare.row_bytes(each) + 32 for each in (self.x, self.y))
        cost = self.dtype.itemsize * self.pair_instructions
        return Limits.of(budget, (x_bytes + row_bytes[0], y_bytes + row_bytes[1]), pair_bytes, cost)

    def matrix_limits(self, budget: int, pair_bytes: int) -> Limits:
        """For :meth:`fastest`."""
        is_packed = self._product is not None and self._splits
        # Batch items are padded to whole tiles, which may double them.
        packed = 2 * packed_row_bytes(self.prepare.width, n_parts=2) if is_packed else 0
        return self.limits(budget, pair_bytes, (packed, packed))

    @cached_property
    def _trial_rows(self) -> tuple[slice, slice]:
        return trial_rows(self.x.n_rows, self.y.n_rows, self.x.n_features)

    def references(self, items: Items) -> tuple[np.ndarray, Params]:
        """A sample of them on the host, and the recipe's values with a centre among them."""
        sample = self.gpu.download(self.prepare(self.y, items, self._trial_rows[1]))()
        return sample, guard_values(self.recipe, sample)

    @cached_property
    def _product(self) -> tuple[Formula, Params] | None:
        """The product form and the first item's values, if few pairs of a sample are in doubt."""
        recipe, euclidean = self.recipe, self.recipe.euclidean
        problem, width = self.problem, self.prepare.width
        n_terms = math.prod(problem.batch) * problem.n_rows * problem.n_columns * width
        if n_terms < _FEWEST_PRODUCT_TERMS:
            return None
        # Here an absolute value is free, so cityblock's form would save nothing.
        if euclidean is None or not candidate_formula(problem, recipe, width):
            return None
        is_promised_exact = self._splits and euclidean.finish == SQUARES
        share = _EXACT_SHARE if is_promised_exact else safe_share(euclidean)
        first = next(item_groups(problem.batch, 1))
        wait_for_x = self.gpu.download(self.prepare(self.x, first, self._trial_rows[0]))
        y, values = self.references(first)
        if _share_in_doubt(wait_for_x()[0], y[0], values, share) > _MOST_RECOMPUTED:
            return None
        return product_formula(recipe.formula, euclidean, share), values

    def direct(self, items: Items, limits: Limits) -> Pairs:
        return Pairs(self, self.loop(self.recipe.formula), self.tables, items, limits)

    def fastest(self, items: Items, limits: Limits) -> Pairs:
        if self._product is None:
            return self.direct(items, limits)
        formula, values = self._product
        if self.y.batch:
            _, values = self.references(items)
        width = self.prepare.width
        loop = split_product_loop(formula, width) if self._splits else self.loop(formula)
        return Pairs(self, loop, self._tables(formula, values), items, limits)


def _share_in_doubt(x: np.ndarray, y: np.ndarray, values: Params, share: float) -> float:
    with np.errstate(all="ignore"):
        x, y = x - values["centre"], y - values["centre"]
        # Not BLAS, whose bits might depend on its threads.
        norms = np.einsum("ik,ik->i", x, x)[:, None] + np.einsum("jk,jk->j", y, y)
        squares = norms - 2 * np.einsum("ik,jk->ij", x, y)
        return 1 - keeps_product(squares, norms, share, values["low"], values["high"]).mean()


class Pairs:
    """Gives the blocks of some batch items. The references are sent once if they all fit."""

    def __init__(
        self, route: Route, loop: TileLoop, tables: DeviceArray, items: Items, limits: Limits
    ) -> None:
        self.loop, self.tables, self.items = loop, tables, items
        self._route, self._keeps_y = route, route.y.n_rows <= limits.columns
        self._last: dict[str, tuple[slice, Block]] = {}

    def _block(self, side: str, operand: Operand, rows: slice) -> Block:
        if side not in self._last or self._last[side][0] != rows:
            self._last.pop(side, None)  # Or it would stand beside the next one.
            prepared = self._route.prepare(operand, self.items, rows)
            self._last[side] = rows, self.loop.block(self._route.gpu, side, prepared, self.tables)
        return self._last[side][1]

    def x(self, rows: slice) -> Block:
        return self._block("x", self._route.x, rows)

    def y(self, columns: slice) -> Block:
        operand = self._route.y
        if self._keeps_y:
            return self._block("y", operand, slice(0, operand.n_rows))[columns]
        return self._block("y", operand, columns)

    def store(self, rows: slice, columns: slice, out: DeviceArray, layout: Layout) -> None:
        route, corner = self._route, (rows.start, columns.start)
        blocks = self.x(rows), self.y(columns)
        self.loop.store(route.gpu, *blocks, self.tables, out, layout, corner, route.x.n_rows)
