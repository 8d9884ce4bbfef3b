"""cdist_backward and pdist_backward, against the reference and at the singular points."""

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import squareform

import reference
import skdist
from gradient_cases import (
    NO_GRADIENT,
    SMOOTH_CASES,
    SMOOTH_PLAIN_CASES,
    assert_close,
    differences,
    interior,
    reference_gradients,
    worked_example,
)
from helpers import assert_same_bits, memory_allowed, peak_memory, rejected
from registry import for_each, plain_cases
from samples import GEOMETRIES, LAYOUTS, awkward, normal


def one_pair(x, y, metric, **params):
    gradients = skdist.cdist_backward([[1.0]], [x], [y], metric, **params)
    return [gradient[0].tolist() for gradient in gradients]


@for_each(SMOOTH_CASES)
def test_every_gradient_matches_finite_differences(case):
    grad, XA, XB, params, expected = worked_example(case)
    assert_close(skdist.cdist_backward(grad, XA, XB, case.metric, **params), expected)
    distances = skdist.cdist(XA, XB, case.metric, **params)
    given = skdist.cdist_backward(grad, XA, XB, case.metric, distances=distances, **params)
    assert_close(given, expected)


@for_each(plain_cases("chebyshev", "correlation", "haversine", "mahalanobis", "jensenshannon"))
def test_float32_gradients_across_tile_edges(case):
    XA, XB, params = interior(case, 199, 131, 3, np.float32)
    grad = normal(199, 131, dtype=np.float32)
    wide = (array.astype(np.float64) for array in (grad, XA, XB))
    expected = skdist.cdist_backward(*wide, case.metric, **params)
    actual = skdist.cdist_backward(grad, XA, XB, case.metric, **params)
    # Three features put some pairs so close that rounding the prepared rows turns them.
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == np.float32
        errors = abs(got - wanted).max(axis=1) / abs(wanted).max()
        assert np.quantile(errors, 0.9) < 1e-5
        assert errors.max() < 1e-3


