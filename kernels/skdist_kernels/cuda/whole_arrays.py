"""Work on whole arrays, for which CuPy's own kernels would flush subnormals or wait too often.

Each function selects the GPU itself.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from functools import partial

import numpy as np

from skdist_kernels.cuda.convert import as_numbers
from skdist_kernels.cuda.gpu import DeviceArray, Gpu, ValueRange
from skdist_kernels.cuda.labels import add_by_label
from skdist_kernels.cuda.launch import (
    THREADS,
    as_stored,
    ceil_div,
    plain_kernel,
    resident_blocks,
    typed_kernel,
)


class _Update(IntEnum):
    """The operations of src/update.cu."""

    ADD = 0
    DECAY = 1


def _with_merged_axes(*arrays: DeviceArray) -> list[DeviceArray]:
    """View arrays of one shape with as few axes as all their strides allow, but at least three.

    The axes are put in the order of the first array's memory, so that a scan of it coalesces.
    """
    first = arrays[0]
    slowest_first = sorted(range(first.ndim), key=lambda axis: -abs(first.strides[axis]))
    views = [array.transpose(slowest_first) for array in arrays]

    shape: list[int] = []
    outer_strides = None
    for axis, length in enumerate(views[0].shape):
        if length == 1:
            continue
        strides = [view.strides[axis] for view in views]
        if outer_strides == [stride * length for stride in strides]:
            shape[-1] *= length
        else:
            shape.append(length)
        outer_strides = strides
    leading_ones = [1] * (3 - len(shape))
    return [view.reshape(leading_ones + shape) for view in views]


def _count_scan_blocks(gpu: Gpu, array: DeviceArray) -> int:
    return min(ceil_div(array.size, THREADS), resident_blocks(gpu))


def are_equal(
    gpu: Gpu, a: DeviceArray, b: DeviceArray, dtypes: tuple[str, str], equal_nan: bool
) -> bool:
    """Compare the exact values of two arrays of one shape. ``dtypes`` names what each holds."""
    if not a.size:
        return True
    with gpu.selected():
        wait_for_flag = gpu.download(differs(gpu, a, b, dtypes, equal_nan))
        return not wait_for_flag().item()


def differs(
    gpu: Gpu, a: DeviceArray, b: DeviceArray, dtypes: tuple[str, str], equal_nan: bool
) -> DeviceArray:
    """Queue the test of :func:`are_equal`, and return an int64 flag that is 0 for equal arrays."""
    a_dtype, b_dtype = dtypes
    kernel = typed_kernel("equal", A=a_dtype, B=b_dtype)
    n_blocks = _count_scan_blocks(gpu, a)
    a, b = _with_merged_axes(as_stored(a, a_dtype), as_stored(b, b_dtype))
    with gpu.selected():
        flag = gpu.xp.zeros((1, 1, 1), np.int64)
        # A kernel takes three axes, so any others are looped over here.
        for index in np.ndindex(a.shape[:-3]):
            kernel(gpu, n_blocks, a[index], b[index], equal_nan, n_blocks * THREADS, flag)
    return flag


def min_max(gpu: Gpu, array: DeviceArray) -> Callable[[], ValueRange]:
    """Queue a scan of an array, and return a function that waits for the range of its values."""
    if not array.size:
        return partial(ValueRange, low=0, high=0, has_nan=False)
    dtype = array.dtype.name
    (stored,) = _with_merged_axes(as_stored(array, dtype))
    is_short_float = stored.dtype != array.dtype
    result_dtype = "float32" if is_short_float else dtype
    kernel = typed_kernel("min_max", Source=dtype, Result=result_dtype)
    n_blocks = _count_scan_blocks(gpu, array)
    outer_shape = stored.shape[:-3]
    with gpu.selected():
        # Each block writes three numbers: its minimum, its maximum and whether it met NaN.
        by_block = gpu.xp.empty((*outer_shape, 1, n_blocks, 3), result_dtype)
        for index in np.ndindex(outer_shape):
            kernel(gpu, n_blocks, stored[index], n_blocks * THREADS, by_block[index])
        wait_for_blocks = gpu.download(by_block)

    def wait_for_range() -> ValueRange:
        lows, highs, nan_flags = wait_for_blocks().reshape(-1, 3).T
        return ValueRange(low=lows.min(), high=highs.max(), has_nan=bool(nan_flags.any()))

    return wait_for_range


def sums_by_label(gpu: Gpu, values: DeviceArray, labels: DeviceArray, n_labels: int) -> DeviceArray:
    """Return the float64 sums, of shape (items, labels), of values of shape (items, columns)."""
    with gpu.selected():
        sums = gpu.xp.zeros((len(values), n_labels, 1), np.float64)
        add_by_label(gpu, values[:, None], labels[:, None], sums)
    return sums.reshape(len(values), n_labels)


def _as_one_row(contiguous: DeviceArray) -> DeviceArray:
    return contiguous.reshape(1, 1, contiguous.size)


def _update(
    gpu: Gpu, values: DeviceArray, operation: _Update, terms: DeviceArray, rate: float
) -> None:
    kernel = plain_kernel("update", values.dtype)
    n_blocks = ceil_div(values.size, THREADS)
    with gpu.selected():
        kernel(gpu, n_blocks, _as_one_row(terms), operation, rate, _as_one_row(values))


def add(gpu: Gpu, values: DeviceArray, terms: DeviceArray) -> None:
    """Add ``terms`` to ``values`` in place. Both must be contiguous."""
    _update(gpu, values, _Update.ADD, terms=terms, rate=0.0)


def decay(gpu: Gpu, values: DeviceArray, rate: float) -> None:
    """Replace each value of a contiguous array by exp(-rate * value)."""
    _update(gpu, values, _Update.DECAY, terms=values, rate=rate)


def astype(gpu: Gpu, values: DeviceArray, dtype: np.dtype) -> DeviceArray:
    """Return the values of a contiguous array in ``dtype``."""
    with gpu.selected():
        return as_numbers(gpu, _as_one_row(values), dtype).reshape(values.shape)


def self_test(gpu: Gpu) -> None:
    """Raise unless the GPU compiles and runs a kernel, and keeps a subnormal number."""
    values = np.array([[[3, -5, 1e-40]]], np.float32)
    factor = 2
    with gpu.selected():
        out = gpu.xp.empty(values.shape, values.dtype)
        probe = plain_kernel("probe", values.dtype)
        probe(gpu, 1, gpu.upload(values), factor, out)
        wait_for_answer = gpu.download(out)
        answer = wait_for_answer()
    if not np.array_equal(answer, values + values):
        raise RuntimeError(f"a test kernel gave {answer.ravel()}")
