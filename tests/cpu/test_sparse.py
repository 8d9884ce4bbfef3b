"""SciPy sparse input: every metric, function and format, at a cost that follows the entries."""

import pickle

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import skdist
from helpers import (
    FUNCTIONS,
    assert_graph,
    assert_same_bits,
    make_transformer,
    memory_allowed,
    outputs,
    peak_memory,
    rejected,
    run_python,
    scratch,
    sorted_neighbors,
)
from reference import assert_accurate
from registry import ALL_CASES, PLAIN_CASES, for_each, plain_cases
from samples import GEOMETRIES, Case, awkward, normal
from skdist._inputs.sparse import SparseOperand
from skdist_kernels.cpu.sparse.loop import SparseLoop

csr = sparse.csr_array
MILLION = 10**6
# One of each way to reduce: a sum, a maximum, words, prepared rows, and dense blocks.
ROUTES = plain_cases("cityblock", "chebyshev", "jaccard", "cosine", "correlation")
NEEDS_ZEROS = {"mahalanobis", "correlation", "haversine", "nan_euclidean", "gower"}
NEEDS_ZEROS |= {"spearman", "aitchison"}
"""The plain cases whose terms are not zero where both rows are."""


def thinned(case, n, m, d=160, dtype=np.float64):
    """Return mostly zero rows, among them duplicates, near duplicates, a subset and a full row."""
    XA, XB, params = case.operands(n, m, d, dtype)
    if case.metric == "haversine":
        XA[::3, 0] = XB[::2, 1] = 0
        return XA, XB, params
    if case.metric == "aitchison":  # It refuses a zero.
        return XA, XB, params
    rng = np.random.default_rng(1)
    for X in (XA, XB):
        dropped = rng.random(X.shape) > 0.06
        dropped[:, :2] = dropped[-1] = False
        X[:, 1] = 1
        X[dropped] = 0
    XB[:3] = XA[:3]
    XB[1, 1] = 0
    if XB.dtype.kind == "f":
        XB[2, 1] = 1 + 2.0**-15
    return XA, XB, params


def assert_sparse_is_accurate(XA, XB, metric, **params):
    assert_accurate(skdist.cdist(csr(XA), csr(XB), metric, **params), XA, XB, metric, **params)


def spread_out(X, width=MILLION):
    """Return the rows with their columns scattered, in order, over a much greater width."""
    rows = csr(X)
    places = np.sort(np.random.default_rng(0).choice(width, X.shape[1], replace=False))
    return csr((rows.data, places[rows.indices], rows.indptr), shape=(len(X), width))


def random_rows(n, d, per_row, seed=0):
    return sparse.random_array(
        (n, d), density=per_row / d, format="csr", random_state=np.random.default_rng(seed)
    )


@pytest.fixture
def never_dense(monkeypatch):
    """Fail if any block of a sparse operand is made dense."""
    monkeypatch.setattr(SparseOperand, "read", lambda *_: pytest.fail("A block was made dense."))


def is_sampled(case):
    """Each formula takes half a second to compile, so a parameter is tried once in each family."""
    families = {"euclidean", "chebyshev", "cosine", "canberra", "hamming", "jaccard", "yule"}
    return case in PLAIN_CASES or case.metric in families or "n_bits" in case.given


@for_each(list(filter(is_sampled, ALL_CASES)))
def test_every_metric_and_parameter_is_accurate(case):
    XA, XB, params = thinned(case, 19, 27)
    assert_sparse_is_accurate(XA, XB, case.metric, **params)


@for_each([*ROUTES, *plain_cases("minkowski", "jensenshannon", "kl_divergence")])
def test_float32_stays_float32(case):
    XA, XB, params = thinned(case, 19, 27, dtype=np.float32)
    result = skdist.cdist(csr(XA), csr(XB), case.metric, **params)
    assert result.dtype == np.float32
    assert_accurate(result, XA, XB, case.metric, **params)


MAY_HOLD_ZEROS = [case for case in PLAIN_CASES if case.metric != "aitchison"]


@for_each(MAY_HOLD_ZEROS)
def test_against_a_dense_operand(case):
    XA, XB, params = thinned(case, 19, 27)
    XA[-1, 2:] = XB[-1, 2:] = 0
    if case.metric not in NEEDS_ZEROS | {"seuclidean"}:  # Thin enough for the index.
        XA, XB = (np.pad(X, [(0, 0), (0, 1500)]) for X in (XA, XB))
    for operands in ((csr(XA), XB), (XA, csr(XB))):
        result = skdist.cdist(*operands, case.metric, **params)
        assert_accurate(result, XA, XB, case.metric, **params)