@for_each(SMOOTH_PLAIN_CASES)
def test_pdist_backward_is_the_upper_triangle(case):
    X, _, params = interior(case, 141, 1, 19)
    grad = normal(141 * 140 // 2)
    upper = np.triu(squareform(grad))
    expected = sum(skdist.cdist_backward(upper, X, X, case.metric, **params))
    distances = skdist.pdist(X, case.metric, **params)
    for given in (None, distances):
        actual = skdist.pdist_backward(grad, X, case.metric, distances=given, **params)
        assert_close([actual], [expected])


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_estimated_parameters_count_as_constants(metric):
    XA, XB, grad = normal(2, 9, 4), normal(8, 4, seed=1), normal(2, 9, 8, seed=2)
    items = [
        reference_gradients(g, X, XB, metric, **reference.learned_parameters(metric, X, XB))
        for g, X in zip(grad, XA, strict=True)
    ]
    by_XA, by_XB = map(np.array, zip(*items, strict=True))
    assert_close(skdist.cdist_backward(grad, XA, XB, metric), (by_XA, by_XB.sum(axis=0)))


def _many_functions(x, y):
    smooth = np.arctan(x * y) + np.sin(x) * np.cos(y) + np.exp(-(x**2)) * np.expm1(y / 3)
    powers = (1 + x * x) ** np.tanh(y) + np.log(2 + x * x) / np.hypot(x, y) + abs(x + y) ** 2.3
    pieces = np.maximum(x, 2 * y) + np.minimum(x, y * y) + np.fmod(3 * x, 2 + y * y)
    return smooth + powers + pieces + np.floor(x) * y + np.where(x > y, -x, y**3)


USER_METRICS = {
    "log1p": (lambda x, y: np.log1p(abs(x - y)), "sum", np.sqrt),
    "one_sided": (lambda x, y: np.maximum(x - y, 0) ** 2 + 0.1 * x, "sum", np.tanh),
    "maximum": (lambda x, y: (x - 2 * y) ** 2, "max", np.log1p),
    "capped": (lambda x, y: abs(x - y), "sum", lambda s: np.where(s > 5, 5, s)),
    "many_functions": (_many_functions, "sum", None),
}


@pytest.mark.parametrize("name", USER_METRICS)
def test_a_users_metric_has_a_gradient(name):
    term, reduce, finish = USER_METRICS[name]

    def plain(A, B):
        reduced = getattr(np, reduce)(term(A[:, None], B[None]), axis=2)
        return finish(reduced) if finish else reduced

    XA, XB, grad = normal(9, 5), normal(14, 5, seed=1), normal(9, 14, seed=2)
    metric = skdist.Metric(term, reduce=reduce, finish=finish)
    expected = differences(plain, grad, XA, XB)
    for distances in (None, plain(XA, XB)):
        assert_close(skdist.cdist_backward(grad, XA, XB, metric, distances=distances), expected)


def assert_minkowski_promise(gradient, grad, own, other, p):
    gaps = own.astype(np.longdouble)[:, None] - other
    D = reference.distances(own, other, "minkowski", p=p)[..., None]
    with np.errstate(all="ignore"):
        slopes = np.where(gaps == 0, 0, np.sign(gaps) * (abs(gaps) / D) ** np.longdouble(p - 1))
    errors = np.sqrt(((gradient - (grad[..., None] * slopes).sum(axis=1)) ** 2).sum(axis=1))
    allowed = (abs(grad) * np.sqrt((slopes**2).sum(axis=2))).sum(axis=1)
    assert (errors <= reference.TOLERANCE[gradient.dtype] * allowed).all()


@pytest.mark.parametrize("p", [1, 2, 2.5, 3])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_minkowski_gradients_keep_the_promise(geometry, p, dtype):
    XA, XB = awkward(geometry, 20, 25, 35, dtype)
    grad = normal(20, 25, dtype=dtype)
    by_XA, by_XB = skdist.cdist_backward(grad, XA, XB, "minkowski", p=p)
    assert_minkowski_promise(by_XA, grad, XA, XB, p)
    assert_minkowski_promise(by_XB, grad.T, XB, XA, p)


@pytest.mark.parametrize("geometry", ["offset", "far_clusters", "near_duplicates", "outlier"])
def test_the_expanded_form_is_guarded(geometry, dtype, method):
    XA, XB = awkward(geometry, 200, 140, 40, dtype)
    # With all the weight on the nearest pairs, the far ones cannot widen the bound.
    D = skdist.cdist(XA, XB)
    grad = (np.quantile(D, 0.3) >= D).astype(dtype)
    by_XA, by_XB = skdist.cdist_backward(grad, XA, XB, method=method, distances=D)
    assert_minkowski_promise(by_XA, grad, XA, XB, 2)
    assert_minkowski_promise(by_XB, grad.T, XB, XA, 2)


def test_a_long_sum_of_equal_terms_does_not_drift():
    XA, XB = np.full((1, 33), 0.3, np.float32), np.zeros((50_000, 33), np.float32)
    grad = np.full((1, 50_000), 0.1, np.float32)
    assert_minkowski_promise(skdist.cdist_backward(grad, XA, XB)[0], grad, XA, XB, 2)


@pytest.mark.parametrize(("size", "weight"), [(1e-12, 1e30), (1e12, 1e-30)])
def test_a_coefficient_out_of_range_does_no_harm(size, weight):
    XA, XB = normal(5, 4, dtype=np.float32) * size, normal(6, 4, dtype=np.float32, seed=1) * size
    grad = np.full((5, 6), weight, np.float32)
    assert_minkowski_promise(skdist.cdist_backward(grad, XA, XB)[0], grad, XA, XB, 2)


def test_close_points_far_from_the_origin_keep_their_gradient():
    X = np.zeros((26, 2), np.float32)
    X[:2, 0] = 30000, 30002
    grad = np.zeros((26, 26), np.float32)
    grad[0, 1] = 1
    assert skdist.cdist_backward(grad, X, X)[0][0].tolist() == [-1, 0]


def test_a_large_power_stays_in_range_and_accurate():
    XA, XB = awkward("close_clusters", 200, 200, 3, np.float32)
    grad, D = np.eye(200), skdist.cdist(XA, XB, "minkowski", p=200)
    by_XA, _ = skdist.cdist_backward(grad, XA, XB, "minkowski", p=200, distances=D)
    assert by_XA.dtype == np.float32
    assert_minkowski_promise(by_XA, grad, XA, XB, 200)
    by_x, _ = one_pair([50.0, 40.0], [0.0, 0.0], "minkowski", p=200)
    np.testing.assert_allclose(by_x, [1, 0.8**199], rtol=1e-12)


def test_a_weighted_slope_out_of_range_does_no_harm():
    by_x, _ = one_pair([3e200, 4e200], [0, 0], "euclidean", w=[1e120, 1e120])
    np.testing.assert_allclose(by_x, [0.6e60, 0.8e60], rtol=1e-13)


@pytest.mark.parametrize("metric", ["cosine", "correlation", "kl_divergence"])
def test_a_gradient_out_of_range_is_not_nan(metric):
    XA, XB = abs(normal(8, 5)) * 1e-309, abs(normal(9, 5, seed=1))
    by_XA, _ = skdist.cdist_backward(1, XA, XB, metric)
    assert np.isinf(by_XA).any()
    assert not np.isnan(by_XA).any()


@for_each([case for case in SMOOTH_CASES if case.metric != "neg_inner_product"])
def test_a_pair_at_zero_distance_contributes_nothing(case):
    X, _, params = case.operands(6, 1, 19)
    for gradient in skdist.cdist_backward(np.eye(6), X, X.copy(), case.metric, **params):
        assert not gradient.any()


@for_each(SMOOTH_CASES)
def test_no_nan_where_the_distance_is_finite(case):
    d = 2 if case.metric == "haversine" else 3
    lowest = {**dict.fromkeys([*reference.DISTRIBUTION_METRICS, "tanimoto"], 0), "aitchison": 1}
    values = np.pi / 2 * (np.arange(3) + lowest.get(case.metric, -1))
    X = np.stack(np.meshgrid(*[values] * d), axis=-1).reshape(-1, d)
    params = case.params(d)
    if "boxsize" in params:
        X = abs(X) % params["boxsize"]
    # Some rows have no direction, or are no distribution, and so are at no distance at all.
    X = X[np.isfinite(skdist.cdist(X, X, case.metric, **params).diagonal())]
    grad = np.isfinite(skdist.cdist(X, X, case.metric, **params))
    for gradient in skdist.cdist_backward(grad, X, X, case.metric, **params):
        assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("metric", "params", "x", "y", "by_x"),
    [
        ("cityblock", {}, [1, 5, 0], [1, 2, 3], [0, 1, -1]),
        ("minkowski", {"p": 0.5}, [1, 5], [1, 1], [0, 1]),
        ("minkowski", {"p": 0}, [1, 5], [1, 2], [0, 0]),
        ("chebyshev", {}, [3, -3, 1, 3, 3], [0, 0, 0, 0, 0], [0.25, -0.25, 0, 0.25, 0.25]),
        ("chebyshev", {"w": [1, 0, 1]}, [3, 3, 3], [0, 0, 0], [0.5, 0, 0.5]),
        ("canberra", {}, [0, 0, 2, 3], [0, 4, 2, 1], [0, 0, 0, 0.125]),
        ("cityblock", {"boxsize": [4, 4]}, [3, 3.5], [1, 0.5], [0, -1]),
        ("nan_euclidean", {"squared": True}, [np.nan, 3], [1, 1], [0, 8]),
        ("neg_inner_product", {}, [1, 0], [0, 2], [0, -2]),
        (skdist.Metric(lambda x, y: np.where(x > y, x - y, y - x)), {}, [1, 2], [1, 0], [0, 1]),
        (skdist.Metric(lambda x, y: np.maximum(x, 2 * y - 1)), {}, [1, 2], [1, 0], [0, 1]),
    ],
)
def test_singular_points(metric, params, x, y, by_x):
    assert one_pair(x, y, metric, **params)[0] == by_x


