"""The weights with which neighbours vote, or are averaged."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

Weighting: TypeAlias = str | Callable[[np.ndarray], np.ndarray | None] | None
"""The argument ``weights``."""


def check_weighting(weighting: Weighting) -> None:
    """Raise ValueError unless the argument ``weights`` is of a known kind."""
    is_named = isinstance(weighting, str) and weighting in ("uniform", "distance")
    if not (is_named or weighting is None or callable(weighting)):
        raise ValueError(f"weights must be 'uniform', 'distance' or a function, got {weighting!r}.")


def _inverse_distances(distances: np.ndarray) -> np.ndarray:
    """Return 1 over each distance. If a query has neighbours at 0, only those count, equally."""
    if (distances < 0).any():
        raise ValueError(
            "weights='distance' needs distances that are not negative, but the metric gave "
            f"{np.nanmin(distances)}. Pass a function of the distances as weights."
        )
    with np.errstate(divide="ignore", over="ignore"):
        weights = 1 / distances.astype(np.float64)
    is_exact = np.isinf(weights)
    return np.where(is_exact.any(axis=1, keepdims=True), is_exact, weights)


def neighbor_weights(weighting: Weighting, distances: np.ndarray) -> np.ndarray | None:
    """Return the weight of each neighbour in some lists, or None if all weigh the same."""
    check_weighting(weighting)
    if not callable(weighting):
        return _inverse_distances(distances) if weighting == "distance" else None
    given = weighting(distances)
    if given is None:
        return None
    weights = np.asarray(given, np.float64)
    if weights.shape != distances.shape:
        raise ValueError(
            f"The function given as weights must return the shape of the distances, "
            f"{distances.shape}, got {weights.shape}."
        )
    return weights
