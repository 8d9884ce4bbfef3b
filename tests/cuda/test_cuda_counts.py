"""With device arrays in and out, a job stays on the GPU, and a large one fills it.

These tests run no kernel. They count what a call asks of a GPU with an H100's multiprocessors.
"""

import signal
import threading

import numpy as np
import pytest
import sklearn

import skdist
from costs import changed_costs
from emulator import EmulatedGpu
from emulator.streams import Event
from gpus import ANY_PREFILTER, ANY_PRODUCTS, install, put
from samples import normal
from skdist._core.filters import Filter
from skdist._core.problem import BATCHED_PAIRWISE, CDIST
from skdist._core.requests import Matrix
from skdist._core.searches import KNearest
from skdist._ops.entry import make_call
from skdist._ops.operation import Operation
from skdist._ops.reduce import Reduce
from skdist._utils.options import RawOptions
from skdist._utils.routes import RouteName, recorded_routes

N_PROCESSORS = 132
MAX_WAITS = 4
MAX_BYTES = 2**16
"""The scans for NaN take most of this: each sends three numbers from each of 1,056 blocks."""

OPTIONS = RawOptions(None, "auto", "auto", None, None, False)


@pytest.fixture
def dry(monkeypatch):
    gpu = EmulatedGpu(memory=2**36, is_dry=True)
    gpu.n_processors = N_PROCESSORS
    return install(monkeypatch, gpu)


def ones(gpu, *shape):
    """Return a new float32 array. The few values that steer a call must be valid."""
    return put(gpu, np.ones(shape, np.float32))


def unwritten(gpu, *shape):
    """Return an array that may be too large for the host's memory to hold."""
    with gpu.selected():
        return gpu.xp.empty(shape, np.float32)


def gaussian(d):
    return np.exp(-d)


