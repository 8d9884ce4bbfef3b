"""Conversion of whatever a user passes to an operand, and the checks of operands.

Any object may arrive here, so the first argument of each conversion is typed ``Any``.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from skdist._inputs.arrays import (
    as_array,
    as_real,
    as_written,
    check_real_dtype,
    is_frame,
    is_real,
    stacked_rows,
    unreadable,
)
from skdist._inputs.columns import Frame, WrappedSeries, as_series, cells_of, is_nested, rows_of
from skdist._inputs.dask_array import DaskOperand, check_dask_array, is_dask
from skdist._inputs.devices import as_cupy, gpu_index
from skdist._inputs.frames import frame_operand, object_frame_operand, table_operand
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
from skdist._inputs.stored import StoredOperand, is_read_by_block, load_whole
from skdist._inputs.tables import (
    CATEGORY,
    NUMBER,
    TableOperand,
    is_missing,
    is_table,
    kind_of,
    table_of_array,
)
from skdist._inputs.types import Array, DaskArray, SparseMatrix, StoredArray
from skdist._utils.compare import widened
from skdist._utils.memory import is_stored
from skdist._utils.options import BFLOAT16_BITS, is_instance, sklearn_setting

_TABLE_DTYPE_KINDS = "OSUTMm"
"""NumPy's kinds of dtype that only a table can hold: objects, text, times and durations."""


def as_numbers(value: Any, name: str) -> Array:
    """Convert to an array of real numbers of any shape, with NaN for masked ones."""
    if gpu_index(value) is not None:
        return as_real(as_cupy(value), name)
    array = as_real(widened(as_array(value, name)), name)
    if hasattr(array, "mask"):
        return np.where(array.mask, np.nan, array.data)
    return array


def _check_axes(shape: tuple[int, ...], name: str, batched: bool) -> None:
    """Raise unless the shape is that of a matrix, or of a batch of them where that is allowed."""
    if len(shape) == 2 or (batched and len(shape) > 2):
        return
    wanted = "(..., n_rows, n_features)" if batched else "(n_rows, n_features)"
    if len(shape) < 2:
        advice = (
            f"Reshape your data with np.asarray({name}).reshape(-1, 1) if it is one feature, "
            "or with .reshape(1, -1) if it is one row."
        )
    else:
        advice = (
            "Only cdist, pdist, paired_distances, kneighbors, pairwise_reduce and "
            "pairwise_histogram take batches."
        )
    raise ValueError(
        f"{name} must be a 2D array of shape {wanted}, got a {len(shape)}D one of shape {shape}. "
        + advice
    )


def _holds_one_object_per_row(array: np.ndarray | DaskArray, batched: bool) -> bool:
    """Return whether a Python function is to compare the elements of a 1D array themselves.

    SciPy's functions, which are those that take batches, refuse a 1D array of numbers.
    """
    return array.ndim == 1 and not (batched and is_real(array.dtype))


def _from_dask(value: DaskArray, name: str, batched: bool, any_rows: bool, tables: bool) -> Operand:
    check_dask_array(value, name)
    if tables and not is_real(value.dtype):
        # Each block would decide for itself what kind of column it holds.
        raise ValueError(
            f"{name} is a Dask array, so it must hold real numbers, got dtype {value.dtype}. Give "
            "categories as numeric codes, and list their columns in categorical."
        )
    if not any_rows:
        check_real_dtype(value.dtype, name)
    if not (any_rows and _holds_one_object_per_row(value, batched)):
        _check_axes(value.shape, name, batched)
    return DaskOperand(value, name)


def _from_sparse(matrix: SparseMatrix, name: str) -> Operand:
    if len(matrix.shape) > 2:
        raise ValueError(f"{name} is sparse, so it must be 2D, got shape {matrix.shape}.")
    _check_axes(matrix.shape, name, batched=False)
    check_real_dtype(matrix.dtype, name)
    return SparseOperand(matrix, name)


def _from_frame(frame: Frame, name: str, any_rows: bool, tables: bool) -> Operand:
    if any_rows:
        try:
            return frame_operand(frame, name, keeps_sparse=False)
        except (TypeError, ValueError):
            pass  # Some column is not numeric, which a Python function may well accept.
        return object_frame_operand(frame, name)
    if tables:
        return table_operand(frame, name)
    return frame_operand(frame, name)


