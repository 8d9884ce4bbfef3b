"""pairwise_reduce under PyTorch."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.autograd import gradcheck, gradgradcheck

import skdist
from costs import changed_costs
from helpers import assert_same_bits, memory_allowed, peak_memory, rejected
from reduced import REDUCTIONS, gaussian, vector_for, vector_for_items
from samples import normal
from skdist import pairwise_reduce


def leaf(array):
    return torch.tensor(array, requires_grad=True)


def as_function(reduce, m, **keywords):
    [(name, vector)] = vector_for(reduce, m, (2,)).items()

    def function(vector, x, y=None):
        return pairwise_reduce(x, y, reduce, transform=gaussian, **{name: vector}, **keywords)

    return function, leaf(vector)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradcheck(reduce):
    x, y = leaf(normal(2, 3, 2)), leaf(normal(4, 2, seed=1))
    function, vector = as_function(reduce, 4)
    assert gradcheck(function, (vector, x, y))
    assert gradcheck(function, (vector, y))
    assert gradcheck(as_function(reduce, 4, exclude_self=True)[0], (vector, y))
    assert gradcheck(lambda x, y: pairwise_reduce(x, y, reduce), (x, y))


@pytest.mark.parametrize("reduce", ["mean", "min", "logsumexp"])
def test_second_derivatives_and_forward_mode(reduce):
    x, y = leaf(normal(2, 2, 2)), leaf(normal(3, 2, seed=1))
    function, vector = as_function(reduce, 3)
    assert gradgradcheck(function, (vector, x, y), check_fwd_over_rev=True, fast_mode=True)
    assert gradcheck(function, (vector, x, y), check_forward_ad=True, fast_mode=True)
    function, vector = as_function(reduce, 2, exclude_self=True)
    assert gradgradcheck(function, (vector, x), fast_mode=True)
    function, vector = as_function(reduce, 3, metric="hamming")
    assert gradgradcheck(lambda vector: function(vector, np.eye(3)), vector, fast_mode=True)


def with_own_vectors(reduce, batch, m, **keywords):
    [vector] = vector_for_items(reduce, batch, m).values()
    return as_function(reduce, m, **keywords)[0], leaf(vector)


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "logsumexp"])
@pytest.mark.parametrize(("x_batch", "own_batch"), [((2,), (2,)), ((2, 2), (2, 1)), ((), (2,))])
def test_gradcheck_with_a_vector_for_each_item(reduce, x_batch, own_batch):
    x, y = leaf(normal(*x_batch, 3, 2)), leaf(normal(4, 2, seed=1))
    function, vector = with_own_vectors(reduce, own_batch, 4)
    assert gradcheck(function, (vector, x, y), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, (vector, x, y), fast_mode=True)
    function, vector = with_own_vectors(reduce, own_batch, 3, exclude_self=True)
    assert gradcheck(function, (vector, x), fast_mode=True)


@pytest.mark.parametrize("reduce", ["mean", "min", "logsumexp"])
@pytest.mark.parametrize("vector_shape", [(), (2,), (3, 2)], ids=str)
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
def test_vmap_over_the_rows_or_the_vector(reduce, vector_shape, axes):
    """The mapped axis has the length 2, as the vector's own batch does, to invite a mix-up."""
    function, vectors = with_own_vectors(reduce, (2, *vector_shape), 4)
    if reduce == "mean" and not vector_shape:
        vectors = vectors[..., 0]
    stacks = vectors.detach(), torch.tensor(normal(2, 4, 3))

    def value_and_gradients(vector, x):
        value, vjp = torch.func.vjp(function, vector, x)
        return value, *vjp(value)

    def item(index):
        return [stack[0 if axis is None else index] for stack, axis in zip(stacks, axes)]

    arguments = [stack[0] if axis is None else stack for stack, axis in zip(stacks, axes)]
    expected = map(torch.stack, zip(*(value_and_gradients(*item(index)) for index in range(2))))
    torch.testing.assert_close(torch.vmap(value_and_gradients, axes)(*arguments), tuple(expected))


