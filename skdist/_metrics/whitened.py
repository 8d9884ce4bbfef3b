"""Euclidean distance after dividing by the spread of the data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skdist._metrics.minkowski import norm_recipe
from skdist._metrics.parameters import as_floats, check_vector
from skdist._metrics.record import Context, MetricRecord, Params, Recipe
from skdist._metrics.steps import Whiten
from skdist._operands import UNBATCHED, Operand, sample_rows

_EPSILON = float(np.finfo(np.float64).eps)


def _blocks(operands: Sequence[Operand]) -> Iterator[np.ndarray]:
    """Their size is fixed, so that an estimate does not depend on ``working_memory``."""
    for operand in operands:
        for where in operand.blocks():
            yield operand.read(*where)[0].astype(np.float64, order="C")


def _spread(operands: Sequence[Operand], full: bool) -> np.ndarray:
    """The covariance matrix of the stacked rows, or its diagonal."""
    n_rows, n_features = sum(operand.n_rows for operand in operands), operands[0].n_features
    products = np.zeros((n_features,) * (2 if full else 1))
    with np.errstate(all="ignore"):
        # Measured from a row of the data, a constant column is exactly 0.
        origin = next(_blocks(operands), np.zeros((1, n_features)))[0]
        mean = sum((block - origin).sum(axis=0) for block in _blocks(operands)) / np.float64(n_rows)
        for block in _blocks(operands):
            block = (block - origin) - mean
            products += block.T @ block if full else np.square(block).sum(axis=0)
        return products / (n_rows - 1)


def _check_estimate(spread: np.ndarray, name: str) -> None:
    if not np.isfinite(spread).all():
        raise ValueError(
            f"{name} cannot be estimated from 1 sample or none, or from data with NaN or "
            f"infinity. Pass {name}."
        )


def _learn_variances(operands: Sequence[Operand], params: Params) -> Params:
    if params.get("V") is not None:
        return params
    variances = _spread(operands, full=False)
    _check_estimate(variances, "V")
    return {**params, "V": variances}


def _learn_inverse_covariance(operands: Sequence[Operand], params: Params) -> Params:
    if params.get("VI") is not None:
        return params
    n_rows, n_features = sum(operand.n_rows for operand in operands), operands[0].n_features
    singular = "The covariance matrix is singular, so VI cannot be estimated: "
    if n_rows <= n_features:
        raise ValueError(
            f"{singular}{n_features} features need at least {n_features + 1} rows, got "
            f"{n_rows} sample(s). Pass VI."
        )
    covariance = _spread(operands, full=True)
    _check_estimate(covariance, "VI")
    deviations = np.sqrt(covariance.diagonal())
    if not deviations.all():
        raise ValueError(f"{singular}column {deviations.argmin()} is constant. Drop it or pass VI.")
    # As correlations, columns in very different units do not look singular.
    units = np.outer(deviations, deviations)
    spectrum = np.linalg.eigvalsh(covariance / units)
    if n_features and spectrum[0] <= 4 * n_features * _EPSILON * spectrum[-1]:
        raise ValueError(
            f"{singular}some columns are combinations of others. Drop them or pass VI."
        )
    return {**params, "VI": np.linalg.inv(covariance / units) / units}


def _required(name: str, value: Any, metric: str) -> Any:
    if value is None:
        raise ValueError(
            f"The '{name}' parameter is required for the {metric} metric when Y is passed. "
            "Pass it, or use cdist or PairwiseDistanceTransformer, which estimate it."
        )
    return value


def _seuclidean(context: Context, *, V: Any = None) -> Recipe:
    variances = check_vector("V", _required("V", V, "seuclidean"), context.n_features)
    if not variances.all():
        raise ValueError(
            f"V must be positive, but column {variances.argmin()} has variance 0. "
            "Drop that constant column, or pass another V."
        )
    return norm_recipe(context, 2, 1 / variances)


def _factor(VI: Any, n_features: int) -> np.ndarray:
    """A matrix A for which A.T @ A is the symmetric part of ``VI``."""
    matrix = np.atleast_2d(as_floats("VI", VI))
    if matrix.shape != (n_features, n_features):
        raise ValueError(f"VI must have shape {(n_features, n_features)}, got {matrix.shape}.")
    if not np.isfinite(matrix).all():
        raise ValueError("VI must be finite, but it holds NaN or infinity.")
    matrix = (matrix + matrix.T) / 2
    try:
        return np.ascontiguousarray(np.linalg.cholesky(matrix).T)
    except np.linalg.LinAlgError:
        spectrum, axes = np.linalg.eigh(matrix)
    # The slack admits a pseudo-inverse that was computed in float32.
    if spectrum[0] < -1e-6 * abs(spectrum[-1]):
        raise ValueError(
            f"VI must be positive semi-definite, but has the negative eigenvalue {spectrum[0]:g}."
        )
    return np.ascontiguousarray((axes * np.sqrt(spectrum.clip(0))).T)


def _mahalanobis(context: Context, *, VI: Any = None) -> Recipe:
    matrix = _factor(_required("VI", VI, "mahalanobis"), context.n_features)
    centre = np.zeros(context.n_features)
    if context.references is not None and context.references.n_rows:
        sample = context.references.read(UNBATCHED, sample_rows(context.references.n_rows))
        centre = np.median(np.nan_to_num(sample[0].astype(np.float64), posinf=0, neginf=0), axis=0)
    return replace(norm_recipe(context, 2), steps=(Whiten(centre, matrix),))


RECORDS = (
    MetricRecord("seuclidean", _seuclidean, ("s", "se"), learn=_learn_variances),
    MetricRecord("mahalanobis", _mahalanobis, ("mah", "mahal"), learn=_learn_inverse_covariance),
)
