"""Row preparations. Each back end knows how to run each kind."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from skdist_kernels.cpu.block_loops import bits_loop
from skdist_kernels.expression import Expr


@dataclass(frozen=True)
class RowMap:
    """Replaces each feature by an expression of ``X``, which may reduce over the row."""

    expression: Expr


@dataclass(frozen=True, eq=False)
class Whiten:
    """Replaces a row by ``matrix @ (row - centre)``, computed in float64.

    Back ends use their own ``INNER_PRODUCT``: BLAS's bits depend on the size of the block.
    """

    centre: np.ndarray
    matrix: np.ndarray

    def centred_on(self, sample: np.ndarray) -> Whiten:
        """The step around the median of each column, with 0 for what is not finite."""
        # NumPy's own median would take most of a small call.
        ordered = sample.astype(np.float64)
        ordered[~np.isfinite(ordered)] = 0
        ordered.sort(axis=0)
        low, high = ordered[(len(sample) - 1) // 2], ordered[len(sample) // 2]
        return Whiten(low / 2 + high / 2, self.matrix)


@dataclass(frozen=True)
class ToSphere:
    """Replaces latitude and longitude by a unit vector."""

    @staticmethod
    def apply(xp: Any, block: Any) -> Any:
        latitude, longitude = (block[..., axis].astype(np.float64) for axis in (0, 1))
        ring = xp.cos(latitude)
        parts = [ring * xp.cos(longitude), ring * xp.sin(longitude), xp.sin(latitude)]
        return xp.stack(parts, axis=-1).astype(block.dtype, copy=False)

    @staticmethod
    def vjp(xp: Any, block: Any, gradient: Any) -> Any:
        """The gradient with respect to the angles in ``block``, from that by their unit vectors."""
        latitude, longitude = (block[..., axis].astype(np.float64) for axis in (0, 1))
        x, y, z = (gradient[..., axis] for axis in range(3))
        cos, sin = xp.cos(longitude), xp.sin(longitude)
        north = xp.cos(latitude) * z - xp.sin(latitude) * (cos * x + sin * y)
        return xp.stack([north, xp.cos(latitude) * (cos * y - sin * x)], axis=-1)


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

    def apply(self, block: np.ndarray) -> np.ndarray:
        if self.n_bits is None:
            if self.to_words:
                return _packed(block)
            return block if block.dtype == bool else block != 0
        if self.to_words:
            return _as_words(block, -self.n_bits % 8)
        return np.unpackbits(block, axis=-1, count=self.n_bits)


def _packed(block: np.ndarray) -> np.ndarray:
    if block.strides[-1] != 1 or block.dtype.char not in "?bB":
        block = np.not_equal(block, 0, order="C")
    *rows, width = block.shape
    words = np.empty((*rows, (width + 31) // 32), np.int32)
    bits_loop()((block, words))
    return words


def _as_words(packed: np.ndarray, spare_bits: int) -> np.ndarray:
    n_bytes = packed.shape[-1]
    if spare_bits or n_bytes % 4 or not packed.flags.c_contiguous:
        padded = np.zeros((*packed.shape[:-1], n_bytes + -n_bytes % 4), np.uint8)
        padded[..., :n_bytes] = packed
        if spare_bits:
            padded[..., n_bytes - 1] &= 0xFF << spare_bits & 0xFF
        packed = padded
    return packed.view(np.int32)


Step = RowMap | Whiten | ToSphere | Binarize
