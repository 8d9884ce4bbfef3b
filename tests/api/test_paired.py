"""``paired_distances``: row i with row i."""

import dask.array as da
import numpy as np
import pytest
from scipy import sparse

import skdist
from helpers import assert_same_bits, rejected
from reference import assert_accurate
from registry import ALL_CASES, PLAIN_CASES, for_each
from samples import GEOMETRIES, awkward, normal


def check(X, Y, metric, every=1, **params):
    result = skdist.paired_distances(X, Y, metric=metric, **params)
    assert result.shape == (len(X),)
    for i in range(len(X) - 1, -1, -every):
        assert_accurate(result[i].reshape(1, 1), X[[i]], Y[[i]], metric, **params)


@for_each(ALL_CASES)
def test_every_metric(case):
    for n, d in [(1, 5), (21, 40)]:
        X, Y, params = case.operands(n, n, d)
        check(X, Y, case.metric, **params)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_any_offset_scale_or_clustering(geometry, dtype):
    for metric in ("euclidean", "cosine"):
        check(*awkward(geometry, 21, 21, 40, dtype), metric)


def test_more_rows_than_a_matrix_could_hold():
    X, Y = normal(2, 500_000, 3)
    check(X, Y, "euclidean", every=20_011)
    result = skdist.paired_distances(X, Y, working_memory=0.5, n_jobs=2)
    assert_same_bits(result, skdist.paired_distances(X, Y, n_jobs=1))


@pytest.mark.parametrize("m", [1, 6])
def test_different_numbers_of_rows(m):
    with rejected(r"\b5\b", rf"\b{m}\b", error=ValueError):
        skdist.paired_distances(normal(5, 3), normal(m, 3))


def one_item_at_a_time(X, Y, **keywords):
    X, Y = (np.broadcast_to(each, np.broadcast_shapes(X.shape, Y.shape)) for each in (X, Y))
    items = [skdist.paired_distances(X[at], Y[at], **keywords) for at in np.ndindex(X.shape[:-2])]
    return np.reshape(items, X.shape[:-1])


@for_each(PLAIN_CASES)
def test_batch_axes_broadcast(case, method):
    X, Y, params = case.operands(2 * 5, 3 * 5, 6)
    X, Y = X.reshape(2, 1, 5, -1), Y.reshape(3, 5, -1)
    keywords = {"metric": case.metric, "method": method, **params}
    for A, B in [(X, Y), (X[:, 0], Y[:2]), (X[0, 0], Y)]:
        expected = one_item_at_a_time(A, B, **keywords)
        assert_same_bits(skdist.paired_distances(A, B, **keywords), expected)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"metric": "mahalanobis", "VI": np.eye(3)}, {"metric": lambda a, b: abs(a - 2 * b).sum()}],
)
def test_a_batch_beside_other_kinds_of_input(keywords):
    X, Y = normal(4, 9, 3), normal(9, 3, seed=1)
    expected = one_item_at_a_time(X, Y, **keywords)
    lazy = skdist.paired_distances(da.from_array(X, chunks=(3, 4, 3)), Y, **keywords)
    assert_same_bits(lazy.compute(), expected)
    if not callable(keywords.get("metric")):
        found = skdist.paired_distances(X, sparse.csr_array(Y), **keywords)
        np.testing.assert_allclose(found, expected, rtol=1e-13)


def test_an_empty_batch_and_one_that_does_not_broadcast():
    assert skdist.paired_distances(normal(0, 5, 3), normal(5, 3)).shape == (0, 5)
    with rejected("broadcast", error=ValueError):
        skdist.paired_distances(normal(2, 5, 3), normal(3, 5, 3))
