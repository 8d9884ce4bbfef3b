"""A problem's metric on a GPU: the form in which it is computed, and the rows that it runs on."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from skdist._backends.common.expanded import (
    ROWS_TESTED_FOR_INTEGERS,
    expanded_formula,
    expanded_is_accurate,
    guard_values,
    safe_share,
    trial_rows,
)
from skdist._backends.cuda.blocks import GpuLimits
from skdist._backends.cuda.preparation import CudaPreparation, upload_params
from skdist._backends.cuda.resident import ResidentOperand
from skdist._core.problem import Problem
from skdist._costs import costs
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.operand import Operand
from skdist._metrics.spec import SQUARES, BoundMetric, Params
from skdist._utils.chunking import Items, item_groups
from skdist._utils.options import FLOAT32
from skdist._utils.routes import RouteName, note_route
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import ceil_div, plain_kernel
from skdist_kernels.cuda.panels import MAX_PACKED_FEATURES, packed_row_bytes
from skdist_kernels.cuda.tiles import MAX_TILE, TileLoop, TileRows, split_product_loop, tile_loop
from skdist_kernels.expression import vector
from skdist_kernels.formula import Formula, Parameters
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property

_EXACT_SHARE = 1 / 2
"""The guard's share of the norms that keeps sqeuclidean exact on whole numbers, on tensor cores.

A split product leaves out low × low. That is not 0 if two whole numbers both exceed 2¹¹, the limit
of float16's integers. Their squared norms then sum to more than 2²³, so a pair that passes the
guard has a squared distance above 2²², where exactness is no longer promised.
"""

_ROW_TOTALS_BYTES = 32
"""Room for a row's own reductions, such as its norm: four float64 numbers."""

_MIN_BUDGET_BYTES = 2**16
"""A budget below this gives blocks of one tile, so a smaller one would free no more memory."""

_BUDGET_DIVISOR = 4
"""How many times smaller the budget is made after the GPU has run out of memory."""

Result = TypeVar("Result")


class _ExpandedForm(NamedTuple):
    """The guarded expanded form of a metric, and the values that it reads for the first item."""

    formula: Formula
    values: Params


