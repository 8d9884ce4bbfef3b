"""Tables whose columns hold numbers, times, durations or categories.

A table is made of dicts, lists and NumPy arrays alone, because fitted estimators pickle it. So its
keys and the names of the kinds must never change.
"""

from __future__ import annotations

import datetime
import decimal
import numbers
import sys
from collections.abc import Hashable
from typing import Any, NotRequired, TypedDict, TypeGuard

import numpy as np

from skdist._inputs.operand import Operand, RowSelection, placeholder
from skdist._inputs.types import ColumnNames
from skdist._utils.chunking import Items
from skdist._utils.options import FLOAT64, is_instance

# The kinds of column. The first three are *measures*: two of their values have a difference.
NUMBER = "numbers"
TIME = "times"
DURATION = "durations"
CATEGORY = "categories"

MISSING_CODE = -1
"""The code of a missing category. As an index it picks the last entry of a lookup table."""

_KIND_BY_DTYPE_KIND = {"i": NUMBER, "u": NUMBER, "f": NUMBER, "M": TIME, "m": DURATION}
_DTYPE_BY_KIND = {NUMBER: "float64", TIME: "datetime64", DURATION: "timedelta64"}
_ONE_SECOND = np.timedelta64(1, "s")


class Column(TypedDict):
    """One column of a table.

    Attributes
    ----------
    kind : str
        ``NUMBER``, ``TIME``, ``DURATION`` or ``CATEGORY``.
    values : ndarray of shape (n_rows,)
        The measures, with NaN or NaT where one is missing. For categories, their codes: positions
        in ``categories``, or ``MISSING_CODE``.
    categories : list
        The user's own objects. Only a column of categories has this key.
    ordered : bool
        If present, the categories stand in their declared order, so that a code is a rank.
    """

    kind: str
    values: np.ndarray
    categories: NotRequired[list[Hashable]]
    ordered: NotRequired[bool]


class Table(TypedDict):
    """The plain data of a table. The key of its columns tells it from a user's own dict."""

    skdist_table: list[Column]
    names: ColumnNames | None


def is_missing(value: object) -> bool:
    """Return whether a cell is None, ``pd.NA``, or any library's NaN or NaT."""
    if value is None or value is getattr(sys.modules.get("pandas"), "NA", None):
        return True
    differs_from_itself = value != value
    if isinstance(value, np.generic):
        return bool(differs_from_itself)
    return differs_from_itself is True  # A cell that holds an array gives an array here.


def kind_of(value: object) -> str:
    """Return the kind of column that a cell belongs in."""
    if isinstance(value, datetime.date | np.datetime64) or is_instance(value, "pandas", "Period"):
        return TIME
    if isinstance(value, datetime.timedelta | np.timedelta64 | datetime.time):
        return DURATION
    if isinstance(value, numbers.Real | decimal.Decimal | np.bool_):
        return NUMBER
    return CATEGORY


def from_codes(codes: np.ndarray, categories: list[Hashable]) -> Column:
    return Column(kind=CATEGORY, values=codes, categories=categories)


def from_categories(
    cells: list[Hashable], name: str, order: list[Hashable] | None = None
) -> Column:
    """Make a column of categories, numbered in the declared ``order`` or else as they appear."""
    try:
        code_of = dict.fromkeys(cells, MISSING_CODE)
    except TypeError as error:
        raise TypeError(
            f"{name} holds an {error}. Under gower each cell of an argument must be a string, "
            "a number, a time or another hashable value."
        ) from None
    categories = order or [cell for cell in code_of if not is_missing(cell)]
    for code, category in enumerate(categories):
        code_of[category] = code
    codes = np.fromiter(map(code_of.__getitem__, cells), np.int64, len(cells))
    column = from_codes(codes, categories)
    if order is not None:
        column["ordered"] = True
    return column


def as_categories(column: Column) -> Column:
    """Return the column with each of its distinct values as a category."""
    if column["kind"] == CATEGORY:
        return column
    values = column["values"]
    distinct, codes = np.unique(values, return_inverse=True)
    # NumPy's times hash by their instant, while tolist() gives integers for some units.
    categories = distinct.tolist() if column["kind"] == NUMBER else list(distinct)
    is_present = values == values
    return from_codes(np.where(is_present, codes, MISSING_CODE), categories)


def _as_measure(value: Any) -> object:
    """Return a number, time or duration in a form that NumPy converts without loss."""
    if is_instance(value, "pandas", "Period"):
        value = value.to_timestamp()
    if hasattr(value, "asm8"):  # The times of pandas have nanoseconds, which only this keeps.
        return value.asm8
    if isinstance(value, datetime.time):  # A time of day becomes the duration since midnight.
        on_first_day = datetime.datetime.combine(datetime.date.min, value, tzinfo=None)
        return on_first_day - datetime.datetime.min
    if getattr(value, "tzinfo", None) is not None:
        return value.astimezone(datetime.UTC).replace(tzinfo=None)
    return value


def as_measures(column: Column) -> Column:
    """Turn a column of categories into one of measures, if all are measures of one kind."""
    kinds = {kind_of(category) for category in column["categories"]}
    if len(kinds) != 1 or CATEGORY in kinds:
        return column
    kind = kinds.pop()
    measures = [_as_measure(category) for category in column["categories"]]
    measures.append(None)  # NumPy makes this NaN or NaT, and MISSING_CODE picks it.
    measure_by_code = np.array(measures, _DTYPE_BY_KIND[kind])
    return Column(kind=kind, values=measure_by_code[column["values"]])


