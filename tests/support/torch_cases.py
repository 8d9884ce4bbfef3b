"""Tensors to differentiate, and ways to compare derivatives."""

import torch

from gradient_cases import interior
from samples import normal


def leaves(*shapes, dtype=torch.float64):
    return [
        torch.from_numpy(normal(*shape, seed=seed)).to(dtype).requires_grad_()
        for seed, shape in enumerate(shapes)
    ]


def value_and_gradients(function, *tensors):
    value = function(*tensors)
    weights = torch.from_numpy(normal(*value.shape, seed=9)).to(value.dtype)
    return value, *torch.autograd.grad(value, tensors, weights, materialize_grads=True)


def assert_agree(function, peer, *tensors):
    actual, expected = (value_and_gradients(each, *tensors) for each in (function, peer))
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def leaves_for(case, n, m, d):
    """Return two leaves at which the case's metric is smooth, and its parameters."""
    XA, XB, params = interior(case, n, m, d)
    return torch.tensor(XA, requires_grad=True), torch.tensor(XB, requires_grad=True), params


def penalty_gradients(function, *tensors):
    """Return the gradients of a penalty on the gradients of a loss that is not linear."""
    value = function(*tensors)
    weights = torch.from_numpy(normal(*value.shape, seed=9)).to(value.dtype)
    first = torch.autograd.grad((weights * value.sin()).sum(), tensors, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), tensors)


def plain_cdist(a, b, p=2):
    return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], p, -1)


def plain_kneighbors(a, b, k):
    return tuple(plain_cdist(a, b).topk(k, largest=False))
