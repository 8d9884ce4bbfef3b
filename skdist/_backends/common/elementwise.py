"""Arithmetic on whole contiguous results, on the host or on a GPU.

CuPy's own operators would flush float32 subnormals, so our kernels do this on a GPU.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from skdist._inputs.devices import gpu_of


def add_into(values: Any, terms: Any) -> None:
    if gpu := gpu_of({"": values}):
        gpu.add(values, terms)
    else:
        values += terms


def rounded_to(dtype: np.dtype, values: Any) -> Any:
    gpu = gpu_of({"": values})
    return gpu.astype(values, dtype) if gpu else values.astype(dtype)


def decay(values: Any, rate: float) -> None:
    """Replace each value by exp(-rate * value)."""
    if gpu := gpu_of({"": values}):
        gpu.decay(values, rate)
        return
    info = np.finfo(values.dtype)
    with np.errstate(over="ignore", under="ignore"):
        # Rounded to infinity or 0, the rate would give NaN for a value of 0 or infinity.
        if not float(info.tiny) <= rate <= float(info.max):
            rate, exponent = math.frexp(rate)
            np.ldexp(values, np.int32(exponent), out=values)
        values *= -rate
        np.exp(values, out=values)
