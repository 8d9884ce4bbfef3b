"""Arithmetic on whole contiguous results, on the host or on a GPU.

CuPy's own operators would flush float32 subnormals, so our kernels do this on a GPU.
"""

from __future__ import annotations

import math

import numpy as np

from skdist._inputs.devices import gpu_holding
from skdist._inputs.types import Array


def add_into(values: Array, terms: Array) -> None:
    """Add ``terms`` to ``values`` in place."""
    gpu = gpu_holding(values)
    if gpu is None:
        values += terms
    else:
        gpu.add(values, terms)


def rounded_to(dtype: np.dtype, values: Array) -> Array:
    """Return a copy of ``values`` in that dtype."""
    gpu = gpu_holding(values)
    return values.astype(dtype) if gpu is None else gpu.astype(values, dtype)


def sums_by_label(values: Array, labels: Array, n_labels: int) -> Array:
    """Return the sums, of shape (items, labels), of float64 values of shape (items, columns)."""
    gpu = gpu_holding(values)
    if gpu is not None:
        return gpu.sums_by_label(values, labels, n_labels)
    n_items = len(values)
    labels_in_batch = labels + n_labels * np.arange(n_items)[:, None]
    sums = np.bincount(labels_in_batch.ravel(), values.ravel(), minlength=n_items * n_labels)
    return sums.reshape(n_items, n_labels)


def decay(values: Array, rate: float) -> None:
    """Replace each value by exp(-rate * value)."""
    gpu = gpu_holding(values)
    if gpu is not None:
        gpu.decay(values, rate)
        return
    info = np.finfo(values.dtype)
    with np.errstate(over="ignore", under="ignore"):
        # Rounded to infinity or 0, the rate would give NaN for a value of 0 or infinity. So the
        # exponent of such a rate is applied by itself.
        if not float(info.tiny) <= rate <= float(info.max):
            rate, exponent = math.frexp(rate)
            np.ldexp(values, np.int32(exponent), out=values)
        values *= -rate
        np.exp(values, out=values)
