"""Put the results of searches for some queries among some references into one result."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from skdist._core.problem import Problem
from skdist._core.requests import Result
from skdist._core.searches import (
    NO_INDEX,
    CountInRadius,
    GraphArrays,
    InRadius,
    KNearest,
    NeighborLists,
    Search,
)
from skdist._utils.memory import GRAPH_ADVICE, allocate, check_fits


class Gatherer(Protocol):
    """Collects partial results. No query comes twice, and one that never comes finds nothing."""

    def add(self, queries: np.ndarray, references: np.ndarray, result: Result) -> None:
        """Take the result for the queries with these indices, among the references with those."""

    def result(self) -> Result: ...


class _Lists:
    """Gathers lists of the nearest."""

    def __init__(self, problem: Problem, request: KNearest) -> None:
        self._request = request
        self._distances, self._indices = request.new_results(problem)
        self._distances.fill(np.nan)
        self._indices.fill(NO_INDEX)

    def add(self, queries: np.ndarray, references: np.ndarray, result: NeighborLists) -> None:
        distances, indices = result
        self._distances[queries] = distances
        own_indices = references.take(indices, mode="clip")
        self._indices[queries] = np.where(indices == NO_INDEX, NO_INDEX, own_indices)

    def result(self) -> NeighborLists:
        return self._request.finish((self._distances, self._indices))


class _Graph:
    """Gathers the rows of a radius graph."""

    def __init__(self, problem: Problem, request: InRadius) -> None:
        self._dtype = problem.dtype
        self._lengths = np.zeros(problem.n_rows, np.int64)
        self._parts: list[tuple[np.ndarray, GraphArrays]] = []
        self._n_bytes = 0

    def add(self, queries: np.ndarray, references: np.ndarray, result: GraphArrays) -> None:
        values, indices, starts = result
        own_indices = references[indices]
        # The parts and the graph that is made of them are held at the same time.
        self._n_bytes += 2 * (values.nbytes + own_indices.nbytes)
        check_fits(self._n_bytes, "This radius graph", GRAPH_ADVICE)
        self._lengths[queries] = np.diff(starts)
        self._parts.append((queries, (values, own_indices, starts)))

    def result(self) -> GraphArrays:
        starts = np.concatenate([[0], self._lengths.cumsum()])
        n_entries = int(starts[-1])
        values = allocate((n_entries,), self._dtype, GRAPH_ADVICE)
        indices = allocate((n_entries,), np.dtype(np.int64), GRAPH_ADVICE)
        while self._parts:
            queries, (own_values, own_indices, own_starts) = self._parts.pop()
            shifts = starts[queries] - own_starts[:-1]
            places = np.arange(len(own_values)) + shifts.repeat(self._lengths[queries])
            values[places] = own_values
            indices[places] = own_indices
        return values, indices, starts


class _Counts:
    """Gathers a count for each query."""

    def __init__(self, problem: Problem, request: CountInRadius) -> None:
        self._counts = np.zeros(problem.n_rows, np.int64)

    def add(self, queries: np.ndarray, references: np.ndarray, result: np.ndarray) -> None:
        self._counts[queries] = result

    def result(self) -> np.ndarray:
        return self._counts


_GATHERERS: dict[type, type] = {KNearest: _Lists, InRadius: _Graph, CountInRadius: _Counts}


def new_gatherer(problem: Problem, request: Search) -> Gatherer:
    return _GATHERERS[type(request)](problem, request)
