"""Folds, their gradients, histograms and silhouettes on a GPU."""

from functools import partial

import numpy as np
import pytest
from scipy import sparse

import skdist
from costs import changed_costs
from gpus import CUDA, TINY, get, put
from helpers import assert_same_bits, rejected
from reduced import (
    RANGE_CASES,
    assert_reduced,
    assert_weighted_histogram,
    check_range_case,
    exact_matrix,
    exact_silhouettes,
    gaussian,
    vector_for,
    vector_for_items,
)
from samples import normal
from skdist._backends.dispatch import select_engine
from skdist._core.folds import RowFold
from skdist._core.problem import BATCHED_PAIRWISE
from skdist._core.validation import make_problem
from skdist._ops.entry import make_call
from skdist._utils.options import RawOptions
from skdist_kernels.backward import DISTANCE
from skdist_kernels.expression import apply
from skdist_kernels.folds import FOLD_RULES

CASES = [("mean", np.float32), ("min", np.float64), ("logsumexp", np.float32)]


@pytest.mark.parametrize(("reduce", "dtype"), CASES)
def test_every_kind_of_fold(gpu, reduce, dtype):
    X = normal(150, 3, dtype=dtype)
    X[:9] *= np.finfo(dtype).tiny ** 0.7  # These pairs fail the guard.
    how = {"transform": gaussian, **vector_for(reduce, len(X))}
    matrix = exact_matrix(X, None, "euclidean")
    for exclude_self in (False, True):
        found = get(
            gpu, skdist.pairwise_reduce(put(gpu, X), None, reduce, exclude_self=exclude_self, **how)
        )
        assert_reduced(found, matrix, dtype, reduce, exclude_self=exclude_self, **how)
    assert_same_bits(
        skdist.pairwise_reduce(X, None, reduce, exclude_self=True, **how, **TINY), found
    )


@pytest.mark.parametrize(("reduce", "dtype"), CASES)
def test_a_few_long_rows_are_merged_in_parts(gpu, reduce, dtype):
    X, Y = normal(2, 3, 3, dtype=dtype), normal(700, 3, dtype=dtype, seed=1)
    how = {"transform": gaussian, **vector_for(reduce, len(Y))}
    # Blocks of two tiles then end inside the parts, which have three.
    with changed_costs(cuda_forms={"min_fold_part_runs": 3}):
        found = skdist.pairwise_reduce(X, Y, reduce, **how, **CUDA)
        assert_same_bits(skdist.pairwise_reduce(X, Y, reduce, **how, **TINY), found)
    assert_reduced(found, skdist.cdist(X, Y, dtype=float), dtype, reduce, **how)


def test_the_column_of_a_minimum_survives_the_parts(gpu):
    X, Y = normal(5, 3).round(), normal(700, 3, seed=1).round()
    offsets = np.where(np.arange(len(Y)) < 300, np.inf, 0)
    with changed_costs(cuda_forms={"min_fold_part_runs": 3}):
        found = get(gpu, gradients("min", put(gpu, X), Y, offsets))
    for pair in zip(found, gradients("min", X, Y, offsets), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-11, atol=1e-13)


def test_batches_sparse_rows_and_bits(gpu):
    X, Y = normal(2, 1, 5, 16), normal(3, 40, 16, seed=1)
    assert_reduced(skdist.pairwise_reduce(X, Y, **CUDA), skdist.cdist(X, Y), np.float64, "sum")
    found = skdist.pairwise_reduce(sparse.csr_array(Y[0]), Y[1], **CUDA)
    assert_reduced(found, skdist.cdist(Y[0], Y[1]), np.float64, "sum")
    bits, how = np.packbits(Y[0] > 0, axis=1), {"metric": "russellrao", "n_bits": 16}
    found = skdist.pairwise_reduce(bits, **how, **CUDA)
    assert_reduced(found, skdist.pairwise_distances(bits, **how), np.float64, "sum")


