"""SciPy sparse input, which is read a few rows at a time and never made dense as a whole."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from skdist._costs import costs
from skdist._inputs.operand import DenseOperand, Entries, Operand
from skdist._inputs.types import SparseMatrix
from skdist._utils.chunking import Items, entry_slices, gen_slices
from skdist_kernels.lazy import cached_property


def _checked_csr(matrix: SparseMatrix, name: str) -> SparseMatrix:
    """Return a new CSR object with valid indices.

    It may share the caller's buffers, but not the flags that SciPy caches on the caller's object.
    """
    from scipy import sparse

    # A function of two rows may rely on what * means for the caller's class.
    csr_class = sparse.csr_array if isinstance(matrix, sparse.sparray) else sparse.csr_matrix
    try:
        if matrix.format in ("csr", "csc"):
            same_format = sparse.csr_array if matrix.format == "csr" else sparse.csc_array
            matrix = same_format((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
            # Compiled code, here and in SciPy, trusts the indices.
            matrix.check_format(full_check=True)
            if not matrix.nnz and matrix.indptr.any():  # SciPy does not look at this case.
                raise ValueError("indptr must be a non-decreasing sequence")
        return csr_class(matrix)
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}.") from None


class SparseOperand(Operand):
    """Rows in CSR form, which may have duplicates, unsorted indices and explicit zeros.

    Rows with none of the three are called *canonical* here. Whatever is read is canonical.
    """

    def __init__(self, matrix: SparseMatrix, name: str) -> None:
        super().__init__(_checked_csr(matrix, name), name)

    @classmethod
    def of_canonical(cls, matrix: SparseMatrix, name: str) -> SparseOperand:
        """Return the operand for a CSR matrix that is known to be canonical, without reading it."""
        operand = cls.__new__(cls)
        Operand.__init__(operand, matrix, name)
        operand._is_canonical = True
        return operand

    @cached_property
    def _is_canonical(self) -> bool:
        return self.data.has_canonical_format and bool(self.data.data.all())

    def _canonical_copy(self, rows: slice) -> SparseMatrix:
        part = self.data[rows]
        # SciPy sorts and sums in place, and a slice of all rows may be a view.
        if np.may_share_memory(part.indptr, self.data.indptr):
            part = part.copy()
        part.sum_duplicates()
        part.eliminate_zeros()
        return part

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return self._canonical_copy(rows).toarray()[None]

    def sparse_rows(self, rows: slice) -> list[SparseMatrix]:
        """Return each row as a matrix of its own, as scikit-learn hands them to a function."""
        part = self._canonical_copy(rows)
        return [part[index : index + 1] for index in range(part.shape[0])]

    def entries(self, rows: slice) -> Entries:
        if not self._is_canonical:
            part = self._canonical_copy(rows)
            return Entries(starts=part.indptr, columns=part.indices, values=part.data)
        starts = self.data.indptr[rows.start : rows.stop + 1]
        stored = slice(starts[0], starts[-1])
        return Entries(
            starts=starts - starts[0],
            columns=self.data.indices[stored],
            values=self.data.data[stored],
        )

    @property
    def row_starts(self) -> np.ndarray:
        return self.data.indptr

    @cached_property
    def mean_entries(self) -> float:
        """The mean number of non-zero values in a row, however they are stored."""
        n_entries = sum(len(values) for values in self._non_zero_values())
        return n_entries / max(self.n_rows, 1)

    def _row_blocks(self) -> Iterator[slice]:
        """Cover the rows with slices that hold a bounded number of entries."""
        max_entries = costs().inputs.sparse_scan_block_entries
        return entry_slices(self.row_starts, slice(0, self.n_rows), max_entries)

    def _non_zero_values(self) -> Iterator[np.ndarray]:
        if self._is_canonical:
            for block in gen_slices(0, self.data.nnz, costs().inputs.sparse_scan_block_entries):
                yield self.data.data[block]
        else:
            for rows in self._row_blocks():
                yield self.entries(rows).values

    def values(self) -> Iterator[np.ndarray]:
        yield np.zeros(1, self.dtype)  # This stands for all the values that are not stored.
        yield from self._non_zero_values()

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[float, float]:
        minimum = np.fmin if skip_nan else np.minimum
        maximum = np.fmax if skip_nan else np.maximum
        lows = []
        highs = []
        for values in self.values():
            lows.append(minimum.reduce(values, initial=0))
            highs.append(maximum.reduce(values, initial=0))
        return minimum.reduce(lows), maximum.reduce(highs)

    def is_surely_finite(self, dtype: np.dtype, n_jobs: int | None) -> bool:
        if not self._is_canonical:  # Finite duplicates can sum to infinity.
            return False
        stored_values = DenseOperand(self.data.data[None], self.name)
        return stored_values.is_surely_finite(dtype, n_jobs)

    def has_same_rows(self, other: Operand) -> bool:
        if self is other:
            return True
        if not isinstance(other, SparseOperand) or self.shape != other.shape:
            return False
        if not np.array_equal(self.row_starts, other.row_starts):
            return False
        for rows in self._row_blocks():
            array_pairs = zip(self.entries(rows), other.entries(rows), strict=True)
            if not all(np.array_equal(own, others) for own, others in array_pairs):
                return False
        return True
