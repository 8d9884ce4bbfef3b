"""scikit-learn's kernels. They are not distances, so only ``skdist.pairwise`` names them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from skdist._metrics.angular import unit_rows
from skdist._metrics.minkowski import safe_range
from skdist._metrics.parameters import as_floats
from skdist._metrics.spec import SQUARES, BoundMetric, Context, Euclidean, KernelValues, MetricSpec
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
    """The name of a kernel, wrapped so that it can be passed where a metric is expected."""

    name: str


_GAMMA = scalar("gamma")
_PRODUCT = total(X * Y)
_AFFINE = _PRODUCT * _GAMMA + scalar("coef0")
_CHI2 = total((X - Y) * ((X - Y) / where((X + Y).eq(0), 1, X + Y)))


def _decaying(distance: Expr) -> Expr:
    return apply("exp", distance * -_GAMMA)


class _ProductForms(NamedTuple):
    """The two formulas of a kernel that is a function of the inner product.

    The second is for large matrices, and may add its terms in the order of a matrix product.
    """

    direct: Formula
    any_order: Formula


def _of_product(value: Expr) -> _ProductForms:
    return _ProductForms(direct=Formula(value), any_order=Formula(value, any_order=True))


_LINEAR = _of_product(_PRODUCT)
_SIGMOID = _of_product(trace(np.tanh, _AFFINE))
_COSINE = _of_product(at_least(at_most(_PRODUCT, 1), -1))
_GAUSSIAN = Euclidean(_decaying(SQUARES), rooted=False)
_RBF = Formula(substitute(_GAUSSIAN.epilogue, {SQUARES: total(square(X - Y))}))
_LAPLACIAN = Formula(_decaying(total(abs(X - Y))))
_ADDITIVE_CHI2 = Formula(0 - _CHI2)
_EXPONENTIAL_CHI2 = Formula(_decaying(_CHI2))


@lru_cache(maxsize=32)
def _polynomial_formulas(degree: float | None) -> _ProductForms:
    """Build the polynomial kernel. ``degree`` is None where it is known only at run time."""
    exponent = scalar("degree") if degree is None else as_expr(degree)
    return _of_product(trace(np.power, _AFFINE, exponent))


def _check_finite_number(name: str, value: object) -> float:
    if isinstance(value, np.ndarray) and value.size == 1:  # A Gaussian process tunes it as one.
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r:.80}.")
    if not math.isfinite(as_floats(name, value)):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(value)


def _check_gamma(context: Context, gamma: float | None, positive: bool = False) -> float:
    """Return ``gamma`` as a float, or scikit-learn's default of 1 / n_features for None."""
    if gamma is None:
        return 1 / context.n_features
    return check_number("gamma", _check_finite_number("gamma", gamma), positive=positive)


def _bind_product(forms: _ProductForms, values: KernelValues) -> BoundMetric:
    return BoundMetric(forms.direct, values, guarded=forms.any_order)


def _linear(context: Context) -> BoundMetric:
    return _bind_product(_LINEAR, values={})


def _polynomial(
    context: Context, *, degree: float = 3, gamma: float | None = None, coef0: float = 1
) -> BoundMetric:
    degree = _check_finite_number("degree", degree)
    if degree < 1:
        raise ValueError(f"degree must be at least 1, got {degree}.")
    forms = _polynomial_formulas(degree if is_multiplied_out(degree) else None)
    values = {
        "degree": degree,
        "coef0": _check_finite_number("coef0", coef0),
        "gamma": _check_gamma(context, gamma),
    }
    return _bind_product(forms, values)


def _sigmoid(context: Context, *, gamma: float | None = None, coef0: float = 1) -> BoundMetric:
    values = {"coef0": _check_finite_number("coef0", coef0), "gamma": _check_gamma(context, gamma)}
    return _bind_product(_SIGMOID, values)


def _cosine(context: Context) -> BoundMetric:
    step = unit_rows(centred=False, weighted=False, keeps_zero=True)
    values = {"tiny": np.finfo(context.dtype).tiny}
    return BoundMetric(_COSINE.direct, values, steps=(step,), guarded=_COSINE.any_order)


def _rbf(context: Context, *, gamma: float | None = None) -> BoundMetric:
    values = safe_range(2, context.dtype)
    values["gamma"] = _check_gamma(context, gamma)
    return BoundMetric(_RBF, values, euclidean=_GAUSSIAN)


def _laplacian(context: Context, *, gamma: float | None = None) -> BoundMetric:
    return BoundMetric(_LAPLACIAN, {"gamma": _check_gamma(context, gamma, positive=True)})


def _additive_chi2(context: Context) -> BoundMetric:
    return BoundMetric(_ADDITIVE_CHI2)


def _chi2(context: Context, *, gamma: float | None = 1.0) -> BoundMetric:
    return BoundMetric(_EXPONENTIAL_CHI2, {"gamma": _check_gamma(context, gamma, positive=True)})


def _spec(name: str, build: Callable[..., BoundMetric], on_counts: bool = False) -> MetricSpec:
    return MetricSpec(name, build, zero_diagonal=False, signed=True, non_negative_input=on_counts)


SIMILARITIES = {
    spec.name: spec
    for spec in (
        _spec("additive_chi2", _additive_chi2, on_counts=True),
        _spec("chi2", _chi2, on_counts=True),
        _spec("cosine", _cosine),
        _spec("laplacian", _laplacian),
        _spec("linear", _linear),
        _spec("polynomial", _polynomial),
        _spec("rbf", _rbf),
        _spec("sigmoid", _sigmoid),
    )
}
SIMILARITIES["poly"] = SIMILARITIES["polynomial"]
