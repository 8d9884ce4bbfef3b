"""``minimum_spanning_tree`` gives the tree that Kruskal's algorithm finds in the matrix."""

import _thread
import itertools
import signal

import dask.array
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse

import skdist
from costs import changed_costs
from gpus import put
from helpers import memory_allowed, peak_memory, rejected
from samples import normal
from skdist import minimum_spanning_tree
from skdist._backends.spanning import SpanningSearch
from skdist._inputs import picking
from skdist._inputs.sparse import SparseOperand
from spanning import assert_tree, check_tree, clusters, copies, kruskal, lattice

each_shape = pytest.mark.parametrize("make", [normal, clusters, lattice, copies])
OPTIONS = {"n_jobs": 1}, {"n_jobs": 3, "working_memory": 0.01}


@pytest.fixture(autouse=True)
def _small_picks():
    """Under a small working_memory, even these few rows are then searched in several parts."""
    with changed_costs(inputs={"min_picked_bytes": 2**11}):
        yield


@pytest.fixture
def searched(monkeypatch):
    """The number of rows in each search for another component."""
    counts, search = [], SpanningSearch.outside

    def recorded(self, floors, rows, groups):
        counts.append(len(rows))
        return search(self, floors, rows, groups)

    monkeypatch.setattr(SpanningSearch, "outside", recorded)
    return counts


def tree_steps(tree_runs, is_outside):
    """The steps of each search of a k-d tree for another component, or else for the nearest."""
    return [steps for sink, steps in tree_runs if sink.skips_own_group == is_outside]


