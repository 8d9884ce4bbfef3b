"""Groups, ``max_distance`` and counts: their arguments, batches, tensors and the work they save."""

import dataclasses

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import skdist
import skdist.torch
import structures
from costs import changed_costs
from helpers import assert_same_bits, rejected
from samples import normal
from skdist import NearestNeighbors
from skdist._core.filters import Filter
from skdist._core.problem import BATCHED_PAIRWISE
from skdist._core.searches import KNearest
from skdist._ops.entry import compute, make_call
from skdist._utils.options import RawOptions
from skdist._utils.routes import RouteName, recorded_routes
from skdist_kernels.cpu.sinks.rules import Rule


def nearest_allowed(X, Y, is_allowed, k, max_distance=np.inf, **keywords):
    """Return the padded lists of a stable sort of the allowed part of the direct matrix."""
    matrix = skdist.cdist(X, Y, method="direct", **keywords)
    matrix[~(is_allowed & (matrix <= max_distance))] = np.inf
    padding = [(0, 0)] * (matrix.ndim - 1) + [(0, k)]
    matrix = np.pad(matrix, padding, constant_values=np.inf)
    indices = np.argsort(matrix, axis=-1, kind="stable")[..., :k]
    distances = np.take_along_axis(matrix, indices, axis=-1)
    return distances, np.where(distances < np.inf, indices, Y.shape[-2])


LABELS = {
    "list": lambda numbers: [f"tenant {number}" for number in numbers],
    "text": lambda numbers: np.char.add("t", numbers.astype(str)),
    "categorical": lambda numbers: pd.Series(numbers.astype(str), dtype="category"),
    "nullable": lambda numbers: pd.array(numbers, "Int64"),
    "tensor": torch.tensor,
    "huge": lambda numbers: numbers.astype(np.uint64) + np.uint64(2**63),
    "negative": lambda numbers: -numbers.astype(np.int8),
}


@pytest.mark.parametrize("among", ["same", "other"])
@pytest.mark.parametrize("kind", LABELS)
def test_labels_match_by_value(kind, among):
    X, Y = normal(70, 3), normal(90, 3, seed=1)
    of_x, of_y = np.arange(70) % 6, 4 - np.arange(90) % 5  # No reference is in group 5.
    labels = {"query_groups": LABELS[kind](of_x), "groups": LABELS[kind](of_y)}
    found = skdist.kneighbors(X, Y, 20, among=among, max_distance=np.inf, **labels)
    is_allowed = (of_x[:, None] == of_y) == (among == "same")
    assert_same_bits(found, nearest_allowed(X, Y, is_allowed, 20))


@pytest.mark.parametrize("wrap", [np.asarray, lambda rows: da.from_array(rows, (1, 7, -1))])
@pytest.mark.parametrize("among", ["same", "other"])
def test_each_item_of_a_batch_has_its_own_groups(among, wrap):
    X = normal(3, 12, 2)
    groups = np.random.default_rng(0).integers(3, size=(3, 12))
    found = skdist.kneighbors(wrap(X), None, 4, among=among, groups=groups, max_distance=1.5)
    is_allowed = ((groups[..., None] == groups[:, None]) == (among == "same")) & ~np.eye(
        12, dtype=bool
    )
    assert_same_bits(
        [np.asarray(each) for each in found], nearest_allowed(X, X, is_allowed, 4, 1.5)
    )


@pytest.mark.parametrize("wrap", [np.asarray, lambda rows: da.from_array(rows, (40, -1))])
@pytest.mark.parametrize("k", [100, 129, 300])
def test_lists_may_be_longer_than_the_references(k, wrap):
    X, Y = normal(4, 2), normal(99, 2, seed=1)
    found = skdist.kneighbors(X, wrap(Y), k, max_distance=2)
    assert_same_bits([np.asarray(each) for each in found], nearest_allowed(X, Y, True, k, 2))


