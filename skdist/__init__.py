"""Fast, accurate pairwise distances, exact neighbours and their gradients."""

import importlib
from typing import TYPE_CHECKING, Any

from skdist._matrices import cdist, paired_distances, pairwise_distances, pdist
from skdist._metrics import Metric

if TYPE_CHECKING:
    from skdist._chunked import pairwise_distances_chunked
    from skdist._equal import equal
    from skdist._estimators.agglomerative import AgglomerativeClustering
    from skdist._estimators.dbscan import DBSCAN
    from skdist._estimators.hdbscan import HDBSCAN
    from skdist._estimators.imputer import KNNImputer
    from skdist._estimators.kneighbors import KNeighborsClassifier, KNeighborsRegressor
    from skdist._gradients import cdist_backward, pdist_backward
    from skdist._graphs import kneighbors_graph, radius_neighbors_graph
    from skdist._linkage.function import linkage
    from skdist._nearest_neighbors import NearestNeighbors
    from skdist._neighbors import (
        count_neighbors,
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
    from skdist._transformer import PairwiseDistanceTransformer
    from skdist._versions import __version__, show_versions

__all__ = [
    "DBSCAN",
    "HDBSCAN",
    "AgglomerativeClustering",
    "KNNImputer",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "Metric",
    "NearestNeighbors",
    "PairwiseDistanceTransformer",
    "__version__",
    "cdist",
    "cdist_backward",
    "count_neighbors",
    "equal",
    "kneighbors",
    "kneighbors_graph",
    "linkage",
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

_MODULE_OF = {
    "pairwise_distances_chunked": "skdist._chunked",
    "equal": "skdist._equal",
    "AgglomerativeClustering": "skdist._estimators.agglomerative",
    "DBSCAN": "skdist._estimators.dbscan",
    "HDBSCAN": "skdist._estimators.hdbscan",
    "KNNImputer": "skdist._estimators.imputer",
    "KNeighborsClassifier": "skdist._estimators.kneighbors",
    "KNeighborsRegressor": "skdist._estimators.kneighbors",
    "linkage": "skdist._linkage.function",
    "cdist_backward": "skdist._gradients",
    "pdist_backward": "skdist._gradients",
    "kneighbors_graph": "skdist._graphs",
    "radius_neighbors_graph": "skdist._graphs",
    "NearestNeighbors": "skdist._nearest_neighbors",
    "count_neighbors": "skdist._neighbors",
    "kneighbors": "skdist._neighbors",
    "pairwise_distances_argmin": "skdist._neighbors",
    "pairwise_distances_argmin_min": "skdist._neighbors",
    "radius_neighbors": "skdist._neighbors",
    "pairwise_histogram": "skdist._reductions",
    "pairwise_reduce": "skdist._reductions",
    "silhouette_samples": "skdist._reductions",
    "silhouette_score": "skdist._reductions",
    "minimum_spanning_tree": "skdist._spanning_tree",
    "PairwiseDistanceTransformer": "skdist._transformer",
    "__version__": "skdist._versions",
    "show_versions": "skdist._versions",
}
"""The names that are imported on first use, so that a small ``cdist`` does not wait for them."""

_SUBMODULES = ("pairwise", "torch")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"skdist.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'skdist' has no attribute {name!r}")
    value = getattr(importlib.import_module(_MODULE_OF[name]), name)
    globals()[name] = value  # Later uses then find it without this function.
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
