"""The same call gives the same bits, and a direct value depends on its two rows alone."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import skdist
from helpers import FUNCTIONS, assert_same_bits, outputs
from registry import ALL_CASES, PLAIN_CASES, for_each, plain_cases
from routes import on_general_path
from samples import LAYOUTS, THREADS, awkward, normal

RESOURCES = [
    {"n_jobs": 2},
    {"n_jobs": 5},
    {"n_jobs": 1, "working_memory": 1e-6},
    {"n_jobs": 3, "working_memory": 0.1},
]


def check_resources(function, X, Y, metric, **keywords):
    expected = on_general_path(outputs, function, X, Y, metric, n_jobs=1, **keywords)
    for resources in RESOURCES:
        assert_same_bits(outputs(function, X, Y, metric, **resources, **keywords), expected)


@for_each(PLAIN_CASES)
def test_threads_and_memory_for_every_metric(case, dtype):
    XA, XB, params = case.operands(*THREADS, dtype)
    check_resources("cdist", XA, XB, case.metric, **params)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("geometry", ["offset", "close_clusters", "outlier", "every_scale"])
def test_threads_and_memory_in_every_function(function, geometry, dtype):
    # On these, the fast route keeps some pairs and recomputes others.
    check_resources(function, *awkward(geometry, 190, 190, 70, dtype), "euclidean")


@pytest.mark.parametrize(("n", "m", "d"), [(1, 9000, 130), (9000, 2, 130), (60, 50, 2100)])
def test_threads_and_memory_at_lopsided_shapes(n, m, d, method):
    XA, XB = awkward("offset", n, m, d, np.float32)
    check_resources("cdist", XA, XB, "euclidean", method=method)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "gower"])
def test_estimated_parameters_are_repeatable(metric):
    XA, XB = normal(40, 12) + 5, normal(3000, 12, seed=1)
    check_resources("cdist", XA, XB, metric)
    expected = skdist.cdist(XA, XB, metric)
    for layout in LAYOUTS.values():
        assert_same_bits(skdist.cdist(layout(XA), layout(XB), metric), expected)


@for_each(PLAIN_CASES)
def test_memory_layout(case, dtype):
    for shape in [(3, 9, 40), (50, 53, 40)]:
        XA, XB, params = case.operands(*shape, dtype)
        expected = skdist.cdist(XA, XB, case.metric, **params)
        for layout in LAYOUTS.values():
            assert_same_bits(skdist.cdist(layout(XA), XB, case.metric, **params), expected)
            assert_same_bits(skdist.cdist(XA, layout(XB), case.metric, **params), expected)


@for_each(PLAIN_CASES)
def test_chunks_stack_to_the_whole(case):
    X, Y, params = case.operands(101, 60, 40)
    for references in (Y, None):
        expected = skdist.pairwise_distances(X, references, case.metric, **params)
        for rows_a_chunk in (1, 50):
            working_memory = rows_a_chunk * expected[0].nbytes / 2**20
            chunks = skdist.pairwise_distances_chunked(
                X, references, metric=case.metric, working_memory=working_memory, **params
            )
            assert_same_bits(np.vstack(list(chunks)), expected)


def check_two_rows_alone(XA, XB, metric, **keywords):
    keywords |= {"metric": metric, "method": "direct"}
    whole = skdist.cdist(XA, XB, **keywords)
    for left, right in [np.s_[-1:, -1:], np.s_[5:7, :], np.s_[:, 3:4], np.s_[:8:-1, 7::2]]:
        assert_same_bits(skdist.cdist(XA[left], XB[right], **keywords), whole[left, right])
    return whole, keywords


@for_each([case for case in ALL_CASES if case.metric != "mahalanobis"])
def test_a_direct_value_ignores_the_other_rows(case, dtype):
    for d in (7, 150):
        XA, XB, params = case.operands(29, 43, d, dtype)
        check_two_rows_alone(XA, XB, case.metric, dtype=dtype, **params)


@for_each([case for case in PLAIN_CASES if case.metric != "mahalanobis"])
def test_a_direct_value_ignores_the_batch_and_the_function(case):
    XA, XB, params = case.operands(30, 30, 40)
    whole, keywords = check_two_rows_alone(XA, XB, case.metric, **params)
    batched = skdist.cdist(XA.reshape(2, 15, -1), XB, **keywords)
    assert_same_bits(batched.reshape(whole.shape), whole)
    assert_same_bits(skdist.paired_distances(XA, XB, **keywords), whole.diagonal())
    assert_same_bits(skdist.pdist(np.vstack([XA[:1], XB]), **keywords)[:30], whole[0])
    for function in ("pairwise_distances", "transformer"):
        assert_same_bits(outputs(function, XA, XB, **keywords), [whole])


@pytest.mark.parametrize("d", [1, 63, 64, 65, 127, 128, 129, 257, 1023, 1024, 1025, 2049])
def test_every_route_sums_in_the_same_order(d, dtype):
    XA, XB = normal(13, d, dtype=dtype), normal(35, d, dtype=dtype, seed=1)
    for metric in ("euclidean", "cityblock", "cosine"):
        check_two_rows_alone(XA, XB, metric)


@pytest.mark.parametrize("intruder", ["max", "tiny", "nan"])
@for_each(plain_cases("euclidean", "minkowski", "cosine"))
def test_an_extreme_row_leaves_the_direct_values_of_others_alone(case, intruder, dtype):
    XA, XB, params = case.operands(29, 43, 40, dtype)
    expected = skdist.cdist(XA[1:], XB[1:], case.metric, method="direct", **params)
    XA[0] = XB[0, ::2] = getattr(np.finfo(dtype), intruder, np.nan)
    result = skdist.cdist(XA, XB, case.metric, method="direct", **params)
    assert_same_bits(result[1:, 1:], expected)


@pytest.mark.parametrize(("n", "d"), [(70_000, 1), (9000, 3), (400, 150)])
def test_an_estimated_covariance_does_not_depend_on_the_threads_of_blas(n, d):
    X, results = normal(n, d), []
    for count in (1, 2, 3):
        with threadpool_limits(count, "blas"):
            results.append(skdist.cdist(X[:5], X[5:], "mahalanobis"))
    assert_same_bits(results[1:], results[:-1])
    VI = np.linalg.inv(np.atleast_2d(np.cov(X.T)))
    given = skdist.cdist(X[:5], X[5:], "mahalanobis", VI=VI)
    np.testing.assert_allclose(results[0], given, rtol=1e-13, atol=1e-13)
