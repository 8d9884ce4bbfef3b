"""Rows for the jobs that several groups time, through skdist's public functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import skdist
from benchmarks import accuracy, peers
from benchmarks.comparison import Comparison, compared
from benchmarks.data import Data, Rows
from benchmarks.row import Row
from benchmarks.timing import Call


def matrix_product(X: Rows, Y: Rows) -> Call | None:
    """The yardstick for the machine, where the operands are dense floats."""
    if not isinstance(X, np.ndarray) or X.dtype.kind != "f":
        return None
    transposed = Y.swapaxes(-1, -2)
    return lambda: X @ transposed


def matrix(
    metric: str, data: Data, target: float, libraries: Sequence[str] = peers.ALL, **params: Any
) -> Row:
    def build() -> Comparison:
        X, Y = data.operands()
        return Comparison(
            lambda: skdist.cdist(X, Y, metric, **params),
            peers.calls(libraries, "matrix", X, Y, metric, **params),
            accuracy.of_matrix(X, Y, metric, **params),
            matrix_product(X, Y),
        )

    return compared(f"{metric} {data}", target, build)


def condensed(metric: str, data: Data, target: float, long: bool = False) -> Row:
    def build() -> Comparison:
        X, _ = data.operands()
        return Comparison(
            lambda: skdist.pdist(X, metric),
            peers.calls(peers.GENERAL, "condensed", X, metric),
            accuracy.of_condensed(X, metric),
            matrix_product(X, X),
        )

    return compared(f"pdist {metric} {data}", target, build, long)


def neighbours(
    metric: str, data: Data, target: float, libraries: Sequence[str] = peers.ALL, k: int = 10
) -> Row:
    def build() -> Comparison:
        X, Y = data.operands()
        return Comparison(
            lambda: skdist.kneighbors(X, Y, k, metric=metric),
            peers.calls(libraries, "neighbours", X, Y, k, metric),
            accuracy.of_neighbours(X, Y, k, metric),
            matrix_product(X, Y),
        )

    return compared(f"{k} nearest {metric} {data}", target, build)


def random_matrix(data: Data) -> np.ndarray:
    return np.random.default_rng(1).random((data.n, data.m), dtype=data.dtype)


def forward_and_backward(p: float, data: Data, target: float) -> Row:
    def build() -> Comparison:
        (X, Y), grad = data.operands(), random_matrix(data)

        def ours() -> tuple[np.ndarray, np.ndarray]:
            distances = skdist.cdist(X, Y, "minkowski", p=p)
            return skdist.cdist_backward(grad, X, Y, "minkowski", p=p, distances=distances)

        return Comparison(
            ours,
            peers.calls(["torch"], "gradients", grad, X, Y, p),
            accuracy.of_gradients(grad, X, Y, p),
            matrix_product(X, Y),
        )

    return compared(f"forward and backward p={p} {data}", target, build)
