"""The correctly rounded square root, sooner than AVX-512's divider alone gives it in float64.

A tile with few features waits for that one unit. So half of a row goes to the idle multiply-add
units instead, and their roots are kept only if a test proves them to be the divider's own.
In float32 the divider keeps up.
"""

from __future__ import annotations

from skdist_kernels.cpu.llvm.ir import F64, I8, Value
from skdist_kernels.cpu.llvm.target import current_cpu
from skdist_kernels.cpu.llvm.transpose import joined

_LANES = 8
"""An AVX-512 register holds so many float64 numbers."""
_FRACTION_BITS = 52
_FINAL_STEPS = 2
"""After one coupled step a root has 28 right bits. Two more steps leave only its rounding open."""


def square_root(value: Value) -> Value:
    """Return the correctly rounded root of each lane."""
    is_two_registers = value.element == F64 and value.width == 2 * _LANES
    if not (is_two_registers and "avx512f" in current_cpu().features):
        return value.intrinsic("sqrt")
    code = value.code
    low, high = value.halves()
    low_roots = low.intrinsic("sqrt")
    high_roots = code.variable(_iterated_root(high))
    is_unproven = ~is_nearest_root(high_roots.value, high)
    with code.when(is_unproven.any(), likely=False):
        high_roots.value = high.intrinsic("sqrt")
    return joined([low_roots, high_roots.value])


def _iterated_root(square: Value) -> Value:
    """Approach the root by Newton's method, from the CPU's reciprocal root of 14 bits."""
    code = square.code
    every_lane = I8(-1)
    arguments = [square.raw, square.raw, every_lane]
    raw = code.external("llvm.x86.avx512.rsqrt14.pd.512", square.raw.type, arguments)
    reciprocal_root = Value(code, raw)

    # The slope of the root is 1 / (2·root). Goldschmidt's step improves the two together.
    root = square * reciprocal_root
    slope = reciprocal_root * 0.5
    error = (-root).fma(slope, 0.5)
    root = root.fma(error, root)
    slope = slope.fma(error, slope)
    for _ in range(_FINAL_STEPS):
        root = _residual(root, square).fma(slope, root)
    return root


def _residual(root: Value, square: Value) -> Value:
    """Return square − root², rounded once."""
    return (-root).intrinsic("fma", root, square)


def is_nearest_root(root: Value, square: Value) -> Value:
    """Apply Tuckerman's test: |square − root²| < root·gap, for the gap to the float below ``root``.

    Each side is rounded once, which cannot make ``<`` hold where it does not. The test fails for
    0, infinity and NaN.
    """
    # With its fraction cleared, the float below the root becomes the power of two below that.
    bits_below = root.bits() - 1
    binade = (bits_below & -(2**_FRACTION_BITS)).view(F64)
    gap = binade * 2.0**-_FRACTION_BITS
    return abs(_residual(root, square)) < root * gap
