"""A k-d tree for rows with few features, where bounding boxes rule out nearly every pair.

``skdist_kernels.cpu.search.tree_loop`` describes the tree's arrays, and searches them.
"""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any

import numpy as np

from skdist._backends.common.bounds import generous
from skdist._backends.cpu.blocks import threads_for
from skdist._backends.cpu.search.estimate import SearchEstimate, SinkArguments
from skdist._backends.cpu.search.projection import Cube
from skdist._backends.cpu.search.segments import BoundReferences, Segment
from skdist._core.filters import Filter
from skdist._costs import costs
from skdist._utils.chunking import gen_slices, sample_rows
from skdist._utils.compare import all_finite
from skdist._utils.routes import RouteName, note_route, open_records
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.cpu.search.tree_loop import (
    EMPTY,
    FAN,
    HIGH_CORNERS,
    LOW_CORNERS,
    MAX_FEATURES,
    MIXED,
    KDTree,
    tree_loop,
)
from skdist_kernels.cpu.search.tree_order import ordering_loop
from skdist_kernels.cpu.sinks.selections import Nearest, Selection
from skdist_kernels.lazy import cached_property

_SCALED_HALF_WIDTH = 2.0**20
"""The size to which the data is scaled. Squared in float32, gaps 2⁸⁰ times smaller and 2⁴⁰ times
larger still stay in range."""
_IMAGE_ROUNDINGS = 16
"""Wrapping two rows into a periodic box, and finding their nearest images in the metric and in the
tree, takes fewer roundings than this. Each changes a coordinate by at most ε times the box."""
_COPY_SAMPLE_FACTOR = 8
"""Among 8·√m of m rows, two copies meet often enough to be counted if rows have many."""

BoundSearch = partial[tuple[int, int]]
"""A ``TreeLoop`` with its tree and its parameters, as a function of its other arguments."""


def tree_order(rows: np.ndarray, n_threads: int) -> np.ndarray:
    """The indices of ``rows`` in the order of a tree."""
    n_rows = len(rows)
    split_runs = ordering_loop(rows.dtype)
    order = np.arange(n_rows, dtype=np.int64)
    keys = np.empty(n_rows, rows.dtype)

    def split(size: int, final_size: int, run: slice, progress: Progress) -> None:
        split_runs((rows, order[run], keys[run], size, final_size))

    # Runs are halved one level at a time, until they are brief and every thread has one. Each is
    # then split all the way down by one task.
    size = 1 << (n_rows - 1).bit_length()
    while size > FAN:
        has_enough_runs = n_threads == 1 or size * n_threads <= n_rows
        is_last = has_enough_runs and size <= costs().search.tree_task_rows
        final_size = FAN if is_last else size // 2
        runs = list(gen_slices(0, n_rows, size))
        run_tasks(partial(split, size, final_size), runs, min(n_threads, len(runs)))
        size = final_size
    return order


def _in_nodes(entries: np.ndarray) -> np.ndarray:
    """Cut the first axis into nodes of ``FAN`` entries. The last node repeats the last entry."""
    n_nodes = math.ceil(len(entries) / FAN)
    places = np.arange(n_nodes * FAN).reshape(n_nodes, FAN)
    return entries.take(places, axis=0, mode="clip")


def _extreme_of_nodes(extreme: np.ufunc, nodes: np.ndarray) -> np.ndarray:
    """Reduce the last axis, which is too short for NumPy's own reduction to be quick."""
    while nodes.shape[-1] > 1:
        nodes = extreme(nodes[..., ::2], nodes[..., 1::2])
    return nodes[..., 0]


