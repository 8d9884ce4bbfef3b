"""Each CUDA kernel runs with partial tiles, in a test that gpu_check.py gives to its sanitizers."""

from importlib import resources

import numpy as np
import pytest
from scipy.spatial.distance import squareform

import gpu_check
import skdist
from costs import changed_costs
from cuda_derivatives import assert_derivatives_agree
from gpus import ANY_PREFILTER, ANY_PRODUCTS, get, put
from helpers import assert_same_bits
from reference import assert_accurate
from samples import Case, normal
from skdist._core.problem import BATCHED_PAIRWISE
from skdist._core.requests import Matrix, Paired
from skdist._ops.entry import make_call
from skdist._ops.reduce import Reduce

# These leave a partial tile on both sides, and a partial page of features. They are whole numbers,
# so that cityblock is exact.
X = np.rint(9 * normal(67, 9, dtype=np.float32))
Y = np.rint(9 * normal(131, 9, dtype=np.float32, seed=1))
CITYBLOCK = abs(X[:, None] - Y).sum(axis=2)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 * abs(expected).max())


def self_distances(gpu):
    rows = X.astype(np.float16)
    found = skdist.pairwise_distances(put(gpu, rows), metric="cosine", dtype=np.float32)
    assert_accurate(get(gpu, found), X, None, "cosine")


def kernel_values(gpu):
    model = skdist.PairwiseDistanceTransformer("cityblock", mode="kernel", gamma=0.01).fit(Y)
    assert_close(get(gpu, model.transform(put(gpu, X))), np.exp(-0.01 * CITYBLOCK))


def comparison(gpu):
    gpu.self_test()
    assert skdist.equal(put(gpu, Y), put(gpu, Y.astype(np.int8)))


def searches(gpu):
    _, indices = get(gpu, skdist.kneighbors(put(gpu, X), Y, 3, metric="cityblock"))
    assert_same_bits(indices, np.argsort(CITYBLOCK, axis=1, kind="stable")[:, :3])
    graph = skdist.radius_neighbors(put(gpu, X), Y, 60, metric="cityblock")
    assert_same_bits(graph.toarray(), np.where(CITYBLOCK <= 60, CITYBLOCK, 0))
    radii = np.linspace(40, 90, len(X))
    counts = skdist.count_neighbors(put(gpu, X), Y, radii, metric="cityblock")
    assert_same_bits(get(gpu, counts), (radii[:, None] >= CITYBLOCK).sum(axis=1))


def tensor_cores(gpu):
    if not gpu.has_tensor_cores:
        pytest.skip("This GPU has no tensor cores that the kernels can use.")
    with changed_costs(**ANY_PREFILTER, **ANY_PRODUCTS):
        assert_accurate(get(gpu, skdist.cdist(put(gpu, X), Y)), X, Y)
        _, indices = get(gpu, skdist.kneighbors(put(gpu, X), Y, 2))
    assert_same_bits(indices, skdist.kneighbors(X, Y, 2, device="cpu")[1])


def condensed_gradient(gpu):
    grad = normal(len(X) * (len(X) - 1) // 2, dtype=np.float32)
    found = skdist.pdist_backward(put(gpu, grad), put(gpu, X), "chebyshev")
    expected, _ = skdist.cdist_backward(squareform(grad), X, X, "chebyshev", device="cpu")
    assert_close(get(gpu, found), expected)


def second_derivatives(gpu):
    euclidean = Case("euclidean")
    assert_derivatives_agree(gpu, Matrix(), euclidean, {}, normal(2, 19), normal(131, 19, seed=1))
    assert_derivatives_agree(gpu, Paired(), euclidean, {}, normal(5, 19), normal(5, 19, seed=1))


def folds(gpu):
    weights = np.rint(normal(len(Y), 3, dtype=np.float32))
    sums = skdist.pairwise_reduce(put(gpu, X), Y, "sum", metric="cityblock", weights=weights)
    assert_same_bits(get(gpu, sums), CITYBLOCK @ weights)
    minima = skdist.pairwise_reduce(put(gpu, X), Y, "min", metric="cityblock")
    assert_same_bits(get(gpu, minima), CITYBLOCK.min(axis=1))


def fold_gradient(gpu):
    options = (None, "auto", "auto", None, None, False)
    operation = Reduce.of(make_call("cityblock", {}, options, BATCHED_PAIRWISE), "sum", None, False)
    rows = put(gpu, X)
    sums = operation.forward(rows, Y, None)
    (found,) = operation.vjp("x", np.ones(sums.shape, np.float32), sums, rows, Y, None)
    assert_same_bits(get(gpu, found), np.sign(X[:, None] - Y).sum(axis=1))


def histogram(gpu):
    # There are more bins than shared memory holds.
    bins = np.linspace(0, 160, 1281)
    found = skdist.pairwise_histogram(put(gpu, X), Y, bins=bins, metric="cityblock")
    assert_same_bits(get(gpu, found), np.histogram(CITYBLOCK, bins)[0])
    weights = X[:, 0], Y[:, 0]
    found = skdist.pairwise_histogram(
        put(gpu, X), Y, bins=bins, weights=weights, metric="cityblock"
    )
    products = np.outer(*weights).astype(float)
    np.testing.assert_array_equal(
        get(gpu, found), np.histogram(CITYBLOCK, bins, weights=products)[0]
    )


def silhouettes(gpu):
    labels = np.arange(len(X)) % 3
    found = skdist.silhouette_samples(put(gpu, X), labels, metric="cityblock")
    assert_close(get(gpu, found), skdist.silhouette_samples(X, labels, metric="cityblock"))


KERNELS_OF = {
    self_distances: {"min_max", "convert", "rows", "store", "mirror"},
    kernel_values: {"update"},
    comparison: {"probe", "equal"},
    searches: {"nearest", "sort", "within", "count_within"},
    tensor_cores: {"centre", "pack", "prefilter", "refine"},
    condensed_gradient: {"unfold", "ties", "gradient", "add_runs"},
    second_derivatives: {"pair_rows", "pair_values"},
    folds: {"fold", "merge_states"},
    fold_gradient: {"fold_gradient"},
    histogram: {"count"},
    silhouettes: {"label_sums"},
}
"""For each job, the kernels that it is here to launch."""


@pytest.mark.parametrize("job", KERNELS_OF, ids=lambda job: job.__name__)
def test_every_kernel_around_the_tile_edges(gpu, monkeypatch, job):
    launch = gpu.launch
    launched = set()

    def recorded_launch(kernel, n_blocks, arguments):
        launched.add(kernel.name)
        launch(kernel, n_blocks, arguments)

    monkeypatch.setattr(gpu, "launch", recorded_launch)
    job(gpu)
    assert KERNELS_OF[job] <= launched


def test_the_sanitizers_reach_every_kernel():
    files = (resources.files("skdist_kernels.cuda") / "src").iterdir()
    kernels = {file.name.removesuffix(".cu") for file in files if file.name.endswith(".cu")}
    assert set().union(*KERNELS_OF.values()) == kernels

    steps = [step for step in gpu_check.STEPS if step.command[0] == "compute-sanitizer"]
    assert len(steps) == 2
    for step in steps:
        keyword = step.command[step.command.index("-k") + 1]
        assert keyword in test_every_kernel_around_the_tile_edges.__name__
        assert not [word for word in step.command if word.endswith("every_kernel.py")]
