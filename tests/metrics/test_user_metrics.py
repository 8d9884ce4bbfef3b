"""A user's own metric: a traced ``Metric``, a compiled function, or plain Python."""

import pickle

import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import distance

import skdist
from helpers import FUNCTIONS, assert_same_bits, make_transformer, outputs, rejected
from reference import TOLERANCE
from samples import NARROW_TILES, PAIRS, THREADS, normal

# name: (term, reduce, finish)
FORMULAS = {
    "logarithm": (lambda x, y: np.log1p(abs(x - y)), "sum", np.sqrt),
    "lopsided": (lambda x, y: np.where(x > y, 2 * (x - y), np.square(y - x)), "sum", None),
    "negative_maximum": (lambda x, y: -np.exp(-abs(x - y) / 3) - 1, "max", lambda s: 2 * s),
    # The term is not zero at (0, 0), so padding must not be counted.
    "many_operations": (
        lambda x, y: np.maximum(x, y) ** 2 / (1 + np.minimum(x * x, 4)) + np.log(2 + y**2),
        "sum",
        lambda s: s**1.5,
    ),
}


def excess(x, y):
    """An asymmetric function, exact on integer-valued rows."""
    return np.maximum(x - y, 0).sum() + 1


KINDS = {
    "traced": skdist.Metric(lambda x, y: np.maximum(x - y, 0), finish=lambda total: total + 1),
    "compiled": numba.njit(excess),
    "python": excess,
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def whole_numbers(*shape):
    return np.round(5 * normal(*shape))


def excess_matrix(X, Y):
    return np.maximum(X[..., :, None, :] - Y[..., None, :, :], 0).sum(axis=-1) + 1


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_traced_metric_is_accurate(formula, dtype):
    term, reduce, finish = FORMULAS[formula]
    metric = skdist.Metric(term, reduce=reduce, finish=finish)
    tol = TOLERANCE[np.dtype(dtype)]
    for n, m, d in (PAIRS, NARROW_TILES, (2, 5, 45), (13, 35, 300)):
        XA, XB = normal(n, d, dtype=dtype), normal(m, d, dtype=dtype, seed=1)
        total = getattr(term(np.longdouble(XA[:, None]), np.longdouble(XB)), reduce)(axis=2)
        exact = finish(total) if finish else total
        result = skdist.cdist(XA, XB, metric)
        assert result.dtype == dtype
        assert (abs(result - exact) <= tol * np.maximum(1, abs(exact))).all()


def test_a_metric_is_traced_once():
    calls = []

    def term(x, y):
        calls.append(1)
        return abs(x - y)

    metric, X = skdist.Metric(term), whole_numbers(30, 4)
    assert_same_bits(skdist.pdist(X, metric), skdist.pdist(X, "cityblock"))
    skdist.cdist(X[:2], X[:3], metric)
    assert len(calls) == 1


def test_metrics_with_one_name_and_one_source_keep_their_own_constants():
    for factor in (2.0, 3.0, np.nextafter(3.0, 4)):
        metric = skdist.Metric(lambda x, y, factor=factor: factor * (x - y), name="scaled")
        assert skdist.cdist([[2.0]], [[1.0]], metric) == factor


def test_a_metric_made_of_lambdas_pickles():
    X = whole_numbers(13, 4)
    metric = pickle.loads(pickle.dumps(KINDS["traced"]))
    assert_array_equal(skdist.cdist(X, X, metric), excess_matrix(X, X))
    transformer = pickle.loads(pickle.dumps(make_transformer(metric).fit(X)))
    assert_array_equal(transformer.transform(X[:3]), excess_matrix(X[:3], X))


def test_a_parameter_that_the_term_ignores_is_still_a_parameter():
    metric = skdist.Metric(lambda x, y, c: np.maximum(x - y, 0), finish=lambda total: total + 1)
    metric, X = pickle.loads(pickle.dumps(metric)), whole_numbers(4, 5)
    for c in (2, np.arange(5)):
        assert_array_equal(skdist.cdist(X, X, metric, c=c), excess_matrix(X, X))
    with rejected("'d'", "parameters are c", error=TypeError):
        skdist.cdist(X, X, metric, c=2, d=2)


def test_a_traced_maximum_keeps_nan():
    term, reduce, finish = FORMULAS["negative_maximum"]
    X = normal(29, 7)
    X[0, 3] = np.nan
    result = skdist.cdist(X, X[1:], skdist.Metric(term, reduce=reduce, finish=finish))
    assert_array_equal(np.isnan(result).all(axis=1), np.arange(29) == 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"term": lambda x, y: x - y if x > y else 0}, [r"np\.where"]),
        ({"term": lambda x, y: max(x - y, 0)}, [r"np\.(where|maximum)"]),
        ({"term": lambda x, y: np.spacing(x - y)}, ["spacing"]),
        ({"term": lambda x, y: x - y, "reduce": "mean"}, ["reduce", "mean", "sum", "max"]),
        ({"term": "x - y"}, ["term"]),
    ],
    ids=["branch", "builtin_max", "unknown_function", "reduce", "not_callable"],
)
def test_what_cannot_be_traced(arguments, words):
    with rejected(*words):
        skdist.pdist(normal(3, 2), skdist.Metric(**arguments))


