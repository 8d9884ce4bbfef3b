"""``pairwise_distances_chunked``: the sizes of its chunks, and ``reduce_func``."""

from types import GeneratorType

import numpy as np
import pytest
import sklearn.metrics
from numpy.testing import assert_array_equal

import skdist
from helpers import assert_same_bits, rejected
from samples import normal

X, Y = normal(100, 6), normal(128, 6, seed=1)
ROW_MIB = 128 * 8 / 2**20


def lengths(chunks):
    return [len(chunk) for chunk in chunks]


@pytest.mark.parametrize("rows", [1, 7, 32.5, 100, 1e6])
def test_chunks_are_sized_as_in_scikit_learn(rows):
    working_memory = rows * ROW_MIB
    expected = sklearn.metrics.pairwise_distances_chunked(X, Y, working_memory=working_memory)
    chunks = skdist.pairwise_distances_chunked(X, Y, working_memory=working_memory)
    assert lengths(chunks) == lengths(expected)


def test_the_default_is_scikit_learns_setting():
    with sklearn.config_context(working_memory=40 * ROW_MIB):
        assert lengths(skdist.pairwise_distances_chunked(X, Y)) == [40, 40, 20]


def test_a_chunk_is_never_less_than_a_row():
    assert lengths(skdist.pairwise_distances_chunked(X, Y, working_memory=1e-9)) == [1] * 100


def test_chunks_are_made_on_demand():
    huge = np.arange(1e6)[:, None]
    chunks = skdist.pairwise_distances_chunked(huge, metric="cityblock", working_memory=16)
    assert isinstance(chunks, GeneratorType)
    assert_array_equal(next(chunks), abs(huge[:2] - huge.T))
    assert_array_equal(next(chunks), abs(huge[2:4] - huge.T))


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "gower"])
def test_parameters_are_estimated_once_from_all_rows(metric):
    chunks = skdist.pairwise_distances_chunked(Y, metric=metric, working_memory=3 * ROW_MIB)
    assert_same_bits(np.vstack(list(chunks)), skdist.pairwise_distances(Y, metric=metric))


def test_reduce_func_gets_each_chunk_and_its_first_row():
    def nearest(chunk, start):
        return chunk.argmin(axis=1), start + np.arange(len(chunk))

    results = skdist.pairwise_distances_chunked(
        X, Y, reduce_func=nearest, working_memory=30 * ROW_MIB
    )
    indices, rows = map(np.concatenate, zip(*results, strict=True))
    assert_array_equal(indices, skdist.pairwise_distances(X, Y).argmin(axis=1))
    assert_array_equal(rows, np.arange(100))


def test_reduce_func_may_overwrite_its_chunk_and_return_none():
    kept = []

    def spoil(chunk, start):
        kept.append(chunk.copy())
        chunk[:] = -1

    results = skdist.pairwise_distances_chunked(Y, reduce_func=spoil, working_memory=64 * ROW_MIB)
    assert list(results) == [None, None]
    assert_same_bits(np.vstack(kept), skdist.pairwise_distances(Y))


@pytest.mark.parametrize(
    ("reduce_func", "error", "words"),
    [
        (lambda chunk, start: chunk[1:], ValueError, ["99", "100"]),
        (lambda chunk, start: (chunk, chunk[1:]), ValueError, ["99", "100"]),
        (lambda chunk, start: 7, TypeError, ["7|int", "100"]),
        ("min", (TypeError, ValueError), ["min|str"]),
    ],
)
def test_a_bad_reduce_func(reduce_func, error, words):
    with rejected("reduce_func", *words, error=error):
        next(skdist.pairwise_distances_chunked(X, Y, reduce_func=reduce_func))
