"""One call for each kind of CPU kernel. This is the slice for AArch64 and the lowest versions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.metrics import pairwise as theirs
from sklearn.metrics import silhouette_samples

import skdist
import structures
from gradient_cases import assert_close, reference_gradients
from helpers import assert_same_bits, check_neighbors, make_transformer
from reference import assert_accurate
from routes import guarded_form, lattice_form
from samples import normal, rows
from skdist import pairwise
from skdist._core.requests import Paired
from skdist._ops.entry import compute_gradients, make_call
from skdist._ops.operation import Operation
from skdist._utils.routes import RouteName, recorded_routes
from spanning import check_tree, lattice


@pytest.mark.parametrize(
    ("metric", "dtype", "params"),
    [
        ("euclidean", np.float32, {}),
        ("chebyshev", np.float64, {}),
        ("minkowski", np.float32, {"p": 2.7}),
        ("jensenshannon", np.float64, {}),
        ("jaccard", np.float64, {}),
    ],
)
def test_tiles_pairs_and_row_preparations(metric, dtype, params):
    X, Y = rows(metric, 29, 77, dtype), rows(metric, 71, 77, dtype, seed=1)
    tiled = skdist.cdist(X, Y, metric, **params)
    assert_accurate(tiled, X, Y, metric, **params)
    assert_same_bits(skdist.cdist(X[:1], Y, metric, **params), tiled[:1])
    assert_accurate(skdist.pdist(Y, metric, **params), Y, None, metric, **params)


def test_mirroring_transposing_and_a_single_row():
    X = normal(600, 7, dtype=np.float32)
    square = skdist.pairwise_distances(np.asfortranarray(X.repeat(11, 1)), working_memory=64)
    assert_same_bits(square, square.T)
    assert_accurate(square[:9], X[:9].repeat(11, 1), X.repeat(11, 1))
    assert_accurate(skdist.cdist(X, X[:1]), X, X[:1])


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [("euclidean", np.float32), ("cityblock", np.float32), ("canberra", np.float64)],
)
def test_guarded_forms(metric, dtype):
    X, Y = rows(metric, 29, 40, dtype), rows(metric, 45, 40, dtype, seed=1)
    Y[0] = X[0]
    with guarded_form():
        assert_accurate(skdist.cdist(X, Y, metric), X, Y, metric)


def test_products_of_whole_numbers(dtype):
    X, Y = np.random.default_rng(0).integers(-99, 99, (2, 45, 41))
    with lattice_form(1) as runs:
        found = skdist.cdist(X[:29], Y, "sqeuclidean", dtype=dtype)
    assert_same_bits(found, ((X[:29, None] - Y) ** 2).sum(axis=2).astype(dtype))
    assert not any(flagged for _, _, flagged in runs)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
def test_prefilters_selections_and_sorting(code_scans, metric):
    X, Y = normal(120, 17, dtype=np.float32), normal(1800, 17, dtype=np.float32, seed=1)
    check_neighbors(X, Y, [7, 200], metric)
    assert code_scans


def test_references_in_a_narrow_dtype(code_scans):
    X, Y = normal(120, 17, dtype=np.float32), normal(1800, 17, dtype=np.float16, seed=1)
    # Each of several threads would have too few queries to pay for codes.
    found = skdist.kneighbors(X, Y, 7, n_jobs=1)
    assert_same_bits(found, skdist.kneighbors(X, np.float32(Y), 7))
    assert code_scans


def test_an_index_of_rows_in_a_narrow_dtype():
    X, Y = normal(2, 1800, 17, dtype=np.float16)
    model = skdist.NearestNeighbors(metric="cosine").fit(Y)
    assert_same_bits(model.kneighbors(X[:1]), skdist.kneighbors(X[:1], Y, metric="cosine"))


def test_a_projection():
    X, Y = normal(2, 150, 17, dtype=np.float32)
    with structures.forced(RouteName.PROJECTED_CODES), recorded_routes() as routes:
        check_neighbors(X, Y, [7])
    assert RouteName.PROJECTED_CODES in routes


def test_the_tree(tree_runs):
    X, Y = normal(40, 3, dtype=np.float32), normal(700, 3, dtype=np.float32)
    with structures.forced(RouteName.KD_TREE):
        check_neighbors(X, Y, [6, 200])
    assert tree_runs


def test_a_spanning_tree():
    check_tree(lattice(1100, 2), min_samples=[3])


def test_sparse_rows():
    X, Y = (normal(n, 300, seed=n) * (normal(n, 300) > 1.7) for n in (19, 27))
    matrix = skdist.cdist(sparse.csr_array(X), sparse.csr_array(Y))
    assert_accurate(matrix, X, Y)
    paired = skdist.paired_distances(sparse.csr_array(X), sparse.csr_array(Y[:19]))
    assert_allclose(paired, matrix.diagonal(), 1e-13)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
def test_gradients(metric):
    X, grad = normal(13, 19, dtype=np.float32), np.triu(normal(13, 13), 1)
    expected = sum(reference_gradients(grad, X, X, metric))
    found = skdist.pdist_backward(grad[np.triu_indices(13, 1)], X, metric)
    assert_close([found], [expected], np.float32)


def test_one_pair_at_a_time():
    X, Y = normal(2, 5, 19)
    call = make_call("euclidean", {}, (None, "auto", "auto", None, None, False))
    directions = (X - Y) / np.linalg.norm(X - Y, axis=1, keepdims=True)
    assert_allclose(compute_gradients(call, Paired(), 1, None, X, Y)[0], directions, 1e-13)
    tangent = Operation(call, Paired()).jvp((directions, -directions), (X, Y))
    assert_allclose(tangent, 2, 1e-13)


def test_folds_and_tallies():
    X, Y = normal(2, 2100, 3, dtype=np.float32)
    matrix, edges = skdist.cdist(X, Y), np.linspace(0, 3, 9)
    found = skdist.pairwise_reduce(X, Y, "logsumexp")
    assert_allclose(found[:9], np.logaddexp.reduce(np.float64(matrix[:9]), axis=1), 1e-6)
    counts = skdist.pairwise_histogram(X[:40], Y, bins=edges)
    assert_same_bits(counts, np.histogram(matrix[:40], edges)[0])
    labels = np.arange(70) % 3
    expected = silhouette_samples(X[:70], labels)
    assert_allclose(skdist.silhouette_samples(X[:70], labels), expected, atol=1e-6)


def test_equality():
    X = normal(300, 300)
    Y = X.copy()
    assert skdist.equal(X, Y)
    Y[-1, -1] += 1
    assert not skdist.equal(X, Y)


def test_a_kernel_and_the_transformer():
    X, Y = normal(29, 7), normal(43, 7, seed=1)
    assert_allclose(pairwise.rbf_kernel(X, Y), theirs.rbf_kernel(X, Y), 1e-13)
    X, Y = np.float32(X), np.float32(Y)
    assert_same_bits(make_transformer().fit(Y).transform(X), skdist.cdist(X, Y))
