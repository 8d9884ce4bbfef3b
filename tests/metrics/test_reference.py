"""The reference is itself right, and its assertion can fail. No skdist here."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import spatial, special, stats
from sklearn import metrics

import reference
from reference import TOLERANCE, assert_accurate, distances
from samples import GEOMETRIES, awkward, normal, rows, variants


def scipy_cdist(XA, XB, metric, squared=False, n_bits=None, **params):
    if n_bits:
        XA, XB = (np.unpackbits(X, axis=1, count=n_bits) for X in (XA, XB))
    return spatial.distance.cdist(XA, XB, metric, **params) ** (1 + squared)


def kd_tree(XA, XB, metric, boxsize, p=2):
    p = {"cityblock": 1, "chebyshev": np.inf}.get(metric, p)
    found, order = spatial.KDTree(XB, boxsize=boxsize).query(XA, len(XB), p=p)
    matrix = np.take_along_axis(found, order.argsort(axis=1), axis=1)
    return matrix**2 if metric == "sqeuclidean" else matrix


def by_pair(function):
    return lambda XA, XB, metric, **params: spatial.distance.cdist(XA, XB, function, **params)


def bhattacharyya_form(x, y):
    return np.sqrt(1 - np.sqrt(x * y).sum() / np.sqrt(x.sum() * y.sum()))


def gower_by_column(x, y, ranges, w=None):
    terms = np.ma.masked_invalid(abs(x - y) / ranges).clip(max=1)
    return np.ma.average(terms, weights=w)


PEERS = {
    "haversine": metrics.pairwise_distances,
    "nan_euclidean": metrics.pairwise_distances,
    "neg_inner_product": lambda XA, XB, metric: -XA @ XB.T,
    "hellinger": by_pair(bhattacharyya_form),
    "kl_divergence": by_pair(lambda x, y: special.rel_entr(x / x.sum(), y / y.sum()).sum()),
    "spearman": by_pair(lambda x, y: 1 - stats.spearmanr(x, y).statistic),
    "aitchison": by_pair(
        lambda x, y: np.linalg.norm(np.log(x / stats.gmean(x) / y * stats.gmean(y)))
    ),
    "tanimoto": by_pair(lambda x, y: 2 / (1 + 1 / spatial.distance.braycurtis(x, y))),
    "gower": by_pair(gower_by_column),
}
CASES = [
    case
    for name in reference.DEFINITIONS
    for case in variants(name, reference.parameter_names(name))
]


def test_longdouble_is_wider_than_float64():
    assert np.finfo(np.longdouble).eps < np.finfo(np.float64).eps / 1000
    assert np.finfo(np.longdouble).maxexp > 4 * np.finfo(np.float64).maxexp


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_a_peer_on_ordinary_data(case):
    XA, XB, params = case.operands(9, 11, 13)
    peer = kd_tree if "boxsize" in params else PEERS.get(case.metric, scipy_cdist)
    exact = distances(XA, XB, case.metric, **params)
    assert np.isfinite(exact).all()
    assert_allclose(exact, peer(XA, XB, case.metric, **params), rtol=1e-12)


@pytest.mark.parametrize("p", [0.25, 1, 2, 7, np.inf])
def test_weighted_minkowski_agrees_with_scipy(p):
    X, w = normal(6, 4), [0.5, 0, 2, 1]
    expected = scipy_cdist(X, X, "minkowski", p=p, w=w)
    assert_allclose(distances(X, X, "minkowski", p=p, w=w), expected, rtol=1e-13)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_estimates_as_scipy_does(metric):
    XA, XB = normal(20, 3), 2 * normal(15, 3, seed=1)
    assert_accurate(spatial.distance.cdist(XA, XB, metric), XA, XB, metric)
    assert_accurate(spatial.distance.pdist(XA, metric), XA, None, metric)


def test_gower_by_hand():
    XB = [[0, 5, 1, 7], [4, np.nan, 2, 7], [1, 6, 9, 7]]
    exact = distances([[1, 8, 2, 7]], XB, "gower", categorical=[2])
    assert_allclose(exact, [[(1 / 4 + 1 + 1) / 4, (3 / 4) / 3, (1 + 1) / 4]])


def mp_cosine(x, y):
    return 1 - mpmath.fdot(x, y) / mpmath.sqrt(mpmath.fdot(x, x) * mpmath.fdot(y, y))


def mp_correlation(x, y):
    return mp_cosine(x - x.mean(), y - y.mean())


def mp_jensenshannon(x, y):
    p, q = x / x.sum(), y / y.sum()
    entries = zip([*p, *q], [*q, *p], strict=True)
    total = sum(a * mpmath.log(2 * a / (a + b)) for a, b in entries if a)
    return mpmath.sqrt(total / 2)


def mp_haversine(x, y):
    north, east = (mpmath.sin(gap / 2) ** 2 for gap in x - y)
    rings = mpmath.cos(x[0]) * mpmath.cos(y[0])
    return 2 * mpmath.asin(mpmath.sqrt(north + rings * east))


@pytest.mark.parametrize("gap", [1e-3, 1e-8, 1e-14])
@pytest.mark.parametrize(
    ("metric", "textbook", "move"),
    [
        ("cosine", mp_cosine, lambda x: 3 * x),
        ("correlation", mp_correlation, lambda x: x + 1e9),
        ("jensenshannon", mp_jensenshannon, lambda x: 3 * x),
        ("haversine", mp_haversine, lambda x: x),
        ("haversine", mp_haversine, lambda x: x * [-1, 1] + [0, np.pi]),
    ],
)
def test_agrees_with_mpmath_where_the_textbook_cancels(metric, textbook, move, gap):
    X = rows(metric, 1, 9)
    Y = move(X * (1 + gap * normal(*X.shape, seed=1)))
    exact = distances(X, Y, metric)
    allowed = reference.error_bound(exact, X, Y, metric, np.float64).item()
    with mpmath.workdps(80):
        truth = textbook(*np.vectorize(mpmath.mpf)(np.vstack([X, Y])))
        error = abs(mpmath.fdiv(*exact.item().as_integer_ratio()) - truth)
    assert error < float(allowed) / 1000


@pytest.mark.parametrize(
    ("metric", "x", "y", "params", "exact", "units"),
    [
        ("euclidean", [3e-9, 0], [0, 4e-9], {}, 5e-9, 5e-9),
        ("minkowski", [1, 0], [0, 1], {"p": 0.5}, 4, 8),
        ("cityblock", [1, 0], [0, 0], {"boxsize": 8}, 1, 8),
        ("cosine", [1, 0], [-1, 0], {}, 2, 2**0.5),
        ("neg_inner_product", [3, 4], [-8, 6], {}, 0, 50),
        ("braycurtis", [3, 1], [2, 2], {}, 0.25, 1),
        ("canberra", [1, 0, 1], [0, 1, 0], {}, 3, 3),
    ],
)
def test_the_assertion_holds_the_bound(metric, x, y, params, exact, units, dtype):
    def check(share):
        value = exact + share * units * TOLERANCE[np.dtype(dtype)]
        assert_accurate(np.array([[value]], dtype), [x], [y], metric, **params)

    check(0.9)
    check(-0.9)
    for share in (1.1, -1.1, np.nan):
        with pytest.raises(AssertionError, match="accuracy promise"):
            check(share)


@pytest.mark.parametrize(("metric", "value"), [("euclidean", 5e-324), ("hellinger", -1e-20)])
def test_the_assertion_rejects_a_false_zero_and_a_negative(metric, value):
    with pytest.raises(AssertionError, match="accuracy promise"):
        assert_accurate(np.array([[value]]), [[1, 2]], [[1, 2]], metric)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_awkward_data_lies_where_the_promise_applies(geometry, dtype):
    XA, XB = awkward(geometry, 20, 20, 24, dtype)
    exact = distances(XA, XB)
    assert np.isfinite(reference.error_bound(exact, XA, XB, "euclidean", dtype)).all()
