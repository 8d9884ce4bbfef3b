"""A guarded form for euclidean rows whose squares leave the dtype's range.

The metric's own formula would rescale each such pair by itself, at many times the cost. Here one
power of two, which is exact, rescales all the rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from skdist._backends.cpu.routes.direct import GuardedRoute
from skdist._metrics.minkowski import HIGH, LOW
from skdist._metrics.spec import SQUARES, BoundMetric
from skdist._utils.routes import RouteName
from skdist_kernels.expression import X, Y, scalar, sqrt, square, total
from skdist_kernels.formula import Formula
from skdist_kernels.lazy import bounded_cache

MIN_PAIRS = 2**20  # With fewer, the look at a sample would slow down ordinary calls.
_ROOT = sqrt(SQUARES)


@bounded_cache
def _formula(direct: Formula) -> Formula:
    squares = total(square(X * scalar("zoom") - Y * scalar("zoom")))
    in_range = (squares >= LOW) & (squares <= HIGH)
    return Formula(sqrt(squares) * scalar("per_zoom"), (in_range,), direct, any_order=True)


def rescaled_route(
    metric: BoundMetric, method: str, n_pairs: int, read_sample: Callable[[], np.ndarray]
) -> GuardedRoute | None:
    """The route, if a sample of the references is so large or so small that it needs one."""
    if n_pairs < MIN_PAIRS or method == "direct" or metric.steps:
        return None
    if metric.euclidean is None or metric.euclidean.epilogue != _ROOT:
        return None
    sample = read_sample()
    with np.errstate(all="ignore"):
        gaps = np.sort(abs(sample[..., 1:, :] - sample[..., :-1, :]).max(axis=-1), axis=None)
    size = float(gaps[len(gaps) // 2]) if len(gaps) else 0
    low, high = (math.sqrt(metric.values[name]) for name in ("low", "high"))
    if not float(np.finfo(sample.dtype).tiny) < size < math.inf or 2**6 * low < size < high / 2**8:
        return None
    zoom = math.ldexp(1, 1 - math.frexp(size)[1])
    values = {**metric.values, "zoom": zoom, "per_zoom": 1 / zoom}
    return GuardedRoute(_formula(metric.formula), lambda _: values, sample, RouteName.RESCALED)
