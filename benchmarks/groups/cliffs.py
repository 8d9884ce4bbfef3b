"""Awkward data beside its easy twin. A ratio of 0.5 means that it takes twice as long."""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import skdist
from benchmarks import real
from benchmarks.comparison import Comparison, compared
from benchmarks.row import Result, Row
from benchmarks.timing import Effort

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


def _fitted(Y: Any, **settings: Any) -> Any:
    return skdist.NearestNeighbors(**settings).fit(Y)


def fitted_copies() -> Comparison:
    Y = _rng().random((100_000, 3))
    Y[::10] = Y[0]
    return Comparison(_fitted(Y).kneighbors, {"the function": partial(skdist.kneighbors, Y)})


def masked_region() -> Comparison:
    X, Y = np.split(_rng().random((202_000, 3)), [2000])
    mask = Y[:, 0] < 0.1
    masked = partial(_fitted(Y).kneighbors, X, mask=mask)
    return Comparison(masked, {"a new fit": lambda: _fitted(Y[mask]).kneighbors(X)})


def far_queries(n_features: int, shift: float) -> Comparison:
    X, Y = np.split(_rng().random((51_000, n_features), np.float32), [1000])
    X[:, 0] += shift
    function = partial(skdist.kneighbors, X, Y)
    return Comparison(partial(_fitted(Y).kneighbors, X), {"the function": function})


def slowest_sentences(effort: Effort) -> Result:
    """The slowest 4% of lone queries are held to the median one."""
    X, Y = real.sentences()
    search = _fitted(Y, n_neighbors=10, metric="cosine").kneighbors
    seconds = [min(timeit.repeat(partial(search, x), number=1, repeat=2)) for x in X[:500, None]]
    slowest = np.sort(seconds)[-len(seconds) // 25 :]
    return Result(float(slowest.mean()), {"the median query": float(np.median(seconds))}, 0.5)


def lone_radius_query() -> Comparison:
    from scipy.spatial import KDTree

    X, Y = np.split(_rng().random((200_001, 2)), [1])
    peer = partial(KDTree(Y).query_ball_point, X, 0.005)
    return Comparison(partial(_fitted(Y).radius_neighbors, X, 0.005), {"KDTree": peer})


def with_working_memory() -> Comparison:
    X, Y = np.split(_rng().random((200_001, 2)), [1])
    twin = partial(_fitted(Y).kneighbors, X)
    return Comparison(partial(_fitted(Y, working_memory=1024).kneighbors, X), {"easy twin": twin})


def sparse_append() -> Comparison:
    from scipy import sparse

    columns = _rng().integers(5000, size=4_000_000)
    rows = sparse.csr_array((np.ones(len(columns)), columns, np.arange(400_001) * 10))
    dense = _rng().random((400_000, 10))
    twin = partial(_fitted(dense).partial_fit, dense[:1])
    return Comparison(partial(_fitted(rows).partial_fit, rows[:1]), {"easy twin": twin})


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
    compared("fitted 100000x3, a tenth of the rows equal", 0.5, fitted_copies),
    compared("fitted 200000x3, a region masked", 0.5, masked_region),
    compared("fitted 50000x3, queries 1e6 away", 0.5, partial(far_queries, 3, 1e6)),
    compared("fitted 50000x6, queries 100 away", 0.5, partial(far_queries, 6, 100)),
    Row("fitted sentences, the slowest lone queries", slowest_sentences),
    compared("fitted 200000x2, one radius query", 0.5, lone_radius_query),
    compared("fitted 200000x2, one query with working_memory", 0.5, with_working_memory),
    compared("partial_fit of one CSR row onto 400000", 0.5, sparse_append),
]
