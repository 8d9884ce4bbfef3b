"""Room for results: allocated if the machine has it, or given by the caller."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from skdist._options import FLOAT32, FLOAT64, MIB, sklearn_setting
from skdist._tables import TableOperand, is_table

MATRIX_WAYS_OUT = (
    "Pass a np.memmap as out=, reduce it piece by piece with pairwise_distances_chunked, "
    "or keep only the nearest with kneighbors."
)
GRAPH_WAYS_OUT = (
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


def _too_large(n_bytes: float, what: str, ways_out: str) -> MemoryError:
    return MemoryError(
        f"{what} needs {n_bytes / 2**30:,.1f} GiB, more than this machine can give. {ways_out}"
    )


def _fits(n_bytes: float) -> bool:
    """Linux grants more memory than it has, and kills the process that then uses it."""
    return n_bytes <= 64 * MIB or n_bytes <= machine_memory()


def check_fits(n_bytes: float, what: str, ways_out: str) -> None:
    if not _fits(n_bytes):
        raise _too_large(n_bytes, what, ways_out)


def allocate(shape: tuple[int, ...], dtype: Any, ways_out: str = MATRIX_WAYS_OUT) -> np.ndarray:
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        if _fits(n_bytes):
            return np.empty(shape, dtype)
    except MemoryError:
        pass
    raise _too_large(n_bytes, f"A result of shape {shape}", ways_out)


def dtype_of_out(out: Any, asked: np.dtype | None) -> np.dtype | None:
    """The dtype that ``out`` and ``dtype`` ask for between them."""
    if out is None:
        return asked
    if not isinstance(getattr(out, "dtype", None), np.dtype):
        raise TypeError(f"out must be an array, got {type(out).__name__}.")
    if out.dtype not in (FLOAT32, FLOAT64):
        raise ValueError(f"out must have dtype float32 or float64, got {out.dtype}.")
    if asked is not None and asked != out.dtype:
        raise ValueError(f"out has dtype {out.dtype}, but dtype={asked} was asked for.")
    return out.dtype


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _arrays_in(data: Any) -> Iterator[np.ndarray]:
    """The host arrays that hold the values of dense, sparse or tabular data."""
    if isinstance(data, np.ndarray):
        yield data
    elif hasattr(data, "indptr"):
        yield data.data
    elif is_table(data):
        yield from (column["values"] for column in TableOperand(data, "").table)


def overlap_error() -> ValueError:
    return ValueError("out shares memory with an input, which it would overwrite.")


def check_out_layout(out: Any, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}.")
    if not (out.flags.c_contiguous and getattr(out.flags, "aligned", True)):
        raise ValueError("out must be C-contiguous and aligned, as np.empty makes it.")


def check_out(out: Any, shape: tuple[int, ...], inputs: list[Any]) -> np.ndarray:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, got {type(out).__name__}.")
    if hasattr(out, "mask"):
        raise TypeError("out must not be a masked array, whose mask would hide the result.")
    check_out_layout(out, shape)
    if not out.flags.writeable:
        raise ValueError("out is read-only; it must be writeable.")
    if any(_overlap(out, array) for data in inputs for array in _arrays_in(data)):
        raise overlap_error()
    return out


def beside(result: Any) -> contextlib.AbstractContextManager[Any]:
    """CuPy works on an array only while the array's card is the current one."""
    return contextlib.nullcontext() if isinstance(result, np.ndarray) else result.device


def on_host(result: Any) -> np.ndarray:
    return result if isinstance(result, np.ndarray) else result.get()


def graph_index_dtype(n_entries: int, shape: tuple[int, int]) -> type:
    """32 bits where they suffice, as SciPy would choose, since several estimators demand it."""
    return np.int32 if max(n_entries, *shape) <= np.iinfo(np.int32).max else np.int64


def as_graph(values: Any, indices: Any, starts: Any, n_columns: int) -> Any:
    """A CSR graph that keeps its order and its zeros."""
    from scipy import sparse

    shape = (len(starts) - 1, n_columns)
    index = graph_index_dtype(len(values), shape)
    wants_array = sklearn_setting("sparse_interface", None) == "sparray"
    container = sparse.csr_array if wants_array else sparse.csr_matrix
    parts = (values, indices.astype(index, copy=False), starts.astype(index, copy=False))
    return container(parts, shape=shape)
