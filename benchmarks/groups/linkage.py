"""Hierarchical clustering of real rows. The memory row runs on Linux only."""

from collections.abc import Callable
from typing import Any

import numpy as np

import skdist
from benchmarks import real
from benchmarks.comparison import Comparison, compared
from benchmarks.row import Row
from benchmarks.scratch import Job, peak_scratch

Source = Callable[[], tuple[np.ndarray, np.ndarray]]


def tree(method: str, metric: str, source: Source, n_rows: int, target: float) -> Row:
    def build() -> Comparison:
        import fastcluster

        X = source()[1][:n_rows].copy()
        # SciPy's linkage starts with the same pdist as fastcluster's, and then is slower.
        peers = {}
        if method == "ward":
            peers["fastcluster, vector"] = lambda: fastcluster.linkage_vector(X, method)
        # On two features the vector form is the faster one, and the matrix would take gigabytes.
        if method != "ward" or X.shape[1] > 2:
            peers["fastcluster"] = lambda: fastcluster.linkage(X, method, metric)
        return Comparison(lambda: skdist.linkage(X, method, metric), peers)

    return compared(f"{method}, {metric}, {source.__name__}, {n_rows} rows", target, build)


def _ward_job(n_rows: int) -> Job:
    X = real.sift()[1][:n_rows].copy()

    def job(count: int, **options: Any) -> list[np.ndarray]:
        return [skdist.linkage(X[:count], "ward", **options)]

    return job


ROWS = [
    tree("ward", "euclidean", real.sift, 9_000, 5),
    tree("ward", "euclidean", real.places, 25_000, 15),
    tree("average", "cosine", real.sentences, 6_000, 5),
    tree("complete", "euclidean", real.patches, 9_000, 3),
    peak_scratch(
        "ward, sift, 100000 rows, allowed two float64 copies,",
        _ward_job,
        100_000,
        extra_bytes=2 * 100_000 * 128 * 8,
    ),
]
