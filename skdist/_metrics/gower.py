"""Gower's distance: the mean, over the columns that both rows have, of a difference in [0, 1]."""

from __future__ import annotations

import datetime
from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skdist._inputs.operand import Operand
from skdist._inputs.tables import CATEGORY, TableOperand
from skdist._metrics.fitting import ParameterFitter
from skdist._metrics.gower_warnings import warn_of_constant_columns, warn_of_numbers_as_text
from skdist._metrics.parameters import (
    WEIGHT,
    as_floats,
    check_relative_weights,
    check_vector,
    check_weights,
    weigh,
)
from skdist._metrics.spec import BoundMetric, Context, MetricSpec, Params
from skdist._metrics.table_coding import encode_tables
from skdist._utils.options import is_integer
from skdist_kernels.expression import X, Y, at_most, isnan, total, vector, where
from skdist_kernels.formula import Formula


@cache
def _formula(weighted: bool) -> Formula:
    """Build the formula, in which a column of categories is one of codes with a range of 0.

    Any gap over that range is infinite and is capped at 1, so the codes only match or differ.
    """
    gap = abs(X - Y)
    difference = where(gap > 0, at_most(gap / vector("ranges"), 1), 0)
    weight_if_present = where(isnan(gap), 0, WEIGHT if weighted else 1)
    return Formula(total(weigh(difference, weighted)) / total(weight_if_present))


def _column_position(parameter: str, key: Any, operand: Operand) -> int:
    """Return the position of a column that is given by its name, or else by its position."""
    names = operand.columns or []
    n_features = operand.n_features
    if key in names:
        return names.index(key)
    if is_integer(key) and -n_features <= key < n_features:
        return int(key)
    known = f"the columns {names}" if names else f"{n_features} columns without names"
    raise ValueError(f"{parameter} names the column {key!r}, but {operand.name} has {known}.")


def _column_mask(parameter: str, params: Params, operand: Operand) -> np.ndarray:
    """Read a parameter that selects columns, by a boolean mask or by names or positions."""
    given = params.get(parameter)
    mask = np.zeros(operand.n_features, bool)
    if given is None:
        return mask
    if isinstance(given, str) or not np.iterable(given):
        raise TypeError(
            f"{parameter} must be a list of column names or positions, or a boolean mask, "
            f"got {given!r}."
        )
    keys = list(given)
    is_mask = len(keys) > 0 and all(isinstance(key, bool | np.bool_) for key in keys)
    if not is_mask:
        for key in keys:
            mask[_column_position(parameter, key, operand)] = True
        return mask
    if len(keys) != len(mask):
        raise ValueError(
            f"{parameter} must have one flag for each of the {len(mask)} features, got {len(keys)}."
        )
    return np.array(keys, bool)


def _check_ordinal_column(position: int, operand: Operand, is_named_categorical: bool) -> None:
    label: Hashable = operand.columns[position] if operand.columns else position
    column_name = f"column {label!r} of {operand.name}"
    if is_named_categorical:
        raise ValueError(f"Both ordinal and categorical name {column_name}. Choose one.")
    if not (isinstance(operand, TableOperand) and operand.table[position].get("ordered")):
        raise ValueError(
            f"ordinal names {column_name}, which has no declared order. Make it an ordered "
            "pandas.Categorical or a polars.Enum. Numbers count by their value without it."
        )


def _categorical_mask(params: Params, operand: Operand) -> np.ndarray:
    """Return which columns match or differ. An ordinal one counts by its codes, which are ranks."""
    is_categorical = _column_mask("categorical", params, operand)
    is_ordinal = _column_mask("ordinal", params, operand)
    for position in np.flatnonzero(is_ordinal).tolist():
        _check_ordinal_column(position, operand, is_categorical[position])
    if isinstance(operand, TableOperand):
        is_categorical |= [column["kind"] == CATEGORY for column in operand.table]
    return is_categorical & ~is_ordinal


def _in_seconds(value: object) -> object:
    """Convert a duration to seconds, and return anything else as it is."""
    if isinstance(value, np.timedelta64):
        return value / np.timedelta64(1, "s")
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return value


def _is_keyed_by_column(given: object) -> bool:
    """Return whether a parameter is a dict, or a Series with labels such as ``frame.std()``."""
    if isinstance(given, Mapping):
        return True
    return hasattr(given, "keys") and not all(map(is_integer, given.keys()))


