"""Classify, search and cluster, and compare speed and error with SciPy and scikit-learn."""

import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
import scipy.cluster.hierarchy
import scipy.spatial.distance
import sklearn.cluster
import sklearn.metrics
import sklearn.neighbors
from sklearn.datasets import load_digits, make_blobs
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import skdist

Result = TypeVar("Result")

LIBRARIES: dict[str, Callable[..., np.ndarray]] = {
    "skdist": skdist.cdist,
    "SciPy": scipy.spatial.distance.cdist,
    "scikit-learn": sklearn.metrics.pairwise_distances,
}


def timed(library: str, job: Callable[[], Result]) -> Result:
    """Run a job and print its time. skdist runs it twice, as its first call compiles."""
    if library == "skdist":
        job()
    start = time.perf_counter()
    result = job()
    print(f"  {library:<14}{(time.perf_counter() - start) * 1e3:8.0f} ms")
    return result


def classify_digits() -> None:
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0, stratify=y)
    models = {
        "skdist's classifier": skdist.KNeighborsClassifier(),
        "skdist's transformer": make_pipeline(
            skdist.PairwiseDistanceTransformer(),
            sklearn.neighbors.KNeighborsClassifier(metric="precomputed"),
        ),
        "scikit-learn": sklearn.neighbors.KNeighborsClassifier(),
    }
    print(f"Accuracy on {len(X_test)} held-out digits")
    for name, model in models.items():
        print(f"  {name:<22}{model.fit(X_train, y_train).score(X_test, y_test):.4f}")


def search_fitted_rows() -> None:
    X, _ = make_blobs(50_020, 64, centers=50, random_state=0)
    queries, references = np.split(X.astype(np.float32), [20])
    print(f"\nThe 10 nearest of {len(references)} fitted rows of 64 features, one query a call")
    found = []
    for name, library in {"skdist": skdist, "scikit-learn": sklearn.neighbors}.items():
        model = library.NearestNeighbors(n_neighbors=10).fit(references)
        model.kneighbors(queries[:1])
        start = time.perf_counter()
        found.append(np.vstack([model.kneighbors(query[None])[1] for query in queries]))
        print(f"  {name:<14}{(time.perf_counter() - start) / len(queries) * 1e3:8.2f} ms a query")
    print(f"  They agree on {np.mean(found[0] == found[1]):.1%} of the neighbours.")


def cluster() -> None:
    X, _ = make_blobs(6000, 64, centers=10, random_state=0)

    print(f"\nHDBSCAN on {len(X)} rows of 64 features in 10 groups")
    # On rows this wide, scikit-learn's default algorithm is slower than this one.
    peer = sklearn.cluster.HDBSCAN(algorithm="brute", n_jobs=-1, copy=False)
    ours = timed("skdist", partial(skdist.HDBSCAN().fit_predict, X))
    theirs = timed("scikit-learn", partial(peer.fit_predict, X))
    agreement = sklearn.metrics.adjusted_rand_score(ours, theirs)
    print(f"  The adjusted Rand index between their labels is {agreement:.3f}.")

    print("\nWard linkage of the same rows")
    ours = timed("skdist", partial(skdist.linkage, X, "ward"))
    theirs = timed("SciPy", partial(scipy.cluster.hierarchy.linkage, X, "ward"))
    difference = np.max(abs(ours[:, 2] / theirs[:, 2] - 1))
    print(f"  The heights of their merges differ by at most {difference:.0e} of the height.")


def compare(title: str, X: np.ndarray, Y: np.ndarray, metric: str, p: int) -> None:
    """Print each library's time and largest relative error for `metric`, which is the p-norm."""
    checked_rows = 20
    differences = X[:checked_rows, None].astype(np.longdouble) - Y
    exact = (abs(differences) ** p).sum(axis=-1) ** (1 / p)

    print(f"\n{metric}, {X.dtype}, {len(X)} x {len(Y)} pairs of {X.shape[1]} features, {title}")
    for name, function in LIBRARIES.items():
        time.sleep(0.2)  # The last library's threads spin for a while after its call.
        # This first call is left out of the timing: skdist compiles its kernel on first use.
        error = np.max(abs(function(X, Y, metric)[:checked_rows] - exact) / exact)
        seconds = min(timeit.repeat(lambda f=function: f(X, Y, metric), number=1, repeat=3))
        print(f"  {name:<14}{seconds * 1e3:8.1f} ms    relative error {error:.0e}")


def main() -> None:
    classify_digits()
    search_fitted_rows()
    cluster()
    X, Y = np.random.default_rng(0).normal(size=(2, 2000, 128))
    compare("near the origin", X.astype(np.float32), Y.astype(np.float32), "euclidean", p=2)
    compare("near the origin", X, Y, "cityblock", p=1)
    # Timestamps and map coordinates are like this: |x|² + |y|² - 2x·y cancels on them.
    compare("10,000,000 from the origin", X + 1e7, Y + 1e7, "euclidean", p=2)
    print("\nSciPy works in float64 whatever the input; skdist keeps float32 input in float32.")


if __name__ == "__main__":
    main()
