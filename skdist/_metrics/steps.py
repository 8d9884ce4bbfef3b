"""Row preparations. Each back end knows how to run each kind."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from skdist_kernels.expression import Expr, X, largest, where


def scale_into_range(size: Expr) -> Expr:
    """An exact factor, a power of two, that keeps sums of such sizes among normal numbers."""
    return where(size > 2.0**100, 2.0**-32, where(size < 2.0**-100, 2.0**64, 1))


ROW_IN_RANGE = X * scale_into_range(largest(abs(X)))


@dataclass(frozen=True)
class RowMap:
    """Replaces each feature by an expression of ``X``, which may reduce over the row."""

    expression: Expr


@dataclass(frozen=True, eq=False)
class Whiten:
    """Replaces a row by ``matrix @ (row - centre)`` in float64, for a centre among the references.

    Back ends use their own ``INNER_PRODUCT``, since BLAS's bits depend on the size of the block.
    """

    matrix: np.ndarray


@dataclass(frozen=True)
class ToSphere:
    """Replaces latitude and longitude by a unit vector. The methods take float64 arrays."""

    @staticmethod
    def apply(xp: Any, block: Any) -> Any:
        latitude, longitude = block[..., 0], block[..., 1]
        ring, out = xp.cos(latitude), xp.empty((*block.shape[:-1], 3), block.dtype)
        out[..., 0], out[..., 1] = ring * xp.cos(longitude), ring * xp.sin(longitude)
        out[..., 2] = xp.sin(latitude)
        return out

    @staticmethod
    def vjp(xp: Any, block: Any, gradient: Any) -> Any:
        latitude, longitude = block[..., 0], block[..., 1]
        x, y, z = (gradient[..., axis] for axis in range(3))
        cos, sin = xp.cos(longitude), xp.sin(longitude)
        north = xp.cos(latitude) * z - xp.sin(latitude) * (cos * x + sin * y)
        return xp.stack([north, xp.cos(latitude) * (cos * y - sin * x)], axis=-1)


@dataclass(frozen=True)
class Rank:
    """Replaces each feature by its rank in the row, with ties averaged. NaN and inf give NaN."""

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
    """Reads rows, in their own dtype, as true or false.

    Attributes
    ----------
    n_bits : if given, the rows are bytes from ``np.packbits`` that hold so many bits.
    to_words : whether to give packed 32-bit words, and not one 0 or 1 for each feature.
    """

    n_bits: int | None
    to_words: bool


Step = RowMap | Whiten | ToSphere | Rank | Binarize
