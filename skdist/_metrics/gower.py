"""Gower's distance: the mean, over the columns that both rows have, of a difference in [0, 1]."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from skdist._inputs.operand import Operand
from skdist._inputs.tables import CATEGORY, TableOperand
from skdist._metrics.fitting import ParameterFitter
from skdist._metrics.parameters import WEIGHT, as_floats, check_relative_weights, check_vector
from skdist._metrics.spec import BoundMetric, Context, MetricSpec, Params
from skdist._metrics.table_coding import encode_tables
from skdist._utils.options import is_integer
from skdist_kernels.expression import X, Y, at_most, isnan, total, vector, where
from skdist_kernels.formula import Formula


@cache
def _formula(weighted: bool) -> Formula:
    """Over a range of 0 any gap is capped at 1, which is how categories match or differ."""
    gap = abs(X - Y)
    share = where(gap > 0, at_most(gap / vector("ranges"), 1), 0)
    present = where(isnan(gap), 0, WEIGHT if weighted else 1)
    return Formula(total(WEIGHT * share if weighted else share) / total(present))


def _position(parameter: str, key: Any, operand: Operand) -> int:
    """The place of a column that is given by its name, or else by its position."""
    names, count = operand.columns or [], operand.n_features
    if key in names:
        return names.index(key)
    if is_integer(key) and -count <= key < count:
        return int(key)
    known = f"the columns {names}" if names else f"{count} columns without names"
    raise ValueError(f"{parameter} names the column {key!r}, but {operand.name} has {known}.")


def _named_columns(parameter: str, given: Any, operand: Operand) -> np.ndarray:
    """A mask, from a mask or from a list of names or positions."""
    mask = np.zeros(operand.n_features, bool)
    if given is None:
        return mask
    if isinstance(given, str) or not np.iterable(given):
        raise TypeError(
            f"{parameter} must be a list of column names or positions, or a boolean mask, "
            f"got {given!r}."
        )
    keys = list(given)
    if not keys or not all(isinstance(key, bool | np.bool_) for key in keys):
        mask[[_position(parameter, key, operand) for key in keys]] = True
        return mask
    if len(keys) != len(mask):
        raise ValueError(
            f"{parameter} must have one flag for each of the {len(mask)} features, got {len(keys)}."
        )
    return mask | keys


def _categorical_mask(params: Params, operand: Operand) -> np.ndarray:
    """The columns that match or differ. An ordinal one counts by its codes, which are ranks."""
    mask = _named_columns("categorical", params.get("categorical"), operand)
    ordinal = _named_columns("ordinal", params.get("ordinal"), operand)
    table = operand.table if isinstance(operand, TableOperand) else []
    for k in np.flatnonzero(ordinal):
        where_in = f"column {operand.columns[k] if operand.columns else int(k)!r} of {operand.name}"
        if mask[k]:
            raise ValueError(f"Both ordinal and categorical name {where_in}. Choose one.")
        if not (table and table[k].get("ordered")):
            raise ValueError(
                f"ordinal names {where_in}, which has no declared order. Make it an ordered "
                "pandas.Categorical or a polars.Enum. Numbers count by their value without it."
            )
    if table:
        mask |= [column["kind"] == CATEGORY for column in table]
    return mask & ~ordinal


def _in_seconds(value: Any) -> Any:
    if isinstance(value, np.timedelta64):
        return value / np.timedelta64(1, "s")
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


def _has_names(given: Any) -> bool:
    """Whether it is a dict, or a pandas Series with labels, such as ``frame.std()`` gives."""
    is_series = hasattr(given, "keys") and not all(map(is_integer, given.keys()))
    return is_series or isinstance(given, Mapping)


def _by_column(parameter: str, given: Any, operand: Operand, default: float) -> np.ndarray:
    """One number for each column, from as many or from a dict that has some."""
    values = [default] * operand.n_features
    if _has_names(given):
        for key, value in given.items():
            values[_position(parameter, key, operand)] = _in_seconds(value)
    elif isinstance(given, list | tuple):
        values = [_in_seconds(value) for value in given]
    elif given is not None:
        values = given
    return as_floats(parameter, values)


_Ends = tuple[np.ndarray, np.ndarray]
"""The lowest and highest of each column's finite values, and NaN if there are none."""


def _ends(block: np.ndarray) -> _Ends:
    block[np.isinf(block)] = np.nan
    return np.fmin.reduce(block), np.fmax.reduce(block)


def _merge(a: _Ends, b: _Ends) -> _Ends:
    return np.fmin(a[0], b[0]), np.fmax(a[1], b[1])


def _given(params: Params, references: Operand) -> tuple[np.ndarray, np.ndarray]:
    """Which columns are categorical, and the ranges, with NaN for those yet to be measured."""
    categorical = _categorical_mask(params, references)
    ranges = _by_column("ranges", params.get("ranges"), references, np.nan)
    check_vector("ranges", np.where(np.isnan(ranges), 0, ranges), references.n_features)
    return categorical, np.where(categorical, 0, ranges)


def _lacks_ranges(params: Params, references: Operand) -> bool:
    return bool(np.isnan(_given(params, references)[1]).any())


def _complete(params: Params, references: Operand, ends: _Ends | None) -> Params:
    categorical, ranges = _given(params, references)
    with np.errstate(over="ignore"):
        measured = 0 if ends is None else np.fmax(ends[1] - ends[0], 0)
    ranges = np.where(np.isnan(ranges), measured, ranges)
    learned = {**params, "categorical": categorical, "ranges": ranges}
    if params.get("ordinal") is not None:
        learned["ordinal"] = _named_columns("ordinal", params["ordinal"], references)
    if _has_names(params.get("w")):
        learned["w"] = _by_column("w", params["w"], references, 1)
    return learned


def _gower(
    context: Context,
    *,
    ranges: Any = None,
    categorical: Any = None,
    ordinal: Any = None,
    w: Any = None,
) -> BoundMetric:
    """It is given what :func:`_complete` made of the parameters."""
    too_wide = ranges > float(np.finfo(context.dtype).max)
    if too_wide.any():
        raise ValueError(
            f"The range of column {too_wide.argmax()} is too large for {context.dtype}. "
            "Scale that column down."
        )
    w = check_relative_weights(w, context.n_features, context.sklearn)
    return BoundMetric(_formula(w is not None), {"ranges": ranges, "w": w})


SPECS = (
    MetricSpec(
        "gower",
        _gower,
        definition="mean of min(|x − y| / range, 1), or of x ≠ y for categories",
        fitter=ParameterFitter(_lacks_ranges, _ends, _merge, _complete),
        fits_on_both=False,
        encode=encode_tables,
        zero_diagonal=False,
        differentiable=False,
        allows_nan=True,
        takes_tables=True,
        nan_cause="every feature is missing in one row or the other",
    ),
)
