"""What a release offered keeps working: its signatures, and the pickles that it saved.

A file in stored/ is never rewritten. To add those of a new release, run this module as a script
on that release's code, with its commit as the argument.
"""

import copy
import inspect
import json
import pickle
import sys
from operator import attrgetter
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.preprocessing import FunctionTransformer

import skdist

STORED = Path(__file__).parents[1] / "stored"
RELEASES = ["9c5f8b0", "1842883"]
RELEASES_WITH_SEARCH = RELEASES[1:]
"""Those that had NearestNeighbors and mode="connected"."""
NUMBERS = np.sin(np.arange(48.0) ** 2).reshape(12, 4)
TABLE = pd.DataFrame(
    {
        "size": [1.0, 4, np.nan, 2, 7],
        "colour": ["red", "blue", "red", "green", None],
        "born": pd.to_datetime(["2020-01-01", "2021-06-01", None, "2019-03-04", "2020-01-02"]),
        "wait": pd.to_timedelta([1, 20, 3, None, 5], unit="h"),
        "member": [True, False, True, True, False],
    }
)
LARGE_INTEGERS = pd.DataFrame({"id": 2**60 + np.arange(5) // 2, "size": [0.5, 0.5, 1, 2, 2]})
ON_NUMBERS = """
    sqrt log log1p exp expm1 sin cos minimum maximum floor fmod add subtract multiply divide
    negative arctan rint less less_equal equal not_equal absolute fabs positive greater
    greater_equal square reciprocal power float_power cbrt sign ceil remainder hypot fmin fmax
    log2 log10 exp2 tan arcsin arccos arctan2 sinh cosh tanh deg2rad radians isnan isinf
    isfinite
"""
ON_TRUTHS = """
    logical_and bitwise_and logical_or bitwise_or logical_not invert logical_xor bitwise_xor
"""
STORED_OPERATIONS = """
    abs add and atan constant cos div eq exp expm1 floor fmod le log log1p lt maximum minimum
    mul ne neg not or pow round scalar sin sqrt sub sum where x y
"""


def _every_operation(x, y, scale):
    u, v = abs(x) / 2 + 0.25, abs(y) / 4 + 0.125  # These are in the domain of every function.
    terms = [
        ufunc(*arguments[: ufunc.nin])
        for names, arguments in [(ON_NUMBERS, (u, v)), (ON_TRUTHS, (u < 0.5, v < 0.25))]
        for ufunc in (getattr(np, name) for name in names.split())
    ]
    return scale * sum(terms) + np.where(x < y, x, y) + np.clip(x, -0.5, 0.5)


def _kinds():
    """The metric's settings and the rows, for each kind of fitted estimator."""
    every = skdist.Metric(_every_operation, finish=np.sqrt, name="every")
    largest = skdist.Metric(lambda x, y: abs(x - y), reduce="max")
    return {
        "dense": ({"metric": "minkowski", "p": 3}, NUMBERS),
        "float32": ({"metric": "cosine"}, NUMBERS.astype(np.float32)),
        "learned V": ({"metric": "seuclidean"}, NUMBERS),
        "learned VI": ({"metric": "mahalanobis"}, NUMBERS),
        "weights": ({"metric_params": {"w": np.arange(4.0)}}, NUMBERS),
        "frame": ({}, pd.DataFrame(NUMBERS, columns=list("abcd"))),
        "large integers": ({"metric": "hamming"}, LARGE_INTEGERS),
        "masked": ({"metric": "nan_euclidean"}, np.ma.masked_greater(NUMBERS, 0.98)),
        "bfloat16": ({}, torch.from_numpy(NUMBERS).bfloat16()),
        "sparse matrix": ({"metric": "cityblock"}, sparse.csr_matrix(NUMBERS.clip(0))),
        "sparse array": ({"metric": "cosine"}, sparse.coo_array(NUMBERS.clip(0))),
        "table": ({"metric": "gower"}, TABLE),
        "bool": ({"metric": "jaccard"}, NUMBERS > 0),
        "bits": ({"metric": "dice", "metric_params": {"n_bits": 4}}, np.packbits(NUMBERS < 0.8, 1)),
        "precomputed": ({"metric": "precomputed"}, abs(NUMBERS @ NUMBERS.T)),
        "every operation": ({"metric": every, "metric_params": {"scale": 0.5}}, NUMBERS),
        "largest": ({"metric": largest}, NUMBERS),
    }


def _transformer_cases(kinds, *modes):
    return {
        f"{kind}, {mode}": ({**settings, "mode": mode, "n_neighbors": 2}, rows)
        for kind, (settings, rows) in kinds.items()
        for mode in modes
    }


KINDS = _kinds()
CASES = _transformer_cases(KINDS, "distance", "knn", "radius", "kernel")
SYMMETRIC_KINDS = {kind: case for kind, case in KINDS.items() if kind != "every operation"}
CONNECTED_CASES = _transformer_cases(SYMMETRIC_KINDS, "connected")
SEARCH_KINDS = KINDS | {
    "uint8": ({}, (NUMBERS * 127 + 128).astype(np.uint8)),
    "int8": ({"metric": "cityblock"}, (NUMBERS * 127).astype(np.int8)),
    "float16": ({"metric": "cosine"}, NUMBERS.astype(np.float16)),
}
GROWING_KINDS = [
    kind for kind in SEARCH_KINDS if kind not in ("precomputed", "table", "large integers")
]
"""Rows cannot be appended to a precomputed matrix, nor to a table of mixed columns."""
SEARCH_CASES = [(kind, "fitted") for kind in SEARCH_KINDS]
SEARCH_CASES += [(kind, "grown") for kind in GROWING_KINDS]
IMAGES = (np.arange(1100 * 40) ** 2 * 2654435761 % 65537 % 256).astype(np.uint8).reshape(-1, 40)
"""Enough rows of the whole uint8 range for an index of codes."""
FUNCTIONS = [name for name in skdist.__all__ if inspect.isfunction(getattr(skdist, name))]


def _some_of(rows):
    return rows.tocsr()[1:4] if sparse.issparse(rows) else rows[1:4]


def _transform(transformer, rows):
    result = transformer.transform(_some_of(rows))
    return result.toarray() if sparse.issparse(result) else np.asarray(result)


def _fit_search(kind, history):
    settings, rows = SEARCH_KINDS[kind]
    model = skdist.NearestNeighbors(n_neighbors=3, radius=0.6, **settings).fit(rows)
    return model.partial_fit(_some_of(rows)) if history == "grown" else model


def _search(model, kind):
    """The distances and indices of some rows' neighbours, and their radius graph."""
    queries = _some_of(SEARCH_KINDS[kind][1])
    distances, indices = model.kneighbors(queries)
    graph = model.radius_neighbors_graph(queries, mode="distance")
    return np.asarray(distances), np.asarray(indices), graph.toarray()


def _tolerance(expected):
    return 1e-5 if expected.dtype == np.float32 else 1e-13


def _signature(name):
    parameters = inspect.signature(attrgetter(name)(skdist)).parameters.values()
    return [[each.name, each.kind.name, repr(each.default)] for each in parameters]


def _files_of(releases):
    return [f"{release}.{suffix}" for release in releases for suffix in ("pickle", "joblib")]


def _load(file_name):
    path = STORED / file_name
    return joblib.load(path) if path.suffix == ".joblib" else pickle.loads(path.read_bytes())


@pytest.fixture(scope="module", params=_files_of(RELEASES))
def saved(request):
    return _load(request.param)


@pytest.fixture(scope="module", params=_files_of(RELEASES_WITH_SEARCH))
def saved_with_search(request):
    return _load(request.param)


@pytest.mark.parametrize("release", RELEASES)
def test_a_signature_only_gains_optional_keywords(release):
    for name, released in json.loads((STORED / f"{release}.json").read_text()).items():
        current = _signature(name)
        assert [each for each in current if each in released] == released, name
        for _, kind, default in (each for each in current if each not in released):
            is_optional = kind == "KEYWORD_ONLY" and default != repr(inspect.Parameter.empty)
            assert is_optional or kind == "VAR_KEYWORD", name


def _check_transformer(transformer, expected, settings, rows):
    fresh = skdist.PairwiseDistanceTransformer(**settings).fit(rows)
    np.testing.assert_equal(transformer.get_params(), fresh.get_params())
    assert vars(transformer).keys() == vars(fresh).keys()
    tolerance = _tolerance(expected)
    for each in (transformer, fresh, pickle.loads(pickle.dumps(transformer))):
        assert_allclose(_transform(each, rows), expected, tolerance, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_saved_transformer_loads_whole(saved, name):
    _check_transformer(*saved["transformers"][name], *CASES[name])


@pytest.mark.parametrize("name", CONNECTED_CASES)
def test_a_saved_connected_transformer_loads_whole(saved_with_search, name):
    _check_transformer(*saved_with_search["transformers"][name], *CONNECTED_CASES[name])


@pytest.mark.parametrize(("kind", "history"), SEARCH_CASES)
def test_a_saved_search_loads_whole(saved_with_search, kind, history):
    model, (distances, indices, graph) = saved_with_search["searches"][kind, history]
    fresh = _fit_search(kind, history)
    np.testing.assert_equal(model.get_params(), fresh.get_params())
    assert vars(model).keys() == vars(fresh).keys()
    assert model.n_samples_fit_ == fresh.n_samples_fit_
    tolerance = _tolerance(distances)
    for each in (model, fresh, pickle.loads(pickle.dumps(model))):
        found_distances, found_indices, found_graph = _search(each, kind)
        assert_allclose(found_distances, distances, tolerance, tolerance)
        assert_allclose(found_graph, graph, tolerance, tolerance)
        np.testing.assert_array_equal(found_indices, indices)


@pytest.mark.parametrize("kind", GROWING_KINDS)
def test_a_saved_search_can_grow(saved_with_search, kind):
    model = copy.deepcopy(saved_with_search["searches"][kind, "fitted"][0])
    model.partial_fit(_some_of(SEARCH_KINDS[kind][1]))
    _, (distances, indices, _) = saved_with_search["searches"][kind, "grown"]
    found_distances, found_indices, _ = _search(model, kind)
    assert_allclose(found_distances, distances, _tolerance(distances), _tolerance(distances))
    np.testing.assert_array_equal(found_indices, indices)


def test_a_saved_search_of_images_finds_the_true_neighbours(saved_with_search):
    """The release that saved it did not, but its pickle holds the right rows."""
    queries = IMAGES[:50]
    squares = ((queries[:, None].astype(int) - IMAGES) ** 2).sum(axis=2)
    indices = saved_with_search["images"].kneighbors(queries, return_distance=False)
    np.testing.assert_array_equal(indices, np.argsort(squares, axis=1, kind="stable")[:, :5])


def test_a_saved_metric_holds_every_operation(saved):
    transformer, _ = saved["transformers"]["every operation, distance"]
    operations = {node[0] for node in transformer.metric.__getstate__()["nodes"]}
    assert operations == set(STORED_OPERATIONS.split())
    expected = np.sqrt(_every_operation(NUMBERS[:, None], NUMBERS, 2).sum(axis=2))
    assert_allclose(skdist.cdist(NUMBERS, NUMBERS, transformer.metric, scale=2), expected, 1e-13)


def test_saved_functions_are_found(saved):
    assert len(saved["functions"]) >= 13
    for name, function in saved["functions"].items():
        assert function is getattr(skdist, name)
    assert_allclose(saved["step"].transform(NUMBERS), skdist.pairwise_distances(NUMBERS))


def _public_names():
    """Every public callable, and the public methods that skdist's own classes define."""
    names = [name for name in skdist.__all__ if callable(getattr(skdist, name))]
    for name in ("NearestNeighbors", "PairwiseDistanceTransformer"):
        methods = [each for each in vars(getattr(skdist, name)) if not each.startswith("_")]
        names += [f"{name}.{method}" for method in methods]
    for module in ("pairwise", "torch"):
        names += [f"{module}.{name}" for name in getattr(skdist, module).__all__]
    return names


def _save_release(commit):
    transformers = {}
    for name, (settings, rows) in (CASES | CONNECTED_CASES).items():
        transformer = skdist.PairwiseDistanceTransformer(**settings).fit(rows)
        transformers[name] = transformer, _transform(transformer, rows)
    searches = {}
    for kind, history in SEARCH_CASES:
        model = _fit_search(kind, history)
        searches[kind, history] = model, _search(model, kind)
    content = {
        "transformers": transformers,
        "searches": searches,
        "images": skdist.NearestNeighbors().fit(IMAGES),
        "functions": {name: getattr(skdist, name) for name in FUNCTIONS},
        "step": FunctionTransformer(skdist.pairwise_distances),
    }
    with (STORED / f"{commit}.pickle").open("xb") as file:
        pickle.dump(content, file, 4)
    with (STORED / f"{commit}.joblib").open("xb") as file:
        joblib.dump(content, file)
    lines = [f'"{name}": {json.dumps(_signature(name))}' for name in _public_names()]
    with (STORED / f"{commit}.json").open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    _save_release(sys.argv[1])