def _from_objects(cells: list[Hashable], name: str) -> Column:
    """Make a column of measures if the cells allow it, and else one of categories."""
    column = from_categories(cells, name)
    categories = column["categories"]
    if any(isinstance(category, complex) for category in categories):
        raise ValueError(f"Complex data not supported: {name} holds complex numbers.")
    if all(isinstance(category, bool | np.bool_) for category in categories):
        return column
    return as_measures(column)


def from_array(values: np.ndarray, name: str) -> Column:
    """Make a column of a 1D array of any dtype."""
    if np.ma.isMaskedArray(values):
        return _from_objects(values.tolist(), name)
    if values.dtype.kind == "b":
        return from_codes(values.astype(np.int8), [False, True])
    if values.dtype.kind in _KIND_BY_DTYPE_KIND:
        return Column(kind=_KIND_BY_DTYPE_KIND[values.dtype.kind], values=values)
    return _from_objects(values.tolist(), name)


def with_values(column: Column, values: np.ndarray) -> Column:
    """Return a column of the same kind and categories that holds other values."""
    changed = column.copy()
    changed["values"] = values
    return changed


def select_rows(column: Column, rows: RowSelection) -> Column:
    return with_values(column, column["values"][rows])


def origin_of(column: Column) -> np.datetime64 | None:
    """Return the earliest time of a column of times, and None for any other column.

    Times are counted from it, because seconds since 1970 would lose small differences.
    """
    if column["kind"] != TIME or not len(column["values"]):
        return None
    return np.fmin.reduce(column["values"])


def _seconds_since(origin: np.datetime64, times: np.ndarray) -> np.ndarray:
    """Subtract whole seconds apart from their fractions, as nanoseconds overflow in 292 years."""
    whole_times = times.astype("datetime64[s]")
    whole_origin = origin.astype("datetime64[s]")
    whole_gaps = whole_times - whole_origin
    fraction_gaps = (times - whole_times) - (origin - whole_origin)
    return whole_gaps / _ONE_SECOND + fraction_gaps / _ONE_SECOND


def as_floats(column: Column, origin: np.datetime64 | None) -> np.ndarray:
    """Return numbers as they are, categories as codes, and times and durations in seconds.

    Missing values are NaN, and times are counted from ``origin``.
    """
    kind = column["kind"]
    values = column["values"]
    if kind == CATEGORY:
        return np.where(values < 0, np.nan, values)
    if kind == NUMBER:
        return values
    if kind == DURATION:
        return values / _ONE_SECOND
    assert origin is not None
    return _seconds_since(origin, values)


def table_of(columns: list[Column], names: ColumnNames | None) -> Table:
    return Table(skdist_table=columns, names=names)


def table_of_numbers(arrays: list[np.ndarray], names: ColumnNames | None) -> Table:
    return table_of([Column(kind=NUMBER, values=array) for array in arrays], names)


def arrays_of(table: Table) -> list[np.ndarray]:
    """Return the array that holds the values of each column."""
    return [column["values"] for column in table["skdist_table"]]


def is_table(value: object) -> TypeGuard[Table]:
    """Return whether ``value`` is the plain data of a table."""
    return isinstance(value, dict) and "skdist_table" in value


def _are_same_columns(first: Column, second: Column) -> bool:
    if first["kind"] != second["kind"] or first.get("categories") != second.get("categories"):
        return False
    return np.array_equal(first["values"], second["values"], equal_nan=True)


class TableOperand(Operand):
    """A table of at least one column, which is read as floats.

    The floats are the table's own codes and offsets in time. Those of two tables can be compared
    only after ``skdist._metrics.table_coding`` has given them one meaning.

    Attributes
    ----------
    table : list of Column
        The columns.
    origins : list
        The time from which each column of times is counted, and None for the other columns.
    declares_categories : bool
        Whether the input was a frame in which some column has a categorical dtype.
    """

    declares_categories = False

    def __init__(self, data: Table, name: str) -> None:
        self.table = data["skdist_table"]
        shape = (len(self.table[0]["values"]), len(self.table))
        super().__init__(placeholder(shape, FLOAT64), name, data["names"])
        self.data = data
        self.origins = [origin_of(column) for column in self.table]

    def read(self, items: Items, rows: slice) -> np.ndarray:
        floats = [
            as_floats(select_rows(column, rows), origin)
            for column, origin in zip(self.table, self.origins, strict=True)
        ]
        return np.stack(floats, axis=1, dtype=np.float64)[None]

    def has_same_rows(self, other: Operand) -> bool:
        if self is other:
            return True
        if not isinstance(other, TableOperand) or self.shape != other.shape:
            return False
        return all(map(_are_same_columns, self.table, other.table))

    def with_table(self, table: list[Column]) -> TableOperand:
        """Return an operand with the same names and other columns."""
        return TableOperand(table_of(table, self.data["names"]), self.name)

    def data_of(self, rows: RowSelection) -> Table:
        return table_of([select_rows(column, rows) for column in self.table], self.data["names"])

    def copy_of_data(self, n_jobs: int | None = 1) -> Table:
        copies = [with_values(column, np.array(column["values"])) for column in self.table]
        return table_of(copies, self.data["names"])


def table_of_array(array: np.ndarray, name: str) -> TableOperand:
    """Make a table of a 2D array of any dtype, finding the kind of each column apart."""
    columns = [from_array(values, f"Column {k} of {name}") for k, values in enumerate(array.T)]
    return TableOperand(table_of(columns, names=None), name)
