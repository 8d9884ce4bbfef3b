"""Loops that move values about, and compute none."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, I8, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.transpose import features_at_once, transposed
from skdist_kernels.cpu.sinks.base import Sink, condensed_start
from skdist_kernels.lazy import bounded_cache

_TRANSPOSED_COLUMNS = 128


@bounded_cache
def feed_loop(sink: Sink, dtype: np.dtype) -> Kernel:
    """A kernel of ``(block, *sink_arguments)`` that hands a sink values (items, rows, columns)."""

    def write(code: Code, block: Array, *arguments: Any) -> None:
        with code.loop(0, block.shape[0]) as item:
            bound = sink.bind(code, item, arguments)
            with code.loop(0, block.shape[1]) as i:
                bound.take_row(i, block.item(item).row(i), block.shape[2])

    return build_kernel(write, [ArrayType(dtype, 3), *sink.types(dtype)], "feed", sink.digest)


@cache
def scatter_loop(dtype: np.dtype, index_dtype: np.dtype) -> Kernel:
    """A kernel of ``(pairs, found, cursors, values, indices)`` that appends to a graph's rows.

    The first two are the lists of a ``Within`` sink, and ``cursors`` has each row's next place.
    """

    def write(
        code: Code, pairs: Array, found: Array, cursors: Array, values: Array, indices: Array
    ) -> None:
        with code.loop(0, found.shape[0]) as entry:
            row, column = pairs.row(entry)[0], pairs.row(entry)[1]
            place = cursors.data[row]
            cursors.data[row] = place + 1
            # A function of two rows may find more the second time that it is asked.
            with code.when(place < values.shape[0]):
                values.data[place] = found.data[entry]
                indices.data[place] = column.cast(indices.data.element)

    lists = [ArrayType(np.int64, 2), ArrayType(dtype, 1), ArrayType(np.int64, 1)]
    return build_kernel(write, [*lists, ArrayType(dtype, 1), ArrayType(index_dtype, 1)], "scatter")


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

    return build_kernel(write, [ArrayType(dtype, 3), *[INTEGER] * 4], "mirror")


@cache
def transpose_loop(dtype: np.dtype) -> Kernel:
    """A kernel of ``(source, out)`` that copies (item, i, j) to (item, j, i)."""

    def write(code: Code, source: Array, out: Array) -> None:
        side, (_, n, m) = features_at_once(out.data), source.shape
        with (
            code.loop(0, out.shape[0]) as item,
            code.loop(0, m, _TRANSPOSED_COLUMNS) as left,
            code.loop(0, n, side) as top,
        ):
            rows, target = source.item(item), out.item(item)
            right = (left + _TRANSPOSED_COLUMNS).at_most(m)
            # The last rows overlap those before them.
            top, whole = top.at_most(n - side).at_least(0), (n < side).select(left, right & -side)
            with code.loop(left, whole, side) as j:
                some = [rows.row(top + row) for row in range(side)]
                for index, vector in enumerate(transposed(some, j)):
                    target.row(j + index)[top] = vector
            with code.loop(top, (top + side).at_most(n)) as i, code.loop(whole, right) as j:
                target.row(j)[i] = rows.row(i)[j]

    return build_kernel(write, [ArrayType(dtype, 3)] * 2, "transpose")


@cache
def bits_loop() -> Kernel:
    """A kernel of ``(truths, words)``: ``np.packbits`` of each row of bytes, padded with zeros."""
    highest_first = [lane ^ 7 for lane in range(32)]

    def write(code: Code, truths: Array, words: Array) -> None:
        n_items, n_rows, width = truths.shape
        whole, spare = width & -32, code.stack(I8, 32)
        spare[0] = code.constant(0, I8, 32)

        def word(source: Pointer) -> Value:
            return source.load(0, 32).shuffle(highest_first).ne(0).as_flags()

        with code.loop(0, n_items) as item, code.loop(0, n_rows) as i:
            row, target = truths.item(item).row(i), words.item(item).row(i)
            with code.loop(0, whole, 32) as first:
                target[first // 32] = word(row + first)
            with code.when(whole < width):
                spare.copy_from(row + whole, width - whole)
                target[whole // 32] = word(spare)

    return build_kernel(write, [ArrayType(np.uint8, 3), ArrayType(np.int32, 3)], "bits")


@cache
def unfold_loop(source_dtype: np.dtype, dtype: np.dtype) -> Kernel:
    """A kernel of ``(condensed, n, row0, column0, out)`` that copies a block of the triangle.

    ``condensed`` has shape (items, pairs) and any strides. Entries with j <= i are left alone.
    """

    def write(
        code: Code, condensed: Array, n: Value, row0: Value, column0: Value, out: Array
    ) -> None:
        width = CACHE_LINE // dtype.itemsize
        is_adjacent = condensed.strides[1].eq(source_dtype.itemsize)
        with code.loop(0, out.shape[0]) as item, code.loop(0, out.shape[1]) as i:
            source, target = condensed.item(item), out.item(item).row(i)
            start = condensed_start(row0 + i, n) + column0
            first, stop = (row0 + i + 1 - column0).at_least(0), out.shape[2]
            whole = first + is_adjacent.select((stop - first).at_least(0) & -width, 0)
            for begin, end, lanes in ((first, whole, width), (whole, stop, 1)):
                with code.loop(begin, end, lanes) as j:
                    target[j] = source.row(start + j).load(0, lanes).cast(target.element)

    arguments = [ArrayType(source_dtype, 2, strided=True), *[INTEGER] * 3, ArrayType(dtype, 3)]
    return build_kernel(write, arguments, "unfold")
