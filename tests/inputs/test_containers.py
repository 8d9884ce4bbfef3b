"""No container is read with another meaning than its owner's."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import skdist
from helpers import FUNCTIONS, assert_same_bits, make_transformer, outputs, rejected, run_python
from samples import normal
from skdist._inputs.sparse import SparseOperand

pytestmark = pytest.mark.filterwarnings("ignore:.*feature names")


def polars_arrays(rows):
    return pl.Series("e", rows, pl.Array(pl.Float64, 2))


def arrow_fixed(rows):
    return pa.array(rows, pa.list_(pa.float64(), 2))


def pandas_arrays(rows):
    return pd.Series([row and np.array(row, float) for row in rows], name="e")


EMBEDDINGS = {
    "polars_array": polars_arrays,
    "polars_array_frame": lambda rows: polars_arrays(rows).to_frame(),
    "polars_list": lambda rows: pl.Series(rows, dtype=pl.List(pl.Float64)),
    "polars_list_frame": lambda rows: pl.DataFrame({"e": rows}),
    "pandas_arrays": pandas_arrays,
    "pandas_arrays_frame": lambda rows: pandas_arrays(rows).to_frame(),
    "pandas_lists": pd.Series,
    "pandas_arrow": lambda rows: pd.arrays.ArrowExtensionArray(arrow_fixed(rows)),
    "pandas_arrow_frame": lambda rows: pa.table({"e": rows}).to_pandas(types_mapper=pd.ArrowDtype),
    "arrow_array": arrow_fixed,
    "arrow_table": lambda rows: pa.table({"e": arrow_fixed(rows)}),
    "arrow_batch": lambda rows: pa.record_batch({"e": rows}),
    "object_array": lambda rows: np.fromiter(rows, object),
}
each_embedding = pytest.mark.parametrize("wrap", EMBEDDINGS.values(), ids=EMBEDDINGS)
FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
each_frame = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)


@each_embedding
def test_a_column_of_rows_is_a_matrix(wrap):
    rows = [[1, 0], [0, 2], [3, 4]]
    nearest, _ = skdist.kneighbors(wrap(rows), n_neighbors=1)
    assert_allclose(nearest.ravel(), np.sqrt([5, 5, 13]))
    for function in FUNCTIONS:
        expected = outputs(function, rows, rows[::-1])
        assert_same_bits(outputs(function, wrap(rows), wrap(rows[::-1])), expected)
    assert_array_equal(skdist.pdist(wrap(rows), lambda x, y: max(x) + len(y)), [3, 3, 4])


@each_embedding
def test_a_missing_row_or_entry_is_nan(wrap):
    result = skdist.cdist(wrap([[0, 0], None, [3, 4], [None, 1]]), [[0, 0]])
    assert_array_equal(result.ravel(), [0, np.nan, 5, np.nan])


def test_a_column_of_float32_rows_gives_float32():
    X = normal(5, 2, dtype=np.float32)
    gap = pl.Series([*X.tolist(), None], dtype=pl.Array(pl.Float32, 2))
    for column in (pl.DataFrame({"e": X}), pd.Series(list(X)), pa.table({"e": list(X)})):
        assert_same_bits(skdist.pdist(column), skdist.pdist(X))
    assert_same_bits(skdist.cdist(gap, X)[:5], skdist.cdist(X, X))


@each_frame
@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"odd": [[1, 2], [3, 4]], "b": [1, 2]}, ["other columns"]),
        ({"odd": [[1, 2], [3]]}, ["length"]),
        ({"odd": [[[1], [2]], [[3], [4]]]}, ["one row"]),
        ({"odd": [["1", "2"], ["3", "4"]]}, ["numbers"]),
        ({"odd": [{"x": 1, "y": 2}, {"x": 3, "y": 4}]}, ["struct|dict"]),
    ],
    ids=["beside_others", "ragged", "matrices", "strings", "structs"],
)
def test_any_other_nested_column_is_refused_by_name(frame, columns, words):
    for function in ("cdist", "kneighbors"):
        with rejected("'odd'", *words):
            outputs(function, frame(columns), frame(columns))
    with rejected("'odd'", "hashable"):
        skdist.pdist(frame(columns), "gower")


def test_a_column_of_matrices_is_not_taken_for_a_batch():
    column = pl.Series(normal(3, 2, 2))
    for given in (column, column.to_frame(), pd.Series(list(normal(3, 2, 2)))):
        with rejected("one row", error=TypeError):
            skdist.pdist(given)
    assert_array_equal(skdist.pdist(column, lambda x, y: np.ndim(x)), [2, 2, 2])


def test_a_column_of_objects_is_not_judged_by_its_first_cells():
    frame = pd.DataFrame({"odd": pd.Series(["a"] * 150 + [[1]], dtype=object)})
    with rejected("'odd'", "hashable", error=TypeError):
        skdist.pdist(frame, "gower")


def test_a_map_and_an_empty_column():
    with rejected("'odd'", "one row", error=TypeError):
        skdist.pdist(pa.table({"odd": pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8()))}))
    assert skdist.cdist(polars_arrays([]).to_frame(), [[0, 0]]).shape == (0, 1)


@each_frame
def test_a_function_gets_nested_cells_as_they_are(frame):
    table = frame({"tags": [[1, 2], [3, 4]], "size": [5, 7]})
    assert skdist.pdist(table, lambda x, y: sum(x[0]) + y[1]) == [10]


@pytest.mark.parametrize("frame", [pl.DataFrame, pa.table, pa.record_batch])
def test_every_library_has_its_column_names_checked(frame):
    X, swapped = frame({"a": [0, 1], "b": [0.0, 10]}), frame({"b": [0.0, 10], "a": [0, 1]})
    assert_array_equal(skdist.cdist(X, X, "cityblock"), [[0, 11], [11, 0]])
    for other in (X, pd.DataFrame({"a": [0], "b": [1]})):
        with rejected("order", error=ValueError):
            skdist.cdist(other, swapped)
    with rejected("order", error=ValueError):
        make_transformer().fit(X).transform(swapped)


def test_a_shared_name_that_moved_is_warned_of():
    X, Y = normal(2, 4, 3)
    left = pd.DataFrame(X, columns=["ant", "bee", "fly"])
    with pytest.warns(UserWarning, match=r"by position.*\['bee', 'fly'\]"):
        result = skdist.cdist(left, pd.DataFrame(Y, columns=["bee", "fly", "wasp"]))
    assert_same_bits(result, skdist.cdist(X, Y))
    with warnings.catch_warnings(action="error"):
        skdist.cdist(left, pd.DataFrame(Y, columns=["ant", "bee", "wasp"]))


def test_a_name_may_stand_twice():
    frame = pd.DataFrame([[0, 0.0], [3, 4.0]], columns=["a", "a"])
    assert (skdist.pdist(frame), skdist.pdist(frame, "gower")) == (5, 1)


def test_gower_reads_every_library_alike():
    table = pa.table(
        {
            "count": [1, None, 5],
            "when": pa.array([0, 10**9, 4 * 10**9], pa.timestamp("ns", "Europe/Oslo")),
            "day": pa.array([0, 1, None], pa.date32()),
            "town": pa.array(["Oslo", None, "Lima"]).dictionary_encode(),
            "flag": [True, None, True],
            "word": ["a", "a", "b"],
        }
    )
    expected = [(1 / 4 + 1) / 3, 4 / 5, (3 / 4 + 1) / 2]
    backed = table.to_pandas(types_mapper=pd.ArrowDtype)
    for frame in (table, table.to_batches()[0], table.to_pandas(), backed, pl.from_arrow(table)):
        assert_allclose(skdist.pdist(frame, "gower"), expected, 1e-15)


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128], ids=str)
def test_gower_takes_128_bit_integers(dtype):
    frame = pl.DataFrame({"a": pl.Series([0, 2**100, 2**102, None], dtype=dtype), "b": [1] * 4})
    assert_array_equal(skdist.cdist(frame[:1], frame, "gower"), [[0, 1 / 8, 1 / 2, 0]])


@each_frame
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_labelled_parameter_matches_by_label(frame, function):
    columns = {"a": [0.0, 1], "b": [0.0, 10]}
    X, plain = frame(columns), np.transpose(list(columns.values()))
    VI = pd.DataFrame([[2, 1], [1, 4]], index=["b", "a"], columns=["b", "a"])
    for metric, name, labelled, positional in [
        ("euclidean", "w", pd.Series({"b": 0, "a": 1}), [1, 0]),
        ("euclidean", "w", {"b": 0, "other": 5, "a": 1}, [1, 0]),
        ("seuclidean", "V", pd.Series({"b": 4, "a": 1}), [1, 4]),
        ("mahalanobis", "VI", VI, [[4, 1], [1, 2]]),
    ]:
        expected = outputs(function, plain, plain, metric, **{name: positional})
        assert_same_bits(outputs(function, X, X, metric, **{name: labelled}), expected)


def test_labels_that_do_not_name_every_column():
    frame = pd.DataFrame({"a": [0, 1], "b": [0, 10]})
    assert skdist.pdist(frame, w=pd.Series({"b": 0, "a": 1})) == 1
    assert skdist.pdist(frame, w=pd.Series([0, 1])) == 10
    assert skdist.pdist(frame.set_axis([1, 0], axis=1), w=pd.Series([0, 1])) == 1
    with rejected(r"\bw\b", "labels", "'a'", error=ValueError):
        skdist.pdist(frame, w=pd.Series({"b": 0, "c": 1}))
    with rejected(r"\bw\b", "twice", error=ValueError):
        skdist.pdist(frame, w=pd.Series([1, 2, 3], ["a", "b", "a"]))


def test_a_sparse_frame_stays_sparse(monkeypatch):
    matrix = sparse.random_array((9, 400), density=0.02, random_state=np.random.default_rng(0))
    frame = pd.DataFrame(matrix.toarray()).astype(pd.SparseDtype(float, 0))
    monkeypatch.setattr(SparseOperand, "read", lambda *_: pytest.fail("A block was made dense."))
    for function in FUNCTIONS:
        assert_same_bits(outputs(function, frame, frame), outputs(function, matrix, matrix))
    assert sparse.issparse(make_transformer().fit(frame)._references)
    with rejected("order", error=ValueError):
        skdist.cdist(frame, frame.iloc[:, ::-1])


@pytest.mark.parametrize(("fill", "expected"), [(np.nan, np.nan), (3, 5)])
def test_a_fill_value_other_than_zero_is_a_value(fill, expected):
    frame = pd.DataFrame([[fill, 4], [0, 0]]).astype(pd.SparseDtype(float, fill))
    assert_array_equal(skdist.pdist(frame), [expected])


class Annotated:
    """Like an AnnData, it has a shape, and gives another of itself for any index."""

    shape, obsm = (3, 2), None

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self


class Compressed(Annotated):
    """Like a pydata sparse array, it refuses to be made dense unasked."""

    dtype, tocsr = np.dtype(float), None

    def __array__(self, *args, **kwargs):
        raise RuntimeError("Cannot convert a sparse array to dense automatically.")


class Shapes(pd.Series):
    get_coordinates = None


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (Annotated(), ["Annotated", r"\.X\b"]),
        (Compressed(), ["Compressed", r"\.tocsr\(\)"]),
        (Shapes([range, range]), ["Shapes", r"\.get_coordinates\(\)"]),
        ([torch.ones(2, requires_grad=True)] * 2, ["list", "Tensor", r"torch\.stack"]),
        ([object(), object()], ["list", "object"]),
    ],
    ids=["anndata", "pydata_sparse", "geoseries", "tensors", "objects"],
)
def test_whatever_is_left_is_named_with_its_remedy(bad, words):
    for metric in ("euclidean", "gower"):
        for function in FUNCTIONS:
            with rejected(r"\bXA? is", *words, error=TypeError):
                outputs(function, bad, normal(3, 2), metric)


def test_an_error_in_a_function_of_objects_names_the_object_array():
    class Fingerprint(bytearray):
        def ones(self):
            return sum(self)

    def gap(a, b):
        return abs(a.ones() - b.ones())

    prints = [Fingerprint([1, 1]), Fingerprint([0, 1])]
    with pytest.raises(AttributeError, match=r"(?s)Fingerprint.*np\.fromiter\(X, object\)"):
        skdist.pairwise_distances(prints, metric=gap)
    assert skdist.pairwise_distances(np.fromiter(prints, object), metric=gap)[0, 1] == 1


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_bits_in_the_other_order_are_warned_of(metric):
    bits = np.ones((2, 11), bool)
    with pytest.warns(UserWarning, match="n_bits=11.*bitorder='little'"):
        skdist.pdist(np.packbits(bits, axis=1, bitorder="little"), metric, n_bits=11)
    with warnings.catch_warnings(action="error"):
        assert skdist.pdist(np.packbits(bits, axis=1), metric, n_bits=11) == 0


def test_a_fitted_table_pickles_without_its_library():
    stored = pickle.dumps(make_transformer("gower").fit(pa.table({"a": [1, 2], "b": ["x", "y"]})))
    assert b"narwhals" not in stored and b"pyarrow" not in stored


def test_arrays_and_plain_frames_do_not_import_narwhals():
    run_python("""
        import sys, numpy as np, pandas as pd, skdist
        for X in ([[0.0], [1.0]], np.eye(2), pd.DataFrame(np.eye(2))):
            skdist.pdist(X, working_memory=1)
        assert "narwhals" not in sys.modules
    """)
