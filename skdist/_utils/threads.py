"""One lazy pool of threads. numba's own is not safe from two threads at once, or after fork."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

Task = TypeVar("Task")
_MAX_THREADS = 1024


class _Pool:
    """A pool that grows to the most threads that were ever needed at once.

    ThreadPoolExecutor takes longer to hand over a job, and starts a thread whenever it is given
    one before the last has woken.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock, self._n_threads = threading.Lock(), 0
        self._wanted: dict[object, int] = {}

    def start(self, run: object, jobs: list[Callable[[], None]]) -> None:
        """Queue jobs that may never run: the process may be ending, or be out of threads."""
        with self._lock:
            self._wanted[run] = len(jobs)
            with contextlib.suppress(RuntimeError):
                while self._n_threads < min(sum(self._wanted.values()), _MAX_THREADS):
                    # Without the GIL, a thread would inherit this caller's np.errstate for good.
                    serve = partial(contextvars.Context().run, self._serve)
                    threading.Thread(target=serve, name="skdist", daemon=True).start()
                    self._n_threads += 1
            for job in jobs[: self._n_threads]:
                self._jobs.put(job)

    def end(self, run: object) -> None:
        with self._lock:
            self._wanted.pop(run, None)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


_pool, _first_pid = _Pool(), os.getpid()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)

borrowed_team: ContextVar[Callable[[list[Any]], bool] | None] = ContextVar("team", default=None)
"""Another library's threads, as a function that runs jobs on them and says whether it did."""


@lru_cache(maxsize=1)
def _count_cores(affinity: frozenset[int]) -> int:
    """joblib reads several files for this, so ask again only when the affinity changes."""
    try:
        import joblib
    except RuntimeError:  # It cannot be imported once the interpreter has begun to shut down.
        return len(affinity) or os.cpu_count() or 1
    return joblib.cpu_count()


@lru_cache(maxsize=1)
def _native_pools(n_modules: int) -> list[Any]:
    """Finding them takes milliseconds, so look again only after an import."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().lib_controllers


def count_threads(n_jobs: int | None) -> int:
    """The number of threads that ``n_jobs`` stands for just now."""
    if n_jobs is not None and n_jobs > 0:
        return min(n_jobs, _MAX_THREADS)
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    cores = _count_cores(frozenset(affinity))
    if n_jobs is not None:
        return max(cores + 1 + n_jobs, 1)
    settings = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
    outermost = (setting.partition(",")[0].strip() for setting in settings)
    limits = [int(setting) for setting in outermost if setting.isdecimal()]
    # A BLAS that was built without threads reports 1, which is no limit set by the user.
    limits += [
        pool.num_threads
        for pool in _native_pools(len(sys.modules))
        if getattr(pool, "threading_layer", None) not in ("disabled", "sequential")
    ]
    return min([cores, *filter(None, limits)])


class _Stopped(BaseException):
    """Unwinds a task after another thread of its run has failed or was interrupted."""


class Progress:
    """What a task calls every few milliseconds, to report its work and to let itself be stopped."""

    def __init__(self, report: Callable[[int], object] | None = None) -> None:
        self._report = report
        self._lock = threading.Lock()
        self.is_stopped = False

    def step(self, amount: int = 0) -> None:
        """Report an amount of finished work, and raise if the run has been stopped."""
        if amount and self._report is not None:
            with self._lock:
                self._report(amount)
        if self.is_stopped:
            raise _Stopped


NO_PROGRESS = Progress()
"""For work that runs outside ``run_tasks``. It reports nothing and is never stopped."""


class _Run(Generic[Task]):
    """Tasks that several threads take in turn."""

    def __init__(
        self, work: Callable[[Task, Progress], object], tasks: Iterable[Task], progress: Progress
    ) -> None:
        self.work = work
        self.tasks = iter(tasks)
        self.progress = progress
        self.errors: list[BaseException] = []
        self._lock = threading.Lock()

    def drain(self) -> None:
        """Work on one task after another, until none is left or the run is stopped."""
        with contextlib.suppress(_Stopped):
            while not self.progress.is_stopped:
                with self._lock:
                    task = next(self.tasks, None)
                if task is None:
                    return
                self.work(task, self.progress)

    def assist(self, busy: threading.Lock) -> None:
        """Drain the tasks on a helper thread, which holds ``busy`` for as long as it works."""
        with busy:
            try:
                self.drain()
            except BaseException as error:
                self.progress.is_stopped = True
                self.errors.append(error)


def _wait_for(locks: list[threading.Lock]) -> None:
    for busy in locks:
        with busy:
            pass


def run_tasks(
    work: Callable[[Task, Progress], object],
    tasks: Iterable[Task],
    n_threads: int,
    report: Callable[[int], object] | None = None,
) -> None:
    """Call ``work(task, progress)`` for every task, on this thread and ``n_threads - 1`` others.

    A long task calls ``progress.step`` every few milliseconds. That passes the amount on to
    ``report``, and stops the task if another thread has failed or was interrupted. No thread is
    still at work when this function returns.
    """
    progress = Progress(report)
    if n_threads == 1:
        for task in tasks:
            work(task, progress)
        return
    # A helper that has yet to wake holds no lock, so it is not waited for, and finds no task.
    run = _Run(work, tasks, progress)
    locks = [threading.Lock() for _ in range(n_threads - 1)]
    try:
        # OpenMP's threads do not survive a fork.
        team = borrowed_team.get() if os.getpid() == _first_pid else None
        if not (team and team([partial(run.assist, threading.Lock()) for _ in range(n_threads)])):
            _pool.start(run, [partial(run.assist, busy) for busy in locks])
        run.drain()
        _wait_for(locks)
    finally:
        progress.is_stopped = True
        _pool.end(run)
        _wait_for(locks)
        del run.work, run.tasks  # A queued helper must not keep the caller's arrays alive.
    if run.errors:
        raise run.errors.pop(0)


def run_yielding_tasks(  # TRANSITIONAL: call run_tasks.
    work: Callable[[Task], Iterable[int]],
    tasks: Iterable[Task],
    n_threads: int,
    report: Callable[[int], object] | None = None,
) -> None:
    def stepped(task: Task, progress: Progress) -> None:
        for amount in work(task):
            progress.step(amount)

    run_tasks(stepped, tasks, n_threads, report)
