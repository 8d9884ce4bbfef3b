"""Comparisons of host arrays, and scans that stop at the first difference or non-finite value."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from skdist._costs import costs
from skdist._utils.options import BFLOAT16_BITS
from skdist._utils.threads import Progress, count_threads, run_tasks
from skdist_kernels.cpu.dense.row_loop import finite_loop
from skdist_kernels.cpu.equality import Comparison, first_look_loop, strided_loop
from skdist_kernels.cpu.llvm.compile import Kernel
from skdist_kernels.cpu.llvm.stored import Number

_BUFFER_SIZE = 2048
"""The number of entries that NumPy compares at a time, for the dtypes that no kernel reads."""
_NATIVE_BFLOAT16 = Number(kind="E", size=2)


class _Axis(NamedTuple):
    """An axis of two arrays of one shape, with its stride in each."""

    size: int
    a_stride: int
    b_stride: int


def _is_found(
    look: Callable[[int, int], object], size: int, entry_bytes: int, n_jobs: int | None
) -> bool:
    """Say whether ``look(start, stop)`` is true for any chunk of ``size`` entries.

    The calling thread looks at the first chunk alone. Threads then share the others, and take no
    more once there has been a find.
    """
    table = costs().blocks
    step = table.scan_chunk_bytes // entry_bytes
    if look(0, min(step, size)):
        return True
    if size <= step:
        return False
    is_found = False

    def work(start: int, progress: Progress) -> None:
        nonlocal is_found
        if look(start, min(start + step, size)):
            is_found = True

    n_threads = size * entry_bytes // table.scan_thread_bytes + 1
    if n_threads > 1:
        n_threads = min(n_threads, count_threads(n_jobs))
    starts = itertools.takewhile(lambda start: not is_found, range(step, size, step))
    run_tasks(work, starts, n_threads)
    return is_found


def all_finite(values: np.ndarray, n_jobs: int | None) -> bool:
    """Say whether a contiguous 1-D array of float32 or float64 has no NaN and no infinity."""
    are_finite = finite_loop(values.dtype)
    nothing = values[:0]  # The kernel checks two arrays.

    def has_non_finite(start: int, stop: int) -> bool:
        return not are_finite((values[start:stop], nothing))

    return not _is_found(has_non_finite, len(values), values.itemsize, n_jobs)


@cache
def _stored_as(dtype: np.dtype) -> Number | None:
    """Describe a dtype to the kernels, or return None if they cannot read it."""
    is_swapped = not dtype.isnative
    if dtype == BFLOAT16_BITS or dtype.name == "bfloat16":
        return Number(kind="E", size=2, swapped=is_swapped)
    is_long_double = dtype.char in "gG"
    if dtype.kind not in "biufc" or is_long_double:
        return None
    return Number(kind=dtype.kind, size=dtype.itemsize, swapped=is_swapped)


@cache
def _comparison(a: np.dtype, b: np.dtype, equal_nan: bool) -> Comparison | None:
    a_number = _stored_as(a)
    b_number = _stored_as(b)
    if a_number is None or b_number is None:
        return None
    return Comparison(a_number, b_number, equal_nan)


@cache
def first_look(a: np.dtype, b: np.dtype, ndim: int, equal_nan: bool) -> Kernel | None:
    """Return the kernel that decides most comparisons, if it takes these dtypes as they are."""
    comparison = _comparison(a, b, equal_nan)
    if comparison is None or comparison.a.storage != a or comparison.b.storage != b:
        return None
    return first_look_loop(comparison, ndim)


def _merged_axes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return as few axes as both arrays allow, the fastest first, with an ``_Axis`` in each row."""
    axes = [_Axis(*fields) for fields in zip(a.shape, a.strides, b.strides)]
    axes = [axis for axis in axes if axis.size > 1]
    if not axes:
        return np.array([_Axis(size=1, a_stride=0, b_stride=0)], np.int64)
    axes.sort(key=lambda axis: abs(axis.a_stride) + abs(axis.b_stride))

    merged = axes[:1]
    for axis in axes[1:]:
        inner = merged[-1]
        continues_in_a = axis.a_stride == inner.size * inner.a_stride
        continues_in_b = axis.b_stride == inner.size * inner.b_stride
        if continues_in_a and continues_in_b:
            merged[-1] = inner._replace(size=inner.size * axis.size)
        else:
            merged.append(axis)
    return np.array(merged, np.int64)


def _first_entry(array: np.ndarray, number: Number) -> np.ndarray:
    """Return a 1-D view of an array's first entry, which gives a kernel its address."""
    return array[(0,) * array.ndim + (None,)].view(number.storage)


def _are_equal_by_numpy(a: np.ndarray, b: np.ndarray, equal_nan: bool) -> bool:
    chunks = np.nditer([a, b], ["buffered", "external_loop", "refs_ok"], buffersize=_BUFFER_SIZE)
    for chunk_pair in chunks:
        left, right = map(widened, chunk_pair)
        is_same = left == right
        if equal_nan:
            is_same |= (left != left) & (right != right)
        if not is_same.all():
            return False
    return True


def are_equal(a: np.ndarray, b: np.ndarray, equal_nan: bool, n_jobs: int | None = None) -> bool:
    """Say whether two arrays of one shape hold the same values, whatever their dtypes."""
    if a.size == 0:
        return True
    comparison = _comparison(a.dtype, b.dtype, equal_nan)
    if comparison is None:
        return _are_equal_by_numpy(a, b, equal_nan)
    kernel = strided_loop(comparison)
    a_start = _first_entry(a, comparison.a)
    b_start = _first_entry(b, comparison.b)
    axes = _merged_axes(a, b)

    def differ(start: int, stop: int) -> int:
        return kernel((a_start, b_start, axes, start, stop))

    return not _is_found(differ, a.size, a.itemsize + b.itemsize, n_jobs)


def widened(array: np.ndarray) -> np.ndarray:
    """Return bfloat16 as float32, which NumPy can compute with, and any other array as it is."""
    if _stored_as(array.dtype) != _NATIVE_BFLOAT16:
        return array
    # A bfloat16 is the upper half of a float32.
    wide = array.view(np.uint16).astype(np.uint32, order="C")
    wide <<= 16
    return wide.view(np.float32)


def rounded_down(values: np.ndarray | np.number | float, dtype: np.dtype) -> np.ndarray:
    """Return, for each value, the largest number of that dtype which NumPy would call <= it."""
    if type(values) is float and dtype == np.float64:
        return np.array(values)  # The rest would take a fifth of a lone query's time.
    with np.errstate(over="ignore", under="ignore"):
        nearest = np.asarray(values, dtype)
        below = np.nextafter(nearest, dtype.type(-np.inf))
    return np.where(nearest > values, below, nearest)
