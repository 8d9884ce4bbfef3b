"""Batch axes, broadcasting, empty input, and the ``out`` and ``dtype`` options."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import skdist
from helpers import FUNCTIONS, assert_same_bits, outputs, rejected
from reference import MINKOWSKI_FAMILY, assert_accurate
from registry import PLAIN_CASES, for_each, plain_cases
from samples import normal, rows

MATRIX_FUNCTIONS = ("cdist", "pdist", "pairwise_distances")


@pytest.mark.parametrize(("n", "m", "d"), [(2, 3, 4), (13, 35, 5), (50, 49, 20)])
@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((1,), (1,)), ((3,), (3,)), ((), (3,)), ((3,), ()), ((2, 1), (3,)), ((1, 2, 1), (2, 1, 2))],
)
def test_batches_broadcast(a_batch, b_batch, n, m, d, dtype):
    XA, XB = normal(*a_batch, n, d, dtype=dtype), normal(*b_batch, m, d, dtype=dtype, seed=1)
    # Each item of a batch has an offset of its own.
    XA += 1000 * normal(*a_batch, 1, 1, dtype=dtype, seed=2)
    XB += 1000 * normal(*b_batch, 1, 1, dtype=dtype, seed=2)
    batch = np.broadcast_shapes(a_batch, b_batch)
    result = skdist.cdist(XA, XB)
    assert result.shape == (*batch, n, m)
    XA, XB = np.broadcast_to(XA, (*batch, n, d)), np.broadcast_to(XB, (*batch, m, d))
    for item in np.ndindex(batch):
        assert_accurate(result[item], XA[item], XB[item])
    assert_same_bits(
        skdist.cdist(XA.copy(), XB.copy(), method="direct"), skdist.cdist(XA, XB, method="direct")
    )


@for_each(PLAIN_CASES)
def test_batches_under_every_metric(case):
    X, params = case.rows(6 * 17, 7).reshape(2, 3, 17, -1), case.params(7)
    condensed = skdist.pdist(X, case.metric, **params)
    matrices = skdist.cdist(X, X[0], case.metric, **params)
    assert condensed.shape == (2, 3, 136)
    for item in np.ndindex(2, 3):
        assert_accurate(condensed[item], X[item], None, case.metric, **params)
        assert_accurate(matrices[item], X[item], X[0, item[1]], case.metric, **params)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_each_batch_item_estimates_its_own_parameters(metric):
    XA, XB = normal(3, 20, 4) * [[[1]], [[2]], [[5]]], normal(15, 4, seed=1)
    matrices, condensed = skdist.cdist(XA, XB, metric), skdist.pdist(XA, metric)
    for item in range(3):
        assert_accurate(matrices[item], XA[item], XB, metric)
        assert_accurate(condensed[item], XA[item], None, metric)


def test_many_small_items_on_threads_in_any_order_of_axes():
    X = normal(33, 32, 8, 9, dtype=np.float32).transpose(2, 3, 0, 1)
    expected = skdist.cdist(X.copy(), X[::-1].copy(), n_jobs=1)
    assert_same_bits(skdist.cdist(X, X[::-1], n_jobs=2, working_memory=0.02), expected)
    assert_accurate(expected[-1, -1], X[-1, -1], X[0, -1])


@for_each(PLAIN_CASES)
def test_no_rows(case, dtype):
    X, params = case.rows(3, 4, dtype), case.params(4)
    none = X[:0]
    for result, shape in [
        (skdist.cdist(none, X, case.metric, **params), (0, 3)),
        (skdist.cdist(X, none, case.metric, **params), (3, 0)),
        (skdist.cdist(none, none, case.metric, **params), (0, 0)),
        (skdist.cdist(X[None][:0], X, case.metric, **params), (0, 3, 3)),
        (skdist.pdist(none, case.metric, **params), (0,)),
        (skdist.pdist(X[:1], case.metric, **params), (0,)),
        (skdist.pdist(X[:, None], case.metric, **params), (3, 0)),
    ]:
        assert (result.shape, result.dtype) == (shape, dtype)


@pytest.mark.parametrize("n", [3, 60])
@for_each(plain_cases(*MINKOWSKI_FAMILY, "cosine", "correlation"))
def test_no_features(case, n):
    X, value = np.empty((n, 0)), 0.0 if case.metric in MINKOWSKI_FAMILY else np.nan
    result = skdist.cdist(X, X[1:], case.metric, **case.params(0))
    assert_same_bits(result, np.full((n, n - 1), value))
    result = skdist.pdist(X, case.metric, **case.params(0))
    assert_same_bits(result, np.full(n * (n - 1) // 2, value))


@pytest.mark.parametrize("shape", [(3, 4), (13, 4), (53, 40)], ids=str)
@pytest.mark.parametrize("function", MATRIX_FUNCTIONS)
def test_out_is_filled_returned_and_never_overrun(function, shape, dtype):
    X, Y = normal(2, *shape, dtype=dtype)
    for references in (Y, X):
        (expected,) = outputs(function, X, references)
        buffer = np.full(expected.size + 130, np.nan, dtype)
        out = buffer[65:-65].reshape(expected.shape)
        assert outputs(function, X, references, out=out)[0] is out
        assert_same_bits(out, expected)
        assert np.isnan(buffer).sum() == 130


@pytest.mark.parametrize("function", ["cdist", "pdist"])
def test_out_with_batches(function):
    X = normal(2, 3, 14, 5)
    (expected,) = outputs(function, X, X[0])
    out = np.full_like(expected, np.nan)
    assert outputs(function, X, X[0], out=out)[0] is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize("function", MATRIX_FUNCTIONS)
@pytest.mark.parametrize("given", [np.float32, np.float64, np.int64])
def test_out_sets_the_dtype(function, given, dtype):
    X = (9 * normal(13, 4)).astype(given)
    (expected,) = outputs(function, X, X[::-1], dtype=dtype)
    assert_same_bits(outputs(function, X, X[::-1], out=np.empty_like(expected)), [expected])


@pytest.mark.parametrize("function", MATRIX_FUNCTIONS)
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda out: out[1:], ["shape"]),
        (lambda out: out.astype(np.int64), ["int64", "float"]),
        (lambda out: out.astype(np.float16), ["float16"]),
        (lambda out: out.repeat(2, axis=-1)[..., ::2], ["contiguous"]),
        (lambda out: np.broadcast_to(out, out.shape), ["writ|read-only"]),
        (lambda out: out.tolist(), ["list"]),
    ],
    ids=["shape", "integer", "half", "strided", "read_only", "list"],
)
def test_an_unusable_out_is_refused(function, spoil, words):
    X = normal(5, 3)
    out = spoil(outputs(function, X, X)[0])
    with rejected(r"\bout\b", *words):
        outputs(function, X, X, out=out)


def test_out_and_dtype_must_agree():
    with rejected(r"\bout\b", "float32", "float64"):
        skdist.pdist(normal(3, 2), out=np.empty(3), dtype=np.float32)


@pytest.mark.parametrize("function", ["cdist", "pairwise_distances"])
def test_out_may_not_overwrite_an_input(function):
    X, Y = normal(4, 4), normal(4, 4, seed=1)
    for out in (X, Y):
        with rejected(r"\bout\b"):
            outputs(function, X, Y, out=out)
    assert_array_equal(X, normal(4, 4))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (np.float32, np.float32, np.float32),
        (np.float16, np.float32, np.float32),
        (ml_dtypes.bfloat16, np.float16, np.float32),
        (np.float32, np.float64, np.float64),
        (np.float32, np.int8, np.float64),
        (np.float32, bool, np.float64),
        (np.uint8, np.uint8, np.float64),
        (np.longdouble, np.longdouble, np.float64),
    ],
)
def test_default_dtype(a, b, expected):
    X = rows("hamming", 4, 3)
    for metric in ("euclidean", "hamming", "jaccard"):
        assert skdist.cdist(X.astype(a), X.astype(b), metric).dtype == expected
        assert skdist.pairwise_distances(X.astype(b), X.astype(a), metric).dtype == expected


@pytest.mark.parametrize("function", [f for f in FUNCTIONS if f != "pairwise_distances_argmin"])
def test_dtype_sets_the_result_and_the_arithmetic(function, dtype):
    X, Y = normal(2, 20, 6, dtype=np.float32)
    expected = outputs(function, X.astype(dtype), Y.astype(dtype))
    assert expected[0].dtype == dtype
    for given in (np.float32, np.float64):
        for spelling in (dtype, np.dtype(dtype), np.dtype(dtype).name):
            result = outputs(function, X.astype(given), Y.astype(given), dtype=spelling)
            assert_same_bits(result, expected)


def test_a_float64_parameter_does_not_widen_the_result():
    X = normal(4, 3, dtype=np.float32)
    assert skdist.pdist(X, w=np.ones(3)).dtype == np.float32
    assert skdist.pdist(X, "mahalanobis", VI=np.eye(3)).dtype == np.float32
