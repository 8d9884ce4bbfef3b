"""Logarithm, exponential, power, arctangent and remainder, in forms that work on whole vectors.

LLVM's own would call the C library once a lane. Each is good to a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from skdist_kernels.cpu.llvm.ir import BOOL, F32, I32, Value, size_of
from skdist_kernels.cpu.llvm.target import current_cpu
from skdist_kernels.cpu.llvm.transpose import joined

_LN2 = math.log(2)
# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469058e-4

_MAX_HORNER_TERMS = 8
"""A longer polynomial is split in two, as independent halves have half the latency."""
_EXPONENT_BITS = 12
"""The binary exponent of any float fits in so many bits, with its sign."""
_SPARE_BINADES = 8
"""An argument is clipped this far beyond the point where the result is 0 or infinite anyway."""
_ZMM_BYTES = 64
"""The size of an AVX-512 register."""
_CURRENT_ROUNDING = 4
"""This asks an AVX-512 instruction to round as all others do."""


class _SeriesLengths(NamedTuple):
    """The terms of each series that bring its error down to the rounding error of a dtype."""

    log: int
    exp: int
    atan: int


def _lengths(value: Value) -> _SeriesLengths:
    if value.element == F32:
        return _SeriesLengths(log=4, exp=8, atan=9)
    return _SeriesLengths(log=10, exp=14, atan=20)


def _format(value: Value) -> np.finfo:
    return np.finfo(np.float32 if value.element == F32 else np.float64)


def _bias(value: Value) -> int:
    """Return what a float adds to its binary exponent in order to store it."""
    return _format(value).maxexp - 1


def _shifter(value: Value) -> float:
    """Return a number whose sum with a small float is rounded to an integer, in the lowest bits."""
    return 1.5 * 2.0 ** _format(value).nmant


def _economised(series: list[float], low: float, high: float) -> list[float]:
    """Drop the last term of a series at the least cost on an interval, by Chebyshev's method."""
    as_chebyshev = Polynomial(series).convert(domain=(low, high), kind=Chebyshev)
    shortened = as_chebyshev.cutdeg(len(series) - 2)
    return shortened.convert(kind=Polynomial).coef.tolist()  # type: ignore[return-value]


