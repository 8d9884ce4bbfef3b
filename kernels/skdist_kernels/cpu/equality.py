"""Compare two arrays in place, by exact value, whatever their dtypes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import BOOL, F64, I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.stored import Number

# These are the results of a first look.
DIFFERENT = 0
EQUAL = 1
UNDECIDED = 2

_FIRST_LOOK_NUMBERS = 2**15
"""A first look compares at most so many numbers, which takes a few microseconds."""
_VECTOR_BYTES = 128
"""A step compares this much of the wider dtype, which is two cache lines."""
_STEPS_BETWEEN_TESTS = 8
"""The differences of so many steps are gathered before the loop branches on them."""


class _Line(NamedTuple):
    """Evenly spaced numbers: the first, and the bytes from one to the next."""

    start: Pointer
    step: Value

    def at(self, index: Value) -> Pointer:
        return self.start.advance(index * self.step)


def _same_as_integer(real: Value, integer: Value, is_signed: bool) -> Value:
    """Compare a float with an integer. A double holds each half of an integer, if not the whole."""
    whole = integer.cast(I64, is_signed)
    real = real.cast(F64)
    high_bits = whole.signed_shift(32) if is_signed else whole >> 32
    high = high_bits.cast(F64) * 2.0**32
    low = (whole & 0xFFFFFFFF).cast(F64)
    return (high + low).eq(real) & (real - high).eq(low)


def _same_real(a: Value, a_kind: str, b: Value, b_kind: str) -> Value:
    """Compare two real numbers exactly. Their kinds are NumPy's letters."""
    is_a_signed = a_kind == "i"
    is_b_signed = b_kind == "i"
    if a.is_float and b.is_float:
        return a.eq(b) if a.element == b.element else a.cast(F64).eq(b.cast(F64))
    if a.is_float:
        return _same_as_integer(a, b, is_b_signed)
    if b.is_float:
        return _same_as_integer(b, a, is_a_signed)
    if a.element != b.element:
        a = a.cast(I64, is_a_signed)
        b = b.cast(I64, is_b_signed)
    if is_a_signed == is_b_signed:
        return a.eq(b)
    # With the top bit set, the same bits are a negative number and a huge one.
    return a.eq(b) & (a >= 0)


def _has_nan(parts: list[Value]) -> Value:
    """Test the real part, and the imaginary part if there is one."""
    return parts[0].ne(parts[0]) | parts[-1].ne(parts[-1])


@dataclass(frozen=True)
class Comparison:
    """The stored forms of two arrays, and whether NaN equals NaN."""

    a: Number
    b: Number
    equal_nan: bool

    def _differ(self, a: Pointer, b: Pointer, width: int) -> Value:
        """Return for each of ``width`` adjacent pairs of numbers whether they differ."""
        a_parts = self.a.load(a, width)
        b_parts = self.b.load(b, width)
        is_same = _same_real(a_parts[0], self.a.kind, b_parts[0], self.b.kind)
        imaginary_parts = a_parts[1:] + b_parts[1:]
        if len(imaginary_parts) == 2:
            is_same &= _same_real(imaginary_parts[0], "f", imaginary_parts[1], "f")
        elif imaginary_parts:
            is_same &= imaginary_parts[0].eq(0)
        if self.equal_nan and a_parts[0].is_float and b_parts[0].is_float:
            is_same |= _has_nan(a_parts) & _has_nan(b_parts)
        return ~is_same

    def line_differs(self, a: _Line, b: _Line, count: Value) -> Value:
        """Return whether any of ``count`` numbers differ."""
        code = count.code
        has_found = code.variable(code.constant(0, BOOL))
        n_done = code.variable(0)

        def compare_up_to(stop: Value, width: int) -> None:
            with code.repeat_while(lambda: (n_done.value < stop) & ~has_found.value):
                end = (n_done.value + width * _STEPS_BETWEEN_TESTS).at_most(stop)
                differs = code.variable(code.constant(0, BOOL, width))
                with code.loop(n_done.value, end, width) as index:
                    differs.value = differs.value | self._differ(a.at(index), b.at(index), width)
                has_found.value = differs.value.any()
                n_done.value = end

        # Single bytes may be widened, so they count as two.
        n_lanes = _VECTOR_BYTES // max(self.a.size, self.b.size, 2)
        are_adjacent = a.step.eq(self.a.size) & b.step.eq(self.b.size)
        compare_up_to(are_adjacent.select(count & -n_lanes, 0), n_lanes)
        compare_up_to(count, 1)
        return has_found.value

    def array_types(self, ndim: int) -> list[ArrayType]:
        return [ArrayType(number.storage, ndim, strided=True) for number in (self.a, self.b)]


