"""Rows from ``np.packbits``, declared with ``n_bits``, against the same rows as bool."""

import numpy as np
import pytest

import skdist
from helpers import FUNCTIONS, assert_same_bits, outputs, rejected
from reference import COUNTS_AND_SETS, assert_accurate
from samples import LAYOUTS, Case, rows


def bits(n, n_bits, seed=0):
    return rows("jaccard", n, n_bits, bool, seed)


def pack(X):
    return np.packbits(X, axis=-1)


@pytest.mark.parametrize("metric", COUNTS_AND_SETS)
@pytest.mark.parametrize("n_bits", [1, 7, 8, 9, 31, 33, 63, 64, 65, 257, 2048, 9001])
def test_packed_bool_and_float_rows_agree(metric, n_bits):
    for n, m in [(2, 5), (13, 35)]:
        XA, XB = bits(n, n_bits), bits(m, n_bits, seed=1)
        result = skdist.cdist(pack(XA), pack(XB), metric, n_bits=n_bits)
        assert_accurate(result[-2:], XA[-2:], XB, metric)
        assert_same_bits(skdist.cdist(XA, XB, metric), result)
        assert_same_bits(skdist.cdist(XA * 1.0, XB * 1.0, metric), result)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("metric", ["jaccard", "hamming"])
def test_in_every_function(function, metric):
    X, Y = bits(40, 77), bits(40, 77, seed=1)
    result = outputs(function, pack(X), pack(Y), metric, n_bits=77)
    assert_same_bits(result, outputs(function, X, Y, metric))


@pytest.mark.parametrize("metric", COUNTS_AND_SETS)
def test_bits_past_the_declared_number_are_ignored(metric):
    X = bits(30, 80)
    packed = pack(X)
    assert_same_bits(skdist.pdist(packed, metric, n_bits=75), skdist.pdist(X[:, :75], metric))
    assert_same_bits(packed, pack(X))


def test_weights_apply_to_bits():
    XA, XB, params = Case("jaccard", ("n_bits", "w")).operands(13, 35, 21)
    assert_accurate(skdist.cdist(XA, XB, "jaccard", **params), XA, XB, "jaccard", **params)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batches_in_any_layout(layout):
    X = bits(60, 130).reshape(3, 20, 130)
    result = skdist.pdist(LAYOUTS[layout](pack(X)), "jaccard", n_bits=130)
    assert_same_bits(result, skdist.pdist(X, "jaccard"))


def test_dense_rows_do_not_overflow_a_narrow_counter():
    X = np.ones((20, 70_000), bool)
    X[::2, :10] = False
    assert_accurate(skdist.pdist(pack(X), "dice", n_bits=70_000)[:1], X[:2], None, "dice")


def test_bytes_are_ordinary_values_without_n_bits():
    assert skdist.pdist(np.uint8([[1, 255], [2, 255]]), "hamming") == 0.5


@pytest.mark.parametrize(
    ("given", "n_bits", "words"),
    [
        (np.uint8, 25, ["25", r"\b3\b"]),
        (np.uint8, 16, ["16", r"\b3\b"]),
        (np.uint8, -24, ["-24"]),
        (np.uint8, 20.5, [r"20\.5|float"]),
        (np.float64, 24, ["uint8", "float64"]),
        (np.int64, 24, ["uint8", "int64"]),
    ],
)
def test_rows_that_do_not_match_n_bits(given, n_bits, words):
    with rejected("n_bits", *words):
        skdist.pdist(np.ones((4, 3), given), "jaccard", n_bits=n_bits)
