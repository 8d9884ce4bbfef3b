"""pairwise_reduce on the CPU and on Dask."""

import math
from functools import partial
from unittest import mock

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import skdist
from costs import changed_costs
from helpers import assert_same_bits, memory_allowed, peak_memory, rejected
from reduced import (
    RANGE_CASES,
    RANGE_ROWS,
    REDUCTIONS,
    assert_reduced,
    check_range_case,
    exact_matrix,
    gaussian,
    reduced,
    vector_for,
    vector_for_items,
)
from reference import TOLERANCE
from samples import normal
from skdist import pairwise_reduce
from skdist._backends.cpu import reductions
from skdist._utils.routes import RouteName, recorded_routes
from skdist_kernels.cpu.llvm import compile as compiler

each_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)


@pytest.fixture
def fused(tile_runs):
    """Fold inside the tile loop at any size, and check that nothing was fed from memory."""
    fusion = {"min_pairs": 0, "min_side_rows": 0}
    small_blocks = {"max_fused_columns": 2048, "sink_share_of_block_time": 0, "min_fused_rows": 1}
    with changed_costs(fusion=fusion, reductions=small_blocks), recorded_routes() as routes:
        yield tile_runs
    assert RouteName.FUSED_TILE in routes
    assert RouteName.CACHED_BLOCKS not in routes
    assert tile_runs


@each_reduction
def test_every_reduction(reduce, dtype):
    X, Y = normal(37, 5, dtype=dtype), normal(1100, 5, dtype=dtype, seed=1)
    for others, exclude_self in ((Y, False), (Y[:1], False), (None, False), (None, True)):
        matrix = exact_matrix(X, others, "euclidean")
        for how in ({}, {"transform": gaussian, **vector_for(reduce, matrix.shape[1])}):
            found = pairwise_reduce(X, others, reduce, exclude_self=exclude_self, **how)
            assert_reduced(found, matrix, dtype, reduce, exclude_self=exclude_self, **how)


@pytest.mark.parametrize("reduce", ["mean", "min", "logsumexp"])
def test_inside_the_tile_loop(reduce, fused):
    X = normal(2203, 3, dtype=np.float32)
    X[:60] *= 1e-25  # These pairs fail the guard, and so come to the sink late and alone.
    how = {"transform": gaussian, **vector_for(reduce, len(X))}
    matrix = skdist.pairwise_distances(X.astype(float))
    for exclude_self in (False, True):
        found = pairwise_reduce(X, None, reduce, exclude_self=exclude_self, **how)
        assert_reduced(found, matrix, np.float32, reduce, exclude_self=exclude_self, **how)
    assert sum(flagged for _, _, flagged in fused) >= 60 * 59
    again = pairwise_reduce(
        X, None, reduce, exclude_self=True, n_jobs=3, working_memory=0.01, **how
    )
    assert_same_bits(again, found)


def _inputs():
    X = normal(600, 40) * (normal(600, 40, seed=3) > 1)
    frame = pd.DataFrame({"size": X[:, 0], "kind": pd.Categorical(X[:, 1] > 0)})
    return {
        "sparse": (sparse.csr_array(np.pad(X, [(0, 0), (0, 400)])), "cosine", {}),
        "bits": (np.packbits(X > 0, axis=1), "jaccard", {"n_bits": 40}),
        "frame": (frame, "gower", {}),
        "function": (X[:70], lambda a, b: abs(a - 2 * b).max(), {}),
        "precomputed": (abs(normal(600, 600)), "precomputed", {}),
    }


@pytest.mark.parametrize("kind", _inputs())
def test_every_kind_of_input(kind):
    X, metric, params = _inputs()[kind]
    matrix = skdist.pairwise_distances(X, metric=metric, **params)
    how = {"exclude_self": True, "transform": gaussian, **vector_for("sum", len(matrix))}
    found = pairwise_reduce(X, metric=metric, **params, **how)
    assert_reduced(found, matrix, np.float64, "sum", **how)
    small = pairwise_reduce(X, metric=metric, working_memory=0.01, n_jobs=2, **params, **how)
    assert_same_bits(small, found)