def build_tree(rows: np.ndarray, n_threads: int) -> KDTree:
    """Order finite rows, and compute the boxes of all levels from the bottom up."""
    order = tree_order(rows, n_threads)
    node_counts = [math.ceil(len(rows) / FAN)]
    while node_counts[-1] > 1:
        node_counts.append(math.ceil(node_counts[-1] / FAN))

    # A row is both corners of its own box, so level 0 is stored once, at the start.
    levels = np.zeros((len(node_counts), 2), np.int64)
    n_nodes = node_counts[0]
    for level in range(1, len(levels)):
        levels[level, LOW_CORNERS] = n_nodes
        levels[level, HIGH_CORNERS] = n_nodes + node_counts[level]
        n_nodes += 2 * node_counts[level]
    boxes = np.empty((n_nodes, rows.shape[1], FAN), rows.dtype)

    def write_entries(first_node: int, entries: np.ndarray) -> None:
        nodes = _in_nodes(entries)
        boxes[first_node : first_node + len(nodes)] = nodes.swapaxes(1, 2)

    rows_at_once = FAN * math.ceil(costs().search.tree_task_rows / FAN)
    for part in gen_slices(0, len(rows), rows_at_once):
        write_entries(part.start // FAN, rows.take(order[part], axis=0))
    for level in range(1, len(levels)):
        for corner, extreme in ((LOW_CORNERS, np.minimum), (HIGH_CORNERS, np.maximum)):
            first_below = levels[level - 1, corner]
            nodes_below = boxes[first_below : first_below + node_counts[level - 1]]
            write_entries(levels[level, corner], _extreme_of_nodes(extreme, nodes_below))
    return KDTree(boxes=boxes, levels=levels, order=order)


def _with_marks(tree: KDTree, groups: np.ndarray | None, allowed: np.ndarray | None) -> KDTree:
    """Mark each entry with the group that all its allowed rows are in, or as mixed or empty."""
    if groups is None:
        entries = np.full(len(tree.order), MIXED, np.int32)
    else:
        entries = groups[tree.order].astype(np.int32, copy=False)
    if allowed is not None:
        entries = np.where(allowed[tree.order], entries, np.int32(EMPTY))

    marks = np.empty((len(tree.boxes), FAN), np.int32)
    for first_node in tree.levels[:, LOW_CORNERS]:
        nodes = _in_nodes(entries)
        marks[first_node : first_node + len(nodes)] = nodes
        # EMPTY is the highest mark. Only the lowest ignores it by itself.
        lowest = _extreme_of_nodes(np.minimum, nodes)
        if allowed is not None:
            nodes = np.where(nodes == EMPTY, lowest[:, None], nodes)
        highest = _extreme_of_nodes(np.maximum, nodes)
        entries = np.where(lowest == highest, lowest, np.int32(MIXED))
    return tree._replace(marks=marks)


def _mean_copies(rows: np.ndarray) -> float:
    """Estimate from a sample how many other rows equal a row, on average."""
    n_rows, width = rows.shape
    sample = rows[sample_rows(n_rows, _COPY_SAMPLE_FACTOR * math.isqrt(n_rows) + 1)]
    # Under irrational weights, different rows hardly ever have the same sum.
    weights = np.sqrt(np.arange(2, 2 + width))
    with np.errstate(all="ignore"):
        hashes = (sample * weights).sum(axis=1)
    _, counts = np.unique(hashes, return_counts=True, equal_nan=False)
    share_of_equal_pairs = (counts * (counts - 1)).sum() / len(sample) ** 2
    return float(share_of_equal_pairs * n_rows)


def _first_copies(rows: np.ndarray, count: int) -> np.ndarray | None:
    """The indices of the first ``count`` copies of each row, or None if sorting would not pay."""
    if count >= len(rows) or _mean_copies(rows) < count + costs().search.sorted_row_copies:
        return None
    order = np.lexsort(rows.T)  # It is stable, so copies stay in the order of their indices.
    ordered = rows[order]
    is_early = np.ones(len(rows), bool)
    is_early[count:] = (ordered[count:] != ordered[:-count]).any(axis=1)
    return order[is_early].astype(np.int64)


class TreeSegment(Segment):
    """References in a k-d tree, which holds a copy of their prepared ``rows``.

    Unless ``kept`` is None, only the rows with those indices are in the tree. The others are copies
    that the search for which it is built cannot find.
    """

    has_structure = True

    def __init__(
        self, references: BoundReferences, span: slice, rows: np.ndarray, kept: np.ndarray | None
    ) -> None:
        super().__init__(references, span)
        n_threads = threads_for(building_ns(references, len(rows)), references.options.n_jobs)
        if kept is None:
            self._tree = build_tree(rows, n_threads)
        else:
            tree = build_tree(rows[kept], n_threads)
            self._tree = tree._replace(order=kept[tree.order])
        self._searches: dict[Selection, BoundSearch] = {}
        table = costs().search
        self._step_ns = table.tree_step_ns + references.width * table.tree_feature_ns
        self._max_steps = table.tree_run_steps

        # Any scale is correct, as long as the dtype can hold it.
        limits = np.finfo(rows.dtype)
        scale = _SCALED_HALF_WIDTH / Cube.around(rows[sample_rows(len(rows))]).half_width
        scale = min(max(scale, float(limits.tiny)), float(limits.max) / 4)
        self._values = {**references.values, "tree_scale": scale}
        if references.metric.is_periodic:
            box_size = float(np.sum(references.values["box"]))
            self._values["underflow"] += _IMAGE_ROUNDINGS * float(limits.eps) * box_size

    @property
    def order(self) -> np.ndarray:
        """The rows that the tree holds, in the order of its leaves."""
        return self._tree.order

    def for_search(self, pair_filter: Filter, k: int, n_queries: int) -> Segment:
        """Mark the entries that hold nothing which a query may find, if that pays."""
        groups = pair_filter.groups if pair_filter.among == "other" else None
        if pair_filter.allowed is not None and self._has_paid_for_marks(pair_filter, n_queries):
            return self._marked(pair_filter.derived, groups, pair_filter.allowed)
        if groups is None:
            return self
        kept = self.for_fitted_groups if pair_filter.has_fitted_groups else {}
        return self._marked(kept, groups, allowed=None)

    def _has_paid_for_marks(self, pair_filter: Filter, n_queries: int) -> bool:
        """Count some more queries under a mask, and say whether they are now enough."""
        key = ("queries", self.span.start)
        n_so_far = pair_filter.derived.get(key, 0) + n_queries
        pair_filter.derived[key] = n_so_far
        return n_so_far * costs().search.marked_rows_per_query >= self.n_rows

    def _marked(
        self, kept: dict[object, Any], groups: np.ndarray | None, allowed: np.ndarray | None
    ) -> TreeSegment:
        """Return a copy whose tree has marks, which are made once and then found in ``kept``."""
        key = (KDTree, self.span.start, len(self._tree.order))
        if key not in kept:
            own_groups = None if groups is None else groups[self.span]
            own_allowed = None if allowed is None else allowed[self.span]
            kept[key] = (_with_marks(self._tree, own_groups, own_allowed), {})
        segment = copy.copy(self)
        segment._tree, segment._searches = kept[key]
        return segment

    def filtered_query_ns(self, share: float, n_queries: int) -> float:
        # The nearest rows that a filter refuses are visited too.
        n_visited_for_one = 1 / max(share, 1 / self.n_rows)
        return self.n_rows * self.pair_ns * n_visited_for_one

    def _search_for(self, sink: Selection) -> BoundSearch:
        search = self._searches.get(sink)
        if search is None:
            metric = self.references.metric
            dtype = self.references.dtype
            assert metric.pruning_radius is not None
            radius = generous(metric.pruning_radius)
            loop = tree_loop(metric.formula, radius, metric.is_periodic, dtype, sink)
            param_buffer = loop.parameters.to_buffer(self._values, dtype)
            search = self._searches[sink] = partial(loop, self._tree, param_buffer)
        return search

    def scan(
        self, x: np.ndarray, sink: Selection, arguments: SinkArguments, k: int, progress: Progress
    ) -> None:
        if open_records:
            note_route(RouteName.KD_TREE)
        search = self._search_for(sink)
        own_arguments = sink.shift_columns(arguments, self.span.start)
        n_steps, n_done = search(x, 0, own_arguments, self._max_steps)
        while n_done < len(x):
            progress.step()
            if self._is_defeated(n_steps, n_done, n_left=len(x) - n_done):
                rest = sink.shift_rows(arguments, n_done)
                self.scan_directly(self.every(1), x[n_done:], sink, rest, k, progress)
                return
            n_more, n_done = search(x, n_done, own_arguments, self._max_steps)
            n_steps += n_more

    def _is_defeated(self, n_steps: int, n_done: int, n_left: int) -> bool:
        """Say whether queries like those so far would be faster in a direct scan."""
        table = costs().search
        usual_ns = self.pair_ns * self.n_rows
        direct_ns = self.direct_pair_ns(n_left) * self.n_rows
        # A few more queries are counted than were done, so that one outlier does not decide.
        query_ns = n_steps * self._step_ns / (n_done + table.tree_free_queries)
        return query_ns > table.give_up_factor * max(usual_ns, direct_ns)

    def is_faster_than(self, query_ns: float, x: np.ndarray, estimate: SearchEstimate) -> bool:
        """Try the tree on prepared queries, and set ``pair_ns`` by the steps that they take."""
        table = costs().search
        search = self._search_for(estimate.trial_sink)
        arguments = estimate.trial_arguments(len(x))
        # With a limit of one step, a search ends after one query, and so counts that query's steps.
        steps = sorted(search(x, i, arguments, 1)[0] for i in range(len(x)))
        n_outliers = int(len(x) * table.tree_outlier_share)
        usual_steps = float(np.mean(steps[: len(x) - n_outliers]))

        step_ns = self._step_ns + min(estimate.k, Nearest.MAX_SORTED) * table.list_entry_ns
        own_query_ns = usual_steps * step_ns
        self.pair_ns = own_query_ns / self.n_rows
        return own_query_ns * table.tree_speedup_factor < query_ns


class FittedTreeSegment(TreeSegment):
    """A tree of fitted rows, which must serve any search.

    If it has left out copies, it builds a tree of all the rows for the first search that needs one.
    """

    def __init__(
        self, references: BoundReferences, span: slice, rows: np.ndarray, kept: np.ndarray | None
    ) -> None:
        super().__init__(references, span, rows, kept)
        # One copy may be the query itself.
        self._max_k = math.inf if kept is None else costs().search.fitted_tree_copies - 1

    @cached_property
    def _of_all_rows(self) -> TreeSegment:
        rows = np.ascontiguousarray(self.references.rows(self.span))
        tree = TreeSegment(self.references, self.span, rows, kept=None)
        tree.pair_ns = self.pair_ns
        return tree

    def for_search(self, pair_filter: Filter, k: int, n_queries: int) -> Segment:
        if 0 < k <= self._max_k and not pair_filter.excludes_any:
            return self
        if self._max_k == math.inf:
            return super().for_search(pair_filter, k, n_queries)
        tree = self._of_all_rows.with_references(self.references)
        return tree.for_search(pair_filter, k, n_queries)


def may_have_tree(references: BoundReferences, n_rows: int) -> bool:
    """Whether the metric, the width and the number of the rows allow a tree."""
    table = costs().search
    is_suitable = references.metric.pruning_radius is not None and references.width <= MAX_FEATURES
    return is_suitable and table.min_tree_rows <= n_rows <= table.max_tree_rows


def building_ns(references: BoundReferences, n_rows: int) -> float:
    """About the time to build a tree of so many rows."""
    return n_rows * (costs().search.tree_build_row_ns + references.route.row_ns)


def tree_of(
    references: BoundReferences, span: slice, max_copies: int, kind: type[TreeSegment] = TreeSegment
) -> TreeSegment | None:
    """A tree of the references in ``span``, or None if a prepared row is not finite.

    A search must visit every tie, which is slow among many equal rows. So unless ``max_copies`` is
    0, the tree may leave a row out once it holds so many equal ones with lower indices.
    """
    rows = np.ascontiguousarray(references.rows(span))
    if not all_finite(rows.ravel(), references.options.n_jobs):
        return None
    kept = _first_copies(rows, max_copies) if max_copies else None
    return kind(references, span, rows, kept)
