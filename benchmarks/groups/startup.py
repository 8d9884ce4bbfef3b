"""Whole new processes, imports included, beside the same script on a peer.

A cold process starts from an empty compile cache, and a warm one from a full one.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

from benchmarks import real
from benchmarks.row import Result, Row
from benchmarks.timing import Effort, Stopwatch, race

SMALL_CDIST = """
import numpy as np
from {package} import cdist
X = np.arange(40.0).reshape(-1, 8) % 11
cdist(X, X + 0.5)
"""

_SMALL_ROWS = """
import numpy as np
X = np.arange(800.0).reshape(-1, 8) % 11
"""
OUR_KNEIGHBORS = (
    _SMALL_ROWS
    + """
import skdist
skdist.kneighbors(X + 0.5, X, 5)
"""
)
THEIR_KNEIGHBORS = (
    _SMALL_ROWS
    + """
from sklearn.neighbors import NearestNeighbors
NearestNeighbors(n_neighbors=5).fit(X).kneighbors(X + 0.5)
"""
)

FIT_AND_QUERY = """
import numpy as np
from {package} import NearestNeighbors
rows = np.load({path!r}, mmap_mode="r")
NearestNeighbors(metric="cosine").fit(np.array(rows[1:12_001])).kneighbors(np.array(rows[:1]))
"""


class Scripts(NamedTuple):
    """One job as skdist's script and as a peer's, with the ratios to aim for."""

    name: str
    ours: str
    peer: str
    theirs: str
    cold_target: float
    warm_target: float


_SENTENCES = str(real.CACHE / "sentences.npy")
JOBS = [
    Scripts(
        name="a small cdist",
        ours=SMALL_CDIST.format(package="skdist"),
        peer="SciPy",
        theirs=SMALL_CDIST.format(package="scipy.spatial.distance"),
        cold_target=0.4,
        warm_target=0.8,
    ),
    Scripts("a small kneighbors", OUR_KNEIGHBORS, "scikit-learn", THEIR_KNEIGHBORS, 1.1, 2.5),
    Scripts(
        name="fit and one query, cosine, 12000 sentences",
        ours=FIT_AND_QUERY.format(package="skdist", path=_SENTENCES),
        peer="scikit-learn",
        theirs=FIT_AND_QUERY.format(package="sklearn.neighbors", path=_SENTENCES),
        cold_target=0.45,
        warm_target=0.75,
    ),
]


def stopwatch(source: str, folder: str, cold: bool = False) -> Stopwatch:
    """Time a script, starting from a filled compile cache, or from an empty one in every run."""
    own_folder = mkdtemp(dir=folder)
    script = Path(own_folder, "script.py")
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


def measure(job: Scripts, is_cold: bool, effort: Effort) -> Result:
    if _SENTENCES in job.ours:
        real.sentences()
    with TemporaryDirectory() as folder:
        ours = stopwatch(job.ours, folder, is_cold)
        theirs = stopwatch(job.theirs, folder)
        race([ours, theirs], effort)
    target = job.cold_target if is_cold else job.warm_target
    return Result(ours.best, {job.peer: theirs.best}, target)


ROWS = [
    Row(f"{'cold' if is_cold else 'warm'}: {job.name}", partial(measure, job, is_cold))
    for job in JOBS
    for is_cold in (True, False)
]
