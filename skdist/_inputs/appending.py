"""Rows that grow at their end, in amortised time that is proportional to what is added.

Appending changes no value, old or new. If the two parts have different dtypes, the joined rows get
one that holds every value of both.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from skdist._inputs.mixed import MixedOperand
from skdist._inputs.operand import Entries, Operand
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.tables import TableOperand
from skdist._utils.chunking import UNBATCHED, gen_slices
from skdist._utils.compare import widened
from skdist._utils.options import FLOAT32

if TYPE_CHECKING:
    from skdist._inputs.types import SparseMatrix

_LONG_DOUBLE = np.dtype(np.longdouble)
_WIDE_DTYPES = (np.dtype(np.int64), np.dtype(np.uint64), _LONG_DOUBLE)
"""The dtypes to try, in this order, where NumPy's common dtype would round a 64-bit integer."""

_CHUNK_ROWS = 4096
"""Values are tested for rounding this many rows at a time, which bounds the scratch memory."""

_MAX_FOR_INT32 = 2**30
"""Sparse rows keep 32-bit indices while their sizes stay this far within the range of those."""


def _holds_all_of(dtype: np.dtype, given: np.dtype) -> bool:
    """Return whether a dtype holds every value of another. NumPy calls int64 to float64 safe."""
    if dtype.kind == "f" and given.kind in "iu":
        return np.finfo(dtype).nmant + 1 >= np.iinfo(given).bits
    return np.can_cast(given, dtype)


def _is_in_range(values: np.ndarray, dtype: np.dtype) -> bool:
    """Return whether the values are finite and within the range of an integer dtype."""
    if not np.isfinite(values).all():
        return False
    limits = np.iinfo(dtype)
    return limits.min <= int(values.min(initial=0)) and int(values.max(initial=0)) <= limits.max


def _survives(values: np.ndarray, dtype: np.dtype) -> bool:
    """Return whether converting to a dtype leaves all these values as they are."""
    if _holds_all_of(dtype, values.dtype):
        return True
    for rows in gen_slices(0, len(values), _CHUNK_ROWS):
        chunk = np.ma.filled(values[rows], 0)
        # A conversion to integers is undefined outside their range, so both ways are tested first.
        if dtype.kind in "iu" and not _is_in_range(chunk, dtype):
            return False
        converted = chunk.astype(dtype)
        if chunk.dtype.kind in "iu" and not _is_in_range(converted, chunk.dtype):
            return False
        if not np.array_equal(converted.astype(chunk.dtype), chunk):
            return False
    return True


def _rounding_error() -> ValueError:
    return ValueError(
        "The rows cannot be appended: they or the fitted rows have integers above 2**53, and no "
        "dtype on this platform holds all the values of both. Convert all the rows to one dtype, "
        "and call fit."
    )


def _common_dtype(old: np.ndarray, new: np.ndarray) -> np.dtype:
    """Return a dtype that holds all the values of two arrays, which is NumPy's choice if it can."""
    kinds = {old.dtype.kind, new.dtype.kind}
    if kinds <= set("biuf"):
        for dtype in (np.result_type(old.dtype, new.dtype), *_WIDE_DTYPES):
            if _survives(new, dtype) and _survives(old, dtype):
                return dtype
        raise _rounding_error()
    # Only a Python function takes other rows. NumPy would turn numbers beside text into text.
    if len(kinds) == 1 or kinds <= set("biufc"):
        return np.result_type(old.dtype, new.dtype)
    return np.dtype(object)


def _dense_rows(operand: Operand) -> np.ndarray:
    """Return all the rows of an operand, with their exact values, as one host array."""
    if isinstance(operand, TableOperand):
        raise TypeError(
            "Rows cannot be appended to a table of mixed columns. Join the frames and call fit."
        )
    if isinstance(operand.data, np.ndarray):
        return operand.data
    if isinstance(operand, SparseOperand):
        return operand.read(UNBATCHED, slice(None))[0]
    if isinstance(operand, MixedOperand) and operand.rounds:
        # It is a frame with large integers in some columns and floats in others.
        if not _holds_all_of(_LONG_DOUBLE, np.dtype(np.uint64)):
            raise _rounding_error()
        return operand.read_as(_LONG_DOUBLE, UNBATCHED, slice(None))[0]
    return operand.copy_of_data()


