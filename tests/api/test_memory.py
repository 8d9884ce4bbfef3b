"""``working_memory`` bounds all scratch, and a result that cannot fit is refused.

The inputs are well above the bound, so a whole copy of one fails a test.
"""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import sparse

import skdist
from helpers import (
    FUNCTIONS,
    assert_same_bits,
    make_transformer,
    memory_allowed,
    outputs,
    peak_memory,
    rejected,
    run_python,
    scratch,
)
from reference import assert_accurate
from registry import PLAIN_CASES, for_each
from routes import on_general_path
from samples import LAYOUTS, normal

ALLOWED = memory_allowed(1)
A_SIZE = r"\d\s*([KMGTPE]i?B|bytes)"


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    """39 MiB of float32 rows, memory-mapped and read-only."""
    path = tmp_path_factory.mktemp("memory") / "rows.npy"
    np.save(path, normal(80_000, 128, dtype=np.float32))
    yield np.load(path, mmap_mode="r")
    path.unlink()


@for_each(PLAIN_CASES)
def test_every_metric_streams_its_references(case):
    X, Y, params = case.operands(5, 500, 64)
    Y = np.tile(Y, (40 * 2**20 // Y.nbytes, 1))
    assert scratch("cdist", X, Y, case.metric, **params) <= ALLOWED


@pytest.mark.parametrize("n", [1, 50])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("function", ["pairwise_distances", "kneighbors"])
def test_a_memory_mapped_operand_is_converted_in_blocks(mapped, function, metric, n):
    few = np.array(mapped[: n + 1])
    assert scratch(function, few[:n], mapped, metric, dtype=np.float64) <= ALLOWED
    assert scratch(function, mapped, few, metric, dtype=np.float64) <= ALLOWED


@pytest.mark.parametrize(
    "convert",
    [
        LAYOUTS["fortran"],
        LAYOUTS["byte_swapped"],
        LAYOUTS["misaligned"],
        lambda X: X.astype(np.int8),
        lambda X: np.ma.masked_greater(X, 3),
        lambda X: pd.DataFrame(X).astype({0: np.int64}),
        lambda X: pd.DataFrame(dict(enumerate(X.T)), copy=False),
        pl.DataFrame,
    ],
    ids=["fortran", "byte_swapped", "misaligned", "int8", "masked", "mixed", "columns", "polars"],
)
def test_no_clean_copy_is_made_whole(mapped, convert):
    assert scratch("cdist", mapped[:5], convert(np.array(mapped))) <= ALLOWED


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "gower"])
def test_parameters_are_estimated_in_blocks(mapped, metric):
    assert scratch("cdist", mapped[:5, :16], mapped.reshape(-1, 16), metric) <= ALLOWED


def test_paired_distances(mapped):
    assert scratch("paired_distances", mapped, mapped[::-1], "cosine") <= ALLOWED


def test_threads_share_one_budget(mapped):
    used = scratch("cdist", mapped[:50], mapped, dtype=np.float64, n_jobs=8, working_memory=8)
    assert used <= memory_allowed(8)


def test_the_default_is_scikit_learns_setting(mapped):
    with sklearn.config_context(working_memory=1):
        used = scratch("cdist", mapped[:50], mapped, dtype=np.float64, working_memory=None)
    assert used <= ALLOWED


def test_a_broadcast_operand_is_not_copied(mapped):
    assert scratch("cdist", mapped[:2000, None], mapped[:100]) <= ALLOWED


def test_self_distances_hold_no_second_matrix():
    X = normal(3000, 20)
    assert scratch("pdist", X, None) <= ALLOWED
    assert scratch("pairwise_distances", X, None) <= ALLOWED


@pytest.mark.parametrize("duplicates", [False, True])
def test_neighbors_never_hold_the_matrix(duplicates):
    X = np.ones((6000, 16), np.float32) if duplicates else normal(20_000, 16, dtype=np.float32)
    assert scratch("kneighbors", X, None) <= ALLOWED


def test_a_radius_search_never_holds_the_matrix():
    X = normal(10_000, 3, dtype=np.float32)
    graph, peak = peak_memory(lambda: skdist.radius_neighbors(X, None, 0.2, working_memory=1))
    assert graph.nnz > len(X)
    assert peak <= ALLOWED + graph.data.nbytes + graph.indices.nbytes


def test_a_call_leaves_nothing_of_its_parameters_behind():
    X, w = normal(2, 50_000), np.ones(50_000)

    def calls():
        for _ in range(60):
            skdist.cdist(X, X, "cosine", w=w)

    assert peak_memory(calls)[1] <= ALLOWED


