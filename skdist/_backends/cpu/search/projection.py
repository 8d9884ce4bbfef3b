"""Where most rows lie, and the few directions along which they mostly differ."""

from __future__ import annotations

import math

import numpy as np

from skdist._utils.linalg import inner_products

_EPSILON, _LARGEST = float(np.finfo(np.float64).eps), float(np.finfo(np.float64).max)


def robust_box(sample: np.ndarray) -> tuple[np.ndarray, float]:
    """The centre and the half side of a cube around nearly all rows, whatever a few outliers do."""
    # NumPy's nan_to_num takes longer than the sort, even with nothing to replace.
    finite = sample if np.isfinite(sample).all() else np.nan_to_num(sample.astype(np.float64))
    ordered, spare = np.sort(finite, axis=0), len(sample) // 64
    low, high = ordered[[spare, -1 - spare]].astype(np.float64) / 2
    with np.errstate(all="ignore"):
        centre = low + high
        reaches = np.sort(np.fmax(abs(sample - centre).max(axis=1), 0).clip(max=_LARGEST))
    # The very last rows count too, unless they are far out.
    reach = min(float(reaches[-1]), 1.25 * float(reaches[-1 - len(sample) // 16]))
    return centre, reach or float(reaches[-1]) or 1.0


class Projection:
    """A row's coordinates on orthonormal axes, and then the norm of what those leave out.

    The distance of two such points is at most ``scale`` times that of the rows, and each is
    computed to within ``error``. For that, rows are first clipped to a cube of half side 1.
    """

    def __init__(self, centre: np.ndarray, scale: float, axes: np.ndarray) -> None:
        self.centre, self.scale, self.axes = centre, scale, np.ascontiguousarray(axes)
        n_axes, width = axes.shape
        # The squared norms are at most the width. Their difference loses this share of that, to
        # rounding and to the axes' own error, and its root is then off by the root of the loss.
        skew = float(np.linalg.norm(axes @ axes.T - np.eye(n_axes)))
        self.error = 2 * math.sqrt(
            (4 * (width + 2) * math.sqrt(n_axes + 1) * _EPSILON + skew) * width
        )

    @classmethod
    def principal(cls, sample: np.ndarray, counts: list[int]) -> list[Projection]:
        """For each count, the projection on so many of the sample's principal axes."""
        centre, reach = robust_box(sample)
        if not 1e-300 < reach < 1e300:
            return []
        points = np.nan_to_num(_clipped(sample, centre, 0.25 / reach))
        points -= points.mean(axis=0)
        axes = np.linalg.eigh(points.T @ points)[1].T[::-1]
        return [cls(centre, 0.25 / reach, axes[:count]) for count in counts]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        clipped = _clipped(rows, self.centre, self.scale)
        along = inner_products(clipped, self.axes)
        rest = np.einsum("ij,ij->i", clipped, clipped) - np.einsum("ij,ij->i", along, along)
        return np.concatenate([along, np.sqrt(abs(rest))[:, None]], axis=1)


def _clipped(rows: np.ndarray, centre: np.ndarray, scale: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        points = np.subtract(rows, centre, order="C")
        points *= scale
    return np.minimum(np.maximum(points, -1, out=points), 1, out=points)
