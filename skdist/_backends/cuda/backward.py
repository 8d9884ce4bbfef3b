"""The backward pass on a GPU. ``grad`` and the distances may each be there or on the host."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any

import numpy as np

from skdist._backends.common.backward import BackwardPass
from skdist._backends.common.pair_pass import PairPass
from skdist._backends.cuda.blocks import condensed_rows, whole_tiles
from skdist._backends.cuda.preparation import upload_params
from skdist._backends.cuda.reductions import upload_3d
from skdist._backends.cuda.route import Route, within_memory
from skdist._backends.cuda.streaming import queued_results
from skdist._core.folds import RowFold
from skdist._core.problem import Problem
from skdist._core.requests import Request
from skdist._inputs.operand import as_contiguous
from skdist._utils.chunking import Block, length
from skdist_kernels.backward import DISTANCE, backward
from skdist_kernels.cuda.convert import as_numbers, unfolded
from skdist_kernels.cuda.folds import fold_kernels
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.gradients import gradient_kernel
from skdist_kernels.cuda.launch import RUN, ceil_div
from skdist_kernels.cuda.tiles import MAX_TILE
from skdist_kernels.formula import Formula


class CudaBackwardPass(BackwardPass):
    run_length = RUN

    def __init__(
        self, gpu: Gpu, problem: Problem, request: Request, grad: Any, result: Any
    ) -> None:
        super().__init__(problem, request, grad, result)
        self.gpu = gpu

    def run(self, gradients: dict[str, Any]) -> None:
        within_memory(self.gpu, self.problem, partial(self._run, gradients))

    def _run(self, gradients: dict[str, Any], route: Route, budget: int) -> None:
        problem, width, values = self.problem, route.prepare.width, route.metric.values
        self._route, self.prepare = route, route.prepare
        self._params = cache(
            lambda each: upload_params(self.gpu, each.parameters, values, self.dtype)
        )
        derived = {side: backward(route.metric.formula, side, self.dtype) for side in "xy"}
        self._kernels = {side: gradient_kernel(derived[side], self.dtype, width) for side in "xy"}
        # The last term counts the partial sums of each run.
        n_planes = 4 + max(len(each.inputs) for each in derived.values()) + ceil_div(width, RUN)
        row_bytes = 48 * max(width, route.x.n_features)
        limits = route.limits(budget, n_planes * self.dtype.itemsize, (row_bytes, row_bytes))
        n, m, max_side = problem.n_rows, problem.n_columns, min(limits.rows, limits.columns)
        # Strips are tall, because the other side is prepared again for each.
        height = min(max_side, whole_tiles(limits.pairs / MAX_TILE))
        zeros = partial(self.gpu.xp.zeros, dtype=np.float64)
        n_pairs = len(gradients) * math.prod(problem.batch) * n * m
        with queued_results(self.gpu, problem.options, n_pairs) as self._queue:
            for side, gradient in gradients.items():
                for task in self.tasks(side, gradient, limits.items(n, m), height):
                    n_others = min(max_side, limits.pairs // length(task.rows))
                    for count in self.work(task, n_others, zeros):
                        self._queue.end_block(count)
            self._queue.end_block(0)

    def _accumulate(self, role: str, x: Any, y: Any, block: Block, accumulators: Any) -> int:
        kernel, grad = self._kernels[role], self.read_grad(block, x, y)
        sources = kernel.backward.inputs
        if list(sources) == [DISTANCE] and self.distances is not None:
            inputs = self.read_distances(block)
        else:
            inputs = self._values(list(sources.values()), x, y)
        kernel(self.gpu, x, y, self._params(kernel.backward), grad, inputs, accumulators)
        return grad.size

    def _values(self, formulas: list[Formula], x: DeviceArray, y: DeviceArray) -> DeviceArray:
        """For each item in turn, a plane of pairs for each formula."""
        gpu, n_planes = self.gpu, max(len(x), len(y)) * len(formulas)
        out = gpu.xp.empty((n_planes, x.shape[1], y.shape[1]), self.dtype)
        for index, formula in enumerate(formulas):
            loop, params = self._route.loop(formula), self._params(formula)
            blocks = loop.block(gpu, "x", x, params), loop.block(gpu, "y", y, params)
            loop.store(gpu, *blocks, params, out[index :: len(formulas)])
        return out

    def _forward(self, x: DeviceArray, y: DeviceArray) -> DeviceArray:
        values = self._values([self._route.metric.formula], x, y)
        return values if self.gpu.holds(self.grad) else self.gpu.download(values)()

    def _fold_gradient(self, request: RowFold, block: Block, x: Any, y: Any) -> DeviceArray:
        values = self._values([self._route.metric.formula], x, y)
        grad = self._load(self.grad[(*block.items, block.rows)])
        marked, is_only = request.marked_columns(self.problem, block)
        arrays = upload_3d(self.gpu, *request.arrays(self.problem, block), marked)
        fold_kernels(request.fold, self.dtype).gradient(self.gpu, values, grad, *arrays, is_only)
        return values

    def _load(self, values: Any) -> DeviceArray:
        if self.gpu.holds(values):
            return as_numbers(self.gpu, values, self.dtype)
        return self.gpu.upload(as_contiguous(values, self.dtype))

    def _unfold(self, condensed: Any, block: Block) -> DeviceArray:
        n, (_, rows, columns) = self.problem.n_rows, block
        if self.gpu.holds(condensed):
            return unfolded(self.gpu, condensed, n, rows, columns, self.dtype)
        square = np.zeros((len(condensed), length(rows), length(columns)), self.dtype)
        for in_block, in_condensed in condensed_rows(n, rows, columns):
            square[in_block] = as_contiguous(condensed[in_condensed], self.dtype)
        return self.gpu.upload(square)

    def _deliver(self, gradient: DeviceArray, target: Any) -> None:
        self._queue.send(as_numbers(self.gpu, gradient, self.dtype), target)


class CudaPairPass(PairPass, CudaBackwardPass):
    def _run(self, gradients: dict[str, Any], route: Route, budget: int) -> None:
        self.start(route.prepare)
        row_bytes = 96 * max(route.prepare.width, route.x.n_features)
        limits = route.limits(budget, 2 * self.dtype.itemsize, (row_bytes, row_bytes))
        max_rows, n_pairs = min(limits.rows, limits.columns), len(gradients) * self.n_pairs
        with queued_results(self.gpu, self.problem.options, n_pairs) as self._queue:
            for job in self.jobs(gradients, max_rows, limits.pairs):
                for count in job:
                    self._queue.end_block(count)
            self._queue.end_block(0)
