"""Room for results: allocated if the machine has it, or given by the caller."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from skdist._inputs.tables import TableOperand, is_table
from skdist._utils.options import FLOAT32, FLOAT64, sklearn_setting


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
