"""The forms that are faster than a metric's formula, and fall back to it pair by pair."""

import numpy as np
import pytest

import skdist
from helpers import assert_same_bits
from reference import assert_accurate, distances, error_bound
from registry import PLAIN_CASES
from routes import GUARDED, guarded_form, has_guarded_form, on_fast_path, on_general_path
from samples import GEOMETRIES, awkward, normal


@pytest.fixture
def guarded_cdist(always_guarded):
    return skdist.cdist


def test_the_registry_knows_which_metrics_have_a_guarded_form():
    found = {
        case.metric
        for case in PLAIN_CASES
        if case.metric != "haversine"
        and has_guarded_form(case.metric, 5, np.float64, **case.params(5))
    }
    assert found >= {*GUARDED, "correlation", "hellinger", "mahalanobis", "canberra"}


@pytest.mark.parametrize("metric", GUARDED)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_guard_keeps_the_accuracy_promise(guarded_cdist, geometry, metric, dtype):
    XA, XB = awkward(geometry, 37, 45, 70, dtype)
    assert_accurate(guarded_cdist(XA, XB, metric), XA, XB, metric)


@pytest.mark.parametrize("metric", GUARDED[:3])
@pytest.mark.parametrize("d", [128, 1000, 10_000])
def test_constant_rows_whose_errors_all_point_one_way(guarded_cdist, d, metric, dtype):
    a, b = normal(2, 300, 1, dtype=dtype)
    exact = abs(a.astype(np.longdouble) - b.T) ** (1 if metric == "cityblock" else 2) * d
    exact = np.sqrt(exact) if metric == "euclidean" else exact
    result = guarded_cdist(a.repeat(d, axis=1), b.repeat(d, axis=1), metric)
    assert (abs(result - exact) <= (1e-5 if dtype == np.float32 else 1e-13) * exact).all()


@pytest.mark.parametrize("metric", ["sqeuclidean", "cityblock"])
def test_integers_stay_exact(guarded_cdist, metric, dtype):
    XA, XB = np.random.default_rng(0).integers(10**6, 10**6 + 256, (2, 50, 64))
    exact = (abs(XA[:, None] - XB) ** (1 if metric == "cityblock" else 2)).sum(axis=2)
    assert_same_bits(guarded_cdist(XA, XB, metric, dtype=dtype), exact.astype(dtype))


@pytest.mark.parametrize("metric", GUARDED)
def test_bad_values_spoil_their_own_pairs_alone(guarded_cdist, metric, dtype):
    XA, XB = normal(2, 40, 30, dtype=dtype)
    XA[0, 3] = XB[0, 5] = np.nan
    XA[1, 2] = XB[1, 7] = np.inf
    result, direct = guarded_cdist(XA, XB, metric), skdist.cdist(XA, XB, metric, method="direct")
    assert_same_bits([result[:2], result[:, :2]], [direct[:2], direct[:, :2]])
    assert_accurate(result[2:, 2:], XA[2:], XB[2:], metric)


@pytest.mark.parametrize("metric", GUARDED)
def test_the_guarded_form_repeats_to_the_bit(guarded_cdist, metric, dtype):
    X = normal(2, 301, 40, dtype=dtype)
    X[:, ::3] += 3
    whole = guarded_cdist(X, X, metric)
    assert_same_bits(whole, whole.transpose(0, 2, 1))
    assert_same_bits(guarded_cdist(X, X.copy(), metric, n_jobs=3, working_memory=0.05), whole)
    assert_same_bits(skdist.pdist(X[1], metric, n_jobs=2), whole[1][np.triu_indices(301, 1)])
    chunks = skdist.pairwise_distances_chunked(X[1], metric=metric, working_memory=0.02)
    assert_same_bits(np.vstack(list(chunks)), whole[1])


@pytest.mark.parametrize("metric", GUARDED)
def test_the_route_follows_the_data(tile_runs, metric):
    def last_route(X, **options):
        skdist.cdist(X[:600], X[600:], metric, **options)
        return tile_runs[-1][0]

    X = normal(1200, 128, dtype=np.float32)
    assert last_route(X + 1000) == "guarded"
    assert last_route(X, method="direct") == "direct"
    X[np.random.default_rng(0).random(1200) < 0.5] += 1000
    X -= 500
    assert last_route(X) == "direct"


def test_self_distances_cost_half(tile_runs):
    X = normal(3000, 64, dtype=np.float32)
    skdist.cdist(X, X.copy(), working_memory=0.25)
    assert sum(pairs for _, pairs, _ in tile_runs) < 0.56 * 3000**2


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_shared_divisions_keep_the_accuracy_promise(guarded_cdist, geometry):
    XA, XB = awkward(geometry, 37, 45, 70)
    XA[:, ::3] = XB[:, ::2] = 0
    assert_accurate(guarded_cdist(XA, XB, "canberra"), XA, XB, "canberra")


