"""A problem's metric on a GPU: the formula to run, and the blocks to run it on."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from skdist._backends.common.expanded import (
    expanded_formula,
    expanded_is_accurate,
    guard_values,
    safe_share,
    trial_rows,
)
from skdist._backends.cuda.blocks import GpuLimits
from skdist._backends.cuda.preparation import CudaPreparation, upload_params
from skdist._core.problem import Problem
from skdist._costs import costs
from skdist._inputs.operand import Operand
from skdist._metrics.spec import SQUARES, BoundMetric, Params
from skdist._utils.chunking import Items, item_groups
from skdist._utils.options import FLOAT32, MIB
from skdist._utils.routes import RouteName, note_route
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import ceil_div
from skdist_kernels.cuda.panels import MAX_PACKED_FEATURES, packed_row_bytes
from skdist_kernels.cuda.tiles import MAX_TILE, TileLoop, TileRows, split_product_loop, tile_loop
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property

# A split product leaves out low × low, which is not 0 if two whole numbers both exceed 2¹¹. With
# this share they are then too far apart for their squared distance to be promised exact.
_EXACT_SHARE = 1 / 2
_MIN_BUDGET = MIB // 16

T = TypeVar("T")


class Route:
    """It must be made and used with the GPU selected, on one stream."""

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        metric = problem.binding.metric
        assert isinstance(metric, BoundMetric)
        self.gpu, self.problem, self.metric, self.dtype = gpu, problem, metric, problem.dtype
        self.x, self.y = problem.encoded
        prepare = CudaPreparation(gpu, metric, self.dtype, self.x.n_features)
        self.prepare = prepare.centred_on(problem.references or problem.y)
        contraction = metric.formula.contraction
        self.pair_instructions = (
            self.prepare.width * contraction.term_cost + contraction.epilogue_cost
        )

    @property
    def fits_tensor_cores(self) -> bool:
        is_suitable = (
            self.metric.euclidean is not None and self.prepare.width <= MAX_PACKED_FEATURES
        )
        return is_suitable and self.gpu.has_tensor_cores

    @property
    def _splits(self) -> bool:
        is_wide = self.prepare.width >= costs().cuda_forms.min_split_product_features
        return self.dtype == FLOAT32 and is_wide and self.fits_tensor_cores

    @cached_property
    def param_buffers(self) -> DeviceArray:
        return self._param_buffers(self.metric.formula, self.metric.values)

    def _param_buffers(self, formula: Formula, values: Params) -> DeviceArray:
        return upload_params(self.gpu, formula.parameters, values, self.dtype)

    def loop(self, formula: Formula) -> TileLoop:
        lengths = self.problem.n_rows, self.problem.n_columns
        n_tiles = math.prod([*self.problem.batch, *(ceil_div(side, MAX_TILE) for side in lengths)])
        is_small = min(lengths) <= MAX_TILE // 2 or n_tiles < self.gpu.n_processors
        return tile_loop(formula, self.dtype, self.prepare.width, is_small)

    def limits(
        self, budget: int, pair_bytes: int = 0, row_bytes: tuple[int, int] = (0, 0)
    ) -> GpuLimits:
        """For a job with that much scratch of its own for each pair, and for a row of each side."""
        x_bytes, y_bytes = (self.prepare.row_bytes(each) + 32 for each in (self.x, self.y))
        cost = self.dtype.itemsize * self.pair_instructions
        return GpuLimits.of(
            budget, (x_bytes + row_bytes[0], y_bytes + row_bytes[1]), pair_bytes, cost
        )

    def matrix_limits(self, budget: int, pair_bytes: int) -> GpuLimits:
        """For :meth:`fastest`."""
        is_packed = self._expanded is not None and self._splits
        # Batch items are padded to whole tiles, which may double them.
        packed = 2 * packed_row_bytes(self.prepare.width, n_parts=2) if is_packed else 0
        return self.limits(budget, pair_bytes, (packed, packed))

    @cached_property
    def _trial_rows(self) -> tuple[slice, slice]:
        return trial_rows(self.x.n_rows, self.y.n_rows, self.x.n_features)

    def references(self, items: Items) -> tuple[np.ndarray, Params]:
        """A sample of them on the host, and the metric's values with a centre among them."""
        sample = self.gpu.download(self.prepare(self.y, items, self._trial_rows[1]))()
        return sample, guard_values(self.metric, sample)

    @cached_property
    def _expanded(self) -> tuple[Formula, Params] | None:
        """The expanded form and the first item's values, if few sampled pairs fail its guard."""
        metric, euclidean = self.metric, self.metric.euclidean
        problem, width = self.problem, self.prepare.width
        n_terms = math.prod(problem.batch) * problem.n_rows * problem.n_columns * width
        choices = costs().cuda_forms
        if n_terms < choices.min_expanded_terms or width < choices.min_expanded_features:
            return None
        if min(problem.n_rows, problem.n_columns) < choices.min_expanded_rows:
            return None
        # Here an absolute value is free, so cityblock's form would save nothing.
        if euclidean is None or problem.options.method == "direct":
            return None
        is_promised_exact = self._splits and euclidean.epilogue == SQUARES
        share = _EXACT_SHARE if is_promised_exact else safe_share(euclidean)
        first = next(item_groups(problem.batch, 1))
        wait_for_x = self.gpu.download(self.prepare(self.x, first, self._trial_rows[0]))
        y, values = self.references(first)
        if _share_to_recompute(wait_for_x()[0], y[0], values, share) > choices.max_recomputed_share:
            return None
        return expanded_formula(metric.formula, euclidean, share), values

    def direct(self, items: Items, limits: GpuLimits) -> Pairs:
        note_route(RouteName.CUDA_TILES)
        return Pairs(self, self.loop(self.metric.formula), self.param_buffers, items, limits)

    def fastest(self, items: Items, limits: GpuLimits) -> Pairs:
        if self._expanded is None:
            return self.direct(items, limits)
        formula, values = self._expanded
        if self.y.batch:
            _, values = self.references(items)
        width = self.prepare.width
        note_route(RouteName.CUDA_SPLIT_PRODUCT if self._splits else RouteName.CUDA_EXPANDED)
        loop = split_product_loop(formula, width) if self._splits else self.loop(formula)
        return Pairs(self, loop, self._param_buffers(formula, values), items, limits)


