"""Which GPU holds an array, and whether a GPU works. That is probed once."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from skdist_kernels.cuda.gpu import Gpu

_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13
_NO_DEVICE = 100  # cudaErrorNoDevice

_lock = threading.Lock()
_found: dict[int, Gpu | str] = {}
_was_started = _is_forked = False


class _UnusableError(Exception):
    """Its message gives the reason and the remedy."""


def _after_fork() -> None:
    global _lock, _is_forked
    # The GPUs stay referenced, as even freeing them would call the driver.
    _lock, _is_forked = threading.Lock(), _was_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _count_gpus() -> int:
    global _was_started  # noqa: PLW0603
    try:
        import cupy
    except ImportError as error:
        missing = getattr(error, "name", None) == "cupy"
        raise _UnusableError(
            ("CuPy is not installed." if missing else f"CuPy cannot be imported ({error}).")
            + " Install the one for your driver: pip install 'cupy-cuda13x[ctk]' or "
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
        if error.status == _NO_DEVICE:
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
    """A GPU that has compiled and run a kernel, or what stands in the way."""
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
    """The GPU, or the reason why it cannot be used and the remedy."""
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
    found = find_gpu(index)
    if isinstance(found, str):
        raise RuntimeError(f"No GPU can be used. {found} Or pass device='cpu' with host arrays.")
    return found


def gpu_index(value: Any) -> int | None:
    """The GPU that an array is on, or None for anything else."""
    if value is None or isinstance(value, np.ndarray):
        return None
    if hasattr(type(value), "__dlpack_device__"):
        kind, index = value.__dlpack_device__()
        return index if kind in (_DLPACK_CUDA, _DLPACK_MANAGED) else None
    interface = getattr(value, "__cuda_array_interface__", None)
    return None if interface is None else require_gpu(0).index_of(interface["data"][0])


def as_cupy(value: Any) -> Any:
    """View any library's GPU array as CuPy's, in stream order. Other values pass unchanged."""
    index = gpu_index(value)
    if index is None:
        return value
    gpu = require_gpu(index)
    with gpu.selected():
        if gpu.holds(value):
            return value
        return gpu.xp.from_dlpack(value) if hasattr(value, "__dlpack__") else gpu.xp.asarray(value)


def gpu_of(arrays: Mapping[str, Any]) -> Gpu | None:
    """The one GPU that holds any of the named arrays."""
    names = {gpu_index(array): name for name, array in arrays.items()}
    indices = [index for index in names if index is not None]
    if len(indices) > 1:
        raise ValueError(
            f"{' and '.join(names[index] for index in indices)} are on different GPUs. "
            "Move them to one."
        )
    return require_gpu(indices[0]) if indices else None


def describe_gpu() -> str:
    found = find_gpu()
    return f"none. {found}" if isinstance(found, str) else found.name


def device_context(result: Any) -> contextlib.AbstractContextManager[Any]:
    """CuPy works on an array only while the array's GPU is the current one."""
    return contextlib.nullcontext() if isinstance(result, np.ndarray) else result.device


def on_host(result: Any) -> np.ndarray:
    return result if isinstance(result, np.ndarray) else result.get()
