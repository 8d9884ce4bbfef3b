"""Folds, their gradients, histograms and silhouettes on a GPU."""

import numpy as np
import pytest
from scipy import sparse

import skdist
from gpus import CUDA, TINY, get, put
from helpers import assert_same_bits
from reduced import assert_reduced, exact_matrix, exact_silhouettes, gaussian, vector_for
from samples import normal
from skdist._core.problem import BATCHED_PAIRWISE
from skdist._ops.entry import make_call
from skdist._ops.reduce import Reduce

CASES = [("mean", np.float32), ("min", np.float64), ("logsumexp", np.float32)]


@pytest.mark.parametrize(("reduce", "dtype"), CASES)
def test_every_kind_of_fold(gpu, reduce, dtype):
    X = normal(150, 3, dtype=dtype)
    X[:9] *= np.finfo(dtype).tiny ** 0.7  # These pairs fail the guard.
    how = {"transform": gaussian, **vector_for(reduce, len(X))}
    matrix = exact_matrix(X, None, "euclidean")
    for exclude_self in (False, True):
        found = get(
            gpu, skdist.pairwise_reduce(put(gpu, X), None, reduce, exclude_self=exclude_self, **how)
        )
        assert_reduced(found, matrix, dtype, reduce, exclude_self=exclude_self, **how)
    assert_same_bits(
        skdist.pairwise_reduce(X, None, reduce, exclude_self=True, **how, **TINY), found
    )


def test_batches_sparse_rows_and_bits(gpu):
    X, Y = normal(2, 1, 5, 16), normal(3, 40, 16, seed=1)
    assert_reduced(skdist.pairwise_reduce(X, Y, **CUDA), skdist.cdist(X, Y), np.float64, "sum")
    found = skdist.pairwise_reduce(sparse.csr_array(Y[0]), Y[1], **CUDA)
    assert_reduced(found, skdist.cdist(Y[0], Y[1]), np.float64, "sum")
    bits, how = np.packbits(Y[0] > 0, axis=1), {"metric": "russellrao", "n_bits": 16}
    found = skdist.pairwise_reduce(bits, **how, **CUDA)
    assert_reduced(found, skdist.pairwise_distances(bits, **how), np.float64, "sum")


@pytest.mark.parametrize("reduce", ["mean", "min", "logsumexp"])
def test_gradients_are_those_of_the_cpu(gpu, reduce):
    X, Y = normal(2, 9, 3), normal(140, 3, seed=1)
    [vector] = vector_for(reduce, len(Y)).values()

    def gradients(rows, working_memory):
        call = make_call(
            "euclidean", {}, (None, "auto", "auto", None, working_memory, False), BATCHED_PAIRWISE
        )
        operation, is_min = Reduce.of(call, reduce, gaussian, False), reduce == "min"
        found = operation.forward(rows, Y, vector, wants_columns=is_min)
        result, chosen = found if is_min else (found, None)
        return operation.vjp("xyv", normal(*result.shape), result, chosen, rows, Y, vector)

    *found, for_vector = gradients(put(gpu, X), 1e-3)
    for pair in zip([*get(gpu, tuple(found)), for_vector], gradients(X, None), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-11, atol=1e-13)


def test_histograms(gpu_in_each_order):
    gpu, X = gpu_in_each_order, normal(150, 3, dtype=np.float32)
    values = skdist.pdist(X, method="direct", **CUDA)
    for bins in (np.unique(values)[::7], [0, 1, 2]):  # More bins than shared memory holds, and few.
        expected = np.histogram(values, bins)[0]
        assert_same_bits(get(gpu, skdist.pairwise_histogram(put(gpu, X), bins=bins)), expected)
        assert_same_bits(skdist.pairwise_histogram(X, bins=bins, **TINY), expected)
    batch = X.reshape(3, 50, 3)
    expected = np.histogram(skdist.cdist(batch, X, method="direct", **CUDA), bins)[0]
    assert_same_bits(skdist.pairwise_histogram(batch, X, bins=bins, **CUDA), expected)


def test_silhouettes(gpu):
    X, labels = normal(140, 3), np.random.default_rng(0).integers(4, size=(2, 140))
    expected = [exact_silhouettes(exact_matrix(X, None, "euclidean"), each) for each in labels]
    found = get(gpu, skdist.silhouette_samples(put(gpu, X), put(gpu, labels)))
    np.testing.assert_allclose(found, expected, atol=1e-13)
    assert_same_bits(skdist.silhouette_samples(X, labels, **TINY), found)
    how = {"sample_size": 100, "random_state": 0}
    score = skdist.silhouette_score(put(gpu, X), labels[0], **how)
    assert score == pytest.approx(skdist.silhouette_score(X, labels[0], **how), abs=1e-13)
