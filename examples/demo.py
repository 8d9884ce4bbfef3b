"""Classify digits through a Pipeline, then compare speed and error with SciPy and scikit-learn."""

import time
import timeit
from collections.abc import Callable

import numpy as np
import scipy.spatial.distance
import sklearn.metrics
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import skdist

LIBRARIES: dict[str, Callable[..., np.ndarray]] = {
    "skdist": skdist.cdist,
    "SciPy": scipy.spatial.distance.cdist,
    "scikit-learn": sklearn.metrics.pairwise_distances,
}


def classify_digits() -> None:
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0, stratify=y)
    models = {
        "skdist in a Pipeline": make_pipeline(
            skdist.PairwiseDistanceTransformer(), KNeighborsClassifier(metric="precomputed")
        ),
        "plain kNN": KNeighborsClassifier(),
    }
    print(f"Accuracy on {len(X_test)} held-out digits")
    for name, model in models.items():
        print(f"  {name:<22}{model.fit(X_train, y_train).score(X_test, y_test):.4f}")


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
    X, Y = np.random.default_rng(0).normal(size=(2, 2000, 128))
    compare("near the origin", X.astype(np.float32), Y.astype(np.float32), "euclidean", p=2)
    compare("near the origin", X, Y, "cityblock", p=1)
    # Timestamps and map coordinates are like this: |x|² + |y|² - 2x·y cancels on them.
    compare("10,000,000 from the origin", X + 1e7, Y + 1e7, "euclidean", p=2)
    print("\nSciPy works in float64 whatever the input; skdist keeps float32 input in float32.")


if __name__ == "__main__":
    main()
