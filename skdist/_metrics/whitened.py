"""Euclidean distance after dividing by the spread of the data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skdist._inputs.operand import Operand
from skdist._metrics.fitting import ParameterFitter
from skdist._metrics.minkowski import bind_norm
from skdist._metrics.parameters import as_floats, check_vector
from skdist._metrics.spec import BoundMetric, Context, MetricSpec, Params
from skdist._metrics.steps import Whiten
from skdist._utils.chunking import gen_slices
from skdist._utils.linalg import inner_products, inverse, pivoted_factor, upper_factor

_EPSILON = float(np.finfo(np.float64).eps)
_TINY = float(np.finfo(np.float64).tiny)
_SINGULAR = "The covariance matrix is singular, so VI cannot be estimated: "

_MAX_PRODUCT_ROWS = 4096
"""The rows of one matrix product. It pads a few columns to a whole tile, which takes memory.

The number sets the order of the sums, and so the last bits of ``VI``.
"""

_RANK_MARGIN = 4
"""An eigenvalue counts as 0 below n·eps times the largest, as in ``np.linalg.matrix_rank``.

This further factor allows for the rounding of the correlations themselves.
"""

_NEGATIVE_EIGENVALUE_SLACK = 1e-6
"""About 8 times float32's epsilon, which admits a pseudo-inverse that was computed in float32."""


