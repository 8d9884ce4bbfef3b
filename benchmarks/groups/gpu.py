"""The CUDA back end beside PyTorch on the same GPU. Needs CuPy and a CUDA build of PyTorch.

Operands and results stay on the GPU, unless a row says NumPy. A time runs from the call until the
GPU is idle, so it includes the Python around the kernels.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import skdist
from benchmarks import accuracy
from benchmarks.comparison import Comparison, compared
from benchmarks.data import Data, blobs
from benchmarks.row import Result, Row
from benchmarks.timing import Call, Effort
from benchmarks.workloads import random_matrix

SQUARE = Data("float32", 16_384, 16_384, 128)
CONDENSED = Data("float32", 16_384, 0, 128)
SEARCH = Data("float32", 10_000, 1_000_000, 128)
BACKWARD = Data("float32", 4096, 4096, 128)

# An H100 issues 33.5e12 float32 instructions a second, and a direct term takes two.
DIRECT_FLOOR = 2 * SQUARE.n * SQUARE.m * SQUARE.d / 33.5e12


def _on_gpu(*arrays: np.ndarray) -> list[Any]:
    import torch

    return [torch.from_numpy(array).cuda() for array in arrays]


def _compare(ours: Call, theirs: Call, error: accuracy.Error) -> Comparison:
    import torch

    def finished(call: Call) -> Call:
        return lambda: (call(), torch.cuda.synchronize())[0]

    def on_host(result: Any) -> Any:
        return tuple(map(on_host, result)) if isinstance(result, tuple) else result.cpu().numpy()

    return Comparison(
        finished(ours), {"PyTorch": finished(theirs)}, lambda result: error(on_host(result))
    )


def matrix(data: Data, metric: str, **options: Any) -> Comparison:
    import torch
    from torch.nn.functional import normalize

    X, Y = data.operands()
    x, y = _on_gpu(X, Y)
    theirs = {
        "cityblock": lambda: torch.cdist(x, y, 1),
        "euclidean": lambda: torch.cdist(x, y),
        "cosine": lambda: torch.addmm(x.new_ones(()), normalize(x), normalize(y).T, alpha=-1),
    }
    error = accuracy.of_matrix(X, Y, metric)
    return _compare(lambda: skdist.cdist(x, y, metric, **options), theirs[metric], error)


def against_floor(metric: str) -> Callable[[Effort], Result]:
    def measure(effort: Effort) -> Result:
        result = matrix(SQUARE, metric, method="direct").measure(1.0, effort)
        return Result(
            result.ours, {"1.5 H100 floors": 1.5 * DIRECT_FLOOR}, our_error=result.our_error
        )

    return measure


def condensed() -> Comparison:
    import torch

    X, _ = CONDENSED.operands()
    (x,) = _on_gpu(X)
    error = accuracy.of_condensed(X, "euclidean")
    return _compare(lambda: skdist.pdist(x), lambda: torch.pdist(x), error)


def neighbours(data: Data, k: int) -> Comparison:
    import torch

    X, Y = data.operands()
    x, y = _on_gpu(X, Y)

    def search() -> tuple[Any, ...]:
        found = [torch.cdist(chunk, y).topk(k, largest=False) for chunk in x.split(1024)]
        return tuple(torch.cat(parts) for parts in zip(*found))

    error = accuracy.of_neighbours(X, Y, k, "euclidean")
    return _compare(lambda: skdist.kneighbors(x, y, k), search, error)


def backward(p: int) -> Comparison:
    import torch

    X, Y = BACKWARD.operands()
    weights = random_matrix(BACKWARD)
    grad, x, y = _on_gpu(weights, X, Y)
    leaves = [operand.clone().requires_grad_() for operand in (x, y)]
    theirs = torch.cdist(*leaves, p)
    distances = theirs.detach()
    return _compare(
        lambda: skdist.cdist_backward(grad, x, y, "minkowski", p=p, distances=distances),
        lambda: torch.autograd.grad(theirs, leaves, grad, retain_graph=True),
        accuracy.of_gradients(weights, X, Y, p),
    )


def through_the_host() -> Comparison:
    import torch

    X, Y = SQUARE.operands()
    return Comparison(
        lambda: skdist.cdist(X, Y, device="cuda"),
        {"PyTorch": lambda: torch.cdist(*_on_gpu(X, Y)).cpu().numpy()},
        accuracy.of_matrix(X, Y, "euclidean"),
    )


def _matrix_row(metric: str, data: Data, target: float = 1.0) -> Row:
    return compared(f"{metric} {data}", target, lambda: matrix(data, metric))


def _neighbours_row(data: Data, k: int, target: float = 1.0) -> Row:
    return compared(f"{k} nearest euclidean {data}", target, lambda: neighbours(data, k))


ROWS = [
    Row(f"cityblock {SQUARE} floor", against_floor("cityblock")),
    Row(f"direct euclidean {SQUARE} floor", against_floor("euclidean")),
    _matrix_row("cityblock", SQUARE, 20),
    _matrix_row("euclidean", SQUARE),
    _matrix_row("cosine", SQUARE),
    compared(f"pdist euclidean {CONDENSED}", 10, condensed),
    _neighbours_row(SEARCH, 10, 2),
    compared(f"backward p=1 {BACKWARD}", 5, lambda: backward(1)),
    compared(f"NumPy in and out {SQUARE}", 1.0, through_the_host),
    # These look for cliffs.
    *(_matrix_row("euclidean", replace(SQUARE, d=d)) for d in (3, 768)),
    _matrix_row("euclidean", Data("float32", 4099, 4093, 4001)),
    _matrix_row("euclidean", replace(SQUARE, dtype="float64")),
    _matrix_row("euclidean", replace(SQUARE, source=blobs)),
    _matrix_row("euclidean", replace(SEARCH, n=1)),
    *(_matrix_row("euclidean", replace(SQUARE, n=n, m=n + 1)) for n in (100, 2000)),
    _neighbours_row(replace(SEARCH, n=1), 10),
    _neighbours_row(replace(SEARCH, n=1000), 1000),
    _neighbours_row(replace(SEARCH, m=200_000, source=blobs), 10),
    compared(f"backward p=2 {BACKWARD}", 1.0, lambda: backward(2)),
]