def test_chunks_are_released():
    X = normal(4000, 20)
    _, peak = peak_memory(
        lambda: [chunk.max() for chunk in skdist.pairwise_distances_chunked(X, working_memory=1)]
    )
    assert peak <= ALLOWED


def test_transform_streams_its_references(mapped):
    transformer = make_transformer(mode="knn", working_memory=1).fit(mapped)
    assert peak_memory(lambda: transformer.transform(mapped[:50]))[1] <= ALLOWED


@pytest.mark.parametrize("function", ["cdist", "pdist", "pairwise_distances"])
def test_out_may_be_a_memmap(function, tmp_path):
    X = normal(3000, 20)
    Y = X[:1500]
    (expected,) = outputs(function, X, Y)
    out = np.memmap(tmp_path / "out", np.float64, "w+", shape=expected.shape)
    (result,), peak = peak_memory(lambda: outputs(function, X, Y, out=out, working_memory=1))
    assert result is out
    assert peak <= ALLOWED
    assert_same_bits(np.fromfile(tmp_path / "out").reshape(out.shape), expected)
    (tmp_path / "out").unlink()


def test_any_positive_working_memory_works():
    XA, XB = normal(2, 20, 3000)
    for working_memory in (1e-300, np.float32(0.5), 10**12):
        assert_accurate(skdist.cdist(XA, XB, working_memory=working_memory)[:2], XA[:2], XB)


@pytest.mark.parametrize("function", ["cdist", "pdist", "pairwise_distances", "transformer"])
def test_a_matrix_too_large_for_the_machine(function):
    X = np.zeros((3_000_000, 1))
    with rejected(A_SIZE, "memmap", "pairwise_distances_chunked", "kneighbors", error=MemoryError):
        outputs(function, X, X)


def test_too_many_neighbors_for_the_machine():
    X = np.zeros((3_000_000, 1))
    with rejected(A_SIZE, error=MemoryError):
        skdist.kneighbors(X, X, 2_000_000)


def test_a_radius_graph_beyond_the_address_space_is_refused_from_an_estimate():
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
        import numpy as np
        import skdist
        from helpers import rejected

        with rejected("about", error=MemoryError):
            skdist.radius_neighbors(np.zeros((42_000, 1)), n_jobs=2)
    """
    run_python(code, timeout=120, OPENBLAS_NUM_THREADS="1")


def test_a_radius_graph_too_large_for_the_machine():
    # With its address space capped, a search that fills memory first fails here with
    # NumPy's message, and does not take the machine down.
    code = f"""
        import resource
        import numpy as np
        import skdist
        from helpers import rejected

        X = np.zeros((1_000_000, 1))
        skdist.radius_neighbors(X[:1500], n_jobs=2)
        with open("/proc/self/statm") as statm:
            cap = int(statm.read().split()[0]) * resource.getpagesize() + 2**31
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        with rejected({A_SIZE!r}, "radius", "kneighbors", error=MemoryError):
            skdist.radius_neighbors(X, n_jobs=2)
    """
    run_python(code, timeout=120)


@pytest.mark.parametrize("setting", [0, -1])
def test_no_working_memory_in_scikit_learns_setting_means_one_tile(setting):
    X, Y, labels = normal(40, 3), normal(40, 3, seed=1), np.arange(40) % 3
    tall = sparse.csr_array(X.clip(0))

    def results():
        model = skdist.NearestNeighbors().fit(Y[:30]).partial_fit(Y[30:])
        return [
            *(outputs(function, X, Y) for function in FUNCTIONS),
            skdist.cdist_backward(np.ones((40, 40)), X, Y),
            skdist.pdist_backward(np.ones(780), X),
            skdist.pairwise_reduce(X, Y),
            skdist.pairwise_histogram(X, bins=[0, 1, 2]),
            skdist.silhouette_samples(X, labels),
            skdist.minimum_spanning_tree(X).toarray(),
            skdist.pairwise.rbf_kernel(X, Y),
            skdist.pairwise.cosine_similarity(tall, dense_output=False).toarray(),
            model.kneighbors(X),
            model.radius_neighbors_graph(X, mode="distance").toarray(),
        ]

    expected = results()
    with sklearn.config_context(working_memory=setting):
        assert_same_bits(results(), expected)
        assert_same_bits(on_general_path(results), expected)
        assert {len(chunk) for chunk in skdist.pairwise_distances_chunked(X)} == {1}
        with rejected("working_memory must be a positive number"):
            skdist.cdist(X, Y, working_memory=setting)