@pytest.mark.parametrize("metric", ["euclidean", "seuclidean"])
def test_batches(metric):
    X, Y = normal(2, 1, 5, 3), normal(3, 7, 3, seed=1) if metric == "euclidean" else None
    how = vector_for("sum", 5 if Y is None else 7)
    matrix = (
        skdist.cdist(X, Y)
        if Y is not None
        else np.array([[skdist.pairwise_distances(item[0], metric=metric)] for item in X])
    )
    for rows in (X, da.from_array(X, chunks=(1, 1, 2, 3))):
        found = np.asarray(pairwise_reduce(rows, Y, metric=metric, transform=gaussian, **how))
        assert_reduced(found, matrix, np.float64, "sum", transform=gaussian, **how)
        assert pairwise_reduce(rows[:0]).shape == (0, 1, 5)


@each_reduction
@pytest.mark.parametrize(
    ("x_batch", "y_batch", "own_batch"),
    [
        ((2, 3), (3,), (2, 3)),
        ((2, 1), (3,), (2, 1)),
        ((2, 3), (), (3,)),
        ((), (), (4,)),
        ((3,), None, (2, 1)),
    ],
)
def test_each_item_has_its_own_weights_or_offsets(reduce, x_batch, y_batch, own_batch):
    X = normal(*x_batch, 6, 3)
    Y = None if y_batch is None else normal(*y_batch, 7, 3, seed=1)
    matrix = skdist.cdist(X, X if Y is None else Y)
    how = {"transform": gaussian, "exclude_self": Y is None}
    how |= vector_for_items(reduce, own_batch, matrix.shape[-1])
    found = pairwise_reduce(X, Y, reduce, **how)
    assert_reduced(found, matrix, np.float64, reduce, **how)
    assert_same_bits(pairwise_reduce(X, Y, reduce, working_memory=1e-4, n_jobs=2, **how), found)
    lazy = pairwise_reduce(da.from_array(X, chunks=4), Y, reduce, **how)
    assert_reduced(lazy.compute(scheduler="synchronous"), matrix, np.float64, reduce, **how)


@pytest.mark.parametrize("kind", _inputs())
def test_one_matrix_of_any_kind_serves_a_batch_of_offsets(kind):
    X, metric, params = _inputs()[kind]
    matrix = skdist.pairwise_distances(X, metric=metric, **params)
    how = vector_for_items("logsumexp", (2,), len(matrix))
    found = pairwise_reduce(X, None, "logsumexp", metric=metric, **params, **how)
    assert_reduced(found, matrix, np.float64, "logsumexp", **how)


def test_each_item_of_a_mean_has_its_own_scale():
    X, weights = normal(2, 5, 3, dtype=np.float32), vector_for_items("mean", (2,), 5)["weights"]
    scaled = np.ldexp(weights, np.array([-900, 900])[:, None, None])
    for how in ({}, {"exclude_self": True}, {"metric": "seuclidean"}):
        run = partial(pairwise_reduce, X, None, "mean", **how)
        assert_same_bits(run(weights=scaled), run(weights=weights))
        assert_same_bits(
            run(weights=weights)[1], pairwise_reduce(X[1], None, "mean", weights=weights[1], **how)
        )


def test_weights_with_two_axes_are_shared_even_if_they_look_like_a_batch():
    X, weights = normal(4, 4, 3), normal(4, 4)
    assert_reduced(
        pairwise_reduce(X, weights=weights), skdist.cdist(X, X), np.float64, "sum", weights=weights
    )


@pytest.mark.parametrize(
    ("keywords", "patterns"),
    [
        (
            {"weights": np.ones((2, 5))},
            [r"\(5,\) or \(5, c\)", r"\(2, 5, c\)", r"weights\[\.\.\., None\]"],
        ),
        ({"weights": np.ones((3, 5, 1))}, [r"\(5, c\)", r"\(2, 5, c\)", r"\(3, 5, 1\)"]),
        ({"reduce": "min", "offsets": np.ones((3, 5))}, [r"\(5,\),", r"\(2, 5\)", r"\(3, 5\)"]),
        ({"reduce": "min", "offsets": 1.0}, [r"\(5,\),", r"\(2, 5\)", r"\(\)"]),
        ({"reduce": "mean", "weights": [[[1]] * 5, [[0]] * 5]}, ["sum to 0"]),
    ],
)
def test_a_shape_that_fits_neither_reading_is_shown_both(keywords, patterns):
    with rejected(*patterns):
        pairwise_reduce(normal(2, 5, 3), **keywords)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_large_plain_minimum_is_a_search(metric):
    X, Y = normal(2, 300, 3), normal(200, 3, seed=1)
    X[0, :2] = 0
    folds = {RouteName.CACHED_BLOCKS, RouteName.FUSED_TILE}
    for rows, others, exclude_self in ((X, Y, False), (X[0], None, False), (X[0], None, True)):
        run = partial(
            pairwise_reduce, Y=others, reduce="min", metric=metric, exclude_self=exclude_self
        )
        expected = run(rows, method="direct")
        with changed_costs(fusion={"min_searched_pairs": 0}), recorded_routes() as routes:
            assert_same_bits(run(rows), expected)
            assert_same_bits(run(da.from_array(rows, chunks=150)).compute(), expected)
        assert not routes & folds


