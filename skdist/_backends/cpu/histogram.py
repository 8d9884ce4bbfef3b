"""Histograms on the CPU: of every pair, or of those that a k-d tree finds within the last edge."""

from __future__ import annotations

import threading
from functools import partial
from typing import NamedTuple

import numpy as np

from skdist._backends.common.expanded import trial_rows
from skdist._backends.cpu.blocks import pairs_in
from skdist._backends.cpu.feeder import Feeder
from skdist._backends.cpu.routes.direct import GuardedRoute
from skdist._backends.cpu.routes.rescaled import rescaled_route
from skdist._backends.cpu.search.radius import Hits, visit_pairs_within
from skdist._backends.cpu.sources.base import BlockSource
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._core.histogram import Histogram
from skdist._core.pair_weights import ProductSums, SplitWeights
from skdist._core.problem import Problem
from skdist._core.searches import InRadius
from skdist._costs import costs
from skdist._utils.chunking import UNBATCHED, Block, Items, gen_slices, length, of_items
from skdist._utils.threads import Progress
from skdist_kernels.cpu.block_loops import feed_loop
from skdist_kernels.cpu.sinks.base import StoreArguments
from skdist_kernels.cpu.sinks.histogram import Count, CountArguments
from skdist_kernels.cpu.sinks.span import new_spare

_MAX_LISTED_PAIRS = 2**16
"""How many listed pairs are counted at a time. Their weights then take under 2 MiB."""

_RESCALED_EXTRA_ERROR = 12
"""How far the rescaled and the direct form can differ beyond eps / 2 a feature, in units of eps.

In each form, the sum of d squares errs by at most (d + 7) · eps / 2, with the rounding of its terms
and what underflow may take. The root halves that, and it and the last product each add eps / 2. So
the two differ by (d / 2 + 5.5) · eps at most. The rest covers the rounding of the test.
"""


class _Weights(NamedTuple):
    """The factor and the slot of each row, or of each column, of a block: (items, length)."""

    factors: np.ndarray
    slots: np.ndarray

    @classmethod
    def of(cls, weights: SplitWeights, items: Items, part: slice) -> _Weights:
        return cls(
            factors=np.atleast_2d(of_items(weights.factors[..., part], 1, items)),
            slots=np.atleast_2d(of_items(weights.slots[..., part], 1, items)),
        )


_UNIT_WEIGHT = _Weights(factors=np.ones((1, 1)), slots=np.zeros((1, 1), np.int32))
_NO_DOUBTS = np.empty((0, 2), np.int32)


