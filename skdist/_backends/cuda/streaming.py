"""Get blocks of a result to their place, on the GPU or on the host, while the next one runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from skdist._backends.cuda.blocks import GpuLimits, cut_for_gpu
from skdist._backends.cuda.route import Pairs, Route
from skdist._utils.chunking import Block, Items, length
from skdist._utils.options import MIB, Options
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import count_threads, run_yielding_tasks
from skdist_kernels.cuda.gpu import DeviceArray, Gpu

_COPIERS, _COPIER_BYTES = 16, 2 * MIB
STREAMED_COPIES = 4
"""A block for the host takes two buffers in turn, each perhaps with a transpose."""


def _copy(n_jobs: int | None, target: np.ndarray, values: np.ndarray) -> None:
    """Copy on several threads, since one is slower than the bus, above all into new pages."""
    axis = max(range(target.ndim), key=lambda at: min(target.shape[at], _COPIERS))
    n_threads = min(target.nbytes // _COPIER_BYTES, _COPIERS)
    n_threads = min(n_threads, count_threads(n_jobs)) if n_threads > 1 else 1

    def copy(pair: tuple[np.ndarray, np.ndarray]) -> tuple[()]:
        np.copyto(*pair)
        return ()

    pieces = (np.array_split(each, n_threads, axis) for each in (target, values))
    run_yielding_tasks(copy, zip(*pieces), n_threads)


class ResultQueue:
    """Double buffering: the host stays just one block ahead, so Ctrl-C leaves little queued."""

    def __init__(self, gpu: Gpu, options: Options, report: Callable[[int], object]) -> None:
        self._gpu, self._options, self._report = gpu, options, report
        self._due: list[Callable[[], object]] = []
        self._queued: list[Callable[[], object]] = []
        self._wait: Callable[[], None] | None = None
        self._n_pairs = 0

    def room(self, target: Any) -> DeviceArray:
        """Where a kernel is to write what belongs in ``target``."""
        return target if self._gpu.holds(target) else self._gpu.xp.empty(target.shape, target.dtype)

    def send(self, block: DeviceArray, target: Any) -> None:
        if not self._gpu.holds(target):
            self.hand_over(block, partial(_copy, self._options.n_jobs, target))
        elif block is not target:
            target[...] = block

    def hand_over(self, block: DeviceArray, take: Callable[[np.ndarray], object]) -> None:
        """Call ``take`` with a host copy of ``block``, once that has arrived."""
        wait = self._gpu.download(block)
        self._queued.append(lambda: take(wait()))

    def end_block(self, n_pairs: int) -> None:
        """Say that a block is queued, and finish the one before it."""
        wait = self._gpu.mark()
        self.flush()
        self._due, self._queued, self._wait, self._n_pairs = self._queued, [], wait, n_pairs

    def flush(self, waits: bool = True) -> None:
        if self._wait is not None and (waits or self._options.progress):
            self._wait()
        for finish in self._due:
            finish()
        self._report(self._n_pairs)


@contextmanager
def queued_results(gpu: Gpu, options: Options, n_pairs: int) -> Iterator[ResultQueue]:
    """A result on the GPU may still be in the making after this, in stream order."""
    with progress_bar(options.progress, n_pairs) as report:
        queue = ResultQueue(gpu, options, report)
        yield queue
        queue.flush(waits=False)


def queued_blocks(
    route: Route,
    limits: GpuLimits,
    pairs_of: Callable[[Items, GpuLimits], Pairs],
    rows: slice,
    upper: bool,
) -> Iterator[tuple[Block, Pairs, ResultQueue]]:
    """Each block of these rows, with its source and the queue that takes its result."""
    problem, pairs = route.problem, None
    batch, m = problem.batch, problem.n_columns
    n_pairs = math.prod(batch) * length(rows) * m // (2 if upper else 1)
    with queued_results(route.gpu, problem.options, n_pairs) as queue:
        for items, strip, columns in cut_for_gpu(limits, batch, rows, m, upper):
            if pairs is None or pairs.items != items:
                pairs = pairs_of(items, limits)
            block = Block(items, strip, columns)
            yield block, pairs, queue
            share = 2 if upper and strip == columns else 1
            queue.end_block(block.n_items * length(strip) * length(columns) // share)
