"""The transformer's ``mode="connected"``, and the estimators that it feeds."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.cluster import hierarchy
from sklearn.cluster import HDBSCAN, AgglomerativeClustering
from sklearn.exceptions import NotFittedError
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline

import skdist
from gpus import put
from helpers import PublicUnpickler, assert_same_bits, make_transformer, rejected
from samples import normal
from spanning import clusters, copies, kruskal, lattice

pytestmark = pytest.mark.filterwarnings("error")
each_shape = pytest.mark.parametrize("make", [normal, clusters, lattice, copies])


def connected(metric="euclidean", **keywords):
    return make_transformer(metric, "connected", **keywords)


def nearest_mask(matrix, k):
    mask = np.zeros(matrix.shape, bool)
    np.put_along_axis(mask, np.argsort(matrix, axis=1, kind="stable")[:, :k], True, axis=1)
    return mask


def graph_mask(matrix, n_neighbors):
    mask = nearest_mask(matrix, n_neighbors + 1) | np.eye(len(matrix), dtype=bool)
    mask[kruskal(matrix, n_neighbors)[:2]] = True
    return mask | mask.T


def assert_holds(graph, matrix, mask):
    """Assert that the graph has the masked entries, none as 0, in rows that are sorted."""
    assert graph.nnz == mask.sum()
    stored = np.where(matrix == 0, np.finfo(matrix.dtype).tiny, matrix)
    assert_same_bits(graph.toarray(), np.where(mask, stored, 0))
    assert all((np.diff(row) >= 0).all() for row in np.split(graph.data, graph.indptr[1:-1]))


@each_shape
@pytest.mark.parametrize("n_neighbors", [1, 5])
def test_the_graph_is_the_nearest_and_the_tree(make, n_neighbors, dtype):
    X, queries = np.split(make(170, 2).astype(dtype), [150])
    matrix, model = (
        skdist.pairwise_distances(X, method="direct"),
        connected(n_neighbors=n_neighbors),
    )
    mask = graph_mask(matrix, n_neighbors)
    assert_holds(model.fit_transform(X), matrix, mask)
    matrix = skdist.pairwise_distances(queries, X, method="direct")
    mask = nearest_mask(matrix, n_neighbors + 1) | mask[matrix.argmin(axis=1)]
    assert_holds(model.transform(queries), matrix, mask)


@pytest.mark.parametrize(
    ("metric", "convert"),
    [
        ("mahalanobis", np.asarray),
        ("euclidean", sparse.csr_array),
        ("precomputed", skdist.pairwise_distances),
        ("gower", lambda X: pd.DataFrame({"size": X[:, 0], "kind": (X[:, 1] > 0).astype(str)})),
    ],
)
def test_transform_agrees_with_fit_transform_on_distinct_rows(metric, convert):
    X, model = convert(clusters(90, 2)), connected(metric)
    graph = model.fit_transform(X)
    assert_allclose(model.transform(X).toarray(), graph.toarray(), 1e-12)


def test_a_diagonal_that_is_not_zero():
    X = normal(40, 4)
    matrix = skdist.pairwise_distances(X, metric="neg_inner_product", method="direct")
    assert_holds(connected("neg_inner_product").fit_transform(X), matrix, graph_mask(matrix, 5))


def test_on_a_gpu(gpu):
    X = lattice(70, 2).astype(np.float32)
    model, on_cpu = connected(), connected()
    assert_allclose(model.fit_transform(put(gpu, X)).toarray(), on_cpu.fit_transform(X).toarray())
    assert_allclose(model.transform(put(gpu, X + 1)).toarray(), on_cpu.transform(X + 1).toarray())


@each_shape
@pytest.mark.parametrize("min_samples", [1, 5])
def test_hdbscan_merges_at_the_heights_of_the_dense_matrix(make, min_samples):
    X, model = make(200, 2), HDBSCAN(min_samples=min_samples, metric="precomputed", copy=True)
    expected = model.fit(skdist.pairwise_distances(X))._single_linkage_tree_["value"]
    graph = connected(n_neighbors=min_samples).fit_transform(X)
    assert graph.data.all()  # With a stored zero, HDBSCAN would take all the machine's memory.
    assert_allclose(model.fit(graph)._single_linkage_tree_["value"], expected, 0, 1e-300)


@each_shape
def test_single_linkage_merges_at_the_heights_of_the_dense_matrix(make):
    X, graph_of = make(200, 2), connected(n_neighbors=1).fit_transform
    model = AgglomerativeClustering(linkage="single", connectivity=graph_of, compute_distances=True)
    assert_allclose(model.fit(X).distances_, hierarchy.linkage(X, "single")[:, 2], 1e-13)


def test_isomap_places_clusters_that_no_neighbours_join():
    X, queries = np.split(clusters(120, 1, n_clusters=3), [100])
    isomap = Isomap(n_neighbors=None, radius=np.inf, n_components=1, metric="precomputed")
    model = make_pipeline(connected(), isomap)
    # Along a line, the shortest path through the graph is the distance itself.
    places = np.r_[model.fit_transform(X), model.transform(queries)]
    assert_allclose(skdist.pdist(places), skdist.pdist(np.r_[X, queries]), atol=1e-6)


def test_the_graph_is_fresh_and_the_pickle_is_plain():
    X, model = clusters(60, 2), connected()
    graph = model.fit_transform(X)
    expected = graph.toarray()
    graph.indices[:], graph.indptr[:] = 0, 0
    loaded = PublicUnpickler(io.BytesIO(pickle.dumps(model))).load()
    assert_array_equal(loaded.transform(X).toarray(), expected)


def test_a_fit_in_another_mode_leaves_no_graph():
    X = normal(20, 2)
    model = connected().fit(X).set_params(mode="knn").fit(X[:10]).set_params(mode="connected")
    with pytest.raises(NotFittedError):
        model.transform(X)


def test_errors_come_from_fit():
    with rejected("symmetric", "kl_divergence"):
        connected("kl_divergence").fit(abs(normal(20, 3)))
    with rejected("n_neighbors=5", "at least 6"):
        connected().fit(normal(5, 2))
