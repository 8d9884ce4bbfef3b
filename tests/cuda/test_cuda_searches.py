"""Searches whose results stay on a GPU: a batch of them, and the counts of neighbours."""

import numpy as np
import pytest

import skdist
from costs import changed_costs
from gpus import ANY_PREFILTER, CUDA, TINY, get, put
from helpers import assert_same_bits
from skdist._core.filters import Filter
from skdist._core.problem import BATCHED_PAIRWISE
from skdist._core.searches import KNearest
from skdist._ops.entry import compute, make_call
from skdist._utils.options import RawOptions
from skdist._utils.routes import RouteName, recorded_routes


def grid_rows(*shape, seed=0):
    """Whole numbers, whose distances are exact on either device and often tie."""
    return np.random.default_rng(seed).integers(9, size=(*shape, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [((3, 70), (3, 140)), ((2, 1, 5), (3, 9)), ((5,), (4, 9)), ((4, 9), None), ((0, 5), (9,))],
)
def test_batches_broadcast(gpu_in_each_order, x_shape, y_shape):
    gpu = gpu_in_each_order
    X, Y = grid_rows(*x_shape), y_shape and grid_rows(*y_shape, seed=1)
    expected = skdist.kneighbors(X, Y, 4)
    assert_same_bits(get(gpu, skdist.kneighbors(put(gpu, X), Y, 4)), expected)
    assert_same_bits(skdist.kneighbors(X, Y, 4, **TINY), expected)


@pytest.mark.parametrize("costs", [{}, ANY_PREFILTER], ids=["direct", "prefiltered"])
def test_each_item_has_its_own_filter(gpu, costs):
    X, Y = grid_rows(2, 3, 9), grid_rows(3, 40, seed=1)
    rng = np.random.default_rng(0)
    pair_filter = Filter(
        allowed=rng.random((2, 1, 40)) < 0.8,
        among="same",
        query_groups=rng.integers(2, size=(2, 3, 9)),
        groups=rng.integers(2, size=40),
    )

    def search(device):
        options = RawOptions(None, "auto", device, None, None, False)
        call = make_call("euclidean", {}, options, BATCHED_PAIRWISE)
        return compute(call, KNearest(3, pair_filter, max_distance=5, padding_index=40), X, Y)

    with changed_costs(**costs):
        assert_same_bits(search("cuda"), search("cpu"))


def test_the_queries_that_overflow_a_prefilter_are_searched_again(gpu):
    if not gpu.has_tensor_cores:
        pytest.skip("This GPU has no tensor cores that the kernels can use.")
    X, Y = grid_rows(3, 5), grid_rows(3, 900, seed=1)
    # In the second item, every reference ties for the nearest. The third lies far from the others.
    Y[1] = 1
    X[2] += 1e6
    Y[2] += 1e6
    expected = skdist.kneighbors(X, Y, 2)
    with changed_costs(**ANY_PREFILTER), recorded_routes() as routes:
        assert_same_bits(get(gpu, skdist.kneighbors(put(gpu, X), put(gpu, Y), 2)), expected)
        assert_same_bits(skdist.kneighbors(X, Y, 2, **CUDA), expected)
    assert routes == {RouteName.CUDA_PREFILTER, RouteName.CUDA_TILES}


@pytest.mark.parametrize("among", [None, "same", "other"])
def test_counts_of_neighbours(gpu_in_each_order, among):
    gpu = gpu_in_each_order
    X = grid_rows(140)
    how = {"among": among, "groups": among and np.arange(len(X)) % 3}
    for radius in (3, np.arange(len(X)) % 7):
        expected = skdist.count_neighbors(X, None, radius, **how)
        assert_same_bits(
            get(gpu, skdist.count_neighbors(put(gpu, X), None, radius, **how)), expected
        )
        assert_same_bits(skdist.count_neighbors(X, None, radius, **how, **TINY), expected)
