"""Work on whole arrays, for which CuPy's own kernels would flush subnormals or wait too often.

Each function selects the GPU itself.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist_kernels.cuda.convert import as_numbers
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import THREADS, as_stored, ceil_div, plain_kernel, typed_kernel

_BLOCKS_PER_PROCESSOR = 8
_ADD, _DECAY = range(2)


def _merged_axes(*arrays: DeviceArray) -> list[DeviceArray]:
    """Views with three axes or more, the first array's fastest last, merged where all allow it."""
    order = sorted(range(arrays[0].ndim), key=lambda axis: -abs(arrays[0].strides[axis]))
    views = [array.transpose(order) for array in arrays]
    shape: list[int] = []
    outer = None
    for length, *strides in zip(views[0].shape, *(view.strides for view in views), strict=True):
        if length > 1:
            merges = outer == [stride * length for stride in strides]
            shape.append(shape.pop() * length if merges else length)
            outer = strides
    return [view.reshape([1] * (3 - len(shape)) + shape) for view in views]


def _count_blocks(gpu: Gpu, array: DeviceArray) -> int:
    return min(ceil_div(array.size, THREADS), _BLOCKS_PER_PROCESSOR * gpu.n_processors)


def are_equal(
    gpu: Gpu, a: DeviceArray, b: DeviceArray, dtypes: tuple[str, str], equal_nan: bool
) -> bool:
    """Compare two arrays of one shape. ``dtypes`` names what each holds."""
    if not a.size:
        return True
    kernel, n_blocks = typed_kernel("equal", A=dtypes[0], B=dtypes[1]), _count_blocks(gpu, a)
    a, b = _merged_axes(*map(as_stored, (a, b), dtypes))
    with gpu.selected():
        differs = gpu.xp.zeros((1, 1, 1), np.int64)
        for index in np.ndindex(a.shape[:-3]):
            kernel(gpu, n_blocks, a[index], b[index], equal_nan, n_blocks * THREADS, differs)
        return not gpu.download(differs)().item()


def min_max(gpu: Gpu, array: DeviceArray) -> tuple[Any, Any, bool]:
    """The least and the greatest of 0 and the numbers, and whether there is also a NaN."""
    if not array.size:
        return 0, 0, False
    name, n_blocks = array.dtype.name, _count_blocks(gpu, array)
    [stored] = _merged_axes(as_stored(array, name))
    result = name if stored.dtype == array.dtype else "float32"
    kernel = typed_kernel("min_max", Source=name, Result=result)
    with gpu.selected():
        found = gpu.xp.empty((*stored.shape[:-3], 1, n_blocks, 3), result)
        for index in np.ndindex(stored.shape[:-3]):
            kernel(gpu, n_blocks, stored[index], n_blocks * THREADS, found[index])
        lows, highs, nans = gpu.download(found)().reshape(-1, 3).T
    return lows.min(), highs.max(), bool(nans.any())


def _update(gpu: Gpu, values: DeviceArray, terms: DeviceArray, form: int, rate: float) -> None:
    terms, values = terms.reshape(1, 1, terms.size), values.reshape(1, 1, values.size)
    kernel = plain_kernel("update", values.dtype)
    with gpu.selected():
        kernel(gpu, ceil_div(values.size, THREADS), terms, form, rate, values)


def add(gpu: Gpu, values: DeviceArray, terms: DeviceArray) -> None:
    """Add in place. Like the next two functions, it takes only contiguous arrays."""
    _update(gpu, values, terms, _ADD, 0.0)


def decay(gpu: Gpu, values: DeviceArray, rate: float) -> None:
    """Replace each value by exp(-rate * value)."""
    _update(gpu, values, values, _DECAY, rate)


def astype(gpu: Gpu, values: DeviceArray, dtype: np.dtype) -> DeviceArray:
    with gpu.selected():
        return as_numbers(gpu, values.reshape(1, 1, values.size), dtype).reshape(values.shape)


def self_test(gpu: Gpu) -> None:
    """Raise unless the GPU compiles and runs a kernel, and keeps a subnormal number."""
    values = np.array([[[3, -5, 1e-40]]], np.float32)
    with gpu.selected():
        out = gpu.xp.empty(values.shape, values.dtype)
        plain_kernel("probe", values.dtype)(gpu, 1, gpu.upload(values), 2, out)
        answer = gpu.download(out)()
    if not np.array_equal(answer, values + values):
        raise RuntimeError(f"a test kernel gave {answer.ravel()}")
