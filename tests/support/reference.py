"""Plain extended-precision definitions of the metrics, and the accuracy promise.

Nothing here is shared with the library. Each definition takes one row ``x`` and a
matrix ``Y`` in longdouble, and returns the distance from ``x`` to each row of ``Y``.
To cover a new metric, add a function with its name and its parameters.
"""

import inspect

import numpy as np
import pytest

from platforms import HAS_EXTENDED_PRECISION, NO_EXTENDED_PRECISION

TOLERANCE = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-13}
MINKOWSKI_FAMILY = ("euclidean", "sqeuclidean", "cityblock", "chebyshev", "minkowski")
SET_METRICS = ("jaccard", "dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule")
COUNTS_AND_SETS = ("hamming", *SET_METRICS)
DISTRIBUTION_METRICS = ("jensenshannon", "hellinger", "kl_divergence")
MISSING_DATA_METRICS = ("nan_euclidean", "gower")

DEFINITIONS = {}


def _definition(function):
    DEFINITIONS[function.__name__] = function
    return function


def _wide(values):
    return np.asarray(values, dtype=np.longdouble)


def _weights(w, x):
    return np.ones_like(x) if w is None else _wide(w)


def _gaps(x, Y, boxsize):
    gaps = abs(x - Y)
    if boxsize is None:
        return gaps
    box = _wide(boxsize)
    wrapped = gaps % box
    # As in KDTree, an axis of size 0 is not periodic.
    return np.where(box > 0, np.minimum(wrapped, box - wrapped), gaps)


@_definition
def sqeuclidean(x, Y, w=None, boxsize=None):
    gaps = _gaps(x, Y, boxsize)
    return (_weights(w, x) * gaps * gaps).sum(axis=1)


@_definition
def euclidean(x, Y, squared=False, w=None, boxsize=None):
    squares = sqeuclidean(x, Y, w, boxsize)
    return squares if squared else np.sqrt(squares)


@_definition
def cityblock(x, Y, w=None, boxsize=None):
    return (_weights(w, x) * _gaps(x, Y, boxsize)).sum(axis=1)


@_definition
def chebyshev(x, Y, w=None, boxsize=None):
    return _gaps(x, Y, boxsize)[:, _weights(w, x) > 0].max(axis=1, initial=0)


@_definition
def minkowski(x, Y, p=2, w=None, boxsize=None):
    largest = chebyshev(x, Y, w, boxsize)
    if p == np.inf:
        return largest
    weights = _weights(w, x)
    gaps = np.where(weights > 0, _gaps(x, Y, boxsize), 0)
    if p == 0:
        return (weights * np.sign(gaps)).sum(axis=1)
    # A large p would leave even longdouble's range.
    scale = np.where((largest > 0) & np.isfinite(largest), largest, 1)
    powers = (gaps / scale[:, None]) ** _wide(p)
    return scale * (weights * powers).sum(axis=1) ** (1 / _wide(p))


@_definition
def seuclidean(x, Y, V):
    return euclidean(x, Y, w=1 / _wide(V))


@_definition
def mahalanobis(x, Y, VI):
    return np.sqrt((((x - Y) @ _wide(VI)) * (x - Y)).sum(axis=1))


@_definition
def cosine(x, Y, w=None):
    # 1 - cos would be good to 1e-19 only, and the bound near zero is 1e-26.
    def unit(rows):
        return rows / np.sqrt((_weights(w, x) * rows * rows).sum(-1, keepdims=True))

    if x.size == 0:
        return np.full(len(Y), np.nan)
    return sqeuclidean(unit(x), unit(Y), w) / 2


@_definition
def correlation(x, Y, w=None):
    weights = _weights(w, x)

    def centred(rows):
        # Taking the first entry off is exact where the offset is large.
        rows = rows - rows[..., :1]
        return rows - (weights * rows).sum(-1, keepdims=True) / weights.sum()

    return cosine(centred(x), centred(Y), w)


@_definition
def spearman(x, Y):
    def ranks(row):
        ordered = np.sort(row)
        places = ordered.searchsorted(row, "left") + ordered.searchsorted(row, "right")
        return np.where(np.isfinite(row), _wide(places + 1) / 2, np.nan)

    return correlation(ranks(x), _wide([ranks(row) for row in Y]).reshape(Y.shape))


@_definition
def aitchison(x, Y):
    logs = np.log(x / Y)
    centred = logs - logs.sum(axis=1, keepdims=True) / len(x)
    return np.sqrt((centred * centred).sum(axis=1))


@_definition
def haversine(x, Y):
    # The textbook arcsine loses half of its digits between antipodes.
    def on_sphere(latitude, longitude):
        ring = np.cos(latitude)
        axes = [ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)]
        return np.stack(axes, axis=-1)

    u, V = on_sphere(*x), on_sphere(*Y.T)
    return np.arctan2(np.sqrt((np.cross(u, V) ** 2).sum(axis=1)), V @ u)


