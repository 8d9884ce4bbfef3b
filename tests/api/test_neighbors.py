"""Neighbours are those of a stable sort of the direct matrix, on every route."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.neighbors import radius_neighbors_graph

import skdist
from helpers import assert_graph, assert_same_bits, check_neighbors, rejected, sorted_neighbors
from registry import ALL_CASES, PLAIN_CASES, for_each, plain_cases
from samples import GEOMETRIES, Case, awkward, normal, rows
from skdist_kernels.cpu.sinks.selections import Nearest

# Enough references for the search to filter with a cheaper form before it confirms.
MANY = 6000


@for_each(ALL_CASES)
def test_every_metric(case):
    X, Y, params = case.operands(29, 150, 12)
    check_neighbors(X, Y, [5, 150], case.metric, **params)
    check_neighbors(Y, None, [5, 149], case.metric, **params)


@for_each(PLAIN_CASES)
def test_every_metric_in_float32_on_threads(case):
    X, Y, params = case.operands(50, 700, 40, np.float32)
    check_neighbors(X, Y, [7], case.metric, n_jobs=2, **params)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "gower"])
def test_parameters_are_estimated_from_all_rows(metric):
    check_neighbors(rows(metric, 300, 5), None, [4], metric, working_memory=0.01)


@pytest.mark.parametrize("k", [Nearest.MAX_SORTED, Nearest.MAX_SORTED + 1])
def test_the_longest_sorted_list_and_the_shortest_heap(k):
    X, Y = rows("hamming", 9, 20), rows("hamming", 3 * k, 20, seed=1)
    check_neighbors(X, Y, [k])
    check_neighbors(Y[: k + 1], None, [k])


def test_every_k():
    X, Y = rows("hamming", 5, 3), rows("hamming", 40, 3, seed=1)
    check_neighbors(X, Y, range(1, 41))
    check_neighbors(X, None, range(1, 5))
    check_neighbors(X[:1], Y[:1], [1])


@pytest.mark.parametrize("d", [3, 37])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_filter_loses_nothing_on_awkward_data(geometry, d, dtype):
    check_neighbors(*awkward(geometry, 50, MANY, d, dtype), [10, 1, 130])


@for_each(
    [
        *plain_cases("sqeuclidean", "cosine", "correlation", "seuclidean", "mahalanobis"),
        *plain_cases("hellinger", "haversine", "neg_inner_product", "cityblock", "jaccard"),
        Case("euclidean", ("w",)),
        Case("euclidean", ("boxsize",)),
    ]
)
def test_many_references(case, dtype):
    X, Y, params = case.operands(50, MANY, 20, dtype)
    Y[::200] = X[:30]
    check_neighbors(X, Y, [10], case.metric, **params)


def test_gaps_far_below_the_resolution_of_a_filter(dtype):
    # The references lie on a sphere around the queries, so only rounding orders them.
    Y = normal(MANY, 32)
    Y /= np.linalg.norm(Y, axis=1, keepdims=True)
    X = normal(50, 32, seed=1) * np.finfo(dtype).eps
    check_neighbors(X.astype(dtype), Y.astype(dtype), [10])


@pytest.mark.parametrize("scale", [1e-6, 30, 1e6])
def test_queries_on_another_scale_than_the_references(scale, dtype):
    check_neighbors(
        scale * normal(50, 20, dtype=dtype), normal(MANY, 20, dtype=dtype, seed=1), [10]
    )


def test_rows_at_the_corners_of_a_wide_cube():
    # Every term is as large as it can be, which would overflow a careless integer sum.
    X, Y = np.split(np.sign(normal(48 + 4100, 1, dtype=np.float32)).repeat(1100, axis=1), [48])
    Y[:, 0] += normal(len(Y), dtype=np.float32) / 100
    check_neighbors(X, Y, [3, 3000])


@pytest.mark.parametrize("direction", [1, -1])
def test_references_sorted_by_distance(direction):
    Y = np.linspace(1, 2, MANY)[::direction, None] * np.ones(20)
    check_neighbors(normal(50, 20) / 100, Y, [10], working_memory=0.2)


@pytest.mark.parametrize("distinct", [1, 7])
def test_data_full_of_duplicates(distinct):
    Y = normal(distinct, 20)[np.arange(MANY) % distinct]
    for options in ({"n_jobs": 1}, {"n_jobs": 3, "working_memory": 0.1}):
        check_neighbors(Y[:50], Y, [10], **options)
        check_neighbors(Y[:1], Y, [10], **options)
        check_neighbors(Y[:300], None, [10], **options)


def test_self_search_among_many_rows():
    X = rows("hamming", 4200, 16, np.float32)
    distances, indices = skdist.kneighbors(X, None, 3)
    some = np.arange(0, len(X), 61)
    matrix = skdist.pairwise_distances(X[some], X, method="direct")
    matrix[np.arange(len(some)), some] = np.inf
    assert_array_equal(indices[some], np.argsort(matrix, axis=1, kind="stable")[:, :3])
    assert_array_equal(distances[some], np.sort(matrix, axis=1)[:, :3])


@pytest.mark.parametrize(("m", "d"), [(1_000_000, 2), (40_000, 64)])
def test_one_query_against_many_rows(m, d):
    Y = np.round(3 * normal(m, d, dtype=np.float32))
    check_neighbors(Y[-1:], Y, [10, 1000], n_jobs=3)


def test_a_row_leaves_itself_out_only_without_references():
    X = np.array([[0.0], [0], [0], [5]])
    assert_array_equal(skdist.kneighbors(X, None, 2)[1], [[1, 2], [0, 2], [0, 1], [0, 1]])
    assert_array_equal(skdist.kneighbors(X, X, 2)[1], [[0, 1], [0, 1], [0, 1], [3, 0]])
    assert_array_equal(np.diff(skdist.radius_neighbors(X, None, 0).indptr), [2, 2, 2, 0])
    assert_array_equal(np.diff(skdist.radius_neighbors(X, X, 0).indptr), [3, 3, 3, 1])


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize("m", [8, 200, MANY])
def test_nan_sorts_last(m):
    X, Y = normal(50, 20), normal(m, 20, seed=1)
    X[3] = Y[0] = Y[5] = 1
    check_neighbors(X, Y, [2, m], "correlation")
    assert_array_equal(skdist.kneighbors(X, Y, m, metric="correlation")[1][0, -2:], [0, 5])


@pytest.mark.parametrize("m", [8, MANY])
def test_zero_rows_under_cosine(m):
    X, Y = abs(normal(50, 20)), -abs(normal(m, 20, seed=1))
    X[3] = Y[1] = Y[5] = 0
    check_neighbors(X, Y, [3], "cosine")


def test_infinite_distances_are_neighbors_too():
    X = rows("hellinger", 40, 6)
    assert np.isinf(skdist.pdist(X, "kl_divergence")).any()
    check_neighbors(X, None, [39], "kl_divergence")
    assert skdist.radius_neighbors(X, None, np.inf, metric="kl_divergence").nnz == 40 * 39


@pytest.mark.parametrize("m", [30, MANY])
def test_the_radius_is_inclusive_to_the_bit(m, dtype):
    X, Y = normal(50, 20, dtype=dtype), normal(m, 20, dtype=dtype, seed=1)
    distances, indices = sorted_neighbors(X, Y)
    for edge in distances[:5, 3]:
        for radius in (edge, np.nextafter(edge, dtype(0))):
            graph = skdist.radius_neighbors(X, Y, float(radius))
            assert_graph(graph, distances, indices, distances <= radius, m)


def test_a_graph_may_be_empty():
    graph = skdist.radius_neighbors(normal(30, 3), normal(40, 3, seed=1), 0)
    assert (graph.shape, graph.nnz) == ((30, 40), 0)
    graph.check_format()


def test_defaults():
    X = normal(30, 2)
    distances, indices = sorted_neighbors(X)
    assert_same_bits(skdist.kneighbors(X), [distances[:, :5], indices[:, :5]])
    assert_graph(skdist.radius_neighbors(X), distances, indices, distances <= 1, 30)


def test_graphs_follow_scikit_learns_sparse_interface():
    X = normal(9, 2)
    assert type(skdist.radius_neighbors(X)) is type(radius_neighbors_graph(X, 1))
    for interface, kind in [("sparray", sparse.csr_array), ("spmatrix", sparse.csr_matrix)]:
        with sklearn.config_context(sparse_interface=interface):
            assert type(skdist.radius_neighbors(X)) is kind
            assert type(skdist.PairwiseDistanceTransformer(mode="knn").fit_transform(X)) is kind


@pytest.mark.parametrize("axis", [0, 1])
@for_each(plain_cases("euclidean", "minkowski", "hamming", "kl_divergence", "nan_euclidean"))
def test_argmin(case, axis):
    for n, m in [(4, 5), (60, 150)]:
        X, Y, params = case.operands(n, m, 6)
        matrix = skdist.pairwise_distances(X, Y, case.metric, method="direct", **params)
        expected = [matrix.argmin(axis).astype(np.int64), matrix.min(axis)]
        for spelling in ({"metric_kwargs": params}, params):
            keywords = {"axis": axis, "metric": case.metric, **spelling}
            assert_same_bits(skdist.pairwise_distances_argmin_min(X, Y, **keywords), expected)
            assert_same_bits(skdist.pairwise_distances_argmin(X, Y, **keywords), expected[0])


@pytest.mark.parametrize(
    ("k", "references", "words"),
    [
        (8, normal(7, 2), [r"\b8\b", r"\b7\b"]),
        (9, None, [r"\b9\b", r"\b8\b"]),
        (0, None, [r"\b0\b"]),
        (-2, None, ["-2"]),
        (2.5, None, [r"2\.5|float"]),
    ],
)
def test_a_bad_k(k, references, words):
    with rejected("n_neighbors", *words):
        skdist.kneighbors(normal(9, 2), references, k)


@pytest.mark.parametrize(("radius", "got"), [(np.nan, "nan"), ("far", "far|str")])
def test_a_bad_radius(radius, got):
    with rejected("radius", got):
        skdist.radius_neighbors(normal(9, 2), None, radius)


def test_a_bad_axis():
    with rejected("axis", r"\b2\b", r"\b0\b", r"\b1\b"):
        skdist.pairwise_distances_argmin(normal(9, 2), normal(9, 2), axis=2)
