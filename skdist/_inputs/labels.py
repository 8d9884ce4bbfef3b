"""What the names of columns mean: for two frames, and for a parameter that has labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from skdist._inputs.operand import Operand
from skdist._utils.options import is_instance
from skdist._utils.reporting import warn


def check_column_order(x: Operand, y: Operand) -> None:
    if not (x.columns and y.columns) or x.columns == y.columns:
        return
    if set(x.columns) == set(y.columns):
        raise ValueError(
            f"{x.name} and {y.name} have the same columns in another order: {x.columns} and "
            f"{y.columns}. Columns match by position, so select those of {y.name} in the order "
            f"of {x.name}."
        )
    in_y = set(y.columns)
    moved = [own for own, other in zip(x.columns, y.columns) if own != other and own in in_y]
    if moved:
        warn(
            f"Columns match by position, but {x.name} and {y.name} have {moved[:5]} in different "
            "places. Give both the same columns in one order, or pass arrays."
        )


def _places(labels: list[Any], columns: list[Any], name: str, may_lack: bool) -> list[int] | None:
    """Where each column stands among the labels, or None if they are to match by position."""
    places = {label: place for place, label in enumerate(labels)}
    lacking = [column for column in columns if column not in places]
    if labels == columns or len(lacking) == len(columns):
        return None
    # pandas gives these labels to a series that was made with none.
    if lacking and (may_lack or labels == list(range(len(labels)))):
        return None
    if lacking:
        raise ValueError(
            f"{name} is matched to the columns by its labels, but has none for {lacking[:5]}. "
            "Add them, or pass an array to match by position."
        )
    if len(places) < len(labels):
        raise ValueError(f"{name} has a label twice. Pass an array to match by position.")
    return [places[column] for column in columns]


def in_column_order(name: str, value: Any, columns: list[Any], may_lack: bool) -> Any:
    """A parameter with labels, in the order of the columns. Any other is returned as it is.

    ``may_lack`` leaves one that has labels for only some columns to the metric.
    """
    if is_instance(value, "pandas", "DataFrame"):
        axes = [_places(list(axis), columns, name, may_lack) for axis in value.axes]
        return value.iloc[axes[0] or slice(None), axes[1] or slice(None)]
    if is_instance(value, "pandas", "Series"):
        places = _places(list(value.index), columns, name, may_lack)
        return value if places is None else value.iloc[places]
    if isinstance(value, Mapping) and not may_lack and not value.keys().isdisjoint(columns):
        _places(list(value), columns, name, may_lack)
        return [value[column] for column in columns]
    return value
