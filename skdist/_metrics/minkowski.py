"""The Minkowski family: (Σ w·|x − y|ᵖ)^(1/p)."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from skdist._metrics.parameters import WEIGHT, as_floats, check_vector, check_weights, weigh
from skdist._metrics.spec import SQUARES, BoundMetric, Context, Euclidean, MetricSpec, Params
from skdist._metrics.steps import RowMap
from skdist._utils.options import check_flag, check_number
from skdist_kernels.expression import (
    MAX_ROUGH_POWER,
    Expr,
    X,
    Y,
    apply,
    as_expr,
    is_multiplied_out,
    isnan,
    largest,
    power,
    scalar,
    sqrt,
    square,
    total,
    vector,
    where,
    with_rough_ends,
)
from skdist_kernels.formula import BOUND, Formula

LOW, HIGH = scalar("low"), scalar("high")
"""The range in which a sum of powers has lost nothing to underflow or overflow."""
_COARSE = scalar("coarse")
_EUCLIDEAN = {False: Euclidean(sqrt(SQUARES), rooted=True), True: Euclidean(SQUARES, rooted=False)}
_LOOSE_BOUND = BOUND + scalar("tiny")  # Light weights can make a value underflow.
_PRUNING_RADIUS = {
    False: _LOOSE_BOUND * scalar("stretch"),
    True: sqrt(_LOOSE_BOUND) * scalar("stretch"),
}
_WRAP = RowMap(apply("fmod", X, vector("period")))
_NEAREST_IMAGE = (X - Y) - vector("box") * apply("round", (X - Y) * vector("per_box"))


def safe_range(p: float, dtype: np.dtype, w: np.ndarray | None = None) -> dict[str, float]:
    """The values of the scalars that :func:`guarded` reads."""
    info = np.finfo(dtype)
    used = np.ones(1) if w is None or not w.any() else w[w > 0]
    if used.min() < float(info.tiny):  # The weight itself has underflowed, though not its root.
        return {"low": math.inf, "high": 0, "coarse": math.inf}
    # Every feature may lose a whole term at the bottom of the range.
    low = 2**14 * float(info.tiny / info.eps) * max(float(used.max()), 1.0)
    # Two different numbers, each zero or at least this large, have a term of at least `low`.
    coarse = 4 * (low / min(float(used.min()), 1.0)) ** (1 / p) / float(info.eps)
    return {"low": low, "high": float(info.max) / 4, "coarse": coarse}


def _is_coarse(row: Expr) -> Expr:
    return largest(abs(where(abs(row) < _COARSE, row, 0))).eq(0)


def guarded(powers: Expr, value: Expr, rescaled: Expr, plain: bool = True) -> Formula:
    """``value`` while its sum of ``powers`` stays in range, and ``rescaled`` otherwise.

    Between ``plain`` differences of coarse rows a sum of 0 is exact, which keeps duplicates fast.
    """
    in_range = (powers >= LOW) & (powers <= HIGH)
    exact_zero = powers.eq(0) & _is_coarse(X) & _is_coarse(Y)
    return Formula(value, (in_range, exact_zero) if plain else (in_range,), Formula(rescaled))


def scale_of(size: Expr) -> Expr:
    """The largest ``size``, or 1 where dividing by that would turn 0 or infinity into NaN."""
    top = largest(abs(size))
    return where((top > 0) & (top < math.inf), top, 1)


def _root(powers: Expr, p: float | None) -> Expr:
    if p in (1, 2):
        return sqrt(powers) if p == 2 else powers
    return square(powers) if p == 0.5 else power(powers, scalar("per_p"))


@lru_cache(maxsize=128)
def _formula(
    p: float | None, squared: bool, weighted: bool, periodic: bool, rough: bool
) -> Formula:
    """``p`` is None where it is known only at run time."""
    delta = _NEAREST_IMAGE if periodic else X - Y
    if p == 0:
        return Formula(total(weigh(where(isnan(delta), delta, where(delta.eq(0), 0, 1)), weighted)))
    if p == math.inf:
        return Formula(largest(abs(where(WEIGHT > 0, delta, 0) if weighted else delta)))

    def raised(size: Expr) -> Expr:
        if p is None:
            return power(abs(size), scalar("p"))
        return power(size if p % 2 == 0 else abs(size), p)

    def epilogue(powers: Expr) -> Expr:
        return powers if squared else _root(powers, p)

    term = with_rough_ends(raised(delta)) if rough else raised(delta)
    powers = total((WEIGHT * delta) * delta if weighted and p == 2 else weigh(term, weighted))
    if p == 1 and not weighted:
        return Formula(powers)
    size = vector("root_w") * delta if weighted else delta
    scale = scale_of(size)
    rescaled = epilogue(total(raised(size / scale))) * scale * (scale if squared else as_expr(1))
    return guarded(powers, epilogue(powers), rescaled, plain=not periodic)


def _box_values(boxsize: Any, n_features: int) -> dict[str, np.ndarray]:
    sizes = as_floats("boxsize", boxsize)
    sizes = np.full(n_features, sizes) if sizes.ndim == 0 else sizes
    sizes = check_vector("boxsize", sizes, n_features, finite=False)
    period = np.where(sizes > 0, sizes, np.inf)
    return {"period": period, "box": np.where(period < np.inf, period, 0), "per_box": 1 / period}


def bind_norm(
    context: Context, p: float, w: Any = None, boxsize: Any = None, squared: bool = False
) -> BoundMetric:
    w = check_weights(w, context.n_features)
    values: dict[str, Any] = {"w": w}
    fixed = p in (0, math.inf) or is_multiplied_out(p)
    rough = not fixed and 1 < p <= MAX_ROUGH_POWER
    formula = _formula(p if fixed else None, squared, w is not None, boxsize is not None, rough)
    if 0 < p < math.inf:
        values |= {"p": p, "per_p": 1 / p}
    if 0 < p < 1:
        # These powers cannot leave the range, while a rescaled difference could.
        formula = Formula(formula.value)
    elif 1 <= p < math.inf:
        values |= safe_range(p, context.dtype, w) | {"root_w": None if w is None else w ** (1 / p)}
    steps = () if boxsize is None else (_WRAP,)
    if boxsize is not None:
        values |= _box_values(boxsize, context.n_features)
    euclidean = _EUCLIDEAN[squared] if p == 2 and w is None and boxsize is None else None
    if p < 1 or not (w is None or w.all()):
        return BoundMetric(formula, values, steps, euclidean)
    # No weight shrinks a norm more than the lightest, and only one above p = 2 is below euclidean.
    lightest = 1 if w is None else float(w.min(initial=1e300)) ** (1 / p)
    values["stretch"] = context.n_features ** max(1 / 2 - 1 / p, 0) / lightest
    values["tiny"] = np.finfo(context.dtype).tiny
    return BoundMetric(formula, values, steps, euclidean, _PRUNING_RADIUS[squared])


def _euclidean(
    context: Context, *, w: Any = None, boxsize: Any = None, squared: Any = False
) -> BoundMetric:
    return bind_norm(context, 2, w, boxsize, check_flag("squared", squared))


def _sqeuclidean(context: Context, *, w: Any = None, boxsize: Any = None) -> BoundMetric:
    return bind_norm(context, 2, w, boxsize, squared=True)


def _cityblock(context: Context, *, w: Any = None, boxsize: Any = None) -> BoundMetric:
    return bind_norm(context, 1, w, boxsize)


def _chebyshev(context: Context, *, w: Any = None, boxsize: Any = None) -> BoundMetric:
    return bind_norm(context, math.inf, w, boxsize)


def _minkowski(context: Context, *, p: Any = 2, w: Any = None, boxsize: Any = None) -> BoundMetric:
    p = check_number("p", p)
    if 0 < p < math.inf:
        # No result changes beyond these, while p or 1 / p would overflow.
        p = min(max(p, 1e-30), 1e30)
    return bind_norm(context, p, w, boxsize)


def _steepness(params: Params) -> float:
    p = float(params.get("p", 2))
    return p if p < math.inf else 1


SPECS = (
    MetricSpec("euclidean", _euclidean, ("l2", "e", "eu", "euclid"), definition="√Σ (x − y)²"),
    MetricSpec("sqeuclidean", _sqeuclidean, ("sqe", "sqeuclid"), definition="Σ (x − y)²"),
    MetricSpec(
        "cityblock", _cityblock, ("manhattan", "l1", "c", "cb", "cblock"), definition="Σ |x − y|"
    ),
    MetricSpec(
        "chebyshev", _chebyshev, ("ch", "cheb", "cheby", "chebychev"), definition="max |x − y|"
    ),
    MetricSpec(
        "minkowski",
        _minkowski,
        ("m", "mi", "pnorm"),
        definition="(Σ |x − y|^p)^(1/p)",
        steepness=_steepness,
    ),
)
