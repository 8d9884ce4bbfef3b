"""Whole jobs on the estimators, beside scikit-learn's and intelex's. Memory rows need Linux."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn import cluster, impute, neighbors
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.model_selection import GridSearchCV

import skdist
from benchmarks import real
from benchmarks.comparison import Comparison, compared
from benchmarks.scratch import Job, peak_scratch

N_LONE_QUERIES = 50
EARTH_RADIUS_KM = 6371


def labelled_patches() -> tuple[np.ndarray, np.ndarray]:
    """Return 5,000 grey patches of 28 × 28 pixels, and the photograph that each is from."""
    parts = [
        extract_patches_2d(image.mean(axis=2), (28, 28), max_patches=2500, random_state=0)
        for image in load_sample_images().images
    ]
    order = np.random.default_rng(0).permutation(5000)
    X = np.concatenate(parts).reshape(5000, -1).astype(np.float32) / 255
    return X[order], order // 2500


def classifiers() -> dict[str, Any]:
    from sklearnex.neighbors import KNeighborsClassifier

    return {
        "scikit-learn": neighbors.KNeighborsClassifier(algorithm="brute"),
        "intelex": KNeighborsClassifier(algorithm="brute"),
    }


def race(job: Callable[[Any], object], ours: Any, peers: dict[str, Any]) -> Comparison:
    return Comparison(partial(job, ours), {name: partial(job, peers[name]) for name in peers})


def fit_and_predict() -> Comparison:
    X, y = labelled_patches()

    def job(model: Any) -> np.ndarray:
        return model.fit(X[:4000], y[:4000]).predict(X[4000:])

    return race(job, skdist.KNeighborsClassifier(), classifiers())


def grid_search() -> Comparison:
    X, y = labelled_patches()
    grid = {"metric": ["euclidean", "manhattan", "cosine"], "n_neighbors": [1, 5, 15]}

    def job(model: Any) -> GridSearchCV:
        return GridSearchCV(model, grid, cv=3).fit(X[:4000], y[:4000])

    peer = neighbors.KNeighborsClassifier(algorithm="brute", n_jobs=-1)
    return race(job, skdist.KNeighborsClassifier(), {"scikit-learn": peer})


def lone_predictions() -> Comparison:
    queries, X = real.sift()
    y = X.argmax(axis=1) % 10

    def loaded(model: Any) -> Any:
        return pickle.loads(pickle.dumps(model.fit(X, y)))

    def job(model: Any) -> list[np.ndarray]:
        return [model.predict(query[None]) for query in queries[:N_LONE_QUERIES]]

    peers = {name: loaded(model) for name, model in classifiers().items()}
    return race(job, loaded(skdist.KNeighborsClassifier()), peers)


def imputer() -> Comparison:
    X = real.sentences()[1][:5000, :40].astype(np.float64)
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    peers = {"scikit-learn": impute.KNNImputer()}
    return race(lambda model: model.fit_transform(X), skdist.KNNImputer(), peers)


def dbscan_sentences() -> Comparison:
    from sklearnex.cluster import DBSCAN

    X = real.sentences()[1][:12_000].copy()
    peers = {"scikit-learn": cluster.DBSCAN(0.8, n_jobs=-1), "intelex": DBSCAN(0.8)}
    return race(lambda model: model.fit(X), skdist.DBSCAN(0.8), peers)


def dbscan_places() -> Comparison:
    X = real.places()[1][:60_000].copy()
    settings = {"eps": 50 / EARTH_RADIUS_KM, "min_samples": 10, "metric": "haversine"}
    peers = {"scikit-learn": cluster.DBSCAN(algorithm="ball_tree", n_jobs=-1, **settings)}
    return race(lambda model: model.fit(X), skdist.DBSCAN(**settings), peers)


def hdbscan() -> Comparison:
    X = real.patches()[1][:5000].copy()
    peers = {"scikit-learn, brute": cluster.HDBSCAN(15, algorithm="brute", n_jobs=-1, copy=False)}
    return race(lambda model: model.fit(X), skdist.HDBSCAN(15), peers)


def _dbscan_job(min_samples: int, n_rows: int) -> Job:
    X = real.places()[1][:n_rows].copy()

    def job(count: int, **options: Any) -> list[np.ndarray]:
        model = skdist.DBSCAN(1500 / EARTH_RADIUS_KM, min_samples=min_samples, metric="haversine")
        model.set_params(**options).fit(X[:count])
        return [model.labels_, model.core_sample_indices_, model.components_]

    return job


ROWS = [
    compared("kNN classifier, fit and predict, 4000 and 1000 x 784", 2, fit_and_predict),
    compared("kNN classifier, grid search of 3 metrics and 3 k", 7, grid_search),
    compared("kNN classifier, lone predictions after loading, sift", 20, lone_predictions),
    compared("KNNImputer, 5000x40, a tenth missing", 10, imputer),
    compared("DBSCAN, sentences, 12000 rows", 4, dbscan_sentences),
    compared("DBSCAN, places, 60000 rows, haversine", 10, dbscan_places),
    compared("HDBSCAN, patches, 5000 rows", 5, hdbscan),
    peak_scratch("DBSCAN, 100000 places, over a billion pairs,", partial(_dbscan_job, 5), 100_000),
    # Here every pair is counted, which takes about a minute.
    replace(
        peak_scratch("the same with min_samples=2000,", partial(_dbscan_job, 2000), 100_000),
        long=True,
    ),
]
