"""faiss, which has float32 only, and leaves the final root to its caller."""

from typing import Any

import faiss
import numpy as np

from benchmarks.data import Rows
from benchmarks.peers import Entries

# Each metric's code, and the power of the distance that faiss returns.
METRICS = {
    "euclidean": (faiss.METRIC_L2, 2),
    "cityblock": (faiss.METRIC_L1, 1),
    "chebyshev": (faiss.METRIC_Linf, 1),
    "minkowski": (faiss.METRIC_Lp, None),
    "jensenshannon": (faiss.METRIC_JensenShannon, 2),
}


def _supports(X: Rows, metric: str) -> bool:
    return metric in METRICS and isinstance(X, np.ndarray) and (X.dtype, X.ndim) == ("float32", 2)


def _take_root(values: np.ndarray, power: float) -> np.ndarray:
    if power != 1:
        values **= 1 / power  # NumPy turns the exponent 0.5 into a square root.
    return values


def matrix(X: Rows, Y: Rows, metric: str, **params: Any) -> Entries:
    if _supports(X, metric):
        code, power = METRICS[metric]
        power = params.get("p", power)
        yield "faiss", lambda: _take_root(faiss.pairwise_distances(X, Y, code, power), power)


def neighbours(X: np.ndarray, Y: np.ndarray, k: int, metric: str) -> Entries:
    def search() -> tuple[np.ndarray, np.ndarray]:
        code, power = METRICS[metric]
        values, indices = faiss.knn(X, Y, k, code)
        return _take_root(values, power), indices

    if _supports(X, metric):
        yield "faiss", search
