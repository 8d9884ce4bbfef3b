"""The CUDA engine, which runs each request as a job within the memory that the GPU has free."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

import numpy as np

from skdist._backends.common.engine import Drivers, LocalEngine, by_item_if_needed
from skdist._backends.cuda import matrices, reductions
from skdist._backends.cuda.backward import CudaBackwardPass, CudaPairPass
from skdist._backends.cuda.filters import kernels_apply
from skdist._backends.cuda.histogram import count_pairs
from skdist._backends.cuda.nearest import find_nearest
from skdist._backends.cuda.radius import HitSearch, count_within
from skdist._backends.cuda.resident import with_resident_references
from skdist._backends.cuda.route import Route, within_memory
from skdist._core.folds import RowFold
from skdist._core.histogram import Histogram
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Engine, Matrix, Paired, Request, Result, as_result
from skdist._core.results import allocate_on
from skdist._core.searches import CountInRadius, InRadius, KNearest
from skdist._core.silhouette import Silhouette
from skdist._inputs.gpu_array import GpuOperand
from skdist._utils.memory import GRAPH_ADVICE
from skdist_kernels.cuda.gpu import Gpu
from skdist_kernels.layout import Layout

if TYPE_CHECKING:
    from skdist._inputs.types import Array

T = TypeVar("T")


class CudaEngine(LocalEngine):
    """The engine that computes on one GPU.

    Parameters
    ----------
    problem : Problem
    gpu : Gpu
        The GPU that computes.
    result_gpu : Gpu or None
        That GPU if the results belong there, or None if they belong on the host.
    cpu_engine_for : callable
        It returns an engine that computes a problem on the CPU, and puts the results where this
        engine would. It takes the searches whose filter the CUDA kernels cannot apply.
    """

    def __init__(
        self,
        problem: Problem,
        gpu: Gpu,
        result_gpu: Gpu | None,
        cpu_engine_for: Callable[[Problem], Engine],
    ) -> None:
        super().__init__(with_resident_references(gpu, problem), result_gpu)
        self.gpu = gpu
        self._cpu_engine_for = cpu_engine_for
        # The CPU reads fitted references on the host, where their index is.
        self._given_problem = problem

    @by_item_if_needed
    def run_nearest(self, request: KNearest) -> Result:
        problem = self.problem
        if not kernels_apply(request.filter):
            return self._run_on_cpu(request)
        shape = request.shape(problem)
        distances = allocate_on(self.result_gpu, shape, problem.dtype, GRAPH_ADVICE)
        indices = allocate_on(self.result_gpu, shape, np.int64, GRAPH_ADVICE)

        def search(route: Route, budget: int) -> None:
            find_nearest(route, budget, request, distances, indices)

        self._run_job(search)
        return request.finish((distances, indices))

    def run_in_radius(self, request: InRadius) -> Result:
        if not kernels_apply(request.filter):
            return self._run_on_cpu(request)
        return self._run_job(lambda route, budget: HitSearch(route, budget, request).graph())

    def run_count(self, request: CountInRadius) -> Result:
        if not kernels_apply(request.filter):
            return self._run_on_cpu(request)
        [counts] = self._new_results(request)
        self._run_job(partial(count_within, request, counts))
        return counts

    def run_silhouette(self, request: Silhouette) -> Array:
        [result] = self._new_results(request)
        self._run_job(partial(reductions.silhouette, request, result))
        return result

    drivers: ClassVar[Drivers] = {
        Matrix: LocalEngine.run_matrix,
        Condensed: LocalEngine.run_condensed,
        Paired: LocalEngine.run_paired,
        KNearest: run_nearest,
        InRadius: run_in_radius,
        CountInRadius: run_count,
        RowFold: LocalEngine.run_fold,
        Histogram: LocalEngine.run_histogram,
        Silhouette: run_silhouette,
    }

    def _run_job(self, job: Callable[[Route, int], T]) -> T:
        """Call ``job`` with the problem's route and the bytes of the GPU that it may use."""
        return within_memory(self.gpu, self.problem, job)

    def _run_on_cpu(self, request: Request) -> Result:
        return self._cpu_engine_for(self._given_problem).run(request)

    def _for(self, problem: Problem) -> Self:
        return type(self)(problem, self.gpu, self.result_gpu, self._cpu_engine_for)

    def _backward_pass(self, request: Request, grad: Array, result: Result) -> CudaBackwardPass:
        return CudaBackwardPass(self.gpu, self.problem, request, grad, result)

    def _pair_pass(self, request: Request, grad: Array | None, result: Result) -> CudaPairPass:
        return CudaPairPass(self.gpu, self.problem, request, grad, result)

    def _count_pairs(self, request: Histogram) -> Array:
        counts = allocate_on(self.result_gpu, request.shape(self.problem), request.dtype)
        self._run_job(partial(count_pairs, request, counts))
        return counts

    def _fold_rows(self, request: RowFold) -> Result:
        results = self._new_results(request)
        self._run_job(partial(reductions.fold_rows, request, results))
        return as_result(results)

    def _fill_whole(self, out: Array) -> None:
        x, y = self.problem.x, self.problem.y
        may_be_equal = isinstance(x, GpuOperand) and x.is_comparable_to(y) and x.data is not y.data
        if not (may_be_equal and self.problem.spec.symmetric and self.gpu.holds(out)):
            super()._fill_whole(out)
            return
        assert isinstance(x, GpuOperand)
        self._run_job(partial(matrices.store_matrix_of_alike, out, x.differs_from(y)))

    def _fill(self, out: Array, rows: slice, layout: Layout) -> None:
        self._run_job(partial(matrices.store_matrix, out, rows, layout))

    def _fill_paired(self, out: Array) -> None:
        self._run_job(partial(matrices.store_paired, out))
