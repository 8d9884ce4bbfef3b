"""The register tile: every joint reduction for ``rows`` x ``columns`` pairs.

::

                       y panel: one vector for each position
                       +-----------------------+
    x panel: one     x | running sums, kept in |     After each run they are merged
    broadcast for    x | registers for a whole |     into an array [reduction, row, column]
    each row         x | run of positions      |     in memory.
                       +-----------------------+

A row of the tile is one LLVM vector, which LLVM splits into the CPU's registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from skdist_kernels.cpu.dense import order
from skdist_kernels.cpu.dense.along_rows import is_ordered
from skdist_kernels.cpu.dense.packing import Features, Packer
from skdist_kernels.cpu.dense.shorts import WORD_BYTES, ShortDot, ShortPacker, is_short_dot
from skdist_kernels.cpu.llvm.ir import BOOL, CACHE_LINE, Element, Pointer, Value, Variable, size_of
from skdist_kernels.cpu.llvm.render import Reducer, Scope, tile_reducer_for
from skdist_kernels.cpu.llvm.target import Target
from skdist_kernels.expression import Expr, outermost, walk
from skdist_kernels.formula import Formula

LONG_TERM = 12
"""A term of so many instructions needs the registers for itself, and hides its own latency."""

_MIN_COLUMNS = 8
"""The flags for a row of the tile must fill at least a byte."""
_MIN_ROWS = 2
_MAX_ROWS = 12
"""More rows would hide no more latency, and would waste more work at the edge of a block."""
_USUAL_ROW_REGISTERS = 2
_WIDE_ROW_REGISTERS = 4
"""The registers that one row of the tile takes for each reduction."""
_MAX_TERM_REGISTERS = 5
"""A short term keeps no more values than these alive at once."""
_EARLY_LOADS = 8
"""For an ARM core that it does not know, LLVM loads this many rows of x ahead of their use."""
_PREFETCH_BYTES = 4096
"""The panel of x is asked for this far ahead."""


class _Run(NamedTuple):
    """The running sums of one reduction for one row of the tile, and the place of their totals."""

    reducer: Reducer
    running: Variable
    totals: Pointer


class MicroKernel:
    """The tile for one formula on one CPU.

    Parameters
    ----------
    real : Element
        The type of the arithmetic.
    itemsize : int
        The bytes of one feature of a row.
    single_row : bool
        Whether x is a lone row, for which the tile is one row high.

    Attributes
    ----------
    rows, columns : int
        The shape of the tile.
    x, y : Packer
        The packers of the two sides.
    interleaves : bool
        Whether the features are packed in the order that all direct routes share.
    handed_on : dict
        For each side, the values of a row that the formula's fallback is given.
    n_bytes : int
        The memory for the tile's totals.
    """

    def __init__(
        self, formula: Formula, real: Element, itemsize: int, target: Target, single_row: bool
    ) -> None:
        parts = formula.contraction
        self._parameters = formula.parameters
        self.interleaves = not formula.any_order and any(map(is_ordered, parts.joint))

        has_shorts = any(map(is_short_dot, parts.joint))
        self._reducers: list[Reducer]
        if has_shorts:
            itemsize = WORD_BYTES
            self._reducers = [ShortDot(node, real) for node in parts.joint]
        else:
            self._reducers = [tile_reducer_for(node, real, target) for node in parts.joint]
        # Wide rows leave few panels in a block of y, so x often comes from the last-level cache.
        # Only a plain product has instruction slots to spare for fetching it ahead.
        self._prefetches = formula.any_order and _is_product(formula) and not has_shorts

        # A long term needs wide rows to hide its latency. But on a CPU whose instructions read no
        # memory, each of its constants takes a register, and wide rows would spill.
        is_wide = single_row or (parts.term_cost >= LONG_TERM and target.reads_memory)
        lanes = target.vector_bytes // itemsize
        row_registers = _WIDE_ROW_REGISTERS if is_wide else _USUAL_ROW_REGISTERS
        self.columns = max(row_registers * lanes, _MIN_COLUMNS)
        max_rows = _count_rows(formula, self._reducers, self.columns // lanes, target)
        self.rows = 1 if single_row else max_rows

        widest = max((size_of(reducer.element) for reducer in self._reducers), default=0)
        self._reduction_bytes = self.rows * self.columns * widest
        self.n_bytes = len(self._reducers) * self._reduction_bytes
        self.handed_on = {side: _handed_on(formula, side) for side in "xy"}

        def packer_for(side: str, width: int) -> Packer:
            totals = _row_values(formula, side) + self.handed_on[side]
            packer_type = ShortPacker if has_shorts else Packer
            return packer_type(
                side=side,
                width=width,
                lanes=lanes,
                itemsize=itemsize,
                channels=parts.channels[side],
                totals=list(dict.fromkeys(totals)),
                parameters=formula.parameters,
            )

        self.x = packer_for("x", self.rows)
        self.y = packer_for("y", self.columns)

    def places(self, room: Pointer) -> list[Pointer]:
        """Return the address of each reduction's totals, within ``n_bytes`` of ``room``."""
        return [
            room.advance(index * self._reduction_bytes).view(reducer.element)
            for index, reducer in enumerate(self._reducers)
        ]

    def results(self, sums: list[Pointer], row: Value) -> dict[Expr, Value]:
        """Load the value of each reduction for one row of the tile."""
        return {
            reducer.node: totals.load(row * self.columns, self.columns)
            for reducer, totals in zip(self._reducers, sums, strict=True)
        }

    def run(
        self, scope: Scope, x: Pointer, y: Pointer, features: Features, sums: list[Pointer]
    ) -> None:
        """Reduce the pairs of two panels, and leave the results at the ``places`` in ``sums``."""
        code = scope.code
        n_positions = self.x.positions(features.n_features)
        start = code.variable(0)
        is_first_run = code.variable(code.constant(1, BOOL))
        # Rows without features still have one run, which stores the results for no terms.
        with code.repeat_while(lambda: is_first_run.value | (start.value < n_positions)):
            length = self._run_length(start.value, n_positions, features)
            runs_by_row = [self._start_runs(sums, row) for row in range(self.rows)]
            with code.loop(start.value, start.value + length) as position:
                row_scopes = self._row_scopes(scope, x, y, features, position)
                for runs, row_scope in zip(runs_by_row, row_scopes, strict=True):
                    for run in runs:
                        run.running.value = run.reducer.step(run.running.value, row_scope)
            # LLVM would otherwise keep the totals in registers too, and copy them for every run.
            code.forget_memory()
            self._close_runs([run for runs in runs_by_row for run in runs], is_first_run.value)
            start.value = start.value + length
            is_first_run.value = code.constant(0, BOOL)

    def _run_length(self, start: Value, n_positions: Value, features: Features) -> Value:
        longest = min((reducer.max_run for reducer in self._reducers), default=1)
        length = (n_positions - start).at_most(longest)
        if not self.interleaves:
            return length
        if_interleaved = order.interleaved_run_length(start, features.interleaved)
        return (start < features.interleaved).select(if_interleaved, length)

    def _start_runs(self, sums: list[Pointer], row: int) -> list[_Run]:
        runs = []
        for reducer, totals in zip(self._reducers, sums, strict=True):
            running = totals.code.variable(reducer.start(totals.code, self.columns))
            runs.append(_Run(reducer, running, totals + row * self.columns))
        return runs

    def _close_runs(self, runs: list[_Run], is_first_run: Value) -> None:
        """Store the results of the first run as the totals, and merge those of a later one."""
        with is_first_run.code.branch(is_first_run) as (first, later):
            with first:
                for reducer, running, totals in runs:
                    totals[0] = reducer.close(running.value)
            with later:
                for reducer, running, totals in runs:
                    so_far = totals.load(0, self.columns)
                    totals[0] = reducer.merge(so_far, reducer.close(running.value))

    def _row_scopes(
        self, scope: Scope, x: Pointer, y: Pointer, features: Features, position: Value
    ) -> Iterator[Scope]:
        """Yield for each row of the tile a scope that knows its operands at one position.

        A row's operands are loaded only when its turn comes, so that they share a register.
        """
        x = x + position * self.x.stride
        y = y + position * self.y.stride
        if self._prefetches:
            for offset in range(0, self.x.stride * self.x.itemsize, CACHE_LINE):
                x.advance(_PREFETCH_BYTES + offset).prefetch()
        of_columns = {
            node: y.load(index * self.columns, self.columns)
            for index, node in enumerate(self.y.channels)
        }
        shared = scope.given(of_columns | features.vectors_at(self._parameters, position))
        for row in range(self.rows):
            channels = enumerate(self.x.channels)
            yield shared.given({node: x[index * self.rows + row] for index, node in channels})


