"""Tensors in the main functions, and the drop-in for PyTorch's own."""

import inspect

import numpy as np
import pandas as pd
import pytest
import torch

import skdist
import skdist.torch
from helpers import assert_same_bits, peak_memory, rejected, run_python
from samples import normal
from torch_cases import assert_agree, leaves, value_and_gradients

POWERS = [0, 0.5, 1, 1.5, 2, 2.5, 3, np.inf]
SHAPES = [
    ((7, 5), (30, 5)),
    ((2, 1, 4, 5), (3, 6, 5)),
    ((4, 5), (2, 6, 5)),
    ((0, 5), (6, 5)),
    ((2, 4, 5), (2, 0, 5)),
    ((4, 0), (6, 0)),
    ((0, 4, 5), (0, 6, 5)),
]


@pytest.mark.parametrize("p", POWERS)
def test_cdist_agrees_with_pytorch(p):
    for shapes in SHAPES:
        assert_agree(
            lambda a, b: skdist.torch.cdist(a, b, p),
            lambda a, b: torch.cdist(a, b, p),
            *leaves(*shapes),
        )


@pytest.mark.parametrize("p", POWERS)
def test_pdist_agrees_with_pytorch(p):
    assert_agree(lambda x: skdist.torch.pdist(x, p), lambda x: torch.pdist(x, p), *leaves((30, 5)))


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (3, 0)])
def test_empty_pdist(shape):
    [x] = leaves(shape)
    value, gradient = value_and_gradients(skdist.torch.pdist, x)
    torch.testing.assert_close(value, torch.pdist(x))
    torch.testing.assert_close(gradient, torch.zeros_like(x))


def test_the_signature_is_pytorchs():
    def defaults(function):
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}

    more = {"metric": None, "params": inspect.Parameter.empty}
    assert defaults(skdist.torch.cdist) == defaults(torch.cdist) | more
    assert defaults(skdist.torch.pdist) == {"input": inspect.Parameter.empty, "p": 2} | more


@pytest.mark.parametrize(
    "mode",
    [
        "use_mm_for_euclid_dist_if_necessary",
        "use_mm_for_euclid_dist",
        "donot_use_mm_for_euclid_dist",
    ],
)
def test_every_compute_mode_is_accurate(mode):
    x = torch.zeros(26, 2)
    x[:2, 0] = torch.tensor([30000, 30002])
    distance = skdist.torch.cdist(x.requires_grad_(), x, compute_mode=mode)[0, 1]
    distance.backward()
    assert distance == 2
    assert x.grad[:2].tolist() == [[-1, 0], [1, 0]]


@pytest.mark.parametrize(
    "function",
    [
        skdist.torch.cdist,
        lambda a, b: skdist.torch.pdist(a, 3) * b.sum(),
        lambda a, b: skdist.cdist(a, b, "correlation"),
        lambda a, b: skdist.cdist(a.numpy(force=True).round() + 0.5, b, "canberra"),
        lambda a, b: skdist.pdist(a * b[0], "minkowski", p=2.5),
        lambda a, b: skdist.pairwise_distances(a, b, "cosine"),
        lambda a, b: skdist.pairwise_distances(a.exp(), metric="kl_divergence"),
        lambda a, b: skdist.pairwise_distances(a, metric="neg_inner_product"),
        lambda a, b: skdist.paired_distances(a, b[:4], metric="cosine"),
    ],
)
def test_gradcheck(function):
    assert torch.autograd.gradcheck(function, leaves((4, 3), (5, 3)))


def test_estimated_variances_are_those_of_the_forward_pass():
    [x] = leaves((6, 3))
    V = x.detach().numpy().var(axis=0, ddof=1)
    assert_agree(
        lambda x: skdist.pairwise_distances(x, metric="seuclidean"),
        lambda x: skdist.cdist(x, x, "seuclidean", V=V),
        x,
    )


def test_a_zero_row_under_cosine_has_no_gradient_in_pairwise_distances():
    x = torch.tensor([[0.0, 0], [1, 2], [3, 1]], requires_grad=True)
    [gradient] = torch.autograd.grad(skdist.pairwise_distances(x, metric="cosine").sum(), x)
    [others] = torch.autograd.grad(skdist.pairwise_distances(x[1:], metric="cosine").sum(), x)
    torch.testing.assert_close(gradient, others)


@pytest.mark.parametrize(
    "function", [skdist.torch.cdist, lambda a, b: skdist.cdist(a, b, "euclidean")]
)
def test_functional_transforms(function):
    a, b = leaves((4, 3), (5, 3))

    def transformed(f):
        gradient = torch.func.grad(lambda a, b: f(a, b).square().sum(), argnums=(0, 1))
        each_row = torch.func.vmap(gradient, in_dims=(0, None))
        return gradient(a, b), each_row(a[:, None], b), torch.func.jacrev(f)(a, b)

    def plain(a, b):
        return (a[:, None] - b).norm(dim=-1)

    torch.testing.assert_close(transformed(function), transformed(plain))


