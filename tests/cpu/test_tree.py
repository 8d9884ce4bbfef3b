"""A search through a k-d tree finds what a look at every pair finds."""

import numpy as np
import pytest

import skdist
import structures
from costs import changed_costs
from helpers import assert_same_bits, check_neighbors, sorted_neighbors
from registry import for_each, plain_cases
from samples import GEOMETRIES, Case, awkward, normal
from skdist._backends.cpu.search import kd_tree
from skdist._utils.routes import RouteName
from skdist_kernels.cpu.search.tree_loop import FAN


def n_steps(tree_runs):
    return sum(steps for _, steps in tree_runs)


@pytest.fixture
def forced(tree_runs):
    with structures.forced(RouteName.KD_TREE):
        yield
    assert tree_runs


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_awkward_data(forced, geometry, dtype):
    X, Y = awkward(geometry, 40, 700, 3, dtype)
    check_neighbors(X, Y, [6, 1, 600])
    check_neighbors(Y, None, [6])


@for_each(
    [
        *plain_cases("sqeuclidean", "cityblock", "chebyshev", "cosine", "correlation"),
        *plain_cases("seuclidean", "mahalanobis", "hellinger", "haversine"),
        Case("minkowski", ("p",)),
        Case("chebyshev", ("w",)),
    ]
)
def test_every_metric_with_a_pruning_radius(forced, case):
    X, Y, params = case.operands(60, 900, 4)
    if "w" in params:
        params["w"] = np.array([1e-3, 1, 5, 0.1])
    Y[::30] = X[:30]
    check_neighbors(X, Y, [8], case.metric, **params)


@pytest.mark.parametrize("m", [2, FAN, FAN + 1, FAN**2, FAN**2 + 1, FAN**3 + 1])
@pytest.mark.parametrize("d", [1, 16])
def test_sizes_around_whole_nodes_with_many_ties(forced, m, d):
    X, Y = (np.round(normal(count, d, seed=count)) for count in (30, m))
    check_neighbors(X, Y, [2, min(m, 40)], n_jobs=3)


def test_distances_that_underflow_tie_however_far_apart_the_rows_are(forced):
    X, Y = normal(2, 300, 2, dtype=np.float32) * np.float32(1e-10)
    check_neighbors(X, Y, [3], "sqeuclidean", w=[1e-30, 1e-30])


def test_a_query_with_nan_and_zero_rows_under_cosine(forced):
    X, Y = abs(normal(40, 3)), -abs(normal(300, 3, seed=1))
    X[3] = Y[1] = Y[5] = 0
    check_neighbors(X, Y, [3], "cosine")
    with pytest.warns(RuntimeWarning, match="NaN"):
        check_neighbors(X, Y[6:], [3], "correlation")


def test_a_long_search_is_cut_into_steps(forced, tree_runs):
    # So many hits overflow the lists of a radius search, which then takes fewer queries at a time.
    with changed_costs(search={"tree_run_steps": 3000}):
        check_neighbors(normal(60, 2), normal(1500, 2, seed=1), [400], working_memory=0.5)
    assert len(tree_runs) > 20


@pytest.mark.parametrize("n_threads", [1, 3])
def test_the_order_splits_at_medians(n_threads):
    rows = np.round(normal(1001, 1), 1)
    with changed_costs(search={"tree_task_rows": 256}):
        ordered = rows[kd_tree.build_tree(rows, n_threads).order, 0]
    leaves = [np.sort(ordered[first : first + FAN]) for first in range(0, len(rows), FAN)]
    np.testing.assert_array_equal(np.concatenate(leaves), np.sort(rows[:, 0]))


def test_the_work_for_a_query_hardly_grows_with_the_references(tree_runs):
    X = normal(3000, 3)
    for m in (3000, 100_000):
        tree_runs.clear()
        skdist.kneighbors(X, normal(m, 3, seed=1), 5)
        assert 0 < n_steps(tree_runs) < 100 * len(X)


@pytest.mark.parametrize("n_distinct", [1, 7])
def test_copies_that_cannot_be_found_are_not_visited(tree_runs, n_distinct):
    Y = normal(n_distinct, 3)[np.random.default_rng(0).integers(n_distinct, size=3000)]
    found = skdist.kneighbors(Y)
    assert 0 < n_steps(tree_runs) < 30 * len(Y)
    assert_same_bits(found, [each[:, :5] for each in sorted_neighbors(Y, None)])


@pytest.mark.parametrize(("d", "options"), [(16, {}), (3, {"working_memory": 0.1})])
def test_no_tree_is_used_where_it_would_be_slow_or_too_large(tree_runs, d, options):
    skdist.kneighbors(normal(5000, d), None, 5, **options)
    assert not tree_runs
