"""The check of the values in a vector of weights or offsets, on the host or on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skdist._inputs.devices import gpu_holding
from skdist._inputs.types import Array
from skdist._utils.options import FLOAT64, sklearn_setting


class ScannedVector(NamedTuple):
    """A vector's name, and a function that gives two numbers in which NaN or infinity shows."""

    name: str
    extremes: Callable[[], tuple[float, float]]


def start_value_check(vector: Array, name: str) -> ScannedVector | None:
    """Begin to scan a vector, or return None if there is nothing to check.

    On a GPU a scan means a wait, so scikit-learn's setting ``assume_finite`` turns it off there.
    """
    if vector.dtype.kind in "biu" or not vector.size:
        return None
    gpu = gpu_holding(vector)
    if gpu is None:
        return ScannedVector(name, lambda: (vector.min(), vector.max()))
    if sklearn_setting("assume_finite", False):
        return None
    wait_for_range = gpu.min_max(vector)

    def extremes() -> tuple[float, float]:
        values = wait_for_range()
        return np.nan if values.has_nan else values.low, values.high

    return ScannedVector(name, extremes)


def check_values(vector: ScannedVector, allows_infinity: bool) -> None:
    """Raise ValueError if a vector holds NaN, or an infinity that is not allowed."""
    with np.errstate(over="ignore"):
        extremes = np.array(vector.extremes(), FLOAT64)
    for extreme in extremes:
        if not (allows_infinity or np.isfinite(extreme)):
            raise ValueError(f"{vector.name} must be finite, got {extreme}.")
        if np.isnan(extreme):
            raise ValueError(f"{vector.name} must not be NaN, got {extreme}.")
