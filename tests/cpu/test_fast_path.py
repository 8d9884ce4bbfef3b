"""The fast path gives the bits and the errors of the general one."""

import itertools
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import skdist
from costs import changed_costs
from helpers import assert_same_bits, rejected
from registry import ALL_CASES, for_each
from routes import on_fast_path, on_general_path
from samples import awkward, normal
from skdist._backends.cpu import blocks, fast_path
from skdist._core.filters import Filter
from skdist._core.requests import Matrix, Request
from skdist._core.searches import KNearest
from skdist._metrics import METRICS, registry
from skdist._utils.options import RawOptions
from skdist._utils.routes import RouteName, recorded_routes
from skdist_kernels.cpu.sinks.selections import Nearest


def assert_same_on_both(function, *args, is_fast=True, **keywords):
    """Compare the paths, and check which one a call takes when it has the choice."""
    expected = on_general_path(function, *args, **keywords)
    assert_same_bits(function(*args, **keywords), expected)
    with nullcontext() if is_fast else pytest.raises(AssertionError, match="general path"):
        on_fast_path(function, *args, **keywords)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("n", "m", "d"), [(700, 650, 5), (520, 530, 130), (130, 2100, 130), (2, 3, 9), (40, 50, 70)]
)
def test_the_fast_path_gives_the_bits_of_the_general_one(monkeypatch, n, m, d, metric):
    monkeypatch.setattr(blocks, "count_threads", lambda n_jobs: 3)
    XA, XB = awkward("offset", n, m, d, np.float32)
    for layout in (np.asarray, np.asfortranarray):
        assert_same_on_both(skdist.cdist, layout(XA), XB, metric)
    assert_same_on_both(skdist.pdist, XA, metric)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_jobs": 1, "working_memory": 64},
        {"device": "cpu"},
        {"method": "direct", "dtype": np.float64},
    ],
)
@for_each([case for case in ALL_CASES if case.metric != "gower"])
def test_every_metric_takes_the_fast_path_under_both_conventions(case, options):
    X, Y, params = case.operands(20, 30, 8)
    if np.isfinite(X).all():
        assert_same_on_both(skdist.pairwise_distances, X, Y, case.metric, **options, **params)
        assert_same_on_both(skdist.pairwise_distances, X, None, case.metric, **options, **params)
    assert_same_on_both(skdist.cdist, X, Y, case.metric, **options, **params)


@pytest.mark.parametrize("mode", ["distance", "kernel", "knn"])
def test_the_transformer_takes_the_fast_path(mode):
    fitted = skdist.PairwiseDistanceTransformer("seuclidean", mode=mode, n_jobs=2).fit(
        normal(30, 8)
    )
    assert_same_on_both(lambda X: sparse.csr_array(fitted.transform(X)).toarray(), normal(3, 8))


@pytest.mark.parametrize(
    "options", [{"working_memory": 1}, {"working_memory": 63.9}, {"progress": True}]
)
def test_some_options_need_the_general_path(options):
    assert_same_on_both(skdist.pdist, normal(4, 3), is_fast=False, **options)


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("n_jobs", 1, True), ("n_jobs", 1, 1.0), ("progress", False, 0)]
)
def test_a_bad_option_is_not_taken_for_an_equal_good_one(name, good, bad):
    on_fast_path(skdist.pdist, normal(4, 3), **{name: good})
    with rejected(name):
        skdist.pdist(normal(4, 3), **{name: bad})


def test_a_call_binds_its_metric_once_on_either_path(monkeypatch):
    built, X, w = [], normal(4, 3), np.array([1.0, 2, 77])
    spec = replace(
        METRICS["cityblock"],
        build=lambda context, **params: (
            built.append(0) or METRICS["cityblock"].build(context, **params)
        ),
    )
    monkeypatch.setitem(registry._BY_NAME, "counted", spec)
    for path in (on_fast_path, on_general_path):
        built.clear()
        path(lambda: [skdist.cdist(X, X, "counted", w=w) for _ in range(3)])
        assert len(built) == 1


