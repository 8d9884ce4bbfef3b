"""Choose the engine for a problem. Under "auto", a call runs where its arrays are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from skdist._backends.cpu.engine import CpuEngine
from skdist._core.problem import Problem
from skdist._core.requests import Engine, Request
from skdist._core.results import check_out, map_arrays
from skdist._core.searches import InRadius
from skdist._inputs.devices import gpu_of, on_host, require_gpu
from skdist._metrics import PRECOMPUTED

if TYPE_CHECKING:
    from skdist_kernels.cuda.gpu import Gpu


def _chosen_gpu(problem: Problem, holder: Gpu | None) -> Gpu | None:
    """The GPU to compute on, if any, given the one that holds the arrays."""
    device = problem.options.device
    gpu = holder if device == "auto" else None
    if device.startswith("cuda"):
        if problem.spec.is_function:
            raise ValueError(
                f"The metric {problem.spec.name} is a function of two rows, which cannot run "
                "on a GPU. Write it as a skdist.Metric, or pass device='cpu'."
            )
        gpu = holder if holder and device == "cuda" else require_gpu(int(device[5:] or 0))
        if holder and gpu is not holder:
            raise ValueError(f"device={device!r}, but the input is on another GPU.")
    return None if problem.spec.is_function or problem.spec is PRECOMPUTED else gpu


class _ViaHost:
    """Computes on the CPU for arrays that are on a GPU, and sends the results there."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self._problem, self._gpu, self._engine = problem, gpu, CpuEngine(problem)

    def run(self, request: Request, out: Any = None) -> Any:
        problem, gpu = self._problem, self._gpu
        if out is not None:
            check_out(gpu, out, request.shape(problem), problem.x.data, problem.y.data)
        result = self._engine.run(request)
        with gpu.selected():
            if out is None:
                return result if isinstance(request, InRadius) else map_arrays(gpu.upload, result)
            out[...] = gpu.upload(result)
        return out

    def vjp(self, request: Request, wrt: str, grad: Any, result: Any) -> list[Any]:
        given = None if result is None else on_host(result)
        gradients = self._engine.vjp(request, wrt, on_host(grad), given)
        with self._gpu.selected():
            return list(map(self._gpu.upload, gradients))


def select_engine(problem: Problem, **others: Any) -> Engine:
    """Its results are on a GPU if an operand is, or one of the ``others``."""
    holder = gpu_of({problem.x.name: problem.x.data, problem.y.name: problem.y.data, **others})
    if problem.is_dask:
        if holder is not None:
            raise TypeError("A Dask array cannot be mixed with a GPU array. Convert one of them.")
        from skdist._backends.dask.engine import DaskEngine

        return DaskEngine(problem, select_engine)
    gpu = _chosen_gpu(problem, holder)
    if gpu is not None:
        from skdist._backends.cuda.engine import CudaEngine

        return CudaEngine(problem, gpu, holder)
    return CpuEngine(problem) if holder is None else _ViaHost(problem, holder)
