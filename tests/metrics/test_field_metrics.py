"""spearman, aitchison, tanimoto and gower's ordinal columns, beyond what the registry drives."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import skdist
from helpers import FUNCTIONS, assert_same_bits, make_transformer, outputs, rejected
from reference import assert_accurate
from samples import normal, rows

pytestmark = pytest.mark.usefixtures("path")


def test_spearman_sees_only_the_order_and_averages_ties():
    X = normal(9, 30)
    assert_same_bits(skdist.pdist(np.exp(X), "spearman"), skdist.pdist(X, "spearman"))
    expected = skdist.cdist([[1.5, 1.5, 3, 4]], [[4, 1, 2.5, 2.5]], "correlation")
    assert_same_bits(skdist.cdist([[0, 0, 7, 90]], [[9, -1, 5, 5]], "spearman"), expected)
    with rejected("spearman", "no gradient", error=ValueError):
        skdist.pdist_backward(1, X, "spearman")


def test_aitchison_at_any_scale(dtype):
    X, info = rows("aitchison", 12, 300, dtype), np.finfo(dtype)
    Y = (X * (1 + 1e-3 * normal(*X.shape))).astype(dtype)
    Y[0, :2] = info.smallest_subnormal, 1
    for scale in (1, info.max / 16, info.tiny * 128):
        scaled = X * dtype(scale)
        scaled[0, :2] = info.smallest_subnormal, info.max
        assert_accurate(skdist.cdist(scaled, Y, "aitchison"), scaled, Y, "aitchison")


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("value", [0, -1])
def test_aitchison_suggests_a_pseudocount(function, value):
    good, bad = np.ones((3, 2)), np.array([[1, 2], [3, 4], [5, value]])
    for given in (bad, sparse.csr_array(bad)):
        with rejected("aitchison", "positive", "pseudocount", error=ValueError):
            outputs(function, given, good, "aitchison")


def test_tanimoto_on_counts_bits_and_zeros(dtype):
    counts = np.array([[0, 0, 0], [0, 0, 0], [1, 3, 0], [2, 1, 0], [0, 0, 0.3]], dtype)
    expected = np.array([0, 1, 1, 1, 1, 1, 1, 3 / 5, 1, 1], dtype)
    for scale in (1, np.finfo(dtype).max / 4, np.finfo(dtype).tiny):
        assert_allclose(skdist.pdist(counts * dtype(scale), "tanimoto"), expected, 1e-6)
    bits = rows("jaccard", 20, 70, dtype)
    assert_same_bits(skdist.pdist(bits, "tanimoto"), skdist.pdist(bits, "jaccard"))
    with rejected("negative", "tanimoto", error=ValueError):
        skdist.pdist(-counts, "tanimoto")


def test_correlation_at_the_ends_of_the_range():
    x, y = np.float32([[3e38, -3e38, -3e38]]), np.float32([[1, 2, 4]])
    assert_allclose(skdist.cdist(x, y, "correlation"), 1 + 2 / 7**0.5, 1e-6)
    X, Y, w = 2e-313 * normal(9, 7), normal(9, 7, seed=1), np.arange(1.0, 8)
    for metric in ("correlation", "cosine"):
        assert_accurate(skdist.cdist(X, Y, metric, w=w), X, Y, metric, w=w)


def test_a_ratios_gradient_at_the_bottom_of_the_range():
    # The true slopes here are about 2e318.
    found = skdist.cdist_backward(1, [[-1.02e-314]], [[1.01e-314]], "braycurtis")
    assert_array_equal(found, np.inf)
    x, y, scale = np.array([[3.0, 1]]), np.array([[1.0, 2]]), 2.0**-1040
    for metric in ("braycurtis", "tanimoto"):
        found = skdist.cdist_backward(2.0**-100, x * scale, y * scale, metric)
        assert_allclose(np.ldexp(found, -940), skdist.cdist_backward(1, x, y, metric), 1e-13)


LEVELS = ["none", "low", "mid", "high", "top"]
VALUES = ["high", "none", None, "low"]
ORDERED = {
    "pandas": lambda: pd.DataFrame({"n": 1, "level": pd.Categorical(VALUES, LEVELS, ordered=True)}),
    "polars": lambda: pl.DataFrame(
        {"n": [1] * 4, "level": pl.Series(VALUES, dtype=pl.Enum(LEVELS))}
    ),
    "arrow": lambda: pa.Table.from_pandas(ORDERED["pandas"]()),
    "pandas_arrow": lambda: ORDERED["arrow"]().to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("library", ORDERED)
def test_an_ordinal_column_counts_by_its_rank(library):
    frame = ORDERED[library]()
    for ordinal in (["level"], [1], [False, True]):
        result = skdist.pdist(frame, "gower", ordinal=ordinal)
        assert_allclose(2 * result, [1, 0, 2 / 3, 0, 1 / 3, 0], 1e-15)
    assert_array_equal(2 * skdist.pdist(frame, "gower"), [1, 0, 1, 0, 1, 0])
    wider = skdist.pdist(frame, "gower", ordinal=["level"], ranges={"level": 4})
    assert_array_equal(2 * wider, [3 / 4, 0, 2 / 4, 0, 1 / 4, 0])


@pytest.mark.parametrize("library", ORDERED)
def test_queries_take_their_ranks_from_the_references(library):
    model = make_transformer("gower", ordinal=["level"]).fit(ORDERED[library]())
    words = ["mid", "top", "unheard of"]
    expected = np.array([[1, 2, 0, 1], [1, 3, 0, 3], [3, 3, 0, 3]]) / 6
    for level in (words, pd.Categorical(words, words[::-1], ordered=True)):
        queries = pd.DataFrame({"n": 1, "level": level})
        assert_allclose(pickle.loads(pickle.dumps(model)).transform(queries), expected, 1e-15)


def test_ordered_numbers_count_by_rank_and_not_by_value():
    frame = pd.DataFrame({"dose": pd.Categorical([1, 10, 1000], ordered=True)})
    lazy = skdist.cdist(da.from_array(np.array([[10.0]])), frame, "gower", ordinal=["dose"])
    assert_array_equal(lazy.compute(scheduler="sync"), [[0.5, 0, 0.5]])


def test_a_bad_ordinal():
    frame = ORDERED["pandas"]().assign(word="a")
    for column in ("word", "n"):
        with rejected("ordinal", column, "no declared order", error=ValueError):
            skdist.pdist(frame, "gower", ordinal=[column])
    with rejected("ordinal", "categorical", "level", error=ValueError):
        skdist.pdist(frame, "gower", ordinal=["level"], categorical=["level"])
    with rejected("ordinal", "'lvl'", error=ValueError):
        skdist.pdist(frame, "gower", ordinal=["lvl"])