def _polynomial(value: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial, whose constant term comes first."""
    if len(coefficients) > _MAX_HORNER_TERMS:
        even = _polynomial(value * value, coefficients[0::2])
        odd = _polynomial(value * value, coefficients[1::2])
        return odd.fma(value, even)
    result = value.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(value, coefficient)
    return result


def _log_series(value: Value, unit: float) -> list[float]:
    """Return the series in r² of ``unit`` · log(m) / r, where r = (m − 1) / (m + 1)."""
    n_terms = _lengths(value).log
    series = [2 * unit / (2 * k + 1) for k in range(n_terms + 1)]
    if value.element != F32:
        return series[:n_terms]
    # This spreads the error of the term that is left out over the whole range of m.
    largest_ratio = 3 - math.sqrt(8)  # It is r for m = √2.
    return _economised(series, 0, largest_ratio**2)


def _normal_log_parts(value: Value, unit: float) -> tuple[Value, Value]:
    """Write a positive normal number as 2ᵉ·m with √½ ≤ m < √2. Return e and ``unit`` · log(m)."""
    n_fraction_bits = _format(value).nmant
    # This sum carries into the exponent exactly where the number's own mantissa reaches √2.
    lowest = value.like(math.sqrt(0.5)).bits()
    moved = value.bits() + (value.like(1).bits() - lowest)
    mantissa = ((moved & (2**n_fraction_bits - 1)) + lowest).view(value.element)

    # An integer in the low bits of a large float converts without an instruction that AVX2 lacks.
    large = 2.0**n_fraction_bits
    biased = ((moved >> n_fraction_bits) | value.like(large).bits()).view(value.element)
    ratio = (mantissa - 1) / (mantissa + 1)
    exponent = biased - (large + _bias(value))
    return exponent, ratio * _polynomial(ratio * ratio, _log_series(value, unit))


def _log_parts(value: Value, unit: float, rough_ends: bool) -> tuple[Value, Value]:
    """Split any number as ``_normal_log_parts`` does. The second part carries infinity and NaN."""
    if rough_ends:
        return _normal_log_parts(value, unit)
    info = _format(value)
    is_subnormal = value < float(info.tiny)
    normal = is_subnormal.select(value * 2.0**info.nmant, value)
    exponent, fraction = _normal_log_parts(normal, unit)
    exponent -= is_subnormal.select(value.like(info.nmant), 0)

    if_special = value.eq(0).select(-math.inf, (value < 0).select(math.nan, value))
    is_ordinary = (value > 0) & (value < math.inf)
    return exponent, is_ordinary.select(fraction, if_special)


def log(value: Value, rough_ends: bool = False) -> Value:
    """Return the natural logarithm. With ``rough_ends`` it is right for normal numbers alone."""
    exponent, fraction = _log_parts(value, 1, rough_ends)
    return exponent.fma(_LN2, fraction)


def log1p(value: Value) -> Value:
    """Return log(1 + value). The quotient in it undoes the rounding of the sum."""
    moved = value + 1
    is_own_logarithm = moved.eq(1) | moved.eq(math.inf)
    return is_own_logarithm.select(value, log(moved) * (value / (moved - 1)))


def _within_range(value: Value, unit: float) -> Value:
    """Clip a value so that ``unit`` · value, which counts binades, is at most just out of range."""
    info = _format(value)
    limit = (info.maxexp + info.nmant + _SPARE_BINADES) / unit
    return value.at_least(-limit).at_most(limit)


def _nearest_integer(value: Value, unit: float) -> tuple[Value, Value]:
    """Return the integer nearest to ``unit`` · value, as a float and as an integer."""
    shifter = value.like(_shifter(value))
    shifted = value.fma(unit, shifter)
    return shifted - shifter, shifted.bits() - shifter.bits()


def _exp_series(value: Value, unit: float, first: int = 0) -> Value:
    """Sum the series of exp(``unit`` · value) from term ``first`` on, over that term's power."""
    terms = range(first, _lengths(value).exp)
    return _polynomial(value, [unit**k / math.factorial(k) for k in terms])


def _power_of_two(biased_exponent: Value, like: Value) -> Value:
    """Return the float that has this stored exponent and no fraction."""
    return (biased_exponent << _format(like).nmant).view(like.element)


def _times_power_of_two(value: Value, whole: Value, exponent: Value) -> Value:
    """Return value · 2 ** whole, rounded once. ``exponent`` is ``whole`` as an integer."""
    if "avx512f" in current_cpu().features and value.width * size_of(value.element) >= _ZMM_BYTES:
        return _scale_by_avx512(value, whole)
    # The power of two is applied in two halves. Each is a normal number, even where the result
    # overflows or is subnormal.
    both_biased = exponent + 2 * _bias(value)
    first_half = both_biased >> 1
    second_half = both_biased - first_half
    return value * _power_of_two(first_half, value) * _power_of_two(second_half, value)


def _scale_by_avx512(value: Value, whole: Value) -> Value:
    """Return the same bits from one instruction for each register, in place of eight."""
    if value.width * size_of(value.element) > _ZMM_BYTES:
        halves = zip(value.halves(), whole.halves(), strict=True)
        return joined([_scale_by_avx512(*half) for half in halves])
    code = value.code
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if value.element == F32 else 'pd'}.512"
    every_lane = code.constant(1, BOOL, value.width).as_flags()
    arguments = [value.raw, whole.raw, value.raw, every_lane.raw, I32(_CURRENT_ROUNDING)]
    return Value(code, code.external(name, value.raw.type, arguments))


def exp(value: Value, rough_ends: bool = False) -> Value:
    """Return the exponential, as 2ⁿ · exp(rest) with value = n · ln 2 + rest.

    With ``rough_ends`` it is 0 or infinite if 2ⁿ is no normal number. Intel's CPUs take a hundred
    cycles over a subnormal result, and again over each product with it.
    """
    value = _within_range(value, 1 / _LN2)
    whole, exponent = _nearest_integer(value, 1 / _LN2)
    rest = whole.fma(-_LN2_HIGH, value)
    rest = whole.fma(-_LN2_LOW, rest)
    series = _exp_series(rest, 1)
    if not rough_ends:
        return _times_power_of_two(series, whole, exponent)
    for_infinity = 2 * _bias(value) + 1
    biased = (exponent + _bias(value)).at_least(0).at_most(for_infinity)
    return series * _power_of_two(biased, value)


