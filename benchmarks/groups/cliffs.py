"""Awkward data beside its easy twin. A ratio of 0.5 means that it takes twice as long."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import skdist
from benchmarks.comparison import Comparison, compared
from benchmarks.row import Row

Spoil = Callable[[np.ndarray], np.ndarray]


def _rng() -> np.random.Generator:
    return np.random.default_rng(0)


def walk(X: np.ndarray) -> np.ndarray:
    return (X - 0.5).cumsum(axis=0)


def sorted_rows(X: np.ndarray) -> np.ndarray:
    return X[np.argsort(X[:, 0])]


def outlier(X: np.ndarray) -> np.ndarray:
    X = X.copy()
    X[0, 0] = -9999
    return X


def heavy_tails(X: np.ndarray) -> np.ndarray:
    return _rng().standard_t(3, X.shape).astype(X.dtype)


def duplicates(X: np.ndarray) -> np.ndarray:
    return X[np.arange(len(X)) % 50]


def twins(name: str, job: Callable[[Any], Any], shape: tuple[int, int], spoil: Spoil) -> Row:
    def build() -> Comparison:
        easy = _rng().random(shape, np.float32)
        hard = spoil(easy)
        if spoil is walk:
            easy = _rng().permutation(hard)
        return Comparison(lambda: job(hard), {"easy twin": lambda: job(easy)})

    return compared(f"{name} {shape[0]}x{shape[1]}", 0.5, build)


def periodic() -> Comparison:
    search = partial(skdist.radius_neighbors, _rng().uniform(0, 100, (100_000, 3)), None, 3.5)
    return Comparison(partial(search, boxsize=100), {"easy twin": search})


def halves() -> Comparison:
    Y = _rng().random((200_000, 384), np.float32)
    search = partial(skdist.kneighbors, Y[:1])
    return Comparison(partial(search, Y.astype(np.float16)), {"easy twin": partial(search, Y)})


ROWS = [
    *(
        twins(
            f"kneighbors {metric} walk",
            partial(skdist.kneighbors, metric=metric),
            (10_000, 32),
            walk,
        )
        for metric in ("euclidean", "cosine", "chebyshev")
    ),
    *(
        twins(f"kneighbors {spoil.__name__}", skdist.kneighbors, shape, spoil)
        for spoil in (outlier, sorted_rows, heavy_tails, duplicates)
        for shape in ((20_000, 3), (8000, 32))
    ),
    *(
        twins("kneighbors at 1e-20", skdist.kneighbors, shape, partial(np.multiply, 1e-20))
        for shape in ((20_000, 3), (8000, 32))
    ),
    *(
        twins(f"pdist at {scale:g}", skdist.pdist, shape, partial(np.multiply, scale))
        for scale in (1e-15, 1e-20, 1e20)
        for shape in ((3000, 3), (2000, 64))
    ),
    compared("periodic radius 100000x3", 0.5, periodic),
    compared("float16 references 200000x384, one query", 0.5, halves),
]
