"""Where the distances of a block go. A sink knows no metric.

At run time a sink is a tuple of its arguments, which its docstring lists. They begin with
``row0`` and ``column0``, the place of the block's first pair in the whole matrix.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist_kernels.cpu.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.ir import Code, Pointer, Value, size_of
from skdist_kernels.layout import Layout


def condensed_start(row: Value, n: Value) -> Value:
    """Where column 0 of ``row`` would stand among the pairs j > i of ``n`` rows."""
    return row * (n - 1) - ((row * (row + 1)) >> 1) - 1


class Sink:
    """Writes the code that takes values. ``i`` and ``j`` count from the start of the block."""

    def __init__(self, code: Code, item: Value, row0: Value, column0: Value, *own: Any) -> None:
        self.code, self.row0, self.column0 = code, row0, column0
        self._bind(item, *own)

    @staticmethod
    def arguments(dtype: np.dtype) -> list[Any]:
        raise NotImplementedError

    def _bind(self, item: Value, *own: Any) -> None:
        raise NotImplementedError

    def first_column(self, i: Value) -> Value:
        """The first column that row ``i`` needs. It never falls as ``i`` grows."""
        return self.code.constant(0)

    def take(self, i: Value, j: Value, value: Value) -> None:
        raise NotImplementedError

    def take_row(self, i: Value, values: Pointer, count: Value) -> None:
        with self.code.loop(self.first_column(i), count) as j:
            self.take(i, j, values[j])


SinkType = Any
"""A subclass of ``Sink``. mypy does not know that a class can be a cache's key."""


class Store(Sink):
    """Fills a matrix: ``(row0, column0, out, layout, n)``, where n is the side of the square."""

    @staticmethod
    def arguments(dtype: np.dtype) -> list[Any]:
        return [INTEGER, INTEGER, ArrayType(dtype, 3), INTEGER, INTEGER]

    def _bind(self, item: Value, *own: Any) -> None:
        out, self._layout, self._n = own
        self.origin: Pointer = out.item(item).data
        self._row_bytes = out.strides[1]
        self._condensed = self._layout.eq(Layout.CONDENSED)

    def first_column(self, i: Value) -> Value:
        diagonal = self.row0 + i - self.column0
        first = self._condensed.select(diagonal + 1, diagonal).at_least(0)
        return self._layout.eq(Layout.FULL).select(0, first)

    def offset(self, i: Value) -> Value:
        """Bytes from ``origin`` to where column 0 of the block would stand in row ``i``."""
        row = self.row0 + i
        condensed = condensed_start(row, self._n)
        size = size_of(self.origin.element)
        return self._condensed.select(condensed * size, row * self._row_bytes) + self.column0 * size

    def row(self, i: Value) -> Pointer:
        return self.origin.advance(self.offset(i))

    def take(self, i: Value, j: Value, value: Value) -> None:
        self.row(i)[j] = value