@pytest.mark.parametrize("exponent", [-1074, -130, -120, -66, -64, -62, 0, 118, 119, 130, 1023])
def test_shared_divisions_at_the_ends_of_their_range(guarded_cdist, exponent):
    X = np.random.default_rng(0).uniform(1, 1.99, (30, 40)) * 2.0**exponent
    X[::2] *= -1
    X[::3], X[1, :20], X[4], X[5, 0] = 0, 0, 1, np.nan
    result = guarded_cdist(X[:15], X, "canberra")
    direct = skdist.cdist(X[:15], X, "canberra", method="direct")
    np.testing.assert_allclose(result, direct, rtol=1e-14)
    assert_same_bits(result[:, :15], result[:, :15].T)


def test_shared_divisions_take_zeros_in_their_stride(tile_runs):
    X = np.maximum(normal(1200, 128), 0)
    skdist.cdist(X[:600], X[600:], "canberra")
    assert {(kind, flagged) for kind, _, flagged in tile_runs} == {("guarded", 0)}


@pytest.mark.parametrize("scale", [1e-15, 1e-20, 1e20, 1e37])
def test_rows_whose_squares_leave_the_range_are_rescaled_all_at_once(tile_runs, path, scale):
    X = normal(1100, 3, dtype=np.float32) * np.float32(scale)
    X[5], X[6], X[7] = X[4], 1, 1e-40
    found = skdist.pdist(X)
    np.testing.assert_allclose(found, skdist.pdist(X, dtype=np.float64), rtol=3e-7)
    kinds, _, flagged = zip(*[run for run in tile_runs if run[0] == "guarded"])
    assert kinds and sum(flagged) < 0.01 * len(found)


@pytest.mark.parametrize("d", [128, 1000, 10_000])
@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_angles_whose_errors_all_point_one_way(guarded_cdist, metric, d, dtype):
    """Rows of three levels repeat each product, and meet at every distance around the guard's."""
    levels = normal(2, 150, 3, dtype=dtype) * np.geomspace(0.01, 3, 150, dtype=dtype)[:, None]
    XA, XB = (levels + np.arange(3, dtype=dtype)).repeat(d // 3, axis=2)
    exact = distances(XA[:, :: d // 3], XB[:, :: d // 3], metric)
    error = abs(guarded_cdist(XA, XB, metric) - exact)
    assert (error <= error_bound(exact, XA, XB, metric, dtype)).all()


def test_close_directions_pass_the_guard_unless_they_are_equal(dtype):
    centres = 10 + normal(8, 64, seed=1).repeat(30, axis=0)
    X = (centres + 0.3 * normal(240, 64)).astype(dtype)
    with guarded_form() as runs:
        found = skdist.cdist(X, X[::-1] * 2, "cosine")
    assert_accurate(found, X, X[::-1] * 2, "cosine")
    assert not found[:, ::-1].diagonal().any()
    # An eighth of the pairs share a cluster, and would fail the guard of sqeuclidean.
    assert runs[-1] == ("guarded", 240**2, 240)


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
@pytest.mark.parametrize("n_clusters", [1, 3])
def test_both_paths_prepare_rows_alike_whichever_route_wins(tile_runs, metric, n_clusters):
    X = normal(n_clusters, 200, seed=1)[np.arange(900) % n_clusters] + 0.01 * normal(900, 200)
    XA, XB = np.float32(X[:430]), np.asfortranarray(X[430:], np.float32)
    found = on_fast_path(skdist.cdist, XA, XB, metric, n_jobs=1)
    assert tile_runs[-1][0] == ("guarded" if n_clusters == 1 else "direct")
    assert_same_bits(found, on_general_path(skdist.cdist, XA, XB, metric))
    assert_accurate(found[:30], XA[:30], XB, metric)


@pytest.mark.parametrize("metric", GUARDED[:3])
@pytest.mark.parametrize("d", [128, 10_000])
def test_the_proven_bound_holds_where_every_addition_loses_its_term(guarded_cdist, d, metric):
    """The manual lists these rows as a limit: all terms but the first are below half an ulp."""
    pattern = np.full(d, 0.99 * (2.0**-24 if metric == "cityblock" else 2.0**-12))
    pattern[0] = 1
    lengths = np.random.default_rng(0).uniform(0.3, 3, (2, 50, 1))
    XA, XB = np.float32(np.concatenate([lengths, -lengths], axis=1) * pattern)
    exact = skdist.cdist(XA, XB, metric, dtype=np.float64, method="direct")
    assert (abs(guarded_cdist(XA, XB, metric) - exact) <= 4e-5 * exact).all()
