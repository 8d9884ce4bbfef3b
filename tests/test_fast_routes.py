"""The routes that depend on a call's size: guarded forms, the int16 screen and the short way."""

import itertools

import numpy as np
import pytest

import skdist
from helpers import assert_graph, assert_same_bits, sorted_neighbors
from reference import assert_accurate
from samples import GEOMETRIES, awkward, normal
from skdist import _guarded_forms
from skdist._cpu import blocks, guarded, short_calls
from skdist._cpu.short_backward import short_backward
from skdist._metrics.steps import Binarize
from skdist._operands import clean
from skdist_kernels.cpu.selections import Nearest
from skdist_kernels.cpu.sort_loop import sort_loop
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
    for name in ("_FEWEST_FEATURES", "FEWEST_GUARDED_ROWS", "_FEWEST_TERMS"):
        monkeypatch.setattr(_guarded_forms, name, 0)
    monkeypatch.setattr(guarded, "_MOST_RECOMPUTED", 1)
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
    X, Y = awkward(geometry, 30, 1800, 17, dtype)
    distances, indices = sorted_neighbors(X, Y, metric=metric)
    found = skdist.kneighbors(X, Y, 7, metric=metric, n_jobs=1)
    assert_same_bits(found, [distances[:, :7], indices[:, :7]])
    assert "screen" in {kind for kind, _, _ in tile_runs}
    radius = distances[0, 5]
    graph = skdist.radius_neighbors(X, Y, radius, metric=metric)
    assert_graph(graph, distances, indices, distances <= radius, len(Y))


@pytest.mark.parametrize("metric", GUARDED)
@pytest.mark.parametrize("d", [1, 33, 700])
def test_outliers_and_corners_do_not_overflow_the_screen(metric, d):
    rng = np.random.default_rng(0)
    X, Y = (rng.standard_normal((n, d)).astype(np.float32) for n in (30, 1100))
    X[::2], Y[5::97] = np.sign(X[::2]) * 1e6, np.sign(Y[5::97]) * 1e6
    Y[7], Y[8] = -X[0], X[0]
    distances, indices = sorted_neighbors(X, Y, metric=metric)
    found = skdist.kneighbors(X, Y, 3, metric=metric, n_jobs=1)
    assert_same_bits(found, [distances[:, :3], indices[:, :3]])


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


def test_duplicates_do_not_pass_a_screen_once_the_list_is_full_of_them(tile_runs):
    Y = normal(5, 24)[np.arange(20_000) % 5]
    skdist.kneighbors(Y[:40], Y, 5, n_jobs=1)
    assert sum(flagged for _, _, flagged in tile_runs) < 0.01 * 40 * 20_000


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


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("n", "m", "d"), [(700, 650, 5), (520, 530, 130), (130, 2100, 130), (2, 3, 9), (40, 50, 70)]
)
def test_the_short_way_gives_the_bits_of_the_general_one(monkeypatch, n, m, d, metric):
    monkeypatch.setattr(blocks, "count_threads", lambda n_jobs: 3)
    XA, XB = awkward("offset", n, m, d, np.float32)
    for layout in (np.asarray, np.asfortranarray):
        short = short_calls.short_call(layout(XA), XB, metric, {})
        assert_same_bits(short, skdist.cdist(XA, XB, metric, n_jobs=1))
    short = short_calls.short_call(XA, None, metric, {})
    assert_same_bits(short, skdist.pdist(XA, metric, n_jobs=1))


