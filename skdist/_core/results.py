"""The arrays that hold a result: checking ``out``, allocating, warning of NaN, making a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from skdist._inputs.aliasing import overwrites_mapped_file
from skdist._inputs.convert import as_operand
from skdist._inputs.devices import device_context, gpu_index
from skdist._inputs.tables import arrays_of, is_table
from skdist._metrics.spec import MetricSpec
from skdist._utils.memory import MATRIX_ADVICE, allocate
from skdist._utils.options import FLOAT32, FLOAT64, sklearn_setting
from skdist._utils.reporting import warn

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from skdist._inputs.types import Array, DeviceArray, SparseMatrix
    from skdist_kernels.cuda.gpu import Gpu

_MAX_OVERLAP_WORK = 10_000
"""NumPy's exact test for shared memory can take exponential time, so it gets this many steps."""
_MAX_ROWS_NAMED = 5
"""The warning about NaN lists at most this many rows."""
_GIB = 2**30


def dtype_of_out(out: object, asked: np.dtype | None) -> np.dtype | None:
    """Return the dtype that the arguments ``out`` and ``dtype`` ask for between them."""
    if out is None:
        return asked
    dtype = getattr(out, "dtype", None)
    if not isinstance(dtype, np.dtype):
        raise TypeError(f"out must be an array, got {type(out).__name__}.")
    if dtype not in (FLOAT32, FLOAT64):
        raise ValueError(f"out must have dtype float32 or float64, got {dtype}.")
    if asked is not None and asked != dtype:
        raise ValueError(f"out has dtype {dtype}, but dtype={asked} was asked for.")
    return dtype


def _overlap_on_host(out: np.ndarray, array: np.ndarray) -> bool:
    """Return whether writing to ``out`` changes an array, or whether that is too hard to tell."""
    if overwrites_mapped_file(out, array):
        return True
    try:
        return np.shares_memory(out, array, max_work=_MAX_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _host_arrays_in(data: Any) -> Iterator[np.ndarray]:
    """Yield the host arrays that hold the values of dense, sparse or tabular data."""
    if isinstance(data, np.ndarray):
        yield data
    elif hasattr(data, "indptr"):
        yield data.data
    elif is_table(data):
        yield from arrays_of(data)


def _byte_range(array: DeviceArray) -> range:
    """Return the addresses from the lowest byte of an array to its highest."""
    start = array.data.ptr
    stop = array.data.ptr + array.itemsize
    for size, stride in zip(array.shape, array.strides):
        if stride < 0:
            start += (size - 1) * stride
        else:
            stop += (size - 1) * stride
    return range(start, stop)


def _overlap_on_gpu(a: DeviceArray, b: DeviceArray) -> bool:
    """Return whether the address ranges of two arrays meet.

    CuPy's own test misses two views of one buffer that another library has handed over.
    """
    if a.size == 0 or b.size == 0:
        return False
    first = _byte_range(a)
    second = _byte_range(b)
    return first.start < second.stop and second.start < first.stop


def _overlaps_an_input(gpu: Gpu | None, out: Array, inputs: tuple[object, ...]) -> bool:
    if gpu is not None:
        return any(_overlap_on_gpu(out, data) for data in inputs if gpu.holds(data))
    return any(_overlap_on_host(out, array) for data in inputs for array in _host_arrays_in(data))


def _check_host_out(out: object) -> None:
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


def check_out(gpu: Gpu | None, out: Array, shape: tuple[int, ...], *inputs: object) -> Array:
    """Return ``out`` if it can take a result that belongs on ``gpu``, or on the host for None."""
    if gpu is None:
        _check_host_out(out)
    elif not gpu.holds(out):
        raise TypeError(f"out must be an array on the inputs' GPU, got {type(out).__name__}.")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}.")
    is_aligned = getattr(out.flags, "aligned", True)  # CuPy's arrays have no such flag.
    if not (out.flags.c_contiguous and is_aligned):
        raise ValueError("out must be C-contiguous and aligned, as np.empty makes it.")
    if _overlaps_an_input(gpu, out, inputs):
        raise ValueError("out shares memory with an input, which it would overwrite.")
    return out


