"""A guarded form for rows on a lattice: whole numbers, or whole numbers over one denominator.

Pixels, counts and SIFT descriptors are such rows. Each value is rounded to the lattice, and the
expanded form of those integers is exact, so it loses nothing to cancellation. What the rounding
moved is measured for each row. By the triangle inequality it changes a distance by at most the two
rows' moves, and a pair is kept if that is a small enough share of its distance.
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

_MAX_DENOMINATOR, _INSPECTED_VALUES = 2**12, 2**8
_MIN_COSINE_BYTES = 192  # In a row. Below this, its longer epilogue costs more than it saves.
_FAR = 2.0**100  # No rows this large lie close together, and a larger centre could overflow.
_TOLERANCE = {4: 1e-5, 8: 1e-13}
"""The promised accuracy, tol, by itemsize."""


def _whole(row: Expr) -> Expr:
    rounded = apply("round", row * scalar("denominator"))
    return at_most(at_least(rounded, -scalar("edge")), scalar("edge"))


def _moved(row: Expr, gain: Expr) -> Expr:
    """The squared length of a row's move, times ``gain`` squared. It is 0 only for no move."""
    move = (row - _whole(row) * scalar("step_high")) - _whole(row) * scalar("step_low")
    return total(square(move * gain) + abs(move))


def _centred(row: Expr) -> Expr:
    return _whole(row) - vector("origin")


def _norm(row: Expr) -> Expr:
    return total(square(_centred(row)))


_STEPS_SQUARED = (_norm(X) + _norm(Y)) - 2 * short_dot(_centred(X), _centred(Y))


def _if_inexact(row: Expr, least: Expr) -> Expr:
    """0 if ``_STEPS_SQUARED`` is exact for such rows, ``least`` if rounded, and NaN if wrong."""
    in_range = where(_norm(row) < scalar("exact") / 2, 0, least)
    return where(_norm(row) < MAX_NORMS / 2, in_range, math.nan)


@lru_cache(maxsize=32)
def _distance_formula(direct: Formula, euclidean: Euclidean) -> Formula:
    # The moves may take 0.6·tol, or half of it with no root. (a + b)² is at most 2·(a² + b²).
    gain = scalar("per_tol") * (math.sqrt(2) / (0.6 if euclidean.rooted else 0.3))

    def least(row: Expr) -> Expr:
        share = _norm(row) / 8
        # No squared distance that is promised to be exact may be rounded.
        share = share if euclidean.rooted else at_least(share, scalar("exact") / 4)
        return _moved(row, gain) + _if_inexact(row, share)

    value = substitute(euclidean.epilogue, {SQUARES: _STEPS_SQUARED * scalar("step_squared")})
    return Formula(value, (least(X) + least(Y) <= _STEPS_SQUARED,), direct, any_order=True)


@lru_cache(maxsize=32)
def _cosine_formula(direct: Formula, euclidean: Euclidean) -> Formula:
    """Rows of lengths a and b have a squared chord of (|x − y|² − (a − b)²) / ab.

    With w² = (a − b)² / ab, rounding moves the distance D by up to √(18w² + 9w⁴) half-ulps of 1.
    The guard keeps that, with any rounding of |x − y|², within 0.86·tol·√D. The rows' moves and
    the last products take a fifteenth each.
    """
    of_x, of_y = (total(square(_whole(row))) for row in (X, Y))

    def least(row: Expr, own: Expr) -> Expr:
        is_near = _moved(row, scalar("per_tol") * 42) <= own
        return where(is_near, _if_inexact(row, _norm(row) / 4), math.nan)

    gap, per_lengths = square(sqrt(of_x) - sqrt(of_y)), (1 / sqrt(of_x)) * (1 / sqrt(of_y))
    across = _STEPS_SQUARED - gap
    rounding = gap * (gap * per_lengths * (1 / 1150) + 1 / 575)
    is_accurate = across >= rounding + (least(X, of_x) + least(Y, of_y))
    value = substitute(euclidean.epilogue, {SQUARES: across * per_lengths})
    return Formula(value, (is_accurate,), direct, any_order=True)


def _denominator_of(sample: np.ndarray) -> int | None:
    """The number that makes some of the sample's values whole, going by their smallest gap."""
    if costs().forms.assumed_lattice_denominator:
        return costs().forms.assumed_lattice_denominator
    values = np.sort(sample.flat[:: sample.size // _INSPECTED_VALUES | 1])
    with np.errstate(all="ignore"):
        gaps = values[1:] - values[:-1]
        gap = float(gaps.min(initial=1, where=gaps > 0))
        if gap * costs().forms.max_lattice_denominator < 1:
            return None
        scaled = values * round(1 / gap)
        is_whole = abs(scaled - np.rint(scaled)) <= 4 * np.finfo(sample.dtype).eps * abs(scaled)
    return round(1 / gap) if is_whole.all() else None


def _values(metric: BoundMetric, denominator: int, sample: np.ndarray) -> Params:
    digits, step = np.finfo(sample.dtype).nmant + 1, Fraction(1, denominator)
    # With half the digits in each factor, a whole number times `step_high` is exact.
    unit = 2 ** (digits // 2 + denominator.bit_length() - 1)
    step_high = Fraction(round(step * unit), unit)
    # Past the edge, only a power of two has exact multiples, and cosine's lengths are inexact.
    has_edge = denominator.bit_count() > 1 or metric.steps
    return {
        **metric.values,
        "denominator": denominator,
        "origin": np.rint(centre_of(sample).astype(np.float64).clip(-_FAR, _FAR) * denominator),
        "edge": 2 ** min(digits // 2, 16) if has_edge else math.inf,
        "step_high": float(step_high),
        "step_low": float(step - step_high),
        "step_squared": float(step**2),
        "per_tol": denominator / _TOLERANCE[sample.itemsize],
        "exact": 2.0**digits,
    }


def _pays(sample: np.ndarray, is_cosine: bool) -> bool:
    row_bytes = sample.shape[-1] * sample.itemsize
    return (
        shorts_are_faster(sample.dtype) or not costs().forms.lattice_needs_fast_shorts
    ) and not (is_cosine and row_bytes < costs().forms.min_lattice_cosine_row_bytes)


def lattice_route(metric: BoundMetric, direct: Formula, sample: np.ndarray) -> GuardedRoute | None:
    """The route, if a sample of the references lies on a lattice. ``direct`` reads such rows."""
    is_cosine = any(metric.steps == (unit_rows(False, False, keeps),) for keeps in (False, True))
    if metric.euclidean is None or (metric.steps and not is_cosine):
        return None
    if not _pays(sample, is_cosine) or (denominator := _denominator_of(sample)) is None:
        return None
    formula = (_cosine_formula if is_cosine else _distance_formula)(direct, metric.euclidean)
    return GuardedRoute(formula, partial(_values, metric, denominator), sample, RouteName.LATTICE)
