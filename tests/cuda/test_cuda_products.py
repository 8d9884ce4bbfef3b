"""The expanded form on a GPU, which in float32 runs on tensor cores."""

import numpy as np
import pytest
from scipy.spatial.distance import squareform

import skdist
from costs import changed_costs
from emulator import EmulatedGpu
from gpus import ANY_PRODUCTS, ANY_PRODUCTS_ON_ORDINARY_CORES, CUDA, SMALL_PRODUCTS, TINY, get, put
from helpers import assert_same_bits
from reference import assert_accurate
from samples import GEOMETRIES, awkward, normal
from skdist._utils.routes import RouteName, recorded_routes
from skdist_kernels.cuda.tensor_check import tensor_cores_are_accurate


@pytest.fixture
def small_products():
    """Let the expanded form run at sizes that the emulator can afford."""
    with changed_costs(**SMALL_PRODUCTS):
        yield


@pytest.fixture
def any_products():
    """Take the expanded form however many pairs it leaves in doubt, and check that it ran."""
    with changed_costs(**ANY_PRODUCTS), recorded_routes() as routes:
        yield
    assert routes & {RouteName.CUDA_EXPANDED, RouteName.CUDA_SPLIT_PRODUCT}


@pytest.mark.parametrize(
    ("sections", "dtype", "route"),
    [
        ({}, np.float32, RouteName.CUDA_TILES),
        (ANY_PRODUCTS, np.float32, RouteName.CUDA_SPLIT_PRODUCT),
        (ANY_PRODUCTS, np.float64, RouteName.CUDA_EXPANDED),
        (ANY_PRODUCTS_ON_ORDINARY_CORES, np.float32, RouteName.CUDA_EXPANDED),
    ],
)
def test_the_table_of_costs_chooses_the_form(emulated, sections, dtype, route):
    XA, XB = normal(5, 3, dtype=dtype), normal(7, 3, dtype=dtype, seed=1)
    with changed_costs(**sections), recorded_routes() as routes:
        result = skdist.cdist(XA, XB, **CUDA)
    assert routes == {route}
    assert_accurate(result, XA, XB)


@pytest.mark.usefixtures("any_products")
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_awkward_data_is_accurate_in_the_expanded_form(gpu, geometry, dtype):
    XA, XB = awkward(geometry, 20, 21, 32, dtype)
    assert_accurate(skdist.cdist(XA, XB, **CUDA), XA, XB)


@pytest.mark.usefixtures("small_products")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_expanded_form_is_guarded(gpu, metric, dtype):
    offset = 1000 if metric == "euclidean" else 0
    XA, XB = (normal(n, 32, dtype=dtype, seed=n) + offset for n in (130, 131))
    # These lie between the sampled rows, so that only the guard can save them.
    XB[1::16] = XA[1::16]
    XB[3::16] = np.nextafter(XA[3::16], np.inf)
    result = skdist.cdist(XA, XB, metric, **CUDA)
    assert_accurate(result, XA, XB, metric)
    assert not np.array_equal(result, skdist.cdist(XA, XB, metric, method="direct", **CUDA))
    assert_same_bits(skdist.cdist(XA, XB, metric, **TINY), result)


@pytest.mark.usefixtures("small_products")
def test_clustered_data_goes_the_direct_way(gpu):
    XA, XB = awkward("close_clusters", 128, 128, 24, np.float32)
    direct = skdist.cdist(XA, XB, method="direct", **CUDA)
    assert_same_bits(skdist.cdist(XA, XB, **CUDA), direct)


@pytest.mark.usefixtures("small_products")
def test_each_batch_item_has_its_own_centre(gpu):
    X = normal(2, 128, 32, dtype=np.float32) + np.float32([[[0]], [[1000]]])
    result = skdist.pdist(X, **CUDA)
    for item in range(2):
        assert_accurate(result[item], X[item])
        assert_same_bits(result[item], skdist.pdist(X[item], **CUDA))


