"""``HDBSCAN`` finds the tree that scikit-learn finds on the dense matrix."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import cluster
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

import skdist
from helpers import rejected
from skdist import HDBSCAN


def blobs(seed, n_rows=200):
    return make_blobs(n_rows, 2, centers=5, cluster_std=[0.3, 0.5, 1, 1, 2], random_state=seed)[0]


def peer(X, **settings):
    D = skdist.pairwise_distances(X, method="direct")
    return cluster.HDBSCAN(metric="precomputed", copy=False, **settings).fit(D)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cluster_selection_method": "leaf"},
        {"allow_single_cluster": True, "min_cluster_size": 90},
        {"max_cluster_size": 30},
        {
            "allow_single_cluster": True,
            "min_cluster_size": 110,
            "alpha": 3.0,
            "cluster_selection_epsilon": 0.2,
        },
    ],
)
def test_without_ties_the_labels_are_scikit_learns_with_their_numbers(settings):
    for seed in range(4):
        X = blobs(seed)
        ours = HDBSCAN(min_samples=1, **settings).fit(X)
        theirs = peer(X, min_samples=1, **settings)
        np.testing.assert_array_equal(ours.labels_, theirs.labels_)
        np.testing.assert_allclose(ours.probabilities_, theirs.probabilities_, rtol=1e-12)


@pytest.mark.parametrize("settings", [{}, {"min_cluster_size": 15}, {"min_samples": 9}])
@pytest.mark.parametrize("decimals", [0, 15], ids=["copies", "distinct"])
def test_the_heights_and_every_cut_are_those_of_the_dense_matrix(settings, decimals):
    X = blobs(1).round(decimals)
    ours = HDBSCAN(**settings).fit(X)
    theirs = peer(X, **settings)
    heights = theirs._single_linkage_tree_["value"]
    found = ours._hierarchy._single_linkage_tree_["value"]
    np.testing.assert_allclose(found, heights, rtol=1e-15, atol=1e-320)
    for cut in np.unique(heights)[::7] + 1e-9:
        own, expected = ours.dbscan_clustering(cut), theirs.dbscan_clustering(cut)
        np.testing.assert_array_equal(own < 0, expected < 0)
        assert adjusted_rand_score(own, expected) == 1


def test_equal_rows():
    for X in (np.ones((30, 2)), np.repeat([[0, 0], [5, 5], [9, 0]], 10, axis=0)):
        ours, theirs = HDBSCAN().fit(X), peer(X)
        assert adjusted_rand_score(ours.labels_, theirs.labels_) == 1
        np.testing.assert_array_equal(ours.probabilities_, theirs.probabilities_)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_the_centres_are_scikit_learns_with_or_without_outliers(convert):
    X = blobs(2)
    settings = {"min_samples": 1, "min_cluster_size": 12, "store_centers": "both"}
    theirs = cluster.HDBSCAN(copy=False, **settings).fit(X)
    ours = HDBSCAN(**settings).fit(convert(np.vstack([[np.nan, 1], [np.inf, 1], X])))
    assert len(theirs.centroids_) > 1
    assert ours.labels_.tolist() == [-3, -2, *theirs.labels_]
    np.testing.assert_allclose(ours.probabilities_, [np.nan, 0, *theirs.probabilities_])
    np.testing.assert_allclose(ours.centroids_, theirs.centroids_, rtol=1e-12)
    np.testing.assert_array_equal(ours.medoids_, theirs.medoids_)
    assert not hasattr(ours.set_params(store_centers=None).fit(X), "centroids_")


def test_gower_clusters_rows_with_missing_values():
    table = pd.DataFrame(blobs(0, 90), columns=["x", "y"]).assign(kind=list("abc") * 30)
    table.loc[4, "x"] = np.nan
    model = HDBSCAN(20, 3, metric="gower", metric_params={"w": [1, 1, 9]}, store_centers="medoid")
    model.fit(table)
    assert model.medoids_["kind"].to_numpy()[model.labels_].tolist() == table["kind"].tolist()
    with rejected("centroids", "medoid"):
        model.set_params(store_centers="both").fit(table)


def test_infinite_precomputed_distances_separate_clusters():
    D = skdist.pairwise_distances(np.arange(20)[:, None])
    D[:10, 10:] = D[10:, :10] = np.inf
    with pytest.warns(UserWarning, match="infinite"):
        labels = HDBSCAN(6, 2, metric="precomputed").fit_predict(D)
    assert labels.tolist() == [0] * 10 + [1] * 10


@pytest.mark.parametrize(
    ("settings", "X", "patterns"),
    [
        ({"min_cluster_size": 1}, blobs(0), ["min_cluster_size"]),
        ({"min_cluster_size": 201}, blobs(0), ["min_samples", "200", "min_cluster_size"]),
        ({"alpha": 0}, blobs(0), ["alpha"]),
        ({"store_centers": "mean"}, blobs(0), ["store_centers"]),
        ({"cluster_selection_method": "all"}, blobs(0), ["cluster_selection_method"]),
        ({"metric": "kl_divergence"}, abs(blobs(0)), ["symmetric"]),
        ({"metric": lambda x, y: -1.0}, blobs(0, 9), ["negative"]),
        ({"metric": "precomputed"}, np.full((9, 9), np.nan), ["NaN"]),
        ({"min_samples": 1}, [[1, 2]], ["at least 2"]),
        ({}, np.full((9, 2), np.nan), ["NaN"]),
    ],
)
def test_bad_input_is_named(settings, X, patterns):
    with rejected(*patterns):
        HDBSCAN(**settings).fit(X)
