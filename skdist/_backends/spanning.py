"""The searches of a spanning tree, on the engine that its problem chooses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from skdist._backends.dispatch import select_engine
from skdist._core.filters import Filter
from skdist._core.problem import Problem
from skdist._core.searches import KNearest, NeighborLists
from skdist._core.subproblems import for_rows
from skdist._inputs.devices import on_host


def _search(problem: Problem, request: KNearest) -> NeighborLists:
    distances, indices = select_engine(problem).run(request)
    return on_host(distances), on_host(indices)


class SpanningSearch:
    """Searches among the rows of one operand, which share a k-d tree. Results are on the host."""

    def __init__(self, problem: Problem) -> None:
        self._problem = replace(problem, shared_structures={})
        # The copy would estimate the metric's missing parameters a second time.
        self._problem.fitted_params = problem.fitted_params

    def nearest(self, k: int) -> NeighborLists:
        """Return the k nearest of every row, which may include itself."""
        return _search(self._problem, KNearest(k))

    def outside(self, floors: np.ndarray, rows: np.ndarray, groups: np.ndarray) -> NeighborLists:
        """Return the nearest of these rows in another group, with distances raised to floors."""
        distances = np.empty((len(rows), 1), self._problem.dtype)
        indices = np.empty((len(rows), 1), np.int64)
        for part, problem in for_rows(self._problem, rows):
            pair_filter = Filter(
                among="other",
                query_groups=groups[rows[part]],
                groups=groups,
                query_floors=floors[rows[part]],
                floors=floors,
            )
            distances[part], indices[part] = _search(problem, KNearest(1, pair_filter))
        return distances, indices
