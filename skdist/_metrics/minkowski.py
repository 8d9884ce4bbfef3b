"""The Minkowski family: (Σ w·|x − y|ᵖ)^(1/p).

A sum of powers can underflow or overflow where the distance itself would not. So the formula has a
guard on that sum, and a fallback that first divides the differences by the largest of them.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from skdist._metrics.parameters import WEIGHT, as_floats, check_vector, check_weights, weigh
from skdist._metrics.spec import (
    SQUARES,
    BoundMetric,
    Context,
    Euclidean,
    KernelValues,
    MetricSpec,
    Params,
)
from skdist._metrics.steps import RowMap
from skdist._utils.options import check_flag, check_number
from skdist_kernels.expression import (
    MAX_ROUGH_POWER,
    Expr,
    X,
    Y,
    apply,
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

LOW = scalar("low")
"""The smallest sum of powers that has lost nothing to underflow."""

HIGH = scalar("high")
"""The largest sum of powers that is safe from overflow."""

_COARSE = scalar("coarse")
"""A row is *coarse* if each of its values is 0 or at least this large."""

_MAX_FEATURES = 2**14
"""The power of two above the 10,000 features for which the accuracy is promised."""

_OVERFLOW_MARGIN = 4
"""Leaves room above ``HIGH`` for rounding and for adding two such sums."""

_SPACING_MARGIN = 4
"""Floats of size c or more lie over c·eps / 2 apart. A second factor of 2 covers rounding."""

_MIN_P = 1e-30
_MAX_P = 1e30
"""No result changes beyond these two values of p, while p or 1 / p would overflow float32."""

_MAX_LIGHTEST_WEIGHT = 1e300
"""Stands for the lightest weight where there are no features. A lower one only prunes less."""

_EUCLIDEAN = Euclidean(sqrt(SQUARES), rooted=True)
_SQUARED_EUCLIDEAN = Euclidean(SQUARES, rooted=False)

_LOOSE_BOUND = BOUND + scalar("tiny")  # Light weights can make a value underflow.
_PRUNING_RADIUS = _LOOSE_BOUND * scalar("stretch")
_SQUARED_PRUNING_RADIUS = sqrt(_LOOSE_BOUND) * scalar("stretch")

_WRAP_INTO_BOX = RowMap(apply("fmod", X, vector("period")))
_NEAREST_IMAGE = (X - Y) - vector("box") * apply("round", (X - Y) * vector("per_box"))
"""The difference under periodic boundaries, reduced to at most half of the box."""


def safe_range(p: float, dtype: np.dtype, w: np.ndarray | None = None) -> KernelValues:
    """Return the values of ``LOW``, ``HIGH`` and ``_COARSE``, which the range guard reads."""
    info = np.finfo(dtype)
    positive_weights = np.ones(1) if w is None or not w.any() else w[w > 0]
    lightest = float(positive_weights.min())
    heaviest = float(positive_weights.max())
    if lightest < float(info.tiny):
        # The weight itself has underflowed, though not its root. Every pair takes the fallback.
        return {"low": math.inf, "high": 0, "coarse": math.inf}
    # A power that underflows loses at most `tiny`, which its weight then multiplies. The loss over
    # all features is at most eps times a sum that is at least `low`.
    low = _MAX_FEATURES * float(info.tiny / info.eps) * max(heaviest, 1.0)
    # A difference of at least `smallest_gap` gives a term of at least `low`. Two different numbers
    # that are each 0 or at least `coarse` in size are at least that far apart.
    smallest_gap = (low / min(lightest, 1.0)) ** (1 / p)
    coarse = _SPACING_MARGIN * smallest_gap / float(info.eps)
    return {"low": low, "high": float(info.max) / _OVERFLOW_MARGIN, "coarse": coarse}


def _is_coarse(row: Expr) -> Expr:
    values_below_coarse = where(abs(row) < _COARSE, row, 0)
    return largest(abs(values_below_coarse)).eq(0)


def range_guarded(powers: Expr, value: Expr, rescaled: Expr, periodic: bool = False) -> Formula:
    """Give ``value`` while its sum of ``powers`` stays in range, and ``rescaled`` otherwise.

    Between coarse rows no term underflows, so a sum of 0 is exact and duplicates need no fallback.
    That does not hold for ``periodic`` differences, which can be tiny between coarse rows.
    """
    guards = [(powers >= LOW) & (powers <= HIGH)]
    if not periodic:
        guards.append(powers.eq(0) & _is_coarse(X) & _is_coarse(Y))
    return Formula(value, guards=tuple(guards), fallback=Formula(rescaled))


def scale_of(size: Expr) -> Expr:
    """Give the largest ``size``, or 1 where dividing by that would turn 0 or infinity into NaN."""
    top = largest(abs(size))
    return where((top > 0) & (top < math.inf), top, 1)


def _raised(size: Expr, p: float | None) -> Expr:
    """Give |size|ᵖ."""
    if p is None:
        return power(abs(size), scalar("p"))
    is_even = p % 2 == 0
    return power(size if is_even else abs(size), p)


def _root(powers: Expr, p: float | None) -> Expr:
    """Give powers^(1/p)."""
    if p == 1:
        return powers
    if p == 2:
        return sqrt(powers)
    if p == 0.5:
        return square(powers)
    return power(powers, scalar("per_p"))


@lru_cache(maxsize=128)
def _formula(
    p: float | None, squared: bool, weighted: bool, periodic: bool, rough: bool
) -> Formula:
    """Build the formula of a norm. ``p`` is None where it is known only at run time.

    If ``rough`` is true, the power skips its special cases, which the guard then catches.
    """
    delta = _NEAREST_IMAGE if periodic else X - Y
    if p == 0:
        differs = where(isnan(delta), delta, where(delta.eq(0), 0, 1))
        return Formula(total(weigh(differs, weighted)))
    if p == math.inf:
        counted = where(WEIGHT > 0, delta, 0) if weighted else delta
        return Formula(largest(abs(counted)))

    term = _raised(delta, p)
    if rough:
        term = with_rough_ends(term)
    # For p = 2 this order lets the last product fuse with the sum.
    weighted_term = (WEIGHT * delta) * delta if weighted and p == 2 else weigh(term, weighted)
    powers = total(weighted_term)
    if p == 1 and not weighted:  # This sum leaves the range only if the distance does.
        return Formula(powers)

    size = vector("root_w") * delta if weighted else delta
    scale = scale_of(size)
    scaled_powers = total(_raised(size / scale, p))
    if squared:
        return range_guarded(powers, powers, scaled_powers * scale * scale, periodic)
    # The factor 1 changes no value. It is part of the digest that names the compiled kernel.
    rescaled = _root(scaled_powers, p) * scale * 1
    return range_guarded(powers, _root(powers, p), rescaled, periodic)


def _box_values(boxsize: ArrayLike, n_features: int) -> KernelValues:
    """Return the vectors for periodic boundaries. A size of 0 or infinity means an open axis."""
    sizes = as_floats("boxsize", boxsize)
    if sizes.ndim == 0:
        sizes = np.full(n_features, sizes)
    sizes = check_vector("boxsize", sizes, n_features, finite=False)
    period = np.where(sizes > 0, sizes, np.inf)
    return {"period": period, "box": np.where(period < np.inf, period, 0), "per_box": 1 / period}


def _euclidean_stretch(p: float, w: np.ndarray | None, n_features: int) -> float:
    """Return the most by which the euclidean distance can exceed the weighted p-norm, for p ≥ 1.

    By Hölder's inequality ‖v‖₂ ≤ n^(1/2 − 1/p)·‖v‖ₚ for p > 2, and ‖v‖₂ ≤ ‖v‖ₚ otherwise. Weights
    shrink a norm by at most the p-th root of the lightest.
    """
    stretch = n_features ** max(1 / 2 - 1 / p, 0.0)
    if w is None:
        return stretch
    return stretch / float(w.min(initial=_MAX_LIGHTEST_WEIGHT)) ** (1 / p)


def bind_norm(
    context: Context,
    p: float,
    w: ArrayLike | None = None,
    boxsize: ArrayLike | None = None,
    squared: bool = False,
) -> BoundMetric:
    """Bind the p-norm of the difference of two rows, or for p = 2 perhaps its square."""
    weights = check_weights(w, context.n_features)
    weighted = weights is not None
    periodic = boxsize is not None
    is_compiled_in = p in (0, math.inf) or is_multiplied_out(p)
    rough = not is_compiled_in and 1 < p <= MAX_ROUGH_POWER
    formula = _formula(p if is_compiled_in else None, squared, weighted, periodic, rough)

    values: KernelValues = {"w": weights}
    if 0 < p < math.inf:
        values["p"] = p
        values["per_p"] = 1 / p
    if 0 < p < 1:
        # These powers cannot leave the range, while a rescaled difference could.
        formula = Formula(formula.value)
    elif 1 <= p < math.inf:
        values.update(safe_range(p, context.dtype, weights))
        values["root_w"] = None if weights is None else weights ** (1 / p)
    if boxsize is not None:
        values.update(_box_values(boxsize, context.n_features))

    euclidean = None
    if p == 2 and not weighted and not periodic:
        euclidean = _SQUARED_EUCLIDEAN if squared else _EUCLIDEAN

    # Under a weight of 0, rows can be near however far apart they are in euclidean terms.
    pruning_radius = None
    if p >= 1 and (weights is None or weights.all()):
        pruning_radius = _SQUARED_PRUNING_RADIUS if squared else _PRUNING_RADIUS
        values["stretch"] = _euclidean_stretch(p, weights, context.n_features)
        values["tiny"] = np.finfo(context.dtype).tiny

    steps = (_WRAP_INTO_BOX,) if periodic else ()
    return BoundMetric(formula, values, steps, euclidean=euclidean, pruning_radius=pruning_radius)


def _euclidean(
    context: Context,
    *,
    w: ArrayLike | None = None,
    boxsize: ArrayLike | None = None,
    squared: bool = False,
) -> BoundMetric:
    return bind_norm(context, 2, w, boxsize, squared=check_flag("squared", squared))


def _sqeuclidean(
    context: Context, *, w: ArrayLike | None = None, boxsize: ArrayLike | None = None
) -> BoundMetric:
    return bind_norm(context, 2, w, boxsize, squared=True)


def _cityblock(
    context: Context, *, w: ArrayLike | None = None, boxsize: ArrayLike | None = None
) -> BoundMetric:
    return bind_norm(context, 1, w, boxsize)


def _chebyshev(
    context: Context, *, w: ArrayLike | None = None, boxsize: ArrayLike | None = None
) -> BoundMetric:
    return bind_norm(context, math.inf, w, boxsize)


def _minkowski(
    context: Context, *, p: float = 2, w: ArrayLike | None = None, boxsize: ArrayLike | None = None
) -> BoundMetric:
    p = check_number("p", p)
    if 0 < p < math.inf:
        p = min(max(p, _MIN_P), _MAX_P)
    return bind_norm(context, p, w, boxsize)


def _steepness(params: Params) -> float:
    """The gradient holds (|x − y| / distance)^(p − 1), which magnifies errors about p times."""
    p = float(params.get("p", 2))
    return p if p < math.inf else 1


SPECS = (
    MetricSpec(
        "euclidean", _euclidean, aliases=("l2", "e", "eu", "euclid"), definition="√Σ (x − y)²"
    ),
    MetricSpec("sqeuclidean", _sqeuclidean, aliases=("sqe", "sqeuclid"), definition="Σ (x − y)²"),
    MetricSpec(
        "cityblock",
        _cityblock,
        aliases=("manhattan", "l1", "c", "cb", "cblock"),
        definition="Σ |x − y|",
    ),
    MetricSpec(
        "chebyshev",
        _chebyshev,
        aliases=("ch", "cheb", "cheby", "chebychev"),
        definition="max |x − y|",
    ),
    MetricSpec(
        "minkowski",
        _minkowski,
        aliases=("m", "mi", "pnorm"),
        definition="(Σ |x − y|^p)^(1/p)",
        steepness=_steepness,
    ),
)
