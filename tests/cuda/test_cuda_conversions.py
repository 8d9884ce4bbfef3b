"""Every dtype that a GPU can store is read rightly, over the whole of its range."""

import ml_dtypes
import numpy as np
import pytest

import skdist
from gpus import get, put
from helpers import assert_same_bits
from skdist_kernels.cuda.convert import as_numbers, as_truths, unfolded
from skdist_kernels.cuda.launch import THREADS, ceil_div, typed_kernel

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
STORED = ["bool", *INTEGERS, "float16", "float32", "float64"]


def range_ends(name):
    """Both ends of a dtype, and the values around each place where a conversion can go wrong."""
    if name == "bool":
        return np.array([False, True, True, False])
    if name in INTEGERS:
        info = np.iinfo(name)
        # The last one lies just above a float32 tie, which a detour through float64 would miss.
        powers = [2**bits for bits in (0, 7, 8, 15, 16, 24, 31, 32, 53, 63)] + [2**62 + 2**38]
        near = {sign * power + step for power in powers for sign in (-1, 1) for step in (-1, 0, 1)}
        near |= {info.min, info.min + 1, info.max - 1, info.max}
        return np.array(sorted(each for each in near if info.min <= each <= info.max), name)
    info = np.finfo(name)
    largest_subnormal = info.tiny - info.smallest_subnormal
    sizes = [0, info.smallest_subnormal, largest_subnormal, info.tiny, 1 + info.eps, info.max]
    sizes = np.array([*sizes, np.inf], name)
    return np.concatenate([sizes, -sizes])


def converted(values, dtype):
    with np.errstate(over="ignore", under="ignore"):
        return values.astype(dtype)


@pytest.mark.parametrize("stored", STORED)
def test_numbers_are_converted_as_numpy_does(gpu, stored, dtype):
    values = range_ends(stored)
    with gpu.selected():
        found = as_numbers(gpu, put(gpu, values[None, None]), np.dtype(dtype))
    assert_same_bits(get(gpu, found).ravel(), converted(values, dtype))


@pytest.mark.parametrize("stored", STORED)
def test_any_value_but_zero_is_true(gpu, stored):
    values = range_ends(stored)
    block = put(gpu, values[None, None])
    with gpu.selected():
        flags = as_truths(gpu, block, None, np.dtype(np.float32))
        words = as_truths(gpu, block, None, np.dtype(np.int32))
    assert_same_bits(get(gpu, flags).ravel(), (values != 0).astype(np.float32))
    bits = np.unpackbits(get(gpu, words).ravel().view(np.uint8))
    assert_same_bits(bits[: len(values)].astype(bool), values != 0)
    assert not bits[len(values) :].any()


@pytest.mark.parametrize("stored", STORED)
def test_a_condensed_gradient_is_converted_as_numpy_does(gpu, stored):
    values = range_ends(stored)
    n = len(values) + 1
    condensed = np.zeros((1, n * (n - 1) // 2), stored)
    condensed[0, : n - 1] = values
    with gpu.selected():
        first_row = unfolded(gpu, put(gpu, condensed), n, slice(0, 1), slice(1, n), np.dtype("d"))
    assert_same_bits(get(gpu, first_row).ravel(), converted(values, np.float64))


@pytest.mark.parametrize("stored", STORED)
def test_the_range_of_values_reaches_both_ends(gpu, stored):
    values = range_ends(stored)
    values = values[np.isfinite(values)]
    assert gpu.min_max(put(gpu, values))() == (min(values.min(), 0), values.max(), False)


@pytest.mark.parametrize("stored", STORED)
def test_equal_compares_with_floats_by_exact_value(gpu, stored):
    values = range_ends(stored)
    floats = values.astype(np.float64)
    is_exact = np.array([a == b for a, b in zip(values.tolist(), floats.tolist(), strict=True)])
    assert skdist.equal(put(gpu, values[is_exact]), put(gpu, floats[is_exact]))
    for index in np.flatnonzero(~is_exact):
        assert not skdist.equal(put(gpu, values[[index]]), put(gpu, floats[[index]]))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_short_float_is_converted(gpu, name):
    bits = np.arange(2**16, dtype=np.uint16)
    expected = bits.view(np.float16 if name == "float16" else ml_dtypes.bfloat16).astype(np.float32)
    kernel = typed_kernel("convert", Source=name, Result="float32")
    with gpu.selected():
        out = gpu.xp.empty((1, 1, len(bits)), np.float32)
        kernel(gpu, ceil_div(len(bits), THREADS), put(gpu, bits[None, None]), 0, 0, 0, out)
    found = get(gpu, out).ravel()
    is_number = ~np.isnan(expected)
    assert_same_bits(found[is_number], expected[is_number])
    assert np.isnan(found[~is_number]).all()


@pytest.mark.parametrize("stored", ["bool", *INTEGERS, "float16"])
def test_fitted_rows_that_fill_their_dtype_are_searched_rightly(gpu, stored):
    values = range_ends(stored)
    rows = values[np.isfinite(values)][:, None]
    exact = abs(rows.astype(np.float64) - rows.astype(np.float64).T)
    order = np.argsort(exact, axis=1, kind="stable")[:, :3]
    model = skdist.NearestNeighbors(metric="cityblock", dtype=np.float64, device="cuda").fit(rows)
    found = get(gpu, model.kneighbors(put(gpu, rows), 3))
    assert_same_bits(found, (np.take_along_axis(exact, order, axis=1), order))
