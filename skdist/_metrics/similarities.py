"""scikit-learn's kernels. They are not distances, so only ``skdist.pairwise`` names them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from skdist._metrics.angular import unit_rows
from skdist._metrics.minkowski import safe_range
from skdist._metrics.parameters import as_floats
from skdist._metrics.spec import SQUARES, BoundMetric, Context, Euclidean, MetricSpec
from skdist._utils.options import check_number
from skdist_kernels.expression import (
    Expr,
    X,
    Y,
    apply,
    as_expr,
    at_least,
    at_most,
    is_multiplied_out,
    scalar,
    square,
    substitute,
    total,
    where,
)
from skdist_kernels.formula import Formula
from skdist_kernels.tracing import trace


@dataclass(frozen=True)
class Similarity:
    """Stands for a kernel where a metric is expected."""

    name: str


_GAMMA = scalar("gamma")
_PRODUCT = total(X * Y)
_AFFINE = _PRODUCT * _GAMMA + scalar("coef0")
_CHI2 = total((X - Y) * ((X - Y) / where((X + Y).eq(0), 1, X + Y)))


def _decaying(distance: Expr) -> Expr:
    return apply("exp", distance * -_GAMMA)


def _of_product(value: Expr) -> tuple[Formula, Formula]:
    """The direct form, and one for large matrices that adds in the order of a matrix product."""
    return Formula(value), Formula(value, any_order=True)


_LINEAR = _of_product(_PRODUCT)
_SIGMOID = _of_product(trace(np.tanh, _AFFINE))
_COSINE = _of_product(at_least(at_most(_PRODUCT, 1), -1))
_GAUSSIAN = Euclidean(_decaying(SQUARES), rooted=False)
_RBF = Formula(substitute(_GAUSSIAN.epilogue, {SQUARES: total(square(X - Y))}))
_LAPLACIAN = Formula(_decaying(total(abs(X - Y))))
_ADDITIVE_CHI2, _EXPONENTIAL_CHI2 = Formula(0 - _CHI2), Formula(_decaying(_CHI2))


@lru_cache(maxsize=32)
def _polynomial_formulas(degree: float | None) -> tuple[Formula, Formula]:
    """``degree`` is None where it is known only at run time."""
    exponent = scalar("degree") if degree is None else as_expr(degree)
    return _of_product(trace(np.power, _AFFINE, exponent))


def _finite(name: str, value: Any) -> float:
    if isinstance(value, np.ndarray) and value.size == 1:  # A Gaussian process tunes it as one.
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r:.80}.")
    if not math.isfinite(as_floats(name, value)):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(value)


def _gamma(context: Context, gamma: Any, positive: bool = False) -> dict[str, float]:
    if gamma is None:
        return {"gamma": 1 / context.n_features}
    return {"gamma": check_number("gamma", _finite("gamma", gamma), positive=positive)}


def _bind_product(formulas: tuple[Formula, Formula], **values: Any) -> BoundMetric:
    return BoundMetric(formulas[0], values, guarded=formulas[1])


def _polynomial(
    context: Context, *, degree: Any = 3, gamma: Any = None, coef0: Any = 1
) -> BoundMetric:
    degree = _finite("degree", degree)
    if degree < 1:
        raise ValueError(f"degree must be at least 1, got {degree}.")
    formulas = _polynomial_formulas(degree if is_multiplied_out(degree) else None)
    values = {"degree": degree, "coef0": _finite("coef0", coef0), **_gamma(context, gamma)}
    return _bind_product(formulas, **values)


def _sigmoid(context: Context, *, gamma: Any = None, coef0: Any = 1) -> BoundMetric:
    return _bind_product(_SIGMOID, coef0=_finite("coef0", coef0), **_gamma(context, gamma))


def _cosine(context: Context) -> BoundMetric:
    step = unit_rows(centred=False, weighted=False, keeps_zero=True)
    values = {"tiny": np.finfo(context.dtype).tiny}
    return BoundMetric(_COSINE[0], values, (step,), guarded=_COSINE[1])


def _rbf(context: Context, *, gamma: Any = None) -> BoundMetric:
    return BoundMetric(_RBF, safe_range(2, context.dtype) | _gamma(context, gamma), (), _GAUSSIAN)


def _laplacian(context: Context, *, gamma: Any = None) -> BoundMetric:
    return BoundMetric(_LAPLACIAN, _gamma(context, gamma, positive=True))


def _chi2(context: Context, *, gamma: Any = 1.0) -> BoundMetric:
    return BoundMetric(_EXPONENTIAL_CHI2, _gamma(context, gamma, positive=True))


def _spec(name: str, build: Callable[..., BoundMetric], on_counts: bool = False) -> MetricSpec:
    return MetricSpec(name, build, zero_diagonal=False, signed=True, non_negative_input=on_counts)


SIMILARITIES = {
    spec.name: spec
    for spec in (
        _spec("additive_chi2", lambda context: BoundMetric(_ADDITIVE_CHI2), on_counts=True),
        _spec("chi2", _chi2, on_counts=True),
        _spec("cosine", _cosine),
        _spec("laplacian", _laplacian),
        _spec("linear", lambda context: _bind_product(_LINEAR)),
        _spec("polynomial", _polynomial),
        _spec("rbf", _rbf),
        _spec("sigmoid", _sigmoid),
    )
}
SIMILARITIES["poly"] = SIMILARITIES["polynomial"]
