"""Equality of two arrays that are both on a GPU."""

from __future__ import annotations

import sys
from typing import Any

from skdist._inputs.devices import as_cupy, gpu_of
from skdist._inputs.tensors import is_tensor, to_array
from skdist_kernels.cuda.equality import are_equal
from skdist_kernels.cuda.gpu import DeviceArray


def _stored(value: Any, name: str) -> tuple[DeviceArray, str]:
    """The array, and the name of its dtype. A bfloat16 tensor comes as its bits, with no copy."""
    if is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16:
        bits = value.detach().resolve_neg().view(sys.modules["torch"].int16)
        return to_array(bits, name), "bfloat16"
    array = to_array(value, name) if is_tensor(value) else as_cupy(value)
    return array, array.dtype.name


def equal_on_gpu(a: Any, b: Any, equal_nan: bool) -> bool:
    gpu = gpu_of({"a": a, "b": b})
    assert gpu is not None
    (a, a_dtype), (b, b_dtype) = _stored(a, "a"), _stored(b, "b")
    with gpu.selected():
        return a.shape == b.shape and are_equal(gpu, a, b, (a_dtype, b_dtype), equal_nan)
