"""pandas alone, so that this also runs at the lowest versions of narwhals and NumPy."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal

import skdist


def test_numbers_of_several_kinds():
    frame = pd.DataFrame({"a": pd.array([0, 3, None], "Int64"), 7: np.float32([0, 4, 0])})
    assert_array_equal(skdist.pdist(frame), [5, np.nan, np.nan])


def test_a_column_of_arrays():
    column = pd.Series([np.zeros(2), np.array([3, 4])])
    assert skdist.pdist(column) == skdist.pdist(column.to_frame()) == 5


def test_a_table_of_every_kind():
    frame = pd.DataFrame(
        {
            "word": ["a", "b", None],
            "town": pd.Categorical(["x", "x", "y"]),
            "size": pd.Categorical(["s", "m", "l"], ["s", "m", "l"], ordered=True),
            "when": pd.to_datetime([0, 1, 4], unit="s", utc=True),
            "year": pd.PeriodIndex(["2001", "2002", "2003"], freq="Y"),
        }
    )
    expected = [(1 + 1 / 2 + 1 / 4 + 1 / 2) / 5, 1, (1 + 1 / 2 + 3 / 4 + 1 / 2) / 4]
    assert_allclose(skdist.pdist(frame, "gower", ordinal=["size"]), expected, 1e-15)
