"""Loops over distances that are already computed."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from skdist_kernels.cpu.compile import INTEGER, Kernel, array, build_kernel
from skdist_kernels.cpu.ir import CACHE_LINE, Array, Code, Value
from skdist_kernels.cpu.sinks import Sink, replace_top
from skdist_kernels.cpu.transpose import features_at_once, transposed


@cache
def feed_loop(sink_type: type[Sink], dtype: np.dtype) -> Kernel:
    """A kernel of ``(block, *sink)`` that hands a sink a block of shape (items, rows, columns)."""

    def write(code: Code, block: Array, *arguments: Any) -> None:
        with code.loop(0, block.shape[0]) as item:
            sink = sink_type(code, item, *arguments)
            with (
                code.loop(0, block.shape[1]) as i,
                code.loop(sink.first_column(i), block.shape[2]) as j,
            ):
                sink.take(i, j, block.item(item).row(i)[j])

    arguments = [array(dtype, 3), *sink_type.arguments(dtype)]
    return build_kernel(write, arguments, "feed", sink_type.__name__)


@cache
def heap_sort_loop(dtype: np.dtype) -> Kernel:
    """A kernel of ``(distances, indices)`` that sorts the heaps of a ``Nearest`` sink in place."""

    def write(code: Code, all_distances: Array, all_indices: Array) -> None:
        n_rows, k = all_distances.shape
        with code.loop(0, n_rows) as i, code.loop(1, k) as done:
            distances, indices, last = all_distances.row(i), all_indices.row(i), k - done
            moved = distances[last], indices[last]
            distances[last], indices[last] = distances[0], indices[0]
            replace_top(distances, indices, last, moved)

    return build_kernel(write, [array(dtype, 2), array(np.int64, 2)], "heap sort")


@cache
def mirror_loop(dtype: np.dtype) -> Kernel:
    """A kernel of ``(out, top, bottom, left, right)`` that copies (i, j) to (j, i) where j > i."""
    height = CACHE_LINE // dtype.itemsize

    def write(code: Code, out: Array, top: Value, bottom: Value, left: Value, right: Value) -> None:
        at_once = features_at_once(out.data)
        with code.loop(0, out.shape[0]) as item, code.loop(left, right, height) as j0:
            matrix, j1 = out.item(item), (j0 + height).at_most(right)
            with code.loop(top, bottom.at_most(j1), height) as i0:
                i1 = (i0 + height).at_most(bottom)
                whole = (i0 + height <= bottom.at_most(j0)) & (j0 + height <= right)
                with code.branch(whole, likely=True) as (then, otherwise):
                    with then, code.loop(j0, j1, at_once) as j:
                        rows = [matrix.row(i0 + row) for row in range(height)]
                        for index, vector in enumerate(transposed(rows, j)):
                            matrix.row(j + index)[i0] = vector
                    with otherwise, code.loop(j0, j1) as j, code.loop(i0, i1.at_most(j)) as i:
                        matrix.row(j)[i] = matrix.row(i)[j]

    return build_kernel(write, [array(dtype, 3), *[INTEGER] * 4], "mirror")
