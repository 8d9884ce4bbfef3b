"""The linear and cosine kernels of sparse rows as a sparse matrix, by SciPy's sparse product.

The engines compute every pair, while this product visits only the pairs that share a column.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

from skdist._core.problem import Problem
from skdist._core.results import as_graph
from skdist._inputs.operand import Entries, Operand, as_contiguous
from skdist._inputs.types import SparseMatrix
from skdist._utils.chunking import entry_slices
from skdist._utils.memory import check_fits

_MAX_STRIP_PRODUCTS = 2**22
"""The multiplications in one call of SciPy. They bound its scratch, and its deafness to Ctrl-C."""

_MAX_INDEXED_FEATURES = 2**22
"""SciPy keeps a number for each feature. Beyond this many, the unused ones are dropped first."""

_ADVICE = "Pass fewer rows at a time."


def _unit_rows(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Scale each row of a CSR matrix without stored zeros to length 1."""
    counts = np.diff(starts)
    firsts = starts[:-1][counts > 0]
    counts = counts[counts > 0]
    # Dividing by the largest value first keeps the squares in range.
    values = values / np.maximum.reduceat(abs(values), firsts).repeat(counts)
    return values / np.sqrt(np.add.reduceat(values * values, firsts)).repeat(counts)


def _float64_entries(operand: Operand, dtype: np.dtype, normalizes: bool) -> Entries:
    """Return the entries as they are in ``dtype``, but widened, so that long sums stay accurate."""
    entries = operand.entries(slice(0, operand.n_rows))
    values = as_contiguous(entries.values, dtype).astype(np.float64, copy=False)
    if normalizes and len(values):
        values = _unit_rows(values, entries.starts)
    return entries._replace(values=values)


def _as_matrices(x: Entries, y: Entries, n_features: int) -> list[sparse.csr_array]:
    if n_features > _MAX_INDEXED_FEATURES:
        used = np.union1d(x.columns, y.columns)
        n_features = len(used)
        x = x._replace(columns=used.searchsorted(x.columns))
        y = y._replace(columns=used.searchsorted(y.columns))
    return [
        sparse.csr_array(
            (rows.values, rows.columns, rows.starts), (len(rows.starts) - 1, n_features)
        )
        for rows in (x, y)
    ]


def sparse_products(problem: Problem, normalizes: bool) -> SparseMatrix:
    """Return the inner products that are not 0. With ``normalizes``, those of unit rows."""
    dtype = problem.dtype
    with np.errstate(all="ignore"):
        x_entries = _float64_entries(problem.x, dtype, normalizes)
        y_entries = x_entries
        if problem.y is not problem.x:
            y_entries = _float64_entries(problem.y, dtype, normalizes)
    x, y = _as_matrices(x_entries, y_entries, problem.x.n_features)
    y_by_feature = y.T.tocsr()

    # Each entry of x is multiplied by all the entries of y in its column.
    products_by_entry = np.diff(y_by_feature.indptr)[x.indices]
    products_before_row = np.concatenate([[0], products_by_entry.cumsum()])[x.indptr]
    all_rows = slice(0, problem.n_rows)
    strips = []
    n_bytes = 0
    for rows in entry_slices(products_before_row, all_rows, _MAX_STRIP_PRODUCTS):
        strip = (x if rows == all_rows else x[rows]) @ y_by_feature
        if normalizes:
            np.clip(strip.data, -1, 1, out=strip.data)
        strip.data = as_contiguous(strip.data, dtype)
        strip.eliminate_zeros()
        strip.sort_indices()
        strips.append(strip)
        n_bytes += strip.data.nbytes + strip.indices.nbytes
        check_fits(n_bytes, "The sparse result", _ADVICE)
    whole = strips[0] if len(strips) == 1 else sparse.vstack(strips, format="csr")
    return as_graph(whole.data, whole.indices, whole.indptr, problem.n_columns)
