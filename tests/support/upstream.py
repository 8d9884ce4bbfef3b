"""Run a peer's installed tests with skdist's functions in the place of its own.

To see why one fails: ``python tests/support/upstream.py scipy -k test_cdist_out``.
"""

import functools
import importlib
import inspect
import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import skdist
from skdist import pairwise

_SEARCH = ["NearestNeighbors", "kneighbors_graph", "radius_neighbors_graph"]
# peer: (its test module, the module that those tests import from, the names to swap)
SUITES = {
    "scipy": ("scipy.spatial.tests.test_distance", "scipy.spatial.distance", ["cdist", "pdist"]),
    "sklearn": (
        "sklearn.metrics.tests.test_pairwise",
        "sklearn.metrics.pairwise",
        [
            "pairwise_distances",
            "pairwise_distances_argmin",
            "pairwise_distances_argmin_min",
            "pairwise_distances_chunked",
            "paired_distances",
        ],
    ),
    "neighbors": ("sklearn.neighbors.tests.test_neighbors", "sklearn.neighbors", _SEARCH),
    "silhouette": (
        "sklearn.metrics.cluster.tests.test_unsupervised",
        "sklearn.metrics.cluster",
        ["silhouette_samples", "silhouette_score"],
    ),
    "pairwise": (
        "sklearn.metrics.tests.test_pairwise",
        "sklearn.metrics.pairwise",
        [name for name in pairwise.__all__ if name not in skdist.__all__],
    ),
    "knn": (
        "sklearn.neighbors.tests.test_neighbors",
        "sklearn.neighbors",
        ["KNeighborsClassifier", "KNeighborsRegressor"],
    ),
    "imputer": ("sklearn.impute.tests.test_knn", "sklearn.impute", ["KNNImputer"]),
    "dbscan": ("sklearn.cluster.tests.test_dbscan", "sklearn.cluster", ["DBSCAN", "dbscan"]),
    "hdbscan": ("sklearn.cluster.tests.test_hdbscan", "sklearn.cluster", ["HDBSCAN"]),
    "agglomerative": (
        "sklearn.cluster.tests.test_hierarchical",
        "sklearn.cluster",
        ["AgglomerativeClustering"],
    ),
    "linkage": ("scipy.cluster.tests.test_hierarchy", "scipy.cluster.hierarchy", ["linkage"]),
}
_ESTIMATOR_SUITES = ("knn", "imputer", "dbscan", "hdbscan", "agglomerative")


def dbscan(X, eps=0.5, *, metric="minkowski", p=2, sample_weight=None, **settings):
    """Stand in for scikit-learn's function, through which most of its tests of DBSCAN go."""
    model = skdist.DBSCAN(eps, metric=metric, p=p, **settings).fit(X, sample_weight=sample_weight)
    return model.core_sample_indices_, model.labels_


class Swap:
    """A pytest plugin that selects the relevant tests and records how they end."""

    def __init__(self, peer):
        self.peer = peer
        self.tests, home, self.names = SUITES[peer]
        self.home = importlib.import_module(home)
        self.calls = dict.fromkeys(self.names, 0)
        self.calls_before = 0
        self.passed_through_skdist = []
        self.failures = {}

    def counted(self, name, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            self.calls[name] += 1
            return function(*args, **kwargs)

        return call

    def substitute_estimator(self, name):
        """Return the class itself, which the tests clone and pickle, and count its fits."""
        if name == "dbscan":
            return self.counted(name, dbscan)
        estimator = getattr(skdist, name)
        estimator.fit = self.counted(name, estimator.fit)
        return estimator

    def substitute(self, name):
        if self.peer in _ESTIMATOR_SUITES:
            return self.substitute_estimator(name)
        original = getattr(self.home, name)

        @functools.wraps(original, updated=())
        def function(*args, **kwargs):
            if self.peer == "scipy":
                # "test_euclidean" and the like name SciPy's slow twins, which its tests
                # compare with. Left to SciPy, they become a check of skdist against it.
                given = (*args, kwargs.get("metric"))
                if any(isinstance(arg, str) and arg.startswith("test_") for arg in given):
                    return original(*args, **kwargs)
                # SciPy widens float32. Asking for the same keeps dozens of tests useful.
                kwargs.setdefault("dtype", np.float64)
            self.calls[name] += 1
            return getattr(skdist if name in skdist.__all__ else pairwise, name)(*args, **kwargs)

        return function

    def import_tests(self):
        # The tests bind the names as they are imported, also in wrappers and in marks.
        # Restoring them afterwards leaves the peer's own code, the yardstick, as it was.
        substitutes = {name: self.substitute(name) for name in self.names}
        if self.peer in ("neighbors", "knn"):
            # These tests look the names up as they run, so they get a module of their own.
            with mock.patch("sklearn.neighbors", SimpleNamespace(**vars(self.home) | substitutes)):
                module = importlib.import_module(self.tests)
            for name, substitute in substitutes.items():
                # The module wraps some of the functions, to silence their warnings.
                found = getattr(module.neighbors, name)
                assert substitute in (found, getattr(found, "__wrapped__", None))
            if self.peer == "knn":
                # A test tells the estimators that take n_neighbors by this private base class.
                module.KNeighborsMixin = (module.KNeighborsMixin, *substitutes.values())
            # Its 2,000 references take long only because it checks each result in Python.
            slow = inspect.unwrap(module.test_radius_neighbors_brute_backend)
            slow.__defaults__ = (200, *slow.__defaults__[1:])
            return
        if self.peer == "linkage":
            # These tests look the function up in a table of SciPy's own as they are imported.
            vars(importlib.import_module(self.tests)).update(substitutes)
            return
        with mock.patch.multiple(self.home, **substitutes):
            module = importlib.import_module(self.tests)
        assert all(getattr(module, name) is substitutes[name] for name in self.names)

    @pytest.fixture(params=[np.float32, np.float64])
    def global_dtype(self, request):
        """Stand in for a fixture of scikit-learn's conftest, as the next does."""
        return request.param

    @pytest.fixture
    def global_random_seed(self):
        return 42

    @pytest.fixture
    def xp(self):
        """Stand in for the fixture with which SciPy's conftest names an array library."""
        return np

    def pytest_collection_modifyitems(self, items):
        mention, source = re.compile("|".join(self.names)), functools.cache(inspect.getsource)
        items[:] = [
            item
            for item in items
            if mention.search(source(item.function)) and "array_api" not in item.name
        ]
        if self.peer == "knn":  # These cases would run on scikit-learn alone.
            items[:] = [item for item in items if "RadiusNeighbors" not in item.name]

    def pytest_runtest_setup(self):
        self.calls_before = sum(self.calls.values())

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.split("::")[-1]
        reached_skdist = sum(self.calls.values()) > self.calls_before
        if report.failed:
            self.failures[name] = report.longreprtext
        elif report.when == "call" and report.passed and reached_skdist:
            self.passed_through_skdist.append(name)


def run(peer, *options):
    """Run one suite in this process, which it leaves unfit for other tests."""
    swap = Swap(peer)
    swap.import_tests()
    isolation = ["-c", os.devnull, "--noconftest", "-p", "no:cacheprovider", "--assert=plain"]
    arguments = [*isolation, "-q", "--tb=native", "--disable-warnings", *options]
    status = pytest.main([*arguments, "--pyargs", swap.tests], plugins=[swap])
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), status
    return {"calls": swap.calls, "passed": swap.passed_through_skdist, "failures": swap.failures}


if __name__ == "__main__":
    run(*sys.argv[1:])
