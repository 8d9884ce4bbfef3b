"""SciPy, which computes in float64 whatever the input."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist

from benchmarks.data import Rows
from benchmarks.peers import NORMS, Entries


def matrix(X: Rows, Y: Rows, metric: str, **params: Any) -> Entries:
    if issparse(X) or "n_bits" in params or metric in ("haversine", "nan_euclidean"):
        return
    if X.ndim == 2:
        yield "SciPy", lambda: cdist(X, Y, metric, **params)
    else:
        yield "SciPy", lambda: np.stack([cdist(x, y, metric, **params) for x, y in zip(X, Y)])


def condensed(X: np.ndarray, metric: str) -> Entries:
    yield "SciPy", lambda: pdist(X, metric)


def neighbours(X: np.ndarray, Y: np.ndarray, k: int, metric: str) -> Entries:
    # With more features a tree prunes little: at 16 it is 40 times slower than brute force.
    if metric in NORMS and X.shape[1] <= 8:
        yield "SciPy KDTree", lambda: KDTree(Y).query(X, k, p=NORMS[metric], workers=-1)
