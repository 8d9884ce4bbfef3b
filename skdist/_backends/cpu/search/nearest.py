"""The drivers of the search for each query's k nearest references."""

from __future__ import annotations

import math

import numpy as np

from skdist._backends.cpu.blocks import Limits
from skdist._backends.cpu.search.estimate import SearchEstimate, selection_ns
from skdist._backends.cpu.search.plan import plan_search
from skdist._backends.cpu.search.self_search import find_among_themselves, suits_self_search
from skdist._backends.cpu.search.strips import Schedule, Strip
from skdist._backends.cpu.sources.base import BlockSource
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._core.problem import Problem
from skdist._core.searches import KNearest, NeighborLists
from skdist._costs import costs
from skdist._utils.chunking import Items, item_groups, length
from skdist._utils.memory import GRAPH_ADVICE, allocate, check_fits
from skdist._utils.reporting import progress_bar
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.cpu.block_loops import feed_loop
from skdist_kernels.cpu.sinks.selections import Nearest, nearest_sink

_INT64 = np.dtype(np.int64)
_MAX_ENTRY_BYTES = 16
"""A float64 distance and its index."""


def mark_empty_places(indices: np.ndarray) -> None:
    """Give ``NO_INDEX`` to all the places that a filter has left empty.

    The root of a heap that never filled holds a count, which is just below ``NO_INDEX``.
    """
    k = indices.shape[-1]
    if k > Nearest.MAX_SORTED:
        indices[indices > Nearest.NO_INDEX - k] = Nearest.NO_INDEX


def find_nearest(problem: Problem, source: BlockSource, request: KNearest) -> NeighborLists:
    """Search a problem that has no batch."""
    table = costs().search
    n, k = problem.n_rows, request.k
    dtype = problem.dtype
    n_bytes = n * k * (dtype.itemsize + _INT64.itemsize)
    check_fits(n_bytes, f"A result of shape {n, k}", GRAPH_ADVICE)

    sink_filter = request.filter.for_sink(dtype)
    sink = nearest_sink(sink_filter.rules)
    estimate = SearchEstimate.of_nearest(k, problem.n_columns, dtype)
    plan = plan_search(source, estimate, request.filter)
    if suits_self_search(problem, plan, request):
        distances, indices = request.new_results(problem)
        find_among_themselves(problem, plan, request, (distances, indices))
        return distances, indices

    schedule = Schedule(problem, plan)
    strips = schedule.strips(may_split=n * k * _MAX_ENTRY_BYTES < schedule.list_bytes)
    is_long_list = k > table.long_list_neighbors
    max_block_pairs = table.long_list_block_pairs if is_long_list else math.inf

    # Each part of the references has lists of its own, which lie side by side in one row.
    part_starts = sorted({strip.columns.start for strip in strips})
    row_size = len(part_starts) * k
    distances = allocate((n, row_size), dtype, GRAPH_ADVICE)
    indices = allocate((n, row_size), _INT64, GRAPH_ADVICE)

    def search_strip(strip: Strip, progress: Progress) -> None:
        rows, columns = strip
        first_place = part_starts.index(columns.start) * k
        own_distances = distances[rows, first_place : first_place + k]
        own_indices = indices[rows, first_place : first_place + k]
        sink.clear(own_distances, own_indices, request.bound(dtype))
        offer = plan.start(rows, sink)
        for block in schedule.blocks(strip, max_block_pairs):
            arguments = sink.arguments(
                sink_filter,
                own_distances,
                own_indices,
                row0=rows.start,
                column0=block.start,
                n_seen=block.start - columns.start,
            )
            offer(block, arguments, progress)
            progress.step(length(rows) * length(block))
        if request.may_be_short or k >= problem.n_columns:
            mark_empty_places(own_indices)

    schedule.run(search_strip, strips)
    if len(part_starts) == 1 and k <= Nearest.MAX_SORTED:
        return distances, indices
    starts = np.arange(n + 1, dtype=_INT64) * row_size
    schedule.sort_rows(distances.ravel(), indices.ravel(), starts)
    return np.ascontiguousarray(distances[:, :k]), np.ascontiguousarray(indices[:, :k])


def _take_minima(values: np.ndarray, distances: np.ndarray, indices: np.ndarray) -> bool:
    """Fill lists of one neighbour, with no branch to mispredict, and say whether that was right.

    It is wrong where a row holds NaN, which ``argmin`` takes for the minimum.
    """
    columns = values.argmin(axis=-1, keepdims=True)
    row_starts = np.arange(0, values.size, values.shape[-1]).reshape(columns.shape)
    indices[:] = columns
    distances[:] = values.take(row_starts + columns)
    return not np.isnan(distances).any()


def find_nearest_in_batch(
    problem: Problem, source: BlockSource, request: KNearest
) -> NeighborLists | None:
    """Search many small, dense batch items at a time, or return None if the items are not such."""
    max_pairs = costs().search.max_batched_pairs
    n, m = problem.n_rows, problem.n_columns
    k = request.k
    dtype = problem.dtype
    pair_filter = request.filter
    if not isinstance(source, DenseBlocks) or pair_filter.varies_by_item:
        return None
    if n * m > max_pairs or k > Nearest.MAX_SORTED:
        return None
    note_route(RouteName.BATCHED_SEARCH)

    distances = allocate(request.shape(problem), dtype, GRAPH_ADVICE)
    indices = allocate(request.shape(problem), _INT64, GRAPH_ADVICE)
    n_items = math.prod(problem.batch)
    if n_items == 0:
        return distances, indices
    sink_filter = pair_filter.for_sink(dtype)
    sink = nearest_sink(sink_filter.rules)
    is_plain_minimum = k == 1 and not (pair_filter.skip_self or request.may_be_short)

    def search_items(items: Items, progress: Progress) -> None:
        x = source.prepare(source.x, items, slice(None))
        y = source.prepare(source.y, items, slice(None))
        values = source.route.values(x, y)
        own_distances = distances[items]
        own_indices = indices[items]
        if not (is_plain_minimum and _take_minima(values, own_distances, own_indices)):
            sink.clear(own_distances, own_indices, request.bound(dtype))
            arguments = sink.arguments(sink_filter, own_distances, own_indices)
            feed_loop(sink, dtype)((values, *arguments))
        progress.step(values.size)

    n_pairs = n_items * n * m
    other_ns = n_items * n * selection_ns(k, m)
    limits = Limits.of(source, problem.options, n_pairs, n_items * (n + m), other_ns)
    items_at_once = min(max_pairs // (n * m), limits.side // (n + m), n_items // limits.n_threads)
    with progress_bar(problem.options.progress, n_pairs) as report:
        groups = item_groups(problem.batch, max(items_at_once, 1))
        run_tasks(search_items, groups, limits.n_threads, report)
    return distances, indices
