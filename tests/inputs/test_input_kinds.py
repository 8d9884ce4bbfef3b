"""Any real array or table gives the result of its clean copy, and is left as it was."""

import copy
import pickle
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import skdist
from helpers import FUNCTIONS, assert_same_bits, outputs, rejected
from registry import ALL_CASES, for_each
from samples import LAYOUTS, NARROW_TILES, PAIRS, normal

NARROW_FLOATS = [np.float16, ml_dtypes.bfloat16, np.dtype(">f2"), np.dtype(">f4")]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
NAMES = list("abcdef")


def objects(convert):
    return np.vectorize(convert, otypes=[object])


CONTAINERS = {
    **LAYOUTS,
    "list": np.ndarray.tolist,
    "tuple": lambda X: tuple(map(tuple, X)),
    "list_of_arrays": list,
    "unmasked": np.ma.array,
    "objects": objects(float),
    "fractions": objects(Fraction),
    "decimals": objects(Decimal),
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES, index=range(len(X), 0, -1)),
    "pandas_nullable": lambda X: pd.DataFrame(X, columns=NAMES, dtype="Float64"),
    "pandas_arrow": lambda X: pd.DataFrame(X, columns=NAMES, dtype="float64[pyarrow]"),
    "polars": lambda X: pl.DataFrame(X, schema=NAMES, orient="row"),
}


@pytest.mark.filterwarnings("ignore:.*feature names")
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_in_every_function(container, function):
    wrap = CONTAINERS[container]
    for n in (4, 20):
        X, Y = normal(2, n, 6)
        expected = outputs(function, X, Y)
        for operands in [(wrap(X), wrap(Y)), (X, wrap(Y))]:
            result = outputs(function, *operands)
            assert type(result[0]) is np.ndarray
            assert_same_bits(result, expected)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_memory_mapped_and_broadcast_input(function, tmp_path):
    np.save(tmp_path / "rows.npy", normal(20, 6))
    X = np.load(tmp_path / "rows.npy", mmap_mode="r")
    Y = np.broadcast_to(normal(1, 6, seed=1), X.shape)
    assert_same_bits(outputs(function, X, Y), outputs(function, np.array(X), Y.copy()))
    assert_same_bits(outputs(function, Y, X), outputs(function, Y.copy(), np.array(X)))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "hamming", "jaccard"])
@pytest.mark.parametrize(
    "given", [bool, *INTEGERS, np.dtype(">i4"), *NARROW_FLOATS, np.longdouble], ids=str
)
def test_every_real_dtype(given, metric):
    clean = np.float32 if any(given is narrow for narrow in NARROW_FLOATS) else np.float64
    for n, m, d in (PAIRS, NARROW_TILES):
        XA, XB = (abs(2 * normal(k, d, seed=k)).astype(given) for k in (n, m))
        expected = skdist.cdist(XA.astype(clean), XB.astype(clean), metric)
        assert_same_bits(skdist.cdist(XA, XB, metric), expected)


@pytest.mark.parametrize("n", [1, 20])
@pytest.mark.parametrize("integer", INTEGERS, ids=str)
def test_integers_never_wrap(integer, n):
    low, high = (
        np.full((n, 1), end, integer) for end in (np.iinfo(integer).min, np.iinfo(integer).max)
    )
    span = 2.0 ** (8 * integer.itemsize) - 1
    for metric in ("euclidean", "cityblock", "chebyshev"):
        assert_array_equal(skdist.cdist(low, high, metric), span)
        assert_array_equal(skdist.paired_distances(high, low, metric=metric), span)


@pytest.mark.parametrize("n", [1, 20])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (np.int64([2**53, 7]), np.int64([2**53 + 1, 7])),
        (np.uint64([2**64 - 1, 7]), np.uint64([2**64 - 2, 7])),
        (np.int64([-1, 7]), np.uint64([2**64 - 1, 7])),
        (np.int64([2**53 + 1, 7]), np.float64([2**53, 7])),
        (np.int32([2**24 + 1, 7]), np.float32([2**24, 7])),
        (np.float64([1, 0.0]), np.float64([1 + 2**-52, -0.0])),
        (np.float64([5e-324, np.inf]), np.float64([0, np.inf])),
        (np.float64([np.nan, 7]), np.float64([np.nan, 7])),
    ],
    ids=["int64", "uint64", "signs", "mixed", "int32", "last_bit", "extremes", "nan"],
)
def test_hamming_compares_exactly(x, y, n):
    result = skdist.cdist(np.tile(x, (n, 1)), np.tile(y, (n, 1)), "hamming")
    assert_array_equal(result, 0.5)


