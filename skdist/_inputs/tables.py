"""Tables whose columns hold numbers, times or categories, as plain data.

A column is a dict of its ``kind`` and its ``values``. For a category these are codes, -1 where
missing, into the list ``categories``. The categories are the user's own objects. If the
column is marked ``ordered`` they stand in their declared order, so that a code is a rank.
"""

from __future__ import annotations

import datetime
import decimal
import numbers
import sys
from typing import Any

import numpy as np

from skdist._inputs.operand import Operand, placeholder
from skdist._utils.chunking import Items
from skdist._utils.options import FLOAT64, is_instance

Column = dict[str, Any]
NUMBER, TIME, DURATION, CATEGORY = "numbers", "times", "durations", "categories"
_KINDS = {"i": NUMBER, "u": NUMBER, "f": NUMBER, "M": TIME, "m": DURATION}
_MARK = "skdist_table"


def is_missing(value: Any) -> bool:
    if value is None or value is getattr(sys.modules.get("pandas"), "NA", None):
        return True
    return (value != value) is True or (isinstance(value, np.generic) and value != value)


def from_categories(values: list[Any], name: str, order: list[Any] | None = None) -> Column:
    try:
        distinct = dict.fromkeys(values)
    except TypeError as error:
        raise TypeError(
            f"{name} holds an {error}. Under gower each cell of an argument must be a string, "
            "a number, a time or another hashable value."
        ) from None
    categories = order or [each for each in distinct if not is_missing(each)]
    codes = dict.fromkeys(distinct, -1) | {each: code for code, each in enumerate(categories)}
    column = coded(np.fromiter(map(codes.__getitem__, values), np.int64, len(values)), categories)
    return column if order is None else {**column, "ordered": True}


def coded(codes: np.ndarray, categories: list[Any]) -> Column:
    return {"kind": CATEGORY, "values": codes, "categories": categories}


def as_categories(column: Column) -> Column:
    """The column with each distinct value as a category."""
    if column["kind"] == CATEGORY:
        return column
    values = column["values"]
    distinct, codes = np.unique(values, return_inverse=True)
    # NumPy's times hash by their instant, while tolist() gives integers for some units.
    categories = distinct.tolist() if column["kind"] == NUMBER else list(distinct)
    return coded(np.where(values == values, codes, -1), categories)


def _is_period(value: Any) -> bool:
    return is_instance(value, "pandas", "Period")


def kind_of(value: Any) -> str:
    if isinstance(value, datetime.date | np.datetime64) or _is_period(value):
        return TIME
    if isinstance(value, datetime.timedelta | np.timedelta64 | datetime.time):
        return DURATION
    return NUMBER if isinstance(value, numbers.Real | decimal.Decimal | np.bool_) else CATEGORY


def _as_measure(value: Any) -> Any:
    """A value that NumPy converts without loss."""
    if _is_period(value):
        value = value.to_timestamp()
    if hasattr(value, "asm8"):  # The times of pandas have nanoseconds.
        return value.asm8
    if isinstance(value, datetime.time):
        return datetime.datetime.combine(datetime.date.min, value, None) - datetime.datetime.min
    if getattr(value, "tzinfo", None) is not None:
        return value.astimezone(datetime.UTC).replace(tzinfo=None)
    return value


def as_measures(column: Column) -> Column:
    """A column of categories as numbers or times, if all of them are of one such kind."""
    kinds = set(map(kind_of, column["categories"]))
    if len(kinds) != 1 or CATEGORY in kinds:
        return column
    [kind] = kinds
    dtype = {NUMBER: "f8", TIME: "M8", DURATION: "m8"}[kind]
    # The code -1 picks the last.
    values = np.array([*map(_as_measure, column["categories"]), None], dtype)[column["values"]]
    return {"kind": kind, "values": values}