@for_each(MAY_HOLD_ZEROS)
def test_rows_of_zeros_and_values_that_are_not_finite_act_as_in_dense_rows(case):
    XA, XB, params = thinned(case, 9, 11)
    XA[3] = XB[4] = 0
    if case.metric != "haversine":
        XA[4, 1], XA[5, 7], XB[5, 1], XB[6, 9], XA[6, 1] = np.nan, np.nan, np.inf, np.inf, np.inf
    expected = skdist.cdist(XA, XB, case.metric, **params)
    assert_allclose(skdist.cdist(csr(XA), csr(XB), case.metric, **params), expected, 1e-12, 1e-13)


@for_each(PLAIN_CASES)
def test_self_distances(case):
    _, X, params = thinned(case, 9, 45)
    rows = csr(X)
    matrix = skdist.cdist(rows, rows.copy(), case.metric, **params)
    assert_accurate(matrix, X, X, case.metric, **params)
    assert_same_bits(skdist.pdist(rows, case.metric, **params), matrix[np.triu_indices(45, 1)])
    if case.metric not in ("kl_divergence", "mahalanobis"):
        # One row less, so that neither triangle is a copy of the other.
        full = skdist.cdist(rows, rows[:-1], case.metric, **params)[:-1]
        assert_same_bits(full, full.T)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "chebyshev", "cosine"])
def test_awkward_data_is_accurate(metric, geometry, dtype, never_dense):
    XA, XB = awkward(geometry, 14, 17, 12, dtype)
    XA[::2, 5] = XB[::3, 5] = XB[::4, 7] = 0
    result = skdist.cdist(spread_out(XA), spread_out(XB), metric)
    assert_accurate(result, XA, XB, metric)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine"])
def test_rounding_does_not_build_up_along_long_constant_rows(metric, dtype, never_dense):
    X = np.repeat(np.linspace(0.7, 1.9, 24)[:, None], 10_000, axis=1).astype(dtype)
    X[::2, :900] = 0
    assert_accurate(skdist.pdist(spread_out(X), metric), X, None, metric)


def test_integers_are_exact(never_dense):
    # The squares are rounded, and cancel too little for accuracy alone to call for a merge.
    x, y = 2**27 + 1, 2**27 + 5 * 2**23 + 3
    XA, XB = spread_out(np.array([[x, 0], [3, 1]])), spread_out(np.array([[y, 1], [10, 0]]))
    assert skdist.cdist(XA, XB, "sqeuclidean").diagonal().tolist() == [(x - y) ** 2 + 1, 50]
    assert skdist.cdist(XA[1:].astype(np.uint8), XB[1:].astype(np.uint8), "cityblock") == 8


def test_hamming_tells_large_integers_apart(never_dense):
    X = spread_out(np.array([[2**60, 0, -1], [2**60 + 1, 0, -1], [0, 5, -1]]))
    assert_allclose(skdist.pdist(X, "hamming") * MILLION, [1, 2, 2])


def test_a_zero_row_under_cosine_follows_each_convention(never_dense):
    X = spread_out(np.array([[0.0, 0], [0, 0], [3, 4]]))
    assert np.isnan(skdist.pdist(X, "cosine")).all()
    assert_array_equal(
        skdist.pairwise_distances(X, X.copy(), "cosine"), [[0, 0, 1], [0, 0, 1], [1, 1, 0]]
    )


@pytest.mark.parametrize("function", FUNCTIONS)
@for_each(ROUTES)
def test_every_function_agrees_with_dense_input(case, function):
    XA, XB, _ = thinned(case, 21, 21)
    # Counts tie, and the two routes need not round a tie of floats alike.
    XA, XB = (np.rint(4 * X) if case.metric != "cosine" else X for X in (XA, XB))
    actual = outputs(function, csr(XA), csr(XB), case.metric)
    for got, expected in zip(actual, outputs(function, XA, XB, case.metric), strict=True):
        assert type(got) is np.ndarray
        assert_allclose(got, expected, rtol=1e-13, atol=1e-15)


@for_each(ROUTES)
@pytest.mark.parametrize("working_memory", [None, 0.2])
def test_neighbours_are_those_of_the_matrix(case, working_memory):
    X = random_rows(330, 500, 25)
    X.data = np.ceil(3 * X.data)
    Y = sparse.vstack([X[:40], X[20:]], format="csr")
    options = {"metric": case.metric, "working_memory": working_memory}
    for operands in ((X, Y), (Y, None)):
        distances, indices = sorted_neighbors(*operands, case.metric)
        found = skdist.kneighbors(*operands, 7, **options)
        assert_same_bits(found, (distances[:, :7], indices[:, :7]))
        radius = np.median(distances[:, 9])
        graph = skdist.radius_neighbors(*operands, radius, **options)
        assert_graph(graph, distances, indices, distances <= radius, Y.shape[0])


