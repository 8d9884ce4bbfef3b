"""``PairwiseDistanceTransformer``: its modes, what it learns, and the estimator protocol."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_checks, get_tags

import reference
import skdist
from helpers import (
    assert_graph,
    assert_same_bits,
    make_transformer,
    pickled_names,
    rejected,
    sorted_neighbors,
)
from reference import MISSING_DATA_METRICS, assert_accurate
from registry import ALL_CASES, PLAIN_CASES, for_each
from samples import normal, rows

each_mode = pytest.mark.parametrize("mode", ["distance", "knn", "radius", "connected", "kernel"])
TRAIN, TEST = normal(40, 4), normal(15, 4, seed=1)


def dense(result):
    return result.toarray() if sparse.issparse(result) else result


@each_mode
def test_check_estimator(mode):
    estimator_checks.check_estimator(skdist.PairwiseDistanceTransformer(mode=mode), on_skip=None)


@pytest.mark.filterwarnings("ignore:The .* distances hold NaN")
@pytest.mark.parametrize("metric", ["nan_euclidean", "hellinger", "seuclidean", "precomputed"])
def test_check_estimator_where_the_metric_changes_the_tags_or_the_fit(metric):
    estimator_checks.check_estimator(skdist.PairwiseDistanceTransformer(metric), on_skip=None)


@each_mode
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_set_output_transform_polars",
    ],
)
def test_checks_that_check_estimator_leaves_out(check, mode):
    transformer = skdist.PairwiseDistanceTransformer(mode=mode)
    getattr(estimator_checks, check)(type(transformer).__name__, transformer)


def test_default_parameters():
    assert skdist.PairwiseDistanceTransformer().get_params() == {
        "metric": "euclidean",
        "p": 2,
        "metric_params": None,
        "mode": "distance",
        "n_neighbors": 5,
        "radius": 1.0,
        "gamma": None,
        "dtype": None,
        "method": "auto",
        "device": "auto",
        "n_jobs": None,
        "working_memory": None,
        "progress": False,
    }


@for_each(ALL_CASES)
def test_every_metric_survives_cloning_and_pickling(case):
    X, Y, params = case.operands(13, 35, 7)
    transformer = clone(make_transformer(case.metric, **params)).fit(Y)
    result = transformer.transform(X)
    assert_accurate(result, X, Y, case.metric, **params)
    assert_same_bits(pickle.loads(pickle.dumps(transformer)).transform(X), result)


@for_each(PLAIN_CASES)
def test_tags_follow_the_metric(case):
    tags = get_tags(make_transformer(case.metric)).input_tags
    assert tags.allow_nan == (case.metric in MISSING_DATA_METRICS)
    assert tags.sparse or case.metric == "gower"


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "gower"])
def test_parameters_are_learned_in_fit_alone(metric):
    transformer = make_transformer(metric).fit(7 * TEST).fit(TRAIN)
    learned = reference.learned_parameters(metric, TRAIN)
    for X in (3 * TEST, TEST[:1]):
        assert_accurate(transformer.transform(X), X, TRAIN, metric, **learned)
    assert transformer.metric_params is None
    assert_accurate(transformer.fit_transform(TEST), TEST, None, metric)


def test_p_applies_to_minkowski_alone():
    for metric, params in [("minkowski", {"p": 2.5}), ("pnorm", {"p": 2.5}), ("euclidean", {})]:
        result = make_transformer(metric, p=2.5).fit(TRAIN).transform(TEST)
        assert_same_bits(result, skdist.pairwise_distances(TEST, TRAIN, metric, **params))


@pytest.mark.parametrize("k", [1, 5, 39])
def test_knn_mode_has_one_more_entry_than_neighbors(k):
    transformer = make_transformer(mode="knn", n_neighbors=k)
    for X, graph in [
        (TRAIN, transformer.fit_transform(TRAIN)),
        (TEST, transformer.transform(TEST)),
    ]:
        distances, indices = sorted_neighbors(X, TRAIN)
        keep = np.broadcast_to(np.arange(40) <= k, distances.shape)
        assert_graph(graph, distances, indices, keep, 40)


@pytest.mark.parametrize("radius", [0, 1, 2.5])
def test_radius_mode_keeps_self_and_duplicates_as_explicit_zeros(radius):
    train, test = rows("hamming", 40, 3), rows("hamming", 15, 3, seed=1)
    transformer = make_transformer(mode="radius", radius=radius)
    for X, graph in [
        (train, transformer.fit_transform(train)),
        (test, transformer.transform(test)),
    ]:
        distances, indices = sorted_neighbors(X, train)
        assert_graph(graph, distances, indices, distances <= radius, 40)


def test_kernel_mode_with_a_given_gamma(dtype):
    train, test = TRAIN.astype(dtype), TEST.astype(dtype)
    result = make_transformer("sqeuclidean", "kernel", gamma=0.25).fit(train).transform(test)
    exact = np.exp(-0.25 * reference.distances(test, train, "sqeuclidean"))
    assert result.dtype == dtype
    assert_allclose(result, exact, rtol=0, atol=reference.TOLERANCE[np.dtype(dtype)])


def test_kernel_mode_learns_gamma_from_the_median_distance():
    transformer = make_transformer("cityblock", "kernel")
    square = transformer.fit_transform(TRAIN)
    assert_same_bits(square.T, square)
    assert_array_equal(square.diagonal(), 1)
    median = np.median(skdist.pdist(TRAIN, "cityblock"))
    exact = np.exp(-reference.distances(5 * TEST, TRAIN, "cityblock") / median)
    assert_allclose(transformer.transform(5 * TEST), exact, rtol=0, atol=1e-13)
    assert transformer.gamma is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "scale", [np.float32(2.0**-140), np.float32(2.0**125), np.float64(2.0**1021)], ids=str
)
def test_kernel_mode_at_the_ends_of_the_range(scale):
    X = np.array([[0], [0], [7], [7]], scale.dtype)
    result = make_transformer("cityblock", "kernel").fit_transform(X * scale)
    exact = np.exp(-abs(np.float64(X - X.T)) / 7)
    assert_allclose(result, exact, rtol=0, atol=reference.TOLERANCE[scale.dtype])


@pytest.mark.filterwarnings("error")
def test_kernel_mode_with_a_gamma_beyond_float32():
    X = np.float32([[-3e38], [0], [3e38]])
    kernel = make_transformer("cityblock", "kernel", gamma=1e300).fit_transform(X)
    assert_array_equal(kernel, np.eye(3))


def test_a_gamma_beyond_float64_is_not_learned():
    with rejected("gamma", "median", "float64", "scale", error=ValueError):
        make_transformer("cityblock", "kernel").fit([[0], [1e-320]])


@pytest.mark.parametrize("n", [1, 6])
def test_kernel_mode_stays_finite_when_there_is_no_distance_to_learn_from(n):
    assert_array_equal(make_transformer(mode="kernel").fit_transform(np.ones((n, 2))), 1)


@each_mode
def test_fit_keeps_its_own_copy_and_transform_changes_nothing(mode):
    train, w = TRAIN.copy(), np.ones(4)
    transformer = make_transformer(mode=mode, w=w).fit(train)
    attributes, state = dict(vars(transformer)), pickle.dumps(transformer)
    first = dense(transformer.transform(TEST))
    assert vars(transformer).keys() == attributes.keys()
    assert all(getattr(transformer, name) is value for name, value in attributes.items())
    assert pickle.dumps(transformer) == state
    expected = first.copy()
    train[:] = first[:] = 9
    assert_same_bits(dense(transformer.transform(TEST)), expected)


@pytest.mark.parametrize("kind", ["writable_memmap", "read_only_view", "frame"])
def test_fit_copies_whatever_could_still_change(kind, tmp_path):
    source = np.memmap(tmp_path / "rows", float, "w+", shape=TRAIN.shape)
    source[:] = TRAIN
    given = {
        "writable_memmap": source,
        "read_only_view": np.broadcast_to(source, source.shape),
        "frame": pd.DataFrame(source, copy=False),
    }[kind]
    transformer = make_transformer().fit(given)
    source[:] = 0
    assert_accurate(transformer.transform(TEST), TEST, TRAIN)


@each_mode
def test_a_pickle_holds_plain_data(mode):
    train = normal(300, 40)
    transformer = make_transformer("cosine", mode).fit(train)
    expected = dense(transformer.transform(train[:60]))
    stored = pickle.dumps(transformer)
    assert not pickled_names(stored, "numba", "llvmlite", "skdist_kernels")
    graph_bytes = sum(each.nbytes for each in getattr(transformer, "_graph_pattern", ()))
    assert len(stored) - graph_bytes < 1.1 * train.nbytes
    assert_same_bits(dense(pickle.loads(stored).transform(train[:60])), expected)


def test_a_pickle_outlives_the_file_that_was_mapped(tmp_path):
    np.save(tmp_path / "rows.npy", TRAIN)
    stored = pickle.dumps(make_transformer().fit(np.load(tmp_path / "rows.npy", mmap_mode="r")))
    (tmp_path / "rows.npy").unlink()
    assert_accurate(pickle.loads(stored).transform(TEST), TEST, TRAIN)


@pytest.mark.parametrize(("library", "kind"), [("pandas", pd.DataFrame), ("polars", pl.DataFrame)])
def test_set_output_names_one_column_for_each_reference(library, kind):
    transformer = make_transformer().set_output(transform=library)
    for X, frame in [
        (TRAIN, transformer.fit_transform(TRAIN)),
        (TEST, transformer.transform(TEST)),
    ]:
        assert isinstance(frame, kind)
        assert list(frame.columns) == list(transformer.get_feature_names_out())
        assert len(set(frame.columns)) == 40
        assert_accurate(frame.to_numpy(), X, TRAIN)


def test_transform_needs_fit():
    with pytest.raises(NotFittedError):
        make_transformer().transform(TEST)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"mode": "graph"}, ["mode", "graph", "distance", "knn", "radius", "kernel"]),
        ({"mode": "knn", "n_neighbors": 0}, ["n_neighbors", r"\b0\b"]),
        ({"mode": "radius", "radius": np.nan}, ["radius", "nan"]),
        ({"mode": "kernel", "gamma": -2}, ["gamma", "-2"]),
        ({"metric_params": [3]}, ["metric_params", "dict"]),
        ({"metric": "euclidian"}, ["euclidian", "euclidean"]),
    ],
)
def test_a_bad_setting_is_refused_in_fit(keywords, words):
    transformer = skdist.PairwiseDistanceTransformer(**keywords)
    with rejected(*words):
        transformer.fit(TRAIN)


def test_more_neighbors_than_references():
    with rejected("n_neighbors", r"\b40\b", error=ValueError):
        make_transformer(mode="knn", n_neighbors=40).fit_transform(TRAIN)


def test_n_neighbors_may_be_a_narrow_numpy_integer():
    model = skdist.PairwiseDistanceTransformer(mode="knn", n_neighbors=np.int8(127))
    assert model.fit_transform(normal(130, 2)).nnz == 130 * 128


def test_columns_named_by_integers_must_keep_their_order():
    frame = pd.DataFrame(TRAIN)
    with pytest.raises(ValueError, match="another order"):
        skdist.PairwiseDistanceTransformer().fit(frame).transform(frame[[3, 2, 1, 0]])


def test_a_fit_outlasts_changes_to_the_metric_and_to_its_parameters():
    w = pd.Series([1.0, 2, 3, 4])
    model = skdist.PairwiseDistanceTransformer(metric_params={"w": w}).fit(TRAIN)
    before = model.transform(TEST)
    w[:] = 5.0
    assert_same_bits(model.set_params(metric="minkowski", p=1).transform(TEST), before)
    assert_same_bits(model.set_params(metric="hellinger").transform(TEST), before)


def test_a_refit_on_strings_forgets_the_features():
    model = skdist.PairwiseDistanceTransformer(lambda a, b: abs(len(a) - len(b)))
    assert not hasattr(model.fit(TRAIN).fit(["a", "bb"]), "n_features_in_")
