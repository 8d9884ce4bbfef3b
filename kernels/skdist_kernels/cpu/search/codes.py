"""The loop that rounds rows to codes, which are rows of small integers.

A code's integers run from -``max_code`` to ``max_code``, and are packed into 32-bit words. The
distance of two codes is exact, and takes one sum over their words::

    squared euclidean   Σx² + Σy² − 2 Σ x·y
    cityblock           Σx  + Σy  − 2 Σ min(x, y)

The sum over one row alone is its *bias*, which stands before its words. A query stores its bias as
it is. A reference stores minus half of it, which is where the sum over the words then starts.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import NamedTuple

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
from skdist_kernels.cpu.sinks.selections import Argument

ENCODED_AT_ONCE = 16
"""The features that are rounded at a time. Scratch rows need room for so many more words."""
WORD_BYTES = 4
_TRANSPOSED_ROWS = 8
_PREFETCHED_AHEAD = 6
"""The CPU cannot foresee a shuffled order, so rows are fetched this many places ahead."""


class GridSlot(IntEnum):
    """The places in a grid, which makes a row (row − centre) · scale, clipped and rounded."""

    SCALE = 0
    MAX_CODE = 1
    CENTRE = 2
    """The first of the centre's features."""


class EncodeArguments(NamedTuple):
    """The arguments of :func:`encode_loop`.

    Attributes
    ----------
    rows, grid : the rows to encode, and an array of their dtype with the places of ``GridSlot``.
    starts, step, order : place i of a piece takes the row ``starts[piece] + order[i] * step``, or
        the last row if there is no such row.
    panels : shape (pieces * panels, 1 + words, lanes). It gets the biases and the words. A panel
        of queries has one lane.
    errors : float64. It gets the norm of what the rounding changed: one for each query, or the
        largest of all references.
    scratch : a row of int32 for each lane, with room for the words and ``ENCODED_AT_ONCE`` more.
    """

    rows: Argument
    grid: Argument
    starts: Argument
    step: Argument
    order: Argument
    panels: Argument
    errors: Argument
    scratch: Argument


class _RowSums(NamedTuple):
    """The bias of a row's code, the sum of its integers, and its rounding error to the power p."""

    bias: Value
    total: Value
    error: Value