class Route:
    """The ways to compute one problem's pairs on a GPU, and the memory that each needs.

    A route must be made and used with the GPU selected, and on one stream.

    Attributes
    ----------
    x, y : Operand
        The operands as the metric reads them.
    prepare : CudaPreparation
        Brings a block of an operand to the GPU, and runs the metric's row preparations on it.
    pair_instructions : int
        The instructions that the direct form takes for one pair.
    """

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        metric = problem.binding.metric
        assert isinstance(metric, BoundMetric)
        self.gpu = gpu
        self.problem = problem
        self.metric = metric
        self.dtype = problem.dtype
        self.x, self.y = problem.encoded

        preparation = CudaPreparation(gpu, metric, self.dtype, self.x.n_features)
        self.prepare = preparation.centred_on(problem.references or problem.y)

        contraction = metric.formula.contraction
        term_instructions = self.prepare.width * contraction.term_cost
        self.pair_instructions = term_instructions + contraction.epilogue_cost

    @property
    def reads_host_rows(self) -> bool:
        """Whether the rows of an operand come from the host."""
        return not (isinstance(self.x, GpuOperand) and isinstance(self.y, GpuOperand))

    @property
    def fits_tensor_cores(self) -> bool:
        """Whether the metric is a function of a dot product that this GPU's tensor cores take."""
        if self.metric.euclidean is None or self.prepare.width > MAX_PACKED_FEATURES:
            return False
        return self.gpu.has_tensor_cores

    @property
    def _uses_split_product(self) -> bool:
        """Whether the expanded form, if it is taken, runs on tensor cores."""
        is_wide = self.prepare.width >= costs().cuda_forms.min_split_product_features
        return self.dtype == FLOAT32 and is_wide and self.fits_tensor_cores

    @cached_property
    def param_buffers(self) -> DeviceArray:
        """The parameters of the direct form, on the GPU."""
        parameters = self.metric.formula.parameters
        return upload_params(self.gpu, parameters, self.metric.values, self.dtype)

    def loop(self, formula: Formula) -> TileLoop:
        """Return the tile loop of a formula, with a tile that suits the size of the problem."""
        n, m = self.problem.n_rows, self.problem.n_columns
        n_tiles = math.prod(self.problem.batch) * ceil_div(n, MAX_TILE) * ceil_div(m, MAX_TILE)
        is_small = min(n, m) <= MAX_TILE // 2 or n_tiles < self.gpu.n_processors
        return tile_loop(formula, self.dtype, self.prepare.width, is_small)

    def limits(
        self, budget: int, pair_bytes: float = 0, row_bytes: tuple[int, int] = (0, 0)
    ) -> GpuLimits:
        """Return the size of the blocks that fit ``budget`` bytes.

        ``pair_bytes`` is the job's own scratch for a pair, and ``row_bytes`` is its own scratch for
        a row of x and for a row of y. What the preparations need is added here.
        """
        own_x_bytes, own_y_bytes = row_bytes
        return GpuLimits.within(
            budget,
            row_bytes=self.prepare.row_bytes(self.x) + _ROW_TOTALS_BYTES + own_x_bytes,
            column_bytes=self.prepare.row_bytes(self.y) + _ROW_TOTALS_BYTES + own_y_bytes,
            pair_bytes=pair_bytes,
            pair_work=self.dtype.itemsize * self.pair_instructions,
        )

    def matrix_limits(self, budget: int, pair_bytes: int) -> GpuLimits:
        """Return the size of the blocks for :meth:`fastest`, which may pack rows into panels."""
        panel_bytes = 0
        if self._expanded_form is not None and self._uses_split_product:
            # Each batch item is padded to whole tiles, which may double its rows.
            panel_bytes = 2 * packed_row_bytes(self.prepare.width, n_parts=2)
        return self.limits(budget, pair_bytes, row_bytes=(panel_bytes, panel_bytes))

    def direct(self, items: Items, limits: GpuLimits) -> Pairs:
        """Return the pairs of some batch items in the direct form."""
        note_route(RouteName.CUDA_TILES)
        return Pairs(self, self.loop(self.metric.formula), self.param_buffers, items, limits)

    def fastest(self, items: Items, limits: GpuLimits) -> Pairs:
        """Return the pairs of some batch items in the expanded form if that pays, or directly."""
        if self._expanded_form is None:
            return self.direct(items, limits)

        formula, values = self._expanded_form
        if self._uses_split_product:
            note_route(RouteName.CUDA_SPLIT_PRODUCT)
            loop: TileLoop = split_product_loop(formula, self.prepare.width)
        else:
            note_route(RouteName.CUDA_EXPANDED)
            loop = self.loop(formula)
        param_buffers = upload_params(self.gpu, formula.parameters, values, self.dtype)
        if self.y.batch:
            param_buffers = self.centred(param_buffers, formula.parameters, items)
        return Pairs(self, loop, param_buffers, items, limits)

    def centred(
        self, param_buffers: DeviceArray, parameters: Parameters, items: Items
    ) -> DeviceArray:
        """Return a copy of some parameters for each item, with a centre among its references."""
        _, y_rows = trial_rows(self.x.n_rows, self.y.n_rows, self.x.n_features)
        sample = self.prepare(self.y, items, y_rows)
        n_items, _, width = sample.shape
        own_buffers = self.gpu.xp.empty((n_items, *param_buffers.shape[1:]), self.dtype)
        own_buffers[...] = param_buffers
        start = len(parameters.scalars) + width * parameters.vectors.index(vector("centre"))
        centres = own_buffers[:, :, start : start + width]
        kernel = plain_kernel("centre", self.dtype)
        kernel(self.gpu, n_items, sample, ROWS_TESTED_FOR_INTEGERS, centres)
        return own_buffers

    def _is_large_enough_to_expand(self) -> bool:
        choices = costs().cuda_forms
        n, m = self.problem.n_rows, self.problem.n_columns
        n_terms = math.prod(self.problem.batch) * n * m * self.prepare.width
        return (
            n_terms >= choices.min_expanded_terms
            and self.prepare.width >= choices.min_expanded_features
            and min(n, m) >= choices.min_expanded_rows
        )

    @cached_property
    def _expanded_form(self) -> _ExpandedForm | None:
        """The expanded form, if it is allowed and few pairs of a sample fail its guard.

        Cityblock's guarded form is not tried, because a GPU takes an absolute value for free.
        """
        euclidean = self.metric.euclidean
        if euclidean is None or self.problem.options.method == "direct":
            return None
        if not self._is_large_enough_to_expand():
            return None

        is_promised_exact = self._uses_split_product and euclidean.epilogue == SQUARES
        share = _EXACT_SHARE if is_promised_exact else safe_share(euclidean)

        first_item = next(item_groups(self.problem.batch, 1))
        x_rows, y_rows = trial_rows(self.x.n_rows, self.y.n_rows, self.x.n_features)
        wait_for_x_sample = self.gpu.download(self.prepare(self.x, first_item, x_rows))
        wait_for_y_sample = self.gpu.download(self.prepare(self.y, first_item, y_rows))
        y_sample = wait_for_y_sample()
        x_sample = wait_for_x_sample()

        values = guard_values(self.metric, y_sample)
        recomputed_share = _share_failing_guard(x_sample[0], y_sample[0], values, share)
        if recomputed_share > costs().cuda_forms.max_recomputed_share:
            return None
        return _ExpandedForm(expanded_formula(self.metric.formula, euclidean, share), values)


