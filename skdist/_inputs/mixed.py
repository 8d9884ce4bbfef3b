"""Input that no one dtype may hold exactly: a frame's columns, and integers with missing values."""

from __future__ import annotations

import math

import numpy as np

from skdist._inputs.operand import Operand, RowSelection, filled_with_nan, placeholder
from skdist._inputs.stored import StoredOperand
from skdist._inputs.tables import Table, arrays_of, table_of_numbers
from skdist._inputs.types import Array, SparseMatrix
from skdist._utils.chunking import UNBATCHED, Items
from skdist._utils.compare import are_equal
from skdist._utils.options import FLOAT32, FLOAT64
from skdist_kernels.lazy import cached_property

OBJECT = np.dtype(object)

MAX_EXACT_INTEGER = {FLOAT32: 2**24, FLOAT64: 2**53}
"""Each float dtype holds all integers up to this size, which its significand's bits set."""


def has_large_integers(array: np.ndarray) -> bool:
    """Return whether an array holds integers that float64 may round, masked ones included."""
    if array.dtype.kind not in "iu" or array.itemsize < FLOAT64.itemsize:
        return False
    values = np.asarray(array)
    largest_size = max(-int(values.min(initial=0)), int(values.max(initial=0)))
    return largest_size > MAX_EXACT_INTEGER[FLOAT64]


class MixedOperand(Operand):
    """An operand that is read in one common dtype, but can give its values exactly as objects.

    Attributes
    ----------
    rounds : bool
        Whether the common dtype may round some of the integers.
    """

    rounds: bool

    def read_as(self, dtype: np.dtype, items: Items, rows: slice) -> np.ndarray:
        """Return the block that :meth:`read` gives, converted from the original to ``dtype``."""
        raise NotImplementedError

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return self.read_as(self.dtype, items, rows)

    def has_same_rows(self, other: Operand) -> bool:
        if self.data is other.data:
            return True
        if not isinstance(other, MixedOperand) or self.shape != other.shape:
            return False
        if not (self.rounds or other.rounds):
            return self.has_same_blocks(other)
        # hamming tells apart integers that round to one float, so they are compared as objects.
        for items, rows in self.blocks():
            own_block = self.read_as(OBJECT, items, rows)
            other_block = other.read_as(OBJECT, items, rows)
            if not are_equal(own_block, other_block, equal_nan=True, n_jobs=1):
                return False
        return True


class MaskedIntegerOperand(MixedOperand):
    """A masked array with integers that are too large for float64 to hold exactly."""

    rounds = True

    def __init__(self, data: np.ndarray, name: str) -> None:
        super().__init__(data, name)
        self.dtype = FLOAT64

    def read_as(self, dtype: np.dtype, items: Items, rows: slice) -> np.ndarray:
        masked = self.data[(*self.own_index(items), rows)]
        block = filled_with_nan(masked, dtype)
        return block if block.ndim == 3 else block[None]


def _common_dtype(arrays: list[np.ndarray]) -> np.dtype:
    """Return the dtype in which columns are joined. A masked column needs a float, for NaN."""
    dtypes = {FLOAT64 if hasattr(array, "mask") else array.dtype for array in arrays}
    common = np.result_type(*dtypes)
    # NumPy joins int8 and float32 as float32, but only all-float input asks for a float32 result.
    if common.kind == "f" and any(dtype.kind != "f" for dtype in dtypes):
        return FLOAT64
    return common


class FrameOperand(MixedOperand):
    """A table of numbers, whose columns are joined a block at a time. Some may be masked."""

    def __init__(self, data: Table, name: str) -> None:
        arrays = arrays_of(data)
        shape = (len(arrays[0]), len(arrays))
        super().__init__(placeholder(shape, _common_dtype(arrays)), name, data["names"])
        self.data = data
        self._arrays = arrays
        self._unmasked_arrays = [np.asarray(array) for array in arrays]
        self._masked_columns = [k for k, array in enumerate(arrays) if hasattr(array, "mask")]

    @cached_property
    def rounds(self) -> bool:
        return self.dtype.kind == "f" and any(map(has_large_integers, self._unmasked_arrays))

    def _joined(self, dtype: np.dtype, rows: RowSelection) -> np.ndarray:
        """Copy some rows into one matrix in Fortran order, with NaN for masked values."""
        transposed = np.array([values[rows] for values in self._unmasked_arrays], dtype)
        for column in self._masked_columns:
            is_masked = np.ma.getmaskarray(self._arrays[column][rows])
            transposed[column, is_masked] = math.nan
        return transposed.T

    def read_as(self, dtype: np.dtype, items: Items, rows: slice) -> np.ndarray:
        return self._joined(dtype, rows)[None]

    def data_of(self, rows: RowSelection) -> np.ndarray | Table:
        """Copy the rows into one array, which is quicker to read again, unless that would round."""
        if self.rounds:
            return table_of_numbers([array[rows].copy() for array in self._arrays], self.columns)
        return self._joined(self.dtype, rows)

    def copy_of_data(self, n_jobs: int | None = 1) -> np.ndarray | Table:
        return self.data_of(slice(None))


def indexable_data(operand: Operand) -> Array | SparseMatrix:
    """Return the rows as one array or sparse matrix. A frame or a stored array is read whole."""
    if isinstance(operand, FrameOperand):
        return operand.read(UNBATCHED, slice(None))[0]
    if isinstance(operand, StoredOperand):
        return operand.data_of(slice(None))
    return operand.data
