"""The accuracy promise, against the extended-precision reference."""

import numpy as np
import pytest

import reference
import skdist
from reference import MINKOWSKI_FAMILY, assert_accurate
from registry import ALL_CASES, PLAIN_CASES, for_each, plain_cases
from routes import on_every_route
from samples import (
    FEW_QUERIES,
    GEOMETRIES,
    NARROW_TILES,
    PAIRS,
    WIDE_TILES,
    Case,
    awkward,
    normal,
    rows,
)

ROUTES = (PAIRS, FEW_QUERIES, NARROW_TILES, WIDE_TILES)


def check(XA, XB, metric, every=1, **params):
    """Check cdist on every route; ``every`` thins the rows given to the reference."""
    for result in on_every_route(skdist.cdist, XA, XB, metric, **params):
        assert_accurate(result[::every], XA[::every], XB, metric, **params)


@for_each(ALL_CASES)
def test_ordinary_data(case, dtype):
    for shape in ROUTES:
        XA, XB, params = case.operands(*shape, dtype)
        for result in on_every_route(skdist.cdist, XA, XB, case.metric, dtype=dtype, **params):
            assert result.dtype == dtype
            assert_accurate(result, XA, XB, case.metric, **params)


@for_each(PLAIN_CASES)
def test_near_duplicates(case, dtype):
    for n, _, d in (PAIRS, WIDE_TILES):
        X = case.rows(n, d, dtype)
        gaps = np.geomspace(np.finfo(dtype).eps / 8, 0.01, n)[:, None]
        Y = (X * (1 - gaps * abs(normal(*X.shape, seed=1)))).astype(dtype)
        check(X, Y, case.metric, **case.params(d))


@pytest.mark.parametrize("geometry", GEOMETRIES)
@for_each(
    [
        *plain_cases(*MINKOWSKI_FAMILY, "nan_euclidean", "cosine", "correlation"),
        Case("euclidean", ("w",)),
    ]
)
def test_any_offset_scale_or_clustering(case, geometry, dtype):
    for n, m, d in ROUTES:
        XA, XB = awkward(geometry, n, m, d, dtype)
        if case.metric == "nan_euclidean":
            XA[::2, 1] = XB[::3, 2] = np.nan
        check(XA, XB, case.metric, **case.params(d))


@pytest.mark.parametrize("geometry", ["offset", "far_clusters", "near_duplicates"])
def test_self_distances_of_awkward_data(geometry, dtype):
    X, _ = awkward(geometry, 101, 0, 40, dtype)
    for metric in ("sqeuclidean", "cosine"):
        for function in (skdist.pdist, skdist.pairwise_distances):
            for result in on_every_route(function, X, None, metric):
                assert_accurate(result, X, None, metric)


@for_each([case for case in PLAIN_CASES if case.metric not in ("haversine", "mahalanobis")])
def test_ten_thousand_repeating_features(case, dtype):
    # Equal terms round the same way at every step, so the errors of a sum add up.
    XA, XB = (np.tile(case.rows(48, 4, dtype, seed), 2500) for seed in (0, 1))
    params = case.params(10_000)
    for result in on_every_route(skdist.cdist, XA, XB, case.metric, **params):
        assert_accurate(result[::16, ::8], XA[::16], XB[::8], case.metric, **params)
    result = skdist.cdist(XA[:2], XB[:3], case.metric, **params)
    assert_accurate(result, XA[:2], XB[:3], case.metric, **params)


@pytest.mark.parametrize("d", [16, 31, 32, 33, 127, 128, 129, 256, 1023, 1025, 4096, 10_000])
@pytest.mark.parametrize("metric", ["sqeuclidean", "cityblock"])
def test_constant_rows(metric, d, dtype):
    a, b = normal(64, 1, dtype=dtype), normal(67, 1, dtype=dtype, seed=1)
    for n in (2, 64):
        for result in on_every_route(skdist.cdist, a[:n].repeat(d, 1), b.repeat(d, 1), metric):
            # d equal features are one feature of weight d.
            assert_accurate(result, a[:n], b, metric, w=[d])


def test_wide_mahalanobis(dtype):
    (case,) = plain_cases("mahalanobis")
    XA, XB, params = case.operands(50, 53, 300, dtype)
    check(XA, XB, "mahalanobis", every=25, **params)


@pytest.mark.parametrize("offset", [0, 1_000_003])
@pytest.mark.parametrize(("metric", "power"), [("sqeuclidean", 2), ("cityblock", 1)])
def test_integer_data_is_exact(metric, power, offset, dtype):
    limit = 2 ** (22 if dtype == np.float32 else 51)
    rng = np.random.default_rng(0)
    for n, m, d in (*ROUTES, (50, 53, 300)):
        # This spread puts the distances on both sides of the limit.
        spread = int((3 * power * limit / d) ** (1 / power))
        XA, XB = (rng.integers(0, spread, (k, d)) + offset for k in (n, m))
        exact = (abs(XA[:, None] - XB) ** power).sum(axis=2)
        promised = exact < limit
        assert promised.any()
        for result in on_every_route(skdist.cdist, XA.astype(dtype), XB.astype(dtype), metric):
            np.testing.assert_array_equal(result[promised], exact[promised])


