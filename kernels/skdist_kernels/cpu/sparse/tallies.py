"""A reduction over two sparse rows, from facts about each row and the columns that they share.

A term is *joint* at a shared column, and *alone* where the other row is taken as zero. A tally
keeps a few float64 numbers for each pair, which start at 0. It treats both rows alike, so a
symmetric term gives a result that is symmetric to the bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from skdist_kernels.cpu.llvm.ir import F64, I64, Code, Pointer, Value
from skdist_kernels.cpu.llvm.render import reducer_for
from skdist_kernels.cpu.llvm.transpose import by_lane
from skdist_kernels.expression import Expr, walk

Values = Sequence[Value]
EachTerm = Callable[[], AbstractContextManager[tuple[Value, Pointer]]]
"""Opens a loop over the terms of one row alone, each with the place for its entry's marks."""


class Tally:
    """``n_facts`` numbers describe a row and ``n_marks`` an entry. ``n_cells`` follow a pair."""

    n_facts: int
    n_cells: int
    n_marks = 0

    def __init__(self, node: Expr, real: Any) -> None:
        self.node, self.term = node, node.args[0]

    def alone(self, term: Value) -> Value:
        return term.cast(F64)

    def joint(self, term: Value) -> Value:
        return term.cast(F64)

    def facts(self, code: Code, each_term: EachTerm, share_stored: Value) -> Values:
        """The facts of a row. NaN in the first has all of its pairs recomputed."""
        raise NotImplementedError

    def step(self, cells: Values, joint: Value, alone: Values, marks: Sequence[Values]) -> Values:
        """The cells after one more shared column. ``alone`` and ``marks`` have x's, then y's."""
        raise NotImplementedError

    def epilogue(self, cells: Values, x: Values, y: Values) -> tuple[Value, Value]:
        """The reduction, and whether it is accurate."""
        raise NotImplementedError


class _Sum(Tally):
    """Both rows' totals alone, corrected at each shared column by joint − alone − alone.

    Float64 terms are added with their rounding errors kept, so that the only error which a
    cancelling total magnifies is a few roundings of the totals, however long the rows are.
    """

    n_facts = 2

    def __init__(self, node: Expr, real: Any) -> None:
        super().__init__(node, real)
        self._is_wide = real == F64 and node.kind == "float"
        self.n_cells = 2 if self._is_wide else 1

    def _add(self, cells: Values, term: Value) -> Values:
        total = cells[0] + term
        if not self._is_wide:
            return [total]
        taken = total - cells[0]
        return [total, cells[1] + ((cells[0] - (total - taken)) + (term - taken))]

    def facts(self, code: Code, each_term: EachTerm, share_stored: Value) -> Values:
        size, *cells = (code.variable(code.constant(0, F64)) for _ in range(1 + self.n_cells))
        with each_term() as (term, _):
            size.value = size.value + abs(term)
            for cell, value in zip(cells, self._add([each.value for each in cells], term)):
                cell.value = value
        return [sum((cell.value for cell in cells[1:]), cells[0].value), size.value]

    def step(self, cells: Values, joint: Value, alone: Values, marks: Sequence[Values]) -> Values:
        return self._add(cells, joint - (alone[0] + alone[1]))

    def epilogue(self, cells: Values, x: Values, y: Values) -> tuple[Value, Value]:
        total, size = sum(cells, x[0] + y[0]), x[1] + y[1]
        if not self._is_wide:
            return total, abs(total) >= size * 2.0**-12
        # Totals of integers are rounded from 2⁵³ on, and a result below 2⁵¹ has to be exact.
        least = (size < 2.0**53).select(size * (1 / 32), size * (1 / 4))
        return total, abs(total) >= least


class _UnboundedSum(_Sum):
    """For terms that can be infinite alone, as x·log(x/y) is.

    Infinity cannot be taken away again, so a number that dwarfs all the others stands for it.
    """

    _INFINITY, _LARGEST = 2.0**900, 2.0**800

    def alone(self, term: Value) -> Value:
        finite = self.joint(term)
        return term.eq(math.inf).select(self._INFINITY, finite)

    def joint(self, term: Value) -> Value:
        term = term.cast(F64)
        return (abs(term) < self._LARGEST).select(term, math.nan)

    def epilogue(self, cells: Values, x: Values, y: Values) -> tuple[Value, Value]:
        total, is_accurate = super().epilogue(cells, x, y)
        is_infinite = total > self._INFINITY / 2
        return is_infinite.select(math.inf, total), is_accurate | is_infinite


class _Maximum(Tally):
    """The highest joint term, and each row's highest term alone at a column that is not shared.

    A row lists its ``_LISTED`` highest terms alone, and marks the n-th with 2⁻ⁿ. So the first bit
    of the marks that are not shared is a place in that list. Equal terms take the mark of the last
    of them, and however many end the list, their marks add up to less than any other.
    """

    _LISTED, _LAST_MARK = 16, 2.0**-52
    n_facts, n_cells, n_marks = 2 + _LISTED, 3, 1

    def __init__(self, node: Expr, real: Any) -> None:
        super().__init__(node, real)
        self._higher = reducer_for(node, F64).merge

    def _mark(self, term: Value, listed: Value) -> Value:
        place = (listed >= term).as_flags().intrinsic("ctpop").cast(I64)
        mark = (place.like(1 << self._LISTED) >> place).cast(F64) * 2.0**-self._LISTED
        last = listed.shuffle([self._LISTED - 1])
        mark = (term > last).select(mark, term.eq(last).select(term.like(self._LAST_MARK), 0))
        return term.eq(term).select(mark, math.nan)

    def facts(self, code: Code, each_term: EachTerm, share_stored: Value) -> Values:
        listed, total = (code.variable(code.constant(0, F64, n)) for n in (self._LISTED, 1))
        with each_term() as (term, _):
            above = listed.value.shuffle([0, *range(self._LISTED - 1)]).with_lane(0, term)
            listed.value = listed.value.at_least(term.at_most(above))
        with each_term() as (term, marks):
            marks[0] = mark = self._mark(term, listed.value)
            total.value = total.value + mark
        return [total.value, share_stored, *by_lane(listed.value, 1)]

    def step(self, cells: Values, joint: Value, alone: Values, marks: Sequence[Values]) -> Values:
        shared = (cell + mark for cell, [mark] in zip(cells[1:], marks, strict=True))
        return [self._higher(cells[0], joint), *shared]

    def epilogue(self, cells: Values, x: Values, y: Values) -> tuple[Value, Value]:
        best = cells[0]
        for shared, (total, _, *listed) in zip(cells[1:], (x, y), strict=True):
            unshared = total - shared
            alone = (unshared > 0).select(listed[-1], 0)
            for place in reversed(range(1, self._LISTED)):
                alone = (unshared >= 2.0**-place).select(listed[place - 1], alone)
            best = best.at_least(alone)
        # No term that is not listed can be higher.
        is_accurate = (best >= x[-1]) & (best >= y[-1]) & (x[0] + y[0] >= 0)
        if self.term.op == "abs":
            return best, is_accurate
        # The 0 that the cells start at is a term only if some column is zero in both rows.
        return best, is_accurate & ((best > 0) | (x[1] + y[1] < 1))


def tally_for(node: Expr, real: Any) -> Tally:
    if node.op == "max":
        return _Maximum(node, real)
    has_poles = any(each.op in ("log", "div") for each in walk([node]))
    return (_UnboundedSum if has_poles else _Sum)(node, real)
