"""Whatever a user passes becomes an operand, or gets an error that names the cause."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from skdist._inputs.arrays import (
    as_array,
    as_real,
    as_written,
    is_frame,
    is_real,
    stacked_rows,
    unreadable,
)
from skdist._inputs.columns import (
    as_series,
    cells_of,
    is_nested,
    rows_of,
)
from skdist._inputs.dask_array import DaskOperand, check_dask_array, is_dask
from skdist._inputs.devices import as_cupy, gpu_index
from skdist._inputs.frames import (
    frame_operand,
    object_frame_operand,
    table_operand,
)
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.labels import check_column_order
from skdist._inputs.mixed import (
    FrameOperand,
    MaskedIntegerOperand,
    has_large_integers,
    indexable_data,
)
from skdist._inputs.operand import BFloat16Operand, DenseOperand, ObjectOperand, Operand
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.stored import StoredOperand, loaded_if_small
from skdist._inputs.tables import (
    NUMBER,
    TableOperand,
    is_missing,
    is_table,
    kind_of,
    table_of_array,
)
from skdist._utils.compare import widened
from skdist._utils.memory import is_stored
from skdist._utils.options import BFLOAT16_BITS, is_instance, sklearn_setting


def as_numbers(value: Any, name: str) -> Any:
    """Real numbers of any shape, with NaN for masked ones."""
    if gpu_index(value) is not None:
        return as_real(as_cupy(value), name)
    array = as_real(widened(as_array(value, name)), name)
    return np.where(array.mask, np.nan, array.data) if hasattr(array, "mask") else array


def _check_axes(shape: tuple[int, ...], name: str, batched: bool) -> None:
    if len(shape) == 2 or (batched and len(shape) > 2):
        return
    wanted = "(..., n_rows, n_features)" if batched else "(n_rows, n_features)"
    advice = (
        "Only cdist, pdist, paired_distances, kneighbors, pairwise_reduce and pairwise_histogram "
        "take batches."
    )
    if len(shape) < 2:
        advice = (
            f"Reshape your data with np.asarray({name}).reshape(-1, 1) if it is one feature, "
            "or with .reshape(1, -1) if it is one row."
        )
    raise ValueError(
        f"{name} must be a 2D array of shape {wanted}, got a {len(shape)}D one of shape {shape}. "
        + advice
    )


def _as_frame(frame: Any, name: str, any_rows: bool, tables: bool) -> Operand:
    if not any_rows:
        return table_operand(frame, name) if tables else frame_operand(frame, name)
    with contextlib.suppress(TypeError, ValueError):  # Some column is not numeric.
        return frame_operand(frame, name, keeps_sparse=False)
    return object_frame_operand(frame, name)


def _as_any_rows(value: Any, name: str, batched: bool) -> Operand:
    """Convert input for a Python function, which may compare anything."""
    try:
        array = as_written(value, name)
    except ValueError:
        array = np.fromiter(value, object)
    if array.ndim == 1 and not (batched and is_real(array.dtype)):
        return ObjectOperand(array, name)
    _check_axes(array.shape, name, batched)
    operand = DenseOperand(array, name)
    if isinstance(value, list | tuple) and not isinstance(value[0], list | tuple | np.ndarray):
        operand.row_type = type(value[0]).__name__
    return operand


def _as_matrix(value: Any, name: str, array: np.ndarray) -> np.ndarray:
    """The ``array`` that NumPy made of ``value``, with its cells stacked if those are rows."""
    rows = stacked_rows(array, name)
    if rows is not None:
        return rows
    if array.ndim == 1 and array.dtype.kind in "OSU":
        cells = (
            cell for cell in array.tolist() if not is_missing(cell) and kind_of(cell) != NUMBER
        )
        if (cell := next(cells, None)) is not None:
            raise unreadable(value, name, cell)
    return array


def _unwrapped(value: Any, name: str, any_rows: bool) -> Any:
    """The matrix in a series of rows, or the values of a small stored array, or else ``value``."""
    series = as_series(value)
    if series is None:
        return loaded_if_small(value, name) if is_stored(value) else value
    if not any_rows:
        rows = rows_of(series, name)
        return value if rows is None else rows
    if not is_nested(series):  # Its cells may be objects that only look like rows.
        return value
    with contextlib.suppress(TypeError, ValueError):
        return rows_of(series, name)
    return cells_of(series)


def _as_sparse(matrix: Any, name: str) -> Operand:
    _check_axes(matrix.shape, name, batched=len(matrix.shape) > 2)
    if len(matrix.shape) > 2:
        raise ValueError(f"{name} is sparse, so it must be 2D, got shape {matrix.shape}.")
    as_real(np.empty(0, matrix.dtype), name)
    return SparseOperand(matrix, name)


def _as_table(value: Any, name: str, batched: bool) -> Operand:
    """Convert to a table, unless it is an array of numbers."""
    if is_table(value):
        return TableOperand(value, name)
    array = _as_matrix(value, name, as_written(value, name))
    if array.dtype.kind in "OSUTMm" and array.ndim == 2 and array.shape[1]:
        return table_of_array(array, name)
    return as_operand(array, name, batched=batched)


def _as_dask(value: Any, name: str, batched: bool, any_rows: bool, tables: bool) -> Operand:
    check_dask_array(value, name)
    if tables and not is_real(value.dtype):
        # Each block would decide for itself what kind of column it holds.
        raise ValueError(
            f"{name} is a Dask array, so it must hold real numbers, got dtype {value.dtype}. Give "
            "categories as numeric codes, and list their columns in categorical."
        )
    if not any_rows:
        as_real(np.empty(0, value.dtype), name)
    if not (any_rows and value.ndim == 1 and not (batched and is_real(value.dtype))):
        _check_axes(value.shape, name, batched)
    return DaskOperand(value, name)


def as_operand(
    value: Any, name: str, *, batched: bool, any_rows: bool = False, tables: bool = False
) -> Operand:
    if type(value) is np.ndarray and value.ndim == 2 and value.dtype.kind in "biuf":
        return DenseOperand(value, name)  # The usual case, which every test below would pass.
    if isinstance(value, Operand):
        return value
    if is_dask(value):
        return _as_dask(value, name, batched, any_rows, tables)
    if is_instance(value, "scipy.sparse", "sparray", "spmatrix"):
        return _as_sparse(value, name)
    if isinstance(value, np.ndarray) and value.dtype == BFLOAT16_BITS:
        _check_axes(value.shape, name, batched)
        return BFloat16Operand(value, name)
    if gpu_index(value) is not None:
        array = as_cupy(value)
        _check_axes(array.shape, name, batched)
        return GpuOperand(as_real(array, name), name)
    if is_frame(value):
        return _as_frame(value, name, any_rows, tables)
    value = _unwrapped(value, name, any_rows)
    if is_stored(value):
        _check_axes(value.shape, name, batched)
        return StoredOperand(value, name)
    if tables:
        return _as_table(value, name, batched)
    if is_table(value):
        return FrameOperand(value, name)
    if any_rows:
        return _as_any_rows(value, name, batched)
    array = as_real(_as_matrix(value, name, as_array(value, name)), name)
    _check_axes(array.shape, name, batched)
    if hasattr(array, "mask") and has_large_integers(array):
        return MaskedIntegerOperand(array, name)
    return DenseOperand(array, name)


def as_alike(operands: list[Operand]) -> list[Operand]:
    """If one operand holds sequences of several lengths, treat the other's rows as objects too."""
    firsts = (first for each in operands if type(each) is ObjectOperand for first in each.data[:1])
    if not any(isinstance(first, list | tuple | np.ndarray) for first in firsts):
        return operands
    return [
        ObjectOperand(np.fromiter(indexable_data(each).copy(), object), each.name)
        if type(each) in (DenseOperand, FrameOperand, StoredOperand) and not each.batch
        else each
        for each in operands
    ]