def _from_stored(
    stored: StoredArray, name: str, batched: bool, any_rows: bool, tables: bool
) -> Operand:
    if is_read_by_block(stored):
        _check_axes(stored.shape, name, batched)
        return StoredOperand(stored, name)
    operand = _from_host_values(load_whole(stored, name), name, batched, any_rows, tables)
    operand.stored_array = stored
    return operand


def _unnested(series: WrappedSeries, name: str, any_rows: bool) -> np.ndarray | None:
    """Return the rows that the cells of a series hold, or None if it is to be read as it is."""
    if not any_rows:
        return rows_of(series, name)
    if not is_nested(series):  # Its cells may be objects that only look like rows.
        return None
    with contextlib.suppress(TypeError, ValueError):
        return rows_of(series, name)
    return cells_of(series)


def _as_any_rows(value: Any, name: str, batched: bool) -> Operand:
    """Convert input for a Python function, which may compare anything."""
    try:
        array = as_written(value, name)
    except ValueError:  # The rows have several lengths, so each stays one object.
        array = np.fromiter(value, object)
    if _holds_one_object_per_row(array, batched):
        return ObjectOperand(array, name)
    _check_axes(array.shape, name, batched)
    operand = DenseOperand(array, name)
    if isinstance(value, list | tuple) and not isinstance(value[0], list | tuple | np.ndarray):
        operand.row_type = type(value[0]).__name__
    return operand


def _table_with_one_axis(value: Any, name: str, n_cells: int) -> ValueError:
    """Make the error for one row or one column where a table is expected.

    The usual advice to reshape an array would lose the names, and turn numbers into text.
    """
    as_row = f"[list({name})]"
    as_column = f"[[cell] for cell in {name}]"
    if is_instance(value, "pandas", "Series"):
        as_row = f"{name}.to_frame().T"
    elif is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        as_row = f"[{name}.to_pylist()]"
        as_column = f"[[cell] for cell in {name}.to_pylist()]"
    if hasattr(type(value), "to_frame"):
        as_column = f"{name}.to_frame()"
    return ValueError(
        f"{name} must be a 2D table of shape (n_rows, n_features), got a 1D "
        f"{type(value).__name__} of shape ({n_cells},). Reshape your data: pass {as_row} if it is "
        f"one row, or {as_column} if it is one feature."
    )


def _is_foreign_object(cell: object) -> bool:
    """Return whether a cell is an object such as a geometry, and no number, time or text."""
    is_plain = is_missing(cell) or isinstance(cell, str | bytes)
    return not is_plain and kind_of(cell) == CATEGORY


def _as_table(value: Any, name: str, batched: bool) -> Operand:
    """Convert to a table, unless the input is an array of numbers."""
    array = as_written(value, name)
    rows = stacked_rows(array, name)
    if rows is not None:
        array = rows
    needs_table = array.dtype.kind in _TABLE_DTYPE_KINDS
    if array.ndim == 1 and (needs_table or as_series(value) is not None):
        if len(array) > 0 and all(map(_is_foreign_object, array)):
            raise unreadable(value, name, cell=array[0])
        raise _table_with_one_axis(value, name, len(array))
    if needs_table and array.ndim == 2 and array.shape[1] > 0:
        return table_of_array(array, name)
    return as_operand(array, name, batched=batched)


def _check_cells_are_numbers(value: Any, name: str, array: np.ndarray) -> None:
    """Refuse a 1D sequence of other things than numbers, for which reshaping is no remedy."""
    if array.ndim != 1 or array.dtype.kind not in "OSU":
        return
    for cell in array.tolist():
        if not is_missing(cell) and kind_of(cell) != NUMBER:
            raise unreadable(value, name, cell)


def _as_real_rows(value: Any, name: str, batched: bool) -> Operand:
    """Convert input for a metric of numbers."""
    array = as_array(value, name)
    rows = stacked_rows(array, name)
    if rows is None:
        _check_cells_are_numbers(value, name, array)
        rows = as_real(array, name)
    _check_axes(rows.shape, name, batched)
    if hasattr(rows, "mask") and has_large_integers(rows):
        return MaskedIntegerOperand(rows, name)
    return DenseOperand(rows, name)


def _from_host_values(
    value: Any, name: str, batched: bool, any_rows: bool, tables: bool
) -> Operand:
    """Convert what is left for NumPy to read: arrays, lists, series and the like."""
    if tables:
        return _as_table(value, name, batched)
    if any_rows:
        return _as_any_rows(value, name, batched)
    return _as_real_rows(value, name, batched)


