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


@dataclass(frozen=True)
class Number:
    """How a number is stored. ``kind`` is NumPy's letter, or "E" for bfloat16."""

    kind: str
    size: int
    swapped: bool = False

    @property
    def storage(self) -> np.dtype:
        """The dtype that a kernel declares for it. numba has no 16-bit floats, nor byte orders."""
        is_half = self.kind in "fE" and self.size == 2
        return np.dtype("u2" if is_half else f"{self.kind}{self.size}")

    def load(self, at: Pointer, width: int) -> list[Value]:
        """The real parts of ``width`` adjacent numbers, then any imaginary parts."""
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
    """LLVM's own conversion calls a helper that numba cannot link on some CPUs."""
    size = bits & 0x7FFF
    normal = ((size << 13) + (112 << 23)).view(F32)
    special = size.eq(0x7C00).select(normal.like(math.inf), math.nan)
    value = (size < 0x400).select(size.cast(F32) * 2.0**-24, normal)
    value = (size >= 0x7C00).select(special, value)
    return (value.bits() | ((bits & 0x8000) << 16)).view(F32)


def convert_row(stored: Number, source: Pointer, target: Pointer, width: Value) -> None:
    """Convert real numbers to the target's type, as NumPy does."""
    whole = width & -_AT_ONCE
    for lanes, first, stop in ((_AT_ONCE, 0, whole), (1, whole, width)):
        with source.code.loop(first, stop, lanes) as index:
            (values,) = stored.load(source + index, lanes)
            target[index] = values.cast(target.element, signed=stored.kind == "i")


@cache
def convert_loop(stored: Number, dtype: np.dtype) -> Kernel:
    """A kernel of ``(source, target)``, which have shape (items, rows, features)."""

    def write(code: Code, source: Array, target: Array) -> None:
        with code.loop(0, source.shape[0]) as item, code.loop(0, source.shape[1]) as i:
            convert_row(stored, source.item(item).row(i), target.item(item).row(i), source.shape[2])

    arguments = [ArrayType(stored.storage, 3), ArrayType(dtype, 3)]
    return build_kernel(write, arguments, "convert", stored)
