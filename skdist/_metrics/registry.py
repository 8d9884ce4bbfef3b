"""The registry of metrics, which finds the record for whatever is passed as ``metric``."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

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
"""The built-in metrics, by their main names."""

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
    """A metric with its two rows the other way round."""

    metric: MetricArgument


MetricArgument: TypeAlias = str | Metric | Callable[..., Any] | Similarity | Exchanged
"""What may be passed as ``metric``. Only skdist itself passes the last two kinds."""


def _exchanged_spec(spec: MetricSpec) -> MetricSpec:
    """Return the record of the metric that takes its two rows the other way round."""
    if spec.symmetric or spec is PRECOMPUTED:
        return spec

    @functools.wraps(spec.build)  # The signature declares the parameters.
    def build(context: Context, /, **params: Any) -> AnyBoundMetric:
        bound_metric = spec.build(context, **params)
        if isinstance(bound_metric, BoundMetric):
            return replace(bound_metric, formula=bound_metric.formula.exchanged)
        if isinstance(bound_metric, BoundFunction):
            return replace(bound_metric, exchanged=True)
        return bound_metric

    return replace(spec, build=build)


def _scipy_function_spec(function: Callable[..., float], namesake: MetricSpec) -> MetricSpec:
    """Return the record for one of SciPy's own functions, whose built-in twin is ``namesake``.

    SciPy's ``cdist`` gives such a function estimated parameters, and floats in place of integers.
    """
    # The metrics without a gradient are those of counts and sets, which take integers as they are.
    needs_floats = namesake.differentiable

    def converted(row: np.ndarray) -> np.ndarray:
        return row.astype(float) if needs_floats and row.dtype.kind in "biu" else row

    @functools.wraps(function)
    def on_floats(x: np.ndarray, y: np.ndarray, /, **params: Any) -> float:
        return function(converted(x), converted(y), **params)

    return replace(function_spec(on_floats), fitter=namesake.fitter)


def _callable_spec(function: Callable[..., float]) -> MetricSpec:
    namesake = METRICS.get(getattr(function, "__name__", ""))
    is_from_scipy = getattr(function, "__module__", None) == "scipy.spatial.distance"
    if is_from_scipy and namesake is not None:
        return _scipy_function_spec(function, namesake)
    return function_spec(function)


def _unknown_metric(name: str) -> ValueError:
    nearest = difflib.get_close_matches(name.lower(), _BY_NAME)
    hint = f"Did you mean {' or '.join(map(repr, nearest))}? " if nearest else ""
    return ValueError(f"Unknown metric {name!r}. {hint}The metrics are {', '.join(METRICS)}.")


def find_spec(metric: MetricArgument) -> MetricSpec:
    """Return the record of a metric. A name may be an alias, in any letter case."""
    if isinstance(metric, str):
        spec = _BY_NAME.get(metric.lower())
        if spec is None:
            raise _unknown_metric(metric)
        return spec
    if isinstance(metric, Exchanged):
        return _exchanged_spec(find_spec(metric.metric))
    if isinstance(metric, Metric):
        return traced_spec(metric)
    if isinstance(metric, Similarity):
        return SIMILARITIES[metric.name]
    if callable(metric):
        return _callable_spec(metric)
    raise TypeError(
        f"metric must be a name, a skdist.Metric or a function of two rows, got {metric!r}."
    )
