"""Spanning trees, and HDBSCAN from the connected graph. The memory row runs on Linux only."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.cluster import HDBSCAN
from sklearn.pipeline import make_pipeline

import skdist
from benchmarks import real
from benchmarks.comparison import Comparison, compared
from benchmarks.row import Row
from benchmarks.scratch import Job, peak_scratch


def sift(n_rows: int) -> np.ndarray:
    return real.sift()[1][:n_rows].copy()


def uniform() -> np.ndarray:
    return np.random.default_rng(0).random((100_000, 3))


def spanning_tree(name: str, target: float, rows: Callable[[], np.ndarray]) -> Row:
    def build() -> Comparison:
        from quitefastmst import mst_euclid

        X = rows()
        peers = {"quitefastmst": lambda: mst_euclid(X)}
        return Comparison(lambda: skdist.minimum_spanning_tree(X), peers)

    return compared(f"spanning tree, {name}", target, build)


def pipeline(**options: Any) -> Any:
    graph = skdist.PairwiseDistanceTransformer(mode="connected", **options)
    return make_pipeline(graph, HDBSCAN(metric="precomputed", copy=False))


def hdbscan() -> Comparison:
    """On rows this wide, scikit-learn's default algorithm is several times slower than brute."""
    X = sift(12_000)
    brute = HDBSCAN(algorithm="brute", n_jobs=-1, copy=False)
    return Comparison(lambda: pipeline().fit(X), {"HDBSCAN, brute": lambda: brute.fit(X)})


def _hdbscan_job(n_rows: int) -> Job:
    X = sift(n_rows)

    def job(count: int, **options: Any) -> list[np.ndarray]:
        model = pipeline(**options)
        graph = model[0].fit_transform(X[:count])
        model[1].fit(graph)
        # The transformer keeps a copy of the rows, which is no scratch.
        return [X[:count], graph.data, graph.indices, graph.indptr]

    return job


ROWS = [
    spanning_tree("SIFT, 12000 rows", 8, lambda: sift(12_000)),
    spanning_tree("uniform, 100000x3", 1, uniform),
    compared("connected graph and HDBSCAN, SIFT, 12000 rows", 10, hdbscan),
    peak_scratch("connected graph and HDBSCAN, SIFT, 100000 rows,", _hdbscan_job, 100_000),
]
