"""Fast, accurate pairwise distances, exact neighbours and their gradients."""

import importlib
from typing import TYPE_CHECKING, Any

from skdist._chunked import pairwise_distances_chunked
from skdist._equal import equal
from skdist._gradients import cdist_backward, pdist_backward
from skdist._matrices import cdist, paired_distances, pairwise_distances, pdist
from skdist._metrics import Metric
from skdist._neighbors import (
    kneighbors,
    pairwise_distances_argmin,
    pairwise_distances_argmin_min,
    radius_neighbors,
)
from skdist._versions import __version__, show_versions

if TYPE_CHECKING:
    from skdist._transformer import PairwiseDistanceTransformer

__all__ = [
    "Metric",
    "PairwiseDistanceTransformer",
    "__version__",
    "cdist",
    "cdist_backward",
    "equal",
    "kneighbors",
    "paired_distances",
    "pairwise_distances",
    "pairwise_distances_argmin",
    "pairwise_distances_argmin_min",
    "pairwise_distances_chunked",
    "pdist",
    "pdist_backward",
    "radius_neighbors",
    "show_versions",
]


def __getattr__(name: str) -> Any:
    # Importing scikit-learn takes longer than all the rest.
    if name == "PairwiseDistanceTransformer":
        from skdist._transformer import PairwiseDistanceTransformer

        return PairwiseDistanceTransformer
    if name == "torch":
        return importlib.import_module("skdist.torch")
    raise AttributeError(f"module 'skdist' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
