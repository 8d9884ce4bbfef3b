"""Estimators that were saved in each format keep loading, and give the same results.

A file in stored/ is never rewritten. When the format changes, make ``served`` use what is new, and
run this module as a script to add a file for the new format.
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
from skdist._fitted.rows import FORMAT_KEY, NEWEST_FORMAT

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


@pytest.mark.parametrize("name", CASES)
def test_a_stored_transformer_loads_whole(name):
    with (STORED / "format_1.pickle").open("rb") as file:
        transformer, expected = PublicUnpickler(file).load()[name]
    fresh = fit(name)
    assert transformer.get_params() == fresh.get_params()
    assert vars(transformer).keys() == vars(fresh).keys()
    assert_allclose(transform(transformer, name), expected, rtol=1e-13, atol=1e-13)
    assert_allclose(transform(fresh, name), expected, rtol=1e-13, atol=1e-13)


def served(rows):
    """Return a search with groups, appended rows and removed ones, which need format 2."""
    model = skdist.NearestNeighbors(n_neighbors=3).fit(rows[:9], groups=list("abcabcabc"))
    return model.partial_fit(rows[9:], groups=list("dda")).remove([0, 4, 10])


def in_own_group(model):
    return model.kneighbors(among="same", max_distance=np.inf)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_a_stored_search_keeps_its_groups_and_removals(container):
    with (STORED / "format_2.pickle").open("rb") as file:
        model = PublicUnpickler(file).load()[container.__name__]
    fresh = served(container(NUMBERS))
    assert vars(model).keys() == vars(fresh).keys()
    for each in (model, fresh):
        each.partial_fit(container(NUMBERS[:2] + 1), groups=["d", "b"]).remove([3])
    distances, indices = in_own_group(model)
    assert indices[9].tolist() == [12, 14, 14]
    assert indices.tolist() == in_own_group(fresh)[1].tolist()
    assert_allclose(distances, in_own_group(fresh)[0], rtol=1e-13)


def test_a_pickle_from_a_later_release_is_refused():
    state = fit("distance").__getstate__() | {FORMAT_KEY: NEWEST_FORMAT + 1}
    with rejected("newer", "[Uu]pgrade", error=ValueError):
        skdist.PairwiseDistanceTransformer().__setstate__(state)


if __name__ == "__main__":
    with (STORED / f"format_{NEWEST_FORMAT}.pickle").open("xb") as target:
        models = {each.__name__: served(each(NUMBERS)) for each in (np.asarray, sparse.csr_array)}
        pickle.dump(models, target, 4)
