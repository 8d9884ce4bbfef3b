"""The weights and offsets of a fold, and how they are kept within the range of the arithmetic.

The kernels round them to the working dtype. Two measures keep that from losing a result:

- The weights of a mean are scaled by a power of two that brings the largest near 1. That changes no
  bit of a mean whose weights were in range.
- A float32 fold whose numbers are out of range even then runs in float64.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skdist._utils.chunking import gen_slices

_FLOAT32_TINY = float(np.finfo(np.float32).tiny)
_FLOAT32_MAX = float(np.finfo(np.float32).max)

_MAX_SCALE_EXPONENT = 1022
"""Both 2**1022 and its reciprocal are normal float64 numbers."""

_MAX_FLOAT32_DOMINANCE = 2.0**24
"""How far above 1 the largest scaled weight may be in float32.

Its products with the terms overflow that much sooner than the terms do, and those of the second
largest underflow that much sooner. This leaves them more than 200 of float32's 254 binary orders.
"""

_STRIP_NUMBERS = 2**14
"""How many weights are converted at a time. A strip and its temporaries take under 1 MiB."""


def _strips(array: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield a few whole rows of a 2D array at a time, in float64.

    The rows are contiguous, so that NumPy sums them alike whatever the layout of the array.
    """
    n_rows, n_columns = array.shape
    for rows in gen_slices(0, n_rows, max(_STRIP_NUMBERS // n_columns, 1)):
        yield rows, np.ascontiguousarray(array[rows], np.float64)


def _leaves_float32(sizes: np.ndarray, lowest: float) -> bool:
    """Whether any finite size above 0 lies below ``lowest``, or above float32's range."""
    if lowest <= sizes.min() and sizes.max() <= _FLOAT32_MAX:
        return False
    is_too_small = (sizes > 0) & (sizes < lowest)
    is_too_large = (sizes > _FLOAT32_MAX) & (sizes < np.inf)
    return bool(is_too_small.any() or is_too_large.any())


def _is_wider_than_float32(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.itemsize > 4


def factors_fit_float32(factors: np.ndarray) -> bool:
    """Whether rounding to float32 keeps the precision of every number, as a factor needs."""
    if not (_is_wider_than_float32(factors) and factors.size):
        return True
    strips = _strips(factors.reshape(-1, factors.shape[-1]))
    return not any(_leaves_float32(abs(strip), _FLOAT32_TINY) for _, strip in strips)


def offsets_fit_float32(offsets: np.ndarray) -> bool:
    """Whether no offset would become infinite in float32. One that becomes 0 does no harm."""
    return not (_is_wider_than_float32(offsets) and _leaves_float32(abs(offsets), 0.0))


def sum_of_others(values: np.ndarray) -> np.ndarray:
    """For each value, return the sum of the other values along the last axis.

    Subtracting a value from the total would cancel if it outweighs all the rest. At most one does,
    and for that one the rest are added up without it.
    """
    sizes = abs(values)
    is_dominant = sizes > sizes.sum(axis=-1, keepdims=True) / 2
    without_dominant = np.where(is_dominant, 0, values).sum(axis=-1, keepdims=True)
    return np.where(is_dominant, without_dominant, values.sum(axis=-1, keepdims=True) - values)


class MeanScaling(NamedTuple):
    """What turns a weighted sum into a mean.

    Attributes
    ----------
    weight_scales : ndarray of shape (outputs, 1)
        The power of two by which the weights of each output are multiplied.
    divisors : ndarray of shape (rows or 1, outputs)
        The sum of the scaled weights that each row meets.
    fits_float32 : bool
        Whether float32 arithmetic can hold the scaled weights and their products.
    """

    weight_scales: np.ndarray
    divisors: np.ndarray
    fits_float32: bool


def _scales(sizes: np.ndarray, skip_self: bool) -> np.ndarray:
    """Return the power of two for each row of the sizes of some weights."""
    _, exponents = np.frexp(sizes.max(axis=1))
    if skip_self:
        # The row that leaves out the largest weight depends on the second largest, so 1 is put
        # midway between the two.
        _, second_exponents = np.frexp(np.partition(sizes, -2, axis=1)[:, -2])
        exponents = (exponents + second_exponents) // 2
    exponents = exponents.clip(-_MAX_SCALE_EXPONENT, _MAX_SCALE_EXPONENT)
    return np.ldexp(1.0, -exponents)[:, None]


def mean_scaling(weights: np.ndarray, skip_self: bool) -> MeanScaling:
    """Work out the scaling of a mean with finite ``weights`` of shape (outputs, columns)."""
    n_outputs, n_columns = weights.shape
    scales = np.empty((n_outputs, 1))
    sums = np.empty((n_outputs, n_columns if skip_self else 1))
    fits_float32 = True
    with np.errstate(all="ignore"):
        for outputs, strip in _strips(weights):
            scales[outputs] = _scales(abs(strip), skip_self)
            scaled = strip * scales[outputs]
            if skip_self:
                sums[outputs] = sum_of_others(scaled)
            else:
                sums[outputs] = scaled.sum(axis=1, keepdims=True)
            sizes = abs(scaled)
            if sizes.max() > _MAX_FLOAT32_DOMINANCE or _leaves_float32(sizes, _FLOAT32_TINY):
                fits_float32 = False
    if not sums.all():
        others = " once a row's own is left out" if skip_self else ""
        raise ValueError(f"The weights of a mean must not sum to 0{others}.")
    return MeanScaling(weight_scales=scales, divisors=sums.T, fits_float32=fits_float32)
