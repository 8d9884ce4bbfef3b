"""Compare two arrays in place, by exact value, whatever their dtypes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import BOOL, F64, I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.stored import Number

DIFFERENT, EQUAL, UNDECIDED = range(3)
_FIRST_LOOK = 2**15
_VECTOR_BYTES = 128
_STEPS_BETWEEN_TESTS = 8


def _same_real(a: Value, a_kind: str, b: Value, b_kind: str) -> Value:
    if a.is_float and b.is_float:
        return a.eq(b) if a.element == b.element else a.cast(F64).eq(b.cast(F64))
    if a.is_float:
        return _same_real(b, b_kind, a, a_kind)
    signed = a_kind == "i"
    if b.is_float:
        # Neither type holds all values of the other, but a double holds each half of an integer.
        whole, real = a.cast(I64, signed), b.cast(F64)
        high = (whole.signed_shift(32) if signed else whole >> 32).cast(F64) * 2.0**32
        low = (whole & 0xFFFFFFFF).cast(F64)
        return (high + low).eq(real) & (real - high).eq(low)
    if a.element != b.element:
        a, b = a.cast(I64, signed), b.cast(I64, b_kind == "i")
    return a.eq(b) if signed == (b_kind == "i") else a.eq(b) & (a >= 0)


@dataclass(frozen=True)
class Comparison:
    """The stored forms of two arrays, and whether NaN equals NaN."""

    a: Number
    b: Number
    equal_nan: bool

    def _differ(self, a: Pointer, b: Pointer, width: int) -> Value:
        left, right = self.a.load(a, width), self.b.load(b, width)
        same = _same_real(left[0], self.a.kind, right[0], self.b.kind)
        if len(left) == len(right) == 2:
            same &= _same_real(left[1], "f", right[1], "f")
        elif imaginary := left[1:] + right[1:]:
            same &= imaginary[0].eq(0)
        if self.equal_nan and left[0].is_float and right[0].is_float:
            a_nan, b_nan = (row[0].ne(row[0]) | row[-1].ne(row[-1]) for row in (left, right))
            same |= a_nan & b_nan
        return ~same

    def line_differs(
        self, a: Pointer, a_step: Value, b: Pointer, b_step: Value, count: Value
    ) -> Value:
        """1 if any of ``count`` numbers differ, else 0. The steps are in bytes."""
        code = a.code
        width = _VECTOR_BYTES // max(self.a.size, self.b.size, 2)
        found, done = code.variable(0), code.variable(0)
        adjacent = a_step.eq(self.a.size) & b_step.eq(self.b.size)
        for lanes, stop in ((width, adjacent.select(count & -width, 0)), (1, count)):

            def goes_on(stop: Value = stop) -> Value:
                return (done.value < stop) & found.value.eq(0)

            with code.repeat_while(goes_on):
                end = (done.value + lanes * _STEPS_BETWEEN_TESTS).at_most(stop)
                seen = code.variable(code.constant(0, BOOL, lanes))
                with code.loop(done.value, end, lanes) as index:
                    at = a.advance(index * a_step), b.advance(index * b_step)
                    seen.value = seen.value | self._differ(*at, lanes)
                found.value, done.value = seen.value.any().cast(I64), end
        return found.value


@cache
def first_look_loop(comparison: Comparison, ndim: int) -> Kernel:
    """A kernel of ``(a, b)`` that gives ``DIFFERENT``, ``EQUAL`` or, for more work, ``UNDECIDED``.

    It compares the shapes, and the first numbers if both arrays are C-contiguous.
    """

    def write(code: Code, a: Array, b: Array) -> Value:
        size, same_shape, in_line = code.constant(1), *[code.constant(1, BOOL)] * 2
        for axis in reversed(range(ndim)):
            same_shape &= a.shape[axis].eq(b.shape[axis])
            for each, number in ((a, comparison.a), (b, comparison.b)):
                in_line &= each.strides[axis].eq(size * number.size) | each.shape[axis].eq(1)
            size *= a.shape[axis]
        count = (same_shape & in_line).select(size.at_most(_FIRST_LOOK), 0)
        a_step, b_step = code.constant(comparison.a.size), code.constant(comparison.b.size)
        differs = comparison.line_differs(a.data, a_step, b.data, b_step, count).ne(0)
        return (differs | ~same_shape).select(DIFFERENT, count.eq(size).select(EQUAL, UNDECIDED))

    arguments = [
        ArrayType(each.storage, ndim, strided=True) for each in (comparison.a, comparison.b)
    ]
    return build_kernel(write, arguments, "equal at first look", comparison)


@cache
def strided_loop(comparison: Comparison) -> Kernel:
    """A kernel of ``(a, b, axes, start, stop)``: whether the numbers in that range differ.

    ``a`` and ``b`` are 1-D views of the first numbers. ``axes`` has a row (length, stride of a,
    stride of b) for each axis, the fastest first, and numbers are counted in that order.
    """

    def write(code: Code, a: Array, b: Array, axes: Array, start: Value, stop: Value) -> Value:
        length, a_step, b_step = (axes.data[index] for index in range(3))
        found, position = code.variable(0), code.variable(start)
        with code.repeat_while(lambda: (position.value < stop) & found.value.eq(0)):
            rest = code.variable(position.value)
            a_offset, b_offset = code.variable(0), code.variable(0)
            with code.loop(0, axes.shape[0]) as index:
                axis = axes.row(index)
                place, rest.value = rest.value % axis[0], rest.value // axis[0]
                a_offset.value = a_offset.value + place * axis[1]
                b_offset.value = b_offset.value + place * axis[2]
            count = (length - position.value % length).at_most(stop - position.value)
            at = a.data.advance(a_offset.value), a_step, b.data.advance(b_offset.value), b_step
            found.value = comparison.line_differs(*at, count)
            position.value = position.value + count
        return found.value

    firsts = [ArrayType(each.storage, 1, strided=True) for each in (comparison.a, comparison.b)]
    return build_kernel(
        write, [*firsts, ArrayType(np.int64, 2), INTEGER, INTEGER], "equal strided", comparison
    )
