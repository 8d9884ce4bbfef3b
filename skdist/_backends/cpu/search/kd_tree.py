"""A k-d tree for rows with few features, where bounding boxes rule out nearly every pair."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from skdist._backends.common.bounds import generous
from skdist._backends.cpu.blocks import threads_for
from skdist._backends.cpu.search.projection import robust_box
from skdist._backends.cpu.search.segments import Searched, Segment, Wanted, moved
from skdist._utils.chunking import gen_slices, sample_rows
from skdist._utils.compare import all_finite
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import run_yielding_tasks
from skdist_kernels.cpu.search.tree_loop import FAN, MAX_FEATURES, MIXED, KDTree, tree_loop
from skdist_kernels.cpu.search.tree_order import ordering_loop
from skdist_kernels.cpu.sinks.selections import Nearest, Selection

_MIN_REFERENCES = 256
_MAX_REFERENCES = 2**24  # One split of so many ends well within a second, for Ctrl-C.
_MAX_TASK = 2**16
_ORDER_NS, _STEP_NS = 60, 20
_MAX_STEPS = 2**20
_COPIES_TO_SORT = 16  # A visit to so many copies takes about as long as sorting one row.
_REACH = 2.0**20
"""The zoomed size of the data. Squared in float32, far smaller and far larger gaps still count."""


def _ordered(rows: np.ndarray, n_threads: int) -> np.ndarray:
    """The indices of ``rows`` in the order of a tree."""
    m, split = len(rows), ordering_loop(rows.dtype)
    order, keys = np.arange(m, dtype=np.int64), np.empty(m, rows.dtype)
    size = 1 << (m - 1).bit_length()

    def work(part: slice) -> Iterator[int]:
        yield split((rows, order[part], keys[part], size, smallest))

    while size > FAN:
        is_last = size <= _MAX_TASK and (n_threads == 1 or size * n_threads <= m)
        smallest = FAN if is_last else size // 2
        run_yielding_tasks(work, gen_slices(0, m, size), min(n_threads, math.ceil(m / size)))
        size = smallest
    return order


def _in_nodes(entries: np.ndarray) -> np.ndarray:
    """Cut the first axis into nodes. The last node repeats the last entry."""
    places = np.arange(len(entries) + -len(entries) % FAN).reshape(-1, FAN)
    return entries.take(places, 0, mode="clip")


def _folded(extreme: np.ufunc, nodes: np.ndarray) -> np.ndarray:
    """Reduce the last axis, which is too short for NumPy's own reduction to be quick."""
    while nodes.shape[-1] > 1:
        nodes = extreme(nodes[..., ::2], nodes[..., 1::2])
    return nodes[..., 0]


