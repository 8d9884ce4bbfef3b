"""``DBSCAN`` gives scikit-learn's labels, with its numbers and its border rows."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score

import skdist
from helpers import memory_allowed, peak_memory, rejected
from samples import normal
from skdist import DBSCAN
from skdist._estimators import density
from skdist._utils.routes import RouteName, recorded_routes


def assert_as_peer(X, eps, min_samples, sample_weight=None, metric="euclidean", **options):
    """Compare with scikit-learn on skdist's matrix, so that no distance rounds another way."""
    D = skdist.pairwise_distances(X, metric=metric, method="direct")
    theirs = cluster.DBSCAN(eps, min_samples=min_samples, metric="precomputed")
    theirs.fit(D, sample_weight=sample_weight)
    ours = DBSCAN(eps, min_samples=min_samples, metric=metric, **options)
    ours.fit(X, sample_weight=sample_weight)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    np.testing.assert_array_equal(ours.core_sample_indices_, theirs.core_sample_indices_)
    return ours


def clumps(rng, n_rows):
    """Return tight clumps on a grid, with copies, among scattered rows."""
    centres = rng.integers(40, size=(int(rng.integers(1, 40)), 2))
    X = centres[rng.integers(len(centres), size=n_rows)] + rng.integers(2, size=(n_rows, 2))
    X[: n_rows // 3] = rng.integers(40, size=(n_rows // 3, 2))
    return rng.permutation(X).astype(float)


@pytest.mark.parametrize("weights", [None, "counts", "fractions", "signed"])
def test_seeded_clumps(weights):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        X = clumps(rng, int(rng.integers(2, 700)))
        lowest, divisor = {"counts": (1, 1), "signed": (-2, 1)}.get(weights, (0, 8))
        sample_weight = rng.integers(lowest, 5, len(X)) / divisor if weights else None
        eps = rng.choice([0.5, 1, 2, 3, 5, 100])
        min_samples = rng.choice([1, 2, 5, 9, 20, 32, 33, 70])
        memory = rng.choice([0.05, 100])
        model = assert_as_peer(X, eps, min_samples, sample_weight, working_memory=memory)
        np.testing.assert_array_equal(model.components_, X[model.core_sample_indices_])


def test_clumps_whose_lists_do_not_reach_each_other_are_joined():
    places = np.cumsum(np.random.default_rng(0).choice([0.7, 0.9, 1.5], 60, p=[0.5, 0.4, 0.1]))
    X = np.repeat(np.column_stack([places, places * 0]), 12, axis=0)
    search = density._DensitySearch._nearest_outside
    with mock.patch.object(density._DensitySearch, "_nearest_outside", autospec=True) as spy:
        spy.side_effect = search
        model = assert_as_peer(X, 1, 3)
    assert spy.call_count > 1
    assert 1 < model.labels_.max() < 20


@pytest.mark.parametrize("min_samples", [2, 4, 9])
def test_neighbours_need_not_be_mutual(min_samples):
    rng = np.random.default_rng(min_samples)
    D = rng.random((150, 150)) * rng.lognormal(0, 1, (150, 1))
    assert_as_peer(D, min_samples / 700, min_samples, metric="precomputed")
    assert_as_peer(rng.random((150, 3)) ** 3, 0.02, min_samples, metric="kl_divergence")


@pytest.mark.parametrize("weight", [None, 0.5])
def test_many_equal_rows_all_count_in_a_tree(weight):
    rng = np.random.default_rng(0)
    points = rng.integers(60, size=(400, 2))
    X = points[rng.integers(400, size=20_000)]
    distinct, places, copies = np.unique(X, axis=0, return_inverse=True, return_counts=True)
    theirs = cluster.DBSCAN(2.5, min_samples=140).fit(distinct, sample_weight=copies)
    expected = np.isin(places, theirs.core_sample_indices_)
    with recorded_routes() as routes:
        ours = DBSCAN(2.5, min_samples=70 if weight else 140).fit(X, sample_weight=weight)
    assert RouteName.KD_TREE in routes and 0 < expected.mean() < 1
    np.testing.assert_array_equal(ours.core_sample_indices_, np.flatnonzero(expected))
    assert adjusted_rand_score(ours.labels_[expected], theirs.labels_[places][expected]) == 1
    np.testing.assert_array_equal(ours.labels_ < 0, theirs.labels_[places] < 0)


def test_one_row_and_equal_rows():
    assert DBSCAN(min_samples=1).fit_predict([[3, 4]]).tolist() == [0]
    assert DBSCAN().fit([[3, 4]]).components_.shape == (0, 2)
    assert not DBSCAN(min_samples=100).fit_predict(np.ones((100, 2))).any()
    assert (DBSCAN(min_samples=101).fit_predict(np.ones((100, 2))) == -1).all()


def test_sparse_rows_and_precomputed_distances():
    X = clumps(np.random.default_rng(3), 300)
    expected = assert_as_peer(X, 2, 6)
    assert sparse.issparse(assert_as_peer(sparse.csr_array(X), 2, 6).components_)
    for given in (skdist.pairwise_distances(X), skdist.radius_neighbors(X, radius=3)):
        labels = DBSCAN(2, min_samples=6, metric="precomputed").fit_predict(given)
        np.testing.assert_array_equal(labels, expected.labels_)


def test_gower_takes_a_table_and_gives_its_core_rows_back():
    table = pd.DataFrame({"size": normal(120), "kind": list("abc") * 40})
    model = assert_as_peer(table, 0.05, 12, metric="gower")
    assert model.labels_.max() >= 2
    pd.testing.assert_frame_equal(model.components_, table.iloc[model.core_sample_indices_])


def test_a_function_takes_any_rows():
    words = ["a", "ab", "abcdefg", "abcdefgh", "abcd"]
    model = DBSCAN(1, min_samples=2, metric=lambda a, b: abs(len(a) - len(b))).fit(words)
    assert model.labels_.tolist() == [0, 0, 1, 1, -1]
    assert model.components_.tolist() == words[:4]


@pytest.mark.parametrize(("min_samples", "weight"), [(5, None), (500, None), (500, 0.5)])
def test_the_memory_does_not_grow_with_the_pairs(min_samples, weight):
    X = normal(2500, 2)
    model = DBSCAN(100, min_samples=min_samples, working_memory=4)
    labels, peak = peak_memory(lambda: model.fit_predict(X, sample_weight=weight))
    assert not labels.any()
    assert peak < memory_allowed(4)


@pytest.mark.parametrize(
    ("settings", "sample_weight", "patterns"),
    [
        ({"eps": 0}, None, ["eps", "positive"]),
        ({"eps": np.inf}, None, ["eps", "finite"]),
        ({"min_samples": 1.5}, None, ["min_samples"]),
        ({"leaf_size": 0}, None, ["leaf_size"]),
        ({}, [1, 2], ["sample_weight", "9 rows"]),
        ({}, [np.nan] * 9, ["sample_weight", "NaN"]),
    ],
)
def test_bad_input_is_named(settings, sample_weight, patterns):
    with rejected(*patterns):
        DBSCAN(**settings).fit(abs(normal(9, 2)), sample_weight=sample_weight)
