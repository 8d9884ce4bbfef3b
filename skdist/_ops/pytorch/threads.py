"""PyTorch's own threads, which skdist borrows during training.

After each of PyTorch's operations, its OpenMP threads spin for milliseconds. Threads of our own
would have to share the cores with them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_Callback = ctypes.CFUNCTYPE(None, ctypes.py_object)


@_Callback
def _take_a_job(jobs: Any) -> None:
    for job in jobs:
        job()


@cache
def _parallel() -> Any:
    """The entry to a parallel region in the OpenMP runtime that PyTorch is linked to, if any."""
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    function.argtypes = _Callback, ctypes.py_object, ctypes.c_uint, ctypes.c_uint
    function.restype = None
    return function


def run_on_team(jobs: list[Callable[[], None]]) -> bool:
    """Run jobs that never raise, or return False if PyTorch's team does not suit their number."""
    # The runtime would end the threads that a smaller team leaves out, so the whole team runs.
    size = torch.get_num_threads()
    if not (len(jobs) <= size <= 2 * len(jobs) and _parallel()):
        return False
    _parallel()(_take_a_job, iter(jobs), size, 0)
    return True