def test_max_distance_keeps_an_exact_tie_and_no_more():
    Y = np.float32([[0.1], [0], [1e-45]])
    X = np.zeros((1, 1), np.float32)
    assert skdist.kneighbors(X, Y, 3, max_distance=np.float64(0.1))[1].tolist() == [[1, 2, 3]]
    assert skdist.kneighbors(X, Y, 3, max_distance=Y[0, 0])[1].tolist() == [[1, 2, 0]]
    assert skdist.kneighbors(X, Y, 3, max_distance=0)[1].tolist() == [[1, 3, 3]]


def test_packed_rows_in_groups():
    bits = np.packbits(normal(300, 70) > 0, axis=1)
    groups = np.arange(300) % 2
    how = {"metric": "jaccard", "n_bits": 70}
    expected = nearest_allowed(bits, bits, groups[:, None] == groups, 4, **how)
    for route in (RouteName.NARROWED, RouteName.FILTERING_TILE):
        with structures.forced(route):
            found = skdist.kneighbors(bits, bits, 4, among="same", groups=groups, **how)
        assert_same_bits(found, expected)


def test_a_graph_leaves_the_padding_out():
    model = NearestNeighbors().fit([[0], [1], [5]], groups=["a", "a", "b"])
    graph = model.kneighbors_graph(None, 2, "distance", among="same", max_distance=np.inf)
    assert (graph.nnz, graph.toarray().tolist()) == (2, [[0, 1, 0], [1, 0, 0], [0, 0, 0]])
    assert model.kneighbors(None, 2, False).tolist() == [[1, 2], [0, 2], [1, 0]]


ROWS = normal(6, 2)
PAIRS = [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"groups": PAIRS}, "groups has no effect without among"),
        ({"query_groups": PAIRS}, "query_groups has no effect without among"),
        ({"among": "same"}, "needs groups"),
        ({"among": "own", "groups": PAIRS}, "among must be"),
        ({"among": "same", "groups": PAIRS, "query_groups": PAIRS}, "serves for both"),
        ({"among": "same", "groups": PAIRS[1:]}, "groups must have one value for each of the 6"),
        ({"among": "same", "groups": [PAIRS, PAIRS]}, r"got shape \(2, 6\)"),
        ({"among": "same", "groups": 3}, "one label for each row"),
        ({"among": "same", "groups": [0, 0, None, 1, 2, 2]}, "missing label at position 2"),
        ({"among": "same", "groups": np.array([0, np.nan, 1, 1, 2, 2])}, "missing label"),
        ({"among": "same", "groups": pd.array([*"aabbc", None], "string")}, "missing label"),
        ({"among": "same", "groups": np.ma.masked_equal(PAIRS, 2)}, "missing label"),
        ({"among": "same", "groups": np.arange(6) / 2}, "only integers or only strings"),
        ({"among": "same", "groups": [0, "0", 1, 1, 2, 2]}, "got int and str"),
        ({"Y": -ROWS, "among": "same", "groups": PAIRS}, "needs query_groups"),
        ({"Y": -ROWS, "among": "same", "groups": PAIRS, "query_groups": [0]}, "6 queries"),
        ({"Y": -ROWS, "among": "same", "groups": PAIRS, "query_groups": [*"001122"]}, "for both"),
    ],
)
@pytest.mark.parametrize("name", ["kneighbors", "radius_neighbors", "count_neighbors"])
def test_bad_groups_get_an_error_that_names_the_cause(name, arguments, cause):
    with rejected(cause):
        getattr(skdist, name)(ROWS, **arguments)


def test_the_other_errors():
    with rejected("allowed only 1 references other than itself.*max_distance=np.inf"):
        skdist.kneighbors(ROWS, None, 2, among="same", groups=PAIRS)
    for bad in (-1, np.nan, "far"):
        with rejected("max_distance"):
            skdist.kneighbors(ROWS, max_distance=bad)
    with rejected("takes no max_distance"):
        skdist.radius_neighbors(ROWS, max_distance=1)

    plain = NearestNeighbors().fit(ROWS)
    grouped = NearestNeighbors().fit(ROWS, groups=PAIRS)
    for call, cause in [
        (lambda: plain.kneighbors(among="same"), "needs groups"),
        (lambda: plain.partial_fit(ROWS, groups=PAIRS), "have no groups"),
        (lambda: plain.fit(ROWS[1:], groups=PAIRS), "each of the 5 rows"),
        (lambda: grouped.partial_fit(ROWS), "need groups too"),
        (lambda: grouped.partial_fit(ROWS, groups=[*"aabbcc"]), "strings for both"),
        (lambda: grouped.kneighbors(ROWS, among="same"), "needs query_groups"),
        (lambda: grouped.kneighbors(ROWS, query_groups=PAIRS), "no effect without among"),
        (lambda: grouped.kneighbors(ROWS[:1], 3, among="same", query_groups=[0]), "only 2"),
        (lambda: grouped.kneighbors(ROWS[:1], 1, among="same", query_groups=[0, 1]), "1 queries"),
    ]:
        with rejected(cause):
            call()
        assert plain.n_samples_fit_ == grouped.n_samples_fit_ == 6


