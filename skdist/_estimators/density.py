"""DBSCAN's clusters, found without listing every pair of rows within ``eps``.

One search gives each row a short list of its nearest within ``eps``. A row whose list is not full
has its whole neighbourhood there. The others are *crowded*, and are looked at again only if their
lists leave something open.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skdist._backends.dispatch import select_engine
from skdist._core.filters import Filter
from skdist._core.problem import Problem
from skdist._core.searches import NO_INDEX, CountInRadius, InRadius, KNearest
from skdist._core.subproblems import for_rows
from skdist._costs import costs
from skdist._estimators.base import nearest_on_host
from skdist._inputs.devices import on_host
from skdist._utils.chunking import entry_slices, gen_slices, length
from skdist._utils.options import Radius
from skdist._utils.reporting import progress_bar
from skdist_kernels.cpu.search.union_loop import join_components

NOISE = -1
_UNCOUNTED = -1

_PAIR_BYTES = 128
"""The budget for a listed pair. Its distance, its indices and their temporaries take about half."""


class Clustering(NamedTuple):
    """The cluster of each row, or ``NOISE``, and whether the row is a core row."""

    labels: np.ndarray
    is_core: np.ndarray


class _Pairs(NamedTuple):
    """Pairs within ``eps``: some rows, the number of pairs of each, and all their neighbours."""

    rows: np.ndarray
    counts: np.ndarray
    neighbors: np.ndarray

    @property
    def owners(self) -> np.ndarray:
        """The row of each pair."""
        return self.rows.repeat(self.counts)

    def totals(self, weights: np.ndarray) -> np.ndarray:
        """Return the weight of each row's neighbours."""
        places = np.arange(len(self.rows)).repeat(self.counts)
        return np.bincount(places, weights[self.neighbors], minlength=len(self.rows))