@pytest.mark.parametrize("first", [1e-30, 0])
def test_jensenshannon_is_steep_at_a_tiny_entry_and_singular_at_zero(first):
    x, y = np.array([first, 0.5, 0.5]), np.array([0.4, 0.3, 0.3])
    slopes = np.log(np.where(x > 0, 2 * x / (x + y), 1)) / 4
    slopes /= skdist.cdist([x], [y], "jensenshannon").item()
    np.testing.assert_allclose(one_pair(x, y, "jensenshannon")[0], slopes - slopes @ x, atol=1e-12)


def test_a_join_with_one_slope_is_no_kink():
    def huber(x, y):
        return np.where(abs(x - y) < 1, (x - y) ** 2 / 2, abs(x - y) - 0.5)

    assert one_pair([1, -1, 0], [0, 0, 0], skdist.Metric(huber)) == [[1, -1, 0], [-1, 1, 0]]


@for_each(
    [case for case in SMOOTH_CASES if case.metric not in ("nan_euclidean", "neg_inner_product")]
)
def test_nan_reaches_its_own_row_and_spares_the_others(case):
    XA, XB, params = interior(case, 8, 9, 19)
    clean, _ = skdist.cdist_backward(1, XA, XB, case.metric, **params)
    XA[0, 1] = np.nan
    by_XA, by_XB = skdist.cdist_backward(1, XA, XB, case.metric, **params)
    assert np.isnan(by_XA[0, 1])
    assert np.isnan(by_XB[:, 1]).all()
    assert_close([by_XA[1:]], [clean[1:]])