@pytest.mark.parametrize("is_alone", [False, True])
def test_hard_negatives_have_gradients_and_their_padding_has_none(is_alone):
    x, y = (torch.tensor(normal(9, 3, seed=seed), requires_grad=True) for seed in (0, 1))
    groups = torch.arange(9) % 2
    labels = {"groups": groups} if is_alone else {"groups": groups, "query_groups": groups}

    def found(x, y):
        y = None if is_alone else y
        distances, indices = skdist.torch.kneighbors(
            x, y, 5, among="other", max_distance=2.5, **labels
        )
        assert 0 < (indices == 9).sum() < indices.numel()
        return distances

    def finite(x, y):
        return found(x, y).nan_to_num(posinf=0)

    assert torch.autograd.gradcheck(finite, (x, y), check_forward_ad=True)
    [through_padding] = torch.autograd.grad(found(x, y).sum(), x)
    torch.testing.assert_close(through_padding, torch.autograd.grad(finite(x, y).sum(), x)[0])


def test_max_distance_compiles():
    x = torch.tensor(normal(9, 3))

    def search(x):
        return skdist.torch.kneighbors(x, None, 5, max_distance=2.0)

    torch.testing.assert_close(torch.compile(search, backend="eager", fullgraph=True)(x), search(x))


@pytest.mark.parametrize(
    ("rows", "n_groups", "n_queries", "route"),
    [
        (normal(6000, 40), 600, 1, RouteName.LISTED),
        (normal(6000, 40), 600, 500, RouteName.LISTED),
        (normal(20_000, 40), 10, 10_000, RouteName.NARROWED),
        (sparse.random(20_000, 500, 0.01, "csr", random_state=0), 4, 2000, RouteName.NARROWED),
    ],
    ids=["one query", "small groups", "large groups", "sparse"],
)
def test_a_search_in_groups_skips_the_other_rows(rows, n_groups, n_queries, route):
    groups = np.arange(rows.shape[0]) % n_groups
    model = NearestNeighbors().fit(rows, groups=groups)
    with recorded_routes() as taken:
        _, indices = model.kneighbors(
            rows[:n_queries], among="same", query_groups=groups[:n_queries]
        )
    assert route in taken
    assert (groups[indices] == groups[:n_queries, None]).all()


def test_a_tree_skips_a_region_that_is_masked(tree_runs):
    X, Y = normal(300, 3), normal(30_000, 3, seed=1)
    model = NearestNeighbors().fit(Y)
    tree_runs.clear()
    with changed_costs(search={"narrowing_factor": 0}):
        found = model.kneighbors(X, 3, mask=Y[:, 0] > 0)
    assert 0 < sum(steps for _, steps in tree_runs) < 200 * len(X)
    assert_same_bits(found, nearest_allowed(X, Y, Y[:, 0] > 0, 3))


def test_a_fitted_tree_gives_way_to_a_scan_for_queries_that_defeat_it(tree_runs):
    Y = normal(20_000, 3, dtype=np.float32)
    X = np.concatenate([Y[:30], normal(300, 3, dtype=np.float32) * np.float32(1e7)])
    model = NearestNeighbors(n_jobs=1).fit(Y)
    tree_runs.clear()
    assert_same_bits(model.kneighbors(X, 3), nearest_allowed(X, Y, True, 3))
    assert sum(steps for _, steps in tree_runs) < 10 * len(Y)
    radii = skdist.kneighbors(X, Y, 1)[0][:, 0]
    graph = model.radius_neighbors_graph(X, radii, "distance", sort_results=True)
    matrix = skdist.cdist(X, Y, method="direct")
    np.testing.assert_array_equal(np.diff(graph.indptr), (matrix <= radii[:, None]).sum(axis=1))