def expm1(value: Value) -> Value:
    """Return exp(value) − 1. Near 0 the series leaves its first term out, so nothing cancels."""
    is_near_zero = abs(value) < _LN2 / 2
    return is_near_zero.select(value * _exp_series(value, 1, first=1), exp(value) - 1)


def power(base: Value, exponent: Value, rough_ends: bool = False) -> Value:
    """Return ``base ** exponent`` for base >= 0 and exponent != 0, as accurately at 1e30 as at 1.

    The result is 2 to the power exponent · (binade + fraction), where the bracket is log₂(base).
    That product can be in the hundreds, and its rounding error would be the result's relative
    error. So it is kept as an exact ``large`` part and a ``small`` one, and the nearest integer is
    taken from the large part before the two are added::

        base             = 2 ** (binade + fraction)     binade is whole, and |fraction| ≤ 1/2
        large            = short exponent · binade      exact
        small            = exponent · fraction + (exponent − short exponent) · binade
        base ** exponent = 2 ** whole · 2 ** ((large − whole) + small)
    """
    base, exponent = base.code.align(base, exponent)
    binade, fraction = _log_parts(base, 1 / _LN2, rough_ends)
    # With its last bits cleared, the exponent times a binade is exact.
    short_exponent = (exponent.bits() & -(2**_EXPONENT_BITS)).view(base.element)
    large = short_exponent * binade
    small = exponent.fma(fraction, (exponent - short_exponent) * binade)
    if rough_ends:
        return _rough_exp2(large, small)
    whole, shift = _nearest_integer(_within_range(large + small, 1), 1)
    rest = (large - whole) + small
    # The rest is beyond ±1 only if the sum was clipped, and the result is then 0 or infinite.
    series = _exp_series(rest.at_least(-1).at_most(1), _LN2)
    return _times_power_of_two(series, whole, shift)


def _rough_exp2(large: Value, small: Value) -> Value:
    """Return 2 ** (large + small), or 0 or infinity if that is near an end of the range."""
    # The low bits of this sum are the biased exponent, which saturates to give 0 and infinity.
    for_zero = _shifter(large)
    for_one = for_zero + _bias(large)
    for_infinity = for_one + _bias(large) + 1
    shifted = (large + small) + for_one
    biased = shifted.at_least(for_zero).at_most(for_infinity).bits()
    whole = shifted - for_one
    rest = (large - whole) + small
    return _exp_series(rest, _LN2) * _power_of_two(biased, large)


def atan(value: Value) -> Value:
    """Return the arctangent, by a series about the nearest of the angles 0, π/4 and π/2."""
    size = abs(value)
    is_steep = size > math.tan(3 * math.pi / 8)
    is_past_flat = size > math.tan(math.pi / 8)
    # The tangent of what is left of the angle is -1 / size, (size - 1) / (size + 1) or size.
    numerator = is_steep.select(-1, is_past_flat.select(size - 1, size))
    denominator = is_steep.select(size, is_past_flat.select(size + 1, 1))
    start = is_steep.select(math.pi / 2, is_past_flat.select(size.like(math.pi / 4), 0))
    tangent = numerator / denominator

    series = [(-1) ** k / (2 * k + 1) for k in range(_lengths(value).atan)]
    angle = tangent.fma(_polynomial(tangent * tangent, series), start)
    return angle.intrinsic("copysign", value)


def fmod(value: Value, divisor: Value) -> Value:
    """Return the exact remainder. It calls the C library only where a product might be rounded."""
    code = value.code
    multiple = (value / divisor).intrinsic("trunc")
    rest = code.variable((value - multiple * divisor).intrinsic("copysign", value))
    is_power_of_two = (divisor.bits() & (2 ** _format(value).nmant - 1)).eq(0)
    is_exact = ((abs(multiple) <= 2) | is_power_of_two) & (abs(rest.value) < math.inf)
    with code.when((~is_exact).any(), likely=False):
        rest.value = value % divisor
    return rest.value
