"""The main job on a GPU: uint8 images through the transformer and a precomputed kNN classifier.

The neighbours must be those of the direct matrix, both in the first call, which uploads the fitted
rows, and after many calls, which read a copy that stays on the GPU.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits, load_sample_images
from sklearn.neighbors import KNeighborsClassifier

import skdist

N_NEIGHBORS = 5
PATCH_SIDE = 8


def digits():
    """Return the digits, with their 17 grey levels spread over all of uint8, and their labels."""
    images, labels = load_digits(return_X_y=True)
    return np.rint(images * (255 / 16)).astype(np.uint8), labels


def patches():
    """Return the colour patches that tile two photographs, each labelled with its photograph."""
    rows = []
    labels = []
    for label, image in enumerate(load_sample_images().images):
        windows = np.lib.stride_tricks.sliding_window_view(image, (PATCH_SIDE, PATCH_SIDE, 3))
        tiles = windows[::PATCH_SIDE, ::PATCH_SIDE].reshape(-1, PATCH_SIDE**2 * 3)
        rows.append(tiles)
        labels.append(np.full(len(tiles), label))
    return np.vstack(rows), np.concatenate(labels)


def exact_distances(queries, fitted):
    """Return the euclidean matrix. The squares are sums of small integers, so they are exact."""
    queries = queries.astype(np.float64)
    fitted = fitted.astype(np.float64)
    norms = (queries**2).sum(axis=1)[:, None] + (fitted**2).sum(axis=1)
    return np.sqrt(norms - 2 * queries @ fitted.T)


def nearest_in(result):
    """Return the distances and the indices of the nearest, from a dense matrix or a kNN graph."""
    if isinstance(result, np.ndarray):
        indices = np.argsort(result, axis=1, kind="stable")[:, :N_NEIGHBORS]
        return np.take_along_axis(result, indices, axis=1), indices
    shape = (result.shape[0], N_NEIGHBORS + 1)
    return result.data.reshape(shape)[:, :-1], result.indices.reshape(shape)[:, :-1]


def count_wrong_queries(result, classifier, direct):
    """Count the queries whose neighbours, here or in the classifier, are not the direct ones."""
    expected_distances, expected_indices = nearest_in(direct)
    distances, indices = nearest_in(result)
    is_wrong = (indices != expected_indices) | (distances != expected_distances)
    # The classifier breaks ties in its own way, so its neighbours are judged by their distances.
    _, chosen = classifier.kneighbors(result)
    is_wrong |= np.take_along_axis(direct, chosen, axis=1) != expected_distances
    return np.count_nonzero(is_wrong.any(axis=1))


def count_faults(load, n_fit, n_queries, n_calls_between):
    """Run the job in both modes, and return how many checks of a query fail."""
    rows, labels = load()
    order = np.random.default_rng(0).permutation(len(rows))
    train = order[:n_fit]
    test = order[n_fit : n_fit + n_queries]
    fitted = rows[train]
    queries = rows[test]
    assert fitted.dtype == np.uint8
    assert (fitted.min(), fitted.max()) == (0, 255)

    direct = skdist.pairwise_distances(queries, fitted, method="direct", device="cuda")
    n_faults = np.count_nonzero((direct != exact_distances(queries, fitted)).any(axis=1))
    print(f"{load.__name__}: {n_faults} of {len(queries)} rows of the direct matrix are not exact")

    for mode in ("distance", "knn"):
        options = {"mode": mode, "n_neighbors": N_NEIGHBORS, "device": "cuda"}
        classifier = KNeighborsClassifier(N_NEIGHBORS, metric="precomputed")
        training_input = skdist.PairwiseDistanceTransformer(**options).fit_transform(fitted)
        classifier.fit(training_input, labels[train])

        transformer = skdist.PairwiseDistanceTransformer(**options).fit(fitted)
        results = {"first call": transformer.transform(queries)}
        for call in range(n_calls_between):
            transformer.transform(queries[call : call + 1])
        results["after many calls"] = transformer.transform(queries)

        for when, result in results.items():
            n_wrong = count_wrong_queries(result, classifier, direct)
            accuracy = classifier.score(result, labels[test])
            print(f"  mode={mode!r}, {when}: {n_wrong} wrong queries, accuracy {accuracy:.3f}")
            n_faults += n_wrong
    return n_faults


def main():
    n_faults = count_faults(digits, n_fit=1400, n_queries=397, n_calls_between=20)
    n_faults += count_faults(patches, n_fit=3000, n_queries=500, n_calls_between=20)
    print(f"{n_faults} faults")
    return 1 if n_faults else 0


if __name__ == "__main__":
    sys.exit(main())
