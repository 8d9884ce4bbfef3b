"""The CUDA back end beside PyTorch on the same GPU. Needs CuPy and a CUDA build of PyTorch.

Operands and results stay on the GPU, unless a row says NumPy. A time runs from the call until the
GPU is idle, so it includes the Python around the kernels.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import skdist
from benchmarks import accuracy, reference
from benchmarks.comparison import Comparison, compared
from benchmarks.data import Data, blobs
from benchmarks.row import Result, Row
from benchmarks.timing import Call, Effort
from benchmarks.workloads import random_matrix

SQUARE = Data("float32", 16_384, 16_384, 128)
CONDENSED = Data("float32", 16_384, 0, 128)
SEARCH = Data("float32", 10_000, 1_000_000, 128)
BACKWARD = Data("float32", 4096, 4096, 128)
CLOUDS = Data("float32", 100_000, 100_000, 3)
CLUSTERED = Data("float32", 50_000, 0, 128, source=blobs)

CHUNK_ROWS = 1024
"""PyTorch takes this many rows at a time where the whole matrix would not fit."""

# An H100 issues 33.5e12 float32 instructions a second, and a direct term takes two.
DIRECT_FLOOR = 2 * SQUARE.n * SQUARE.m * SQUARE.d / 33.5e12


def _on_gpu(*arrays: np.ndarray) -> list[Any]:
    import torch

    return [torch.from_numpy(array).cuda() for array in arrays]


def _compare(ours: Call, theirs: Call, error: accuracy.Error) -> Comparison:
    """Compare two calls that give tensors on the GPU. ``error`` gets them as NumPy arrays."""
    import torch

    def until_idle(call: Call) -> Call:
        def finished() -> Any:
            result = call()
            torch.cuda.synchronize()
            return result

        return finished

    def on_host(result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(on_host(part) for part in result)
        return result.cpu().numpy()

    return Comparison(
        until_idle(ours), {"PyTorch": until_idle(theirs)}, lambda result: error(on_host(result))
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


def _search_with_pytorch(x: Any, y: Any, k: int) -> tuple[Any, ...]:
    import torch

    found = [torch.cdist(chunk, y).topk(k, largest=False) for chunk in x.split(CHUNK_ROWS)]
    return tuple(torch.cat(parts) for parts in zip(*found))


def neighbours(data: Data, k: int) -> Comparison:
    X, Y = data.operands()
    x, y = _on_gpu(X, Y)
    error = accuracy.of_neighbours(X, Y, k, "euclidean")
    return _compare(
        lambda: skdist.kneighbors(x, y, k), lambda: _search_with_pytorch(x, y, k), error
    )


def fitted_search(data: Data, k: int) -> Comparison:
    """Queries alone are timed. Both sides have their references on the GPU beforehand."""
    X, Y = data.operands()
    x, y = _on_gpu(X, Y)
    model = skdist.NearestNeighbors(n_neighbors=k, device="cuda").fit(Y)
    error = accuracy.of_neighbours(X, Y, k, "euclidean")
    return _compare(lambda: model.kneighbors(x), lambda: _search_with_pytorch(x, y, k), error)


def _error_of_first_rows(
    X: np.ndarray, Y: np.ndarray, reduce_row: Callable[[np.ndarray], float]
) -> accuracy.Error:
    """The relative error of a result with one number for each row's euclidean distances."""
    rows = X[: accuracy.SAMPLED_ROWS]
    exact = np.array([reduce_row(reference.distances(row[None], Y, "euclidean")) for row in rows])
    return lambda found: float(abs(found.ravel()[: len(exact)] / exact - 1).max())


def gaussian_sums(data: Data, gamma: float) -> Comparison:
    import torch

    X, Y = data.operands()
    weights = np.random.default_rng(1).random(len(Y), np.float32)
    x, y, w = _on_gpu(X, Y, weights)

    def gaussian(squares: Any) -> Any:
        return np.exp(-gamma * squares)

    def by_chunks() -> Any:
        kernels = ((-gamma * torch.cdist(chunk, y) ** 2).exp() for chunk in x.split(CHUNK_ROWS))
        return torch.cat([kernel @ w for kernel in kernels])

    return _compare(
        lambda: skdist.pairwise_reduce(x, y, metric="sqeuclidean", transform=gaussian, weights=w),
        by_chunks,
        _error_of_first_rows(X, Y, lambda distances: gaussian(distances**2) @ weights),
    )