def within_memory(gpu: Gpu, problem: Problem, job: Callable[[Route, int], T]) -> T:
    """Run ``job(route, bytes)``. No bit depends on the bytes, so it can restart with fewer."""
    with gpu.selected():
        route, budget = Route(gpu, problem), min(problem.options.budget, gpu.free_bytes() * 4 // 5)
        while budget > _MIN_BUDGET:
            try:
                return job(route, budget)
            except gpu.out_of_memory:  # The memory is fragmented, or another user has taken it.
                budget //= 4
        return job(route, budget)


def _share_to_recompute(x: np.ndarray, y: np.ndarray, values: Params, share: float) -> float:
    with np.errstate(all="ignore"):
        x, y = x - values["centre"], y - values["centre"]
        # Not BLAS, whose bits might depend on its threads.
        norms = np.einsum("ik,ik->i", x, x)[:, None] + np.einsum("jk,jk->j", y, y)
        squares = norms - 2 * np.einsum("ik,jk->ij", x, y)
        return 1 - expanded_is_accurate(squares, norms, share, values["low"], values["high"]).mean()


class Pairs:
    """Gives the blocks of some batch items. The references are sent once if they all fit."""

    def __init__(
        self,
        route: Route,
        loop: TileLoop,
        param_buffers: DeviceArray,
        items: Items,
        limits: GpuLimits,
    ) -> None:
        self.loop, self.param_buffers, self.items = loop, param_buffers, items
        self._route, self._keeps_y = route, route.y.n_rows <= limits.columns
        self._last: dict[str, tuple[slice, TileRows]] = {}

    def _block(self, side: str, operand: Operand, rows: slice) -> TileRows:
        if side not in self._last or self._last[side][0] != rows:
            self._last.pop(side, None)  # This frees it before the next one is made.
            prepared = self._route.prepare(operand, self.items, rows)
            block = self.loop.block(self._route.gpu, side, prepared, self.param_buffers)
            self._last[side] = rows, block
        return self._last[side][1]

    def x(self, rows: slice) -> TileRows:
        return self._block("x", self._route.x, rows)

    def y(self, columns: slice) -> TileRows:
        operand = self._route.y
        if self._keeps_y:
            return self._block("y", operand, slice(0, operand.n_rows))[columns]
        return self._block("y", operand, columns)

    def store(self, rows: slice, columns: slice, out: DeviceArray, layout: Layout) -> None:
        route, corner = self._route, (rows.start, columns.start)
        blocks = self.x(rows), self.y(columns)
        self.loop.store(route.gpu, *blocks, self.param_buffers, out, layout, corner, route.x.n_rows)
