"""``equal`` on a GPU."""

import numpy as np
import pytest

import skdist
from gpus import put
from samples import normal


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        (np.float32([0.0, 1e-40]), np.float32([-0.0, 1e-40]), True),
        (np.float32([1e-40]), np.float32([0]), False),
        (np.float32([0.1]), np.float64([0.1]), False),
        (np.int64([2**60, -(2**63)]), np.float64([2**60, -(2**63)]), True),
        (np.int64([2**60 + 1]), np.float64([2**60]), False),
        (np.int64([-1]), np.uint64([2**64 - 1]), False),
        (np.int64([2**63 - 1]), np.uint64([2**63 - 1]), True),
        (np.array([True, False]), np.int8([1, 0]), True),
        (np.complex64([1, 2]), np.float64([1, 2]), True),
        (np.complex64([1, 2 + 1j]), np.float64([1, 2]), False),
        (np.float32([1, 1]), np.float32([[1, 1]]), False),
        (np.float32([]), np.float32([]), True),
        (np.float32(3), np.float32(4), False),
    ],
)
def test_values_are_compared_exactly(gpu, a, b, same):
    assert skdist.equal(put(gpu, a), put(gpu, b)) is same
    assert skdist.equal(a, put(gpu, b)) is same


def test_every_float16(gpu):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    a, b = put(gpu, halves), put(gpu, halves.astype(np.float32))
    assert skdist.equal(a, b, equal_nan=True)
    assert not skdist.equal(a, b)


def test_any_strides_around_the_tile_edges(gpu_in_each_order):
    gpu, values = gpu_in_each_order, normal(3, 2, 4, 5, 87, dtype=np.float32)
    view = np.s_[::-1, :, ::2, 1:, ::2]
    held = put(gpu, values)
    for place in (None, (0, 0, 0, 0, 0), (2, 1, 1, 3, 43)):
        other = np.asfortranarray(values[view])
        if place:
            other[place] += 1
        assert skdist.equal(held[view], put(gpu, other)) is (place is None)


def test_no_temporary_is_made(emulated):
    a, b = put(emulated, np.ones((50, 60))), put(emulated, np.ones((60, 100), np.float32))
    before = emulated.cuda.used
    view = b[:, ::2].transpose()
    counts = emulated.count(skdist.equal, a, view)
    assert emulated.cuda.peak - before == counts.bytes_moved == 8
    assert skdist.equal(a, view)
