"""Loops that move values about, and compute none."""

from __future__ import annotations

from functools import cache

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, I8, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.transpose import features_at_once, transposed
from skdist_kernels.cpu.sinks.base import Sink, condensed_start
from skdist_kernels.lazy import bounded_cache

_TRANSPOSED_COLUMNS = 128
"""So many columns are transposed at a time, so that the rows they become stay in the cache."""
_WORD_BITS = 32


@bounded_cache
def feed_loop(sink: Sink, dtype: np.dtype) -> Kernel:
    """Return a kernel of ``(block, *sink_arguments)`` that hands a sink some stored values.

    The block has shape (items, rows, columns).
    """

    def write(code: Code, block: Array, *arguments: Array | Value) -> None:
        n_items, n_rows, n_columns = block.shape
        with code.loop(0, n_items) as item:
            bound_sink = sink.bind(code, item, arguments)
            with code.loop(0, n_rows) as i:
                bound_sink.take_row(i, block.item(item).row(i), n_columns)

    return build_kernel(write, [ArrayType(dtype, 3), *sink.types(dtype)], "feed", sink.digest)


@cache
def scatter_loop(dtype: np.dtype, index_dtype: np.dtype) -> Kernel:
    """Return a kernel of ``(pairs, found, cursors, values, indices)`` that fills a graph's rows.

    The first two are the lists of a ``Within`` sink, and ``cursors`` has each row's next place.
    """

    def write(
        code: Code, pairs: Array, found: Array, cursors: Array, values: Array, indices: Array
    ) -> None:
        with code.loop(0, found.shape[0]) as entry:
            row = pairs.row(entry)[0]
            column = pairs.row(entry)[1]
            place = cursors.data[row]
            cursors.data[row] = place + 1
            # A function of two rows may find more the second time that it is asked.
            with code.when(place < values.shape[0]):
                values.data[place] = found.data[entry]
                indices.data[place] = column.cast(indices.data.element)

    pairs = ArrayType(np.int64, 2)
    values = ArrayType(dtype, 1)
    cursors = ArrayType(np.int64, 1)
    types = [pairs, values, cursors, values, ArrayType(index_dtype, 1)]
    return build_kernel(write, types, "scatter")


def _copy_transposed(source: Array, target: Array, top: Value, height: int, left: Value) -> None:
    """Copy (i, j) to (j, i), for ``height`` rows and the columns that fill a segment."""
    rows = [source.row(top + row) for row in range(height)]
    for column, vector in enumerate(transposed(rows, left)):
        target.row(left + column)[top] = vector


@cache
def mirror_loop(dtype: np.dtype) -> Kernel:
    """Return a kernel of ``(out, top, bottom, left, right)`` that mirrors a block of each item.

    It copies (i, j) to (j, i) where j > i, in squares whose side is a cache line.
    """
    side = CACHE_LINE // dtype.itemsize

    def write(code: Code, out: Array, top: Value, bottom: Value, left: Value, right: Value) -> None:
        at_once = features_at_once(out.data)
        with code.loop(0, out.shape[0]) as item, code.loop(left, right, side) as first_column:
            matrix = out.item(item)
            column_stop = (first_column + side).at_most(right)
            with code.loop(top, bottom.at_most(column_stop), side) as first_row:
                row_stop = (first_row + side).at_most(bottom)
                is_above_diagonal = first_row + side <= bottom.at_most(first_column)
                is_whole = is_above_diagonal & (first_column + side <= right)
                with code.branch(is_whole, likely=True) as (then, otherwise):
                    with then, code.loop(first_column, column_stop, at_once) as j:
                        _copy_transposed(matrix, matrix, first_row, side, j)
                    with (
                        otherwise,
                        code.loop(first_column, column_stop) as j,
                        code.loop(first_row, row_stop.at_most(j)) as i,
                    ):
                        matrix.row(j)[i] = matrix.row(i)[j]

    return build_kernel(write, [ArrayType(dtype, 3), INTEGER, INTEGER, INTEGER, INTEGER], "mirror")


