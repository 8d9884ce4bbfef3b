"""Rows that grow at their end, in amortised time that is proportional to what is added."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._inputs.operand import Operand
from skdist._inputs.sparse import SparseOperand
from skdist._utils.chunking import UNBATCHED
from skdist._utils.compare import widened


class Appender:
    """Keeps the room behind the arrays that it has returned. It never changes those."""

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}

    def _extended(self, name: str, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        buffer, size = self._buffers.get(name), len(old) + len(new)
        dtype = np.result_type(old, new)
        if buffer is None or len(buffer) < size or buffer.dtype != dtype:
            buffer = np.empty((size + size // 2, *old.shape[1:]), dtype)
            buffer[: len(old)] = old
            self._buffers[name] = buffer
        buffer[len(old) : size] = new
        return buffer[:size]

    def joined(self, old: Operand, new: Operand) -> Any:
        """Plain data for the rows of both. ``old`` holds the last result, if there was one."""
        if isinstance(old, SparseOperand):
            return self._joined_sparse(old, new)
        is_sparse = isinstance(new, SparseOperand)
        a, b = old.data, new.read(UNBATCHED, slice(None))[0] if is_sparse else new.copy_of_data()
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            raise TypeError(
                "Rows cannot be appended to a table of mixed columns. Join the frames and call fit."
            )
        if a.dtype != b.dtype:
            a, b = widened(a), widened(b)
        if hasattr(a, "mask") or hasattr(b, "mask"):
            return np.ma.concatenate([a, b])
        return self._extended("rows", a, b)

    def _joined_sparse(self, old: Operand, new: Operand) -> Any:
        matrix, (starts, columns, values) = old.data, new.entries(slice(0, new.n_rows))
        n_entries = int(matrix.indptr[-1])
        index = np.int32 if max(n_entries + len(values), *matrix.shape) < 2**30 else np.int64
        parts = {
            "data": (matrix.data[:n_entries], values),
            "indices": (matrix.indices[:n_entries], columns.astype(index)),
            "indptr": (matrix.indptr, starts[1:].astype(index) + n_entries),
        }
        arrays = tuple(self._extended(name, *pair) for name, pair in parts.items())
        return type(matrix)(arrays, shape=(old.n_rows + new.n_rows, old.n_features))
