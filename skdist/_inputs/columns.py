"""The columns of any library's frame or series.

They are read through narwhals, which gives all libraries one interface but is slow to import.
narwhals also takes ten times as long as pandas or polars to hand over a column of plain numbers,
so those columns are taken from the two libraries directly, as NumPy arrays.
"""

from __future__ import annotations

import importlib
import math
import re
from collections import Counter
from collections.abc import Hashable
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from skdist._inputs import tables
from skdist._inputs.arrays import as_real, stacked_rows, with_missing_rows
from skdist._inputs.tables import Column, TableOperand
from skdist._inputs.types import ColumnNames
from skdist._utils.options import is_instance

if TYPE_CHECKING:
    import narwhals.stable.v2
    import narwhals.typing

Frame: TypeAlias = "narwhals.typing.IntoDataFrame"
"""A frame of pandas, polars, pyarrow or any other library that narwhals knows."""

WrappedSeries: TypeAlias = "narwhals.stable.v2.Series"
"""A series of any library, behind the interface of narwhals."""

Series: TypeAlias = "WrappedSeries | np.ndarray"
"""A column of a frame. It is a NumPy array if it holds plain numbers or Python objects."""

_PLAIN_NUMBER_DTYPE = re.compile(r"(u?int|float)(8|16|32|64)", re.IGNORECASE)


@cache
def _narwhals() -> ModuleType:
    return importlib.import_module("narwhals.stable.v2")


def is_arrow_frame(frame: Frame) -> bool:
    return is_instance(frame, "pyarrow", "Table", "RecordBatch")


def _check_distinct_arrow_names(frame: Frame, name: str) -> None:
    """Arrow lets two columns have one name, but narwhals cannot read such a frame."""
    repeated = [label for label, count in Counter(frame.schema.names).items() if count > 1]
    if repeated:
        raise ValueError(
            f"{name} has more than one column named {repeated[0]!r}. Give each column a name of "
            f"its own, as in {name}.rename_columns([str(k) for k in range({name}.num_columns)])."
        )


def _wrap_frame(frame: Frame) -> narwhals.stable.v2.DataFrame:
    if is_instance(frame, "pyarrow", "RecordBatch"):
        return _narwhals().from_arrow(frame, backend="pyarrow")
    return _narwhals().from_native(frame, eager_only=True)


def _from_native_column(column: narwhals.typing.IntoSeries) -> Series:
    """Take a column of pandas or polars as an array if that loses nothing, and else wrap it."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufO":
        return column.to_numpy()
    dtype_name = str(dtype)
    if _PLAIN_NUMBER_DTYPE.fullmatch(dtype_name):
        declared_kind = dtype_name[0].lower()  # "i", "u" or "f", as NumPy has them.
        values = column.to_numpy()
        # Missing values turn integers into floats, which may round them.
        if values.dtype.kind == declared_kind:
            return values
    return _narwhals().from_native(column, series_only=True)


def columns_of(frame: Frame, name: str) -> tuple[ColumnNames, list[Series]]:
    """Return the names of a frame's columns, and the columns."""
    if is_instance(frame, "pandas", "DataFrame"):
        return list(frame.columns), [_from_native_column(column) for _, column in frame.items()]
    if is_instance(frame, "polars", "DataFrame"):
        return frame.columns, [_from_native_column(column) for column in frame.get_columns()]
    if is_arrow_frame(frame):
        _check_distinct_arrow_names(frame, name)
    wrapped = _wrap_frame(frame)
    return wrapped.columns, list(wrapped.iter_columns())


def as_series(value: object) -> WrappedSeries | None:
    """Wrap a series of any library, and return None for anything else."""
    if not hasattr(type(value), "to_numpy"):
        return None
    if hasattr(value, "shape") and len(value.shape) != 1:  # Arrow's arrays have no shape.
        return None
    if is_instance(value, "pyarrow", "Array"):
        value = importlib.import_module("pyarrow").chunked_array([value])
    wrapped = _narwhals().from_native(value, series_only=True, pass_through=True)
    return wrapped if isinstance(wrapped, _narwhals().Series) else None


def is_nested(series: Series) -> bool:
    """Return whether a column's dtype says that its cells are lists, arrays or structs."""
    return not isinstance(series, np.ndarray) and series.dtype.is_nested()


def holds_floats(series: Series) -> bool:
    if isinstance(series, np.ndarray):
        return series.dtype.kind == "f"
    return series.dtype.is_float()