@pytest.mark.parametrize("metric", ["euclidean", "hamming", "jaccard"])
def test_the_fast_path_converts_lists_and_dtypes_as_the_general_one_does(metric):
    X = np.array([[2**53, 1], [2**53 + 1, 0], [3, 0]])
    kinds = [X, X.tolist(), list(X), X > 0, *(X.astype(dtype) for dtype in ("f4", "f8", "u1"))]
    kinds += [X.clip(0, 9).astype("f2"), list(np.ma.masked_equal(X, 3))]
    for XA, XB in itertools.product(kinds, repeat=2):
        assert_same_bits(
            skdist.cdist(XA, XB, metric), on_general_path(skdist.cdist, XA, XB, metric)
        )
    assert_same_on_both(skdist.cdist, [[0, 1]], X / 2)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("n", "m", "d"), [(1, 1, 1), (5, 3, 4), (20, 30, 70), (0, 3, 2)])
def test_small_batches_take_the_fast_path_to_the_same_bits(n, m, d, metric):
    XA, XB = normal(4, n, d), normal(4, m, d, seed=1)[::-1]
    assert_same_on_both(skdist.cdist, XA, XB, metric, is_fast=n > 0)
    assert_same_on_both(skdist.pdist, XA, metric, is_fast=n > 1)


def test_the_fast_path_shares_batches_and_backward_passes_among_threads(monkeypatch):
    monkeypatch.setattr(blocks, "count_threads", lambda n_jobs: n_jobs or 3)
    XA, XB = normal(8001, 3, 2), normal(8001, 5, 2, seed=1)
    assert_same_on_both(skdist.cdist, XA, XB)
    assert_same_on_both(skdist.pdist, XA)
    XA, XB, grad = normal(280, 20), normal(290, 20, seed=1), normal(280, 290)
    assert_same_on_both(skdist.cdist_backward, grad, XA, XB)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [1, 6, 29])
def test_small_searches_take_the_fast_path_to_the_same_bits(k, metric, dtype):
    X, Y = np.round(normal(2, 30, 3, dtype=dtype))
    X[4] = Y[7] = 0
    for references in (Y, None):
        assert_same_on_both(skdist.kneighbors, X, references, k, metric=metric)


def outcome(call, *args, **options):
    try:
        return call(*args, **options)
    except (TypeError, ValueError) as error:
        return type(error), str(error)


def assert_same_outcome(call, *args, **options):
    fast, general = (
        outcome(call, *args, **options),
        on_general_path(outcome, call, *args, **options),
    )
    if isinstance(general, tuple) and isinstance(general[0], type):
        assert fast == general
    else:
        assert_same_bits(fast, general)


@pytest.mark.parametrize(("metric", "name"), [("euclidean", "w"), ("seuclidean", "V")])
def test_an_array_parameter_is_cached_by_its_values(metric, name):
    XA, XB = normal(2, 4, 3)
    w = np.array([1.0, 2, 3])
    for _ in range(2):
        w[0] += 1
        listed = skdist.cdist(XA, XB, metric, **{name: w.tolist()})
        assert_same_bits(on_fast_path(skdist.cdist, XA, XB, metric, **{name: w}), listed)
        assert_same_bits(on_general_path(skdist.cdist, XA, XB, metric, **{name: w}), listed)
    for other in (w[::-1], w.view(int), w.astype(">f8"), w[None], w[1:], -w, w * 1j, None):
        assert_same_outcome(skdist.cdist, XA, XB, metric, **{name: other})


def test_a_cached_matrix_follows_its_values():
    (XA, XB), VI = normal(2, 4, 3), np.eye(3)
    for _ in range(2):
        VI[0, 0] += 1
        listed = skdist.cdist(XA, XB, "mahalanobis", VI=VI.tolist())
        assert_same_bits(skdist.cdist(XA, XB, "mahalanobis", VI=VI), listed)


