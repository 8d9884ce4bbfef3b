"""Logarithm, exponential, power, arctangent and remainder, in forms that work on whole vectors.

LLVM's own would call the C library once a lane. Each is good to a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from skdist_kernels.cpu.llvm.ir import F32, Value

_LN2 = math.log(2)
# The first part has so few bits that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


def _format(value: Value) -> np.finfo:
    return np.finfo(np.float32 if value.element == F32 else np.float64)


def _economised(series: list[float], low: float, high: float) -> list[float]:
    """Drop the last term of a series at the least cost on an interval, by Chebyshev's method."""
    chebyshev: Any = np.polynomial.Polynomial(series).convert((low, high), np.polynomial.Chebyshev)
    return chebyshev.cutdeg(len(series) - 2).convert(kind=np.polynomial.Polynomial).coef.tolist()


def _polynomial(value: Value, coefficients: Sequence[float]) -> Value:
    if len(coefficients) > 8:  # Two independent halves have half the latency of Horner's rule.
        even, odd = (_polynomial(value * value, coefficients[first::2]) for first in (0, 1))
        return odd.fma(value, even)
    result = value.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(value, coefficient)
    return result


def _normal_log_parts(value: Value, unit: float) -> tuple[Value, Value]:
    """Split a positive normal number into 2**e * m with m near 1; give e and ``unit`` * log(m)."""
    info = _format(value)
    lowest = value.like(math.sqrt(0.5)).bits()
    moved = value.bits() + (value.like(1).bits() - lowest)
    mantissa = ((moved & (2**info.nmant - 1)) + lowest).view(value.element)
    # An integer in the low bits of a large float converts without an instruction that AVX2 lacks.
    biased = ((moved >> info.nmant) | value.like(2.0**info.nmant).bits()).view(value.element)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = [2 * unit / (2 * k + 1) for k in range(4 if value.element == F32 else 10)]
    if value.element == F32:  # This spreads the error of the term left out over the whole range.
        series = _economised([*series, 2 * unit / 9], 0, (3 - math.sqrt(8)) ** 2)
    exponent = biased - (2.0**info.nmant + info.maxexp - 1)
    return exponent, ratio * _polynomial(ratio * ratio, series)


def _log_parts(value: Value, unit: float) -> tuple[Value, Value]:
    """The same for any number. The second part carries infinity and NaN."""
    info = _format(value)
    subnormal = value < float(info.tiny)
    normal = subnormal.select(value * 2.0**info.nmant, value)
    exponent, fraction = _normal_log_parts(normal, unit)
    exponent -= subnormal.select(value.like(info.nmant), 0)
    special = value.eq(0).select(-math.inf, (value < 0).select(math.nan, value))
    return exponent, ((value > 0) & (value < math.inf)).select(fraction, special)


def log(value: Value, rough_ends: bool = False) -> Value:
    exponent, fraction = (_normal_log_parts if rough_ends else _log_parts)(value, 1)
    return exponent.fma(_LN2, fraction)


def log1p(value: Value) -> Value:
    # The quotient undoes the rounding of the sum.
    moved = value + 1
    unchanged = moved.eq(1) | moved.eq(math.inf)
    return unchanged.select(value, log(moved) * (value / (moved - 1)))


def _within_range(value: Value, unit: float) -> Value:
    """Keep ``unit`` * value, which counts binades, just past the range of the dtype."""
    info = _format(value)
    limit = (info.maxexp + info.nmant + 8) / unit
    return value.at_least(-limit).at_most(limit)


def _nearest_exponent(value: Value, unit: float) -> tuple[Value, Value]:
    """The integer nearest to ``unit`` * value, as a float and as an integer."""
    shifter = value.like(1.5 * 2.0 ** _format(value).nmant)
    shifted = value.fma(unit, shifter)
    return shifted - shifter, shifted.bits() - shifter.bits()


def _exp_series(value: Value, unit: float, first: int = 0) -> Value:
    """The series of exp(``unit`` * value), from term ``first`` on and divided by its power."""
    count = 8 if value.element == F32 else 14
    return _polynomial(value, [unit**k / math.factorial(k) for k in range(first, count)])


def _scaled_exp(rest: Value, unit: float, exponent: Value) -> Value:
    """exp(``unit`` * rest) * 2**exponent, in two steps so that it can overflow and underflow."""
    info = _format(rest)
    result = _exp_series(rest, unit)
    biased = exponent + 2 * (info.maxexp - 1)
    half = biased >> 1
    for part in (half, biased - half):
        result = result * (part << info.nmant).view(rest.element)
    return result


def exp(value: Value) -> Value:
    value = _within_range(value, 1 / _LN2)
    whole, exponent = _nearest_exponent(value, 1 / _LN2)
    return _scaled_exp(whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, value)), 1, exponent)


def expm1(value: Value) -> Value:
    return (abs(value) < _LN2 / 2).select(value * _exp_series(value, 1, first=1), exp(value) - 1)


def power(base: Value, exponent: Value, rough_ends: bool = False) -> Value:
    """``base ** exponent`` for base >= 0 and exponent != 0, as accurate at 1e30 as at 1."""
    base, exponent = base.code.align(base, exponent)
    binade, fraction = (_normal_log_parts if rough_ends else _log_parts)(base, 1 / _LN2)
    # With its last 12 bits cleared, the exponent times a binade is exact.
    high = (exponent.bits() & -(2**12)).view(base.element)
    large, small = high * binade, exponent.fma(fraction, (exponent - high) * binade)
    if not rough_ends:
        whole, shift = _nearest_exponent(_within_range(large + small, 1), 1)
        return _scaled_exp(((large - whole) + small).at_least(-1).at_most(1), _LN2, shift)
    # The low bits of this sum are the biased exponent, which saturates to give 0 and infinity.
    info = _format(base)
    lowest = 1.5 * 2.0**info.nmant
    shifter = lowest + info.maxexp - 1
    shifted = (large + small) + shifter
    biased = shifted.at_least(lowest).at_most(lowest + 2 * info.maxexp - 1).bits()
    rest = (large - (shifted - shifter)) + small
    return _exp_series(rest, _LN2) * (biased << info.nmant).view(base.element)


def atan(value: Value) -> Value:
    size = abs(value)
    far, middle = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    above = far.select(-1, middle.select(size - 1, size))
    below = far.select(size, middle.select(size + 1, 1))
    start = far.select(math.pi / 2, middle.select(size.like(math.pi / 4), 0))
    ratio = above / below
    series = [(-1) ** k / (2 * k + 1) for k in range(9 if value.element == F32 else 20)]
    return ratio.fma(_polynomial(ratio * ratio, series), start).intrinsic("copysign", value)


def fmod(value: Value, divisor: Value) -> Value:
    """Exact. It takes the C library only where the multiple of the divisor might be rounded."""
    code, whole = value.code, (value / divisor).intrinsic("trunc")
    rest = code.variable((value - whole * divisor).intrinsic("copysign", value))
    is_power_of_two = (divisor.bits() & (2 ** _format(value).nmant - 1)).eq(0)
    is_exact = ((abs(whole) <= 2) | is_power_of_two) & (abs(rest.value) < math.inf)
    with code.when((~is_exact).any(), likely=False):
        rest.value = value % divisor
    return rest.value