@pytest.mark.parametrize("metric", ["euclidean", "hamming", "jaccard"])
def test_the_short_way_converts_lists_and_dtypes_as_the_general_one_does(metric):
    X = np.array([[2**53, 1], [2**53 + 1, 0], [3, 0]])
    kinds = [X, X.tolist(), list(X), X > 0, *(X.astype(dtype) for dtype in ("f4", "f8", "u1"))]
    kinds += [X.clip(0, 9).astype("f2"), list(np.ma.masked_equal(X, 3))]
    for XA, XB in itertools.product(kinds, repeat=2):
        assert_same_bits(skdist.cdist(XA, XB, metric), skdist.cdist(XA, XB, metric, n_jobs=1))
    assert short_calls.short_call([[0, 1]], X / 2, "euclidean", {}) is not None


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("n", "m", "d"), [(1, 1, 1), (5, 3, 4), (20, 30, 70), (0, 3, 2)])
def test_small_batches_go_the_short_way_to_the_same_bits(n, m, d, metric):
    XA, XB = normal(4, n, d), normal(4, m, d, seed=1)[::-1]
    short = [short_calls.short_call(XA, other, metric, {}) for other in (XB, None)]
    general = skdist.cdist(XA, XB, metric, n_jobs=1), skdist.pdist(XA, metric, n_jobs=1)
    assert_same_bits(short, general)


def test_the_short_way_shares_batches_and_backward_passes_among_threads(monkeypatch):
    monkeypatch.setattr(blocks, "count_threads", lambda n_jobs: n_jobs or 3)
    XA, XB = normal(8001, 3, 2), normal(8001, 5, 2, seed=1)
    short = [short_calls.short_call(XA, other, "euclidean", {}) for other in (XB, None)]
    assert_same_bits(short, [skdist.cdist(XA, XB, n_jobs=1), skdist.pdist(XA, n_jobs=1)])
    XA, XB, grad = normal(280, 20), normal(290, 20, seed=1), normal(280, 290)
    short = short_backward(grad, None, "euclidean", {}, XA, XB)
    assert_same_bits(short, skdist.cdist_backward(grad, XA, XB, n_jobs=1))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [1, 6, 29])
def test_small_searches_go_the_short_way_to_the_same_bits(k, metric, dtype):
    X, Y = np.round(normal(2, 30, 3, dtype=dtype))
    X[4] = Y[7] = 0
    for references in (Y, None):
        short = short_calls.short_search(X, references, k, metric, {})
        assert_same_bits(short, skdist.kneighbors(X, references, k, metric=metric, n_jobs=1))


def outcome(call, *args, **options):
    try:
        return call(*args, **options)
    except (TypeError, ValueError) as error:
        return type(error), str(error)


def assert_same_outcome(call, *args, **options):
    short, general = (outcome(call, *args, n_jobs=n_jobs, **options) for n_jobs in (None, 1))
    if isinstance(general, tuple) and isinstance(general[0], type):
        assert short == general
    else:
        assert_same_bits(short, general)


@pytest.mark.parametrize(("metric", "name"), [("euclidean", "w"), ("seuclidean", "V")])
def test_an_array_parameter_is_remembered_by_its_values(metric, name):
    XA, XB = normal(2, 4, 3)
    w = np.array([1.0, 2, 3])
    for _ in range(2):
        w[0] += 1
        listed = skdist.cdist(XA, XB, metric, n_jobs=1, **{name: w.tolist()})
        assert_same_bits(short_calls.short_call(XA, XB, metric, {name: w}), listed)
        assert_same_bits(skdist.cdist(XA, XB, metric, n_jobs=1, **{name: w}), listed)
    for other in (w[::-1], w.view(int), w.astype(">f8"), w[None], w[1:], -w, w * 1j, None):
        assert_same_outcome(skdist.cdist, XA, XB, metric, **{name: other})


def test_a_remembered_matrix_follows_its_values():
    (XA, XB), VI = normal(2, 4, 3), np.eye(3)
    for _ in range(2):
        VI[0, 0] += 1
        listed = skdist.cdist(XA, XB, "mahalanobis", VI=VI.tolist())
        assert_same_bits(skdist.cdist(XA, XB, "mahalanobis", VI=VI), listed)


