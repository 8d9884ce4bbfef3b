"""Both of PyTorch's vmaps: ``torch.vmap``, and the older one behind ``vectorize=True``."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd.functional import hessian, jacobian

import skdist
import skdist.torch
from helpers import rejected
from reduced import gaussian
from skdist._ops.pytorch.differentiable import OnTensors
from torch_cases import leaves, value_and_gradients

assert_close = partial(torch.testing.assert_close, rtol=1e-10, atol=1e-11)


def reduction(reduce, name):
    def function(a, b):
        vector = {name: b.reshape(-1)[: b.shape[-2]].exp()}
        return skdist.pairwise_reduce(a, b, reduce, transform=gaussian, **vector)

    return function


WITH_BATCH_AXES = {
    "torch.cdist": skdist.torch.cdist,
    "torch.pdist": lambda a, b: skdist.torch.pdist(a + 2 * b, 3),
    "torch.kneighbors": lambda a, b: skdist.torch.kneighbors(a, b, 2)[0],
    "torch.kneighbors alone": lambda a, b: skdist.torch.kneighbors(a + 2 * b, None, 2)[0],
    "cdist": partial(skdist.cdist, metric="cosine"),
    "paired": skdist.paired_distances,
    "min": partial(skdist.pairwise_reduce, reduce="min", offsets=np.arange(4) / 4),
    "sum": lambda a, b: skdist.pairwise_reduce(a + 2 * b, weights=np.eye(4, 2), exclude_self=True),
}
BY_ITEM = {
    "pairwise": lambda a, b: skdist.pairwise_distances(a + 2 * b),
    "beside an array": lambda a, b: skdist.cdist(np.eye(3), a + 2 * b),
    "estimated": partial(skdist.cdist, metric="seuclidean"),
    "mean": reduction("mean", "weights"),
    "max": reduction("max", "offsets"),
    "logsumexp": reduction("logsumexp", "offsets"),
}
FUNCTIONS = WITH_BATCH_AXES | BY_ITEM


def loss_of(function):
    return lambda a, b: function(a, b).sin().sum()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorised_jacobian_and_hessian(name, strategy):
    function, inputs = FUNCTIONS[name], tuple(leaves((4, 3), (4, 3)))
    actual = jacobian(function, inputs, vectorize=True, strategy=strategy)
    assert_close(actual, jacobian(function, inputs))
    actual = hessian(loss_of(function), inputs, vectorize=True, outer_jacobian_strategy=strategy)
    assert_close(actual, hessian(loss_of(function), inputs))


def test_a_vectorised_jacobian_is_pytorchs():
    inputs = tuple(leaves((2, 4, 3), (5, 3)))
    assert_close(
        jacobian(skdist.torch.cdist, inputs, vectorize=True), jacobian(torch.cdist, inputs)
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_vectorised_jacobian_is_differentiable(name):
    def first_jacobian(a, b, vectorize):
        return jacobian(FUNCTIONS[name], (a, b), create_graph=True, vectorize=vectorize)[0]

    inputs = leaves((4, 3), (4, 3))
    actual = value_and_gradients(partial(first_jacobian, vectorize=True), *inputs)
    assert_close(actual, value_and_gradients(partial(first_jacobian, vectorize=False), *inputs))


def test_nested_levels_of_the_older_vmap():
    x, grads = leaves((3, 2), (2, 4, 3))
    distances = skdist.torch.pdist(x)

    def gradients(grads):
        return torch.autograd.grad(distances, x, grads, retain_graph=True, is_grads_batched=True)[0]

    actual = torch._vmap_internals._vmap(gradients)(grads.detach())
    assert_close(actual, torch.stack([gradients(each) for each in grads]))


def test_a_vectorised_hessian_has_no_silent_derivative():
    [x] = leaves((4, 3))
    found = hessian(lambda x: skdist.pdist(x).sin().sum(), x, create_graph=True, vectorize=True)
    with rejected("third derivative", error=RuntimeError):
        found.sum().backward()


@pytest.fixture
def passes(monkeypatch):
    """Record each forward and backward pass that runs on arrays."""
    seen = []

    def record(name):
        method = getattr(OnTensors, name)

        def recorded(*arguments):
            seen.append(name)
            return method(*arguments)

        monkeypatch.setattr(OnTensors, name, recorded)

    record("forward")
    record("vjp")
    return seen


@pytest.mark.parametrize("name", WITH_BATCH_AXES)
def test_vmap_makes_one_call_a_pass(name, passes):
    a, b = (each.detach() for each in leaves((50, 4, 3), (4, 3)))
    torch.vmap(WITH_BATCH_AXES[name], (0, None))(a, b)
    assert passes == ["forward"]
    passes.clear()
    torch.vmap(torch.func.grad(loss_of(WITH_BATCH_AXES[name]), (0, 1)), (0, None))(a, b)
    assert passes == ["forward", "vjp"]


def by_loop(function, axes):
    def looped(*inputs):
        [size] = {each.shape[axis] for each, axis in zip(inputs, axes) if axis is not None}
        items = (
            [each if axis is None else each.select(axis, i) for each, axis in zip(inputs, axes)]
            for i in range(size)
        )
        return torch.stack([function(*item) for item in items])

    return looped


@pytest.mark.parametrize(
    ("name", "shapes", "axes"),
    [
        *((name, ((2, 4, 3), (4, 3)), (0, None)) for name in FUNCTIONS),
        *((name, ((4, 3), (4, 3, 2)), (None, 2)) for name in FUNCTIONS),
        # The items have batch axes of their own, as long as the mapped axis.
        *((name, ((4, 2, 3), (2, 4, 3)), (1, None)) for name in WITH_BATCH_AXES),
        *((name, ((2, 2, 1, 4, 3), (2, 2, 4, 3)), (0, 1)) for name in WITH_BATCH_AXES),
    ],
    ids=str,
)
def test_vmap_gives_the_values_and_derivatives_of_a_loop(name, shapes, axes):
    function, inputs = FUNCTIONS[name], leaves(*shapes)
    expected = value_and_gradients(by_loop(function, axes), *inputs)
    assert_close(value_and_gradients(torch.vmap(function, axes), *inputs), expected)

    def derivatives(a, b):
        gradient = torch.func.grad(loss_of(function), (0, 1))
        first, second = torch.func.jvp(gradient, (a, b), (a.cos(), b.cos()))
        return torch.cat([each.flatten() for each in (*first, *second)])

    inputs = [each.detach() for each in inputs]
    assert_close(torch.vmap(derivatives, axes)(*inputs), by_loop(derivatives, axes)(*inputs))


def test_a_mapped_axis_does_not_make_a_matrix_of_single_rows():
    [x] = leaves((4, 3))
    with rejected("XA", "2D"):
        torch.vmap(skdist.cdist)(x, x)


def test_a_mapped_gradient_still_broadcasts_in_an_explicit_backward_pass():
    grad, a, b = leaves((4, 5), (4, 3), (5, 3))

    def function(grad):
        return skdist.cdist_backward(grad, a, b)[0]

    assert_close(torch.vmap(function)(grad), by_loop(function, [0])(grad))


def test_a_mapped_axis_of_length_0():
    x = torch.zeros(0, 4, 3)
    assert torch.vmap(skdist.torch.cdist)(x, x).shape == (0, 4, 4)
    with rejected("length 0"):
        torch.vmap(skdist.pairwise_distances)(x)
