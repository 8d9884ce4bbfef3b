"""NaN, inf and degenerate rows: SciPy's conventions, then scikit-learn's."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial import distance as scipy_distance

import skdist
from helpers import SKLEARN_STYLE, assert_mentions, outputs, rejected
from reference import (
    COUNTS_AND_SETS,
    MINKOWSKI_FAMILY,
    MISSING_DATA_METRICS,
    SET_METRICS,
    assert_accurate,
)
from registry import PLAIN_CASES, for_each, plain_cases
from samples import FEW_QUERIES, PAIRS, WIDE_TILES, normal, rows

pytestmark = pytest.mark.usefixtures("path")

on_each_route = pytest.mark.parametrize("shape", [PAIRS, FEW_QUERIES, WIDE_TILES], ids=str)
PROPAGATING = [c for c in PLAIN_CASES if c.metric not in COUNTS_AND_SETS + MISSING_DATA_METRICS]


@pytest.mark.filterwarnings("ignore:.*degrees")
@pytest.mark.parametrize("value", [np.nan, np.inf])
@for_each(PROPAGATING)
def test_a_bad_value_spoils_its_own_pairs_and_no_others(case, value, dtype):
    for shape in (PAIRS, FEW_QUERIES, WIDE_TILES):
        XA, XB, params = case.operands(*shape, dtype)
        XA[0, -1] = XB[0, 0] = value
        result = skdist.cdist(XA, XB, case.metric, **params)
        spoiled = np.r_[result[0], result[:, 0]]
        assert (np.isnan(spoiled) if np.isnan(value) else ~np.isfinite(spoiled)).all()
        assert_accurate(result[1:, 1:], XA[1:], XB[1:], case.metric, **params)


@on_each_route
@for_each(plain_cases(*MINKOWSKI_FAMILY))
def test_infinities_in_the_minkowski_family(case, shape):
    XA, XB, params = case.operands(*shape)
    XA[0, 1], XB[0, 1], XB[1, 1] = np.inf, np.inf, -np.inf
    result = skdist.cdist(XA, XB, case.metric, **params)
    assert_array_equal(result[0, :3], [np.nan, np.inf, np.inf])
    assert_accurate(result, XA, XB, case.metric, **params)


@pytest.mark.parametrize("n", [4, 60])
def test_a_row_with_nan_is_at_nan_from_itself_in_cdist(n):
    X = normal(n, 20)
    X[1, 2], X[2, 3] = np.nan, np.inf
    assert_array_equal(skdist.cdist(X, X).diagonal()[:4], [0, np.nan, np.nan, 0])


@on_each_route
@pytest.mark.parametrize(
    "metric", ["cosine", "correlation", "braycurtis", "canberra", *COUNTS_AND_SETS]
)
def test_zero_and_constant_rows_as_in_scipy(metric, shape):
    n, m, d = shape
    XA, XB = rows(metric, n, d), rows(metric, m, d, seed=1)
    XA[0] = XB[0] = 0
    XA[1] = XB[1] = 1
    expected = scipy_distance.cdist(XA, XB, metric)
    assert_allclose(skdist.cdist(XA, XB, metric), expected, atol=1e-13)


@pytest.mark.parametrize("metric", ["jensenshannon", "hellinger", "kl_divergence"])
def test_a_zero_row_is_not_a_distribution(metric):
    assert not np.isfinite(skdist.cdist([[0, 0]], [[0, 0], [1, 2]], metric)).any()


@on_each_route
def test_a_constant_row_has_no_correlation_even_if_its_mean_rounds(shape, dtype):
    n, m, d = shape
    result = skdist.cdist(np.full((n, d), 0.1, dtype), normal(m, d, dtype=dtype), "correlation")
    assert np.isnan(result).all()


@pytest.mark.parametrize("metric", SET_METRICS)
def test_any_non_zero_value_is_true(metric):
    X = rows(metric, 30, 20)
    values = np.resize([3, -2, 0.5, 1e-300, np.inf, np.nan, 256], X.shape)
    assert_array_equal(skdist.pdist(np.where(X, values, -0.0), metric), skdist.pdist(X, metric))


def test_minkowski_with_p_zero_counts_differing_coordinates():
    assert skdist.pdist([[1, 2, 1e-300, 0.0], [1, 7, 0, -0.0]], "minkowski", p=0) == 2


def test_minkowski_is_euclidean_by_default():
    X = normal(9, 4)
    assert_accurate(skdist.pdist(X, "minkowski"), X)


@pytest.mark.parametrize("function", SKLEARN_STYLE)
@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize(
    ("metric", "value", "word"),
    [
        ("euclidean", np.nan, "NaN"),
        ("euclidean", np.inf, "inf"),
        ("jaccard", np.nan, "NaN"),
        ("nan_euclidean", -np.inf, "inf"),
        ("gower", np.inf, "inf"),
    ],
)
def test_scikit_learn_style_refuses_non_finite_values(function, operand, metric, value, word):
    for n in (4, 300):
        operands = normal(2, n, 20)
        operands[operand, -1, -1] = value
        with rejected(word, error=ValueError):
            outputs(function, *operands, metric)


@pytest.mark.parametrize("function", SKLEARN_STYLE)
@pytest.mark.parametrize(
    ("x_shape", "y_shape"), [((0, 3), (4, 3)), ((4, 3), (0, 3)), ((4, 0), (4, 0))]
)
def test_scikit_learn_style_refuses_empty_input(function, x_shape, y_shape):
    with rejected(r"\b0\b|empty", error=ValueError):
        outputs(function, np.ones(x_shape), np.ones(y_shape))


@pytest.mark.parametrize("function", SKLEARN_STYLE)
@for_each(plain_cases(*MISSING_DATA_METRICS))
def test_missing_values_pass_quietly_where_the_metric_has_them(case, function):
    X, Y, params = case.operands(6, 6, 5)
    assert np.isnan(X).any()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert np.isfinite(outputs(function, X, Y, case.metric, **params)[0]).all()


@pytest.mark.parametrize("place", [0, 1_000_003, -1])
@pytest.mark.parametrize("order", "CF")
def test_one_bad_value_among_millions_is_found(place, order, dtype):
    X = np.zeros((700_001, 3), dtype, order)
    for value, word in [(np.nan, "NaN"), (-np.inf, "infinity")]:
        X.ravel("K")[place] = value
        with rejected(word):
            skdist.pairwise_distances(X, np.zeros((1, 3), dtype), n_jobs=2)


def test_ensure_all_finite():
    with_nan, with_inf, Y = [[np.nan, 0], [3, 4]], [[np.inf, 0], [3, 4]], [[0, 0]]
    for setting in (False, "allow-nan"):
        with pytest.warns(Warning, match="NaN"):
            result = skdist.pairwise_distances(with_nan, Y, ensure_all_finite=setting)
        assert_array_equal(result, [[np.nan], [5]])
    result = skdist.pairwise_distances(with_inf, Y, ensure_all_finite=False)
    assert_array_equal(result, [[np.inf], [5]])
    with rejected("inf", error=ValueError):
        skdist.pairwise_distances(with_inf, Y, ensure_all_finite="allow-nan")


@on_each_route
def test_zero_rows_under_cosine_in_scikit_learn_style(shape, dtype, method):
    n, m, d = shape
    X, Y = normal(n, d, dtype=dtype), normal(m, d, dtype=dtype, seed=1)
    X[0] = Y[0] = Y[1] = 0
    for function in ("pairwise_distances", "pairwise_distances_chunked", "transformer"):
        (result,) = outputs(function, X, Y, "cosine", method=method)
        assert_array_equal(result[0], [0, 0] + [1] * (m - 2))
        assert_array_equal(result[1:, :2], 1)
        assert_accurate(result[1:, 2:], X[1:], Y[2:], "cosine")
    assert_array_equal(skdist.pairwise_distances(Y, metric="cosine")[0, :3], [0, 0, 1])
    assert_array_equal(
        skdist.paired_distances(X[[0, 0, 1]], Y[[0, 2, 0]], metric="cosine"), [0, 1, 1]
    )
    distances, indices = skdist.kneighbors(X, Y, 3, metric="cosine")
    assert_array_equal(distances[0], [0, 0, 1])
    assert_array_equal(indices[0], [0, 1, 2])


@pytest.mark.parametrize(
    "function",
    [f for f in SKLEARN_STYLE if f not in ("pairwise_distances_argmin", "radius_neighbors")],
)
@pytest.mark.parametrize(
    ("metric", "row", "cause"),
    [("correlation", 2.0, "constant|variance"), ("nan_euclidean", np.nan, "missing")],
)
def test_a_nan_result_warns_with_its_cause_and_row(function, metric, row, cause):
    X, Y = normal(2, 50, 6)
    X[37] = row
    with pytest.warns(Warning, match="NaN") as caught:
        result = outputs(function, X, Y, metric)[0]
    assert_mentions(caught[0].message, cause, r"\b37\b")
    assert np.isnan(result[37]).all()
    assert np.isfinite(np.delete(result, 37, axis=0)).all()


def test_scipy_style_returns_nan_quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert np.isnan(skdist.pdist([[0, 0], [1, 2]], "cosine")).all()
        assert np.isnan(skdist.pdist([[np.inf, 0], [np.inf, 2]])).all()


def test_a_matrix_as_out_gets_the_values_and_a_masked_array_is_refused():
    out = np.empty((2, 2)).view(np.matrix)
    assert_array_equal(skdist.pairwise_distances([[0], [3]], out=out), [[0, 3], [3, 0]])
    with pytest.raises(TypeError, match="masked"):
        skdist.pairwise_distances([[0], [3]], out=np.ma.masked_all((2, 2)))


def test_out_may_not_overlap_sparse_values_or_a_column_of_a_table():
    X = sparse.csr_array(normal(3, 3))
    with pytest.raises(ValueError, match="shares memory"):
        skdist.cdist(X, X, out=X.data.reshape(3, 3))
    column = np.arange(3.0)
    frame = pd.DataFrame({"size": column, "kind": list("abc")}, copy=False)
    with pytest.raises(ValueError, match="shares memory"):
        skdist.pdist(frame, "gower", out=column)


def test_any_power_gives_its_limit(dtype):
    X, origin = np.array([[3, 4], [1, 0], [0, 0]], dtype), np.zeros((1, 2), dtype)
    for p in (1e39, 1.7e308, 10**400):
        assert_array_equal(skdist.cdist(X, origin, "minkowski", p=p).ravel(), [4, 1, 0])
    for p in (1e-50, 5e-324):
        assert_array_equal(skdist.cdist(X, origin, "minkowski", p=p).ravel(), [np.inf, 1, 0])


def test_a_radius_may_be_a_huge_integer_or_an_array_with_no_axes():
    assert skdist.radius_neighbors([[0], [1e300]], radius=10**400, metric="cityblock").nnz == 2
    graph = skdist.radius_neighbors([[1]], [[1], [3]], np.array(-2.0), metric="neg_inner_product")
    assert graph.indices.tolist() == [1]


@pytest.mark.parametrize("scale", [1e21, 1e25])
def test_weights_below_the_range_of_float32_still_count(scale):
    X = (normal(6, 3) * [1, scale, scale]).astype(np.float32)
    expected = scipy_distance.pdist(X.astype(np.float64), "seuclidean")
    assert_allclose(skdist.pdist(X, "seuclidean"), expected, rtol=1e-5)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_canberra_at_the_top_of_the_range(container, dtype):
    top = np.finfo(dtype).max
    X, Y = np.array([[top / 2, 1], [-top, 0]], dtype), np.array([[top, 3]], dtype)
    found = skdist.cdist(container(X), container(Y), "canberra")
    assert_allclose(found.ravel(), [1 / 3 + 1 / 2, 2], rtol=2 * np.finfo(dtype).eps)


def test_masks_count_in_a_list_of_rows_and_in_a_parameter():
    row = np.ma.array([0.0, 9.0], mask=[False, True])
    assert_array_equal(skdist.cdist([row, [0, 4]], [[3, 0]]).ravel(), [np.nan, 5])
    with pytest.raises(ValueError, match="nan at index 1"):
        skdist.cdist([[0, 4]], [[3, 0]], w=row)


@pytest.mark.parametrize("scale", [2.0**-200, 2.0**200])
@for_each(plain_cases("cosine", "correlation", "braycurtis", "hamming", "jaccard", "yule"))
def test_only_the_ratios_of_the_weights_matter(case, scale):
    XA, XB, _ = case.operands(*PAIRS, np.float32)
    w = np.arange(1.0, XA.shape[1] + 1)
    expected = skdist.cdist(XA, XB, case.metric, w=w)
    assert_array_equal(skdist.cdist(XA, XB, case.metric, w=w * scale), expected)


@pytest.mark.parametrize(
    "metric", [*COUNTS_AND_SETS, "gower", "cosine", "correlation", "braycurtis"]
)
def test_scikit_learn_style_refuses_weights_that_are_all_zero(metric):
    X = rows(metric, 4, 3)
    for function in SKLEARN_STYLE:
        with rejected("w is all zeros", "positive weight", error=ValueError):
            outputs(function, X, X, metric, w=[0, 0, 0])


def test_weights_that_are_all_zero_give_nan_in_scipy_style():
    assert np.isnan(skdist.pdist([[1, 2], [1, 3]], "hamming", w=[0, 0])).all()


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_the_scale_of_a_column_does_not_matter_once_it_is_whitened(metric):
    X = normal(9, 3)
    scaled = X * [2.0**-500, 1, 2.0**500]
    assert_allclose(skdist.pdist(scaled, metric), scipy_distance.pdist(X, metric), rtol=1e-13)
