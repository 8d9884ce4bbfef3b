"""Rows rounded to small integers, and the instructions that compare them.

A code is a row of integers from -``edge`` to ``edge``, packed into 32-bit words. The distance of
two codes is exact, and takes one sum over their words::

    squared euclidean   Σx² + Σy² − 2 Σ x·y
    cityblock           Σx  + Σy  − 2 Σ min(x, y)

The sums over one row are its *bias*, which stands before its words.
"""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, F64, I16, I32, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.small_integers import (
    CodeType,
    add_adjacent_lanes,
    byte_dot,
    wide_products,
)
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.cpu.llvm.transpose import features_at_once, transposed

_AT_ONCE, _TRANSPOSED_ROWS = 16, 8
_AHEAD = 6  # The CPU cannot foresee a shuffled order, so rows are fetched this far ahead.


@cache
def panel_lanes() -> int:
    """The references in a panel, which is two vectors wide."""
    dot = byte_dot()
    return max(current_target().vector_bytes // 2, dot.lanes if dot else 0)


def _interleave(rows: list[Pointer], n_words: Value, panel: Pointer) -> None:
    """Copy the rows into an array [word, row]."""
    code, at_once = panel.code, features_at_once(panel)
    n_whole = n_words & -at_once if len(rows) > 1 else 0
    with code.loop(0, n_whole, at_once) as word:
        for first in range(0, len(rows), _TRANSPOSED_ROWS):
            for index, vector in enumerate(
                transposed(rows[first : first + _TRANSPOSED_ROWS], word)
            ):
                panel[(word + index) * len(rows) + first] = vector
    with code.loop(n_whole, n_words) as word:
        for lane, row in enumerate(rows):
            panel[word * len(rows) + lane] = row[word]


@cache
def encode_loop(kind: CodeType, dtype: np.dtype, for_queries: bool) -> Kernel:
    """A kernel of ``(rows, grid, starts, step, order, panels, errors, scratch)``.

    ``grid`` holds a zoom, the edge and a centre: a row becomes (row - centre) * zoom, clipped to
    the edge and rounded. ``panels`` has shape (pieces * panels, 1 + words, lanes). Place i of a
    piece takes row ``starts[piece] + order[i] * step``, if there is one. ``errors`` gets the
    norm of what the rounding changed for each place, or for references one largest such norm.
    ``scratch`` has a row for each lane, which must hold its words and a vector more.
    """

    offset = 0 if for_queries and kind.p == 2 else kind.offset

    def write_row(
        row: Pointer, next_row: Pointer, width: Value, grid: Pointer, words: Pointer
    ) -> Any:
        """Give the row's bias, its sum, and its rounding error to the power p."""
        code, zoom, edge = row.code, grid[0], grid[1]
        sums, squares = (code.variable(code.constant(0, I32, _AT_ONCE // 2)) for _ in range(2))
        errors = code.variable(code.constant(0, row.element, _AT_ONCE))

        def encode(first: Value, values: Value, centre: Value) -> None:
            for ahead in range(0, _AT_ONCE, CACHE_LINE // dtype.itemsize):
                (next_row + (first + ahead)).prefetch()
            scaled = (values - centre) * zoom
            # NaN lands on an edge. Its distances sort last, so they count only under no bound.
            scaled = (scaled > -edge).select(scaled, -edge).at_most(edge)
            rounded = scaled.intrinsic("rint")
            error, whole = scaled - rounded, rounded.cast(I32).cast(I16)
            errors.value = (
                errors.value + abs(error) if kind.p == 1 else error.fma(error, errors.value)
            )
            sums.value = sums.value + add_adjacent_lanes(wide_products(whole, whole.like(1)))
            squares.value = squares.value + add_adjacent_lanes(wide_products(whole, whole))
            words.view(kind.element)[first] = (whole + offset).cast(kind.element)

        sources, rest = (row, grid + 2), width & -_AT_ONCE
        with code.loop(0, rest, _AT_ONCE) as first:
            encode(first, *(at.load(first, _AT_ONCE) for at in sources))
        with code.when(rest < width):
            encode(rest, *(at.load_first(rest, _AT_ONCE, width - rest) for at in sources))
        total = sums.value.folded(operator.add)
        bias = total if kind.p == 1 else squares.value.folded(operator.add)
        return bias, total, errors.value.folded(operator.add)

    def norm(error: Value) -> Value:
        return error.cast(F64) if kind.p == 1 else error.cast(F64).intrinsic("sqrt")

    def write(code: Code, rows: Array, grid: Array, starts: Array, step: Value, *rest: Any) -> None:
        order, panels, errors, scratch = rest
        n_words, lanes = panels.shape[1] - 1, 1 if for_queries else panel_lanes()
        n_panels, worst = (
            order.shape[0] // lanes,
            code.variable(code.constant(0, grid.data.element)),
        )
        with code.loop(0, starts.shape[0]) as piece, code.loop(0, n_panels) as panel:
            target = panels.row(piece * n_panels + panel)
            with code.loop(0, lanes) as lane:
                place = panel * lanes + lane
                places = place, (place + _AHEAD).at_most(order.shape[0] - 1)
                j, later = (starts.data[piece] + order.data[each] * step for each in places)
                row, next_row = (rows.row(each.at_most(rows.shape[0] - 1)) for each in (j, later))
                bias, total, error = write_row(
                    row, next_row, rows.shape[1], grid.data, scratch.row(lane)
                )
                if for_queries:
                    # The offset of the references adds this much to twice the sum over the words.
                    extra = total if kind.p == 2 else (n_words * (32 // kind.bits)).cast(I32)
                    target[0], errors.data[j] = bias + extra * (2 * kind.offset), norm(error)
                else:
                    target[lane], worst.value = -bias.signed_shift(1), worst.value.at_least(error)
            _interleave([scratch.row(lane) for lane in range(lanes)], n_words, target + lanes)
        if not for_queries:
            errors.data[0] = norm(worst.value)

    integers = ArrayType(np.int64, 1)
    arguments = [ArrayType(dtype, 2), ArrayType(dtype, 1), integers, INTEGER, integers]
    arguments += [ArrayType(np.int32, 3), ArrayType(np.float64, 1), ArrayType(np.int32, 2)]
    return build_kernel(write, arguments, "encode", kind, for_queries)
