"""The rows of the soak: generated ones, and real ones in the dtypes in which people store them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from reference import MINKOWSKI_FAMILY
from samples import GEOMETRIES
from whole_range import STORED_DTYPES, whole_range_rows

# These parameters say what the values mean, so only ordinary rows are made to suit them.
_PARAMETERS_OF_THE_DATA = {"boxsize", "missing_values", "n_bits"}


def _from_benchmarks(name):
    """Return all rows of a set that the benchmarks build once, with their extra's packages."""
    from benchmarks import real

    return np.concatenate(getattr(real, name)())


def _patches():
    return np.rint(255 * _from_benchmarks("patches")).astype(np.uint8)


def _digits():
    from sklearn.datasets import load_digits

    return load_digits().data.astype(np.uint8)


def _word_counts():
    """Count the commonest words in each paragraph of Python's language reference."""
    from pydoc_data.topics import topics

    from sklearn.feature_extraction.text import CountVectorizer

    paragraphs = [part for text in topics.values() for part in text.split("\n\n")]
    counts = CountVectorizer(max_features=1000).fit_transform(paragraphs).toarray()
    return counts[counts.any(axis=1)]


@dataclass(frozen=True)
class RealSet:
    """Real rows, which ``load`` gives. Sparse ones are mostly passed as a CSR array."""

    load: Callable[[], np.ndarray]
    is_signed: bool = False
    is_sparse: bool = False


REAL_SETS = {
    "patches": RealSet(cache(_patches)),
    "sift": RealSet(cache(lambda: _from_benchmarks("sift").astype(np.uint8))),
    "digits": RealSet(cache(_digits)),
    "word counts": RealSet(cache(_word_counts), is_sparse=True),
    "sentences": RealSet(cache(lambda: _from_benchmarks("sentences").astype(np.float16)), True),
    "places": RealSet(cache(lambda: _from_benchmarks("places")), is_signed=True),
}


def real_sets_for(metric, domain):
    """Return the names of the real sets that suit a ``samples.Case``."""
    if _PARAMETERS_OF_THE_DATA.intersection(metric.given) or not domain.has_zeros:
        return []
    if metric.metric == "haversine":
        return ["places"]
    return [name for name, real in REAL_SETS.items() if domain.is_signed or not real.is_signed]


def real_rows(name, n_rows, rng):
    """Return some rows of a real set. They repeat only if it has too few."""
    rows = REAL_SETS[name].load()
    return rows[rng.choice(len(rows), n_rows, replace=n_rows > len(rows))]


def _clusters(shape, rng):
    centres = 4 * rng.standard_normal((12, shape[1]))
    return centres[rng.integers(len(centres), size=shape[0])] + rng.standard_normal(shape)


def _few_directions(shape, rng):
    """Return rows close to a subspace, which a projection on principal axes can find."""
    rows = rng.standard_normal((shape[0], 5)) @ rng.standard_normal((5, shape[1]))
    return rows + 0.02 * rng.standard_normal(shape)


def _random_walk(shape, rng):
    return rng.standard_normal(shape).cumsum(axis=0)


def _ties(shape, rng):
    return rng.integers(0, 4, shape)


def _mostly_zeros(shape, rng):
    return rng.integers(1, 6, shape) * (rng.random(shape) < 0.05)


_SHAPED = {
    "clusters": _clusters,
    "few directions": _few_directions,
    "random walk": _random_walk,
    "ties": _ties,
    "mostly zeros": _mostly_zeros,
}
_FLOATS = ("float64", "float32")


def pick(rng, choices):
    """Return one of the choices as it is, which ``rng.choice`` would convert."""
    choices = list(choices)
    return choices[rng.integers(len(choices))]


def pick_generated(metric, rng):
    """Return the name of a kind of generated rows for a ``samples.Case``, and their dtype."""
    if _PARAMETERS_OF_THE_DATA.intersection(metric.given):
        return "ordinary", STORED_DTYPES[pick(rng, _FLOATS)]
    kinds = ["ordinary", "whole range", "whole range"]
    if metric.metric != "haversine":
        kinds += [pick(rng, _SHAPED), pick(rng, _SHAPED)]
    if metric.metric in (*MINKOWSKI_FAMILY, "cosine"):
        kinds += [pick(rng, GEOMETRIES), pick(rng, GEOMETRIES)]
    kind = pick(rng, kinds)

    dtypes = list(_FLOATS)
    if kind in ("whole range", "ties", "mostly zeros"):
        dtypes = [name for name in STORED_DTYPES if (name, metric.metric) != ("bool", "aitchison")]
    elif kind in _SHAPED:
        dtypes += ["float16", "bfloat16"]
    return kind, STORED_DTYPES[pick(rng, dtypes)]


def generated_rows(kind, dtype, shape, metric, domain, rng):
    """Return rows of the kind and dtype that ``pick_generated`` gave."""
    if kind == "ordinary":
        return metric.rows(*shape, dtype, seed=rng.integers(2**31))
    if kind == "whole range":
        typical_size = pick(rng, [1, 100, 100, domain.largest, domain.smallest * 2**10])
        return whole_range_rows(dtype, shape, domain, rng, typical_size)
    if kind in GEOMETRIES:
        return GEOMETRIES[kind](rng.standard_normal(shape), rng, dtype.type).astype(dtype)
    rows = _SHAPED[kind](shape, rng)
    if not domain.is_signed:
        rows = abs(rows)
    if not domain.has_zeros:
        rows = rows + 1
    return rows.astype(dtype)
