"""The loop over register tiles, which runs every metric into every sink.

::

    pack x
    for each block of columns that fits the cache:
        pack that block of y
        for each x panel:
            for each y panel: run the micro-kernel and the epilogue, and flag some pairs
            recompute the flagged pairs one at a time, and hand them to the sink

A pair is flagged if it fails the formula's guards, or if it is a candidate of a sink that filters.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from llvmlite import ir

from skdist_kernels.cpu.dense import order
from skdist_kernels.cpu.dense.along_rows import outlined_pair_value, scalar_scope
from skdist_kernels.cpu.dense.micro_kernel import MicroKernel
from skdist_kernels.cpu.dense.packing import Features, Packer, Rows, round_up
from skdist_kernels.cpu.dense.pair_loop import row_dtype
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, I8, I64, Array, Code, Pointer, Value, type_of
from skdist_kernels.cpu.llvm.render import Scope
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.cpu.sinks.base import STORE, Sink
from skdist_kernels.expression import Expr, reductions
from skdist_kernels.formula import Formula
from skdist_kernels.lazy import bounded_cache

_BLOCK_BYTES = 192 * 1024
"""The size of a packed block of y, which should stay in a core's second-level cache.

It is twice this under AVX-512, whose panels are twice as wide, and whose CPUs have the room.
"""
_UNSHARED_BLOCK_BYTES = 12 * 1024
"""The same for a block that meets one panel of x, and can stay in the first-level cache."""
_MAX_BLOCK_COLUMNS, _PANELS_AT_ONCE = 4096, 4
_STACK_BYTES = 32 * 1024
"""Scratch up to this size is on the stack, as allocating it would slow a small call."""
_NO_SCRATCH = np.empty(0, np.uint8)
_FLAG_WORDS = _MAX_BLOCK_COLUMNS // 64 + 1


class TileLoop:
    """A compiled loop for one formula, dtype and kind of sink."""

    def __init__(self, formula: Formula, dtype: np.dtype, sink: Sink, single_row: bool) -> None:
        self.formula, self.dtype, self.sink = formula, dtype, sink
        self.recomputed = formula if sink.filters else formula.fallback
        self.parameters, rows = formula.parameters, ArrayType(row_dtype(formula, dtype), 3)
        itemsize = rows.dtype.itemsize
        self.tile = MicroKernel(
            formula, self.parameters, type_of(dtype), itemsize, current_target(), single_row
        )
        self._block_bytes = _BLOCK_BYTES * max(current_target().vector_bytes // 32, 1)
        arguments = [rows, rows, ArrayType(dtype, 2), ArrayType(np.uint8, 1), INTEGER]
        arguments += sink.types(dtype)
        identity = sink.digest, formula.digest, single_row
        self._kernel = build_kernel(self._write, arguments, "tiles", *identity)
        self._layout = lru_cache(maxsize=64)(self._find_layout)

    def __call__(
        self, x: np.ndarray, y: np.ndarray, param_buffer: np.ndarray, sink_arguments: Any
    ) -> int:
        """Run blocks of shape (items, rows, features), and count the pairs that were flagged."""
        block, size = self._layout(x.shape, y.shape)
        scratch = _NO_SCRATCH if size <= _STACK_BYTES else np.empty(size, np.uint8)
        return self._kernel((x, y, param_buffer, scratch, block) + sink_arguments)

    def _find_layout(self, x: tuple[int, ...], y: tuple[int, ...]) -> tuple[int, int]:
        """For blocks of these shapes: the columns in a packed block, and the bytes of scratch."""
        n, (m, n_features), columns = x[-2], y[-2:], self.tile.columns
        n_bytes = self._block_bytes if n > self.tile.rows else _UNSHARED_BLOCK_BYTES
        panels = n_bytes // (columns * self.tile.y.row_bytes(n_features) or 1)
        block = min(max(panels, 1) * columns, _MAX_BLOCK_COLUMNS, round_up(m, columns))
        return block, sum(self._scratch_sizes(n, block, n_features)) + CACHE_LINE

    def _scratch_sizes(self, n_rows: Any, block: Any, n_features: Any) -> list[Any]:
        """Bytes for the vector parameters, each side's panels and totals, and the tile's sums."""
        sizes = [n_features * (len(self.parameters.vectors) * self.dtype.itemsize)]
        for packer, count in ((self.tile.x, n_rows), (self.tile.y, block)):
            padded = round_up(count, packer.width)
            sizes.append((padded + packer.n_spare * packer.width) * packer.row_bytes(n_features))
            sizes.append(padded * (len(packer.totals) * self.dtype.itemsize))
        return [round_up(size, CACHE_LINE) for size in (*sizes, self.tile.n_bytes)]

    def _write(self, code: Code, *arguments: Any) -> Value:
        x, y, param_buffer, scratch, block = arguments[:5]
        choices = code.stack(I8, _STACK_BYTES).raw, scratch.data.raw
        start = code.builder.select(scratch.shape[0].eq(0).raw, *choices)
        regions = [Pointer(code, start, I8).aligned()]
        for size in self._scratch_sizes(x.shape[1], block, x.shape[2])[:-1]:
            regions.append(regions[-1] + size)
        flagged, flags = code.variable(0), code.stack(I64, self.tile.rows * _FLAG_WORDS)
        # Recomputing a row clears its flags again.
        with code.loop(0, self.tile.rows) as row, code.loop(0, block, 64) as left:
            flags[row * _FLAG_WORDS + left // 64] = 0
        with code.loop(0, x.shape[0].at_least(y.shape[0])) as item:
            sink = self.sink.bind(code, item, arguments[5:])
            blocks = [x.item(item), y.item(item)]
            _Item(self, blocks, param_buffer.item(item).data, regions, sink, flags, flagged).write(
                block
            )
        return flagged.value


class _Item:
    """Writes the loops for one batch item."""

    def __init__(
        self,
        loop: TileLoop,
        blocks: list[Array],
        param_buffer: Pointer,
        regions: list[Pointer],
        sink: Sink,
        flags: Pointer,
        flagged: Any,
    ) -> None:
        self.loop, self.tile, self.code = loop, loop.tile, param_buffer.code
        self.x, self.y = blocks
        self.sink, self.flags, self.flagged = sink, flags, flagged
        self.scope = scalar_scope(loop.parameters, param_buffer)
        count = self.x.shape[1]
        interleaved = order.n_interleaved(count) if self.tile.interleaves else self.code.constant(0)
        self.features = Features(
            count, interleaved, param_buffer, regions[0].view(param_buffer.element)
        )
        self.x_panels, self.y_panels = (each.view(self.x.data.element) for each in regions[1:5:2])
        self.x_totals, self.y_totals = (each.view(param_buffer.element) for each in regions[2::2])
        # Totals that only the later tests read are left until a pair fails the first.
        always = reductions([loop.formula.value, *loop.formula.guards[:1]])
        self.needs_totals = any(len(node.sides) < 2 for node in always)
        self.needs_totals |= any(self.tile.handed_on.values())
        self.sums = self.tile.places(regions[5])

    def write(self, block: Value) -> None:
        code, tile, x, y = self.code, self.tile, self.x, self.y
        if self.loop.parameters.vectors:
            self.features.pack_vectors(self.loop.parameters)
        self.x_rows = Rows(x.data, x.strides[0], x.shape[0])
        self._pack(tile.x, self.x_rows, self.x_panels, self.x_totals)
        self.x_added = code.variable(0)
        start = code.variable(self.sink.first_column(code.constant(0)))
        with code.repeat_while(lambda: start.value < y.shape[0]):
            first = start.value
            width = round_up(self.sink.block_width(first, block), tile.columns)
            width = width.at_most(y.shape[0] - first)
            self.y_rows = Rows(y.row(first), y.strides[0], width)
            self._pack(tile.y, self.y_rows, self.y_panels, self.y_totals)
            self.y_added = code.variable(0)
            with code.loop(0, x.shape[0], tile.rows) as top:
                self._write_strip(top, first, width)
            start.value = first + width

    def _pack(self, packer: Packer, rows: Rows, panels: Pointer, totals: Pointer) -> None:
        if not self.needs_totals:
            packer.pack(rows, self.features, panels, totals)
            return
        # Taken a few panels at a time, the rows are still in the cache for their second pass.
        step, n_features = _PANELS_AT_ONCE * packer.width, self.features.count
        with self.code.loop(0, rows.count, step) as first:
            some = Rows(rows[first], rows.row_bytes, (rows.count - first).at_most(step))
            own_totals = totals + first * len(packer.totals)
            packer.add_up(some, self.features, own_totals)
            packer.pack(some, self.features, packer.panel(panels, first, n_features), own_totals)

    def _write_strip(self, top: Value, first: Value, width: Value) -> None:
        """One x panel against the packed block, whose columns start at ``first``."""
        code, tile, sink = self.code, self.tile, self.sink
        height = (self.x.shape[0] - top).at_most(tile.rows)
        skipped = (sink.first_column(top) - first).at_least(0) & -tile.columns
        with code.loop(0, height) as row:
            state = sink.row_state(top + row, first)
            self.states = [code.stack(value.element, tile.rows) for value in state]
            for places, value in zip(self.states, state, strict=True):
                places[row] = value
        self.flagged_rows = code.variable(0)
        x_panel = tile.x.panel(self.x_panels, top, self.features.count)
        with code.loop(skipped, width, tile.columns) as left:
            y_panel = tile.y.panel(self.y_panels, left, self.features.count)
            tile.run(self.scope, x_panel, y_panel, self.features, self.sums)
            self._write_epilogue(top, height, first, left, width)
        if self.loop.recomputed:
            with code.each_bit(self.flagged_rows.value) as row:
                self._write_recompute(self.loop.recomputed, top, row, first, width)
        with code.loop(top, top + height) as i:
            sink.end_row(i, first, first + width)

    def _write_totals(self) -> None:
        """Compute the totals of x and of the block of y, unless that has been done."""
        for packer, rows, totals, added in (
            (self.tile.x, self.x_rows, self.x_totals, self.x_added),
            (self.tile.y, self.y_rows, self.y_totals, self.y_added),
        ):
            with self.code.when(added.value.eq(0), likely=False):
                packer.add_up(rows, self.features, totals)
                added.value = self.code.constant(1)

    def _totals(self, top: Value, row: Value, left: Value) -> dict[Expr, Value]:
        """The totals for one row of a tile."""
        of_x = self.tile.x.totals_at(self.x_totals, top)
        of_y = self.tile.y.totals_at(self.y_totals, left)
        of_row = {node: totals[row] for node, totals in of_x.items()}
        return of_row | {node: totals.load(0, self.tile.columns) for node, totals in of_y.items()}

    def _handed_on(self, top: Value, row: Value, column: Value) -> dict[Expr, Value]:
        """The totals that the fallback reads, for one pair."""
        tile, lane = self.tile, column % self.tile.columns
        of_x = tile.x.totals_at(self.x_totals, top)
        of_y = tile.y.totals_at(self.y_totals, column - lane)
        of_row = {node: of_x[node][row] for node in tile.handed_on["x"]}
        return of_row | {node: of_y[node][lane] for node in tile.handed_on["y"]}

    def _write_epilogue(
        self, top: Value, height: Value, first: Value, left: Value, width: Value
    ) -> None:
        code, tile, sink, columns = self.code, self.tile, self.sink, self.tile.columns
        flags, tests = (
            self.flags.view(ir.IntType(columns)) + left // columns,
            self.loop.formula.guards,
        )
        with code.loop(0, height) as row:
            totals = partial(self._totals, top, row, left)
            known = tile.results(self.sums, row)
            scope = self.scope.given(known | totals() if self.needs_totals else known)
            values = scope.evaluate(self.loop.formula.value).spread(columns)
            inaccurate = [~scope.evaluate(test).spread(columns) for test in tests[:1]]
            state = [places[row] for places in self.states]
            candidates = [sink.candidates(values, state)] if sink.filters else []
            held_back = code.variable(code.constant(0, flags.element))
            if self.loop.recomputed:
                is_flagged = functools.reduce(operator.or_, inaccurate + candidates).any()
                with code.when(is_flagged, likely=False):
                    bits = [each.as_flags() for each in candidates]
                    bits += [self._still_inaccurate(each, scope, totals) for each in inaccurate]
                    held_back.value = functools.reduce(operator.or_, bits)
                    flags[row * (_FLAG_WORDS * 64 // columns)] = held_back.value
                    self.flagged_rows.value |= self.flagged_rows.value.like(1) << row
            if not sink.filters:
                j, stop = first + left, first + width
                sink.take_lanes(top + row, j, values, stop, held_back.value, state)

    def _still_inaccurate(
        self, inaccurate: Value, scope: Scope, totals: Callable[[], dict[Expr, Value]]
    ) -> Value:
        """A bit for each lane that failed the first guard, and passes none of the others."""
        bits = self.code.variable(inaccurate.as_flags())
        for test in self.loop.formula.guards[1:]:
            with self.code.when(bits.value.ne(0)):
                if not self.needs_totals:
                    self._write_totals()
                bits.value &= (
                    ~scope.given(totals()).evaluate(test).spread(inaccurate.width).as_flags()
                )
        return bits.value

    def _write_recompute(
        self, formula: Formula, top: Value, row: Value, first: Value, width: Value
    ) -> None:
        code, i = self.code, top + row
        start = (self.sink.first_column(i) - first).at_least(0)
        with code.loop(0, width, 64) as left:
            flags = self.flags + (row * _FLAG_WORDS + left // 64)
            word, flags[0], ones = flags[0], 0, code.constant(-1)
            # Bits outside the columns in use belong to padding, or to the other triangle.
            word = (start - left < 64).select(word & (ones << (start - left).at_least(0)), 0)
            with code.each_bit(word & (ones >> (left + 64 - width).at_least(0))) as lane:
                j = first + left + lane
                rows = self.x.row(i), self.y.row(j)
                known = self._handed_on(top, row, left + lane)
                recompute = outlined_pair_value(formula, self.loop.parameters, code, list(known))
                given = self.features.param_buffer, self.x.shape[1], *rows, *known.values()
                self.sink.take(i, j, recompute(*given))
                self.flagged.value = self.flagged.value + 1


@bounded_cache
def tile_loop(
    formula: Formula, dtype: np.dtype, sink: Sink = STORE, single_row: bool = False
) -> TileLoop:
    return TileLoop(formula, dtype, sink, single_row)
