"""Scratch memory of a neighbour search, from the peak resident size of a process (Linux only)."""

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import skdist
from benchmarks.data import Data
from benchmarks.row import Result, Row
from benchmarks.timing import Effort

WORKING_MEMORY = 64
BOUND = 1.1 * WORKING_MEMORY + 16


def peak_mebibytes() -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 2**10


def scratch_mebibytes(data: Data) -> float:
    """How far a search raises the peak, beyond its input, its result and the compiled code."""
    X, _ = data.operands()
    skdist.kneighbors(X[:3000], n_neighbors=10, working_memory=WORKING_MEMORY)
    # Lower the recorded peak to the present size, or drawing the data would hide the search.
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_mebibytes()
    result = skdist.kneighbors(X, n_neighbors=10, working_memory=WORKING_MEMORY)
    return peak_mebibytes() - before - sum(array.nbytes for array in result) / 2**20


def search(data: Data) -> Row:
    def measure(_: Effort) -> Result:
        # A new process has no freed memory from earlier rows to reuse unseen.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            scratch = process.submit(scratch_mebibytes, data).result()
        return Result(scratch, {"the bound": BOUND}, unit="MiB")

    return Row(f"10 nearest {data} working_memory={WORKING_MEMORY}", measure)


# The smaller search shows how much scratch grows with ten times the rows.
ROWS = [search(Data("float32", n, 0, 64)) for n in (20_000, 200_000)]