class _Moments(NamedTuple):
    """The mean and the spread of some rows.

    Attributes
    ----------
    origin : one of the rows. Measured from it, a constant column is exactly 0.
    mean : the mean of the rows, measured from ``origin``.
    products : the sum of the centred rows' squares, or of their outer products. These can overflow
        or vanish, so the next two facts are kept apart from them.
    finite : whether all values are finite.
    varies : whether each column has more than one value.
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
    """Return ``rows.T @ rows`` without BLAS, whose bits depend on its number of threads."""
    parts = gen_slices(0, len(rows), _MAX_PRODUCT_ROWS)
    transposed_parts = (np.ascontiguousarray(rows[part].T) for part in parts)
    return reduce(np.add, (inner_products(columns, columns) for columns in transposed_parts))


def _moments_of(block: np.ndarray, with_covariances: bool) -> _Moments:
    origin = block[0].copy()
    centred = block - origin
    mean = centred.sum(axis=0) / len(block)  # `mean` gives the same bits, in twice the time.
    centred -= mean
    products = _outer_products(centred) if with_covariances else np.square(centred).sum(axis=0)
    # A sum of squares of 0 may have underflowed, so those columns are looked at again.
    varies = _diagonal(products) != 0
    if not varies.all():
        varies[~varies] = centred[:, ~varies].any(axis=0)
    # A finite mean proves that the values are finite, which usually spares a pass over them.
    finite = bool(np.isfinite(mean).all() or np.isfinite(block).all())
    return _Moments(
        n_rows=len(block), origin=origin, mean=mean, products=products, finite=finite, varies=varies
    )


def _merge_moments(first: _Moments, second: _Moments) -> _Moments:
    """Merge by the pairwise update of Chan, Golub and LeVeque, which adds a term for the means."""
    n_rows = first.n_rows + second.n_rows
    mean_gap = (second.origin - first.origin) + (second.mean - first.mean)
    products = np.outer(mean_gap, mean_gap) if first.products.ndim == 2 else np.square(mean_gap)
    products *= first.n_rows * second.n_rows / n_rows
    products += first.products
    products += second.products
    return _Moments(
        n_rows=n_rows,
        origin=first.origin,
        mean=first.mean + mean_gap * (second.n_rows / n_rows),
        products=products,
        finite=first.finite and second.finite,
        varies=first.varies | second.varies | (mean_gap != 0),
    )


def _check_range(name: str, is_out_of_range: np.ndarray, size: str) -> None:
    """Raise if the variance of some column is too "large" or too "small" to be used."""
    if is_out_of_range.any():
        column = is_out_of_range.argmax()
        raise ValueError(
            f"{name} cannot be estimated: the variance of column {column} is too {size} "
            "for float64. Scale that column towards 1, which does not change the distances."
        )


def _spread(moments: _Moments | None, name: str) -> np.ndarray:
    """Return the covariance matrix, or its diagonal, for an estimate of ``name``."""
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
    """Return the estimate of ``VI``, or raise an error that says why it is singular."""
    _check_enough_rows(0 if moments is None else moments.n_rows, n_features)
    covariance = _spread(moments, "VI")
    deviations = np.sqrt(covariance.diagonal())
    if not deviations.all():
        raise ValueError(
            f"{_SINGULAR}column {deviations.argmin()} is constant. Drop it or pass VI."
        )
    # As correlations, columns in very different units do not look singular.
    units = np.outer(deviations, deviations)
    correlations = covariance / units
    eigenvalues = np.linalg.eigvalsh(correlations)  # They are in rising order.
    if n_features and eigenvalues[0] <= _RANK_MARGIN * n_features * _EPSILON * eigenvalues[-1]:
        raise ValueError(
            f"{_SINGULAR}some columns are combinations of others. Drop them or pass VI."
        )
    with np.errstate(over="ignore"):
        VI = inverse(correlations) / units
    _check_range("VI", np.isinf(VI.diagonal()), "small")
    return VI


def _fitter(
    name: str, estimate: Callable[[_Moments | None, int], np.ndarray], with_covariances: bool
) -> ParameterFitter:
    """Make the fitter that sets the parameter ``name`` to ``estimate(moments, n_features)``."""

    def is_needed(params: Params, operand: Operand) -> bool:
        return params.get(name) is None

    def complete(params: Params, operand: Operand, moments: _Moments | None) -> Params:
        if not is_needed(params, operand):
            return params
        return {**params, name: estimate(moments, operand.n_features)}

    return ParameterFitter(
        is_needed=is_needed,
        summarise=partial(_moments_of, with_covariances=with_covariances),
        merge=_merge_moments,
        complete=complete,
        check_size=_check_enough_rows if with_covariances else None,
    )


def _required(name: str, value: ArrayLike | None, metric: str) -> ArrayLike:
    if value is None:
        raise ValueError(
            f"The '{name}' parameter is required for the {metric} metric when Y is passed. "
            "Pass it, or use cdist or PairwiseDistanceTransformer, which estimate it."
        )
    return value


def _seuclidean(context: Context, *, V: ArrayLike | None = None) -> BoundMetric:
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


def _factor(VI: ArrayLike, n_features: int) -> np.ndarray:
    """Return a matrix A for which ``A.T @ A`` is the symmetric part of ``VI``."""
    matrix = np.atleast_2d(as_floats("VI", VI))
    if matrix.shape != (n_features, n_features):
        raise ValueError(f"VI must have shape {(n_features, n_features)}, got {matrix.shape}.")
    if not np.isfinite(matrix).all():
        raise ValueError("VI must be finite, but it holds NaN or infinity.")
    matrix = matrix / 2 + matrix.T / 2  # The sum could overflow.
    try:
        return upper_factor(matrix)
    except np.linalg.LinAlgError:  # The Cholesky factor exists only for a definite matrix.
        eigenvalues = np.linalg.eigvalsh(matrix)
    if eigenvalues[0] < -_NEGATIVE_EIGENVALUE_SLACK * abs(eigenvalues[-1]):
        raise ValueError(
            "VI must be positive semi-definite, but has the negative eigenvalue "
            f"{eigenvalues[0]:g}."
        )
    return pivoted_factor(matrix)


def _mahalanobis(context: Context, *, VI: ArrayLike | None = None) -> BoundMetric:
    step = Whiten(_factor(_required("VI", VI, "mahalanobis"), context.n_features))
    return replace(bind_norm(context, 2), steps=(step,))


SPECS = (
    MetricSpec(
        "seuclidean",
        _seuclidean,
        aliases=("s", "se"),
        definition="√Σ (x − y)² / V",
        fitter=_fitter("V", _variances, with_covariances=False),
    ),
    MetricSpec(
        "mahalanobis",
        _mahalanobis,
        aliases=("mah", "mahal"),
        definition="√((x − y)ᵀ VI (x − y))",
        fitter=_fitter("VI", _inverse_covariance, with_covariances=True),
        samples_references=True,
    ),
)
