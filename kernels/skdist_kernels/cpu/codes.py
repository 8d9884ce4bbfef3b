"""Rows rounded to small integers, and the instructions that compare them.

A code is a row of integers from -``edge`` to ``edge``, packed into 32-bit words. The distance of
two codes is exact, and takes one sum over their words::

    squared euclidean   Σx² + Σy² − 2 Σ x·y
    cityblock           Σx  + Σy  − 2 Σ min(x, y)

The sums over one row are its *bias*, which stands before its words.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from skdist_kernels.cpu.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.compile import Kernel, build_kernel
from skdist_kernels.cpu.ir import CACHE_LINE, F64, I8, I16, I32, Array, Code, Pointer, Value
from skdist_kernels.cpu.target import current_target, platform
from skdist_kernels.cpu.transpose import joined

_AT_ONCE = 16
_AHEAD = 6  # The CPU cannot foresee a shuffled order, so rows are fetched this far ahead.


class _ByteDot(NamedTuple):
    """An instruction for the four products in each word, on vectors of ``lanes`` words.

    On x86 one factor is unsigned, so ``offset`` is added to it.
    """

    feature: str
    intrinsic: str
    lanes: int
    offset: int


_BYTE_DOTS = (
    _ByteDot("avx512vnni", "llvm.x86.avx512.vpdpbusd.512", 16, 128),
    _ByteDot("avxvnni", "llvm.x86.avx512.vpdpbusd.256", 8, 128),
    # These two saturate in 16 bits, unless the codes have only 7.
    _ByteDot("avx512bw", "llvm.x86.avx512.pmaddubs.w.512", 16, 64),
    _ByteDot("avx2", "llvm.x86.avx2.pmadd.ub.sw", 8, 64),
    _ByteDot("dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, 0),
)


@cache
def byte_dot() -> _ByteDot | None:
    features = platform()[2].split(",")
    return next((each for each in _BYTE_DOTS if f"+{each.feature}" in features), None)


def _add_neighbours(lanes: Value) -> Value:
    even, odd = (lanes.shuffle(range(first, lanes.width, 2)) for first in (0, 1))
    return even + odd


def _products(a: Value, b: Value) -> Value:
    return a.cast(I32) * b.cast(I32)


@dataclass(frozen=True)
class CodeType:
    """Codes of 8 or 16 ``bits``, under the norm ``p``, which is 1 or 2."""

    bits: int
    p: int

    @property
    def offset(self) -> int:
        """What is added to each integer of a reference, so that it is stored unsigned."""
        dot = byte_dot()
        return dot.offset if dot and self.bits == 8 else 0

    @property
    def element(self) -> ir.Type:
        return ir.IntType(self.bits)

    def n_words(self, width: int) -> int:
        return -(-width * self.bits // 32)

    def edge(self, width: int) -> int:
        """The largest integer, which keeps every sum within 31 bits."""
        room = 2**30 // (width + 4)
        most = (self.offset or 2 ** (self.bits - 1)) - 1
        return min(most, math.isqrt(room) if self.p == 2 else room // 2)

    @property
    def keeps_pairs(self) -> bool:
        """x86 adds neighbouring products for free. Elsewhere that is left until the end."""
        return not platform()[0].startswith(("x86", "i686")) and not self._has_byte_dot

    @property
    def _has_byte_dot(self) -> bool:
        return self.bits == 8 and byte_dot() is not None

    def start(self, bias: Value) -> Value:
        """The running sums for a vector of words, in the form that ``step`` takes."""
        if not self.keeps_pairs:
            return bias
        lanes = [lane // 2 + lane % 2 * bias.width for lane in range(2 * bias.width)]
        return bias.shuffle(lanes, bias.like(0))

    def close(self, sums: Value) -> Value:
        return _add_neighbours(sums) if self.keeps_pairs else sums

    def step(self, sums: Value, x: Value, y: Value) -> Value:
        """Add the terms of one word of a query, and of a vector of words of references."""
        a, b = y.view(self.element), x.spread(y.width).view(self.element)
        if self.p == 1:
            a, b = a.intrinsic("umin" if self.offset else "smin", b), a.like(1)
        if self._has_byte_dot:
            return _add_byte_dots(sums, a.view(I32), b.view(I32))
        products = _products(a, b)
        while products.width > sums.width:
            products = _add_neighbours(products)
        return sums + products


def _add_byte_dots(sums: Value, unsigned: Value, signed: Value) -> Value:
    code, dot, parts = sums.code, byte_dot(), []
    assert dot is not None
    for first in range(0, sums.width, dot.lanes):
        total, a, b = (v.shuffle(range(first, first + dot.lanes)) for v in (sums, unsigned, signed))
        if "vpdpbusd" not in dot.intrinsic:
            a, b = a.view(I8), b.view(I8)
        if dot.offset == 64:
            kind = ir.VectorType(I16, 2 * dot.lanes)
            halves = Value(code, code.external(dot.intrinsic, kind, [a.raw, b.raw]))
            parts.append(total + _add_neighbours(_products(halves, halves.like(1))))
        else:
            raw = code.external(dot.intrinsic, total.raw.type, [total.raw, a.raw, b.raw])
            parts.append(Value(code, raw))
    return joined(parts)


@cache
def panel_lanes() -> int:
    """The references in a panel, which is two vectors wide."""
    dot = byte_dot()
    return max(current_target().vector_bytes // 2, dot.lanes if dot else 0)


@cache
def encode_loop(kind: CodeType, dtype: np.dtype, for_queries: bool) -> Kernel:
    """A kernel of ``(rows, grid, starts, step, order, panels, errors, scratch)``.

    ``grid`` holds a zoom, the edge and a centre: a row becomes (row - centre) * zoom, clipped to
    the edge and rounded. ``panels`` has shape (pieces * panels, 1 + words, lanes). Place i of a
    piece takes row ``starts[piece] + order[i] * step``, if there is one. ``errors`` gets the
    norm of what the rounding changed for each place, or for references one largest such norm.
    """

    def write_row(code: Code, row: Pointer, width: Value, grid: Pointer, words: Pointer) -> Any:
        real, zeros = row.element, code.constant(0, I32, _AT_ONCE)
        sums, squares = code.variable(zeros), code.variable(zeros)
        errors = code.variable(code.constant(0, real, _AT_ONCE))
        offset = 0 if for_queries and kind.p == 2 else kind.offset
        with code.loop(0, width, _AT_ONCE) as first:
            values, centre = (
                at.load_first(first, _AT_ONCE, width - first) for at in (row, grid + 2)
            )
            scaled = (values - centre) * grid[0]
            # NaN lands on an edge. Its distances sort last, so they count only under no bound.
            scaled = (scaled > -grid[1]).select(scaled, -grid[1]).at_most(grid[1])
            rounded = scaled.intrinsic("rint")
            error, whole = scaled - rounded, rounded.cast(I32)
            errors.value = errors.value + (abs(error) if kind.p == 1 else error * error)
            sums.value, squares.value = sums.value + whole, squares.value + whole * whole
            words.view(kind.element)[first] = (whole + offset).cast(kind.element)
        total, error = sums.value.folded(operator.add), errors.value.folded(operator.add).cast(F64)
        bias = total if kind.p == 1 else squares.value.folded(operator.add)
        return bias, total, error if kind.p == 1 else error.intrinsic("sqrt")

    def write(code: Code, rows: Array, grid: Array, starts: Array, step: Value, *rest: Any) -> None:
        order, panels, errors, scratch = rest
        n_words, lanes = panels.shape[1] - 1, panels.shape[2]
        n_panels = order.shape[0] // lanes
        with (
            code.loop(0, starts.shape[0]) as piece,
            code.loop(0, n_panels) as panel,
            code.loop(0, lanes) as lane,
        ):
            place = panel * lanes + lane
            places = place, (place + _AHEAD).at_most(order.shape[0] - 1)
            j, later = (starts.data[piece] + order.data[each] * step for each in places)
            row, next_row = (rows.row(each.at_most(rows.shape[0] - 1)) for each in (j, later))
            with code.loop(0, rows.shape[1], CACHE_LINE // dtype.itemsize) as feature:
                (next_row + feature).prefetch()
            bias, total, error = write_row(code, row, rows.shape[1], grid.data, scratch.data)
            target = panels.row(piece * n_panels + panel) + lane
            if for_queries:
                # The offset of the references adds this much to twice the sum over the words.
                extra = total if kind.p == 2 else (n_words * (32 // kind.bits)).cast(I32)
                target[0], errors.data[j] = bias + extra * (2 * kind.offset), error
            else:
                target[0], errors.data[0] = -bias.signed_shift(1), errors.data[0].at_least(error)
            with code.loop(0, n_words) as word:
                target[(word + 1) * lanes] = scratch.data[word]

    integers = ArrayType(np.int64, 1)
    arguments = [ArrayType(dtype, 2), ArrayType(dtype, 1), integers, INTEGER, integers]
    arguments += [ArrayType(np.int32, 3), ArrayType(np.float64, 1), ArrayType(np.int32, 1)]
    return build_kernel(write, arguments, "encode", kind, for_queries)
