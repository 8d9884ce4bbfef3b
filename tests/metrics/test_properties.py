"""Seeded properties over shapes around the edges of tiles and of summation blocks."""

from contextlib import nullcontext

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import skdist
from helpers import assert_graph, assert_same_bits, sorted_neighbors
from reference import MINKOWSKI_FAMILY, assert_accurate
from registry import PLAIN_CASES, plain_cases
from routes import general_path, guarded_form, has_guarded_form, on_every_route
from samples import GEOMETRIES, LAYOUTS, awkward


def around(*edges):
    return st.sampled_from(sorted({edge + step for edge in edges for step in (-1, 0, 1)}))


row_counts = around(2, 5, 8, 12, 16, 24, 32, 48, 64, 96)
widths = around(3, 8, 16, 64, 128)
dtypes = st.sampled_from([np.float32, np.float64])
layouts = st.sampled_from(list(LAYOUTS))
geometries = st.sampled_from(list(GEOMETRIES))
seeds = st.integers(0, 2**16)
robust_cases = st.sampled_from(plain_cases(*MINKOWSKI_FAMILY, "cosine"))


@settings(max_examples=150)
@given(st.sampled_from(PLAIN_CASES), row_counts, row_counts, widths, dtypes, seeds)
def test_every_metric_at_the_edges(case, n, m, d, dtype, seed):
    XA, XB, params = case.operands(n, m, d, dtype, seed)
    for result in on_every_route(skdist.cdist, XA, XB, case.metric, **params):
        assert_accurate(result, XA, XB, case.metric, **params)


@settings(max_examples=100)
@given(robust_cases, geometries, row_counts, row_counts, around(2, 64, 256, 1024), dtypes, layouts)
def test_awkward_data_at_the_edges(case, geometry, n, m, d, dtype, layout):
    XA, XB = awkward(geometry, n, m, d, dtype)
    params = case.params(d)
    given = LAYOUTS[layout](XA), LAYOUTS[layout](XB), case.metric
    # The reference is slow on wide rows; the last row is in the ragged tile.
    some = slice(None, None, -(1 + d // 64))
    for result in on_every_route(skdist.cdist, *given, **params):
        assert_accurate(result[some], XA[some], XB, case.metric, **params)


@settings(max_examples=100)
@given(st.data(), robust_cases, st.sampled_from([(3, 2), (13, 3), (49, 17)]), dtypes)
def test_any_finite_values(data, case, shape, dtype):
    values = st.floats(allow_nan=False, allow_infinity=False, width=np.finfo(dtype).bits)
    XA, XB = (data.draw(arrays(dtype, shape, elements=values)) for _ in range(2))
    params = case.params(shape[1])
    for result in on_every_route(skdist.cdist, XA, XB, case.metric, **params):
        assert_accurate(result, XA, XB, case.metric, **params)


@settings(max_examples=60)
@given(robust_cases, geometries, row_counts, widths, dtypes)
def test_condensed_is_the_upper_triangle(case, geometry, n, d, dtype):
    X, _ = awkward(geometry, n, 1, d, dtype)
    params = case.params(d)
    is_guarded = has_guarded_form(case.metric, d, dtype, **params)
    for route in (nullcontext, general_path, *[guarded_form] * is_guarded):
        with route():
            square = skdist.cdist(X, X, case.metric, **params)
            assert_same_bits(square.T, square)
            assert_same_bits(skdist.pdist(X, case.metric, **params), square[np.triu_indices(n, 1)])


@settings(max_examples=60)
@given(st.data(), geometries, row_counts, row_counts, widths, dtypes)
def test_neighbors_at_the_edges(data, geometry, n, m, d, dtype):
    X, Y = awkward(geometry, n, m, d, dtype)
    k = data.draw(st.integers(1, m))
    distances, indices = sorted_neighbors(X, Y)
    assert_same_bits(skdist.kneighbors(X, Y, k), [distances[:, :k], indices[:, :k]])
    radius = distances[0, k - 1]
    graph = skdist.radius_neighbors(X, Y, float(radius))
    assert_graph(graph, distances, indices, distances <= radius, m)
