"""Spanning trees, and HDBSCAN from the connected graph. The memory row runs on Linux only."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.cluster import HDBSCAN
from sklearn.pipeline import make_pipeline

import skdist
from benchmarks import real
from benchmarks.comparison import Comparison, compared
from benchmarks.groups.memory import BOUND, WORKING_MEMORY, peak_mebibytes
from benchmarks.row import Result, Row
from benchmarks.timing import Effort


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
    X, alone = sift(12_000), HDBSCAN(n_jobs=-1, copy=False)
    return Comparison(lambda: pipeline().fit(X), {"HDBSCAN alone": lambda: alone.fit(X)})


def hdbscan_scratch_mebibytes() -> float:
    """How far clustering raises the peak, beyond the input, its fitted copy and the graph."""
    X, model = sift(100_000), pipeline(working_memory=WORKING_MEMORY)
    model.fit(X[:5000])
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_mebibytes()
    graph = model[0].fit_transform(X)
    model[1].fit(graph)
    kept = X.nbytes + graph.data.nbytes + graph.indices.nbytes + graph.indptr.nbytes
    return peak_mebibytes() - before - kept / 2**20


def hdbscan_memory(_: Effort) -> Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        scratch = process.submit(hdbscan_scratch_mebibytes).result()
    return Result(scratch, {"the bound": BOUND}, unit="MiB")


ROWS = [
    spanning_tree("sift, 12000 rows", 8, lambda: sift(12_000)),
    spanning_tree("uniform, 100000x3", 0.7, uniform),
    compared("connected graph and HDBSCAN, sift, 12000 rows", 25, hdbscan),
    Row(
        f"connected graph and HDBSCAN, sift, 100000 rows, working_memory={WORKING_MEMORY}",
        hdbscan_memory,
        long=True,
    ),
]
