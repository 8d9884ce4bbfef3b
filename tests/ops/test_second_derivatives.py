"""Second derivatives and forward mode, which come from each metric's one formula."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import skdist
import skdist.torch
from gradient_cases import SMOOTH_PLAIN_CASES
from helpers import assert_same_bits, peak_memory, rejected
from registry import for_each
from samples import Case
from torch_cases import leaves, leaves_for, penalty_gradients, plain_cdist


def check_twice(function, *tensors):
    assert gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)


@for_each([*SMOOTH_PLAIN_CASES, Case("euclidean", ("boxsize",)), Case("correlation", ("w",))])
def test_every_metric(case):
    a, b, params = leaves_for(case, 4, 3, 19)

    def distances(*tensors):
        rows = (each.masked_fill(old.isnan(), torch.nan) for each, old in zip(tensors, (a, b)))
        return skdist.cdist(*rows, case.metric, **params)

    # Finite differences cannot step from a missing value, so it is put back inside the function.
    check_twice(distances, *(each.detach().nan_to_num().requires_grad_() for each in (a, b)))


@pytest.mark.parametrize(
    "metric",
    [
        skdist.Metric(lambda x, y: np.log1p((x - y) ** 2) * np.exp(y / 4), finish=np.sqrt),
        skdist.Metric(lambda x, y: np.tanh(x * y) + np.maximum(x, y), reduce="max", finish=np.exp),
    ],
    ids=["sum", "max"],
)
def test_a_users_metric(metric):
    check_twice(partial(skdist.torch.cdist, metric=metric), *leaves((4, 5), (3, 5)))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: skdist.pdist(a * b[0], "cosine"),
        lambda a, b: skdist.pairwise_distances(a[0] * b[0], metric="cosine"),
        lambda a, b: skdist.paired_distances(a, b, metric="cosine"),
        lambda a, b: skdist.paired_distances(a, b[None] + 1, metric="seuclidean", V=[1, 2, 3]),
        lambda a, b: skdist.cdist(a[:, None], b.expand(3, 4, 3), "cosine"),
        lambda a, b: skdist.cdist(np.eye(3), b * a, "cosine"),
        lambda a, b: skdist.torch.kneighbors(a, b, 2, metric="cosine")[0],
        lambda a, b: skdist.torch.kneighbors(a * b, None, 2)[0],
    ],
)
def test_every_kind_of_result(function):
    check_twice(function, *leaves((2, 4, 3), (4, 3)))


def test_the_explicit_backward_pass_is_differentiable():
    assert gradcheck(skdist.cdist_backward, leaves((4, 5), (4, 3), (5, 3)))


@pytest.mark.parametrize(
    ("p", "dtype"), [(2, torch.float64), (2, torch.float32), (50, torch.float32)]
)
def test_a_gradient_penalty_has_pytorchs_value(p, dtype):
    tensors = leaves((64, 20), (48, 20), dtype=dtype)
    actual = penalty_gradients(partial(skdist.torch.cdist, p=p), *tensors)
    wide = [each.detach().double().requires_grad_() for each in tensors]
    for got, wanted in zip(actual, penalty_gradients(partial(plain_cdist, p=p), *wide)):
        assert got.dtype == dtype
        assert (got - wanted).abs().max() <= 300 * torch.finfo(dtype).eps * wanted.abs().max()


def test_hessians_by_every_route():
    [x, vector] = leaves((4, 3), (4, 3))
    rows, columns = torch.triu_indices(4, 4, 1)

    def routes(distances):
        def loss(x):
            return distances(x).sin().sum()

        func, functional = torch.func, torch.autograd.functional
        return (
            func.hessian(loss)(x),
            func.jacrev(func.grad(loss))(x),
            func.jacrev(func.jacfwd(loss))(x),
            functional.hvp(loss, x, vector),
            functional.jvp(distances, x, vector),
        )

    expected = routes(lambda x: (x[rows] - x[columns]).norm(dim=-1))
    torch.testing.assert_close(routes(skdist.torch.pdist), expected)


def test_what_is_not_derived_raises():
    [x] = leaves((4, 3))

    def loss(x):
        return skdist.pdist(x).sum()

    [first] = torch.autograd.grad(loss(x), x, create_graph=True)
    [second] = torch.autograd.grad(first[0, 0], x, create_graph=True)
    with rejected("third derivative", error=RuntimeError):
        second[0, 0].backward()
    with rejected("third derivative", error=RuntimeError):
        torch.func.jacfwd(torch.func.jacrev(torch.func.grad(loss)))(x)
    with rejected("forward mode twice", error=RuntimeError):
        torch.func.jacfwd(torch.func.jacfwd(loss))(x)


@for_each([case for case in SMOOTH_PLAIN_CASES if case.metric != "neg_inner_product"])
def test_a_pair_at_zero_distance_gives_zero(case):
    a, _, params = leaves_for(case, 4, 3, 19)
    b = a.detach()[:1]
    hessian = torch.func.hessian(lambda x: skdist.cdist(x, b, case.metric, **params).sum())(b)
    # The square of a norm is smooth there, and keeps its true derivatives.
    expected = torch.eye(b.shape[1]) * (2 if case.metric == "sqeuclidean" else 0)
    assert torch.equal(hessian[0, :, 0], expected.double())


@pytest.mark.parametrize("p", [0.5, 1, 1.5])
def test_a_coordinate_with_a_kink_or_an_infinite_slope_gives_zero(p):
    x, y = torch.tensor([[1.0, 2, 4]]).double(), torch.tensor([[1.0, 0, 1]]).double()
    hessian = torch.func.hessian(lambda x: skdist.torch.cdist(x, y, p).sum())(x)[0, :, 0]
    others = torch.func.hessian(lambda x: (x - y[0, 1:]).norm(p))(x[0, 1:])
    torch.testing.assert_close(hessian, torch.block_diag(torch.zeros(1).double(), others))


@pytest.mark.parametrize(
    "metric", ["hellinger", "jensenshannon", "canberra", "braycurtis", "chebyshev"]
)
def test_the_hessian_is_symmetric_at_zeros_and_ties(metric):
    x, y = torch.tensor([[[0.0, 1, 2, 3, 1]], [[1, 0, 4, 5, 1]]]).double()
    hessian = torch.func.hessian(lambda x: skdist.cdist(x, y, metric).exp().sum())(x)[0, :, 0]
    assert hessian.any()
    torch.testing.assert_close(hessian, hessian.T)


def test_an_overflowed_vector_is_not_hidden():
    a, b = leaves((4, 3), (5, 3))
    [gradient] = torch.autograd.grad(skdist.cdist(a, b).sum(), a, create_graph=True)
    vector = torch.zeros_like(a).index_fill(0, torch.tensor([1]), torch.inf)
    [second] = torch.autograd.grad(gradient, a, vector)
    assert second.isfinite().all(1).tolist() == [True, False, True, True]


def test_memory_and_threads_change_no_bit():
    [x] = leaves((300, 200))
    expected = penalty_gradients(partial(skdist.pdist, metric="cosine", n_jobs=1), x)
    bounded = partial(skdist.pdist, metric="cosine", working_memory=0.5, n_jobs=2)
    actual, peak = peak_memory(lambda: penalty_gradients(bounded, x))
    assert_same_bits(actual[0].numpy(), expected[0].numpy())
    assert peak < len(x) * x.nbytes / 20  # A twentieth of the n * n * d differences.
