"""Arithmetic on whole contiguous results, on the host or on a GPU.

CuPy's own operators would flush float32 subnormals, so our kernels do this on a GPU.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from skdist._inputs.devices import gpu_of
from skdist._inputs.types import Array

if TYPE_CHECKING:
    from skdist_kernels.cuda.gpu import Gpu


def _gpu_holding(values: Array) -> Gpu | None:
    return gpu_of({"the result": values})


def add_into(values: Array, terms: Array) -> None:
    """Add ``terms`` to ``values`` in place."""
    gpu = _gpu_holding(values)
    if gpu is None:
        values += terms
    else:
        gpu.add(values, terms)


def rounded_to(dtype: np.dtype, values: Array) -> Array:
    """Return a copy of ``values`` in that dtype."""
    gpu = _gpu_holding(values)
    return values.astype(dtype) if gpu is None else gpu.astype(values, dtype)


def decay(values: Array, rate: float) -> None:
    """Replace each value by exp(-rate * value)."""
    gpu = _gpu_holding(values)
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
