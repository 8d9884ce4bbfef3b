"""Differences relative to the size of the values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

from skdist._metrics.parameters import check_relative_weights, check_weights, weigh
from skdist._metrics.spec import BoundMetric, Context, MetricSpec
from skdist._metrics.steps import scale_into_range
from skdist._utils.options import FLOAT64
from skdist_kernels.expression import (
    MAX_SHARED_DIVISOR,
    Expr,
    X,
    Y,
    at_least,
    largest,
    total,
    where,
    with_shared_division,
)
from skdist_kernels.formula import Formula

_SMALLEST_SUM = 2.0**-110
"""Near the bottom of the range, the reciprocal that a gradient takes would overflow."""


def _ratio_of_sums(sums: Callable[[Expr, Expr], tuple[Expr, Expr]]) -> Formula:
    """The quotient of two sums that grow in step with the rows, whatever the rows' scale."""
    above, below = sums(X, Y)
    in_range = (above + below < math.inf) & (below > _SMALLEST_SUM)
    scale = scale_into_range(largest(abs(X)) + largest(abs(Y)))
    scaled_above, scaled_below = sums(X * scale, Y * scale)
    return Formula(above / below, (in_range,), Formula(scaled_above / scaled_below))


@cache
def _braycurtis_formula(weighted: bool) -> Formula:
    def sums(x: Expr, y: Expr) -> tuple[Expr, Expr]:
        return total(weigh(abs(x - y), weighted)), total(weigh(abs(x + y), weighted))

    return _ratio_of_sums(sums)


def _tanimoto_sums(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Σ max − Σ min is Σ |x − y|, which does not cancel between close rows."""
    union = total(at_least(x, y))  # One instruction. The other sum keeps any NaN that it drops.
    return total(abs(x - y)), where(union.eq(0), 1, union)


_TANIMOTO = BoundMetric(_ratio_of_sums(_tanimoto_sums))


@cache
def _canberra_formula(weighted: bool) -> Formula:
    def ratios(x: Expr, y: Expr) -> Expr:
        size = abs(x) + abs(y)
        return total(weigh(abs(x - y) / where(size.eq(0), 1, size), weighted))

    finite = largest(abs(X)) + largest(abs(Y)) < math.inf
    shrink = where(abs(X) + abs(Y) < math.inf, 1, 0.5)
    return Formula(ratios(X, Y), (finite,), Formula(ratios(X * shrink, Y * shrink)))


def _with_shared_divisions(direct: Formula) -> Formula:
    """For float64, whose division is slow, and whose range can hold a product of denominators."""
    # So small a floor is lost in any sum with a trusted size, and spares the test for 0 / 0.
    size = at_least(abs(X), 1 / MAX_SHARED_DIVISOR) + abs(Y)
    smallest, highest = 2.0**56 / MAX_SHARED_DIVISOR, MAX_SHARED_DIVISOR / 2

    def strays(row: Expr) -> Expr:
        return largest(abs(where((abs(row) < smallest) | ~(abs(row) < highest), row, 0)))

    guards = (strays(X) + strays(Y)).eq(0)
    return Formula(
        total(with_shared_division(abs(X - Y) / size)), (guards,), direct, any_order=True
    )


_CANBERRA_FLOAT64 = _with_shared_divisions(_canberra_formula(False))


def _braycurtis(context: Context, *, w: Any = None) -> BoundMetric:
    w = check_relative_weights(w, context.n_features, context.sklearn)
    return BoundMetric(_braycurtis_formula(w is not None), {"w": w})


def _canberra(context: Context, *, w: Any = None) -> BoundMetric:
    values = {"w": check_weights(w, context.n_features)}
    guarded = _CANBERRA_FLOAT64 if w is None and context.dtype == FLOAT64 else None
    return BoundMetric(_canberra_formula(w is not None), values, guarded=guarded)


SPECS = (
    MetricSpec(
        "braycurtis",
        _braycurtis,
        definition="Σ |x − y| / Σ |x + y|",
        nan_cause="two rows are both zero",
    ),
    MetricSpec("canberra", _canberra, definition="Σ (|x − y| / (|x| + |y|))"),
    MetricSpec(
        "tanimoto",
        lambda context: _TANIMOTO,
        definition="1 − Σ min(x, y) / Σ max(x, y)",
        non_negative_input=True,
    ),
)
