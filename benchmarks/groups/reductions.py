"""What is computed from the matrix, beside the peers' ways to the same result."""

from typing import Any

import numpy as np

import skdist
from benchmarks import real
from benchmarks.comparison import Comparison, compared
from benchmarks.row import Row
from benchmarks.scratch import Job, peak_scratch


def clouds(n: int, dtype: str = "float32") -> np.ndarray:
    return np.random.default_rng(0).random((2, n, 3)).astype(dtype)


def relative_to(exact: np.ndarray) -> Any:
    """The error of an answer's first entries."""
    return lambda found: float(abs(np.ravel(found)[: len(exact)] / exact - 1).max())


def labelled_sift(n: int) -> tuple[np.ndarray, np.ndarray]:
    centres, X = real.sift()
    return X[:n], skdist.pairwise_distances_argmin(X[:n], centres[:12])


def silhouette(n: int) -> Row:
    def build() -> Comparison:
        from sklearn.metrics import silhouette_score

        X, labels = labelled_sift(n)
        return Comparison(
            lambda: skdist.silhouette_score(X, labels),
            {"scikit-learn": lambda: silhouette_score(X, labels)},
        )

    return compared(f"silhouette SIFT {n}x128", 10, build)


def _silhouette_job(n: int) -> Job:
    X, labels = labelled_sift(n)
    return lambda count, **options: [
        skdist.silhouette_samples(X[:count], labels[:count], **options)
    ]