def test_a_minimum_that_may_be_nan_is_no_search():
    with changed_costs(fusion={"min_searched_pairs": 0}), pytest.warns(RuntimeWarning, match="NaN"):
        found = pairwise_reduce([[1, 2]], [[1, 3], [1, 1]], "min", metric="correlation")
    assert np.isnan(found).all()


@each_reduction
def test_on_dask(reduce, dtype):
    X = normal(23, 4, dtype=dtype)
    lazy = da.from_array(X, chunks=((1, 4, 3, 5, 2, 8), 2))
    for Y, exclude_self in ((None, True), (None, False), (X[:9], False)):
        matrix = exact_matrix(X, Y, "euclidean")
        how = {"transform": gaussian, **vector_for(reduce, matrix.shape[1])}
        found = pairwise_reduce(lazy, Y, reduce, exclude_self=exclude_self, **how)
        assert isinstance(found, da.Array)
        assert found.dtype == dtype
        assert_reduced(found.compute(), matrix, dtype, reduce, exclude_self=exclude_self, **how)


@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
def test_neither_options_nor_symmetry_change_a_bit(reduce):
    X = normal(2100, 48, dtype=np.float32)
    how = {"exclude_self": True, "transform": gaussian, **vector_for(reduce, len(X))}
    run = partial(pairwise_reduce, X, None, reduce, **how)
    with recorded_routes() as routes:
        expected = run(n_jobs=2)
    assert RouteName.SYMMETRIC_BLOCKS in routes
    with recorded_routes() as routes:
        assert_same_bits([run(n_jobs=3, working_memory=0.3), run(n_jobs=5)], [expected] * 2)
    assert RouteName.SYMMETRIC_BLOCKS not in routes
    assert_reduced(expected, skdist.pairwise_distances(X.astype(float)), np.float32, reduce, **how)


def test_a_long_sum_of_equal_terms_does_not_drift(dtype):
    Y = np.broadcast_to(dtype(0.1), (3_000_001, 1))
    found = pairwise_reduce(np.zeros((1, 1), dtype), Y)
    assert found[0] == pytest.approx(float(Y[0, 0]) * len(Y), rel=TOLERANCE[np.dtype(dtype)] / 10)


@pytest.mark.parametrize("rate", [-1e30, -1e4, 1e4, 1e30])
def test_logsumexp_neither_overflows_nor_underflows(rate, dtype):
    X, Y = np.zeros((1, 1), dtype), np.array([[1], [2], [2], [1]], dtype)
    found = pairwise_reduce(X, Y, "logsumexp", transform=lambda d: d * rate)
    assert found[0] == pytest.approx(max(rate, 2 * rate) + math.log(2), rel=1e-7)


@pytest.mark.parametrize(
    ("reduce", "offsets", "expected"),
    [
        ("logsumexp", [-np.inf, 0], 2),
        ("logsumexp", [-np.inf, -np.inf], -np.inf),
        ("logsumexp", [np.inf, np.inf], np.inf),
        ("min", [np.inf, 0], 2),
        ("max", [-np.inf, -np.inf], -np.inf),
    ],
)
def test_an_infinite_offset_masks_a_column(reduce, offsets, expected):
    assert pairwise_reduce([[0]], [[1], [2]], reduce, offsets=offsets).tolist() == [expected]


