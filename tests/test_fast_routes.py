"""The routes that only large calls take: the guarded forms and the int16 screen."""

import numpy as np
import pytest

import skdist
from helpers import assert_graph, assert_same_bits, sorted_neighbors
from reference import assert_accurate
from samples import GEOMETRIES, awkward, normal
from skdist import _product_form
from skdist._cpu import dense
from skdist._cpu.short_calls import short_call
from skdist_kernels.cpu.tile_loop import TileLoop

GUARDED = ["euclidean", "sqeuclidean", "cityblock", "cosine"]


@pytest.fixture
def tile_runs(monkeypatch):
    """For each run of the tile loop: its kind, its pairs, and the pairs that it flagged."""
    runs, call = [], TileLoop.__call__

    def recorded(loop, x, y, table, sink, screened=None):
        flagged = call(loop, x, y, table, sink, screened)
        kind = "screen" if screened else "guarded" if loop.tiled.any_order else "direct"
        runs.append((kind, x.shape[1] * y.shape[1], flagged))
        return flagged

    monkeypatch.setattr(TileLoop, "__call__", recorded)
    return runs


@pytest.fixture
def always_guarded(monkeypatch, tile_runs):
    for name in ("_PRODUCT_FEATURES", "_PRODUCT_ROWS", "_PRODUCT_TERMS"):
        monkeypatch.setattr(_product_form, name, 0)
    monkeypatch.setattr(dense, "_MOST_RECOMPUTED", 1)
    yield
    assert "guarded" in {kind for kind, _, _ in tile_runs}


@pytest.fixture
def guarded_cdist(always_guarded):
    # Any option keeps a small call off the short path.
    return lambda *args, n_jobs=1, **options: skdist.cdist(*args, n_jobs=n_jobs, **options)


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
    skdist.cdist(X, X.copy(), working_memory=0.5)
    assert sum(pairs for _, pairs, _ in tile_runs) < 0.56 * 3000**2


@pytest.mark.parametrize("metric", GUARDED)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_screen_never_changes_a_search(tile_runs, geometry, metric, dtype):
    X, Y = awkward(geometry, 30, 1100, 9, dtype)
    distances, indices = sorted_neighbors(X, Y, metric=metric)
    assert_same_bits(skdist.kneighbors(X, Y, 7, metric=metric), [distances[:, :7], indices[:, :7]])
    radius = distances[0, 5]
    graph = skdist.radius_neighbors(X, Y, radius, metric=metric)
    assert_graph(graph, distances, indices, distances <= radius, len(Y))
    assert "screen" in {kind for kind, _, _ in tile_runs}


@pytest.mark.parametrize("metric", GUARDED)
@pytest.mark.parametrize("d", [1, 33, 700])
def test_outliers_and_corners_do_not_overflow_the_screen(metric, d):
    rng = np.random.default_rng(0)
    X, Y = (rng.standard_normal((n, d)).astype(np.float32) for n in (30, 1100))
    X[::2], Y[5::97] = np.sign(X[::2]) * 1e6, np.sign(Y[5::97]) * 1e6
    Y[7], Y[8] = -X[0], X[0]
    distances, indices = sorted_neighbors(X, Y, metric=metric)
    assert_same_bits(skdist.kneighbors(X, Y, 3, metric=metric), [distances[:, :3], indices[:, :3]])


@pytest.mark.parametrize("metric", GUARDED)
def test_the_screen_rules_out_nearly_every_pair(tile_runs, metric):
    skdist.kneighbors(normal(40, 24) + 100, normal(20_000, 24, seed=1) + 100, 5, metric=metric)
    assert {kind for kind, _, _ in tile_runs} == {"screen"}
    assert sum(flagged for _, _, flagged in tile_runs) < 0.01 * 40 * 20_000


def test_a_screen_that_cannot_tell_pairs_apart_is_dropped(tile_runs):
    Y = normal(40_000, 8)
    Y[np.random.default_rng(0).random(len(Y)) < 0.5] += 1e9
    skdist.kneighbors(Y[:40], Y, 3, n_jobs=1, working_memory=4)
    assert (tile_runs[0][0], tile_runs[-1][0]) == ("screen", "direct")


@pytest.mark.parametrize("metric", GUARDED)
def test_the_short_path_ends_before_the_guarded_form_begins(metric):
    """Or the bits of a call would depend on whether it names an option."""
    n = _product_form._PRODUCT_ROWS
    X = normal(n, _product_form._PRODUCT_TERMS // n**2, dtype=np.float32)
    assert short_call(X, None, metric, {}) is None
