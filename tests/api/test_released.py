"""What a release offered keeps working: its signatures, and the pickles that it saved.

A file in stored/ is never rewritten. To add those of a new release, run this module as a script
on that release's code, with its commit as the argument.
"""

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
RELEASES = ["9c5f8b0"]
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


def _cases():
    """The settings of a transformer, and its rows, by name."""
    every = skdist.Metric(_every_operation, finish=np.sqrt, name="every")
    largest = skdist.Metric(lambda x, y: abs(x - y), reduce="max")
    kinds = {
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
    return {
        f"{kind}, {mode}": ({**settings, "mode": mode, "n_neighbors": 2}, rows)
        for kind, (settings, rows) in kinds.items()
        for mode in ("distance", "knn", "radius", "kernel")
    }


CASES = _cases()
FUNCTIONS = [name for name in skdist.__all__ if inspect.isfunction(getattr(skdist, name))]


def _transform(transformer, name):
    rows = CASES[name][1]
    result = transformer.transform(rows.tocsr()[1:4] if sparse.issparse(rows) else rows[1:4])
    return result.toarray() if sparse.issparse(result) else np.asarray(result)


def _signature(name):
    parameters = inspect.signature(attrgetter(name)(skdist)).parameters.values()
    return [[each.name, each.kind.name, repr(each.default)] for each in parameters]


@pytest.fixture(
    scope="module", params=[f"{each}.{how}" for each in RELEASES for how in ("pickle", "joblib")]
)
def saved(request):
    path = STORED / request.param
    return joblib.load(path) if path.suffix == ".joblib" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize("release", RELEASES)
def test_a_signature_only_gains_optional_keywords(release):
    for name, released in json.loads((STORED / f"{release}.json").read_text()).items():
        current = _signature(name)
        assert [each for each in current if each in released] == released, name
        for _, kind, default in (each for each in current if each not in released):
            is_optional = kind == "KEYWORD_ONLY" and default != repr(inspect.Parameter.empty)
            assert is_optional or kind == "VAR_KEYWORD", name


@pytest.mark.parametrize("name", CASES)
def test_a_saved_transformer_loads_whole(saved, name):
    (transformer, expected), (settings, rows) = saved["transformers"][name], CASES[name]
    fresh = skdist.PairwiseDistanceTransformer(**settings).fit(rows)
    np.testing.assert_equal(transformer.get_params(), fresh.get_params())
    assert vars(transformer).keys() == vars(fresh).keys()
    tolerance = 1e-5 if expected.dtype == np.float32 else 1e-13
    for each in (transformer, fresh, pickle.loads(pickle.dumps(transformer))):
        assert_allclose(_transform(each, name), expected, tolerance, tolerance)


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


if __name__ == "__main__":
    fitted = {
        name: skdist.PairwiseDistanceTransformer(**settings).fit(rows)
        for name, (settings, rows) in CASES.items()
    }
    content = {
        "transformers": {name: (each, _transform(each, name)) for name, each in fitted.items()},
        "functions": {name: getattr(skdist, name) for name in FUNCTIONS},
        "step": FunctionTransformer(skdist.pairwise_distances),
    }
    with (STORED / f"{sys.argv[1]}.pickle").open("xb") as file:
        pickle.dump(content, file, 4)
    with (STORED / f"{sys.argv[1]}.joblib").open("xb") as file:
        joblib.dump(content, file)
    methods = [
        f"PairwiseDistanceTransformer.{each}" for each in ("fit", "transform", "fit_transform")
    ]
    names = [*FUNCTIONS, "Metric", "PairwiseDistanceTransformer", *methods]
    lines = [f'"{n}": {json.dumps(_signature(n))}' for n in [*names, "torch.cdist", "torch.pdist"]]
    with (STORED / f"{sys.argv[1]}.json").open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