class _Counter:
    """The sums of a histogram, of which each thread keeps its own. They are exact in any order.

    With a ``relative_error``, the values of a block only lie that near those to be counted.
    """

    def __init__(self, request: Histogram, dtype: np.dtype, relative_error: float = 0.0) -> None:
        self._request = request
        self._dtype = dtype
        self._bins = request.kernel_bins(dtype, relative_error)
        self._shrink = np.array([1 - relative_error], dtype)
        self._grow = np.array([1 + relative_error], dtype)
        self._weights = request.split_weights()
        self._counts: dict[int, np.ndarray] = {}
        self._sums: dict[int, ProductSums] = {}
        self._exact_sink = Count(is_weighted=self._weights is not None)
        self.block_sink = Count(self._weights is not None, is_approximate=relative_error > 0)

    def block_arguments(self, block: Block) -> CountArguments:
        """Return the arguments with which ``block_sink`` adds a block to this thread's sums."""
        n_pairs = block.n_items * length(block.rows) * length(block.columns)
        rows = columns = _UNIT_WEIGHT
        if self._weights is not None:
            row_weights, column_weights = self._weights
            rows = _Weights.of(row_weights, block.items, block.rows)
            columns = _Weights.of(column_weights, block.items, block.columns)
        is_approximate = self.block_sink.is_approximate
        return self._arguments(n_pairs, rows, columns)._replace(
            row0=block.rows.start,
            column0=block.columns.start,
            is_upper=self._request.is_upper,
            doubts=np.empty((n_pairs, 2), np.int32) if is_approximate else _NO_DOUBTS,
        )

    def add_listed(self, values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
        """Add the exact values of some pairs of a problem without a batch."""
        feed = feed_loop(self._exact_sink, self._dtype)
        for part in gen_slices(0, len(values), _MAX_LISTED_PAIRS):
            # The pairs pass for the columns of one row, whose own weight is 1.
            products = _UNIT_WEIGHT
            if self._weights is not None:
                x, y = self._weights
                products = _Weights(
                    factors=(x.factors[rows[part]] * y.factors[columns[part]])[None],
                    slots=(x.slots[rows[part]] + y.slots[columns[part]])[None],
                )
            feed((values[part], *self._arguments(length(part), _UNIT_WEIGHT, products)))

    def total(self) -> np.ndarray:
        """Return the histogram, from the sums of all threads."""
        n_bins = self._request.n_bins
        if self._weights is None:
            return sum(self._counts.values(), start=np.zeros(n_bins, np.int64))
        total = ProductSums(None, *self._weights, n_bins)
        for sums in self._sums.values():
            total.add(sums)
        return total.totals()

    def _own_words(self, n_pairs: int) -> np.ndarray:
        """Return the calling thread's words, with room for so many more pairs."""
        thread = threading.get_ident()
        n_bins = self._request.n_bins
        if self._weights is None:
            if thread not in self._counts:
                self._counts[thread] = np.zeros(n_bins, np.int64)
            return self._counts[thread]
        if thread not in self._sums:
            self._sums[thread] = ProductSums(None, *self._weights, n_bins)
        self._sums[thread].make_room(n_pairs)
        return self._sums[thread].words.reshape(-1)

    def _arguments(self, n_pairs: int, rows: _Weights, columns: _Weights) -> CountArguments:
        return CountArguments(
            row0=0,
            column0=0,
            is_upper=False,
            spare=new_spare(self._dtype),
            edges=self._bins.edges,
            scale=self._bins.scale,
            half_width=self._bins.half_width,
            words=self._own_words(n_pairs),
            row_factors=rows.factors,
            row_slots=rows.slots,
            column_factors=columns.factors,
            column_slots=columns.slots,
            shrink=self._shrink,
            grow=self._grow,
            doubts=_NO_DOUBTS,
            n_doubts=np.zeros(1, np.int64),
        )


def _count_near_pairs(
    problem: Problem, source: BlockSource, request: Histogram, counter: _Counter
) -> bool:
    """Count only the pairs within the last edge if a tree can find them, and say whether so."""
    if problem.batch or not problem.x.n_features:
        return False

    def count(hits: Hits) -> None:
        if request.is_upper:
            kept = np.flatnonzero(hits.columns > hits.rows)
            hits = Hits(hits.pairs.take(kept, axis=0), hits.values.take(kept))
        counter.add_listed(hits.values, hits.rows, hits.columns)

    return visit_pairs_within(problem, source, InRadius(request.edges[-1]), count)


def _pairs_accounted_for(block: Block, is_upper: bool) -> int:
    """Return a block's share of all n * m pairs. One of the upper triangle stands for two."""
    n_pairs = block.n_items * pairs_in(block, is_upper)
    return 2 * n_pairs if is_upper else n_pairs


def _count_all_pairs(feeder: Feeder, request: Histogram, counter: _Counter) -> None:
    def work(block: Block, progress: Progress) -> None:
        arguments = counter.block_arguments(block)
        if feeder.can_fuse:
            feeder.feed_fused(block, counter.block_sink, arguments)
        else:
            feeder.feed_stored(feeder.stored(block, progress), counter.block_sink, arguments)
        progress.step(_pairs_accounted_for(block, request.is_upper))

    feeder.run(work, feeder.blocks(request.is_upper))


def _rescaled_route_for(problem: Problem, source: BlockSource) -> GuardedRoute | None:
    """Return the rescaled form, if the squares of the rows leave the range of their dtype."""
    if problem.batch or not isinstance(source, DenseBlocks):
        return None
    n, m = problem.n_rows, problem.n_columns
    x_rows, y_rows = trial_rows(n, m, source.x.n_features)
    read_sample = partial(source.prepare, source.y, UNBATCHED, y_rows)
    route = rescaled_route(source.metric, "auto", n * m, read_sample)
    if route is None or not route.is_faster_for(source.prepare(source.x, UNBATCHED, x_rows)):
        return None
    return route


def _count_rescaled(feeder: Feeder, request: Histogram, route: GuardedRoute) -> np.ndarray:
    """Count in the rescaled form, and compute again directly the pairs that lie near an edge.

    The direct form would rescale each pair by itself, which takes twenty times as long.
    """
    source = feeder.source
    assert isinstance(source, DenseBlocks)
    dtype = source.dtype
    error = (source.x.n_features / 2 + _RESCALED_EXTRA_ERROR) * float(np.finfo(dtype).eps)
    counter = _Counter(request, dtype, relative_error=error)

    def work(block: Block, progress: Progress) -> None:
        x = source.prepare(source.x, UNBATCHED, block.rows)
        y = source.prepare(source.y, UNBATCHED, block.columns)
        values = feeder.room_for(block)
        route.store(x, y, StoreArguments(row0=0, column0=0, out=values))
        arguments = counter.block_arguments(block)
        feeder.feed_stored(values, counter.block_sink, arguments)

        for part in gen_slices(0, int(arguments.n_doubts[0]), feeder.limits.side):
            rows, columns = arguments.doubts[part].astype(np.int64).T
            exact = np.empty((1, len(rows), 1), dtype)
            source.route.paired(x.take(rows, axis=1), y.take(columns, axis=1), exact)
            rows_in_matrix = rows + block.rows.start
            counter.add_listed(exact.ravel(), rows_in_matrix, columns + block.columns.start)
        progress.step(_pairs_accounted_for(block, request.is_upper))

    feeder.run(work, feeder.blocks(request.is_upper))
    return counter.total()


def count_pairs(problem: Problem, source: BlockSource, request: Histogram) -> np.ndarray:
    """Return the number of pairs in each bin, or the sum of their weights."""
    counter = _Counter(request, problem.dtype)
    if _count_near_pairs(problem, source, request, counter):
        return counter.total()
    table = costs().reductions
    pair_ns = table.histogram_pair_ns if request.row_weights is None else table.weighted_pair_ns
    feeder = Feeder(problem, source, pair_ns)
    rescaled = _rescaled_route_for(problem, source)
    if rescaled is not None:
        return _count_rescaled(feeder, request, rescaled)
    _count_all_pairs(feeder, request, counter)
    return counter.total()
