"""``linkage`` gives SciPy's tree, on each of its three ways."""

from fractions import Fraction
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial import distance

import skdist
from costs import changed_costs
from helpers import assert_same_bits, memory_allowed, peak_memory, rejected
from samples import normal
from skdist import linkage
from skdist._linkage import centroids, methods

METHODS = ["single", "complete", "average", "weighted", "ward", "centroid", "median"]
FROM_CENTROIDS = [
    ("ward", "euclidean"),
    ("average", "sqeuclidean"),
    ("average", "cosine"),
    ("average", "correlation"),
]


def without_matrix():
    return mock.patch.object(
        methods, "new_matrix", side_effect=AssertionError("A matrix was made.")
    )


def assert_same_tree(Z, expected, rtol=1e-9):
    assert Z.dtype == np.float64
    np.testing.assert_array_equal(Z[:, [0, 1, 3]], expected[:, [0, 1, 3]])
    np.testing.assert_allclose(Z[:, 2], expected[:, 2], rtol=rtol)


def assert_greedy(Z, X, method, metric):
    """Assert that each merge is of two clusters that are nearest, however ties were broken."""
    assert hierarchy.is_valid_linkage(Z)
    D = distance.squareform(distance.pdist(X, metric))

    def between(a, b):
        if method == "ward":
            gap = np.linalg.norm(X[a].mean(axis=0) - X[b].mean(axis=0))
            return np.sqrt(2 * len(a) * len(b) / (len(a) + len(b))) * gap
        return {"single": np.min, "complete": np.max, "average": np.mean}[method](D[np.ix_(a, b)])

    members = {row: [row] for row in range(len(X))}
    heights = {(a, b): D[a, b] for b in members for a in range(b)}
    for name, (a, b, height, size) in enumerate(Z, len(X)):
        assert heights[a, b] == pytest.approx(height, abs=1e-12)
        assert min(heights.values()) == pytest.approx(height, abs=1e-12)
        union = members.pop(a) + members.pop(b)
        assert len(union) == size
        heights = {pair: value for pair, value in heights.items() if not {a, b} & {*pair}}
        heights |= {(other, name): between(rows, union) for other, rows in members.items()}
        members[name] = union


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("shape", [(2, 1), (3, 4), (40, 60), (301, 3)])
def test_rows_and_condensed_matrices_give_scipys_tree(name, shape):
    X = normal(*shape)
    condensed = distance.pdist(X)
    expected = hierarchy.linkage(X, name)
    assert_same_tree(linkage(X, name), expected)
    assert_same_tree(linkage(condensed, name), expected)
    assert_same_bits(condensed, distance.pdist(X))
    assert_same_bits(X, normal(*shape))


def hard_rows(kind, rng):
    if kind == "clusters":
        scales = 10.0 ** rng.integers(-3, 1, (12, 1, 1))
        return (rng.normal(size=(12, 1, 5)) + scales * rng.normal(size=(12, 60, 5))).reshape(-1, 5)
    if kind == "hubs":
        return rng.normal(size=(600, 75)) * rng.lognormal(0, 0.3, (600, 1))
    return rng.standard_cauchy((800, 4))


@pytest.mark.parametrize(("name", "metric"), FROM_CENTROIDS)
@pytest.mark.parametrize("kind", ["clusters", "hubs", "outliers"])
def test_centroids_need_no_matrix(name, metric, kind):
    X = hard_rows(kind, np.random.default_rng(1))
    with without_matrix():
        Z = linkage(X, name, metric)
        assert_same_bits(linkage(X, name, metric, n_jobs=1, working_memory=0.05), Z)
    # SciPy's own cosine loses the small angles within a tight cluster.
    assert_same_tree(Z, hierarchy.linkage(skdist.pdist(X, metric), name))


@pytest.mark.parametrize(
    ("name", "metric"),
    [*FROM_CENTROIDS[:2], ("single", "euclidean"), ("complete", "euclidean"), ("average", "l2")],
)
@pytest.mark.parametrize("n_values", [1, 2, 5])
def test_ties_and_equal_rows_give_a_valid_tree(name, metric, n_values):
    X = np.random.default_rng(n_values).integers(n_values, size=(70, 2)) / 10
    Z = linkage(X, name, metric)
    assert_greedy(Z, X, name, "euclidean" if metric == "l2" else metric)
    assert np.count_nonzero(Z[:, 2] == 0) == len(X) - len(np.unique(X, axis=0))
    assert_same_bits(linkage(X, name, metric, n_jobs=1), Z)


