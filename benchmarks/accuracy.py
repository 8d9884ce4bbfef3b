"""For each kind of result, a function from it to the largest relative error on a sample."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.spatial.distance

from benchmarks import reference
from benchmarks.data import Rows

Error = Callable[[Any], float]

SAMPLED_PAIRS = 500
SAMPLED_ROWS = 16


def _relative_error(values: np.ndarray, exact: np.ndarray) -> float:
    """Where the exact value is 0, the absolute error stands in."""
    return float(np.max(abs(values - exact) / np.where(exact == 0, 1, exact)))


def _sample(*bounds: int, size: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    return tuple(rng.integers(bound, size=size) for bound in bounds)


def of_matrix(X: Rows, Y: Rows, metric: str, **params: Any) -> Error:
    *batch, i, j = _sample(*X.shape[:-1], Y.shape[-2], size=SAMPLED_PAIRS)
    exact = reference.distances(X[*batch, i, :], Y[*batch, j, :], metric, **params)
    return lambda matrix: _relative_error(np.asarray(matrix)[*batch, i, j], exact)


def of_condensed(X: np.ndarray, metric: str) -> Error:
    n = len(X)
    first, step = _sample(n, n - 1, size=SAMPLED_PAIRS)
    i, j = np.sort([first, (first + 1 + step) % n], axis=0)
    positions = n * i - i * (i + 1) // 2 + j - i - 1
    exact = reference.distances(X[i], X[j], metric)
    return lambda condensed: _relative_error(np.asarray(condensed)[positions], exact)


def of_neighbours(X: np.ndarray, Y: np.ndarray, k: int, metric: str) -> Error:
    """Distances are compared rank by rank, so a missed neighbour shows as an error too."""
    (i,) = _sample(len(X), size=SAMPLED_ROWS)
    # float64 is enough to draw up a generous shortlist, and much quicker than longdouble.
    shortlist = scipy.spatial.distance.cdist(X[i], Y, metric).argsort()[:, : 2 * k]
    exact = np.sort(reference.distances(X[i, None], Y[shortlist], metric))[:, :k]
    return lambda neighbours: _relative_error(np.asarray(neighbours[0])[i], exact)


def of_gradients(grad: np.ndarray, X: np.ndarray, Y: np.ndarray, p: float) -> Error:
    """A row's error is relative to its largest entry, since single entries can be near 0."""
    i, j = _sample(len(X), len(Y), size=SAMPLED_ROWS)
    exact = np.array(
        [reference.minkowski_gradient(grad[row], X[row], Y, p) for row in i]
        + [reference.minkowski_gradient(grad[:, row], Y[row], X, p) for row in j]
    )

    def error(gradients: tuple[Any, Any]) -> float:
        grad_X, grad_Y = map(np.asarray, gradients)
        differences = np.vstack([grad_X[i], grad_Y[j]]) - exact
        return float(np.max(abs(differences).max(axis=1) / abs(exact).max(axis=1)))

    return error
