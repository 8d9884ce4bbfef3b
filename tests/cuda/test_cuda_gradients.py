"""The backward passes on a GPU."""

import numpy as np
import pytest
from scipy.spatial.distance import squareform

import skdist
from cuda_derivatives import assert_derivatives_agree
from gpus import CUDA, TINY, get, put
from gradient_cases import (
    SMOOTH_PLAIN_CASES,
    assert_close,
    interior,
    reference_gradients,
    worked_example,
)
from helpers import assert_same_bits
from reference import TOLERANCE
from registry import for_each
from samples import Case, awkward, normal
from skdist._core.requests import Condensed, Matrix, Paired


@for_each([*SMOOTH_PLAIN_CASES, Case("euclidean", ("boxsize",)), Case("cosine", ("w",))])
def test_every_gradient_matches_finite_differences(gpu, case):
    grad, XA, XB, params, expected = worked_example(case)
    held = [put(gpu, each) for each in (grad, XA, XB)]
    assert_close(get(gpu, skdist.cdist_backward(*held, case.metric, **params)), expected)
    distances = skdist.cdist(XA, XB, case.metric, **CUDA, **params)
    given = skdist.cdist_backward(grad, XA, XB, case.metric, distances=distances, **CUDA, **params)
    assert_close(given, expected)


def _assert_promise_kept(found, grad, XA, XB):
    """Euclidean slopes have length 1, or 0 between equal rows."""
    gaps = XA.astype(np.longdouble)[:, None] - XB
    sizes = np.sqrt((gaps * gaps).sum(axis=2, keepdims=True))
    terms = grad[..., None] * gaps / np.where(sizes == 0, 1, sizes)
    for gradient, exact, axis in zip(found, (terms.sum(1), -terms.sum(0)), (1, 0), strict=True):
        error = np.sqrt(((gradient - exact) ** 2).sum(axis=1))
        assert (error <= TOLERANCE[XA.dtype] * abs(grad).sum(axis=axis)).all()


@pytest.mark.parametrize(("n", "m", "d"), [(65, 17, 65), (3, 129, 16)])
def test_gradients_around_the_tile_edges(gpu_in_each_order, n, m, d):
    gpu = gpu_in_each_order
    grad, XA, XB = (normal(*shape, dtype=np.float32) for shape in ((n, m), (n, d), (m, d)))
    XA[2], XB[-1] = 0, 1e-30  # A pair in doubt.
    found = skdist.cdist_backward(put(gpu, grad), put(gpu, np.asfortranarray(XA)), put(gpu, XB))
    _assert_promise_kept(get(gpu, found), grad, XA, XB)


@pytest.mark.parametrize("geometry", ["far_clusters", "duplicates", "huge", "tiny", "every_scale"])
def test_awkward_data_keeps_the_promise(gpu, geometry, dtype):
    XA, XB = awkward(geometry, 9, 20, 17, dtype)
    grad = normal(9, 20, dtype=dtype)
    _assert_promise_kept(skdist.cdist_backward(grad, XA, XB, **CUDA), grad, XA, XB)


def test_tied_coordinates_share_a_maximum(gpu):
    XA = np.zeros((1, 17))
    XA[0, :3] = 2, -2, 1
    by_XA, by_XB = skdist.cdist_backward([[1.0]], XA, 0 * XA, "chebyshev", **CUDA)
    assert by_XA[0].tolist() == (-by_XB[0]).tolist() == [0.5, -0.5] + [0] * 15


