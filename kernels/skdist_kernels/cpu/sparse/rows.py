"""Sparse rows: their preparation, and the exact value of one pair by merging two of them.

Prepared rows are ``(starts, columns, values, facts, marks)``. Each row ends in a *blank*, one more
entry that stands for all the columns which the row does not store. Its column is the width. Its
value is what the preparation made of 0: that is 0, or NaN in a row that cannot be prepared.
``facts`` has a line for each number that the main loop needs of a row, and a column for each row.
``marks`` has a row for each entry, which most formulas leave empty.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from skdist_kernels.cpu.dense.along_rows import (
    AlongRows,
    pair_value,
    scalar_scope,
    vector_pointers,
)
from skdist_kernels.cpu.dense.pair_loop import row_dtype
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, I64, Array, Code, Pointer, Value, type_of
from skdist_kernels.cpu.llvm.render import Scope
from skdist_kernels.cpu.sparse.tallies import Tally, tally_for
from skdist_kernels.expression import X_WORD, Y_WORD, Expr, X, Y, substitute
from skdist_kernels.formula import Contraction, Formula, Parameters
from skdist_kernels.lazy import bounded_cache, cached_property

LANES = 8
"""The epilogue takes this many pairs at once. ``facts`` is padded to a multiple of it."""


class SparseRows(NamedTuple):
    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    facts: np.ndarray
    marks: np.ndarray


class Row(NamedTuple):
    """One prepared row inside a kernel."""

    columns: Pointer
    values: Pointer
    n_stored: Value

    @classmethod
    def of(cls, rows: Any, index: Value) -> Row:
        starts, columns, values = (each.data for each in rows[:3])
        first = starts[index]
        return cls(columns + first, values + first, starts[index + 1] - first - 1)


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
        return Contraction([self.formula.value, *self.formula.guards[:1]])

    @cached_property
    def tallies(self) -> list[Tally]:
        return [tally_for(node, type_of(self.dtype)) for node in self.parts.joint]

    @cached_property
    def _lines(self) -> dict[Any, range]:
        sizes: dict[Any, int] = {}
        for side in "xy":
            sizes |= {_as_x(node): 1 for node in self.parts.totals[side]}
            sizes |= {(tally.node, side): tally.n_facts for tally in self.tallies}
        stops = np.cumsum(list(sizes.values())).tolist()
        return {key: range(stop - sizes[key], stop) for key, stop in zip(sizes, stops, strict=True)}

    @property
    def n_facts(self) -> int:
        return sum(map(len, self._lines.values()))

    @cached_property
    def n_marks(self) -> int:
        return sum(tally.n_marks for tally in self.tallies)

    def mark_places(self, tally: Tally) -> range:
        first = sum(each.n_marks for each in self.tallies[: self.tallies.index(tally)])
        return range(first, first + tally.n_marks)

    def total_line(self, node: Expr) -> int:
        """The line of ``facts`` for a reduction over one row."""
        return self._lines[_as_x(node)][0]

    def tally_lines(self, tally: Tally, side: str) -> range:
        return self._lines[tally.node, side]

    def row_arguments(self) -> list[Any]:
        indices, values = ArrayType(np.int64, 1), ArrayType(row_dtype(self.formula, self.dtype), 1)
        return [indices, indices, values, *[ArrayType(np.float64, 2)] * 2]

    def scratch(self, *operands: SparseRows) -> np.ndarray:
        """Room to merge a row of each operand."""
        n_entries = sum(int((rows.starts[1:] - rows.starts[:-1]).max()) for rows in operands)
        per_entry = 3 + len(self.parameters.vectors)
        return np.empty(n_entries * per_entry + len(self.parameters.scalars), np.int64)

    def prepare(
        self,
        side: str,
        starts: np.ndarray,
        columns: np.ndarray,
        values: np.ndarray,
        param_buffer: Any,
        width: int,
    ) -> SparseRows:
        """Prepare the CSR parts of at least one row, with the facts for that ``side``."""
        n_rows = len(starts) - 1
        rows = SparseRows(
            starts + np.arange(n_rows + 1, dtype=np.int64),
            np.empty(len(values) + n_rows, np.int64),
            np.empty(len(values) + n_rows, values.dtype),
            np.zeros((self.n_facts, n_rows + -n_rows % LANES)),
            np.empty((len(values) + n_rows, self.n_marks)),
        )
        columns = np.require(columns, np.int64, ["C", "A"])
        _prepare_loop(self)(
            (int(side == "y"), columns, values, param_buffer, width, self.scratch(rows), *rows)
        )
        return rows

    def paired(
        self, x: SparseRows, y: SparseRows, param_buffer: np.ndarray, width: int
    ) -> np.ndarray:
        """The values for row i and row i."""
        out = np.empty(len(x.starts) - 1, self.dtype)
        _paired_loop(self)((out, param_buffer, width, self.scratch(x, y), *x, *y))
        return out

    def scope_at(self, param_buffer: Pointer, width: Value, column: Value) -> Scope:
        """A scope that knows the parameters at one column."""
        vectors = vector_pointers(self.parameters, param_buffer, width)
        scalars = scalar_scope(self.parameters, param_buffer)
        return scalars.given({node: vector[column] for node, vector in vectors.items()})

    def gather(
        self, param_buffer: Pointer, width: Value, columns: Pointer, length: Value, room: Pointer
    ) -> Pointer:
        """A parameter buffer for some of the columns, as if they were a dense row."""
        if not self.parameters.vectors:
            return param_buffer
        code, room = param_buffer.code, room.view(param_buffer.element)
        room.copy_from(param_buffer, code.constant(len(self.parameters.scalars)))
        sources = vector_pointers(self.parameters, param_buffer, width)
        with code.loop(0, length) as index:
            column = columns[index].at_most(width - 1)  # Any column will do for a blank.
            for node, target in vector_pointers(self.parameters, room, length).items():
                target[index] = sources[node][column]
        return room

    def merged_value(
        self, param_buffer: Pointer, width: Value, room: Pointer, x: Row, y: Row
    ) -> Value:
        """The dense formula, on the columns that either row stores and one blank."""

        def write(
            code: Code, param_buffer: Pointer, width: Value, room: Pointer, *rows: Any
        ) -> Value:
            pair = Row(*rows[:3]), Row(*rows[3:])
            most = pair[0].n_stored + pair[1].n_stored + 1
            merged = [(room + most * place).view(x.values.element) for place in (1, 2)]
            blanks = [row.values[row.n_stored] for row in pair]
            cursors = [code.variable(0) for _ in pair]
            count, column = code.variable(0), code.variable(-1)
            with code.repeat_while(lambda: column.value < width):
                heads = [row.columns[at.value] for row, at in zip(pair, cursors, strict=True)]
                column.value = room[count.value] = heads[0].at_most(heads[1])
                for row, at, head, blank, out in zip(pair, cursors, heads, blanks, merged):
                    is_next = head.eq(column.value)
                    out[count.value] = is_next.select(row.values[at.value], blank)
                    at.value = at.value + is_next.cast(I64)
                count.value = count.value + 1
            length = count.value.at_most(width)
            own = self.gather(param_buffer, width, room, length, room + 3 * most)
            return pair_value(self.formula, self.parameters, own, length, *merged)

        return param_buffer.code.function(write)(param_buffer, width, room, *x, *y)


def _as_x(node: Expr) -> Expr:
    return substitute(node, {Y: X, Y_WORD: X_WORD})


def term_at(scope: Scope, tally: Tally, x: Value, y: Value) -> Value:
    return scope.given({X: x, X_WORD: x, Y: y, Y_WORD: y}).evaluate(tally.term)


def term_alone(scope: Scope, tally: Tally, side: str, value: Value) -> Value:
    pair = (value, value.like(0)) if side == "x" else (value.like(0), value)
    return tally.alone(term_at(scope, tally, *pair))


@bounded_cache
def _prepare_loop(sparse: SparseFormula) -> Kernel:
    def write(code: Code, is_y: Value, columns: Array, values: Array, *arguments: Any) -> None:
        param_buffers, width, scratch, *rows = arguments
        param_buffer, (facts, marks) = param_buffers.data, rows[3:]

        @contextmanager
        def each_term(i: Value, tally: Tally, side: str) -> Iterator[tuple[Value, Pointer]]:
            row = Row.of(rows, i)
            with code.loop(0, row.n_stored) as entry:
                scope = sparse.scope_at(param_buffer, width, row.columns[entry])
                own = marks.row(rows[0].data[i] + entry) + sparse.mark_places(tally).start
                yield term_alone(scope, tally, side, row.values[entry]), own

        with code.loop(0, rows[0].shape[0] - 1) as i:
            row, first = Row.of(rows, i), rows[0].data[i] - i
            row.columns.copy_from(columns.data + first, row.n_stored)
            row.values.copy_from(values.data + first, row.n_stored)
            row.columns[row.n_stored], row.values[row.n_stored] = width, 0
            length = (row.n_stored + 1).at_most(width)
            own = sparse.gather(param_buffer, width, row.columns, length, scratch.data)
            along = partial(AlongRows.of, sparse.parameters, own, length, x=row.values)
            for expression in sparse.maps:
                along().each_feature(expression, row.values.__setitem__)
            prepared = along()
            for node in (*sparse.parts.totals["x"], *sparse.parts.totals["y"]):
                facts.row(sparse.total_line(node))[i] = prepared.evaluate(_as_x(node)).cast(F64)
            is_sound = row.values[row.n_stored].eq(0)
            share = row.n_stored.cast(F64) / width.cast(F64)
            for tally, side in itertools.product(sparse.tallies, "xy"):
                with code.when(is_y.eq(side == "y")):
                    head, *rest = tally.facts(code, partial(each_term, i, tally, side), share)
                    found = [is_sound.select(head, math.nan), *rest]
                    for line, fact in zip(sparse.tally_lines(tally, side), found, strict=True):
                        facts.row(line)[i] = fact

    rows = sparse.row_arguments()
    arguments = [INTEGER, *rows[1:3], *shared_arguments(sparse), *rows]
    return build_kernel(write, arguments, "sparse rows", *sparse.identity)


def shared_arguments(sparse: SparseFormula) -> list[Any]:
    """The types of ``param_buffer, width, scratch``."""
    return [ArrayType(sparse.dtype, 2), INTEGER, ArrayType(np.int64, 1)]


@bounded_cache
def _paired_loop(sparse: SparseFormula) -> Kernel:
    def write(
        code: Code, out: Array, param_buffer: Array, width: Value, scratch: Array, *rows: Any
    ) -> None:
        with code.loop(0, out.shape[0]) as i:
            pair = Row.of(rows[:5], i), Row.of(rows[5:], i)
            out.data[i] = sparse.merged_value(param_buffer.data, width, scratch.data, *pair)

    arguments = [ArrayType(sparse.dtype, 1), *shared_arguments(sparse), *sparse.row_arguments() * 2]
    return build_kernel(write, arguments, "sparse pairs", *sparse.identity)
