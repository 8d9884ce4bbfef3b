"""A frame of numbers, as an operand."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from skdist._inputs.arrays import as_real, as_written, is_real
from skdist._inputs.columns import cells_of, columns_of, is_nested, rows_of, values_of
from skdist._inputs.mixed import FrameOperand, has_large_integers, indexable_data
from skdist._inputs.operand import DenseOperand, Operand
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.tables import is_missing, table_of_numbers
from skdist._utils.options import MIB, is_instance

_MAX_JOINED_VALUES = MIB // 4
"""Up to this, one copy of the whole is the quickest, and too small to count as scratch."""


def _is_small(frame: Any) -> bool:
    return math.prod(frame.shape) <= _MAX_JOINED_VALUES


def _pandas_dtypes(frame: Any) -> set[Any]:
    return set(frame.dtypes) if is_instance(frame, "pandas", "DataFrame") else set()


def one_array_operand(frame: Any, name: str) -> Operand | None:
    """A pandas frame that is one array of numbers, which narwhals would copy by the column."""
    dtypes = _pandas_dtypes(frame)
    if len(dtypes) != 1 or not all(isinstance(each, np.dtype) and is_real(each) for each in dtypes):
        return None
    # Columns of one dtype may still lie apart, as read_csv leaves them.
    if _is_small(frame) or np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:, 0]):
        return DenseOperand(frame.to_numpy(), name, list(frame.columns))
    return None


def sparse_operand(frame: Any, name: str) -> Operand | None:
    """A pandas frame that leaves out its zeros. Any other fill value has to be read."""
    if not (is_instance(frame, "pandas", "DataFrame") and hasattr(frame, "sparse")):
        return None
    dtypes = _pandas_dtypes(frame)
    if not dtypes or not all(is_real(each.subtype) for each in dtypes):
        return None
    if any(is_missing(each.fill_value) or each.fill_value != 0 for each in dtypes):
        return None
    if len(dtypes) > 1 and any(has_large_integers(c.array.sp_values) for _, c in frame.items()):
        return None
    operand = SparseOperand(frame.sparse.to_coo(), name)
    operand.columns = list(frame.columns)
    return operand


def frame_operand(frame: Any, name: str) -> Operand:
    if operand := one_array_operand(frame, name):
        return operand
    names, columns = columns_of(frame)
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