def batched_softmin(n_items: int, n: int) -> Comparison:
    """One half step of Sinkhorn's iteration. The error is that of the first item's first rows."""
    import torch

    X, Y = replace(CLOUDS, n=n_items * n, m=n_items * n).operands()
    offsets = np.random.default_rng(1).random((n_items, n), np.float32)
    x, y, g = _on_gpu(X.reshape(n_items, n, -1), Y.reshape(n_items, n, -1), offsets)
    how = {"metric": "sqeuclidean", "transform": np.negative, "offsets": g}
    return _compare(
        lambda: skdist.pairwise_reduce(x, y, "logsumexp", **how),
        lambda: (g[:, None] - torch.cdist(x, y).square()).logsumexp(2),
        _error_of_first_rows(X, Y[:n], lambda row: np.log(np.exp(offsets[0] - row**2).sum())),
    )


def batched_neighbours(n_items: int, n: int, k: int) -> Comparison:
    """The error is that of the first item."""
    import torch

    X, Y = replace(CLOUDS, n=n_items * n, m=n_items * n).operands()
    x, y = _on_gpu(X.reshape(n_items, n, -1), Y.reshape(n_items, n, -1))
    error = accuracy.of_neighbours(X[:n], Y[:n], k, "euclidean")
    return _compare(
        lambda: skdist.kneighbors(x, y, k),
        lambda: torch.cdist(x, y).topk(k, largest=False),
        lambda found: error(tuple(part[0] for part in found)),
    )


def row_minima(data: Data) -> Comparison:
    import torch

    X, Y = data.operands()
    x, y = _on_gpu(X, Y)
    return _compare(
        lambda: skdist.pairwise_reduce(x, y, "min"),
        lambda: torch.cat([torch.cdist(chunk, y).amin(1) for chunk in x.split(CHUNK_ROWS)]),
        _error_of_first_rows(X, Y, np.min),
    )


def histogram(data: Data, n_bins: int) -> Comparison:
    """The error is that of the total count, since the bins cover every pair in the unit cube."""
    import torch

    X, Y = data.operands()
    x, y = _on_gpu(X, Y)
    largest = data.d**0.5
    edges = np.linspace(0, largest, n_bins + 1)

    def by_chunks() -> Any:
        chunks = x.split(CHUNK_ROWS)
        return sum(torch.cdist(chunk, y).histc(n_bins, 0, largest).long() for chunk in chunks)

    return _compare(
        lambda: skdist.pairwise_histogram(x, y, bins=edges),
        by_chunks,
        lambda counts: abs(int(counts.sum()) / (data.n * data.m) - 1),
    )


def silhouettes(data: Data, n_clusters: int) -> Comparison:
    """The error is absolute, against the first rows' silhouettes from the reference distances."""
    import torch

    X, _ = data.operands()
    labels = skdist.pairwise_distances_argmin(X, X[:n_clusters])
    sizes = np.bincount(labels)
    x, membership = _on_gpu(X, np.eye(n_clusters, dtype=np.float32)[labels])

    def from_sums(sums: Any, is_own: Any, sizes: Any) -> Any:
        """Return the silhouettes, given each row's sum of distances to each cluster."""
        within = (sums / (sizes - 1).clamp(min=1))[is_own]
        between = (sums / sizes).masked_fill(is_own, torch.inf).amin(1)
        return (between - within) / torch.maximum(within, between)

    def by_chunks() -> Any:
        sums = torch.cat([torch.cdist(chunk, x) @ membership for chunk in x.split(CHUNK_ROWS)])
        return from_sums(sums, membership.bool(), membership.sum(0))

    first = slice(accuracy.SAMPLED_ROWS)
    distances = [reference.distances(row[None], X, "euclidean").astype(float) for row in X[first]]
    exact_sums = np.array([np.bincount(labels, row) for row in distances])
    is_own = labels[first, None] == np.arange(n_clusters)
    exact = from_sums(torch.tensor(exact_sums), torch.tensor(is_own), torch.tensor(sizes)).numpy()
    return _compare(
        lambda: skdist.silhouette_samples(x, labels),
        by_chunks,
        lambda found: float(abs(found[first] - exact).max()),
    )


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


def _fitted_row(data: Data, k: int) -> Row:
    return compared(f"fitted {k} nearest euclidean {data}", 1.0, lambda: fitted_search(data, k))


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
    _fitted_row(replace(SEARCH, n=1), 10),
    _fitted_row(replace(SEARCH, n=1000), 10),
    compared(f"Gaussian sums {CLOUDS}", 10, lambda: gaussian_sums(CLOUDS, gamma=50.0)),
    compared("batched softmin 64x2048x2048x3", 1.0, lambda: batched_softmin(64, 2048)),
    compared("batched 10 nearest 64x2048x2048x3", 1.0, lambda: batched_neighbours(64, 2048, 10)),
    compared(f"row minima {CLOUDS}", 1.0, lambda: row_minima(CLOUDS)),
    compared(f"histogram of 100 bins {CLOUDS}", 1.0, lambda: histogram(CLOUDS, 100)),
    compared(f"silhouettes of 12 clusters {CLUSTERED}", 1.0, lambda: silhouettes(CLUSTERED, 12)),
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
