"""What stands in for PyTorch's operations: a forward and backward pass, and `equal`."""

import numpy as np

import skdist
from benchmarks import accuracy, peers
from benchmarks.comparison import Comparison, compared
from benchmarks.data import Data
from benchmarks.workloads import matrix_product

DATA = Data("float32", 2000, 2000, 128)


def random_matrix() -> np.ndarray:
    return np.random.default_rng(1).random((DATA.n, DATA.m), dtype=DATA.dtype)


def forward_and_backward(p: float) -> Comparison:
    X, Y = DATA.operands()
    grad = random_matrix()

    def ours() -> tuple[np.ndarray, np.ndarray]:
        distances = skdist.cdist(X, Y, "minkowski", p=p)
        return skdist.cdist_backward(grad, X, Y, "minkowski", p=p, distances=distances)

    return Comparison(
        ours,
        peers.calls(["torch"], "gradients", grad, X, Y, p),
        accuracy.of_gradients(grad, X, Y, p),
        matrix_product(X, Y),
    )


def equality(same: bool) -> Comparison:
    a, b = random_matrix(), random_matrix()
    if not same:
        b[0, 0] += 1
    return Comparison(
        lambda: skdist.equal(a, b),
        {"NumPy": lambda: np.array_equal(a, b), **peers.calls(["torch"], "equal", a, b)},
        lambda answer: float(answer != same),
    )


ROWS = [
    compared(f"forward and backward p=2 {DATA}", 1.0, lambda: forward_and_backward(p=2)),
    compared(f"forward and backward p=1 {DATA}", 5, lambda: forward_and_backward(p=1)),
    compared("equal float32 2000x2000 same", 1.2, lambda: equality(same=True)),
    compared("equal float32 2000x2000 first differs", 1.0, lambda: equality(same=False)),
]
