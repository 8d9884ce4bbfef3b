"""The forward and backward pass of whole losses on tensors, beside the same in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np

import skdist
from benchmarks.comparison import Comparison, compared
from benchmarks.row import Row
from benchmarks.timing import Call

Loss = Callable[[Any, Any], Any]


def race(shape: tuple[int, ...], ours: Loss, peers: dict[str, Loss]) -> Comparison:
    """The error is that of the first gradient, against the first peer's in float64."""
    import torch

    rows = torch.from_numpy(np.random.default_rng(0).standard_normal((2, *shape), np.float32))

    def step(loss: Loss, dtype: Any = torch.float32) -> Call:
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in rows]
        return lambda: torch.autograd.grad(loss(*leaves), leaves)

    exact = step(next(iter(peers.values())), torch.float64)()[0]
    return Comparison(
        step(ours),
        {name: step(loss) for name, loss in peers.items()},
        lambda found: float((found[0] - exact).abs().max() / exact.abs().max()),
    )


def contrastive(metric: str, n: int, n_features: int) -> Row:
    """InfoNCE: row i of one view must pick row i of the other."""

    def build() -> Comparison:
        import torch
        from torch.nn.functional import cross_entropy, normalize

        from skdist.torch import cdist

        def loss(distances: Loss) -> Loss:
            return lambda x, y: cross_entropy(distances(x, y) / -0.5, labels)

        labels = torch.arange(n)
        plain = (
            torch.cdist if metric == "euclidean" else lambda x, y: 1 - normalize(x) @ normalize(y).T
        )
        ours = loss(lambda x, y: cdist(x, y, metric=metric))
        return race((n, n_features), ours, {"PyTorch": loss(plain)})

    return compared(f"contrastive {metric} {n}x{n_features}", 1.0, build)


def paired(n: int, n_features: int) -> Row:
    def build() -> Comparison:
        import torch

        peers: dict[str, Loss] = {
            "PyTorch": lambda x, y: (x - y).norm(dim=-1).mean(),
            "PyTorch pairwise_distance": lambda x, y: torch.pairwise_distance(x, y, eps=0).mean(),
        }
        return race((n, n_features), lambda x, y: skdist.paired_distances(x, y).mean(), peers)

    return compared(f"paired euclidean {n}x{n_features}", 1.0, build)


def chamfer(n_clouds: int, n_points: int, target: float) -> Row:
    def build() -> Comparison:
        import torch

        from skdist.torch import kneighbors

        def ours(x: Any, y: Any) -> Any:
            return kneighbors(x, y, 1)[0].mean() + kneighbors(y, x, 1)[0].mean()

        def plain(x: Any, y: Any) -> Any:
            distances = torch.cdist(x, y)
            return distances.min(-1)[0].mean() + distances.min(-2)[0].mean()

        return race((n_clouds, n_points, 3), ours, {"PyTorch": plain})

    return compared(f"Chamfer {n_clouds}x{n_points}x3", target, build)


ROWS = [
    *(
        contrastive(metric, *shape)
        for metric in ("cosine", "euclidean")
        for shape in ((256, 768), (1024, 384))
    ),
    paired(256, 768),
    chamfer(8, 2048, target=15),
    chamfer(256, 64, target=1.5),
]
