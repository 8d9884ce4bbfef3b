"""From what a user passes as ``metric`` to its record."""

from __future__ import annotations

import difflib
import functools
from dataclasses import dataclass, replace
from typing import Any

from skdist._metrics import angular, distributions, gower, minkowski, missing, ratio, sets, whitened
from skdist._metrics.spec import (
    AnyRecipe,
    Context,
    FunctionRecipe,
    MetricRecord,
    PrecomputedRecipe,
    Recipe,
)
from skdist._metrics.user import Metric, function_record, traced_record

_FAMILIES = (minkowski, whitened, angular, ratio, distributions, sets, missing, gower)
METRICS = {record.name: record for family in _FAMILIES for record in family.RECORDS}


PRECOMPUTED = MetricRecord(
    "precomputed",
    lambda context: PrecomputedRecipe(),
    non_negative_input=True,
    symmetric=False,
    zero_diagonal=False,
    differentiable=False,
)
_BY_NAME = {
    name: record
    for record in (*METRICS.values(), PRECOMPUTED)
    for name in (record.name, *record.aliases)
}


@dataclass(frozen=True)
class Exchanged:
    """``metric`` with its two rows the other way round."""

    metric: Any


def _exchanged_record(record: MetricRecord) -> MetricRecord:
    @functools.wraps(record.build)
    def build(context: Context, /, **params: Any) -> AnyRecipe:
        recipe = record.build(context, **params)
        if isinstance(recipe, Recipe):
            return replace(recipe, formula=recipe.formula.exchanged)
        return replace(recipe, exchanged=True) if isinstance(recipe, FunctionRecipe) else recipe

    return record if record.symmetric or record is PRECOMPUTED else replace(record, build=build)


def _scipy_function_record(function: Any, namesake: MetricRecord) -> MetricRecord:
    """SciPy gives its own functions estimated parameters, and floats in place of integers."""

    @functools.wraps(function)
    def on_floats(*rows: Any, **params: Any) -> Any:
        widens = namesake.differentiable
        return function(
            *(row.astype(float) if widens and row.dtype.kind in "biu" else row for row in rows),
            **params,
        )

    return replace(function_record(on_floats), learn=namesake.learn)


def find_record(metric: Any) -> MetricRecord:
    if isinstance(metric, Exchanged):
        return _exchanged_record(find_record(metric.metric))
    if isinstance(metric, Metric):
        return traced_record(metric)
    if callable(metric):
        namesake = METRICS.get(getattr(metric, "__name__", ""))
        if namesake is None or getattr(metric, "__module__", None) != "scipy.spatial.distance":
            return function_record(metric)
        return _scipy_function_record(metric, namesake)
    if not isinstance(metric, str):
        raise TypeError(
            f"metric must be a name, a skdist.Metric or a function of two rows, got {metric!r}."
        )
    record = _BY_NAME.get(metric.lower())
    if record is None:
        nearest = difflib.get_close_matches(metric.lower(), _BY_NAME)
        hint = f"Did you mean {' or '.join(map(repr, nearest))}? " if nearest else ""
        raise ValueError(f"Unknown metric {metric!r}. {hint}The metrics are {', '.join(METRICS)}.")
    return record
