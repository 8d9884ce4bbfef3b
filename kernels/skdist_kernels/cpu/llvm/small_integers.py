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

_WORD_BITS = 32
_SEVEN_BIT_OFFSET = 64
"""The ``offset`` of the instructions that add two products in 16 bits, and need 7-bit codes."""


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
    """Return the best such instruction of the CPU that kernels are compiled for, if it has one."""
    features = current_cpu().features
    return next((each for each in _BYTE_DOTS if each.feature in features), None)


def add_adjacent_lanes(lanes: Value) -> Value:
    even = lanes.shuffle(range(0, lanes.width, 2))
    odd = lanes.shuffle(range(1, lanes.width, 2))
    return even + odd


def wide_products(a: Value, b: Value) -> Value:
    return a.cast(I32) * b.cast(I32)


@dataclass(frozen=True)
class CodeType:
    """Codes of 8 or 16 ``bits``, under the norm ``p``, which is 1 or 2.

    A code is a row of small integers, packed into 32-bit words. Two codes are compared by the sum
    of their products if p is 2, and by the sum of their minima if p is 1.
    """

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
        """Return the words that hold ``width`` integers."""
        return math.ceil(width * self.bits / _WORD_BITS)

    def max_code(self, width: int) -> int:
        """Return the largest integer of a code, which keeps every sum within 31 bits."""
        # The last word may have up to three integers of padding.
        max_term = 2**30 // (width + 4)
        for_sums = math.isqrt(max_term) if self.p == 2 else max_term // 2
        for_storage = (self.offset or 2 ** (self.bits - 1)) - 1
        return min(for_sums, for_storage)

    @property
    def keeps_pairs(self) -> bool:
        """Whether a word has two running sums, because only x86 adds their products for free."""
        return not current_cpu().is_x86 and not self._has_byte_dot

    @property
    def _has_byte_dot(self) -> bool:
        return self.bits == 8 and byte_dot() is not None

    def start(self, bias: Value) -> Value:
        """Return the running sums for a vector of words, in the form that ``step`` takes."""
        if not self.keeps_pairs:
            return bias
        # The first sum of each word starts at its bias, and the second at 0.
        lanes = []
        for word in range(bias.width):
            lanes += [word, bias.width + word]
        return bias.shuffle(lanes, bias.like(0))

    def close(self, sums: Value) -> Value:
        return add_adjacent_lanes(sums) if self.keeps_pairs else sums

    @property
    def words_at_once(self) -> int:
        """With 7-bit codes, the terms of two words can be added before they are widened."""
        return 2 if self.offset == _SEVEN_BIT_OFFSET else 1

    def step(self, sums: Value, x: Sequence[Value], y: Sequence[Value]) -> Value:
        """Add the terms of some words of a query, and of a vector of references' words for each."""
        factors = []
        for word, words in zip(x, y, strict=True):
            of_references = words.view(self.element)
            of_query = word.spread(words.width).view(self.element)
            factors.append((of_references, of_query))
        if self.p == 1:
            # The minima are added up as products with 1.
            minimum = "umin" if self.offset else "smin"
            minima = [a.intrinsic(minimum, b) for a, b in factors]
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
    """Add the four products in each word. A pair of factors has unsigned bytes, then signed ones.

    The instruction takes one register at a time, so wider vectors are cut up.
    """
    dot = byte_dot()
    assert dot is not None
    operand_element = I32 if "vpdpbusd" in dot.intrinsic else I8
    parts = []
    for first in range(0, sums.width, dot.lanes):
        lanes = range(first, first + dot.lanes)
        operands = [
            [factor.view(I32).shuffle(lanes).view(operand_element).raw for factor in pair]
            for pair in factors
        ]
        parts.append(_add_in_register(dot, sums.shuffle(lanes), operands))
    return joined(parts)


def _add_in_register(dot: _ByteDot, sums: Value, operands: list[list[ir.Value]]) -> Value:
    """Add the products of some pairs of registers to one register of sums."""
    code = sums.code
    if dot.offset != _SEVEN_BIT_OFFSET:
        [pair] = operands
        return Value(code, code.external(dot.intrinsic, sums.raw.type, [sums.raw, *pair]))
    # This instruction gives two 16-bit sums for each word, which are widened and added here.
    short_sums = ir.VectorType(I16, 2 * dot.lanes)
    results = [Value(code, code.external(dot.intrinsic, short_sums, pair)) for pair in operands]
    halves = functools.reduce(operator.add, results)
    return sums + add_adjacent_lanes(wide_products(halves, halves.like(1)))
