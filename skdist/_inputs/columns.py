"""The columns of any library's frame or series, through narwhals, which is slow to import.

narwhals takes ten times as long as pandas or polars to hand over a column of plain numbers, so
those are taken from them directly.
"""

from __future__ import annotations

import importlib
import math
import re
from functools import cache
from typing import Any

import numpy as np

from skdist._inputs import tables
from skdist._inputs.arrays import as_real, stacked_rows, with_missing_rows
from skdist._inputs.tables import Column, TableOperand
from skdist._utils.options import is_instance

Series = Any
"""A series of narwhals, or a NumPy array of plain numbers or of objects."""
_PLAIN_NUMBERS = re.compile(r"(u?int|float)(8|16|32|64)", re.IGNORECASE)


@cache
def _narwhals() -> Any:
    return importlib.import_module("narwhals.stable.v2")


def _frame(frame: Any) -> Any:
    if is_instance(frame, "pyarrow", "RecordBatch"):
        return _narwhals().from_arrow(frame, backend="pyarrow")
    return _narwhals().from_native(frame, eager_only=True)


def _column(native: Any) -> Series:
    dtype = native.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufO":
        return native.to_numpy()
    plain = _PLAIN_NUMBERS.fullmatch(str(dtype))
    # Missing values turn integers into floats, which may round them.
    if plain and (values := native.to_numpy()).dtype.kind == plain[0][0].lower():
        return values
    return _narwhals().from_native(native, series_only=True)


def columns_of(frame: Any) -> tuple[list[Any], list[Series]]:
    """The names of a frame's columns, and the columns."""
    if is_instance(frame, "pandas", "DataFrame"):
        return list(frame.columns), [_column(each) for _, each in frame.items()]
    if is_instance(frame, "polars", "DataFrame"):
        return frame.columns, list(map(_column, frame.get_columns()))
    wrapped = _frame(frame)
    return wrapped.columns, list(wrapped.iter_columns())


def as_series(value: Any) -> Series | None:
    """The value as a series, if it is one."""
    if not (hasattr(type(value), "to_numpy") and len(getattr(value, "shape", [0])) == 1):
        return None
    if is_instance(value, "pyarrow", "Array"):
        value = importlib.import_module("pyarrow").chunked_array([value])
    wrapped = _narwhals().from_native(value, series_only=True, pass_through=True)
    return wrapped if isinstance(wrapped, _narwhals().Series) else None


def is_nested(series: Series) -> bool:
    return not isinstance(series, np.ndarray) and series.dtype.is_nested()


def holds_floats(series: Series) -> bool:
    return series.dtype.kind == "f" if isinstance(series, np.ndarray) else series.dtype.is_float()


def cells_of(series: Series) -> np.ndarray:
    """One object for each row."""
    cells = series.tolist() if isinstance(series, np.ndarray) else series.to_list()
    return np.fromiter(cells, object, len(cells))


def values_of(series: Series) -> np.ndarray:
    """One value for each row. Missing ones are NaN, or are masked where NaN would round."""
    if isinstance(series, np.ndarray):
        return series
    dtype, nw = series.dtype, _narwhals()
    if dtype.is_nested() or dtype in (nw.Int128, nw.UInt128, nw.Categorical, nw.Enum):
        return cells_of(series)
    if dtype.is_integer() and series.null_count():
        return np.ma.array(series.fill_null(0).to_numpy(), mask=series.is_null().to_numpy())
    return np.asarray(series.to_numpy())


def rows_of(series: Series, name: str) -> np.ndarray | None:
    """The matrix of a column whose cells are rows of numbers, or None if they are scalars."""
    if isinstance(series, np.ndarray):
        return stacked_rows(series, name)
    dtype, nw = series.dtype, _narwhals()
    if dtype == nw.Struct:
        raise TypeError(f"{name} holds structs. Unnest it, so that each field is a column.")
    if not dtype.is_nested():
        return stacked_rows(values_of(series), name) if dtype in (nw.Object, nw.Unknown) else None
    if dtype not in (nw.List, nw.Array) or not (
        dtype.inner.is_numeric() or dtype.inner == nw.Boolean
    ):
        raise TypeError(f"{name} has the type {dtype}, but each cell must be one row of numbers.")
    given, present = series.drop_nulls(), ~series.is_null().to_numpy()
    if not len(given) and dtype == nw.Array:
        return with_missing_rows(np.empty((0, dtype.size)), present)
    if not len(given):
        raise ValueError(f"{name} has no row of numbers: it is empty, or every cell is missing.")
    is_huge = dtype.inner in (nw.Int128, nw.UInt128)
    array = cells_of(given) if is_huge else np.asarray(given.to_numpy())
    rows = stacked_rows(array, name)
    return with_missing_rows(as_real(array, name) if rows is None else rows, present)


def _declared_order(series: Series, dtype: Any) -> list[Any] | None:
    if dtype == _narwhals().Enum:
        return list(dtype.categories)
    # narwhals takes an ordered dictionary of Arrow's for a plain categorical.
    native = series.to_native()
    arrow_type = getattr(getattr(native, "dtype", None), "pyarrow_dtype", None)
    if series.implementation.is_pyarrow():
        arrow_type = native.type
    is_ordered = getattr(arrow_type, "ordered", False)
    return series.to_arrow().dictionary.to_pylist() if is_ordered else None


def _table_column(series: Series, name: str) -> Column:
    if isinstance(series, np.ndarray):
        return tables.from_array(series, name)
    dtype, nw = series.dtype, _narwhals()
    if dtype in (nw.String, nw.Categorical, nw.Enum, nw.Boolean):
        order = _declared_order(series, dtype)
        if order is None and series.implementation.is_pandas():  # It is twice as fast.
            codes, categories = series.to_native().factorize()
            return tables.coded(codes, categories.tolist())
        return tables.from_categories(series.to_list(), name, order)
    values = values_of(series)
    if hasattr(values, "mask"):
        values = values.astype(np.float64).filled(math.nan)  # type: ignore[attr-defined]
    return tables.from_array(values, name)


def table_of_columns(names: list[Any], columns: list[Series], name: str) -> TableOperand:
    table = [_table_column(each, f"Column {key!r} of {name}") for key, each in zip(names, columns)]
    return TableOperand(tables.table_of(table, names), name)
