"""The loop that takes a few pairs at a time. It packs nothing, so it suits tiny and thin blocks.

It walks *lines* of pairs: the rows of a wide block, the columns of a tall one, or the diagonal.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist_kernels.cpu.dense.along_rows import AlongRows, Group, outlined_pair_value, pair_value
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import Array, Code, Pointer, Value, size_of
from skdist_kernels.cpu.sinks.base import STORE, StoreArguments
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import bounded_cache

_GROUP = 4
"""Pairs at once. Their sums hide each other's latency, and they share one epilogue."""
_MAX_GROUPED_TERM = 4  # A longer term hides its own latency.
_CACHED_BYTES = 2**18
_MAX_TERMS_WITH_GIL = 2**16  # Releasing the GIL is a noticeable part of a shorter call.


def row_dtype(formula: Formula, dtype: np.dtype) -> np.dtype:
    """The dtype of the rows that ``formula`` reads to give a result in ``dtype``."""
    return np.dtype(np.int32) if formula.reads_words else dtype


def group_size(formula: Formula) -> int:
    return _GROUP if formula.contraction.term_cost <= _MAX_GROUPED_TERM else 1


def _write_group(
    formula: Formula, param_buffer: Pointer, width: Value, x: Group, y: Group, out: Group
) -> None:
    code, parameters = param_buffer.code, formula.parameters
    if len(out) == 1:
        out[0][0] = pair_value(formula, parameters, param_buffer, width, *x, *y)
        return
    pairs = AlongRows.of(parameters, param_buffer, width, x=x, y=y)
    pairs.reduce([formula.value, *formula.guards[:1]])
    values = pairs.evaluate(formula.value)
    for member, target in enumerate(out):
        target[0] = values.shuffle([member])
    if formula.guards:
        inaccurate = ~pairs.evaluate(formula.guards[0])
        recompute = outlined_pair_value(formula, parameters, code)
        with code.when(inaccurate.any(), likely=False):
            for member, target in enumerate(out):
                with code.when(inaccurate.shuffle([member])):
                    target[0] = recompute(param_buffer, width, x[member], y[member])


def _write_line(
    formula: Formula,
    param_buffer: Pointer,
    width: Value,
    count: Value,
    *walks: tuple[Pointer, Value],
) -> None:
    """``walks`` has the first place, and the bytes to the next, of x, y and the result."""
    code, size = param_buffer.code, group_size(formula)
    # Each member walks a part of its own, as prefetchers follow that best. Parts may overlap.
    part = (count + (size - 1)).at_least(0) // size
    starts = [(part * member).at_most(count - part) for member in range(size)]
    with code.loop(0, part) as index:
        groups = ([first.advance((index + k) * step) for k in starts] for first, step in walks)
        _write_group(formula, param_buffer, width, *groups)


@bounded_cache
def pair_loop(formula: Formula, dtype: np.dtype) -> Kernel:
    """A kernel of ``(x, y, param_buffer, paired, *StoreArguments)`` for (items, rows, features).

    With ``paired``, row i meets row i alone, and the result is one column.
    """

    def write(
        code: Code, x: Array, y: Array, param_buffer: Array, paired: Value, *arguments: Any
    ) -> None:
        store = StoreArguments(*arguments)
        n, m, width = x.shape[1], paired.eq(0).select(y.shape[1], 1), x.shape[2]
        is_tall = (n > m) & store.layout.eq(Layout.FULL)
        n_lines, length = is_tall.select(m, n), is_tall.select(n, m)
        x_step = is_tall.select(x.strides[1], 0)
        y_step = (is_tall & paired.eq(0)).select(0, y.strides[1])
        out_step = is_tall.select(store.out.strides[1], dtype.itemsize)
        # All lines pass over one stretch of the long side while it is in the cache.
        n_cached = code.constant(_CACHED_BYTES // size_of(x.data.element)) // width.at_least(1)
        stretch = (n_cached + _GROUP) & -_GROUP
        n_items = x.shape[0].at_least(y.shape[0])
        is_long = n_items * n * m * width > _MAX_TERMS_WITH_GIL
        with code.without_gil(is_long), code.loop(0, n_items) as item:
            sink = STORE.bind(code, item, store)
            left, right, values = x.item(item), y.item(item), param_buffer.item(item).data
            with code.loop(0, length, stretch) as start, code.loop(0, n_lines) as line:
                first = start.at_least(sink.first_column(line))
                i, j = is_tall.select(first, line), is_tall.select(line, first)
                count = (start + stretch).at_most(length) - first
                walks = (left.row(i), x_step), (right.row(j + paired * i), y_step)
                _write_line(formula, values, width, count, *walks, (sink.row(i) + j, out_step))

    rows = ArrayType(row_dtype(formula, dtype), 3)
    arguments = [rows, rows, ArrayType(dtype, 2), INTEGER, *STORE.types(dtype)]
    return build_kernel(write, arguments, "pairs", formula.digest, holds_gil=True)
