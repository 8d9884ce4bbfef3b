"""Sparse rows: their preparation, and the exact value of one pair by merging two of them.

Each prepared row ends in a *blank*, one more entry that stands for all the columns which the row
does not store. Its column is the width. Its value is what the preparation made of 0: that is 0, or
NaN in a row that cannot be prepared.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.dense.along_rows import AlongRows, pair_value, scalar_scope, vector_pointers
from skdist_kernels.cpu.dense.packing import round_up
from skdist_kernels.cpu.dense.pair_loop import row_dtype
from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, I64, Array, Code, Pointer, Value, type_of
from skdist_kernels.cpu.llvm.render import Scope
from skdist_kernels.cpu.sparse.tallies import Tally, tally_for
from skdist_kernels.expression import X_WORD, Y_WORD, Expr, X, Y, substitute
from skdist_kernels.formula import Contraction, Formula, Parameters
from skdist_kernels.lazy import bounded_cache, cached_property

LANES = 8
"""The epilogue takes this many pairs at once. ``facts`` is padded to a multiple of it."""

_MERGED_ARRAYS = 3
"""A merge writes the columns that either row stores, and the values of each row at those."""


class SparseRows(NamedTuple):
    """Prepared rows.

    Attributes
    ----------
    starts, columns, values : the arrays of a CSR matrix, with a blank at the end of each row.
    facts : a line for each number that the main loop needs of a row, with a column for each row.
    marks : the numbers that it needs of each entry. Most formulas have none.
    """

    starts: Argument
    columns: Argument
    values: Argument
    facts: Argument
    marks: Argument


def row_types(dtype: np.dtype) -> SparseRows:
    """Return the types under which a kernel takes rows whose values have this dtype."""
    return SparseRows(
        starts=ArrayType(np.int64, 1),
        columns=ArrayType(np.int64, 1),
        values=ArrayType(dtype, 1),
        facts=ArrayType(np.float64, 2),
        marks=ArrayType(np.float64, 2),
    )


class Row(NamedTuple):
    """One prepared row inside a kernel. Its blank is at the place ``n_stored``."""

    columns: Pointer
    values: Pointer
    n_stored: Value

    @classmethod
    def of(cls, rows: SparseRows, index: Value) -> Row:
        first = rows.starts.data[index]
        n_stored = rows.starts.data[index + 1] - first - 1
        return cls(rows.columns.data + first, rows.values.data + first, n_stored)


class _Cursor:
    """A place in a row that is being merged."""

    def __init__(self, row: Row) -> None:
        self._row = row
        self._blank = row.values[row.n_stored]
        self._place = row.n_stored.code.variable(0)

    def next_column(self) -> Value:
        return self._row.columns[self._place.value]

    def take(self, is_stored: Value) -> Value:
        """Return the next value and move on if the condition holds, and otherwise the blank."""
        value = is_stored.select(self._row.values[self._place.value], self._blank)
        self._place.value = self._place.value + is_stored.cast(I64)
        return value


@dataclass(frozen=True)
class SparseFormula:
    """A formula and the row maps before it, all of which vanish where the rows are zero."""

    formula: Formula
    maps: tuple[Expr, ...]
    dtype: np.dtype

    @cached_property
    def identity(self) -> tuple[str, ...]:
        return (self.formula.digest, *(each.digest for each in self.maps))

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters([*self.formula.roots, *self.maps])

    @cached_property
    def parts(self) -> Contraction:
        return Contraction(self.formula.first_pass_roots)

    @cached_property
    def tallies(self) -> list[Tally]:
        return [tally_for(node, type_of(self.dtype)) for node in self.parts.joint]

    @cached_property
    def row_types(self) -> SparseRows:
        return row_types(row_dtype(self.formula, self.dtype))

    @cached_property
    def _lines(self) -> dict[Hashable, range]:
        """The lines of ``facts`` for each total, and for each tally's node on each side."""
        sizes: dict[Hashable, int] = {}
        for side in "xy":
            for node in self.parts.totals[side]:
                sizes[_as_x(node)] = 1
            for tally in self.tallies:
                sizes[tally.node, side] = tally.n_facts
        lines = {}
        n_lines = 0
        for key, size in sizes.items():
            lines[key] = range(n_lines, n_lines + size)
            n_lines += size
        return lines

    @property
    def n_facts(self) -> int:
        return sum(len(lines) for lines in self._lines.values())

    @cached_property
    def n_marks(self) -> int:
        return sum(tally.n_marks for tally in self.tallies)

    def mark_places(self, tally: Tally) -> range:
        """Return which of an entry's marks belong to a tally."""
        earlier_tallies = self.tallies[: self.tallies.index(tally)]
        first = sum(earlier.n_marks for earlier in earlier_tallies)
        return range(first, first + tally.n_marks)

    def total_line(self, node: Expr) -> int:
        """Return the line of ``facts`` for a reduction over one row."""
        return self._lines[_as_x(node)].start

    def tally_lines(self, tally: Tally, side: str) -> range:
        """Return the lines of ``facts`` for a tally."""
        return self._lines[tally.node, side]

    def scratch(self, *operands: SparseRows) -> np.ndarray:
        """Return room to merge the longest row of each operand, and to gather the parameters."""
        n_entries = sum(int((rows.starts[1:] - rows.starts[:-1]).max()) for rows in operands)
        n_arrays = _MERGED_ARRAYS + len(self.parameters.vectors)
        return np.empty(n_entries * n_arrays + len(self.parameters.scalars), np.int64)

    def prepare(
        self,
        side: str,
        starts: np.ndarray,
        columns: np.ndarray,
        values: np.ndarray,
        param_buffer: np.ndarray,
        width: int,
    ) -> SparseRows:
        """Prepare the CSR parts of at least one row, with the facts for that ``side``."""
        n_rows = len(starts) - 1
        n_entries = len(values) + n_rows
        rows = SparseRows(
            starts=starts + np.arange(n_rows + 1, dtype=np.int64),
            columns=np.empty(n_entries, np.int64),
            values=np.empty(n_entries, values.dtype),
            facts=np.zeros((self.n_facts, round_up(n_rows, LANES))),
            marks=np.empty((n_entries, self.n_marks)),
        )
        columns = np.require(columns, np.int64, ["C", "A"])
        is_y = int(side == "y")
        kernel = _prepare_loop(self)
        kernel((is_y, columns, values, param_buffer, width, self.scratch(rows), *rows))
        return rows

    def paired(
        self, x: SparseRows, y: SparseRows, param_buffer: np.ndarray, width: int
    ) -> np.ndarray:
        """Return the values for row i of ``x`` and row i of ``y``."""
        out = np.empty(len(x.starts) - 1, self.dtype)
        _paired_loop(self)((out, param_buffer, width, self.scratch(x, y), *x, *y))
        return out

    # The methods below write a kernel's code.

    def scope_at(self, param_buffer: Pointer, width: Value, column: Value) -> Scope:
        """Return a scope that knows the parameters at one column."""
        vectors = vector_pointers(self.parameters, param_buffer, width)
        scalars = scalar_scope(self.parameters, param_buffer)
        return scalars.given({node: vector[column] for node, vector in vectors.items()})

    def gather(
        self, param_buffer: Pointer, width: Value, columns: Pointer, length: Value, room: Pointer
    ) -> Pointer:
        """Return a parameter buffer for some of the columns, as if they were a dense row."""
        if not self.parameters.vectors:
            return param_buffer
        code = param_buffer.code
        gathered = room.view(param_buffer.element)
        gathered.copy_from(param_buffer, code.constant(len(self.parameters.scalars)))
        sources = vector_pointers(self.parameters, param_buffer, width)
        with code.loop(0, length) as index:
            column = columns[index].at_most(width - 1)  # Any column will do for a blank.
            for node, target in vector_pointers(self.parameters, gathered, length).items():
                target[index] = sources[node][column]
        return gathered

    def merged_value(
        self, param_buffer: Pointer, width: Value, room: Pointer, x: Row, y: Row
    ) -> Value:
        """Return the dense formula's value on the columns that either row stores, and one blank."""
        merge = param_buffer.code.function(self._write_merge)
        return merge(param_buffer, width, room, *x, *y)

    def _write_merge(
        self, code: Code, param_buffer: Pointer, width: Value, room: Pointer, *fields: Argument
    ) -> Value:
        n_fields = len(Row._fields)
        x = Row._make(fields[:n_fields])
        y = Row._make(fields[n_fields:])
        max_length = x.n_stored + y.n_stored + 1
        columns = room
        x_values = (room + max_length).view(x.values.element)
        y_values = (room + 2 * max_length).view(y.values.element)

        # The loop ends with the column of the two blanks.
        x_cursor = _Cursor(x)
        y_cursor = _Cursor(y)
        count = code.variable(0)
        column = code.variable(-1)
        with code.repeat_while(lambda: column.value < width):
            x_column = x_cursor.next_column()
            y_column = y_cursor.next_column()
            column.value = x_column.at_most(y_column)
            columns[count.value] = column.value
            x_values[count.value] = x_cursor.take(x_column.eq(column.value))
            y_values[count.value] = y_cursor.take(y_column.eq(column.value))
            count.value = count.value + 1

        # If the two rows store every column between them, the blank stands for none.
        length = count.value.at_most(width)
        gathered = self.gather(
            param_buffer, width, columns, length, room + _MERGED_ARRAYS * max_length
        )
        return pair_value(self.formula, self.parameters, gathered, length, x_values, y_values)