def test_a_minimum_from_a_search_has_the_same_gradient():
    def gradients():
        x, y = leaf(normal(30, 2).round()), leaf(normal(40, 2, seed=1).round())
        return torch.autograd.grad(pairwise_reduce(x + 0.5, y, "min").sum(), (x, y))

    expected = gradients()
    with changed_costs(fusion={"min_searched_pairs": 0}):
        torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "transform_with",
    [
        lambda h: lambda d: np.exp(-d / h),
        lambda h: lambda d: np.exp(-(1 / h) * d),
        lambda h: lambda d: np.where(h > d, h - d, h**2 + d),
        lambda h: lambda d: h / (1 + d) ** h,
        lambda h: lambda d: np.minimum(h, d),
    ],
)
def test_a_tensor_with_one_value_is_a_number_in_a_transform(transform_with):
    X = normal(5, 2)
    expected = pairwise_reduce(X, transform=transform_with(2.0))
    for h in (
        torch.tensor(2.0),
        torch.tensor([2.0]),
        torch.tensor(2),
        torch.tensor(2.0).bfloat16(),
    ):
        assert_same_bits(pairwise_reduce(X, transform=transform_with(h)), expected)
    with torch.no_grad():
        assert_same_bits(pairwise_reduce(X, transform=transform_with(leaf(2.0))), expected)
    with rejected("transform", "gradient", "X / h"):
        pairwise_reduce(X, transform=transform_with(leaf(2.0)))


def test_no_derivative_by_a_number_in_a_transform_is_lost_silently():
    X = torch.tensor(normal(5, 2))
    h = torch.tensor(2.0)

    def density(h):
        return pairwise_reduce(X, transform=lambda d: np.exp(-d / h)).sum()

    with rejected("X / h"):
        torch.func.grad(density)(h)
    with rejected("X / h"), torch.autograd.forward_ad.dual_level():
        density(torch.autograd.forward_ad.make_dual(h, h))
    with rejected("transform", "vmap", error=RuntimeError):
        torch.vmap(density)(h.repeat(2))
    with rejected("single numbers", r"\(2,\)", error=TypeError):
        density(h.repeat(2))
    # The advice works.
    assert gradcheck(
        lambda h: pairwise_reduce(X / h, transform=lambda d: np.exp(-d)), leaf(np.float64(2))
    )


def test_the_hessian_of_a_kernel_density():
    def ours(x):
        return pairwise_reduce(x, metric="sqeuclidean", transform=gaussian).log().sum()

    def plain(x):
        return (-0.3 * (x[:, None] - x).square().sum(-1)).exp().sum(-1).log().sum()

    x = torch.tensor([[0.0, 1], [0, 1], [2, 0]], dtype=torch.float64)
    torch.testing.assert_close(torch.func.hessian(ours)(x), torch.func.hessian(plain)(x))


@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
def test_gradcheck_under_an_asymmetric_metric(reduce):
    function, vector = as_function(reduce, 4, metric="kl_divergence")
    assert gradcheck(function, (vector, leaf(abs(normal(3, 3))), leaf(abs(normal(4, 3, seed=1)))))


@pytest.mark.parametrize(
    ("metric", "X", "Y"),
    [
        ("jaccard", sparse.csr_array(normal(3, 6) > 0), normal(4, 6, seed=1) > 0),
        ("gower", normal(3, 2) * 9, normal(4, 2, seed=1)),
        ("precomputed", abs(normal(3, 4)), normal(4, 1)),
        ("seuclidean", normal(2, 4, 2), None),
        (lambda a, b: abs(a - 2 * b).sum(), normal(3, 2), normal(4, 2, seed=1)),
    ],
    ids=["sparse", "gower", "precomputed", "estimated", "function"],
)
def test_weights_and_offsets_have_gradients_under_any_metric(metric, X, Y):
    for reduce in ("sum", "logsumexp"):
        function, vector = as_function(reduce, 4, metric=metric)
        assert gradcheck(lambda vector, f=function: f(vector, X, Y), vector)
        function, vector = with_own_vectors(reduce, (2,), 4, metric=metric)
        assert gradcheck(lambda vector, f=function: f(vector, X, Y), vector, fast_mode=True)


def test_many_blocks_give_the_gradients_of_pytorch():
    X, Y, offsets = normal(700, 3), normal(1300, 3, seed=1), normal(1300, seed=2)

    def gradients(function):
        inputs = list(map(leaf, (X, Y, offsets)))
        return [
            each.numpy() for each in torch.autograd.grad(function(*inputs).square().sum(), inputs)
        ]

    def ours(**options):
        how = {"reduce": "logsumexp", "transform": gaussian, **options}
        return gradients(lambda x, y, offsets: pairwise_reduce(x, y, offsets=offsets, **how))

    plain = gradients(
        lambda x, y, o: ((-0.3 * (x[:, None] - y).norm(dim=2)).exp() + o).logsumexp(1)
    )
    for pair in zip(ours(), plain, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-10, atol=1e-12)
    assert_same_bits(ours(working_memory=0.05, n_jobs=3), ours())


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_a_tie_goes_to_the_lower_index(reduce):
    y, offsets = leaf(np.resize([[1.0], [-1]], (1500, 1))), leaf(np.zeros(1500))
    pairwise_reduce(np.zeros((1, 1)), y, reduce, offsets=offsets).backward()
    assert y.grad.ravel().tolist() == offsets.grad.tolist() == [1] + [0] * 1499


