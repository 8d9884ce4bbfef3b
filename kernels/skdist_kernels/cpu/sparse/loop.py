"""The loop over sparse rows, whose work follows the shared columns and the result.

::

    index the entries of y by column
    for each row of x:
        for each of its entries, and each entry of y in that column: step the pair's tallies
        run the epilogue on the tallies and the facts of the rows, and flag inaccurate pairs
        recompute those by merging their two rows
        hand the row of values to the sink

The index is ``(buckets, records, factor, shift)``. Column c is in the bucket
``c * factor >> shift``, so that its size follows the entries however wide the rows are. A record
is a key, ``column * MAX_ROWS + row``, and then the value and its marks.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from skdist_kernels.cpu.dense.along_rows import scalar_scope
from skdist_kernels.cpu.dense.pair_loop import group_size
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, F64, GOLDEN_RATIO, I8, I64, Code, Pointer, Value
from skdist_kernels.cpu.llvm.render import Scope
from skdist_kernels.cpu.llvm.transpose import joined
from skdist_kernels.cpu.sinks.base import Sink
from skdist_kernels.cpu.sparse.rows import (
    LANES,
    Row,
    SparseFormula,
    SparseRows,
    shared_arguments,
    term_alone,
    term_at,
)
from skdist_kernels.cpu.sparse.tallies import Tally
from skdist_kernels.expression import Expr
from skdist_kernels.lazy import bounded_cache

MAX_ROWS = 4096
"""In one index. The tallies of so many pairs stay in a core's own caches."""
_INDEX_ARGUMENTS = [ArrayType(np.int64, 1), ArrayType(np.int64, 2), INTEGER, INTEGER]
_LOOK_AHEAD = 6

Index = tuple[np.ndarray, np.ndarray, int, int]
Step = Callable[[list[Value], list[Pointer]], None]


@cache
def _index_loop(dtype: np.dtype, n_marks: int) -> Kernel:
    """A counting sort. ``buckets`` starts as zeros, with a spare place at its end."""

    def write(code: Code, *arguments: Any) -> None:
        *rows, marks, buckets, records, factor, shift = arguments

        def each_entry(offset: int, take: Any) -> None:
            with code.loop(0, rows[0].shape[0] - 1) as j:
                row = Row.of(rows, j)
                with code.loop(0, row.n_stored) as entry:
                    column = row.columns[entry]
                    cursor = buckets.data + (((column * factor) >> shift) + offset)
                    place = cursor[0]
                    cursor[0] = place + 1
                    at = records.data + (2 + n_marks) * place
                    take(at, column * MAX_ROWS + j, rows[0].data[j] + entry)

        def record(at: Pointer, key: Value, entry: Value) -> None:
            at[0], (at + 1).view(rows[2].data.element)[0] = key, rows[2].data[entry]
            for index in range(n_marks):
                at.view(F64)[2 + index] = marks.row(entry)[index]

        each_entry(2, lambda *unused: None)
        with code.loop(1, buckets.shape[0]) as bucket:
            buckets.data[bucket] = buckets.data[bucket] + buckets.data[bucket - 1]
        each_entry(1, record)

    rows = [ArrayType(np.int64, 1), ArrayType(np.int64, 1), ArrayType(dtype, 1)]
    return build_kernel(
        write, [*rows, ArrayType(np.float64, 2), *_INDEX_ARGUMENTS], "sparse index", n_marks
    )


def build_index(rows: SparseRows, width: int) -> Index:
    # With this many buckets, two columns whose keys wrap around to one are in different ones.
    bits = max(len(rows.values), MAX_ROWS).bit_length()
    size, factor, shift = (width, 1, 0) if width < 2**bits else (2**bits, GOLDEN_RATIO, 64 - bits)
    n_entries, n_marks = rows.marks.shape
    records = np.empty((n_entries, 2 + n_marks), np.int64)
    index = np.zeros(size + 2, np.int64), records, factor, shift
    _index_loop(rows.values.dtype, n_marks)((*rows[:3], rows.marks, *index))
    return index