def _as_x(node: Expr) -> Expr:
    """Return the same reduction for the row x, so that the two sides can share its line."""
    return substitute(node, {Y: X, Y_WORD: X_WORD})


def term_at(scope: Scope, tally: Tally, x: Value, y: Value) -> Value:
    """Return a tally's term for these two values."""
    return scope.given({X: x, X_WORD: x, Y: y, Y_WORD: y}).evaluate(tally.term)


def term_alone(scope: Scope, tally: Tally, side: str, value: Value) -> Value:
    """Return a tally's term for a value of one side, where the other side is 0."""
    zero = value.like(0)
    x, y = (value, zero) if side == "x" else (zero, value)
    return tally.alone(term_at(scope, tally, x, y))


class _RowPreparer:
    """Writes the preparation of row ``i``, whose place in ``rows`` is still empty."""

    def __init__(
        self, sparse: SparseFormula, rows: SparseRows, i: Value, param_buffer: Pointer, width: Value
    ) -> None:
        self.sparse = sparse
        self.rows = rows
        self.i = i
        self.param_buffer = param_buffer
        self.width = width
        self.code = i.code
        self.row = Row.of(rows, i)

    def copy_entries(self, columns: Array, values: Array) -> None:
        """Copy the row from the arrays of a CSR matrix, and add its blank."""
        row = self.row
        first = self.rows.starts.data[self.i] - self.i  # Each earlier row has gained a blank.
        row.columns.copy_from(columns.data + first, row.n_stored)
        row.values.copy_from(values.data + first, row.n_stored)
        row.columns[row.n_stored] = self.width
        row.values[row.n_stored] = 0

    def map_and_add_up(self, scratch: Pointer) -> None:
        """Run the row maps in place, and store the reductions that need this row alone."""
        sparse = self.sparse
        row = self.row
        length = (row.n_stored + 1).at_most(self.width)
        gathered = sparse.gather(self.param_buffer, self.width, row.columns, length, scratch)
        along_row = partial(AlongRows.of, sparse.parameters, gathered, length, x=row.values)
        for expression in sparse.maps:
            along_row().each_feature(expression, row.values.__setitem__)
        prepared = along_row()
        for node in (*sparse.parts.totals["x"], *sparse.parts.totals["y"]):
            line = self.rows.facts.row(sparse.total_line(node))
            line[self.i] = prepared.evaluate(_as_x(node)).cast(F64)

    def store_facts(self, side: str) -> None:
        """Store each tally's facts about the row, and the marks of its entries."""
        row = self.row
        is_prepared = row.values[row.n_stored].eq(0)
        share_stored = row.n_stored.cast(F64) / self.width.cast(F64)
        for tally in self.sparse.tallies:
            each_term = partial(self._each_term, tally, side)
            first_fact, *other_facts = tally.facts(self.code, each_term, share_stored)
            facts = [is_prepared.select(first_fact, math.nan), *other_facts]
            for line, fact in zip(self.sparse.tally_lines(tally, side), facts, strict=True):
                self.rows.facts.row(line)[self.i] = fact

    @contextmanager
    def _each_term(self, tally: Tally, side: str) -> Iterator[tuple[Value, Pointer]]:
        row = self.row
        with self.code.loop(0, row.n_stored) as entry:
            scope = self.sparse.scope_at(self.param_buffer, self.width, row.columns[entry])
            all_marks = self.rows.marks.row(self.rows.starts.data[self.i] + entry)
            own_marks = all_marks + self.sparse.mark_places(tally).start
            yield term_alone(scope, tally, side, row.values[entry]), own_marks


