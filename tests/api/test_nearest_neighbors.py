"""A fitted search gives a stable sort of the direct matrix, whatever structure it keeps."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn import config_context, neighbors
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

import skdist
import structures
from costs import changed_costs
from helpers import assert_same_bits, rejected, sorted_neighbors
from registry import for_each, plain_cases
from samples import GEOMETRIES, awkward, normal
from skdist import NearestNeighbors, PairwiseDistanceTransformer
from skdist._backends.cpu.search import index, plan
from skdist._backends.cpu.search.kd_tree import TreeSegment
from skdist._utils.routes import RouteName, recorded_routes

STRUCTURES = ["KD_TREE", "CODES_8", "CODES_16", "PROJECTED_CODES"]


def segments_of(model):
    found = [each for each in model._prepared.derived.values() if isinstance(each, index.Index)]
    return [segment for each in found for segment in each.segments]


def low_rank(n, d, seed=0, dtype=np.float32):
    rows = normal(n, 5, seed=seed) @ normal(5, d, seed=99) + 0.01 * normal(n, d, seed=seed + 1)
    return rows.astype(dtype)


def check(model, X, Y, k=6, mask=None, **params):
    """Compare both searches with the matrix, for all the queries at once and for one alone."""
    metric = model.effective_metric_
    distances, indices = sorted_neighbors(X, Y, metric=metric, dtype=model._dtype, **params)
    if mask is not None:
        shape = len(distances), -1
        distances, indices = (each[mask[indices]].reshape(shape) for each in (distances, indices))
    assert_same_bits(model.kneighbors(X, k, mask=mask), [distances[:, :k], indices[:, :k]])
    assert_same_bits(model.kneighbors(X[-1:], k, mask=mask), [distances[-1:, :k], indices[-1:, :k]])
    radii = np.nan_to_num(distances[:, k - 1])
    graph = model.radius_neighbors_graph(X, radii, "distance", True, mask=mask)
    kept = distances <= radii[:, None]
    assert_same_bits([graph.data, graph.indices.astype(np.int64)], [distances[kept], indices[kept]])
    np.testing.assert_array_equal(np.diff(graph.indptr), kept.sum(axis=1))


@pytest.fixture(params=STRUCTURES)
def width(request):
    """Force a structure on any data, and give a width that suits it."""
    with changed_costs(**structures.SETTINGS[RouteName[request.param]]):
        yield 3 if request.param == "KD_TREE" else 21


@parametrize_with_checks([NearestNeighbors(), NearestNeighbors(metric="precomputed")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_awkward_data(width, geometry, dtype):
    X, Y = awkward(geometry, 14, 900, width, dtype)
    check(NearestNeighbors().fit(Y), X, Y)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock", "cosine"])
@pytest.mark.parametrize("seed", range(6))
def test_outliers_ties_masks_and_rows_from_elsewhere(width, metric, seed):
    rng = np.random.default_rng(seed)
    Y = [rng.standard_cauchy, rng.standard_normal][seed % 2]((1500, width))
    Y = [Y, Y.cumsum(axis=0), Y.round()][seed % 3]
    Y[900:] = Y[900:] * 10.0 ** rng.integers(-3, 4) + 50
    Y[::7], Y[0, 0] = Y[3], -9999
    X = Y[rng.integers(len(Y), size=16)] + rng.standard_normal((16, width)) * (seed > 1)
    X[:4] *= 1e5
    X, Y = ((each * [1, 1e-20, 1e12][seed // 2]).astype(np.float32) for each in (X, Y))
    model = NearestNeighbors(metric=metric).fit(Y[:900])
    for part in np.split(Y[900:], [300, 301, 340]):
        model.partial_fit(part)
    assert segments_of(model)[0].has_structure
    check(model, X, Y)
    check(model, X, Y, k=150, mask=rng.random(len(Y)) < 0.3)


@pytest.mark.parametrize("scale", [1, 1e-20, 1e15])
@pytest.mark.parametrize("shift", [0, 40])
def test_a_periodic_tree(scale, shift):
    X, Y = ((normal(n, 3, seed=n).round(1) * scale).astype(np.float32) for n in (40, 2000))
    box = np.array([1, 2.5, 0.7]) * scale
    with structures.forced(RouteName.KD_TREE):
        model = NearestNeighbors(metric="euclidean", metric_params={"boxsize": box}).fit(Y)
    assert isinstance(segments_of(model)[0], TreeSegment)
    check(model, X + np.float32(shift * scale), Y, boxsize=box)


@for_each(plain_cases("minkowski", "correlation", "seuclidean", "mahalanobis", "haversine"))
def test_metrics_with_parameters_and_steps(case):
    X, Y, params = case.operands(9, 1500, 20)
    model = NearestNeighbors(metric=case.metric, metric_params=params).fit(Y)
    check(model, X, Y, **model.effective_metric_params_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("stored", [np.float16, np.int8, np.uint8, torch.bfloat16])
def test_narrow_rows_are_searched_as_they_are_stored(stored, metric):
    X, Y = (abs(normal(n, 37, seed=n, dtype=np.float32)) * 25 for n in (9, 3000))
    given = torch.tensor(Y).to(stored) if stored is torch.bfloat16 else Y.astype(stored)
    model = NearestNeighbors(metric=metric).fit(given)
    assert model._references.nbytes == given.nbytes
    assert segments_of(model)[0].reads_stored_rows
    check(model, X, given.float().numpy() if stored is torch.bfloat16 else given)


def test_rows_with_few_strong_directions_are_projected_and_take_little_memory(code_scans):
    X, Y = low_rank(20, 96, seed=5), low_rank(30_000, 96)
    NearestNeighbors().fit(Y[:9000])
    tracemalloc.start()
    model = NearestNeighbors().fit(Y)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 1.25 * Y.nbytes
    assert segments_of(model)[0].quantizer.width <= 16
    code_scans.clear()
    model.kneighbors(X)
    assert 0 < sum(refined for *_, refined in code_scans) < 0.01 * len(X) * len(Y)
    check(model, X, Y)


@pytest.mark.parametrize(
    "make", [NearestNeighbors, lambda: PairwiseDistanceTransformer(mode="knn")]
)
@pytest.mark.parametrize("d", [3, 40])
def test_many_threads_query_a_loaded_model_at_once(make, d):
    X, Y = normal(300, d), normal(20_000, d, seed=1)
    model = pickle.loads(pickle.dumps(make().fit(Y)))
    assert not segments_of(model)
    ask = getattr(model, "transform", None) or (lambda X: model.kneighbors_graph(X, 6))
    with ThreadPoolExecutor(6) as pool:
        found = [graph.indices for graph in pool.map(ask, X[:, None])]
    np.testing.assert_array_equal(found, sorted_neighbors(X, Y)[1][:, :6])
    assert segments_of(model)
    assert len(pickle.dumps(model)) < Y.nbytes + 2000


def test_a_transformer_builds_nothing_for_one_transform():
    model = PairwiseDistanceTransformer(mode="knn").fit(normal(20_000, 40))
    model.transform(normal(500, 40, seed=1))
    assert not segments_of(model)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_appending_equals_one_fit(kind):
    X, Y = (normal(n, 300, seed=n).clip(2) - 2 for n in (8, 700))
    model = NearestNeighbors()
    for part in np.split(Y, [1, 2, 50, 51, 400]):
        model = model.partial_fit(kind(part))
        model.kneighbors(kind(X), 1)
    expected = NearestNeighbors().fit(kind(Y)).kneighbors(kind(X))
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_same_bits(each.kneighbors(kind(X)), expected)


def test_appending_keeps_what_was_learned_and_widens_what_is_stored():
    Y = normal(2400, 20) * 20
    Y[:2000] = Y[:2000].astype(np.int8)
    model = NearestNeighbors(metric="seuclidean").fit(Y[:2000].astype(np.int8))
    V = model.effective_metric_params_["V"].copy()
    check(model.partial_fit(Y[2000:]), Y[-9:], Y, V=V)


def test_appending_builds_each_row_into_few_segments(monkeypatch):
    built, build = [], plan.best_segment
    monkeypatch.setattr(plan, "best_segment", lambda *a: built.append(a[1]) or build(*a))
    model = NearestNeighbors()
    for part in np.split(normal(40_000, 3), 200):
        model.partial_fit(part)
    assert sum(span.stop - span.start for span in built) < 10 * 40_000
    assert len(segments_of(model)) <= 8


def test_a_failed_append_changes_nothing():
    model = NearestNeighbors().fit(normal(9, 2))
    for bad, cause in (([[1, np.nan]], "NaN"), ([[1, 2, 3]], "3 features")):
        with rejected(cause):
            model.partial_fit(bad)
    assert model.n_samples_fit_ == len(model.kneighbors()[1]) == 9


def test_the_fitted_rows_leave_themselves_out_under_a_mask():
    Y = np.zeros((5, 1))
    found = NearestNeighbors().fit(Y).kneighbors(None, 2, False, mask=np.arange(5) != 1)
    assert found.tolist() == [[2, 3], [0, 2], [0, 3], [0, 2], [0, 2]]


def test_errors_name_their_cause():
    model, X = NearestNeighbors().fit(normal(9, 2)), normal(3, 2)
    with rejected("the mask.* only 2 references"):
        model.kneighbors(X, mask=np.arange(9) < 2)
    with rejected("one bool for each of the 9"):
        model.radius_neighbors(X, mask=np.arange(9))
    with rejected(r"shape \(3,\)"):
        model.radius_neighbors(X, [1, 2])
    with rejected("NaN"):
        model.kneighbors(X * np.nan)
    with rejected("algorithm must be"):
        NearestNeighbors(algorithm="fast").fit(X)
    with pytest.raises(NotFittedError):
        NearestNeighbors().kneighbors(X)


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("include_self", [False, True, "auto"])
@pytest.mark.parametrize(("name", "size"), [("kneighbors_graph", 3), ("radius_neighbors_graph", 1)])
def test_the_graphs_are_scikit_learns(name, size, include_self, mode):
    X, given = normal(60, 3), {"mode": mode, "include_self": include_self, "p": 1}
    ours, theirs = (getattr(each, name)(X, size, **given) for each in (skdist, neighbors))
    assert (type(ours), ours.nnz) == (type(theirs), theirs.nnz)
    np.testing.assert_allclose(ours.toarray(), theirs.toarray(), rtol=1e-14)


def test_tensors_give_tensors():
    Y = normal(50, 4)
    found = NearestNeighbors().fit(torch.tensor(Y)).kneighbors(torch.tensor(Y[:3]))
    assert_same_bits([each.numpy() for each in found], skdist.kneighbors(Y[:3], Y))


@pytest.mark.parametrize("metric", ["euclidean", "seuclidean"])
@pytest.mark.parametrize(("m", "k"), [(30, 4), (300, 200)])
def test_kneighbors_takes_batches(metric, m, k):
    X, Y = normal(2, 1, 7, 3), normal(5, m, 3, seed=1)
    given = {"metric": metric, **({"V": [1, 2, 3]} if metric == "seuclidean" else {})}
    found, own = skdist.kneighbors(X, Y, k, **given), skdist.kneighbors(Y, None, k, **given)
    for a, b in np.ndindex(2, 5):
        assert_same_bits(
            [each[a, b] for each in found], skdist.kneighbors(X[a, 0], Y[b], k, **given)
        )
        assert_same_bits([each[b] for each in own], skdist.kneighbors(Y[b], None, k, **given))


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
def test_a_random_walk(metric):
    Y = normal(30_000, 32, dtype=np.float32).cumsum(axis=0)
    distances, indices = sorted_neighbors(Y[::300], Y, metric=metric)
    found = skdist.kneighbors(Y[::300], Y, metric=metric, working_memory=8)
    assert_same_bits(found, [distances[:, :5], indices[:, :5]])


def test_a_power_for_another_metric_is_warned_of():
    with pytest.warns(UserWarning, match="metric='minkowski'"):
        PairwiseDistanceTransformer(p=1).fit(normal(4, 2))


@pytest.mark.parametrize("metric", ["cosine", lambda a, b: abs(a - b).max()])
def test_a_mask_on_sparse_rows_and_under_a_function(metric):
    X, Y = (normal(n, 400, seed=n).clip(2) - 2 for n in (5, 90))
    kind = sparse.csr_array if metric == "cosine" else np.asarray
    found = (
        NearestNeighbors(metric=metric).fit(kind(Y)).kneighbors(kind(X), mask=np.arange(90) < 40)
    )
    assert_same_bits(found, skdist.kneighbors(kind(X), kind(Y[:40]), metric=metric))


def test_a_frame_of_one_embedding_column_counts_its_features():
    Y = normal(9, 4)
    model = NearestNeighbors().fit(pd.DataFrame({"embedding": list(Y)}))
    assert model.n_features_in_ == 4
    assert_same_bits(model.kneighbors(Y[:2]), skdist.kneighbors(Y[:2], Y))
    assert_same_bits(model.kneighbors(pd.DataFrame({"embedding": list(Y)})), model.kneighbors(Y))


@pytest.mark.parametrize("as_frame", [False, True])
def test_mahalanobis_takes_the_covariance_as_scikit_learn_does(as_frame):
    X, Y = (normal(n, 3, seed=n) @ normal(3, 3) for n in (9, 60))
    V = np.cov(normal(3, 8, seed=7))
    peer = neighbors.NearestNeighbors(metric="mahalanobis", metric_params={"V": V}).fit(Y)
    distances, indices = peer.kneighbors(X)
    if as_frame:
        X, Y = (pd.DataFrame(rows, columns=list("abc")) for rows in (X, Y))
        V = pd.DataFrame(V, list("abc"), list("abc")).loc[list("cab"), list("cab")]
    found = NearestNeighbors(metric="mahalanobis", metric_params={"V": V}).fit(Y).kneighbors(X)
    np.testing.assert_allclose(found[0], distances, rtol=1e-12)
    np.testing.assert_array_equal(found[1], indices)
    matrix = PairwiseDistanceTransformer("mahalanobis", metric_params={"V": V}).fit(Y).transform(X)
    np.testing.assert_allclose(np.sort(matrix)[:, :5], distances, rtol=1e-12)


def test_a_covariance_is_checked_unless_its_inverse_is_given():
    def fit(**params):
        return NearestNeighbors(metric="mahalanobis", metric_params=params).fit(normal(9, 2))

    for V, cause in ((np.ones((2, 2)), "pinv"), (np.eye(3), "shape"), (np.eye(2) * np.nan, "NaN")):
        with rejected("V must", cause):
            fit(V=V)
    assert_same_bits(fit(V=np.eye(3), VI=np.eye(2)).effective_metric_params_["VI"], np.eye(2))


def test_a_lone_query_takes_nothing_stale_from_the_last():
    """The fast path keeps what it has worked out for one query, and each call here differs."""
    Y, X = normal(700, 3, dtype=np.float32), normal(4, 3, seed=1)
    model = NearestNeighbors().fit(Y)
    mask = np.arange(len(Y)) % 2 == 0
    kept = []

    def ask(queries, k, allowed=slice(None), **keywords):
        with recorded_routes() as routes:
            found = model.kneighbors(queries, k, **keywords)
        assert RouteName.FAST_PATH in routes
        distances, places = skdist.kneighbors(np.float32(queries), Y[allowed], k)
        kept.append((found, [distances, np.arange(len(Y))[allowed][places]]))

    for _ in range(2):
        ask(np.float32(X[:1]), 3)
        ask(np.float32(X[1:2]), 3)
        ask(np.float32(X[2:]), 3)
        ask(X[2:3], 3)
        ask(np.int16(X[3:] * 3), 3)
        ask(X[:1], 200)
        ask(X[:1], 4)
        ask(X[:1], 4, mask, mask=mask)
    nearest = model.kneighbors(X[:1], 4)[1][0, 0]
    model.remove(nearest)
    ask(X[:1], 4, np.arange(len(Y)) != nearest)
    for found, expected in kept:  # No later call has written to an earlier result.
        assert_same_bits(list(found), expected)

    with rejected("features"):
        model.kneighbors(X[:1, :2], 3)
    with rejected("NaN"):
        model.kneighbors(X[:1] * np.nan, 3)
    model.set_params(n_jobs=1).kneighbors(X[:1], 3)
    with rejected("n_jobs"):
        model.set_params(n_jobs=True).kneighbors(X[:1], 3)


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda rows: rows[::-1, ::2]])
def test_the_rows_are_copied_whole_by_several_threads(layout):
    Y = layout(normal(500, 6))
    with changed_costs(inputs={"task_bytes": 1000, "max_serial_values": 0}):
        model = NearestNeighbors(n_jobs=3).fit(Y)
    assert_same_bits(model._references, Y)
    assert model._references.flags.c_contiguous
    assert not np.shares_memory(model._references, Y)


@pytest.mark.parametrize("n_bits", [64, 75])
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_threads_share_out_packed_bits_for_a_lone_query(metric, n_bits):
    truths = np.random.default_rng(0).random((601, n_bits)) < 0.5
    X, Y = np.split(np.packbits(truths, axis=1), [1])
    model = NearestNeighbors(metric=metric, metric_params={"n_bits": n_bits}, n_jobs=4).fit(Y)
    with changed_costs(search={"split_factor": 1e12}), recorded_routes() as routes:
        found = model.kneighbors(X, 40)
    assert RouteName.SPLIT_INDEX in routes
    assert_same_bits(
        found, [each[:, :40] for each in sorted_neighbors(*np.split(truths, [1]), metric)]
    )


def test_the_threads_of_a_lone_query_fit_the_budget():
    model = NearestNeighbors(metric="chebyshev", n_jobs=4).fit(normal(600, 20))

    def is_split():
        with changed_costs(search={"split_factor": 1e12}), recorded_routes() as routes:
            model.kneighbors(normal(1, 20))
        return RouteName.SPLIT_INDEX in routes

    assert is_split()
    with config_context(working_memory=1):
        assert not is_split()


def test_each_part_of_a_split_index_can_give_its_codes_up():
    X, Y = normal(2, 20, dtype=np.float32), normal(700, 20, dtype=np.float32, seed=1)
    sections = structures.SETTINGS[RouteName.SPLIT_INDEX]
    no_budget = {"loose_bound_factor": 0, "free_refined_pairs": 0, "give_up_factor": 0}
    with changed_costs(search=sections["search"] | no_budget):
        model = NearestNeighbors(n_jobs=3).fit(Y)
        with recorded_routes() as routes:
            found = model.kneighbors(X, 60)
    assert routes >= {RouteName.SPLIT_INDEX, RouteName.CODES_8, RouteName.EVERY_PAIR}
    assert_same_bits(found, [each[:, :60] for each in sorted_neighbors(X, Y)])
