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
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from skdist_kernels.cpu.dense import order
from skdist_kernels.cpu.dense.along_rows import outlined_pair_value, scalar_scope
from skdist_kernels.cpu.dense.micro_kernel import MicroKernel
from skdist_kernels.cpu.dense.packing import Count, Features, Packer, Rows, round_up
from skdist_kernels.cpu.dense.pair_loop import row_dtype
from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.ir import (
    CACHE_LINE,
    I8,
    I64,
    Array,
    Code,
    Pointer,
    Value,
    Variable,
    type_of,
)
from skdist_kernels.cpu.llvm.render import Scope
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.cpu.sinks.base import STORE, BlockArguments, Sink
from skdist_kernels.expression import Expr, reductions
from skdist_kernels.formula import Formula
from skdist_kernels.lazy import bounded_cache

_BLOCK_BYTES = 192 * 1024
"""The size of a packed block of y, which should stay in a core's second-level cache.

It is twice this under AVX-512, whose panels are twice as wide, and whose CPUs have the room.
"""
_AVX2_VECTOR_BYTES = 32
_UNSHARED_BLOCK_BYTES = 12 * 1024
"""The size of a block that meets only one panel of x, and can stay in the first-level cache."""
_MAX_BLOCK_COLUMNS = 4096
"""The most columns of a block, for which the flags have room on the stack."""
_PANELS_AT_ONCE = 4
"""The rows of so many panels stay in the cache from their totals to their packing."""
_STACK_BYTES = 32 * 1024
"""Scratch up to this size is on the stack, as allocating it would slow a small call."""
_NO_SCRATCH = np.empty(0, np.uint8)

_WORD_FLAGS = 64
_ROW_FLAG_WORDS = _MAX_BLOCK_COLUMNS // _WORD_FLAGS + 1
"""The int64 words with a flag for each column of a block. The last takes a tile's overhang."""


class _Scratch(NamedTuple):
    """The regions of a kernel's scratch in their order, as their sizes or as their addresses."""

    packed_vectors: Argument
    x_panels: Argument
    x_totals: Argument
    y_panels: Argument
    y_totals: Argument
    tile_sums: Argument