class _Writer:
    """Writes the body of the kernel."""

    def __init__(self, sparse: SparseFormula, sink: Sink, code: Code, *arguments: Any) -> None:
        self.sparse, self.code = sparse, code
        cells, values, flags, param_buffer, self.width, scratch, self.top = arguments[:7]
        self.x, self.y, self.index = arguments[7:12], arguments[12:17], arguments[17:21]
        self.sink: Sink = sink.bind(code, code.constant(0), arguments[21:])
        self.param_buffer, self.scratch = param_buffer.data, scratch.data
        self.values, self.flags = values.data, flags.data
        self.n_columns = self.y[0].shape[0] - 1
        self.cells, self.n_cells = cells.data.aligned(), _count_cells(sparse)
        places = iter(range(self.n_cells))
        self.places = {each: [next(places) for _ in range(each.n_cells)] for each in sparse.tallies}

    def write(self) -> Value:
        n_merged = self.code.variable(0)
        with self.code.loop(0, self.x[0].shape[0] - 1) as i:
            first = self.sink.first_column(self.top + i)
            with self.code.when(first < self.n_columns):
                self._step(i, first)

                def write_row(values: Pointer) -> None:
                    with self.code.when(self._write_epilogue(i, first, values).ne(0)):
                        n_merged.value = n_merged.value + self._write_recompute(i, first, values)

                self.sink.fill_row(self.top + i, self.values, self.n_columns, write_row)
        return n_merged.value

    def _facts(self, tally: Tally, side: str, index: Value, width: int = 1) -> list[Value]:
        facts = (self.x if side == "x" else self.y)[3]
        return [facts.row(line).load(index, width) for line in self.sparse.tally_lines(tally, side)]

    def _totals(self, scope: Scope, side: str, index: Value, width: int) -> dict[Expr, Value]:
        facts = (self.x if side == "x" else self.y)[3]
        return {
            node: facts.row(self.sparse.total_line(node))
            .load(index, width)
            .cast(scope.element(node))
            for node in self.sparse.parts.totals[side]
        }

    def _step(self, i: Value, first: Value) -> None:
        code, tallies, row = self.code, self.sparse.tallies, Row.of(self.x, i)
        buckets, _, factor, shift = self.index

        def bucket_of(entry: Value) -> Pointer:
            return buckets.data + ((row.columns[entry] * factor) >> shift)

        # Listed with no branch, the entries that meet nothing cost no mispredicted one.
        met, n_met = self.scratch, code.variable(0)
        with code.loop(0, row.n_stored) as entry:
            bucket, met[n_met.value] = bucket_of(entry), entry
            n_met.value = n_met.value + (bucket[0] < bucket[1]).cast(I64)
        with code.loop(0, n_met.value) as place:
            entry, later = met[place], met[(place + _LOOK_AHEAD).at_most(n_met.value - 1)]
            coming = self._record(bucket_of(later)[0])
            for line in range(3):
                (coming + 8 * line).prefetch()
            column, x, bucket = row.columns[entry], row.values[entry], bucket_of(entry)
            scope = self.sparse.scope_at(self.param_buffer, self.width, column)
            x_alone = [term_alone(scope, tally, "x", x) for tally in tallies]
            marks = self.x[4].row(self.x[0].data[i] + entry)
            x_marks = [marks[place] for place in range(self.sparse.n_marks)]
            step = functools.partial(self._step_pairs, scope, x, x_alone, x_marks)
            self._each_record(bucket, column, first, step)

    def _record(self, place: Value) -> Pointer:
        return self.index[1].data + (2 + self.sparse.n_marks) * place

    def _each_record(self, bucket: Pointer, column: Value, first: Value, step: Step) -> None:
        """Call ``step`` with the rows from ``first`` on that store ``column``, a few at a time."""
        code, place, stop = self.code, self.code.variable(bucket[0]), bucket[1]
        size = group_size(self.sparse.formula)

        def read(count: int) -> tuple[list[Value], list[Pointer]]:
            records = [self._record(place.value + member) for member in range(count)]
            return [each[0] - column * MAX_ROWS for each in records], records

        def are_wanted(rows: list[Value]) -> Value:
            # The key of another column in this bucket gives a row far out of range.
            return (functools.reduce(operator.or_, rows) & -MAX_ROWS).eq(0) & (rows[0] >= first)

        with code.repeat_while(lambda: place.value < stop):
            if size > 1:
                goes_on = code.variable(place.value + size <= stop)
                with code.repeat_while(lambda: goes_on.value):
                    rows, records = read(size)
                    is_whole = are_wanted(rows)
                    with code.when(is_whole, likely=True):
                        step(rows, records)
                        place.value = place.value + size
                    goes_on.value = is_whole & (place.value + size <= stop)
            end = (place.value + size).at_most(stop) if size > 1 else stop
            with code.repeat_while(lambda: place.value < end):
                rows, records = read(1)
                with code.when(are_wanted(rows), likely=True):
                    step(rows, records)
                place.value = place.value + 1

    def _step_pairs(
        self,
        scope: Scope,
        x: Value,
        x_alone: list[Value],
        x_marks: list[Value],
        rows: list[Value],
        records: list[Pointer],
    ) -> None:
        """Step the tallies of x's row with ``rows``, one in each lane."""

        def field(index: int, element: Any) -> Value:
            return joined([(record + index).view(element)[0] for record in records])

        n_cells, y = self.n_cells, field(1, x.element)
        before = joined([self.cells.load(j * n_cells, n_cells) for j in rows])
        after: list[Value] = []
        for tally, alone in zip(self.sparse.tallies, x_alone, strict=True):
            places = self.sparse.mark_places(tally)
            after += tally.step(
                [before.shuffle(range(cell, before.width, n_cells)) for cell in self.places[tally]],
                tally.joint(term_at(scope, tally, x, y)),
                (alone, term_alone(scope, tally, "y", y)),
                ([x_marks[k] for k in places], [field(2 + k, F64) for k in places]),
            )
        for member, j in enumerate(rows if after else ()):
            cells = after[0].shuffle([member]).spread(n_cells)
            for cell, values in enumerate(after[1:], 1):
                cells = cells.with_lane(cell, values.shuffle([member]))
            self.cells[j * n_cells] = cells

    def _write_epilogue(self, i: Value, first: Value, values: Pointer) -> Value:
        """Fill ``values`` and ``flags``, clear the cells, and give all the flags or-ed."""
        code, formula = self.code, self.sparse.formula
        outer = scalar_scope(self.sparse.parameters, self.param_buffer)
        outer = outer.given(self._totals(outer, "x", i, 1))
        of_x = [self._facts(tally, "x", i) for tally in self.sparse.tallies]
        flagged = code.variable(code.constant(0, I8))
        with code.loop(first & -LANES, self.n_columns, LANES) as j:
            known, tests = self._totals(outer, "y", j, LANES), []
            all_cells = self.cells.load(j * self.n_cells, self.n_cells * LANES)
            self.cells[j * self.n_cells] = all_cells.like(0)
            for tally, facts in zip(self.sparse.tallies, of_x, strict=True):
                cells = [
                    all_cells.shuffle(range(k, all_cells.width, self.n_cells))
                    for k in self.places[tally]
                ]
                value, guards = tally.epilogue(cells, facts, self._facts(tally, "y", j, LANES))
                known[tally.node] = value.cast(outer.element(tally.node))
                tests.append(guards)
            scope = outer.given(known)
            self._put(values, j, first, scope.evaluate(formula.value).spread(LANES))
            tests += map(scope.evaluate, formula.guards[:1])
            if tests:
                inaccurate = (~functools.reduce(operator.and_, tests)).spread(LANES).view(I8)
                self.flags[j // LANES] = inaccurate
                flagged.value = flagged.value | inaccurate
        return flagged.value

    def _write_recompute(self, i: Value, first: Value, values: Pointer) -> Value:
        """Merge the rows of each flagged pair, and count those pairs."""
        code, count = self.code, self.code.variable(0)
        with code.loop(first & -LANES, self.n_columns, LANES) as left:
            flags = self.flags[left // LANES].cast(left.element, signed=False)
            stop = flags.eq(0).select(0, (left + LANES).at_most(self.n_columns))
            with (
                code.loop(left.at_least(first), stop) as j,
                code.when((flags >> (j - left) & 1).ne(0)),
            ):
                pair = Row.of(self.x, i), Row.of(self.y, j)
                values[j] = self.sparse.merged_value(
                    self.param_buffer, self.width, self.scratch, *pair
                )
                count.value = count.value + 1
        return count.value

    def _put(self, values: Pointer, j: Value, first: Value, lanes: Value) -> None:
        code, stop = self.code, self.n_columns
        with code.branch((first <= j) & (j + LANES <= stop), likely=True) as (then, otherwise):
            with then:
                values[j] = lanes
            with otherwise:
                spare = code.stack(lanes.element, LANES)
                spare[0] = lanes
                with code.loop(first.at_least(j), stop.at_most(j + LANES)) as column:
                    values[column] = spare[column - j]


def _count_cells(sparse: SparseFormula) -> int:
    """For each pair. They lie side by side, so that a step touches one cache line."""
    return max(sum(tally.n_cells for tally in sparse.tallies), 1)


class SparseLoop:
    """A compiled loop for one formula and kind of sink."""

    def __init__(self, sparse: SparseFormula, sink: Sink) -> None:
        self.sparse = sparse
        buffers = [ArrayType(np.float64, 1), ArrayType(sparse.dtype, 1), ArrayType(np.uint8, 1)]
        arguments = [*buffers, *shared_arguments(sparse), INTEGER, *sparse.row_arguments() * 2]
        arguments += [*_INDEX_ARGUMENTS, *sink.types(sparse.dtype)]
        self._kernel = build_kernel(
            lambda *given: _Writer(sparse, sink, *given).write(),
            arguments,
            *("sparse", sink.digest, *sparse.identity),
        )

    def __call__(
        self,
        x: SparseRows,
        top: int,
        y: SparseRows,
        index: Index,
        param_buffer: np.ndarray,
        width: int,
        sink_arguments: tuple[Any, ...],
    ) -> int:
        """Run ``x``, from row ``top`` of the sink's block, against ``y``, and count the merges."""
        sparse, padded = self.sparse, y.facts.shape[1]
        cells = np.zeros(_count_cells(sparse) * padded + CACHE_LINE // 8)
        buffers = cells, np.empty(padded, sparse.dtype), np.empty(padded // LANES, np.uint8)
        shared = param_buffer, width, sparse.scratch(x, y)
        return self._kernel((*buffers, *shared, top, *x, *y, *index, *sink_arguments))


@bounded_cache
def sparse_loop(sparse: SparseFormula, sink: Sink) -> SparseLoop:
    return SparseLoop(sparse, sink)
