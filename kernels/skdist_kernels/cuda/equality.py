"""Compare two arrays of one shape on the GPU."""

from __future__ import annotations

from functools import cache

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import THREADS, Kernel, ceil_div

_BLOCKS_PER_PROCESSOR = 8
_SHORT_FLOATS = {"float16": "Half", "bfloat16": "Bfloat"}


@cache
def equal_kernel(a: str, b: str) -> Kernel:
    """The kernel for two dtypes, by name. It takes 16-bit floats as uint16."""
    names = {"A": a, "B": b}
    types = {alias: "uint16" if name in _SHORT_FLOATS else name for alias, name in names.items()}
    forms = [f"using {alias}Form = {_SHORT_FLOATS.get(n, alias)};" for alias, n in names.items()]
    return Kernel("equal", types, "\n".join(forms))


def merged_axes(a: DeviceArray, b: DeviceArray) -> list[DeviceArray]:
    """Views with at least three axes, the fastest of ``a`` last, merged where both allow it."""
    order = sorted(range(a.ndim), key=lambda axis: -abs(a.strides[axis]))
    a, b = a.transpose(order), b.transpose(order)
    shape: list[int] = []
    outer = None
    for length, *strides in zip(a.shape, a.strides, b.strides, strict=True):
        if length > 1:
            merges = outer == [stride * length for stride in strides]
            shape.append(shape.pop() * length if merges else length)
            outer = strides
    return [array.reshape([1] * (3 - len(shape)) + shape) for array in (a, b)]


def are_equal(
    gpu: Gpu, a: DeviceArray, b: DeviceArray, dtypes: tuple[str, str], equal_nan: bool
) -> bool:
    """``dtypes`` names what each array holds, as NumPy itself has no bfloat16."""
    if not a.size:
        return True
    kernel, pairs = equal_kernel(*dtypes), zip((a, b), dtypes, strict=True)
    a, b = merged_axes(*(x.view(np.uint16) if name in _SHORT_FLOATS else x for x, name in pairs))
    differs = gpu.xp.zeros((1, 1, 1), np.int64)
    n_blocks = min(ceil_div(a.size, THREADS), _BLOCKS_PER_PROCESSOR * gpu.n_processors)
    for index in np.ndindex(a.shape[:-3]):
        kernel(gpu, n_blocks, a[index], b[index], equal_nan, n_blocks * THREADS, differs)
    return not gpu.download(differs)().item()