def _exact_entries(operand: Operand) -> Entries:
    """Return the entries of all the rows, with exact values of a dtype that SciPy can store."""
    if isinstance(operand, SparseOperand):
        return operand.entries(slice(0, operand.n_rows))
    rows = widened(_dense_rows(operand))
    if np.ma.is_masked(rows):
        missing = np.full(1, np.nan, FLOAT32)
        rows = np.ma.filled(rows.astype(_common_dtype(rows, missing)), np.nan)
    rows = np.asarray(rows)
    is_stored = rows != 0
    values = rows[is_stored]
    if values.dtype.kind == "f":
        values = values.astype(np.result_type(values.dtype, FLOAT32))  # SciPy has no float16.
    starts = np.concatenate([[0], is_stored.sum(axis=1).cumsum()])
    return Entries(starts=starts, columns=is_stored.nonzero()[1], values=values)


class Appender:
    """The buffers behind rows that have grown, which have room for more at their ends.

    Appending writes only into that room, so the arrays that were returned before never change. To
    be able to give up an append halfway, run it on a ``copy`` and keep the original.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}

    def copy(self) -> Appender:
        """Return an appender with the same buffers. Only one of the two may go on being used."""
        twin = Appender()
        twin._buffers = dict(self._buffers)
        return twin

    def joined(self, old: Operand, new: Operand) -> np.ndarray | SparseMatrix:
        """Return the rows of both operands, as sparse data if ``old`` is sparse and else as dense.

        If this appender has returned rows before, ``old`` must hold the last of those results.
        """
        if isinstance(old, SparseOperand):
            return self._joined_sparse(old, new)
        return self._joined_dense(_dense_rows(old), _dense_rows(new))

    def _joined_dense(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        dtype = old.dtype
        if new.dtype != old.dtype:
            old = widened(old)
            new = widened(new)
            dtype = _common_dtype(old, new)
        if np.ma.isMaskedArray(old) or np.ma.isMaskedArray(new):
            # A masked entry may hide NaN, which has no integer to be converted to.
            with np.errstate(invalid="ignore"):
                return np.ma.concatenate([old.astype(dtype), new.astype(dtype)])
        return self.extended("rows", old, new, dtype if dtype.isnative else dtype.newbyteorder())

    def _joined_sparse(self, old: SparseOperand, new: Operand) -> SparseMatrix:
        matrix = old.data
        if self._buffers:
            kept = Entries(starts=matrix.indptr, columns=matrix.indices, values=matrix.data)
        else:
            # The fitted matrix may have duplicate entries, whose sum depends on their dtype.
            kept = _exact_entries(old)
        added = _exact_entries(new)

        shape = (old.n_rows + new.n_rows, old.n_features)
        n_kept = len(kept.values)
        is_small = max(n_kept + len(added.values), *shape) < _MAX_FOR_INT32
        index_dtype = np.dtype(np.int32 if is_small else np.int64)
        value_dtype = _common_dtype(kept.values, added.values)
        added_starts = n_kept + added.starts[1:].astype(index_dtype)

        values = self.extended("values", kept.values, added.values, value_dtype)
        columns = self.extended("columns", kept.columns, added.columns, index_dtype)
        starts = self.extended("starts", kept.starts, added_starts, index_dtype)
        return type(matrix)((values, columns, starts), shape=shape)

    def extended(
        self, name: str, old: np.ndarray, new: np.ndarray, dtype: np.dtype | None = None
    ) -> np.ndarray:
        """Return ``old`` and then ``new``, as a view of the buffer of that name."""
        dtype = old.dtype if dtype is None else dtype
        size = len(old) + len(new)
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < size or buffer.dtype != dtype:
            # Growing by half each time, the buffers copy a row only a few times on average.
            buffer = np.empty((size + size // 2, *old.shape[1:]), dtype)
            buffer[: len(old)] = old
            self._buffers[name] = buffer
        buffer[len(old) : size] = new
        return buffer[:size]
