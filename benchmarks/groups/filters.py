"""Searches among groups, after removals, and counts within a radius, on real data."""

from functools import partial
from itertools import cycle

import numpy as np

import skdist
from benchmarks import real
from benchmarks.comparison import Comparison, compared

K = 10
N_TENANTS = 700


def tenants(n_queries: int) -> Comparison:
    """The rows have length 1, so NumPy needs only a product with its tenant's own array."""
    X, Y = real.sentences()
    rng = np.random.default_rng(0)
    groups = rng.permutation(len(Y)) % N_TENANTS
    query_groups = rng.integers(N_TENANTS, size=len(X))
    model = skdist.NearestNeighbors(n_neighbors=K).fit(Y, groups=groups)
    indices = [np.flatnonzero(groups == group) for group in range(N_TENANTS)]
    rows = [Y[own] for own in indices]

    def ours(part: slice) -> object:
        return model.kneighbors(X[part], among="same", query_groups=query_groups[part])

    def by_numpy(part: slice) -> object:
        found = []
        for query, group in zip(X[part], query_groups[part].tolist()):
            products = rows[group] @ query
            nearest = (-products).argsort()[:K]
            found.append((np.sqrt(abs(2 - 2 * products[nearest])), indices[group][nearest]))
        return found

    parts = [slice(first, first + n_queries) for first in range(0, len(X), n_queries)]
    for_ours, for_numpy = cycle(parts), cycle(parts)
    peers = {"NumPy, split before": lambda: by_numpy(next(for_numpy))}
    return Comparison(lambda: ours(next(for_ours)), peers)


def hard_negatives() -> Comparison:
    X = real.sift()[1][:20_000].copy()
    search = partial(skdist.kneighbors, X, None, K)
    groups = np.arange(len(X)) // 2
    return Comparison(partial(search, among="other", groups=groups), {"skdist, plain": search})


def counts() -> Comparison:
    from scipy.spatial import KDTree

    X = real.places()[1][:100_000].copy()
    radius = 0.005

    def by_tree() -> np.ndarray:
        return KDTree(X).query_ball_point(X, radius, workers=-1, return_length=True)

    return Comparison(lambda: skdist.count_neighbors(X, X, radius), {"KDTree": by_tree})


def after_removal() -> Comparison:
    X, Y = real.sift()
    is_kept = np.arange(len(Y)) % 10 == 0
    model = skdist.NearestNeighbors(n_neighbors=K).fit(Y).remove(np.flatnonzero(~is_kept))
    refitted = skdist.NearestNeighbors(n_neighbors=K).fit(Y[is_kept])
    peers = {"skdist, a new fit": partial(refitted.kneighbors, X)}
    return Comparison(partial(model.kneighbors, X), peers)


ROWS = [
    compared(f"sentences in {N_TENANTS} groups, same, 1000 queries", 2, partial(tenants, 1000)),
    compared(f"sentences in {N_TENANTS} groups, same, one query", 0.3, partial(tenants, 1)),
    compared("20000 sift in groups of two, other", 0.7, hard_negatives),
    compared("count_neighbors, 100000 places", 1.5, counts),
    compared("sift with nine tenths removed, 1000 queries", 0.5, after_removal),
]