def _joined(groups: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the group of each row, once each of ``rows`` is joined to its partner."""
    return join_components(groups, len(groups), rows, others).labels


class _DensitySearch:
    """The searches of one run of DBSCAN."""

    def __init__(self, problem: Problem, eps: Radius, min_samples: int) -> None:
        table = costs().linkage
        self._problem = problem
        self._eps = eps
        self._min_samples = min_samples
        self._n_rows = problem.n_rows
        self._shows_progress = problem.options.progress
        self._counts = np.full(problem.n_rows, _UNCOUNTED)
        self._max_pairs = max(problem.options.budget // _PAIR_BYTES, 1)

        k = min(max(min_samples, table.min_density_neighbors), table.max_density_neighbors)
        request = KNearest(min(k, self._n_rows), max_distance=eps)
        _, self._lists = nearest_on_host(self._problem, request)
        self._is_crowded = (self._lists[:, -1] != NO_INDEX) & (k < self._n_rows)

    def _listed_pairs(self, rows: np.ndarray) -> Iterator[_Pairs]:
        """Yield the pairs in the lists of some rows."""
        # Each part costs its consumer a pass over all rows, so it has at least as many pairs.
        rows_at_once = max(max(self._max_pairs, self._n_rows) // self._lists.shape[1], 1)
        for part in gen_slices(0, len(rows), rows_at_once):
            lists = self._lists.take(rows[part], axis=0)
            is_found = lists != NO_INDEX
            yield _Pairs(rows[part], np.count_nonzero(is_found, axis=1), lists[is_found])

    def _queries(
        self, rows: np.ndarray, parts: Iterable[slice] | None = None
    ) -> Iterator[tuple[np.ndarray, Problem]]:
        """Yield problems for some rows, each with the rows that it covers.

        No problem goes beyond one of the ``parts`` of the rows. All share one k-d tree, which is
        not that of the first search, since that may have left out some of many equal rows.
        """
        if not len(rows):
            return
        problem = replace(self._problem, shared_structures={})
        # The copy would estimate the metric's missing parameters a second time.
        problem.fitted_params = self._problem.fitted_params
        with progress_bar(self._shows_progress, len(rows), "row") as report:
            for part in [slice(0, len(rows))] if parts is None else parts:
                for picks, queries in for_rows(problem, rows[part]):
                    yield rows[part][picks], queries
                    report(length(picks))

    def _count(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of neighbours of some rows."""
        for own_rows, queries in self._queries(rows[self._counts[rows] == _UNCOUNTED]):
            self._counts[own_rows] = on_host(select_engine(queries).run(CountInRadius(self._eps)))
        return self._counts[rows]

    def _all_pairs(self, rows: np.ndarray) -> Iterator[_Pairs]:
        """Yield all the pairs of some rows, in parts that fit the budget."""
        parts = None
        if len(rows) * self._n_rows > self._max_pairs:
            starts = np.concatenate([[0], self._count(rows).cumsum()])
            parts = entry_slices(starts, slice(0, len(rows)), self._max_pairs)
        for own_rows, queries in self._queries(rows, parts):
            _, neighbors, starts = select_engine(queries).run(InRadius(self._eps))
            yield _Pairs(own_rows, np.diff(starts), neighbors)

    def _neighborhoods(self, rows: np.ndarray) -> Iterator[_Pairs]:
        """Yield all the pairs of some rows, with a search only for those that are crowded."""
        is_crowded = self._is_crowded[rows]
        yield from self._listed_pairs(rows[~is_crowded])
        yield from self._all_pairs(rows[is_crowded])

    def find_cores(self, weights: np.ndarray | None) -> np.ndarray:
        """Return whether the neighbours of each row weigh at least ``min_samples``."""
        if weights is None:
            totals = np.count_nonzero(self._lists != NO_INDEX, axis=1)
        else:
            totals = np.empty(self._n_rows)
            for pairs in self._listed_pairs(np.arange(self._n_rows)):
                totals[pairs.rows] = pairs.totals(weights)
        # The rows beyond a full list can only add to its weight, unless a weight is negative.
        can_only_grow = weights is None or weights.min() >= 0
        is_settled = (totals >= self._min_samples) & can_only_grow
        unsettled = np.flatnonzero(self._is_crowded & ~is_settled)
        if weights is None:
            totals[unsettled] = self._count(unsettled)
        else:
            for pairs in self._all_pairs(unsettled):
                totals[pairs.rows] = pairs.totals(weights)
        return totals >= self._min_samples

    def join_cores(self, is_core: np.ndarray) -> np.ndarray:
        """Return a group for each row, which two core rows share if they are in one cluster."""
        groups = np.arange(self._n_rows, dtype=np.int32)
        for pairs in self._listed_pairs(np.flatnonzero(is_core)):
            # A core row is joined to itself in place of a neighbour that is no core row.
            owners = pairs.owners
            partners = np.where(is_core.take(pairs.neighbors), pairs.neighbors, owners)
            groups = _joined(groups, owners, partners)

        # Only pairs of two crowded rows can be missing. As in Borůvka's algorithm, each round finds
        # every open group a way out. A row that has none is closed, since it never gets one again.
        is_open = is_core & self._is_crowded
        while True:
            open_rows = np.flatnonzero(is_open)
            # The largest group need not search, as the others find every way into it.
            largest = np.bincount(groups[open_rows], minlength=1).argmax()
            rows = open_rows[groups[open_rows] != largest]
            if not len(rows):
                return groups
            found = self._nearest_outside(rows, groups, is_open)
            has_way_out = found != NO_INDEX
            is_open[rows[~has_way_out]] = False
            groups = _joined(groups, rows[has_way_out], found[has_way_out])

    def _nearest_outside(
        self, rows: np.ndarray, groups: np.ndarray, allowed: np.ndarray
    ) -> np.ndarray:
        """Return for each of some rows an allowed neighbour in another group, or ``NO_INDEX``."""
        found = []
        for own_rows, queries in self._queries(rows):
            outside = Filter(
                allowed=allowed, among="other", query_groups=groups[own_rows], groups=groups
            )
            _, indices = nearest_on_host(queries, KNearest(1, outside, max_distance=self._eps))
            found.append(indices[:, 0])
        return np.concatenate(found)

    def label_rows(self, is_core: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Number the clusters by their first core rows. A border row gets the lowest it touches."""
        _, first_cores, clusters = np.unique(
            groups[is_core], return_index=True, return_inverse=True
        )
        numbers = first_cores.argsort().argsort()
        no_cluster = len(numbers)
        core_labels = np.full(self._n_rows, no_cluster, np.intp)
        core_labels[is_core] = numbers[clusters]

        labels = core_labels.copy()
        if no_cluster:
            for pairs in self._neighborhoods(np.flatnonzero(~is_core)):
                np.minimum.at(labels, pairs.owners, core_labels[pairs.neighbors])
        labels[labels == no_cluster] = NOISE
        return labels

    def spread_labels(self, is_core: np.ndarray) -> np.ndarray:
        """Grow each cluster in turn from its first core row, through the core rows' neighbours.

        This is the definition of DBSCAN, which holds even if being a neighbour is not mutual.
        """
        labels = np.full(self._n_rows, NOISE, np.intp)
        n_clusters = 0
        cores = np.flatnonzero(is_core)
        with progress_bar(self._shows_progress, len(cores), "core") as report:
            self._shows_progress = False  # Each step of each cluster would get a bar of its own.
            for seed in cores:
                if labels[seed] != NOISE:
                    continue
                labels[seed] = n_clusters
                frontier = np.array([seed])
                while len(frontier):
                    reached = self._label_neighbors(frontier, labels, n_clusters)
                    report(len(frontier))
                    frontier = reached[is_core[reached]]
                n_clusters += 1
        return labels

    def _label_neighbors(self, rows: np.ndarray, labels: np.ndarray, label: int) -> np.ndarray:
        """Give a label to the neighbours of some rows that have none yet, and return those."""
        reached = []
        for pairs in self._neighborhoods(rows):
            new_rows = np.unique(pairs.neighbors[labels[pairs.neighbors] == NOISE])
            labels[new_rows] = label
            reached.append(new_rows)
        return np.concatenate(reached)


def cluster_by_density(
    problem: Problem, eps: Radius, min_samples: int, weights: np.ndarray | None
) -> Clustering:
    """Run DBSCAN on the rows of a problem."""
    search = _DensitySearch(problem, eps, min_samples)
    is_core = search.find_cores(weights)
    if not problem.spec.symmetric:
        return Clustering(search.spread_labels(is_core), is_core)
    groups = search.join_cores(is_core)
    return Clustering(search.label_rows(is_core, groups), is_core)