class TileLoop:
    """A compiled loop for one formula, dtype and kind of sink.

    Attributes
    ----------
    tile : MicroKernel
        The register tile.
    recomputed : Formula or None
        The formula for a flagged pair, or None if no pair is ever flagged.
    """

    def __init__(self, formula: Formula, dtype: np.dtype, sink: Sink, single_row: bool) -> None:
        self.formula = formula
        self.dtype = dtype
        self.sink = sink
        self.recomputed = formula if sink.filters else formula.fallback

        target = current_target()
        rows = ArrayType(row_dtype(formula, dtype), 3)
        self.tile = MicroKernel(formula, type_of(dtype), rows.dtype.itemsize, target, single_row)
        self._block_bytes = _BLOCK_BYTES * max(target.vector_bytes // _AVX2_VECTOR_BYTES, 1)
        self._layout = lru_cache(maxsize=64)(self._find_layout)

        param_buffer = ArrayType(dtype, 2)
        scratch = ArrayType(np.uint8, 1)
        types = [rows, rows, param_buffer, scratch, INTEGER, *sink.types(dtype)]
        self._kernel = build_kernel(
            self._write, types, "tiles", sink.digest, formula.digest, single_row
        )

    def __call__(
        self, x: np.ndarray, y: np.ndarray, param_buffer: np.ndarray, arguments: BlockArguments
    ) -> int:
        """Run blocks of shape (items, rows, features), and count the pairs that were flagged."""
        block_columns, n_bytes = self._layout(x.shape, y.shape)
        scratch = _NO_SCRATCH if n_bytes <= _STACK_BYTES else np.empty(n_bytes, np.uint8)
        return self._kernel((x, y, param_buffer, scratch, block_columns) + arguments)

    def _find_layout(self, x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> tuple[int, int]:
        """Return the columns in a packed block and the bytes of scratch, for these shapes."""
        tile = self.tile
        n = x_shape[-2]
        m, n_features = y_shape[-2:]
        max_columns = self.sink.span
        if max_columns is None:
            block_bytes = self._block_bytes if n > tile.rows else _UNSHARED_BLOCK_BYTES
            panel_bytes = max(tile.columns * tile.y.row_bytes(n_features), 1)
            n_panels = max(block_bytes // panel_bytes, 1)
            max_columns = min(n_panels * tile.columns, _MAX_BLOCK_COLUMNS)
        block_columns = min(max_columns, round_up(m, tile.columns))
        # One more cache line lets the kernel align the start.
        return block_columns, sum(self._scratch_sizes(n, block_columns, n_features)) + CACHE_LINE

    def _scratch_sizes(self, n_rows: Count, block_columns: Count, n_features: Count) -> _Scratch:
        """Return the bytes of each region, in whole cache lines."""
        tile = self.tile
        itemsize = self.dtype.itemsize

        def panel_bytes(packer: Packer, count: Count) -> Count:
            n_packed = round_up(count, packer.width) + packer.n_spare * packer.width
            return n_packed * packer.row_bytes(n_features)

        def total_bytes(packer: Packer, count: Count) -> Count:
            return round_up(count, packer.width) * (len(packer.totals) * itemsize)

        sizes = _Scratch(
            packed_vectors=n_features * (len(self.formula.parameters.vectors) * itemsize),
            x_panels=panel_bytes(tile.x, n_rows),
            x_totals=total_bytes(tile.x, n_rows),
            y_panels=panel_bytes(tile.y, block_columns),
            y_totals=total_bytes(tile.y, block_columns),
            tile_sums=tile.n_bytes,
        )
        return _Scratch._make(round_up(size, CACHE_LINE) for size in sizes)

    def _write(
        self,
        code: Code,
        x: Array,
        y: Array,
        param_buffer: Array,
        scratch: Array,
        block_columns: Value,
        *sink_arguments: Array | Value,
    ) -> Value:
        """Write the kernel, which returns the number of flagged pairs."""
        on_stack = code.stack(I8, _STACK_BYTES)
        start = code.builder.select(scratch.shape[0].eq(0).raw, on_stack.raw, scratch.data.raw)
        addresses = [Pointer(code, start, I8).aligned()]
        for size in self._scratch_sizes(x.shape[1], block_columns, x.shape[2])[:-1]:
            addresses.append(addresses[-1] + size)

        n_flagged = code.variable(0)
        flags = code.stack(I64, self.tile.rows * _ROW_FLAG_WORDS)
        # The flags are cleared only once, because recomputing a row clears its own again.
        with code.loop(0, self.tile.rows) as row, code.loop(0, block_columns, _WORD_FLAGS) as left:
            flags[row * _ROW_FLAG_WORDS + left // _WORD_FLAGS] = 0

        n_items = x.shape[0].at_least(y.shape[0])
        with code.loop(0, n_items) as item:
            writer = _ItemWriter(
                self,
                sink=self.sink.bind(code, item, sink_arguments),
                x=x.item(item),
                y=y.item(item),
                param_buffer=param_buffer.item(item).data,
                scratch=_Scratch._make(addresses),
                flags=flags,
                n_flagged=n_flagged,
            )
            writer.write(block_columns)
        return n_flagged.value


class _PackedSide(NamedTuple):
    """The rows of x, or a block of those of y, once they are packed.

    ``has_totals`` says at run time whether totals that were put off have been computed since.
    """

    packer: Packer
    rows: Rows
    panels: Pointer
    totals: Pointer
    has_totals: Variable


class _Strip(NamedTuple):
    """One panel of x against a block of y.

    Attributes
    ----------
    x, y : the two packed sides.
    top, height : the first row of the panel, and the number of its rows that are no padding.
    first, width : the first column of the block, and the number of its columns.
    row_states : for each value of the sink's ``row_state``, an array with that of each row.
    flagged_rows : a bit for each row that has a flagged pair.
    """

    x: _PackedSide
    y: _PackedSide
    top: Value
    height: Value
    first: Value
    width: Value
    row_states: list[Pointer]
    flagged_rows: Variable


class _ItemWriter:
    """Writes the loops for one batch item. A ``row`` counts in its tile, ``left`` in its block."""

    def __init__(
        self,
        loop: TileLoop,
        sink: Sink,
        x: Array,
        y: Array,
        param_buffer: Pointer,
        scratch: _Scratch,
        flags: Pointer,
        n_flagged: Variable,
    ) -> None:
        self.formula = loop.formula
        self.recomputed = loop.recomputed
        self.tile = loop.tile
        self.code = param_buffer.code
        self.sink = sink
        self.x = x
        self.y = y
        self.scratch = scratch
        self.flags = flags
        self.n_flagged = n_flagged
        self.scope = scalar_scope(self.formula.parameters, param_buffer)
        self.sums = self.tile.places(scratch.tile_sums)

        n_features = x.shape[1]
        if self.tile.interleaves:
            interleaved = order.n_interleaved(n_features)
        else:
            interleaved = self.code.constant(0)
        self.features = Features(
            n_features=n_features,
            interleaved=interleaved,
            param_buffer=param_buffer,
            packed_vectors=scratch.packed_vectors.view(param_buffer.element),
        )

        # Totals that only the later guards read are put off until a pair fails the first.
        always_read = reductions(self.formula.first_pass_roots)
        reads_totals = any(len(node.sides) < 2 for node in always_read)
        self.needs_totals = reads_totals or any(self.tile.handed_on.values())

    def write(self, block_columns: Value) -> None:
        """Write the loops over the blocks of y and the panels of x."""
        code = self.code
        tile = self.tile
        scratch = self.scratch
        n, m = self.x.shape[0], self.y.shape[0]
        if self.formula.parameters.vectors:
            self.features.pack_vectors(self.formula.parameters)
        x_rows = Rows(self.x.data, self.x.strides[0], n)
        packed_x = self._pack(tile.x, x_rows, scratch.x_panels, scratch.x_totals)

        start = code.variable(self.sink.first_column(code.constant(0)))
        with code.repeat_while(lambda: start.value < m):
            first = start.value
            width = round_up(self.sink.block_width(first, block_columns), tile.columns)
            width = width.at_most(m - first)
            y_rows = Rows(self.y.row(first), self.y.strides[0], width)
            packed_y = self._pack(tile.y, y_rows, scratch.y_panels, scratch.y_totals)
            with code.loop(0, n, tile.rows) as top:
                self._write_strip(packed_x, packed_y, top, first)
            start.value = first + width

    def _pack(self, packer: Packer, rows: Rows, panels: Pointer, totals: Pointer) -> _PackedSide:
        """Pack some rows into two regions of the scratch, with their totals if those are needed."""
        features = self.features
        panels = panels.view(rows.start.element)
        totals = totals.view(self.scope.real)
        if self.needs_totals:
            step = _PANELS_AT_ONCE * packer.width
            with self.code.loop(0, rows.n_rows, step) as first:
                some = Rows(rows.at(first), rows.row_bytes, (rows.n_rows - first).at_most(step))
                own_totals = totals + first * len(packer.totals)
                packer.add_up(some, features, own_totals)
                own_panels = packer.panel(panels, first, features.n_features)
                packer.pack(some, features, own_panels, own_totals)
        else:
            packer.pack(rows, features, panels, totals)
        return _PackedSide(packer, rows, panels, totals, has_totals=self.code.variable(0))

    def _write_strip(self, x: _PackedSide, y: _PackedSide, top: Value, first: Value) -> None:
        """Write the tiles of one panel of x against a block whose columns start at ``first``."""
        code = self.code
        tile = self.tile
        n_features = self.features.n_features
        height = (x.rows.n_rows - top).at_most(tile.rows)
        width = y.rows.n_rows
        n_skipped = (self.sink.first_column(top) - first).at_least(0) & -tile.columns
        with code.loop(0, height) as row:
            state = self.sink.row_state(top + row, first)
            row_states = [code.stack(value.element, tile.rows) for value in state]
            for places, value in zip(row_states, state, strict=True):
                places[row] = value
        strip = _Strip(x, y, top, height, first, width, row_states, flagged_rows=code.variable(0))

        x_panel = tile.x.panel(x.panels, top, n_features)
        with code.loop(n_skipped, width, tile.columns) as left:
            y_panel = tile.y.panel(y.panels, left, n_features)
            tile.run(self.scope, x_panel, y_panel, self.features, self.sums)
            self._write_epilogue(strip, left)
        if self.recomputed is not None:
            with code.each_bit(strip.flagged_rows.value) as row:
                self._write_recompute(self.recomputed, strip, row)
        with code.loop(top, top + height) as i:
            self.sink.end_row(i, first, first + width)

    def _totals(self, strip: _Strip, row: Value, left: Value) -> dict[Expr, Value]:
        """Load the totals of both sides for one row of a tile."""
        x_places = self.tile.x.totals_at(strip.x.totals, strip.top)
        y_places = self.tile.y.totals_at(strip.y.totals, left)
        of_row = {node: places[row] for node, places in x_places.items()}
        of_columns = {node: places.load(0, self.tile.columns) for node, places in y_places.items()}
        return of_row | of_columns

    def _write_epilogue(self, strip: _Strip, left: Value) -> None:
        """Turn a tile's sums into values, flag some of them, and hand the sink the others."""
        code = self.code
        sink = self.sink
        columns = self.tile.columns
        # These are the flags of the tile's first row, with a bit for each column.
        tile_flags = self.flags.view(ir.IntType(columns)) + left // columns
        with code.loop(0, strip.height) as row:
            load_totals = partial(self._totals, strip, row, left)
            known = self.tile.results(self.sums, row)
            if self.needs_totals:
                known |= load_totals()
            scope = self.scope.given(known)
            values = scope.evaluate(self.formula.value).spread(columns)

            # Each of these two lists has one condition, or none.
            first_guards = self.formula.guards[:1]
            inaccurate = [~scope.evaluate(guard).spread(columns) for guard in first_guards]
            state = [places[row] for places in strip.row_states]
            candidates = [sink.candidates(values, state)] if sink.filters else []

            held_back = code.variable(code.constant(0, tile_flags.element))
            if self.recomputed is not None:
                is_flagged = functools.reduce(operator.or_, inaccurate + candidates)
                with code.when(is_flagged.any(), likely=False):
                    bits = [lanes.as_flags() for lanes in candidates]
                    for lanes in inaccurate:
                        bits.append(self._still_inaccurate(strip, lanes, scope, load_totals))
                    held_back.value = functools.reduce(operator.or_, bits)
                    tile_flags[row * (_ROW_FLAG_WORDS * _WORD_FLAGS // columns)] = held_back.value
                    strip.flagged_rows.value |= code.constant(1) << row
            if not sink.filters:
                j = strip.first + left
                stop = strip.first + strip.width
                sink.take_lanes(strip.top + row, j, values, stop, held_back.value, state)

    def _still_inaccurate(
        self,
        strip: _Strip,
        inaccurate: Value,
        scope: Scope,
        load_totals: Callable[[], dict[Expr, Value]],
    ) -> Value:
        """Return a bit for each lane that failed the first guard, and passes none of the others."""
        bits = self.code.variable(inaccurate.as_flags())
        for guard in self.formula.guards[1:]:
            with self.code.when(bits.value.ne(0)):
                if not self.needs_totals:
                    self._add_up_once(strip.x)
                    self._add_up_once(strip.y)
                is_accurate = scope.given(load_totals()).evaluate(guard)
                bits.value &= ~is_accurate.spread(inaccurate.width).as_flags()
        return bits.value

    def _add_up_once(self, side: _PackedSide) -> None:
        """Compute the totals that were put off, unless that has been done."""
        with self.code.when(side.has_totals.value.eq(0), likely=False):
            side.packer.add_up(side.rows, self.features, side.totals)
            side.has_totals.value = self.code.constant(1)

    def _handed_on(self, strip: _Strip, row: Value, column: Value) -> dict[Expr, Value]:
        """Load the totals that the fallback reads, for one pair."""
        tile = self.tile
        lane = column % tile.columns
        x_places = tile.x.totals_at(strip.x.totals, strip.top)
        y_places = tile.y.totals_at(strip.y.totals, column - lane)
        of_row = {node: x_places[node][row] for node in tile.handed_on["x"]}
        of_column = {node: y_places[node][lane] for node in tile.handed_on["y"]}
        return of_row | of_column

    def _write_recompute(self, formula: Formula, strip: _Strip, row: Value) -> None:
        """Compute the flagged pairs of one row one at a time, and clear their flags."""
        code = self.code
        features = self.features
        i = strip.top + row
        n_skipped = (self.sink.first_column(i) - strip.first).at_least(0)
        all_ones = code.constant(-1)
        with code.loop(0, strip.width, _WORD_FLAGS) as left:
            place = self.flags + (row * _ROW_FLAG_WORDS + left // _WORD_FLAGS)
            word = place[0]
            place[0] = 0
            # The flags before the first column in use are those of the other triangle, and the
            # flags after the last are those of padding.
            n_before = n_skipped - left
            word = (n_before < _WORD_FLAGS).select(word & (all_ones << n_before.at_least(0)), 0)
            n_after = (left + _WORD_FLAGS - strip.width).at_least(0)
            word &= all_ones >> n_after

            with code.each_bit(word) as lane:
                j = strip.first + left + lane
                rows = [self.x.row(i), self.y.row(j)]
                known = self._handed_on(strip, row, left + lane)
                recompute = outlined_pair_value(formula, self.formula.parameters, code, list(known))
                value = recompute(
                    features.param_buffer, features.n_features, *rows, *known.values()
                )
                self.sink.take(i, j, value)
                self.n_flagged.value = self.n_flagged.value + 1


@bounded_cache
def tile_loop(
    formula: Formula, dtype: np.dtype, sink: Sink = STORE, single_row: bool = False
) -> TileLoop:
    return TileLoop(formula, dtype, sink, single_row)