def allocate_on(
    gpu: Gpu | None, shape: tuple[int, ...], dtype: DTypeLike, advice: str = MATRIX_ADVICE
) -> Array:
    """Allocate a result on ``gpu``, or on the host for None. ``advice`` ends a MemoryError."""
    dtype = np.dtype(dtype)
    if gpu is None:
        return allocate(shape, dtype, advice)
    try:
        with gpu.selected():
            return gpu.xp.empty(shape, dtype)
    except gpu.out_of_memory:
        gibibytes = math.prod(shape) * dtype.itemsize / _GIB
        raise MemoryError(
            f"A result of shape {shape} needs {gibibytes:,.1f} GiB, more than the GPU has free. "
            f"Pass host arrays with device='cuda', so that it streams to the host. {advice}"
        ) from None


def map_arrays(function: Callable[[Any], Any], result: Any) -> Any:
    """Apply a function to a result that is one array, or to each array of a tuple."""
    if isinstance(result, tuple):
        return tuple(function(array) for array in result)
    return function(result)


def zero_diagonal(rows: Array, first_row: int = 0) -> None:
    """Zero the diagonal in some contiguous rows of a square matrix, or of each in a batch."""
    if isinstance(rows, np.ndarray):
        rows = np.asarray(rows)  # An np.matrix, given as out, could not be flattened.
    n_columns = rows.shape[-1]
    with device_context(rows):
        flat = rows.reshape(*rows.shape[:-2], -1)
        flat[..., first_row :: n_columns + 1] = 0


def _first_rows_with_nan(distances: Array) -> list[int]:
    """Return the indices along the first axis of the first few rows that hold NaN."""
    operand = as_operand(distances.reshape(len(distances), -1), "", batched=False)
    lowest, _ = operand.min_max()
    if not math.isnan(lowest):
        return []
    found: list[int] = []
    for items, rows in operand.blocks():
        has_nan = np.isnan(operand.read(items, rows)[0]).any(axis=1)
        found += (rows.start + np.flatnonzero(has_nan)).tolist()
        if len(found) >= _MAX_ROWS_NAMED:
            break
    return found[:_MAX_ROWS_NAMED]


def nan_warning(
    spec: MetricSpec, may_hold_nan: bool, distances: Array, first_row: int
) -> str | None:
    """Return the text of the warning for distances that hold NaN, or None if they hold none.

    ``distances`` has a row for each query from ``first_row`` on. ``may_hold_nan`` says whether NaN
    or infinity in the input was let through.
    """
    if not (may_hold_nan or spec.nan_cause):
        return None
    # This setting is the way to ask for a call that never waits for its GPU.
    if gpu_index(distances) is not None and sklearn_setting("assume_finite", False):
        return None
    rows = _first_rows_with_nan(distances)
    if not rows:
        return None
    causes = []
    if spec.nan_cause:
        causes.append(spec.nan_cause)
    if may_hold_nan and not spec.allows_nan:
        causes.append("the input holds NaN or infinity")
    return (
        f"The {spec.name} distances hold NaN, because {' or '.join(causes)}. "
        f"The first rows with NaN are {[first_row + row for row in rows]}."
    )


def warn_of_nan(spec: MetricSpec, may_hold_nan: bool, distances: Array, first_row: int = 0) -> None:
    """Give the warning of ``nan_warning``, if there is one."""
    message = nan_warning(spec, may_hold_nan, distances, first_row)
    if message is not None:
        warn(message, RuntimeWarning)


def graph_index_dtype(n_entries: int, shape: tuple[int, int]) -> type:
    """Choose 32 bits where they suffice, as SciPy does, since several estimators demand it."""
    return np.int32 if max(n_entries, *shape) <= np.iinfo(np.int32).max else np.int64


def as_graph(
    values: np.ndarray, indices: np.ndarray, starts: np.ndarray, n_columns: int
) -> SparseMatrix:
    """Return a CSR graph that keeps the order of its entries, and its zeros.

    scikit-learn's setting ``sparse_interface`` decides whether it is a sparse array or matrix.
    """
    from scipy import sparse

    shape = (len(starts) - 1, n_columns)
    index_dtype = graph_index_dtype(len(values), shape)
    indices = indices.astype(index_dtype, copy=False)
    starts = starts.astype(index_dtype, copy=False)
    wants_array = sklearn_setting("sparse_interface", None) == "sparray"
    container = sparse.csr_array if wants_array else sparse.csr_matrix
    return container((values, indices, starts), shape=shape)
