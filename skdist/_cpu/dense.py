"""The kernel for a formula on dense blocks: direct, in product form, or behind a screen."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from skdist._cpu.blocks import Block, BlockKernel, Search
from skdist._cpu.direct import direct_route
from skdist._cpu.screen import Quantiser, screen_for
from skdist._metrics.record import Recipe
from skdist._operands import UNBATCHED, Items, Operand, item_groups, length
from skdist._options import MIB
from skdist._problem import Problem
from skdist._product_form import candidate_formula, expanded_values, trial_rows
from skdist_kernels.cpu.block_loops import feed_loop
from skdist_kernels.cpu.sinks import Layout, SinkType
from skdist_kernels.cpu.tile_loop import TileLoop, tile_loop
from skdist_kernels.lazy import cached_property

_MOST_RECOMPUTED = 0.03
_SCREEN_ROWS, _SCREEN_COLUMNS = 24, 1024
_MOST_CONFIRMED = 0.05
_FED_BYTES = MIB // 4


class DenseKernel(BlockKernel):
    def __init__(self, problem: Problem, recipe: Recipe) -> None:
        super().__init__(problem.dtype)
        self.problem, self.recipe = problem, recipe
        self.x, self.y = problem.encoded
        self.route = route = direct_route(recipe, self.dtype, self.x.n_features)
        self.pair_ns, self.row_ns, self.pair_bytes = route.pair_ns, route.row_ns, 0
        channels = max(map(len, recipe.formula.contraction.channels.values()))
        self.row_bytes = route.prepare.row_bytes + (channels + 1) * route.row_bytes + 32
        if not (self.x.reads_in_place(self.dtype) and self.y.reads_in_place(self.dtype)):
            self.row_ns += self.x.n_features
            widest = max(self.x.dtype.itemsize, self.y.dtype.itemsize)
            self.row_bytes += self.x.n_features * (self.dtype.itemsize + widest)

    def _rows(self, operand: Operand, items: Items, rows: slice) -> np.ndarray:
        return self.route.prepare(operand.read(items, rows))

    def _sample(self, operand: Operand, items: Items, shift: float = 0) -> np.ndarray:
        return self._rows(operand, items, trial_rows(operand, shift))

    def _product_table(self, loop: TileLoop, sample: np.ndarray) -> np.ndarray:
        return loop.parameters.table(expanded_values(self.recipe, sample), self.dtype)

    @cached_property
    def _product(self) -> tuple[TileLoop, np.ndarray] | None:
        """The loop and the first item's table, if few pairs of a sample need recomputing."""
        formula = candidate_formula(self.problem, self.recipe, self.route.prepare.width)
        if formula is None:
            return None
        loop = tile_loop(formula, self.dtype)
        first = next(item_groups(self.problem.batch, 1))
        # The shift keeps the pairs (i, i) of a self-distance out of the sample.
        x, y = self._sample(self.x, first, shift=0.5), self._sample(self.y, first)
        table, out = self._product_table(loop, y), np.empty((1, x.shape[1], y.shape[1]), self.dtype)
        recomputed = loop(x, y, table, (0, 0, out, Layout.FULL, 0))
        return (loop, table) if recomputed <= _MOST_RECOMPUTED * out.size else None

    def prepare_to_store(self) -> None:
        _ = self._product

    def store(self, block: Block, sink: tuple[Any, ...]) -> None:
        x = self._rows(self.x, block.items, block.rows)
        on_diagonal = self.y is self.x and block.rows == block.columns
        y = x if on_diagonal else self._rows(self.y, block.items, block.columns)
        if self._product is None:
            self.route.store(x, y, sink)
            return
        loop, table = self._product
        if self.y.batch:
            table = self._product_table(loop, self._sample(self.y, block.items))
        loop(x, y, table, sink)

    def paired(self, rows: slice) -> np.ndarray:
        x, y = (self._rows(operand, UNBATCHED, rows) for operand in (self.x, self.y))
        out = np.empty((1, length(rows), 1), self.dtype)
        self.route.pair_loop((x, y, self.route.table, 1, 0, 0, out, Layout.FULL, 0))
        return out.ravel()

    @cached_property
    def _quantiser(self) -> Quantiser:
        return Quantiser(self._sample(self.y, UNBATCHED), self.recipe)

    def search(self, rows: slice, sink_type: SinkType, n_wanted: int) -> Search:
        x, route, m = self._rows(self.x, UNBATCHED, rows), self.route, self.y.n_rows
        # A tile only filters, and each pair that passes is computed again.
        filters = not route.is_thin(length(rows), m) and m >= 32 * n_wanted and m >= 256
        screened = None
        if filters and length(rows) >= _SCREEN_ROWS and m >= _SCREEN_COLUMNS:
            screened = self._screened_search(x, sink_type, n_wanted)

        def offer(columns: slice, sink: tuple[Any, ...]) -> None:
            nonlocal screened
            y = self._rows(self.y, UNBATCHED, columns)
            if not filters:
                self._feed(x, y, sink_type, sink)
            elif screened is None:
                tile_loop(route.formula, self.dtype, sink_type)(x, y, route.table, sink)
            elif not screened(y, sink):
                screened = None

        return offer

    def _feed(
        self, x: np.ndarray, y: np.ndarray, sink_type: SinkType, sink: tuple[Any, ...]
    ) -> None:
        """Compute every pair, a few columns at a time, and hand them all to the sink."""
        n, (row0, column0, *rest) = x.shape[1], sink
        step = max(_FED_BYTES // (n * self.dtype.itemsize), 64)
        for first in range(0, y.shape[1], step):
            part = y[:, first : first + step]
            values = np.empty((1, n, part.shape[1]), self.dtype)
            self.route.store(x, part, (0, 0, values, Layout.FULL, 0))
            feed_loop(sink_type, self.dtype)((values, row0, column0 + first, *rest))

    def _screened_search(self, x: np.ndarray, sink_type: SinkType, n_wanted: int) -> Any:
        """A function that offers prepared columns, and says whether the screen still pays."""
        screen = screen_for(self.recipe)
        if screen is None or self.problem.options.method == "direct":
            return None
        loop = tile_loop(self.route.formula, self.dtype, sink_type, screen)
        quantiser = self._quantiser
        table = loop.parameters.table({**self.recipe.values, **quantiser.values}, self.dtype)
        coarse_x = quantiser(x)
        # Even a perfect screen passes about this many pairs while the bounds are still loose.
        allowance = x.shape[1] * (n_wanted * math.log(self.y.n_rows) + 64)

        def offer(y: np.ndarray, sink: tuple[Any, ...]) -> bool:
            nonlocal allowance
            allowance += _MOST_CONFIRMED * x.shape[1] * y.shape[1]
            allowance -= loop(x, y, table, sink, (coarse_x, quantiser(y)))
            return allowance > 0

        return offer