def test_given_distances_are_used_in_place_of_a_forward_pass():
    XA, XB, grad = normal(4, 3), normal(5, 3, seed=1), normal(4, 5, seed=2)
    doubled = skdist.cdist_backward(grad, XA, XB, distances=2 * skdist.cdist(XA, XB))
    assert_close(doubled, skdist.cdist_backward(grad / 2, XA, XB))


@for_each(plain_cases("euclidean", "cosine", "chebyshev", "braycurtis", "mahalanobis"))
def test_the_bits_do_not_depend_on_threads_or_memory(case):
    XA, XB, params = case.operands(420, 300, 40, np.float32)
    XA[::50] = XB[:9] + np.float32(0.01)
    grad, condensed = normal(420, 300, dtype=np.float32), normal(420 * 419 // 2, dtype=np.float32)

    def gradients(**options):
        return [
            *skdist.cdist_backward(grad, XA, XB, case.metric, **params, **options),
            skdist.pdist_backward(condensed, XA, case.metric, **params, **options),
        ]

    expected = gradients(n_jobs=1)
    assert_same_bits(gradients(n_jobs=3), expected)
    assert_same_bits(gradients(n_jobs=2, working_memory=1e-3), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_bits(layout):
    arrays = normal(2, 9, 11), normal(2, 9, 20, seed=1), normal(11, 20, seed=2)
    laid_out = [LAYOUTS[layout](array) for array in arrays]
    distances = skdist.cdist(*arrays[1:])
    actual = skdist.cdist_backward(*laid_out, distances=LAYOUTS[layout](distances))
    assert_same_bits(actual, skdist.cdist_backward(*arrays, distances=distances))
    grad = normal(2, 36)
    actual = skdist.pdist_backward(LAYOUTS[layout](grad), laid_out[1])
    assert_same_bits(actual, skdist.pdist_backward(grad, arrays[1]))
    assert_same_bits(laid_out[0].astype(float), arrays[0])


@pytest.mark.parametrize("grad", [2, normal(11), normal(9, 1), normal(2, 1, 1), [[True] * 11]])
def test_grad_broadcasts(grad):
    XA, XB = normal(2, 9, 4), normal(11, 4, seed=1)
    whole = np.broadcast_to(grad, (2, 9, 11)).astype(float, order="C")
    assert_same_bits(skdist.cdist_backward(grad, XA, XB), skdist.cdist_backward(whole, XA, XB))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("batches", [((2, 1), (3,)), ((), (4,)), ((3, 2), ()), ((2, 3), (2, 3))])
def test_gradients_are_summed_back_over_broadcast_batches(batches, metric):
    XA, XB = normal(*batches[0], 5, 4), normal(*batches[1], 6, 4, seed=1)
    batch = np.broadcast_shapes(*batches)
    grad = normal(*batch, 5, 6, seed=2)
    expected = [np.zeros_like(XA), np.zeros_like(XB)]
    for index in np.ndindex(batch):
        a, b = (
            tuple(i % size for i, size in zip(index[len(batch) - len(own) :], own, strict=True))
            for own in batches
        )
        by_XA, by_XB = skdist.cdist_backward(grad[index], XA[a], XB[b], metric)
        expected[0][a] += by_XA
        expected[1][b] += by_XB
    actual = skdist.cdist_backward(grad, XA, XB, metric)
    assert_close(actual, expected)
    assert_same_bits(skdist.cdist_backward(grad, XA, XB, metric, working_memory=1e-3), actual)


def test_pdist_backward_takes_batches():
    X, grad = normal(2, 3, 7, 4), normal(2, 3, 21, seed=1)
    actual = skdist.pdist_backward(grad, X)
    for index in np.ndindex(2, 3):
        assert_same_bits(actual[index], skdist.pdist_backward(grad[index], X[index]))


@pytest.mark.parametrize("shapes", [((0, 3), (4, 3)), ((2, 0), (4, 0)), ((0, 2, 3), (4, 3))])
def test_empty_input_gives_zeros(shapes):
    XA, XB = map(np.ones, shapes)
    assert_same_bits(skdist.cdist_backward(1, XA, XB), [0 * XA, 0 * XB])
    assert_same_bits(skdist.pdist_backward(1, XA), 0 * XA)
    assert_same_bits(skdist.pdist_backward([], XB[:1]), 0 * XB[:1])


def test_sparse_rows_give_the_gradient_of_their_dense_copy():
    XA, XB, grad = np.maximum(normal(9, 7), 0), np.maximum(normal(8, 7, seed=1), 0), normal(9, 8)
    actual = skdist.cdist_backward(grad, scipy.sparse.csr_array(XA), scipy.sparse.coo_array(XB))
    assert_close(actual, skdist.cdist_backward(grad, XA, XB))


def test_the_dtype_follows_the_rows():
    X = normal(3, 2, dtype=np.float32)
    assert skdist.pdist_backward(np.ones(3), X).dtype == np.float32
    assert skdist.pdist_backward(np.ones(3), X, dtype="float64").dtype == np.float64
    assert skdist.pdist_backward(np.ones(3, np.float32), X.astype(int)).dtype == np.float64


def test_scratch_stays_within_working_memory():
    X = normal(3000, 20, dtype=np.float32)
    for call in (skdist.cdist_backward, lambda g, X, _, **k: [skdist.pdist_backward(g, X, **k)]):
        result, peak = peak_memory(lambda call=call: call(1, X, X[::-1], working_memory=1))
        assert peak - sum(gradient.nbytes for gradient in result) < memory_allowed(1)


@pytest.mark.parametrize("metric", [*NO_GRADIENT, lambda x, y: 1.0])
def test_some_metrics_have_no_gradient(metric):
    with rejected("no gradient", error=ValueError):
        skdist.cdist_backward(1, np.eye(3), np.eye(3), metric)
    with rejected("no gradient", error=ValueError):
        skdist.pdist_backward(1, np.eye(3), metric)


def test_bad_arguments_are_named():
    X = normal(3, 2)
    with rejected("grad", r"\(2, 3\)", r"\(3, 3\)"):
        skdist.cdist_backward(np.ones((2, 3)), X, X)
    with rejected("distances", r"\(3, 3\)", r"\(3,\)"):
        skdist.pdist_backward(1, X, distances=np.ones((3, 3)))
    with rejected("distances", r"\(3,\)", r"\(3, 3\)"):
        skdist.cdist_backward(1, X, X, distances=np.ones(3))
    with rejected("grad", "complex"):
        skdist.pdist_backward(1j, X)
