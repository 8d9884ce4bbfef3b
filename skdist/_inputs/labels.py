"""What the names of columns mean: between two frames, and for a parameter that has labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from skdist._inputs.operand import Operand
from skdist._inputs.types import ColumnNames
from skdist._utils.options import is_instance
from skdist._utils.reporting import warn

MAX_LISTED_COLUMNS = 5
"""A message names no more columns than this."""


def check_column_order(x: Operand, y: Operand) -> None:
    """Raise if two frames have the same columns in another order, and warn if some have moved."""
    if not (x.columns and y.columns) or x.columns == y.columns:
        return
    names_in_y = set(y.columns)
    if set(x.columns) == names_in_y:
        raise ValueError(
            f"{x.name} and {y.name} have the same columns in another order: {x.columns} and "
            f"{y.columns}. Columns match by position, so select those of {y.name} in the order "
            f"of {x.name}."
        )
    moved = [
        x_name
        for x_name, y_name in zip(x.columns, y.columns)
        if x_name != y_name and x_name in names_in_y
    ]
    if moved:
        warn(
            f"Columns match by position, but {x.name} and {y.name} have "
            f"{moved[:MAX_LISTED_COLUMNS]} in different places. Give both the same columns in one "
            "order, or pass arrays."
        )


def _label_positions(
    labels: ColumnNames, columns: ColumnNames, name: str, may_lack: bool
) -> list[int] | slice:
    """Return the index that puts a parameter's labels in the order of the columns.

    It is ``slice(None)`` where the parameter is to match the columns by position.
    """
    unchanged = slice(None)
    position_of = {label: position for position, label in enumerate(labels)}
    lacking = [column for column in columns if column not in position_of]
    if labels == columns or len(lacking) == len(columns):
        return unchanged
    if lacking:
        # pandas labels a series 0, 1, 2, ... if it was made without labels.
        has_default_labels = labels == list(range(len(labels)))
        if may_lack or has_default_labels:
            return unchanged
        raise ValueError(
            f"{name} is matched to the columns by its labels, but has none for "
            f"{lacking[:MAX_LISTED_COLUMNS]}. Add them, or pass an array to match by position."
        )
    if len(position_of) < len(labels):
        raise ValueError(f"{name} has a label twice. Pass an array to match by position.")
    return [position_of[column] for column in columns]


def in_column_order(name: str, value: Any, columns: ColumnNames, may_lack: bool) -> Any:
    """Return a parameter that has labels in the order of the columns, and any other as it is.

    If ``may_lack`` is true, a parameter may have labels for only some of the columns. It is then
    returned as it is, for the metric to complete.
    """
    if is_instance(value, "pandas", "DataFrame"):
        row_order = _label_positions(list(value.index), columns, name, may_lack)
        column_order = _label_positions(list(value.columns), columns, name, may_lack)
        return value.iloc[row_order, column_order]
    if is_instance(value, "pandas", "Series"):
        order = _label_positions(list(value.index), columns, name, may_lack)
        return value if isinstance(order, slice) else value.iloc[order]
    if isinstance(value, Mapping) and not may_lack and not value.keys().isdisjoint(columns):
        _label_positions(list(value), columns, name, may_lack)  # It raises if a column is lacking.
        return [value[column] for column in columns]
    return value
