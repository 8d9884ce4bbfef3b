"""Choose the back end for a problem."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from skdist._backends.cpu.engine import CpuEngine
from skdist._backends.cpu.tree import suits_a_tree
from skdist._core.problem import Engine, Problem
from skdist._inputs.devices import find_gpu, gpu_of, require_gpu
from skdist._inputs.mixed import MixedOperand
from skdist._inputs.operand import DenseOperand
from skdist._metrics import PRECOMPUTED
from skdist._utils.threads import count_threads

if TYPE_CHECKING:
    from skdist_kernels.cuda.gpu import Gpu

_MIN_GPU_TERMS = 2**28
_GPU_START_NS = 5e8  # Stands for importing CuPy and loading kernels, which the first call pays.
_COPY_NS_PER_BYTE = 0.5


def _chosen_gpu(problem: Problem, result_gpu: Gpu | None) -> Gpu | None:
    """The GPU that the arrays or ``device`` call for, if any."""
    device = problem.options.device
    gpu = result_gpu if device == "auto" else None
    if device.startswith("cuda"):
        if problem.spec.is_function:
            raise ValueError(
                f"The metric {problem.spec.name} is a function of two rows, which cannot run "
                "on a GPU. Write it as a skdist.Metric, or pass device='cpu'."
            )
        gpu = result_gpu if result_gpu and device == "cuda" else require_gpu(int(device[5:] or 0))
        if result_gpu and gpu is not result_gpu:
            raise ValueError(f"device={device!r}, but the input is on another GPU.")
    return None if problem.spec.is_function or problem.spec is PRECOMPUTED else gpu


def _may_repay_a_gpu(problem: Problem) -> bool:
    """A first test, which costs small calls nothing."""
    n_terms = math.prod(problem.batch) * problem.n_rows * problem.n_columns * problem.x.n_features
    return (
        n_terms >= _MIN_GPU_TERMS
        and problem.options.device == "auto"
        and not (problem.spec.is_function or problem.spec is PRECOMPUTED)
        and not problem.fits_by_item
        and isinstance(problem.x, DenseOperand | MixedOperand)
        and isinstance(problem.y, DenseOperand | MixedOperand)
    )


def _repaying_gpu(problem: Problem, cpu_ns: float, n_values: float) -> Gpu | None:
    """A working GPU, if one core's ``cpu_ns`` repay copying the input and ``n_values`` more.

    The choice changes the last bits, so it looks at neither ``n_jobs`` nor ``working_memory``.
    """
    n_values += math.prod(problem.x.shape) + math.prod(problem.y.shape)
    copying = n_values * problem.dtype.itemsize * _COPY_NS_PER_BYTE
    if cpu_ns / count_threads(None) < _GPU_START_NS + copying:
        return None
    found = find_gpu()
    return None if isinstance(found, str) else found


def _cuda_engine(problem: Problem, gpu: Gpu, result_gpu: Gpu | None = None) -> Engine:
    from skdist._backends.cuda.engine import CudaEngine

    return CudaEngine(problem, gpu, result_gpu)


class _EitherEngine:
    """For a large job on host arrays, where the choice depends on how much has to come back."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._cpu = problem, CpuEngine(problem)
        self._n_pairs = math.prod(problem.batch) * problem.n_rows * problem.n_columns
        self._cuda: Engine | None = None
        self.paired = self._cpu.paired

    def _engine(self, n_values: int, n_passes: int = 1) -> Engine:
        cpu_ns = n_passes * self._n_pairs * self._cpu.source.pair_ns
        gpu = _repaying_gpu(self._problem, cpu_ns, n_values)
        if gpu is None:
            return self._cpu
        self._cuda = self._cuda or _cuda_engine(self._problem, gpu)
        return self._cuda

    def _searcher(self, n_values: int) -> Engine:
        # A GPU looks at every pair, and a tree at hardly any.
        return self._cpu if suits_a_tree(self._cpu.source) else self._engine(n_values)

    def matrix(self, out: Any, rows: slice) -> Any:
        return self._engine(self._n_pairs).matrix(out, rows)

    def condensed(self, out: Any) -> Any:
        # As for the square, whose bits it must share.
        return self._engine(self._n_pairs).condensed(out)

    def matrix_backward(self, grad: Any, distances: Any, wrt: str) -> list[Any]:
        engine = self._engine(len(wrt) * self._n_pairs, n_passes=2 * len(wrt))
        return engine.matrix_backward(grad, distances, wrt)

    def condensed_backward(self, grad: Any, distances: Any) -> Any:
        return self._engine(self._n_pairs, n_passes=2).condensed_backward(grad, distances)

    def nearest(self, k: int, skip_self: bool) -> tuple[Any, Any]:
        return self._searcher(3 * k * self._problem.n_rows).nearest(k, skip_self)

    def within(self, radius: Any, skip_self: bool) -> tuple[Any, Any, Any]:
        return self._searcher(0).within(radius, skip_self)


def select_engine(problem: Problem, **others: Any) -> Engine:
    """The result is on a GPU if an operand is, or one of the ``others``."""
    result_gpu = gpu_of({operand.name: operand.data for operand in (problem.x, problem.y)} | others)
    if problem.is_dask:
        if result_gpu is not None:
            raise TypeError("A Dask array cannot be mixed with a GPU array. Convert one of them.")
        from skdist._backends.dask.engine import DaskEngine

        return DaskEngine(problem, select_engine)
    gpu = _chosen_gpu(problem, result_gpu)
    if gpu is not None:
        return _cuda_engine(problem, gpu, result_gpu)
    if result_gpu is not None:
        from skdist._backends.cuda.via_host import ViaHost

        return ViaHost(problem, CpuEngine(problem), result_gpu)
    return _EitherEngine(problem) if _may_repay_a_gpu(problem) else CpuEngine(problem)
