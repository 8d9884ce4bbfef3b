"""Metrics of direction. Chords between unit vectors keep the small angles that 1 − x·y loses."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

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
"""Between unit rows 1 − x·y is ‖x − y‖² / 2, so the chord is the root of twice the distance."""

_MAX_COSINE_DISTANCE = 2

_HAVERSINE = Formula(2 * apply("atan", sqrt(_SQUARED_CHORD / total(square(X + Y)))))
"""The angle between unit vectors is 2·atan(‖x − y‖ / ‖x + y‖), accurate near 0 and near π."""

_NEGATED_PRODUCT = Formula(0 - total(X * Y))  # Unlike a negation, this never gives −0.

_RADIAN_LIMITS = np.array([math.pi / 2, 2 * math.pi]) * 1.001
"""The largest latitude and longitude in radians, with slack for values that were rounded up."""


def chord_formula(euclidean: Euclidean) -> Formula:
    """Build the direct form for prepared rows no longer than 1, whose squares cannot overflow."""
    return Formula(substitute(euclidean.epilogue, {SQUARES: _SQUARED_CHORD}))


def _centred(row: Expr, weighted: bool) -> Expr:
    """Subtract a row's mean twice. The second pass removes the rounding error of the first."""
    total_weight = scalar("total_w")
    roughly_centred = row - total(weigh(row, weighted) * (1 / total_weight))
    return roughly_centred - total(weigh(roughly_centred, weighted)) / total_weight


@cache
def unit_rows(centred: bool, weighted: bool, keeps_zero: bool) -> RowMap:
    """Build the step that scales rows to length 1. A zero row gives NaN, unless ``keeps_zero``."""
    row = ROW_IN_RANGE if centred or weighted else X
    if centred:
        row = _centred(row, weighted)
    if weighted:
        row = vector("root_w") * row
    # Dividing by the largest value first keeps the squares in range.
    row = row * (1 / at_least(largest(abs(row)), scalar("tiny")))
    norm = sqrt(total(square(row)))
    if keeps_zero:
        norm = where(norm.eq(0), 1, norm)
    return RowMap(row * (1 / norm))


@cache
def _cosine_of_unit_rows(keeps_zero: bool) -> BoundMetric:
    """Build the cosine distance between rows that are of unit length already."""
    distance = at_most(SQUARES * 0.5, _MAX_COSINE_DISTANCE)
    if keeps_zero:
        # The chord puts a zero row at 1/2 from a unit row, where scikit-learn has 1.
        x_size = largest(abs(X))
        y_size = largest(abs(Y))
        only_one_is_zero = (x_size * y_size).eq(0) & (x_size + y_size > 0)
        distance = where(only_one_is_zero, 1, distance)
    euclidean = Euclidean(distance, rooted=False, angular=True)
    return BoundMetric(
        chord_formula(euclidean), euclidean=euclidean, pruning_radius=_COSINE_PRUNING_RADIUS
    )


def _bind_angle(context: Context, w: ArrayLike | None, centred: bool) -> BoundMetric:
    """Bind cosine, or correlation if the rows are ``centred``."""
    weights = check_relative_weights(w, context.n_features, context.sklearn)
    if not context.n_features:  # Rows with no features have no direction.
        return BoundMetric(Formula(_SQUARED_CHORD * math.nan))
    values = safe_range(2, context.dtype)
    values["total_w"] = context.n_features if weights is None else weights.sum()
    values["tiny"] = np.finfo(context.dtype).tiny
    if weights is not None:
        values["w"] = weights
        values["root_w"] = np.sqrt(weights)
    keeps_zero = context.sklearn and not centred
    step = unit_rows(centred, weights is not None, keeps_zero)
    return replace(_cosine_of_unit_rows(keeps_zero), values=values, steps=(step,))


def _cosine(context: Context, *, w: ArrayLike | None = None) -> BoundMetric:
    return _bind_angle(context, w, centred=False)


def _correlation(context: Context, *, w: ArrayLike | None = None) -> BoundMetric:
    return _bind_angle(context, w, centred=True)


def _spearman(context: Context) -> BoundMetric:
    pearson = _correlation(context)
    return replace(pearson, steps=(Rank(), *pearson.steps))


def _haversine(context: Context) -> BoundMetric:
    if context.n_features != 2:
        raise ValueError(
            "Haversine distance only valid in 2 dimensions, latitude and longitude in radians, "
            f"but got {context.n_features} features."
        )
    # A chord is no longer than its arc, so the bound itself is a pruning radius.
    return BoundMetric(_HAVERSINE, steps=(ToSphere(),), pruning_radius=BOUND)


def _warn_of_degrees(operand: Operand, params: Params) -> None:
    for items, rows in operand.blocks():
        angles = operand.read(items, rows).astype(float, copy=False)
        if np.count_nonzero(abs(angles) > _RADIAN_LIMITS):
            warn(
                f"{operand.name} has a latitude beyond π/2 or a longitude beyond 2π, so it looks "
                "like degrees. haversine takes (latitude, longitude) in radians: use np.radians.",
            )
            return


SPECS = (
    MetricSpec("cosine", _cosine, aliases=("cos",), definition="1 − x·y / (‖x‖ ‖y‖)"),
    MetricSpec(
        "correlation",
        _correlation,
        aliases=("co",),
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
