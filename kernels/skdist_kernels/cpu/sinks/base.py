"""Sinks: the consumers of a loop's epilogue. A sink knows no metric, and a loop knows no sink.

A sink writes the code that takes each pair's value. It needs only ``types`` and ``take``; the other
methods have defaults, which a sink overrides to be faster. Its run-time arguments are a named
tuple that begins with ``row0`` and ``column0``, the place of the block in the whole matrix.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, Code, Pointer, Value, size_of
from skdist_kernels.expression import digest_of
from skdist_kernels.layout import Layout

BlockArguments: TypeAlias = Any
"""The named tuple of a sink's arguments. Each sink has a class of its own for it."""

_PREFETCH_BYTES = 4 * CACHE_LINE
"""A stored row is asked for this far ahead, so that the later tiles of a strip find it cached."""


def condensed_start(row: Value, n: Value) -> Value:
    """Return where column 0 of ``row`` would stand among the pairs j > i of ``n`` rows."""
    return row * (n - 1) - ((row * (row + 1)) >> 1) - 1


class Sink:
    """The consumer of the values of a block.

    In its methods, the row ``i`` and the column ``j`` count from the start of the block.

    Attributes
    ----------
    digest : the sink's part of a kernel's cache key: its class, and the ``identity`` given.
    filters : whether a tile's values only pick ``candidates``, which are then computed directly.
    span : if not None, the tile loop gives each row exactly so many columns at a time.
    code, item, args : after :meth:`bind`, the kernel, the batch item and the named arguments.
    """

    filters = False
    span: int | None = None
    code: Code
    item: Value
    args: BlockArguments

    def __init__(self, *identity: str | float) -> None:
        self.digest = digest_of(type(self).__module__, type(self).__qualname__, identity)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sink) and self.digest == other.digest

    def types(self, dtype: np.dtype) -> BlockArguments:
        """The named tuple of arguments, with the type of each in place of its value."""
        raise NotImplementedError

    def bind(self, code: Code, item: Value, arguments: Sequence[Argument]) -> Self:
        """A copy that writes into ``code``, for one batch item."""
        bound = copy.copy(self)
        bound.code = code
        bound.item = item
        bound.args = self.types(np.dtype(float))._make(arguments)
        return bound

    def prime(self, values: np.ndarray, arguments: BlockArguments) -> None:
        """Look, outside any kernel, at a block that the sink is about to be fed."""

    def take(self, i: Value, j: Value, value: Value) -> None:
        """Take one pair. No pair comes twice, but they come in no particular order."""
        raise NotImplementedError

    def first_column(self, i: Value) -> Value:
        """The first column that row ``i`` needs. It never falls as ``i`` grows."""
        return self.code.constant(0)

    def take_row(self, i: Value, values: Pointer, count: Value) -> None:
        """Take a row whose ``count`` values are in memory."""
        with self.code.loop(self.first_column(i), count) as j:
            self.take(i, j, values[j])

    def fill_row(
        self, i: Value, spare: Pointer, count: Value, write: Callable[[Pointer], None]
    ) -> None:
        """Take the row that ``write`` puts at an address of the sink's choice."""
        write(spare)
        self.take_row(i, spare, count)

    def block_width(self, j: Value, max_width: Value) -> Value:
        """How many columns from ``j`` on may share one ``row_state``."""
        return max_width

    def row_state(self, i: Value, j: Value) -> list[Value]:
        """Values that the tile loop keeps for row ``i`` during the block that starts at ``j``."""
        return []

    def end_row(self, i: Value, start: Value, stop: Value) -> None:
        """The tile loop has now given row ``i`` all its pairs with these columns."""

    def candidates(self, values: Value, state: list[Value]) -> Value:
        """For a sink that ``filters``: the lanes of a tile's row that it may want."""
        raise NotImplementedError

    def take_lanes(
        self, i: Value, j: Value, values: Value, stop: Value, held_back: Value, state: list[Value]
    ) -> None:
        """Take a tile's row, which starts at column ``j``. Columns from ``stop`` on are padding.

        ``held_back`` has a bit for each lane whose value is inaccurate, and will come to ``take``.
        """
        code = self.code
        spare = code.stack(values.element, values.width)
        spare[0] = values
        n_skipped = (self.first_column(i) - j).at_least(0)
        wanted = code.first_lanes(values.width, stop - j)
        wanted &= ~code.first_lanes(values.width, n_skipped)
        with code.each_bit(wanted.as_flags() & ~held_back) as lane:
            self.take(i, j + lane, spare[lane])


class StoreArguments(NamedTuple):
    """The arguments of :class:`Store`.

    Attributes
    ----------
    row0, column0 : the place of the block in ``out``.
    out : the result, of shape (items, rows, columns), or (items, 1, pairs) if it is condensed.
    layout : a ``Layout``.
    n : the side of the square matrix, which only the condensed layout needs.
    """

    row0: Argument
    column0: Argument
    out: Argument
    layout: Argument = int(Layout.FULL)
    n: Argument = 0


class Store(Sink):
    """Fills a matrix, its upper triangle, or the condensed form of that."""

    def types(self, dtype: np.dtype) -> StoreArguments:
        return StoreArguments(
            row0=INTEGER, column0=INTEGER, out=ArrayType(dtype, 3), layout=INTEGER, n=INTEGER
        )

    def first_column(self, i: Value) -> Value:
        diagonal = self.args.row0 + i - self.args.column0
        first = self.args.layout.eq(Layout.CONDENSED).select(diagonal + 1, diagonal).at_least(0)
        return self.args.layout.eq(Layout.FULL).select(0, first)

    def _offset(self, i: Value) -> Value:
        """The bytes from the start of ``out`` to column 0 of the block in row ``i``."""
        args = self.args
        row = args.row0 + i
        itemsize = size_of(args.out.data.element)
        if_condensed = condensed_start(row, args.n) * itemsize
        if_full = row * args.out.strides[1]
        row_offset = args.layout.eq(Layout.CONDENSED).select(if_condensed, if_full)
        return row_offset + args.column0 * itemsize

    def row(self, i: Value) -> Pointer:
        """The address of the block's column 0 in row ``i``."""
        return self.args.out.item(self.item).data.advance(self._offset(i))

    def take(self, i: Value, j: Value, value: Value) -> None:
        self.row(i)[j] = value

    def fill_row(
        self, i: Value, spare: Pointer, count: Value, write: Callable[[Pointer], None]
    ) -> None:
        write(self.row(i))

    def row_state(self, i: Value, j: Value) -> list[Value]:
        return [self._offset(i), self.first_column(i)]

    def take_lanes(
        self, i: Value, j: Value, values: Value, stop: Value, held_back: Value, state: list[Value]
    ) -> None:
        # The lanes that are held back are stored too, since `take` overwrites them.
        code = self.code
        offset, start = state
        row = self.args.out.item(self.item).data.advance(offset)
        is_whole = (start <= j) & (j + values.width <= stop)
        with code.branch(is_whole, likely=True) as (then, otherwise):
            with then:
                row[j] = values
                (row + j).advance(_PREFETCH_BYTES).prefetch()
            with otherwise:
                spare = code.stack(values.element, values.width)
                spare[0] = values
                start = start.at_least(j)
                count = (stop.at_most(j + values.width) - start).at_least(0)
                (row + start).copy_from(spare + (start - j), count)


STORE = Store()
