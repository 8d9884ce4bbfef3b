"""An independent ``pairwise_reduce`` in longdouble, and the cases that every engine must pass."""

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


def reduced(matrix, reduce, transform=None, weights=None, offsets=None, exclude_self=False):
    terms = np.asarray(matrix, np.longdouble)
    terms = (terms if transform is None else transform(terms)) + (0 if offsets is None else offsets)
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


def exact_silhouettes(matrix, labels):
    scores = []
    for i, row in enumerate(matrix):
        is_own = labels == labels[i]
        others = min(row[labels == each].mean() for each in set(labels[~is_own]))
        own = (row[is_own].sum() - row[i]) / max(is_own.sum() - 1, 1)
        scores.append((others - own) / max(own, others) if is_own.sum() > 1 else 0)
    return np.array(scores, float)