@bounded_cache
def _prepare_loop(sparse: SparseFormula) -> Kernel:
    """Return the kernel that fills ``SparseRows``, whose starts are given, for either side."""

    def write(
        code: Code,
        is_y: Value,
        columns: Array,
        values: Array,
        param_buffer: Array,
        width: Value,
        scratch: Array,
        *fields: Array,
    ) -> None:
        rows = SparseRows._make(fields)
        with code.loop(0, rows.starts.shape[0] - 1) as i:
            preparer = _RowPreparer(sparse, rows, i, param_buffer.data, width)
            preparer.copy_entries(columns, values)
            preparer.map_and_add_up(scratch.data)
            with code.branch(is_y.ne(0)) as (for_y, for_x):
                with for_y:
                    preparer.store_facts("y")
                with for_x:
                    preparer.store_facts("x")

    rows = sparse.row_types
    param_buffer = ArrayType(sparse.dtype, 2)
    scratch = ArrayType(np.int64, 1)
    types = [INTEGER, rows.columns, rows.values, param_buffer, INTEGER, scratch, *rows]
    return build_kernel(write, types, "sparse rows", *sparse.identity)


@bounded_cache
def _paired_loop(sparse: SparseFormula) -> Kernel:
    """Return the kernel that merges row i of x with row i of y."""

    def write(
        code: Code, out: Array, param_buffer: Array, width: Value, scratch: Array, *fields: Array
    ) -> None:
        n_fields = len(SparseRows._fields)
        x = SparseRows._make(fields[:n_fields])
        y = SparseRows._make(fields[n_fields:])
        with code.loop(0, out.shape[0]) as i:
            out.data[i] = sparse.merged_value(
                param_buffer.data, width, scratch.data, Row.of(x, i), Row.of(y, i)
            )

    out = ArrayType(sparse.dtype, 1)
    param_buffer = ArrayType(sparse.dtype, 2)
    scratch = ArrayType(np.int64, 1)
    types = [out, param_buffer, INTEGER, scratch, *sparse.row_types, *sparse.row_types]
    return build_kernel(write, types, "sparse pairs", *sparse.identity)
