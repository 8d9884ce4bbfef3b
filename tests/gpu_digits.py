"""The main job on a GPU: digits through the transformer and a precomputed kNN classifier."""

import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import skdist


def count_differences(n_fit=1400, n_queries=397):
    """Return the number of predictions, over both modes, that differ from the CPU's."""
    X, y = load_digits(return_X_y=True)
    X, queries, count = X.astype(np.float32), slice(n_fit, n_fit + n_queries), 0
    for mode in ("distance", "knn"):
        found = {}
        for device in ("cpu", "cuda"):
            step = skdist.PairwiseDistanceTransformer(mode=mode, device=device)
            model = make_pipeline(step, KNeighborsClassifier(metric="precomputed"))
            found[device] = model.fit(X[:n_fit], y[:n_fit]).predict(X[queries])
        count += np.count_nonzero(found["cuda"] != found["cpu"])
        print(f"mode={mode!r}: accuracy {np.mean(found['cuda'] == y[queries]):.3f} on the GPU")
    print(f"{count} of {2 * n_queries} predictions differ from the CPU's")
    return count


if __name__ == "__main__":
    sys.exit(int(count_differences() > 0))
