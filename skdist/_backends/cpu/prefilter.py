"""Rule pairs out of a euclidean or cityblock search in int16, at twice the speed of floats.

Rows are moved to a centre, scaled, clipped to a box and rounded. Clipping never moves two points
apart, and rounding moves each coordinate by half a unit at most. So the integer distance, which
is computed exactly, exceeds the scaled true one by no more than the length of (1, ..., 1). Pairs
that pass are computed directly, so the prefilter changes the speed of a search, never its result.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from skdist._backends.common.bounds import UNDERFLOW, generous
from skdist._backends.common.expanded import CITYBLOCK, centre_of
from skdist._metrics.spec import BoundMetric
from skdist_kernels.cpu.row_loop import row_loop
from skdist_kernels.expression import (
    MAX_MIN2_HALF,
    X_WORD,
    Y_WORD,
    Expr,
    X,
    apply,
    scalar,
    square,
    total,
    vector,
    where,
)
from skdist_kernels.formula import BOUND, Formula, Prefilter

_INT16 = np.dtype(np.int16)
_EDGE, _ZOOM = scalar("edge"), scalar("zoom")
_SLACK = 1.01  # Covers the rounding of the limit and of the scaled rows.


def _expanded(op: str) -> Formula:
    """The squared euclidean distance from ``dot2``, and the cityblock distance from ``min2``."""
    pairs = ((X_WORD, X_WORD), (Y_WORD, Y_WORD), (X_WORD, Y_WORD))
    of_x, of_y, cross = (total(apply(op, *pair)) for pair in pairs)
    return Formula(apply("to_float", (of_x + of_y) - (cross + cross)))


def _quantised() -> Expr:
    scaled = (X - vector("centre")) * _ZOOM
    # NaN lands on an edge. Its distances sort last, so they matter only while there is no bound.
    raised = where(scaled > -_EDGE, scaled, -_EDGE)
    return apply("round", where(raised < _EDGE, raised, _EDGE))


_QUANTISED = _quantised()


def _on_grid(pruning_radius: Expr) -> Expr:
    return generous(pruning_radius) * _ZOOM + scalar("margin")


_CITYBLOCK_PREFILTER = Prefilter(_expanded("min2"), _on_grid(BOUND))


@lru_cache(maxsize=32)
def _euclidean_prefilter(pruning_radius: Expr) -> Prefilter:
    return Prefilter(_expanded("dot2"), square(_on_grid(pruning_radius)))


def prefilter_for(metric: BoundMetric) -> Prefilter | None:
    if metric.euclidean is not None and metric.pruning_radius is not None:
        return _euclidean_prefilter(metric.pruning_radius)
    return _CITYBLOCK_PREFILTER if metric.formula == CITYBLOCK else None


class Quantiser:
    """The grid that suits a sample (1, rows, features) of prepared references."""

    def __init__(self, sample: np.ndarray, metric: BoundMetric) -> None:
        dtype, n_features = sample.dtype, sample.shape[2]
        info, centre = np.finfo(dtype), centre_of(sample)[0]
        # The integer for two opposite corners of the box must fit in an int32.
        room = (2**31 - 1) // (4 * n_features)
        if metric.euclidean is None:
            edge, rounding = min(room, MAX_MIN2_HALF), float(n_features)
        else:
            edge, rounding = math.isqrt(room), math.sqrt(n_features)
        with np.errstate(all="ignore"):
            radii = np.nan_to_num(abs(sample[0] - centre).max(axis=1))
            # A few outliers must not make the grid coarse for all the rest.
            zoom = edge / (2 * np.sort(radii)[len(radii) * 7 // 8])
        self.values = {
            "centre": centre,
            "edge": edge,
            "zoom": zoom if float(info.tiny) < zoom < float(info.max) else 1,
            "margin": _SLACK * rounding + 1,
            **UNDERFLOW[dtype],
        }
        self._loop = row_loop(_QUANTISED, dtype, _INT16)
        self._param_buffer = self._loop.parameters.to_buffer(self.values, dtype)

    def __call__(self, block: np.ndarray) -> np.ndarray:
        """The rows as words of two int16."""
        n_features = block.shape[2]
        out = np.empty((*block.shape[:2], n_features + n_features % 2), _INT16)
        out[..., n_features:] = 0
        return self._loop(block, self._param_buffer, out=out).view(np.int32)
