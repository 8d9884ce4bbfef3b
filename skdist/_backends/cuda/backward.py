"""The backward pass on a GPU. ``grad`` and the distances may each be there or on the host."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from skdist._backends.common.backward import BackwardPass
from skdist._backends.common.pair_pass import PairPass
from skdist._backends.cuda.blocks import condensed_rows, whole_tiles
from skdist._backends.cuda.fold_arrays import GpuFoldArrays, as_argument, column_bytes
from skdist._backends.cuda.preparation import upload_params
from skdist._backends.cuda.route import Route, within_memory
from skdist._backends.cuda.streaming import queued_results
from skdist._core.folds import RowFold
from skdist._core.problem import Problem
from skdist._core.requests import Request
from skdist._inputs.operand import as_contiguous
from skdist._inputs.types import Array
from skdist._utils.chunking import Block, length
from skdist._utils.threads import Progress
from skdist_kernels.backward import DISTANCE, backward
from skdist_kernels.cuda.convert import as_numbers, unfolded
from skdist_kernels.cuda.folds import fold_kernels
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.gradients import add_runs, gradient_kernel
from skdist_kernels.cuda.launch import NO_DIAGONAL, RUN, ceil_div
from skdist_kernels.cuda.tiles import MAX_TILE
from skdist_kernels.formula import Formula, Parameters
from skdist_kernels.layout import Diagonal

_FEATURE_BYTES = 6 * 8
"""An allowance of six float64 numbers for one feature of a row.

