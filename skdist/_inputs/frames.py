"""A pandas or polars frame of numbers, as an operand."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from skdist._inputs.arrays import as_real, is_real
from skdist._inputs.mixed import FrameOperand, indexable_data
from skdist._inputs.operand import DenseOperand, Operand
from skdist._inputs.tables import is_polars, series_of, table_of_numbers
from skdist._utils.options import MIB

_MAX_JOINED_VALUES = MIB // 4
"""Up to this, one copy of the whole is the quickest, and too small to count as scratch."""


def _pandas_values(series: Any) -> np.ndarray:
    """A nullable column would otherwise widen to float64 or object."""
    plain = getattr(series.dtype, "numpy_dtype", None)
    if plain is None or not is_real(plain):
        return np.asarray(series.to_numpy())
    if not series.hasnans:
        return series.to_numpy(plain)
    if plain.kind == "f":
        return series.to_numpy(plain, na_value=math.nan)
    return np.ma.array(series.to_numpy(plain, na_value=plain.type(0)), mask=series.isna().values)


def _polars_values(series: Any) -> np.ndarray:
    if str(series.dtype) in ("Int128", "UInt128"):  # NumPy has no such dtype.
        return np.array(series.to_list(), object)
    if series.dtype.is_integer() and series.null_count():
        return np.ma.array(series.fill_null(0).to_numpy(), mask=series.is_null().to_numpy())
    return series.to_numpy()


def _is_small(frame: Any) -> bool:
    return math.prod(frame.shape) <= _MAX_JOINED_VALUES


def _is_one_array(frame: Any) -> bool:
    """Whether ``to_numpy`` gives real numbers with their own dtype, and makes no large copy."""
    dtypes = set(frame.dtypes)
    if len(dtypes) > 1 or not all(isinstance(each, np.dtype) and is_real(each) for each in dtypes):
        return False
    # Columns of one dtype may still lie apart, as read_csv leaves them.
    return _is_small(frame) or np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:, 0])


def frame_operand(frame: Any, name: str) -> Operand:
    if _is_one_array(frame):
        return DenseOperand(frame.to_numpy(), name, list(frame.columns))
    values = _polars_values if is_polars(frame) else _pandas_values
    arrays = [as_real(values(each), f"Column {each.name!r} of {name}") for each in series_of(frame)]
    operand = FrameOperand(table_of_numbers(arrays, list(frame.columns)), name)
    if _is_small(frame) and not operand.rounds:
        return DenseOperand(indexable_data(operand), name, operand.columns)
    return operand
