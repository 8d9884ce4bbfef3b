"""Euclidean and cosine matrices of real rows, and tiny calls that spell out an option."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import skdist
from benchmarks import accuracy, peers, real
from benchmarks.comparison import Comparison, compared
from benchmarks.data import Data
from benchmarks.row import Row
from benchmarks.workloads import matrix_product

N_ROWS = 3700
Source = Callable[[], tuple[np.ndarray, np.ndarray]]


def uniform_784() -> tuple[np.ndarray, np.ndarray]:
    """Rows as wide as MNIST's, in the form that the real sources have."""
    return Data("float64", 1, 2 * N_ROWS, 784).operands()


def matrix(metric: str, dtype: str, source: Source, target: float) -> Row:
    def build() -> Comparison:
        from sklearn.metrics.pairwise import cosine_similarity

        X, Y = np.split(source()[1][: 2 * N_ROWS].astype(dtype), 2)
        calls = peers.calls(["faiss", "torch", "sklearn"], "matrix", X, Y, metric)
        if metric == "euclidean":
            error = accuracy.of_matrix(X, Y, metric)
        else:
            # A similarity saves the pass that makes it a distance, so it has no error to compare.
            calls["cosine_similarity"], error = lambda: cosine_similarity(X, Y), None
        return Comparison(lambda: skdist.cdist(X, Y, metric), calls, error, matrix_product(X, Y))

    return compared(f"{metric} {dtype} {N_ROWS}x{N_ROWS} {source.__name__}", target, build)


def tiny(function: Callable[..., Any], **options: Any) -> Row:
    data = Data("float64", 20, 30, 8)

    def build() -> Comparison:
        X, Y = data.operands()
        plain = {"plain cdist": partial(skdist.cdist, X, Y)}
        return Comparison(partial(function, X, Y, **options), plain)

    spelled = [f"{name}={value!r}" for name, value in options.items()]
    return compared(" ".join([function.__name__, str(data), *spelled]), 0.4, build)


TARGETS = {real.patches: 1.3, real.sift: 1.5, real.sentences: 1.0, uniform_784: 1.0}

ROWS = [
    *(
        matrix("euclidean", dtype, source, target)
        for source, target in TARGETS.items()
        for dtype in ("float32", "float64")
    ),
    *(matrix("cosine", "float32", source, 1.0) for source in TARGETS),
    tiny(skdist.pairwise_distances),
    tiny(skdist.cdist, n_jobs=1),
    tiny(skdist.cdist, device="cpu"),
]
