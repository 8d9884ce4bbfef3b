"""pairwise_histogram counts exactly what NumPy counts in the direct matrix."""

import dask.array as da
import numpy as np
import pytest
import torch
from scipy import sparse

import skdist
from helpers import assert_same_bits, memory_allowed, peak_memory, rejected
from registry import PLAIN_CASES, for_each
from samples import normal
from skdist import pairwise_histogram
from skdist._utils.routes import RouteName, recorded_routes


def matrix_of(X, Y, **keywords):
    keywords["method"] = "direct"
    return skdist.pdist(X, **keywords) if Y is None else skdist.cdist(X, Y, **keywords)


def check(X, Y, bins, options=None, **keywords):
    expected = np.histogram(matrix_of(X, Y, **keywords), bins)[0]
    assert expected.any()
    found = pairwise_histogram(X, Y, bins=bins, **keywords, **options or {})
    assert_same_bits(found, expected)


def test_values_on_and_beside_the_edges(dtype):
    X = normal(300, 3, dtype=dtype)
    for Y in (None, X[:77]):
        values = np.unique(matrix_of(X, Y))[::500].astype(float)
        beside = np.unique([values, np.nextafter(values, 9), np.nextafter(values, -9)])
        even, wide = np.linspace(0.5, 3, 101), [-np.inf, -1e300, 0, 1e-60, 1, 1e300, np.inf]
        for bins in (values, beside, even, wide, np.geomspace(0.01, 9, 3000), [0, 1]):
            check(X, Y, bins)
            check(X, Y, bins, {"working_memory": 0.001, "n_jobs": 3})


def test_nan_is_in_no_bin_and_infinity_in_an_open_one():
    X = np.array([[0], [1], [np.nan], [np.inf]])
    assert pairwise_histogram(X, bins=[0, 2, np.inf]).tolist() == [1, 2]
    assert pairwise_histogram(X, bins=[0, 2, 1e308]).tolist() == [1, 0]


@for_each(PLAIN_CASES)
def test_every_metric(case):
    X, Y, params = case.operands(9, 12, 6)
    for others in (Y, None):
        check(X, others, np.linspace(-4, 8, 97), metric=case.metric, **params)


def test_other_kinds_of_input():
    X, bins = normal(60, 40) * (normal(60, 40, seed=3) > 1), np.linspace(0, 9, 80)
    check(sparse.csr_array(np.pad(X, [(0, 0), (0, 400)])), None, bins, metric="cosine")
    check(np.packbits(X > 0, axis=1), None, bins, metric="jaccard", n_bits=40)
    check(X, None, bins, metric=lambda a, b: abs(a - 2 * b).max())
    check(normal(3, 20, 4), None, bins, metric="seuclidean")
    check(X.reshape(3, 20, 40), X[:7], bins)
    assert not pairwise_histogram(X[:1], bins=bins).any()
    assert not pairwise_histogram(X[:0], X, bins=bins).any()
    counts = pairwise_histogram(torch.tensor(X, requires_grad=True), bins=torch.tensor(bins))
    assert_same_bits(counts.numpy(), pairwise_histogram(X, bins=bins))


@pytest.mark.parametrize("metric", ["euclidean", "kl_divergence", "seuclidean"])
def test_on_dask(metric):
    X, bins = abs(normal(2, 23, 4)), np.linspace(0, 5, 31)
    for rows, Y in ((X[0], None), (X[0], X[1]), (X, None)):
        found = pairwise_histogram(da.from_array(rows, chunks=5), Y, bins=bins, metric=metric)
        assert isinstance(found, da.Array)
        assert_same_bits(found.compute(), pairwise_histogram(rows, Y, bins=bins, metric=metric))


@pytest.mark.parametrize("params", [{}, {"boxsize": 1}])
def test_only_a_short_range_takes_the_tree(params):
    X = np.random.default_rng(0).random((5000, 3))
    of_all_pairs = {RouteName.FUSED_TILE, RouteName.CACHED_BLOCKS}
    with recorded_routes() as routes:
        check(X, None, np.linspace(0, 0.03, 20), **params)
        check(X, X[:4000], np.linspace(0, 0.03, 20), **params)
        assert RouteName.KD_TREE in routes
        assert not routes & of_all_pairs
        check(X, None, np.linspace(0, 2, 20), **params)
        assert routes & of_all_pairs


def test_memory_is_bounded():
    X = normal(5000, 30)
    peak = peak_memory(lambda: pairwise_histogram(X, bins=[0, 7, 99], working_memory=1))[1]
    assert peak < memory_allowed(1)


@pytest.mark.parametrize(
    ("bins", "pattern"),
    [
        (10, "linspace"),
        ([1], "two or more"),
        ([0, 2, 2], "increase.*index 2"),
        ([0, np.nan], "increase"),
        ("auto", "real numbers"),
    ],
)
def test_bad_edges(bins, pattern):
    with rejected("bins", pattern):
        pairwise_histogram([[0], [1]], bins=bins)
