"""The loop that takes one pair at a time. It packs nothing, so it suits tiny and thin blocks."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from skdist_kernels.cpu.along_rows import pair_value
from skdist_kernels.cpu.compile import INTEGER, Kernel, array, build_kernel
from skdist_kernels.cpu.ir import Array, Code, Value
from skdist_kernels.cpu.sinks import Store
from skdist_kernels.formula import Formula


def row_dtype(formula: Formula, dtype: np.dtype) -> np.dtype:
    """The dtype of the rows that ``formula`` reads to give a result in ``dtype``."""
    return np.dtype(np.int32) if formula.reads_words else dtype


@cache
def pair_loop(formula: Formula, dtype: np.dtype) -> Kernel:
    """A kernel of ``(x, y, table, paired, *store)``, for blocks of shape (items, rows, features).

    With ``paired``, row i meets row i alone, and the result is one column.
    """

    def write(code: Code, x: Array, y: Array, table: Array, paired: Value, *store: Any) -> None:
        with code.loop(0, x.shape[0].at_least(y.shape[0])) as item:
            sink = Store(code, item, *store)
            left, right, values = x.item(item), y.item(item), table.item(item).data
            n_columns = paired.eq(0).select(y.shape[1], 1)
            with code.loop(0, x.shape[1]) as i, code.loop(sink.first_column(i), n_columns) as j:
                rows = left.row(i), right.row(j + paired * i)
                sink.take(i, j, pair_value(formula, formula.parameters, values, x.shape[2], *rows))

    rows = array(row_dtype(formula, dtype), 3)
    arguments = [rows, rows, array(dtype, 2), INTEGER, *Store.arguments(dtype)]
    return build_kernel(write, arguments, "pairs", formula.digest)
