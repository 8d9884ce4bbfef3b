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
from typing import TYPE_CHECKING, Any

import numpy as np

from skdist._utils.options import MIB, is_instance

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

MATRIX_ADVICE = (
    "Pass a np.memmap as out=, reduce it piece by piece with pairwise_distances_chunked, "
    "or keep only the nearest with kneighbors."
)
GRAPH_ADVICE = (
    "Use a smaller radius or fewer neighbours in kneighbors, pass fewer queries at a time, or "
    "reduce the distances piece by piece with pairwise_distances_chunked."
)

_UNCHECKED_BYTES = 64 * MIB
"""An array up to this size is taken to fit, so that a small call reads none of the files below."""
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")

_MEMORY_PROTOCOLS = ("__array_interface__", "__cuda_array_interface__", "__dlpack_device__")
"""An object with one of these attributes has its values in memory."""
_CLASSES_WITH_OWN_READERS = {
    "dask.array": ("Array",),
    "pandas": ("Series", "Index"),
    "scipy.sparse": ("sparray", "spmatrix"),
}
"""The classes, by module, that look like stored arrays but are read in ways of their own."""


def _memory_cgroups() -> Iterator[Path]:
    """Yield the control groups that may limit this process's memory, relative to the root one."""
    yield Path()
    try:
        memberships = _MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        # Version 2 of control groups has a single line, which names no controller.
        if not controllers or "memory" in controllers.split(","):
            yield Path(path.lstrip("/"))


def _cgroup_limit_files() -> Iterator[Path]:
    """Yield the files that may hold a limit on this process's memory.

    Slurm and systemd set the limit on a job's own group, or on any of those above it.
    """
    for group in _memory_cgroups():
        for folder in (group, *group.parents):
            yield _CGROUPS / folder / "memory.max"  # Version 2
            yield _CGROUPS / "memory" / folder / "memory.limit_in_bytes"  # Version 1


@cache
def machine_memory() -> float:
    """Return the most bytes of memory that this process can get.

    On Windows the result is infinite, but there an allocation that is too large fails at once.
    """
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if sys.platform == "linux":  # Only there is `ulimit -v` enforced.
        import resource

        limits += [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit > 0]
    for path in _cgroup_limit_files():
        # Most of the files do not exist, and one without a limit holds the word "max".
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _too_large(n_bytes: float, what: str, advice: str) -> MemoryError:
    return MemoryError(
        f"{what} needs {n_bytes / 2**30:,.1f} GiB, more than this machine can give. {advice}"
    )


def _fits(n_bytes: float) -> bool:
    """Say whether an array can fit. Linux would grant more, and kill the process that uses it."""
    return n_bytes <= _UNCHECKED_BYTES or n_bytes <= machine_memory()


def check_fits(n_bytes: float, what: str, advice: str) -> None:
    """Raise a MemoryError that names ``what`` and gives ``advice``, unless so many bytes fit."""
    if not _fits(n_bytes):
        raise _too_large(n_bytes, what, advice)


def allocate(shape: tuple[int, ...], dtype: DTypeLike, advice: str = MATRIX_ADVICE) -> np.ndarray:
    """Return an empty array, or raise a MemoryError that gives its size and ``advice``."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        if _fits(n_bytes):
            return np.empty(shape, dtype)
    except MemoryError:
        pass
    raise _too_large(n_bytes, f"A result of shape {shape}", advice)


def grow(array: np.ndarray, size: int, what: str, advice: str) -> None:
    """Lengthen a 1D array in place, with no second copy. No view of it may exist."""
    try:
        array.resize(size, refcheck=False)
    except MemoryError:
        raise _too_large(size * array.itemsize, what, advice) from None


def is_stored(value: object) -> bool:
    """Say whether a value is a stored array, such as an h5py dataset or a zarr array.

    Those have a shape, a dtype and slicing, but no memory that NumPy could view.
    """
    kind = type(value)
    if not hasattr(kind, "__getitem__") or any(hasattr(kind, name) for name in _MEMORY_PROTOCOLS):
        return False
    if not (isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape")):
        return False
    others = _CLASSES_WITH_OWN_READERS.items()
    return not any(is_instance(value, module, *names) for module, names in others)


def snapshot(value: Any) -> Any:
    """Return a copy of plain data, which the caller's later changes cannot reach.

    A read-only memory map, and any object that is not data, are returned as they are.
    """
    if isinstance(value, np.memmap) and value.mode == "r":
        return value
    if is_stored(value):  # A copy of the handle would still see the file change.
        return np.asanyarray(value[...]).copy()
    is_data = hasattr(value, "shape") or isinstance(value, list | tuple | dict | set)
    return copy.deepcopy(value) if is_data else value