def test_an_infinite_slope_and_a_masked_column_give_no_nan():
    x = leaf([[0.0], [0], [2]])
    pairwise_reduce(x, metric="sqeuclidean", transform=np.sqrt).sum().backward()
    assert x.grad.ravel().tolist() == [-2, -2, 4]
    x, offsets = leaf([[0.0]]), leaf([0, -np.inf])
    pairwise_reduce(x, [[1], [5]], "logsumexp", offsets=offsets).backward()
    assert (x.grad.item(), offsets.grad.tolist()) == (-1, [1, 0])


def test_neither_pass_holds_the_matrix():
    x, offsets = leaf(normal(4000, 2)), leaf(normal(4000))
    how = {"offsets": offsets, "transform": gaussian, "working_memory": 1}
    peak = peak_memory(lambda: pairwise_reduce(x, None, "logsumexp", **how).sum().backward())[1]
    assert peak < memory_allowed(1)


def test_the_transforms_give_the_eager_result():
    function, vector = as_function("logsumexp", 4)
    x, vector = torch.tensor(normal(3, 4, 2)), vector.detach()
    torch.testing.assert_close(torch.vmap(function, (None, 0))(vector, x), function(vector, x))
    expected = torch.autograd.functional.jacobian(function, (vector, x[0]))
    torch.testing.assert_close(torch.func.jacrev(function, (0, 1))(vector, x[0]), expected)
    compiled, rows = torch.compile(function, backend="aot_eager"), leaf(normal(4, 2))
    found, eager = (torch.autograd.grad(f(vector, rows).sum(), rows) for f in (compiled, function))
    torch.testing.assert_close(found, eager)


def test_rows_need_a_metric_with_a_gradient():
    with rejected("no gradient", "detach"):
        skdist.pairwise_reduce(leaf(normal(3, 2)), metric="hamming")


@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine"])
def test_a_sharp_logsumexp_has_the_gradient_of_its_largest_term(metric):
    X, Y = (normal(500, 256, dtype=np.float32, seed=seed) for seed in (0, 1))
    rate = 2.0**30

    def gradients(reduce, **options):
        x, offsets = leaf(X), leaf(np.zeros(len(Y), np.float32))
        how = {"metric": metric, "transform": lambda d: -rate * d, "offsets": offsets, **options}
        pairwise_reduce(x, Y, reduce, **how).sum().backward()
        return x.grad / rate, offsets.grad

    torch.testing.assert_close(gradients("logsumexp"), gradients("max", method="direct"))


def test_an_unused_branch_and_a_masked_row_give_no_nan_in_a_hessian():
    def hessian(rows=slice(None), **how):
        x = torch.tensor([[0.0], [3], [2]], dtype=torch.float64)
        return torch.func.hessian(lambda x: pairwise_reduce(x, **how)[rows].sum())(x)

    found = hessian(transform=lambda d: np.where(d > 4, np.sqrt(d - 3), d * d))
    torch.testing.assert_close(found, hessian(transform=np.square))
    how = {"offsets": [0, -np.inf, -np.inf], "exclude_self": True, "transform": np.square}
    found = hessian(slice(1, None), reduce="logsumexp", **how)
    torch.testing.assert_close(found, hessian(slice(1, None), reduce="max", **how))


@pytest.mark.parametrize(("dtype", "gap"), [(np.float32, 80), (np.float64, 700)])
def test_a_small_share_of_a_logsumexp_keeps_its_gradient_while_it_is_a_normal_number(dtype, gap):
    y = leaf(np.array([[0], [gap]], dtype))
    how = {"metric": "cityblock", "transform": np.negative}
    pairwise_reduce(np.zeros((1, 1), dtype), y, "logsumexp", **how).backward()
    np.testing.assert_allclose(y.grad[1], -np.exp(-gap), rtol=1e-6)
