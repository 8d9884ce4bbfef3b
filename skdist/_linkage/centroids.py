"""Ward and average linkage from the clusters' centroids, in memory proportional to the rows.

Two steps alternate. A search gives each cluster that needs one a list of its cheapest partners, and
a sweep makes all the merges that those lists can prove. ``loops.centroid_chain`` has the details.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from skdist._backends.cpu.routes.direct import DirectRoute
from skdist._backends.dispatch import select_engine
from skdist._core.filters import Filter
from skdist._core.problem import CDIST, Problem
from skdist._core.searches import KNearest
from skdist._core.subproblems import for_rows
from skdist._core.validation import make_problem
from skdist._costs import costs
from skdist._inputs.devices import gpu_index
from skdist._inputs.operand import DenseOperand
from skdist._linkage.loops.centroid_chain import (
    Clusters,
    Counter,
    MergeCostRule,
    Status,
    adoption_loop,
    sweep_loop,
)
from skdist._linkage.matrix import count_entries
from skdist._linkage.merges import Merges
from skdist._metrics.spec import SQUARES, BoundMetric, Euclidean
from skdist._ops.entry import make_call
from skdist._utils.chunking import gen_slices
from skdist._utils.memory import allocate
from skdist._utils.options import FLOAT32, RawOptions
from skdist._utils.reporting import Report, progress_bar
from skdist_kernels.cpu.sinks.rules import Rule

_SCALED_EXPONENT = 40
"""Rows are scaled by a power of 2 until their largest value is about 2⁴⁰. No cost then overflows in
float32, and far smaller differences can still be squared."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _ByMergeCost(Filter):
    """Orders a search among centroids by the cost of a merge. Its rule explains the arrays."""

    query_weights: np.ndarray
    ceilings: np.ndarray
    weights: np.ndarray
    variances: np.ndarray

    @property
    def rules(self) -> tuple[Rule, ...]:
        return (MergeCostRule(),)


def _euclidean_form(problem: Problem) -> Euclidean | None:
    metric = problem.binding.metric
    return metric.euclidean if isinstance(metric, BoundMetric) else None


def suits_centroids(problem: Problem, method: str) -> bool:
    """Say whether the method can work from centroids, and these are smaller than the matrix."""
    form = _euclidean_form(problem)
    if form is None:
        return False
    is_mean_of_squares = method == "average" and (form.angular or form.epilogue is SQUARES)
    if not (method == "ward" or is_mean_of_squares):
        return False
    itemsize = problem.dtype.itemsize
    centroid_bytes = problem.n_rows * problem.x.n_features * (itemsize + FLOAT32.itemsize)
    return centroid_bytes < count_entries(problem.n_rows) * itemsize


def _prepared_rows(problem: Problem) -> np.ndarray:
    """Return a copy of the rows, in the form whose squared euclidean distances give the metric."""
    prepare = problem.binding.derive(DirectRoute).prepare
    shape = (problem.n_rows, prepare.width)
    points = allocate(shape, problem.dtype, "Pass fewer rows, or dtype=np.float32.")
    for items, rows in problem.x.blocks():
        points[rows] = prepare(problem.x, items, rows)[0]
    return points


def _scale_in_place(points: np.ndarray, metric_name: str) -> int:
    """Scale the rows as ``_SCALED_EXPONENT`` says, and return the exponent that undoes it."""
    low, high = DenseOperand(points, "y").min_max()
    if math.isnan(high):
        row = np.isnan(points).any(axis=1).argmax()
        raise ValueError(
            f"Linkage needs finite distances, but row {row} has no direction, so its distances "
            f"under metric={metric_name!r} are NaN. Drop such rows."
        )
    _, exponent = math.frexp(max(-low, high))
    with np.errstate(under="ignore"):
        np.ldexp(points, _SCALED_EXPONENT - exponent, out=points)
    return exponent - _SCALED_EXPONENT


def _single_rows(points: np.ndarray, list_length: int) -> Clusters[np.ndarray]:
    """Return the state in which each row is a cluster that has yet to be searched."""
    n_rows = len(points)
    rows = np.arange(n_rows, dtype=np.int64)
    merges = Merges.empty(n_rows)
    return Clusters(
        centroids=points,
        residuals=np.zeros(points.shape, FLOAT32),
        names=rows,
        slots=rows.copy(),
        parents=rows.copy(),
        sizes=np.ones(n_rows),
        variances=np.zeros(n_rows),
        candidates=np.empty((n_rows, list_length), np.int32),
        costs=np.empty((n_rows, list_length)),
        horizons=np.empty(n_rows),
        changed_at=np.zeros(n_rows, np.int64),
        checked_at=np.zeros(n_rows, np.int64),
        statuses=np.empty(n_rows, np.int8),
        chain=np.empty(n_rows, np.int64),
        chain_costs=np.empty(n_rows),
        counters=np.zeros(len(Counter), np.int64),
        pairs=merges.pairs,
        merge_costs=merges.heights,
    )


