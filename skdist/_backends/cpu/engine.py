"""The CPU engine: picks a kernel, and drives it over a matrix, a triangle or a search."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from skdist._backends.cpu.backward import gradients
from skdist._backends.cpu.blocks import Block, BlockSource, Limits, cut_matrix
from skdist._backends.cpu.dense import DenseBlocks
from skdist._backends.cpu.direct import ITEM_NS
from skdist._backends.cpu.functions import FunctionBlocks, PrecomputedBlocks
from skdist._backends.cpu.search import NearestSearcher, RadiusSearcher
from skdist._backends.cpu.sparse import sparse_blocks
from skdist._core.problem import Problem
from skdist._core.results import check_out
from skdist._metrics.spec import BoundFunction, BoundMetric
from skdist._utils.chunking import gen_slices, length
from skdist._utils.memory import allocate
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import run_tasks
from skdist_kernels.cpu.block_loops import mirror_loop
from skdist_kernels.layout import Layout
from skdist_kernels.lazy import cached_property

_MIRROR_NS_PER_BYTE = 0.25


class CpuEngine:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @cached_property
    def source(self) -> BlockSource:
        metric = self.problem.metric
        if isinstance(metric, BoundMetric):
            return sparse_blocks(self.problem, metric) or DenseBlocks(self.problem, metric)
        if isinstance(metric, BoundFunction):
            return FunctionBlocks(self.problem, metric)
        return PrecomputedBlocks(self.problem)

    def matrix(self, out: Any, rows: slice) -> np.ndarray:
        problem = self.problem
        out = self._result(out, (*problem.batch, length(rows), problem.n_columns))
        if problem.fits_by_item:
            problem.by_item(out, lambda item, part: CpuEngine(item).matrix(part, rows))
        elif out.size:
            # The cheapest pairs take less time than copying their mirror images would.
            is_costly = self.source.pair_ns > _MIRROR_NS_PER_BYTE * out.itemsize
            use_symmetry = is_costly and length(rows) == problem.n_rows and problem.is_symmetric
            self._fill(np.asarray(out), rows, Layout.UPPER if use_symmetry else Layout.FULL)
        return out

    def condensed(self, out: Any) -> np.ndarray:
        n = self.problem.n_rows
        out = self._result(out, (*self.problem.batch, n * (n - 1) // 2))
        if self.problem.fits_by_item:
            self.problem.by_item(out, lambda item, part: CpuEngine(item).condensed(part))
        elif out.size:
            self._fill(np.asarray(out)[..., None, :], slice(0, n - 1), Layout.CONDENSED)
        return out

    def paired(self) -> np.ndarray:
        n, options = self.problem.n_rows, self.problem.options
        out, limits = allocate((n,), self.problem.dtype), Limits.of(self.source, options, n, 2 * n)

        def work(rows: slice) -> Iterator[int]:
            out[rows] = self.source.paired(rows)
            yield length(rows)

        with progress_bar(options.progress, n) as report:
            run_tasks(
                work, gen_slices(0, n, min(limits.side, limits.pairs)), limits.n_threads, report
            )
        return out

    def matrix_backward(self, grad: Any, distances: Any, wrt: str) -> list[np.ndarray]:
        return gradients(self.problem, grad, distances, wrt, condensed=False)

    def condensed_backward(self, grad: Any, distances: Any) -> np.ndarray:
        return gradients(self.problem, grad, distances, "x", condensed=True)[0]

    def nearest(self, k: int, skip_self: bool) -> tuple[np.ndarray, np.ndarray]:
        return NearestSearcher(self.problem, self.source, skip_self, k).run()

    def within(self, radius: Any, skip_self: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return RadiusSearcher(self.problem, self.source, skip_self, radius).run()

    def _result(self, out: Any, shape: tuple[int, ...]) -> np.ndarray:
        if out is None:
            return allocate(shape, self.problem.dtype)
        return check_out(out, shape, [self.problem.x.data, self.problem.y.data])

    def _fill(self, out: np.ndarray, rows: slice, layout: Layout) -> None:
        problem, source, m = self.problem, self.source, self.problem.n_columns
        n_items, upper = math.prod(problem.batch), layout != Layout.FULL
        n_pairs = n_items * length(rows) * m // (2 if upper else 1)
        n_rows = n_items * (length(rows) + m)
        limits = Limits.of(source, problem.options, n_pairs, n_rows, n_items * ITEM_NS)
        source.prepare_to_store()

        def work(block: Block) -> Iterator[int]:
            target, top, left = out[block.items], block.rows.start, block.columns.start
            source.store(block, (top - rows.start, left, target, layout, m))
            if layout == Layout.UPPER:
                mirror_loop(problem.dtype)((target, top, block.rows.stop, left, block.columns.stop))
            below = (
                max(min(block.rows.stop, block.columns.stop) - left, 0) ** 2 // 2 if upper else 0
            )
            yield len(target) * (length(block.rows) * length(block.columns) - below)

        with progress_bar(problem.options.progress, n_pairs) as report:
            blocks = cut_matrix(source, limits, problem.batch, rows, m, upper)
            run_tasks(work, blocks, limits.n_threads, report)
