"""The prefilter on tensor cores changes the speed of a search, and never its result."""

import numpy as np
import pytest

import skdist
from costs import changed_costs
from gpus import ANY_PREFILTER, CUDA, TINY
from helpers import assert_same_bits, sorted_neighbors
from samples import GEOMETRIES, awkward, normal
from skdist._inputs.devices import require_gpu
from skdist._utils.routes import RouteName, recorded_routes


@pytest.fixture
def any_size():
    with changed_costs(**ANY_PREFILTER):
        yield


def check(X, Y, k, metric="euclidean", options=CUDA):
    values, order = sorted_neighbors(X, Y, metric, **CUDA)
    with recorded_routes() as routes:
        found = skdist.kneighbors(X, Y, k, metric=metric, **options)
    assert (RouteName.CUDA_PREFILTER in routes) == require_gpu(0).has_tensor_cores
    assert_same_bits(found, (values[:, :k], order[:, :k]))


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_awkward_data(gpu, geometry, dtype):
    check(*awkward(geometry, 9, 120, 12, dtype), 2)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(("n", "m", "d"), [(129, 30, 17), (5, 385, 3)])
def test_prefilters_around_the_tile_edges(gpu_in_each_order, n, m, d):
    check(normal(n, d, dtype=np.float32), normal(m, d, dtype=np.float32, seed=1), 1)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine", "hellinger"])
def test_other_metrics_with_ties_and_zero_rows(gpu, metric):
    X = np.rint(abs(normal(100, 3, dtype=np.float32))) + (metric == "hellinger")
    check(X, None, 3, metric)


@pytest.mark.usefixtures("any_size")
def test_rounding_errors_that_all_point_one_way(gpu):
    # In float16 each of these falls to 1, so their products are about as low as they can be.
    near_one = 1 + np.float32(2**-11) * np.linspace(0.98, 0.999, 20, dtype=np.float32)
    Y = np.stack([near_one, -near_one], axis=1).reshape(-1, 1).repeat(16, axis=1)
    check(Y[-4:], Y, 1)


@pytest.mark.usefixtures("any_size")
def test_few_pairs_are_computed(emulated):
    check(normal(5, 8, dtype=np.float32), normal(2000, 8, dtype=np.float32, seed=1), 2)
    names = [kernel.name for kernel, _ in emulated.launches]
    assert "prefilter" in names
    assert "nearest" not in names


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("options", [CUDA, TINY], ids=["whole", "blocks"])
def test_rows_with_too_many_ties_are_searched_directly(gpu, options):
    X = normal(500, 2, dtype=np.float32)
    X[40:] = 5
    check(X, None, 1, options=options)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1, 10, 300])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
def test_large_searches(metric, k, dtype):
    import cupy

    rng = np.random.default_rng(k)
    centres = 3 * rng.standard_normal((20, 1, 96))
    Y = (centres + rng.standard_normal((20, 10_000, 96))).reshape(-1, 96).astype(dtype)
    Y[5000:9000] = Y[0]
    X, Y = cupy.asarray(Y[::667] + dtype(0.01)), cupy.asarray(Y)
    matrix = skdist.pairwise_distances(X, Y, metric, method="direct").get()
    order = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    expected = np.take_along_axis(matrix, order, axis=1), order
    for working_memory in (None, 40):
        for rows in (slice(None), slice(1)):
            found = skdist.kneighbors(X[rows], Y, k, metric=metric, working_memory=working_memory)
            assert_same_bits(tuple(each.get() for each in found), tuple(e[rows] for e in expected))
