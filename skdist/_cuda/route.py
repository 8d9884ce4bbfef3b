"""A problem's recipe on a card: the formula to run, and the blocks to run it on."""

from __future__ import annotations

import numpy as np

from skdist._cuda.blocks import Limits
from skdist._cuda.preparation import Preparation, upload_tables
from skdist._guarded_forms import candidate_formula, guard_values, trial_rows
from skdist._metrics.record import Params, Recipe
from skdist._operands import Operand
from skdist._problem import Problem
from skdist._spans import Items, item_groups
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.tiles import Block, TileLoop, tile_loop
from skdist_kernels.expression import where
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property

# Far fewer than on a CPU: a thread that recomputes a pair holds up its whole warp.
_MOST_RECOMPUTED = 0.005


class Route:
    """Make it with the card selected."""

    def __init__(self, gpu: Gpu, problem: Problem, recipe: Recipe) -> None:
        self.gpu, self.problem, self.recipe, self.dtype = gpu, problem, recipe, problem.dtype
        self.x, self.y = problem.encoded
        self.prepare = Preparation(gpu, recipe, self.dtype, self.x.n_features)
        self.tables = upload_tables(gpu, recipe.formula.parameters, recipe.values, self.dtype)

    def loop(self, formula: Formula) -> TileLoop:
        shorter = min(self.problem.n_rows, self.problem.n_columns)
        return tile_loop(formula, self.dtype, shorter, self.prepare.width)

    def limits(
        self, budget: int, pair_bytes: int = 0, row_bytes: tuple[int, int] = (0, 0)
    ) -> Limits:
        """For a job with that much scratch of its own for each pair, and for a row of each side."""
        parts = self.recipe.formula.contraction
        x_bytes, y_bytes = (self.prepare.row_bytes(each) + 32 for each in (self.x, self.y))
        cost = self.dtype.itemsize * (self.prepare.width * parts.term_cost + parts.finish_cost)
        return Limits.of(budget, (x_bytes + row_bytes[0], y_bytes + row_bytes[1]), pair_bytes, cost)

    @cached_property
    def _trial_rows(self) -> tuple[slice, slice]:
        return trial_rows(self.x.n_rows, self.y.n_rows, self.x.n_features)

    def _references(self, items: Items) -> tuple[DeviceArray, Params]:
        """A sample of them, and the values that centre the product form on it."""
        sample = self.prepare(self.y, items, self._trial_rows[1])
        return sample, guard_values(self.recipe, self.gpu.download(sample)())

    @cached_property
    def _product(self) -> tuple[Formula, DeviceArray] | None:
        """The product form and the first item's tables, if few pairs of a sample are in doubt."""
        gpu, formula = self.gpu, candidate_formula(self.problem, self.recipe, self.prepare.width)
        # Here an absolute value is free, so cityblock's form would save nothing.
        if formula is None or self.recipe.euclidean is None:
            return None
        first = next(item_groups(self.problem.batch, 1))
        x, (y, values) = self.prepare(self.x, first, self._trial_rows[0]), self._references(first)
        doubt = Formula(where(formula.trusted[0], 0, 1))
        loop = tile_loop(doubt, self.dtype, x.shape[1], self.prepare.width)
        tables = upload_tables(gpu, doubt.parameters, values, self.dtype)
        out = gpu.xp.empty((1, x.shape[1], y.shape[1]), self.dtype)
        loop.store(
            gpu, loop.block(gpu, "x", x, tables), loop.block(gpu, "y", y, tables), tables, out
        )
        if np.mean(gpu.download(out)()) > _MOST_RECOMPUTED:
            return None
        return formula, upload_tables(gpu, formula.parameters, values, self.dtype)

    def direct(self, items: Items, limits: Limits) -> Pairs:
        return Pairs(self, self.recipe.formula, self.tables, items, limits)

    def fastest(self, items: Items, limits: Limits) -> Pairs:
        if self._product is None:
            return self.direct(items, limits)
        formula, tables = self._product
        if self.y.batch:
            _, values = self._references(items)
            tables = upload_tables(self.gpu, formula.parameters, values, self.dtype)
        return Pairs(self, formula, tables, items, limits)


class Pairs:
    """Gives the blocks of some batch items. The references are sent once if they all fit."""

    def __init__(
        self, route: Route, formula: Formula, tables: DeviceArray, items: Items, limits: Limits
    ) -> None:
        self.loop, self.tables, self.items = route.loop(formula), tables, items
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