@cache
def transpose_loop(dtype: np.dtype) -> Kernel:
    """Return a kernel of ``(source, out)`` that copies (item, i, j) to (item, j, i)."""

    def write(code: Code, source: Array, out: Array) -> None:
        side = features_at_once(out.data)
        _, n, m = source.shape
        with (
            code.loop(0, out.shape[0]) as item,
            code.loop(0, m, _TRANSPOSED_COLUMNS) as left,
            code.loop(0, n, side) as start,
        ):
            rows = source.item(item)
            target = out.item(item)
            right = (left + _TRANSPOSED_COLUMNS).at_most(m)
            top = start.at_most(n - side).at_least(0)  # The last rows overlap those before them.
            first_single = (n < side).select(left, right & -side)
            with code.loop(left, first_single, side) as j:
                _copy_transposed(rows, target, top, side, j)
            with code.loop(top, (top + side).at_most(n)) as i, code.loop(first_single, right) as j:
                target.row(j)[i] = rows.row(i)[j]

    block = ArrayType(dtype, 3)
    return build_kernel(write, [block, block], "transpose")


@cache
def bits_loop() -> Kernel:
    """Return a kernel of ``(truths, words)`` that does ``np.packbits`` of each row of bytes.

    The last word of a row is padded with zeros.
    """
    # NumPy puts the first of eight truths into the highest bit of their byte.
    highest_first = [lane ^ 7 for lane in range(_WORD_BITS)]

    def word_at(source: Pointer) -> Value:
        return source.load(0, _WORD_BITS).shuffle(highest_first).ne(0).as_flags()

    def write(code: Code, truths: Array, words: Array) -> None:
        n_items, n_rows, width = truths.shape
        n_whole = width & -_WORD_BITS
        last_truths = code.stack(I8, _WORD_BITS)
        last_truths[0] = code.constant(0, I8, _WORD_BITS)
        with code.loop(0, n_items) as item, code.loop(0, n_rows) as i:
            row = truths.item(item).row(i)
            target = words.item(item).row(i)
            with code.loop(0, n_whole, _WORD_BITS) as first:
                target[first // _WORD_BITS] = word_at(row + first)
            with code.when(n_whole < width):
                last_truths.copy_from(row + n_whole, width - n_whole)
                target[n_whole // _WORD_BITS] = word_at(last_truths)

    return build_kernel(write, [ArrayType(np.uint8, 3), ArrayType(np.int32, 3)], "bits")


@cache
def unfold_loop(source_dtype: np.dtype, dtype: np.dtype) -> Kernel:
    """Return a kernel of ``(condensed, n, row0, column0, out)`` that copies a block of a triangle.

    ``condensed`` has shape (items, pairs) and any strides. Entries with j <= i are left alone.
    """
    n_lanes = CACHE_LINE // dtype.itemsize

    def write(
        code: Code, condensed: Array, n: Value, row0: Value, column0: Value, out: Array
    ) -> None:
        n_items, n_rows, n_columns = out.shape
        are_adjacent = condensed.strides[1].eq(source_dtype.itemsize)
        with code.loop(0, n_items) as item, code.loop(0, n_rows) as i:
            source = condensed.item(item)
            target = out.item(item).row(i)
            offset = condensed_start(row0 + i, n) + column0

            def copy(start: Value, stop: Value, width: int) -> None:
                with code.loop(start, stop, width) as j:
                    target[j] = source.row(offset + j).load(0, width).cast(target.element)

            first = (row0 + i + 1 - column0).at_least(0)
            n_in_vectors = are_adjacent.select((n_columns - first).at_least(0) & -n_lanes, 0)
            copy(first, first + n_in_vectors, n_lanes)
            copy(first + n_in_vectors, n_columns, 1)

    condensed = ArrayType(source_dtype, 2, strided=True)
    types = [condensed, INTEGER, INTEGER, INTEGER, ArrayType(dtype, 3)]
    return build_kernel(write, types, "unfold")
