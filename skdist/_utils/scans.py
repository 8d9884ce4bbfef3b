"""Look through a host array for something, and stop at the first find."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from skdist._utils.options import MIB
from skdist._utils.threads import count_threads, run_tasks
from skdist_kernels.cpu.row_loop import row_loop
from skdist_kernels.expression import X, largest

_BYTES_ALONE = MIB
"""So much is read before any other thread is woken, and then by each between two looks up."""
_BYTES_PER_THREAD = 4 * MIB
_MAX_ABS = largest(abs(X))


def is_found(
    look: Callable[[int, int], object], size: int, n_bytes: int, n_jobs: int | None
) -> bool:
    """Whether ``look(start, stop)`` is true of any part of ``size`` entries of ``n_bytes`` each."""
    step = _BYTES_ALONE // n_bytes
    if look(0, min(step, size)):
        return True
    if size <= step:
        return False
    finds: list[int] = []

    def work(start: int) -> Iterator[int]:
        if look(start, min(start + step, size)):
            finds.append(start)
        yield 0

    n_threads = size * n_bytes // _BYTES_PER_THREAD + 1
    starts = itertools.takewhile(lambda _: not finds, range(step, size, step))
    run_tasks(work, starts, min(count_threads(n_jobs), n_threads) if n_threads > 1 else 1)
    return bool(finds)


def all_finite(values: np.ndarray, n_jobs: int | None) -> bool:
    """For float32 or float64 values that lie side by side, in one pass."""
    loop = row_loop(_MAX_ABS, values.dtype)

    def look(start: int, stop: int) -> bool:
        # The expression has no parameters, so any array will do for their table.
        return not loop(values[start:stop], values).item() < math.inf

    return not is_found(look, len(values), values.itemsize, n_jobs)
