"""Scratch memory of a neighbour search (Linux only)."""

import skdist
from benchmarks.data import Data
from benchmarks.scratch import Job, peak_scratch


def _data(n: int) -> Data:
    return Data("float32", n, 0, 64)


def _search(n: int) -> Job:
    X, _ = _data(n).operands()
    return lambda count, **options: skdist.kneighbors(X[:count], n_neighbors=10, **options)


# The smaller search shows how much scratch grows with ten times the rows.
ROWS = [peak_scratch(f"10 nearest {_data(n)}", _search, n) for n in (20_000, 200_000)]
