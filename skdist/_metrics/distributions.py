"""Metrics between distributions. Each row is scaled to sum to 1."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from skdist._metrics.angular import chord_formula
from skdist._metrics.minkowski import safe_range
from skdist._metrics.spec import SQUARES, BoundMetric, Context, Euclidean, MetricSpec
from skdist._metrics.steps import ROW_IN_RANGE, RowMap
from skdist_kernels.expression import (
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
_SERIES_LIMIT = 1 / 3


@cache
def _jensenshannon_formula(dtype: np.dtype) -> Formula:
    """A term is x·log(x/m) + y·log(y/m), where m is the mean of x and y.

    That cancels for small t = (x − y)/(x + y), where the series m·(t² + t⁴/6 + t⁶/15 + ...) takes
    over. The logarithms of x and y are taken once a row, which leaves one for each pair.
    """
    size = at_least(X + Y, float(np.finfo(dtype).tiny))
    t_squared = square((X - Y) / size)
    *lower, top = (1 / (2 * k * (2 * k - 1)) for k in range(1, 7 if dtype == np.float32 else 15))
    series = top * t_squared
    for coefficient in reversed(lower):
        series = (series + coefficient) * t_squared
    log_size = with_rough_ends(log(size))
    # At 0 the root stands in for the logarithm: it is finite, and its slope is infinite too.
    x_part, y_part = (
        row * (where(row.eq(0), sqrt(row), log(2 * row)) - log_size) for row in (X, Y)
    )
    term = where(t_squared < _SERIES_LIMIT**2, size * series, x_part + y_part)
    return Formula(sqrt(total(term) * 0.5))


def _jensenshannon(context: Context) -> BoundMetric:
    return BoundMetric(_jensenshannon_formula(context.dtype), steps=(RowMap(_SHARE),))


_HELLINGER = Euclidean(at_most(sqrt(SQUARES * 0.5), 1), rooted=True)
_HELLINGER_PARTS: Any = chord_formula(_HELLINGER), (RowMap(sqrt(_SHARE)),)


def _hellinger(context: Context) -> BoundMetric:
    formula, steps = _HELLINGER_PARTS
    return BoundMetric(
        formula, safe_range(2, context.dtype), steps, _HELLINGER, BOUND * math.sqrt(2)
    )


# Where x is 0 the term is 0 whatever y is, unless all of y is NaN.
_KL_TERM = X * where(X.eq(0), 0, log(X) - log(Y))
_KL_DIVERGENCE = BoundMetric(Formula(at_least(total(_KL_TERM), 0)), steps=(RowMap(_SHARE),))


def _spec(
    name: str, definition: str, build: Any, *aliases: str, symmetric: bool = True
) -> MetricSpec:
    cause = "a row of zeros is not a distribution"
    return MetricSpec(
        name,
        build,
        aliases,
        definition,
        symmetric=symmetric,
        non_negative_input=True,
        nan_cause=cause,
    )


SPECS = (
    _spec("jensenshannon", "√(½ KL(x, m) + ½ KL(y, m)), m = (x + y) / 2", _jensenshannon, "js"),
    _spec("hellinger", "√(½ Σ (√x − √y)²)", _hellinger),
    _spec(
        "kl_divergence",
        "KL(x, y) = Σ x log(x / y)",
        lambda context: _KL_DIVERGENCE,
        symmetric=False,
    ),
)
