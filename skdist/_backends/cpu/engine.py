"""The CPU engine, which drives a source of blocks over a matrix, a triangle or a search."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from skdist._backends.common.engine import LocalEngine
from skdist._backends.cpu.backward import CpuBackwardPass, CpuPairPass
from skdist._backends.cpu.blocks import Limits, cut_matrix
from skdist._backends.cpu.histogram import count_pairs
from skdist._backends.cpu.reductions import fold_rows, silhouette
from skdist._backends.cpu.routes.direct import ITEM_NS
from skdist._backends.cpu.search.searchers import NearestSearcher, RadiusSearcher, nearest_in_batch
from skdist._backends.cpu.sources.base import BlockSource
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._backends.cpu.sources.functions import FunctionBlocks, PrecomputedBlocks
from skdist._backends.cpu.sources.sparse import sparse_blocks
from skdist._core.folds import RowFold
from skdist._core.histogram import Histogram
from skdist._core.problem import Problem
from skdist._core.requests import Request
from skdist._core.searches import InRadius, KNearest
from skdist._core.silhouette import Silhouette
from skdist._metrics.spec import BoundFunction, BoundMetric
from skdist._utils.chunking import Block, gen_slices, length
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import run_yielding_tasks
from skdist_kernels.cpu.block_loops import mirror_loop
from skdist_kernels.cpu.sinks.base import StoreArguments
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property

_MIRROR_NS_PER_BYTE = 0.25


class CpuEngine(LocalEngine):
    fused: ClassVar = {
        KNearest: lambda self, request: self._nearest(request),
        InRadius: lambda self, request: RadiusSearcher(self.problem, self.source, request).run(),
        RowFold: lambda self, request: fold_rows(self.problem, self.source, request),
        Silhouette: lambda self, request: silhouette(self.problem, self.source, request),
    }

    @cached_property
    def source(self) -> BlockSource:
        metric = self.problem.binding.metric
        if isinstance(metric, BoundMetric):
            return sparse_blocks(self.problem, metric) or DenseBlocks(self.problem, metric)
        if isinstance(metric, BoundFunction):
            return FunctionBlocks(self.problem, metric)
        return PrecomputedBlocks(self.problem)

    def _nearest(self, request: KNearest) -> Any:
        if not self.problem.batch:
            return NearestSearcher(self.problem, self.source, request).run()
        return nearest_in_batch(self.problem, self.source, request) or self.reduce_by_item(request)

    def _for(self, problem: Problem) -> CpuEngine:
        return CpuEngine(problem)

    def _backward_pass(self, request: Request, grad: Any, result: Any) -> CpuBackwardPass:
        return CpuBackwardPass(self.problem, request, grad, result)

    def _pair_pass(self, request: Request, grad: Any, result: Any) -> CpuPairPass:
        return CpuPairPass(self.problem, request, grad, result)

    def _count(self, request: Histogram, counts: np.ndarray) -> None:
        count_pairs(self.problem, self.source, request, counts)

    def _mirroring_is_faster(self) -> bool:
        return self.source.pair_ns > _MIRROR_NS_PER_BYTE * self.problem.dtype.itemsize

    def _fill_paired(self, out: np.ndarray) -> None:
        n, options = len(out), self.problem.options
        limits = Limits.of(self.source, options, n, 2 * n)

        def work(rows: slice) -> Iterator[int]:
            out[rows] = self.source.paired(rows)
            yield length(rows)

        with progress_bar(options.progress, n) as report:
            tasks = gen_slices(0, n, min(limits.side, limits.pairs))
            run_yielding_tasks(work, tasks, limits.n_threads, report)

    def _fill(self, out: np.ndarray, rows: slice, layout: Layout) -> None:
        problem, source, m, out = self.problem, self.source, self.problem.n_columns, np.asarray(out)
        if layout == Layout.CONDENSED:
            out, rows = out[..., None, :], slice(0, rows.stop - 1)
        n_items, upper = math.prod(problem.batch), layout != Layout.FULL
        n_pairs = n_items * length(rows) * m // (2 if upper else 1)
        n_rows = n_items * (length(rows) + m)
        source.prepare_to_store()
        limits = Limits.of(source, problem.options, n_pairs, n_rows, n_items * ITEM_NS)

        def work(block: Block) -> Iterator[int]:
            target, top, left = out[block.items], block.rows.start, block.columns.start
            source.store(block, StoreArguments(top - rows.start, left, target, layout, m))
            if layout == Layout.UPPER:
                mirror_loop(problem.dtype)((target, top, block.rows.stop, left, block.columns.stop))
            overlap = max(min(block.rows.stop, block.columns.stop) - left, 0) if upper else 0
            yield len(target) * (length(block.rows) * length(block.columns) - overlap**2 // 2)

        with progress_bar(problem.options.progress, n_pairs) as report:
            blocks = cut_matrix(source, limits, problem.batch, rows, m, upper)
            run_yielding_tasks(work, blocks, limits.n_threads, report)
