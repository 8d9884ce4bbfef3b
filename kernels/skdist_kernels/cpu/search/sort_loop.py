"""The loop that sorts each row of a graph by distance, and then by index.

A row is distributed into as many buckets, of equal width, as it has entries. That leaves most
entries a step or two from their place, and an insertion sort finishes the row. A crowded bucket,
or a very long row, is heap-sorted.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.ir import I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.search.neighbor_lists import NeighborList

_MAX_BUCKETED = 2**14
"""A longer row is heap-sorted in place, which bounds the scratch memory."""
_MAX_BUCKET = 128
"""A fuller bucket is heap-sorted first, since an insertion sort would take quadratic time."""
_LEADING_ENDS = 2
"""Bucket b is counted at ``ends[b + 2]``, so that one array serves for counts, starts and ends."""


def _heap_sort(code: Code, distances: Pointer, indices: Pointer, size: Value) -> None:
    heap = NeighborList(distances, indices)
    with code.loop(0, size // 2) as n_done:
        root = size // 2 - 1 - n_done
        heap.sift_down(size, heap[root], root)
    with code.loop(1, size) as n_done:
        last = size - n_done
        displaced = heap[last]
        heap[last] = heap[0]
        heap.sift_down(last, displaced)


def _distribute(row: NeighborList, size: Value, bucketed: NeighborList, ends: Pointer) -> None:
    """Copy a row to ``bucketed``, bucket by bucket. ``ends`` gets a 0, then each bucket's end."""
    code = size.code
    real = row.distances.element
    lowest = code.variable(code.constant(math.inf, real))
    highest = code.variable(code.constant(-math.inf, real))
    ends[0] = code.constant(0, I64, _LEADING_ENDS)
    with code.loop(0, size) as place:
        distance = row.distances[place]
        ends[place + _LEADING_ENDS] = 0
        lowest.value = (distance < lowest.value).select(distance, lowest.value)
        highest.value = (distance > highest.value).select(distance, highest.value)
    last_bucket = (size - 1).cast(real)
    scale = last_bucket / (highest.value - lowest.value)

    def bucket_of(place: Value) -> Value:
        # NaN goes into the last bucket. Where the range is empty or infinite, the product is NaN
        # only from some distance upwards, so the buckets stay in order.
        bucket = (row.distances[place] - lowest.value) * scale
        return (bucket < last_bucket).select(bucket, last_bucket).cast(I64)

    with code.loop(0, size) as place:
        count = ends + (bucket_of(place) + _LEADING_ENDS)
        count[0] = count[0] + 1
    # After these sums, ends[b + 1] is the start of bucket b. Filling moves it on to the end.
    with code.loop(_LEADING_ENDS, size + 1) as bucket:
        ends[bucket] = ends[bucket] + ends[bucket - 1]
    with code.loop(0, size) as place:
        cursor = ends + (bucket_of(place) + 1)
        target = cursor[0]
        bucketed[target] = row[place]
        cursor[0] = target + 1


def _write(
    code: Code,
    distances: Array,
    indices: Array,
    starts: Array,
    spare_distances: Array,
    spare_indices: Array,
    bucket_ends: Array,
) -> None:
    graph = NeighborList(distances.data, indices.data)
    bucketed = NeighborList(spare_distances.data, spare_indices.data)
    ends = bucket_ends.data
    heap_sort = code.function(_heap_sort)
    with code.loop(0, starts.shape[0] - 1) as i:
        row = graph.starting_at(starts.data[i])
        size = starts.data[i + 1] - starts.data[i]
        with code.branch(size > _MAX_BUCKETED) as (is_long, is_short):
            with is_long:
                heap_sort(row.distances, row.indices, size)
            with is_short:
                _distribute(row, size, bucketed, ends)
                with code.loop(0, size) as bucket:
                    count = ends[bucket + 1] - ends[bucket]
                    with code.when(count > _MAX_BUCKET, likely=False):
                        crowded = bucketed.starting_at(ends[bucket])
                        heap_sort(crowded.distances, crowded.indices, count)
                with code.loop(0, size) as place:
                    row.insert(place, bucketed[place])


@cache
def sort_loop(
    dtype: np.dtype, index_dtype: np.dtype
) -> Callable[[np.ndarray, np.ndarray, np.ndarray], int]:
    """A function of ``(distances, indices, starts)`` that sorts each row of a graph in place."""
    graph_types = [ArrayType(dtype, 1), ArrayType(index_dtype, 1), ArrayType(np.int64, 1)]
    scratch_types = graph_types
    kernel = build_kernel(_write, graph_types + scratch_types, "sort")

    def sort(distances: np.ndarray, indices: np.ndarray, starts: np.ndarray) -> int:
        room = min(len(distances), _MAX_BUCKETED) + _LEADING_ENDS
        spare_distances = np.empty(room, dtype)
        spare_indices = np.empty(room, index_dtype)
        bucket_ends = np.empty(room, np.int64)
        return kernel((distances, indices, starts, spare_distances, spare_indices, bucket_ends))

    return sort
