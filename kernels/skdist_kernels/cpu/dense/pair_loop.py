"""The loop that takes a few pairs at a time. It packs nothing, so it suits tiny and thin blocks.

It walks *lines* of pairs: the rows of a wide block, the columns of a tall one, or the diagonal.
"""

from __future__ import annotations

from typing import NamedTuple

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
"""The pairs that are computed at once. Their sums hide each other's latency."""
_MAX_GROUPED_TERM = 4
"""A term of more instructions hides its own latency, so its pairs go singly."""
_CACHED_BYTES = 2**18
"""The rows of the long side that all lines pass over, while they stay in the second-level cache."""
_MAX_TERMS_WITH_GIL = 2**16
"""A shorter call keeps the GIL, since releasing it would be a noticeable part of its time."""


class _Walk(NamedTuple):
    """The places that a line visits in one array: the first, and the bytes to the next."""

    first: Pointer
    step: Value

    def group(self, index: Value, member_starts: list[Value]) -> Group:
        """Return the place of each member, ``index`` steps after its own start."""
        return [self.first.advance((index + start) * self.step) for start in member_starts]


def row_dtype(formula: Formula, dtype: np.dtype) -> np.dtype:
    """Return the dtype of the rows that ``formula`` reads to give a result in ``dtype``."""
    return np.dtype(np.int32) if formula.reads_words else dtype


def group_size(formula: Formula) -> int:
    """Return how many pairs of this formula are best computed at once."""
    return _GROUP if formula.contraction.term_cost <= _MAX_GROUPED_TERM else 1


def _write_group(
    formula: Formula, param_buffer: Pointer, n_features: Value, x: Group, y: Group, out: Group
) -> None:
    """Compute a group of pairs together, and then singly those that fail the first guard."""
    code = param_buffer.code
    parameters = formula.parameters
    if len(out) == 1:
        out[0][0] = pair_value(formula, parameters, param_buffer, n_features, x[0], y[0])
        return
    pairs = AlongRows.of(parameters, param_buffer, n_features, x=x, y=y)
    pairs.reduce(formula.first_pass_roots)
    values = pairs.evaluate(formula.value)
    for member, target in enumerate(out):
        target[0] = values.shuffle([member])
    if not formula.guards:
        return

    is_inaccurate = ~pairs.evaluate(formula.guards[0])
    recompute = outlined_pair_value(formula, parameters, code)
    with code.when(is_inaccurate.any(), likely=False):
        for member, target in enumerate(out):
            with code.when(is_inaccurate.shuffle([member])):
                target[0] = recompute(param_buffer, n_features, x[member], y[member])


def _write_line(
    formula: Formula,
    param_buffer: Pointer,
    n_features: Value,
    n_pairs: Value,
    x: _Walk,
    y: _Walk,
    out: _Walk,
) -> None:
    """Compute the pairs of a line, a group at a time."""
    n_members = group_size(formula)
    # Each member walks a part of its own, as prefetchers follow that best. Parts may overlap.
    part_length = (n_pairs + (n_members - 1)).at_least(0) // n_members
    last_start = n_pairs - part_length
    starts = [(part_length * member).at_most(last_start) for member in range(n_members)]
    with param_buffer.code.loop(0, part_length) as index:
        x_rows = x.group(index, starts)
        y_rows = y.group(index, starts)
        _write_group(formula, param_buffer, n_features, x_rows, y_rows, out.group(index, starts))


@bounded_cache
def pair_loop(formula: Formula, dtype: np.dtype) -> Kernel:
    """Return a kernel of ``(x, y, param_buffer, paired, *StoreArguments)``.

    The blocks have shape (items, rows, features). If ``paired`` is 1, row i meets row i alone, and
    the result is one column.
    """

    def write(
        code: Code, x: Array, y: Array, param_buffer: Array, paired: Value, *rest: Array | Value
    ) -> None:
        store = StoreArguments._make(rest)
        is_paired = paired.ne(0)
        n = x.shape[1]
        m = is_paired.select(1, y.shape[1])
        n_features = x.shape[2]

        # A line is a column of a tall block, and otherwise a row.
        is_tall = (n > m) & store.layout.eq(Layout.FULL)
        n_lines = is_tall.select(m, n)
        line_length = is_tall.select(n, m)
        x_step = is_tall.select(x.strides[1], 0)
        y_step = (is_tall & ~is_paired).select(0, y.strides[1])
        out_step = is_tall.select(store.out.strides[1], dtype.itemsize)

        # All lines pass over one stretch of the long side while it is in the cache.
        n_cached_values = code.constant(_CACHED_BYTES // size_of(x.data.element))
        stretch = (n_cached_values // n_features.at_least(1) + _GROUP) & -_GROUP
        n_items = x.shape[0].at_least(y.shape[0])
        is_long = n_items * n * m * n_features > _MAX_TERMS_WITH_GIL
        with code.without_gil(is_long), code.loop(0, n_items) as item:
            sink = STORE.bind(code, item, store)
            x_rows = x.item(item)
            y_rows = y.item(item)
            own_params = param_buffer.item(item).data
            with code.loop(0, line_length, stretch) as start, code.loop(0, n_lines) as line:
                first = start.at_least(sink.first_column(line))
                i = is_tall.select(first, line)
                j = is_tall.select(line, first)
                _write_line(
                    formula,
                    own_params,
                    n_features,
                    n_pairs=(start + stretch).at_most(line_length) - first,
                    x=_Walk(x_rows.row(i), x_step),
                    y=_Walk(y_rows.row(is_paired.select(i, j)), y_step),
                    out=_Walk(sink.row(i) + j, out_step),
                )

    rows = ArrayType(row_dtype(formula, dtype), 3)
    types = [rows, rows, ArrayType(dtype, 2), INTEGER, *STORE.types(dtype)]
    return build_kernel(write, types, "pairs", formula.digest, holds_gil=True)