def check_compatible(x: Operand, y: Operand) -> None:
    if x.n_features != y.n_features:
        raise ValueError(
            f"Incompatible dimension: {x.name} has {x.n_features} features and {y.name} has "
            f"{y.n_features}. They must have the same number of columns."
        )
    check_column_order(x, y)


def broadcast_batch(x: Operand, y: Operand) -> tuple[int, ...]:
    try:
        return x.batch if x.batch == y.batch else np.broadcast_shapes(x.batch, y.batch)
    except ValueError:
        raise ValueError(
            f"The batch axes do not broadcast: {x.name} has shape {x.shape} and {y.name} has "
            f"shape {y.shape}."
        ) from None


def check_not_empty(operand: Operand) -> None:
    for count, what in ((operand.n_rows, "sample"), (operand.n_features, "feature")):
        if count == 0:
            raise ValueError(
                f"{operand.name} is empty. Found array with 0 {what}(s) (shape={operand.shape}) "
                "while a minimum of 1 is required."
            )


def check_finite(operand: Operand, dtype: np.dtype, allow_nan: bool, n_jobs: int | None) -> None:
    if operand.dtype.kind in "biu" or not is_real(operand.dtype):
        return
    if sklearn_setting("assume_finite", False):
        return
    low, high = operand.min_max(n_jobs, skip_nan=allow_nan)
    if math.isnan(high):
        raise ValueError(
            f"Input {operand.name} contains NaN. Impute or drop the missing values, or use "
            "metric='nan_euclidean' or metric='gower'."
        )
    if max(-low, high) > np.finfo(dtype).max:
        raise ValueError(
            f"Input {operand.name} contains infinity or a value too large for {dtype}."
        )