def test_blocks_do_not_change_a_bit(gpu):
    X = normal(140, 2, dtype=np.float32)
    grad = normal(140 * 139 // 2, dtype=np.float32)
    square = squareform(grad)
    expected = skdist.pdist_backward(grad, X, **CUDA)
    _assert_promise_kept([expected, expected], square, X, X)
    held, distances = put(gpu, X), skdist.pdist(X, **CUDA)
    assert_same_bits(skdist.pdist_backward(grad, X, distances=distances, **TINY), expected)
    assert_same_bits(get(gpu, skdist.pdist_backward(put(gpu, grad), held, **TINY)), expected)
    both = skdist.cdist_backward(square, X, X + 1, **CUDA)
    assert_same_bits(get(gpu, skdist.cdist_backward(square, held, X + 1, **TINY)), both)


@pytest.mark.parametrize("metric", ["euclidean", "seuclidean", "kl_divergence"])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_batches_are_summed_back(gpu, metric, on_gpu):
    XA, XB, grad = abs(normal(2, 1, 3, 17)), abs(normal(3, 4, 17, seed=1)), normal(3, 4)
    given = [put(gpu, each) if on_gpu else each for each in (grad, XA, XB)]
    found = (
        *skdist.cdist_backward(*given, metric, **CUDA),
        skdist.pdist_backward(given[0][0, :3], given[1], metric, **CUDA),
    )
    expected = (
        *skdist.cdist_backward(grad, XA, XB, metric, device="cpu"),
        skdist.pdist_backward(grad[0, :3], XA, metric, device="cpu"),
    )
    assert_close(get(gpu, found) if on_gpu else found, expected)


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_grad_on_the_gpu_puts_the_result_there(gpu, device):
    X, grad = normal(4, 17), np.arange(16).reshape(4, 4)
    found = skdist.cdist_backward(put(gpu, grad), X, X + 1, device=device)
    assert_close(get(gpu, found), reference_gradients(grad, X, X + 1, "euclidean"))
    found = skdist.pdist_backward(put(gpu, grad[1, :3]), X[:3], device=device)
    assert_close([get(gpu, found)], [skdist.pdist_backward(grad[1, :3], X[:3], device="cpu")])


@pytest.mark.gpu
@pytest.mark.parametrize("p", [1.0, 2.0, 2.5])
def test_cuda_tensors_agree_with_pytorch(p):
    import torch

    import skdist.torch

    x, y = (torch.from_numpy(normal(n, 20, seed=n)).cuda().requires_grad_() for n in (70, 90))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        results = [cdist(x, y, p) for cdist in (skdist.torch.cdist, torch.cdist)]
        gradients = [torch.autograd.grad(result.sin().sum(), (x, y)) for result in results]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*gradients)
        assert all(part.device == x.device for part in skdist.kneighbors(x, y))
        assert skdist.equal(x.bfloat16(), x.bfloat16().double())


@pytest.mark.gpu
def test_out_is_ready_on_pytorchs_own_stream():
    import torch

    x, y = torch.rand(2, 4000, 2000, device="cuda")
    expected = skdist.cdist(x, y, "cityblock")[-1].cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        out = torch.zeros(4000, 4000, device="cuda")
        assert skdist.cdist(x, y, "cityblock", out=out)[-1].cpu().equal(expected)


@pytest.mark.gpu
def test_results_and_scratch_come_from_pytorchs_allocator():
    import cupy
    import torch

    x, y = torch.rand(2, 1000, 40, device="cuda")
    skdist.cdist(x, y, "cosine")  # The first call tests the GPU, with CuPy's own memory.
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes(), torch.cuda.memory_allocated()
    result = skdist.cdist(x, y, "cosine")
    assert pool.total_bytes() == before[0]
    assert torch.cuda.memory_allocated() >= before[1] + result.nbytes
    assert result.untyped_storage().resizable()


@for_each([Case(name) for name in ("euclidean", "chebyshev", "cosine", "haversine")])
def test_second_derivatives(gpu, case):
    XA, XB, params = interior(case, 5, 7, 19)
    assert_derivatives_agree(gpu, Matrix(), case, params, XA, XB)


def test_second_derivatives_of_a_condensed_batch_in_blocks(gpu):
    X = normal(2, 135, 2)
    assert_derivatives_agree(
        gpu, Condensed(), Case("euclidean"), {}, X, working_memory=TINY["working_memory"]
    )


@for_each([Case("euclidean"), Case("mahalanobis", ("VI",))])
def test_derivatives_of_a_batch_of_paired_rows(gpu, case):
    X, Y = normal(2, 1, 5, 19), normal(3, 5, 19, seed=1)
    assert_derivatives_agree(gpu, Paired(), case, case.params(19), X, Y)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "braycurtis"])
def test_a_row_that_the_loss_does_not_read_changes_nothing(gpu, metric):
    grad, XA, XB = normal(5, 7), normal(5, 19), normal(7, 19, seed=1)
    grad[1], grad[:, 2] = 0, 0
    expected = skdist.cdist_backward(grad, XA, XB, metric)
    XA[1], XB[2] = 0, np.nan
    assert_close(skdist.cdist_backward(grad, XA, XB, metric, **CUDA), expected)