@pytest.mark.parametrize(
    ("n", "m", "d"), [(1, 1, 1), (0, 4, 3), (4, 0, 3), (31, 30, 12), (3, 401, 5), (800, 900, 50)]
)
def test_the_fast_path_centres_mahalanobis_as_the_general_one_does(n, m, d, dtype):
    VI = np.eye(d) + 0.5
    for offset in (1e4, -3e5):  # The second call must not keep the first one's centre.
        XA, XB = (normal(rows, d, dtype=dtype, seed=rows) + offset for rows in (n, m))
        XB[2:3, 0] = np.nan
        for layout in (np.asarray, np.asfortranarray, lambda rows: np.nan_to_num(rows).astype(int)):
            a, b = layout(XA), layout(XB)
            assert_same_on_both(skdist.cdist, a, b, "mahalanobis", VI=VI, is_fast=n * m > 0)
            assert_same_on_both(skdist.pdist, a, "mahalanobis", VI=VI, is_fast=n > 1)


def test_other_small_calls_centre_mahalanobis_too():
    (XA, XB), options = normal(2, 5, 3) + 1e9, {"metric": "mahalanobis", "VI": np.eye(3) + 0.5}
    assert_same_outcome(skdist.cdist, XA[None], XB[None], **options)
    assert_same_outcome(skdist.kneighbors, XA, XB, 2, **options)
    assert_same_outcome(skdist.cdist_backward, normal(5, 5), XA, XB, **options)
    for VI in (-np.eye(3), np.eye(2), np.full((3, 3), np.nan)):
        assert_same_outcome(skdist.cdist, XA, XB, "mahalanobis", VI=VI)


def test_the_fast_path_leaves_values_that_need_a_closer_look():
    X = np.array([[1, 2], [0, 2]])
    assert_same_on_both(skdist.cdist, X, X, "hamming")
    for large in (X + 2**53, -X - 2**53, X.astype("u8") + 2**63):
        assert_same_bits(skdist.pdist(large, "hamming"), np.array([0.5]))
    for rows in (X, X.astype("u1")):
        assert_same_outcome(skdist.pdist, rows, "jaccard", n_bits=16)
    for XB in (X / 2, X - 0.5, np.where(X, X, np.nan)):
        assert_same_outcome(skdist.cdist, X / 2, XB, "jensenshannon")


def test_the_fast_path_fills_out_as_the_general_one_does():
    (XA, XB), out = normal(2, 3, 3), np.empty((3, 3))
    assert on_fast_path(skdist.cdist, XA, XB, out=out) is out
    assert_same_bits(out, on_general_path(skdist.cdist, XA, XB))
    for other in (XB, out.T, out[:2], out[None], out.astype("f4"), np.broadcast_to(out, (3, 3))):
        assert_same_outcome(lambda **options: skdist.cdist(XA, XB, **options).copy(), out=other)
    whole = XA.astype(int)
    assert_same_outcome(skdist.cdist, whole, whole, out=whole.copy())


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("n", "m", "d"), [(2, 1, 1), (11, 9, 10), (131, 7, 3), (14, 140, 20)])
def test_small_backward_passes_take_the_fast_path_to_the_same_bits(n, m, d, metric):
    XA, XB = np.asfortranarray(normal(n, d)), normal(m, d, seed=1)
    XB[0] = XA[0]
    for forward, backward, *inputs in (
        (skdist.cdist, skdist.cdist_backward, XA, XB),
        (skdist.pdist, skdist.pdist_backward, XA),
    ):
        distances = forward(*inputs, metric)
        grad = normal(*distances.shape, dtype=np.float32)[::-1]
        for given in (None, distances):
            assert_same_on_both(backward, grad, *inputs, metric, distances=given)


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
    narrow = np.float32([XA, XB])
    assert_same_on_both(skdist.cdist_backward, grad, *narrow, "minkowski", p=50, is_fast=False)


