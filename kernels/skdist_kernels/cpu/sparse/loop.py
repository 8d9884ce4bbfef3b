"""The loop over sparse rows, whose work follows the shared columns and the result.

::

    for each row of x:
        for each of its entries, and each entry of y in that column: step the pair's tallies
        run the epilogue on the tallies and the facts of the rows, and flag inaccurate pairs
        recompute those by merging their two rows
        hand the row of values to the sink

The entries of y in a column come from an ``InvertedIndex``.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.dense.along_rows import scalar_scope
from skdist_kernels.cpu.dense.pair_loop import group_size
from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, F64, I8, I64, Code, Element, Pointer, Value
from skdist_kernels.cpu.llvm.render import Scope
from skdist_kernels.cpu.llvm.transpose import joined
from skdist_kernels.cpu.sinks.base import BlockArguments, Sink
from skdist_kernels.cpu.sparse.inverted_index import (
    FIRST_MARK_FIELD,
    INDEX_TYPES,
    KEY_FIELD,
    MAX_ROWS,
    VALUE_FIELD,
    InvertedIndex,
)
from skdist_kernels.cpu.sparse.rows import (
    LANES,
    Row,
    SparseFormula,
    SparseRows,
    term_alone,
    term_at,
)
from skdist_kernels.cpu.sparse.tallies import Entry, Tally
from skdist_kernels.expression import Expr
from skdist_kernels.lazy import bounded_cache

_ENTRIES_AHEAD = 6
_PREFETCHED_LINES = 3
"""So many cache lines of the records are asked for, for the entry of x that is so many ahead."""
_CELL_BYTES = 8


class _OwnArguments(NamedTuple):
    """The kernel's first arguments. The rows x and y, their index and the sink's own follow.

    Attributes
    ----------
    cells : the running numbers of the tallies, for each row of y. They are 0 between two rows of x.
    values, flags : room for a row of distances, and for a bit that marks each inaccurate one.
    param_buffer, width : the formula's parameters, and the number of columns.
    scratch : room to merge two rows.
    top : the row of the sink's block at which x starts.
    """

    cells: Argument
    values: Argument
    flags: Argument
    param_buffer: Argument
    width: Argument
    scratch: Argument
    top: Argument


class _Matches(NamedTuple):
    """Some records in the bucket of a column, and the rows of y that their keys give."""

    records: list[Pointer]
    rows: list[Value]

    def field(self, index: int, element: Element) -> Value:
        """Load one field, with a lane for each record."""
        return joined([(record + index).view(element)[0] for record in self.records])


class _Writer:
    """Writes the body of the kernel. Row ``i`` of x needs the columns from ``first`` on."""

    def __init__(self, sparse: SparseFormula, sink: Sink, code: Code, *arguments: Argument) -> None:
        remaining = iter(arguments)
        self.args = _OwnArguments._make(next(remaining) for _ in _OwnArguments._fields)
        self.x = SparseRows._make(next(remaining) for _ in SparseRows._fields)
        self.y = SparseRows._make(next(remaining) for _ in SparseRows._fields)
        self.index = InvertedIndex._make(next(remaining) for _ in InvertedIndex._fields)
        self.sink = sink.bind(code, code.constant(0), list(remaining))

        self.sparse = sparse
        self.code = code
        self.param_buffer = self.args.param_buffer.data
        self.n_columns = self.y.starts.shape[0] - 1
        self.cells = self.args.cells.data.aligned()
        self.n_cells = _count_cells(sparse)
        free_places = iter(range(self.n_cells))
        self.cell_places = {
            tally: [next(free_places) for _ in range(tally.n_cells)] for tally in sparse.tallies
        }

    def write(self) -> Value:
        """Write the loop over the rows of x, and return the number of pairs that were merged."""
        code = self.code
        n_merged = code.variable(0)
        with code.loop(0, self.x.starts.shape[0] - 1) as i:
            block_row = self.args.top + i
            first = self.sink.first_column(block_row)

            def write_row(values: Pointer) -> None:
                any_flags = self._write_epilogue(i, first, values)
                with code.when(any_flags.ne(0)):
                    n_merged.value = n_merged.value + self._write_recompute(i, first, values)

            with code.when(first < self.n_columns):
                self._write_steps(i, first)
                self.sink.fill_row(block_row, self.args.values.data, self.n_columns, write_row)
        return n_merged.value

    def _load_facts(self, tally: Tally, side: str, index: Value, width: int = 1) -> list[Value]:
        """Load a tally's facts about ``width`` rows of one side."""
        rows = self.x if side == "x" else self.y
        lines = self.sparse.tally_lines(tally, side)
        return [rows.facts.row(line).load(index, width) for line in lines]

    def _load_totals(self, scope: Scope, side: str, index: Value, width: int) -> dict[Expr, Value]:
        """Load the reductions that need one row alone, for ``width`` rows of one side."""
        rows = self.x if side == "x" else self.y
        totals = {}
        for node in self.sparse.parts.totals[side]:
            line = rows.facts.row(self.sparse.total_line(node))
            totals[node] = line.load(index, width).cast(scope.element(node))
        return totals

    def _cells_of(self, tally: Tally, all_cells: Value) -> list[Value]:
        """Pick a tally's cells, with a lane for each pair, from the cells of several pairs."""
        places = self.cell_places[tally]
        return [all_cells.shuffle(range(place, all_cells.width, self.n_cells)) for place in places]

    def _write_steps(self, i: Value, first: Value) -> None:
        """Step the tallies for every column that row ``i`` shares with a row of y."""
        code = self.code
        sparse = self.sparse
        row = Row.of(self.x, i)

        # The entries whose buckets are not empty are listed first, with no branch to mispredict.
        listed = self.args.scratch.data
        n_listed = code.variable(0)
        with code.loop(0, row.n_stored) as entry:
            bucket = self.index.bucket_of(row.columns[entry])
            listed[n_listed.value] = entry
            n_listed.value = n_listed.value + (bucket[0] < bucket[1]).cast(I64)

        with code.loop(0, n_listed.value) as place:
            entry = listed[place]
            later_entry = listed[(place + _ENTRIES_AHEAD).at_most(n_listed.value - 1)]
            later_bucket = self.index.bucket_of(row.columns[later_entry])
            later_records = self.index.record(later_bucket[0], sparse.n_marks)
            for line in range(_PREFETCHED_LINES):
                later_records.advance(line * CACHE_LINE).prefetch()

            column = row.columns[entry]
            value = row.values[entry]
            scope = sparse.scope_at(self.param_buffer, self.args.width, column)
            marks = self.x.marks.row(self.x.starts.data[i] + entry)
            by_tally = [
                Entry(
                    alone=term_alone(scope, tally, "x", value),
                    marks=[marks[mark] for mark in sparse.mark_places(tally)],
                )
                for tally in sparse.tallies
            ]
            step = functools.partial(self._step_pairs, scope, value, by_tally)
            self._each_match(column, first, step)

    def _each_match(self, column: Value, first: Value, step: Callable[[_Matches], None]) -> None:
        """Call ``step`` with the rows from ``first`` on that store ``column``, a few at a time."""
        code = self.code
        bucket = self.index.bucket_of(column)
        place = code.variable(bucket[0])
        stop = bucket[1]
        size = group_size(self.sparse.formula)

        def read(count: int) -> _Matches:
            places = [place.value + member for member in range(count)]
            records = [self.index.record(each, self.sparse.n_marks) for each in places]
            rows = [record[KEY_FIELD] - column * MAX_ROWS for record in records]
            return _Matches(records, rows)

        def are_wanted(matches: _Matches) -> Value:
            # The key of another column in this bucket gives a row far out of range.
            high_bits = functools.reduce(operator.or_, matches.rows) & -MAX_ROWS
            return high_bits.eq(0) & (matches.rows[0] >= first)

        def step_whole_groups() -> None:
            goes_on = code.variable(place.value + size <= stop)
            with code.repeat_while(lambda: goes_on.value):
                matches = read(size)
                is_whole = are_wanted(matches)
                with code.when(is_whole, likely=True):
                    step(matches)
                    place.value = place.value + size
                goes_on.value = is_whole & (place.value + size <= stop)

        # A group with an unwanted record, and the last few records, are taken singly.
        with code.repeat_while(lambda: place.value < stop):
            singles_stop = stop
            if size > 1:
                step_whole_groups()
                singles_stop = (place.value + size).at_most(stop)
            with code.repeat_while(lambda: place.value < singles_stop):
                matches = read(1)
                with code.when(are_wanted(matches), likely=True):
                    step(matches)
                place.value = place.value + 1

    def _step_pairs(
        self, scope: Scope, x: Value, x_entries: list[Entry], matches: _Matches
    ) -> None:
        """Step the tallies for one entry of x and some of y, with a lane for each of those."""
        if not self.sparse.tallies:
            return
        n_cells = self.n_cells
        y = matches.field(VALUE_FIELD, x.element)
        before = joined([self.cells.load(j * n_cells, n_cells) for j in matches.rows])
        after: list[Value] = []
        for tally, x_entry in zip(self.sparse.tallies, x_entries, strict=True):
            joint = tally.joint(term_at(scope, tally, x, y))
            mark_fields = [FIRST_MARK_FIELD + mark for mark in self.sparse.mark_places(tally)]
            y_entry = Entry(
                alone=term_alone(scope, tally, "y", y),
                marks=[matches.field(field, F64) for field in mark_fields],
            )
            after += tally.step(self._cells_of(tally, before), joint, x_entry, y_entry)

        for member, j in enumerate(matches.rows):
            cells = after[0].shuffle([member]).spread(n_cells)
            for place in range(1, n_cells):
                cells = cells.with_lane(place, after[place].shuffle([member]))
            self.cells[j * n_cells] = cells

    def _write_epilogue(self, i: Value, first: Value, values: Pointer) -> Value:
        """Fill ``values`` and the flags, clear the cells, and return the union of the flags."""
        code = self.code
        formula = self.sparse.formula
        tallies = self.sparse.tallies
        of_row = scalar_scope(self.sparse.parameters, self.param_buffer)
        of_row = of_row.given(self._load_totals(of_row, "x", i, 1))
        x_facts = [self._load_facts(tally, "x", i) for tally in tallies]
        any_flags = code.variable(code.constant(0, I8))

        with code.loop(first & -LANES, self.n_columns, LANES) as j:
            known = self._load_totals(of_row, "y", j, LANES)
            all_cells = self.cells.load(j * self.n_cells, self.n_cells * LANES)
            self.cells[j * self.n_cells] = all_cells.like(0)
            guards = []
            for tally, facts in zip(tallies, x_facts, strict=True):
                cells = self._cells_of(tally, all_cells)
                y_facts = self._load_facts(tally, "y", j, LANES)
                value, is_accurate = tally.epilogue(cells, facts, y_facts)
                known[tally.node] = value.cast(of_row.element(tally.node))
                guards.append(is_accurate)

            scope = of_row.given(known)
            self._store_lanes(values, j, first, scope.evaluate(formula.value).spread(LANES))
            guards += [scope.evaluate(guard) for guard in formula.guards[:1]]
            if guards:
                is_inaccurate = ~functools.reduce(operator.and_, guards)
                flags = is_inaccurate.spread(LANES).view(I8)
                self.args.flags.data[j // LANES] = flags
                any_flags.value = any_flags.value | flags
        return any_flags.value

    def _write_recompute(self, i: Value, first: Value, values: Pointer) -> Value:
        """Merge the rows of each flagged pair, and return the number of those pairs."""
        code = self.code
        args = self.args
        n_merged = code.variable(0)
        with code.loop(first & -LANES, self.n_columns, LANES) as left:
            flags = args.flags.data[left // LANES].cast(I64, signed=False)
            stop = flags.eq(0).select(0, (left + LANES).at_most(self.n_columns))
            with code.loop(left.at_least(first), stop) as j:
                is_flagged = ((flags >> (j - left)) & 1).ne(0)
                with code.when(is_flagged):
                    x = Row.of(self.x, i)
                    y = Row.of(self.y, j)
                    values[j] = self.sparse.merged_value(
                        self.param_buffer, args.width, args.scratch.data, x, y
                    )
                    n_merged.value = n_merged.value + 1
        return n_merged.value

    def _store_lanes(self, values: Pointer, j: Value, first: Value, lanes: Value) -> None:
        """Store the values of the columns from ``j`` on, as far as the row has and needs them."""
        code = self.code
        stop = self.n_columns
        is_whole = (first <= j) & (j + LANES <= stop)
        with code.branch(is_whole, likely=True) as (then, otherwise):
            with then:
                values[j] = lanes
            with otherwise:
                spare = code.stack(lanes.element, LANES)
                spare[0] = lanes
                with code.loop(first.at_least(j), stop.at_most(j + LANES)) as column:
                    values[column] = spare[column - j]


def _count_cells(sparse: SparseFormula) -> int:
    """Return the cells of a pair. They lie side by side, so that a step touches one cache line."""
    return max(sum(tally.n_cells for tally in sparse.tallies), 1)


class SparseLoop:
    """A compiled loop for one formula and kind of sink."""

    def __init__(self, sparse: SparseFormula, sink: Sink) -> None:
        self.sparse = sparse
        own_types = _OwnArguments(
            cells=ArrayType(np.float64, 1),
            values=ArrayType(sparse.dtype, 1),
            flags=ArrayType(np.uint8, 1),
            param_buffer=ArrayType(sparse.dtype, 2),
            width=INTEGER,
            scratch=ArrayType(np.int64, 1),
            top=INTEGER,
        )
        rows = sparse.row_types
        types = [*own_types, *rows, *rows, *INDEX_TYPES, *sink.types(sparse.dtype)]

        def write(code: Code, *arguments: Argument) -> Value:
            return _Writer(sparse, sink, code, *arguments).write()

        self._kernel = build_kernel(write, types, "sparse", sink.digest, *sparse.identity)

    def __call__(
        self,
        x: SparseRows,
        top: int,
        y: SparseRows,
        index: InvertedIndex,
        param_buffer: np.ndarray,
        width: int,
        sink_arguments: BlockArguments,
    ) -> int:
        """Run ``x``, from row ``top`` of the sink's block, against ``y``, and count the merges."""
        sparse = self.sparse
        n_padded = y.facts.shape[1]
        own_arguments = _OwnArguments(
            # One more cache line lets the kernel align the start.
            cells=np.zeros(_count_cells(sparse) * n_padded + CACHE_LINE // _CELL_BYTES),
            values=np.empty(n_padded, sparse.dtype),
            flags=np.empty(n_padded // LANES, np.uint8),
            param_buffer=param_buffer,
            width=width,
            scratch=sparse.scratch(x, y),
            top=top,
        )
        return self._kernel((*own_arguments, *x, *y, *index, *sink_arguments))


@bounded_cache
def sparse_loop(sparse: SparseFormula, sink: Sink) -> SparseLoop:
    return SparseLoop(sparse, sink)
