"""skdist.pairwise gives what sklearn.metrics.pairwise does, on every kind of input."""

import inspect

import dask.array as da
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise as theirs

import skdist
from gpus import get, put
from helpers import assert_same_bits, rejected
from reference import TOLERANCE
from routes import guarded_form
from samples import normal
from skdist import pairwise as ours
from skdist._ops import sparse_products

PAIRED = [f"paired_{name}_distances" for name in ("euclidean", "manhattan", "cosine")]
OWN = [name for name in ours.__all__ if not hasattr(skdist, name) and name not in PAIRED]
KERNELS = [name for name in OWN if name.endswith(("_kernel", "_similarity"))]
each_kernel = pytest.mark.parametrize("name", KERNELS)


def operands(name, dtype=np.float64, n=29, m=43):
    d = 2 if name == "haversine_distances" else 33
    X, Y = (normal(count, d, seed=count) / 4 for count in (n, m))
    X[:, 1::3] = Y[:, 1::2] = X[0] = 0
    return [(abs(each) if "chi2" in name else each).astype(dtype) for each in (X, Y)]


def assert_close(result, name, X, Y, **params):
    expected = getattr(theirs, name)(np.float64(X), np.float64(Y), **params)
    tol = TOLERANCE[result.dtype]
    assert_allclose(result, expected, tol, tol)


@pytest.mark.parametrize("name", OWN + PAIRED)
def test_signatures_are_scikit_learns(name):
    def described(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, repr(each.default)) for each in parameters]

    assert described(ours) == described(theirs)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", PAIRED)
def test_paired_values_are_scikit_learns(name, kind):
    X, Y = kind(normal(9, 20).clip(0)), kind(normal(9, 20, seed=1).clip(0))
    assert_allclose(getattr(ours, name)(X, Y), getattr(theirs, name)(X, Y), 1e-13)


@pytest.mark.parametrize("name", OWN)
def test_values_are_scikit_learns(name):
    X, Y = operands(name)
    assert_close(getattr(ours, name)(X, Y), name, X, Y)
    square = getattr(ours, name)(Y)
    assert_same_bits(square, square.T)
    assert_allclose(square, getattr(theirs, name)(Y), 1e-13, 1e-13)


@pytest.mark.parametrize("name", [n for n in KERNELS if "chi2" not in n and "lapl" not in n])
def test_the_form_for_large_matrices(name, tile_runs):
    X, Y = operands(name, np.float32, 1000, 1100)
    result = getattr(ours, name)(X, Y)
    assert result.dtype == np.float32
    assert_close(result, name, X, Y)
    assert tile_runs


@each_kernel
def test_sparse_and_dask_input(name):
    X, Y = operands(name)
    wide = [np.pad(each, [(0, 0), (0, 900)]) for each in (X, Y)]
    assert_close(getattr(ours, name)(*map(sparse.csr_array, wide)), name, *wide)
    lazy = getattr(ours, name)(da.from_array(X, chunks=20), Y)
    assert_close(lazy.compute(scheduler="sync"), name, X, Y)


@each_kernel
def test_on_a_gpu(gpu, name):
    X, Y = operands(name, np.float32)
    assert_close(get(gpu, getattr(ours, name)(put(gpu, X), Y)), name, X, Y)


@each_kernel
def test_gradients(name):
    x, y = (torch.tensor(abs(normal(n, 3)) + n / 10, requires_grad=True) for n in (2, 3))
    assert torch.autograd.gradcheck(getattr(ours, name), (x, y))


def test_rbf_is_accurate_far_from_the_origin():
    X, Y = (np.round(64 * each) / 64 for each in operands("rbf_kernel", np.float32))
    with guarded_form():
        assert_close(ours.rbf_kernel(X + 3e4, Y + 3e4, gamma=1), "rbf_kernel", X, Y, gamma=1)
    assert_array_equal(ours.rbf_kernel(X + 3e4).diagonal(), 1)


