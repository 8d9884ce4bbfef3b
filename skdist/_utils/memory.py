"""Copies, and allocation that fails at once if the machine has too little memory."""

from __future__ import annotations

import contextlib
import copy
import math
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from skdist._utils.options import MIB

MATRIX_ADVICE = (
    "Pass a np.memmap as out=, reduce it piece by piece with pairwise_distances_chunked, "
    "or keep only the nearest with kneighbors."
)
GRAPH_ADVICE = (
    "Use a smaller radius or fewer neighbours in kneighbors, pass fewer queries at a time, or "
    "reduce the distances piece by piece with pairwise_distances_chunked."
)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def machine_memory() -> float:
    """Bytes of memory. Windows gives no figure here, but there an allocation fails at once."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _too_large(n_bytes: float, what: str, advice: str) -> MemoryError:
    return MemoryError(
        f"{what} needs {n_bytes / 2**30:,.1f} GiB, more than this machine can give. {advice}"
    )


def _fits(n_bytes: float) -> bool:
    """Linux grants more memory than it has, and kills the process that then uses it."""
    return n_bytes <= 64 * MIB or n_bytes <= machine_memory()


def check_fits(n_bytes: float, what: str, advice: str) -> None:
    if not _fits(n_bytes):
        raise _too_large(n_bytes, what, advice)


def allocate(shape: tuple[int, ...], dtype: Any, advice: str = MATRIX_ADVICE) -> np.ndarray:
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        if _fits(n_bytes):
            return np.empty(shape, dtype)
    except MemoryError:
        pass
    raise _too_large(n_bytes, f"A result of shape {shape}", advice)


def snapshot(value: Any) -> Any:
    """A copy that the caller's later changes cannot reach, unless ``value`` is not plain data."""
    if isinstance(value, np.memmap) and value.mode == "r":
        return value
    is_data = hasattr(value, "shape") or isinstance(value, list | tuple | dict | set)
    return copy.deepcopy(value) if is_data else value
