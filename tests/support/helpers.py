"""Assertions and ways of calling the library that several test modules share."""

import os
import pickle
import pickletools
import re
import subprocess
import sys
import textwrap
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import skdist
from routes import on_general_path

SCIPY_STYLE = ("cdist", "pdist")
SKLEARN_STYLE = (
    "pairwise_distances",
    "pairwise_distances_chunked",
    "pairwise_distances_argmin",
    "pairwise_distances_argmin_min",
    "paired_distances",
    "kneighbors",
    "radius_neighbors",
    "transformer",
)
FUNCTIONS = SCIPY_STYLE + SKLEARN_STYLE
_OPTIONS = {"dtype", "method", "device", "n_jobs", "working_memory", "progress", "p"}


def make_transformer(metric="euclidean", mode="distance", **keywords):
    """Build a transformer from keywords spelled as the functions spell them."""
    own = keywords.keys() & {*_OPTIONS, "n_neighbors", "radius", "gamma"}
    options = {name: keywords.pop(name) for name in own}
    return skdist.PairwiseDistanceTransformer(
        metric, mode=mode, metric_params=keywords or None, **options
    )


def outputs(function, X, Y, metric="euclidean", **keywords):
    """Call one of FUNCTIONS by name, and return its arrays, the distances first.

    pdist ignores Y, paired_distances needs as many rows in Y as in X, and
    pairwise_distances_argmin gives indices alone.
    """
    if function == "transformer":
        return [make_transformer(metric, **keywords).fit(Y).transform(X)]
    operands = {"pdist": (X,), "kneighbors": (X, Y, 2), "radius_neighbors": (X, Y, 1e9)}
    result = getattr(skdist, function)(*operands.get(function, (X, Y)), metric=metric, **keywords)
    match function:
        case "pairwise_distances_chunked":
            return [np.vstack(list(result))]
        case "pairwise_distances_argmin_min":
            return [result[1], result[0]]
        case "kneighbors":
            return list(result)
        case "radius_neighbors":
            return [result.data, result.indices, result.indptr]
    return [result]


def assert_same_bits(actual, expected):
    """Assert that two arrays, or lists of them, differ at most in a NaN's payload."""
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
        return
    np.testing.assert_array_equal(actual, expected, strict=True)
    zeros = expected == 0
    assert (np.signbit(actual[zeros]) == np.signbit(expected[zeros])).all()


def sorted_neighbors(X, Y=None, metric="euclidean", **keywords):
    """Return every row's distances and indices, in the order promised of neighbours."""
    matrix = skdist.pairwise_distances(X, Y, metric, method="direct", **keywords)
    order = np.argsort(matrix, axis=1, kind="stable").astype(np.int64)
    if Y is None:
        order = order[order != np.arange(len(order))[:, None]].reshape(len(order), -1)
    return np.take_along_axis(matrix, order, axis=1), order


def assert_graph(graph, distances, indices, keep, n_columns):
    """Assert that a CSR graph holds the kept entries of ``sorted_neighbors``."""
    assert graph.format == "csr"
    assert graph.shape == (len(distances), n_columns)
    np.testing.assert_array_equal(np.diff(graph.indptr), keep.sum(axis=1))
    assert_same_bits(graph.data, distances[keep])
    # A row is sorted by distance, but the order within a tie is not promised.
    order = np.lexsort((graph.indices, graph.data, np.nonzero(keep)[0]))
    np.testing.assert_array_equal(graph.indices[order], indices[keep])


def check_neighbors(X, Y, ks, metric="euclidean", **keywords):
    """Check kneighbors at each k, and radius_neighbors at a radius that is a distance."""
    options = {name: keywords.pop(name) for name in keywords.keys() & {"n_jobs", "working_memory"}}
    distances, indices = sorted_neighbors(X, Y, metric, **keywords)
    keywords |= {"metric": metric, **options}
    for k in ks:
        found = [on_general_path(skdist.kneighbors, X, Y, k, **keywords)]
        found += [] if options else [skdist.kneighbors(X, Y, k, **keywords)]
        assert_same_bits(found, [[distances[:, :k], indices[:, :k]]] * len(found))
    radius = np.sort(distances[:, ks[0] - 1])[len(X) // 2]
    graph = skdist.radius_neighbors(X, Y, float(radius), **keywords)
    assert_graph(graph, distances, indices, distances <= radius, len(X if Y is None else Y))


def assert_mentions(message, *patterns):
    """Assert that a message matches each regular expression, in any letter case."""
    for pattern in patterns:
        assert re.search(pattern, str(message), re.IGNORECASE), (pattern, str(message))


@contextmanager
def rejected(*patterns, error=(ValueError, TypeError)):
    """Expect an error whose message matches each regular expression."""
    with pytest.raises(error) as caught:
        yield
    assert_mentions(caught.value, *patterns)


class PublicUnpickler(pickle.Unpickler):
    """Refuses the private names of skdist, which a later release may move."""

    def find_class(self, module, name):
        assert not module.startswith("skdist") or (module == "skdist" and name in skdist.__all__)
        return super().find_class(module, name)


def pickled_names(stored, *prefixes):
    """Return the strings in a pickle that start with one of the prefixes."""
    texts = (text for _, text, _ in pickletools.genops(stored) if isinstance(text, str))
    return [text for text in texts if text.startswith(prefixes)]


def peak_memory(call):
    """Return the result of ``call()`` and the most bytes that it held at once."""
    call()  # The compiler's memory is not scratch.
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def scratch(function, X, Y, metric="euclidean", **keywords):
    """Return the most bytes that one of FUNCTIONS held beyond its results."""
    keywords.setdefault("working_memory", 1)
    results, peak = peak_memory(lambda: outputs(function, X, Y, metric, **keywords))
    return peak - sum(result.nbytes for result in results)


def memory_allowed(working_memory):
    """Return the bytes of scratch that a working_memory in MiB permits."""
    return (1.1 * working_memory + 16) * 2**20


def run_python(code, *, cwd=None, timeout=300, **environment):
    """Run code in a new interpreter that can import these modules; return its output.

    Keywords set environment variables, and None removes one.
    """
    merged = os.environ | environment
    paths = [merged.get("PYTHONPATH"), Path(__file__).parent]
    merged["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
