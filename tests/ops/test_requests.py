"""A new kind of result is one record. These two are defined here, and no engine knows them."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
import torch
from scipy import sparse

import skdist
from gpus import get, put
from helpers import assert_same_bits, peak_memory
from samples import normal
from skdist._core.requests import Reduction
from skdist._ops.entry import compute, compute_gradients, make_call

X, Y = normal(150, 5), normal(140, 5, seed=1)


class RowSum(Reduction):
    def reduce(self, rows):
        return rows.sum(axis=-1)

    def merge(self, *parts):
        return sum(parts)

    def pair_gradient(self, grad, block, distances):
        return grad[(*block.items, block.rows, None)]


class SumOfSquares(RowSum):
    def reduce(self, rows):
        return super().reduce(rows * rows)

    def pair_gradient(self, grad, block, distances):
        return 2 * distances() * super().pair_gradient(grad, block, distances)


def call(metric="euclidean", device="auto", n_jobs=None, working_memory=0.05):
    return make_call(metric, {}, (None, "auto", device, n_jobs, working_memory, False))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("metric", "kind"),
    [
        ("cosine", np.asarray),
        ("cityblock", lambda rows: sparse.csr_array(np.pad(rows, [(0, 0), (0, 99)]))),
        (lambda a, b: abs(a - b).max(), np.asarray),
        ("mahalanobis", lambda rows: da.from_array(rows, chunks=(31, 5))),
    ],
    ids=["dense", "sparse", "function", "dask"],
)
def test_on_the_host(metric, kind):
    expected = skdist.pairwise_distances(X, metric=metric).sum(axis=1)
    result = compute(call(metric), RowSum(), kind(X))
    assert isinstance(result, da.Array) == isinstance(kind(X), da.Array)
    assert_close(result, expected)


def test_the_bits_depend_on_neither_threads_nor_memory():
    whole = compute(call(n_jobs=1, working_memory=None), RowSum(), X, Y)
    assert_same_bits(compute(call(n_jobs=3, working_memory=1e-3), RowSum(), X, Y), whole)


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_on_a_gpu(gpu, device):
    expected = skdist.cdist(X, Y, "sqeuclidean").sum(axis=1)
    assert_close(get(gpu, compute(call(device=device), SumOfSquares(), put(gpu, X), Y)), expected)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_gradient_on_a_gpu(gpu, on_gpu):
    grad = normal(len(X))
    given = put(gpu, grad) if on_gpu else grad
    found = compute_gradients(call(device="cuda"), SumOfSquares(), given, None, X, Y)
    expected = skdist.cdist_backward(grad[:, None], X, Y, "sqeuclidean")
    for pair in zip(get(gpu, found) if on_gpu else found, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("request_type", [RowSum, SumOfSquares])
def test_gradcheck(request_type):
    x, y = (torch.tensor(rows[:4], requires_grad=True) for rows in (X, Y))
    for inputs in ([x, y], [x]):
        assert torch.autograd.gradcheck(partial(compute, call("cosine"), request_type()), inputs)


def test_neither_pass_holds_the_matrix():
    rows = normal(3000, 2)

    def both():
        result = compute(call(working_memory=2), SumOfSquares(), rows)
        return compute_gradients(call(working_memory=2), SumOfSquares(), 1, result, rows)

    assert peak_memory(both)[1] < len(rows) ** 2 * rows.itemsize / 10
