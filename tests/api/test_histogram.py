"""pairwise_histogram counts exactly what NumPy counts in the direct matrix."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
import torch
from scipy import sparse

import skdist
from costs import changed_costs
from helpers import assert_same_bits, memory_allowed, peak_memory, rejected
from reduced import assert_weighted_histogram
from samples import normal
from skdist import pairwise_histogram
from skdist._core import pair_weights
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


def test_other_kinds_of_input():
    X, bins = normal(60, 40) * (normal(60, 40, seed=3) > 1), np.linspace(0, 9, 80)
    check(sparse.csr_array(np.pad(X, [(0, 0), (0, 400)])), None, bins, metric="cosine")
    check(np.packbits(X > 0, axis=1), None, bins, metric="jaccard", n_bits=40)
    check(X, None, bins, metric=lambda a, b: abs(a - 2 * b).max())
    check(normal(3, 20, 4), None, bins, metric="seuclidean")
    check(X.reshape(3, 20, 40), X[:7], bins)
    check(X[:, :0], None, bins)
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


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1e25), ("f4", 1e-25), ("f4", 5e37), ("f8", 1e200)]
)
@pytest.mark.parametrize("n_features", [3, 40])
def test_rows_whose_squares_leave_the_range(dtype, scale, n_features):
    X = (normal(200, n_features) * scale).astype(dtype)
    X[:20] = X[20:40]
    X[40] = np.nan
    with changed_costs(forms={"min_rescaled_pairs": 0, "max_recomputed_share": 1}):
        for Y in (None, X[:77]):
            matrix = matrix_of(X, Y)
            values = np.unique(matrix[np.isfinite(matrix)]).astype(float)
            even = np.linspace(0, values[-1], 101)
            for bins in (even, values[::3], [*values[::500], np.inf]):
                with recorded_routes() as routes:
                    check(X, Y, bins, {"working_memory": 0.05})
                assert RouteName.RESCALED in routes
        weights = normal(len(X))
        found = pairwise_histogram(X, bins=values[::50], weights=weights)
    assert_weighted_histogram(found, matrix_of(X, X), values[::50], weights, weights, is_upper=True)


WEIGHTS = {
    "of both signs": lambda n: normal(n, seed=n),
    "of all sizes": lambda n: normal(n, seed=n) * 10.0 ** np.linspace(-150, 150, n).round(),
    "whole": lambda n: np.arange(n, dtype=np.uint8) % 3,
    "subnormal float32": lambda n: (normal(n, seed=n) * 1e-40).astype(np.float32),
    "zero": np.zeros,
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights(kind, dtype):
    X, Y = normal(300, 3, dtype=dtype), normal(77, 3, dtype=dtype, seed=1)
    u, v = WEIGHTS[kind](len(X)), WEIGHTS[kind](len(Y))
    for bins in (np.linspace(0.5, 3, 31), np.geomspace(0.01, 9, 40)):
        run = partial(pairwise_histogram, bins=bins)
        found = run(X, weights=u)
        assert_weighted_histogram(found, matrix_of(X, X), bins, u, u, is_upper=True)
        assert_weighted_histogram(run(X, Y, weights=(u, v)), matrix_of(X, Y), bins, u, v)
        assert_same_bits(run(X, Y, weights=[None, v]), run(X, Y, weights=(np.ones(len(X)), v)))
        # The sums are exact, so not even the order of the rows changes a bit.
        assert_same_bits(run(X[::-1], weights=u[::-1], working_memory=0.001, n_jobs=3), found)


def test_every_route_gives_the_same_weighted_sums(monkeypatch):
    X, weights = np.random.default_rng(0).random((5000, 3)), normal(5000)
    run = partial(pairwise_histogram, bins=np.linspace(0, 0.03, 20), weights=weights)
    with recorded_routes() as routes:
        by_tree = run(X)
    assert RouteName.KD_TREE in routes
    # The words are carried after every few blocks.
    monkeypatch.setattr(pair_weights, "MAX_UNCARRIED_PAIRS", 2**20)
    assert_same_bits(run(X[None]), by_tree)
    with recorded_routes() as routes:
        with_far_bin = run(X, bins=[*run.keywords["bins"], 2])
    assert RouteName.FUSED_TILE in routes
    assert_same_bits(with_far_bin[:-1], by_tree)
    assert with_far_bin.sum() == pytest.approx((weights.sum() ** 2 - weights @ weights) / 2, 1e-12)


def test_the_words_of_a_weighted_sum_never_overflow():
    weights = pair_weights.split_weights(np.array([np.nextafter(1, 0)]))
    [product] = weights.factors**2
    sums = pair_weights.ProductSums(None, weights, weights, n_bins=1)
    n_pairs = pair_weights.MAX_UNCARRIED_PAIRS
    for _ in range(8):
        sums.make_room(n_pairs)
        sums.words += np.int64([product, product % 1 * 2**34]) * n_pairs
    assert sums.totals().tolist() == [8 * n_pairs * np.nextafter(1, 0) ** 2]


@pytest.mark.parametrize("metric", ["euclidean", "seuclidean"])
def test_weights_of_a_batch_on_dask_and_as_tensors(metric):
    X, Y, bins = normal(2, 3, 9, 4), normal(3, 7, 4, seed=1), np.linspace(0, 5, 11)
    u, v = normal(2, 1, 9), normal(7)
    run = partial(pairwise_histogram, bins=bins, metric=metric)
    found = run(X, Y, weights=(u, v))
    assert_weighted_histogram(found, matrix_of(X, Y, metric=metric), bins, u, v)
    assert_same_bits(run(X, Y, weights=(torch.tensor(u), v)).numpy(), found)
    for others, weights in ((Y, (u, v)), (None, u)):
        lazy = run(da.from_array(X, chunks=5), others, weights=weights)
        assert lazy.dtype == np.float64
        np.testing.assert_allclose(lazy.compute(), run(X, others, weights=weights), atol=1e-13)
    assert_same_bits(run(X[0, 0, :0], Y[0], weights=(v[:0], v), metric="euclidean"), np.zeros(10))


@pytest.mark.parametrize(
    ("keywords", "patterns"),
    [
        ({"weights": [1, 2]}, [r"weights.*X", r"\(3,\)", r"\(2,\)"]),
        ({"weights": np.ones((2, 3))}, [r"\(3,\)", r"\(2, 3\)"]),
        (
            {"X": np.ones((2, 3, 1)), "weights": np.ones((4, 3))},
            [r"\(3,\)", r"\(2, 3\)", r"\(4, 3\)"],
        ),
        ({"weights": [1, 2, np.inf]}, ["weights", "finite"]),
        ({"weights": list("abc")}, ["weights"]),
        ({"weights": da.ones(3)}, ["weights", "Dask"]),
        ({"weights": torch.ones(3, requires_grad=True)}, ["gradient", "detach"]),
        ({"Y": [[0], [1]], "weights": np.ones(3)}, ["With Y", "pair"]),
        ({"Y": [[0], [1]], "weights": [1, 2]}, ["With Y", "pair"]),
        ({"Y": [[0], [1]], "weights": (None, [1, 2, 3])}, [r"weights\[1\].*Y", r"\(2,\)"]),
    ],
)
def test_bad_weights(keywords, patterns):
    with rejected(*patterns):
        pairwise_histogram(**{"X": [[0], [1], [2]], "bins": [0, 1], **keywords})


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
