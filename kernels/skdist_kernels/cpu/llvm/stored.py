"""Numbers as an array stores them, in any dtype and byte order."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from llvmlite import ir

from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F32, F64, I8, I32, Array, Code, Pointer, Value

_AT_ONCE = 16
"""So many numbers are converted at a time, which fills a 512-bit vector of float32."""

# A float16 has a sign, 5 bits of exponent with a bias of 15, and 10 bits of fraction.
_HALF_SIGN = 0x8000
_HALF_INFINITY = 0x7C00
_HALF_SMALLEST_NORMAL = 0x0400
_HALF_SUBNORMAL_UNIT = 2.0**-24
_MORE_FRACTION_BITS = 23 - 10
_MORE_BIAS = (127 - 15) << 23
"""A float32 has that many more bits of fraction, and this much more bias in its exponent."""


@dataclass(frozen=True)
class Number:
    """The form in which a number is stored.

    Attributes
    ----------
    kind : NumPy's letter for the dtype, or "E" for bfloat16.
    size : its bytes.
    swapped : whether they are in the other order than this machine's.
    """

    kind: str
    size: int
    swapped: bool = False

    @property
    def storage(self) -> np.dtype:
        """The dtype that a kernel declares for it. numba has no 16-bit floats, nor byte orders."""
        is_half = self.kind in "fE" and self.size == 2
        return np.dtype("u2" if is_half else f"{self.kind}{self.size}")

    def load(self, at: Pointer, width: int) -> list[Value]:
        """Load the real parts of ``width`` adjacent numbers, then any imaginary parts."""
        n_parts = 2 if self.kind == "c" else 1
        size = self.size // n_parts
        # It is read as bytes, because NumPy allows an array to start anywhere.
        bits = at.view(I8).load(0, width * self.size).view(ir.IntType(8 * size))
        if self.swapped:
            bits = bits.intrinsic("bswap")
        if self.kind == "b":
            return [bits.ne(0).cast(I32).cast(I8)]
        if self.kind in "iu":
            return [bits]
        if size == 2:
            wide = bits.cast(I32, signed=False)
            return [(wide << 16).view(F32) if self.kind == "E" else _from_half(wide)]
        values = bits.view(F32 if size == 4 else F64)
        if n_parts == 1:
            return [values]
        return [values.shuffle(range(first, 2 * width, 2)) for first in (0, 1)]


def _from_half(bits: Value) -> Value:
    """Convert the bits of a float16, given as 32-bit integers, to float32.

    LLVM's own conversion calls a helper that numba cannot link on some CPUs.
    """
    size = bits & (_HALF_SIGN - 1)
    if_normal = ((size << _MORE_FRACTION_BITS) + _MORE_BIAS).view(F32)
    if_special = size.eq(_HALF_INFINITY).select(if_normal.like(math.inf), math.nan)
    if_subnormal = size.cast(F32) * _HALF_SUBNORMAL_UNIT
    value = (size < _HALF_SMALLEST_NORMAL).select(if_subnormal, if_normal)
    value = (size >= _HALF_INFINITY).select(if_special, value)
    sign = (bits & _HALF_SIGN) << 16
    return (value.bits() | sign).view(F32)


def convert_row(stored: Number, source: Pointer, target: Pointer, width: Value) -> None:
    """Convert real numbers to the target's type, as NumPy does."""
    for index, n_lanes in source.code.vector_loop(0, width, _AT_ONCE):
        [values] = stored.load(source + index, n_lanes)
        target[index] = values.cast(target.element, signed=stored.kind == "i")


@cache
def convert_loop(stored: Number, dtype: np.dtype) -> Kernel:
    """Return a kernel of ``(source, target)``, which have shape (items, rows, features)."""

    def write(code: Code, source: Array, target: Array) -> None:
        with code.loop(0, source.shape[0]) as item, code.loop(0, source.shape[1]) as i:
            convert_row(stored, source.item(item).row(i), target.item(item).row(i), source.shape[2])

    arguments = [ArrayType(stored.storage, 3), ArrayType(dtype, 3)]
    return build_kernel(write, arguments, "convert", stored)
