"""Choose the back end for a problem."""

from __future__ import annotations

from skdist._cpu.engine import CpuEngine
from skdist._problem import Engine, Problem


def plan(problem: Problem) -> Engine:
    if problem.is_lazy:
        from skdist._dask.engine import DaskEngine

        return DaskEngine(problem, plan)
    if problem.options.device.startswith("cuda"):
        raise RuntimeError("This skdist has no CUDA back end. Use device='cpu'.")
    return CpuEngine(problem)
