"""A guarded form for euclidean rows whose squares leave the dtype's range.

The metric's own formula would rescale each such pair by itself, at many times the cost. Here one
power of two rescales all the rows.

The guard is the direct form's own, that the sum of squares lies between ``LOW`` and ``HIGH``, and
it needs no other constant. A product with a power of two is exact unless it leaves the range:

- A value that overflows makes the sum infinite or NaN, which fails the guard.
- A value that underflows moves by less than the smallest normal number, ``tiny``. The root of the
  sum then moves by less than 2·√d·tiny for d features, which is nothing beside √LOW > √tiny.
- The last product rounds only if the distance is not a normal number, where nothing is promised.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from skdist._backends.cpu.routes.direct import GuardedRoute
from skdist._costs import costs
from skdist._metrics.minkowski import HIGH, LOW
from skdist._metrics.spec import SQUARES, BoundMetric
from skdist._utils.routes import RouteName
from skdist_kernels.expression import X, Y, scalar, sqrt, square, total
from skdist_kernels.formula import Formula
from skdist_kernels.lazy import bounded_cache

_EUCLIDEAN_EPILOGUE = sqrt(SQUARES)


@bounded_cache
def _rescaled_formula(direct: Formula) -> Formula:
    # The rows are scaled before they are subtracted, as their difference could overflow.
    squares = total(square(X * scalar("scale") - Y * scalar("scale")))
    is_in_range = (squares >= LOW) & (squares <= HIGH)
    distance = sqrt(squares) * scalar("inverse_scale")
    return Formula(distance, guards=(is_in_range,), fallback=direct, any_order=True)


def _typical_difference(sample: np.ndarray) -> float:
    """Return the median chebyshev distance between consecutive rows, or 0 for a lone row."""
    with np.errstate(all="ignore"):
        differences = abs(sample[..., 1:, :] - sample[..., :-1, :])
        distances = np.sort(differences.max(axis=-1, initial=0), axis=None)
    if not len(distances):
        return 0.0
    return float(distances[len(distances) // 2])


def _needs_rescaling(metric: BoundMetric, difference: float) -> bool:
    """Say whether many pairs would fail the direct form's guard, given a typical difference."""
    forms = costs().forms
    lowest = math.sqrt(metric.values["low"]) * forms.rescaled_underflow_ratio
    highest = math.sqrt(metric.values["high"]) / forms.rescaled_overflow_ratio
    return not lowest < difference < highest


def rescaled_route(
    metric: BoundMetric, method: str, n_pairs: int, read_sample: Callable[[], np.ndarray]
) -> GuardedRoute | None:
    """Return the route if a sample of the references is so large or so small that it needs one."""
    if n_pairs < costs().forms.min_rescaled_pairs or method == "direct" or metric.steps:
        return None
    if metric.euclidean is None or metric.euclidean.epilogue != _EUCLIDEAN_EPILOGUE:
        return None
    sample = read_sample()
    difference = _typical_difference(sample)
    # The scale for a subnormal difference would overflow.
    is_normal = float(np.finfo(sample.dtype).tiny) < difference < math.inf
    if not (is_normal and _needs_rescaling(metric, difference)):
        return None

    # The scale brings the typical difference between 1 and 2.
    _, exponent = math.frexp(difference)
    scale = math.ldexp(1, 1 - exponent)
    values = {**metric.values, "scale": scale, "inverse_scale": 1 / scale}
    formula = _rescaled_formula(metric.formula)
    return GuardedRoute(formula, lambda sample: values, sample, RouteName.RESCALED)
