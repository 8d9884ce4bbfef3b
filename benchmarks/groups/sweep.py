"""A search for cliffs: shapes, layouts and data on which SciPy, scikit-learn or PyTorch wins."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
import scipy.spatial.distance

import skdist
from benchmarks import accuracy, workloads
from benchmarks.comparison import Comparison, compared
from benchmarks.data import Data, digits, duplicates, levels, patches, truths, words
from benchmarks.peers import GENERAL
from benchmarks.row import Row

DTYPES = ("float32", "float64")

# Shapes are (n, m, d). Most sizes are odd, to fall beside the edges of tiles and vectors.
FEATURES = [(1001, 999, d) for d in (1, 2, 5, 9, 17, 33, 65, 257)]
FEATURES += [(301, 299, 1025), (151, 149, 4096)]
SQUARES = [(n, n, 24) for n in (1, 2, 7, 19, 53, 131, 401, 3001)]
UNEQUAL = [(1, 20_000, 3), (20_000, 1, 64), (3, 20_000, 100), (20_000, 7, 20), (61, 20_000, 31)]
UNEQUAL += [(1, 1, 4096), (2, 501, 4096)]
SHAPES = FEATURES + SQUARES + UNEQUAL


def matrix(metric: str, data: Data) -> Row:
    return workloads.matrix(metric, data, target=1.0, libraries=GENERAL)


def shapes() -> Iterator[Row]:
    # Euclidean has the strongest peers, so it gets every shape in both dtypes.
    for dtype in DTYPES:
        yield from (matrix("euclidean", Data(dtype, *shape)) for shape in SHAPES)
    # The others take turns: five metrics and two dtypes give all ten pairings.
    others = cycle(["cityblock", "cosine", "chebyshev", "sqeuclidean", "correlation"])
    for shape, metric, dtype in zip(SHAPES, others, cycle(DTYPES)):
        yield matrix(metric, Data(dtype, *shape))
    condensed_shapes = [(2, 3), (33, 7), (129, 129), (101, 4096), (1501, 1), (5001, 3)]
    for (n, d), dtype in zip(condensed_shapes, cycle(DTYPES)):
        yield workloads.condensed("euclidean", Data(dtype, n, 0, d), target=1.0)


def layouts_and_data() -> Iterator[Row]:
    for dtype in DTYPES:
        for data in (
            Data(dtype, 1001, 999, 100, fortran=True),
            Data(dtype, 1, 20_000, 100, fortran=True),
            Data(dtype, 1001, 999, 100, duplicates),
            Data(dtype, 901, 896, 64, digits),
            Data(dtype, 1001, 999, 192, patches),
        ):
            yield matrix("euclidean", data)
    yield matrix("cityblock", Data("float64", 1001, 999, 100, fortran=True))
    yield matrix("cosine", Data("float32", 1001, 999, 192, patches))
    yield matrix("cosine", Data("float64", 2001, 1999, 30_000, words))
    for n, m in [(1, 20_000), (1, 2000), (20_000, 1)]:
        yield matrix("euclidean", Data("float64", n, m, 30_000, words))
    batches = [(13, 45, 47, 2), (6, 20, 4, 2541), (3, 21, 2, 476), (201, 199, 9, 33)]
    for *shape, batch in [*batches, (4, 4, 3, 5001), (1, 1, 8, 3001)]:
        yield matrix("euclidean", Data("float32", *shape, batch=batch))


def with_parameters(metric: str, data: Data, **params: Any) -> Row:
    def build() -> Comparison:
        X, Y = data.operands()
        return Comparison(
            lambda: skdist.cdist(X, Y, metric, **params),
            {"SciPy": lambda: scipy.spatial.distance.cdist(X, Y, metric, **params)},
        )

    return compared(f"{metric} {data} with {' '.join(params) or 'an estimate'}", 1.0, build)


def small_calls() -> Iterator[Row]:
    shape = 31, 29, 12
    yield matrix("jaccard", Data("bool", *shape, truths))
    for dtype, source in [("bool", truths), ("uint8", levels), ("int64", levels)]:
        yield matrix("hamming", Data(dtype, *shape, source))
    yield workloads.matrix("cityblock", Data("uint8", *shape, levels), 1.0, ["scipy"])
    data, weights = Data("float64", *shape), np.linspace(1, 2, shape[2])
    yield with_parameters("euclidean", data, w=weights)
    yield with_parameters("euclidean", data, out=np.empty(shape[:2]))
    yield with_parameters("seuclidean", data, V=weights)
    yield with_parameters("mahalanobis", data, VI=np.diag(weights))
    yield from (with_parameters(metric, data) for metric in ("seuclidean", "mahalanobis"))


def sparse_chebyshev() -> Row:
    """No peer takes it on sparse rows, so it is held against another metric."""
    data = Data("float64", 1001, 999, 30_000, words)

    def build() -> Comparison:
        X, Y = data.operands()
        return Comparison(
            lambda: skdist.cdist(X, Y, "chebyshev"),
            {"built-in cityblock": lambda: skdist.cdist(X, Y, "cityblock")},
            accuracy.of_matrix(X, Y, "chebyshev"),
        )

    return compared(f"chebyshev {data}", 0.5, build)


def searches_and_gradients() -> Iterator[Row]:
    for data in (
        Data("float32", 11, 41, 36),
        Data("float64", 20_000, 19_999, 3),
        Data("float64", 10_001, 9999, 8),
        Data("float32", 1, 20_000, 64),
        Data("float64", 20_000, 31, 20),
        Data("float64", 501, 5001, 3),
        Data("float32", 501, 5001, 100, duplicates),
        Data("float32", 501, 5001, 192, patches),
    ):
        yield workloads.neighbours("euclidean", data, target=1.0, libraries=GENERAL)
    for k in (1, 91, 1000):
        yield workloads.neighbours("euclidean", Data("float32", 301, 9999, 50), 1.0, GENERAL, k)
    for shape in [(11, 9, 10), (257, 255, 64), (1, 20_000, 128), (1001, 999, 2), (501, 499, 768)]:
        yield workloads.forward_and_backward(2, Data("float32", *shape), target=1.0)


def tenfold(name: str, job: Callable[[np.ndarray, np.ndarray], object]) -> Row:
    """Ten times the rows are 100 times the pairs, and should take no longer than 100 calls."""
    data = Data("float32", 10_000, 10_000, 64)

    def build() -> Comparison:
        X, Y = data.operands()

        def hundred_calls() -> None:
            for _ in range(100):
                job(X[: data.n // 10], Y[: data.m // 10])

        return Comparison(lambda: job(X, Y), {"100 calls on a tenth": hundred_calls})

    return compared(f"tenfold {name} {data}", 1.0, build)


ROWS = [
    *shapes(),
    *layouts_and_data(),
    *small_calls(),
    sparse_chebyshev(),
    *searches_and_gradients(),
    tenfold("euclidean", skdist.cdist),
    tenfold("cityblock", lambda X, Y: skdist.cdist(X, Y, "cityblock")),
    tenfold("pdist", lambda X, _: skdist.pdist(X)),
    tenfold("10 nearest", lambda X, Y: skdist.kneighbors(X, Y, 10)),
]