@for_each(ROUTES)
def test_bits_do_not_depend_on_threads_memory_or_chunks(case):
    X = sparse.vstack([random_rows(380, 700, 30), random_rows(20, 700, 600)], format="csr")
    Y = sparse.vstack([X[::7], random_rows(300, 700, 30, seed=1)], format="csr")
    for function in ("pdist", "pairwise_distances", "paired_distances"):
        first = X[: Y.shape[0]] if function == "paired_distances" else X
        expected = outputs(function, first, Y, case.metric, n_jobs=1)
        for options in ({"n_jobs": 3}, {"working_memory": 0.05}):
            assert_same_bits(outputs(function, first, Y, case.metric, **options), expected)
    chunks = outputs("pairwise_distances_chunked", X, None, case.metric, working_memory=0.2)
    assert_same_bits(chunks[0], skdist.pairwise_distances(X, metric=case.metric))


def test_more_references_than_one_index_holds():
    X = random_rows(4300, 400, 3)
    X.data = np.ceil(9 * X.data)
    dense = X.toarray()
    assert_same_bits(skdist.pdist(X, "cityblock"), skdist.pdist(dense, "cityblock"))
    for function in ("cdist", "kneighbors"):
        expected = outputs(function, dense[:50], dense, "cityblock")
        assert_same_bits(outputs(function, X[:50], X, "cityblock"), expected)


def untidy(X):
    """Return CSR with each entry in two halves, falling indices and explicit zeros."""
    stored = [np.flatnonzero(row)[::-1] for row in X]
    indices = [np.r_[each, each, 5, 5, 0] for each in stored]
    data = [np.r_[row[each] / 2, row[each] / 2, 0, 0, 0] for row, each in zip(X, stored)]
    starts = np.cumsum([0, *map(len, data)])
    return sparse.csr_matrix((np.concatenate(data), np.concatenate(indices), starts), X.shape)


def with_int64_indices(X):
    rows = csr(X)
    rows.indices, rows.indptr = rows.indices.astype(np.int64), rows.indptr.astype(np.int64)
    return rows


def read_only(X):
    rows = untidy(X)
    for part in (rows.data, rows.indices, rows.indptr):
        part.flags.writeable = False
    return rows


def strided(X):
    rows = csr(X)
    rows.data, rows.indices = (part.repeat(2)[::2] for part in (rows.data, rows.indices))
    return rows


FORMS = {
    **{
        f"{name}_{kind}": getattr(sparse, f"{name}_{kind}")
        for name in ("csr", "csc", "coo", "bsr", "dia", "dok", "lil")
        for kind in ("array", "matrix")
    },
    "untidy": untidy,
    "untidy_csc": lambda X: untidy(X).tocsc(),
    "untidy_coo": lambda X: untidy(X).tocoo(),
    "longdouble": lambda X: csr(X.astype(np.longdouble)),
    **{form.__name__: form for form in (with_int64_indices, read_only, strided)},
}


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits_and_is_left_untouched(form):
    XA, XB, _ = thinned(Case("cityblock"), 12, 14)
    operands = FORMS[form](XA), FORMS[form](XB)
    before = pickle.dumps(operands)
    for case in ROUTES:
        for function in ("cdist", "transformer"):
            expected = outputs(function, csr(XA), csr(XB), case.metric)
            assert_same_bits(outputs(function, *operands, case.metric), expected)
    assert pickle.dumps(operands) == before


def test_values_are_checked_after_duplicates_are_added():
    X = csr(([-1.0, 3, 2], [0, 0, 1], [0, 3]), shape=(1, 2))
    assert skdist.cdist(X, [[1, 1]], "hellinger") == 0
    with rejected("Negative", "XA"):
        skdist.cdist(-X, X, "hellinger")


def test_flags_that_scipy_cached_before_an_edit_are_not_believed():
    X = spread_out(np.array([[1.0, 2], [0, 0]]))
    assert X.has_canonical_format
    X.indices[1] = X.indices[0]
    assert skdist.pdist(X) == 3


