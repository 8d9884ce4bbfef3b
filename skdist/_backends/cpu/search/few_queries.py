"""Searches that are so brief that they need no strips and no threads, for the fast path."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._backends.cpu.routes.direct import DirectRoute
from skdist._backends.cpu.search.index import Index, scan
from skdist._core.binding import Binding
from skdist._core.filters import Filter
from skdist._core.references import PreparedReferences
from skdist_kernels.cpu.search.sort_loop import sort_loop
from skdist_kernels.cpu.sinks.selections import (
    ALL_COLUMNS,
    NEAREST,
    WITHIN,
    NearestArguments,
    Selection,
    WithinArguments,
)

_HITS_PER_QUERY = 1024


def ready_index(
    binding: Binding, references: PreparedReferences, n_queries: int, max_ns: float
) -> Index | None:
    """The index of fitted references, if it is built and more threads would not be worth waking."""
    index = Index.of(binding, references)
    if not index.segments and not index.update_if_earned(n_queries):
        return None
    # One query in a tree or in codes cannot be shared among threads, however long it takes.
    n_shareable = n_queries - 1 if index.is_pruning else n_queries
    return index if n_shareable * index.query_ns <= max_ns else None


def _allowed(pair_filter: Filter) -> np.ndarray:
    return ALL_COLUMNS if pair_filter.allowed is None else pair_filter.allowed


def _scan(index: Index, x: np.ndarray, sink: Selection, arguments: Any, n_wanted: int) -> None:
    for _ in scan(index.segments, x, sink, arguments, n_wanted):
        pass


def _sorted(distances: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n_queries, k = distances.shape
    if k > NEAREST.MAX_SORTED:
        starts = np.arange(n_queries + 1, dtype=np.int64) * k
        sort_loop(distances.dtype, indices.dtype)(distances.ravel(), indices.ravel(), starts)
    return distances, indices


def nearest_of_all_pairs(
    route: DirectRoute, x: np.ndarray, y: np.ndarray, k: int, pair_filter: Filter
) -> tuple[np.ndarray, np.ndarray]:
    """The k nearest of the prepared rows ``y``, from one stored block of distances."""
    lists = NEAREST.new_lists(len(x), k, route.dtype)
    route.feed(x, y, NEAREST, NearestArguments(0, 0, *lists, 0, pair_filter.skip_self))
    return _sorted(*lists)


def nearest_in_index(
    index: Index, x: np.ndarray, k: int, pair_filter: Filter
) -> tuple[np.ndarray, np.ndarray]:
    """The k nearest references of a built index."""
    lists = NEAREST.new_lists(len(x), k, index.searched.dtype)
    _scan(index, x, NEAREST, NearestArguments(0, 0, *lists, 0, 0, _allowed(pair_filter)), k)
    return _sorted(*lists)


def within_in_index(
    index: Index, x: np.ndarray, radii: np.ndarray, pair_filter: Filter
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The sorted radius graph from a built index, or None if it has too many entries."""
    pairs, values = WITHIN.new_lists(_HITS_PER_QUERY * len(x), index.searched.dtype)
    n_found = np.zeros(1, np.int64)
    arguments = WithinArguments(0, 0, radii, n_found, pairs, values, 0, _allowed(pair_filter))
    _scan(index, x, WITHIN, arguments, 0)
    if n_found[0] > len(values):
        return None
    rows = pairs[: n_found[0], 0]
    starts = np.zeros(len(x) + 1, np.int64)
    starts[1:] = np.bincount(rows, minlength=len(x)).cumsum()
    by_row = rows.argsort()
    values = values[by_row]
    indices = pairs[by_row, 1]
    sort_loop(values.dtype, indices.dtype)(values, indices, starts)
    return values, indices, starts
