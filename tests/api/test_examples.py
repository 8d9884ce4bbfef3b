"""The scripts in examples/, some on fewer rows."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import linalg
from scipy.cluster.hierarchy import fcluster

from reference import TOLERANCE

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


@pytest.fixture
def draw(tmp_path):
    """Run an example that saves a figure, and return what it returns."""

    def run(name, **sizes):
        figure = tmp_path / "figure.png"
        result = load(name)(str(figure), **sizes)
        assert figure.read_bytes().startswith(b"\x89PNG")
        return result

    return run


def test_the_stress_of_mds_is_as_low_as_scikit_learns(draw):
    ours, theirs = draw("mds_embedding", n_rows=300).values()
    assert ours <= theirs


def test_the_best_metric_classifies_digits(draw):
    assert draw("knn_metric_search") > 0.97


def test_dbscan_finds_each_region_once(draw):
    assert draw("dbscan_radius_graph", n_rows=15_000, km=300) == 6


def test_hdbscan_tells_the_sky_from_the_lake_and_the_trees(draw):
    labels = draw("hdbscan_photograph", height=75, width=120)
    sky, lake, trees = labels[6, 96], labels[48, 88], labels[66, 88]
    assert len({sky, lake, trees, -1}) == 4
    assert (labels[:15, 60:] == sky).mean() > 0.95


def test_ward_splits_the_bright_patches_from_the_dark(draw):
    Z = draw("ward_dendrogram", height=45, width=60)
    halves = fcluster(Z, 2, "maxclust").reshape(45, 60)
    sky, trees = halves[:8, 35:], halves[-4:, 35:]
    assert (sky == sky[0, 0]).all() and (trees != sky[0, 0]).mean() > 0.9


def test_gower_finds_the_groups_that_euclidean_misses(draw):
    scores = draw("gower_clustering")
    assert scores["gower"] > 0.8 > scores["euclidean"]


def test_each_fingerprint_finds_its_source():
    assert load("fingerprint_search")(n_rows=5000, n_queries=50) == 1


def test_a_question_finds_its_answer_and_an_alias_its_duplicate():
    answers, pairs = load("semantic_search")()
    texts = [getattr(linalg, name.rpartition(".")[2]).__doc__ for name in answers]
    assert len(texts) == 5 and all("eigenvalue" in text.lower() for text in texts)
    assert ("numpy.abs", "numpy.absolute") in pairs


def test_the_robust_metric_finds_the_centres(draw):
    misses = draw("own_metric")
    assert misses["cauchy"] < 0.2 < misses["sqeuclidean"]


def test_the_error_stays_within_tolerance_at_every_offset(draw):
    for dtype, error in draw("error_by_offset").items():
        assert error <= TOLERANCE[np.dtype(dtype)]
