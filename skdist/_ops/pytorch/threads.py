"""PyTorch's own threads, which skdist borrows during training.

After each of PyTorch's operations, its OpenMP threads spin for milliseconds. Threads of our own
would have to share the cores with them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import torch

from skdist._ops.pytorch import compat
from skdist._utils.threads import Job

_ThreadBody = ctypes.CFUNCTYPE(None, ctypes.py_object)

# A team is not woken for fewer jobs than half its threads, as the idle ones would only spin.
_MAX_THREADS_PER_JOB = 2


class _ParallelRegion(NamedTuple):
    """The entry to a parallel region of OpenMP, and its exit.

    ``start(body, argument, n_threads)`` sets the other threads of the team to ``body(argument)``
    and returns at once. ``end()`` waits for them.
    """

    start: Callable[..., None]
    end: Callable[[], None]


@_ThreadBody
def _take_jobs(jobs: Iterator[Job]) -> None:
    for job in jobs:
        job()


@cache
def find_parallel_region() -> _ParallelRegion | None:
    """Look up the OpenMP runtime that PyTorch is linked to. Not every build has one."""
    try:
        library = ctypes.CDLL(compat.native_library_path())
        start = library.GOMP_parallel_start
        end = library.GOMP_parallel_end
    except (AttributeError, OSError):
        return None
    start.argtypes = (_ThreadBody, ctypes.py_object, ctypes.c_uint)
    start.restype = None
    end.argtypes = ()
    end.restype = None
    return _ParallelRegion(start=start, end=end)


def run_on_team(jobs: list[Job]) -> bool:
    """Run jobs on PyTorch's threads, or return False if their number does not suit its team.

    The first job always runs on the calling thread, since Python delivers Ctrl-C only to the main
    thread, and only while that runs Python code. The other jobs must not raise.
    """
    # The runtime would end the threads that a smaller team leaves out, so the whole team runs.
    team_size = torch.get_num_threads()
    if not len(jobs) <= team_size <= _MAX_THREADS_PER_JOB * len(jobs):
        return False
    region = find_parallel_region()
    if region is None:
        return False
    other_jobs = iter(jobs)
    own_job = next(other_jobs)
    try:
        # The start is inside the try, because Ctrl-C can be raised just as it returns.
        region.start(_take_jobs, other_jobs, team_size)
        own_job()
    finally:
        region.end()
    return True
