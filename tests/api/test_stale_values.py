"""A result follows the values that its arguments had when the call was made."""

import numpy as np
import pandas as pd
import pytest
import torch
from threadpoolctl import threadpool_limits

import skdist
from helpers import FUNCTIONS, assert_same_bits, outputs, rejected
from reference import assert_accurate
from samples import normal

KINDS = {"tensor": torch.tensor, "array": np.array, "list": list, "series": pd.Series}


def _quadruple(values):
    for index in range(len(values)):
        values[index] = values[index] * 4


@pytest.mark.parametrize("function", [*FUNCTIONS, "cdist_backward"])
@pytest.mark.parametrize(
    ("metric", "name"), [("euclidean", "w"), ("seuclidean", "V"), ("mahalanobis", "VI")]
)
def test_a_tensor_parameter_is_read_again_in_each_call(function, metric, name):
    X, Y = normal(2, 3, 2)

    def call(value):
        if function == "cdist_backward":
            return list(skdist.cdist_backward(np.ones((3, 3)), X, Y, metric, **{name: value}))
        return outputs(function, X, Y, metric, **{name: value})

    value = torch.eye(2) if name == "VI" else torch.ones(2)
    for _ in range(2):
        assert_same_bits(call(value), call(value.tolist()))
        value[0] *= 4


def test_a_parameter_that_requires_a_gradient_is_refused_beside_arrays():
    with rejected(r"\bw\b", "constant", error=ValueError):
        skdist.cdist(np.eye(2), np.eye(2), w=torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_uses_the_parameters_of_its_forward_pass(kind):
    x, w = torch.zeros(1, 2, requires_grad=True), KINDS[kind]([1.0, 1.0])
    distance = skdist.cdist(x, torch.tensor([[3.0, 4.0]]), w=w)
    _quadruple(w)
    distance.backward()
    torch.testing.assert_close(x.grad, torch.tensor([[-0.6, -0.8]]))


@pytest.mark.parametrize("kind", ["array", "list"])
def test_a_gradient_uses_the_partner_of_its_forward_pass(kind):
    x, y = torch.zeros(1, 2, requires_grad=True), KINDS[kind]([[3.0, 4.0]])
    distance = skdist.cdist(x, y)
    _quadruple(y[0])
    distance.backward()
    torch.testing.assert_close(x.grad, torch.tensor([[-0.6, -0.8]]))


def test_chunks_use_the_parameters_of_their_call():
    V = np.ones(2)
    chunks = skdist.pairwise_distances_chunked([[0, 0]], [[3, 4]], metric="seuclidean", V=V)
    V *= 4
    assert next(chunks) == 5


@pytest.mark.parametrize(("d", "rank"), [(300, 150), (5, 1), (40, 39)])
def test_a_singular_matrix_does_not_depend_on_the_threads_of_blas(d, rank):
    factor, (XA, XB), results = normal(rank, d, seed=1), normal(2, 4, d), []
    VI = factor.T @ factor
    for count in (1, 2, 3):
        with threadpool_limits(count, "blas"):
            results.append(skdist.cdist(XA, XB, "mahalanobis", VI=VI.tolist()))
    assert_same_bits(results[1:], results[:-1])
    assert_accurate(results[0], XA, XB, "mahalanobis", VI=VI)


def test_a_singular_matrix_keeps_its_small_directions():
    result = skdist.cdist(np.eye(3), np.zeros((1, 3)), "mahalanobis", VI=np.diag([1e-40, 0, 1e40]))
    np.testing.assert_allclose(result[:, 0], [1e-20, 0, 1e20], rtol=1e-13)


def test_a_pseudo_inverse_from_float32_is_accurate_to_float32():
    rows = normal(20, 50, dtype=np.float32)
    VI = np.linalg.pinv(rows.T @ rows, 1e-5).astype(np.float64)
    gaps = (rows[:, None] - rows).astype(np.float64)
    expected = np.sqrt(np.einsum("ijk,kl,ijl->ij", gaps, VI, gaps))
    np.testing.assert_allclose(skdist.cdist(rows, rows, "mahalanobis", VI=VI), expected, rtol=1e-5)
