"""Guarded forms: faster than a metric's formula, and kept only for the pairs where they are safe.

The expanded (GEMM) form is |x|² + |y|² − 2x·y. The minimum form of cityblock is
Σx + Σy − 2·Σ min(x, y), with two operations a term in place of three. Both first subtract a centre
taken from the references, so that an offset costs no accuracy. A metric may also bring a guarded
form of its own.

The guard is tested pair by pair, and the form is chosen once a call, so no bit depends on how the
work is cut.

Where the constants come from
-----------------------------
Let u be the unit roundoff. The promised accuracy, tol, is 168u in float32 and 900u in float64.

Each form subtracts a sum over both rows from sums over one row. A row's own sums are taken in
float64, so in float32 they add only a few u. The sum over both rows errs by γ times the sum of its
terms' sizes, and the subtraction magnifies that. A guard limits the magnification M, and the
promise holds while M·γ is within tol.

That sum is taken in runs of 128 terms, and 10,000 features make 79 runs. So γ ≤ 206u, which proves
a bound of 4·tol in float32, and of 1.2·tol in float64. No guard that lets pairs pass could prove
tol itself in float32. **The limits on M are therefore empirical.** They are set for constant rows,
whose rounding errors all point one way, and which then use up to 0.7·tol. Only rows that lose a
whole term in nearly every addition do worse. The manual's page on accuracy describes them.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

import numpy as np

from skdist._costs import costs
from skdist._metrics.minkowski import HIGH, LOW
from skdist._metrics.spec import SQUARES, BoundMetric, Euclidean, Params
from skdist._utils.chunking import sample_rows
from skdist_kernels.expression import Expr, X, Y, scalar, square, substitute, total, vector, where
from skdist_kernels.formula import Formula

Operands = TypeVar("Operands", Expr, np.ndarray)

# The expanded form.
#
# Let N be the sum of the two centred squared norms, and S the squared distance. Where the products
# have one sign, so that their errors can add up, 2·Σ|xy| = N − S. A guard S > share·N then gives
# M = (N − S) / S < 1 / share − 1. With mixed signs 2·Σ|xy| ≤ N, and M < 1 / share.
#
# Either share also keeps whole numbers exact: S < 2²² gives N < 2²⁴, so no float32 sum rounds.
_SQUARED_SHARE = 1 / 3
"""This gives M = 2."""
_ROOTED_SHARE = 1 / 4
"""This gives M = 3, which the square root halves."""

_ANGULAR_FACTOR = 1 / 6
"""An angular distance D = S / 2 is kept if S exceeds this times the sum of the norms' squares.

The share 1/3 rests on an error in S of at most tol·N / 3, so D errs by at most tol·N / 6. The
squares of the two squared norms sum to at least N² / 2, so the guard gives S > N² / 12, and
N < √(24·D). The error is then below √24 / 6 = 0.82 of the promised tol·√D.
"""
_ANGULAR_NOISE_SHARE = 2**-10
"""S must also exceed this share of N, so that equal rows always fall back and give exactly 0.

Any share well above the noise of 206u would do.
"""

# The minimum form.
#
# Let L = Σ|x| + Σ|y| for the centred rows, and D the distance. As 2·min(x, y) = x + y − |x − y|,
# 2·Σ|min| ≤ L + D. A guard D > share·L then gives M < 1 / share + 1.
_MINIMUM_SHARE = 0.55
"""This gives M = 2.8."""
_MINIMUM_RANGE_SHARE = 0.25
"""L must be below this share of the largest number, as a partial result can reach 3·L."""

ROWS_TESTED_FOR_INTEGERS = 4
"""The centre is rounded if this many rows of the sample are whole numbers."""

_CENTRED_X = X - vector("centre")
_CENTRED_Y = Y - vector("centre")
_X_NORM = total(square(_CENTRED_X))
_Y_NORM = total(square(_CENTRED_Y))
_NORMS = _X_NORM + _Y_NORM
_EXPANDED_SQUARES = _NORMS - 2 * total(_CENTRED_X * _CENTRED_Y)

CITYBLOCK = Formula(total(abs(X - Y)))
"""Cityblock is recognised by its formula, so that a user's metric that spells it out is as fast."""


def safe_share(euclidean: Euclidean) -> float:
    """Return the share of the two squared norms above which a squared distance is kept."""
    return _ROOTED_SHARE if euclidean.rooted else _SQUARED_SHARE


def expanded_is_accurate(
    squares: Operands, norms: Operands, share: float, low: Operands | float, high: Operands | float
) -> Operands:
    """Test the expanded form's guard, on expressions or on arrays.

    Between ``low`` and ``high``, a sum of squares has lost nothing to underflow or overflow.
    """
    return (squares > norms * share + low) & (norms <= high)