@_definition
def neg_inner_product(x, Y):
    return -(x * Y).sum(axis=1)


@_definition
def braycurtis(x, Y, w=None):
    return cityblock(x, Y, w) / cityblock(x, -Y, w)


@_definition
def canberra(x, Y, w=None):
    sizes = abs(x) + abs(Y)
    return (_weights(w, x) * np.where(sizes == 0, 0, abs(x - Y) / sizes)).sum(axis=1)


@_definition
def tanimoto(x, Y):
    union = np.maximum(x, Y).sum(axis=1)
    return np.where(union == 0, 0, (union - np.minimum(x, Y).sum(axis=1)) / union)


def _distributions(x, Y):
    return x / x.sum(), Y / Y.sum(axis=1, keepdims=True)


def _relative_entropy(p, q):
    return np.where(p == 0, 0 * q, p * np.log(p / q))


@_definition
def kl_divergence(x, Y):
    return _relative_entropy(*_distributions(x, Y)).sum(axis=1)


@_definition
def jensenshannon(x, Y):
    p, Q = _distributions(x, Y)
    middle = (p + Q) / 2
    t = (p - Q) / (p + Q)
    is_close = abs(t) < 0.5
    p = np.broadcast_to(p, Q.shape)
    # Each form is evaluated only where it is used, since a longdouble logarithm is slow.
    terms = middle * 0
    is_far = ~is_close & (middle != 0)
    terms[is_far] = sum(_relative_entropy(side[is_far], middle[is_far]) for side in (p, Q))
    # This is the same term, rearranged so that it does not cancel between close entries.
    t = t[is_close]
    terms[is_close] = middle[is_close] * (np.log1p(-t * t) + 2 * t * np.arctanh(t))
    return np.sqrt(terms.sum(axis=1) / 2)


@_definition
def hellinger(x, Y):
    p, Q = _distributions(x, Y)
    return np.sqrt(sqeuclidean(np.sqrt(p), np.sqrt(Q)) / 2)


def _unpacked(rows, n_bits):
    if n_bits is None:
        return rows
    return _wide(np.unpackbits(rows.astype(np.uint8), axis=-1, count=n_bits))


@_definition
def hamming(x, Y, w=None, n_bits=None):
    x, Y = _unpacked(x, n_bits), _unpacked(Y, n_bits)
    return (_weights(w, x) * (x != Y)).sum(axis=1) / _weights(w, x).sum()


def _contingency(x, Y, w, n_bits):
    """Weigh the features that are in both rows, x alone, Y alone, and neither."""
    x, Y = _unpacked(x, n_bits), _unpacked(Y, n_bits)
    a, B = x != 0, Y != 0
    cells = a & B, a & ~B, ~a & B, ~a & ~B
    return [(_weights(w, x) * cell).sum(axis=1) for cell in cells]


@_definition
def jaccard(x, Y, w=None, n_bits=None):
    both, left, right, _ = _contingency(x, Y, w, n_bits)
    return np.where(left + right == 0, 0, (left + right) / (both + left + right))


@_definition
def dice(x, Y, w=None, n_bits=None):
    both, left, right, _ = _contingency(x, Y, w, n_bits)
    return (left + right) / (2 * both + left + right)


@_definition
def rogerstanimoto(x, Y, w=None, n_bits=None):
    both, left, right, neither = _contingency(x, Y, w, n_bits)
    return 2 * (left + right) / (both + neither + 2 * (left + right))


@_definition
def russellrao(x, Y, w=None, n_bits=None):
    both, left, right, neither = _contingency(x, Y, w, n_bits)
    return (left + right + neither) / (both + left + right + neither)


@_definition
def sokalsneath(x, Y, w=None, n_bits=None):
    both, left, right, _ = _contingency(x, Y, w, n_bits)
    return 2 * (left + right) / (both + 2 * (left + right))


@_definition
def yule(x, Y, w=None, n_bits=None):
    both, left, right, neither = _contingency(x, Y, w, n_bits)
    discord = left * right
    return np.where(discord == 0, 0, 2 * discord / (both * neither + discord))


@_definition
def nan_euclidean(x, Y, squared=False, missing_values=np.nan):
    present = ~(np.isnan(x - Y) | (x == missing_values) | (missing_values == Y))
    gaps = np.where(present, x - Y, 0)
    squares = (gaps * gaps).sum(axis=1) * len(x) / present.sum(axis=1)
    return squares if squared else np.sqrt(squares)


