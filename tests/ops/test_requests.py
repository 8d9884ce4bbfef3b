"""A new reduction is one record. Three are defined here, and no engine knows them."""

import math
from dataclasses import replace
from functools import partial

import dask.array as da
import numpy as np
import pytest
import torch
from scipy import sparse

import skdist
from costs import changed_costs
from gpus import get, put
from helpers import assert_same_bits, peak_memory
from samples import normal
from skdist._backends.cpu.engine import CpuEngine
from skdist._backends.cuda.engine import CudaEngine
from skdist._backends.dask.engine import DaskEngine
from skdist._backends.dispatch import select_engine
from skdist._core.folds import RowFold
from skdist._core.histogram import Histogram
from skdist._core.problem import BATCHED_PAIRWISE
from skdist._core.requests import Condensed, Matrix, Paired
from skdist._core.searches import CountInRadius, InRadius, KNearest
from skdist._core.silhouette import Silhouette
from skdist._core.validation import make_problem
from skdist._ops.entry import make_call
from skdist._utils.options import RawOptions
from skdist._utils.routes import RouteName, recorded_routes
from skdist_kernels.expression import as_expr, where
from skdist_kernels.folds import FOLD_RULES, MIN, NEW, OLD, TERM, FoldRule

X, Y = normal(150, 5), normal(140, 5, seed=1)

ARGMIN = replace(
    MIN,
    name="argmin",
    finalize=where(OLD[1] < math.inf, OLD[1], 0),
    returns_column=True,
    pair_gradient=None,
)

# States of one number and of three, where every built-in rule has two.
SUM_OF_SQUARES = FoldRule(
    name="sum of squares",
    empty=(0.0,),
    of_pair=(TERM * TERM,),
    merge=(OLD[0] + NEW[0],),
    finalize=OLD[0],
    pair_gradient=2 * TERM,
)
VARIANCE = FoldRule(
    name="variance",
    empty=(0.0, 0.0, 0.0),
    of_pair=(as_expr(1), TERM, TERM * TERM),
    merge=(OLD[0] + NEW[0], OLD[1] + NEW[1], OLD[2] + NEW[2]),
    finalize=(OLD[2] - OLD[1] * OLD[1] / OLD[0]) / OLD[0],
    pair_gradient=None,
)


def problem_of(*inputs, metric="euclidean", device="auto", n_jobs=None, working_memory=0.05):
    options = RawOptions(None, "auto", device, n_jobs, working_memory, False)
    return make_problem(make_call(metric, {}, options, BATCHED_PAIRWISE), *inputs)


def folded(rule, *inputs, skip_self=False, **how):
    problem = problem_of(*inputs, **how)
    return select_engine(problem).run(RowFold.of(rule, problem, skip_self=skip_self))


def gradients(rule, grad, *inputs, **how):
    problem = problem_of(*inputs, **how)
    return select_engine(problem, grad=grad).vjp(RowFold.of(rule, problem), "xy", grad, None)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)


def tied_rows(n, width=3):
    """Rows on a small grid, so that many distances are equal."""
    return np.random.default_rng(n).integers(12, size=(n, width)).astype(np.float32)


def nearest_other(rows):
    matrix = skdist.pairwise_distances(rows, method="direct")
    np.fill_diagonal(matrix, np.inf)
    return matrix.argmin(axis=1)[:, None]


@pytest.mark.parametrize(
    ("route", "costs"),
    [
        (RouteName.CACHED_BLOCKS, {}),
        (
            RouteName.FUSED_TILE,
            {"fusion": {"min_pairs": 0}, "reductions": {"max_fused_columns": 0}},
        ),
        (
            RouteName.SYMMETRIC_BLOCKS,
            {"reductions": {"min_symmetric_row_bytes": 0, "min_symmetric_thread_blocks": 0}},
        ),
    ],
)
def test_argmin_on_the_cpu(route, costs):
    rows = tied_rows(1300)
    memory = 0.05 if route is RouteName.CACHED_BLOCKS else None
    with changed_costs(**costs), recorded_routes() as routes:
        found = folded(ARGMIN, rows, skip_self=True, working_memory=memory)
    assert route in routes
    assert_same_bits(found, nearest_other(rows))


def test_argmin_in_cuda(gpu):
    rows = tied_rows(300)
    for memory in (None, 1e-3):
        found = folded(ARGMIN, put(gpu, rows), skip_self=True, working_memory=memory)
        assert_same_bits(get(gpu, found), nearest_other(rows))


