"""The contract's promises on a GPU, through the public functions."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import squareform

import skdist
from gpus import CUDA, TINY, get, put
from helpers import assert_graph, assert_same_bits, rejected, sorted_neighbors
from reference import assert_accurate, distances
from registry import ALL_CASES, PLAIN_CASES, for_each, plain_cases
from samples import GEOMETRIES, awkward, normal


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, "float32") for case in ALL_CASES] + [(case, "float64") for case in PLAIN_CASES],
    ids=str,
)
def test_every_metric_is_accurate(gpu, case, dtype):
    XA, XB, params = case.operands(19, 35, 37, dtype)
    result = skdist.cdist(put(gpu, XA), XB, case.metric, dtype=dtype, **params)
    assert_accurate(get(gpu, result), XA, XB, case.metric, **params)


@pytest.mark.parametrize(
    ("metric", "dtype", "n", "m", "d"),
    [
        ("euclidean", np.float32, 129, 127, 9),
        ("euclidean", np.float32, 128, 130, 8),
        ("euclidean", np.float32, 129, 66, 129),
        ("euclidean", np.float64, 63, 65, 7),
        ("euclidean", np.float64, 1, 64, 257),
        ("jensenshannon", np.float32, 33, 31, 17),
        ("jaccard", np.float32, 129, 70, 257),
    ],
)
def test_matrices_around_the_tile_edges(gpu_in_each_order, metric, dtype, n, m, d):
    gpu = gpu_in_each_order
    XA, XB, _ = plain_cases(metric)[0].operands(n, m, d, dtype)
    result = skdist.cdist(put(gpu, XA), put(gpu, np.asfortranarray(XB)), metric)
    assert_accurate(get(gpu, result), XA, XB, metric)


@pytest.mark.parametrize(("dtype", "n"), [(np.float32, 129), (np.float64, 65), (np.float64, 130)])
def test_triangles_around_the_tile_edges(gpu_in_each_order, dtype, n):
    gpu, X = gpu_in_each_order, normal(n, 9, dtype=dtype)
    condensed = get(gpu, skdist.pdist(put(gpu, X)))
    assert_accurate(condensed, X)
    assert_same_bits(get(gpu, skdist.cdist(put(gpu, X), put(gpu, X))), squareform(condensed))


@pytest.mark.parametrize(("dtype", "n", "m"), [(np.float32, 129, 520), (np.float64, 65, 321)])
def test_neighbours_around_the_tile_edges(gpu_in_each_order, dtype, n, m):
    gpu = gpu_in_each_order
    # Whole numbers tie often, and their distances are exact.
    X, Y = (np.rint(2 * normal(count, 3, dtype=dtype, seed=count)) for count in (n, m))
    exact = distances(X, Y, "cityblock").astype(dtype)
    order = np.argsort(exact, axis=1, kind="stable")
    exact = np.take_along_axis(exact, order, axis=1)
    found = skdist.kneighbors(put(gpu, X), put(gpu, Y), 7, metric="cityblock")
    assert_same_bits(get(gpu, found), (exact[:, :7], order[:, :7]))
    graph = skdist.radius_neighbors(put(gpu, X), put(gpu, Y), 2, metric="cityblock")
    assert_graph(graph, exact, order, exact <= 2, m)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_awkward_data_is_accurate(gpu, geometry, dtype):
    XA, XB = awkward(geometry, 20, 21, 12, dtype)
    for metric in ("euclidean", "cosine"):
        assert_accurate(skdist.cdist(XA, XB, metric, **CUDA), XA, XB, metric)


def test_long_rows_are_summed_in_runs(gpu):
    XA, XB = np.full((1, 10_000), 0.1, np.float32), np.zeros((1, 10_000), np.float32)
    assert_accurate(
        skdist.paired_distances(XA, XB, metric="cityblock", **CUDA)[None], XA, XB, "cityblock"
    )


@for_each(plain_cases("euclidean", "correlation", "jaccard", "kl_divergence"))
def test_a_value_depends_on_its_two_rows_alone(gpu, case):
    X, Y, _ = case.operands(66, 66, 140, np.float32)
    matrix = skdist.pairwise_distances(X, Y, case.metric, method="direct", **CUDA)
    assert_same_bits(skdist.paired_distances(X, Y, metric=case.metric, **CUDA), matrix.diagonal())
    assert_same_bits(skdist.pairwise_distances(X[:3], Y[5:9], case.metric, **CUDA), matrix[:3, 5:9])


def test_blocks_do_not_change_a_bit(gpu):
    X, Y = normal(270, 3), normal(140, 3, seed=1)
    square = skdist.pairwise_distances(X, **CUDA)
    assert_accurate(square, X)
    for rows in (X, put(gpu, X)):
        home = (lambda result: result) if rows is X else (lambda result: get(gpu, result))
        assert_same_bits(home(skdist.pairwise_distances(rows, **TINY)), square)
        assert_same_bits(home(skdist.pdist(rows, **TINY)), squareform(square))
        assert_same_bits(home(skdist.cdist(rows, Y, **TINY)), skdist.cdist(X, Y, **CUDA))
        paired = skdist.paired_distances(rows, X[::-1], **TINY)
        assert_same_bits(home(paired), square[:, ::-1].diagonal())
        chunks = skdist.pairwise_distances_chunked(rows, device="cuda", working_memory=0.2)
        assert_same_bits(np.vstack([home(chunk) for chunk in chunks]), square)


@pytest.mark.parametrize("options", [CUDA, TINY], ids=["whole", "blocks"])
def test_neighbours_leave_out_the_row_itself(gpu, options):
    X = np.rint(normal(270, 2))
    values, order = sorted_neighbors(X, **CUDA)
    assert_same_bits(skdist.kneighbors(X, None, 40, **options), (values[:, :40], order[:, :40]))
    graph = skdist.radius_neighbors(X[:140], None, 0.5, **options)
    values, order = sorted_neighbors(X[:140], **CUDA)
    assert_graph(graph, values, order, values <= 0.5, 140)


@pytest.mark.filterwarnings("ignore:The .* distances hold NaN")
def test_nan_and_rescaled_distances_take_their_place_among_neighbours(gpu):
    Y = normal(70, 4) * np.logspace(-200, 200, 70)[:, None]
    Y[::9] = np.nan
    X = np.zeros((2, 4))
    found = get(gpu, skdist.kneighbors(put(gpu, X), Y, 70, metric="nan_euclidean"))
    assert_same_bits(found, sorted_neighbors(X, Y, "nan_euclidean", **CUDA))
    assert_accurate(np.take_along_axis(found[0], found[1].argsort(), 1), X, Y, "nan_euclidean")


@pytest.mark.parametrize("metric", ["cityblock", "seuclidean"])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_batches_broadcast(gpu, metric, on_gpu):
    XA, XB = normal(2, 1, 5, 3), normal(3, 6, 3, seed=1)
    operands = [put(gpu, each) if on_gpu else each for each in (XA, XB)]
    results = skdist.cdist(*operands, metric, **CUDA), skdist.pdist(operands[1], metric, **CUDA)
    matrices, condensed = get(gpu, results) if on_gpu else results
    for a, b in np.ndindex(2, 3):
        assert_accurate(matrices[a, b], XA[a, 0], XB[b], metric)
        assert_accurate(condensed[b], XB[b], None, metric)


@pytest.mark.gpu
def test_more_batch_items_than_a_grid_has_planes():
    X = normal(70_000, 2, 3)
    np.testing.assert_allclose(skdist.pdist(X, **CUDA), skdist.pdist(X, device="cpu"), rtol=2e-13)


@pytest.mark.gpu
def test_condensed_positions_past_two_to_the_31():
    import cupy

    X = np.random.default_rng(0).permutation(65_600).astype(np.float32)[:, None]
    i, j = np.triu_indices(3000, 1)
    tail = skdist.pdist(cupy.asarray(X), "cityblock")[-len(i) :]
    assert_same_bits(tail.get(), abs(X[-3000:, 0][i] - X[-3000:, 0][j]))


@pytest.mark.gpu
def test_large_results_stream_to_the_host():
    import cupy

    X, Y = normal(9001, 70, dtype=np.float32), normal(8999, 70, dtype=np.float32, seed=1)
    for function, operands in [(skdist.cdist, (X, Y)), (skdist.cdist, (X, X)), (skdist.pdist, [X])]:
        expected = function(*map(cupy.asarray, operands)).get()
        for working_memory in (None, 60):
            found = function(*operands, device="cuda", working_memory=working_memory)
            assert np.array_equal(found, expected)
    assert_accurate(skdist.cdist(X, Y, **CUDA)[::450], X[::450], Y)


@pytest.mark.parametrize(("n", "m", "d"), [(0, 3, 2), (3, 0, 2), (3, 2, 0)])
def test_empty_input(gpu, n, m, d):
    result = skdist.cdist(put(gpu, np.ones((n, d))), put(gpu, np.ones((m, d))))
    assert_same_bits(get(gpu, result), np.zeros((n, m)))


def test_nan_is_kept_by_a_maximum(gpu, dtype):
    XA, XB = np.array([[np.nan, 2], [1, np.inf]], dtype), np.zeros((1, 2), dtype)
    assert_same_bits(
        skdist.cdist(XA, XB, "chebyshev", **CUDA), np.array([[np.nan], [np.inf]], dtype)
    )


def test_any_strides_are_read_in_place(gpu):
    X = normal(40, 30)
    held = put(gpu, X)
    for view in (np.s_[::2, 1::3], np.s_[::-1, ::-1]):
        expected = skdist.pdist(X[view].copy(), **CUDA)
        assert_same_bits(get(gpu, skdist.pdist(held[view])), expected)
    assert_same_bits(get(gpu, held), X)


@pytest.mark.parametrize("stored", [bool, np.uint8, np.int64, np.float16, np.float32])
def test_any_dtype_gives_the_result_of_its_clean_copy(gpu, stored):
    X = abs(3 * normal(9, 40)).astype(stored)
    for metric in ("cityblock", "jaccard"):
        result = skdist.cdist(put(gpu, X), X[:4], metric, dtype=np.float64)
        assert_accurate(get(gpu, result), X, X[:4], metric)


def test_sparse_rows_are_made_dense_by_the_block(gpu):
    X = normal(140, 5).clip(0)
    assert_same_bits(skdist.pdist(scipy.sparse.coo_array(X), **TINY), skdist.pdist(X, **CUDA))


def test_threads_share_a_gpu(gpu):
    inputs = [normal(20 + n, 3, seed=n) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for X, result in zip(inputs, pool.map(lambda X: skdist.pdist(X, **CUDA), inputs)):
            assert_accurate(result, X)


def test_subnormals_survive(gpu):
    X = np.float32([[1e-40, 0], [0, 0]])
    assert get(gpu, skdist.pdist(put(gpu, X), "cityblock", dtype=np.float64)) == X[0, 0]
    assert get(gpu, skdist.pdist(put(gpu, X), "jaccard")) == 1


def test_hamming_compares_large_integers_exactly(gpu):
    X = put(gpu, [[2**60, 1], [2**60 + 1, 1]])
    assert get(gpu, skdist.pdist(X, "hamming")) == 0.5


def test_packed_bits_with_weights_and_stray_bits(gpu):
    X = np.full((3, 2), 0b10110111, np.uint8)
    X[1], X[2, 1] = 0b01100101, 0b10110000
    for params in ({"n_bits": 13}, {"n_bits": 13, "w": np.arange(13.0)}):
        assert_accurate(
            get(gpu, skdist.pdist(put(gpu, X), "dice", **params)), X, None, "dice", **params
        )


def _many_channels(x, y, scale):
    waves = sum(np.sin(k * x) * np.cos(k * y) for k in range(1, 7))
    rest = np.arctan(x * y) + np.expm1(-abs(x)) + np.log1p(y * y) + np.exp(np.minimum(x, y))
    return scale * waves + rest + np.floor(x) + np.rint(y) + np.fmod(x, 0.5) + abs(x - y) ** 1.3


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_users_metric(gpu, reduce):
    XA, XB, scale = normal(5, 11), normal(7, 11, seed=1), np.arange(11.0)
    metric = skdist.Metric(_many_channels, reduce=reduce, finish=lambda total: total - 1)
    expected = getattr(np, reduce)(_many_channels(XA[:, None], XB, scale), axis=2) - 1
    result = skdist.cdist(XA, XB, metric, scale=scale, **CUDA)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-13 * abs(expected).max())


def test_out_on_the_gpu(gpu):
    X = normal(6, 6)
    held, out = put(gpu, X), put(gpu, np.empty((6, 6)))
    assert skdist.cdist(held, X[::-1], out=out) is out
    assert_accurate(get(gpu, out), X, X[::-1])
    for bad, message in [(held, "shares memory"), (out[:5], "shape"), (X.copy(), "GPU")]:
        with rejected(message):
            skdist.cdist(held, X, out=bad)


def test_values_on_the_gpu_are_checked(gpu):
    X = np.array([[1, np.nan], [-np.inf, 2]])
    with rejected("NaN"):
        skdist.pairwise_distances(put(gpu, X))
    with rejected("infinity"):
        skdist.pairwise_distances(put(gpu, X), metric="nan_euclidean")
    with rejected("negative"):
        skdist.pdist(put(gpu, X), "hellinger")
    with rejected("complex"):
        skdist.pdist(put(gpu, X.astype(complex)))
    with pytest.warns(RuntimeWarning, match=r"first rows with NaN are \[0\]"):
        skdist.pairwise_distances(put(gpu, X[:1]), np.ones((1, 2)), ensure_all_finite=False)


@pytest.mark.parametrize("mode", ["distance", "kernel", "knn", "radius"])
def test_a_transformer_fitted_on_a_gpu_loads_anywhere(gpu, mode):
    X = normal(12, 3)
    expected = skdist.PairwiseDistanceTransformer(mode=mode, device="cpu").fit(X).transform(X[:4])
    fitted = skdist.PairwiseDistanceTransformer(mode=mode).fit(put(gpu, X))
    saved, result = pickle.dumps(fitted), fitted.transform(put(gpu, X[:4]))
    assert b"cupy" not in saved
    assert b"emulator" not in saved
    if mode in ("knn", "radius"):
        result, expected = result.toarray(), expected.toarray()
    else:
        result = get(gpu, result)
    np.testing.assert_allclose(result, expected, rtol=2e-13)


def test_work_on_the_host_comes_back_to_the_gpu(gpu):
    X = normal(5, 3)
    held, out = put(gpu, X), put(gpu, np.empty(10))
    assert skdist.pdist(held, device="cpu", out=out) is out
    assert_same_bits(get(gpu, out), skdist.pdist(X, device="cpu"))
    result = skdist.cdist(held, X, lambda a, b: abs(a - b).sum())
    assert_accurate(get(gpu, result), X, X, "cityblock")
    found = skdist.kneighbors(result, None, 2, metric="precomputed")
    assert_same_bits(get(gpu, found)[1], skdist.kneighbors(X, None, 2, metric="cityblock")[1])


@pytest.mark.parametrize("k", [1, 3])
def test_a_few_queries_share_their_references_among_many_lists(gpu, monkeypatch, k):
    monkeypatch.setattr(gpu, "n_processors", 13)
    X, Y = normal(2, 2), normal(6700, 2, seed=1)
    values, order = sorted_neighbors(X, Y, "cityblock", device="cpu")
    found = skdist.kneighbors(X, Y, k, metric="cityblock", **CUDA)
    assert_same_bits(found, (values[:, :k], order[:, :k]))
