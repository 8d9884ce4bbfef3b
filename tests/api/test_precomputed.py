"""``metric="precomputed"``, where scikit-learn has it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import skdist
from helpers import assert_graph, assert_same_bits, outputs, rejected, sorted_neighbors
from samples import rows

X, Y = rows("hamming", 20, 4), rows("hamming", 30, 4, seed=1)


@pytest.mark.parametrize("function", ["pairwise_distances", "pairwise_distances_chunked"])
def test_the_matrix_comes_back_as_a_copy(function, dtype):
    matrix = skdist.cdist(X, Y, dtype=dtype)
    (result,) = outputs(function, matrix, np.zeros((30, 30), dtype), "precomputed")
    assert_same_bits(result, matrix)
    assert not np.shares_memory(result, matrix)


def test_integers_become_floats_and_the_diagonal_is_kept():
    result = skdist.pairwise_distances([[1, 2], [3, 4]], metric="PreComputed")
    assert_same_bits(result, np.array([[1.0, 2], [3, 4]]))


def test_argmin():
    matrix = skdist.cdist(X, Y)
    indices, distances = skdist.pairwise_distances_argmin_min(
        matrix, np.zeros((30, 30)), metric="precomputed"
    )
    assert_array_equal(indices, matrix.argmin(axis=1))
    assert_array_equal(distances, matrix.min(axis=1))


def test_neighbors_leave_the_diagonal_out():
    matrix = skdist.pairwise_distances(Y)
    distances, indices = sorted_neighbors(Y)
    result = skdist.kneighbors(matrix, None, 4, metric="precomputed")
    assert_same_bits(result, [distances[:, :4], indices[:, :4]])
    graph = skdist.radius_neighbors(matrix, None, 2, metric="precomputed")
    assert_graph(graph, distances, indices, distances <= 2, 30)
    assert_same_bits(matrix, skdist.pairwise_distances(Y))


@pytest.mark.parametrize(
    ("matrix", "references", "word"),
    [
        (np.ones((5, 3)), None, "shape|square"),
        (np.ones((5, 3)), np.ones((4, 3)), "shape"),
        (-np.ones((3, 3)), None, "negative"),
        (np.full((3, 3), np.nan), None, "NaN"),
    ],
)
def test_what_is_not_a_distance_matrix(matrix, references, word):
    with rejected(word, error=ValueError):
        skdist.pairwise_distances(matrix, references, "precomputed")


@pytest.mark.parametrize("function", ["cdist", "pdist", "paired_distances"])
def test_refused_where_it_has_no_meaning(function):
    with rejected("precomputed", error=ValueError):
        outputs(function, np.eye(3), np.eye(3), "precomputed")
