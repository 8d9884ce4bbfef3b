"""Products, factors and inverses of matrices, with bits that do not depend on BLAS's threads.

From about 100 rows LAPACK splits its sums by the number of threads, so a Dask or joblib worker,
which has one, would get other distances than its caller. Here BLAS gets only products that
are too small to be worth a second thread, and ``np.einsum``, which uses no BLAS, does the rest.
"""

from __future__ import annotations

import math

import numpy as np

from skdist._utils.chunking import gen_slices
from skdist_kernels.cpu.dense.tile_loop import tile_loop
from skdist_kernels.cpu.sinks.base import StoreArguments
from skdist_kernels.expression import X, Y, total
from skdist_kernels.formula import Formula

_PANEL = 64
"""The side of the matrices that BLAS multiplies, which it does on one thread."""

INNER_PRODUCT = Formula(total(X * Y), any_order=True)


def inner_products(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return ``rows @ matrix.T`` for contiguous float64 host arrays, with no help from BLAS."""
    out = np.empty((*rows.shape[:-1], len(matrix)))
    no_parameters = np.empty((1, 0))
    loop = tile_loop(INNER_PRODUCT, out.dtype)
    loop(rows, matrix[None], no_parameters, StoreArguments(0, 0, out))
    return out


def _combination(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``weights @ rows``, with no help from BLAS."""
    return np.einsum("k,kj->j", weights, rows)


def _add_product(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Add ``a.T @ b`` to the tiles of ``out`` that are not below the diagonal."""
    for rows in gen_slices(0, a.shape[1], _PANEL):
        for columns in gen_slices(rows.start, b.shape[1], _PANEL):
            out[rows, columns] += a[:, rows].T @ b[:, columns]


def _eliminate(work: np.ndarray) -> None:
    """Turn [A | B] into [U | U⁻ᵀB] in place, where A = UᵀU, by blocked Cholesky elimination.

    The entries below the diagonal are left with no meaning.
    """
    n = len(work)
    for panel in gen_slices(0, n, _PANEL):
        # Factor the panel's own rows, one at a time.
        rows = work[panel, panel.start :]
        for i, row in enumerate(rows):
            row[i:] -= _combination(rows[:i, i], rows[:i, i:])
            if not row[i] > 0:
                raise np.linalg.LinAlgError("The matrix is not positive definite.")
            row[i:] /= math.sqrt(row[i])

        # Subtract their share from all later rows.
        factored = work[panel, panel.stop :]
        remainder = work[panel.stop :, panel.stop :]
        _add_product(remainder, -factored[:, : len(remainder)], factored)


def upper_factor(matrix: np.ndarray) -> np.ndarray:
    """Return the upper triangular U for which ``U.T @ U`` is the positive definite ``matrix``."""
    work = np.array(matrix, order="C")
    _eliminate(work)
    return np.triu(work)


def pivoted_factor(matrix: np.ndarray) -> np.ndarray:
    """Return a square F for which ``F.T @ F`` is ``matrix``, which may be only semi-definite.

    This is Cholesky's method with diagonal pivoting. The rows past the rank are 0.
    """
    factor = np.zeros_like(matrix)
    diagonal = matrix.diagonal().copy()  # It holds what the rows so far leave unexplained.
    # Each of up to n subtractions rounds an entry of the diagonal by eps of its first size.
    noise = len(matrix) * np.finfo(matrix.dtype).eps * abs(diagonal)
    for i, row in enumerate(factor):
        diagonal[diagonal <= noise] = 0
        pivot = diagonal.argmax()
        largest = diagonal[pivot]
        if largest == 0:
            break
        residual = matrix[pivot] - _combination(factor[:i, pivot], factor[:i])
        # Only rounding can make an entry exceed the pivot, and it must not be magnified.
        row[:] = residual.clip(-largest, largest) / math.sqrt(largest)
        diagonal -= row * row
    return factor


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Return the inverse of a positive definite matrix, which is symmetric to the bit."""
    n = len(matrix)
    work = np.hstack([matrix, np.eye(n)])
    _eliminate(work)
    # The right half is now the lower triangular L = U⁻ᵀ, and the inverse is LᵀL.
    result = np.zeros((n, n))
    for panel in gen_slices(0, n, _PANEL):
        rows = work[panel, n : n + panel.stop]
        _add_product(result, rows, rows)
    return np.triu(result) + np.triu(result, 1).T