@pytest.mark.parametrize(
    ("n", "m", "d"), [(1, 1, 1), (0, 4, 3), (4, 0, 3), (31, 30, 12), (3, 401, 5), (800, 900, 50)]
)
def test_the_short_way_centres_mahalanobis_as_the_general_one_does(n, m, d, dtype):
    VI = np.eye(d) + 0.5
    for offset in (1e4, -3e5):  # The second call must not keep the first one's centre.
        XA, XB = (normal(rows, d, dtype=dtype, seed=rows) + offset for rows in (n, m))
        XB[2:3, 0] = np.nan
        for layout in (np.asarray, np.asfortranarray, lambda rows: np.nan_to_num(rows).astype(int)):
            a, b = layout(XA), layout(XB)
            short = [short_calls.short_call(a, y, "mahalanobis", {"VI": VI}) for y in (b, None)]
            options = {"metric": "mahalanobis", "VI": VI, "n_jobs": 1}
            assert_same_bits(short, [skdist.cdist(a, b, **options), skdist.pdist(a, **options)])


def test_other_small_calls_centre_mahalanobis_too():
    (XA, XB), options = normal(2, 5, 3) + 1e9, {"metric": "mahalanobis", "VI": np.eye(3) + 0.5}
    assert_same_outcome(skdist.cdist, XA[None], XB[None], **options)
    assert_same_outcome(skdist.kneighbors, XA, XB, 2, **options)
    assert_same_outcome(skdist.cdist_backward, normal(5, 5), XA, XB, **options)
    for VI in (-np.eye(3), np.eye(2), np.full((3, 3), np.nan)):
        assert_same_outcome(skdist.cdist, XA, XB, "mahalanobis", VI=VI)


def test_the_short_way_leaves_values_that_need_a_closer_look():
    X = np.array([[1, 2], [0, 2]])
    assert short_calls.short_call(X, X, "hamming", {}) is not None
    for large in (X + 2**53, -X - 2**53, X.astype("u8") + 2**63):
        assert_same_bits(skdist.pdist(large, "hamming"), np.array([0.5]))
    for rows in (X, X.astype("u1")):
        assert_same_outcome(skdist.pdist, rows, "jaccard", n_bits=16)
    for XB in (X / 2, X - 0.5, np.where(X, X, np.nan)):
        assert_same_outcome(skdist.cdist, X / 2, XB, "jensenshannon")


@pytest.mark.parametrize("width", [0, 1, 31, 32, 33, 75])
def test_truths_are_packed_as_numpy_packs_them(width):
    X = np.round(normal(2, 5, width))
    for rows in (X, X != 0, X.astype("i1"), np.asfortranarray(X != 0), X[0].astype("i2")):
        expected = Binarize(width, to_words=True).apply(np.packbits(rows != 0, axis=-1))
        assert_same_bits(Binarize(None, to_words=True).apply(rows), expected)


def test_the_short_way_fills_out_as_the_general_one_does():
    (XA, XB), out = normal(2, 3, 3), np.empty((3, 3))
    assert short_calls.short_call_into(out, XA, XB, "euclidean", {}) is out
    assert_same_bits(out, skdist.cdist(XA, XB, n_jobs=1))
    for other in (XB, out.T, out[:2], out[None], out.astype("f4"), np.broadcast_to(out, (3, 3))):
        assert_same_outcome(lambda **options: skdist.cdist(XA, XB, **options).copy(), out=other)
    whole = XA.astype(int)
    assert_same_outcome(skdist.cdist, whole, whole, out=whole.copy())


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("n", "m", "d"), [(2, 1, 1), (11, 9, 10), (131, 7, 3), (14, 140, 20)])
def test_small_backward_passes_go_the_short_way_to_the_same_bits(n, m, d, metric):
    XA, XB = np.asfortranarray(normal(n, d)), normal(m, d, seed=1)
    XB[0] = XA[0]
    for forward, backward, *inputs in (
        (skdist.cdist, skdist.cdist_backward, XA, XB),
        (skdist.pdist, skdist.pdist_backward, XA),
    ):
        distances = forward(*inputs, metric)
        grad = normal(*distances.shape, dtype=np.float32)[::-1]
        for given in (None, distances):
            general = backward(grad, *inputs, metric, distances=given, n_jobs=1)
            short = short_backward(grad, given, metric, {}, *inputs)
            assert_same_bits(short, general if len(inputs) == 2 else [general])