def matrix(gpu, batch, n):
    x, y = (ones(gpu, *batch, n // 4, 3) for _ in range(2))
    return lambda: skdist.cdist(x, y)


def wide_matrix(gpu, batch, n):
    x, y = ones(gpu, *batch, n, 32), ones(gpu, *batch, n + 1, 32)
    return lambda: skdist.cdist(x, y, working_memory=1)


def condensed(gpu, batch, n):
    x = ones(gpu, *batch, n // 4, 3)
    return lambda: skdist.pdist(x)


def nearest(gpu, batch, n):
    x, y = (ones(gpu, *batch, n, 3) for _ in range(2))
    return lambda: skdist.kneighbors(x, y, 5, metric="cityblock")


def nearest_among_themselves(gpu, batch, n):
    x = ones(gpu, *batch, n, 64)
    return lambda: skdist.kneighbors(x, None, 5)


def masked_search(gpu, batch, n):
    x = ones(gpu, *batch, n, 3)
    request = KNearest(5, Filter(allowed=np.arange(n) % 2 == 0))
    operation = Operation(make_call("cityblock", {}, OPTIONS, BATCHED_PAIRWISE), request)
    return lambda: operation.forward(x)


def softmin(gpu, batch, n):
    x, y, offsets = ones(gpu, *batch, n, 3), ones(gpu, *batch, n, 3), ones(gpu, *batch, n)
    return lambda: skdist.pairwise_reduce(x, y, "logsumexp", transform=gaussian, offsets=offsets)


def weighted_mean(gpu, batch, n):
    x, weights = ones(gpu, *batch, n, 3), put(gpu, np.ones((*batch, n, 2)))
    return lambda: skdist.pairwise_reduce(x, None, "mean", weights=weights, exclude_self=True)


def fold_gradients(reduce):
    def job(gpu, batch, n):
        x, y = (ones(gpu, *batch, n // 4, 3) for _ in range(2))
        grad = ones(gpu, *batch, n // 4, 1)
        vector = grad if reduce == "sum" else grad[..., 0]
        call = make_call("sqeuclidean", {}, OPTIONS, BATCHED_PAIRWISE)
        operation = Reduce.of(call, reduce, None, False, is_on_tensors=True).tracked(True)
        return lambda: operation.vjp("xyv", grad, operation.forward(x, y, vector), x, y, vector)

    return job


def histogram(gpu, batch, n):
    x = ones(gpu, *batch, n, 3)
    return lambda: skdist.pairwise_histogram(x, bins=[0, 1, 2])


def weighted_histogram(gpu, batch, n):
    x, weights = ones(gpu, *batch, n, 3), ones(gpu, *batch, n)
    return lambda: skdist.pairwise_histogram(x, bins=[0, 1, 2], weights=weights)


JOBS = {
    "matrix": (matrix, ["store"]),
    "condensed": (condensed, ["store"]),
    "nearest": (nearest, ["nearest"]),
    "nearest among themselves": (nearest_among_themselves, []),
    "softmin": (softmin, ["fold", "merge_states"]),
    "weighted mean": (weighted_mean, ["fold", "merge_states"]),
    "gradient of a sum": (fold_gradients("sum"), ["fold_gradient", "gradient"]),
    "gradient of a minimum": (fold_gradients("min"), ["fold_gradient", "gradient"]),
    "gradient of a softmin": (fold_gradients("logsumexp"), ["fold_gradient", "gradient"]),
    "histogram": (histogram, ["count"]),
    "weighted histogram": (weighted_histogram, ["count"]),
}
"""For each job, the function that makes its call for a batch of n rows, and its main kernels."""


def assert_stays_on_the_gpu(counts):
    assert counts.waits <= MAX_WAITS
    assert counts.bytes_moved <= MAX_BYTES


def assert_fills_the_gpu(counts, kernel):
    """Only the launches for what is left over at the edges may be small."""
    grids = counts.blocks_of(kernel)
    assert sum(n_blocks for n_blocks in grids if n_blocks >= N_PROCESSORS) >= 0.9 * sum(grids) > 0


@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_rows(dry, name):
    job, main_kernels = JOBS[name]
    small, large = (dry.count(job(dry, (), n)) for n in (14_000, 140_000))
    assert_stays_on_the_gpu(large)
    assert (large.waits, large.uploads) <= (small.waits, small.uploads)
    # There are a hundred times the pairs, and each launch takes at least as many as before.
    assert large.launches <= 100 * small.launches
    for kernel in main_kernels:
        assert_fills_the_gpu(large, kernel)


@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_batch(dry, name):
    job, main_kernels = JOBS[name]
    small, large = (dry.count(job(dry, (n_items,), 200)) for n_items in (20, 200))
    assert_stays_on_the_gpu(large)
    assert (large.launches, large.waits, large.uploads) == (
        small.launches,
        small.waits,
        small.uploads,
    )
    for kernel in main_kernels:
        assert_fills_the_gpu(large, kernel)


@pytest.mark.parametrize("job", [wide_matrix, nearest_among_themselves])
def test_large_items_on_tensor_cores_add_no_wait(dry, job):
    with changed_costs(**ANY_PREFILTER, **ANY_PRODUCTS), recorded_routes() as routes:
        small, large = (dry.count(job(dry, (2, n_items), 600)) for n_items in (3, 30))
    assert routes & {RouteName.CUDA_PREFILTER, RouteName.CUDA_SPLIT_PRODUCT}
    assert large.waits == small.waits <= MAX_WAITS
    assert large.bytes_moved <= small.bytes_moved + 12 * 1056


def test_counts_of_neighbours_are_made_on_the_gpu(dry):
    small, large = (dry.count(skdist.count_neighbors, ones(dry, n, 3)) for n in (14_000, 140_000))
    assert_stays_on_the_gpu(large)
    assert (large.waits, large.uploads) == (small.waits, small.uploads)
    assert_fills_the_gpu(large, "count_within")


def test_a_masked_search_uploads_only_its_mask(dry):
    n = 140_000
    counts = dry.count(masked_search(dry, (), n))
    assert n <= counts.bytes_moved < n + MAX_BYTES
    assert counts.waits <= MAX_WAITS
    assert_fills_the_gpu(counts, "nearest")


def test_the_rounds_of_a_spanning_tree_move_no_rows_and_no_matrix(emulated):
    """This test runs its kernels, as each round depends on the last."""
    n, n_features = 160, 200
    clusters = normal(8, 1, n_features) * 10 + normal(8, n // 8, n_features, seed=1)
    rows = put(emulated, clusters.reshape(n, n_features))
    counts = emulated.count(skdist.minimum_spanning_tree, rows, metric="cityblock")
    assert len(counts.blocks_of("nearest")) > 1
    assert not counts.blocks_of("store")
    assert counts.bytes_moved < rows.nbytes / 4


def test_a_fold_of_a_million_rows_takes_tall_strips(dry):
    counts = dry.count(softmin(dry, (), 10**6))
    assert_stays_on_the_gpu(counts)
    assert len(counts.blocks_of("fold")) < 500
    assert min(counts.blocks_of("merge_states")) >= N_PROCESSORS


def test_a_fold_of_a_few_long_rows_merges_them_in_parts(dry):
    counts = dry.count(skdist.pairwise_reduce, ones(dry, 200, 3), unwritten(dry, 10**7, 3))
    *of_runs, of_parts = counts.blocks_of("merge_states")
    assert min(of_runs) >= N_PROCESSORS
    assert of_parts == 1


def test_the_gradient_of_rows_that_a_batch_shares_takes_no_launch_for_each_item(dry):
    def count(n_items):
        x, y = ones(dry, n_items, 50, 3), ones(dry, 50, 3)
        return dry.count(skdist.cdist_backward, ones(dry, n_items, 50, 50), x, y).launches

    assert count(20) == count(200)


def test_a_vector_on_the_host_is_uploaded_once(dry):
    x, offsets = ones(dry, 300_000, 3), np.zeros(300_000, np.float32)
    counts = dry.count(skdist.pairwise_reduce, x, None, "min", offsets=offsets)
    assert len(counts.blocks_of("fold")) > 10
    assert offsets.nbytes <= counts.uploaded_bytes < offsets.nbytes + MAX_BYTES
    assert counts.waits <= MAX_WAITS


@pytest.mark.parametrize("n", [10_000, 100_000])
def test_a_silhouette_uploads_its_labels_once(dry, n):
    labels = np.arange(n) % 100
    counts = dry.count(skdist.silhouette_score, ones(dry, n, 3), labels)
    assert labels.nbytes <= counts.bytes_moved < labels.nbytes + MAX_BYTES
    assert counts.waits <= MAX_WAITS
    assert_fills_the_gpu(counts, "store")
    assert_fills_the_gpu(counts, "label_sums")


def test_a_small_reduction_waits_only_for_the_checks_of_nan(dry):
    x, y, weights = ones(dry, 100, 3), ones(dry, 90, 3), ones(dry, 90)
    assert dry.count(skdist.pairwise_reduce, x, y, weights=weights).waits == 1
    how = {"weights": weights, "transform": gaussian}
    assert dry.count(skdist.pairwise_reduce, x, y, **how).waits == 2
    with sklearn.config_context(assume_finite=True):
        counts = dry.count(skdist.pairwise_reduce, x, y, **how)
    assert (counts.waits, counts.downloaded_bytes) == (0, 0)


def test_operands_of_one_shape_are_compared_without_a_wait(dry):
    counts = dry.count(matrix(dry, (), 4000))
    assert (counts.waits, counts.downloaded_bytes) == (0, 0)


def test_second_derivatives_split_both_sides(dry):
    x, y, grad = ones(dry, 4096, 3), ones(dry, 4096, 3), unwritten(dry, 4096, 4096)
    operation = Operation(make_call("euclidean", {}, OPTIONS, CDIST), Matrix())
    counts = dry.count(operation.hvp, "xy", grad, (x, y), (x, y))
    assert counts.waits == 0
    assert min(counts.blocks_of("pair_rows")) >= N_PROCESSORS


def test_a_job_that_uploads_as_it_goes_does_not_run_ahead(dry):
    """Each upload holds pinned memory until it has run."""
    x, grad = ones(dry, 2000, 3), np.broadcast_to(np.float32(1), (2000, 2000))
    counts = dry.count(skdist.cdist_backward, grad, x, x, working_memory=8)
    assert counts.uploaded_bytes / counts.waits < 4 * 2**20


def test_ctrl_c_ends_a_wait_behind_a_long_queue(emulated, monkeypatch, request):
    x = put(emulated, normal(300, 2))
    synchronize = Event.synchronize
    is_released = threading.Event()

    def interrupted_wait(event):
        """Stand for the driver, which the main thread cannot leave until the GPU is done."""
        if threading.current_thread() is not threading.main_thread():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            is_released.wait(60)
        synchronize(event)

    def call():
        return skdist.pairwise_reduce(x, transform=gaussian, working_memory=1e-3)

    # A process that was started in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    with monkeypatch.context() as patch:
        patch.setattr(Event, "synchronize", interrupted_wait)
        with pytest.raises(KeyboardInterrupt):
            call()
        is_released.set()
    expected = skdist.pairwise_reduce(x.get(), transform=gaussian)
    np.testing.assert_allclose(call().get(), expected, rtol=1e-13)
