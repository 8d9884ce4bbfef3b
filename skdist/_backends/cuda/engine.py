"""The CUDA engine. Results are on the GPU if ``result_gpu`` is, and else stream to the host."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from skdist._backends.common.backward import summed_gradients
from skdist._backends.cuda.backward import BackwardPass
from skdist._backends.cuda.blocks import condensed_rows, cut_for_gpu, within_memory
from skdist._backends.cuda.nearest import find_nearest
from skdist._backends.cuda.radius import RadiusSearch
from skdist._backends.cuda.route import Pairs, Route
from skdist._backends.cuda.streaming import (
    STREAMED_COPIES,
    ResultQueue,
    allocate_on,
    queued_results,
    result_on,
)
from skdist._core.problem import Problem
from skdist._metrics.spec import BoundMetric
from skdist._utils.chunking import UNBATCHED, gen_slices, length
from skdist._utils.memory import GRAPH_ADVICE
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.rows import paired_kernel
from skdist_kernels.cuda.tiles import mirror
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property

T = TypeVar("T")


def _condense(out: np.ndarray, n: int, rows: slice, columns: slice, block: np.ndarray) -> None:
    """Copy a block's pairs above the diagonal into ``out``, of shape (items, pairs)."""
    for in_block, in_condensed in condensed_rows(n, rows, columns):
        out[in_condensed] = block[in_block]


class CudaEngine:
    def __init__(self, problem: Problem, gpu: Gpu, result_gpu: Gpu | None) -> None:
        self.problem, self.gpu, self._result_gpu = problem, gpu, result_gpu

    def _for(self, item: Problem) -> CudaEngine:
        return self if item is self.problem else CudaEngine(item, self.gpu, self._result_gpu)

    @cached_property
    def route(self) -> Route:
        metric = self.problem.metric
        assert isinstance(metric, BoundMetric)
        return Route(self.gpu, self.problem, metric)

    def matrix(self, out: Any, rows: slice) -> Any:
        problem = self.problem
        out = self._result(out, (*problem.batch, length(rows), problem.n_columns))
        if problem.fits_by_item:
            problem.by_item(out, lambda item, part: self._for(item).matrix(part, rows))
        elif out.size:
            use_symmetry = length(rows) == problem.n_rows and problem.is_symmetric
            self._run(partial(self._fill, out, rows, Layout.UPPER if use_symmetry else Layout.FULL))
        return out

    def condensed(self, out: Any) -> Any:
        problem, n = self.problem, self.problem.n_rows
        out = self._result(out, (*problem.batch, n * (n - 1) // 2))
        if problem.fits_by_item:
            problem.by_item(out, lambda item, part: self._for(item).condensed(part))
        elif out.size:
            self._run(partial(self._fill, out, slice(0, n), Layout.CONDENSED))
        return out

    def paired(self) -> Any:
        out = self._result(None, (self.problem.n_rows,))
        self._run(partial(self._pair_up, out))
        return out

    def matrix_backward(self, grad: Any, distances: Any, wrt: str) -> list[Any]:
        return self._gradients(grad, distances, wrt, condensed=False)

    def condensed_backward(self, grad: Any, distances: Any) -> Any:
        return self._gradients(grad, distances, "x", condensed=True)[0]

    def _gradients(self, grad: Any, distances: Any, wrt: str, condensed: bool) -> list[Any]:
        def fill(problem: Problem, grad: Any, distances: Any, results: dict[str, Any]) -> None:
            backward = BackwardPass(self._for(problem).route, grad, distances, condensed)
            self._run(partial(backward.run, results))

        allocate = partial(allocate_on, self._result_gpu)
        with self.gpu.selected():
            return summed_gradients(self.problem, grad, distances, wrt, allocate, fill)

    def nearest(self, k: int, skip_self: bool) -> tuple[Any, Any]:
        distances, indices = (
            allocate_on(self._result_gpu, (self.problem.n_rows, k), dtype, GRAPH_ADVICE)
            for dtype in (self.problem.dtype, np.int64)
        )
        self._run(lambda budget: find_nearest(self.route, budget, skip_self, distances, indices))
        return distances, indices

    def within(self, radius: Any, skip_self: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._run(lambda budget: RadiusSearch(self.route, budget, radius, skip_self).run())

    def _run(self, job: Callable[[int], T]) -> T:
        return within_memory(self.gpu, self.problem.options.budget, job)

    def _result(self, out: Any, shape: tuple[int, ...]) -> Any:
        inputs = [self.problem.x.data, self.problem.y.data]
        return result_on(self._result_gpu, out, shape, self.problem.dtype, inputs)

    def _fill(self, out: Any, rows: slice, layout: Layout, budget: int) -> None:
        problem, m = self.problem, self.problem.n_columns
        pair_bytes = 0 if self._result_gpu else STREAMED_COPIES * out.itemsize
        limits = self.route.matrix_limits(budget, pair_bytes)
        upper, pairs = layout != Layout.FULL, None
        n_pairs = math.prod(problem.batch) * length(rows) * m // (2 if upper else 1)
        with queued_results(self.gpu, problem.options, n_pairs) as queue:
            for items, strip, columns in cut_for_gpu(limits, problem.batch, rows, m, upper):
                if pairs is None or pairs.items != items:
                    pairs = self.route.fastest(items, limits)
                part = out[items]
                if layout == Layout.CONDENSED:
                    self._condensed_block(queue, pairs, part, strip, columns)
                else:
                    target = part[:, strip.start - rows.start : strip.stop - rows.start, columns]
                    block = queue.room(target)
                    pairs.store(strip, columns, block, layout)
                    if upper:
                        self._reflect(queue, block, part, strip, columns)
                    queue.send(block, target)
                share = 2 if upper and strip == columns else 1
                queue.end_block(len(part) * length(strip) * length(columns) // share)

    def _condensed_block(
        self, queue: ResultQueue, pairs: Pairs, part: Any, rows: slice, columns: slice
    ) -> None:
        if self._result_gpu:
            pairs.store(rows, columns, part[:, None], Layout.CONDENSED)
            return
        block = self.gpu.xp.empty((len(part), length(rows), length(columns)), part.dtype)
        pairs.store(rows, columns, block, Layout.UPPER)
        queue.hand_over(block, partial(_condense, part, self.problem.n_rows, rows, columns))

    def _reflect(
        self, queue: ResultQueue, block: DeviceArray, part: Any, rows: slice, columns: slice
    ) -> None:
        """See to the mirror image of a block of the upper triangle of ``part``."""
        if self._result_gpu:
            if rows.stop == self.problem.n_rows:  # The last block, so the triangle is whole.
                mirror(self.gpu, part)
        elif rows == columns:
            mirror(self.gpu, block)
        else:
            queue.send(block.swapaxes(1, 2), part[:, columns, rows])

    def _pair_up(self, out: Any, budget: int) -> None:
        route, limits = self.route, self.route.limits(budget)
        kernel = paired_kernel(route.metric.formula, route.dtype)
        with queued_results(self.gpu, self.problem.options, len(out)) as queue:
            for rows in gen_slices(0, len(out), min(limits.rows, limits.columns, limits.pairs)):
                x, y = (route.prepare(each, UNBATCHED, rows) for each in (route.x, route.y))
                queue.send(kernel(self.gpu, x, route.param_buffers, y)[0, :, 0], out[rows])
                queue.end_block(length(rows))