@pytest.mark.parametrize("name", ["complete", "average", "weighted"])
def test_ties_in_a_condensed_matrix_are_broken_as_by_scipy(name):
    condensed = np.random.default_rng(0).integers(6, size=50 * 49 // 2)
    assert_same_tree(linkage(condensed, name), hierarchy.linkage(condensed, name))


@pytest.mark.parametrize(("name", "metric"), FROM_CENTROIDS[:2])
def test_far_clusters_keep_their_heights(name, metric):
    X = normal(300, 3) + np.repeat([[1e11], [-3e9], [0]], 100, axis=0)
    with without_matrix():
        Z = linkage(X, name, metric)
    assert_same_tree(Z, hierarchy.linkage(X, name, metric))


@pytest.mark.parametrize("exponent", [-900, 900])
@pytest.mark.parametrize("n_features", [2, 90], ids=["centroids", "matrix"])
def test_ward_takes_rows_whose_squares_leave_the_range(exponent, n_features):
    X = normal(60, n_features)
    expected = hierarchy.linkage(X, "ward")
    expected[:, 2] = np.ldexp(expected[:, 2], exponent)
    assert_same_tree(linkage(np.ldexp(X, exponent), "ward"), expected)


def ward_with_searches(X):
    """Return Ward's tree, and the number of queries in each search after the first."""
    with mock.patch.object(centroids, "for_rows", side_effect=centroids.for_rows) as spy:
        Z = linkage(X, "ward")
    return Z, [len(call.args[1]) for call in spy.call_args_list]


@pytest.mark.parametrize("order", [1, -1], ids=["growing", "shrinking"])
def test_gaps_that_grow_along_a_line_need_few_searches(order):
    X = np.cumsum(np.linspace(1, 2, 2000) ** 2)[::order, None]
    Z, searches = ward_with_searches(X)
    assert_same_tree(Z, hierarchy.linkage(X, "ward"))
    assert 1 < len(searches) < 60


def test_equal_rows_need_one_search():
    Z, searches = ward_with_searches(np.full((2000, 2), 0.1))
    assert not Z[:, 2].any()
    assert not searches


def test_hubs_that_are_in_every_list_need_few_queries():
    X = normal(1000, 300) * np.geomspace(1, 1e4, 1000)[:, None]
    Z, searches = ward_with_searches(X)
    assert_same_tree(Z, hierarchy.linkage(X, "ward"))
    assert 1000 < sum(searches) < 15 * 1000


@pytest.mark.parametrize("name", ["ward", "complete"])
def test_a_chain_can_stop_after_every_step(name):
    X = normal(90, 3)
    with changed_costs(linkage={"run_entries": 1, "run_values": 1}):
        Z = linkage(X, name)
    assert_same_bits(Z, linkage(X, name))


@pytest.mark.parametrize("name", ["ward", "complete"])
def test_the_arithmetic_is_float64_unless_dtype_says_otherwise(name):
    X = normal(120, 3, dtype=np.float32)
    expected = hierarchy.linkage(X, name)
    assert_same_tree(linkage(X, name), expected)
    narrow = linkage(X, name, dtype=np.float32)
    assert_same_tree(narrow, expected, rtol=1e-5)
    assert not np.allclose(narrow, expected, rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    "convert", [list, sparse.csr_array, pd.DataFrame, np.asfortranarray, lambda X: X.astype(">i2")]
)
def test_any_container_gives_the_same_tree(convert):
    X = np.random.default_rng(0).integers(-9000, 9000, (80, 3))
    for name in ("single", "ward", "complete"):
        assert_same_tree(linkage(convert(X), name), hierarchy.linkage(X, name))


def test_tensors_give_a_host_array():
    torch = pytest.importorskip("torch")
    X = normal(30, 3)
    for y in (X, distance.pdist(X)):
        Z = linkage(torch.tensor(y, requires_grad=True), "ward")
        assert type(Z) is np.ndarray
        assert_same_tree(Z, hierarchy.linkage(X, "ward"))


@pytest.mark.parametrize("name", ["single", "average"])
def test_metrics_that_scipy_lacks(name):
    table = pd.DataFrame({"size": normal(40), "kind": list("abcd") * 10})
    expected = hierarchy.linkage(skdist.pdist(table, "gower"), name)
    assert_same_tree(linkage(table, name, "gower"), expected)

    words = ["1/3", "7/2", "2/5", "9"]
    Z = linkage(words, name, lambda a, b: float(abs(Fraction(a) - Fraction(b))))
    assert_same_tree(Z, hierarchy.linkage([[float(Fraction(word))] for word in words], name))

    shares = abs(normal(20, 3))
    expected = hierarchy.linkage(skdist.pdist(shares, "kl_divergence"), name)
    assert_same_tree(linkage(shares, name, "kl_divergence"), expected)


@pytest.mark.parametrize(("name", "metric"), FROM_CENTROIDS[:3])
def test_weights_of_the_features_count(name, metric):
    X = normal(80, 3)
    w = [1, 0.2, 7]
    expected = hierarchy.linkage(distance.pdist(X, metric, w=w), name)
    assert_same_tree(linkage(X, name, metric, w=w), expected)


def test_optimal_ordering_is_scipys():
    X = normal(25, 3)
    expected = hierarchy.linkage(X, "ward", optimal_ordering=True)
    assert (expected[:, 0] > expected[:, 1]).any()
    assert_same_tree(linkage(X, "ward", optimal_ordering=True), expected)
    assert_same_tree(linkage(distance.pdist(X), "ward", optimal_ordering=True), expected)


def test_ward_holds_little_beside_two_copies_of_the_rows():
    X = normal(6000, 3)
    _, peak = peak_memory(lambda: linkage(X, "ward", working_memory=1))
    assert peak < 2 * X.nbytes + memory_allowed(1)


def test_complete_linkage_holds_one_matrix():
    X = normal(3000, 3)
    _, peak = peak_memory(lambda: linkage(X, "complete", dtype=np.float32, working_memory=1))
    assert peak < 1.5 * 4 * 3000 * 2999 / 2


def test_a_matrix_that_cannot_fit_names_the_methods_that_need_none():
    X = np.broadcast_to(1.0, (3_000_000, 1))
    with rejected("3,000,000 rows", "GiB", "single", "ward", "cosine", error=MemoryError):
        linkage(X, "complete")


def test_a_square_matrix_of_distances_is_warned_of():
    with pytest.warns(hierarchy.ClusterWarning, match="squareform"):
        linkage(skdist.pairwise_distances(normal(9, 2)))


WITH_ZERO_ROW = np.vstack([normal(49, 2), [0, 0]])


@pytest.mark.parametrize(
    ("arguments", "keywords", "patterns"),
    [
        ((normal(5, 2), "Ward"), {}, ["method", "'ward'"]),
        ((normal(5, 2), "ward", "cityblock"), {}, ["ward", "euclidean", "cityblock"]),
        ((normal(5, 2), "ward"), {"squared": True}, ["squared"]),
        ((normal(5, 2), "single", "precomputed"), {}, ["squareform"]),
        ((normal(5, 2), "single"), {"q": 1}, ["'q'"]),
        ((normal(5, 2),), {"optimal_ordering": "yes"}, ["optimal_ordering"]),
        ((normal(1, 2),), {}, ["at least 2 rows"]),
        ((normal(2, 3, 4),), {}, ["y", "2D"]),
        (([],), {}, ["0 values"]),
        (([1, 2],), {}, ["2 values", "reshape"]),
        (([1, 2, np.inf],), {}, ["finite"]),
        ((np.ma.masked_equal([1, 2, 3], 2),), {}, ["finite"]),
        (([1, 2, 3],), {"p": 3}, ["given", "'p'"]),
        (([1, 2, 3],), {"device": "cuda"}, ["given", "device"]),
        (([[1], [np.nan]], "ward"), {}, ["y contains NaN"]),
        ((WITH_ZERO_ROW, "average", "cosine"), {}, ["row 49", "NaN"]),
        ((WITH_ZERO_ROW, "complete", "cosine"), {}, ["finite"]),
        ((WITH_ZERO_ROW, "single", "cosine"), {}, ["NaN", "49"]),
        ((normal(50, 2) * 1e200, "average", "sqeuclidean"), {}, ["overflows"]),
    ],
)
def test_bad_input_is_named(arguments, keywords, patterns):
    with rejected(*patterns):
        linkage(*arguments, **keywords)
