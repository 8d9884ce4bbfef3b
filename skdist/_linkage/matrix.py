"""Linkage on one condensed matrix, for the methods and the metrics that need every distance."""

from __future__ import annotations

import math

import numpy as np

from skdist._costs import costs
from skdist._linkage.loops.matrix_chain import ChainArrays, matrix_chain_loop
from skdist._linkage.merges import Merges
from skdist._utils.memory import allocate, check_fits
from skdist._utils.reporting import progress_bar

_ADVICE = (
    "These need no matrix for dense rows: method='single', method='ward', and method='average' "
    "under cosine, correlation or sqeuclidean. dtype=np.float32 halves the matrix of the others."
)


def count_rows(n_entries: int) -> int:
    """Return the number of rows of the largest condensed matrix with at most so many entries."""
    return (1 + math.isqrt(1 + 8 * n_entries)) // 2


def count_entries(n_rows: int) -> int:
    """Return the length of the condensed matrix of so many rows."""
    return n_rows * (n_rows - 1) // 2


def new_matrix(n_rows: int, dtype: np.dtype, n_copies: int = 1) -> np.ndarray:
    """Return an empty condensed matrix, or raise MemoryError unless ``n_copies`` of it fit."""
    n_entries = count_entries(n_rows)
    what = f"Linkage on the distances of {n_rows:,} rows"
    check_fits(n_copies * n_entries * dtype.itemsize, what, _ADVICE)
    return allocate((n_entries,), dtype, _ADVICE)


def merge_on_matrix(distances: np.ndarray, method: str, progress: bool) -> Merges:
    """Find the merges for a condensed matrix of finite distances, which is overwritten."""
    n_rows = count_rows(len(distances))
    rows = np.arange(n_rows, dtype=np.int64)
    merges = Merges.empty(n_rows)
    arrays = ChainArrays(
        distances=distances,
        row_offsets=rows * (2 * n_rows - rows - 3) // 2 - 1,
        live=rows,
        sizes=np.ones(n_rows),
        chain=np.empty(n_rows, np.int64),
        chain_length=np.zeros(1, np.int64),
        pairs=merges.pairs,
        heights=merges.heights,
    )
    advance = matrix_chain_loop(method, distances.dtype)
    n_live = n_rows
    with progress_bar(progress, n_rows - 1, "merge") as report:
        while n_live > 1:
            n_left = advance((n_live, costs().linkage.run_entries, *arrays))
            report(n_live - n_left)
            n_live = n_left
    return merges
