"""Metrics of direction. Chords between unit vectors keep the small angles that 1 − x·y loses."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from skdist._inputs.operand import Operand
from skdist._metrics.minkowski import safe_range
from skdist._metrics.parameters import check_relative_weights, weigh
from skdist._metrics.spec import SQUARES, BoundMetric, Context, Euclidean, MetricSpec, Params
from skdist._metrics.steps import ROW_IN_RANGE, Rank, RowMap, ToSphere
from skdist._utils.reporting import warn
from skdist_kernels.expression import (
    Expr,
    X,
    Y,
    apply,
    at_least,
    at_most,
    largest,
    scalar,
    sqrt,
    square,
    substitute,
    total,
    vector,
    where,
)
from skdist_kernels.formula import BOUND, Formula

_SQUARED_CHORD = total(square(X - Y))
_COSINE_PRUNING_RADIUS = sqrt(2 * BOUND)


def chord_formula(euclidean: Euclidean) -> Formula:
    """The direct form for prepared rows no longer than 1, whose squares cannot overflow."""
    return Formula(substitute(euclidean.epilogue, {SQUARES: _SQUARED_CHORD}))


def _centred(row: Expr, weighted: bool) -> Expr:
    # The second mean removes what rounding left of the first, which counts far from the origin.
    rough = row - total(weigh(row, weighted) * (1 / scalar("total_w")))
    return rough - total(weigh(rough, weighted)) / scalar("total_w")


@cache
def unit_rows(centred: bool, weighted: bool, keeps_zero: bool) -> RowMap:
    row = ROW_IN_RANGE if centred or weighted else X
    row = _centred(row, weighted) if centred else row
    row = vector("root_w") * row if weighted else row
    row = row * (1 / at_least(largest(abs(row)), scalar("tiny")))  # Keeps the squares in range.
    norm = sqrt(total(square(row)))
    return RowMap(row * (1 / (where(norm.eq(0), 1, norm) if keeps_zero else norm)))


@cache
def _angle_parts(centred: bool, weighted: bool, keeps_zero: bool) -> tuple[Formula, RowMap, Any]:
    distance = at_most(SQUARES * 0.5, 2)
    if keeps_zero:
        # A zero row is half as far from a unit one as scikit-learn has it.
        sizes = largest(abs(X)), largest(abs(Y))
        one_is_zero = (sizes[0] * sizes[1]).eq(0) & (sizes[0] + sizes[1] > 0)
        distance = where(one_is_zero, 1, distance)
    euclidean = Euclidean(distance, rooted=False, angular=True)
    return chord_formula(euclidean), unit_rows(centred, weighted, keeps_zero), euclidean


def _angle(context: Context, w: Any, centred: bool) -> BoundMetric:
    w = check_relative_weights(w, context.n_features, context.sklearn)
    if not context.n_features:  # Rows with no features have no direction.
        return BoundMetric(Formula(_SQUARED_CHORD * math.nan))
    formula, step, euclidean = _angle_parts(centred, w is not None, context.sklearn and not centred)
    values: dict[str, Any] = safe_range(2, context.dtype)
    values |= {"total_w": context.n_features, "tiny": np.finfo(context.dtype).tiny}
    if w is not None:
        values |= {"w": w, "root_w": np.sqrt(w), "total_w": w.sum()}
    return BoundMetric(formula, values, (step,), euclidean, _COSINE_PRUNING_RADIUS)


def _cosine(context: Context, *, w: Any = None) -> BoundMetric:
    return _angle(context, w, centred=False)


def _correlation(context: Context, *, w: Any = None) -> BoundMetric:
    return _angle(context, w, centred=True)


def _spearman(context: Context) -> BoundMetric:
    pearson = _correlation(context)
    return replace(pearson, steps=(Rank(), *pearson.steps))


_HAVERSINE = Formula(2 * apply("atan", sqrt(_SQUARED_CHORD / total(square(X + Y)))))
_NEGATED_PRODUCT = Formula(0 - total(X * Y))


def _haversine(context: Context) -> BoundMetric:
    if context.n_features != 2:
        raise ValueError(
            "Haversine distance only valid in 2 dimensions, latitude and longitude in radians, "
            f"but got {context.n_features} features."
        )
    return BoundMetric(
        _HAVERSINE, steps=(ToSphere(),), pruning_radius=BOUND
    )  # A chord is within its arc.


def _warn_of_degrees(operand: Operand, params: Params) -> None:
    limits = np.array([math.pi / 2, 2 * math.pi]) * 1.001
    if any((abs(operand.read(*where).astype(float)) > limits).any() for where in operand.blocks()):
        warn(
            f"{operand.name} has a latitude beyond π/2 or a longitude beyond 2π, so it looks like "
            "degrees. haversine takes (latitude, longitude) in radians: use np.radians.",
        )


SPECS = (
    MetricSpec("cosine", _cosine, ("cos",), definition="1 − x·y / (‖x‖ ‖y‖)"),
    MetricSpec(
        "correlation",
        _correlation,
        ("co",),
        definition="cosine of x − mean(x) and y − mean(y)",
        nan_cause="a constant row has no variance",
    ),
    MetricSpec(
        "spearman",
        _spearman,
        definition="correlation of the ranks within x and within y",
        differentiable=False,
        nan_cause="a constant row has no variance",
    ),
    MetricSpec(
        "haversine",
        _haversine,
        definition="the great-circle angle between x and y",
        check_input=_warn_of_degrees,
    ),
    MetricSpec(
        "neg_inner_product",
        lambda context: BoundMetric(_NEGATED_PRODUCT),
        definition="−x·y",
        zero_diagonal=False,
        signed=True,
        nan_cause="products overflowed",
    ),
)
