"""Differences relative to the size of the values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from numpy.typing import ArrayLike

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
"""The smallest denominator that needs no rescaling.

A gradient takes its reciprocal, which then stays a factor of 2¹⁸ below float32's limit of 2¹²⁸.
"""

_SIZE_FLOOR = 1 / MAX_SHARED_DIVISOR
"""Stands in for |x| = 0 in a shared division, which spares the test for 0 / 0."""

_MIN_SHARED_VALUE = 2.0**56 * _SIZE_FLOOR
"""Adding the floor to a value this large changes none of float64's 53 bits."""

_MAX_SHARED_VALUE = MAX_SHARED_DIVISOR / 2
"""The sum of two smaller values is a divisor that may be shared."""


def _ratio_of_sums(sums: Callable[[Expr, Expr], tuple[Expr, Expr]]) -> Formula:
    """Build the quotient of the two sums that ``sums(x, y)`` gives.

    Both must be proportional to the scale of the rows, so that the fallback may change that scale.
    """
    numerator, denominator = sums(X, Y)
    in_range = (numerator + denominator < math.inf) & (denominator > _SMALLEST_SUM)
    scale = scale_into_range(largest(abs(X)) + largest(abs(Y)))
    scaled_numerator, scaled_denominator = sums(X * scale, Y * scale)
    fallback = Formula(scaled_numerator / scaled_denominator)
    return Formula(numerator / denominator, guards=(in_range,), fallback=fallback)


@cache
def _braycurtis_formula(weighted: bool) -> Formula:
    def sums(x: Expr, y: Expr) -> tuple[Expr, Expr]:
        return total(weigh(abs(x - y), weighted)), total(weigh(abs(x + y), weighted))

    return _ratio_of_sums(sums)


def _tanimoto_sums(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Give Σ max − Σ min as Σ |x − y|, which does not cancel for close rows, and give Σ max."""
    # at_least is one instruction, but can drop a NaN. The other sum keeps it.
    union = total(at_least(x, y))
    return total(abs(x - y)), where(union.eq(0), 1, union)


_TANIMOTO = BoundMetric(_ratio_of_sums(_tanimoto_sums))


@cache
def _canberra_formula(weighted: bool) -> Formula:
    """Build the formula, whose fallback halves the values for which |x| + |y| overflows."""

    def ratios(x: Expr, y: Expr) -> Expr:
        size = abs(x) + abs(y)
        return total(weigh(abs(x - y) / where(size.eq(0), 1, size), weighted))

    cannot_overflow = largest(abs(X)) + largest(abs(Y)) < math.inf
    shrink = where(abs(X) + abs(Y) < math.inf, 1, 0.5)
    fallback = Formula(ratios(X * shrink, Y * shrink))
    return Formula(ratios(X, Y), guards=(cannot_overflow,), fallback=fallback)


def _largest_unshareable(row: Expr) -> Expr:
    """Give the largest value outside the range for shared divisions, or 0 if there is none."""
    # The negated comparison is true for NaN too.
    is_outside = (abs(row) < _MIN_SHARED_VALUE) | ~(abs(row) < _MAX_SHARED_VALUE)
    return largest(abs(where(is_outside, row, 0)))


def _canberra_with_shared_divisions() -> Formula:
    """Build a form for float64, whose division is slow and whose range holds large products."""
    size = at_least(abs(X), _SIZE_FLOOR) + abs(Y)
    are_shareable = (_largest_unshareable(X) + _largest_unshareable(Y)).eq(0)
    return Formula(
        total(with_shared_division(abs(X - Y) / size)),
        guards=(are_shareable,),
        fallback=_canberra_formula(weighted=False),
        any_order=True,
    )


_CANBERRA_FLOAT64 = _canberra_with_shared_divisions()


def _braycurtis(context: Context, *, w: ArrayLike | None = None) -> BoundMetric:
    w = check_relative_weights(w, context.n_features, context.sklearn)
    return BoundMetric(_braycurtis_formula(w is not None), {"w": w})


def _canberra(context: Context, *, w: ArrayLike | None = None) -> BoundMetric:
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
