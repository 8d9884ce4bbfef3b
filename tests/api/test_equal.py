"""equal, against Python's exact comparison of numbers."""

import itertools
import time

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import skdist
from helpers import peak_memory, rejected
from samples import LAYOUTS, normal

BFLOAT16 = ml_dtypes.bfloat16
EDGES = [
    *(0, 1, -1, 255, -128, 2049, 2**24 + 1, 2**31, 2**32 - 1, 2**53, 2**53 + 1, -(2**53) - 1),
    *(2**63 - 1, 2**63, -(2**63), 2**64 - 1, 2.0**64, -0.0, 0.1, -1 + 2.0**-53, 6e-8, 1e-40),
    *(65504.0, np.inf, -np.inf, np.nan, 1j, 1 + 1j),
]
# Each way of loading and each way of comparing occurs, without the square of all dtypes.
PAIRS = [
    *((dtype, dtype) for dtype in ("?", "i1", "u8", "f2", BFLOAT16, "f4", "f8", "c8", "g")),
    *[("?", "u1"), ("i1", "u1"), ("i2", "u4"), ("i8", "u8"), ("i8", "f8"), ("f4", "u8")],
    *[("f2", BFLOAT16), (">f2", "i4"), ("f4", ">f8"), ("c8", ">c16"), ("c16", "i8")],
    *[("g", "u8"), (BFLOAT16, "G"), ("O", "f8")],
]


def edges(dtype):
    """Return the edge values as the dtype rounds or wraps them."""
    complex_too = np.dtype(dtype).kind in "cO"
    with np.errstate(all="ignore"):
        values = [value for value in EDGES if complex_too or not isinstance(value, complex)]
        return np.array([np.array(value).astype(dtype)[()] for value in values], dtype)


def exact(value):
    if isinstance(value, np.longdouble | np.clongdouble):
        whole = value.imag == 0 and np.isfinite(value) and value.real % 1 == 0
        return int(value.real) if whole else complex(value)
    return value.item() if isinstance(value, np.generic) else value


@pytest.mark.parametrize("dtypes", PAIRS, ids=str)
def test_values_are_compared_exactly(dtypes):
    for a, b in itertools.product(*map(edges, dtypes)):
        # One number takes the scalar loop, and 64 the vector loop.
        for size in (1, 64):
            left, right = np.full(size, a, dtypes[0]), np.full(size, b, dtypes[1])
            assert skdist.equal(left, right) is (exact(a) == exact(b)), (a, b)


def test_every_float16_is_itself():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        assert skdist.equal(halves, halves.astype(np.float32), equal_nan=True)


def test_any_nonzero_byte_is_true():
    assert skdist.equal(np.full(70, 2, np.uint8).view(bool), np.ones(70, bool))


@pytest.mark.parametrize("dtype", ["f4", BFLOAT16, "c16", "g"])
def test_nan_equals_nan_only_on_request(dtype):
    a = np.array([1, np.nan] * 40, dtype)
    assert not skdist.equal(a, a)
    assert skdist.equal(a, -(-a).copy(), equal_nan=True)
    assert not skdist.equal(a, np.ones_like(a), equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 101), (2, 3, 1, 2, 5)])
def test_a_difference_is_found_at_every_place(shape, layout):
    a = normal(*shape, dtype=np.float32)
    assert skdist.equal(a, LAYOUTS[layout](a))
    for index in np.ndindex(shape):
        b = a.copy()
        b[index] += 1
        assert not skdist.equal(a, LAYOUTS[layout](b))
        assert not skdist.equal(LAYOUTS[layout](a), LAYOUTS[layout](b))


@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda a: a[:, 1:]])
def test_large_arrays_are_compared_whole_and_in_place(view):
    a = normal(1500, 2001, dtype=np.float32)
    b = a.astype(">f8")
    same, peak = peak_memory(lambda: skdist.equal(view(a), view(b)))
    assert same
    assert peak < a.size / 8  # Not even a bit for each entry.
    for row in range(0, 1500, 107):
        for place in ((row, 1), (-1 - row, -1)):
            b[place] += 1
            assert not skdist.equal(view(a), view(b))
            b[place] = a[place]


def test_the_search_stops_at_the_first_difference():
    column = np.zeros((100_000, 1), np.float32)
    a = np.broadcast_to(column.copy(), (100_000, 10**6))
    column[3] = 1
    skdist.equal(a[:2, :2], a[:2, :2])
    start = time.process_time()
    assert not skdist.equal(a, np.broadcast_to(column, a.shape))
    assert time.process_time() - start < 5  # The whole would take minutes.


def test_shapes_must_match():
    assert not skdist.equal(np.zeros((2, 3)), np.zeros((3, 2)))
    assert not skdist.equal(np.zeros((1, 3)), np.zeros(3))
    assert not skdist.equal(np.zeros((0, 3)), np.zeros((0, 2)))
    assert skdist.equal(np.zeros((0, 3)), np.zeros((0, 3)))


def test_array_likes():
    assert skdist.equal([[1, 2]], ((1.0, 2.0),))
    assert skdist.equal(3, np.float64(3))
    assert not skdist.equal(3, 4)
    masked = np.ma.array([1, 2], mask=[False, True])
    assert not skdist.equal(masked, [1, 2])
    assert skdist.equal(masked, [1, np.nan], equal_nan=True)


@pytest.mark.parametrize("value", [["a"], scipy.sparse.eye_array(2), None])
def test_other_things_are_rejected(value):
    with rejected(r"\bb\b", "numbers", error=TypeError):
        skdist.equal([1], value)


def test_a_ragged_list_is_named():
    with rejected("rows of b", "one length", error=ValueError):
        skdist.equal([[1], [2]], [[1], [2, 3]])