class _Agglomeration:
    """The clusters of some prepared rows, which it takes over as its centroids."""

    def __init__(self, points: np.ndarray, is_ward: bool, options: RawOptions) -> None:
        table = costs().linkage
        self._is_ward = is_ward
        self._list_length = table.list_length
        self._run_steps = max(table.run_values // (points.shape[1] + table.step_values), 1)
        self._call = make_call("sqeuclidean", {}, options, CDIST)
        self._adopt = adoption_loop(is_ward, self._list_length, points.dtype)
        self._sweep = sweep_loop(is_ward, self._list_length, points.dtype)
        self.clusters = _single_rows(points, self._list_length)

    @property
    def n_merges(self) -> int:
        return int(self.clusters.counters[Counter.N_MERGES])

    def _live_names(self) -> np.ndarray:
        names = self.clusters.names
        return names[: len(names) - self.n_merges]

    def _live_problem(self, progress: bool) -> Problem:
        centroids = self.clusters.centroids[: len(self._live_names())]
        return make_problem(self._call.with_options(progress=progress), centroids, centroids)

    def _keep_lists(self, searched: np.ndarray, found: np.ndarray, last_costs: np.ndarray) -> None:
        """Give some clusters the slots that a search has ``found`` as their lists."""
        clusters = self.clusters
        names = self._live_names()
        k = found.shape[1]
        clusters.horizons[searched] = last_costs if k < len(names) else np.inf
        for run in gen_slices(0, len(searched), self._run_steps):
            clusters.candidates[searched[run], :k] = names[found[run]]
            clusters.candidates[searched[run], k:] = searched[run, None]
            self._adopt((searched[run], *clusters))

    def search_rows(self, progress: bool) -> None:
        """Give every row its first list. The cost of two single rows is their squared distance."""
        names = self._live_names()
        request = KNearest(min(self._list_length, len(names)))
        squares, found = select_engine(self._live_problem(progress)).run(request)
        self._keep_lists(names, found, squares[:, -1])

    def search_lost(self, max_queries: int) -> None:
        """Give the lost clusters new lists, or only those of them that may merge first."""
        clusters = self.clusters
        names = self._live_names()
        k = min(self._list_length, len(names))
        weights = 0.5 / clusters.sizes[names] if self._is_ward else np.full(len(names), 0.5)
        variances = clusters.variances[names]

        lost = np.flatnonzero(clusters.statuses[names] == Status.LOST)
        if len(lost) > max_queries:
            lost = lost[clusters.horizons[names[lost]].argsort(kind="stable")[:max_queries]]
        for part, queries in for_rows(self._live_problem(progress=False), lost):
            slots = lost[part]
            ceilings = weights[slots] + weights.max()
            by_cost = _ByMergeCost(
                query_weights=weights[slots],
                ceilings=ceilings,
                weights=weights,
                variances=variances,
            )
            raised, found = select_engine(queries).run(KNearest(k, by_cost))
            self._keep_lists(names[slots], found, raised[:, -1] / ceilings + variances[slots])

    def sweep(self, report: Report) -> int:
        """Make and count the merges that the lists can prove, and mark the lost clusters."""
        clusters = self.clusters
        starts = self._live_names().copy()
        smallest_size = int(clusters.sizes[starts].min())
        clusters.statuses[starts] = Status.FREE
        clusters.counters[Counter.NEXT_START] = 0
        is_unfinished = True
        while is_unfinished:
            n_before = self.n_merges
            is_unfinished = bool(self._sweep((starts, smallest_size, self._run_steps, *clusters)))
            report(self.n_merges - n_before)
        return len(starts) - len(self._live_names())


def merge_centroids(problem: Problem) -> Merges:
    """Find the merges of a problem that ``suits_centroids``, whose metric tells the method."""
    form = _euclidean_form(problem)
    assert form is not None
    points = _prepared_rows(problem)
    exponent = _scale_in_place(points, problem.spec.name)
    options = RawOptions(*problem.options)._replace(dtype=problem.dtype)
    gpu = gpu_index(problem.x.data)
    if options.device == "auto" and gpu is not None:
        options = options._replace(device=f"cuda:{gpu}")  # The centroids are on the host.
    agglomeration = _Agglomeration(points, form.rooted, options)
    n_merges = problem.n_rows - 1
    table = costs().linkage
    agglomeration.search_rows(options.progress)
    with progress_bar(options.progress, n_merges, "merge") as report:
        n_made = agglomeration.sweep(report)
        while agglomeration.n_merges < n_merges:
            # If all lists hold the same few hubs, then a few merges lose every cluster. Searching
            # them all again each time would take cubic time.
            agglomeration.search_lost(max(table.queries_per_merge * n_made, table.min_queries))
            n_made = agglomeration.sweep(report)

    merge_costs = agglomeration.clusters.merge_costs
    with np.errstate(over="ignore", under="ignore"):
        if form.rooted:
            heights = np.ldexp(np.sqrt(merge_costs), exponent)
        else:
            heights = np.ldexp(merge_costs, 2 * exponent)
    if form.angular:
        heights /= 2  # The cosine distance is half the squared distance between unit rows.
    return Merges(agglomeration.clusters.pairs, heights)
