"""The metrics as plain longdouble formulas over the last axis, sharing no code with skdist."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from numpy import ndarray

from benchmarks.data import Rows


def minkowski(x: ndarray, y: ndarray, p: float) -> ndarray:
    return (abs(x - y) ** p).sum(-1) ** (1 / np.longdouble(p))


def cosine(x: ndarray, y: ndarray) -> ndarray:
    # Unlike 1 - x·y / |x||y|, this form gives duplicates an exact 0.
    x, y = (rows / minkowski(rows, 0, 2)[..., None] for rows in (x, y))
    return ((x - y) ** 2).sum(-1) / 2


def correlation(x: ndarray, y: ndarray) -> ndarray:
    return cosine(x - x.mean(-1, keepdims=True), y - y.mean(-1, keepdims=True))


def jensenshannon(x: ndarray, y: ndarray) -> ndarray:
    x, y = x / x.sum(-1, keepdims=True), y / y.sum(-1, keepdims=True)
    middle = (x + y) / 2
    return np.sqrt((x * np.log(x / middle) + y * np.log(y / middle)).sum(-1) / 2)


def haversine(x: ndarray, y: ndarray) -> ndarray:
    sines = np.sin((x - y) / 2) ** 2
    latitude_cosines = np.cos(x[..., 0]) * np.cos(y[..., 0])
    return 2 * np.arcsin(np.sqrt(sines[..., 0] + latitude_cosines * sines[..., 1]))


def nan_euclidean(x: ndarray, y: ndarray) -> ndarray:
    return np.sqrt(x.shape[-1] * np.nanmean((x - y) ** 2, axis=-1))


def jaccard(x: ndarray, y: ndarray, n_bits: int | None = None) -> ndarray:
    x, y = x.astype(np.uint8), y.astype(np.uint8)
    if n_bits is not None:
        x, y = (np.unpackbits(rows, axis=-1, count=n_bits) for rows in (x, y))
    return (x ^ y).sum(-1, dtype=np.longdouble) / (x | y).sum(-1)


FORMULAS: dict[str, Callable[..., ndarray]] = {
    "euclidean": lambda x, y: minkowski(x, y, 2),
    "sqeuclidean": lambda x, y: ((x - y) ** 2).sum(-1),
    "cityblock": lambda x, y: minkowski(x, y, 1),
    "chebyshev": lambda x, y: abs(x - y).max(-1),
    "minkowski": minkowski,
    "cosine": cosine,
    "correlation": correlation,
    "canberra": lambda x, y: (abs(x - y) / (abs(x) + abs(y))).sum(-1),
    "jensenshannon": jensenshannon,
    "haversine": haversine,
    "nan_euclidean": nan_euclidean,
    "hamming": lambda x, y: (x != y).mean(-1, dtype=np.longdouble),
    "jaccard": jaccard,
}


def distances(x: Rows, y: Rows, metric: str, **params: Any) -> ndarray:
    """Distances between corresponding rows, which broadcast."""
    x, y = (rows.toarray() if scipy.sparse.issparse(rows) else rows for rows in (x, y))
    return FORMULAS[metric](x.astype(np.longdouble), y.astype(np.longdouble), **params)


def minkowski_gradient(weights: ndarray, x: ndarray, Y: ndarray, p: float) -> ndarray:
    """The gradient at the row `x` of the weighted sum of its distances to the rows of `Y`."""
    differences = x.astype(np.longdouble) - Y
    slopes = (abs(differences) / minkowski(differences, 0, p)[:, None]) ** (p - 1)
    return weights @ (np.sign(differences) * slopes)
