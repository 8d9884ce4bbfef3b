"""One lazy pool of threads. numba's own is not safe from two threads at once, or after fork."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, lru_cache
from typing import Any, TypeVar

Task = TypeVar("Task")
_MOST_THREADS = 1024


@cache
def _pool() -> ThreadPoolExecutor:
    # It starts a thread only when none is idle.
    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="skdist")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


@lru_cache(maxsize=1)
def _count_cores(affinity: frozenset[int]) -> int:
    """joblib reads several files for this, so ask again only when the affinity changes."""
    import joblib

    return joblib.cpu_count()


@lru_cache(maxsize=1)
def _native_pools(n_modules: int) -> list[Any]:
    """Finding them takes milliseconds, so look again only after an import."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().lib_controllers


def count_threads(n_jobs: int | None) -> int:
    """The number of threads that ``n_jobs`` stands for just now."""
    if n_jobs is not None and n_jobs > 0:
        return min(n_jobs, _MOST_THREADS)
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    cores = _count_cores(frozenset(affinity))
    if n_jobs is not None:
        return max(cores + 1 + n_jobs, 1)
    settings = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
    outermost = (setting.partition(",")[0].strip() for setting in settings)
    limits = [int(setting) for setting in outermost if setting.isdecimal()]
    # A BLAS that was built without threads says 1, which is nobody's wish.
    limits += [
        pool.num_threads
        for pool in _native_pools(len(sys.modules))
        if getattr(pool, "threading_layer", None) not in ("disabled", "sequential")
    ]
    return min([cores, *filter(None, limits)])


def run_tasks(
    work: Callable[[Task], Iterable[int]],
    tasks: Iterable[Task],
    n_threads: int,
    report: Callable[[int], object] | None = None,
) -> None:
    """Run ``work`` on every task, on this thread and ``n_threads - 1`` others.

    ``work`` yields the amount that it has done every few milliseconds. There it is stopped if
    another thread has failed or was interrupted. No thread is still at work when this returns.
    """
    if n_threads == 1:
        for amount in itertools.chain.from_iterable(map(work, tasks)):
            if report is not None:
                report(amount)
        return
    queue, lock, stop = iter(tasks), threading.Lock(), threading.Event()

    def drain() -> None:
        try:
            while not stop.is_set():
                with lock:
                    task = next(queue, None)
                if task is None:
                    return
                for amount in work(task):
                    if report is not None:
                        with lock:
                            report(amount)
                    if stop.is_set():
                        return
        except BaseException:
            stop.set()
            raise

    helpers = []
    try:
        for _ in range(n_threads - 1):
            try:
                helpers.append(_pool().submit(drain))
            except RuntimeError:  # The interpreter is shutting down, or is out of threads.
                break
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    except BaseException:
        stop.set()
        wait(helpers)
        raise
