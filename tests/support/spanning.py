"""A plain reference for spanning trees, and data on which their shortcuts could go wrong."""

import numpy as np

import skdist
from helpers import assert_same_bits


def kruskal(matrix, min_samples=1):
    """Return the rows, columns and weights of the tree, with ties going to the lower pair."""
    if min_samples > 1:
        cores = np.sort(matrix, axis=1)[:, min_samples - 1]
        matrix = np.maximum(matrix, np.maximum.outer(cores, cores))
    rows, columns = np.triu_indices(len(matrix), 1)
    order = np.argsort(matrix[rows, columns], kind="stable")
    labels, taken = np.arange(len(matrix)), []
    for batch in np.array_split(order, len(matrix)):
        for edge in batch[labels[rows[batch]] != labels[columns[batch]]]:
            a, b = labels[rows[edge]], labels[columns[edge]]
            if a != b:
                labels[labels == a] = b
                taken.append(edge)
    rows, columns = rows[sorted(taken)], columns[sorted(taken)]
    return rows, columns, matrix[rows, columns]


def assert_tree(tree, expected):
    assert tree.format == "csr"
    assert tree.shape == (len(expected[0]) + 1,) * 2
    entries = tree.tocoo()
    np.testing.assert_array_equal([entries.row, entries.col], expected[:2])
    assert_same_bits(entries.data, expected[2])


def check_tree(X, metric="euclidean", min_samples=(1, 4), options=({},), **params):
    """Compare with Kruskal's algorithm on the direct matrix, under each set of options."""
    matrix = skdist.pairwise_distances(X, metric=metric, method="direct", **params)
    for count in min_samples:
        expected = kruskal(np.asarray(matrix), count)
        for each in options:
            found = skdist.minimum_spanning_tree(
                X, metric=metric, min_samples=count, **each, **params
            )
            assert_tree(found, expected)


def clusters(n, d, n_clusters=7, seed=0):
    """Return shuffled groups that are too far apart for any row's neighbours to join them."""
    rng = np.random.default_rng(seed)
    centres = 40 * rng.standard_normal((n_clusters, d))
    return centres[rng.integers(n_clusters, size=n)] + rng.standard_normal((n, d))


def lattice(n, d, seed=0):
    """Return clusters of whole numbers, which have many ties, and in few dimensions copies."""
    return clusters(n, d, seed=seed).round()


def copies(n, d, seed=0):
    """Return 20 distinct rows, some of which stand once and some very often."""
    rng = np.random.default_rng(seed)
    return rng.standard_normal((20, d))[rng.geometric(0.25, n) % 20]
