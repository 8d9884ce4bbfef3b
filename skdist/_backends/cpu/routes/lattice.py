"""A guarded form for rows on a lattice: whole numbers, or whole numbers over one denominator.

Pixels, counts and SIFT descriptors are such rows. Each value is rounded to the lattice, and the
expanded form of those integers is exact, so it loses nothing to cancellation. What the rounding
moved is measured for each row. By the triangle inequality it changes a distance by at most the two
rows' moves, and a pair is kept if that is a small enough share of its distance.

The derivations below use these names:

- A *step* is 1 / denominator, and a value's *code* is the nearest whole number of steps.
- u is the unit roundoff. The promised accuracy, tol, is 168u in float32 and 900u in float64.
- S is the squared distance between the codes of two rows.
- A row's *norm* is the sum of its squared codes, measured from a common origin.

A row's own sums are taken in float64, and the products of two rows in integers. So no error here
grows with the number of features.
"""

from __future__ import annotations

import math
from fractions import Fraction
from functools import lru_cache, partial

import numpy as np

from skdist._backends.common.expanded import centre_of
from skdist._backends.cpu.routes.direct import GuardedRoute
from skdist._costs import costs
from skdist._metrics.angular import unit_rows
from skdist._metrics.spec import SQUARES, BoundMetric, Euclidean, Params
from skdist._utils.options import FLOAT32, FLOAT64
from skdist._utils.routes import RouteName
from skdist_kernels.cpu.dense.shorts import MAX_NORMS, short_dot, shorts_are_faster
from skdist_kernels.expression import (
    Expr,
    X,
    Y,
    apply,
    at_least,
    at_most,
    scalar,
    sqrt,
    square,
    substitute,
    total,
    vector,
    where,
)
from skdist_kernels.formula import Formula

_TOLERANCE = {FLOAT32: 1e-5, FLOAT64: 1e-13}
"""The promised accuracy, tol."""
_TOLERANCE_IN_ROUNDOFFS = _TOLERANCE[FLOAT32] / 2**-24
"""tol / u in float32. It is larger in float64, so the same constants serve there."""

# Rounding in S.
#
# While both norms are below half of ``exact_limit``, which is 2²⁴ in float32, every partial result
# is exact, and S is rounded at most once, past that limit. In float64 this holds for all norms
# that the integer sums can take. Otherwise each norm errs by 2u (its squares, and its sum), and the
# sum of the norms and the doubled product each by u times that sum. So S errs by at most 6u times
# the sum of the norms that are too large.

# The guard of euclidean and sqeuclidean.
_MOVES_SHARE = 0.6
"""The share of tol that the rows' moves may take. The other 67u are for rounding."""
_DISTANCE_NORM_SHARE = 1 / 8
"""S must exceed this share of each large norm, so it errs by 48u. Three more roundings follow."""
_PROMISED_EXACT_SHARE = (1 + 2**-16) / 4
"""A rounded S must also exceed this share of ``exact_limit``, unless the metric takes its root.

A squared distance below a quarter of the limit is promised to be exact. The margin of 256u keeps
out one that is just below that, and has been rounded up.
"""

# The guard of cosine. The promise is an error of at most tol·√D, and D ≤ 2 gives D ≤ √2·√D.
#
# Rows of lengths a and b have D = (S − (a − b)²) / 2ab. Write w² for (a − b)² / ab. The error has
# three parts, which may take 0.85, 1/15 and 0.08 of the promise.
#
# 1. Each length errs by 1.5u, from its sum and its root. That moves (a − b)² by 3u·|a − b|·(a + b).
#    The difference, its square, and the rounding of S add 4u·(a − b)². As (a + b)² / ab = w² + 4,
#    D moves by u·(1.5·w·√(w² + 4) + 2w²). By (p + q)² ≤ 2p² + 2q², that is within
#    u·√(18w² + 12.5w⁴). It is within share·tol·√D if
#
#        S − (a − b)²  ≥  (a − b)² · 2·(18 + 12.5w²) / (share·tol / u)².
#
# 2. A move of a share δ of a row's length moves its unit row by δ. The chord √(2D) then changes by
#    2δ, and D by 2δ·√(2D).
# 3. The last products and roots round D by 9u, which is within 12.8u·√D = 0.08·tol·√D.
_LENGTHS_SHARE = 0.85
_PER_SQUARED_BUDGET = 2 / (_LENGTHS_SHARE * _TOLERANCE_IN_ROUNDOFFS) ** 2
_GAP_FACTOR = 18 * _PER_SQUARED_BUDGET
_SQUARED_GAP_FACTOR = 12.5 * _PER_SQUARED_BUDGET
_COSINE_MOVES_SHARE = 1 / 15
_COSINE_NORM_SHARE = 1 / 4
"""The right side of the inequality above also gets this share of each large norm.

If a part t of S − (a − b)² is left for the lengths, they move D by 0.85·√t·tol·√D, and S moves it
by 24u·(1 − t)·D ≤ 0.21·(1 − t)·tol·√D. The sum is largest at t = 1, so this takes no share.
"""

