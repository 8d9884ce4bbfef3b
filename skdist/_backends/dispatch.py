"""Choose the engine for a problem. Under ``device="auto"``, a call runs where its arrays are."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from skdist._backends.cpu.engine import CpuEngine
from skdist._core.problem import Problem
from skdist._core.requests import Engine, Request, Result
from skdist._core.results import check_out, map_arrays
from skdist._core.searches import InRadius
from skdist._inputs.devices import gpu_of, on_host, require_gpu
from skdist._metrics import PRECOMPUTED

if TYPE_CHECKING:
    from skdist._inputs.types import Array
    from skdist_kernels.cuda.gpu import Gpu


def select_engine(problem: Problem, **others: object) -> Engine:
    """Return the engine for a problem.

    Its results are on a GPU if an operand is there, or one of the named ``others``.
    """
    arrays = {problem.x.name: problem.x.data, problem.y.name: problem.y.data, **others}
    result_gpu = gpu_of(arrays)
    if problem.is_dask:
        if result_gpu is not None:
            raise TypeError("A Dask array cannot be mixed with a GPU array. Convert one of them.")
        from skdist._backends.dask.engine import DaskEngine

        return DaskEngine(problem, select_engine)

    gpu = _computing_gpu(problem, result_gpu)
    if gpu is None:
        return _cpu_engine(problem, result_gpu)
    from skdist._backends.cuda.engine import CudaEngine

    return CudaEngine(problem, gpu, result_gpu, partial(_cpu_engine, result_gpu=result_gpu))


def _computing_gpu(problem: Problem, result_gpu: Gpu | None) -> Gpu | None:
    """Return the GPU to compute on, or None for the CPU, given the one that holds the arrays."""
    device = problem.options.device
    spec = problem.spec
    if device == "cpu":
        return None
    if device == "auto":
        gpu = result_gpu
    elif spec.is_function:
        raise ValueError(
            f"The metric {spec.name} is a function of two rows, which cannot run on a GPU. "
            "Write it as a skdist.Metric, or pass device='cpu'."
        )
    else:
        gpu = _named_gpu(device, result_gpu)
    has_cuda_kernels = not spec.is_function and spec is not PRECOMPUTED
    return gpu if has_cuda_kernels else None


def _named_gpu(device: str, result_gpu: Gpu | None) -> Gpu:
    """Return the GPU that "cuda" or "cuda:N" stands for. It must be the one with the arrays."""
    if device == "cuda":
        return result_gpu or require_gpu(0)
    gpu = require_gpu(int(device.removeprefix("cuda:")))
    if result_gpu is not None and gpu is not result_gpu:
        raise ValueError(f"device={device!r}, but the input is on another GPU.")
    return gpu


def _cpu_engine(problem: Problem, result_gpu: Gpu | None) -> Engine:
    return CpuEngine(problem) if result_gpu is None else _CpuEngineForGpuArrays(problem, result_gpu)


class _CpuEngineForGpuArrays:
    """An engine that computes on the CPU for arrays on a GPU, and sends the results there."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self._problem = problem
        self._gpu = gpu
        self._cpu_engine = CpuEngine(problem)

    def run(self, request: Request, out: Array | None = None) -> Result:
        problem = self._problem
        gpu = self._gpu
        if out is not None:
            check_out(gpu, out, request.shape(problem), problem.x.data, problem.y.data)
        result = self._cpu_engine.run(request.on_host())
        if isinstance(request, InRadius):  # A graph is always on the host.
            return result
        with gpu.selected():
            if out is None:
                return map_arrays(gpu.upload, result)
            out[...] = gpu.upload(result)
        return out

    def vjp(self, request: Request, wrt: str, grad: Array, result: Result | None) -> list[Array]:
        if result is not None:
            result = map_arrays(on_host, result)
        gradients = self._cpu_engine.vjp(request.on_host(), wrt, on_host(grad), result)
        with self._gpu.selected():
            return [self._gpu.upload(gradient) for gradient in gradients]
