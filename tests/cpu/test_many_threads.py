"""Sixteen threads give the bits of one, and do not repeat each other's work."""

import threading

import numpy as np
import pytest

import skdist
from costs import changed_costs
from helpers import assert_same_bits
from samples import normal
from skdist._backends.cpu import reductions
from skdist._backends.cpu.blocks import threads_for
from skdist._backends.cpu.search.quantizer import ScalarQuantizer
from skdist._utils.routes import RouteName, recorded_routes

MANY = 16


@pytest.fixture(autouse=True)
def _every_job_takes_all_threads():
    with changed_costs(blocks={"min_threaded_ns": 0, "thread_serial_ns": 1}):
        yield


@pytest.fixture
def encoded_rows(monkeypatch):
    """For each size of codes, the references that have been encoded."""
    counts, encode, lock = {8: 0, 16: 0}, ScalarQuantizer.encode_references, threading.Lock()

    def counted(quantizer, rows, *arguments):
        with lock:
            counts[quantizer.code_type.bits] += len(rows)
        return encode(quantizer, rows, *arguments)

    monkeypatch.setattr(ScalarQuantizer, "encode_references", counted)
    return counts


def test_a_brief_job_takes_only_the_threads_that_pay():
    with changed_costs(blocks={"min_threaded_ns": 500_000, "thread_serial_ns": 100_000}):
        counts = [threads_for(milliseconds * 1e6, 64) for milliseconds in (0.4, 0.6, 10, 1000)]
    assert counts == [1, 2, 10, 64]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
def test_a_search_encodes_each_reference_once(encoded_rows, metric):
    X, Y = normal(400, 24), normal(9000, 24, seed=1)
    with recorded_routes() as routes:
        found = skdist.kneighbors(X, Y, 3, metric=metric, n_jobs=MANY)
    assert RouteName.SHARED_CODES in routes
    assert encoded_rows[8] == len(Y)
    assert encoded_rows[16] in (0, len(Y))
    assert_same_bits(found, skdist.kneighbors(X, Y, 3, metric=metric, method="direct", n_jobs=1))


@pytest.mark.parametrize(("gap", "ends_without_codes"), [(300, False), (1e9, True)])
def test_shared_codes_that_are_too_coarse_give_way(encoded_rows, gap, ends_without_codes):
    """Two far clusters stretch the grid, until a code cannot tell the rows of one apart."""
    Y = normal(20_000, 24)
    Y[np.random.default_rng(0).random(len(Y)) < 0.5] += gap
    X = Y[:300] + 0.01
    with recorded_routes() as routes:
        found = skdist.kneighbors(X, Y, 3, n_jobs=MANY)
        graph = skdist.radius_neighbors(X, Y, 4, n_jobs=MANY)
    assert encoded_rows == {8: 2 * len(Y), 16: 2 * len(Y)}
    assert (RouteName.FILTERING_TILE in routes) == ends_without_codes
    assert_same_bits(found, skdist.kneighbors(X, Y, 3, method="direct", n_jobs=1))
    expected = skdist.radius_neighbors(X, Y, 4, method="direct", n_jobs=1)
    assert_same_bits([graph.indices, graph.data], [expected.indices, expected.data])


def test_codes_are_not_shared_beyond_the_budget():
    X, Y = normal(400, 24), normal(30_000, 24, seed=1)
    with recorded_routes() as routes:
        skdist.kneighbors(X, Y, 3, n_jobs=MANY, working_memory=2)
    assert RouteName.SHARED_CODES not in routes


@pytest.mark.parametrize("n_queries", [3, 2000])
def test_a_radius_graph_is_filled_by_all_threads(n_queries):
    """The threads share out the references of a few queries, and so write to the same rows."""
    X, Y = normal(n_queries, 20), normal(600_000 // n_queries, 20, seed=1)
    one, many = (skdist.radius_neighbors(X, Y, 6, n_jobs=count) for count in (1, MANY))
    assert one.nnz > 100_000
    assert_same_bits([many.indptr, many.indices, many.data], [one.indptr, one.indices, one.data])


@pytest.mark.parametrize("working_memory", [None, 0.1])
def test_the_blocks_of_a_fused_sum_change_no_bit(working_memory, dtype):
    X, Y = normal(771, 3).astype(dtype), normal(5500, 3, seed=1).astype(dtype)
    how = {"metric": "sqeuclidean", "transform": lambda d: np.exp(-d)}
    with recorded_routes() as routes:
        many = skdist.pairwise_reduce(X, Y, n_jobs=MANY, working_memory=working_memory, **how)
    assert RouteName.FUSED_TILE in routes
    assert_same_bits(many, skdist.pairwise_reduce(X, Y, n_jobs=1, **how))


@pytest.fixture
def labelled_rows():
    """Rows whose silhouette takes symmetric blocks on any number of threads."""
    with changed_costs(reductions={"min_symmetric_thread_blocks": 0}):
        yield normal(4300, 30), np.arange(4300) % 7


@pytest.mark.parametrize("n_runs", [1, 2])
def test_symmetric_blocks_join_each_row_in_the_order_of_its_columns(labelled_rows, n_runs):
    with changed_costs(reductions={"min_symmetric_row_bytes": np.inf}):
        expected = skdist.silhouette_samples(*labelled_rows, n_jobs=1)
    with changed_costs(reductions={"max_symmetric_side_runs": n_runs}), recorded_routes() as routes:
        found = skdist.silhouette_samples(*labelled_rows, n_jobs=MANY)
    assert RouteName.SYMMETRIC_BLOCKS in routes
    assert_same_bits(found, expected)


def test_no_thread_waits_for_a_block_that_has_failed(labelled_rows, monkeypatch):
    def fail(sums, columns, block):
        raise ZeroDivisionError

    monkeypatch.setattr(reductions._ClusterSums, "add", fail)
    with pytest.raises(ZeroDivisionError):
        skdist.silhouette_samples(*labelled_rows, n_jobs=MANY)