_MAX_CODE_BITS = 16
"""Squares of such codes sum exactly in float64, for up to 2²¹ features."""
_MAX_CENTRE = 2.0**100
"""No rows this large lie close together, and a larger centre could overflow in steps."""
_WHOLE_WITHIN_EPS = 4
"""A value counts as whole within so many eps, which allows for a division and our product."""

_COSINE_STEPS = [
    (unit_rows(centred=False, weighted=False, keeps_zero=keeps_zero),)
    for keeps_zero in (False, True)
]
"""The preparation of plain cosine, under SciPy's conventions and under scikit-learn's."""


def _code(row: Expr) -> Expr:
    """Return each value's code. One past ``max_code`` is clipped, which counts as a move."""
    nearest = apply("round", row * scalar("denominator"))
    return at_most(at_least(nearest, -scalar("max_code")), scalar("max_code"))


def _squared_move(row: Expr, gain: Expr) -> Expr:
    """Return the squared length of a row's move to the lattice, times ``gain`` squared."""
    # The step is split in two, so that the larger product is exact and the move is not lost in it.
    move = (row - _code(row) * scalar("step_high")) - _code(row) * scalar("step_low")
    # The second term keeps the sum above 0 for a move whose square underflows.
    return total(square(move * gain) + abs(move))


def _centred_code(row: Expr) -> Expr:
    return _code(row) - vector("origin")


def _norm(row: Expr) -> Expr:
    return total(square(_centred_code(row)))


_SQUARED_STEPS = (_norm(X) + _norm(Y)) - 2 * short_dot(_centred_code(X), _centred_code(Y))
"""S, the squared distance in steps."""


def _rounding_threshold(row: Expr, if_rounded: Expr) -> Expr:
    """Return 0 if a row's norm leaves S exact, and ``if_rounded`` if it is too large for that.

    If the integer sums could overflow, the result is NaN, which fails every comparison.
    """
    threshold = where(_norm(row) < scalar("exact_limit") / 2, 0, if_rounded)
    return where(_norm(row) < MAX_NORMS / 2, threshold, math.nan)


@lru_cache(maxsize=32)
def _distance_formula(direct: Formula, euclidean: Euclidean) -> Formula:
    """Return the form for euclidean or sqeuclidean."""
    # A square doubles a relative error.
    moves_share = _MOVES_SHARE if euclidean.rooted else _MOVES_SHARE / 2
    # Moves of p and q steps need p + q ≤ share·tol·√S, and (p + q)² is at most 2p² + 2q².
    gain = scalar("steps_per_tol") * (math.sqrt(2) / moves_share)

    def threshold(row: Expr) -> Expr:
        """Return one row's part of the least S that is kept."""
        if_rounded = _norm(row) * _DISTANCE_NORM_SHARE
        if not euclidean.rooted:
            if_rounded = at_least(if_rounded, scalar("exact_limit") * _PROMISED_EXACT_SHARE)
        return _squared_move(row, gain) + _rounding_threshold(row, if_rounded)

    value = substitute(euclidean.epilogue, {SQUARES: _SQUARED_STEPS * scalar("squared_step")})
    is_accurate = threshold(X) + threshold(Y) <= _SQUARED_STEPS
    return Formula(value, guards=(is_accurate,), fallback=direct, any_order=True)