def as_operand(
    value: Any, name: str, *, batched: bool, any_rows: bool = False, tables: bool = False
) -> Operand:
    """Convert any input to an operand, or raise an error that says what to pass.

    Parameters
    ----------
    value : object
        What the user passed, the plain data of an operand, or an operand.
    name : str
        The name of the argument, for messages.
    batched : bool
        Whether the input may have batch axes.
    any_rows : bool, default=False
        Whether the rows may be any objects, as they may for a Python function.
    tables : bool, default=False
        Whether the columns may hold times and categories, as they may for gower.
    """
    if type(value) is np.ndarray and value.ndim == 2 and value.dtype.kind in "biuf":
        return DenseOperand(value, name)  # The usual case skips all the tests below.
    if isinstance(value, Operand):
        return value
    if is_dask(value):
        return _from_dask(value, name, batched, any_rows, tables)
    if is_instance(value, "scipy.sparse", "sparray", "spmatrix"):
        return _from_sparse(value, name)
    if isinstance(value, np.ndarray) and value.dtype == BFLOAT16_BITS:
        _check_axes(value.shape, name, batched)
        return BFloat16Operand(value, name)
    if gpu_index(value) is not None:
        array = as_cupy(value)
        _check_axes(array.shape, name, batched)
        return GpuOperand(as_real(array, name), name)
    if is_frame(value):
        return _from_frame(value, name, any_rows, tables)
    if is_table(value):
        return TableOperand(value, name) if tables else FrameOperand(value, name)
    series = as_series(value)
    if series is not None:
        rows = _unnested(series, name, any_rows)
        if rows is not None:
            value = rows
    elif is_stored(value):
        return _from_stored(value, name, batched, any_rows, tables)
    return _from_host_values(value, name, batched, any_rows, tables)


def _holds_ragged_rows(operand: Operand) -> bool:
    """Return whether an operand holds sequences that were too uneven to form a matrix."""
    if type(operand) is not ObjectOperand or not operand.n_rows:
        return False
    return isinstance(operand.data[0], list | tuple | np.ndarray)


def _with_rows_as_objects(operand: Operand) -> Operand:
    if operand.batch or type(operand) not in (DenseOperand, FrameOperand, StoredOperand):
        return operand
    rows = np.fromiter(indexable_data(operand).copy(), object)
    objects = ObjectOperand(rows, operand.name)
    objects.stored_array = operand.stored_array
    return objects


def as_alike(operands: list[Operand]) -> list[Operand]:
    """If one operand holds sequences of several lengths, treat the other's rows as objects too."""
    if not any(map(_holds_ragged_rows, operands)):
        return operands
    return [_with_rows_as_objects(operand) for operand in operands]


def check_compatible(x: Operand, y: Operand) -> None:
    """Raise unless the columns of two operands match by position."""
    if x.n_features != y.n_features:
        raise ValueError(
            f"Incompatible dimension: {x.name} has {x.n_features} features and {y.name} has "
            f"{y.n_features}. They must have the same number of columns."
        )
    check_column_order(x, y)


def broadcast_batch(x: Operand, y: Operand) -> tuple[int, ...]:
    """Return the shape to which the batch axes of two operands broadcast."""
    if x.batch == y.batch:
        return x.batch
    try:
        return np.broadcast_shapes(x.batch, y.batch)
    except ValueError:
        raise ValueError(
            f"The batch axes do not broadcast: {x.name} has shape {x.shape} and {y.name} has "
            f"shape {y.shape}."
        ) from None


def check_not_empty(operand: Operand) -> None:
    """Raise, in scikit-learn's words, if an operand has no rows or no features."""
    if operand.n_rows and operand.n_features:
        return
    lacking = "sample" if operand.n_rows == 0 else "feature"
    raise ValueError(
        f"{operand.name} is empty. Found array with 0 {lacking}(s) (shape={operand.shape}) "
        "while a minimum of 1 is required."
    )


def check_finite(operand: Operand, dtype: np.dtype, allow_nan: bool, n_jobs: int | None) -> None:
    """Raise if a value would be infinite as ``dtype``, or is NaN where that is not allowed."""
    holds_floats = operand.dtype.kind not in "biu" and is_real(operand.dtype)
    if not holds_floats or sklearn_setting("assume_finite", False):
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