@pytest.mark.parametrize(("degree", "coef0"), [(2.5, 9), (11, -1), (2.2, 9)])
def test_any_degree(degree, coef0):
    X, Y = operands("polynomial_kernel")
    params = {"degree": degree, "coef0": coef0, "gamma": 0.5}
    assert_close(ours.polynomial_kernel(X, Y, **params), "polynomial_kernel", X, Y, **params)


@pytest.mark.parametrize("name", ["linear_kernel", "cosine_similarity"])
def test_sparse_output(name):
    X = sparse.random_array((30, 900), density=0.01, random_state=np.random.default_rng(0))
    found, expected = (getattr(each, name)(X, dense_output=False) for each in (ours, theirs))
    assert (found.format, found.nnz) == ("csr", expected.nnz)
    assert_allclose(found.toarray(), expected.toarray(), 1e-13)
    assert type(getattr(ours, name)(X, X.toarray(), dense_output=False)) is np.ndarray


@pytest.mark.parametrize("name", ["linear_kernel", "cosine_similarity"])
def test_sparse_output_has_the_values_of_the_dense_one(name, monkeypatch):
    monkeypatch.setattr(sparse_products, "_MAX_STRIP_PRODUCTS", 50)
    kernel = getattr(ours, name)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30, 20)) * (rng.random((30, 20)) < 0.1)
    # The squares of the last two scales leave float32, which must not matter to the cosine.
    scales = [1, 1e30, 1e-30] if name == "cosine_similarity" else [1]
    for scale in scales:
        X = sparse.csr_array((rows * scale).astype(np.float32))
        found = kernel(X, X[:9].tocsc(), dense_output=False)
        assert (found.dtype, found.has_sorted_indices, found.data.all()) == (np.float32, True, True)
        assert_allclose(found.toarray(), kernel(X, X[:9]), atol=1e-6)

    duplicates = sparse.csr_array(
        ([1, 2, 0, 4], [2**40, 2**40, 5, 2**40], [0, 3, 3, 4]), (3, 2**41)
    )
    expected = kernel([[3], [0], [4]])
    assert_array_equal(kernel(duplicates, dense_output=False).toarray(), expected)
    assert kernel(sparse.csr_array((2, 3)), dense_output=False).nnz == 0
    with pytest.raises(ValueError, match="NaN"):
        kernel(sparse.csr_array([[np.nan]]), dense_output=False)


def test_what_else_pairwise_kernels_takes():
    X, Y = operands("")
    assert_array_equal(ours.pairwise_kernels(X, Y, Matern()), Matern()(X, Y))
    assert_allclose(ours.pairwise_kernels(X, Y, np.dot), X @ Y.T, atol=1e-15)
    given = X @ Y.T
    result = ours.pairwise_kernels(given, Y, "precomputed")
    assert_array_equal(result, given)
    assert not np.shares_memory(result, given)


def test_norms_are_accepted_and_not_needed():
    X, Y = operands("")
    norms = {"X_norm_squared": np.zeros((29, 1)), "Y_norm_squared": np.zeros(43)}
    for function in (ours.euclidean_distances, skdist.pairwise_distances):
        assert_same_bits(function(X, Y, **norms), function(X, Y))
        with rejected("Y_norm_squared", "43", error=ValueError):
            function(X, Y, Y_norm_squared=np.zeros(5))


@pytest.mark.parametrize(
    ("metric", "params", "words"),
    [
        ("rfb", {}, ["rfb", "rbf"]),
        ("rbf", {"gamma": -1}, ["gamma", "-1"]),
        ("rbf", {"gamma": "scale"}, ["gamma", "scale"]),
        ("rbf", {"degree": 2}, ["degree", "gamma"]),
        ("laplacian", {"gamma": 0}, ["gamma", "positive"]),
        ("poly", {"degree": 0.5}, ["degree", "at least 1"]),
        ("sigmoid", {"coef0": np.inf}, ["coef0", "finite"]),
        ("chi2", {}, ["negative", "chi2"]),
    ],
)
def test_a_bad_kernel(metric, params, words):
    with rejected(*words):
        ours.pairwise_kernels(*operands(""), metric, **params)