It covers the accumulator, and the stages of its preparation and of that preparation's VJP.
"""

_FIXED_PLANES = 4
"""An allowance of numbers for each pair, for ``grad``, the ties and their converted copies."""

_PAIR_PASS_PLANES = 2
"""The numbers for each pair in a pair pass: ``grad`` and the distance."""


class CudaBackwardPass(BackwardPass):
    """The gradient of a matrix or of a fold, from the kernels of src/gradient.cu."""

    run_length = RUN

    def __init__(
        self, gpu: Gpu, problem: Problem, request: Request, grad: Array, result: Array | None
    ) -> None:
        super().__init__(problem, request, grad, result)
        self.gpu = gpu

    def run(self, gradients: dict[str, Array]) -> None:
        within_memory(self.gpu, self.problem, partial(self._run, gradients))

    def _run(self, gradients: dict[str, Array], route: Route, budget: int) -> None:
        """Fill the gradients, with blocks that fit ``budget`` bytes."""
        problem = self.problem
        width = route.prepare.width
        self._route = route
        self.prepare = route.prepare
        self._uploaded_params: dict[Parameters, DeviceArray] = {}
        self._kernels = {
            side: gradient_kernel(
                backward(route.metric.formula, side, self.dtype), self.dtype, width
            )
            for side in "xy"
        }

        n_input_planes = max(len(kernel.backward.inputs) for kernel in self._kernels.values())
        # Each run of pairs has a partial sum for every feature.
        n_partial_sums = ceil_div(width, RUN)
        pair_bytes = (_FIXED_PLANES + n_input_planes + n_partial_sums) * self.dtype.itemsize
        row_bytes = _FEATURE_BYTES * max(width, route.x.n_features)
        request = self.request
        vector_bytes = column_bytes(request) if isinstance(request, RowFold) else 0
        limits = route.limits(budget, pair_bytes, (row_bytes, row_bytes + vector_bytes))
        if isinstance(request, RowFold):
            self._fold_arrays = GpuFoldArrays(
                self.gpu, request, self.dtype, problem.n_columns, limits.columns
            )
        max_rows = min(limits.rows, limits.columns)
        # Strips are tall, because the other side is prepared again for each.
        height = min(max_rows, whole_tiles(limits.pairs / MAX_TILE))
        n_items = limits.items(problem.n_rows, problem.n_columns)

        new_accumulators = partial(self.gpu.xp.zeros, dtype=np.float64)
        pairs_per_side = math.prod(problem.batch) * problem.n_rows * problem.n_columns
        with queued_results(route, len(gradients) * pairs_per_side) as queue:
            self._queue = queue
            progress = Progress(queue.end_block)
            for side, gradient in gradients.items():
                for task in self.tasks(side, gradient, n_items, height):
                    n_others = min(max_rows, limits.pairs // length(task.rows))
                    self.run_task(task, n_others, new_accumulators, progress)
            # The last task's delivery follows its last block.
            queue.end_block(0)

    def _param_buffers(self, parameters: Parameters) -> DeviceArray:
        """Return the metric's values in that layout. They are uploaded once."""
        if parameters not in self._uploaded_params:
            values = self._route.metric.values
            buffers = upload_params(self.gpu, parameters, values, self.dtype)
            self._uploaded_params[parameters] = buffers
        return self._uploaded_params[parameters]

    def _accumulate(
        self, role: str, x: DeviceArray, y: DeviceArray, block: Block, accumulators: DeviceArray
    ) -> int:
        kernel = self._kernels[role]
        grad = self.read_grad(block, x, y)
        input_formulas = kernel.backward.inputs
        needs_only_distances = list(input_formulas) == [DISTANCE]
        if needs_only_distances and self.distances is not None:
            inputs = self.read_distances(block)
        else:
            inputs = self._compute_planes(list(input_formulas.values()), x, y, block.n_items)
        param_buffers = self._param_buffers(kernel.backward.parameters)
        kernel(self.gpu, x, y, param_buffers, grad, inputs, accumulators)
        return grad.size

    def _compute_planes(
        self, formulas: list[Formula], x: DeviceArray, y: DeviceArray, n_items: int
    ) -> DeviceArray:
        """Return, for each item in turn, the matrix of each formula between two prepared blocks."""
        gpu = self.gpu
        planes = gpu.xp.empty((n_items * len(formulas), x.shape[1], y.shape[1]), self.dtype)
        for index, formula in enumerate(formulas):
            loop = self._route.loop(formula)
            param_buffers = self._param_buffers(formula.parameters)
            x_block = loop.block(gpu, "x", x, param_buffers)
            y_block = loop.block(gpu, "y", y, param_buffers)
            loop.store(gpu, x_block, y_block, param_buffers, planes[index :: len(formulas)])
        return planes

    def _fold_gradient(
        self, request: RowFold, block: Block, x: DeviceArray, y: DeviceArray
    ) -> DeviceArray:
        values = self._compute_planes([self._route.metric.formula], x, y, block.n_items)
        grad = self._load(self.grad[(*block.items, block.rows)])
        chosen = None if request.chosen is None else request.chosen[(*block.items, block.rows)]
        keeps_diagonal = request.diagonal(self.problem) == Diagonal.KEEP
        diagonal = block.rows.start - block.columns.start
        fold_kernels(request.fold, self.dtype).replace_by_gradient(
            self.gpu,
            values,
            grad=grad,
            arrays=self._fold_arrays.for_block(block),
            chosen=as_argument(self.gpu, chosen, np.dtype(np.int64)),
            column0=block.columns.start,
            skipped_diagonal=NO_DIAGONAL if keeps_diagonal else diagonal,
        )
        return values

    def _load(self, values: Array) -> DeviceArray:
        if self.gpu.holds(values):
            return as_numbers(self.gpu, values, self.dtype)
        return self.gpu.upload(as_contiguous(values, self.dtype))

    def _unfold(self, condensed: Array, block: Block) -> DeviceArray:
        n = self.problem.n_rows
        if self.gpu.holds(condensed):
            return unfolded(self.gpu, condensed, n, block.rows, block.columns, self.dtype)
        on_host = np.zeros((len(condensed), length(block.rows), length(block.columns)), self.dtype)
        for row in condensed_rows(n, block.rows, block.columns):
            on_host[row.in_block] = as_contiguous(condensed[row.in_condensed], self.dtype)
        return self.gpu.upload(on_host)

    def _add_items(self, gradient: DeviceArray, total: DeviceArray) -> None:
        add_runs(self.gpu, gradient, total)

    def _deliver(self, gradient: DeviceArray, target: Array) -> None:
        self._queue.send(as_numbers(self.gpu, gradient, self.dtype), target)


class CudaPairPass(PairPass, CudaBackwardPass):
    """Gradients of paired rows, and derivatives along a tangent, on a GPU."""

    def _run(self, gradients: dict[str, Array], route: Route, budget: int) -> None:
        self.start(route.prepare)
        # Each row may have a tangent, which doubles its scratch.
        row_bytes = 2 * _FEATURE_BYTES * max(route.prepare.width, route.x.n_features)
        # Each run of pairs has a float64 sum for every feature.
        run_bytes = route.prepare.width * np.dtype(np.float64).itemsize
        pair_bytes = _PAIR_PASS_PLANES * self.dtype.itemsize + run_bytes / RUN
        limits = route.limits(budget, pair_bytes, (row_bytes, row_bytes))
        max_rows = min(limits.rows, limits.columns)

        with queued_results(route, len(gradients) * self.n_pairs) as queue:
            self._queue = queue
            progress = Progress(queue.end_block)
            for job in self.cut_jobs(gradients, max_rows, limits.pairs):
                job(progress)
            # The last job's delivery follows its last block.
            queue.end_block(0)
