"""Metrics between distributions. Each row is scaled to sum to 1."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from skdist._metrics.angular import chord_formula
from skdist._metrics.minkowski import safe_range
from skdist._metrics.spec import SQUARES, BoundMetric, Context, Euclidean, MetricSpec
from skdist._metrics.steps import ROW_IN_RANGE, RowMap
from skdist_kernels.expression import (
    Expr,
    X,
    Y,
    at_least,
    at_most,
    log,
    sqrt,
    square,
    total,
    where,
    with_rough_ends,
)
from skdist_kernels.formula import BOUND, Formula

_SHARE = ROW_IN_RANGE / total(ROW_IN_RANGE)
_TO_SHARES = RowMap(_SHARE)

_SERIES_LIMIT = 1 / 3
"""The |t| below which Jensen-Shannon takes its series. Above it the logarithms cancel little."""

_FLOAT32_SERIES_TERMS = 6
_FLOAT64_SERIES_TERMS = 14
"""At the limit, the first term left out is 9⁻ᵏ / ((k + 1)(2k + 1)) of the first, after k terms.

That is 2e-8 for 6 terms and 1e-16 for 14, which is below the epsilon of each dtype.
"""


def _jensenshannon_series(t_squared: Expr, n_terms: int) -> Expr:
    """Give the sum of t²ᵏ / (2k(2k − 1)) from k = 1, by Horner's rule."""
    coefficients = [1 / (2 * k * (2 * k - 1)) for k in range(1, n_terms + 1)]
    series = coefficients[-1] * t_squared
    for coefficient in reversed(coefficients[:-1]):
        series = (series + coefficient) * t_squared
    return series


def _log_of_double(row: Expr) -> Expr:
    """Give log(2·row). At 0 the root stands in: it is finite, and its slope is infinite too."""
    return where(row.eq(0), sqrt(row), log(2 * row))


@cache
def _jensenshannon_formula(dtype: np.dtype) -> Formula:
    """Build the formula, whose term is x·log(x/m) + y·log(y/m), where m is the mean of x and y.

    That cancels for small t = (x − y)/(x + y), where the series m·(t² + t⁴/6 + t⁶/15 + ...) takes
    over. The logarithms of x and y are taken once a row, which leaves one for each pair.
    """
    size = at_least(X + Y, float(np.finfo(dtype).tiny))
    t_squared = square((X - Y) / size)
    n_terms = _FLOAT32_SERIES_TERMS if dtype == np.float32 else _FLOAT64_SERIES_TERMS
    by_series = size * _jensenshannon_series(t_squared, n_terms)
    log_size = with_rough_ends(log(size))
    by_logarithms = X * (_log_of_double(X) - log_size) + Y * (_log_of_double(Y) - log_size)
    term = where(t_squared < _SERIES_LIMIT**2, by_series, by_logarithms)
    return Formula(sqrt(total(term) * 0.5))


def _jensenshannon(context: Context) -> BoundMetric:
    return BoundMetric(_jensenshannon_formula(context.dtype), steps=(_TO_SHARES,))


# The roots of shares form a unit row, and hellinger is the chord between two of them over √2.
_TO_ROOTS_OF_SHARES = RowMap(sqrt(_SHARE))
_HELLINGER = Euclidean(at_most(sqrt(SQUARES * 0.5), 1), rooted=True)
_HELLINGER_FORMULA = chord_formula(_HELLINGER)


def _hellinger(context: Context) -> BoundMetric:
    return BoundMetric(
        _HELLINGER_FORMULA,
        values=safe_range(2, context.dtype),
        steps=(_TO_ROOTS_OF_SHARES,),
        euclidean=_HELLINGER,
        pruning_radius=BOUND * math.sqrt(2),
    )


# Where x is 0 the term is 0 whatever y is, unless all of y is NaN.
_KL_TERM = X * where(X.eq(0), 0, log(X) - log(Y))
_KL_DIVERGENCE = BoundMetric(Formula(at_least(total(_KL_TERM), 0)), steps=(_TO_SHARES,))

_NAN_CAUSE = "a row of zeros is not a distribution"

SPECS = (
    MetricSpec(
        "jensenshannon",
        _jensenshannon,
        aliases=("js",),
        definition="√(½ KL(x, m) + ½ KL(y, m)), m = (x + y) / 2",
        non_negative_input=True,
        nan_cause=_NAN_CAUSE,
    ),
    MetricSpec(
        "hellinger",
        _hellinger,
        definition="√(½ Σ (√x − √y)²)",
        non_negative_input=True,
        nan_cause=_NAN_CAUSE,
    ),
    MetricSpec(
        "kl_divergence",
        lambda context: _KL_DIVERGENCE,
        definition="KL(x, y) = Σ x log(x / y)",
        symmetric=False,
        non_negative_input=True,
        nan_cause=_NAN_CAUSE,
    ),
)
