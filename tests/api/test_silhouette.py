"""The silhouette. test_upstream.py also runs scikit-learn's own tests."""

from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn import metrics

import skdist
from helpers import assert_same_bits, memory_allowed, peak_memory, rejected
from reduced import exact_matrix, exact_silhouettes
from reference import TOLERANCE
from samples import normal
from skdist import silhouette_samples, silhouette_score


def labelings(n, *counts):
    return np.array([np.random.default_rng(k).integers(k, size=n) * 3 - 1 for k in counts])


@pytest.mark.parametrize("metric", ["euclidean", "kl_divergence"])
def test_several_labelings(metric, dtype):
    X, labels = abs(normal(90, 4, dtype=dtype)), labelings(90, 2, 7, 60)
    expected = [exact_silhouettes(exact_matrix(X, None, metric), each) for each in labels]
    found = silhouette_samples(X, labels, metric=metric)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, atol=TOLERANCE[found.dtype])
    assert_same_bits(silhouette_samples(X, labels[1], metric=metric), found[1])
    scores = silhouette_score(X, labels, metric=metric)
    np.testing.assert_allclose(scores, np.mean(expected, axis=1), atol=TOLERANCE[found.dtype])
    lazy = silhouette_samples(da.from_array(X, chunks=17), labels, metric=metric)
    np.testing.assert_allclose(lazy.compute(), expected, atol=TOLERANCE[found.dtype])


def test_neither_options_nor_symmetry_change_a_bit():
    X, labels = normal(2100, 48, dtype=np.float32), labelings(2100, 5)[0]
    found = silhouette_samples(X, labels, n_jobs=2)
    assert_same_bits(silhouette_samples(X, labels, n_jobs=3, working_memory=0.2), found)
    expected = metrics.silhouette_samples(X.astype(float), labels)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    "kind",
    [np.asarray, sparse.csr_array, pd.DataFrame, torch.tensor, partial(da.from_array, chunks=25)],
)
def test_a_sample_is_the_one_that_scikit_learn_takes(kind):
    X, labels = normal(80, 3), np.array(list("abc"))[labelings(80, 3)[0] // 3]
    how = {"sample_size": 30, "random_state": 4}
    score = silhouette_score(kind(X), pd.Series(labels), **how)
    assert type(score) is float
    assert score == pytest.approx(metrics.silhouette_score(X, labels, **how), abs=1e-12)


def test_a_table_under_gower():
    frame = pd.DataFrame({"size": normal(40), "kind": list("ab") * 20})
    labels, matrix = labelings(40, 3)[0], skdist.pairwise_distances(frame, metric="gower")
    found = silhouette_samples(frame, labels, metric="gower")
    np.testing.assert_allclose(found, exact_silhouettes(matrix, labels), atol=1e-13)
    assert -1 < silhouette_score(frame, labels, metric="gower", sample_size=30, random_state=0) < 1


def test_equal_rows_score_zero_and_nan_is_not_hidden():
    assert not silhouette_samples(np.ones((4, 2)), [0, 0, 1, 1]).any()
    with pytest.warns(RuntimeWarning, match="NaN"):
        X = [[1, 1], [1, 2], [2, 1], [3, 1]]
        assert np.isnan(silhouette_score(X, [0, 0, 1, 1], metric="correlation"))


def test_memory_is_bounded_however_many_clusters():
    X, labels = normal(2400, 30), np.arange(2400) // 2
    assert len(X) * len(set(labels)) * 8 > memory_allowed(1)
    peak = peak_memory(lambda: silhouette_samples(X, labels, working_memory=1))[1]
    assert peak < memory_allowed(1)


@pytest.mark.parametrize(
    ("labels", "pattern"),
    [
        ([0, 1], r"shape \(3,\)"),
        (np.zeros((0, 3)), "shape"),
        ([0, 0, np.nan], "NaN"),
        ([0, 0, None], "missing"),
        (np.array([0, 0, "a"], object), "int, str"),
        ([[0, 0, 1], [5, 5, 5]], "Number of labels is 1"),
    ],
)
def test_bad_labels(labels, pattern):
    with rejected("labels", pattern):
        silhouette_samples([[0], [1], [2]], labels)


@pytest.mark.parametrize("function", [silhouette_samples, partial(silhouette_score, sample_size=4)])
def test_a_sparse_graph_is_refused(function):
    X, [labels] = normal(60, 2), labelings(60, 3)
    far_apart = X + 100 * labels[:, None]
    graphs = [
        skdist.kneighbors_graph(X, 5, mode="distance"),
        skdist.kneighbors_graph(X, 5, mode="distance", include_self=True).tocoo(),
        skdist.kneighbors_graph(X, 50, mode="distance"),
        skdist.radius_neighbors(far_apart, radius=20),
    ]
    for graph in graphs:
        with pytest.raises(TypeError, match="absent entries"):
            function(graph, labels, metric="precomputed")


def test_a_sparse_graph_is_refused_on_dask():
    graph = sparse.csr_array(skdist.kneighbors_graph(normal(60, 2), 5, mode="distance"))
    lazy = da.from_array(graph, chunks=30, asarray=False)
    with pytest.raises(TypeError, match="absent entries"):
        silhouette_score(lazy, labelings(60, 3)[0], metric="precomputed")


def test_a_whole_matrix_may_be_sparse():
    X, [labels] = np.round(normal(60, 2)), labelings(60, 3)
    matrix = skdist.pairwise_distances(X)
    assert (matrix == 0).sum() > 2 * len(X)
    found = silhouette_samples(sparse.csr_array(matrix), labels, metric="precomputed")
    assert_same_bits(found, silhouette_samples(matrix, labels, metric="precomputed"))
