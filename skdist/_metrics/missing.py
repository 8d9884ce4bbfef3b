"""Euclidean distance over the features that both rows have."""

from __future__ import annotations

import math
import numbers
from functools import cache

from skdist._metrics.minkowski import range_guarded, safe_range, scale_of
from skdist._metrics.parameters import as_floats
from skdist._metrics.spec import BoundMetric, Context, MetricSpec
from skdist._metrics.steps import RowMap
from skdist._utils.options import check_flag
from skdist_kernels.expression import X, Y, isnan, scalar, sqrt, square, total, where
from skdist_kernels.formula import Formula

_MARK_MISSING = RowMap(where(X.eq(scalar("missing")), math.nan, X))


@cache
def _formula(squared: bool) -> Formula:
    """Build the formula, which stretches the sum of squares as if no feature were missing."""
    is_absent = isnan(X) | isnan(Y)
    delta = where(is_absent, 0, X - Y)
    stretch = scalar("n_features") / total(where(is_absent, 0, 1))
    squares = total(square(delta))
    scale = scale_of(delta)
    scaled_squares = total(square(delta / scale))
    if squared:
        return range_guarded(squares, squares * stretch, scaled_squares * stretch * scale * scale)
    return range_guarded(squares, sqrt(squares * stretch), sqrt(scaled_squares * stretch) * scale)


def _marker(missing_values: object) -> float:
    """Return the number that marks a missing value. Conversion has made None and pd.NA NaN."""
    if missing_values is None or type(missing_values).__name__ == "NAType":
        return math.nan
    if not isinstance(missing_values, numbers.Real):
        raise TypeError(f"missing_values must be a number or NaN, got {missing_values!r}.")
    return float(as_floats("missing_values", missing_values))


def _nan_euclidean(
    context: Context, *, squared: bool = False, missing_values: float | None = math.nan
) -> BoundMetric:
    marker = _marker(missing_values)
    values = safe_range(2, context.dtype)
    values["high"] /= max(context.n_features, 1)  # The sum is stretched by up to this much.
    values["n_features"] = context.n_features
    values["missing"] = marker
    steps = () if math.isnan(marker) else (_MARK_MISSING,)
    return BoundMetric(_formula(check_flag("squared", squared)), values, steps)


SPECS = (
    MetricSpec(
        "nan_euclidean",
        _nan_euclidean,
        definition="√(n · mean (x − y)²), over the features that both have",
        allows_nan=True,
        zero_diagonal=False,
        nan_cause="every feature is missing in one row or the other",
    ),
)
