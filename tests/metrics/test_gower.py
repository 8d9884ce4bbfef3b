"""Gower's distance on tables with mixed columns and missing values."""

import datetime as dt
import decimal
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator

import skdist
from helpers import (
    FUNCTIONS,
    assert_same_bits,
    make_transformer,
    outputs,
    pickled_names,
    rejected,
    run_python,
)
from reference import assert_accurate

START = dt.datetime(2024, 3, 1)
COLOURS = ["red", "green", "blue", "grey"]
CATEGORICAL = [2, 3, 4]


def numeric(n, seed):
    """Return the numbers that stand for a height, an age, a colour, a town, a flag and a time."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(170, 10, n), rng.integers(0, [90, 4, 6, 2, 10**6], (n, 5))]
    X[:, 3] += seed  # Each table has towns of its own.
    X[:, 1:][rng.random((n, 5)) < 0.2] = np.nan
    return X


def lists(X):
    """Return the columns that those numbers stand for, with None where one is missing."""
    meanings = {
        "height": float,
        "age": int,
        "colour": lambda code: COLOURS[int(code)],
        "town": lambda code: f"town {code}",
        "member": bool,
        "joined": lambda seconds: START + dt.timedelta(seconds=seconds),
    }
    return {
        name: [None if np.isnan(value) else meaning(value) for value in column]
        for (name, meaning), column in zip(meanings.items(), X.T, strict=True)
    }


def with_categories(X):
    frame = pd.DataFrame(lists(X)).astype({"age": "Int64", "member": "boolean", "town": "category"})
    # Codes that differ from one table to the next, and a category that no row has.
    order = np.roll([*COLOURS, "pink"], int(X[0, 0]))
    return frame.assign(colour=pd.Categorical(frame["colour"], order))


def with_enums(X):
    colours = pl.Enum(np.roll(COLOURS, int(X[0, 0])).tolist())
    return pl.DataFrame(lists(X)).cast({"colour": colours, "town": pl.Categorical})


TABLES = {
    "pandas": lambda X: pd.DataFrame(lists(X)),
    "pandas_objects": lambda X: pd.DataFrame(lists(X), dtype=object),
    "pandas_categories": with_categories,
    "pandas_nullable": lambda X: pd.DataFrame(lists(X)).convert_dtypes(),
    "pandas_arrow": lambda X: pd.DataFrame(lists(X)).convert_dtypes(dtype_backend="pyarrow"),
    "polars": lambda X: pl.DataFrame(lists(X)),
    "polars_enums": with_enums,
    "rows": lambda X: [list(row) for row in zip(*lists(X).values())],
}
XA, XB = numeric(31, 0), numeric(31, 1)


def gower(X, Y=None, **keywords):
    return skdist.pairwise_distances(X, Y, "gower", **keywords)


def column(values, dtype=None):
    return pd.DataFrame({"a": pd.Series(values, dtype=dtype)})


def test_by_hand():
    references = pd.DataFrame({"age": [20, 60], "town": ["Oslo", "Lima"], "pet": [True, False]})
    queries = pd.DataFrame({"age": [30, 200], "town": ["Oslo", "Pune"], "pet": [False, None]})
    assert_allclose(gower(queries, references), [[1.25 / 3, 1.75 / 3], [1, 1]])


@pytest.mark.parametrize("second", TABLES)
@pytest.mark.parametrize("first", TABLES)
def test_any_two_kinds_of_table_match_by_value(first, second):
    result = gower(TABLES[first](XA), TABLES[second](XB))
    assert type(result) is np.ndarray
    assert_accurate(result, XA, XB, "gower", categorical=CATEGORICAL)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("kind", ["pandas_categories", "polars_enums"])
def test_every_function_takes_tables(kind, function):
    actual = outputs(function, TABLES[kind](XA), TABLES[kind](XB), "gower", working_memory=0.001)
    assert_same_bits(actual, outputs(function, XA, XB, "gower", categorical=CATEGORICAL))


@pytest.mark.parametrize("kind", TABLES)
def test_self_distances(kind):
    matrix = gower(TABLES[kind](XA))
    assert_accurate(matrix, XA, None, "gower", categorical=CATEGORICAL)
    assert_same_bits(matrix, matrix.T)
    assert_same_bits(skdist.cdist(TABLES[kind](XA), TABLES[kind](XA), "gower"), matrix)


def test_tables_that_differ_only_in_their_categories_are_not_the_same():
    first, second = column(["a", "b", "b"]), column(["b", "c", "c"])
    many = [pd.concat([frame] * 40, axis=1, ignore_index=True) for frame in (first, second)]
    assert_array_equal(gower(*many), [[1, 1, 1], [0, 1, 1], [0, 1, 1]])


def test_float32_keeps_small_differences_between_times_and_identifiers():
    frame = pd.DataFrame(
        {"at": pd.Timestamp(START) + pd.to_timedelta([0, 1, 4], "ns"), "id": 2**60 + np.r_[0, 1, 1]}
    )
    result = skdist.pdist(frame, "gower", categorical=["id"], dtype=np.float32)
    assert result.dtype == np.float32
    assert_allclose(result, [1.25 / 2, 1, 0.75 / 2], rtol=1e-6)


def test_only_a_frame_of_float32_gives_float32():
    frame = pd.DataFrame({"a": np.float32([1, 2])})
    assert gower(frame).dtype == gower(pl.from_pandas(frame)).dtype == np.float32
    assert gower(frame.assign(b=["x", "y"])).dtype == np.float64


DAYS = [dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 2), None, dt.datetime(2024, 1, 5)]
SPANS = [day and day - DAYS[0] for day in DAYS]
MEASURES = {
    "seconds": lambda: column(DAYS, "M8[s]"),
    "zoned": lambda: column(DAYS).apply(lambda days: days.dt.tz_localize("Asia/Tokyo")),
    "nanosecond_objects": lambda: column(pd.to_datetime([0, 1, None, 4]), object),
    "periods": lambda: column(DAYS, "period[D]"),
    "dates": lambda: column([day and day.date() for day in DAYS]),
    "durations": lambda: column(SPANS),
    "duration_objects": lambda: column(SPANS, object),
    "decimals": lambda: column([*map(decimal.Decimal, "01"), None, decimal.Decimal(4)]),
    "sparse_column": lambda: column([0, 1, np.nan, 4], "Sparse[float64]"),
    "polars_dates": lambda: pl.DataFrame({"a": DAYS}).cast(pl.Date),
    "polars_zoned": lambda: pl.DataFrame({"a": DAYS}).cast(pl.Datetime("ms", "Asia/Tokyo")),
    "polars_durations": lambda: pl.DataFrame({"a": SPANS}),
    "polars_times": lambda: pl.DataFrame({"a": [dt.time(0), dt.time(1), None, dt.time(4)]}),
    "polars_decimals": lambda: pl.DataFrame({"a": [0, 1, None, 4]}).cast(pl.Decimal(9, 2)),
    "polars_int128": lambda: pl.DataFrame({"a": [0, 1, None, 4]}).cast(pl.Int128),
    "array": lambda: np.array(DAYS, "M8[D]")[:, None],
    "masked": lambda: np.ma.masked_equal(np.array([[0], [1], [9], [4]], object), 9),
}


@pytest.mark.parametrize("kind", MEASURES)
def test_times_and_other_measures_give_their_difference_over_their_range(kind):
    result = skdist.pdist(MEASURES[kind](), "gower")
    assert_allclose(result, [0.25, np.nan, 1, np.nan, 0.75, np.nan], rtol=1e-15)


def test_times_are_instants_whatever_their_unit_or_zone():
    references = column(DAYS[::3], "M8[ns]").apply(lambda days: days.dt.tz_localize("UTC"))
    tokyo = dt.timezone(dt.timedelta(hours=9))
    query = dt.datetime(2024, 1, 2, 9, tzinfo=tokyo)
    for queries in (column([query]), column([query], object), pl.DataFrame({"a": [query]})):
        assert_array_equal(gower(queries, references), [[0.25, 0.75]])
    centuries = column([dt.datetime(1700, 1, 1), dt.datetime(2200, 1, 1)], "M8[ns]")
    result = gower(column([dt.datetime(1950, 1, 1)], "M8[s]"), centuries)
    assert_allclose(result, [[0.5, 0.5]], rtol=1e-4)


def test_numbers_match_categories_by_value():
    expected = [[1, 1, 0], [1, 1, 1]]
    references = column([30, 20, 10], "category")
    for queries in (column([10, 11]), column([10.0, 11.0]), np.array([[10], [11]])):
        assert_array_equal(gower(queries, references), expected)
    assert_array_equal(gower(sparse.csr_array([[10], [0]]), references), expected)
    assert_array_equal(gower(column([10]), column(["none", 10])), [[1, 0]])
    # The references decide what a column is.
    for numbers in (column([30, 20, 10]), np.array([[30], [20], [10]])):
        assert_array_equal(gower(column([15], "category"), numbers), [[0.75, 0.25, 0.25]])


def test_strings_that_look_like_numbers_are_categories():
    for table in (np.array([["1"], ["2"], ["9"]]), [["1"], ["2"], ["9"]]):
        with pytest.warns(UserWarning, match="stored as text"):
            assert_array_equal(skdist.pdist(table, "gower"), [1, 1, 1])
    assert_array_equal(skdist.pdist([["a", 0], ["a", 1], ["a", 4]], "gower"), [1 / 8, 1 / 2, 3 / 8])


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, pd.NaT])
def test_a_column_with_nothing_in_it_suits_any_other(missing):
    full = TABLES["pandas"](XB)
    expected = gower(full.drop(columns=["town", "joined"]))
    empty = full.assign(town=missing, joined=missing)
    assert_same_bits([gower(empty, full), gower(full, empty), gower(empty)], [expected] * 3)


def test_rows_with_no_column_in_common_are_nan_and_warn():
    frame = pd.DataFrame({"a": [1, None, None], "b": [None, "x", None]})
    with pytest.warns(RuntimeWarning, match="missing"):
        result = gower(frame)
    assert_array_equal(result, np.where(np.diag([1, 1, 0]), 0, np.nan))


def test_a_constant_column_matches_or_differs():
    with pytest.warns(UserWarning, match="no range"):
        assert_array_equal(gower([[5], [5.5]], [[5], [5]]), [[0, 0], [1, 1]])


def test_infinity_does_not_enter_a_range():
    assert_array_equal(skdist.cdist([[1]], [[0], [4], [np.inf]], "gower"), [[0.25, 0.75, 1]])
    with rejected("infinity"):
        gower(pd.DataFrame({"a": [np.inf], "b": ["x"]}))


def test_each_batch_item_has_its_own_ranges():
    batch = np.stack([XA, 7 * XB])
    result = skdist.cdist(XA, batch, "gower", categorical=CATEGORICAL)
    for item, rows in zip(result, batch, strict=True):
        assert_accurate(item, XA, rows, "gower", categorical=CATEGORICAL)


@pytest.mark.parametrize(
    "categorical", [["age"], [1], [-5], np.arange(6) == 1, pd.Index(["age", "town"]), {"age"}]
)
def test_categorical_adds_columns_by_name_position_or_mask(categorical):
    result = gower(TABLES["pandas"](XA), TABLES["polars"](XB), categorical=categorical)
    assert_accurate(result, XA, XB, "gower", categorical=[1, *CATEGORICAL])


def test_ranges_and_weights_by_name_or_in_order():
    tables = TABLES["pandas"](XA), TABLES["pandas"](XB)
    ranges, w = [np.ptp(XB[:, 0]), 20, 0, 0, 0, 86_400], [1, 1, 3, 1, 0, 1]
    result = gower(*tables, ranges=ranges, w=w)
    assert_accurate(result, XA, XB, "gower", categorical=CATEGORICAL, ranges=ranges, w=w)
    for day in (dt.timedelta(1), np.timedelta64(1, "D"), pd.Timedelta("1D")):
        named = gower(*tables, ranges={"age": 20, "joined": day}, w={"colour": 3, "member": 0})
        assert_same_bits(named, result)
    labelled = pd.Series(w, tables[0].columns)[::-1]
    assert_same_bits(gower(*tables, ranges=[None, *ranges[1:]], w=labelled), result)


@pytest.mark.parametrize("mode", ["distance", "knn", "radius", "kernel"])
@pytest.mark.parametrize("kind", ["pandas_categories", "polars_enums", "rows"])
def test_the_transformer_learns_in_fit_alone(kind, mode):
    transformer = clone(make_transformer("gower", mode, radius=0.4)).fit(TABLES[kind](XB))
    assert transformer.n_features_in_ == 6
    learned = transformer.effective_metric_params_
    assert np.flatnonzero(learned["categorical"]).tolist() == CATEGORICAL
    assert learned["ranges"][0] == np.ptp(XB[:, 0])
    plain = make_transformer("gower", mode, radius=0.4, categorical=CATEGORICAL).fit(XB)
    # One query has no range of its own, and few categories.
    for rows in (XA, XA[:1]):
        result, expected = transformer.transform(TABLES[kind](rows)), plain.transform(rows)
        assert (result != expected).sum() == 0


def test_the_transformer_passes_scikit_learns_checks():
    check_estimator(make_transformer("gower"), on_skip=None)


def test_fit_copies_the_table():
    frame = TABLES["pandas_categories"](XB)
    transformer = make_transformer("gower").fit(frame)
    expected = transformer.transform(frame)
    original = frame.copy()
    frame.loc[0] = frame.loc[1]
    assert_same_bits(transformer.transform(original), expected)


def test_a_pickle_loads_without_pandas_or_polars(tmp_path):
    for kind in TABLES:
        stored = pickle.dumps(make_transformer("gower").fit(TABLES[kind](XB)))
        assert not pickled_names(stored, "pandas", "polars", "skdist._")
    (tmp_path / "model").write_bytes(stored)
    code = f"""
        import datetime, pickle, sys

        class Uninstalled:
            def find_spec(name, path, target=None):
                if name in ("pandas", "polars"):
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, Uninstalled)
        model = pickle.load(open("model", "rb"))
        print(model.transform({TABLES["rows"](XA[:2])!r}).tolist())
    """
    expected = gower(XA[:2], XB, categorical=CATEGORICAL)
    assert run_python(code, cwd=tmp_path) == str(expected.tolist())


def test_bad_input_names_its_cause():
    frame = TABLES["pandas"](XB)
    for keywords, patterns in [
        ({"categorical": ["weight"]}, ("categorical", "'weight'", "height")),
        ({"categorical": [6]}, ("categorical", "6")),
        ({"categorical": "age"}, ("categorical", "list")),
        ({"categorical": [True]}, ("categorical", "6 features")),
        ({"ranges": [1, 2]}, ("ranges", r"\(6,\)")),
        ({"ranges": {"age": -1}}, ("ranges", "non-negative")),
        ({"ranges": {"age": "wide"}}, ("ranges", "real numbers")),
        ({"w": {"size": 1}}, ("w", "'size'")),
    ]:
        with rejected(*patterns):
            gower(frame, **keywords)
    for change, patterns in [
        ({"age": "old"}, ("'age' of X", "categories", "numbers")),
        ({"town": 7}, ("'town' of X", "numbers", "categories")),
        ({"joined": 2024}, ("'joined' of X", "numbers", "times")),
        ({"age": 1j}, ("'age' of X", "complex")),
        ({"town": [[1]] * len(frame)}, ("'town' of X", "unhashable")),
    ]:
        with rejected(*patterns):
            gower(frame.assign(**change), frame)
    with rejected("another order"):
        gower(frame[frame.columns[::-1]], frame)
    with rejected("empty"):
        gower(frame[:0], frame)
    with rejected("range of column 0", "too large"):
        gower([[-1e308], [1e308]])
    with rejected("gower"):
        skdist.pairwise_distances(frame)


def test_empty_tables_give_empty_results():
    for kind in ("pandas", "polars"):
        frame = TABLES[kind](XB)
        assert skdist.cdist(frame[:0], frame, "gower").shape == (0, 31)
        assert skdist.cdist(frame, frame[:0], "gower").shape == (31, 0)
