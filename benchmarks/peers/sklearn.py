"""scikit-learn, with and without `n_jobs`."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import NearestNeighbors

from benchmarks.data import Rows
from benchmarks.peers import Entries

OWN_METRICS = ("euclidean", "cosine", "haversine", "nan_euclidean")


def matrix(X: Rows, Y: Rows, metric: str, **params: Any) -> Entries:
    if X.ndim > 2 or "n_bits" in params or metric == "jensenshannon":
        return
    # Without n_jobs, any other call is handed to SciPy, which is timed already.
    if metric in OWN_METRICS or issparse(X):
        yield "scikit-learn", lambda: pairwise_distances(X, Y, metric, **params)
    # Sparse cityblock is on every core already, through OpenMP.
    if not (issparse(X) and metric == "cityblock"):
        yield "scikit-learn n_jobs", lambda: pairwise_distances(X, Y, metric, n_jobs=-1, **params)


def neighbours(X: np.ndarray, Y: np.ndarray, k: int, metric: str) -> Entries:
    # The brute-force search runs on every core through OpenMP, and ignores n_jobs.
    search = NearestNeighbors(n_neighbors=k, algorithm="brute", metric=metric)
    yield "scikit-learn", lambda: search.fit(Y).kneighbors(X)
