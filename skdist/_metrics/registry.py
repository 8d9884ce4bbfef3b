"""From what a user passes as ``metric`` to its record."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from skdist._metrics import (
    angular,
    compositional,
    distributions,
    gower,
    minkowski,
    missing,
    ratio,
    sets,
    whitened,
)
from skdist._metrics.similarities import SIMILARITIES, Similarity
from skdist._metrics.spec import (
    AnyBoundMetric,
    BoundFunction,
    BoundMetric,
    BoundPrecomputed,
    Context,
    MetricSpec,
)
from skdist._metrics.user import Metric, function_spec, traced_spec

_FAMILIES = (
    minkowski,
    whitened,
    angular,
    ratio,
    distributions,
    compositional,
    sets,
    missing,
    gower,
)
METRICS = {spec.name: spec for family in _FAMILIES for spec in family.SPECS}


PRECOMPUTED = MetricSpec(
    "precomputed",
    lambda context: BoundPrecomputed(),
    non_negative_input=True,
    symmetric=False,
    zero_diagonal=False,
    differentiable=False,
)
_BY_NAME = {
    name: spec for spec in (*METRICS.values(), PRECOMPUTED) for name in (spec.name, *spec.aliases)
}


@dataclass(frozen=True)
class Exchanged:
    """``metric`` with its two rows the other way round."""

    metric: MetricArgument


MetricArgument: TypeAlias = str | Metric | Callable[..., Any] | Similarity | Exchanged
"""What may be passed as ``metric``. Only skdist itself passes the last two kinds."""


def _exchanged_spec(spec: MetricSpec) -> MetricSpec:
    @functools.wraps(spec.build)
    def build(context: Context, /, **params: Any) -> AnyBoundMetric:
        bound_metric = spec.build(context, **params)
        if isinstance(bound_metric, BoundMetric):
            return replace(bound_metric, formula=bound_metric.formula.exchanged)
        return (
            replace(bound_metric, exchanged=True)
            if isinstance(bound_metric, BoundFunction)
            else bound_metric
        )

    return spec if spec.symmetric or spec is PRECOMPUTED else replace(spec, build=build)


def _scipy_function_spec(function: Any, namesake: MetricSpec) -> MetricSpec:
    """SciPy gives its own functions estimated parameters, and floats in place of integers."""

    @functools.wraps(function)
    def on_floats(*rows: Any, **params: Any) -> Any:
        widens = namesake.differentiable
        return function(
            *(row.astype(float) if widens and row.dtype.kind in "biu" else row for row in rows),
            **params,
        )

    return replace(function_spec(on_floats), fitter=namesake.fitter)


def find_spec(metric: Any) -> MetricSpec:
    if isinstance(metric, Exchanged):
        return _exchanged_spec(find_spec(metric.metric))
    if isinstance(metric, Metric):
        return traced_spec(metric)
    if isinstance(metric, Similarity):
        return SIMILARITIES[metric.name]
    if callable(metric):
        namesake = METRICS.get(getattr(metric, "__name__", ""))
        if namesake is None or getattr(metric, "__module__", None) != "scipy.spatial.distance":
            return function_spec(metric)
        return _scipy_function_spec(metric, namesake)
    if not isinstance(metric, str):
        raise TypeError(
            f"metric must be a name, a skdist.Metric or a function of two rows, got {metric!r}."
        )
    spec = _BY_NAME.get(metric.lower())
    if spec is None:
        nearest = difflib.get_close_matches(metric.lower(), _BY_NAME)
        hint = f"Did you mean {' or '.join(map(repr, nearest))}? " if nearest else ""
        raise ValueError(f"Unknown metric {metric!r}. {hint}The metrics are {', '.join(METRICS)}.")
    return spec