@pytest.mark.parametrize("name", RANGE_CASES)
def test_weights_and_offsets_beyond_the_range(gpu, name):
    for place_vector in (np.asarray, partial(put, gpu)):
        check_range_case(name, partial(put, gpu), partial(get, gpu), place_vector)


@pytest.mark.parametrize(("reduce", "dtype"), CASES)
@pytest.mark.parametrize("own_batch", [(2,), (3, 1)])
def test_each_item_has_its_own_weights_or_offsets(gpu, reduce, dtype, own_batch):
    X = normal(2, 131, 3, dtype=dtype)[:, : 131 if own_batch == (2,) else 9]
    [(name, vector)] = vector_for_items(reduce, own_batch, X.shape[1]).items()
    how = {"transform": gaussian, "exclude_self": True}
    run = partial(skdist.pairwise_reduce, Y=None, reduce=reduce, **how)
    found = get(gpu, run(put(gpu, X), **{name: put(gpu, vector)}))
    assert_reduced(found, skdist.cdist(X, X, dtype=float), dtype, reduce, **{name: vector}, **how)
    assert_same_bits(get(gpu, run(put(gpu, X), **{name: put(gpu, vector)}, **TINY)), found)
    # A vector on a GPU follows the operands to the host, and to the CPU.
    assert_same_bits(run(X, **{name: put(gpu, vector)}), run(X, **{name: vector}))
    on_cpu = get(gpu, run(put(gpu, X), **{name: put(gpu, vector)}, device="cpu"))
    np.testing.assert_allclose(on_cpu, found, rtol=1e-5)
    np.testing.assert_allclose(run(X, **{name: vector}, **TINY), found, rtol=1e-6)


@pytest.mark.parametrize(
    ("reduce", "how", "pattern"),
    [
        ("sum", {"weights": [1, np.inf]}, "finite"),
        ("mean", {"weights": [1.0, -1]}, "sum to 0"),
        ("min", {"offsets": [1, np.nan]}, "NaN"),
    ],
)
def test_a_vector_on_the_gpu_is_checked(gpu, reduce, how, pattern):
    on_gpu = {name: put(gpu, vector) for name, vector in how.items()}
    with rejected(pattern):
        skdist.pairwise_reduce(put(gpu, normal(2, 3)), None, reduce, **on_gpu)


def gradients(reduce, X, Y, vector, working_memory=None):
    """The gradients by X, Y and the vector, of a Gaussian kernel's fold."""
    options = RawOptions(None, "auto", "auto", None, working_memory, False)
    problem = make_problem(make_call("euclidean", {}, options, BATCHED_PAIRWISE), X, Y)
    rule = FOLD_RULES[reduce]
    request = RowFold.of(
        rule,
        problem,
        transform=apply("exp", -0.3 * DISTANCE),
        weights=vector.swapaxes(-1, -2) if rule.takes_weights else None,
        offsets=vector if rule.takes_offsets else None,
        wants_columns=rule.selects_column,
    )
    engine = select_engine(problem)
    grad = normal(*request.shape(problem))
    return tuple(engine.vjp(request, "xyv", grad, engine.run(request)))


