"""What stands in for PyTorch's operations: a forward and backward pass, and `equal`."""

import numpy as np

import skdist
from benchmarks import peers
from benchmarks.comparison import Comparison, compared
from benchmarks.data import Data
from benchmarks.workloads import forward_and_backward, random_matrix

DATA = Data("float32", 2000, 2000, 128)


def equality(same: bool) -> Comparison:
    a, b = random_matrix(DATA), random_matrix(DATA)
    if not same:
        b[0, 0] += 1
    return Comparison(
        lambda: skdist.equal(a, b),
        {"NumPy": lambda: np.array_equal(a, b), **peers.calls(["torch"], "equal", a, b)},
        lambda answer: float(answer != same),
    )


ROWS = [
    forward_and_backward(2, DATA, target=1.0),
    forward_and_backward(1, DATA, target=5),
    compared("equal float32 2000x2000 same", 1.2, lambda: equality(same=True)),
    compared("equal float32 2000x2000 first differs", 1.0, lambda: equality(same=False)),
]
