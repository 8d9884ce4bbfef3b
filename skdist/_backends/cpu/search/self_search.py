"""The nearest of many rows among themselves, which is the graph that most clustering needs.

The queries are taken in an order in which each is near the next. They then visit much the same
references, which stay in the cache. Rows in a k-d tree take the order of that tree.

Wide rows take the order of a tree on their leading principal axes. A scan of their codes spends
much of its time on the pairs that pass while a query's bound is still loose. The queries of a strip
are references too, so their distances to each other give each a tight bound before the scan begins.
"""

from __future__ import annotations

import numpy as np

from skdist._backends.cpu.search.code_trial import may_be_projected
from skdist._backends.cpu.search.kd_tree import TreeSegment, tree_order
from skdist._backends.cpu.search.plan import IndexedPlan, SearchPlan
from skdist._backends.cpu.search.prefilter import QuantizedSegment
from skdist._backends.cpu.search.projection import Cube, Projection
from skdist._backends.cpu.search.segments import BoundReferences, Segment
from skdist._backends.cpu.search.shared_codes import SharedCodes
from skdist._backends.cpu.search.strips import Schedule, Strip
from skdist._core.filters import Filter
from skdist._core.problem import Problem
from skdist._core.searches import KNearest, NeighborLists
from skdist._costs import costs
from skdist._inputs.operand import DenseOperand
from skdist._inputs.picking import picked
from skdist._utils.chunking import UNBATCHED, gen_slices
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.cpu.sinks.selections import Nearest, nearest_sink


def suits_self_search(problem: Problem, plan: SearchPlan, request: KNearest) -> bool:
    """Say whether the queries are the references, which are many, and in a tree or behind codes."""
    if problem.x is not problem.y or request.filter.is_narrowing:
        return False
    # The lists have one more place, for the query itself, and must stay sorted.
    if not isinstance(plan, IndexedPlan) or request.k >= Nearest.MAX_SORTED:
        return False
    segment = plan.segments[0]
    if isinstance(segment, TreeSegment):
        is_quick_to_pick = isinstance(segment.references.operand, DenseOperand)
        has_all_rows = len(segment.order) == problem.n_rows
        is_large = problem.n_rows >= costs().search.min_ordered_tree_rows
        return is_quick_to_pick and has_all_rows and is_large
    if isinstance(segment, SharedCodes):
        return False  # The call was too brief to pay for principal axes.
    return isinstance(segment, QuantizedSegment) and may_be_projected(segment)


def _principal_axes(segment: Segment) -> Projection | None:
    """Return the projection of a segment's codes, or else find one."""
    if isinstance(segment, QuantizedSegment) and segment.quantizer.projection is not None:
        return segment.quantizer.projection
    table = costs().search
    sample = segment.sample(table.trial_rows)
    return Projection.principal(sample, Cube.around(sample), table.ordering_features)


def _near_order(first_segment: Segment, n_threads: int) -> np.ndarray:
    """Return an order of all the references in which each is mostly near those around it."""
    if isinstance(first_segment, TreeSegment):
        return first_segment.order
    references = first_segment.references
    n_rows = references.operand.n_rows
    projection = _principal_axes(first_segment)
    if projection is None:
        return np.arange(n_rows)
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
    assert isinstance(plan, IndexedPlan)
    has_tree = isinstance(plan.segments[0], TreeSegment)
    note_route(RouteName.SELF_SEARCH_IN_TREE if has_tree else RouteName.SELF_SEARCH)
    references = plan.segments[0].references
    dtype = references.dtype
    pair_filter = request.filter
    k = request.k + 1 if pair_filter.skip_self else request.k
    schedule = Schedule(problem, plan)
    order = _near_order(plan.segments[0], schedule.limits.n_threads)
    out_distances, out_indices = out

    def search_strip(strip: Strip, progress: Progress) -> None:
        rows = order[strip.rows]
        x = references.prepare(picked(references.operand, rows), UNBATCHED, slice(None))[0]
        sink_filter = pair_filter.for_picked(rows, slice(None), skip_self=False).for_sink(dtype)
        sink = nearest_sink(sink_filter.rules)
        lists = sink.new_lists(len(rows), k, dtype, request.bound(dtype))
        arguments = sink.arguments(sink_filter, *lists)
        if not has_tree:  # A tree brings the nearest rows first, and so needs no first bound.
            bounds = np.empty((len(rows), 1), dtype)
            for part in gen_slices(0, len(rows), costs().search.bounding_block_rows):
                bounds[part, 0] = _bounds_among(references, x[part], rows[part], k, pair_filter)
            sink.set_bound(arguments, bounds)
        for segment in plan.segments:
            segment.scan(x, sink, arguments, k, progress)
        if pair_filter.skip_self:
            lists = _without_self(lists, rows)
        out_distances[rows], out_indices[rows] = lists
        progress.step(strip.n_pairs)

    schedule.run(search_strip, schedule.strips())