@_definition
def gower(x, Y, ranges, categorical=None, ordinal=None, w=None):
    # The ordinal columns hold ranks already.
    gaps = abs(x - Y)
    terms = np.where(gaps > 0, np.minimum(gaps / _wide(ranges), 1), 0)
    if categorical is not None:
        terms[:, categorical] = gaps[:, categorical] > 0
    weights = _weights(w, x) * ~np.isnan(gaps)
    return (weights * terms).sum(axis=1) / weights.sum(axis=1)


def parameter_names(metric):
    """Return the names of the parameters that the metric's definition takes."""
    return tuple(inspect.signature(DEFINITIONS[metric]).parameters)[2:]


def learned_parameters(metric, XA, XB=None):
    """Return what cdist (or pdist, without XB) estimates when it is not given."""
    stacked = _wide(XA if XB is None else np.vstack([XA, XB]))
    if metric == "seuclidean":
        return {"V": stacked.var(axis=0, ddof=1)}
    if metric == "mahalanobis":
        centred = stacked - stacked.mean(axis=0)
        covariance = centred.T @ centred / (len(stacked) - 1)
        # LAPACK has no longdouble; a Newton step supplies the missing digits.
        inverse = _wide(np.linalg.inv(covariance.astype(np.float64)))
        return {"VI": 2 * inverse - inverse @ covariance @ inverse}
    if metric == "gower":
        references = _wide(XA if XB is None else XB)
        return {"ranges": np.fmax.reduce(references) - np.fmin.reduce(references)}
    return {}


def distances(XA, XB=None, metric="euclidean", **params):
    """Return the longdouble matrix of distances between the rows of XA and XB."""
    if not params.keys() & {"V", "VI", "ranges"}:
        params |= learned_parameters(metric, XA, XB)
    XA, XB = _wide(XA), _wide(XA if XB is None else XB)
    result = np.empty((len(XA), len(XB)), dtype=np.longdouble)
    with np.errstate(all="ignore"):
        for i, x in enumerate(XA):
            result[i] = DEFINITIONS[metric](x, XB, **params)
    return result


def error_bound(exact, XA, XB, metric, dtype, **params):
    """Return the error that the accuracy promise allows at each exact distance."""
    tol = TOLERANCE[np.dtype(dtype)]
    if metric in (*MINKOWSKI_FAMILY, "nan_euclidean"):
        size = exact
        if params.get("boxsize") is not None:
            origin = np.zeros((1, XA.shape[1]))
            farthest = origin + np.asarray(params["boxsize"]) / 2
            size = np.maximum(exact, distances(origin, farthest, metric, **params))
        p = params.get("p", 2)
        bound = tol * size / (p if 0 < p < 1 else 1)
        limits = np.finfo(dtype)
        promised = (exact == 0) | ((limits.tiny <= exact) & (exact <= limits.max))
        return np.where(promised, bound, np.inf)
    if metric in ("cosine", "correlation"):
        return tol * (np.sqrt(exact) + tol)
    if metric == "neg_inner_product":
        norms = (np.sqrt((_wide(X) ** 2).sum(axis=1)) for X in (XA, XB))
        return tol * np.outer(*norms)
    return tol * np.maximum(1, exact)


def assert_accurate(result, XA, XB=None, metric="euclidean", **params):
    """Assert the accuracy promise for one unbatched result.

    With XB, the result is a matrix. Without, it is either condensed, as from pdist,
    or a matrix of self-distances with the diagonal of ``pairwise_distances(X)``.
    """
    assert result.dtype in TOLERANCE
    if result.dtype == np.float64 and not HAS_EXTENDED_PRECISION:
        pytest.skip(NO_EXTENDED_PRECISION)
    XA = np.asarray(XA).astype(result.dtype)
    XB = None if XB is None else np.asarray(XB).astype(result.dtype)
    exact = distances(XA, XB, metric, **params)
    if XB is None and metric != "neg_inner_product":
        all_missing = np.isnan(exact.diagonal()) & (metric in MISSING_DATA_METRICS)
        np.fill_diagonal(exact, np.where(all_missing, np.nan, 0))
    with np.errstate(invalid="ignore"):
        references = XA if XB is None else XB
        bound = error_bound(exact, XA, references, metric, result.dtype, **params)
        if XB is None and result.ndim == 1:
            upper = np.triu_indices(len(XA), 1)
            exact, bound = exact[upper], bound[upper]
        assert result.shape == exact.shape
        good = np.where(
            np.isfinite(exact),
            abs(result - exact) <= bound,
            (result == exact) | (np.isnan(result) & np.isnan(exact)),
        )
    if metric != "neg_inner_product":
        good &= ~(result < 0)
    if not good.all():
        at = tuple(np.argwhere(~good)[0].tolist())
        raise AssertionError(
            f"{metric} in {result.dtype}: {(~good).sum()} of {good.size} values break "
            f"the accuracy promise; at {at}, got {result[at]!s}, exact {exact[at]!s}, "
            f"allowed error {bound[at]!s}"
        )