def _share_failing_guard(x: np.ndarray, y: np.ndarray, values: Params, share: float) -> float:
    """Return the share of the pairs of two samples that fail the expanded form's guard."""
    with np.errstate(all="ignore"):
        x = x - values["centre"]
        y = y - values["centre"]
        # einsum is used in place of BLAS, whose bits might depend on its number of threads.
        x_norms = np.einsum("ik,ik->i", x, x)
        y_norms = np.einsum("jk,jk->j", y, y)
        norms = x_norms[:, None] + y_norms
        squares = norms - 2 * np.einsum("ik,jk->ij", x, y)
        is_accurate = expanded_is_accurate(squares, norms, share, values["low"], values["high"])
    return 1 - is_accurate.mean()


def within_memory(gpu: Gpu, problem: Problem, job: Callable[[Route, int], Result]) -> Result:
    """Run ``job(route, budget)`` with the GPU selected. All work on a problem starts here.

    The budget is in bytes. No bit of a result depends on it, so a job that runs out of memory is
    started again with less.
    """
    with gpu.selected():
        try:
            route = Route(gpu, problem)
            usable_bytes = int(gpu.free_bytes() * costs().cuda.usable_free_memory_share)
            budget = min(problem.options.budget, usable_bytes)
            while budget > _MIN_BUDGET_BYTES:
                try:
                    return job(route, budget)
                except gpu.out_of_memory:
                    # The memory is fragmented, or another user has taken it.
                    budget //= _BUDGET_DIVISOR
            return job(route, budget)
        finally:
            # A job that failed or was interrupted may have queued kernels too.
            if isinstance(problem.y, ResidentOperand):
                problem.y.record_read()


class Pairs:
    """The pairs of some batch items under one formula: its tile loop, and the rows that it reads.

    The latest block of each side stays on the GPU, so a strip of rows is sent only once. So are the
    references, if they all fit.
    """

    def __init__(
        self,
        route: Route,
        loop: TileLoop,
        param_buffers: DeviceArray,
        items: Items,
        limits: GpuLimits,
    ) -> None:
        self.loop = loop
        self.param_buffers = param_buffers
        self.items = items
        self._route = route
        self._keeps_all_of_y = route.y.n_rows <= limits.columns
        self._latest_rows: dict[str, slice] = {}
        self._latest_block: dict[str, TileRows] = {}

    def x(self, rows: slice) -> TileRows:
        """Return some rows of x, ready for the tile loop."""
        return self._block("x", self._route.x, rows)

    def y(self, columns: slice) -> TileRows:
        """Return some rows of y, ready for the tile loop."""
        operand = self._route.y
        if self._keeps_all_of_y:
            return self._block("y", operand, slice(0, operand.n_rows))[columns]
        return self._block("y", operand, columns)

    def _block(self, side: str, operand: Operand, rows: slice) -> TileRows:
        if self._latest_rows.get(side) != rows:
            # The old block is freed before the next one is made.
            self._latest_rows.pop(side, None)
            self._latest_block.pop(side, None)
            prepared = self._route.prepare(operand, self.items, rows)
            gpu = self._route.gpu
            self._latest_block[side] = self.loop.block(gpu, side, prepared, self.param_buffers)
            self._latest_rows[side] = rows
        return self._latest_block[side]

    def store(
        self,
        rows: slice,
        columns: slice,
        out: DeviceArray,
        layout: Layout,
        differs: DeviceArray | None = None,
    ) -> None:
        """Queue the kernel that writes one block of the matrix. See :meth:`TileLoop.store`."""
        self.loop.store(
            self._route.gpu,
            self.x(rows),
            self.y(columns),
            self.param_buffers,
            out,
            layout,
            corner=(rows.start, columns.start),
            n=self._route.x.n_rows,
            differs=differs,
        )
