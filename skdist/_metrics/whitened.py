"""Euclidean distance after dividing by the spread of the data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from skdist._inputs.operand import Operand
from skdist._metrics.fitting import ParameterFitter
from skdist._metrics.minkowski import bind_norm
from skdist._metrics.parameters import as_floats, check_vector
from skdist._metrics.spec import BoundMetric, Context, MetricSpec, Params
from skdist._metrics.steps import Whiten
from skdist._utils.chunking import gen_slices
from skdist._utils.linalg import inner_products, inverse, pivoted_factor, upper_factor

_EPSILON, _TINY = float(np.finfo(np.float64).eps), float(np.finfo(np.float64).tiny)
_SINGULAR = "The covariance matrix is singular, so VI cannot be estimated: "
_MAX_PACKED = 4096  # Rows. A few columns are padded to a whole tile, which takes memory.


class _Moments(NamedTuple):
    """A summary of rows. Measured from ``origin``, one of them, a constant column is exactly 0.

    ``products`` sums the squares of the centred rows, or their outer products. These can
    overflow or vanish, so they do not tell whether the rows are ``finite``, or a column ``varies``.
    """

    n_rows: int
    origin: np.ndarray
    mean: np.ndarray
    products: np.ndarray
    finite: bool
    varies: np.ndarray


def _diagonal(products: np.ndarray) -> np.ndarray:
    return products.diagonal() if products.ndim == 2 else products


def _outer_products(rows: np.ndarray) -> np.ndarray:
    """``rows.T @ rows``, whose bits under BLAS depend on its number of threads."""
    parts = (np.ascontiguousarray(rows[chunk].T) for chunk in gen_slices(0, len(rows), _MAX_PACKED))
    return reduce(np.add, (inner_products(columns, columns) for columns in parts))


def _moments(block: np.ndarray, full: bool) -> _Moments:
    shifted = block - block[0]
    mean = shifted.mean(axis=0)
    shifted -= mean
    products = _outer_products(shifted) if full else np.square(shifted).sum(axis=0)
    varies = _diagonal(products) != 0
    varies[~varies] = shifted[:, ~varies].any(axis=0)
    finite = bool(np.isfinite(mean).all() or np.isfinite(block).all())
    return _Moments(len(block), block[0].copy(), mean, products, finite, varies)


def _merge(a: _Moments, b: _Moments) -> _Moments:
    n_rows, gap = a.n_rows + b.n_rows, (b.origin - a.origin) + (b.mean - a.mean)
    products = np.outer(gap, gap) if a.products.ndim == 2 else np.square(gap)
    products *= a.n_rows * b.n_rows / n_rows
    products += a.products
    products += b.products
    mean, varies = a.mean + gap * (b.n_rows / n_rows), a.varies | b.varies | (gap != 0)
    return _Moments(n_rows, a.origin, mean, products, a.finite and b.finite, varies)


def _check_range(name: str, beyond: np.ndarray, size: str) -> None:
    if beyond.any():
        raise ValueError(
            f"{name} cannot be estimated: the variance of column {beyond.argmax()} is too {size} "
            "for float64. Scale that column towards 1, which does not change the distances."
        )


def _spread(moments: _Moments | None, name: str) -> np.ndarray:
    """The covariance matrix, or its diagonal."""
    if moments is None or moments.n_rows < 2 or not moments.finite:
        raise ValueError(
            f"{name} cannot be estimated from 1 sample or none, or from data with NaN or "
            f"infinity. Pass {name}."
        )
    spread = moments.products / (moments.n_rows - 1)
    _check_range(name, ~np.isfinite(_diagonal(spread)), "large")
    _check_range(name, moments.varies & (_diagonal(spread) < _TINY), "small")
    return spread


def _variances(moments: _Moments | None, n_features: int) -> np.ndarray:
    return _spread(moments, "V")


def _check_enough_rows(n_rows: int, n_features: int) -> None:
    if n_rows <= n_features:
        raise ValueError(
            f"{_SINGULAR}{n_features} features need at least {n_features + 1} rows, got "
            f"{n_rows} sample(s). Pass VI."
        )


def _inverse_covariance(moments: _Moments | None, n_features: int) -> np.ndarray:
    _check_enough_rows(0 if moments is None else moments.n_rows, n_features)
    covariance = _spread(moments, "VI")
    deviations = np.sqrt(covariance.diagonal())
    if not deviations.all():
        raise ValueError(
            f"{_SINGULAR}column {deviations.argmin()} is constant. Drop it or pass VI."
        )
    # As correlations, columns in very different units do not look singular.
    units = np.outer(deviations, deviations)
    spectrum = np.linalg.eigvalsh(covariance / units)
    if n_features and spectrum[0] <= 4 * n_features * _EPSILON * spectrum[-1]:
        raise ValueError(
            f"{_SINGULAR}some columns are combinations of others. Drop them or pass VI."
        )
    with np.errstate(over="ignore"):
        VI = inverse(covariance / units) / units
    _check_range("VI", np.isinf(VI.diagonal()), "small")
    return VI


def _fitter(name: str, estimate: Callable[[Any, int], np.ndarray], full: bool) -> ParameterFitter:
    def is_needed(params: Params, operand: Operand) -> bool:
        return params.get(name) is None

    def complete(params: Params, operand: Operand, moments: _Moments | None) -> Params:
        if not is_needed(params, operand):
            return params
        return {**params, name: estimate(moments, operand.n_features)}

    check_size = _check_enough_rows if full else None
    return ParameterFitter(is_needed, partial(_moments, full=full), _merge, complete, check_size)


def _required(name: str, value: Any, metric: str) -> Any:
    if value is None:
        raise ValueError(
            f"The '{name}' parameter is required for the {metric} metric when Y is passed. "
            "Pass it, or use cdist or PairwiseDistanceTransformer, which estimate it."
        )
    return value


def _seuclidean(context: Context, *, V: Any = None) -> BoundMetric:
    variances = check_vector("V", _required("V", V, "seuclidean"), context.n_features)
    if not variances.all():
        raise ValueError(
            f"V must be positive, but column {variances.argmin()} has variance 0. "
            "Drop that constant column, or pass another V."
        )
    with np.errstate(over="ignore"):
        weights = 1 / variances
    if np.isinf(weights).any():
        raise ValueError(
            f"V is too small to divide by in float64: column {variances.argmin()} has variance "
            f"{variances.min()}. Scale that column up."
        )
    return bind_norm(context, 2, weights)


def _factor(VI: Any, n_features: int) -> np.ndarray:
    """A matrix A for which A.T @ A is the symmetric part of ``VI``."""
    matrix = np.atleast_2d(as_floats("VI", VI))
    if matrix.shape != (n_features, n_features):
        raise ValueError(f"VI must have shape {(n_features, n_features)}, got {matrix.shape}.")
    if not np.isfinite(matrix).all():
        raise ValueError("VI must be finite, but it holds NaN or infinity.")
    matrix = matrix / 2 + matrix.T / 2  # The sum could overflow.
    try:
        return upper_factor(matrix)
    except np.linalg.LinAlgError:
        spectrum = np.linalg.eigvalsh(matrix)
    # The slack admits a pseudo-inverse that was computed in float32.
    if spectrum[0] < -1e-6 * abs(spectrum[-1]):
        raise ValueError(
            f"VI must be positive semi-definite, but has the negative eigenvalue {spectrum[0]:g}."
        )
    return pivoted_factor(matrix)


def _mahalanobis(context: Context, *, VI: Any = None) -> BoundMetric:
    step = Whiten(_factor(_required("VI", VI, "mahalanobis"), context.n_features))
    return replace(bind_norm(context, 2), steps=(step,))


_V = _fitter("V", _variances, full=False)
_VI = _fitter("VI", _inverse_covariance, full=True)
SPECS = (
    MetricSpec("seuclidean", _seuclidean, ("s", "se"), definition="√Σ (x − y)² / V", fitter=_V),
    MetricSpec(
        "mahalanobis",
        _mahalanobis,
        ("mah", "mahal"),
        definition="√((x − y)ᵀ VI (x − y))",
        fitter=_VI,
        samples_references=True,
    ),
)