@lru_cache(maxsize=32)
def expanded_formula(direct: Formula, euclidean: Euclidean, share: float) -> Formula:
    """Return the expanded form, which reads the vector ``centre`` beside the metric's values."""
    value = substitute(euclidean.epilogue, {SQUARES: _EXPANDED_SQUARES})
    is_accurate = expanded_is_accurate(_EXPANDED_SQUARES, _NORMS, share, LOW, HIGH)
    return Formula(value, guards=(is_accurate,), fallback=direct, any_order=True)


def _row_threshold(norm: Expr, euclidean: Euclidean) -> Expr:
    """Return one row's part of the squared distance above which a pair is kept.

    It is NaN, which fails every comparison, if the sum of two such norms could overflow.
    """
    if euclidean.angular:
        return norm * (norm * _ANGULAR_FACTOR + _ANGULAR_NOISE_SHARE) + LOW
    return where(norm <= HIGH / 2, norm * safe_share(euclidean) + LOW, math.nan)


@lru_cache(maxsize=32)
def _expanded_formula_by_row(direct: Formula, euclidean: Euclidean) -> Formula:
    """Return the expanded form for a CPU, which works out each row's part of the guard once."""
    threshold = _row_threshold(_X_NORM, euclidean) + _row_threshold(_Y_NORM, euclidean)
    formula = expanded_formula(direct, euclidean, safe_share(euclidean))
    return replace(formula, guards=(threshold < _EXPANDED_SQUARES,))


def _minimum_formula() -> Formula:
    """Return the minimum form of cityblock."""
    x, y = _CENTRED_X, _CENTRED_Y
    # Times a 1 that the compiler cannot see, the sum moves to the idle multiply-add units.
    minima = total(where(x < y, x, y) * scalar("one"))
    value = (total(x) + total(y)) - 2 * minima  # The sums keep any NaN that a minimum drops.
    sizes = total(abs(x)) + total(abs(y))
    is_large_enough = value > sizes * _MINIMUM_SHARE
    is_in_range = sizes < scalar("largest") * _MINIMUM_RANGE_SHARE
    guards = (is_large_enough & is_in_range,)
    return Formula(value, guards=guards, fallback=CITYBLOCK, any_order=True)


_MINIMUM_FORMULA = _minimum_formula()


def guarded_formula(
    metric: BoundMetric, method: str, n_items: int, n: int, m: int, width: int
) -> Formula | None:
    """Return the metric's guarded form, if it has one and the call is large enough for a trial.

    The call has ``n_items`` matrices of shape (n, m), between prepared rows of that ``width``.
    """
    forms = costs().forms
    if width < forms.min_features or n_items * n * m * width < forms.min_terms:
        return None
    if method == "direct" or min(n, m) < forms.min_rows:
        return None
    if metric.euclidean is not None:
        return _expanded_formula_by_row(metric.formula, metric.euclidean)
    if metric.formula == CITYBLOCK:
        return _MINIMUM_FORMULA
    return metric.guarded


def guard_values(metric: BoundMetric, sample: np.ndarray) -> Params:
    """Return the parameters of a guarded form, given a sample as for :func:`centre_of`."""
    largest = np.finfo(sample.dtype).max
    return {**metric.values, "centre": centre_of(sample), "one": 1, "largest": largest}


def trial_rows(n: int, m: int, n_features: int) -> tuple[slice, slice]:
    """Return the rows of each side that a trial samples.

    They are fewer for wide rows. They ignore ``working_memory``, which must change no bit.
    """
    forms = costs().forms
    count = forms.sample_values // max(n_features, 1)
    count = min(max(count, forms.min_sample_rows), forms.max_sample_rows)
    # The shift keeps the pairs (i, i) of a self-distance out of the trial.
    return sample_rows(n, count, shift=0.5), sample_rows(m, count)


def centre_of(sample: np.ndarray) -> np.ndarray:
    """Return a centre for each item of a host sample of shape (..., rows, features).

    Any centre is safe, and one near the mean lets the most pairs pass the guard.
    """
    first_row = sample[..., :1, :]
    with np.errstate(all="ignore"):
        # Measured from one of the rows, a constant column has exactly its own value as its mean.
        offsets = np.subtract(sample, first_row, order="C")
        mean = np.add.reduce(offsets, axis=-2) / sample.shape[-2] + first_row[..., 0, :]
    mean[~np.isfinite(mean)] = 0

    # An integer centre keeps integer data exact.
    tested = sample[..., :ROWS_TESTED_FOR_INTEGERS, :]
    is_whole = (tested == np.rint(tested)).all(axis=(-2, -1))
    return np.rint(mean, out=mean, where=is_whole[..., None])
