"""Frames with several dtypes and masked integers: read in blocks, and compared exactly."""

import io
import pickle

import dask.array as da
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import skdist
from costs import changed_costs
from helpers import (
    FUNCTIONS,
    PublicUnpickler,
    assert_same_bits,
    make_transformer,
    outputs,
    rejected,
)
from samples import normal

BIG = 2**53
NUMBERS = np.round(9 * normal(12, 4))
NUMBERS[:, 3] = NUMBERS[:, 3] > 0


@pytest.fixture
def in_blocks():
    """Treat every frame as a large one."""
    with changed_costs(inputs={"max_joined_values": 0}):
        yield


def mixed_frame(library, numbers=NUMBERS):
    dtypes = ["i8", "f4", "f8", "?"]
    return library.DataFrame({t: each.astype(t) for t, each in zip(dtypes, numbers.T)})


@pytest.mark.usefixtures("in_blocks")
@pytest.mark.filterwarnings("ignore:.*feature names")
@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_mixed_frame_gives_the_result_of_its_clean_copy(function, library):
    X, Y = mixed_frame(library), mixed_frame(library, NUMBERS[::-1])
    for metric in ("euclidean", "hamming", lambda x, y: (x - y).max()):
        expected = outputs(function, NUMBERS, NUMBERS[::-1], metric)
        assert_same_bits(outputs(function, X, Y, metric, working_memory=1e-3), expected)


@pytest.mark.usefixtures("in_blocks")
def test_a_mixed_frame_is_checked_like_any_other_input():
    frame = mixed_frame(pd)
    with rejected("order", error=ValueError):
        skdist.cdist(frame, frame.iloc[:, ::-1])
    with rejected("contains NaN", error=ValueError):
        skdist.pairwise_distances(frame.astype({"i8": "Int64"}).shift())
    column = np.arange(3.0)
    with rejected("shares memory", error=ValueError):
        skdist.pdist(pd.DataFrame({"a": column, "b": [1, 2, 3]}, copy=False), out=column)


@pytest.mark.usefixtures("in_blocks")
def test_a_mixed_frame_as_a_precomputed_matrix():
    matrix = abs(NUMBERS[:4])
    frame, kernel = mixed_frame(pd, matrix), make_transformer("precomputed", "kernel")
    assert_same_bits(kernel.fit_transform(frame), kernel.fit_transform(matrix))
    lazy = skdist.pairwise_distances(frame, da.zeros((4, 4), chunks=2), "precomputed")
    assert_same_bits(lazy.compute(scheduler="sync"), matrix)


def column_beside(dtype, other):
    return lambda values: pd.DataFrame({"a": pd.array(values, dtype), "b": other})


# Each makes three rows, from a first column of integers and a constant second one.
LARGE_INTEGERS = {
    "masked": lambda values: np.ma.array([[each, 7] for each in values]),
    "beside_floats": column_beside("int64", 7.0),
    "beside_unsigned": column_beside("int64", np.uint64(7)),
    "polars": lambda values: pl.DataFrame({"a": values, "b": [7.0] * 3}),
    "polars_128": lambda values: pl.DataFrame({"a": values, "b": [7] * 3}).cast(pl.Int128),
}


@pytest.mark.filterwarnings("ignore:.*feature names")
@pytest.mark.parametrize("kind", LARGE_INTEGERS)
def test_hamming_tells_large_integers_apart(kind):
    X, Y = map(LARGE_INTEGERS[kind], ([BIG, BIG + 1, BIG], [BIG + 1, BIG + 1, BIG]))
    expected = np.array([[1, 1, 0], [0, 0, 1], [1, 1, 0]]) / 2
    assert_array_equal(skdist.pdist(X, "hamming"), [0.5, 0, 0.5])
    assert_array_equal(skdist.cdist(X, Y, "hamming"), expected)
    assert_array_equal(skdist.cdist([[float(BIG), 7]], Y, "hamming"), expected[:1])
    stored = io.BytesIO(pickle.dumps(make_transformer("hamming").fit(Y)))
    assert_array_equal(PublicUnpickler(stored).load().transform(X), expected)
    lazy = skdist.cdist(da.from_array(np.array([[BIG + 1, 7]])), Y, "hamming")
    assert_array_equal(lazy.compute(scheduler="sync"), expected[1:2])
    assert_array_equal(skdist.cdist(X, Y), 0)


def test_operands_that_round_alike_are_not_taken_for_the_same():
    # Rows this wide repay mirroring one triangle.
    X, Y = (np.ma.array(np.repeat([[BIG], [BIG + k]], 500, axis=1)) for k in (1, 0))
    for left, right in [(X, Y), (X, np.float64(Y))]:
        assert_array_equal(skdist.cdist(left, right, "hamming"), [[0, 0], [1, 1]])
        assert_array_equal(skdist.cdist(right, left, "hamming"), [[0, 1], [0, 1]])


@pytest.mark.parametrize(
    "X",
    [
        np.ma.masked_equal([[BIG], [BIG + 1], [0], [BIG]], 0),
        pd.DataFrame({"a": pd.array([BIG, BIG + 1, None, BIG], "Int64")}),
        pd.DataFrame({"a": pd.array([BIG, BIG + 1, None, BIG], "uint64[pyarrow]")}),
        pl.DataFrame({"a": [BIG, BIG + 1, None, BIG]}),
    ],
    ids=["masked", "nullable", "arrow", "polars"],
)
def test_large_integers_beside_missing_values(X):
    assert_array_equal(skdist.pdist(X, "hamming"), [1, 1, 0, 1, 1, 1])
    assert_array_equal(skdist.cdist(X, [[BIG]]).ravel(), [0, 0, np.nan, 0])


def test_a_batch_of_masked_large_integers():
    X = np.ma.array([[[BIG], [BIG + 1]], [[BIG + 1], [BIG + 1]]])
    assert_array_equal(skdist.pdist(X, "hamming"), [[1], [0]])


def test_fit_copies_a_frame_with_large_integers():
    column = np.array([BIG, BIG + 1])
    frame = pd.DataFrame({"a": column, "b": 0.5}, copy=False)
    queries, model = frame.copy(), make_transformer("hamming").fit(frame)
    column[:] = 0
    assert_array_equal(model.transform(queries), [[0, 0.5], [0.5, 0]])


def test_argmin_along_the_rows_of_a_precomputed_frame():
    frame = pd.DataFrame({"a": [2**60, 1], "b": [0.5, 3]})
    found = skdist.pairwise_distances_argmin(frame, np.eye(2), axis=0, metric="precomputed")
    assert_array_equal(found, [1, 0])


def test_a_masked_bfloat16_array_whose_fill_value_was_set_by_pickling():
    rows = np.ma.masked_array(np.array([[0], [3], [9]], ml_dtypes.bfloat16), [[0], [0], [1]])
    result = skdist.pdist(pickle.loads(pickle.dumps(rows)))
    assert_same_bits(result, np.float32([3, np.nan, np.nan]))