def test_argmin_on_dask():
    rows = tied_rows(90)
    lazy = da.from_array(rows, chunks=((1, 30, 7, 20, 1, 31), 3))
    found = folded(ARGMIN, lazy, skip_self=True)
    assert found.dtype == np.int64
    assert_same_bits(found.compute(), nearest_other(rows))


def test_the_public_function_takes_a_new_record(monkeypatch, gpu):
    monkeypatch.setitem(FOLD_RULES, "argmin", ARGMIN)
    rows = tied_rows(90)
    argmin = partial(skdist.pairwise_reduce, reduce="argmin", exclude_self=True)
    found = [
        argmin(rows),
        get(gpu, argmin(put(gpu, rows))),
        argmin(da.from_array(rows, chunks=(13, 3))).compute(),
    ]
    assert_same_bits(found, [nearest_other(rows)[:, 0]] * 3)


def test_gradcheck(monkeypatch):
    monkeypatch.setitem(FOLD_RULES, "squares", SUM_OF_SQUARES)
    x, y = (torch.tensor(rows[:4], requires_grad=True) for rows in (X, Y))
    function = partial(skdist.pairwise_reduce, reduce="squares", metric="cosine")
    for inputs in ([x, y], [x]):
        assert torch.autograd.gradcheck(function, inputs)


def test_dask_merges_the_column_of_an_extreme():
    rows = tied_rows(90)
    problem = problem_of(da.from_array(rows, chunks=(13, 3)))
    request = RowFold.of(MIN, problem, skip_self=True, wants_columns=True)
    values, columns = da.compute(*select_engine(problem).run(request))
    assert_same_bits(columns, nearest_other(rows))
    assert_same_bits(values, skdist.kneighbors(rows, n_neighbors=1)[0])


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
    matrix = skdist.pairwise_distances(X, metric=metric)
    for rule, expected in ((SUM_OF_SQUARES, (matrix**2).sum(axis=1)), (VARIANCE, matrix.var(1))):
        result = folded(rule, kind(X), metric=metric)
        assert isinstance(result, da.Array) == isinstance(kind(X), da.Array)
        assert_close(result[:, 0], expected)


def test_the_bits_depend_on_neither_threads_nor_memory():
    whole = folded(VARIANCE, X, Y, n_jobs=1, working_memory=None)
    assert_same_bits(folded(VARIANCE, X, Y, n_jobs=3, working_memory=1e-3), whole)


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_on_a_gpu(gpu, device):
    found = get(gpu, folded(VARIANCE, put(gpu, X), Y, device=device))
    assert_close(found[:, 0], skdist.cdist(X, Y).var(axis=1))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_gradient_on_a_gpu(gpu, on_gpu):
    grad = normal(len(X), 1)
    found = gradients(SUM_OF_SQUARES, put(gpu, grad) if on_gpu else grad, X, Y, device="cuda")
    expected = skdist.cdist_backward(grad, X, Y, "sqeuclidean")
    for pair in zip(get(gpu, tuple(found)) if on_gpu else found, expected, strict=True):
        assert_close(*pair)


def test_the_gradient_on_the_cpu():
    grad = normal(len(X), 1)
    for others in (Y, X):
        by_distance = 2 * grad * skdist.cdist(X, others, "cosine")
        expected = skdist.cdist_backward(by_distance, X, others, "cosine")
        found = gradients(SUM_OF_SQUARES, grad, X, others, metric="cosine")
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)


def test_a_rule_without_a_gradient_says_so():
    with pytest.raises(ValueError, match="'variance' has no gradient"):
        gradients(VARIANCE, normal(len(X), 1), X, Y)


def test_neither_pass_holds_the_matrix():
    rows = normal(3000, 2)

    def both():
        result = folded(SUM_OF_SQUARES, rows, working_memory=2)
        return gradients(SUM_OF_SQUARES, np.ones_like(result), rows, working_memory=2)

    assert peak_memory(both)[1] < len(rows) ** 2 * rows.itemsize / 10


@pytest.mark.parametrize("engine", [CpuEngine, CudaEngine, DaskEngine])
def test_each_engine_has_a_driver_for_every_request(engine):
    requests = {Matrix, Condensed, Paired, KNearest, InRadius, RowFold, Histogram, Silhouette}
    assert set(engine.drivers) == {*requests, CountInRadius}
