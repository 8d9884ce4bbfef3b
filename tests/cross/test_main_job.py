"""The main job on real input: bytes through the transformer into a precomputed kNN classifier."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import skdist
from helpers import assert_same_bits
from reference import assert_accurate
from skdist._utils.routes import RouteName, recorded_routes

K = 5
N_QUERIES = 200
CODES = {RouteName.CODES_8, RouteName.CODES_16, RouteName.PROJECTED_CODES}


def patches():
    """Return colour patches of 4 × 4 pixels, labelled by the photograph that they come from."""
    parts = [
        extract_patches_2d(image, (4, 4), max_patches=4500, random_state=0).reshape(-1, 48)
        for image in load_sample_images().images
    ]
    return np.concatenate(parts), np.repeat([0, 1], 4500)


def digits():
    """Return the digits, with their 17 levels spread over a byte as those of a scan would be."""
    rows, labels = load_digits(return_X_y=True)
    return np.rint(rows * (255 / 16)).astype(np.uint8), labels


def votes(labels):
    """Return the commonest label in each row. A tie goes to the lowest, as in scikit-learn."""
    return np.array([np.bincount(row).argmax() for row in labels])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("load", [patches, digits])
def test_the_neighbours_are_the_same_before_and_after_the_index_is_built(load, metric):
    rows, labels = load()
    assert (rows.dtype, rows.max()) == (np.uint8, 255)
    order = np.random.default_rng(0).permutation(np.flatnonzero(rows.any(axis=1)))
    queries, references = rows[order[:N_QUERIES]], rows[order[N_QUERIES:]]
    truth, known = labels[order[:N_QUERIES]], labels[order[N_QUERIES:]]

    matrix = skdist.pairwise_distances(queries, references, metric, method="direct")
    assert_accurate(matrix[:5], queries[:5], references, metric)
    indices = np.argsort(matrix, axis=1, kind="stable")[:, : K + 1]
    distances = np.take_along_axis(matrix, indices, axis=1)
    expected = votes(known[indices[:, :K]])
    assert np.mean(expected == truth) > 0.9

    transformer = skdist.PairwiseDistanceTransformer(metric, mode="knn", n_neighbors=K)
    model = make_pipeline(transformer, KNeighborsClassifier(K, metric="precomputed"))
    model.fit(references, known)

    def check(chosen):
        """Check the graph and the predictions of some queries, and return the graph's routes."""
        with recorded_routes() as routes:
            graph = transformer.transform(queries[chosen])
        np.testing.assert_array_equal(graph.indices, indices[chosen].ravel())
        assert_same_bits(graph.data, distances[chosen].ravel())
        np.testing.assert_array_equal(model.predict(queries[chosen]), expected[chosen])
        return routes

    # A lone query is worth no codes of its own, so it meets codes only once there is an index.
    assert not check(slice(0, 1)) & CODES
    check(slice(None))
    assert not check(slice(1, 2)) & CODES
    routes = [check(slice(query, query + 1)) for query in range(40)]
    assert routes[-1] & CODES
    assert check(slice(None)) & CODES
