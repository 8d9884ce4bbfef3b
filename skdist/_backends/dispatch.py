"""Choose the back end for a problem."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from skdist._backends.cpu.engine import CpuEngine
from skdist._backends.cpu.tree import suits_a_tree
from skdist._core.problem import Engine, Problem
from skdist._inputs.devices import card_of, find_card, require_card
from skdist._inputs.mixed import MixedOperand
from skdist._inputs.operand import DenseOperand
from skdist._metrics import PRECOMPUTED
from skdist._utils.threads import count_threads

if TYPE_CHECKING:
    from skdist_kernels.cuda.gpu import Gpu

_FEWEST_GPU_TERMS = 2**28
_GPU_START_NS = 5e8  # Stands for importing CuPy and loading kernels, which the first call pays.
_COPY_NS_PER_BYTE = 0.5


def _chosen_card(problem: Problem, home: Gpu | None) -> Gpu | None:
    """The card that the arrays or ``device`` call for, if any."""
    device = problem.options.device
    gpu = home if device == "auto" else None
    if device.startswith("cuda"):
        if problem.record.is_function:
            raise ValueError(
                f"The metric {problem.record.name} is a function of two rows, which cannot run "
                "on a GPU. Write it as a skdist.Metric, or pass device='cpu'."
            )
        gpu = home if home and device == "cuda" else require_card(int(device[5:] or 0))
        if home and gpu is not home:
            raise ValueError(f"device={device!r}, but the input is on another GPU.")
    return None if problem.record.is_function or problem.record is PRECOMPUTED else gpu


def _may_repay_a_card(problem: Problem) -> bool:
    """A first test, which costs small calls nothing."""
    n_terms = math.prod(problem.batch) * problem.n_rows * problem.n_columns * problem.x.n_features
    return (
        n_terms >= _FEWEST_GPU_TERMS
        and problem.options.device == "auto"
        and not (problem.record.is_function or problem.record is PRECOMPUTED)
        and not problem.learns_by_item
        and isinstance(problem.x, DenseOperand | MixedOperand)
        and isinstance(problem.y, DenseOperand | MixedOperand)
    )


def _repaying_card(problem: Problem, cpu_ns: float, n_values: float) -> Gpu | None:
    """A working card, if one core's ``cpu_ns`` repay copying the input and ``n_values`` more.

    The choice changes the last bits, so it looks at neither ``n_jobs`` nor ``working_memory``.
    """
    n_values += math.prod(problem.x.shape) + math.prod(problem.y.shape)
    copying = n_values * problem.dtype.itemsize * _COPY_NS_PER_BYTE
    if cpu_ns / count_threads(None) < _GPU_START_NS + copying:
        return None
    found = find_card()
    return None if isinstance(found, str) else found


def _cuda_engine(problem: Problem, gpu: Gpu, home: Gpu | None = None) -> Engine:
    from skdist._backends.cuda.engine import CudaEngine

    return CudaEngine(problem, gpu, home)


class _EitherEngine:
    """For a large job on host arrays, where the choice depends on how much has to come back."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._cpu = problem, CpuEngine(problem)
        self._n_pairs = math.prod(problem.batch) * problem.n_rows * problem.n_columns
        self._cuda: Engine | None = None
        self.paired = self._cpu.paired

    def _engine(self, n_values: int, n_passes: int = 1) -> Engine:
        cpu_ns = n_passes * self._n_pairs * self._cpu.kernel.pair_ns
        gpu = _repaying_card(self._problem, cpu_ns, n_values)
        if gpu is None:
            return self._cpu
        self._cuda = self._cuda or _cuda_engine(self._problem, gpu)
        return self._cuda

    def _searcher(self, n_values: int) -> Engine:
        # A card looks at every pair, and a tree at hardly any.
        return self._cpu if suits_a_tree(self._cpu.kernel) else self._engine(n_values)

    def matrix(self, out: Any, rows: slice) -> Any:
        return self._engine(self._n_pairs).matrix(out, rows)

    def condensed(self, out: Any) -> Any:
        # As for the square, whose bits it must share.
        return self._engine(self._n_pairs).condensed(out)

    def matrix_backward(self, grad: Any, distances: Any, sides: str) -> list[Any]:
        engine = self._engine(len(sides) * self._n_pairs, n_passes=2 * len(sides))
        return engine.matrix_backward(grad, distances, sides)

    def condensed_backward(self, grad: Any, distances: Any) -> Any:
        return self._engine(self._n_pairs, n_passes=2).condensed_backward(grad, distances)

    def nearest(self, k: int, skip_self: bool) -> tuple[Any, Any]:
        return self._searcher(3 * k * self._problem.n_rows).nearest(k, skip_self)

    def within(self, radius: Any, skip_self: bool) -> tuple[Any, Any, Any]:
        return self._searcher(0).within(radius, skip_self)


def plan(problem: Problem, **others: Any) -> Engine:
    """The result is on a card if an operand is, or one of the ``others``."""
    home = card_of({operand.name: operand.data for operand in (problem.x, problem.y)} | others)
    if problem.is_lazy:
        if home is not None:
            raise TypeError("A Dask array cannot be mixed with a GPU array. Convert one of them.")
        from skdist._backends.dask.engine import DaskEngine

        return DaskEngine(problem, plan)
    gpu = _chosen_card(problem, home)
    if gpu is not None:
        return _cuda_engine(problem, gpu, home)
    if home is not None:
        from skdist._backends.cuda.via_host import ViaHost

        return ViaHost(problem, CpuEngine(problem), home)
    return _EitherEngine(problem) if _may_repay_a_card(problem) else CpuEngine(problem)
