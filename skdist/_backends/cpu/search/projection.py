"""Where most rows lie, and the few directions along which they mostly differ."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.search.projection_loop import (
    ProjectArguments,
    new_points,
    new_strip,
    pack_axes,
    projection_loop,
)
from skdist_kernels.lazy import cached_property

_EPSILON = float(np.finfo(np.float64).eps)
_LARGEST = float(np.finfo(np.float64).max)

_OUTLIER_RATIO = 64
"""The centre ignores one in so many values at each end of a feature."""
_FAR_ROW_RATIO = 16
_FAR_ROW_FACTOR = 1.25
"""The farthest sixteenth of the rows may widen the cube by a quarter, and no more."""
_CLIPPED_HALF_WIDTHS = 4
"""A projection clips rows only at so many half widths, which leaves room for unusual queries."""
_MAX_HALF_WIDTH = 1e300
"""Beyond this, or below its reciprocal, the scale of a projection could leave float64's range."""


class Cube(NamedTuple):
    """A cube with its sides along the features."""

    centre: np.ndarray
    half_width: float

    @classmethod
    def around(cls, sample: np.ndarray) -> Cube:
        """The cube around nearly all of these rows, whatever a few outliers, NaN or infinity do."""
        # NumPy's nan_to_num takes longer than the sort, even with nothing to replace.
        finite = sample if np.isfinite(sample).all() else np.nan_to_num(sample.astype(np.float64))
        by_feature = finite.T.copy()  # Contiguous values sort twice as fast.
        by_feature.sort(axis=1)
        n_outliers = len(sample) // _OUTLIER_RATIO
        low = by_feature[:, n_outliers].astype(np.float64)
        high = by_feature[:, -1 - n_outliers].astype(np.float64)
        with np.errstate(all="ignore"):
            centre = low / 2 + high / 2  # Their sum could overflow.
            offsets = abs(sample - centre).max(axis=1)
            offsets = np.sort(np.fmax(offsets, 0).clip(max=_LARGEST))  # fmax makes NaN 0.

        farthest = float(offsets[-1])
        usual = float(offsets[-1 - len(sample) // _FAR_ROW_RATIO])
        half_width = min(farthest, _FAR_ROW_FACTOR * usual)
        # Most rows, or all, may be equal. The cube must still have a size.
        return cls(centre=centre, half_width=half_width or farthest or 1.0)


class Projection:
    """Maps a row to its coordinates on orthonormal axes, and then the norm of what those leave out.

    A row is first moved to ``centre``, multiplied by ``scale``, and clipped to [-1, 1]. No step
    moves two points apart, so the distance of two projected points is at most ``scale`` times that
    of their rows.

    Attributes
    ----------
    width : the features of a projected point.
    error : a bound on the distance from a point as computed to its exact value.
    """

    def __init__(self, centre: np.ndarray, scale: float, axes: np.ndarray) -> None:
        self.centre = centre
        self.scale = scale
        self.axes = np.ascontiguousarray(axes)
        n_axes, n_features = axes.shape
        self.width = n_axes + 1

        # The last coordinate errs most. It is the root of a difference of two squared norms, each
        # at most n_features. A coordinate is a sum of n_features products, so it is off by about
        # n_features·ε times the row's norm, and n_axes of them together by √n_axes times that.
        # Squaring doubles the relative error, and 4 leaves as much again to spare. Axes that are
        # not quite orthonormal add their skew.
        rounding = 4 * (n_features + 2) * math.sqrt(n_axes + 1) * _EPSILON
        skew = float(np.linalg.norm(axes @ axes.T - np.eye(n_axes)))
        # A root errs by at most the root of its argument's error. The 2 covers the other axes.
        self.error = 2 * math.sqrt((rounding + skew) * n_features)

    @classmethod
    def principal(cls, sample: np.ndarray, cube: Cube, width: int) -> Projection | None:
        """The projection on the leading principal axes of a sample, which lies in ``cube``."""
        if not 1 / _MAX_HALF_WIDTH < cube.half_width < _MAX_HALF_WIDTH:
            return None
        scale = 1 / (_CLIPPED_HALF_WIDTHS * cube.half_width)
        points = np.nan_to_num(_clipped(sample, cube.centre, scale))
        points -= points.mean(axis=0)
        _, eigenvectors = np.linalg.eigh(points.T @ points)
        axes = eigenvectors.T[::-1]  # eigh gives the lowest variance first.
        return cls(cube.centre, scale, axes[: width - 1])

    def narrowed(self, width: int) -> Projection:
        """The projection on only the first axes, whose points have ``width`` features."""
        return Projection(self.centre, self.scale, self.axes[: width - 1])

    @cached_property
    def _panels(self) -> np.ndarray:
        return pack_axes(self.axes)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return the points of prepared rows."""
        arguments = ProjectArguments(
            rows=rows,
            centre=self.centre,
            scale=np.array([self.scale]),
            panels=self._panels,
            points=new_points(len(rows), self.width, self._panels),
            clipped=new_strip(rows),
        )
        projection_loop(rows.dtype)(arguments)
        return arguments.points

    def by_numpy(self, rows: np.ndarray) -> np.ndarray:
        """The same points through BLAS, for a trial, which should compile no kernel."""
        clipped = _clipped(rows, self.centre, self.scale)
        with np.errstate(all="ignore"):
            coordinates = clipped @ self.axes.T
            remainder = np.sqrt(abs(squared_norms(clipped) - squared_norms(coordinates)))
        return np.column_stack([coordinates, remainder])


def narrowed_points(points: np.ndarray, width: int) -> np.ndarray:
    """From projected points, those of the projection that is ``narrowed`` to ``width``."""
    remainder = np.sqrt(squared_norms(points[:, width - 1 :]))
    return np.column_stack([points[:, : width - 1], remainder])


def squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def _clipped(rows: np.ndarray, centre: np.ndarray, scale: float) -> np.ndarray:
    """The rows in float64, centred, scaled and clipped to [-1, 1]."""
    with np.errstate(all="ignore"):
        points = np.subtract(rows, centre, order="C")
        points *= scale
    return np.clip(points, -1, 1, out=points)