def test_torch_compile_takes_the_drop_in_whole():
    def loss(library):
        return lambda a, b: library.cdist(2 * a, b, 3).sum(-1) + library.pdist(b).sum()

    compiled = torch.compile(loss(skdist.torch), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_agree(compiled, loss(torch), *leaves((2, 4, 3), (5, 3)))
    assert_agree(compiled, loss(torch), *leaves((3, 6, 4), (7, 4)))


def test_torch_compile_steps_around_the_main_functions():
    compiled = torch.compile(lambda a, b: skdist.cdist(2 * a, b) + 1, backend="aot_eager")
    assert_agree(compiled, lambda a, b: torch.cdist(2 * a, b) + 1, *leaves((4, 3), (5, 3)))


def test_changing_an_input_before_backward_raises():
    x = leaves((4, 3))[0] * 1
    distances = skdist.pdist(x)
    x += 1
    with rejected("inplace", error=RuntimeError):
        distances.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    a, b = leaves((4, 3), (5, 3), dtype=dtype)
    expected = value_and_gradients(lambda a, b: skdist.cdist(a.float(), b.float()), a, b)
    assert expected[0].dtype == torch.float32
    torch.testing.assert_close(value_and_gradients(skdist.cdist, a, b), expected, rtol=0, atol=0)
    torch.testing.assert_close(skdist.torch.cdist(a, b), expected[0].to(dtype), rtol=0, atol=0)
    assert skdist.equal(a, a.detach().double().numpy())
    assert not skdist.equal(a, a + 1)


def test_tensors_give_tensors_with_the_bits_of_numpy():
    A, B = normal(3, 6).T, normal(7, 3, seed=1)
    a, b = map(torch.from_numpy, (A, B))
    calls = [
        lambda a, b: [skdist.cdist(a, b), skdist.cdist(A, b), skdist.pdist(a)],
        lambda a, b: [skdist.pairwise_distances(a, b), skdist.cdist(a > 0, b > 0, "jaccard")],
        lambda a, b: [*skdist.kneighbors(a, b, 2), *skdist.pairwise_distances_argmin_min(a, b)],
        lambda a, b: [skdist.PairwiseDistanceTransformer().fit(b).transform(a)],
        lambda a, b: list(skdist.pairwise_distances_chunked(a, b, working_memory=1e-4)),
        lambda a, b: [*skdist.cdist_backward(a @ b.T * 0 + 1, a, b), skdist.pdist_backward(1, a)],
    ]
    for call in calls:
        assert_same_bits([tensor.numpy() for tensor in call(a, b)], call(A, B))


def test_neighbours_of_rows_that_require_a_gradient():
    a, b = leaves((4, 3), (5, 3))
    distances, indices = skdist.kneighbors(a, b, 2)
    torch.testing.assert_close(
        (distances, indices), tuple(torch.cdist(a, b).topk(2, largest=False))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_is_not_copied(dtype):
    x = torch.ones(200_000, 64, dtype=dtype)
    with torch.profiler.profile(profile_memory=True) as profile:
        _, peak = peak_memory(lambda: skdist.cdist(x[:1], x, working_memory=1))
    by_torch = max((event.cpu_memory_usage for event in profile.events()), default=0)
    assert peak + by_torch < x.nbytes / 4


def test_a_result_fills_out():
    a, b = leaves((4, 3), (5, 3))
    out = torch.empty(4, 5, dtype=torch.float64)
    assert skdist.cdist(a.detach(), b.detach(), out=out) is out
    torch.testing.assert_close(out, torch.cdist(a, b))
    with rejected("out", "gradient"):
        skdist.cdist(a, b, out=out)


def test_bad_input():
    a, b = leaves((4, 3), (5, 3))
    with rejected("no gradient", "detach", error=ValueError):
        skdist.cdist(a, b, "hamming")
    with rejected(r"\bw\b", "constant"):
        skdist.cdist(a, b, w=a[0].abs())
    with rejected("sparse"):
        skdist.cdist(a.detach().to_sparse(), b)
    with rejected("meta"):
        skdist.cdist(torch.empty(2, 3, device="meta"), b)
    with rejected("compute_mode", "donot_use_mm_for_euclid_dist"):
        skdist.torch.cdist(a, b, compute_mode="fast")
    with rejected("x2", "floating"):
        skdist.torch.cdist(a, b.long())
    with rejected("x1", "tensor"):
        skdist.torch.cdist(a.tolist(), b)
    with rejected(r"\bp\b"):
        skdist.torch.pdist(a, -1)


def test_pytorch_is_imported_only_when_used():
    code = """
        import sys, skdist
        skdist.pdist_backward(1, [[1.0], [2.0]]), skdist.equal([1.0], [1.0])
        print("torch" in sys.modules)
    """
    assert run_python(code) == "False"


def test_paired_gradient_beside_a_frame_that_is_read_in_blocks():
    x = torch.zeros((1, 2), dtype=torch.float64, requires_grad=True)
    skdist.paired_distances(x, pd.DataFrame({"a": [2**60], "b": [0.0]})).sum().backward()
    assert x.grad.tolist() == [[-1, 0]]
