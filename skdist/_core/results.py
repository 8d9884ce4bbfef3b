"""Where a result goes, and what is said of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from skdist._inputs.convert import as_operand
from skdist._inputs.devices import device_context, gpu_index
from skdist._metrics.spec import MetricSpec
from skdist._utils.memory import MATRIX_ADVICE, allocate
from skdist._utils.reporting import warn

if TYPE_CHECKING:
    from skdist_kernels.cuda.gpu import Gpu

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


def _byte_range(array: Any) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    start = array.data.ptr + sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _overlap_on_gpu(a: Any, b: Any) -> bool:
    """CuPy's own test misses two views of one buffer that another library has handed over."""
    starts, stops = zip(_byte_range(a), _byte_range(b))
    return bool(a.size and b.size) and max(starts) < min(stops)


def _check_host_out(out: Any) -> None:
    if gpu_index(out) is not None:
        raise TypeError(
            "out is on a GPU, but the inputs are on the host. Move one of them to that GPU, or "
            "pass a NumPy array as out."
        )
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, got {type(out).__name__}.")
    if hasattr(out, "mask"):
        raise TypeError("out must not be a masked array, whose mask would hide the result.")
    if not out.flags.writeable:
        raise ValueError("out is read-only; it must be writeable.")


def check_out(gpu: Gpu | None, out: Any, shape: tuple[int, ...], *inputs: Any) -> Any:
    """Return ``out`` if it can take a result that belongs on ``gpu``, or else on the host."""
    if gpu is None:
        _check_host_out(out)
        overlaps = (_overlap(out, array) for data in inputs for array in _arrays_in(data))
    elif gpu.holds(out):
        overlaps = (_overlap_on_gpu(out, data) for data in inputs if gpu.holds(data))
    else:
        raise TypeError(f"out must be an array on the inputs' GPU, got {type(out).__name__}.")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}.")
    if not (out.flags.c_contiguous and getattr(out.flags, "aligned", True)):
        raise ValueError("out must be C-contiguous and aligned, as np.empty makes it.")
    if any(overlaps):
        raise ValueError("out shares memory with an input, which it would overwrite.")
    return out


def allocate_on(
    gpu: Gpu | None, shape: tuple[int, ...], dtype: Any, advice: str = MATRIX_ADVICE
) -> Any:
    """Allocate a result on ``gpu``, or on the host if that is None."""
    if gpu is None:
        return allocate(shape, dtype, advice)
    try:
        with gpu.selected():
            return gpu.xp.empty(shape, dtype)
    except gpu.out_of_memory:
        size = math.prod(shape) * np.dtype(dtype).itemsize / 2**30
        raise MemoryError(
            f"A result of shape {shape} needs {size:,.1f} GiB, more than the GPU has free. Pass "
            f"host arrays with device='cuda', so that it streams to the host. {advice}"
        ) from None


def map_arrays(function: Callable[[Any], Any], result: Any) -> Any:
    """Apply a function to a result that is one array, or to each array of a tuple."""
    return tuple(map(function, result)) if isinstance(result, tuple) else function(result)


def zero_diagonal(rows: Any, first_row: int = 0) -> None:
    """Set the diagonal in some contiguous rows of a square matrix, or of each in a batch."""
    # An np.matrix, given as out, would stay 2D.
    plain = np.asarray(rows) if isinstance(rows, np.ndarray) else rows
    with device_context(plain):
        plain.reshape(*plain.shape[:-2], -1)[..., first_row :: plain.shape[-1] + 1] = 0


def nan_warning(spec: MetricSpec, may_hold_nan: bool, distances: Any, first_row: int) -> str | None:
    """The warning for a result, with a row for each query, if it holds NaN."""
    if not (may_hold_nan or spec.nan_cause):
        return None
    found, rows = as_operand(distances.reshape(len(distances), -1), "", batched=False), []
    if not math.isnan(found.min_max()[0]):
        return None
    for items, chunk in found.blocks():
        rows += (np.isnan(found.read(items, chunk)[0]).any(1).nonzero()[0] + chunk.start).tolist()
        if len(rows) >= 5:
            break
    causes = [spec.nan_cause]
    if may_hold_nan and not spec.allows_nan:
        causes.append("the input holds NaN or infinity")
    return (
        f"The {spec.name} distances hold NaN, because {' or '.join(filter(None, causes))}. "
        f"The first rows with NaN are {[first_row + row for row in rows[:5]]}."
    )


def warn_of_nan(spec: MetricSpec, may_hold_nan: bool, distances: Any, first_row: int = 0) -> None:
    if message := nan_warning(spec, may_hold_nan, distances, first_row):
        warn(message, RuntimeWarning)


def graph_index_dtype(n_entries: int, shape: tuple[int, int]) -> type:
    """Choose 32 bits where they suffice, as SciPy does, since several estimators demand it."""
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