@lru_cache(maxsize=32)
def _cosine_formula(direct: Formula, euclidean: Euclidean) -> Formula:
    """Return the form for cosine, which gets the chord from S and the rows' lengths a and b."""
    gain = scalar("steps_per_tol") * (2 * math.sqrt(2) / _COSINE_MOVES_SHARE)

    def squared_length(row: Expr) -> Expr:
        return total(square(_code(row)))

    def threshold(row: Expr) -> Expr:
        """Return one row's part of the guard, which is NaN if the row has moved too far."""
        is_near_lattice = _squared_move(row, gain) <= squared_length(row)
        for_rounding = _rounding_threshold(row, _norm(row) * _COSINE_NORM_SHARE)
        return where(is_near_lattice, for_rounding, math.nan)

    a, b = sqrt(squared_length(X)), sqrt(squared_length(Y))
    gap = square(a - b)
    per_lengths = (1 / a) * (1 / b)
    across = _SQUARED_STEPS - gap  # This is the part of S that the angle makes.
    for_lengths = gap * (gap * per_lengths * _SQUARED_GAP_FACTOR + _GAP_FACTOR)
    is_accurate = across >= for_lengths + (threshold(X) + threshold(Y))
    value = substitute(euclidean.epilogue, {SQUARES: across * per_lengths})
    return Formula(value, guards=(is_accurate,), fallback=direct, any_order=True)


def _guess_denominator(sample: np.ndarray) -> int | None:
    """Return the number that makes some of the sample's values whole, going by their least gap.

    A wrong guess costs only time, since the guard measures every row.
    """
    forms = costs().forms
    if forms.assumed_lattice_denominator is not None:
        return forms.assumed_lattice_denominator
    # An odd stride does not keep to a few columns of rows whose width is a power of two.
    stride = (sample.size // forms.lattice_inspected_values) | 1
    values = np.sort(sample.flat[::stride])
    with np.errstate(all="ignore"):
        gaps = values[1:] - values[:-1]
        step = float(gaps.min(initial=1, where=gaps > 0))
        if step * forms.max_lattice_denominator < 1:
            return None
        denominator = round(1 / step)
        scaled = values * denominator
        tolerance = _WHOLE_WITHIN_EPS * np.finfo(sample.dtype).eps * abs(scaled)
        is_whole = abs(scaled - np.rint(scaled)) <= tolerance
    return denominator if is_whole.all() else None


def _lattice_values(metric: BoundMetric, denominator: int, sample: np.ndarray) -> Params:
    """Return the parameters of the formulas, with an origin for each item of the sample."""
    n_digits = np.finfo(sample.dtype).nmant + 1
    # A code and `step_high` each get at most half of the binary digits, so their product is exact.
    half_digits = n_digits // 2
    step = Fraction(1, denominator)
    unit = 2 ** (half_digits + denominator.bit_length() - 1)
    step_high = Fraction(round(step * unit), unit)

    # Any multiple of a power of two is exact. But cosine also needs the codes' squares to be.
    is_power_of_two = denominator.bit_count() == 1
    is_cosine = bool(metric.steps)
    max_code: float = math.inf
    if is_cosine or not is_power_of_two:
        max_code = 2 ** min(half_digits, _MAX_CODE_BITS)

    centre = centre_of(sample).astype(np.float64).clip(-_MAX_CENTRE, _MAX_CENTRE)
    return {
        **metric.values,
        "denominator": denominator,
        "origin": np.rint(centre * denominator),
        "max_code": max_code,
        "step_high": float(step_high),
        "step_low": float(step - step_high),
        "squared_step": float(step**2),
        "steps_per_tol": denominator / _TOLERANCE[sample.dtype],
        "exact_limit": 2.0**n_digits,
    }


def _is_worthwhile(sample: np.ndarray, is_cosine: bool) -> bool:
    """Say whether integer sums would be faster than the expanded form, for rows like these."""
    forms = costs().forms
    if forms.lattice_needs_fast_shorts and not shorts_are_faster(sample.dtype):
        return False
    row_bytes = sample.shape[-1] * sample.itemsize
    return not is_cosine or row_bytes >= forms.min_lattice_cosine_row_bytes


def lattice_route(metric: BoundMetric, direct: Formula, sample: np.ndarray) -> GuardedRoute | None:
    """Return the route if a sample of the references lies on a lattice.

    The route takes rows that are only loaded, and so must ``direct``, which is its fallback.
    """
    is_cosine = metric.steps in _COSINE_STEPS
    if metric.euclidean is None or (metric.steps and not is_cosine):
        return None
    if not _is_worthwhile(sample, is_cosine):
        return None
    denominator = _guess_denominator(sample)
    if denominator is None:
        return None
    if is_cosine:
        formula = _cosine_formula(direct, metric.euclidean)
    else:
        formula = _distance_formula(direct, metric.euclidean)
    values_for = partial(_lattice_values, metric, denominator)
    return GuardedRoute(formula, values_for, sample, RouteName.LATTICE)
