"""Metrics between distributions. Each row is scaled to sum to 1."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from skdist._metrics.angular import chord_formula
from skdist._metrics.minkowski import safe_range
from skdist._metrics.record import SQUARES, Context, Euclidean, MetricRecord, Recipe
from skdist._metrics.steps import RowMap
from skdist_kernels.expression import (
    X,
    Y,
    as_expr,
    at_least,
    at_most,
    largest,
    log,
    sqrt,
    square,
    total,
    where,
)
from skdist_kernels.formula import BOUND, Formula

# Huge rows are shrunk by a power of two, which is exact, so that their sum cannot overflow.
_SHRUNK = X * where(largest(abs(X)) > 2.0**100, 2.0**-32, 1)
_SHARE = _SHRUNK / total(_SHRUNK)
_SERIES_REACH = 0.25


@cache
def _jensenshannon_formula(dtype: np.dtype) -> Formula:
    """With t = |x − y| / (x + y), a term is (x + y)/2 · ((1 + t) log(1 + t) + (1 − t) log(1 − t)).

    That cancels for small t, where its series t² + t⁴/6 + t⁶/15 + ... takes over.
    """
    size = X + Y
    t = abs(X - Y) / where(size.eq(0), 1, size)
    series = as_expr(0)
    for k in range(5 if dtype == np.float32 else 11, 0, -1):
        series = (series + 1 / (k * (2 * k - 1))) * square(t)
    less, more = 1 - t, 1 + t
    logarithms = more * log(more) + less * log(where(less.eq(0), 1, less))
    return Formula(sqrt(total(size * where(t < _SERIES_REACH, series, logarithms)) * 0.25))


def _jensenshannon(context: Context) -> Recipe:
    return Recipe(_jensenshannon_formula(context.dtype), steps=(RowMap(_SHARE),))


_HELLINGER = Euclidean(at_most(sqrt(SQUARES * 0.5), 1), BOUND * math.sqrt(2), rooted=True)
_HELLINGER_PARTS: Any = chord_formula(_HELLINGER), (RowMap(sqrt(_SHARE)),)


def _hellinger(context: Context) -> Recipe:
    formula, steps = _HELLINGER_PARTS
    return Recipe(formula, safe_range(2, context.dtype), steps, _HELLINGER)


# Where x is 0 the term is 0 whatever y is, unless all of y is NaN.
_KL_TERM = X * where(X.eq(0), 0, log(X) - log(Y))
_KL_DIVERGENCE = Recipe(Formula(at_least(total(_KL_TERM), 0)), steps=(RowMap(_SHARE),))


def _record(name: str, build: Any, *aliases: str, symmetric: bool = True) -> MetricRecord:
    cause = "a row of zeros is not a distribution"
    return MetricRecord(
        name, build, aliases, symmetric=symmetric, non_negative_input=True, nan_cause=cause
    )


RECORDS = (
    _record("jensenshannon", _jensenshannon, "js"),
    _record("hellinger", _hellinger),
    _record("kl_divergence", lambda context: _KL_DIVERGENCE, symmetric=False),
)
