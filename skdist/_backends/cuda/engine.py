"""The CUDA engine. Results that belong on the host are streamed there, block by block."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

import numpy as np

from skdist._backends.common.engine import LocalEngine
from skdist._backends.cuda import reductions
from skdist._backends.cuda.backward import CudaBackwardPass, CudaPairPass
from skdist._backends.cuda.blocks import condensed_rows
from skdist._backends.cuda.nearest import find_nearest
from skdist._backends.cuda.radius import RadiusSearch
from skdist._backends.cuda.resident import with_resident_references
from skdist._backends.cuda.route import Pairs, Route, within_memory
from skdist._backends.cuda.streaming import (
    STREAMED_COPIES,
    ResultQueue,
    queued_blocks,
    queued_results,
)
from skdist._core.folds import RowFold
from skdist._core.histogram import Histogram
from skdist._core.problem import Problem
from skdist._core.requests import Request
from skdist._core.results import allocate_on
from skdist._core.searches import InRadius, KNearest
from skdist._core.silhouette import Silhouette
from skdist._utils.chunking import UNBATCHED, gen_slices, length
from skdist._utils.memory import GRAPH_ADVICE
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.rows import paired_kernel
from skdist_kernels.cuda.tiles import mirror
from skdist_kernels.layout import Layout


def _condense(out: np.ndarray, n: int, rows: slice, columns: slice, block: np.ndarray) -> None:
    """Copy a block's pairs above the diagonal into ``out``, of shape (items, pairs)."""
    for in_block, in_condensed in condensed_rows(n, rows, columns):
        out[in_condensed] = block[in_block]


class CudaEngine(LocalEngine):
    def __init__(self, problem: Problem, gpu: Gpu, result_gpu: Gpu | None) -> None:
        problem = with_resident_references(gpu, problem)
        super().__init__(problem, result_gpu)
        self.gpu, self._run = gpu, partial(within_memory, gpu, problem)

    def _for(self, problem: Problem) -> CudaEngine:
        return CudaEngine(problem, self.gpu, self.result_gpu)

    def _backward_pass(self, request: Request, grad: Any, result: Any) -> CudaBackwardPass:
        return CudaBackwardPass(self.gpu, self.problem, request, grad, result)

    def _pair_pass(self, request: Request, grad: Any, result: Any) -> CudaPairPass:
        return CudaPairPass(self.gpu, self.problem, request, grad, result)

    def _nearest(self, request: KNearest) -> tuple[Any, ...]:
        if self.problem.batch:
            return self.reduce_by_item(request)
        shape, dtypes = request.shape(self.problem), request.dtypes(self.problem)
        found = tuple(allocate_on(self.result_gpu, shape, dtype, GRAPH_ADVICE) for dtype in dtypes)
        self._run(
            lambda route, budget: find_nearest(route, budget, request.filter.skip_self, *found)
        )
        return found

    def _in_radius(self, request: InRadius) -> Any:
        return self._run(lambda route, budget: RadiusSearch(route, budget, request).run())

    def _fold(self, request: RowFold) -> Any:
        return self._delivered(self._run(partial(reductions.fold_rows, request)))

    def _silhouette(self, request: Silhouette) -> Any:
        return self._delivered(self._run(partial(reductions.silhouette, request)))

    fused: ClassVar = {
        KNearest: _nearest,
        InRadius: _in_radius,
        RowFold: _fold,
        Silhouette: _silhouette,
    }

    def _count(self, request: Histogram, counts: np.ndarray) -> None:
        counts += self._run(partial(reductions.count_pairs, request))

    def _fill(self, out: Any, rows: slice, layout: Layout) -> None:
        self._run(partial(self._store, out, rows, layout))

    def _fill_paired(self, out: Any) -> None:
        self._run(partial(self._store_paired, out))

    def _store(self, out: Any, rows: slice, layout: Layout, route: Route, budget: int) -> None:
        pair_bytes = 0 if self.result_gpu else STREAMED_COPIES * out.itemsize
        limits, upper = route.matrix_limits(budget, pair_bytes), layout != Layout.FULL
        for where, pairs, queue in queued_blocks(route, limits, route.fastest, rows, upper):
            items, strip, columns = where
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

    def _condensed_block(
        self, queue: ResultQueue, pairs: Pairs, part: Any, rows: slice, columns: slice
    ) -> None:
        if self.result_gpu:
            pairs.store(rows, columns, part[:, None], Layout.CONDENSED)
            return
        block = self.gpu.xp.empty((len(part), length(rows), length(columns)), part.dtype)
        pairs.store(rows, columns, block, Layout.UPPER)
        queue.hand_over(block, partial(_condense, part, self.problem.n_rows, rows, columns))

    def _reflect(
        self, queue: ResultQueue, block: DeviceArray, part: Any, rows: slice, columns: slice
    ) -> None:
        """Store the mirror image of a block of the upper triangle of ``part``."""
        if self.result_gpu:
            if rows.stop == self.problem.n_rows:  # The last block, so the triangle is whole.
                mirror(self.gpu, part)
        elif rows == columns:
            mirror(self.gpu, block)
        else:
            queue.send(block.swapaxes(1, 2), part[:, columns, rows])

    def _store_paired(self, out: Any, route: Route, budget: int) -> None:
        limits = route.limits(budget)
        kernel = paired_kernel(route.metric.formula, route.dtype)
        with queued_results(self.gpu, self.problem.options, len(out)) as queue:
            for rows in gen_slices(0, len(out), min(limits.rows, limits.columns, limits.pairs)):
                x, y = (route.prepare(each, UNBATCHED, rows) for each in (route.x, route.y))
                queue.send(kernel(self.gpu, x, route.param_buffers, y)[0, :, 0], out[rows])
                queue.end_block(length(rows))
