"""Where the distances of a block go. A sink knows no metric.

At run time a sink is a tuple of its arguments, which its docstring lists. They begin with
``row0`` and ``column0``, the place of the block's first pair in the whole matrix.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import numpy as np

from skdist_kernels.cpu.compile import INTEGER, array
from skdist_kernels.cpu.ir import Code, Pointer, Value, size_of


class Layout(IntEnum):
    """Which pairs (i, j) are stored, and where."""

    FULL = 0
    UPPER = 1
    """Those with j >= i, at their place in the full matrix."""
    CONDENSED = 2
    """Those with j > i, row after row, in an array of shape (items, 1, pairs)."""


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


SinkType = Any
"""A subclass of ``Sink``. mypy does not know that a class can be a cache's key."""


class Store(Sink):
    """Fills a matrix: ``(row0, column0, out, layout, n)``, where n is the side of the square."""

    @staticmethod
    def arguments(dtype: np.dtype) -> list[Any]:
        return [INTEGER, INTEGER, array(dtype, 3), INTEGER, INTEGER]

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


class Selection(Sink):
    """Keeps the pairs that are near enough. Its last argument says whether to skip (i, i)."""

    def _bind(self, item: Value, *own: Any) -> None:
        *self._state, self._skip_self = own

    def bound(self, i: Value) -> Value:
        """The distance that row ``i`` has to beat just now; NaN if any will do."""
        raise NotImplementedError

    def may_take(self, values: Value, bound: Value) -> Value:
        raise NotImplementedError

    def take(self, i: Value, j: Value, value: Value) -> None:
        column = self.column0 + j
        with self.code.when(self._skip_self.eq(0) | column.ne(self.row0 + i)):
            self._offer(i, column, value)

    def _offer(self, i: Value, column: Value, value: Value) -> None:
        raise NotImplementedError


def _sorts_after(a: tuple[Value, Value], b: tuple[Value, Value]) -> Value:
    """Compare (distance, index) as a stable sort does, with NaN last."""
    a_nan, b_nan = a[0].ne(a[0]), b[0].ne(b[0])
    tied = a[0].eq(b[0]) | (a_nan & b_nan)
    return (a[0] > b[0]) | (a_nan & ~b_nan) | (tied & (a[1] > b[1]))


class Nearest(Selection):
    """Keeps the k first of each row: ``(row0, column0, distances, indices, first, skip_self)``.

    Both arrays have shape (block rows, k) and hold a heap with the last neighbour on top. They
    start as NaN and ``NO_INDEX``. A row must meet its columns in rising order, from ``first`` on.
    """

    NO_INDEX = np.iinfo(np.int64).max

    @staticmethod
    def arguments(dtype: np.dtype) -> list[Any]:
        return [INTEGER, INTEGER, array(dtype, 2), array(np.int64, 2), INTEGER, INTEGER]

    def n_met(self, j: Value) -> Value:
        """How many columns the heaps have met before column ``j``."""
        return self.column0 + j - self._state[2]

    def bound(self, i: Value) -> Value:
        return self._state[0].row(i)[0]

    def may_take(self, values: Value, bound: Value) -> Value:
        return ~(values >= bound)  # A tie loses to the lower index, which came first.

    def _offer(self, i: Value, column: Value, value: Value) -> None:
        distances, indices = (state.row(i) for state in self._state[:2])
        with self.code.when(_sorts_after((distances[0], indices[0]), (value, column))):
            sift_down(distances, indices, self._state[0].shape[1], (value, column))


def sift_down(
    distances: Pointer,
    indices: Pointer,
    size: Value,
    new: tuple[Value, Value],
    root: Value | int = 0,
) -> None:
    """Drop the entry at ``root`` of a heap of ``size`` entries, and sift ``new`` down."""
    code = distances.code
    hole, child = code.variable(root), code.variable(2 * root + 1)

    def entry(index: Value) -> tuple[Value, Value]:
        return distances[index], indices[index]

    with code.repeat_while(lambda: child.value < size):
        left = child.value
        right = (left + 1).at_most(size - 1)
        later = _sorts_after(entry(right), entry(left)).select(right, left)
        child.value = size
        with code.when(_sorts_after(entry(later), new)):
            distances[hole.value], indices[hole.value] = entry(later)
            hole.value, child.value = later, 2 * later + 1
    distances[hole.value], indices[hole.value] = new


class Within(Selection):
    """Lists the near pairs: ``(row0, column0, radius, count, pairs, values, skip_self)``.

    ``radius`` and ``count`` have one element. ``pairs`` has shape (capacity, 2) and gets the row
    in the block and the column in the matrix. The count goes on once the lists are full.
    """

    @staticmethod
    def arguments(dtype: np.dtype) -> list[Any]:
        return [
            INTEGER,
            INTEGER,
            array(dtype, 1),
            array(np.int64, 1),
            array(np.int64, 2),
            array(dtype, 1),
            INTEGER,
        ]

    def bound(self, i: Value) -> Value:
        return self._state[0].data[0]

    def may_take(self, values: Value, bound: Value) -> Value:
        return values <= bound

    def _offer(self, i: Value, column: Value, value: Value) -> None:
        _, count, pairs, values = self._state
        with self.code.when(value <= self.bound(i)):
            slot = count.data[0]
            count.data[0] = slot + 1
            with self.code.when(slot < values.shape[0]):
                pairs.row(slot)[0], pairs.row(slot)[1], values.data[slot] = i, column, value
