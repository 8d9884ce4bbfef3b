"""``KNNImputer`` fills in scikit-learn's values."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import impute

import skdist
from helpers import assert_same_bits, memory_allowed, peak_memory, rejected
from samples import normal
from skdist import KNNImputer
from skdist._estimators import donors


def with_gaps(n_rows, shares, seed=0):
    """Return rows in which each column lacks its share of the values."""
    X = normal(n_rows, len(shares), seed=seed)
    X[np.random.default_rng(seed).random(X.shape) < shares] = np.nan
    return X


# The columns are full, ordinary, nearly empty, and empty.
SHARES = [0, 0.1, 0.3, 0.5, 0.9, 0.99, 1]


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: 1 / (1 + distances)])
@pytest.mark.parametrize("k", [1, 4, 500])
@pytest.mark.parametrize("flag", [False, True])
def test_the_values_are_scikit_learns(weights, k, flag):
    X = with_gaps(200, SHARES)
    queries = with_gaps(60, [0.6] * len(SHARES), seed=1)
    queries[0] = np.nan
    settings = {"add_indicator": flag, "keep_empty_features": flag}
    ours = KNNImputer(n_neighbors=k, weights=weights, **settings).fit(X)
    theirs = impute.KNNImputer(n_neighbors=k, weights=weights, **settings).fit(X)
    for rows in (queries, X):
        np.testing.assert_allclose(ours.transform(rows), theirs.transform(rows), atol=1e-9)
    assert_same_bits(X, with_gaps(200, SHARES))
    # scikit-learn leaves out the name of an empty column, even if it keeps the column.
    names = ours.get_feature_names_out().tolist()
    assert len(names) == ours.transform(X).shape[1]
    assert [name for name in names if name != "x6"] == theirs.get_feature_names_out().tolist()
    assert_same_bits(ours.transform(X), ours.set_params(working_memory=0.02).transform(X))


def test_only_cells_that_are_short_of_donors_are_searched_again():
    with mock.patch.object(donors, "_search", side_effect=donors._search) as spy:
        KNNImputer().fit_transform(with_gaps(200, [0, 0.1, 0.1]))
        assert spy.call_count == 1
        KNNImputer().fit_transform(with_gaps(200, [0, 0.1, 0.9]))
        assert spy.call_count == 3


def test_one_row_and_equal_rows():
    assert KNNImputer().fit([[1, 2]]).transform([[np.nan, 7]]).tolist() == [[1, 7]]
    X = np.ones((40, 2))
    X[:, 1] = np.arange(40)
    # All donors tie at 0, so the first five count, and equally.
    assert KNNImputer(weights="distance").fit(X).transform([[1, np.nan]]).tolist() == [[1, 2]]


def test_every_way_to_mark_a_missing_value():
    X = with_gaps(50, SHARES[:4])
    expected = KNNImputer(add_indicator=True).fit_transform(X)
    forms = [
        (-1, np.nan_to_num(X, nan=-1)),
        (pd.NA, pd.DataFrame(X).astype("Float64")),
        (None, np.where(np.isnan(X), None, X)),
        (np.nan, np.ma.array(np.nan_to_num(X), mask=np.isnan(X))),
    ]
    for marker, rows in forms:
        filled = KNNImputer(missing_values=marker, add_indicator=True).fit_transform(rows)
        np.testing.assert_array_equal(filled, expected)


def test_gower_learns_its_ranges_in_fit():
    X = with_gaps(60, [0, 0, 0.3]) * [1, 1000, 1]
    queries = X[np.isnan(X[:, 2])]
    complete = ~np.isnan(X[:, 2])
    nearest = skdist.pairwise_distances(queries, X, "gower")[:, complete].argmin(axis=1)
    filled = KNNImputer(n_neighbors=1, metric="gower").fit(X).transform(queries)
    assert_same_bits(filled[:, 2], X[complete, 2][nearest])


def test_only_copy_false_fills_in_place():
    X = with_gaps(30, [0, 0.3])
    expected = KNNImputer().fit_transform(X)
    assert np.isnan(X).any()
    assert KNNImputer(copy=False).fit_transform(X) is X
    assert_same_bits(X, expected)


def test_frames_come_back_as_frames():
    frame = pd.DataFrame(with_gaps(30, [0, 0.3, 1]), columns=list("abc"), index=range(5, 35))
    models = KNNImputer(add_indicator=True), impute.KNNImputer(add_indicator=True)
    frames = [model.set_output(transform="pandas").fit_transform(frame) for model in models]
    pd.testing.assert_frame_equal(*frames)


def test_no_matrix_is_held():
    X = with_gaps(4000, [0, 0.3, 0.9])
    _, peak = peak_memory(lambda: KNNImputer(working_memory=1).fit_transform(X))
    assert peak < memory_allowed(1)


ROWS = with_gaps(20, [0, 0.3])


@pytest.mark.parametrize(
    ("settings", "X", "patterns"),
    [
        ({"metric": "euclidean"}, ROWS, ["euclidean", "missing", "nan_euclidean"]),
        ({"metric": "gower", "metric_params": {"categorical": [0]}}, ROWS, ["categorical"]),
        ({"metric_params": {"missing_values": 0}}, ROWS, ["missing_values"]),
        ({"metric_params": {"p": 1}}, ROWS, ["'p'"]),
        ({"missing_values": "?"}, ROWS, ["missing_values"]),
        ({"missing_values": -1}, ROWS, ["NaN"]),
        ({"n_neighbors": 0}, ROWS, ["n_neighbors"]),
        ({"weights": np.zeros_like}, ROWS, ["zero weights"]),
        ({"dtype": np.float32}, ROWS * 1e100, ["too large"]),
        ({}, [[np.inf, 1]], ["infinity"]),
        ({}, sparse.csr_array(ROWS), ["sparse"]),
    ],
)
def test_bad_input_is_named(settings, X, patterns):
    with rejected(*patterns):
        KNNImputer(**settings).fit_transform(X)
