"""Gower warns where numbers would silently match or differ, and its advice works."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import skdist
from helpers import make_transformer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = [[20, "a"], [21, "a"], [60, "b"]]
FRAME = pd.DataFrame(ROWS, columns=["age", "town"])
TEXT = np.array(ROWS)


@pytest.mark.parametrize(
    "table", [TEXT, TEXT.astype("S"), TEXT.astype(object), TEXT.tolist(), pd.DataFrame(TEXT)]
)
def test_numbers_that_became_text(table):
    with pytest.warns(UserWarning, match="Column 0 of X.*text.*dtype=object.*categorical"):
        result = skdist.pdist(table, "gower")
    assert_array_equal(skdist.pdist(table, "gower", categorical=[0]), result)
    assert_allclose(skdist.pdist(np.array(ROWS, object), "gower"), [1 / 80, 1, 79 / 80])


def test_text_warns_in_fit_alone_and_not_where_types_have_survived():
    with pytest.warns(UserWarning, match="text"):
        model = make_transformer("gower").fit(TEXT)
    model.transform(TEXT)
    skdist.pdist(FRAME.assign(code=["10", "20", "30"]), "gower")
    skdist.pdist(pd.DataFrame(TEXT, dtype="category"), "gower")


@pytest.mark.parametrize("function", [skdist.cdist, skdist.pairwise_distances])
def test_a_column_without_a_range(function):
    with pytest.warns(UserWarning, match="Column 0.*no range.*ranges"):
        assert_array_equal(function([[3], [0], [12]], [[4]], "gower"), [[1], [1], [1]])
    assert_allclose(function([[3], [0]], [[4]], "gower", ranges=[10]), [[0.1], [0.4]])
    with pytest.warns(UserWarning, match="Column 'age':"):
        function(FRAME, FRAME[:1], "gower")


def test_a_fitted_column_without_a_range():
    model = make_transformer("gower").fit(FRAME.assign(age=20))
    model.transform(FRAME[:1])
    with pytest.warns(UserWarning, match="'age'.*ranges"):
        model.transform(FRAME)


def test_a_range_of_zero_is_silent_where_it_changes_nothing_or_was_asked_for():
    references = [[4, 0], [4, 1]]
    skdist.cdist([[4, 7], [np.nan, 7], [np.inf, 7]], references, "gower")
    skdist.cdist([[5, 7]], references, "gower", w=[0, 1])
    skdist.cdist([[5, 7]], references, "gower", categorical=[0])
    skdist.cdist([[4, 7]], references, "gower", ranges=[1, 0])
    skdist.cdist([[5, 7]], [[np.nan, 0], [np.nan, 1]], "gower")


def follow_advice(pattern, call, X):
    """Call again with the expression that the error suggests in place of ``X``."""
    with pytest.raises((ValueError, TypeError)) as caught:
        call(X)
    return call(eval(re.search(pattern, str(caught.value))[1], {"X": X, "pandas": pd}))


@pytest.mark.parametrize(
    "row", [FRAME.iloc[1], ROWS[1], np.array(ROWS[1], object), {"age": 21, "town": "a"}]
)
def test_the_advice_for_one_row_works(row):
    model = make_transformer("gower").fit(FRAME if hasattr(row, "keys") else ROWS)
    for call in (model.transform, lambda X: skdist.pairwise_distances(X, FRAME, "gower")):
        result = follow_advice(r"pass (.*?)(?: if it is one row|\.$)", call, row)
        assert_allclose(result, [[1 / 80, 0, 79 / 80]])


@pytest.mark.parametrize("kind", [pd.Series, pl.Series, pa.array, list, np.array])
def test_the_advice_for_one_column_works(kind):
    pattern = "one row, or (.*) if it is one feature"
    result = follow_advice(pattern, lambda X: skdist.pdist(X, "gower"), kind(["a", "a", "b"]))
    assert_array_equal(result, [0, 1, 1])


@pytest.mark.parametrize("metric", ["gower", "cityblock", lambda x, y: abs(x - y).sum()])
@pytest.mark.parametrize("kind", [pa.table, pa.record_batch])
def test_the_advice_for_repeated_arrow_names_works(kind, metric):
    frame = kind([pa.array([0, 1]), pa.array([1, 0])], names=["a", "a"])
    with pytest.raises(ValueError, match="XB has more than one column named 'a'"):
        skdist.cdist([[0, 0]], frame, metric)
    result = follow_advice(r"as in (.*)\.$", make_transformer(metric).fit_transform, frame)
    assert result[0, 1] == (1 if metric == "gower" else 2)
