"""The nearest of many wide rows among themselves, which is the graph that most clustering needs.

A scan of codes spends most of its time on the pairs that pass: while a query's bound is still
loose, and on fetching their rows. Here the queries are taken in the order of a k-d tree on the
leading principal axes, so a strip holds rows that are near each other. Its queries are references
too, so their distances to each other give each a tight bound before the scan begins. They also
let much the same references pass, which then stay in the cache.
"""

from __future__ import annotations

import numpy as np

from skdist._backends.cpu.search.kd_tree import tree_order
from skdist._backends.cpu.search.plan import IndexedPlan, SearchPlan
from skdist._backends.cpu.search.prefilter import QuantizedSegment
from skdist._backends.cpu.search.projection import Projection
from skdist._backends.cpu.search.segments import BoundReferences
from skdist._backends.cpu.search.strips import Schedule, Strip
from skdist._core.filters import Filter
from skdist._core.problem import Problem
from skdist._core.searches import KNearest, NeighborLists
from skdist._costs import costs
from skdist._inputs.picking import picked
from skdist._utils.chunking import UNBATCHED, gen_slices
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.cpu.sinks.selections import Nearest, nearest_sink


def _projection_of(plan: SearchPlan) -> Projection | None:
    if not isinstance(plan, IndexedPlan) or not isinstance(plan.segments[0], QuantizedSegment):
        return None
    return plan.segments[0].quantizer.projection


def suits_self_search(problem: Problem, plan: SearchPlan, request: KNearest) -> bool:
    """Say whether the queries are the references, and the plan has their principal axes."""
    if problem.x is not problem.y or request.filter.is_narrowing:
        return False
    # The lists have one more place, for the query itself, and must stay sorted.
    return request.k < Nearest.MAX_SORTED and _projection_of(plan) is not None


def _near_order(references: BoundReferences, projection: Projection, n_threads: int) -> np.ndarray:
    """Return an order of the rows in which each is mostly near those around it."""
    n_rows = references.operand.n_rows
    leading = projection.narrowed(min(costs().search.ordering_features, projection.width))
    points = np.empty((n_rows, leading.width), np.float32)

    def project(rows: slice, progress: Progress) -> None:
        points[rows] = np.nan_to_num(leading(references.rows(rows)))

    run_tasks(project, gen_slices(0, n_rows, references.rows_at_once), n_threads)
    return tree_order(points, n_threads)


def _bounds_among(
    references: BoundReferences, x: np.ndarray, rows: np.ndarray, k: int, pair_filter: Filter
) -> np.ndarray:
    """Return for each of some prepared rows the distance to its k-th nearest among them, or NaN."""
    sink_filter = pair_filter.for_picked(rows, rows, skip_self=False).for_sink(references.dtype)
    sink = nearest_sink(sink_filter.rules)
    distances, indices = sink.new_lists(len(x), k, references.dtype)
    references.route.feed(x, x, sink, sink.arguments(sink_filter, distances, indices))
    return distances[:, -1]


def _without_self(lists: NeighborLists, rows: np.ndarray) -> NeighborLists:
    """Shorten each list by its own query, or by its last entry if it has not found that."""
    distances, indices = lists
    is_kept = indices != rows[:, None]
    is_kept[is_kept.all(axis=1), -1] = False
    return distances[is_kept].reshape(len(rows), -1), indices[is_kept].reshape(len(rows), -1)


def find_among_themselves(
    problem: Problem, plan: SearchPlan, request: KNearest, out: NeighborLists
) -> None:
    """Fill the lists ``out``, for a search that ``suits_self_search``."""
    note_route(RouteName.SELF_SEARCH)
    projection = _projection_of(plan)
    assert isinstance(plan, IndexedPlan) and projection is not None
    references = plan.segments[0].references
    dtype = references.dtype
    pair_filter = request.filter
    k = request.k + 1 if pair_filter.skip_self else request.k
    schedule = Schedule(problem, plan)
    order = _near_order(references, projection, schedule.limits.n_threads)
    out_distances, out_indices = out

    def search_strip(strip: Strip, progress: Progress) -> None:
        rows = order[strip.rows]
        x = references.prepare(picked(references.operand, rows), UNBATCHED, slice(None))[0]
        bounds = np.empty((len(rows), 1), dtype)
        for part in gen_slices(0, len(rows), costs().search.bounding_block_rows):
            bounds[part, 0] = _bounds_among(references, x[part], rows[part], k, pair_filter)

        sink_filter = pair_filter.for_picked(rows, slice(None), skip_self=False).for_sink(dtype)
        sink = nearest_sink(sink_filter.rules)
        lists = sink.new_lists(len(rows), k, dtype, request.bound(dtype))
        arguments = sink.arguments(sink_filter, *lists)
        sink.set_bound(arguments, bounds)
        for segment in plan.segments:
            segment.scan(x, sink, arguments, k, progress)
        if pair_filter.skip_self:
            lists = _without_self(lists, rows)
        out_distances[rows], out_indices[rows] = lists
        progress.step(strip.n_pairs)

    schedule.run(search_strip, schedule.strips())
