"""Bad input gets a message that names the argument, what it got and what would do."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

import skdist
from helpers import FUNCTIONS, SKLEARN_STYLE, outputs, rejected
from reference import DISTRIBUTION_METRICS
from registry import ALL_CASES, PLAIN_CASES, for_each
from samples import normal, rows
from skdist._metrics import METRICS

pytestmark = pytest.mark.usefixtures("path")

in_every_function = pytest.mark.parametrize("function", FUNCTIONS)
X, Y = normal(2, 9, 7)


@in_every_function
@pytest.mark.parametrize(
    ("typed", "meant"), [("euclidian", "euclidean"), ("manhatan", "manhattan|cityblock")]
)
def test_an_unknown_metric_lists_the_nearest_names(function, typed, meant):
    with rejected("metric", typed, meant, error=ValueError):
        outputs(function, X, Y, typed)


@for_each(PLAIN_CASES)
def test_an_unknown_parameter_lists_the_metrics_own(case):
    XA, XB, params = case.operands(4, 4, 3)
    own = [rf"\b{name}\b" for name in METRICS[case.metric].parameters]
    for function in ("cdist", "kneighbors", "transformer"):
        with rejected("wieght", case.metric, *own):
            outputs(function, XA, XB, case.metric, wieght=1, **params)


def test_a_parameter_of_another_metric_is_unknown():
    with rejected(r"\bp\b", "euclidean"):
        skdist.cdist(X, Y, "euclidean", p=3)


@in_every_function
@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("metric", 17, ["17|int"]),
        ("method", "fastest", ["fastest", "auto", "direct"]),
        ("device", "abacus", ["abacus", "cpu", "cuda"]),
        ("dtype", np.int32, ["int32", "float32", "float64"]),
        ("dtype", np.float16, ["float16", "float32", "float64"]),
        ("dtype", "real", ["real", "float32", "float64"]),
        ("n_jobs", 0, ["0"]),
        ("n_jobs", np.array([1, 2]), ["1, 2"]),
        ("n_jobs", 1.5, [r"1\.5|float"]),
        ("working_memory", 0, ["0", "positive"]),
        ("working_memory", -3, ["-3", "positive"]),
        ("working_memory", np.nan, ["nan"]),
        ("working_memory", "1GB", ["1GB|str"]),
    ],
)
def test_a_bad_option(function, option, value, words):
    with rejected(option, *words):
        outputs(function, X, Y, **{option: value})


@in_every_function
@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (X[0], [r"\(7,\)|1-?D|1 dim"]),
        (3.0, [r"\(\)|0-?D|0 dim|scalar|float"]),
        (X + 1j, ["complex"]),
        (np.full((9, 7), "word"), ["str|<U4|word"]),
        (np.zeros((9, 7), "datetime64[s]"), ["datetime"]),
        (np.full((9, 7), {}), ["dict|object"]),
        ([[1.0] * 7, [2.0]], ["length|shape|ragged"]),
        (pd.DataFrame(X[:, 1:]).assign(colour="red"), ["colour|red"]),
    ],
    ids=["vector", "scalar", "complex", "strings", "dates", "objects", "ragged", "text_column"],
)
def test_a_bad_operand(function, bad, words):
    with rejected(r"\bXA?\b", *words):
        outputs(function, bad, Y)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (pl.LazyFrame(X), ["LazyFrame", r"\.collect\(\)"]),
        ((row for row in X), ["generator", r"list\("]),
        ({(1, 2), (3, 4)}, ["set", r"list\("]),
        ({"a": [1, 2]}, ["dict", "DataFrame"]),
        ("rows.csv", ["str", "array or a list"]),
        (None, ["None", "array or a list"]),
    ],
    ids=["lazy_frame", "generator", "set", "dict", "string", "none"],
)
def test_what_numpy_cannot_read_is_named_with_its_remedy(bad, words):
    for metric in ("euclidean", "gower", lambda x, y: 0):
        for function in FUNCTIONS:
            with rejected(r"\bXA? is", *words, error=TypeError):
                outputs(function, bad, Y, metric)
    with rejected("grad is", *words, error=TypeError):
        skdist.pdist_backward(bad, X)


@pytest.mark.parametrize("function", [f for f in FUNCTIONS if f not in ("pdist", "transformer")])
def test_a_bad_second_operand_is_named_as_such(function):
    with rejected(r"\b(XB|Y)\b", "complex"):
        outputs(function, X, Y + 1j)


@pytest.mark.parametrize("function", [f for f in FUNCTIONS if f != "pdist"])
def test_different_numbers_of_features(function):
    with rejected(r"\b7\b", r"\b5\b", error=ValueError):
        outputs(function, X, Y[:, :5])


def test_batches_that_do_not_broadcast():
    with rejected("broadcast", r"\(2,", r"\(5,", error=ValueError):
        skdist.cdist(normal(2, 4, 3), normal(5, 4, 3))


@pytest.mark.parametrize(
    "function", [name for name in SKLEARN_STYLE if name not in ("kneighbors", "paired_distances")]
)
def test_scikit_learn_style_takes_no_batches(function):
    with rejected(r"\(1, 9, 7\)|3-?D|dim 3|3 dim", error=ValueError):
        outputs(function, X[None], Y)


@pytest.mark.parametrize(
    ("p", "got"), [(-1, "-1"), (-np.inf, "-inf"), (np.nan, "nan"), ("two", "two|str")]
)
def test_a_bad_p(p, got):
    error = (ValueError, TypeError) if isinstance(p, str) else ValueError
    for function in ("cdist", "transformer"):
        with rejected(r"\bp\b", got, error=error):
            outputs(function, X, Y, "minkowski", p=p)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (case, name)
        for case in ALL_CASES
        for name in case.given[-1:]
        if np.ndim(case.params(7)[name])
    ],
    ids=str,
)
def test_a_parameter_of_the_wrong_length_or_sign(case, name):
    XA, XB, params = case.operands(4, 4, 7)
    with rejected(rf"\b{name}\b", r"\b7\b", r"\b5\b", error=ValueError):
        skdist.cdist(XA, XB, case.metric, **params | {name: case.params(5)[name]})
    with rejected(rf"\b{name}\b", "negative|positive", error=ValueError):
        skdist.cdist(XA, XB, case.metric, **params | {name: -params[name]})


@pytest.mark.parametrize(("metric", "name"), [("euclidean", "w"), ("seuclidean", "V")])
def test_nan_in_a_parameter(metric, name):
    with rejected(rf"\b{name}\b", "nan|finite", error=ValueError):
        skdist.cdist(X, Y, metric, **{name: [1] * 6 + [np.nan]})


@pytest.mark.parametrize(
    "data",
    [normal(4, 7), normal(50, 2) @ [[1, 0, 1], [0, 1, 3]], normal(50, 3) * [1, 1, 0]],
    ids=["too_few_rows", "dependent_column", "constant_column"],
)
def test_a_singular_covariance(data):
    for call in (skdist.pdist, skdist.pairwise_distances):
        with rejected("singular", "VI", error=ValueError):
            call(data, metric="mahalanobis")
    with rejected("singular", error=ValueError):
        skdist.PairwiseDistanceTransformer("mahalanobis").fit(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
@pytest.mark.parametrize(
    ("scale", "size"), [(5e307, "large"), (1e170, "large"), (1e-157, "small"), (1e-170, "small")]
)
def test_a_variance_beyond_float64(metric, scale, size):
    data = normal(9, 2) * [1, scale]
    with rejected(f"variance of column 1 is too {size}", "scale", error=ValueError):
        skdist.pdist(data, metric)
    # Each operand is constant by itself.
    with rejected(f"variance of column 0 is too {size}", error=ValueError):
        skdist.cdist([[0], [0]], [[scale], [scale]], metric)


@pytest.mark.filterwarnings("error")
def test_an_inverse_variance_beyond_float64():
    with rejected("V is too small", "column 1", error=ValueError):
        skdist.pdist(X[:, :2], "seuclidean", V=[1, 1e-320])
    with rejected("VI", "too small", error=ValueError):
        skdist.pdist(X[:, :2] @ [[1, 1], [0, 1e-4]] * 1e-152, "mahalanobis")


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_nothing_is_estimated_from_nan_or_infinity(metric):
    for value in (np.nan, np.inf):
        with rejected("NaN or infinity", error=ValueError):
            skdist.cdist(X, np.where(Y > 1, value, Y), metric)


@pytest.mark.parametrize("function", [f for f in SKLEARN_STYLE if f != "transformer"])
@pytest.mark.parametrize(("metric", "name"), [("seuclidean", "V"), ("mahalanobis", "VI")])
def test_scikit_learn_style_does_not_estimate_from_two_operands(function, metric, name):
    with rejected(rf"\b{name}\b", metric, error=ValueError):
        outputs(function, X, Y, metric)


@pytest.mark.parametrize("n", [3, 300])
@pytest.mark.parametrize("metric", DISTRIBUTION_METRICS)
def test_a_negative_entry_in_a_distribution(metric, n):
    good = rows(metric, n, 7)
    bad = good.copy()
    bad[-1, -1] = -1e-3
    for function in ("cdist", "kneighbors", "paired_distances"):
        for operands in [(bad, good), (good, bad)]:
            with rejected("negative", metric, error=ValueError):
                outputs(function, *operands, metric)


def test_haversine_takes_two_columns():
    with rejected("haversine", r"\b(2|two)\b", r"\b7\b", error=ValueError):
        skdist.cdist(X, Y, "haversine")


@in_every_function
def test_haversine_warns_of_degrees(function):
    cities = np.array([[48.9, 2.4], [-34.6, -58.4], [35.7, 139.7]])
    with pytest.warns(Warning, match="degrees"):
        outputs(function, cities, cities[::-1], "haversine")
    radians = np.radians(cities)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # Longitudes may run from 0 to 2 pi.
        outputs(function, radians, [[0.5, 6.2], [-1.5, 0], [1.5, 4]], "haversine")


def test_nothing_is_written_before_an_error():
    bad, out = normal(300, 7), np.full((300, 9), -1.0)
    bad[-1, -1] = np.nan
    with rejected("NaN"):
        skdist.pairwise_distances(bad, Y, out=out, working_memory=0.001)
    assert (out == -1).all()
