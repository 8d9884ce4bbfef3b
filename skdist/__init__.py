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
from skdist._reductions import (
    pairwise_histogram,
    pairwise_reduce,
    silhouette_samples,
    silhouette_score,
)
from skdist._spanning_tree import minimum_spanning_tree
from skdist._versions import __version__, show_versions

if TYPE_CHECKING:
    from skdist._graphs import kneighbors_graph, radius_neighbors_graph
    from skdist._nearest_neighbors import NearestNeighbors
    from skdist._transformer import PairwiseDistanceTransformer

__all__ = [
    "Metric",
    "NearestNeighbors",
    "PairwiseDistanceTransformer",
    "__version__",
    "cdist",
    "cdist_backward",
    "equal",
    "kneighbors",
    "kneighbors_graph",
    "minimum_spanning_tree",
    "paired_distances",
    "pairwise_distances",
    "pairwise_distances_argmin",
    "pairwise_distances_argmin_min",
    "pairwise_distances_chunked",
    "pairwise_histogram",
    "pairwise_reduce",
    "pdist",
    "pdist_backward",
    "radius_neighbors",
    "radius_neighbors_graph",
    "show_versions",
    "silhouette_samples",
    "silhouette_score",
]


# Importing scikit-learn takes longer than all the rest, so these wait until they are used.
_LAZY = {
    "NearestNeighbors": "_nearest_neighbors",
    "PairwiseDistanceTransformer": "_transformer",
    "kneighbors_graph": "_graphs",
    "radius_neighbors_graph": "_graphs",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f"skdist.{_LAZY[name]}"), name)
    if name in ("pairwise", "torch"):
        return importlib.import_module(f"skdist.{name}")
    raise AttributeError(f"module 'skdist' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
