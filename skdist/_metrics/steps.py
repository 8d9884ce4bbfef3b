"""The steps that prepare each row before any pair is computed. Every back end runs them all."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from skdist._inputs.types import Array
from skdist_kernels.expression import Expr, X, largest, where

# float32's normal numbers reach from 2⁻¹²⁶ to 2¹²⁸, so sizes between these two leave a factor of
# 2²⁶ for sums and quotients.
_MAX_UNSCALED = 2.0**100
_MIN_UNSCALED = 2.0**-100

_SCALE_DOWN = 2.0**-32
"""Takes the largest float32, 2¹²⁸, to 2⁹⁶."""

_SCALE_UP = 2.0**64
"""Takes the smallest float32, 2⁻¹⁴⁹, to 2⁻⁸⁵, and the smallest float64 to a normal number."""


def scale_into_range(size: Expr) -> Expr:
    """Give a power of two, an exact factor, that keeps sums of such sizes among normal numbers."""
    return where(size > _MAX_UNSCALED, _SCALE_DOWN, where(size < _MIN_UNSCALED, _SCALE_UP, 1))


ROW_IN_RANGE = X * scale_into_range(largest(abs(X)))


@dataclass(frozen=True)
class RowMap:
    """A step that replaces each feature by an expression of ``X``, which may sum over the row."""

    expression: Expr


@dataclass(frozen=True, eq=False)
class Whiten:
    """A step that replaces a row by ``matrix @ (row - centre)``, in float64.

    The centre lies among the references.
    Back ends use their own ``INNER_PRODUCT``, since BLAS's bits depend on the size of the block.
    """

    matrix: np.ndarray


@dataclass(frozen=True)
class ToSphere:
    """A step that replaces latitude and longitude by a unit vector.

    The methods take float64 arrays of the module ``xp``, which is NumPy or CuPy.
    """

    @staticmethod
    def apply(xp: ModuleType, block: Array) -> Array:
        cosines = xp.cos(block)
        sines = xp.sin(block)
        axis_distance = cosines[..., 0]
        points = xp.empty((*block.shape[:-1], 3), block.dtype)
        points[..., 0] = axis_distance * cosines[..., 1]
        points[..., 1] = axis_distance * sines[..., 1]
        points[..., 2] = sines[..., 0]
        return points

    @staticmethod
    def vjp(xp: ModuleType, block: Array, gradient: Array) -> Array:
        """Turn a gradient with respect to the unit vectors into one for the two angles."""
        latitude = block[..., 0]
        longitude = block[..., 1]
        grad_x = gradient[..., 0]
        grad_y = gradient[..., 1]
        grad_z = gradient[..., 2]
        cos_longitude = xp.cos(longitude)
        sin_longitude = xp.sin(longitude)
        outward = cos_longitude * grad_x + sin_longitude * grad_y
        eastward = cos_longitude * grad_y - sin_longitude * grad_x
        grad_latitude = xp.cos(latitude) * grad_z - xp.sin(latitude) * outward
        grad_longitude = xp.cos(latitude) * eastward
        return xp.stack([grad_latitude, grad_longitude], axis=-1)


@dataclass(frozen=True)
class Rank:
    """A step that gives each feature its rank in the row, ties averaged. NaN and inf give NaN."""

    @staticmethod
    def apply(block: np.ndarray) -> np.ndarray:
        from scipy.stats import rankdata

        if not block.size:
            return block
        ranks = rankdata(block, axis=-1).astype(block.dtype, order="C")
        ranks[np.isinf(block)] = np.nan
        return ranks


@dataclass(frozen=True)
class Binarize:
    """A step that reads rows, in their own dtype, as true or false.

    Attributes
    ----------
    n_bits : if given, the rows are bytes from ``np.packbits`` that hold so many bits.
    to_words : whether to give packed 32-bit words, and not one 0 or 1 for each feature.
    """

    n_bits: int | None
    to_words: bool


Step = RowMap | Whiten | ToSphere | Rank | Binarize
