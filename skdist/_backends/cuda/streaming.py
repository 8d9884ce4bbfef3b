"""Get blocks of a result to their place, on the GPU or on the host, while the next one runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from skdist._core.results import check_out, check_out_layout, overlap_error
from skdist._utils.memory import MATRIX_ADVICE, allocate
from skdist._utils.options import MIB, Options
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import count_threads, run_tasks
from skdist_kernels.cuda.gpu import DeviceArray, Gpu

_COPIERS, _COPIER_BYTES = 16, 2 * MIB
STREAMED_COPIES = 4
"""A block for the host takes two buffers in turn, each perhaps with a transpose."""


def allocate_on(
    result_gpu: Gpu | None, shape: tuple[int, ...], dtype: Any, advice: str = MATRIX_ADVICE
) -> Any:
    """Room for a result on a GPU, or on the host if ``result_gpu`` is None."""
    if result_gpu is None:
        return allocate(shape, dtype, advice)
    try:
        with result_gpu.selected():
            return result_gpu.xp.empty(shape, dtype)
    except result_gpu.out_of_memory:
        size = np.prod(shape, dtype=float) * np.dtype(dtype).itemsize / 2**30
        raise MemoryError(
            f"A result of shape {shape} needs {size:,.1f} GiB, more than the GPU has free. Pass "
            f"host arrays with device='cuda', so that it streams to the host. {advice}"
        ) from None


def result_on(
    result_gpu: Gpu | None, out: Any, shape: tuple[int, ...], dtype: np.dtype, inputs: list[Any]
) -> Any:
    """``out`` if it is fit for the result, or a new array if it is None."""
    if out is None:
        return allocate_on(result_gpu, shape, dtype)
    if result_gpu is None:
        return check_out(out, shape, inputs)
    if not result_gpu.holds(out):
        raise TypeError(f"out must be an array on the inputs' GPU, got {type(out).__name__}.")
    check_out_layout(out, shape)
    if any(result_gpu.holds(each) and result_gpu.xp.may_share_memory(out, each) for each in inputs):
        raise overlap_error()
    return out


def _copy(n_jobs: int | None, target: np.ndarray, values: np.ndarray) -> None:
    """One thread would take several times as long as the bus, above all into new pages."""
    axis = max(range(target.ndim), key=lambda at: min(target.shape[at], _COPIERS))
    n_threads = min(target.nbytes // _COPIER_BYTES, _COPIERS)
    n_threads = min(n_threads, count_threads(n_jobs)) if n_threads > 1 else 1

    def copy(pair: tuple[np.ndarray, np.ndarray]) -> tuple[()]:
        np.copyto(*pair)
        return ()

    pieces = (np.array_split(each, n_threads, axis) for each in (target, values))
    run_tasks(copy, zip(*pieces), n_threads)


class ResultQueue:
    """Keeps the host one block ahead of the GPU, and no more, or Ctrl-C would leave it busy."""

    def __init__(
        self, gpu: Gpu, n_jobs: int | None, report: Callable[[int], object] | None
    ) -> None:
        self._gpu, self._n_jobs, self._report = gpu, n_jobs, report
        self._due: list[Callable[[], object]] = []
        self._queued: list[Callable[[], object]] = []
        self._wait: Callable[[], None] | None = None
        self._n_pairs = 0

    def room(self, target: Any) -> DeviceArray:
        """Where a kernel is to write what belongs in ``target``."""
        return target if self._gpu.holds(target) else self._gpu.xp.empty(target.shape, target.dtype)

    def send(self, block: DeviceArray, target: Any) -> None:
        if not self._gpu.holds(target):
            self.hand_over(block, partial(_copy, self._n_jobs, target))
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
        if self._wait is not None and (waits or self._report):
            self._wait()
        for finish in self._due:
            finish()
        if self._report is not None:
            self._report(self._n_pairs)


@contextmanager
def queued_results(gpu: Gpu, options: Options, n_pairs: int) -> Iterator[ResultQueue]:
    """A result on the GPU may still be in the making after this, in stream order."""
    with progress_bar(options.progress, n_pairs) as report:
        queue = ResultQueue(gpu, options.n_jobs, report)
        yield queue
        queue.flush(waits=False)
