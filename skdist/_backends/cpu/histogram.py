"""Histograms on the CPU: of every pair, or of those that a k-d tree finds within the last edge."""

from __future__ import annotations

import threading

import numpy as np

from skdist._backends.cpu.feeder import Feeder
from skdist._backends.cpu.search.radius import Hits, visit_pairs_within
from skdist._backends.cpu.sources.base import BlockSource
from skdist._core.histogram import Histogram
from skdist._core.problem import Problem
from skdist._core.searches import InRadius
from skdist._costs import costs
from skdist._utils.chunking import Block, length
from skdist._utils.threads import Progress
from skdist_kernels.cpu.block_loops import feed_loop
from skdist_kernels.cpu.sinks.histogram import COUNT, CountArguments
from skdist_kernels.cpu.sinks.span import new_spare


class _ThreadCounts:
    """Counts of which each thread keeps its own. Their sum is exact in any order."""

    def __init__(self, request: Histogram, dtype: np.dtype) -> None:
        self._n_bins = request.n_bins
        self._bins = request.kernel_bins(dtype)
        self._by_thread: dict[int, np.ndarray] = {}

    def arguments(self, row0: int = 0, column0: int = 0, is_upper: bool = False) -> CountArguments:
        """Return the arguments with which the sink adds to the calling thread's counts."""
        thread = threading.get_ident()
        if thread not in self._by_thread:
            self._by_thread[thread] = np.zeros(self._n_bins, np.int64)
        return CountArguments(
            row0=row0,
            column0=column0,
            is_upper=is_upper,
            spare=new_spare(self._bins.edges.dtype),
            edges=self._bins.edges,
            scale=self._bins.scale,
            half_width=self._bins.half_width,
            counts=self._by_thread[thread],
        )

    def total(self) -> np.ndarray:
        return sum(self._by_thread.values(), start=np.zeros(self._n_bins, np.int64))


def _count_near_pairs(
    problem: Problem, source: BlockSource, request: Histogram, counts: _ThreadCounts
) -> bool:
    """Count only the pairs within the last edge if a tree can find them, and say whether so."""
    if problem.batch:
        return False
    feed = feed_loop(COUNT, problem.dtype)

    def count(hits: Hits) -> None:
        values = hits.values[hits.columns > hits.rows] if request.is_upper else hits.values
        feed((values, *counts.arguments()))

    return visit_pairs_within(problem, source, InRadius(request.edges[-1]), count)


def _pairs_accounted_for(block: Block, is_upper: bool) -> int:
    """Return a block's share of all n * m pairs. One of the upper triangle stands for two."""
    rows = block.rows
    columns = block.columns
    n_pairs = length(rows) * length(columns)
    if is_upper:
        on_diagonal = max(min(rows.stop, columns.stop) - columns.start, 0)
        n_pairs = 2 * n_pairs - on_diagonal**2
    return block.n_items * n_pairs


def _count_all_pairs(
    problem: Problem, source: BlockSource, request: Histogram, counts: _ThreadCounts
) -> None:
    feeder = Feeder(problem, source, costs().reductions.histogram_pair_ns)

    def work(block: Block, progress: Progress) -> None:
        arguments = counts.arguments(block.rows.start, block.columns.start, request.is_upper)
        if feeder.can_fuse:
            feeder.feed_fused(block, COUNT, arguments)
        else:
            feeder.feed_stored(feeder.stored(block, progress), COUNT, arguments)
        progress.step(_pairs_accounted_for(block, request.is_upper))

    feeder.run(work, feeder.blocks(request.is_upper))


def count_pairs(problem: Problem, source: BlockSource, request: Histogram) -> np.ndarray:
    """Return the number of pairs in each bin."""
    counts = _ThreadCounts(request, problem.dtype)
    if not _count_near_pairs(problem, source, request, counts):
        _count_all_pairs(problem, source, request, counts)
    return counts.total()
