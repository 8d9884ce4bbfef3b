"""Differences relative to the size of the values."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from skdist._metrics.parameters import check_relative_weights, check_weights, weigh
from skdist._metrics.record import Context, MetricRecord, Recipe
from skdist_kernels.expression import Expr, X, Y, largest, total, where
from skdist_kernels.formula import Formula


@cache
def _braycurtis_formula(weighted: bool) -> Formula:
    def sums(x: Expr, y: Expr) -> tuple[Expr, Expr]:
        return total(weigh(abs(x - y), weighted)), total(weigh(abs(x + y), weighted))

    apart, together = sums(X, Y)
    small_apart, small_together = sums(X * 2.0**-32, Y * 2.0**-32)
    finite = apart + together < math.inf
    return Formula(apart / together, (finite,), Formula(small_apart / small_together))


@cache
def _canberra_formula(weighted: bool) -> Formula:
    def ratios(x: Expr, y: Expr) -> Expr:
        size = abs(x) + abs(y)
        return total(weigh(abs(x - y) / where(size.eq(0), 1, size), weighted))

    finite = largest(abs(X)) + largest(abs(Y)) < math.inf
    shrink = where(abs(X) + abs(Y) < math.inf, 1, 0.5)
    return Formula(ratios(X, Y), (finite,), Formula(ratios(X * shrink, Y * shrink)))


def _braycurtis(context: Context, *, w: Any = None) -> Recipe:
    w = check_relative_weights(w, context.n_features)
    return Recipe(_braycurtis_formula(w is not None), {"w": w})


def _canberra(context: Context, *, w: Any = None) -> Recipe:
    return Recipe(_canberra_formula(w is not None), {"w": check_weights(w, context.n_features)})


RECORDS = (
    MetricRecord(
        "braycurtis",
        _braycurtis,
        definition="Σ |x − y| / Σ |x + y|",
        nan_cause="two rows are both zero",
    ),
    MetricRecord("canberra", _canberra, definition="Σ (|x − y| / (|x| + |y|))"),
)
