"""The loop that sorts each row of a graph by distance, and then by index.

A row is distributed into as many buckets, of equal width, as it has entries. That leaves most
entries a step or two from their place. A crowded bucket, or a very long row, is heap-sorted.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.ir import I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.sinks.selections import insert, sift_down

_MAX_BUCKETED, _MAX_BUCKET = 2**14, 128
Entries = tuple[Pointer, Pointer]


def _heap_sort(code: Code, values: Pointer, indices: Pointer, size: Value) -> None:
    with code.loop(0, size // 2) as done:
        root = size // 2 - 1 - done
        sift_down(values, indices, size, (values[root], indices[root]), root)
    with code.loop(1, size) as done:
        last = size - done
        moved = values[last], indices[last]
        values[last], indices[last] = values[0], indices[0]
        sift_down(values, indices, last, moved)


def _distribute(row: Entries, size: Value, bucketed: Entries, ends: Pointer) -> None:
    """Copy a row to ``bucketed``, bucket by bucket. ``ends`` gets a 0, then each bucket's end."""
    code, real = size.code, row[0].element
    low, high = (code.variable(code.constant(end, real)) for end in (math.inf, -math.inf))
    ends[0] = code.constant(0, I64, 2)
    with code.loop(0, size) as entry:
        value, ends[entry + 2] = row[0][entry], 0
        low.value = (value < low.value).select(value, low.value)
        high.value = (value > high.value).select(value, high.value)
    last = (size - 1).cast(real)
    scale = last / (high.value - low.value)

    def bucket_of(entry: Value) -> Pointer:
        # Where a range is empty or infinite, this is NaN only from some value upwards.
        place = (row[0][entry] - low.value) * scale
        return ends + (place < last).select(place, last).cast(I64)

    with code.loop(0, size) as entry:
        count = bucket_of(entry) + 2
        count[0] = count[0] + 1
    with code.loop(2, size + 1) as bucket:
        ends[bucket] = ends[bucket] + ends[bucket - 1]
    with code.loop(0, size) as entry:
        cursor = bucket_of(entry) + 1
        place = cursor[0]
        bucketed[0][place], bucketed[1][place], cursor[0] = row[0][entry], row[1][entry], place + 1


def _write(code: Code, *arguments: Array) -> None:
    values, indices, starts, *spare, ends = (each.data for each in arguments)
    heap_sort = code.function(_heap_sort)
    with code.loop(1, arguments[2].shape[0]) as stop:
        first = starts[stop - 1]
        row, size = (values + first, indices + first), starts[stop] - first
        with code.branch(size > _MAX_BUCKETED) as (is_long, is_short):
            with is_long:
                heap_sort(*row, size)
            with is_short:
                _distribute(row, size, (spare[0], spare[1]), ends)
                with code.loop(0, size) as bucket:
                    count = ends[bucket + 1] - ends[bucket]
                    with code.when(count > _MAX_BUCKET, likely=False):
                        heap_sort(*(each + ends[bucket] for each in spare), count)
                with code.loop(0, size) as entry:
                    insert(*row, entry, (spare[0][entry], spare[1][entry]))


@cache
def sort_loop(dtype: np.dtype, index_dtype: np.dtype) -> Callable[..., int]:
    """A function of ``(values, indices, starts)`` that sorts each row in place."""
    lists = [ArrayType(dtype, 1), ArrayType(index_dtype, 1), ArrayType(np.int64, 1)]
    kernel = build_kernel(_write, lists * 2, "sort")

    def sort(values: np.ndarray, indices: np.ndarray, starts: np.ndarray) -> int:
        room = min(len(values), _MAX_BUCKETED) + 2
        scratch = (np.empty(room, each) for each in (dtype, index_dtype, np.int64))
        return kernel((values, indices, starts, *scratch))

    return sort
