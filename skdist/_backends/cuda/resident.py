"""The copy of fitted references that stays on a GPU between calls."""

from __future__ import annotations

from dataclasses import replace

from skdist._core.problem import Problem
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.operand import DenseOperand
from skdist._utils.chunking import gen_slices
from skdist._utils.options import MIB
from skdist_kernels.cuda.gpu import Gpu

_UPLOADED_BYTES = 16 * MIB


def _uploaded(gpu: Gpu, y: DenseOperand) -> GpuOperand | None:
    """The rows on the GPU, unless they would take the memory that searches need."""
    with gpu.selected():
        if y.data.nbytes > gpu.free_bytes() // 2:
            return None
        rows = gpu.xp.empty(y.shape, y.dtype)
        for part in gen_slices(0, y.n_rows, _UPLOADED_BYTES // y.data[0].nbytes + 1):
            rows[part] = gpu.upload(y.data[part])
        gpu.mark()()  # A later call may be on another stream.
    return GpuOperand(rows, y.name)


def with_resident_references(gpu: Gpu, problem: Problem) -> Problem:
    """The problem with its fitted references on the GPU, from the second call or an eager fit."""
    prepared, y = problem.prepared, problem.y
    if prepared is None or y is not prepared.operand or problem.spec.encode:
        return problem
    if not (type(y) is DenseOperand and y.reads_in_place(y.dtype) and y.dtype.isnative):
        return problem
    key = GpuOperand, gpu
    is_earned = prepared.is_eager or key in prepared.derived
    resident = prepared.derived.setdefault(key, None)
    if is_earned and (resident is None or resident.n_rows != y.n_rows):
        prepared.derived[key] = resident = None  # The old copy goes first, to make room.
        prepared.derived[key] = resident = _uploaded(gpu, y)
    if resident is None:
        return problem
    return replace(problem, x=resident if problem.x is y else problem.x, y=resident)
