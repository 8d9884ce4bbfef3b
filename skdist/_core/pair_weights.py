"""Exact sums of the products of two weights, which are therefore the same in any order.

Threads and thread blocks meet the pairs of a histogram in no fixed order, so its sums are kept in
integers. Each weight is split into a *factor* of a limited range and a *slot*:

    weight = factor * 2 ** (exponent - SLOT_BITS * slot)

The product of two factors, rounded to float64, then fits two integer words exactly. It is added to
those of its bin in the slot that is the sum of the two slots. Slot 0 has the largest products.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from skdist._core.results import allocate_on
from skdist._inputs.devices import array_module, device_context, few_on_host, in_float64
from skdist._inputs.types import Array
from skdist_kernels.layout import WORD_BITS

if TYPE_CHECKING:
    from skdist_kernels.cuda.gpu import Gpu

_SLOT_BITS = 8
"""The binary orders of magnitude in one slot."""

_FACTOR_BITS = WORD_BITS // 2
"""A factor that is not 0 lies between 2**9 and 2**17.

A product is then at least 2**18, so the last of its 53 bits is worth 2**-34 or more.
"""

MAX_UNCARRIED_PAIRS = 2 ** (62 - WORD_BITS)
"""How many products the words can take between two carries, and stay within int64."""

_BEYOND_ANY_EXPONENT = 2**12
"""No float64 has a binary exponent of this size."""

_RANGE_ADVICE = "Use fewer bins, or set the weights that are negligible to 0."


class SplitWeights(NamedTuple):
    """The weights of one side as the kernels take them, on the weights' own device.

    Attributes
    ----------
    factors : float64 array of shape (..., rows)
    slots : int32 array of shape (..., rows)
    n_slots : int
        One more than the highest slot.
    exponent : int
        The power of two that belongs to slot 0.
    """

    factors: Array
    slots: Array
    n_slots: int
    exponent: int


def split_weights(weights: Array) -> SplitWeights:
    """Split finite weights, of which there must be at least one."""
    with device_context(weights):
        weights = in_float64(weights)
        _, exponents = np.frexp(weights)
        is_zero = weights == 0
        highest = np.where(is_zero, -_BEYOND_ANY_EXPONENT, exponents).max()
        lowest = np.where(is_zero, _BEYOND_ANY_EXPONENT, exponents).min()
        highest, lowest = few_on_host(np.stack([highest, lowest])).tolist()

        slots = np.where(is_zero, 0, (highest - exponents) // _SLOT_BITS).astype(np.int32)
        exponent = highest - _FACTOR_BITS
        return SplitWeights(
            factors=np.ldexp(weights, _SLOT_BITS * slots - exponent),
            slots=slots,
            n_slots=max(highest - lowest, 0) // _SLOT_BITS + 1,
            exponent=exponent,
        )


class ProductSums:
    """The exact sum of the products in each slot of each bin, on a GPU or on the host.

    Attributes
    ----------
    words : int64 array of shape (slots, bins, 2)
        The sums of the whole parts and of the fractions, to which the kernels add.
    """

    def __init__(
        self, gpu: Gpu | None, rows: SplitWeights, columns: SplitWeights, n_bins: int
    ) -> None:
        n_slots = rows.n_slots + columns.n_slots - 1
        self.words = allocate_on(gpu, (n_slots, n_bins, 2), np.int64, _RANGE_ADVICE)
        self._overflow = allocate_on(gpu, (n_slots, n_bins), np.int64, _RANGE_ADVICE)
        self.words.fill(0)
        self._overflow.fill(0)
        self._exponent = rows.exponent + columns.exponent
        self._n_uncarried = 0

    def make_room(self, n_pairs: int) -> None:
        """Get ready for a kernel that adds so many pairs, at most ``MAX_UNCARRIED_PAIRS``."""
        if self._n_uncarried + n_pairs > MAX_UNCARRIED_PAIRS:
            self._carry()
        self._n_uncarried += n_pairs

    def _carry(self) -> None:
        """Leave ``WORD_BITS`` in each word. Equal sums then have equal words."""
        wholes = self.words[..., 0]
        fractions = self.words[..., 1]
        for word, next_word in ((fractions, wholes), (wholes, self._overflow)):
            next_word += word >> WORD_BITS
            word &= 2**WORD_BITS - 1
        self._n_uncarried = 0

    def add(self, other: ProductSums) -> None:
        """Add the sums that another thread has made from the same weights."""
        other._carry()
        self.make_room(1)
        self.words += other.words
        self._overflow += other._overflow

    def totals(self) -> Array:
        """Return the float64 total of each bin."""
        self._carry()
        unit = 2.0**WORD_BITS
        by_slot = (self._overflow * unit + self.words[..., 0]) + self.words[..., 1] / unit
        slots = array_module(by_slot).arange(len(by_slot), dtype=np.int32)
        with np.errstate(all="ignore"):
            return np.ldexp(by_slot, self._exponent - _SLOT_BITS * slots[:, None]).sum(axis=0)
