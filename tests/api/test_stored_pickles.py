"""Transformers that were saved by earlier formats keep loading, and give the same results.

A file in stored/ is never rewritten. When the format changes, run this module as a script to add
one for the new format.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import skdist
from helpers import PublicUnpickler, rejected
from skdist._fitted import _FORMAT, _FORMAT_KEY

STORED = Path(__file__).parents[1] / "stored"
NUMBERS = np.sin(np.arange(36.0) ** 2).reshape(12, 3)
TABLE = pd.DataFrame({"size": [1.0, 4, np.nan, 2], "colour": ["red", "blue", "red", "green"]})
OWN = skdist.Metric(lambda x, y: np.log1p(abs(x - y)), finish=np.sqrt, name="own")
CASES = {
    "distance": ({"metric": "minkowski", "p": 3}, NUMBERS),
    "knn": ({"metric": "mahalanobis", "mode": "knn", "n_neighbors": 2}, NUMBERS),
    "radius": ({"metric": "seuclidean", "mode": "radius", "radius": 2}, NUMBERS),
    "kernel": ({"metric": OWN, "mode": "kernel"}, pd.DataFrame(NUMBERS, columns=list("abc"))),
    "sparse": ({"metric": "cityblock"}, sparse.csr_matrix(NUMBERS.clip(0))),
    "table": ({"metric": "gower"}, TABLE),
}


def fit(name):
    settings, data = CASES[name]
    return skdist.PairwiseDistanceTransformer(**settings).fit(data)


def transform(transformer, name):
    result = transformer.transform(CASES[name][1][1:4])
    return result.toarray() if sparse.issparse(result) else result


@pytest.mark.parametrize("version", range(1, _FORMAT + 1))
@pytest.mark.parametrize("name", CASES)
def test_a_stored_transformer_loads_whole(name, version):
    with (STORED / f"format_{version}.pickle").open("rb") as file:
        transformer, expected = PublicUnpickler(file).load()[name]
    fresh = fit(name)
    assert transformer.get_params() == fresh.get_params()
    assert vars(transformer).keys() == vars(fresh).keys()
    assert_allclose(transform(transformer, name), expected, rtol=1e-13, atol=1e-13)
    assert_allclose(transform(fresh, name), expected, rtol=1e-13, atol=1e-13)


def test_a_pickle_from_a_later_release_is_refused():
    state = fit("distance").__getstate__() | {_FORMAT_KEY: _FORMAT + 1}
    with rejected("newer", "[Uu]pgrade", error=ValueError):
        skdist.PairwiseDistanceTransformer().__setstate__(state)


if __name__ == "__main__":
    with (STORED / f"format_{_FORMAT}.pickle").open("xb") as target:
        pickle.dump({name: (fit(name), transform(fit(name), name)) for name in CASES}, target, 4)