def _number_per_column(
    parameter: str, params: Params, operand: Operand, default: float
) -> np.ndarray:
    """Read a parameter that has a number for each column, or a dict of numbers for some."""
    given: Any = params.get(parameter)
    if given is None:
        return np.full(operand.n_features, default)
    if _is_keyed_by_column(given):
        values: list[object] = [default] * operand.n_features
        for key, value in given.items():
            values[_column_position(parameter, key, operand)] = _in_seconds(value)
        return as_floats(parameter, values)
    if isinstance(given, list | tuple):
        return as_floats(parameter, [_in_seconds(value) for value in given])
    return as_floats(parameter, given)


class _Extremes(NamedTuple):
    """The lowest and the highest finite value of each column, or NaN if it has none."""

    lowest: np.ndarray
    highest: np.ndarray


def _extremes_of(block: np.ndarray) -> _Extremes:
    block[np.isinf(block)] = np.nan
    return _Extremes(lowest=np.fmin.reduce(block), highest=np.fmax.reduce(block))


def _merge_extremes(first: _Extremes, second: _Extremes) -> _Extremes:
    return _Extremes(
        lowest=np.fmin(first.lowest, second.lowest), highest=np.fmax(first.highest, second.highest)
    )


def _given_ranges(params: Params, references: Operand, is_categorical: np.ndarray) -> np.ndarray:
    """Return the range of each column: 0 for categories, and NaN if it is yet to be measured."""
    ranges = _number_per_column("ranges", params, references, default=np.nan)
    check_vector("ranges", np.where(np.isnan(ranges), 0, ranges), references.n_features)
    return np.where(is_categorical, 0, ranges)


def _lacks_ranges(params: Params, references: Operand) -> bool:
    ranges = _given_ranges(params, references, _categorical_mask(params, references))
    return bool(np.isnan(ranges).any())


def _complete_params(params: Params, references: Operand, extremes: _Extremes | None) -> Params:
    """Return the parameters as arrays with one entry a column, and with all ranges measured."""
    is_categorical = _categorical_mask(params, references)
    ranges = _given_ranges(params, references, is_categorical)
    measured = np.zeros(references.n_features)
    if extremes is not None:
        with np.errstate(over="ignore"):
            # fmax turns the NaN of a column without values into 0.
            measured = np.fmax(extremes.highest - extremes.lowest, 0)
    completed = dict(params)
    completed["categorical"] = is_categorical
    completed["ranges"] = np.where(np.isnan(ranges), measured, ranges)
    if params.get("ordinal") is not None:
        completed["ordinal"] = _column_mask("ordinal", params, references)
    if _is_keyed_by_column(params.get("w")):
        completed["w"] = _number_per_column("w", params, references, default=1.0)
    # The completed mask lists the columns of text, so a fitted estimator warns in fit alone.
    warn_of_numbers_as_text(references, _column_mask("categorical", params, references))
    return completed


def _encode(x: Operand, y: Operand, dtype: np.dtype, params: Params) -> tuple[Operand, Operand]:
    """Give both operands one coding, and warn if a column without a range changes the result."""
    coded_x, coded_y = encode_tables(x, y, params["categorical"])
    lacks_range = (params["ranges"] == 0) & ~params["categorical"]
    if lacks_range.any():
        weights = check_weights(params.get("w"), y.n_features)
        if weights is not None:
            lacks_range &= weights > 0
        names = y.columns or x.columns
        warn_of_constant_columns(coded_x, coded_y, np.flatnonzero(lacks_range), names)
    return coded_x, coded_y


def _gower(
    context: Context,
    *,
    ranges: np.ndarray,
    categorical: np.ndarray,
    ordinal: np.ndarray | None = None,
    w: ArrayLike | None = None,
) -> BoundMetric:
    """Bind the parameters as :func:`_complete_params` left them.

    ``categorical`` and ``ordinal`` have done their work in ``ranges``. They are listed because
    this signature declares the metric's parameters.
    """
    is_too_wide = ranges > float(np.finfo(context.dtype).max)
    if is_too_wide.any():
        raise ValueError(
            f"The range of column {is_too_wide.argmax()} is too large for {context.dtype}. "
            "Scale that column down."
        )
    weights = check_relative_weights(w, context.n_features, context.sklearn)
    return BoundMetric(_formula(weights is not None), values={"ranges": ranges, "w": weights})


SPECS = (
    MetricSpec(
        name="gower",
        build=_gower,
        definition="mean of min(|x − y| / range, 1), or of x ≠ y for categories",
        fitter=ParameterFitter(
            is_needed=_lacks_ranges,
            summarise=_extremes_of,
            merge=_merge_extremes,
            complete=_complete_params,
        ),
        fits_on_both=False,
        encode=_encode,
        zero_diagonal=False,
        differentiable=False,
        allows_nan=True,
        takes_tables=True,
        nan_cause="every feature is missing in one row or the other",
    ),
)