def test_a_few_long_lists_take_the_fast_path_to_the_same_bits():
    Y, k = np.round(normal(400, 3)), Nearest.MAX_SORTED + 1
    assert_same_on_both(skdist.kneighbors, Y[:5], Y, k)


def test_the_fast_path_leaves_self_distances_that_can_be_halved():
    X = normal(700, 20, dtype=np.float32)
    assert_same_on_both(skdist.cdist, X, X[::-1].copy())
    assert_same_on_both(skdist.cdist, X, X.copy(), is_fast=False)


@pytest.mark.parametrize("n_threads", [2, 5, 16])
@pytest.mark.parametrize(("n", "m"), [(401, 390), (3, 9001), (9001, 7), (40, 41)])
def test_the_blocks_of_any_number_of_threads_cover_the_result(n, m, n_threads):
    XA, XB = normal(n, 3), normal(m, 3, seed=1)
    with changed_costs(blocks={"min_threaded_ns": 1000, "thread_serial_ns": 1}):
        calls = [(skdist.cdist, XA, XB), (skdist.pdist, XA[:401])] if n > 3 else []
        for function, *inputs in [(skdist.cdist, XB, XA), *calls]:
            expected = on_general_path(function, *inputs)
            out = np.full_like(expected, np.nan)
            assert_same_bits(on_fast_path(function, *inputs, out=out, n_jobs=n_threads), expected)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_table_of_costs_switches_the_fast_path(is_enabled):
    X = normal(4, 3)
    for call in (
        lambda: skdist.cdist(X, X),
        lambda: skdist.pdist(X[None]),
        lambda: skdist.paired_distances(X, X),
        lambda: skdist.kneighbors(X, X, 2),
        lambda: skdist.pdist_backward(np.ones(6), X),
    ):
        with changed_costs(fast_path={"is_enabled": is_enabled}), recorded_routes() as routes:
            call()
        assert (RouteName.FAST_PATH in routes) == is_enabled


def test_the_door_hands_on_what_it_cannot_honour():
    X = normal(4, 3)

    def run(request):
        return fast_path.run(request, (X, X), "euclidean", {}, RawOptions(), sklearn=True)

    assert run(Matrix()) is not None and run(KNearest(1)) is not None
    groups = np.array([0, 0, 1, 1], np.int32)
    for request in (
        Request(),
        Matrix(rows=slice(1, 2)),
        KNearest(1, Filter(allowed=groups > 0)),
        KNearest(1, Filter(among="other", query_groups=groups, groups=groups)),
    ):
        assert run(request) is None


@pytest.mark.parametrize("working_memory", [None, 1024])
@pytest.mark.parametrize(("m", "d"), [(40, 5), (20_000, 2), (3000, 40)])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_few_fitted_queries_take_the_fast_path_to_the_same_bits(metric, m, d, working_memory):
    Y = normal(m, d, dtype=np.float32).round(1)
    model = skdist.NearestNeighbors(metric=metric, working_memory=working_memory)
    model.fit(Y[:-9]).partial_fit(Y[-9:])

    def within(X, radius, sort_results, mask):
        graph = model.radius_neighbors_graph(X, radius, "distance", sort_results, mask=mask)
        distances, indices = model.radius_neighbors(X, radius, True, sort_results, mask=mask)
        assert_same_bits(np.concatenate(distances), graph.data)
        assert_same_bits(np.concatenate(indices), graph.indices.astype(np.int64))
        assert sort_results or all((np.diff(row) > 0).all() for row in indices)
        return graph.data, graph.indices, graph.indptr

    for X, mask in itertools.product([Y[-1:], Y[:2].astype("f8")], [None, np.arange(m) % 3 > 0]):
        assert_same_on_both(model.kneighbors, X, 7, mask=mask)
        radii = model.kneighbors(X, 7, mask=mask)[0][:, -1]
        for radius, sort_results in itertools.product([radii, float(radii[0]), 0], [False, True]):
            assert_same_on_both(within, X, radius, sort_results, mask)
        assert np.diff(within(X, radii, True, mask)[2]).min() >= 7