@each_kind
def test_matrices_assume_neither_symmetry_nor_a_zero_diagonal(kind):
    for n in (4, 23):
        X = whole_numbers(2, n, 5)
        expected = excess_matrix(X, X)
        assert_same_bits(skdist.cdist(X, X, KINDS[kind]), expected)
        assert_same_bits(skdist.pairwise_distances(X[0], metric=KINDS[kind]), expected[0])
        assert_same_bits(skdist.pdist(X, KINDS[kind]), expected[:, *np.triu_indices(n, 1)])


@each_kind
@pytest.mark.parametrize("function", [f for f in FUNCTIONS if f != "pdist"])
def test_in_every_function(function, kind):
    X, Y = whole_numbers(2, 23, 5)
    matrix = excess_matrix(X, Y)
    order = np.argsort(matrix, axis=1, kind="stable")
    ascending = np.sort(matrix, axis=1)
    expected = {
        "pairwise_distances_argmin": [order[:, 0]],
        "pairwise_distances_argmin_min": [ascending[:, 0], order[:, 0]],
        "paired_distances": [matrix.diagonal()],
        "kneighbors": [ascending[:, :2], order[:, :2]],
        "radius_neighbors": [ascending.ravel()],
    }.get(function, [matrix])
    assert_same_bits(outputs(function, X, Y, KINDS[kind])[: len(expected)], expected)


@pytest.mark.parametrize("kind", ["traced", "compiled"])
def test_on_threads_with_little_memory(kind):
    n, m, d = THREADS
    X, Y = np.split(np.asfortranarray(whole_numbers(n + m, d)), [n])
    result = skdist.cdist(X, Y, KINDS[kind], n_jobs=2, working_memory=0.01)
    assert_same_bits(result, excess_matrix(X, Y))


@pytest.mark.parametrize("decorate", [numba.njit, lambda f: f], ids=["compiled", "python"])
def test_parameters_are_passed_through_by_name(decorate):
    @decorate
    def affine(x, y, scale, shift):
        return scale * (x[0] - y[0]) + shift

    X, Y = whole_numbers(2, 4, 1)
    for function in ("cdist", "pairwise_distances", "transformer"):
        assert_same_bits(outputs(function, X, Y, affine, shift=1.0, scale=3.0), [3 * (X - Y.T) + 1])


def test_pdist_calls_a_function_once_for_each_pair():
    seen = []
    skdist.pdist(np.arange(5.0)[:, None], lambda x, y: seen.append((x[0], y[0])) or 0)
    assert sorted(seen) == list(zip(*np.triu_indices(5, 1), strict=True))


def test_a_python_function_receives_rows_as_they_were_given():
    X = np.array([[True, False, True], [True, True, False]])
    assert_array_equal(
        skdist.pairwise_distances(X, metric=lambda x, y: (x ^ y).sum()), [[0, 2], [2, 0]]
    )
    X = np.array([[{1, 2}], [{2, 3, 4}]])
    assert skdist.pdist(X, lambda x, y: len(x[0] ^ y[0])) == 3


def test_lists_of_strings():
    def letters_apart(a, b):
        return len(set(a) ^ set(b))

    words, queries = ["tea", "teal", "moss"], ["late", "most"]
    expected = [[1, 0, 7], [5, 6, 1]]
    for function in ("pairwise_distances", "pairwise_distances_chunked", "transformer"):
        assert_array_equal(outputs(function, queries, words, letters_apart)[0], expected)
    assert_array_equal(skdist.kneighbors(words, None, 1, metric=letters_apart)[1], [[1], [0], [0]])


def test_a_python_function_honours_dtype_and_out():
    X = normal(5, 3)
    out = np.empty((5, 5), np.float32)
    assert skdist.cdist(X, X, excess, out=out) is out
    assert_allclose(out, excess_matrix(X, X), rtol=1e-5)


@pytest.mark.parametrize("decorate", [numba.njit, lambda f: f], ids=["compiled", "python"])
def test_an_error_in_a_function_reaches_the_caller(decorate):
    @decorate
    def picky(x, y):
        if x[0] > 1:
            raise KeyError("too large")
        return 0.0

    n, m, d = THREADS
    with pytest.raises(KeyError, match="too large"):
        skdist.cdist(normal(n, d), normal(m, d), picky, n_jobs=2)


