"""A reduction over two sparse rows, from facts about each row and the columns that they share.

A term is *joint* at a shared column, and *alone* where the other row is taken as zero. A tally
keeps a few float64 numbers for each pair, which start at 0. It treats both rows alike, so a
symmetric term gives a result that is symmetric to the bit.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from skdist_kernels.cpu.llvm.ir import F64, I64, Code, Element, Pointer, Value
from skdist_kernels.cpu.llvm.render import reducer_for
from skdist_kernels.cpu.llvm.transpose import by_lane
from skdist_kernels.expression import Expr, walk

Values = Sequence[Value]
EachTerm = Callable[[], AbstractContextManager[tuple[Value, Pointer]]]
"""Opens a loop over the terms of one row alone, each with the place for its entry's marks."""

# A sum is accurate if it is at least a certain share of the size of the terms alone, which cancel.
_NARROW_SHARE = 2.0**-12
"""The share for float32 terms. They are added in float64, whose 29 more bits cover this loss and
the roundings of a row of 10,000 entries."""
_WIDE_SHARE = 1 / 32
"""The share for float64 terms. A few roundings of 2⁻⁵³, times 32, stay well below 1e-13."""
_EXACT_INTEGER_LIMIT = 2.0**53
_LARGE_WIDE_SHARE = 1 / 4
"""Totals of integers are rounded from 2⁵³ on, yet a result below 2⁵¹ has to be exact. So from that
size on, only a result of 2⁵¹ or more can pass."""


class Entry(NamedTuple):
    """What a tally knows of one row at a shared column: its term alone, and its marks."""

    alone: Value
    marks: Values


class Tally:
    """Writes the code for one reduction over both rows.

    Attributes
    ----------
    n_facts : the numbers that describe a row.
    n_marks : the numbers that describe an entry.
    n_cells : the running numbers of a pair.
    """

    n_facts: int
    n_cells: int
    n_marks = 0

    def __init__(self, node: Expr, real: Element) -> None:
        self.node = node
        self.term = node.args[0]

    def alone(self, term: Value) -> Value:
        """Convert a term alone to the form in which it is tallied."""
        return term.cast(F64)

    def joint(self, term: Value) -> Value:
        """Convert a joint term to the form in which it is tallied."""
        return term.cast(F64)

    def facts(self, code: Code, each_term: EachTerm, share_stored: Value) -> Values:
        """Return the facts of a row. NaN in the first has all of its pairs recomputed."""
        raise NotImplementedError

    def step(self, cells: Values, joint: Value, x: Entry, y: Entry) -> Values:
        """Return the cells after one more shared column."""
        raise NotImplementedError

    def epilogue(self, cells: Values, x_facts: Values, y_facts: Values) -> tuple[Value, Value]:
        """Return the reduction, and whether it is accurate."""
        raise NotImplementedError


class _Sum(Tally):
    """Both rows' totals alone, corrected at each shared column by joint − alone − alone.

    The facts of a row are its total, and the total of its terms' sizes. Float64 terms are added
    with their rounding errors kept in a second cell. So the only error which a cancelling total
    magnifies is a few roundings of the totals, however long the rows are.
    """

    n_facts = 2

    def __init__(self, node: Expr, real: Element) -> None:
        super().__init__(node, real)
        self._is_wide = real == F64 and node.kind == "float"
        self.n_cells = 2 if self._is_wide else 1

    def _add(self, cells: Values, term: Value) -> Values:
        total = cells[0] + term
        if not self._is_wide:
            return [total]
        # Knuth's two-sum gives the rounding error of that addition exactly.
        previous, errors = cells
        term_as_added = total - previous
        previous_as_added = total - term_as_added
        error = (previous - previous_as_added) + (term - term_as_added)
        return [total, errors + error]

    def facts(self, code: Code, each_term: EachTerm, share_stored: Value) -> Values:
        size = code.variable(code.constant(0, F64))
        cells = [code.variable(code.constant(0, F64)) for _ in range(self.n_cells)]
        with each_term() as (term, _):
            size.value = size.value + abs(term)
            added = self._add([cell.value for cell in cells], term)
            for cell, value in zip(cells, added, strict=True):
                cell.value = value
        total = functools.reduce(operator.add, [cell.value for cell in cells])
        return [total, size.value]

    def step(self, cells: Values, joint: Value, x: Entry, y: Entry) -> Values:
        return self._add(cells, joint - (x.alone + y.alone))

    def epilogue(self, cells: Values, x_facts: Values, y_facts: Values) -> tuple[Value, Value]:
        x_total, x_size = x_facts
        y_total, y_size = y_facts
        total = sum(cells, start=x_total + y_total)
        size = x_size + y_size
        if self._is_wide:
            is_small = size < _EXACT_INTEGER_LIMIT
            least_total = is_small.select(size * _WIDE_SHARE, size * _LARGE_WIDE_SHARE)
        else:
            least_total = size * _NARROW_SHARE
        return total, abs(total) >= least_total