@for_each([case for case in PLAIN_CASES if case.metric not in NEEDS_ZEROS])
def test_a_million_columns_are_never_made_dense(case, never_dense):
    XA, XB, params = thinned(case, 19, 27)
    wide = spread_out(XA), spread_out(XB)
    wide_params = dict(params)
    if "V" in params:
        params["V"], wide_params["V"] = np.full(160, 4.0), np.full(MILLION, 4.0)
    result = skdist.cdist(*wide, case.metric, **wide_params)
    if case.metric in ("hamming", "rogerstanimoto", "russellrao", "yule"):  # These count zeros.
        XA, XB, result = wide[0][:1].toarray(), wide[1][:4].toarray(), result[:1, :4]
    assert_accurate(result, XA, XB, case.metric, **params)


def test_columns_beyond_32_bits(never_dense):
    XA, XB, _ = thinned(Case("cityblock"), 19, 27)
    result = skdist.cdist(spread_out(XA, 2**62), spread_out(XB, 2**62), "cityblock")
    assert_accurate(result, XA, XB, "cityblock")


def test_a_million_columns_in_dense_blocks():
    X = spread_out(normal(40, 30))
    result, peak = peak_memory(lambda: skdist.cdist(X[:2], X, "correlation", working_memory=256))
    assert peak < memory_allowed(256) < 40 * MILLION * 8
    expected = 1 - np.corrcoef(X[[1, 39]].toarray())[0, 1]
    assert result[1, 39] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("function", ["pairwise_distances", "kneighbors"])
@pytest.mark.parametrize("form", ["tidy", "unsorted", "few_long_rows"])
def test_working_memory_bounds_scratch(form, function):
    Y = random_rows(3000, 50_000, 400)
    if form == "few_long_rows":
        Y = sparse.vstack([random_rows(60, 50_000, 20_000), csr(Y.shape)], format="csr")
    if form == "unsorted":
        Y = csr((Y.data, 49_999 - Y.indices, Y.indptr), shape=Y.shape)
    X = random_rows(20, 50_000, 50)
    for operands in ((X, Y), (Y, X)):
        used = scratch(function, *operands, "cosine", working_memory=2)
        assert used < memory_allowed(2) < 16 * Y.nnz + 2**20


@pytest.mark.parametrize("metric", ["cityblock", "chebyshev", "kl_divergence"])
def test_ordinary_pairs_need_no_merge(metric, monkeypatch):
    X = random_rows(500, 100_000, 400)
    X.data[:] = 1
    # As with the commonest words of a text, each row's largest entries are in shared columns.
    X = sparse.hstack([csr(np.full((500, 5), 9.0) + np.arange(5)), X], format="csr")
    merges, call = [], SparseLoop.__call__
    monkeypatch.setattr(SparseLoop, "__call__", lambda *given: merges.append(call(*given)))
    skdist.cdist(X[:250], X[250:], metric)
    assert set(merges) == {0}
    skdist.cdist(X[[0] * 20], X[[0] * 30], metric)
    assert sum(merges) == 600


@pytest.mark.parametrize("n_values", [1, 3, 30, 1000])
def test_the_largest_term_is_found_behind_any_number_of_shared_ones(n_values, never_dense):
    rng = np.random.default_rng(0)
    X = 2 * n_values + np.sort(rng.integers(n_values, size=40))[::-1] * np.ones((120, 1))
    for row in X:
        row[rng.integers(40) :] *= rng.random() < 0.5
        row[rng.integers(40)] = 0
    result = skdist.cdist(spread_out(X), spread_out(X), "chebyshev")
    assert_same_bits(result, abs(X[:, None] - X).max(axis=2))


OWN_METRICS = {
    "sum": (lambda x, y, scale: scale * np.log1p(abs(x - 2 * y)), "sum"),
    "signed_maximum": (lambda x, y, scale: scale * (x - y), "max"),
    "one_sided": (lambda x, y, scale: scale * abs(x), "sum"),
}


@pytest.mark.parametrize("name", OWN_METRICS)
def test_a_users_metric_that_vanishes_at_zero_is_never_made_dense(name, never_dense):
    term, reduce = OWN_METRICS[name]
    XA, XB, _ = thinned(Case("cityblock"), 19, 27)
    XA[-1], XB[-1] = -abs(XA[-1]), abs(XB[-1])
    scale = np.linspace(1, 2, 160)
    result = skdist.cdist(csr(XA), csr(XB), skdist.Metric(term, reduce=reduce), scale=scale)
    terms = np.broadcast_to(term(XA[:, None], XB, scale), (19, 27, 160))
    assert_allclose(result, getattr(terms, reduce)(axis=2), rtol=1e-13)


def test_whether_a_term_vanishes_depends_on_its_parameters():
    XA, XB, _ = thinned(Case("cityblock"), 19, 27)
    metric = skdist.Metric(lambda x, y, shift: abs(x - y + shift))
    for shift in (np.zeros(160), np.eye(160)[77]):
        expected = abs(XA[:, None] - XB + shift).sum(axis=2)
        assert_allclose(skdist.cdist(csr(XA), csr(XB), metric, shift=shift), expected, rtol=1e-13)


