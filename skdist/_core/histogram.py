"""The request behind ``pairwise_histogram``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from skdist._core.problem import Problem
from skdist._core.requests import Request
from skdist._metrics.parameters import as_floats
from skdist._utils.compare import rounded_down


def check_edges(bins: Any) -> np.ndarray:
    edges = as_floats("bins", bins)
    if edges.ndim != 1 or len(edges) < 2:
        raise ValueError(
            f"bins must hold two or more edges, got shape {edges.shape}. For n bins of one width, "
            "pass np.linspace(low, high, n + 1)."
        )
    if not (rises := edges[1:] > edges[:-1]).all():
        at = rises.argmin() + 1
        raise ValueError(
            f"bins must increase, but the edge at index {at} is {edges[at]}, after {edges[at - 1]}."
        )
    return edges


@dataclass(frozen=True, eq=False)
class Histogram(Request):
    """The counts of all pairs of all batch items, or if it ``is_upper`` of those with i < j."""

    edges: np.ndarray
    is_upper: bool

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return (len(self.edges) - 1,)

    def kernel_edges(self, dtype: np.dtype) -> np.ndarray:
        """The edges as numbers of that dtype, with the scale and reach of ``CountArguments``."""
        lowest = -rounded_down(-self.edges[:-1], dtype)
        edges = np.append(lowest, rounded_down(self.edges[-1], dtype))
        with np.errstate(all="ignore"):
            scale = dtype.type(len(lowest) / (self.edges[-1] - self.edges[0]))
            # A rounded place never falls as the value grows, so those of the edges bound it.
            stray = abs((edges - edges[0]) * scale - np.arange(len(edges))).max()
            return np.append(edges, dtype.type([scale, 0.5 - stray - 4 * np.finfo(dtype).eps]))
