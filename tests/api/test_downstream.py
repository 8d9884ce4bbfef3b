"""On real data, estimators give from skdist's output what they give from their peers'."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import linkage
from scipy.spatial import distance as scipy_distance
from sklearn import cluster, datasets, manifold, neighbors
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import silhouette_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import scale
from sklearn.svm import SVC

import skdist
from helpers import make_transformer

pytestmark = pytest.mark.filterwarnings("error")

# No two distances in these two sets tie, so a right answer is the only answer.
WINE, CULTIVAR = datasets.load_wine(return_X_y=True)
WINE = scale(WINE)
DIABETES, PROGRESSION = datasets.load_diabetes(return_X_y=True)
MATRIX = scipy_distance.cdist(WINE, WINE)


def knn_pair(k):
    return make_transformer(mode="knn", n_neighbors=k), neighbors.KNeighborsTransformer(
        n_neighbors=k
    )


def radius_pair(radius):
    return make_transformer(mode="radius", radius=radius), neighbors.RadiusNeighborsTransformer(
        radius=radius
    )


def precomputed_mds():
    if "init" not in manifold.MDS().get_params():
        return manifold.MDS(dissimilarity="precomputed", n_init=1)  # Before scikit-learn 1.8.
    return manifold.MDS(metric="precomputed", init="classical_mds", n_init=1)


def pipelines(transformers, estimator):
    return [Pipeline([("graph", step), ("model", clone(estimator))]) for step in transformers]


@pytest.mark.parametrize(
    ("model", "X", "y"),
    [
        (neighbors.KNeighborsClassifier, WINE, CULTIVAR),
        (neighbors.KNeighborsRegressor, DIABETES, PROGRESSION),
    ],
    ids=["classifier", "regressor"],
)
def test_k_neighbors_inside_a_parallel_search(model, X, y):
    grid = {"model__n_neighbors": [1, 4, 9], "model__weights": ["uniform", "distance"]}
    dense, ours, theirs = (
        GridSearchCV(pipeline, grid, cv=3, n_jobs=2, error_score="raise").fit(X, y)
        for pipeline in pipelines([make_transformer(), *knn_pair(9)], model(metric="precomputed"))
    )
    for search in (dense, ours):
        scores = search.cv_results_["mean_test_score"]
        assert_allclose(scores, theirs.cv_results_["mean_test_score"], rtol=1e-10)


def test_digits_are_classified_as_from_scipys_matrix():
    X, y = datasets.load_digits(return_X_y=True)
    train, test = X[:1000], X[1000:]
    model = neighbors.KNeighborsClassifier(metric="precomputed")
    ours = make_pipeline(make_transformer(), clone(model)).fit(train, y[:1000]).predict(test)
    model.fit(scipy_distance.cdist(train, train), y[:1000])
    assert_array_equal(ours, model.predict(scipy_distance.cdist(test, train)))


def test_radius_neighbors_classifier():
    model = neighbors.RadiusNeighborsClassifier(5.5, metric="precomputed", weights="distance")
    ours, theirs = (
        pipeline.fit(WINE[::2], CULTIVAR[::2]).predict_proba(WINE[1::2])
        for pipeline in pipelines(radius_pair(5.5), model)
    )
    assert_allclose(ours, theirs, rtol=1e-10)


def test_local_outlier_factor():
    model = neighbors.LocalOutlierFactor(10, metric="precomputed", novelty=True)
    ours, theirs = (
        pipeline.fit(WINE[::2]).score_samples(WINE[1::2])
        for pipeline in pipelines(knn_pair(10), model)
    )
    assert_allclose(ours, theirs, rtol=1e-10)


def test_dbscan_counts_duplicate_rows():
    # The copies of the last row make a cluster only if their zero distances are stored.
    X = np.vstack([WINE, WINE[::5], np.full((6, 13), 9.0)])
    model = cluster.DBSCAN(2.2, min_samples=6, metric="precomputed")
    labels = make_pipeline(radius_pair(2.2)[0], clone(model)).fit_predict(X)
    assert_array_equal(labels, model.fit_predict(scipy_distance.cdist(X, X)))
    assert labels[-1] > 0


@pytest.mark.parametrize(
    "model",
    [
        cluster.HDBSCAN(metric="precomputed", copy=True),
        cluster.OPTICS(metric="precomputed"),
        cluster.AgglomerativeClustering(5, metric="precomputed", linkage="average"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_clustering_from_the_matrix(model):
    labels = make_pipeline(make_transformer(), clone(model)).fit_predict(WINE)
    assert_array_equal(labels, clone(model).fit_predict(MATRIX))
    assert labels.max() > 0


def test_spectral_clustering():
    model = cluster.SpectralClustering(3, affinity="precomputed_nearest_neighbors", random_state=0)
    assert_array_equal(*(pipeline.fit_predict(WINE) for pipeline in pipelines(knn_pair(10), model)))
    model.set_params(affinity="precomputed")
    labels = make_pipeline(make_transformer(mode="kernel", gamma=0.5), model).fit_predict(WINE)
    assert_array_equal(labels, clone(model).fit_predict(np.exp(-0.5 * MATRIX)))


def test_isomap():
    model = manifold.Isomap(n_neighbors=10, metric="precomputed", eigen_solver="dense")
    ours, theirs = (
        pipeline.fit(WINE[::2]).transform(WINE[1::2]) for pipeline in pipelines(knn_pair(10), model)
    )
    assert_allclose(ours, theirs, atol=1e-9)


@pytest.mark.parametrize(
    ("model", "method"), [(SVC, "decision_function"), (KernelRidge, "predict")]
)
def test_kernel_machines(model, method):
    kernel = np.exp(-0.3 * MATRIX)
    ours = make_pipeline(make_transformer(mode="kernel", gamma=0.3), model(kernel="precomputed"))
    ours.fit(WINE[::2], CULTIVAR[::2])
    theirs = model(kernel="precomputed").fit(kernel[::2, ::2], CULTIVAR[::2])
    expected = getattr(theirs, method)(kernel[1::2, ::2])
    assert_allclose(getattr(ours, method)(WINE[1::2]), expected, atol=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_consumers_that_insist_on_symmetry_and_a_zero_diagonal(metric, dtype):
    X, y = datasets.load_breast_cancer(return_X_y=True)
    X = scale(X).astype(dtype)
    tol = 1e-5 if dtype == np.float32 else 1e-13
    square = make_transformer(metric).fit_transform(X)
    expected = scipy_distance.pdist(X, metric)
    assert_allclose(scipy_distance.squareform(square), expected, rtol=tol, atol=tol)
    score = silhouette_score(scipy_distance.squareform(expected), y, metric="precomputed")
    assert_allclose(silhouette_score(square, y, metric="precomputed"), score, atol=tol)


@pytest.mark.parametrize("rule", ["single", "average", "ward"])
def test_linkage(rule):
    expected = linkage(scipy_distance.pdist(WINE), rule)
    assert_allclose(linkage(skdist.pdist(WINE), rule), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("transformer", "model"),
    [
        (
            {"mode": "knn", "n_neighbors": 31},
            manifold.TSNE(perplexity=10, metric="precomputed", init="random", max_iter=300),
        ),
        ({}, precomputed_mds()),
    ],
    ids=["TSNE", "MDS"],
)
def test_embeddings_keep_neighbors_together(transformer, model):
    model = clone(model).set_params(random_state=0)
    embedding = make_pipeline(make_transformer(**transformer), model).fit_transform(WINE)
    assert manifold.trustworthiness(WINE, embedding) > 0.8