@cache
def first_look_loop(comparison: Comparison, ndim: int) -> Kernel:
    """Return a kernel of ``(a, b)`` that gives ``DIFFERENT``, ``EQUAL`` or ``UNDECIDED``.

    It compares the shapes, and the first numbers if both arrays are C-contiguous.
    """

    def write(code: Code, a: Array, b: Array) -> Value:
        size = code.constant(1)
        has_same_shape = code.constant(1, BOOL)
        is_contiguous = code.constant(1, BOOL)
        for axis in reversed(range(ndim)):
            has_same_shape &= a.shape[axis].eq(b.shape[axis])
            for array, number in ((a, comparison.a), (b, comparison.b)):
                is_contiguous &= array.strides[axis].eq(size * number.size) | array.shape[axis].eq(
                    1
                )
            size *= a.shape[axis]

        count = (has_same_shape & is_contiguous).select(size.at_most(_FIRST_LOOK_NUMBERS), 0)
        a_line = _Line(a.data, code.constant(comparison.a.size))
        b_line = _Line(b.data, code.constant(comparison.b.size))
        differs = comparison.line_differs(a_line, b_line, count) | ~has_same_shape
        return differs.select(DIFFERENT, count.eq(size).select(EQUAL, UNDECIDED))

    return build_kernel(write, comparison.array_types(ndim), "equal at first look", comparison)


class _Axis(NamedTuple):
    """A row of the argument ``axes``."""

    length: Value
    a_stride: Value
    b_stride: Value

    @classmethod
    def load(cls, row: Pointer) -> _Axis:
        return cls(length=row[0], a_stride=row[1], b_stride=row[2])


@cache
def strided_loop(comparison: Comparison) -> Kernel:
    """Return a kernel of ``(a, b, axes, start, stop)``, which gives 1 if that range differs.

    ``a`` and ``b`` are 1-D views of the first numbers. ``axes`` has a row (length, stride of a,
    stride of b) for each axis, the fastest first, and numbers are counted in that order.
    """

    def write(code: Code, a: Array, b: Array, axes: Array, start: Value, stop: Value) -> Value:
        fastest = _Axis.load(axes.data)
        has_found = code.variable(code.constant(0, BOOL))
        position = code.variable(start)
        with code.repeat_while(lambda: (position.value < stop) & ~has_found.value):
            # The position is taken apart into an index along each axis.
            rest = code.variable(position.value)
            a_offset = code.variable(0)
            b_offset = code.variable(0)
            with code.loop(0, axes.shape[0]) as row:
                axis = _Axis.load(axes.row(row))
                index = rest.value % axis.length
                rest.value = rest.value // axis.length
                a_offset.value = a_offset.value + index * axis.a_stride
                b_offset.value = b_offset.value + index * axis.b_stride

            n_left_in_line = fastest.length - position.value % fastest.length
            count = n_left_in_line.at_most(stop - position.value)
            a_line = _Line(a.data.advance(a_offset.value), fastest.a_stride)
            b_line = _Line(b.data.advance(b_offset.value), fastest.b_stride)
            has_found.value = comparison.line_differs(a_line, b_line, count)
            position.value = position.value + count
        return has_found.value.cast(I64)

    types = [*comparison.array_types(1), ArrayType(np.int64, 2), INTEGER, INTEGER]
    return build_kernel(write, types, "equal strided", comparison)
