"""The correctly rounded square root, sooner than AVX-512's divider alone gives it in float64.

A tile with few features waits for that one unit. So half of a row goes to the idle multiply-add
units instead, and their roots are kept only if a test proves them to be the divider's own.
In float32 the divider keeps up.
"""

from __future__ import annotations

from skdist_kernels.cpu.llvm.ir import F64, I8, Value
from skdist_kernels.cpu.llvm.target import current_cpu
from skdist_kernels.cpu.llvm.transpose import joined

_LANES, _FRACTION_BITS = 8, 52


def square_root(value: Value) -> Value:
    is_two_registers = value.element == F64 and value.width == 2 * _LANES
    if not (is_two_registers and "avx512f" in current_cpu().features):
        return value.intrinsic("sqrt")
    low, high = value.halves()
    divided, iterated = low.intrinsic("sqrt"), value.code.variable(_iterated_root(high))
    with value.code.when((~is_nearest_root(iterated.value, high)).any(), likely=False):
        iterated.value = high.intrinsic("sqrt")
    return joined([divided, iterated.value])


def _iterated_root(square: Value) -> Value:
    """Newton's method, from a reciprocal root of 14 bits."""
    code, every_lane = square.code, I8(-1)
    arguments = [square.raw, square.raw, every_lane]
    raw = code.external("llvm.x86.avx512.rsqrt14.pd.512", square.raw.type, arguments)
    root, slope = square * Value(code, raw), Value(code, raw) * 0.5
    error = (-root).fma(slope, 0.5)
    root, slope = root.fma(error, root), slope.fma(error, slope)
    for _ in range(2):
        root = _residual(root, square).fma(slope, root)
    return root


def _residual(root: Value, square: Value) -> Value:
    return (-root).intrinsic("fma", root, square)


def is_nearest_root(root: Value, square: Value) -> Value:
    """Tuckerman's test: |square − root²| < root·gap, for the gap to the float below ``root``.

    Each side is rounded once, which cannot make ``<`` hold where it does not. The test fails for
    0, infinity and NaN.
    """
    binade = ((root.bits() - 1) & -(2**_FRACTION_BITS)).view(F64)
    return abs(_residual(root, square)) < root * (binade * 2.0**-_FRACTION_BITS)
