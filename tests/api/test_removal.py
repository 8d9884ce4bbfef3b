"""``NearestNeighbors.remove``, alone and among appends, pickling and filtered queries."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import skdist
import structures
from costs import changed_costs
from helpers import assert_same_bits, rejected
from samples import normal
from service import Service
from skdist import NearestNeighbors
from skdist._backends.cpu.search import plan
from skdist._utils.routes import RouteName


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("route", ["KD_TREE", "CODES_8", "LISTED", "NARROWED", "FILTERING_TILE"])
def test_random_sequences_agree_with_a_plain_model(route, seed):
    rows = normal(400, 3, seed=seed).round(1)
    with changed_costs(**structures.SETTINGS[RouteName[route]]):
        Service(np.random.default_rng(seed), rows).run(14)


@pytest.mark.parametrize("contain", [sparse.csr_array, pd.DataFrame])
def test_random_sequences_on_other_kinds_of_rows(contain):
    rows = normal(200, 6).clip(0).round(1)
    Service(np.random.default_rng(4), rows, contain).run(14)


@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
@pytest.mark.parametrize("removed", [[7], range(3, 30)])
def test_a_pickle_has_format_2_and_none_of_the_removed_values(removed, metric, tmp_path):
    rows = normal(40, 4)
    rows = skdist.pairwise_distances(rows) if metric == "precomputed" else rows
    model = NearestNeighbors(metric=metric).fit(rows).remove(list(removed))
    assert model.__getstate__()["_skdist_format"] == 2
    saved = pickle.dumps(model)
    assert rows[0, 1].tobytes() in saved
    assert not any(value.tobytes() in saved for value in rows[7] if value)

    joblib.dump(model, tmp_path / "model")
    for loaded in (pickle.loads(saved), joblib.load(tmp_path / "model", mmap_mode="r")):
        assert_same_bits(loaded.kneighbors(), model.kneighbors())
        assert loaded.kneighbors()[1][7].tolist() == [40] * 5
        assert not {0, 7} & set(loaded.remove(0).kneighbors(rows, 9)[1].flat)


def test_only_groups_and_removals_need_format_2():
    model = NearestNeighbors().fit(normal(9, 2)).partial_fit(normal(2, 2)).remove([])
    assert model.__getstate__()["_skdist_format"] == 1
    assert model.fit(normal(2, 2), groups=[0, 1]).__getstate__()["_skdist_format"] == 2


def test_a_bad_index_removes_nothing():
    model = NearestNeighbors().fit(normal(9, 2))
    for bad, cause in [([0, 9], "9 is out of range"), ([0, -1], "-1"), ([True], "flatnonzero")]:
        with rejected(cause):
            model.remove(bad)
    assert model.kneighbors(normal(1, 2), 9)[1].max() == 8


def test_an_estimator_whose_rows_are_all_removed_goes_on():
    model = NearestNeighbors().fit(normal(3, 2)).remove([2, 0, 1, 1])
    with rejected("all the rows have been removed"):
        model.kneighbors([[0, 0]], 1)
    with rejected("3 features"):
        model.kneighbors([[0, 0, 0]], 1, max_distance=1)
    model = pickle.loads(pickle.dumps(model))
    assert model.kneighbors([[0, 0]], 2, False, max_distance=1).tolist() == [[3, 3]]
    assert model.kneighbors(None, 1, False).tolist() == [[3]] * 3
    assert model.partial_fit([[5, 5]]).kneighbors([[0, 0]], 1, False).tolist() == [[3]]


def test_rows_of_a_table_can_be_removed():
    frame = pd.DataFrame({"age": np.arange(20.0), "town": [*"abcd"] * 5})
    model = NearestNeighbors(metric="gower").fit(frame)
    expected = model.kneighbors(frame, 3, mask=np.arange(20) >= 9)
    assert_same_bits(model.remove(range(9)).kneighbors(frame, 3), expected)


def test_removed_rows_are_dropped_and_each_row_is_rebuilt_few_times(monkeypatch):
    model = NearestNeighbors().fit(normal(8000, 3))
    built, build = [], plan.best_segment
    monkeypatch.setattr(plan, "best_segment", lambda *a: built.append(a[1].stop) or build(*a))
    for part in np.split(np.arange(7000), 350):
        model.remove(part)
    assert 0 < sum(built) < 8 * 8000
    assert len(model._references) < 1200


def test_an_interrupted_removal_changes_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = NearestNeighbors().fit(normal(50, 2)).remove(0)
    expected = model.kneighbors()
    monkeypatch.setattr(plan, "best_segment", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.remove(range(20))
    monkeypatch.undo()
    assert_same_bits(model.kneighbors(), expected)
