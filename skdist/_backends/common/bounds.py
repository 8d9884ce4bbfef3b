"""How far a search must look, in euclidean terms, so that it misses nothing within a bound."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from skdist._metrics.spec import BoundMetric
from skdist._utils.options import FLOAT32, FLOAT64
from skdist_kernels.expression import Expr, scalar, square

_RELATIVE_SLACK = 1 + 1e-4
UNDERFLOW = {dtype: {"underflow": math.sqrt(np.finfo(dtype).tiny)} for dtype in (FLOAT32, FLOAT64)}
"""A squared distance below the dtype's range says nothing of the distance itself."""


@lru_cache(maxsize=32)
def generous(pruning_radius: Expr) -> Expr:
    """Widen the radius by the direct route's own error. It reads the scalar ``underflow``."""
    return pruning_radius * _RELATIVE_SLACK + scalar("underflow")


def underflow_of(metric: BoundMetric, dtype: np.dtype) -> float:
    """How far apart two prepared rows can be whose value has underflowed."""
    is_squared = metric.euclidean is not None and not metric.euclidean.rooted
    is_mapped = metric.steps and not metric.is_periodic
    return UNDERFLOW[dtype]["underflow"] ** (1 if is_squared or is_mapped else 2)


@lru_cache(maxsize=32)
def squared_limit(pruning_radius: Expr) -> Expr:
    return square(generous(pruning_radius))
