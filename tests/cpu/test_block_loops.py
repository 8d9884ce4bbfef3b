"""Sorting, packing, and the loops for blocks that are too thin for a tile."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import connected_components

import skdist
from helpers import assert_same_bits
from samples import normal
from skdist._backends.common.preparation import binarize
from skdist._inputs.operand import as_contiguous
from skdist._metrics.steps import Binarize
from skdist_kernels.cpu.search.sort_loop import sort_loop
from skdist_kernels.cpu.search.union_loop import join_components


@pytest.mark.parametrize("width", [0, 1, 31, 32, 33, 75])
def test_truths_are_packed_as_numpy_packs_them(width):
    X = np.round(normal(2, 5, width))
    for rows in (X, X != 0, X.astype("i1"), np.asfortranarray(X != 0), X[0].astype("i2")):
        expected = binarize(Binarize(width, to_words=True), np.packbits(rows != 0, axis=-1))
        assert_same_bits(binarize(Binarize(None, to_words=True), rows), expected)


def test_rows_are_sorted_however_their_values_are_spread(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    ends = [[], [np.nan], [np.inf], [-np.inf, np.nan], [info.max, -info.max], [1e9], [0, -0.0]]
    rows = [
        rng.permutation(np.append(values[:size], extra * 3))
        for values in (normal(700), np.round(normal(700)), np.ones(700), normal(700) * info.tiny)
        for size in (0, 1, 2, 9, 700)
        for extra in ends
    ]
    rows += [normal(2**14), normal(2**14 + 1)]
    sizes = list(map(len, rows))
    values, indices = np.concatenate(rows).astype(dtype), rng.permutation(sum(sizes))
    order = np.lexsort([indices, values, np.arange(len(rows)).repeat(sizes)])
    expected = values[order], indices[order]
    sort_loop(values.dtype, indices.dtype)(values, indices, np.cumsum([0, *sizes]))
    assert_same_bits([values, indices], expected)


@pytest.mark.parametrize("few", [1, 3, 5])
@pytest.mark.parametrize("d", [3, 70])
def test_a_few_rows_on_either_side_of_many(few, d, dtype):
    X, Y = abs(normal(2, 4100, d, dtype=dtype))
    for metric in ["euclidean", "kl_divergence"][: 1 + (dtype == np.float64)]:
        wide, tall = (skdist.cdist(*pair, metric) for pair in ((X[:11], Y), (X, Y[:11])))
        assert_same_bits(skdist.cdist(X[:few], Y, metric), wide[:few])
        assert_same_bits(skdist.cdist(X, Y[:few], metric), tall[:, :few])
        batched = skdist.cdist(X.reshape(2, -1, d), Y[:few], metric)
        assert_same_bits(batched.reshape(-1, few), tall[:, :few])


@pytest.mark.parametrize(("n", "m", "d"), [(1, 1, 3), (1, 1, 70), (1, 3, 9), (4, 1, 2), (4, 4, 3)])
def test_many_items_of_a_few_pairs(path, n, m, d):
    XA, XB = normal(403, n, d), normal(403, m, d, seed=1)
    XB[5, 0], XB[7] = XA[5, 0], XB[7] * 1e200
    expected = np.stack([skdist.cdist(*item) for item in zip(XA, XB, strict=True)])
    assert_same_bits(skdist.cdist(XA, XB), expected)


@pytest.mark.parametrize("shape", [(4099, 1), (1367, 3), (131, 37), (2, 2049), (3, 70, 21)])
def test_columns_that_lie_side_by_side_are_transposed(shape, dtype):
    X = normal(*shape, dtype=dtype)
    by_columns = np.ascontiguousarray(X.swapaxes(-1, -2)).swapaxes(-1, -2)
    assert_same_bits(as_contiguous(by_columns, X.dtype), X)


@pytest.mark.parametrize("n_edges", [0, 1, 40, 400])
def test_components_are_joined_as_scipy_joins_them(n_edges):
    rng = np.random.default_rng(n_edges)
    labels = rng.permutation(np.arange(300, dtype=np.int32) % 100)
    starts, ends = rng.integers(300, size=(2, n_edges))

    def by_scipy(chosen):
        edges = labels[starts[chosen]], labels[ends[chosen]]
        graph = sparse.coo_array((np.ones(len(edges[0])), edges), shape=(100, 100))
        count, numbers = connected_components(graph, directed=False)
        return count, numbers[labels].tolist()

    union = join_components(labels, 100, starts, ends)
    assert (union.n_components, union.labels.tolist()) == by_scipy(slice(None))
    # The edges that joined are a spanning forest.
    assert by_scipy(union.has_joined) == by_scipy(slice(None))
    assert union.has_joined.sum() == 100 - union.n_components