@pytest.mark.parametrize("reduce", ["mean", "min", "logsumexp"])
@pytest.mark.parametrize("own_batch", [(), (2,)])
def test_gradients_are_those_of_the_cpu(gpu, reduce, own_batch):
    X, Y = normal(2, 9, 3), normal(140, 3, seed=1)
    [vector] = vector_for_items(reduce, own_batch, len(Y)).values()
    placed = put(gpu, vector) if own_batch else vector
    found = gradients(reduce, put(gpu, X), Y, placed, working_memory=1e-3)
    assert all(gpu.holds(gradient) for gradient in found)
    for pair in zip(get(gpu, found), gradients(reduce, X, Y, vector), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("spread", [1, 1e-60])
def test_gradients_with_weights_beyond_the_range(gpu, spread):
    X, Y = normal(9, 3, dtype=np.float32), normal(40, 3, dtype=np.float32, seed=1)
    weights = vector_for("mean", len(Y))["weights"] * np.exp(-120)
    weights[::2] *= spread
    found = get(gpu, gradients("mean", put(gpu, X), Y, weights))
    assert [gradient.dtype for gradient in found] == [np.float32, np.float32, np.float64]
    for actual, expected in zip(found, gradients("mean", X.astype(float), Y, weights), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


def test_histograms(gpu_in_each_order):
    gpu, X = gpu_in_each_order, normal(150, 3, dtype=np.float32)
    values = skdist.pdist(X, method="direct", **CUDA)
    for bins in (np.unique(values)[::7], [0, 1, 2]):  # More bins than shared memory holds, and few.
        expected = np.histogram(values, bins)[0]
        assert_same_bits(get(gpu, skdist.pairwise_histogram(put(gpu, X), bins=bins)), expected)
        assert_same_bits(skdist.pairwise_histogram(X, bins=bins, **TINY), expected)
    batch = X.reshape(3, 50, 3)
    expected = np.histogram(skdist.cdist(batch, X, method="direct", **CUDA), bins)[0]
    assert_same_bits(skdist.pairwise_histogram(batch, X, bins=bins, **CUDA), expected)


def test_weighted_histograms(gpu_in_each_order):
    gpu, X = gpu_in_each_order, normal(150, 3, dtype=np.float32)
    matrix = skdist.cdist(X, X, method="direct", **CUDA)
    # These weights have several slots, of which only the first fit in shared memory.
    u, bins = normal(150) * np.geomspace(1e-9, 1, 150), np.linspace(0.5, 4, 101)
    found = get(gpu, skdist.pairwise_histogram(put(gpu, X), bins=bins, weights=put(gpu, u)))
    assert_weighted_histogram(found, matrix, bins, u, u, is_upper=True)
    assert_same_bits(skdist.pairwise_histogram(X, bins=bins, weights=u, **TINY), found)

    v = (normal(3, 50) * 1e-40).astype(np.float32)
    batch = put(gpu, X.reshape(3, 50, 3))
    found = get(gpu, skdist.pairwise_histogram(batch, X, bins=bins, weights=(put(gpu, v), u)))
    assert_weighted_histogram(found, matrix.reshape(3, 50, 150), bins, v, u)


def test_weighted_histograms_by_item_and_on_the_cpu(gpu):
    X, u, bins = normal(2, 9, 3), normal(2, 9), np.linspace(0, 4, 5)
    run = partial(skdist.pairwise_histogram, bins=bins, metric="seuclidean")
    for device in ("auto", "cpu"):
        found = get(gpu, run(put(gpu, X), weights=put(gpu, u), device=device))
        np.testing.assert_allclose(found, run(X, weights=u), atol=1e-14)


def test_an_infinite_distance_stays_in_its_own_cluster(gpu):
    X, labels = np.array([[0], [1], [4], [5], [1e200], [1e200]]), [0, 0, 1, 1, 2, 2]
    found = skdist.silhouette_samples(X, labels, metric="sqeuclidean", **CUDA)
    np.testing.assert_allclose(
        found[:4], skdist.silhouette_samples(X[:4], labels[:4], metric="sqeuclidean")
    )


def test_silhouettes(gpu):
    X, labels = normal(140, 3), np.random.default_rng(0).integers(4, size=(2, 140))
    expected = [exact_silhouettes(exact_matrix(X, None, "euclidean"), each) for each in labels]
    found = get(gpu, skdist.silhouette_samples(put(gpu, X), put(gpu, labels)))
    np.testing.assert_allclose(found, expected, atol=1e-13)
    assert_same_bits(skdist.silhouette_samples(X, labels, **TINY), found)
    how = {"sample_size": 100, "random_state": 0}
    score = skdist.silhouette_score(put(gpu, X), labels[0], **how)
    assert score == pytest.approx(skdist.silhouette_score(X, labels[0], **how), abs=1e-13)
