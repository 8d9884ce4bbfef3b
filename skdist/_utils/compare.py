"""Whether two host arrays of one shape hold the same values."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from skdist._utils.options import BFLOAT16_BITS
from skdist._utils.scans import is_found
from skdist_kernels.cpu.equality import Comparison, Number, first_look_loop, strided_loop

_BUFFER_SIZE = 2048


@cache
def _stored_as(dtype: np.dtype) -> Number | None:
    """None for what no kernel reads: long doubles and objects."""
    if dtype == BFLOAT16_BITS or dtype.name == "bfloat16":
        return Number("E", 2, not dtype.isnative)
    if dtype.kind not in "biufc" or dtype.char in "gG":
        return None
    return Number(dtype.kind, dtype.itemsize, not dtype.isnative)


@cache
def _comparison(a: np.dtype, b: np.dtype, equal_nan: bool) -> Comparison | None:
    first, second = _stored_as(a), _stored_as(b)
    return Comparison(first, second, equal_nan) if first and second else None


@cache
def first_look(a: np.dtype, b: np.dtype, ndim: int, equal_nan: bool) -> Any:
    """The kernel that settles most comparisons, if it can take these dtypes as they are."""
    comparison = _comparison(a, b, equal_nan)
    if comparison and (comparison.a.storage, comparison.b.storage) == (a, b):
        return first_look_loop(comparison, ndim)
    return None


def _merged_axes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Rows (length, stride of a, stride of b), the fastest first, as few as both arrays allow."""
    axes: list[list[int]] = []
    long_axes = [axis for axis in zip(a.shape, a.strides, b.strides) if axis[0] > 1]
    for size, *strides in sorted(long_axes, key=lambda axis: abs(axis[1]) + abs(axis[2])):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1][0] *= size
        else:
            axes.append([size, *strides])
    return np.array(axes or [[1, 0, 0]], np.int64)


def _first_number(array: np.ndarray, number: Number) -> np.ndarray:
    return array[(0,) * array.ndim + (None,)].view(number.storage)


def _by_numpy(a: np.ndarray, b: np.ndarray, equal_nan: bool) -> bool:
    flags: Any = ["buffered", "external_loop", "refs_ok"]
    for pieces in np.nditer([a, b], flags, buffersize=_BUFFER_SIZE):
        left, right = map(widened, pieces)
        same = left == right
        if equal_nan:
            same |= (left != left) & (right != right)
        if not same.all():
            return False
    return True


def widened(array: np.ndarray) -> np.ndarray:
    """bfloat16 as float32, which NumPy can compute with; any other array as it is."""
    if _stored_as(array.dtype) != Number("E", 2):
        return array
    wide = array.view(np.uint16).astype(np.uint32, order="C")
    wide <<= 16
    return wide.view(np.float32)


def are_equal(a: np.ndarray, b: np.ndarray, equal_nan: bool, n_jobs: int | None = None) -> bool:
    size, comparison = a.size, _comparison(a.dtype, b.dtype, equal_nan)
    if not size:
        return True
    if comparison is None:
        return _by_numpy(a, b, equal_nan)
    kernel = strided_loop(comparison)
    arrays = _first_number(a, comparison.a), _first_number(b, comparison.b), _merged_axes(a, b)
    return not is_found(lambda *part: kernel(arrays + part), size, a.itemsize + b.itemsize, n_jobs)
