"""The CPU engine, which drives a source of blocks over a matrix, a triangle or a search."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np

from skdist._backends.common.engine import Drivers, LocalEngine, by_item_if_needed
from skdist._backends.cpu.backward import CpuBackwardPass, CpuPairPass
from skdist._backends.cpu.blocks import Limits, cut_matrix, pairs_in
from skdist._backends.cpu.histogram import count_pairs
from skdist._backends.cpu.reductions import fold_rows, is_nearest_search, silhouette
from skdist._backends.cpu.search.narrowing import narrowing_pays, run_narrowed
from skdist._backends.cpu.search.nearest import find_nearest, find_nearest_in_batch
from skdist._backends.cpu.search.radius import count_within, find_within
from skdist._backends.cpu.sources.base import BlockSource
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._backends.cpu.sources.functions import CompiledFunctionBlocks, PythonFunctionBlocks
from skdist._backends.cpu.sources.precomputed import PrecomputedBlocks
from skdist._backends.cpu.sources.sparse import sparse_blocks
from skdist._core.filters import Filter
from skdist._core.folds import RowFold
from skdist._core.histogram import Histogram
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Matrix, Paired, Request, Result
from skdist._core.searches import CountInRadius, InRadius, KNearest, Search
from skdist._core.silhouette import Silhouette
from skdist._costs import costs
from skdist._inputs.types import Array
from skdist._metrics.spec import BoundFunction, BoundMetric
from skdist._utils.chunking import Block, gen_slices, length
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.cpu.block_loops import mirror_loop
from skdist_kernels.cpu.sinks.base import StoreArguments
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property


class CpuEngine(LocalEngine):
    """The engine that computes on the CPU's threads, and whose results are on the host."""

    @cached_property
    def source(self) -> BlockSource:
        """The source of blocks that suits the metric and the kind of input."""
        problem = self.problem
        metric = problem.binding.metric
        if isinstance(metric, BoundMetric):
            return sparse_blocks(problem, metric) or DenseBlocks(problem, metric)
        if not isinstance(metric, BoundFunction):
            return PrecomputedBlocks(problem)
        if problem.spec.takes_any_rows:
            return PythonFunctionBlocks(problem, metric)
        return CompiledFunctionBlocks(problem, metric)

    @by_item_if_needed
    def run_nearest(self, request: KNearest) -> Result:
        if self.problem.batch:
            found = find_nearest_in_batch(self.problem, self.source, request)
            return self.reduce_by_item(request) if found is None else request.finish(found)
        return self._search(request, find_nearest)

    def run_in_radius(self, request: InRadius) -> Result:
        return self._search(request, find_within)

    def run_count(self, request: CountInRadius) -> Result:
        return self._search(request, count_within)

    def _search(self, request: Search, find: Callable[..., Result]) -> Result:
        """Search a problem that has no batch: as a whole by ``find``, or in its allowed parts."""
        if narrowing_pays(self.problem, self.source, request):
            return run_narrowed(self.problem, request, lambda part, own: self._for(part).run(own))
        return request.finish(find(self.problem, self.source, request))

    def run_silhouette(self, request: Silhouette) -> np.ndarray:
        return silhouette(self.problem, self.source, request)

    drivers: ClassVar[Drivers] = {
        Matrix: LocalEngine.run_matrix,
        Condensed: LocalEngine.run_condensed,
        Paired: LocalEngine.run_paired,
        KNearest: run_nearest,
        InRadius: run_in_radius,
        CountInRadius: run_count,
        RowFold: LocalEngine.run_fold,
        Histogram: LocalEngine.run_histogram,
        Silhouette: run_silhouette,
    }

    def _for(self, problem: Problem) -> Self:
        return type(self)(problem)

    def _backward_pass(self, request: Request, grad: np.ndarray, result: Result) -> CpuBackwardPass:
        return CpuBackwardPass(self.problem, request, grad, result)

    def _pair_pass(self, request: Request, grad: Array, result: Result) -> CpuPairPass:
        return CpuPairPass(self.problem, request, grad, result)

    def _count_pairs(self, request: Histogram) -> np.ndarray:
        return count_pairs(self.problem, self.source, request)

    def _fold_rows(self, request: RowFold) -> Result:
        if not is_nearest_search(self.problem, request):
            return fold_rows(self.problem, self.source, request)
        distances, columns = self.run_nearest(KNearest(1, Filter(skip_self=request.skip_self)))
        return request.finish(request.rule.states_of_pairs(distances, columns))

    def _mirroring_is_faster(self) -> bool:
        mirror_ns = costs().reductions.mirror_byte_ns * self.problem.dtype.itemsize
        return self.source.pair_ns > mirror_ns

    def _fill_paired(self, out: np.ndarray) -> None:
        options = self.problem.options
        n_pairs = len(out)
        limits = Limits.of(self.source, options, n_pairs, n_rows=2 * n_pairs)

        def work(rows: slice, progress: Progress) -> None:
            out[rows] = self.source.paired(rows)
            progress.step(length(rows))

        with progress_bar(options.progress, n_pairs) as report:
            tasks = gen_slices(0, n_pairs, min(limits.side, limits.pairs))
            run_tasks(work, tasks, limits.n_threads, report)

    def _fill(self, out: np.ndarray, rows: slice, layout: Layout) -> None:
        problem = self.problem
        source = self.source
        n_columns = problem.n_columns
        out = np.asarray(out)  # An np.matrix would not take a third axis.
        if layout == Layout.CONDENSED:
            # The kernels take the condensed form as one long row. The last row has no pair.
            out = out[..., None, :]
            rows = slice(0, rows.stop - 1)

        is_triangle = layout != Layout.FULL
        n_items = math.prod(problem.batch)
        n_pairs = n_items * length(rows) * n_columns
        if is_triangle:
            n_pairs //= 2
        n_rows = n_items * (length(rows) + n_columns)
        source.prepare_to_store()
        items_ns = n_items * costs().blocks.item_ns
        limits = Limits.of(source, problem.options, n_pairs, n_rows, items_ns)

        def work(block: Block, progress: Progress) -> None:
            target = out[block.items]
            top = block.rows.start
            left = block.columns.start
            arguments = StoreArguments(
                row0=top - rows.start, column0=left, out=target, layout=layout, n=n_columns
            )
            source.store(block, arguments)
            if layout == Layout.UPPER:
                mirror_loop(problem.dtype)((target, top, block.rows.stop, left, block.columns.stop))
            progress.step(len(target) * pairs_in(block, is_triangle))

        with progress_bar(problem.options.progress, n_pairs) as report:
            blocks = cut_matrix(source, limits, problem.batch, rows, n_columns, is_triangle)
            run_tasks(work, blocks, limits.n_threads, report)
