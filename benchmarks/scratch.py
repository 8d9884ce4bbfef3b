"""Scratch memory, from the peak resident size of a process (Linux only)."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.row import Result, Row
from benchmarks.timing import Effort

WORKING_MEMORY = 64
BOUND = 1.1 * WORKING_MEMORY + 16
_WARM_UP_ROWS = 3000

Job = Callable[..., Sequence[Any]]
"""It takes a number of rows and ``working_memory``, and gives the arrays of its result."""


def peak_mebibytes() -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 2**10


def _scratch_mebibytes(make_job: Callable[[int], Job], n: int) -> float:
    """How far a job raises the peak, beyond its input, its result and the compiled code."""
    job = make_job(n)
    job(_WARM_UP_ROWS, working_memory=WORKING_MEMORY)
    # Lower the recorded peak to the present size, or drawing the data would hide the job.
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_mebibytes()
    result = job(n, working_memory=WORKING_MEMORY)
    return peak_mebibytes() - before - sum(array.nbytes for array in result) / 2**20


def peak_scratch(name: str, make_job: Callable[[int], Job], n: int, extra_bytes: int = 0) -> Row:
    """``make_job`` loads ``n`` rows, and must pickle. ``extra_bytes`` are added to the bound."""

    def measure(_: Effort) -> Result:
        # A new process has no freed memory from earlier rows to reuse unseen.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            scratch = process.submit(_scratch_mebibytes, make_job, n).result()
        return Result(scratch, {"the bound": BOUND + extra_bytes / 2**20}, unit="MiB")

    return Row(f"{name} working_memory={WORKING_MEMORY}", measure)