@cache
def panel_lanes() -> int:
    """The references in a panel, which is two vectors of words wide."""
    dot = byte_dot()
    return max(2 * current_target().vector_bytes // WORD_BYTES, dot.lanes if dot else 0)


def _interleave(rows: list[Pointer], n_words: Value, panel: Pointer) -> None:
    """Copy the rows into an array [word, row]."""
    code = panel.code
    at_once = features_at_once(panel)
    n_transposed = n_words & -at_once if len(rows) > 1 else 0
    with code.loop(0, n_transposed, at_once) as word:
        for first in range(0, len(rows), _TRANSPOSED_ROWS):
            vectors = transposed(rows[first : first + _TRANSPOSED_ROWS], word)
            for index, vector in enumerate(vectors):
                panel[(word + index) * len(rows) + first] = vector
    with code.loop(n_transposed, n_words) as word:
        for lane, row in enumerate(rows):
            panel[word * len(rows) + lane] = row[word]


@dataclass(frozen=True)
class _Encoder:
    """Writes the kernel that encodes queries, or references."""

    code_type: CodeType
    dtype: np.dtype
    for_queries: bool

    def write(self, code: Code, *arguments: Array | Value) -> None:
        args = EncodeArguments._make(arguments)
        rows = args.rows
        lanes = 1 if self.for_queries else panel_lanes()
        n_words = args.panels.shape[1] - 1
        n_places = args.order.shape[0]
        n_panels = n_places // lanes
        largest_error = code.variable(code.constant(0, rows.data.element))

        def row_at(piece: Value, place: Value) -> Value:
            row = args.starts.data[piece] + args.order.data[place] * args.step
            return row.at_most(rows.shape[0] - 1)

        with code.loop(0, args.starts.shape[0]) as piece, code.loop(0, n_panels) as panel:
            biases = args.panels.row(piece * n_panels + panel)
            with code.loop(0, lanes) as lane:
                place = panel * lanes + lane
                j = row_at(piece, place)
                later = row_at(piece, (place + _PREFETCHED_AHEAD).at_most(n_places - 1))
                sums = self._encode_row(
                    row=rows.row(j),
                    later_row=rows.row(later),
                    width=rows.shape[1],
                    grid=args.grid.data,
                    words=args.scratch.row(lane),
                )
                if self.for_queries:
                    biases[0] = self._query_bias(sums, n_words)
                    args.errors.data[j] = self._norm(sums.error)
                else:
                    biases[lane] = -sums.bias.signed_shift(1)
                    largest_error.value = largest_error.value.at_least(sums.error)
            _interleave([args.scratch.row(lane) for lane in range(lanes)], n_words, biases + lanes)
        if not self.for_queries:
            args.errors.data[0] = self._norm(largest_error.value)

    def _query_bias(self, sums: _RowSums, n_words: Value) -> Value:
        """A query's bias, and what the offset of the references adds to twice the words' sum."""
        code_type = self.code_type
        if code_type.p == 2:
            n_offsets = sums.total  # Σ x·(y + offset) = Σ x·y + offset · Σx
        else:
            # Both sides have the offset, so the minimum of each integer has it, padding included.
            n_offsets = (n_words * (8 * WORD_BYTES // code_type.bits)).cast(I32)
        return sums.bias + n_offsets * (2 * code_type.offset)

    def _norm(self, error: Value) -> Value:
        """The norm of a rounding error, from its power p."""
        error = error.cast(F64)
        return error if self.code_type.p == 1 else error.intrinsic("sqrt")

    def _encode_row(
        self, row: Pointer, later_row: Pointer, width: Value, grid: Pointer, words: Pointer
    ) -> _RowSums:
        """Store the code of a row in ``words``, and prefetch a later row meanwhile."""
        code = row.code
        code_type = self.code_type
        scale = grid[GridSlot.SCALE]
        max_code = grid[GridSlot.MAX_CODE]
        centre = grid + GridSlot.CENTRE
        # The instruction for byte products takes one signed factor, which is the query.
        offset = 0 if self.for_queries and code_type.p == 2 else code_type.offset
        totals = code.variable(code.constant(0, I32, ENCODED_AT_ONCE // 2))
        squares = code.variable(code.constant(0, I32, ENCODED_AT_ONCE // 2))
        errors = code.variable(code.constant(0, row.element, ENCODED_AT_ONCE))

        def encode(first: Value, values: Value, centres: Value) -> None:
            for ahead in range(0, ENCODED_AT_ONCE, CACHE_LINE // self.dtype.itemsize):
                (later_row + (first + ahead)).prefetch()
            scaled = (values - centres) * scale
            # NaN becomes -max_code. Its distances sort last, so they count only under no bound.
            clipped = (scaled > -max_code).select(scaled, -max_code).at_most(max_code)
            rounded = clipped.intrinsic("rint")
            error = clipped - rounded
            integers = rounded.cast(I32).cast(I16)
            if code_type.p == 1:
                errors.value = errors.value + abs(error)
            else:
                errors.value = error.fma(error, errors.value)
            totals.value += add_adjacent_lanes(wide_products(integers, integers.like(1)))
            squares.value += add_adjacent_lanes(wide_products(integers, integers))
            words.view(code_type.element)[first] = (integers + offset).cast(code_type.element)

        n_whole = width & -ENCODED_AT_ONCE
        with code.loop(0, n_whole, ENCODED_AT_ONCE) as first:
            encode(first, row.load(first, ENCODED_AT_ONCE), centre.load(first, ENCODED_AT_ONCE))
        with code.when(n_whole < width):
            last_values = row.load_first(n_whole, ENCODED_AT_ONCE, width - n_whole)
            last_centres = centre.load_first(n_whole, ENCODED_AT_ONCE, width - n_whole)
            encode(n_whole, last_values, last_centres)

        total = totals.value.folded(operator.add)
        bias = total if code_type.p == 1 else squares.value.folded(operator.add)
        return _RowSums(bias=bias, total=total, error=errors.value.folded(operator.add))


@cache
def encode_loop(code_type: CodeType, dtype: np.dtype, for_queries: bool) -> Kernel:
    """The kernel that encodes queries or references. It takes ``EncodeArguments``."""
    types = EncodeArguments(
        rows=ArrayType(dtype, 2),
        grid=ArrayType(dtype, 1),
        starts=ArrayType(np.int64, 1),
        step=INTEGER,
        order=ArrayType(np.int64, 1),
        panels=ArrayType(np.int32, 3),
        errors=ArrayType(np.float64, 1),
        scratch=ArrayType(np.int32, 2),
    )
    encoder = _Encoder(code_type, dtype, for_queries)
    return build_kernel(encoder.write, list(types), "encode", code_type, for_queries)
