"""SciPy sparse input, read a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from skdist._inputs.operand import DenseOperand, Entries, Operand
from skdist._utils.chunking import Items, entry_slices, gen_slices
from skdist_kernels.lazy import cached_property

_SCAN_ENTRIES = 2**16


def _own_csr(matrix: Any, name: str) -> Any:
    """CSR that may share the caller's buffers, but not the flags that SciPy caches."""
    from scipy import sparse

    is_array = isinstance(matrix, sparse.sparray)
    try:
        if matrix.format in ("csr", "csc"):
            container = sparse.csr_array if matrix.format == "csr" else sparse.csc_array
            matrix = container((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
            # Compiled code, here and in SciPy, trusts the indices.
            matrix.check_format(full_check=True)
            if not matrix.nnz and matrix.indptr.any():  # SciPy does not look at this case.
                raise ValueError("indptr must be a non-decreasing sequence")
        # A function of two rows may rely on what * means for the caller's class.
        return (sparse.csr_array if is_array else sparse.csr_matrix)(matrix)
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}.") from None


class SparseOperand(Operand):
    """CSR rows, perhaps with duplicates, unsorted indices and explicit zeros."""

    def __init__(self, matrix: Any, name: str) -> None:
        super().__init__(_own_csr(matrix, name), name)

    @cached_property
    def _is_tidy(self) -> bool:
        return self.data.has_canonical_format and bool(self.data.data.all())

    def _tidy_copy(self, rows: slice) -> Any:
        """A copy is made first because SciPy sorts and sums in place."""
        part = self.data[rows]
        if np.may_share_memory(part.indptr, self.data.indptr):
            part = part.copy()
        part.sum_duplicates()
        part.eliminate_zeros()
        return part

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return self._tidy_copy(rows).toarray()[None]

    def sparse_rows(self, rows: slice) -> list[Any]:
        """Each row as a matrix of its own, as scikit-learn hands them to a function."""
        part = self._tidy_copy(rows)
        return [part[index : index + 1] for index in range(part.shape[0])]

    def entries(self, rows: slice) -> Entries:
        if not self._is_tidy:
            part = self._tidy_copy(rows)
            return Entries(part.indptr, part.indices, part.data)
        starts = self.data.indptr[rows.start : rows.stop + 1]
        chunk = slice(starts[0], starts[-1])
        return Entries(starts - starts[0], self.data.indices[chunk], self.data.data[chunk])

    @property
    def row_starts(self) -> np.ndarray:
        return self.data.indptr

    @cached_property
    def mean_entries(self) -> float:
        """The values of a row that are not zero, however they are stored."""
        return (sum(map(len, self.values())) - 1) / max(self.n_rows, 1)

    def _scan(self) -> Iterator[slice]:
        return entry_slices(self.row_starts, slice(0, self.n_rows), _SCAN_ENTRIES)

    def values(self) -> Iterator[np.ndarray]:
        yield np.zeros(1, self.dtype)
        if self._is_tidy:
            yield from (
                self.data.data[chunk] for chunk in gen_slices(0, self.data.nnz, _SCAN_ENTRIES)
            )
        else:
            yield from (self.entries(rows).values for rows in self._scan())

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[Any, Any]:
        ends = (np.fmin, np.fmax) if skip_nan else (np.minimum, np.maximum)
        lows, highs = zip(
            *([end.reduce(part, initial=0) for end in ends] for part in self.values())
        )
        return ends[0].reduce(lows), ends[1].reduce(highs)

    def is_surely_finite(self, dtype: np.dtype, n_jobs: int | None) -> bool:
        stored = DenseOperand(self.data.data[None], self.name)
        return self._is_tidy and stored.is_surely_finite(dtype, n_jobs)

    def has_same_rows(self, other: Operand) -> bool:
        if not isinstance(other, SparseOperand) or self.shape != other.shape:
            return False
        if not np.array_equal(self.row_starts, other.row_starts):
            return False
        return self is other or all(
            all(map(np.array_equal, self.entries(rows), other.entries(rows)))
            for rows in self._scan()
        )