@pytest.mark.usefixtures("any_products")
@pytest.mark.parametrize(("n", "m", "d"), [(129, 17, 33), (15, 130, 24)])
def test_products_around_the_tile_edges(gpu_in_each_order, n, m, d):
    gpu = gpu_in_each_order
    XA, XB = normal(n, d, dtype=np.float32), normal(2, m, d, dtype=np.float32, seed=1)
    result = get(gpu, skdist.cdist(put(gpu, np.asfortranarray(XA)), put(gpu, XB)))
    for item in range(2):
        assert_accurate(result[item], XA, XB[item])


@pytest.mark.usefixtures("any_products")
def test_a_pair_has_the_same_bits_either_way_round(gpu):
    # With two features that count, a product is large enough for its last bit to show.
    X = normal(260, 24, dtype=np.float32) * np.float32([1, 1, *[0.1] * 22])
    square = skdist.pairwise_distances(X, **CUDA)
    chunks = skdist.pairwise_distances_chunked(X, device="cuda", working_memory=0.04)
    assert_same_bits(np.vstack(list(chunks)), square)
    assert_same_bits(get(gpu, skdist.pdist(put(gpu, X))), squareform(square))


_LONG = [pytest.param(d, marks=pytest.mark.gpu) for d in (128, 1023, 1024, 2048, 4096, 10_000)]


@pytest.mark.usefixtures("any_products")
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("d", _LONG)
def test_rows_whose_rounding_errors_all_point_one_way(metric, d):
    a, b = (normal(n, 2, dtype=np.float32, seed=n) for n in (500, 501))
    for counts in ([d // 2, d - d // 2], [1, d - 1]):
        # Equal features are one feature with a weight. The first may outweigh all the others.
        XA, XB = (rows / np.sqrt(counts, dtype=np.float32) for rows in (a, b))
        result = skdist.cdist(XA.repeat(counts, 1), XB.repeat(counts, 1), metric, **CUDA)
        assert_accurate(result, XA, XB, metric, w=counts)


@pytest.mark.usefixtures("any_products")
def test_long_rows_are_multiplied_in_runs(gpu):
    a, b = (normal(n, 1, dtype=np.float32, seed=n) for n in (8, 9))
    result = skdist.cdist(a.repeat(1025, 1), b.repeat(1025, 1), **CUDA)
    assert_accurate(result, a, b, w=[1025])


@pytest.mark.usefixtures("any_products")
def test_whole_numbers_too_long_for_float16_are_exact(gpu):
    XA = np.zeros((40, 24), np.float32)
    XA[:, 0], XA[:, 1] = np.arange(2030, 2070), np.arange(980, 1020)
    XB = XA * np.float32([1, -1, *[0] * 22])
    XB = np.vstack([XB, -XB])[np.arange(80).reshape(2, 40).T.ravel()][:16]  # Centred on 0.
    XB[:, 0] += 16 * np.sign(XB[:, 0])
    exact = ((XA[:, None].astype(int) - XB.astype(int)) ** 2).sum(axis=2)
    promised = exact < 2**22
    assert promised.sum() > 100
    result = skdist.cdist(XA, XB, "sqeuclidean", **CUDA)
    np.testing.assert_array_equal(result[promised], exact[promised])


@pytest.mark.usefixtures("any_products")
def test_a_gpu_with_no_tensor_cores(gpu, monkeypatch):
    XA, XB = normal(20, 40, dtype=np.float32), normal(21, 40, dtype=np.float32, seed=1)
    split, had_them = skdist.cdist(XA, XB, **CUDA), gpu.has_tensor_cores
    monkeypatch.setattr(gpu, "has_tensor_cores", False)
    plain = skdist.cdist(XA, XB, **CUDA)
    assert_accurate(plain, XA, XB)
    assert np.array_equal(plain, split) != had_them


def test_tensor_cores_are_tried_before_they_are_trusted(gpu, monkeypatch):
    # Before compute capability 8.0 there are none to try, and the ordinary cores serve.
    assert gpu.has_tensor_cores == (gpu.capability >= (8, 0))
    if not gpu.has_tensor_cores:
        gpu = EmulatedGpu()
    assert tensor_cores_are_accurate(gpu)
    download = gpu.download
    monkeypatch.setattr(gpu, "download", lambda block: lambda: download(block)() * (1 - 2.0**-18))
    assert not tensor_cores_are_accurate(gpu)
