"""Scans of host arrays that stop early: for a difference, or for a value that is not finite."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from skdist._utils.options import BFLOAT16_BITS, MIB
from skdist._utils.threads import count_threads, run_yielding_tasks
from skdist_kernels.cpu.dense.row_loop import finite_loop
from skdist_kernels.cpu.equality import Comparison, first_look_loop, strided_loop
from skdist_kernels.cpu.llvm.stored import Number

_BUFFER_SIZE = 2048
_CHUNK_BYTES = MIB
"""The first chunk is scanned serially. Threads then check for an early exit between chunks."""
_BYTES_PER_THREAD = 4 * MIB


def _is_found(
    look: Callable[[int, int], object], size: int, n_bytes: int, n_jobs: int | None
) -> bool:
    """Whether ``look(start, stop)`` is true of any part of ``size`` entries of ``n_bytes`` each."""
    step = _CHUNK_BYTES // n_bytes
    if look(0, min(step, size)):
        return True
    if size <= step:
        return False
    finds: list[int] = []

    def work(start: int) -> Iterator[int]:
        if look(start, min(start + step, size)):
            finds.append(start)
        yield 0

    n_threads = size * n_bytes // _BYTES_PER_THREAD + 1
    starts = itertools.takewhile(lambda _: not finds, range(step, size, step))
    run_yielding_tasks(work, starts, min(count_threads(n_jobs), n_threads) if n_threads > 1 else 1)
    return bool(finds)


def all_finite(values: np.ndarray, n_jobs: int | None) -> bool:
    """Check a contiguous 1-D array of float32 or float64 in one pass."""
    is_finite = finite_loop(values.dtype)

    def look(start: int, stop: int) -> bool:
        return not is_finite((values[start:stop], values[:0]))

    return not _is_found(look, len(values), values.itemsize, n_jobs)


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
    """The kernel that decides most comparisons, if it can take these dtypes as they are."""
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
    return not _is_found(lambda *part: kernel(arrays + part), size, a.itemsize + b.itemsize, n_jobs)


def rounded_down(values: Any, dtype: np.dtype) -> np.ndarray:
    """For each value, the largest number of that dtype which NumPy would call <= it."""
    with np.errstate(over="ignore", under="ignore"):
        nearest = np.asarray(values, dtype)
        below = np.nextafter(nearest, dtype.type(-np.inf))
    return np.where(nearest > values, below, nearest)
