"""Copies, and allocation that fails at once if the machine has too little memory."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from skdist._utils.options import MIB, is_instance

MATRIX_ADVICE = (
    "Pass a np.memmap as out=, reduce it piece by piece with pairwise_distances_chunked, "
    "or keep only the nearest with kneighbors."
)
GRAPH_ADVICE = (
    "Use a smaller radius or fewer neighbours in kneighbors, pass fewer queries at a time, or "
    "reduce the distances piece by piece with pairwise_distances_chunked."
)
_IN_MEMORY = ("__array_interface__", "__cuda_array_interface__", "__dlpack_device__")
_READ_OTHERWISE = (
    ("dask.array", "Array"),
    ("pandas", "Series", "Index"),
    ("scipy.sparse", "sparray", "spmatrix"),
)
_CGROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _cgroup_limit_files() -> Iterator[Path]:
    """Slurm and systemd set the limit on a job's own group, or on any of those above it."""
    groups = ["/"]
    with contextlib.suppress(OSError):
        memberships = (line.split(":", 2) for line in _MEMBERSHIPS.read_text().splitlines())
        groups += [path for _, kinds, path in memberships if {"", "memory"} & {*kinds.split(",")}]
    for group in map(Path, (path.lstrip("/") for path in groups)):
        for folder in (group, *group.parents):
            yield _CGROUPS / folder / "memory.max"
            yield _CGROUPS / "memory" / folder / "memory.limit_in_bytes"


@cache
def machine_memory() -> float:
    """Bytes of memory. Windows gives no figure here, but there an allocation fails at once."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if sys.platform == "linux":  # Only there is `ulimit -v` enforced.
        import resource

        limits += [each for each in resource.getrlimit(resource.RLIMIT_AS) if each > 0]
    for path in _cgroup_limit_files():
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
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


def grow(array: np.ndarray, size: int, what: str, advice: str) -> None:
    """Lengthen a 1D array in place, with no second copy. Nothing may view it."""
    try:
        array.resize(size, refcheck=False)
    except MemoryError:
        raise _too_large(size * array.itemsize, what, advice) from None


def is_stored(value: Any) -> bool:
    """Whether it has a shape, a dtype and slicing, but no memory that NumPy could view."""
    kind = type(value)
    if not hasattr(kind, "__getitem__") or any(hasattr(kind, each) for each in _IN_MEMORY):
        return False
    if not (isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape")):
        return False
    return not any(is_instance(value, *each) for each in _READ_OTHERWISE)


def snapshot(value: Any) -> Any:
    """A copy that the caller's later changes cannot reach, unless ``value`` is not plain data."""
    if isinstance(value, np.memmap) and value.mode == "r":
        return value
    if is_stored(value):  # A copy of the handle would still see the file change.
        return np.asanyarray(value[...]).copy()
    is_data = hasattr(value, "shape") or isinstance(value, list | tuple | dict | set)
    return copy.deepcopy(value) if is_data else value