def test_functions_of_two_rows_get_the_rows_of_their_convention():
    XA, XB, _ = thinned(Case("cityblock"), 5, 6)
    expected, seen = skdist.cdist(XA, XB, "cityblock"), set()

    def manhattan(x, y):
        seen.add((sparse.issparse(x), x.shape))
        return abs(x - y).sum()

    assert_allclose(skdist.cdist(untidy(XA), csr(XB), manhattan), expected)
    assert seen == {(False, (160,))}
    seen.clear()
    assert_allclose(skdist.pairwise_distances(untidy(XA), csr(XB), manhattan), expected)
    assert seen == {(True, (1, 160))}
    compiled = numba.njit(lambda x, y: np.abs(x - y).sum())
    assert_allclose(skdist.pairwise_distances(untidy(XA), XB, compiled), expected)


def test_a_function_gets_matrices_from_a_matrix():
    X = sparse.csc_matrix([[1.0, 2], [3, 0]])
    product = skdist.pairwise_distances(X, metric=lambda x, y: (x * y.T)[0, 0])
    assert_array_equal(product, [[5, 3], [3, 9]])


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "gower"])
def test_parameters_are_learned_from_sparse_rows(metric):
    X = normal(60, 4) * (normal(60, 4, seed=1) > 0)
    assert_accurate(skdist.pdist(sparse.coo_array(X), metric), X, None, metric)


@pytest.mark.parametrize("mode", ["distance", "knn", "radius", "kernel"])
def test_the_transformer_keeps_its_own_sparse_copy(mode):
    XA, XB, _ = thinned(Case("cityblock"), 12, 30)
    XA, XB = np.rint(4 * XA), np.rint(4 * XB)
    rows = csr(XB)
    transformer = make_transformer("cityblock", mode, radius=60).fit(rows)
    rows.data[:] = 9
    stored = pickle.dumps(transformer)
    assert len(stored) < XB.nbytes / 2
    expected = make_transformer("cityblock", mode, radius=60).fit(XB).transform(XA)
    result = pickle.loads(stored).transform(sparse.coo_matrix(XA))
    assert_array_equal(csr(result).toarray(), csr(expected).toarray())


def test_against_a_batch():
    XA, XB, _ = thinned(Case("cityblock"), 12, 14)
    result = skdist.cdist(XA.reshape(3, 4, -1), csr(XB))
    assert_accurate(result.reshape(12, 14), XA, XB)


def test_empty_input():
    X = random_rows(4, 500, 3)
    assert skdist.cdist(X[:0], X).shape == (0, 4)
    assert skdist.cdist(X, X[:0]).shape == (4, 0)
    assert_array_equal(skdist.pdist(X[:, :0]), np.zeros(6))
    assert_array_equal(skdist.pdist(csr((4, 500))), np.zeros(6))
    with rejected("empty"):
        skdist.pairwise_distances(X[:0])


def test_precomputed_distances_may_be_sparse_except_in_a_search():
    graph = csr([[0.0, 2], [2, 0]])
    assert_array_equal(skdist.pairwise_distances(graph, metric="precomputed"), graph.toarray())
    for search in (skdist.kneighbors, skdist.radius_neighbors):
        with rejected("sparse", "absent"):
            search(graph, None, 1, metric="precomputed")


def test_bad_input_names_its_cause():
    X = csr([[1.0, 0, 2], [0, 3, 0]])
    with rejected("complex", "XB"):
        skdist.cdist(X, X * 1j)
    with rejected("2D", "reshape"):
        skdist.pdist(sparse.coo_array([1.0, 2]))
    with rejected("sparse", "2D"):
        skdist.pdist(sparse.coo_array(np.ones((2, 2, 2))))
    with rejected("3 features", "has 2"):
        skdist.cdist(X, X[:, :2])
    for value, cause in ((np.nan, "NaN"), (np.inf, "infinity")):
        with rejected(cause):
            skdist.pairwise_distances(X * value)
    X.indices[0] = 3
    with rejected("X is not a valid sparse matrix", "indices"):
        skdist.pdist(X)
    X = csr((2, 3))
    X.indptr[1] = 5
    with rejected("X is not a valid sparse matrix", "indptr"):
        skdist.pdist(X)


def test_importing_skdist_imports_no_container_library():
    code = "import sys, skdist; print({'scipy.sparse', 'pandas', 'polars'} & set(sys.modules))"
    assert run_python(code) == "set()"
