"""Sinks that take a span of a row at a time, in the order of its columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np

from skdist_kernels.cpu.llvm.arguments import Argument
from skdist_kernels.cpu.llvm.ir import Code, Pointer, Value, Variable
from skdist_kernels.cpu.sinks.base import Sink

MAX_LANES = 64
"""How far a sink may read past the end of a span, or of an array with a number for each column."""

SPAN = 1024
"""The columns that the tile loop gives a row before the sink takes them.

No bit of a result depends on the shape of the blocks, as long as each starts on a multiple of this.
"""

_WAITING_ROWS = 16
"""How many rows can wait at once. It is a power of two, and no tile has more rows."""

_ROW_PITCH = SPAN + MAX_LANES + 16
"""The distance between two waiting rows. The added 16 spreads them over the sets of the cache."""


def new_spare(dtype: np.dtype) -> np.ndarray:
    """Allocate the argument ``spare`` of a :class:`SpanSink`."""
    return np.empty(_WAITING_ROWS * _ROW_PITCH, dtype)


class SpanSink(Sink):
    """A sink that takes many consecutive columns of one row at once.

    In the tile loop, the values wait in the argument ``spare``, in the first-level cache, until
    their row's span is complete. Taking them straight from a tile would not work: two vectors
    cannot hide the latency of a long formula, and recomputed pairs would come out of order.
    """

    span = SPAN
    _span_start: Variable

    def take_span(self, i: Value, values: Pointer, start: Value, stop: Value) -> None:
        """Take ``values[j]`` for the columns j from ``start`` to ``stop`` of row ``i``."""
        raise NotImplementedError

    def bind(self, code: Code, item: Value, arguments: Sequence[Argument]) -> Self:
        bound = super().bind(code, item, arguments)
        bound._span_start = code.variable(0)
        return bound

    def block_width(self, j: Value, max_width: Value) -> Value:
        self._span_start.value = j
        return max_width

    def _waiting_row(self, i: Value) -> Pointer:
        """Return the place where the values of row ``i`` wait, indexed by their columns."""
        slot = i & (_WAITING_ROWS - 1)
        return self.args.spare.data + (slot * _ROW_PITCH - self._span_start.value)

    def take(self, i: Value, j: Value, value: Value) -> None:
        self._waiting_row(i)[j] = value

    def take_lanes(
        self, i: Value, j: Value, values: Value, stop: Value, held_back: Value, state: list[Value]
    ) -> None:
        # The lanes that are held back are stored too, since `take` overwrites them.
        self.take(i, j, values)

    def end_row(self, i: Value, start: Value, stop: Value) -> None:
        self.take_span(i, self._waiting_row(i), start, stop)

    def take_row(self, i: Value, values: Pointer, count: Value) -> None:
        self.take_span(i, values, self.code.constant(0), count)