@pytest.mark.parametrize(
    "function",
    [numba.njit(lambda x: x[0]), numba.njit(lambda x, y: x - y)],
    ids=["one_argument", "returns_a_row"],
)
def test_an_unsuitable_compiled_function_gets_no_compiler_traceback(function):
    with rejected("metric"):
        skdist.pdist(normal(3, 2), function)


@pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")
@pytest.mark.parametrize(
    "w",
    [
        [],
        [1.0, 2],
        [[1], [2]],
        ([],),
        {"a": 1},
        2**70,
        np.ones(2, "f2"),
        np.ma.ones(2),
        pd.Series(),
    ],
    ids=["empty", "mixed", "nested", "tuple", "dict", "huge", "half", "masked", "series"],
)
def test_a_parameter_that_numba_cannot_take_is_named(w):
    with rejected("metric", "cannot take w=", "NumPy array", error=TypeError):
        skdist.pdist(normal(3, 2), numba.njit(lambda x, y, w: 0.0), w=w)


@pytest.mark.parametrize("name", ["chebyshev", "seuclidean", "mahalanobis"])
def test_scipys_own_functions_get_floats_and_estimated_parameters(name):
    X = np.random.default_rng(0).integers(0, 200, (12, 3), dtype=np.uint8)
    assert_allclose(skdist.pdist(X, getattr(distance, name)), distance.pdist(X, name), rtol=1e-12)


def length_gap(a, b):
    return abs(len(a) - len(b))


def test_sequences_of_several_lengths_meet_those_of_one_length():
    ragged, even = [[1], [1, 2, 3]], [[4, 5]]
    assert_array_equal(skdist.cdist(ragged, even, length_gap), [[1], [1]])
    model = skdist.PairwiseDistanceTransformer(length_gap)
    assert_array_equal(model.fit(ragged).transform(even), [[1, 1]])
    assert_array_equal(model.fit(even).transform(ragged), [[1], [1]])


def test_a_function_sees_numbers_beside_strings_as_numbers():
    def mixed(a, b):
        return (a[0] != b[0]) + abs(a[1] - b[1])

    assert_array_equal(skdist.pdist([["a", 1], ["b", 4]], mixed), [4])


def test_a_function_sees_a_missing_value_of_a_frame_as_nan():
    frame = pd.DataFrame({"a": pd.array([1, None], "Int8"), "b": [1.0, 4.0]})
    assert_array_equal(skdist.pdist(frame, lambda a, b: np.nansum(abs(a - b))), [3])
    with pytest.raises(ValueError, match="contains NaN"):
        skdist.pairwise_distances(frame, metric=length_gap)


@each_kind
@pytest.mark.parametrize(("given", "top"), [("u1", 255), ("i1", 127), (">u4", 9), ("f2", 60_000)])
def test_narrow_rows_neither_wrap_nor_overflow(kind, given, top):
    X = np.array([[0 if "u" in given else -top], [top]], given)
    gap = top - float(X[0, 0])
    assert_array_equal(skdist.cdist(X, X, KINDS[kind]), [[1, 1], [gap + 1, 1]])


@pytest.mark.parametrize("kind", ["compiled", "python"])
@pytest.mark.parametrize(
    ("given", "low", "high"),
    [("u8", 2**62, 2**62 + 3), ("u8", 0, 2**64 - 1), ("i8", -(2**63), 2**63 - 1)],
)
def test_64_bit_rows_do_not_wrap(kind, given, low, high):
    X = np.array([[low], [high]], given)
    assert_array_equal(skdist.cdist(X, X, KINDS[kind]), [[1, 1], [float(high - low + 1), 1]])
    assert skdist.cdist(X[1:], X[:1], KINDS[kind]) == float(high - low + 1)


def test_a_function_can_work_on_the_bits_of_64_bit_hashes():
    def differing_bits(x, y):
        return x[0] ^ y[0]

    X = np.uint64([[2**64 - 1], [2**64 - 6]])
    assert skdist.pdist(X, numba.njit(differing_bits)) == 5
    assert skdist.pdist(X.astype(object), differing_bits) == 5


@pytest.mark.parametrize(("declared", "given"), [("f8", "i8"), ("f8", "f4"), ("u1", "u1")])
def test_a_declared_signature_gets_the_rows_that_it_asks_for(declared, given):
    first = numba.njit(f"f8({declared}[:], {declared}[:])")(lambda x, y: x[0] + y[0])
    assert_array_equal(skdist.pdist(np.array([[3], [10]], given), first), [13])


@each_kind
def test_dtype_sets_the_arithmetic_of_a_users_metric(kind):
    X = np.array([[2**24], [-1]], np.float32)
    assert_array_equal(skdist.pdist(X, KINDS[kind], dtype=np.float64), [2**24 + 2])