class _UnboundedSum(_Sum):
    """A sum whose terms can be infinite alone, as x·log(x/y) is.

    Infinity cannot be taken away again, so a number that dwarfs all the others stands for it.
    """

    _INFINITY = 2.0**900
    _LARGEST_TERM = 2.0**800
    """No number of such terms comes near the stand-in. A larger one has its pair recomputed."""

    def alone(self, term: Value) -> Value:
        if_finite = self.joint(term)
        return term.eq(math.inf).select(self._INFINITY, if_finite)

    def joint(self, term: Value) -> Value:
        term = term.cast(F64)
        return (abs(term) < self._LARGEST_TERM).select(term, math.nan)

    def epilogue(self, cells: Values, x_facts: Values, y_facts: Values) -> tuple[Value, Value]:
        total, is_accurate = super().epilogue(cells, x_facts, y_facts)
        is_infinite = total > self._INFINITY / 2
        return is_infinite.select(math.inf, total), is_accurate | is_infinite


class _RankedRow(NamedTuple):
    """The facts of a row under :class:`_Maximum`."""

    total_marks: Value
    share_stored: Value
    highest_terms: Values

    @classmethod
    def of(cls, facts: Values) -> _RankedRow:
        total_marks, share_stored, *highest_terms = facts
        return cls(total_marks, share_stored, highest_terms)


class _Maximum(Tally):
    """The highest term of a pair, as chebyshev needs it.

    That term is a joint one, or else a row's term alone at a column that is not shared. A sum finds
    the latter by subtracting the shared terms from the row's total, which a maximum cannot do. So
    each row lists its highest terms alone, and gives the n-th the *mark* 2⁻ⁿ. Marks can be summed
    and subtracted, and the leading bit of what is left tells a place in the list::

        terms alone    9      7      4      2
        marks          1/2    1/4    1/8    1/16
        shared         yes    no     yes    no      left: 1/4 + 1/16, so the highest is 7

    A pair's cells hold the highest joint term, and each row's sum of marks at the shared columns.
    Equal terms take the mark of the last of them. A pair is not accurate if an unlisted term could
    be its highest.
    """

    _N_LISTED = 16
    _LAST_MARK = 2.0**-52
    """The mark of the terms that equal the last one listed. However many they are, their marks add
    up to less than any other."""
    n_facts = 2 + _N_LISTED
    n_cells = 3
    n_marks = 1

    def __init__(self, node: Expr, real: Element) -> None:
        super().__init__(node, real)
        self._higher = reducer_for(node, F64).merge

    def _mark(self, term: Value, listed: Value) -> Value:
        """Return the mark of a term, which is 0 if it is not listed, and NaN if it is NaN."""
        place = (listed >= term).as_flags().intrinsic("ctpop").cast(I64)
        # A shift gives 2 ** (N − place) as an integer, and the product makes that 2 ** −place.
        shifted = place.like(1 << self._N_LISTED) >> place
        if_above_last = shifted.cast(F64) * 2.0**-self._N_LISTED
        last = listed.shuffle([self._N_LISTED - 1])
        otherwise = term.eq(last).select(term.like(self._LAST_MARK), 0)
        mark = (term > last).select(if_above_last, otherwise)
        return term.eq(term).select(mark, math.nan)

    def facts(self, code: Code, each_term: EachTerm, share_stored: Value) -> Values:
        listed = code.variable(code.constant(0, F64, self._N_LISTED))
        total_marks = code.variable(code.constant(0, F64))
        with each_term() as (term, _):
            # This inserts the term into the falling list. Each place keeps its own term, or takes
            # the new one, or the one above it.
            above = listed.value.shuffle([0, *range(self._N_LISTED - 1)]).with_lane(0, term)
            listed.value = listed.value.at_least(term.at_most(above))
        with each_term() as (term, marks):
            mark = self._mark(term, listed.value)
            marks[0] = mark
            total_marks.value = total_marks.value + mark
        return [total_marks.value, share_stored, *by_lane(listed.value, 1)]

    def step(self, cells: Values, joint: Value, x: Entry, y: Entry) -> Values:
        highest, x_shared, y_shared = cells
        return [self._higher(highest, joint), x_shared + x.marks[0], y_shared + y.marks[0]]

    def _highest_unshared(self, row: _RankedRow, shared_marks: Value) -> Value:
        """Return a row's highest listed term at a column that is not shared, or else 0."""
        unshared_marks = row.total_marks - shared_marks
        term = (unshared_marks > 0).select(row.highest_terms[-1], 0)
        for place in reversed(range(1, self._N_LISTED)):
            term = (unshared_marks >= 2.0**-place).select(row.highest_terms[place - 1], term)
        return term

    def epilogue(self, cells: Values, x_facts: Values, y_facts: Values) -> tuple[Value, Value]:
        highest, x_shared, y_shared = cells
        x = _RankedRow.of(x_facts)
        y = _RankedRow.of(y_facts)
        highest = highest.at_least(self._highest_unshared(x, x_shared))
        highest = highest.at_least(self._highest_unshared(y, y_shared))

        beats_unlisted = (highest >= x.highest_terms[-1]) & (highest >= y.highest_terms[-1])
        has_no_nan = x.total_marks + y.total_marks >= 0
        is_accurate = beats_unlisted & has_no_nan
        if self.term.op == "abs":
            return highest, is_accurate
        # The 0 that the cells start at is a term only if some column is zero in both rows.
        has_common_zero = x.share_stored + y.share_stored < 1
        return highest, is_accurate & ((highest > 0) | has_common_zero)


def tally_for(node: Expr, real: Element) -> Tally:
    """Return the tally for a reduction over both rows, whose terms are computed in ``real``."""
    if node.op == "max":
        return _Maximum(node, real)
    has_poles = any(each.op in ("log", "div") for each in walk([node]))
    return _UnboundedSum(node, real) if has_poles else _Sum(node, real)
