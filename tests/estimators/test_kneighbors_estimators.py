"""The kNN classifier and regressor predict as scikit-learn's do."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import neighbors
from sklearn.exceptions import DataConversionWarning

import skdist
from helpers import assert_same_bits, peak_memory, rejected
from samples import normal
from skdist import KNeighborsClassifier, KNeighborsRegressor, PairwiseDistanceTransformer
from skdist._backends.cpu.search.index import Index

WEIGHTS = ["uniform", "distance", lambda distances: np.exp(-distances)]
X, QUERIES = normal(2, 150, 4)
QUERIES[:10] = X[:10]  # Under weights="distance" only a neighbour at 0 counts.


def peer(name, **settings):
    """scikit-learn's tree is exact, where its brute force gives no zero for equal rows."""
    return getattr(neighbors, name)(algorithm="kd_tree", **settings)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("n_classes", [1, 3, 40])
@pytest.mark.parametrize("n_outputs", [(), (3,)])
def test_the_classifier_votes_as_scikit_learns(weights, n_classes, n_outputs):
    y = np.random.default_rng(0).integers(n_classes, size=(len(X), *n_outputs)).astype(str)
    ours = KNeighborsClassifier(6, weights=weights).fit(X, y)
    theirs = peer("KNeighborsClassifier", n_neighbors=6, weights=weights).fit(X, y)
    np.testing.assert_equal(ours.classes_, theirs.classes_)
    assert ours.outputs_2d_ == theirs.outputs_2d_
    for queries in (QUERIES, QUERIES[20:21], None):
        np.testing.assert_array_equal(ours.predict(queries), theirs.predict(queries), strict=True)
        shares = [model.predict_proba(queries) for model in (ours, theirs)]
        for own, expected in zip(*shares, strict=True):
            np.testing.assert_allclose(own, expected, rtol=1e-12)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("n_outputs", [(), (1,), (3,)])
@pytest.mark.parametrize("kind", [np.float32, np.float64, int])
def test_the_regressor_averages_as_scikit_learns(weights, n_outputs, kind):
    y = (100 * abs(normal(len(X), *n_outputs, seed=3))).astype(kind)
    ours = KNeighborsRegressor(6, weights=weights).fit(X, y)
    theirs = peer("KNeighborsRegressor", n_neighbors=6, weights=weights).fit(X, y.copy())
    y[:] = 0
    for queries in (QUERIES, None):
        found, expected = ours.predict(queries), theirs.predict(queries)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_one_row_and_equal_rows():
    assert KNeighborsClassifier(1).fit(X[:1], ["a"]).predict(QUERIES[:2]).tolist() == ["a", "a"]
    # The three rows with the lowest indices win the tie.
    model = KNeighborsRegressor(3, weights="distance").fit(np.ones((9, 4)), np.arange(9))
    np.testing.assert_allclose(model.predict([[1] * 4, [5] * 4]), [1, 1])


def test_the_searches_and_attributes_are_those_of_nearest_neighbors():
    for settings in ({"p": 1}, {"p": None}, {"metric": "seuclidean"}):
        model = KNeighborsRegressor(**settings).fit(X, X[:, 0])
        search = skdist.NearestNeighbors(**{k: v for k, v in settings.items() if v}).fit(X)
        assert model.effective_metric_ == search.effective_metric_
        np.testing.assert_equal(model.effective_metric_params_, search.effective_metric_params_)
        assert_same_bits(model.kneighbors(QUERIES, 3), search.kneighbors(QUERIES, 3))
        graphs = [each.kneighbors_graph(mode="distance").toarray() for each in (model, search)]
        assert_same_bits(*graphs)


def test_every_form_of_the_distances_gives_the_same_labels():
    y = X[:, 0] > 0
    expected = KNeighborsClassifier().fit(X, y).predict_proba(QUERIES)
    model = KNeighborsClassifier().fit(sparse.csr_array(X), y)
    assert_same_bits(model.predict_proba(sparse.csr_array(QUERIES)), expected)
    for mode in ("distance", "knn"):
        transformer = PairwiseDistanceTransformer(mode=mode)
        model = KNeighborsClassifier(metric="precomputed").fit(transformer.fit_transform(X), y)
        assert_same_bits(model.predict_proba(transformer.transform(QUERIES)), expected)


def test_gower_takes_a_table():
    table = pd.DataFrame({"size": X[:, 0], "kind": list("abc") * 50})
    model = KNeighborsClassifier(metric="gower").fit(table[:100], table["kind"][:100])
    assert model.predict(table[100:]).tolist() == table["kind"][100:].tolist()
    with rejected("feature names"):
        model.predict(table[["kind", "size"]])


def test_a_neighbour_at_a_nan_distance_has_no_weight():
    model = KNeighborsRegressor(2, weights="distance", metric="nan_euclidean")
    model.fit([[1, np.nan], [np.nan, 1]], [10, 20])
    with pytest.warns(Warning, match="NaN"):
        assert model.predict([[0, np.nan], [np.nan, np.nan]]).tolist() == [10, 15]


def test_many_classes_need_no_column_each():
    rows = normal(3000, 4)
    with pytest.warns(UserWarning, match="unique classes"):
        model = KNeighborsClassifier(working_memory=1).fit(rows, np.arange(3000))
    labels, peak = peak_memory(lambda: model.predict(rows))
    np.testing.assert_array_equal(labels, model.kneighbors(rows)[1].min(axis=1))
    assert peak < 3000 * 3000


def has_index(model):
    derived = model._prepared.derived.values()
    return any(isinstance(each, Index) and each.segments for each in derived)


@pytest.mark.parametrize(
    ("model", "method"),
    [(KNeighborsClassifier(), "predict"), (PairwiseDistanceTransformer(mode="knn"), "transform")],
)
def test_the_index_waits_after_fit_but_not_after_loading(model, method):
    rows = normal(5000, 4)
    model.fit(rows, rows[:, 0] > 0)
    assert not model._prepared.derived
    getattr(model, method)(QUERIES)
    assert not has_index(model)
    loaded = pickle.loads(pickle.dumps(model))
    getattr(loaded, method)(QUERIES[:1])
    assert has_index(loaded)


def test_a_column_of_labels_is_flattened_with_a_warning():
    with pytest.warns(DataConversionWarning):
        model = KNeighborsClassifier().fit(X, X[:, :1] > 0)
    assert model.predict(QUERIES).shape == (150,)


@pytest.mark.parametrize(
    ("model", "y", "patterns"),
    [
        (KNeighborsClassifier(), X[:, 0], ["continuous"]),
        (KNeighborsClassifier(), np.ones(7), ["150 rows", "y has 7"]),
        (KNeighborsClassifier(), sparse.csr_array(X > 0), ["y must be dense"]),
        (KNeighborsRegressor(), ["a"] * 150, ["y must hold numbers"]),
        (KNeighborsRegressor(weights="far"), X, ["weights", "far"]),
        (KNeighborsRegressor(weights=np.zeros_like), X, ["zero weights"]),
        (KNeighborsRegressor(weights=np.sum), X, ["shape"]),
        (KNeighborsRegressor(151), X, ["n_neighbors=151", "150"]),
        (KNeighborsRegressor(algorithm="tree"), X, ["algorithm"]),
        (KNeighborsRegressor(weights="distance", metric=lambda x, y: -1.0), X, ["negative"]),
    ],
)
def test_bad_input_is_named(model, y, patterns):
    with rejected(*patterns):
        model.fit(X, y).predict(QUERIES[:2])
