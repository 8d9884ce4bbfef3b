"""Histograms on the CPU: of every pair, or of those that a k-d tree finds within the last edge."""

from __future__ import annotations

import threading
from collections.abc import Iterator

import numpy as np

from skdist._backends.cpu.reductions import Feeder
from skdist._backends.cpu.search.searchers import RadiusSearcher, Strip
from skdist._backends.cpu.sources.base import BlockSource
from skdist._core.histogram import Histogram
from skdist._core.problem import Problem
from skdist._core.searches import InRadius
from skdist._utils.chunking import Block, length
from skdist_kernels.cpu.block_loops import feed_loop
from skdist_kernels.cpu.sinks.histogram import COUNT, CountArguments
from skdist_kernels.cpu.sinks.span import new_spare

_COUNT_NS = 2


class _Counts:
    """Each thread counts on its own, and the sums are exact in any order."""

    def __init__(self, edges: np.ndarray) -> None:
        self._edges, self.by_thread = edges, dict[int, np.ndarray]()

    def arguments(self, row0: int = 0, column0: int = 0, is_upper: bool = False) -> CountArguments:
        thread, edges = threading.get_ident(), self._edges
        if thread not in self.by_thread:
            self.by_thread[thread] = np.zeros(len(edges) - 3, np.int64)
        own = new_spare(edges.dtype), edges, self.by_thread[thread]
        return CountArguments(row0, column0, is_upper, *own)


class _TreeCounter(RadiusSearcher):
    def count(self, counts: _Counts, is_upper: bool) -> None:
        def work(strip: Strip) -> Iterator[int]:
            for (pairs, values), n_pairs in self._find(strip):
                kept = values[pairs[:, 1] > pairs[:, 0] + strip[0].start] if is_upper else values
                feed_loop(COUNT, self.dtype)((kept, *counts.arguments()))
                yield n_pairs

        self._run(work, self._strips())


def _count_all(feeder: Feeder, counts: _Counts, is_upper: bool) -> None:
    def work(block: Block) -> Iterator[int]:
        _, rows, columns = block
        arguments = counts.arguments(rows.start, columns.start, is_upper)
        yield from feeder.feed(block, COUNT, arguments, feeder.can_fuse)
        overlap = max(min(rows.stop, columns.stop) - columns.start, 0)
        n_pairs = length(rows) * length(columns)
        yield block.n_items * (2 * n_pairs - overlap**2 if is_upper else n_pairs)

    feeder.run(work, feeder.blocks(is_upper))


def count_pairs(problem: Problem, source: BlockSource, request: Histogram, out: np.ndarray) -> None:
    counts = _Counts(request.kernel_edges(problem.dtype))
    near = None if problem.batch else _TreeCounter(problem, source, InRadius(request.edges[-1]))
    if near and near.source is not source:
        near.count(counts, request.is_upper)
    else:
        _count_all(Feeder(problem, source, _COUNT_NS), counts, request.is_upper)
    for part in counts.by_thread.values():
        out += part
