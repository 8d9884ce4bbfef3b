"""Small inputs that other libraries get wrong, alone and among enough rows for tiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import skdist
from helpers import FUNCTIONS, assert_same_bits, outputs, rejected, run_python
from reference import assert_accurate
from samples import normal

NAN = np.nan
# name: (metric, parameters, x, y, the right distance)
TRAPS = {
    "cancellation": ("euclidean", {}, [1.7e9], [1.7e9 + 3], 3),
    "float32_cancellation": ("euclidean", {}, np.float32([30000]), np.float32([30002]), 2),
    "cosine_with_itself": ("cosine", {}, [1.0, 2], [1.0, 2], 0),
    "cosine_of_a_small_angle": ("cosine", {}, [1.0, 0], [1, 1e-9], 5e-19),
    "squares_overflow": ("euclidean", {}, [3e200, 4e200], [0.0, 0], 5e200),
    "squares_underflow": ("euclidean", {}, [3e-200, 4e-200], [0.0, 0], 5e-200),
    "powers_overflow": ("minkowski", {"p": 200}, [50.0, 40], [0.0, 0], 50),
    "negative_sum": ("jensenshannon", {}, [0.1, 0.9], [0.1 + 1e-10, 0.9 - 1e-10], 1.1785e-10),
    "integers_wrap": ("cityblock", {}, np.uint8([3]), np.uint8([10]), 7),
    "counts_in_a_set": ("dice", {}, [3, 0, 1], [2, 1, 1], 0.2),
}


def check_pair(value, metric, params, x, y, right):
    assert_accurate(value.reshape(1, 1), [x], [y], metric, **params)
    assert_allclose(value, right, rtol=1e-3)


def embedded(x, y, n, width):
    """Make x and y the last of n rows each, with zeros up to the width."""
    operands = []
    for seed, row in enumerate(map(np.asarray, (x, y))):
        X = (1 + abs(normal(n, max(width, len(row)), seed=seed))).astype(row.dtype)
        X[-1] = np.pad(row, (0, X.shape[1] - len(row)))
        operands.append(X)
    return operands


@pytest.mark.parametrize("function", [f for f in FUNCTIONS if f != "pairwise_distances_argmin"])
@pytest.mark.parametrize("trap", TRAPS)
def test_alone_in_every_function(trap, function):
    metric, params, x, y, _ = TRAPS[trap]
    if function == "radius_neighbors":
        value = skdist.radius_neighbors([x], [y], np.inf, metric=metric, **params).data
    else:
        value = outputs(function, np.array([x, y]), np.array([y, y]), metric, **params)[0]
    check_pair(value.flat[0], *TRAPS[trap])


@pytest.mark.parametrize(("n", "width"), [(1, 40), (25, 0), (26, 0), (60, 0), (60, 40)])
@pytest.mark.parametrize("trap", TRAPS)
def test_among_other_rows(trap, n, width, method):
    metric, params, x, y, _ = TRAPS[trap]
    XA, XB = embedded(x, y, n, width)
    keywords = {"metric": metric, "method": method, **params}
    check_pair(skdist.cdist(XA, XB, **keywords)[-1, -1], *TRAPS[trap])
    check_pair(skdist.pairwise_distances(XA, XB, **keywords)[-1, -1], *TRAPS[trap])
    check_pair(skdist.pdist(np.vstack([XA, XB[-1:]]), **keywords)[-1], *TRAPS[trap])


@pytest.mark.parametrize("n", [4, 200])
def test_near_duplicates_far_from_the_origin(n):
    X = (1000 + normal(n, 64)).astype(np.float32)
    Y = (X + 0.01 * normal(n, 64, seed=1)).astype(np.float32)
    assert_accurate(skdist.pairwise_distances(X, Y), X, Y)


@pytest.mark.parametrize("n", [4, 200])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_row_is_at_zero_from_its_copy(metric, n, dtype):
    X = 10 + normal(n, 64, dtype=dtype)
    assert not skdist.pairwise_distances(X, X.copy(), metric).diagonal().any()
    # In another order, the operands cannot be recognised as equal.
    assert not skdist.pairwise_distances(X, X[::-1], metric)[::-1].diagonal().any()


@pytest.mark.parametrize(("n", "others"), [(1, 0), (60, 100), (60, 6000)])
@pytest.mark.parametrize(
    ("query", "references", "order", "right"),
    [
        (1.7e9, 1.7e9 + np.array([3, 1, 0]), [2, 1, 0], [0, 1, 3]),
        (0.0, [1, -1, 1, -1, 1, 0], [5, 0, 1], [0, 1, 1]),
    ],
    ids=["offset", "ties"],
)
def test_order_of_neighbors(query, references, order, right, n, others):
    Y = np.r_[references, query + 10 + np.arange(others)][:, None]
    distances, indices = skdist.kneighbors(np.full((n, 1), query), Y, 3)
    assert_array_equal(indices, [order] * n)
    assert_array_equal(distances, [right] * n)


@pytest.mark.parametrize(("n", "width"), [(1, 0), (1, 40), (60, 0), (60, 40)])
@pytest.mark.parametrize("x", [[NAN, 2], [2, NAN]])
def test_a_maximum_keeps_nan(x, n, width):
    XA, XB = embedded(x, [0.0, 0], n, width)
    for metric, params in [("chebyshev", {}), ("minkowski", {"p": np.inf})]:
        assert np.isnan(skdist.cdist(XA, XB, metric, **params)[-1]).all()
        assert np.isnan(skdist.cdist(XB, XA, metric, **params)[:, -1]).all()


@pytest.mark.parametrize("n", [4, 300])
def test_a_zero_row_under_cosine_does_not_depend_on_threads_or_chunks(n):
    X = normal(n, 40)
    X[-1] = 0
    expected = skdist.pairwise_distances(X, metric="cosine", n_jobs=1)
    assert expected[-1, -1] == 0
    assert_same_bits(skdist.pairwise_distances(X, metric="cosine", n_jobs=2), expected)
    chunks = skdist.pairwise_distances_chunked(X, metric="cosine", working_memory=n * 24 / 2**20)
    assert_same_bits(np.vstack(list(chunks)), expected)


@pytest.mark.parametrize("n", [1, 30])
def test_a_function_is_not_assumed_symmetric(n):
    def excess(a, b):
        return max(a[0] - b[0], 0)

    X = np.tile([[1.0], [4.0]], (n, 1))
    right = np.tile([[0, 0], [3, 0]], (n, n))
    assert_array_equal(skdist.pairwise_distances(X, metric=excess), right)
    assert_array_equal(skdist.cdist(X, X, excess), right)
    assert_array_equal(skdist.PairwiseDistanceTransformer(excess).fit_transform(X), right)


@pytest.mark.parametrize("n", [1, 60])
def test_a_mask_is_honoured(n):
    XA, XB = embedded([0.0, 4], [3.0, 0], n, 0)
    XA = np.ma.array(XA)
    XA[-1, 1] = np.ma.masked
    assert np.isnan(skdist.cdist(XA, XB)[-1, -1])
    assert_allclose(skdist.pairwise_distances(XA, XB, "nan_euclidean")[-1, -1], 18**0.5, 1e-13)


def test_a_batch_of_seventy_thousand():
    XA, XB = normal(70_000, 2, 1), normal(70_000, 3, 1, seed=1)
    assert_array_equal(skdist.cdist(XA, XB, "cityblock"), abs(XA - XB.swapaxes(1, 2)))


def test_condensed_length_needs_more_than_32_bit_arithmetic():
    assert skdist.pdist(np.empty((0, 50_000, 1))).shape == (0, 1_249_975_000)
    with rejected("out", "1,?249,?975,?000"):
        skdist.pdist(np.zeros((50_000, 1)), out=np.empty(3))


def test_condensed_positions_past_two_to_the_31(tmp_path):
    # The result is 8 GiB of addresses on under 100 MiB of memory: all but its last windows
    # are the same pages. Remapping addresses is best kept out of the test process.
    code = """
        import ctypes, mmap
        import numpy as np
        import skdist

        n, window = 65_600, 2**25
        length = n * (n - 1) // 2
        remap = ctypes.CDLL(None).mmap
        remap.restype = ctypes.c_void_p
        remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        map_fixed = 0x10
        out = np.memmap("addresses", np.float32, "w+", shape=(length,))
        with open("addresses", "r+b") as file:
            for start in range(0, out.nbytes - 2 * window, window):
                address = out.ctypes.data + start
                access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | map_fixed
                assert remap(address, window, access, flags, file.fileno(), 0) == address

        X = np.random.default_rng(0).permutation(n).astype(np.float32)[:, None]
        skdist.pdist(X, "cityblock", out=out)
        i, j = np.triu_indices(3000, 1)
        assert length - len(i) < 2**31 < length
        tail = X[-3000:, 0]
        np.testing.assert_array_equal(out[-len(i):], abs(tail[i] - tail[j]))
    """
    try:
        run_python(code, cwd=tmp_path)
    finally:
        (tmp_path / "addresses").unlink(missing_ok=True)
