"""The backward pass on a GPU: strips of one side's rows, each summed over all the others."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from skdist._backends.common.backward import shares_of
from skdist._backends.cuda.blocks import condensed_rows, whole_tiles
from skdist._backends.cuda.preparation import upload_params
from skdist._backends.cuda.route import Route
from skdist._backends.cuda.streaming import ResultQueue, queued_results
from skdist._inputs.operand import as_contiguous
from skdist._utils.chunking import Items, gen_slices, length
from skdist_kernels.backward import DISTANCE, Backward, backward
from skdist_kernels.cuda.convert import as_numbers, unfolded
from skdist_kernels.cuda.gpu import DeviceArray
from skdist_kernels.cuda.gradients import gradient_kernel
from skdist_kernels.cuda.launch import RUN, ceil_div
from skdist_kernels.cuda.tiles import MAX_TILE
from skdist_kernels.formula import Formula


class BackwardPass:
    """``grad`` and ``distances`` may each be on the host or on the GPU.

    Strips and blocks start on whole tiles, which are whole runs, so their size changes no bit.
    """

    def __init__(self, route: Route, grad: Any, distances: Any, condensed: bool) -> None:
        self.route, self.gpu, self.dtype = route, route.gpu, route.dtype
        self.grad, self.distances, self.condensed = grad, distances, condensed
        self.operands = {"x": route.x, "y": route.y}
        derived = {side: backward(route.metric.formula, side, self.dtype) for side in "xy"}
        width = route.prepare.width
        self.kernels = {side: gradient_kernel(derived[side], self.dtype, width) for side in "xy"}
        readers: list[Backward | Formula] = [*derived.values()]
        readers += {formula for each in derived.values() for formula in each.inputs.values()}
        self.param_buffers = {
            each: upload_params(self.gpu, each.parameters, route.metric.values, self.dtype)
            for each in readers
        }

    def run(self, results: dict[str, Any], budget: int) -> None:
        route, batch = self.route, self.route.problem.batch
        n_planes = 4 + max(len(each.backward.inputs) for each in self.kernels.values())
        n_planes += ceil_div(route.prepare.width, RUN)  # For the sums of each run.
        row_bytes = 48 * max(route.prepare.width, route.x.n_features)
        limits = route.limits(budget, n_planes * self.dtype.itemsize, (row_bytes, row_bytes))
        n, m, max_side = route.x.n_rows, route.y.n_rows, min(limits.rows, limits.columns)
        # The other side is prepared again for each strip.
        height = min(max_side, whole_tiles(limits.pairs / MAX_TILE))
        n_pairs = len(results) * math.prod(batch) * n * m
        with queued_results(self.gpu, route.problem.options, n_pairs) as queue:
            for side, result in results.items():
                for groups, part in shares_of(result, batch, limits.items(n, m)):
                    for rows in gen_slices(0, part.shape[-2], height):
                        width = min(max_side, whole_tiles(limits.pairs / length(rows)))
                        self._strip(queue, side, groups, rows, width, part[..., rows, :])
            queue.end_block(0)

    def _strip(
        self,
        queue: ResultQueue,
        side: str,
        groups: list[Items],
        rows: slice,
        width: int,
        target: Any,
    ) -> None:
        gpu, prepare = self.gpu, self.route.prepare
        summed = gpu.xp.zeros((1, *target.shape), np.float64) if target.ndim == 2 else None
        for items in groups:
            stages = prepare.stages(self.operands[side], items, rows)
            n_items = len(self.grad[items])
            accumulators = gpu.xp.zeros((n_items, *stages[-1].shape[1:]), np.float64)
            for role, others in self._others(side, rows, width):
                self._add(role, items, rows, stages[-1], others, accumulators)
                queue.end_block(n_items * length(rows) * length(others))
            gradient = prepare.vjp(stages, accumulators)
            if summed is not None:
                # One at a time, so that the order ignores the grouping.
                for item in range(n_items):
                    summed += gradient[item]
        whole = as_numbers(gpu, gradient if summed is None else summed, self.dtype)
        queue.send(whole if summed is None else whole[0], target)

    def _others(self, side: str, rows: slice, width: int) -> Iterator[tuple[str, slice]]:
        """The spans of rows to sum over, each with the side that ``rows`` play against it."""
        count = self.operands[_other(side)].n_rows
        if self.condensed:
            roles = [("y", 0, rows.stop), ("x", rows.start, count)]
        else:
            roles = [(side, 0, count)]
        return (
            (role, chunk) for role, start, stop in roles for chunk in gen_slices(start, stop, width)
        )

    def _add(
        self,
        role: str,
        items: Items,
        rows: slice,
        own: DeviceArray,
        others: slice,
        accumulators: Any,
    ) -> None:
        gpu, kernel = self.gpu, self.kernels[role]
        other = self.route.prepare(self.operands[_other(role)], items, others)
        x, y = (own, other) if role == "x" else (other, own)
        place = (items, rows, others) if role == "x" else (items, others, rows)
        grad, sources = self._read(self.grad, *place), kernel.backward.inputs
        if list(sources) == [DISTANCE] and self.distances is not None:
            inputs = self._read(self.distances, *place)
        else:
            inputs = gpu.xp.empty((len(grad) * len(sources), *grad.shape[1:]), self.dtype)
            for index, formula in enumerate(sources.values()):
                loop, param_buffers = self.route.loop(formula), self.param_buffers[formula]
                blocks = (
                    loop.block(gpu, "x", x, param_buffers),
                    loop.block(gpu, "y", y, param_buffers),
                )
                loop.store(gpu, *blocks, param_buffers, inputs[index :: len(sources)])
        kernel(gpu, x, y, self.param_buffers[kernel.backward], grad, inputs, accumulators)

    def _read(self, values: Any, items: Items, rows: slice, columns: slice) -> DeviceArray:
        """A block of the matrix. A condensed one has zeros on and below the diagonal."""
        gpu, source, n = self.gpu, values[items], self.route.x.n_rows
        if gpu.holds(source):
            if self.condensed:
                return unfolded(gpu, source, n, rows, columns, self.dtype)
            return as_numbers(gpu, source[:, rows, columns], self.dtype)
        if not self.condensed:
            return gpu.upload(as_contiguous(source[:, rows, columns], self.dtype))
        block = np.zeros((len(source), length(rows), length(columns)), self.dtype)
        for in_block, in_condensed in condensed_rows(n, rows, columns):
            block[in_block] = as_contiguous(source[in_condensed], self.dtype)
        return gpu.upload(block)


def _other(side: str) -> str:
    return "y" if side == "x" else "x"
