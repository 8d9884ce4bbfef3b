"""Rows against themselves, on real data: the graphs that UMAP and clustering start from."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import skdist
from benchmarks import real
from benchmarks.comparison import Comparison, compared
from benchmarks.row import Result, Row
from benchmarks.timing import Effort

K = 15
Source = Callable[[], tuple[np.ndarray, np.ndarray]]


def _recall(exact: np.ndarray, found: np.ndarray) -> float:
    """The share of the distances found that are among the exact ones, so that ties do not count."""
    return float(np.mean(found <= exact[:, -1:] * (1 + 1e-4) + 1e-6))


def nearest(source: Source, n_rows: int) -> Row:
    """pynndescent is approximate, so its name here carries its recall."""

    def measure(effort: Effort) -> Result:
        from pynndescent import NNDescent

        X = source()[1][:n_rows].copy()
        graphs = []

        def approximate() -> None:
            graphs[:] = [NNDescent(X, n_neighbors=K, n_jobs=-1).neighbor_graph]

        NNDescent(X[:2000], n_neighbors=K)  # It compiles on its first call.
        comparison = Comparison(lambda: skdist.kneighbors(X, X, K), {"pynndescent": approximate})
        result = comparison.measure(0.8, effort)
        [(_, distances)] = graphs
        recall = _recall(skdist.kneighbors(X, X, K)[0], distances)
        return replace(result, peers={f"pynndescent, {recall:.1%}": result.peers["pynndescent"]})

    return Row(f"{K} nearest among {n_rows} {source.__name__}", measure)


def radius_graph() -> Comparison:
    X = real.patches()[1][:60_000].copy()
    radius = 0.03

    def fit_and_search() -> object:
        model = skdist.NearestNeighbors(radius=radius).fit(X)
        return model.radius_neighbors_graph(mode="distance", sort_results=True)

    ours = partial(skdist.radius_neighbors, X, None, radius)
    return Comparison(ours, {"skdist's fit and search": fit_and_search})


ROWS = [
    nearest(real.sentences, 30_000),
    nearest(real.sift, 60_000),
    nearest(real.patches, 60_000),
    compared("radius graph of 60000 patches", 1.5, radius_graph),
]