def test_small_backward_passes_fail_as_the_general_ones_do():
    (XA, XB), grad = normal(2, 3, 2), normal(3, 3)
    for arguments, options in (
        ((grad[:2], XA, XB), {}),
        ((grad[0], XA, XB), {}),
        ((grad, XA, XB[:, :1]), {}),
        ((grad, XA, None), {}),
        ((grad, XA, XB, "jaccard"), {}),
        ((grad, XA, XB), {"distances": grad[0]}),
        ((grad, XA, XB), {"p": 3}),
    ):
        assert_same_outcome(skdist.cdist_backward, *arguments, **options)
    assert short_backward(grad, None, "minkowski", {"p": 50}, *np.float32([XA, XB])) is None


def test_a_few_long_lists_go_the_short_way_to_the_same_bits():
    Y, k = np.round(normal(400, 3)), Nearest.LONGEST_SORTED + 1
    short = short_calls.short_search(Y[:5], Y, k, "euclidean", {})
    assert_same_bits(short, skdist.kneighbors(Y[:5], Y, k, n_jobs=1))


def test_rows_are_sorted_however_their_values_are_spread(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    ends = [[], [np.nan], [np.inf], [-np.inf, np.nan], [info.max, -info.max], [1e9], [0, -0.0]]
    rows = [
        rng.permutation(np.append(values[:size], extra * 3))
        for values in (normal(700), np.round(normal(700)), np.ones(700), normal(700) * info.tiny)
        for size in (0, 1, 2, 9, 700)
        for extra in ends
    ]
    rows += [normal(2**14), normal(2**14 + 1)]
    sizes = list(map(len, rows))
    values, indices = np.concatenate(rows).astype(dtype), rng.permutation(sum(sizes))
    order = np.lexsort([indices, values, np.arange(len(rows)).repeat(sizes)])
    expected = values[order], indices[order]
    sort_loop(values.dtype, indices.dtype)(values, indices, np.cumsum([0, *sizes]))
    assert_same_bits([values, indices], expected)


def test_the_short_way_leaves_self_distances_that_can_be_halved():
    X = normal(700, 20, dtype=np.float32)
    assert short_calls.short_call(X, X[::-1].copy(), "euclidean", {}) is not None
    assert short_calls.short_call(X, X.copy(), "euclidean", {}) is None


@pytest.mark.parametrize("few", [1, 3, 5])
@pytest.mark.parametrize("d", [3, 70])
def test_a_few_rows_on_either_side_of_many(few, d, dtype):
    X, Y = abs(normal(2, 4100, d, dtype=dtype))
    for metric in ["euclidean", "kl_divergence"][: 1 + (dtype == np.float64)]:
        wide, tall = (skdist.cdist(*pair, metric) for pair in ((X[:11], Y), (X, Y[:11])))
        assert_same_bits(skdist.cdist(X[:few], Y, metric), wide[:few])
        assert_same_bits(skdist.cdist(X, Y[:few], metric), tall[:, :few])
        batched = skdist.cdist(X.reshape(2, -1, d), Y[:few], metric)
        assert_same_bits(batched.reshape(-1, few), tall[:, :few])


@pytest.mark.parametrize(("n", "m", "d"), [(1, 1, 3), (1, 1, 70), (1, 3, 9), (4, 1, 2), (4, 4, 3)])
def test_many_items_of_a_few_pairs(n, m, d):
    XA, XB = normal(403, n, d), normal(403, m, d, seed=1)
    XB[5, 0], XB[7] = XA[5, 0], XB[7] * 1e200
    expected = np.stack([skdist.cdist(*item) for item in zip(XA, XB, strict=True)])
    for n_jobs in (None, 1):
        assert_same_bits(skdist.cdist(XA, XB, n_jobs=n_jobs), expected)


@pytest.mark.parametrize("shape", [(4099, 1), (1367, 3), (131, 37), (2, 2049), (3, 70, 21)])
def test_columns_that_lie_side_by_side_are_transposed(shape, dtype):
    X = normal(*shape, dtype=dtype)
    by_columns = np.ascontiguousarray(X.swapaxes(-1, -2)).swapaxes(-1, -2)
    assert_same_bits(clean(by_columns, X.dtype), X)
