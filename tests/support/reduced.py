"""An independent ``pairwise_reduce`` in longdouble, and the cases that every engine must pass."""

import math

import numpy as np

import skdist
from reference import TOLERANCE, distances
from samples import normal

REDUCTIONS = ("sum", "mean", "min", "max", "logsumexp")


def gaussian(d):
    return np.exp(-0.3 * d)


def vector_for(reduce, m, outputs=(3,)):
    if reduce in ("sum", "mean"):
        return {"weights": abs(normal(m, *outputs, seed=7)) + 0.1}
    return {"offsets": normal(m, seed=7)}


def vector_for_items(reduce, batch, m):
    """Return weights with two outputs, or offsets, that differ along these batch axes."""
    if reduce in ("sum", "mean"):
        return {"weights": abs(normal(*batch, m, 2, seed=7)) + 0.1}
    return {"offsets": normal(*batch, m, seed=7)}


def reduced(matrix, reduce, transform=None, weights=None, offsets=None, exclude_self=False):
    terms = np.asarray(matrix, np.longdouble)
    terms = terms if transform is None else transform(terms)
    if offsets is not None:
        terms = terms + np.asarray(offsets)[..., None, :]
    kept = ~(np.eye(*terms.shape[-2:], dtype=bool) & exclude_self)
    if reduce in ("sum", "mean"):
        weights = np.ones(terms.shape[-1]) if weights is None else weights
        sums = np.where(kept, terms, 0) @ weights
        return sums / (kept @ np.longdouble(weights)) if reduce == "mean" else sums
    if reduce == "min":
        return np.where(kept, terms, np.inf).min(axis=-1)
    terms = np.where(kept, terms, -np.inf)
    top = terms.max(axis=-1)
    return top if reduce == "max" else top + np.log(np.exp(terms - top[..., None]).sum(axis=-1))


def exact_matrix(X, Y, metric, **params):
    matrix = distances(X, X if Y is None else Y, metric, **params)
    if Y is None and skdist._metrics.find_spec(metric).zero_diagonal:
        np.fill_diagonal(matrix, 0)
    return matrix


def assert_reduced(found, matrix, dtype, reduce, **how):
    """The terms of these tests are of one sign, or of order 1."""
    expected, tolerance = reduced(matrix, reduce, **how), TOLERANCE[np.dtype(dtype)]
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(found, expected.astype(float), rtol=tolerance, atol=tolerance)


def exact_weighted_histogram(matrix, edges, row_weights, column_weights, is_upper=False):
    """Return each bin's sum of the float64 products of weights, and the sum of their sizes."""
    products = np.float64(row_weights)[..., None] * np.float64(column_weights)[..., None, :]
    products = np.broadcast_to(products, matrix.shape)
    bins = np.searchsorted(edges, matrix.astype(np.float64), side="right") - 1
    bins[matrix == np.float64(edges[-1:])] = len(edges) - 2
    if is_upper:
        bins = np.where(np.triu(np.ones(matrix.shape[-2:], bool), 1), bins, -1)
    by_bin = [products[bins == each] for each in range(len(edges) - 1)]
    return np.array([[math.fsum(terms), math.fsum(abs(terms))] for terms in by_bin]).T


def assert_weighted_histogram(found, *arguments, **keywords):
    """Check a result against ``exact_weighted_histogram``, to a few roundings."""
    expected, sizes = exact_weighted_histogram(*arguments, **keywords)
    assert (found.shape, found.dtype) == (expected.shape, np.float64)
    assert (abs(found - expected) <= 1e-15 * sizes).all(), (found, expected)


def exact_silhouettes(matrix, labels):
    scores = []
    for i, row in enumerate(matrix):
        is_own = labels == labels[i]
        others = min(row[labels == each].mean() for each in set(labels[~is_own]))
        own = (row[is_own].sum() - row[i]) / max(is_own.sum() - 1, 1)
        scores.append((others - own) / max(own, others) if is_own.sum() > 1 else 0)
    return np.array(scores, float)


# Weights and offsets beyond the range of the dtype, for the rows RANGE_ROWS against themselves.
RANGE_ROWS = np.array([[0.0], [1], [3], [7]])
_UNEVEN = np.array([1.0, 2, 3, 4])


def _mean(dtype, weights, **how):
    return dtype, "mean", {"weights": np.asarray(weights), **how}


RANGE_CASES = {
    "tiny mean": _mean(np.float32, _UNEVEN * np.exp(-120)),
    "huge mean": _mean(np.float32, _UNEVEN * np.exp(120)),
    "a scale for each output": _mean(np.float32, np.outer(_UNEVEN, [1e-60, 1, 1e60])),
    "products overflow": _mean(np.float32, _UNEVEN * 1e30, transform=lambda d: d * 1e20),
    "products underflow": _mean(np.float32, _UNEVEN * 1e-30, transform=lambda d: d * 1e-20),
    "a row leaves out the only large weight": _mean(
        np.float32, [1, 1e-60, 2e-60, 3e-60], exclude_self=True
    ),
    "the only large weight meets a term of 0": _mean(
        np.float32, [1, 1e-50, 2e-50, 3e-50], transform=lambda d: d * 1e30
    ),
    "subnormal mean": _mean(np.float64, _UNEVEN * 5e-324, transform=lambda d: d / 3),
    "the divisor overflows": _mean(np.float64, _UNEVEN * 4e307),
    "weights at both ends": _mean(np.float64, [1e300, 1e-300, 2e-300, 3e-300], exclude_self=True),
    "tiny sum": (np.float32, "sum", {"weights": _UNEVEN * 1e-50, "transform": lambda d: d * 1e30}),
    "huge sum": (np.float32, "sum", {"weights": _UNEVEN * 1e50, "transform": lambda d: d * 1e-30}),
    **{
        f"offsets of a {reduce}": (
            np.float32,
            reduce,
            {
                "offsets": 3.5e38 + _UNEVEN * 1e36,
                "transform": lambda d: d * 1e37 - 2.0**127,
            },
        )
        for reduce in ("min", "max", "logsumexp")
    },
}


def check_range_case(name, place=np.asarray, fetch=np.asarray, place_vector=np.asarray):
    """``place`` puts the rows where an engine takes them, and ``fetch`` brings the result back."""
    dtype, reduce, how = RANGE_CASES[name]
    placed = how | {key: place_vector(how[key]) for key in how.keys() & {"weights", "offsets"}}
    found = fetch(skdist.pairwise_reduce(place(RANGE_ROWS.astype(dtype)), None, reduce, **placed))
    expected = reduced(abs(RANGE_ROWS - RANGE_ROWS.T), reduce, **how).astype(float)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=TOLERANCE[np.dtype(dtype)])
