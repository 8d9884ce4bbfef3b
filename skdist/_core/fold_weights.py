"""The weights and offsets of a fold, and how they are kept within the range of the arithmetic.

The kernels round them to the working dtype. Two measures keep that from losing a result:

- The weights of a mean are scaled by a power of two that brings the largest near 1. That changes no
  bit of a mean whose weights were in range.
- A float32 fold whose numbers are out of range even then runs in float64.

The arrays may be on the host or on a GPU, where NumPy's functions hand them on to CuPy's. Only the
answers to questions of yes or no come back to the host.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skdist._inputs.devices import array_module, device_context, few_on_host, in_float64
from skdist._inputs.types import Array
from skdist._utils.chunking import Items, gen_slices, item_groups

_FLOAT32_TINY = float(np.finfo(np.float32).tiny)
_FLOAT32_MAX = float(np.finfo(np.float32).max)

_MAX_SCALE_EXPONENT = 1022
"""Both 2**1022 and its reciprocal are normal float64 numbers."""

_MAX_FLOAT32_DOMINANCE = 2.0**24
"""How far above 1 the largest scaled weight may be in float32.

Its products with the terms overflow that much sooner than the terms do, and those of the second
largest underflow that much sooner. This leaves them more than 200 of float32's 254 binary orders.
"""

_HOST_STRIP_NUMBERS = 2**14
"""How many weights are converted at a time. A strip and its temporaries take under 1 MiB."""

_GPU_STRIP_NUMBERS = 2**18
"""The same for a GPU, where they take under 16 MiB. It is fixed, as it may change a sum's bits."""


def _strips(array: Array) -> Iterator[tuple[Items, Array]]:
    """Yield the index of a few whole rows at a time, and their float64 values with three axes.

    The array has shape (..., rows, columns). The rows of a strip are contiguous, so that they are
    summed alike whatever the layout of the array.
    """
    *batch, n_rows, n_columns = array.shape
    n_numbers = _HOST_STRIP_NUMBERS if isinstance(array, np.ndarray) else _GPU_STRIP_NUMBERS
    height = max(n_numbers // n_columns, 1)
    for items in item_groups(tuple(batch), max(height // n_rows, 1)):
        for rows in gen_slices(0, n_rows, height):
            index = (*items, rows)
            yield index, in_float64(array[index])


def _leaves_float32(sizes: Array, lowest: float) -> Array:
    """Whether any finite size above 0 lies below ``lowest``, or above float32's range."""
    is_too_small = (sizes > 0) & (sizes < lowest)
    is_too_large = (sizes > _FLOAT32_MAX) & (sizes < np.inf)
    return (is_too_small | is_too_large).any()


def _fits_float32(array: Array, lowest: float) -> bool:
    """Whether an array of two or more axes has no number for which ``_leaves_float32`` holds."""
    is_wider_than_float32 = array.dtype.kind == "f" and array.itemsize > 4
    if not (is_wider_than_float32 and array.size):
        return True
    with device_context(array):
        leaves_range = array_module(array).zeros((), bool)
        for _, strip in _strips(array):
            leaves_range = _leaves_float32(abs(strip), lowest) | leaves_range
    return not few_on_host(leaves_range)


def factors_fit_float32(factors: Array) -> bool:
    """Whether rounding to float32 keeps the precision of every number, as a factor needs."""
    return _fits_float32(factors, _FLOAT32_TINY)


def offsets_fit_float32(offsets: Array) -> bool:
    """Whether no offset would become infinite in float32. One that becomes 0 does no harm."""
    return _fits_float32(offsets[..., None, :], 0.0)


def sum_of_others(values: Array) -> Array:
    """For each value, return the sum of the other values along the last axis.

    Subtracting a value from the total would cancel if it outweighs all the rest. At most one does,
    and for that one the rest are added up without it.
    """
    sizes = abs(values)
    is_dominant = sizes > sizes.sum(axis=-1, keepdims=True) / 2
    without_dominant = np.where(is_dominant, 0, values).sum(axis=-1, keepdims=True)
    return np.where(is_dominant, without_dominant, values.sum(axis=-1, keepdims=True) - values)


class MeanScaling(NamedTuple):
    """What turns a weighted sum into a mean. The arrays have the weights' batch axes and device.

    Attributes
    ----------
    weight_scales : array of shape (..., outputs, 1)
        The power of two by which the weights of each output are multiplied.
    divisors : array of shape (..., rows or 1, outputs)
        The sum of the scaled weights that each row meets.
    fits_float32 : bool
        Whether float32 arithmetic can hold the scaled weights and their products.
    """

    weight_scales: Array
    divisors: Array
    fits_float32: bool


def _scales(sizes: Array, skip_self: bool) -> Array:
    """Return the power of two for each row of the sizes of some weights."""
    largest = sizes.max(axis=-1, keepdims=True)
    _, exponents = np.frexp(largest)
    if skip_self:
        # The row that leaves out the largest weight depends on the second largest, so 1 is put
        # midway between the two.
        is_largest = sizes == largest
        is_tied = is_largest.sum(axis=-1, keepdims=True) > 1
        below_largest = np.where(is_largest, 0, sizes).max(axis=-1, keepdims=True)
        _, second_exponents = np.frexp(np.where(is_tied, largest, below_largest))
        exponents = (exponents + second_exponents) // 2
    exponents = exponents.clip(-_MAX_SCALE_EXPONENT, _MAX_SCALE_EXPONENT)
    return np.ldexp(np.ones_like(largest), -exponents)


def mean_scaling(weights: Array, skip_self: bool) -> MeanScaling:
    """Work out the scaling of a mean with finite ``weights`` of shape (..., outputs, columns)."""
    xp = array_module(weights)
    *leading, n_columns = weights.shape
    with device_context(weights), np.errstate(all="ignore"):
        scales = xp.empty((*leading, 1), np.float64)
        sums = xp.empty((*leading, n_columns if skip_self else 1), np.float64)
        needs_float64 = xp.zeros((), bool)
        for index, strip in _strips(weights):
            strip_scales = _scales(abs(strip), skip_self)
            scales[index] = strip_scales
            scaled = strip * strip_scales
            sums[index] = sum_of_others(scaled) if skip_self else scaled.sum(axis=-1, keepdims=True)
            sizes = abs(scaled)
            is_dominated = sizes.max() > _MAX_FLOAT32_DOMINANCE
            needs_float64 = needs_float64 | is_dominated | _leaves_float32(sizes, _FLOAT32_TINY)
        answers = xp.stack([needs_float64, (sums == 0).any()])
    needs_float64, has_zero_sum = few_on_host(answers)
    if has_zero_sum:
        others = " once a row's own is left out" if skip_self else ""
        raise ValueError(f"The weights of a mean must not sum to 0{others}.")
    return MeanScaling(
        weight_scales=scales, divisors=sums.swapaxes(-1, -2), fits_float32=not needs_float64
    )
