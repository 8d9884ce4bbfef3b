"""The time of a new process that imports skdist and makes one small call."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks.row import Result, Row
from benchmarks.timing import Effort, Stopwatch, race

WARM_FACTOR = 1.5
COLD_SECONDS = 4

FIRST_CALL = """
import numpy as np
import skdist
X = np.arange({rows} * 8.0).reshape(-1, 8) % 11
skdist.cdist(X, X + 0.5)
"""

TRIVIAL_NUMBA_CALL = """
import numba
@numba.njit(cache=True)
def increment(x):
    return x + 1
increment(1)
"""


def stopwatch(source: str, folder: str, cold: bool = False) -> Stopwatch:
    """Time a script, starting from a filled compile cache, or from an empty one in every run."""
    own_folder = mkdtemp(dir=folder)
    script = Path(own_folder, "script.py")  # numba caches only functions that are in a file.
    script.write_text(source)

    def run() -> None:
        cache = mkdtemp(dir=folder) if cold else own_folder
        # An installed package has bytecode, so a checkout must be allowed to write its own.
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
        subprocess.run([sys.executable, script], env=environment, check=True)

    if not cold:
        run()
    watch = Stopwatch(run)
    watch.probe()
    return watch


def warm_start(source: str, effort: Effort) -> Result:
    with TemporaryDirectory() as folder:
        ours, numba = stopwatch(source, folder), stopwatch(TRIVIAL_NUMBA_CALL, folder)
        race([ours, numba], effort)
    return Result(ours.best, {f"{WARM_FACTOR} x numba alone": WARM_FACTOR * numba.best})


def cold_start(source: str, effort: Effort) -> Result:
    with TemporaryDirectory() as folder:
        cold, warm = stopwatch(source, folder, cold=True), stopwatch(source, folder)
        race([cold, warm], effort)
    return Result(cold.best, {f"warm + {COLD_SECONDS} s": warm.best + COLD_SECONDS})


# Two sizes, as a tiny call and a tiled one load different kernels.
ROWS = [
    Row(f"{cache} cache, cdist float64 {n}x{n}x8", partial(start, FIRST_CALL.format(rows=n)))
    for cache, start in [("warm", warm_start), ("cold", cold_start)]
    for n in (5, 300)
]
