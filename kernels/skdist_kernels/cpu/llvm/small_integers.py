"""Sums of products of 8-bit and 16-bit integers, in the instructions that each CPU has for them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from skdist_kernels.cpu.llvm.ir import I8, I16, I32, Value
from skdist_kernels.cpu.llvm.target import current_cpu
from skdist_kernels.cpu.llvm.transpose import joined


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
    features = current_cpu().features
    return next((each for each in _BYTE_DOTS if each.feature in features), None)


def add_adjacent_lanes(lanes: Value) -> Value:
    even, odd = (lanes.shuffle(range(first, lanes.width, 2)) for first in (0, 1))
    return even + odd


def wide_products(a: Value, b: Value) -> Value:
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
        return not current_cpu().is_x86 and not self._has_byte_dot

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
        return add_adjacent_lanes(sums) if self.keeps_pairs else sums

    @property
    def words_at_once(self) -> int:
        """With 7-bit codes, the terms of two words can be added before they are widened."""
        return 2 if self.offset == 64 else 1

    def step(self, sums: Value, x: Sequence[Value], y: Sequence[Value]) -> Value:
        """Add the terms of some words of a query, and of a vector of references' words for each."""
        factors = []
        for word, words in zip(x, y, strict=True):
            a, b = words.view(self.element), word.spread(words.width).view(self.element)
            factors.append((a, b))
        if self.p == 1:
            minima = (a.intrinsic("umin" if self.offset else "smin", b) for a, b in factors)
            total = functools.reduce(operator.add, minima)
            factors = [(total, total.like(1))]
        if self._has_byte_dot:
            return _add_byte_dots(sums, factors)
        [(a, b)] = factors
        products = wide_products(a, b)
        while products.width > sums.width:
            products = add_adjacent_lanes(products)
        return sums + products


def _add_byte_dots(sums: Value, factors: list[tuple[Value, Value]]) -> Value:
    """Each pair of ``factors`` holds unsigned bytes, and then signed ones."""
    code, dot, parts = sums.code, byte_dot(), []
    assert dot is not None
    element = I32 if "vpdpbusd" in dot.intrinsic else I8
    for first in range(0, sums.width, dot.lanes):
        lanes = range(first, first + dot.lanes)
        total = sums.shuffle(lanes)
        raws = [[v.view(I32).shuffle(lanes).view(element).raw for v in pair] for pair in factors]
        if dot.offset == 64:
            kind = ir.VectorType(I16, 2 * dot.lanes)
            each = (Value(code, code.external(dot.intrinsic, kind, pair)) for pair in raws)
            halves = functools.reduce(operator.add, each)
            parts.append(total + add_adjacent_lanes(wide_products(halves, halves.like(1))))
        else:
            [pair] = raws
            raw = code.external(dot.intrinsic, total.raw.type, [total.raw, *pair])
            parts.append(Value(code, raw))
    return joined(parts)
