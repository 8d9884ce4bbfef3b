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

from typing import Any

from skdist_kernels.cpu.dense import order
from skdist_kernels.cpu.dense.along_rows import is_ordered
from skdist_kernels.cpu.dense.packing import Features, Packer
from skdist_kernels.cpu.dense.shorts import WORD_BYTES, ShortDot, ShortPacker, is_short_dot
from skdist_kernels.cpu.llvm.ir import BOOL, CACHE_LINE, Pointer, Value, size_of
from skdist_kernels.cpu.llvm.render import Reducer, Scope, tile_reducer_for
from skdist_kernels.cpu.llvm.target import Target
from skdist_kernels.expression import Expr, outermost, walk
from skdist_kernels.formula import Formula, Parameters

_MIN_COLUMNS = 8  # One byte of flags.
_MAX_ROWS = 12
# A term this long needs the registers for itself, and wide rows to hide its latency.
_LONG_TERM = 12
# For an ARM core that it does not know, LLVM loads this many rows of x ahead of their use.
_EARLY_LOADS = 8
_PREFETCH_BYTES = 4096


class MicroKernel:
    """The tile for one formula on one CPU. It has a ``single_row`` for a lone row of x."""

    def __init__(
        self,
        formula: Formula,
        parameters: Parameters,
        real: Any,
        itemsize: int,
        target: Target,
        single_row: bool,
    ) -> None:
        parts = formula.contraction
        self.parameters = parameters
        self.interleaves = not formula.any_order and any(map(is_ordered, parts.joint))
        has_shorts = any(map(is_short_dot, parts.joint))
        packer, itemsize = (ShortPacker, WORD_BYTES) if has_shorts else (Packer, itemsize)
        self.reducers = [
            ShortDot(node, real) if has_shorts else tile_reducer_for(node, real, target)
            for node in parts.joint
        ]
        # Wide rows leave few panels in a block of y, so x often comes from the last-level cache.
        # Only a plain product has instruction slots to spare for fetching it ahead.
        self._prefetches = formula.any_order and _is_product(formula) and not has_shorts
        lanes = target.vector_bytes // itemsize
        # Where every constant of a long term takes a register, wide rows would spill.
        is_wide = single_row or (parts.term_cost >= _LONG_TERM and target.reads_memory)
        self.columns = max((4 if is_wide else 2) * lanes, _MIN_COLUMNS)
        max_rows = _count_rows(formula, self.reducers, self.columns // lanes, target)
        self.rows = 1 if single_row else max_rows
        widest = max((size_of(reducer.element) for reducer in self.reducers), default=0)
        self.n_bytes = len(self.reducers) * self.rows * self.columns * widest
        self.handed_on = {side: _handed_on(formula, side) for side in "xy"}
        totals = {
            side: list(dict.fromkeys(_row_values(formula, side) + self.handed_on[side]))
            for side in "xy"
        }
        self.x, self.y = (
            packer(side, width, lanes, itemsize, parts.channels[side], totals[side], parameters)
            for side, width in (("x", self.rows), ("y", self.columns))
        )

    def places(self, room: Pointer) -> list[Pointer]:
        """The addresses, within ``n_bytes`` of ``room``, for the results of :meth:`run`."""
        size = self.n_bytes // max(len(self.reducers), 1)
        return [room.advance(k * size).view(each.element) for k, each in enumerate(self.reducers)]

    def results(self, sums: list[Pointer], row: Value) -> dict[Expr, Value]:
        return {
            reducer.node: pointer.load(row * self.columns, self.columns)
            for reducer, pointer in zip(self.reducers, sums, strict=True)
        }

    def run(
        self, scope: Scope, x: Pointer, y: Pointer, features: Features, sums: list[Pointer]
    ) -> None:
        code = scope.code
        cells = [
            (row, reducer, pointer + row * self.columns)
            for row in range(self.rows)
            for reducer, pointer in zip(self.reducers, sums, strict=True)
        ]
        longest = min((reducer.max_run for reducer in self.reducers), default=1)
        count = self.x.positions(features.count)
        start, is_first = code.variable(0), code.variable(code.constant(1, BOOL))
        with code.repeat_while(lambda: is_first.value | (start.value < count)):
            length = (count - start.value).at_most(longest)
            if self.interleaves:
                interleaved_length = order.interleaved_run_length(start.value, features.interleaved)
                length = (start.value < features.interleaved).select(interleaved_length, length)
            runs = [code.variable(reducer.start(code, self.columns)) for _, reducer, _ in cells]
            with code.loop(start.value, start.value + length) as position:
                scopes = self._scopes(scope, x, y, features, position)
                for (row, reducer, _), run in zip(cells, runs, strict=True):
                    run.value = reducer.step(run.value, scopes(row))
            # LLVM would otherwise keep the totals in registers too, and copy them for every run.
            code.forget_memory()
            with code.branch(is_first.value) as (first, later):
                with first:
                    for (_, reducer, cell), run in zip(cells, runs, strict=True):
                        cell[0] = reducer.close(run.value)
                with later:
                    for (_, reducer, cell), run in zip(cells, runs, strict=True):
                        cell[0] = reducer.merge(
                            cell.load(0, self.columns), reducer.close(run.value)
                        )
            start.value, is_first.value = start.value + length, code.constant(0, BOOL)

    def _scopes(self, scope: Scope, x: Pointer, y: Pointer, features: Features, at: Value) -> Any:
        """A function from a row of the tile to its operands, which loads them on first use."""
        x, y = x + at * self.x.stride, y + at * self.y.stride
        if self._prefetches:
            for offset in range(0, self.x.stride * self.x.itemsize, CACHE_LINE):
                x.advance(_PREFETCH_BYTES + offset).prefetch()
        columns = {
            node: y.load(index * self.columns, self.columns)
            for index, node in enumerate(self.y.channels)
        }
        shared = scope.given(columns | features.vectors_at(self.parameters, at))
        scopes: dict[int, Scope] = {}

        def of_row(row: int) -> Scope:
            if row not in scopes:
                channels = enumerate(self.x.channels)
                scopes[row] = shared.given({node: x[c * self.rows + row] for c, node in channels})
            return scopes[row]

        return of_row


def _row_values(formula: Formula, side: str) -> list[Expr]:
    """The totals of one side, with all that is made of them before they meet anything else."""
    totals = formula.contraction.totals[side]

    def is_of_row(node: Expr) -> bool:
        is_number = node.sides == {side} and node.kind != "bool" and not node.per_feature
        return is_number or node in totals

    return outermost([formula.value, *formula.guards], is_of_row)


def _handed_on(formula: Formula, side: str) -> list[Expr]:
    """The row values of a guarded form's fallback, which runs too often to work them out anew."""
    if not (formula.any_order and formula.fallback):
        return []
    return _row_values(Formula(formula.fallback.value), side)


def _is_product(formula: Formula) -> bool:
    parts = formula.contraction
    channels = {*parts.channels["x"], *parts.channels["y"]}
    return all(
        node.args[0].op == "mul" and set(node.args[0].args) <= channels for node in parts.joint
    )


def _is_minimum(node: Expr) -> bool:
    """Such a choice is one instruction, so its comparison takes no register."""
    return node.op == "where" and node.args[0] == (node.args[1] < node.args[2])


def _count_rows(formula: Formula, reducers: list[Reducer], vectors: int, target: Target) -> int:
    """As many rows as leave registers for the operands and for the term's own work."""
    parts = formula.contraction
    if parts.term_cost >= _LONG_TERM:
        return 2 if target.reads_memory else max(4 // vectors, 1)
    terms = walk(parts.joint, {*parts.channels["x"], *parts.channels["y"]}.__contains__)
    n_minima = sum(map(_is_minimum, terms))
    work = 0 if _is_product(formula) else min(parts.term_cost - n_minima, 5)
    if work and not target.reads_memory:
        work += _EARLY_LOADS
    spare = target.registers - vectors * len(parts.channels["y"]) - len(parts.channels["x"]) - work
    each_row = vectors * max(sum(reducer.n_registers for reducer in reducers), 1)
    return max(2, min(_MAX_ROWS, spare // each_row))