@pytest.mark.parametrize("p", [0, 0.125, 0.5, 0.875, 1, 1.5, 2, 3, 7.25, 200, 1e6, np.inf])
def test_every_p(p, dtype):
    for geometry in ("duplicates", "near_duplicates", "every_scale", "tiny"):
        for shape in (PAIRS, NARROW_TILES, FEW_QUERIES):
            check(*awkward(geometry, *shape, dtype), "minkowski", p=p)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 200, np.inf])
def test_weights_at_each_kind_of_p(p):
    XA, XB, params = Case("minkowski", ("w",)).operands(*NARROW_TILES)
    XA[:, 0] = XB[0, 0]
    # The largest gap has no weight, so it must not set the scale.
    XA[:, params["w"] == 0] *= 1e6
    check(XA, XB, "minkowski", p=p, **params)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
def test_weights_of_very_different_sizes(metric, dtype):
    for n, m, d in (PAIRS, WIDE_TILES):
        w = np.geomspace(1e-12, 1e12, d).astype(dtype)
        check(*awkward("offset", n, m, d, dtype), metric, w=w)


@pytest.mark.parametrize("boxsize", [3, [3, 0, 5, 0, 3, 4, 7]], ids=["scalar", "open_axes"])
def test_boxsize_forms(boxsize, dtype):
    XA, XB = (normal(n, 7, dtype=dtype, seed=n) % 3 for n in (29, 43))
    check(XA, XB, "euclidean", boxsize=boxsize)
    check(XA[:3], XB[:4], "euclidean", boxsize=boxsize)


def test_boxsize_wraps_queries_from_outside_the_box(dtype):
    XA, XB, params = Case("euclidean", ("boxsize",)).operands(*NARROW_TILES, dtype)
    check(7 * XA - 9, XB, "euclidean", **params)


def test_weights_and_boxsize_together():
    XA, XB, params = Case("euclidean", ("w", "boxsize", "squared")).operands(*NARROW_TILES)
    check(XA, XB, "euclidean", **params)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "gower"])
def test_estimated_parameters(metric, dtype):
    XA, XB = 2 * rows(metric, 60, 5, dtype), rows(metric, 70, 5, dtype, seed=1)
    check(XA, XB, metric)
    assert_accurate(skdist.pdist(XA, metric), XA, None, metric)
    assert_accurate(skdist.pairwise_distances(XA, metric=metric), XA, None, metric)


@for_each(plain_cases("seuclidean", "mahalanobis"))
def test_whitening_far_from_the_origin(case, dtype):
    XA, XB = awkward("offset", 60, 70, 5, dtype)
    check(XA, XB, case.metric, **case.params(5))
    check(XA, XB, case.metric)


def test_haversine_at_antipodes_poles_and_the_date_line(dtype):
    places = rows("haversine", 30, 2)
    nudges = np.geomspace(1e-16, 1e-2, 30)[:, None]
    antipodes = places * [-1, 1] - np.sign(places) * [0, np.pi] * (1 - nudges)
    corners = np.array([[1, 0], [-1, 0], [1, 1], [0, 1], [0, -1]]) * [np.pi / 2, np.pi]
    X = np.vstack([places, antipodes, corners * (1 - 1e-7)]).astype(dtype)
    check(X, X[::-1], "haversine")
    check(X[25:30], X[55:], "haversine")


@pytest.mark.parametrize("metric", reference.DISTRIBUTION_METRICS)
def test_distributions_with_zeros_and_lopsided_rows(metric, dtype):
    n, m, d = NARROW_TILES
    X = rows("hellinger", n + m, d) ** 9 * np.geomspace(1e-8, 1e8, n + m)[:, None]
    X[[0, n]], X[[1, n + 1]] = np.eye(d)[:2]
    X = X.astype(dtype)
    check(X[:n], X[n:], metric)
    check(X[:7], X[n : n + 9], metric)


@pytest.mark.parametrize("geometry", ["huge_squares", "tiny_squares", "offset", "every_scale"])
@pytest.mark.parametrize("metric", ["braycurtis", "canberra", "hellinger", "jensenshannon"])
def test_scale_free_metrics_at_any_scale(metric, geometry, dtype):
    for shape in (PAIRS, NARROW_TILES):
        check(*map(abs, awkward(geometry, *shape, dtype)), metric)