def _from_objects(values: list[Any], name: str) -> Column:
    column = from_categories(values, name)
    categories = column["categories"]
    if any(isinstance(each, complex) for each in categories):
        raise ValueError(f"Complex data not supported: {name} holds complex numbers.")
    if all(isinstance(each, bool | np.bool_) for each in categories):
        return column
    return as_measures(column)


def from_array(values: np.ndarray, name: str) -> Column:
    if np.ma.isMaskedArray(values):
        return _from_objects(values.tolist(), name)
    if values.dtype.kind == "b":
        return coded(values.astype(np.int8), [False, True])
    if values.dtype.kind in _KINDS:
        return {"kind": _KINDS[values.dtype.kind], "values": values}
    return _from_objects(values.tolist(), name)


def table_of(columns: list[Column], names: list[Any] | None) -> dict[str, Any]:
    return {_MARK: columns, "names": names}


def table_of_array(array: np.ndarray, name: str) -> TableOperand:
    columns = [from_array(each, f"Column {k} of {name}") for k, each in enumerate(array.T)]
    return TableOperand(table_of(columns, None), name)


def table_of_numbers(arrays: list[np.ndarray], names: list[Any] | None) -> dict[str, Any]:
    return table_of([{"kind": NUMBER, "values": array} for array in arrays], names)


def arrays_of(table: dict[str, Any]) -> list[np.ndarray]:
    return [column["values"] for column in table[_MARK]]


def is_table(value: object) -> bool:
    """Whether ``value`` is the plain data of a table."""
    return isinstance(value, dict) and _MARK in value


def cut(column: Column, rows: slice) -> Column:
    return {**column, "values": column["values"][rows]}


def origin_of(column: Column) -> Any:
    """A time near the column's own, since seconds from 1970 would lose small differences."""
    values = column["values"]
    return np.fmin.reduce(values) if column["kind"] == TIME and len(values) else None


def as_floats(column: Column, origin: Any) -> np.ndarray:
    """Numbers as they are, codes for categories, and seconds for the rest; NaN where missing."""
    kind, values = column["kind"], column["values"]
    if kind == CATEGORY:
        return np.where(values < 0, np.nan, values)
    if kind == NUMBER:
        return values
    if kind == DURATION:
        return values / np.timedelta64(1, "s")
    # Whole seconds apart from their fractions: nanoseconds overflow in 292 years.
    whole, whole_origin = values.astype("M8[s]"), origin.astype("M8[s]")
    parts = whole - whole_origin, (values - whole) - (origin - whole_origin)
    return parts[0] / np.timedelta64(1, "s") + parts[1] / np.timedelta64(1, "s")


class TableOperand(Operand):
    """A table of at least one column. Its floats are codes and offsets of its own."""

    def __init__(self, data: dict[str, Any], name: str) -> None:
        self.table: list[Column] = data[_MARK]
        shape = len(self.table[0]["values"]), len(self.table)
        super().__init__(placeholder(shape, FLOAT64), name, data["names"])
        self.data, self.origins = data, [origin_of(column) for column in self.table]

    def read(self, items: Items, rows: slice) -> np.ndarray:
        columns = map(as_floats, (cut(column, rows) for column in self.table), self.origins)
        return np.stack(list(columns), axis=1, dtype=np.float64)[None]

    def has_same_rows(self, other: Operand) -> bool:
        if not isinstance(other, TableOperand) or self.shape != other.shape:
            return False
        return self is other or all(
            (own["kind"], own.get("categories")) == (theirs["kind"], theirs.get("categories"))
            and np.array_equal(own["values"], theirs["values"], equal_nan=True)
            for own, theirs in zip(self.table, other.table, strict=True)
        )

    def with_table(self, table: list[Column]) -> TableOperand:
        return TableOperand({**self.data, _MARK: table}, self.name)

    def data_of(self, rows: slice) -> Any:
        return {**self.data, _MARK: [cut(column, rows) for column in self.table]}

    def copy_of_data(self) -> Any:
        copies = [{**column, "values": np.array(column["values"])} for column in self.table]
        return {**self.data, _MARK: copies}