def cells_of(series: Series) -> np.ndarray:
    """Return a 1D array with one Python object for each row."""
    cells = series.tolist() if isinstance(series, np.ndarray) else series.to_list()
    return np.fromiter(cells, object, len(cells))


def values_of(series: Series) -> np.ndarray:
    """Return one value for each row. Missing ones are NaN, or are masked in integer columns."""
    if isinstance(series, np.ndarray):
        return series
    nw = _narwhals()
    dtype = series.dtype
    if dtype.is_nested() or dtype in (nw.Int128, nw.UInt128, nw.Categorical, nw.Enum):
        return cells_of(series)
    if dtype.is_integer() and series.null_count():
        return np.ma.array(series.fill_null(0).to_numpy(), mask=series.is_null().to_numpy())
    return np.asarray(series.to_numpy())


def _rows_of_nested(series: WrappedSeries, name: str) -> np.ndarray:
    """Stack a column whose dtype is nested. A missing cell gives a masked row."""
    nw = _narwhals()
    dtype = series.dtype
    if dtype == nw.Struct:
        raise TypeError(f"{name} holds structs. Unnest it, so that each field is a column.")
    holds_rows = dtype in (nw.List, nw.Array)
    if not (holds_rows and (dtype.inner.is_numeric() or dtype.inner == nw.Boolean)):
        raise TypeError(f"{name} has the type {dtype}, but each cell must be one row of numbers.")
    is_present = ~series.is_null().to_numpy()
    present = series.drop_nulls()
    if not len(present):
        if dtype == nw.Array:  # Only this dtype says how wide the rows are.
            return with_missing_rows(np.empty((0, dtype.size)), is_present)
        raise ValueError(f"{name} has no row of numbers: it is empty, or every cell is missing.")
    if dtype.inner in (nw.Int128, nw.UInt128):  # NumPy has no such dtype.
        array = cells_of(present)
    else:
        array = np.asarray(present.to_numpy())
    rows = stacked_rows(array, name)
    if rows is None:  # The library has stacked them already.
        rows = as_real(array, name)
    return with_missing_rows(rows, is_present)


def rows_of(series: Series, name: str) -> np.ndarray | None:
    """Return the matrix of a column whose cells are rows of numbers, or None for scalar cells."""
    if isinstance(series, np.ndarray):
        return stacked_rows(series, name)
    nw = _narwhals()
    dtype = series.dtype
    if dtype.is_nested():
        return _rows_of_nested(series, name)
    if dtype in (nw.Object, nw.Unknown):
        return stacked_rows(values_of(series), name)
    return None


def _declared_order(series: WrappedSeries) -> list[Hashable] | None:
    """Return the categories of a column in their declared order, or None if it has none."""
    dtype = series.dtype
    if dtype == _narwhals().Enum:
        return list(dtype.categories)
    # narwhals takes an ordered dictionary of Arrow's for a plain categorical.
    native = series.to_native()
    if series.implementation.is_pyarrow():
        arrow_type = native.type
    else:
        arrow_type = getattr(getattr(native, "dtype", None), "pyarrow_dtype", None)
    if getattr(arrow_type, "ordered", False):
        return series.to_arrow().dictionary.to_pylist()
    return None


def _category_column(series: WrappedSeries, name: str) -> Column:
    order = _declared_order(series)
    if order is None and series.implementation.is_pandas():  # pandas does it twice as fast.
        codes, categories = series.to_native().factorize()
        return tables.from_codes(codes, categories.tolist())
    return tables.from_categories(series.to_list(), name, order)


def _table_column(series: Series, name: str) -> Column:
    if isinstance(series, np.ndarray):
        return tables.from_array(series, name)
    nw = _narwhals()
    if series.dtype in (nw.String, nw.Categorical, nw.Enum, nw.Boolean):
        return _category_column(series, name)
    values = values_of(series)
    if hasattr(values, "mask"):
        values = np.ma.filled(values.astype(np.float64), math.nan)
    return tables.from_array(values, name)


def _has_categorical_dtype(series: Series) -> bool:
    if isinstance(series, np.ndarray):
        return False
    return series.dtype in (_narwhals().Categorical, _narwhals().Enum)


def table_of_columns(names: ColumnNames, columns: list[Series], name: str) -> TableOperand:
    """Make a table of a frame's columns, each of the kind that its dtype or its cells show."""
    table_columns = [
        _table_column(series, f"Column {label!r} of {name}")
        for label, series in zip(names, columns, strict=True)
    ]
    operand = TableOperand(tables.table_of(table_columns, names), name)
    operand.declares_categories = any(map(_has_categorical_dtype, columns))
    return operand
