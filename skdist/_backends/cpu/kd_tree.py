"""A k-d tree for rows with few features, where bounding boxes rule out nearly every pair."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from skdist._backends.common.bounds import UNDERFLOW, squared_limit
from skdist._backends.cpu.blocks import BlockSource, Search, threads_for
from skdist._backends.cpu.dense import DenseBlocks
from skdist._utils.chunking import UNBATCHED, gen_slices, sample_rows
from skdist._utils.compare import all_finite
from skdist._utils.threads import run_tasks
from skdist_kernels.cpu.selections import Nearest, Selection
from skdist_kernels.cpu.sinks import Sink
from skdist_kernels.cpu.tree_loop import FAN, MAX_FEATURES, KDTree, tree_loop
from skdist_kernels.cpu.tree_order import ordering_loop

_MIN_PAIRS, _MIN_REFERENCES = 2**18, 256
_MAX_REFERENCES = 2**24  # One split of so many ends well within a second, for Ctrl-C.
_MAX_TASK = 2**16
_ORDER_NS, _STEP_NS = 60, 20
_MAX_STEPS = 2**20
_SURE_FEATURES = 5
"""With no more features than these, a tree is nearly always faster."""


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
        run_tasks(work, gen_slices(0, m, size), min(n_threads, math.ceil(m / size)))
        size = smallest
    return order


def build_tree(rows: np.ndarray, n_threads: int) -> KDTree:
    order, counts = _ordered(rows, n_threads), [math.ceil(len(rows) / FAN)]
    while counts[-1] > 1:
        counts.append(math.ceil(counts[-1] / FAN))
    # A row is both corners of its own box.
    starts = np.cumsum([0, counts[0], *np.repeat(counts[1:], 2)])
    levels = np.r_[0, starts[:-1]].astype(np.int64).reshape(-1, 2)
    boxes = np.empty((starts[-1], rows.shape[1], FAN), rows.dtype)

    def fill(first: int, entries: np.ndarray) -> None:
        """Write entries of shape (count, features). The last node repeats the last of them."""
        places = np.arange(len(entries) + -len(entries) % FAN).reshape(-1, FAN)
        boxes[first : first + len(places)] = entries.take(places, 0, mode="clip").swapaxes(1, 2)

    for part in gen_slices(0, len(rows), _MAX_TASK):
        fill(part.start // FAN, rows.take(order[part], axis=0))
    for below, level, count in zip(levels, levels[1:], counts):
        for source, target, extreme in zip(below, level, (np.minimum, np.maximum), strict=True):
            corners = boxes[source : source + count]
            while corners.shape[2] > 1:  # NumPy is slow to reduce so short an axis.
                corners = extreme(corners[..., ::2], corners[..., 1::2])
            fill(target, corners[..., 0])
    return KDTree(boxes, levels, order)


class Trial(NamedTuple):
    """What a search wants, so that a tree can be tried for it.

    Attributes
    ----------
    new_arguments : a function from n to the sink's arguments for n queries that are thrown away.
    k, selection_ns : the length of a query's list, and the time to fill it without a tree.
    """

    sink: Selection
    new_arguments: Callable[[int], Any]
    k: int
    selection_ns: float


class KDTreeBlocks(BlockSource):
    """Its columns are the places in the tree. A sink still gets the references' own indices."""

    holds_columns = True

    def __init__(self, dense: DenseBlocks, tree: KDTree, sink: Selection) -> None:
        super().__init__(dense.dtype)
        metric = dense.metric
        assert metric.pruning_radius is not None
        self._dense, self._tree = dense, tree
        self._loop = tree_loop(
            metric.formula, squared_limit(metric.pruning_radius), self.dtype, sink
        )
        values = {**metric.values, **UNDERFLOW[self.dtype]}
        self._param_buffer = self._loop.parameters.to_buffer(values, self.dtype)
        self.pair_bytes, self.row_ns, self.row_bytes = 0, dense.row_ns, dense.row_bytes

    def _queries(self, rows: slice) -> np.ndarray:
        return self._dense.prepare(self._dense.x, UNBATCHED, rows)[0]

    def takes_less(self, ns_a_query: float, trial: Trial) -> bool:
        """Try a sample of the queries, which also sets ``pair_ns``."""
        x, m = self._queries(sample_rows(self._dense.x.n_rows, 16)), len(self._tree.order)
        step_ns = _STEP_NS + x.shape[1] + min(trial.k, Nearest.MAX_SORTED) / 8
        allowed = min(int(len(x) * ns_a_query / step_ns), 4 * _MAX_STEPS)
        arguments = trial.new_arguments(len(x))
        _, left = self._loop(x, 0, self._tree, slice(0, m), self._param_buffer, arguments, allowed)
        self.pair_ns = (allowed - left + 1) * step_ns / len(x) / m
        return left > 0

    def search(self, rows: slice, sink: Sink, n_wanted: int) -> Search:
        x = self._queries(rows)

        def offer(columns: slice, arguments: Any) -> Iterator[None]:
            done = 0
            while done < len(x):
                if done:
                    yield
                done, _ = self._loop(
                    x, done, self._tree, columns, self._param_buffer, arguments, _MAX_STEPS
                )

        return offer


def _has_room(source: DenseBlocks, budget: int) -> bool:
    m, tree_row_bytes = source.y.n_rows, source.row_bytes + 2 * source.route.row_bytes
    return _MIN_REFERENCES <= m <= _MAX_REFERENCES and m * tree_row_bytes <= budget // 2


def kd_tree_blocks(source: BlockSource, trial: Trial) -> KDTreeBlocks | None:
    """A source to search in place of ``source``, if a tree fits the memory and is faster."""
    if not isinstance(source, DenseBlocks) or source.metric.pruning_radius is None:
        return None
    n, m, width = source.x.n_rows, source.y.n_rows, source.route.prepare.width
    options = source.problem.options
    if n * m < _MIN_PAIRS or width > MAX_FEATURES or not _has_room(source, options.budget):
        return None
    ns_a_query = m * source.searched_pair_ns + trial.selection_ns
    building_ns = m * (_ORDER_NS + source.row_ns)
    if n * ns_a_query < building_ns * (2 if width <= _SURE_FEATURES else 20):
        return None
    rows = np.ascontiguousarray(source.prepare(source.y, UNBATCHED, slice(0, m))[0])
    if not all_finite(rows.ravel(), options.n_jobs):
        return None
    n_threads = threads_for(building_ns, options.n_jobs)
    tree = KDTreeBlocks(source, build_tree(rows, n_threads), trial.sink)
    return tree if tree.takes_less(ns_a_query, trial) else None
