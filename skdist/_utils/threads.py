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
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from threadpoolctl import LibController

Task = TypeVar("Task")
Job = Callable[[], None]
Team = Callable[[list[Job]], bool]
"""Another library's threads, as a function that runs jobs on them and says whether it did.

The first job runs on the calling thread, and is the only one that may raise.
"""

_MAX_THREADS = 1024
"""A larger ``n_jobs`` is lowered to this, so that a mistaken one cannot exhaust the system."""


class _Pool:
    """A pool that grows to the most threads that were ever needed at once.

    ThreadPoolExecutor takes longer to hand over a job, and starts a thread whenever it is given
    one before the last has woken.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all threads and jobs, as a child process must after a fork."""
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._lock = threading.Lock()
        self._n_threads = 0
        self._wanted: dict[object, int] = {}  # This has the number of jobs of each active run.

    def start(self, run: object, jobs: list[Job]) -> None:
        """Queue the jobs of a run, and start the threads that all active runs need together.

        A job may never run, since the process may be ending, or be out of threads.
        """
        with self._lock:
            self._wanted[run] = len(jobs)
            n_needed = min(sum(self._wanted.values()), _MAX_THREADS)
            with contextlib.suppress(RuntimeError):
                while self._n_threads < n_needed:
                    # Without the GIL, a thread would inherit this caller's np.errstate for good.
                    serve = partial(contextvars.Context().run, self._serve)
                    threading.Thread(target=serve, name="skdist", daemon=True).start()
                    self._n_threads += 1
            for job in jobs[: self._n_threads]:
                self._jobs.put(job)

    def end(self, run: object) -> None:
        """Note that a run needs its threads no more."""
        with self._lock:
            self._wanted.pop(run, None)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


_pool = _Pool()
_first_pid = os.getpid()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)

borrowed_team: ContextVar[Team | None] = ContextVar("team", default=None)
"""The threads that the current call should use in place of the pool."""


@lru_cache(maxsize=1)
def _count_cores(affinity: frozenset[int]) -> int:
    """Count the cores that this process may use.

    joblib reads several files for this, so the answer is kept until the affinity changes.
    """
    try:
        import joblib
    except RuntimeError:  # It cannot be imported once the interpreter has begun to shut down.
        return len(affinity) or os.cpu_count() or 1
    return joblib.cpu_count()


@lru_cache(maxsize=1)
def _native_pools(n_modules: int) -> list[LibController]:
    """Find the thread pools of the BLAS and OpenMP libraries that are loaded.

    That takes milliseconds, so the answer is kept until the number of imported modules changes.
    """
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().lib_controllers


def _thread_limits() -> list[int]:
    """Return the limits that the user has set in the environment, or through threadpoolctl."""
    limits = []
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        # OpenMP takes a list, with a number for each level of nesting.
        outermost = os.environ.get(name, "").partition(",")[0].strip()
        if outermost.isdecimal():
            limits.append(int(outermost))
    for pool in _native_pools(len(sys.modules)):
        # A BLAS that was built without threads reports 1, which is no limit set by the user.
        if getattr(pool, "threading_layer", None) not in ("disabled", "sequential"):
            limits.append(pool.num_threads)
    # 0 and None both stand for no limit.
    return [limit for limit in limits if limit]


def count_threads(n_jobs: int | None) -> int:
    """Return the number of threads that ``n_jobs`` stands for just now."""
    if n_jobs is not None and n_jobs > 0:
        return min(n_jobs, _MAX_THREADS)
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    n_cores = _count_cores(frozenset(affinity))
    if n_jobs is None:
        return min([n_cores, *_thread_limits()])
    # As in joblib, -1 means all cores, and -2 all but one.
    return max(n_cores + 1 + n_jobs, 1)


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

    def lead(self, helper_locks: list[threading.Lock]) -> None:
        """Drain the tasks on the calling thread, and wait for the helpers.

        The wait is here, where Ctrl-C gets through, because OpenMP's own barrier ignores signals.
        """
        try:
            self.drain()
            _wait_for(helper_locks)
        finally:
            self.progress.is_stopped = True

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
        helpers: list[Job] = [partial(run.assist, busy) for busy in locks]
        has_run_on_team = team is not None and team([partial(run.lead, locks), *helpers])
        if not has_run_on_team:
            _pool.start(run, helpers)
            run.lead(locks)
    finally:
        progress.is_stopped = True
        _pool.end(run)
        _wait_for(locks)
        del run.work, run.tasks  # A queued helper must not keep the caller's arrays alive.
    if run.errors:
        raise run.errors.pop(0)
