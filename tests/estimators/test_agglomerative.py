"""``AgglomerativeClustering`` gives scikit-learn's tree and labels, with their numbers."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import cluster

import skdist
from helpers import rejected
from samples import normal
from skdist import AgglomerativeClustering
from skdist._estimators import agglomerative

X = normal(90, 3)


def assert_as_peer(given=X, **settings):
    ours = AgglomerativeClustering(**settings).fit(given)
    theirs = cluster.AgglomerativeClustering(**settings).fit(given)
    fitted = {name for name in vars(theirs) if name.endswith("_")}
    assert fitted == {name for name in vars(ours) if name.endswith("_")}
    for name in fitted:
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-9)


@pytest.mark.parametrize(
    ("linkage", "metric"),
    [
        ("ward", "euclidean"),
        ("single", "euclidean"),
        ("single", "cosine"),
        ("complete", "euclidean"),
        ("average", "cosine"),
    ],
)
def test_every_cut_is_scikit_learns(linkage, metric):
    for n_clusters in (1, 2, 7, 40, 90):
        assert_as_peer(n_clusters=n_clusters, linkage=linkage, metric=metric)
    for threshold in (0, 0.1, 0.8, 99):
        assert_as_peer(
            n_clusters=None, distance_threshold=threshold, linkage=linkage, metric=metric
        )


@pytest.mark.parametrize("linkage", ["single", "average"])
def test_matrices_and_both_kinds_of_function(linkage):
    settings = {"n_clusters": 5, "linkage": linkage, "compute_distances": True}
    assert_as_peer(skdist.pairwise_distances(X), metric="precomputed", **settings)
    assert_as_peer(normal(90, 90), metric="precomputed", **settings)
    assert_as_peer(metric=skdist.pairwise_distances, **settings)
    model = AgglomerativeClustering(metric=lambda x, y: np.linalg.norm(x - y), **settings)
    expected = AgglomerativeClustering(**settings).fit(X[:30])
    np.testing.assert_allclose(model.fit(X[:30]).distances_, expected.distances_)


def test_a_connectivity_is_left_to_scikit_learn():
    assert_as_peer(n_clusters=4, connectivity=skdist.kneighbors_graph(X, 8), compute_distances=True)


def test_sparse_rows_tables_and_equal_rows():
    labels = AgglomerativeClustering(4).fit_predict(sparse.csr_array(X))
    np.testing.assert_array_equal(labels, AgglomerativeClustering(4).fit_predict(X))
    table = pd.DataFrame({"size": X[:, 0], "kind": list("abc") * 30})
    labels = AgglomerativeClustering(3, metric="gower", linkage="average").fit_predict(table)
    assert len({*zip(labels, table["kind"])}) == 3
    model = AgglomerativeClustering(None, distance_threshold=1e-300).fit(np.full((50, 2), 0.1))
    assert model.n_clusters_ == 1


def test_memory_keeps_the_tree_for_another_cut(tmp_path):
    model = AgglomerativeClustering(memory=str(tmp_path))
    with mock.patch.object(agglomerative, "link_rows", side_effect=agglomerative.link_rows) as spy:
        model.fit(X)
        assert model.set_params(n_clusters=5).fit(X.copy()).labels_.max() == 4
        assert spy.call_count == 1
        model.fit(X + 1)
        assert spy.call_count == 2


@pytest.mark.parametrize(
    ("settings", "given", "patterns"),
    [
        ({"n_clusters": None}, X, ["n_clusters", "distance_threshold"]),
        ({"n_clusters": 91}, X, ["n_clusters=91", "90 rows"]),
        ({"linkage": "median"}, X, ["linkage", "median"]),
        ({"metric": "cosine"}, X, ["ward", "euclidean"]),
        ({"metric": "precomputed", "linkage": "single"}, X, ["square"]),
        ({"metric": "precomputed", "linkage": "average"}, sparse.eye(9), ["dense"]),
        ({"connectivity": np.eye(90), "progress": True}, X, ["connectivity", "progress"]),
        ({"n_clusters": 1}, X[:1], ["at least 2 rows"]),
        ({}, [[1], [np.nan]], ["X contains NaN"]),
    ],
)
def test_bad_input_is_named(settings, given, patterns):
    with rejected(*patterns):
        AgglomerativeClustering(**settings).fit(given)
