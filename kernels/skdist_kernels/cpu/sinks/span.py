"""Sinks that take a span of a row at a time, in the order of its columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from skdist_kernels.cpu.llvm.ir import Code, Pointer, Value, Variable
from skdist_kernels.cpu.sinks.base import Sink

MAX_LANES = 64
"""A sink may read so far past the end of a span, and of any array with a number for each column."""
SPAN = 1024
_SLOTS, _PITCH = 16, SPAN + MAX_LANES + 16  # No tile has more rows.


def new_spare(dtype: np.dtype) -> np.ndarray:
    return np.empty(_SLOTS * _PITCH, dtype)


class SpanSink(Sink):
    """In the tile loop, a strip's values wait in the argument ``spare``, in the first-level cache.

    Two vectors of a tile's row could not hide the latency of a long formula, and the pairs that
    are recomputed would come out of order.
    """

    _start: Variable

    def take_span(self, i: Value, values: Pointer, start: Value, stop: Value) -> None:
        """Take ``values[j]`` for the columns j from ``start`` to ``stop``."""
        raise NotImplementedError

    def bind(self, code: Code, item: Value, arguments: Sequence[Any]) -> Self:
        bound = super().bind(code, item, arguments)
        bound._start = code.variable(0)
        return bound

    def block_width(self, j: Value, max_width: Value) -> Value:
        self._start.value = j
        return max_width.at_most(SPAN)

    def _row(self, i: Value) -> Pointer:
        return self.args.spare.data + ((i & (_SLOTS - 1)) * _PITCH - self._start.value)

    def take(self, i: Value, j: Value, value: Value) -> None:
        self._row(i)[j] = value

    def take_lanes(
        self, i: Value, j: Value, values: Value, stop: Value, held_back: Value, state: list[Value]
    ) -> None:
        self.take(i, j, values)

    def end_row(self, i: Value, start: Value, stop: Value) -> None:
        self.take_span(i, self._row(i), start, stop)

    def take_row(self, i: Value, values: Pointer, count: Value) -> None:
        self.take_span(i, values, self.code.constant(0), count)