def build_tree(rows: np.ndarray, n_threads: int) -> KDTree:
    order, counts = _ordered(rows, n_threads), [math.ceil(len(rows) / FAN)]
    while counts[-1] > 1:
        counts.append(math.ceil(counts[-1] / FAN))
    # A row is both corners of its own box.
    starts = np.cumsum([0, counts[0], *np.repeat(counts[1:], 2)])
    levels = np.r_[0, starts[:-1]].astype(np.int64).reshape(-1, 2)
    boxes = np.empty((starts[-1], rows.shape[1], FAN), rows.dtype)

    def fill(first: int, entries: np.ndarray) -> None:
        """Write entries of shape (count, features)."""
        nodes = _in_nodes(entries)
        boxes[first : first + len(nodes)] = nodes.swapaxes(1, 2)

    for part in gen_slices(0, len(rows), _MAX_TASK):
        fill(part.start // FAN, rows.take(order[part], axis=0))
    for below, level, count in zip(levels, levels[1:], counts):
        for source, target, extreme in zip(below, level, (np.minimum, np.maximum), strict=True):
            fill(target, _folded(extreme, boxes[source : source + count]))
    return KDTree(boxes, levels, order)


def _with_groups(tree: KDTree, groups: np.ndarray) -> KDTree:
    """Mark each entry with the group that all its rows are in."""
    marks, entries = np.empty((len(tree.boxes), FAN), np.int32), groups[tree.order]
    for first in tree.levels[:, 0]:
        nodes = marks[first : first + math.ceil(len(entries) / FAN)] = _in_nodes(entries)
        lowest = _folded(np.minimum, nodes)
        entries = np.where(lowest == _folded(np.maximum, nodes), lowest, MIXED)
    return tree._replace(groups=marks)


def _first_copies(rows: np.ndarray, count: int) -> np.ndarray | None:
    """The indices of the first ``count`` copies of each row, if rows have many on average."""
    sample = rows[sample_rows(len(rows), 8 * math.isqrt(len(rows)) + 1)]
    with np.errstate(all="ignore"):
        hashes = (sample * np.sqrt(np.arange(2, 2 + rows.shape[1]))).sum(axis=1)
    sizes = np.unique(hashes, return_counts=True, equal_nan=False)[1]
    n_others = (sizes * (sizes - 1)).sum() * len(rows) / len(sample) ** 2
    if n_others < count + _COPIES_TO_SORT or count >= len(rows):
        return None
    order = np.lexsort(rows.T)  # It is stable.
    ordered = rows[order]
    is_early = np.r_[np.ones(count, bool), (ordered[count:] != ordered[:-count]).any(axis=1)]
    return order[is_early].astype(np.int64)


class Tree(Segment):
    """References in a k-d tree, which holds a copy of their prepared ``rows``."""

    def __init__(self, searched: Searched, span: slice, rows: np.ndarray, kept: Any) -> None:
        """Unless ``kept`` is None, only the rows with those indices can be found."""
        super().__init__(searched, span)
        n_threads = threads_for(building_ns(searched, len(rows)), searched.options.n_jobs)
        tree = build_tree(rows if kept is None else rows[kept], n_threads)
        self._tree = tree if kept is None else tree._replace(order=kept[tree.order])
        self._loops: dict[Selection, Any] = {}
        info, reach = np.finfo(rows.dtype), robust_box(rows[sample_rows(len(rows))])[1]
        zoom = min(max(_REACH / reach, float(info.tiny)), float(info.max) / 4)
        self._values = {**searched.values, "zoom": zoom}
        if searched.metric.is_periodic:
            # Rows are wrapped into the box, and their nearest images round at its size.
            size = float(np.sum(searched.values["box"]))
            self._values["underflow"] += 16 * float(info.eps) * size

    def with_groups(self, groups: np.ndarray) -> Tree:
        """The same tree for a sink that ``has_groups``, given the group of each reference."""
        grouped = copy.copy(self)
        grouped._tree, grouped._loops = _with_groups(self._tree, groups[self.span]), {}
        return grouped

    def _search(self, sink: Selection) -> Callable[..., tuple[int, int]]:
        if sink not in self._loops:
            metric, dtype = self.searched.metric, self.searched.dtype
            assert metric.pruning_radius is not None
            radius = generous(metric.pruning_radius)
            loop = tree_loop(metric.formula, radius, metric.is_periodic, dtype, sink)
            buffer = loop.parameters.to_buffer(self._values, dtype)
            self._loops[sink] = partial(loop, self._tree, buffer)
        return self._loops[sink]

    def scan(self, x: np.ndarray, sink: Selection, arguments: Any, n_wanted: int) -> Iterator[None]:
        note_route(RouteName.KD_TREE)
        search, own, done = self._search(sink), moved(arguments, self.span.start), 0
        while done < len(x):
            _, done = search(x, done, own, _MAX_STEPS)
            yield

    def takes_less(self, ns_a_query: float, x: np.ndarray, wanted: Wanted) -> bool:
        """Try a sample of the queries, which also sets ``pair_ns``."""
        step_ns = _STEP_NS + x.shape[1] + min(wanted.k, Nearest.MAX_SORTED) / 8
        search, arguments = self._search(wanted.sink), wanted.new_arguments(len(x))
        # One query at a time, so that a few outliers among them do not decide.
        steps = sorted(search(x, i, arguments, 1)[0] for i in range(len(x)))
        taken = step_ns * float(np.mean(steps[: len(x) - len(x) // 8]))
        self.pair_ns = taken / self.n_rows
        return taken < ns_a_query


def may_have_tree(searched: Searched, n_rows: int) -> bool:
    is_narrow = searched.metric.pruning_radius is not None and searched.width <= MAX_FEATURES
    return is_narrow and _MIN_REFERENCES <= n_rows <= _MAX_REFERENCES


def building_ns(searched: Searched, n_rows: int) -> float:
    return n_rows * (_ORDER_NS + searched.route.row_ns)


def tree_of(searched: Searched, span: slice, max_copies: int = 0) -> Tree | None:
    """A tree of these references, unless a prepared row is not finite.

    A search must visit every tie, so the tree may leave out a row after ``max_copies`` equal ones.
    """
    rows = np.ascontiguousarray(searched.rows(span))
    if not all_finite(rows.ravel(), searched.options.n_jobs):
        return None
    return Tree(searched, span, rows, _first_copies(rows, max_copies) if max_copies else None)