def test_a_fitted_tree_visits_few_copies_and_still_finds_them_all(tree_runs):
    Y = normal(5000, 3)
    Y[::3] = Y[0]
    model = NearestNeighbors().fit(Y)
    tree_runs.clear()
    assert_same_bits(model.kneighbors(), skdist.kneighbors(Y))
    assert sum(steps for _, steps in tree_runs) < 150 * len(Y)
    assert len(model.radius_neighbors(Y[:1], 0, return_distance=False)[0]) == 1667
    is_late = np.arange(5000) > 4000
    assert_same_bits(
        model.kneighbors(Y[:1], 3, mask=is_late), nearest_allowed(Y[:1], Y, is_late, 3)
    )
    assert_same_bits(model.kneighbors(Y[:1], 64), nearest_allowed(Y[:1], Y, True, 64))
    assert_same_bits(model.kneighbors(Y[:1], 65), nearest_allowed(Y[:1], Y, True, 65))


@pytest.mark.parametrize("group_size", [1, 2, 100])
def test_hard_negatives_among_wide_rows(group_size):
    X = normal(300, 12).round()
    groups = X[:, 0].argsort().argsort() // group_size
    with structures.forced(RouteName.SELF_SEARCH), recorded_routes() as taken:
        found = skdist.kneighbors(X, None, 6, among="other", groups=groups, max_distance=3)
    assert RouteName.SELF_SEARCH in taken
    assert_same_bits(found, nearest_allowed(X, X, groups[:, None] != groups, 6, 3))


@dataclasses.dataclass(frozen=True)
class Earlier(Rule):
    """A rule that the library does not have: a query finds only the rows from before its time."""

    def query_arrays(self, dtype):
        return {"query_times": np.dtype(np.int64)}

    def reference_arrays(self, dtype):
        return {"times": np.dtype(np.int64)}

    def allows(self, pair):
        return pair["times"] < pair["query_times"]


@dataclasses.dataclass(frozen=True, eq=False)
class FilterWithTimes(Filter):
    query_times: np.ndarray | None = None
    times: np.ndarray | None = None

    @property
    def rules(self):
        return (*super().rules, Earlier())


# The other routes need one input, or an estimator, which takes only the public filters.
_ROUTES_OF_TWO_INPUTS = [
    route.name for route in structures.SETTINGS if not route.name.startswith(("SELF", "SPLIT"))
]


@pytest.mark.parametrize("where", [*_ROUTES_OF_TWO_INPUTS, "dask", "cuda"])
def test_a_new_filter_is_one_rule_and_its_fields(where, emulated):
    X, Y = normal(30, 12).clip(0), normal(200, 12, seed=1).clip(0)
    times = np.random.default_rng(0).permutation(200)
    allowed = np.arange(200) % 5 > 0
    pair_filter = FilterWithTimes(allowed=allowed, query_times=np.arange(30), times=times)
    is_allowed = allowed & (times < np.arange(30)[:, None])
    expected = nearest_allowed(X, Y, is_allowed, 4)

    wrap = {
        "dask": lambda rows: da.from_array(rows, (70, -1)),
        "SPARSE": sparse.csr_array,
        "BATCHED_SEARCH": lambda rows: rows[None],
    }.get(where, np.asarray)
    route = RouteName.__members__.get(where, RouteName.EVERY_PAIR)
    options = RawOptions(device="cuda" if where == "cuda" else "cpu")
    call = make_call("euclidean", {}, options, BATCHED_PAIRWISE)
    with structures.forced(route), recorded_routes() as taken:
        found = compute(call, KNearest(4, pair_filter, np.inf), wrap(X), wrap(Y))
        distances, indices = (np.asarray(each).reshape(30, 4) for each in found)
    assert route in taken
    np.testing.assert_array_equal(indices, expected[1])
    np.testing.assert_allclose(distances, expected[0], rtol=1e-13)
