"""Blocks of a result go to their place, on the GPU or on the host, while the next block runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from skdist._backends.cuda.blocks import GpuLimits, cut_for_gpu
from skdist._backends.cuda.route import Pairs, Route
from skdist._costs import costs
from skdist._inputs.types import Array
from skdist._utils.chunking import Block, Items, length
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import Progress, count_threads, run_tasks
from skdist_kernels.cuda.gpu import DeviceArray, Event

STREAMED_COPIES = 4
"""The copies of a block for the host that can be on the GPU at once.

Two blocks are under way at a time, and each may also have a transpose.
"""


def _copy_on_threads(n_jobs: int | None, target: np.ndarray, values: np.ndarray) -> None:
    """Copy on several threads, because one is slower than the bus, above all into new pages."""
    table = costs().cuda
    n_threads = min(target.nbytes // table.min_copy_thread_bytes, table.max_copy_threads)
    n_threads = min(n_threads, count_threads(n_jobs)) if n_threads > 1 else 1

    # The copy is cut along the outermost of the axes that can be shared among the most threads.
    shareable_lengths = [min(size, table.max_copy_threads) for size in target.shape]
    axis = shareable_lengths.index(max(shareable_lengths))
    target_parts = np.array_split(target, n_threads, axis)
    value_parts = np.array_split(values, n_threads, axis)

    def copy_part(part: int, progress: Progress) -> None:
        np.copyto(target_parts[part], value_parts[part])

    run_tasks(copy_part, range(n_threads), n_threads)


@dataclass(frozen=True)
class _BlockInFlight:
    """A block whose kernels are queued, and what the host has yet to do for it."""

    end: Event
    deliveries: list[Callable[[], object]]
    n_pairs: int


class ResultQueue:
    """A double buffer for results: the host delivers one block while the GPU computes the next.

    A job that reads the host's memory or shows a progress bar stays only one block ahead of the
    GPU. That bounds its pinned memory, and Ctrl-C then leaves little work queued. Any other job is
    queued whole, as CuPy's and PyTorch's own operations are.
    """

    def __init__(self, route: Route, report: Callable[[int], object]) -> None:
        self._gpu = route.gpu
        self._options = route.problem.options
        self._is_paced = route.reads_host_rows or self._options.progress
        self._uploaded_at_last_wait = route.gpu.uploaded_bytes
        self._report = report
        self._deliveries: list[Callable[[], object]] = []
        self._previous: _BlockInFlight | None = None

    def room(self, target: Array) -> DeviceArray:
        """Return the array on the GPU to which a kernel is to write what belongs in ``target``."""
        if self._gpu.holds(target):
            return target
        return self._gpu.xp.empty(target.shape, target.dtype)

    def send(self, block: DeviceArray, target: Array) -> None:
        """Queue a copy of ``block`` to ``target``, which may be on the GPU or on the host."""
        if not self._gpu.holds(target):
            self.hand_over(block, partial(_copy_on_threads, self._options.n_jobs, target))
        elif block is not target:
            target[...] = block

    def hand_over(self, block: DeviceArray, take: Callable[[np.ndarray], object]) -> None:
        """Call ``take`` with a host copy of ``block``, once that has arrived."""
        wait_for_copy = self._gpu.download(block)
        self._deliveries.append(lambda: take(wait_for_copy()))

    def end_block(self, n_pairs: int) -> None:
        """Say that all the work for a block is queued, and finish the block before it."""
        end = self._gpu.record_event()
        staged_bytes = self._gpu.uploaded_bytes - self._uploaded_at_last_wait
        waits = self._is_paced or staged_bytes > costs().cuda.max_unpaced_upload_bytes
        if self._previous is not None and not waits:
            self._gpu.note_backlog(end)
        self._finish_previous(waits)
        self._previous = _BlockInFlight(end=end, deliveries=self._deliveries, n_pairs=n_pairs)
        self._deliveries = []

    def close(self) -> None:
        """Deliver the last block. Only a copy to the host or a progress bar waits for it."""
        self._finish_previous(waits=self._options.progress)

    def _finish_previous(self, waits: bool) -> None:
        if self._previous is None:
            return
        if waits:
            self._previous.end.synchronize()
            self._uploaded_at_last_wait = self._gpu.uploaded_bytes
        for deliver in self._previous.deliveries:
            deliver()
        self._report(self._previous.n_pairs)


@contextmanager
def queued_results(route: Route, n_pairs: int) -> Iterator[ResultQueue]:
    """Give a queue for the results of ``n_pairs`` pairs, under a progress bar if one is wanted.

    After the context, results on the host are complete. Those on the GPU are so in stream order.
    """
    with progress_bar(route.problem.options.progress, n_pairs) as report:
        queue = ResultQueue(route, report)
        yield queue
        queue.close()


def queued_blocks(
    route: Route,
    limits: GpuLimits,
    pairs_of: Callable[[Items, GpuLimits], Pairs],
    rows: slice,
    upper: bool,
) -> Iterator[tuple[Block, Pairs, ResultQueue]]:
    """Yield each block of some rows of the matrix, with its pairs and the queue for its result.

    ``pairs_of`` is :meth:`Route.direct` or :meth:`Route.fastest`. With ``upper``, the blocks cover
    only the upper triangle.
    """
    problem = route.problem
    total_pairs = math.prod(problem.batch) * length(rows) * problem.n_columns
    if upper:
        total_pairs //= 2

    pairs = None
    with queued_results(route, total_pairs) as queue:
        for block in cut_for_gpu(limits, problem.batch, rows, problem.n_columns, upper):
            if pairs is None or pairs.items != block.items:
                pairs = pairs_of(block.items, limits)
            yield block, pairs, queue

            n_pairs = block.n_items * length(block.rows) * length(block.columns)
            if upper and block.rows == block.columns:
                n_pairs //= 2
            queue.end_block(n_pairs)