@each_reduction
def test_nan_and_infinity_reach_the_result_unless_left_out(reduce):
    X = np.array([[0.0], [1], [3]])
    with pytest.warns(RuntimeWarning, match="NaN, because the transform"):
        assert np.isnan(pairwise_reduce(X, None, reduce, transform=lambda d: d / d)).all()
    assert np.isfinite(pairwise_reduce(X, None, reduce, transform=np.log, exclude_self=True)).all()
    infinite = pairwise_reduce(X, None, reduce, transform=lambda d: 1 / d)
    assert np.isposinf(infinite).all() == (reduce != "min")


def test_nan_distances_are_warned_of():
    with pytest.warns(RuntimeWarning, match="correlation.*NaN"):
        pairwise_reduce([[1, 1]], [[1, 2]], metric="correlation")


def test_a_mean_without_a_dominant_weight_does_not_cancel():
    found = pairwise_reduce([[0], [1], [3]], None, "mean", weights=[1e30, 1, 1], exclude_self=True)
    np.testing.assert_allclose(found, [2, 1, 3], rtol=1e-15)


def test_tiny_weights_of_a_mean_are_not_rounded_to_0():
    found = pairwise_reduce([[0]], [[1], [3]], "mean", weights=np.exp([-120, -120]), dtype="f4")
    assert_same_bits(found, np.float32([2]))


@pytest.mark.parametrize("name", RANGE_CASES)
def test_weights_and_offsets_beyond_the_range(name):
    check_range_case(name)
    check_range_case(name, place=partial(da.from_array, chunks=((1, 3), 1)))


def test_the_scale_of_a_means_weights_changes_no_bit(dtype):
    X, weights = normal(40, 3, dtype=dtype), abs(normal(40, 2))
    for exclude_self in (False, True):
        run = partial(pairwise_reduce, X, None, "mean", exclude_self=exclude_self)
        found = [run(weights=np.ldexp(weights, exponent)) for exponent in (-900, 900)]
        assert_same_bits(found, [run(weights=weights)] * 2)


def _slopes(function, values, steps):
    """Central differences in longdouble of a function that returns one number."""
    slopes = np.empty(values.shape)
    for index in np.ndindex(values.shape):
        step = np.zeros(values.shape, np.longdouble)
        step[index] = steps[index]
        slopes[index] = (function(values + step) - function(values - step)) / (2 * step[index])
    return slopes


@pytest.mark.parametrize(
    "name", [name for name, (dtype, _, _) in RANGE_CASES.items() if dtype == np.float32]
)
def test_gradients_with_weights_and_offsets_beyond_the_range(name):
    _, reduce, how = RANGE_CASES[name]
    vector_name = "weights" if "weights" in how else "offsets"
    vector = how[vector_name]
    x = torch.tensor(RANGE_ROWS, dtype=torch.float32, requires_grad=True)
    tracked = torch.tensor(vector, requires_grad=True)
    result = pairwise_reduce(x, None, reduce, **{**how, vector_name: tracked})
    grad = np.linspace(1, 2, result.numel(), dtype=np.float32).reshape(result.shape)
    result.backward(torch.tensor(grad))

    def exact(rows, vector):
        return reduced(abs(rows - rows.T), reduce, **{**how, vector_name: vector})

    # Each row is differenced alone, since the rows' slopes can be 60 orders of magnitude apart.
    by_rows, by_vector = np.zeros(RANGE_ROWS.shape), np.zeros(vector.shape)
    for index in np.ndindex(grad.shape):
        steps = np.full(RANGE_ROWS.shape, 1e-6)
        by_rows += grad[index] * _slopes(lambda v, i=index: exact(v, vector)[i], RANGE_ROWS, steps)
        steps = vector * 1e-6
        by_vector += grad[index] * _slopes(
            lambda v, i=index: exact(RANGE_ROWS, v)[i], vector, steps
        )
    np.testing.assert_allclose(x.grad, by_rows, atol=1e-4 * abs(by_rows).max())
    # The gradient is compared as it acts on a relative change of each weight or offset. For a
    # mean it is a term minus the result, so its error is in proportion to the result.
    scale = float(abs(exact(RANGE_ROWS, vector)).max())
    np.testing.assert_allclose(tracked.grad.numpy() * vector, by_vector * vector, atol=1e-4 * scale)


def test_a_sparse_precomputed_matrix_has_zeros():
    graph = skdist.kneighbors_graph(normal(30, 2), 3, mode="distance")
    found = pairwise_reduce(graph, metric="precomputed")
    assert_same_bits(found, pairwise_reduce(graph.toarray(), metric="precomputed"))


