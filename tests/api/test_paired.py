"""``paired_distances``: row i with row i."""

import pytest

import skdist
from helpers import assert_same_bits, rejected
from reference import assert_accurate
from registry import ALL_CASES, for_each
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