@pytest.mark.parametrize("seed", range(8))
def test_a_tie_among_a_few_equal_rows_goes_to_the_lower_pair(seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        check_tree(rng.integers(5, size=(40, 3)).astype(float), min_samples=(4, 9))


@each_shape
@pytest.mark.parametrize("d", [1, 2, 20])
def test_few_rows(make, d):
    for seed, n in enumerate([4, 7, 60, 150]):
        check_tree(make(n, d, seed=seed), min_samples=(1, 2, 4, n), options=OPTIONS)


@each_shape
def test_through_the_k_d_tree(make, tree_runs):
    check_tree(make(1100, 2), options=[{"n_jobs": 1}, {"n_jobs": 3}])
    assert tree_steps(tree_runs, is_outside=False)
    assert tree_steps(tree_runs, is_outside=True)


@pytest.mark.parametrize("make", [clusters, lattice])
def test_through_the_prefilter(make, code_scans):
    check_tree(make(1100, 24), min_samples=(1, 4))
    assert code_scans  # The first pass keeps too many of so few rows to use it.


def test_one_row_and_two():
    assert_tree(minimum_spanning_tree([[1.0]]), ([], [], np.empty(0)))
    assert_tree(minimum_spanning_tree([[1.0], [1.0]], min_samples=2), ([0], [1], np.zeros(1)))


def test_a_tie_goes_to_the_lower_pair():
    square = [[0, 0], [1, 1], [0, 1], [1, 0]]
    assert_tree(minimum_spanning_tree(square), ([0, 0, 1], [2, 3, 2], np.ones(3)))


def test_the_row_itself_counts_among_min_samples():
    tree = minimum_spanning_tree([[0], [1], [3], [7]], min_samples=3)
    assert_tree(tree, ([0, 0, 1], [1, 2, 3], np.array([3.0, 3, 6])))


@pytest.mark.parametrize("metric", ["mahalanobis", "neg_inner_product"])
def test_estimated_parameters_and_negative_distances(metric, searched):
    check_tree(clusters(150, 4) + 100 * (metric == "mahalanobis"), metric, options=OPTIONS)
    assert searched


def test_float32_and_a_tensor():
    X = lattice(150, 3).astype(np.float32)
    check_tree(X)
    expected = kruskal(skdist.pairwise_distances(X, method="direct"))
    assert_tree(minimum_spanning_tree(torch.tensor(X, requires_grad=True)), expected)


def test_packed_bits(searched):
    bits = (clusters(150, 45) > 0) ^ (normal(150, 45) > 2)
    check_tree(np.packbits(bits, axis=1), "hamming", options=OPTIONS, n_bits=45)
    assert searched


def test_sparse_rows(searched):
    X = lattice(150, 300)
    X = sparse.csr_array(np.where(abs(X) > 70, X, 0)[np.r_[:150, :40]])
    check_tree(X, options=OPTIONS)
    assert searched


def test_picked_sparse_rows_keep_the_route_of_all_the_rows():
    X = SparseOperand(sparse.csr_array(np.tri(5)), "X")
    assert picking.picked(X, np.array([0])).mean_entries == X.mean_entries == 3


def test_a_mixed_frame_under_gower(searched):
    X = lattice(150, 3)
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": np.where(X[:, 2] > 0, "up", "down")})
    frame.loc[::9, "b"] = np.nan
    check_tree(frame, "gower", options=OPTIONS)
    assert searched


def test_a_row_at_distance_zero_need_not_be_a_copy():
    # The second row is at 0 from the first, and the shortest way to the far cluster starts at it.
    X = np.ones((34, 2))
    X[:, 0], X[0, 1] = np.r_[0, -np.arange(13), 5000 + np.arange(20)], np.nan
    check_tree(X, "gower", min_samples=(1,))


def test_a_frame_of_numbers_and_a_file(tmp_path):
    X = lattice(150, 2)
    check_tree(pd.DataFrame({"a": X[:, 0], "b": pd.array(X[:, 1], "Int64")}), options=OPTIONS)
    unloaded = changed_costs(inputs={"max_loaded_values": 0})
    with unloaded, h5py.File(tmp_path / "rows.h5", "w") as file:
        check_tree(file.create_dataset("X", data=X), options=OPTIONS)


def test_a_precomputed_matrix():
    check_tree(skdist.pairwise_distances(lattice(150, 2)), "precomputed", options=OPTIONS)


def test_a_matrix_that_is_symmetric_only_up_to_rounding():
    matrix = skdist.pairwise_distances(lattice(150, 2))
    tree = minimum_spanning_tree(matrix * (1 + 1e-15 * normal(150, 150)), metric="precomputed")
    assert sparse.csgraph.connected_components(tree)[0] == 1
    assert_allclose(np.sort(tree.data), np.sort(kruskal(matrix)[2]), 1e-13)


def test_a_function_of_strings_that_may_be_infinite(searched):
    def gap(a, b):
        return abs(len(a) - len(b)) if a[0] == b[0] else np.inf

    check_tree([letter * size for size in range(1, 14) for letter in "abc"], gap)
    assert searched


def test_on_a_gpu(gpu, searched):
    X = lattice(70, 2).astype(np.float32)[np.r_[:70, :70]]
    expected = kruskal(skdist.pairwise_distances(X, method="direct", device="cuda"), 3)
    assert_tree(minimum_spanning_tree(X, min_samples=3, device="cuda"), expected)
    assert_tree(minimum_spanning_tree(put(gpu, X), min_samples=3, working_memory=0.2), expected)
    assert searched


def test_copies_are_searched_once(searched):
    minimum_spanning_tree(copies(1000, 20))
    assert 0 < max(searched) < 20


def test_a_search_skips_its_own_cluster_and_the_copies_in_others(tree_runs):
    X = clusters(20_000, 2)
    X[::5] = X[0]
    minimum_spanning_tree(X)
    for is_outside in (False, True):
        assert 0 < sum(tree_steps(tree_runs, is_outside)) < 100 * len(X)


def test_memory_is_proportional_to_the_rows():
    X = clusters(3000, 24)
    _, peak = peak_memory(lambda: minimum_spanning_tree(X, min_samples=5, working_memory=2))
    assert peak < memory_allowed(2) < 3000**2 * 8 / 3


def test_progress_changes_nothing(capsys):
    check_tree(clusters(60, 2), min_samples=(1,), options=[{"progress": True}])
    assert "59.0/59.0" in capsys.readouterr().err.rsplit("\r", 1)[-1]


def test_an_interrupt_stops_a_search_for_other_components(searched, request):
    # A shell starts its background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    calls = itertools.count()

    def gap(x, y):
        if searched and next(calls) == 0:
            _thread.interrupt_main()
        return abs(x[0] - y[0])

    with pytest.raises(KeyboardInterrupt):
        minimum_spanning_tree(clusters(60, 1), metric=gap)
    assert next(calls) < 60


@pytest.mark.parametrize("min_samples", [0, -1, 2.5, True, "3", None, 6])
def test_a_bad_min_samples(min_samples):
    with rejected("min_samples"):
        minimum_spanning_tree(normal(5, 2), min_samples=min_samples)


def test_an_asymmetric_metric():
    X = abs(normal(20, 3))
    with rejected("symmetric", "kl_divergence", "jensenshannon"):
        minimum_spanning_tree(X, metric="kl_divergence")
    with rejected("symmetric", "from row 0 to row 1"):
        minimum_spanning_tree(X, metric=lambda x, y: abs(x[0] - 2 * y[0]))


def test_an_asymmetric_edge_outside_the_sample():
    matrix = skdist.pairwise_distances(normal(200, 2))
    matrix[101, 103] = 0
    with rejected("symmetric", "from row 101 to row 103"):
        minimum_spanning_tree(matrix, metric="precomputed")


def test_dask_and_a_sparse_graph_are_refused():
    with rejected("minimum_spanning_tree", "Dask"):
        minimum_spanning_tree(dask.array.ones((4, 2)))
    with rejected("sparse", "dense matrix"):
        minimum_spanning_tree(sparse.eye_array(4), metric="precomputed")


def test_nan_is_no_edge():
    X = np.full((21, 2), np.nan)
    X[:10, 0], X[10:20, 1], X[20] = range(10), range(10), 4.5
    with pytest.warns(RuntimeWarning, match="NaN"):
        check_tree(X, "gower")
    with rejected("NaN", "only NaN joins", r"\[0, 1, 2, 3, 4\]", "missing"):
        minimum_spanning_tree(X[:20], metric="gower")
    with rejected("NaN", r"\[0, 1, 2, 3, 4\]", "fewer than 12"):
        minimum_spanning_tree(X, metric="gower", min_samples=12)
    with rejected("NaN"):
        minimum_spanning_tree(X)
