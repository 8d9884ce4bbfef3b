"""Which GPU holds an array, and whether a GPU works. Each GPU is probed once, on first use."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from skdist._inputs.types import Array, DeviceArray

if TYPE_CHECKING:
    from skdist_kernels.cuda.gpu import Gpu

# DLPack's device types kDLCUDA and kDLCUDAManaged.
_DLPACK_CUDA = 2
_DLPACK_CUDA_MANAGED = 13

_CUDA_ERROR_NO_DEVICE = 100

_lock = threading.Lock()
_found: dict[int, Gpu | str] = {}
"""For each index that has been probed, the GPU, or the reason why it cannot be used."""
_was_started = False
"""Whether this process has started CUDA, which a forked child can then not use."""
_is_forked = False
"""Whether this process is such a child."""


class _UnusableError(Exception):
    """A GPU cannot be used. The message gives the reason and the remedy."""


def _after_fork() -> None:
    global _lock, _is_forked  # noqa: PLW0603
    # The GPUs stay in _found, as even freeing them would call the driver.
    _lock = threading.Lock()
    _is_forked = _was_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _count_gpus() -> int:
    """Import CuPy, start CUDA, and return the number of GPUs that the driver shows."""
    global _was_started  # noqa: PLW0603
    try:
        import cupy
    except ImportError as error:
        is_missing = error.name == "cupy"
        reason = "CuPy is not installed." if is_missing else f"CuPy cannot be imported ({error})."
        raise _UnusableError(
            f"{reason} Install the one for your driver: pip install 'cupy-cuda13x[ctk]' or "
            "'cupy-cuda12x[ctk]'."
        ) from None
    # With no driver at all, every other call would blame an old one.
    if cupy.cuda.runtime.driverGetVersion() == 0:
        raise _UnusableError(
            "No NVIDIA driver was found. Install one, or start the container with --gpus all."
        )
    _was_started = True
    try:
        return cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status == _CUDA_ERROR_NO_DEVICE:
            return 0
        raise


def _open(index: int) -> Gpu:
    count = _count_gpus()
    if index >= count:
        raise _UnusableError(
            f"There is no CUDA device {index}: the driver shows {count}. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    from skdist_kernels.cuda.cupy_gpu import CupyGpu

    return CupyGpu(sys.modules["cupy"], index)


def _probe(index: int) -> Gpu | str:
    """Return a GPU that has compiled and run a kernel, or a message on what stands in the way."""
    try:
        gpu = _open(index)
        gpu.self_test()
    except _UnusableError as error:
        return str(error)
    except Exception as error:  # CuPy's errors have no common base.
        return (
            f"CUDA device {index} does not work ({type(error).__name__}: {error}). Check that the "
            "driver is as new as CuPy's CUDA version and that CuPy's [ctk] extra is installed. "
            "In a forked process, use the 'spawn' start method."
        )
    return gpu


def find_gpu(index: int = 0) -> Gpu | str:
    """Return a GPU, or a message with the reason why it cannot be used and the remedy."""
    if _is_forked:
        return (
            "This process was forked from one that had used CUDA, which does not survive a fork. "
            "Use the 'spawn' or 'forkserver' start method."
        )
    with _lock:
        if index not in _found:
            _found[index] = _probe(index)
        return _found[index]


def require_gpu(index: int) -> Gpu:
    """Return a GPU, or raise RuntimeError with the reason why it cannot be used."""
    found = find_gpu(index)
    if isinstance(found, str):
        raise RuntimeError(f"No GPU can be used. {found} Or pass device='cpu' with host arrays.")
    return found


def gpu_index(value: object) -> int | None:
    """Return the index of the GPU that holds an array, or None for anything else."""
    if value is None or isinstance(value, np.ndarray):
        return None
    if hasattr(type(value), "__dlpack_device__"):
        device_type, index = value.__dlpack_device__()  # type: ignore[attr-defined]
        return index if device_type in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED) else None

    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    # This older protocol names no device, so the driver is asked where the address lies.
    address, _ = interface["data"]
    return require_gpu(0).index_of(address)


def as_cupy(value: object) -> DeviceArray:
    """View any library's GPU array as CuPy's, in stream order. Other values pass unchanged."""
    index = gpu_index(value)
    if index is None:
        return value
    gpu = require_gpu(index)
    with gpu.selected():
        if gpu.holds(value):
            return value
        if hasattr(value, "__dlpack__"):
            return gpu.xp.from_dlpack(value)
        return gpu.xp.asarray(value)


def gpu_of(arrays: Mapping[str, object]) -> Gpu | None:
    """Return the GPU that holds any of the named arrays, and raise if there are several."""
    name_on_gpu = {}
    for name, array in arrays.items():
        index = gpu_index(array)
        if index is not None:
            name_on_gpu[index] = name
    if not name_on_gpu:
        return None
    if len(name_on_gpu) > 1:
        names = " and ".join(name_on_gpu.values())
        raise ValueError(f"{names} are on different GPUs. Move them to one.")
    (index,) = name_on_gpu
    return require_gpu(index)


def describe_gpu() -> str:
    """Return the name of the first GPU, or the reason why there is none, for ``show_versions``."""
    found = find_gpu()
    return f"none. {found}" if isinstance(found, str) else found.name


def device_context(array: Array) -> AbstractContextManager[object]:
    """Return a context that selects an array's GPU, if any. CuPy can work on it only there."""
    return nullcontext() if isinstance(array, np.ndarray) else array.device


def on_host(array: Array) -> np.ndarray:
    """Return a NumPy array as it is, and a copy of a CuPy array."""
    return array if isinstance(array, np.ndarray) else array.get()


def gpu_holding(array: Array) -> Gpu | None:
    """Return the GPU of a CuPy array, or None for a NumPy array or number."""
    if isinstance(array, np.ndarray | np.generic):
        return None
    return gpu_of({"the array": array})


def few_on_host(array: Array) -> np.ndarray:
    """Do as ``on_host`` does for a few numbers, with a wait that lets Ctrl-C through."""
    gpu = gpu_holding(array)
    if gpu is None:
        return array
    with gpu.selected():
        wait_for_copy = gpu.download(array.reshape(-1))
        return wait_for_copy().reshape(array.shape).copy()


def moved_to(gpu: Gpu | None, array: Array) -> Array:
    """Return an array on that GPU, or on the host for None. It is copied only if need be."""
    if gpu is None:
        return on_host(array)
    if gpu.holds(array):
        return array
    with gpu.selected():
        return gpu.upload(array)


def in_float64(array: Array) -> Array:
    """Return an array as contiguous float64, on its own device.

    NumPy's functions then give the same values on either device. On float32 they would not, since
    CuPy flushes its subnormal numbers.
    """
    gpu = gpu_holding(array)
    if gpu is None:
        return np.ascontiguousarray(array, np.float64)
    with gpu.selected():
        return gpu.astype(gpu.xp.ascontiguousarray(array), np.dtype(np.float64))


def array_module(array: Array) -> ModuleType:
    """Return NumPy or CuPy, whichever makes new arrays on the device of this one."""
    gpu = gpu_holding(array)
    return np if gpu is None else gpu.xp
