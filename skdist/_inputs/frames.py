"""Conversion of a frame to an operand: of numbers, of mixed columns, or of any objects."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from skdist._costs import costs
from skdist._inputs.arrays import as_real, as_written, is_real
from skdist._inputs.columns import (
    Frame,
    Series,
    cells_of,
    columns_of,
    holds_floats,
    is_arrow_frame,
    is_nested,
    rows_of,
    table_of_columns,
    values_of,
)
from skdist._inputs.mixed import FrameOperand, has_large_integers, indexable_data
from skdist._inputs.operand import DenseOperand, Operand
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.tables import is_missing, table_of_numbers
from skdist._inputs.types import ColumnNames
from skdist._utils.options import is_instance

if TYPE_CHECKING:
    import pandas
    from pandas.api.typing import Dtype


def _is_small(frame: Frame) -> bool:
    """Return whether a frame is small enough to be copied into one array."""
    return math.prod(frame.shape) <= costs().inputs.max_joined_values


def _as_dense_matrix(frame: pandas.DataFrame, name: str, dtypes: set[Dtype]) -> Operand | None:
    """Return a frame of one real dtype as one array, unless that needs a large copy."""
    if len(dtypes) != 1:
        return None
    [dtype] = dtypes
    if not (isinstance(dtype, np.dtype) and is_real(dtype)):
        return None
    # Columns of one dtype may still lie apart, as read_csv leaves them. If they lie together,
    # pandas gives the first row as a view, which then overlaps the first column.
    if _is_small(frame) or np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:, 0]):
        return DenseOperand(frame.to_numpy(), name, list(frame.columns))
    return None


def _leaves_out_zeros(dtype: Dtype) -> bool:
    """Return whether a dtype is sparse in SciPy's sense: real, with a fill value of 0."""
    if not (is_instance(dtype, "pandas", "SparseDtype") and is_real(dtype.subtype)):
        return False
    return not is_missing(dtype.fill_value) and dtype.fill_value == 0


def _as_sparse_matrix(frame: pandas.DataFrame, name: str, dtypes: set[Dtype]) -> Operand | None:
    """Return a frame of sparse columns as a sparse matrix, unless that would change a value."""
    if not (dtypes and all(map(_leaves_out_zeros, dtypes))):
        return None
    if len(dtypes) > 1:  # Their common dtype may be a float, which rounds large integers.
        stored_values = (column.array.sp_values for _, column in frame.items())
        if any(map(has_large_integers, stored_values)):
            return None
    operand = SparseOperand(frame.sparse.to_coo(), name)
    operand.columns = list(frame.columns)
    return operand


def _as_one_matrix(frame: Frame, name: str, keeps_sparse: bool = True) -> Operand | None:
    """Return a pandas frame as one matrix, or None if it must be read column by column."""
    if not is_instance(frame, "pandas", "DataFrame"):
        return None
    dtypes = set(frame.dtypes)
    matrix = _as_dense_matrix(frame, name, dtypes)
    if matrix is None and keeps_sparse:
        return _as_sparse_matrix(frame, name, dtypes)
    return matrix


def _from_columns(frame: Frame, name: str, names: ColumnNames, columns: list[Series]) -> Operand:
    """Convert columns of numbers, or a lone column whose cells are rows of numbers."""
    if not columns:
        return DenseOperand(np.empty(frame.shape), name)
    arrays = []
    for label, series in zip(names, columns, strict=True):
        column_name = f"Column {label!r} of {name}"
        rows = rows_of(series, column_name)
        if rows is None:
            arrays.append(as_real(values_of(series), column_name))
        elif len(columns) == 1:
            return DenseOperand(rows, name)
        else:
            raise TypeError(
                f"{column_name} holds a row of numbers in each cell, but {name} has other columns "
                "too. Pass that column alone, or expand it into one column a number."
            )
    operand = FrameOperand(table_of_numbers(arrays, names), name)
    if _is_small(frame) and not operand.rounds:
        return DenseOperand(indexable_data(operand), name, names)
    return operand


def frame_operand(frame: Frame, name: str, keeps_sparse: bool = True) -> Operand:
    """Convert a frame for a metric of numbers."""
    matrix = _as_one_matrix(frame, name, keeps_sparse)
    if matrix is not None:
        return matrix
    names, columns = columns_of(frame, name)
    return _from_columns(frame, name, names, columns)


def table_operand(frame: Frame, name: str) -> Operand:
    """Convert a frame to a table, unless it is sparse or all floats, which a matrix holds too."""
    matrix = _as_one_matrix(frame, name)
    if matrix is not None and (matrix.dtype.kind == "f" or isinstance(matrix, SparseOperand)):
        return matrix
    names, columns = columns_of(frame, name)
    if all(map(holds_floats, columns)):
        return _from_columns(frame, name, names, columns)
    return table_of_columns(names, columns, name)


def object_frame_operand(frame: Frame, name: str) -> Operand:
    """Convert a frame of any values for a Python function, with one object for each cell."""
    names, columns = columns_of(frame, name)
    if is_arrow_frame(frame) or any(map(is_nested, columns)):
        cells = np.stack([cells_of(series) for series in columns], axis=1)
    else:
        cells = as_written(frame, name)
    return DenseOperand(cells, name, names)