def test_new_numbers_compile_nothing():
    X, Y = normal(4, 3), normal(5, 3, seed=1)

    def check(a, b):
        metric = skdist.Metric(lambda x, y: np.minimum(abs(x - y), a) * b)
        matrix = (np.minimum(abs(X[:, None] - Y), a) * b).sum(axis=-1)
        how = {"transform": lambda d: np.exp(-a * d) + (d + 1) ** (b + 0.123)}
        found = pairwise_reduce(X, Y, metric=metric, **how)
        assert_reduced(found, matrix, np.float64, "sum", **how)

    check(0.7, 0.4)
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError("It compiled.")):
        for numbers in ((0.3, 1.9), (1, 1), (0, 0.5)):
            check(*numbers)


def test_memory_is_bounded():
    X, wide = normal(4500, 60), np.broadcast_to(normal(6000), (600, 6000))
    for rows in (X, X[:, :2], wide):
        run = partial(pairwise_reduce, rows, weights=np.ones((len(rows), 4)), working_memory=1)
        assert peak_memory(run)[1] < memory_allowed(1)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_large_weights_are_not_copied(reduce):
    X, Y, weights = normal(2, 2), normal(20_000, 2, seed=1), abs(normal(20_000, 200))
    run = partial(pairwise_reduce, X, Y, reduce)
    expected = run(weights=np.asfortranarray(weights))
    found, peak = peak_memory(partial(run, weights=weights, working_memory=1))
    assert peak < memory_allowed(1)
    assert_same_bits(found, expected)


def test_more_outputs_make_smaller_blocks_so_that_ctrl_c_gets_through():
    X = normal(1100, 50)

    def largest_block(n_outputs):
        with mock.patch.object(reductions._FoldStates, "add") as add:
            pairwise_reduce(X, weights=np.broadcast_to(1.0, (len(X), n_outputs)), n_jobs=1)
        return max(call.args[1].by_rows().size for call in add.call_args_list)

    assert largest_block(6000) <= largest_block(1) / 2


def test_the_progress_bar_ends_at_all_pairs(capsys):
    pairwise_reduce(normal(2100, 30), progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "patterns"),
    [
        ({"reduce": "median"}, ["reduce", "logsumexp", "median"]),
        ({"Y": "max"}, ["reduce='max'"]),
        ({"weights": [1, 2]}, ["weights", r"\(3,\) or \(3, c\)", r"\(2,\)"]),
        ({"weights": np.ones((3, 1, 1))}, ["weights", "shape"]),
        ({"weights": [1, 2, np.nan]}, ["weights", "finite"]),
        ({"weights": list("abc")}, ["weights"]),
        ({"weights": da.ones(3)}, ["weights", "Dask"]),
        ({"reduce": "mean", "weights": [1, -1, 0]}, ["sum to 0"]),
        ({"reduce": "max", "weights": [1, 2, 3]}, ["'max' takes no weights"]),
        ({"offsets": [1, 2, 3]}, ["'sum' takes no offsets"]),
        ({"reduce": "min", "offsets": np.ones((3, 2))}, ["offsets", r"\(3,\),"]),
        ({"reduce": "min", "offsets": [0, 0, np.nan]}, ["offsets", "NaN"]),
        ({"Y": [[1]], "exclude_self": True}, ["exclude_self", "Y must be None"]),
        ({"X": [[1]], "reduce": "min", "exclude_self": True}, ["exclude_self", "only one row"]),
        ({"transform": "exp"}, ["transform", "function"]),
        ({"transform": lambda d: d if d > 1 else 0}, ["transform cannot branch", "np.where"]),
        ({"transform": math.exp}, ["transform cannot", "math"]),
        ({"transform": np.sort}, ["transform cannot use np.sort", "chunked"]),
        ({"transform": lambda d: d.exp()}, ["transform cannot", "exp"]),
        ({"transform": torch.exp}, ["transform cannot use PyTorch"]),
        ({"weights": np.ones((3, 0))}, ["weights", "shape"]),
        ({"Y": [[1, 2]]}, ["features|columns|dimension"]),
    ],
)
def test_bad_input(keywords, patterns):
    with rejected(*patterns):
        pairwise_reduce(**{"X": [[0], [1], [2]], **keywords})
