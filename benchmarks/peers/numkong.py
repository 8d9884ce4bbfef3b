"""NumKong's packed calls, which use one thread each and release the GIL."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import joblib
import numkong
import numpy as np

from benchmarks.data import Rows
from benchmarks.peers import Entries

# Each metric's packing function, distance function and result type.
METRICS = {
    "euclidean": (numkong.dots_pack, numkong.euclideans_packed, np.float64),
    "cosine": (numkong.dots_pack, numkong.angulars_packed, np.float64),
    "jaccard": (numkong.hammings_pack, numkong.jaccards_packed, np.float32),
}

THREADS = joblib.cpu_count()
POOL = ThreadPoolExecutor(THREADS)


def _split_over_threads(X: np.ndarray, Y: np.ndarray, metric: str) -> np.ndarray:
    pack, compute, dtype = METRICS[metric]
    packed = pack(Y)
    # NumPy asks for huge pages, which are quicker to fill than NumKong's own allocation.
    result = np.empty((len(X), len(Y)), dtype)
    out = numkong.from_dlpack(result)
    edges = sorted({len(X) * share // THREADS for share in range(THREADS + 1)})
    tasks = [
        POOL.submit(compute, X, packed, out=out, start_row=start, end_row=end)
        for start, end in pairwise(edges)
    ]
    for task in tasks:
        task.result()
    return result


def matrix(X: Rows, Y: Rows, metric: str, **params: Any) -> Entries:
    if metric in METRICS and isinstance(X, np.ndarray) and X.ndim == 2:
        yield "NumKong", lambda: _split_over_threads(X, Y, metric)
