"""Each dense route can be forced on few rows, and the direct ones share their bits."""

import numpy as np
import pytest

import skdist
from helpers import assert_same_bits
from reference import assert_accurate
from routes import ROUTE_COSTS, forced_route
from skdist._utils.routes import RouteName

DIRECT = [RouteName.PAIR_LOOP, RouteName.ACROSS_ITEMS, RouteName.TILES, RouteName.TRANSPOSED_TILES]


@pytest.mark.parametrize("route", DIRECT, ids=lambda route: route.name)
@pytest.mark.parametrize("n_features", [3, 70])
def test_the_direct_routes_give_the_same_bits(route, n_features, dtype):
    XA, XB = np.split(np.random.default_rng(0).normal(size=(3, 20, n_features)), [9], axis=1)
    expected = skdist.cdist(XA, XB, dtype=dtype)
    with forced_route(route):
        assert_same_bits(skdist.cdist(XA, XB, dtype=dtype), expected)


def _ends_of(stored):
    """Whole numbers at both ends of a dtype's range, and around the middle where a sign flips."""
    info = np.iinfo(stored)
    middle = (info.min + info.max) // 2
    centres = [info.min + 20, middle, info.max - 20]
    steps = np.random.default_rng(0).integers(-20, 21, (24, 33)).astype(object)
    return (np.array(centres * 8, object)[:, None] + steps).astype(stored)


@pytest.mark.parametrize("route", ROUTE_COSTS, ids=lambda route: route.name)
@pytest.mark.parametrize("stored", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_integers_at_the_ends_of_their_range(route, stored, dtype):
    X = _ends_of(stored)
    # Only a batch can run across items, and only a lone matrix can be rescaled.
    batch = (None,) if route is RouteName.ACROSS_ITEMS else ()
    with forced_route(route):
        found = skdist.cdist(X[:11][batch], X[batch], dtype=dtype)
    assert_accurate(found.reshape(11, 24), X[:11].astype(dtype), X.astype(dtype), "euclidean")


@pytest.mark.parametrize("route", [RouteName.GUARDED, RouteName.LATTICE, RouteName.RESCALED])
@pytest.mark.parametrize("end", ["smallest_subnormal", "tiny", "max"])
def test_floats_at_the_ends_of_their_range(route, end, dtype):
    rng = np.random.default_rng(0)
    limit = getattr(np.finfo(dtype), end)
    factors = rng.uniform(-1, 1, (30, 5)) / 5 if end == "max" else rng.integers(-99, 99, (30, 5))
    X = factors.astype(dtype) * limit
    X[0], X[1], X[2, 0] = 0, 1, np.finfo(dtype).max / 2
    if end == "smallest_subnormal":  # No scale could bring rows that are all like this into range.
        X[10:] = rng.normal(size=(20, 5)) * 1e6 * np.finfo(dtype).tiny
    with forced_route(route):
        assert_accurate(skdist.cdist(X[:12], X), X[:12], X, "euclidean")
