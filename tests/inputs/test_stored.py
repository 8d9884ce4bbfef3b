"""An array on disk is read, and written, a block at a time."""

import itertools

import dask.array as da
import h5py
import numpy as np
import pytest
import torch
import zarr

import skdist
from costs import changed_costs
from helpers import (
    FUNCTIONS,
    assert_same_bits,
    make_transformer,
    memory_allowed,
    outputs,
    peak_memory,
    rejected,
)
from samples import normal


@pytest.fixture(params=["h5py", "zarr"])
def store(request, tmp_path):
    """Give a function that puts an array on disk."""
    names = map(str, itertools.count())
    if request.param == "zarr":
        yield lambda X: zarr.array(X, store=str(tmp_path / next(names)), chunks=X.shape)
    else:
        with h5py.File(tmp_path / "arrays.h5", "w") as file:
            yield lambda X: file.create_dataset(next(names), data=X)


@pytest.fixture
def in_blocks():
    """Treat every array as a large one."""
    with changed_costs(inputs={"max_loaded_values": 0}):
        yield


@pytest.mark.usefixtures("in_blocks")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_gives_the_result_of_its_clean_copy(store, function):
    X, Y = normal(2, 20, 6)
    for metric in ("euclidean", "hamming", "gower", lambda x, y: (x - y).max()):
        expected = outputs(function, X, Y, metric)
        assert_same_bits(outputs(function, store(X), store(Y), metric, n_jobs=2), expected)


@pytest.mark.usefixtures("in_blocks")
def test_batches_estimates_and_partners_of_other_kinds(store):
    X, Y = normal(3, 20, 4), normal(20, 4, seed=1)
    for metric in ("euclidean", "mahalanobis"):
        assert_same_bits(skdist.cdist(store(X), store(Y), metric), skdist.cdist(X, Y, metric))
    lazy = skdist.cdist(da.from_array(Y, chunks=10), store(Y))
    assert_same_bits(lazy.compute(scheduler="sync"), skdist.cdist(Y, Y))
    kernel = make_transformer(mode="kernel")
    assert_same_bits(kernel.fit_transform(store(Y)), kernel.fit_transform(Y))
    x = torch.tensor(X[0], requires_grad=True)
    found = [torch.autograd.grad(skdist.paired_distances(x, y).sum(), x) for y in (store(Y), Y)]
    assert torch.equal(*itertools.chain(*found))


def test_a_small_one_is_checked_like_an_array(store):
    assert skdist.pdist(store(np.float32([[0, 0], [3, 4]]))).dtype == np.float32
    with rejected("contains NaN", error=ValueError):
        skdist.pairwise_distances(store(np.array([[np.nan]])))
    with rejected("2D", error=ValueError):
        skdist.pdist(store(np.zeros(3)))


class Packed:
    """Like a netCDF variable, it stores integers and gives masked floats."""

    shape, dtype = (3, 1), np.dtype(np.int16)

    def __getitem__(self, index):
        return np.ma.masked_equal([[1], [4], [-9]], -9)[index] / 2


@pytest.mark.parametrize("limit", [0, 100])
def test_its_values_are_those_that_slicing_gives(limit):
    with changed_costs(inputs={"max_loaded_values": limit}):
        assert_same_bits(skdist.pdist(Packed()), np.array([1.5, np.nan, np.nan]))


def test_neither_input_nor_out_is_held_whole(tmp_path):
    X = normal(50_000, 256)
    with h5py.File(tmp_path / "large.h5", "w") as file:
        rows, out = file.create_dataset("X", data=X), file.create_dataset("D", (50_000, 128), "f8")

        def call():
            return skdist.pairwise_distances(rows, X[:128], out=out, working_memory=8)

        result, peak = peak_memory(call)
        assert result is out
        assert peak < memory_allowed(8)
        assert_same_bits(out[...], skdist.pairwise_distances(X, X[:128]))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (skdist.cdist, [(9, 3), (40, 3)]),
        (skdist.cdist, [(2, 9, 3), (40, 3)]),
        (skdist.pairwise_distances, [(30, 3)]),
        (skdist.pdist, [(30, 3)]),
        (skdist.pdist, [(2, 30, 3)]),
    ],
)
def test_out_is_written_in_strips(store, function, shapes):
    inputs = [normal(*shape, dtype=np.float32) for shape in shapes]
    for metric in ("cosine", "seuclidean"):
        expected = function(*inputs, metric=metric)
        out = store(np.full_like(expected, -1))
        assert function(*inputs, metric=metric, out=out, working_memory=0.004) is out
        assert_same_bits(out[...], expected)


@pytest.mark.usefixtures("in_blocks")
def test_a_bad_out(store):
    X = store(normal(4, 4))
    with rejected("out", r"\(4, 4\)", r"\(4, 3\)", error=ValueError):
        skdist.cdist(X, X, out=store(np.zeros((4, 3))))
    with rejected("out", "int64", error=ValueError):
        skdist.cdist(X, X, out=store(np.zeros((4, 4), np.int64)))
    with rejected("shares memory", error=ValueError):
        skdist.cdist(X, X, out=X)
    with rejected("out", "Dask", error=TypeError):
        skdist.cdist(da.ones((4, 4)), np.ones((4, 4)), out=X)