@pytest.mark.parametrize(
    "X",
    [
        np.ma.array([[0, 9], [1, 2]], mask=[[0, 1], [0, 0]]),
        np.array([[0, pd.NA], [1, 2]], dtype=object),
        pd.DataFrame({"a": [0, 1], "b": pd.array([None, 2], dtype="Int64")}),
        pd.DataFrame({"a": [False, True], "b": pd.array([None, 2], dtype="Float64")}),
        pl.DataFrame({"a": [0, 1], "b": [None, 2]}),
    ],
    ids=["masked", "objects", "pandas_integer", "pandas_mixed", "polars"],
)
def test_masked_and_missing_entries_are_nan(X):
    clean, Y = [[0, np.nan], [1, 2]], [[3, 0], [5, 5]]
    assert_same_bits(skdist.cdist(X, Y), skdist.cdist(clean, Y))
    for function in ("pairwise_distances", "kneighbors"):
        expected = outputs(function, clean, Y, "nan_euclidean")
        assert_same_bits(outputs(function, X, Y, "nan_euclidean"), expected)
        with rejected("NaN", error=ValueError):
            outputs(function, X, Y)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_float32_frame_gives_float32(library):
    X = normal(5, 6, dtype=np.float32)
    assert_same_bits(skdist.pdist(CONTAINERS[library](X)), skdist.pdist(X))


@pytest.mark.parametrize("function", [f for f in FUNCTIONS if f != "pdist"])
@pytest.mark.parametrize("left", ["pandas", "polars"])
@pytest.mark.parametrize("right", ["pandas", "polars"])
def test_the_same_columns_in_another_order_are_refused(function, left, right):
    X, Y = CONTAINERS[left](normal(4, 6)), CONTAINERS[right](normal(4, 6))
    with rejected("order", error=ValueError):
        outputs(function, X, Y[NAMES[::-1]])


def test_columns_with_other_names_match_by_position():
    X, Y = normal(2, 4, 6)
    frames = pd.DataFrame(X, columns=NAMES), pd.DataFrame(Y, columns=list("zyxwba"))
    assert_same_bits(skdist.cdist(*frames), skdist.cdist(X, Y))


@for_each(ALL_CASES)
@pytest.mark.filterwarnings("ignore:.*distances hold NaN")
def test_inputs_and_parameters_are_left_alone(case):
    for shape in [PAIRS, (50, 53, 40)]:
        XA, XB, params = arguments = case.operands(*shape)
        before = copy.deepcopy(arguments)
        skdist.cdist(XA, XB, case.metric, **params)
        skdist.pairwise_distances(XA, XB, case.metric, **params)
        np.testing.assert_equal(arguments, before)
        assert XA.flags.writeable and XB.flags.writeable


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("metric", ["cityblock", "correlation"])
def test_results_share_memory_with_nothing(function, metric):
    for n in (4, 50):
        X, Y = normal(2, n, n)
        first, second = outputs(function, X, Y, metric), outputs(function, X, Y, metric)
        assert_array_equal([X, Y], normal(2, n, n))
        for result in first:
            assert result.flags.writeable
            assert not any(np.shares_memory(result, other) for other in (X, Y, *second))


def test_the_values_under_a_mask_are_left_alone():
    X = np.ma.array(normal(20, 3), mask=np.eye(20, 3))
    before = pickle.dumps(X)
    skdist.pairwise_distances(X, metric="nan_euclidean")
    assert pickle.dumps(X) == before


def test_parameters_take_any_array_like():
    X, w = normal(5, 3), np.array([1.0, 2, 4])
    expected = skdist.pdist(X, w=w)
    for given in ([1, 2, 4], np.uint8(w), pd.Series(w), w.astype(">f8"), w.repeat(2)[::2]):
        assert_same_bits(skdist.pdist(X, w=given), expected)
    assert_same_bits(skdist.pdist(X, w=None), skdist.pdist(X))