def gaussian_sums(name: str, n: int, rows: Any, gamma: float, target: float) -> Row:
    def build() -> Comparison:
        from pykeops.numpy import LazyTensor
        from sklearn.metrics.pairwise import rbf_kernel

        X, Y = rows(n)
        weights = np.random.default_rng(1).random(n, np.float32)

        def keops() -> np.ndarray:
            squares = ((LazyTensor(X[:, None]) - LazyTensor(Y[None])) ** 2).sum(-1)
            return (-gamma * squares).exp() @ weights

        def by_strips() -> np.ndarray:
            strips = np.array_split(X, n // 500)
            return np.concatenate([rbf_kernel(each, Y, gamma) @ weights for each in strips])

        keops()  # It compiles on its first call.
        how = {"metric": "sqeuclidean", "transform": lambda d: np.exp(-gamma * d)}
        exact = np.exp(-gamma * ((X[:20, None].astype(float) - Y) ** 2).sum(-1)) @ weights
        return Comparison(
            lambda: skdist.pairwise_reduce(X, Y, weights=weights, **how),
            {"pykeops": keops, "scikit-learn": by_strips},
            relative_to(exact),
        )

    return compared(f"Gaussian sums {name}", target, build)


def sinkhorn_step(n: int) -> Row:
    def build() -> Comparison:
        import torch
        from pykeops.torch import LazyTensor

        x, y = (torch.from_numpy(each) for each in clouds(n))
        x.requires_grad_()
        offsets = torch.from_numpy(np.random.default_rng(1).standard_normal(n, np.float32))

        def ours() -> Any:
            how = {"metric": "sqeuclidean", "transform": lambda d: d * -50, "offsets": offsets}
            return torch.autograd.grad(skdist.pairwise_reduce(x, y, "logsumexp", **how).sum(), x)

        def keops() -> Any:
            squares = ((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)
            terms = squares * -50 + LazyTensor(offsets[None, :, None])
            return torch.autograd.grad(terms.logsumexp(1).sum(), x)

        def by_strips() -> Any:
            gradients = []
            for strip in x.detach().split(250):
                terms = torch.cdist(strip.requires_grad_(), y).square() * -50 + offsets
                gradients += torch.autograd.grad(terms.logsumexp(1).sum(), strip)
            return torch.cat(gradients)

        keops()  # It compiles on its first call.
        return Comparison(ours, {"pykeops": keops, "PyTorch in strips": by_strips})

    return compared(f"Sinkhorn step and gradient {n}x{n}x3", 8, build)


def histogram(n: int, reach: float, target: float) -> Row:
    def build() -> Comparison:
        from scipy.spatial import KDTree
        from scipy.spatial.distance import pdist

        X, edges = clouds(n, "float64")[0], np.linspace(0, reach, 101)

        def by_tree() -> np.ndarray:
            tree = KDTree(X)
            return tree.count_neighbors(tree, edges, cumulative=False)[1:] // 2

        peers = {"SciPy KDTree": by_tree}
        if n <= 10_000:
            peers["SciPy and NumPy"] = lambda: np.histogram(pdist(X), 100, (0, reach))[0]
        return Comparison(lambda: skdist.pairwise_histogram(X, bins=edges), peers)

    return compared(f"histogram to {reach} float64 {n}x3", target, build)


def batched_sinkhorn_step(n_items: int, n: int) -> Row:
    def build() -> Comparison:
        import torch
        from pykeops.torch import LazyTensor

        x, y = (torch.from_numpy(each).reshape(n_items, n, 3) for each in clouds(n_items * n))
        offsets = torch.from_numpy(np.random.default_rng(1).standard_normal((n_items, n), "f4"))
        leaves = x.requires_grad_(), offsets.requires_grad_()

        def ours() -> Any:
            how = {"metric": "sqeuclidean", "transform": lambda d: d * -50, "offsets": offsets}
            total = skdist.pairwise_reduce(x, y, "logsumexp", **how).sum()
            return torch.autograd.grad(total, leaves)

        def keops() -> Any:
            squares = ((LazyTensor(x[:, :, None]) - LazyTensor(y[:, None])) ** 2).sum(-1)
            terms = squares * -50 + LazyTensor(offsets[:, None, :, None])
            return torch.autograd.grad(terms.logsumexp(2).sum(), leaves)

        def dense() -> Any:
            terms = torch.cdist(x, y).square() * -50 + offsets[:, None]
            return torch.autograd.grad(terms.logsumexp(2).sum(), leaves)

        keops()  # It compiles on its first call.
        return Comparison(ours, {"pykeops": keops, "PyTorch": dense})

    return compared(f"batched Sinkhorn step and gradients {n_items}x{n}x{n}x3", 1, build)


def weighted_histogram(n: int, reach: float) -> Row:
    def build() -> Comparison:
        from scipy.spatial import KDTree
        from scipy.spatial.distance import pdist, squareform

        X = clouds(n, "float64")[0]
        edges = np.linspace(0, reach, 101)
        weights = np.random.default_rng(1).uniform(0.5, 2, n)

        def by_tree() -> np.ndarray:
            tree = KDTree(X)
            return tree.count_neighbors(tree, edges, weights=weights, cumulative=False)[1:] / 2

        def of_all_pairs() -> np.ndarray:
            products = squareform(np.outer(weights, weights), checks=False)
            return np.histogram(pdist(X), 100, (0, reach), weights=products)[0]

        peers = {"SciPy KDTree": by_tree}
        if n <= 10_000:
            peers["SciPy and NumPy"] = of_all_pairs
        return Comparison(lambda: skdist.pairwise_histogram(X, bins=edges, weights=weights), peers)

    return compared(f"weighted histogram to {reach} float64 {n}x3", 1, build)


def least_distances() -> Comparison:
    A, B = clouds(40_000)
    return Comparison(
        lambda: skdist.pairwise_reduce(A, B, "min"),
        {"easy twin": lambda: skdist.kneighbors(A, B, 1)},
    )


def scaled_histogram(scale: float) -> Comparison:
    X = clouds(7000)[0]
    edges = np.linspace(0, 1.75, 101)
    scaled = X * np.float32(scale)
    return Comparison(
        lambda: skdist.pairwise_histogram(scaled, bins=edges * scale),
        {"easy twin": lambda: skdist.pairwise_histogram(X, bins=edges)},
    )


def mapped_cdist() -> Comparison:
    import torch

    import skdist.torch

    x, y = (torch.from_numpy(each).reshape(2000, 12, 3) for each in clouds(2000 * 12))
    mapped = torch.vmap(skdist.torch.cdist)
    return Comparison(lambda: mapped(x, y), {"easy twin": lambda: skdist.torch.cdist(x, y)})


def sparse_cosines() -> Comparison:
    from scipy import sparse
    from sklearn.metrics.pairwise import cosine_similarity

    import skdist.pairwise

    n, n_entries, n_features = 20_000, 8, 2**18
    rng = np.random.default_rng(0)
    rows = np.arange(n).repeat(n_entries)
    columns = rng.integers(n_features, size=len(rows))
    X = sparse.csr_array((rng.random(len(rows)), (rows, columns)), (n, n_features))
    return Comparison(
        lambda: skdist.pairwise.cosine_similarity(X, dense_output=False),
        {"scikit-learn": lambda: cosine_similarity(X, dense_output=False)},
    )


def _patches(n: int) -> tuple[np.ndarray, np.ndarray]:
    rows = real.patches()[1]
    return rows[:n], rows[n : 2 * n]


ROWS = [
    silhouette(15_000),
    gaussian_sums("float32 15000x15000x3", 15_000, clouds, 10.0, target=15),
    gaussian_sums("patches 8000x8000x192", 8000, _patches, 0.1, target=4),
    sinkhorn_step(15_000),
    histogram(7000, 1.75, target=8),
    histogram(100_000, 0.03, target=1),
    batched_sinkhorn_step(16, 1000),
    weighted_histogram(7000, 1.75),
    weighted_histogram(100_000, 0.03),
    # These are cliffs. A ratio of 0.5 means that a call takes twice as long as its twin.
    compared("minimum beside kneighbors 40000x40000x3", 0.5, least_distances),
    compared("histogram at 1e25 float32 7000x3", 0.5, lambda: scaled_histogram(1e25)),
    compared("vmap of cdist 2000x12x12x3", 0.5, mapped_cdist),
    compared("sparse cosine_similarity 20000 rows of 8 entries", 0.5, sparse_cosines),
    peak_scratch("silhouette SIFT 100000x128", _silhouette_job, 100_000),
]