def _row_values(formula: Formula, side: str) -> list[Expr]:
    """Return the totals of one side, with all that is made of them before they meet the other."""
    totals = formula.contraction.totals[side]

    def is_of_row(node: Expr) -> bool:
        is_number = node.sides == {side} and node.kind != "bool" and not node.per_feature
        return is_number or node in totals

    return outermost([formula.value, *formula.guards], is_of_row)


def _handed_on(formula: Formula, side: str) -> list[Expr]:
    """Return the row values of a guarded form's fallback, which runs too often to redo them."""
    if not (formula.any_order and formula.fallback):
        return []
    return _row_values(Formula(formula.fallback.value), side)


def _is_product(formula: Formula) -> bool:
    """Say whether each joint term is the product of two channels, and so one instruction."""
    parts = formula.contraction
    channels = {*parts.channels["x"], *parts.channels["y"]}
    terms = [node.args[0] for node in parts.joint]
    return all(term.op == "mul" and set(term.args) <= channels for term in terms)


def _is_minimum(node: Expr) -> bool:
    """Say whether a choice is one instruction, so that its comparison takes no register."""
    if node.op != "where":
        return False
    condition, if_true, if_false = node.args
    return condition == (if_true < if_false)


def _term_registers(formula: Formula, target: Target) -> int:
    """Estimate the registers that a short term needs for its own work."""
    if _is_product(formula):
        return 0
    parts = formula.contraction
    channels = {*parts.channels["x"], *parts.channels["y"]}
    n_minima = sum(map(_is_minimum, walk(parts.joint, channels.__contains__)))
    n_registers = min(parts.term_cost - n_minima, _MAX_TERM_REGISTERS)
    if n_registers and not target.reads_memory:
        n_registers += _EARLY_LOADS
    return n_registers


def _count_rows(
    formula: Formula, reducers: list[Reducer], row_registers: int, target: Target
) -> int:
    """Return as many rows as leave registers for the operands and for the term's own work."""
    parts = formula.contraction
    if parts.term_cost >= LONG_TERM:
        if target.reads_memory:
            return _MIN_ROWS
        return max(_WIDE_ROW_REGISTERS // row_registers, 1)
    operand_registers = row_registers * len(parts.channels["y"]) + len(parts.channels["x"])
    n_spare = target.registers - operand_registers - _term_registers(formula, target)
    for_each_row = row_registers * max(sum(reducer.n_registers for reducer in reducers), 1)
    return max(_MIN_ROWS, min(_MAX_ROWS, n_spare // for_each_row))
