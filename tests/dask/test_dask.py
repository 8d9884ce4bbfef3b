"""Dask arrays, on a cluster of two worker processes, against the same calls on one machine."""

import logging
import os
import signal
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from scipy import sparse

import dask
import skdist
from helpers import assert_same_bits, outputs, rejected, run_python
from samples import normal, rows

# Blocks of one row and of none, and enough of them for a tree of two levels.
QUERY_BLOCKS, REFERENCE_BLOCKS = (11, 0, 1, 18), (7, 1, 0, 13, 2, 9, 8)
X, Y = normal(30, 5), normal(40, 5, seed=1)
LAZY_FUNCTIONS = (
    "cdist",
    "pairwise_distances",
    "paired_distances",
    "kneighbors",
    "pairwise_distances_argmin",
    "pairwise_distances_argmin_min",
)


@pytest.fixture(scope="module", autouse=True)
def client():
    with (
        # A cluster sets OMP_NUM_THREADS=1 in this process too, and never takes that back.
        mock.patch.dict(os.environ),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            # Even with no dashboard the scheduler takes a port, by default a fixed one.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextmanager
def nothing_computed():
    def scheduler(*args, **kwargs):
        raise AssertionError("Dask was asked to compute.")

    with dask.config.set(scheduler=scheduler):
        yield


def shard(array, blocks):
    """Cut the rows as given, and the features in two."""
    return da.from_array(array, (blocks, (array.shape[1] + 1) // 2))


def computed(results):
    """Compute, and hold lazy results to the shape and dtype that they declared."""
    values = dask.compute(*results)
    assert [(a.shape, a.dtype) for a in values] == [(a.shape, a.dtype) for a in results]
    return values


def assert_as_local(function, X, Y, metric="euclidean", **keywords):
    lazy = shard(X, QUERY_BLOCKS), None if Y is None else shard(Y, REFERENCE_BLOCKS)
    # The local call goes first, so that the workers find its kernels in the compile cache.
    expected = outputs(function, X, Y, metric, **keywords)
    assert_same_bits(computed(outputs(function, *lazy, metric, **keywords)), expected)


def graph_parts(graph):
    return [graph.data, graph.indices, graph.indptr]


@pytest.mark.parametrize("function", LAZY_FUNCTIONS)
@pytest.mark.parametrize("lazy", ["X", "Y", "both"])
def test_results_are_lazy_and_equal_the_local_ones(function, lazy):
    first = X if lazy == "Y" else shard(X, QUERY_BLOCKS)
    second = Y[:30] if lazy == "X" else shard(Y[:30], (4, 26))
    with nothing_computed():
        results = outputs(function, first, second)
    assert all(isinstance(each, da.Array) for each in results)
    assert_same_bits(computed(results), outputs(function, X, Y[:30]))


def test_the_dtype_follows_the_local_rule():
    assert_as_local("cdist", X.astype(np.float32), Y.astype(np.float32))
    assert_as_local("cdist", X.astype(np.float32), (9 * Y).astype(np.int8))
    assert_as_local("cdist", X, Y, dtype=np.float32)


@pytest.mark.parametrize("k", [1, 6, 29])
@pytest.mark.parametrize("alone", [True, False])
def test_ties_go_to_the_lower_index_and_self_is_left_out(k, alone):
    # Eight distinct rows, so that every distance is tied across blocks, zero included.
    first, second = (X[:, :3] > 0) * 1.0, None if alone else (Y[:, :3] > 0) * 1.0
    lazy = shard(first, (7, 1, 0, 3, 2, 9, 8)), None if alone else shard(second, REFERENCE_BLOCKS)
    assert_same_bits(computed(skdist.kneighbors(*lazy, k)), skdist.kneighbors(first, second, k))


def test_the_same_array_twice_keeps_self():
    lazy = shard(X, QUERY_BLOCKS)
    assert_same_bits(skdist.kneighbors(lazy, lazy, 1)[1].compute()[:, 0], np.arange(30))


def test_argmin_along_the_other_axis():
    assert_as_local("pairwise_distances_argmin_min", X, Y, axis=0)


@pytest.mark.parametrize("radius", [0, 1, np.inf])
@pytest.mark.parametrize("alone", [True, False])
def test_radius_neighbors(radius, alone):
    first, second = (X > 0) * 1.0, None if alone else (Y > 0) * 1.0
    lazy = shard(first, QUERY_BLOCKS), None if alone else shard(second, REFERENCE_BLOCKS)
    graph = skdist.radius_neighbors(*lazy, radius)
    expected = skdist.radius_neighbors(first, second, radius)
    assert (type(graph), graph.shape) == (type(expected), expected.shape)
    assert expected.nnz
    assert_same_bits(graph_parts(graph), graph_parts(expected))


def test_no_task_gives_more_than_k_candidates_a_row():
    distances, _ = skdist.kneighbors(shard(X, QUERY_BLOCKS), shard(Y, (2,) * 20), 3)
    graph = dict(distances.dask)
    keys = [key for key in graph if key[0].startswith(("skdist_search", "skdist_merge"))]
    assert max(found.shape[1] for found, _ in dask.get(graph, keys)) == 3
    assert max(map(len, distances.dask.get_all_dependencies().values())) <= 4


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_estimates_are_those_of_one_machine(metric):
    # The estimator has 11 blocks here. Drifting rows give each of Dask's another spread and centre.
    data = 1e3 + normal(18_000, 40) * np.linspace(1, 9, 18_000)[:, None]
    queries = data[::600] + 1
    lazy, lazy_queries = shard(data, (7000, 1, 3999, 7000)), shard(queries, QUERY_BLOCKS)
    with nothing_computed():
        matrix = skdist.cdist(lazy_queries, lazy, metric, method="direct")
        mixed = skdist.cdist(queries, lazy.rechunk(900), metric, method="direct")
        nearest = skdist.kneighbors(lazy[:4000].rechunk(1500), metric=metric)
    expected = skdist.cdist(queries, data, metric, method="direct")
    assert_same_bits(computed([matrix, mixed]), [expected, expected])
    assert_same_bits(computed(nearest), skdist.kneighbors(data[:4000], metric=metric))


def test_a_wide_covariance_does_not_depend_on_the_threads_of_blas():
    # A worker's BLAS has one thread, and this process's has one for each core.
    data = normal(400, 333)
    expected = skdist.kneighbors(data, metric="mahalanobis")
    found = skdist.kneighbors(shard(data, (250, 150)), metric="mahalanobis")
    assert_same_bits(computed(found), expected)
    VI = np.linalg.inv(np.cov(data.T))
    gaps = data - data[expected[1][:, 0]]
    np.testing.assert_allclose(expected[0][:, 0] ** 2, (gaps @ VI * gaps).sum(axis=1), rtol=1e-11)


@pytest.mark.parametrize("function", ["kneighbors", "radius_neighbors"])
def test_mahalanobis_has_one_centre_for_all_blocks(function):
    assert_as_local(function, X + 100, Y + 100, "mahalanobis", VI=np.cov(normal(5, 50)))


@pytest.mark.parametrize("params", [{}, {"ranges": {1: 0.5}, "categorical": [0], "w": {2: 3}}])
def test_ranges_come_from_all_the_references(params):
    references = rows("gower", 40, 5)
    references[:, 0], references[:7, 3] = np.arange(40) % 3, np.nan
    assert_as_local("cdist", 2 * X.round(), references, "gower", **params)
    assert_as_local("kneighbors", 2 * X.round(), references, "gower", **params)


def test_the_other_operand_may_be_a_table_or_sparse():
    table = pd.DataFrame({"size": Y[:, 0], "count": np.arange(40) % 3})
    queries, holes = X[:, :2].round(), sparse.csr_array(np.where(Y > 0, Y, 0))
    with dask.config.set({"array.chunk-size": "256B"}):
        by_table = skdist.cdist(shard(queries, (12, 18)), table, "gower", categorical=["count"])
        by_sparse = skdist.kneighbors(shard(X, (12, 18)), holes)
    expected = skdist.cdist(queries, table, "gower", categorical=["count"])
    assert_same_bits(by_table.compute(), expected)
    assert_same_bits(computed(by_sparse), skdist.kneighbors(X, holes))


def test_self_distances_are_symmetric_across_blocks():
    # Blocks large enough for the expanded form, whose bits depend on the block's own centre.
    data = normal(1500, 160)
    lazy = shard(data, (500, 520, 480))
    expected = skdist.cdist(data, data, method="direct")
    for result in computed([skdist.pairwise_distances(lazy), skdist.cdist(lazy, lazy.copy())]):
        assert_same_bits(result, result.T)
        np.testing.assert_allclose(result, expected, rtol=1e-13, atol=0)


def test_an_asymmetric_metric_is_not_mirrored():
    assert_as_local("pairwise_distances", rows("kl_divergence", 30, 5), None, "kl_divergence")


@pytest.mark.filterwarnings("ignore:The correlation distances hold NaN")
def test_the_diagonal_is_zero_where_it_is_locally():
    data = X.copy()
    data[[3, 20]] = 1
    assert_as_local("pairwise_distances", data, None, "correlation")
    assert_as_local("pairwise_distances", data, None, "neg_inner_product")
    lazy = shard(data, QUERY_BLOCKS)
    assert np.isnan(skdist.cdist(lazy, lazy, "correlation")[20, 20].compute())


def test_the_nan_warning_comes_from_the_tasks_and_names_global_rows():
    queries, references = X.copy(), Y.copy()
    queries[20], references[7] = 1, 1
    lazy = shard(queries, QUERY_BLOCKS), shard(Y[:30], (4, 26))
    for function in ("pairwise_distances", "paired_distances", "kneighbors"):
        with warnings.catch_warnings(action="error"):
            result = outputs(function, *lazy, "correlation")[0]
        with pytest.warns(RuntimeWarning, match=r"constant row.*\[20\]"):
            result.compute(scheduler="sync")
    # One block of references gives nothing but NaN, which the merge then drops.
    nearest = skdist.kneighbors(X, shard(references, REFERENCE_BLOCKS), metric="correlation")
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "Running on a single-machine")  # From older Dask.
        nearest[0].compute(scheduler="sync")


def test_the_nan_warning_reaches_the_client_and_nan_sorts_last():
    references = Y.copy()
    references[[2, 30]] = 1
    lazy = skdist.kneighbors(X, shard(references, REFERENCE_BLOCKS), 40, metric="correlation")
    with pytest.warns(RuntimeWarning, match="constant row") as caught:
        indices = lazy[1].compute()
        wait_until(lambda: len(caught))
    assert (indices[:, -2:] == [2, 30]).all()


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize("function", ["pairwise_distances", "kneighbors", "radius_neighbors"])
def test_precomputed(function, alone):
    references = None if alone else Y
    matrix = skdist.pairwise_distances(X, references)
    assert_same_bits(
        computed(outputs(function, shard(matrix, QUERY_BLOCKS), references, "precomputed")),
        outputs(function, matrix, references, "precomputed"),
    )


@pytest.mark.parametrize("metric", ["euclidean", "mahalanobis"])
def test_batches_broadcast(metric):
    first, second = normal(2, 1, 9, 3), normal(3, 8, 3, seed=1)
    lazy = da.from_array(first, (1, 1, 5, 2)), da.from_array(second, (2, 5, 3))
    results = [skdist.cdist(*lazy, metric), skdist.cdist(lazy[1], lazy[1], metric)]
    expected = [skdist.cdist(first, second, metric), skdist.cdist(second, second, metric)]
    assert_same_bits(computed(results), expected)


def test_empty_input_follows_each_convention():
    empty = da.empty((0, 5))
    assert skdist.cdist(empty, Y).compute().shape == (0, 40)
    with rejected("X is empty"):
        skdist.pairwise_distances(empty, Y)


def test_sparse_and_masked_blocks():
    holes = np.where(X > 0, X, 0)
    lazy = da.from_array(holes, (12, 5)).map_blocks(sparse.csr_array)
    np.testing.assert_allclose(skdist.cdist(lazy, Y).compute(), skdist.cdist(holes, Y), rtol=1e-13)
    masked = da.ma.masked_greater(shard(X, QUERY_BLOCKS), 1.5)
    assert_same_bits(
        skdist.cdist(masked, Y).compute(), skdist.cdist(np.ma.masked_greater(X, 1.5), Y)
    )


def test_a_users_metric_travels():
    capped = skdist.Metric(lambda x, y, cap: np.minimum(abs(x - 2 * y), cap))
    assert_as_local("cdist", X, Y, capped, cap=0.7)
    assert_as_local("kneighbors", X, None, capped, cap=0.9)


def test_a_python_function_travels_and_may_compare_anything():
    words = np.array(["a", "bbb", "cc", "dddd"], object)
    result = skdist.pairwise_distances(da.from_array(words, 3), metric=lambda a, b: len(a) - len(b))
    lengths = np.array([1.0, 3, 2, 4])
    assert_same_bits(result.compute(), lengths[:, None] - lengths)


@pytest.mark.parametrize("container", [np.array, pd.Series])
def test_a_lazy_result_keeps_the_arguments_of_its_own_call(container):
    lazy, references, w = shard(X, QUERY_BLOCKS), Y.copy(), container(np.ones(5))
    results = [skdist.cdist(lazy, references, w=w)]
    w *= 4
    references *= 2
    results += [skdist.cdist(lazy, Y, w=w), skdist.cdist(lazy, Y, "sqeuclidean", w=w)]
    plain, doubled, squared = computed(results)
    assert_same_bits([plain, doubled], [skdist.cdist(X, Y), skdist.cdist(X, Y, w=w)])
    assert_same_bits(squared, skdist.cdist(X, Y, "sqeuclidean", w=w))


def test_blocks_stay_within_the_chunk_size():
    by_column = da.from_array(normal(400, 64), (400, 1))
    with dask.config.set({"array.chunk-size": "32KiB"}):
        matrix = skdist.cdist(da.from_array(normal(300, 2), -1), normal(200, 2))
        assert skdist.kneighbors(by_column)[0].chunksize[0] * 64 * 8 <= 2**15
    assert 2**14 < np.prod(matrix.chunksize) * 8 <= 2**15
    assert_same_bits(matrix.compute(), skdist.cdist(normal(300, 2), normal(200, 2)))


def test_a_result_can_be_stored_or_reduced(tmp_path):
    matrix, expected = skdist.cdist(shard(X, QUERY_BLOCKS), Y), skdist.cdist(X, Y)
    da.to_npy_stack(tmp_path, matrix)
    assert_same_bits(da.from_npy_stack(tmp_path).compute(), expected)
    assert_same_bits(matrix.min(axis=0).compute(), expected.min(axis=0))


@pytest.mark.parametrize(("n_jobs", "expected"), [(None, {1}), (2, {2})])
def test_a_task_takes_one_thread_unless_told(monkeypatch, n_jobs, expected):
    # In this process, since a worker's environment would hold it to one thread in any case.
    seen, run_tasks = set(), skdist._backends.cpu.engine.run_tasks

    def spy(work, blocks, n_threads, report):
        seen.add(n_threads)
        run_tasks(work, blocks, n_threads, report)

    monkeypatch.setattr(skdist._backends.cpu.engine, "run_tasks", spy)
    data = da.from_array(normal(1500, 160), -1)
    skdist.cdist(data, data + 1, n_jobs=n_jobs).compute(scheduler="sync")
    assert seen == expected


@pytest.mark.parametrize(
    ("value", "metric", "message"),
    [
        (np.nan, "euclidean", "Y contains NaN"),
        (np.inf, "euclidean", "Y contains infinity"),
        (-1, "hellinger", "Negative values.* Y holds -1"),
    ],
)
@pytest.mark.parametrize("function", ["pairwise_distances", "paired_distances", "kneighbors"])
def test_bad_values_surface_at_compute(function, value, metric, message):
    bad = abs(Y[:30])
    bad[25, 3] = value
    with nothing_computed():
        result = outputs(function, abs(X), shard(bad, QUERY_BLOCKS), metric)[0]
    with rejected(message, error=ValueError):
        result.compute()


def test_nan_passes_where_it_does_locally():
    data = X.copy()
    data[25, 3] = np.nan
    assert_as_local("cdist", data, Y)
    with warnings.catch_warnings(action="ignore"):
        assert_as_local("pairwise_distances", data, Y, ensure_all_finite="allow-nan")


LAZY = da.from_array(X, 12)
MISTAKES = {
    "compute_chunk_sizes": lambda: skdist.cdist(LAZY[LAZY[:, 0] > 0], Y),
    "DataFrame.*to_dask_array": lambda: skdist.cdist(dd.from_pandas(pd.DataFrame(X), 2), Y),
    "list.*stack": lambda: skdist.cdist([X[0], LAZY[1]], Y),
    r"pdist.*X.compute\(\).*cdist\(X, X\)": lambda: skdist.pdist(LAZY),
    r"chunked.*Y.compute\(\)": lambda: skdist.pairwise_distances_chunked(X, LAZY),
    r"Transformer.*X.compute\(\)": lambda: skdist.PairwiseDistanceTransformer().fit(LAZY),
    "Transformer.*kneighbors": lambda: skdist.PairwiseDistanceTransformer().fit(X).transform(LAZY),
    r"V.compute\(\)": lambda: skdist.cdist(X, Y, "seuclidean", V=LAZY.var(axis=0)),
    r"cdist_backward.*XB.compute\(\)": lambda: skdist.cdist_backward(1, Y, LAZY),
    r"pdist_backward.*X.compute\(\)": lambda: skdist.pdist_backward(1, LAZY),
    r"grad.compute\(\)": lambda: skdist.cdist_backward(LAZY, X, Y[:5]),
    r"equal.*b.compute\(\)": lambda: skdist.equal(X, LAZY),
    "out.*store": lambda: skdist.cdist(LAZY, Y, out=np.empty((30, 40))),
    "5 features.*4": lambda: skdist.cdist(LAZY, Y[:, :4]),
    "2D": lambda: skdist.kneighbors(LAZY[0]),
    "numeric codes": lambda: skdist.cdist(LAZY.astype(object), Y, "gower"),
    "complex": lambda: skdist.cdist(LAZY * 1j, Y),
    "only 29 references": lambda: skdist.kneighbors(LAZY, n_neighbors=30),
    "w must have": lambda: skdist.cdist(LAZY, Y, w=[1, 2]),
    "VI must have": lambda: skdist.cdist(LAZY, Y, "mahalanobis", VI=np.eye(2)),
    "'V' parameter is required": lambda: skdist.kneighbors(LAZY, Y, metric="seuclidean"),
    "n_bits declares uint8": lambda: skdist.cdist(LAZY, LAZY, "jaccard", n_bits=40),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_refused_before_any_work(message):
    with nothing_computed(), rejected(message):
        MISTAKES[message]()


def test_a_graph_too_large_for_the_machine():
    huge = da.zeros((10**10, 2), chunks=(10**8, 2))
    with nothing_computed(), rejected("tasks.*kneighbors", error=MemoryError):
        skdist.cdist(huge, huge)


def test_progress_points_to_dasks_own():
    with pytest.warns(UserWarning, match="distributed.progress"):
        skdist.cdist(LAZY, Y, progress=True)


def test_dask_is_imported_only_when_used():
    run_python(
        "import sys, skdist; skdist.kneighbors([[0.0], [1.0]], n_neighbors=1);"
        "assert 'dask' not in sys.modules"
    )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_worker_may_die_in_the_middle_of_a_job(client, tmp_path):
    notes = str(tmp_path)

    def die_once(block):
        """End the first process that comes to a third block, with the results that it holds."""
        own = Path(notes, str(os.getpid()))
        with own.open("a") as note:
            note.write("x")
        if own.stat().st_size == 3:
            try:
                Path(notes, "died").touch(exist_ok=False)
            except FileExistsError:
                return block
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return block

    before = set(client.run(os.getpid).values())
    references = da.from_array(Y, (2, 5)).map_blocks(die_once, meta=Y[:0])
    found = computed(skdist.kneighbors(shard(X, QUERY_BLOCKS), references))
    assert_same_bits(found, skdist.kneighbors(X, Y))
    client.wait_for_workers(2, timeout=60)
    assert len(before - set(client.run(os.getpid).values())) == 1
