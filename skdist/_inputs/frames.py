"""A frame, as an operand."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from skdist._inputs.arrays import as_real, as_written, is_real
from skdist._inputs.columns import (
    Series,
    cells_of,
    columns_of,
    holds_floats,
    is_nested,
    rows_of,
    table_of_columns,
    values_of,
)
from skdist._inputs.mixed import FrameOperand, has_large_integers, indexable_data
from skdist._inputs.operand import DenseOperand, Operand
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.tables import is_missing, table_of_numbers
from skdist._utils.options import MIB, is_instance

_MAX_JOINED_VALUES = MIB // 4
"""Up to this, one copy of the whole is the quickest, and too small to count as scratch."""


def _is_small(frame: Any) -> bool:
    return math.prod(frame.shape) <= _MAX_JOINED_VALUES


def _as_one_array(frame: Any, name: str, dtypes: set[Any]) -> Operand | None:
    if len(dtypes) != 1 or not all(isinstance(each, np.dtype) and is_real(each) for each in dtypes):
        return None
    # Columns of one dtype may still lie apart, as read_csv leaves them.
    if _is_small(frame) or np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:, 0]):
        return DenseOperand(frame.to_numpy(), name, list(frame.columns))
    return None


def _leaves_out_zeros(dtype: Any) -> bool:
    """Any other fill value has to be read."""
    if not (is_instance(dtype, "pandas", "SparseDtype") and is_real(dtype.subtype)):
        return False
    return not is_missing(dtype.fill_value) and dtype.fill_value == 0


def _as_sparse(frame: Any, name: str, dtypes: set[Any]) -> Operand | None:
    if not (dtypes and all(map(_leaves_out_zeros, dtypes))):
        return None
    if len(dtypes) > 1 and any(has_large_integers(c.array.sp_values) for _, c in frame.items()):
        return None
    operand = SparseOperand(frame.sparse.to_coo(), name)
    operand.columns = list(frame.columns)
    return operand


def _as_one_matrix(frame: Any, name: str, keeps_sparse: bool = True) -> Operand | None:
    """A pandas frame that is one matrix, dense or sparse, and so need not be read by the column."""
    dtypes = set(frame.dtypes) if is_instance(frame, "pandas", "DataFrame") else set()
    dense = _as_one_array(frame, name, dtypes)
    return dense or (_as_sparse(frame, name, dtypes) if keeps_sparse else None)


def frame_operand(frame: Any, name: str, keeps_sparse: bool = True) -> Operand:
    return _as_one_matrix(frame, name, keeps_sparse) or _by_column(frame, name, *columns_of(frame))


def table_operand(frame: Any, name: str) -> Operand:
    """A table, unless the frame is sparse or all floats, which a matrix holds as well."""
    matrix = _as_one_matrix(frame, name)
    if matrix and (matrix.dtype.kind == "f" or isinstance(matrix, SparseOperand)):
        return matrix
    names, columns = columns_of(frame)
    if all(map(holds_floats, columns)):
        return _by_column(frame, name, names, columns)
    return table_of_columns(names, columns, name)


def _by_column(frame: Any, name: str, names: list[Any], columns: list[Series]) -> Operand:
    if not columns:
        return DenseOperand(np.empty(frame.shape), name)
    arrays = []
    for key, series in zip(names, columns, strict=True):
        where = f"Column {key!r} of {name}"
        rows = rows_of(series, where)
        if rows is not None and len(columns) == 1:
            return DenseOperand(rows, name)
        if rows is not None:
            raise TypeError(
                f"{where} holds a row of numbers in each cell, but {name} has other columns too. "
                "Pass that column alone, or expand it into one column a number."
            )
        arrays.append(as_real(values_of(series), where))
    operand = FrameOperand(table_of_numbers(arrays, names), name)
    if _is_small(frame) and not operand.rounds:
        return DenseOperand(indexable_data(operand), name, names)
    return operand


def object_frame_operand(frame: Any, name: str) -> Operand:
    """A frame of anything, with one value for each cell."""
    names, columns = columns_of(frame)
    if is_instance(frame, "pyarrow", "Table", "RecordBatch") or any(map(is_nested, columns)):
        return DenseOperand(np.stack([cells_of(each) for each in columns], axis=1), name, names)
    return DenseOperand(as_written(frame, name), name, names)
