"""Distances within one set of rows: symmetry, the diagonal and the condensed form."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import skdist
from helpers import assert_same_bits, make_transformer
from reference import MISSING_DATA_METRICS, assert_accurate
from registry import PLAIN_CASES, for_each, plain_cases
from samples import awkward, normal
from skdist._metrics import METRICS

pytestmark = pytest.mark.usefixtures("path")


def check_agreement(X, metric, **keywords):
    upper = np.triu_indices(len(X), 1)
    condensed = skdist.pdist(X, metric, **keywords)
    for square in (
        skdist.cdist(X, X, metric, **keywords),
        skdist.cdist(X, X.copy(), metric, **keywords),
        skdist.cdist(X, np.asfortranarray(X), metric, **keywords),
        skdist.pairwise_distances(X, None, metric, **keywords),
        make_transformer(metric, **keywords).fit_transform(X),
    ):
        assert_same_bits(square.T, square)
        assert_same_bits(square[upper], condensed)


@for_each([case for case in PLAIN_CASES if METRICS[case.metric].symmetric])
def test_symmetric_to_the_bit_in_every_form(case, dtype, method):
    for n in (7, 13, 101):
        check_agreement(case.rows(n, 40, dtype), case.metric, method=method, **case.params(40))


@pytest.mark.parametrize("geometry", ["offset", "close_clusters", "duplicates", "every_scale"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_symmetric_across_threads_and_blocks(metric, geometry, dtype):
    X, _ = awkward(geometry, 401, 0, 40, dtype)
    check_agreement(X, metric, n_jobs=2, working_memory=0.05)


@for_each(PLAIN_CASES)
def test_values_and_diagonals(case):
    for n in (1, 7, 53):
        X, params = case.rows(n, 20), case.params(20)
        assert_accurate(skdist.cdist(X, X, case.metric, **params), X, X, case.metric, **params)
        assert_accurate(skdist.pdist(X, case.metric, **params), X, None, case.metric, **params)
        square = skdist.pairwise_distances(X, metric=case.metric, **params)
        assert_accurate(square, X, None, case.metric, **params)
        assert square.diagonal().any() == (case.metric == "neg_inner_product")


@pytest.mark.parametrize("n", [5, 60])
@for_each(plain_cases(*MISSING_DATA_METRICS))
def test_an_all_missing_row_has_no_zero_on_the_diagonal(case, n):
    X = case.rows(n, 4)
    X[2] = np.nan
    with pytest.warns(Warning, match="NaN"):
        square = skdist.pairwise_distances(X, metric=case.metric, **case.params(4))
    assert_array_equal(square.diagonal(), np.where(np.arange(n) == 2, np.nan, 0))


@pytest.mark.parametrize("n", [5, 60])
def test_a_constant_row_under_correlation_keeps_its_zero_on_the_diagonal(n):
    X = normal(n, 4)
    X[2] = 1
    with pytest.warns(Warning, match="NaN"):
        square = skdist.pairwise_distances(X, metric="correlation")
    assert_array_equal(square[2], np.where(np.arange(n) == 2, 0, np.nan))


@pytest.mark.parametrize("at", [(0, 0), (50, 20), (-1, -1)])
def test_operands_that_differ_in_one_bit_are_not_taken_for_equal(at, dtype):
    X = normal(101, 40, dtype=dtype)
    Y = X.copy()
    Y[at] = np.nextafter(Y[at], dtype(np.inf))
    assert_accurate(skdist.cdist(X, Y), X, Y)


def test_views_that_start_at_one_address_are_not_taken_for_equal():
    X = normal(60, 60)
    assert_accurate(skdist.cdist(X, X.T), X, X.T)
    assert_accurate(skdist.cdist(X[:30], X[::2]), X[:30], X[::2])
