"""Products, factors and inverses of matrices, with bits that do not depend on BLAS's threads.

From about 100 rows LAPACK splits its sums by the number of threads, so a Dask or joblib worker,
which has one, would get other distances than its caller. Here BLAS gets only products that
are too small to be worth a second thread.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from skdist._utils.chunking import gen_slices
from skdist_kernels.cpu.dense.tile_loop import tile_loop
from skdist_kernels.cpu.sinks.base import StoreArguments
from skdist_kernels.expression import X, Y, total
from skdist_kernels.formula import Formula

_PANEL = 64

INNER_PRODUCT = Formula(total(X * Y), any_order=True)


def inner_products(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``rows @ matrix.T`` for contiguous float64 rows on the host, with no help from BLAS."""
    out = np.empty((*rows.shape[:-1], len(matrix)))
    no_parameters = np.empty((1, 0))
    loop = tile_loop(INNER_PRODUCT, out.dtype)
    loop(rows, matrix[None], no_parameters, StoreArguments(0, 0, out))
    return out


def _add_product(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Add ``a.T @ b`` to the tiles of ``out`` that are not below the diagonal."""
    tiles = itertools.product(gen_slices(0, a.shape[1], _PANEL), gen_slices(0, b.shape[1], _PANEL))
    for rows, columns in tiles:
        if columns.start >= rows.start:
            out[rows, columns] += a[:, rows].T @ b[:, columns]


def _eliminate(work: np.ndarray) -> None:
    """Turn [A | B] into [U | U⁻ᵀB], where A = UᵀU. Below the diagonal it leaves scraps."""
    n = len(work)
    for panel in gen_slices(0, n, _PANEL):
        rows = work[panel, panel.start :]
        for i, row in enumerate(rows):
            row[i:] -= np.einsum("k,kj->j", rows[:i, i], rows[:i, i:])
            if not row[i] > 0:
                raise np.linalg.LinAlgError("The matrix is not positive definite.")
            row[i:] /= math.sqrt(row[i])
        done = work[panel, panel.stop :]
        _add_product(work[panel.stop :, panel.stop :], -done[:, : n - panel.stop], done)


def upper_factor(matrix: np.ndarray) -> np.ndarray:
    """The upper triangular U for which ``U.T @ U`` is the symmetric ``matrix``."""
    work = np.array(matrix, order="C")
    _eliminate(work)
    return np.triu(work)


def pivoted_factor(matrix: np.ndarray) -> np.ndarray:
    """A square F for which ``F.T @ F`` is ``matrix``, which may be only semi-definite."""
    factor, remaining = np.zeros_like(matrix), matrix.diagonal().copy()
    noise = len(matrix) * np.finfo(matrix.dtype).eps * abs(remaining)
    for i, row in enumerate(factor):
        remaining[remaining <= noise] = 0
        pivot = remaining.argmax()
        if not (root := math.sqrt(remaining[pivot])):
            break
        residual = matrix[pivot] - np.einsum("k,kj->j", factor[:i, pivot], factor[:i])
        # Only rounding can make an entry exceed the pivot, and it must not be magnified.
        row[:] = residual.clip(-remaining[pivot], remaining[pivot]) / root
        remaining -= row * row
    return factor


def inverse(matrix: np.ndarray) -> np.ndarray:
    n = len(matrix)
    work, result = np.hstack([matrix, np.eye(n)]), np.zeros((n, n))
    _eliminate(work)
    for panel in gen_slices(0, n, _PANEL):
        rows = work[panel, n : n + panel.stop]
        _add_product(result, rows, rows)
    return np.triu(result) + np.triu(result, 1).T
