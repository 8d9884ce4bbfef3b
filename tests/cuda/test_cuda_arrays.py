"""What CuPy does differently from NumPy must not reach a result."""

import numpy as np
import pandas as pd
import pytest
import sklearn

import gpu_digits
import skdist
from gpus import CUDA, get, put
from helpers import assert_same_bits, rejected
from samples import normal
from skdist._backends.cuda.preparation import CudaPreparation
from skdist._metrics.registry import METRICS
from skdist._metrics.spec import Context

TINY32 = np.float32(1e-40)


class OnlyTheInterface:
    def __init__(self, array):
        self._array = array
        self.__cuda_array_interface__ = {
            "shape": array.shape,
            "strides": array.strides,
            "typestr": array.dtype.str,
            "data": (array.data.ptr, False),
            "version": 3,
        }


def test_an_out_that_overlaps_a_foreign_view_is_refused(gpu):
    memory = put(gpu, normal(40))

    def view(start, *shape):
        return gpu.wrap(memory.data.ptr + 8 * start, 8 * 16, memory, shape, np.float64, None)

    for rows in (view(0, 4, 2), view(0, 4, 2)[::-1], view(22, 4, 2)):
        with rejected("shares memory"):
            skdist.cdist(rows, np.eye(4, 2), out=view(7, 4, 4))
    skdist.cdist(view(0, 4, 2), np.eye(4, 2), out=view(8, 4, 4))


def test_pinned_input_may_be_reused_once_the_call_has_returned(gpu):
    X, Y = normal(5, 3), normal(4, 3, seed=1)
    pinned = np.frombuffer(gpu.xp.cuda.alloc_pinned_memory(Y.nbytes), count=Y.size).reshape(4, 3)
    pinned[...] = Y
    result = skdist.cdist(put(gpu, X), pinned)
    pinned[...] = 0
    assert_same_bits(get(gpu, result), skdist.cdist(X, Y, **CUDA))


def test_the_threads_of_the_cpu_wait_for_the_callers_stream(gpu):
    X = normal(60, 3)
    with gpu.selected(), gpu.xp.cuda.Stream(non_blocking=True):
        result = get(gpu, skdist.cdist(put(gpu, X), X, lambda a, b: abs(a - b).sum(), n_jobs=3))
    np.testing.assert_allclose(result, skdist.cdist(X, X, "cityblock"), rtol=1e-13)


def test_a_negative_subnormal_is_refused(gpu):
    X = np.ones((3, 4), np.float32)
    X[1, 2] = -TINY32
    with rejected("negative"):
        skdist.pdist(put(gpu, X)[:, ::2], "hellinger")


def test_the_kernel_of_a_subnormal_distance(gpu):
    X = np.float32([[0], [TINY32]])
    step = skdist.PairwiseDistanceTransformer("cityblock", mode="kernel", gamma=1e40)
    np.testing.assert_allclose(get(gpu, step.fit_transform(put(gpu, X)))[0], [1, 1 / np.e], 1e-4)


@pytest.mark.parametrize(
    ("metric", "params", "shapes"),
    [
        ("cityblock", {}, [(2, 1, 3, 2), (3, 4, 2)]),
        ("seuclidean", {}, [(2, 3, 2), (4, 2)]),
        ("minkowski", {"p": 50}, [(3, 2), (4, 2)]),
        ("haversine", {}, [(3, 2), (4, 2)]),
    ],
    ids=["broadcast", "by item", "widened", "on a sphere"],
)
def test_subnormal_gradients_survive(gpu, metric, params, shapes):
    XA, XB = (normal(*shape, dtype=np.float32, seed=len(shape) + shape[-2]) / 3 for shape in shapes)
    expected = skdist.cdist_backward(TINY32, XA, XB, metric, **params)
    found = skdist.cdist_backward(TINY32, put(gpu, XA), XB, metric, **params)
    for actual, wanted in zip(get(gpu, found), expected, strict=True):
        assert wanted.any()
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=TINY32 / 100)


def test_subnormal_angles_survive(gpu):
    X = np.float32([[TINY32, 0], [0, 0]])
    preparation = CudaPreparation(gpu, METRICS["haversine"].build(Context(2, X.dtype)), X.dtype, 2)
    with gpu.selected():
        assert preparation.stages(put(gpu, X[None]))[-1].get()[0, 0, 2] == TINY32


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, np.float32, np.float64])
def test_the_range_around_the_tile_edges(gpu_in_each_order, dtype):
    gpu = gpu_in_each_order
    values = (
        abs(9 * normal(2, 3, 5, 7, 23)) if dtype == np.uint64 else 9 * normal(2, 3, 5, 7, 23)
    ).astype(dtype)
    values[1, 2, 4, 6, 22] = 2**64 - 1 if dtype == np.uint64 else 1
    with gpu.selected():
        for view in (np.s_[...], np.s_[::-1, ::2, ::2, ::2, ::2], np.s_[0, 0, 0, :1, :1]):
            expected = min(values[view].min(), 0), max(values[view].max(), 0), False
            assert gpu.min_max(put(gpu, values)[view])() == expected


def test_the_range_passes_over_nan(gpu):
    with gpu.selected():
        assert gpu.min_max(put(gpu, [np.nan, -2, np.inf, np.nan]))() == (-2, np.inf, True)


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray])
def test_checking_values_takes_one_kernel_one_wait_and_no_copy(emulated, layout, monkeypatch):
    rows, download, waits = (
        put(emulated, layout(abs(normal(300, 80))))[:, ::2],
        emulated.download,
        [],
    )
    monkeypatch.setattr(emulated, "download", lambda block: waits.append(0) or download(block))
    before = emulated.cuda.used
    skdist.pairwise_distances_chunked(rows, metric="hellinger")
    [(kernel, n_blocks)] = emulated.launches
    assert (kernel.name, len(waits)) == ("min_max", 1)
    assert n_blocks > emulated.n_processors
    assert emulated.cuda.peak - before < 1000


def test_an_object_with_only_the_cuda_array_interface(gpu):
    X = normal(6, 4)
    foreign = OnlyTheInterface(put(gpu, X)[1:, ::2])
    assert_same_bits(get(gpu, skdist.pdist(foreign)), skdist.pdist(X[1:, ::2], **CUDA))
    assert skdist.equal(foreign, X[1:, ::2])


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_host_input_with_an_out_on_the_gpu(gpu, device):
    with rejected("out is on a GPU", "Move", error=TypeError):
        skdist.pdist(normal(3, 2), out=put(gpu, np.empty(3)), device=device)


def test_a_data_frame_is_made_from_a_result_on_the_gpu(gpu):
    X = normal(5, 3)
    expected = skdist.pairwise_distances(X, **CUDA)
    step = skdist.PairwiseDistanceTransformer()
    with sklearn.config_context(transform_output="pandas"):
        frames = [step.fit_transform(put(gpu, X))]
    frames.append(step.set_output(transform="pandas").transform(put(gpu, X)))
    for frame in frames:
        assert isinstance(frame, pd.DataFrame)
        assert_same_bits(frame.to_numpy(), expected)


@pytest.mark.parametrize("load", [gpu_digits.digits, gpu_digits.patches])
def test_uint8_images_get_the_neighbours_of_the_direct_matrix(emulated, load):
    assert gpu_digits.count_faults(load, n_fit=70, n_queries=20, n_calls_between=2) == 0
    # Only rows that stay on the GPU as uint8 are converted there.
    assert {"store", "nearest", "convert"} <= {kernel.name for kernel, _ in emulated.launches}
