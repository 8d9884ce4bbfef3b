"""Appending changes no value, old or new, for any two dtypes and containers."""

import itertools
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from helpers import rejected
from skdist import NearestNeighbors
from skdist._inputs import appending
from skdist._inputs.convert import as_operand

DTYPES = [np.dtype(code) for code in ("?", *"bBhHiIqQefdg", ">i8", ">f4")]
HAS_LONG_DOUBLE = np.finfo(np.longdouble).nmant >= 63


def extremes(dtype):
    """Two rows of the values that a conversion is most likely to change."""
    if dtype.kind == "b":
        return np.array([[True, False], [False, True]])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        return np.array([[1 + info.eps, 0], [-0.5, 1024]], dtype)
    info = np.iinfo(dtype)
    return np.array([[info.max, 0], [info.max - 1, info.min + 1]], dtype)


def as_sparse(rows):
    is_storable = rows.dtype.isnative and rows.dtype != np.float16
    return sparse.csr_array(rows) if is_storable else rows


def as_masked(rows):
    return np.ma.array(rows, mask=False)


CONTAINERS = [np.asarray, as_sparse, as_masked]


def exact(rows):
    rows = rows.toarray() if sparse.issparse(rows) else np.asarray(rows)
    if rows.dtype.kind == "f":
        return [[Fraction(*value.as_integer_ratio()) for value in row] for row in rows]
    return rows.tolist()


def joined(*parts):
    appender, rows = appending.Appender(), parts[0]
    for part in parts[1:]:
        operands = (as_operand(each, "X", batched=False) for each in (rows, part))
        rows = appender.joined(*operands)
    return rows


@pytest.mark.skipif(not HAS_LONG_DOUBLE, reason="no dtype holds both int64 and uint64")
@pytest.mark.parametrize("new_kind", CONTAINERS)
@pytest.mark.parametrize("old_kind", CONTAINERS)
def test_every_pair_of_dtypes_keeps_every_value(old_kind, new_kind):
    for old_dtype, new_dtype in itertools.product(DTYPES, repeat=2):
        old, new = extremes(old_dtype), extremes(new_dtype)
        found = joined(old_kind(old), new_kind(new), old_kind(old))
        assert exact(found) == exact(old) + exact(new) + exact(old), (old_dtype, new_dtype)


def test_rows_are_widened_no_further_than_their_values_need():
    large, small = np.array([[2**62 + 1]]), np.array([[3]])
    assert joined(small, small / 2).dtype == np.float64
    assert joined(large, small.astype("u8")).dtype == np.int64
    assert joined(large, small.astype("f8")).dtype == np.int64
    assert joined(large, np.array([[2**63 + 1]], "u8")).dtype == np.uint64


def test_values_that_no_dtype_holds_are_refused(monkeypatch):
    # As on a platform whose long double is float64.
    monkeypatch.setattr(appending, "_WIDE_DTYPES", (np.dtype("i8"), np.dtype("u8")))
    model = NearestNeighbors(metric="hamming").fit([[2**62 + 1]])
    with rejected(r"2\*\*53", "call fit"):
        model.partial_fit([[0.5]])
    assert model.n_samples_fit_ == 1


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array, pd.DataFrame, as_masked])
@pytest.mark.parametrize(
    "new",
    [
        np.array([[7, 7]], "u8"),
        np.array([[2**63 + 1, 7]], "u8"),
        np.array([[0.5, 7]]),
        pd.DataFrame({0: [2**62 + 9], 1: [0.5]}),
    ],
    ids=["small", "large", "fraction", "frame"],
)
def test_hamming_still_tells_large_integers_apart(kind, new):
    old = 2**62 + np.array([[0, 1], [1, 1], [2, 3]])
    model = NearestNeighbors(metric="hamming").fit(kind(old))
    if not HAS_LONG_DOUBLE and np.asarray(new).dtype.kind == "f":
        with rejected("cannot be appended"):
            model.partial_fit(new)
        return
    model.partial_fit(new)
    for each in (model, pickle.loads(pickle.dumps(model))):
        distances, indices = each.kneighbors(old[1:2], 4)
        assert (distances.tolist(), indices.tolist()) == ([[0, 0.5, 1, 1]], [[1, 0, 2, 3]])
        assert each.kneighbors(new, 2)[0].tolist() == [[0, 1]]


@pytest.mark.parametrize("values", [[True, True], np.float32([1, 2**-30])])
def test_duplicate_sparse_entries_keep_their_sum(values):
    old = sparse.csr_array((values, [0, 0], [0, 2]), shape=(1, 2))
    model = NearestNeighbors(metric="cityblock", dtype="f8").fit(old).partial_fit([[0, 5.5]])
    assert model.kneighbors([[0, 0]], 2)[0].tolist() == [[1, 5.5]]


def test_a_missing_value_stays_missing_among_sparse_rows():
    found = joined(sparse.csr_array([[1, 0]]), np.ma.array([[2, 3]], mask=[[False, True]]))
    np.testing.assert_array_equal(found.toarray(), [[1, 0], [2, np.nan]])


def test_numbers_do_not_become_text():
    model = NearestNeighbors(metric=lambda a, b: float((a != b).sum())).fit([[1, 2]])
    distances, indices = model.partial_fit([["1", "2"]]).kneighbors([[1, 2]], 2)
    assert (distances.tolist(), indices.tolist()) == ([[0, 2]], [[0, 1]])
