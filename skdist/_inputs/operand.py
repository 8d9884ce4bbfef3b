"""Operands: inputs as rows that are read a block at a time and never changed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from skdist._costs import costs
from skdist._inputs.types import ColumnNames, StoredArray
from skdist._utils.chunking import UNBATCHED, Items, gen_slices, item_groups, own_items
from skdist._utils.compare import all_finite, are_equal, widened
from skdist._utils.options import FLOAT32, FLOAT64
from skdist._utils.threads import Progress, count_threads, run_tasks
from skdist_kernels.cpu.block_loops import transpose_loop
from skdist_kernels.cpu.llvm.stored import Number, convert_loop

RowSelection = slice | np.ndarray
"""Some rows, as a slice or as an array of their indices."""

_FLOAT16 = np.dtype(np.float16)
_FLOAT16_NUMBER = Number("f", 2)
_FLOAT16_INFINITY_BITS = 0x7C00
_FLOAT16_NEGATIVE_INFINITY_BITS = 0xFC00
_FAST_ARGMIN_TYPE_CODES = "dlq"
"""float64 and int64, whose ``argmin`` is several times as fast as ``min`` on a small array."""


class Entries(NamedTuple):
    """The non-zero values of some rows, in CSR form with rising columns in each row."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def is_contiguous(block: np.ndarray, dtype: np.dtype) -> bool:
    """Return whether a kernel for ``dtype`` can read ``block`` in place.

    Only the features of a row must be adjacent. The rows may lie any distance apart.
    """
    has_adjacent_features = block.strides[-1] == dtype.itemsize or block.shape[-1] <= 1
    return block.dtype == dtype and has_adjacent_features and block.flags.aligned


def _convert_by_kernel(block: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Do the two conversions in which NumPy takes one value at a time, or else return None."""
    if dtype.kind == "f" and is_contiguous(block, _FLOAT16):
        converted = np.empty(block.shape, dtype)
        convert_loop(_FLOAT16_NUMBER, dtype)((block.view(_FLOAT16_NUMBER.storage), converted))
        return converted
    # The values of a DataFrame are in Fortran order.
    columns = block.swapaxes(-1, -2)
    if is_contiguous(columns, dtype):
        converted = np.empty(block.shape, dtype)
        transpose_loop(dtype)((columns, converted))
        return converted
    return None


def as_contiguous(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return ``block`` if a kernel for ``dtype`` can read it in place, and else a copy it can."""
    if is_contiguous(block, dtype):
        return block
    if block.size >= costs().inputs.min_kernel_conversion_values and 2 <= block.ndim <= 3:
        converted = _convert_by_kernel(block, dtype)
        if converted is not None:
            return converted
    if block.itemsize <= dtype.itemsize:  # Nothing can overflow, and errstate takes microseconds.
        return block.astype(dtype, order="C")
    with np.errstate(over="ignore", under="ignore"):
        return block.astype(dtype, order="C")


def _all_finite_float16(values: np.ndarray) -> bool:
    """Check a contiguous 1D array of float16 by its bits, which NumPy compares much faster.

    For each sign, infinity and NaN have the highest bit patterns. The positive ones give the
    maximum as signed integers, and the negative ones give the maximum as unsigned integers.
    """
    block_size = costs().inputs.scan_block_bytes // _FLOAT16.itemsize
    for block in gen_slices(0, len(values), block_size):
        if values[block].view(np.int16).max() >= _FLOAT16_INFINITY_BITS:
            return False
        if values[block].view(np.uint16).max() >= _FLOAT16_NEGATIVE_INFINITY_BITS:
            return False
    return True


def filled_with_nan(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a copy of a masked array as ``dtype``, with NaN for its masked values.

    The masked array's own ``astype`` converts its fill value too, which fails for bfloat16.
    """
    filled = np.asarray(block).astype(dtype)
    is_masked = np.ma.getmaskarray(block)
    if is_masked.any():
        filled[is_masked] = np.nan
    return filled


def placeholder(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array that takes no memory, for an operand that makes its values as it is read."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def is_narrow(dtype: np.dtype) -> bool:
    """Return whether input of this dtype asks for a float32 result."""
    return dtype.type.__name__ in ("float32", "float16", "bfloat16")


class Operand:
    """An input of shape (..., n_rows, n_features), which is read a block at a time.

    Each kind of container has a subclass, which defines at least :meth:`read`. The leading axes
    are the *batch*, and one matrix of the batch is an *item*.

    Attributes
    ----------
    data : array, sparse matrix or table
        The rows as plain data, which can be pickled and converted to an operand again.
    name : str
        The name of the argument, for messages.
    columns : list or None
        The column names, if the input was a frame.
    dtype : np.dtype
        The dtype of the blocks that :meth:`read` returns.
    row_type : str or None
        The name of the rows' own class, if they were objects that became the rows of an array.
    stored_array : StoredArray or None
        The h5py or zarr array that the rows come from, even if they have been loaded since.
    """

    row_type: str | None = None
    stored_array: StoredArray | None = None

    def __init__(self, data: Any, name: str, columns: ColumnNames | None = None) -> None:
        self.data = data
        self.name = name
        self.columns = columns
        self.dtype: np.dtype = data.dtype
        self.shape: tuple[int, ...] = tuple(data.shape)
        self.batch = self.shape[:-2]
        self.n_rows = self.shape[-2]
        self.n_features = self.shape[-1]

    def read(self, items: Items, rows: slice) -> np.ndarray:
        """Return a dense block on the host, of shape (n_items, n_rows, n_features).

        The first axis has length 1 where the operand broadcasts over ``items``. The block may be
        a view of the user's array, so it must not be written to.
        """
        raise NotImplementedError

    def read_for_function(self, items: Items, rows: slice) -> np.ndarray:
        """Return a copy of a block for a user's function, which may write to it."""
        return np.array(self.read(items, rows), order="C")

    def entries(self, rows: slice) -> Entries:
        """Return the non-zero values of some rows. The operand must have no batch axes."""
        block = self.read(UNBATCHED, rows)[0]
        is_non_zero = block != 0
        row_lengths = np.count_nonzero(is_non_zero, axis=1)
        return Entries(
            starts=np.concatenate([[0], row_lengths.cumsum()]),
            columns=np.flatnonzero(is_non_zero) % self.n_features,
            values=block[is_non_zero],
        )

    @property
    def row_starts(self) -> np.ndarray:
        """The number of stored values before each row, followed by their total."""
        return np.arange(self.n_rows + 1) * self.n_features

    def values(self) -> Iterator[np.ndarray]:
        """Yield small arrays that hold every value of the operand between them."""
        for items, rows in self.blocks():
            yield self.read(items, rows)

    def reads_in_place(self, dtype: np.dtype) -> bool:
        """Return whether a kernel for ``dtype`` can read the blocks without a copy."""
        return False

    def item(self, index: tuple[int, ...]) -> Operand:
        """Return the rows for one item of the broadcast batch."""
        if not self.batch:
            return self
        return type(self)(self.data[self.own_index(index)], self.name)

    def has_same_rows(self, other: Operand) -> bool:
        """Return whether both operands are known to hold the same values.

        Their matrix of distances is then symmetric. A wrong answer of False only costs time.
        """
        return self.data is other.data

    def has_same_blocks(self, other: Operand) -> bool:
        """Compare with an operand of the same shape, a block at a time. NaN equals NaN."""
        for items, rows in self.blocks():
            own_block = self.read(items, rows)
            other_block = other.read(items, rows)
            if not are_equal(own_block, other_block, equal_nan=True, n_jobs=1):
                return False
        return True

    def data_of(self, rows: RowSelection) -> Any:
        """Return plain data for some of the rows."""
        return self.data[rows]

    def copy_of_data(self, n_jobs: int | None = 1) -> Any:
        """Return plain data that later changes to the caller's input do not reach."""
        return self.data.copy()

    def blocks(self, n_bytes: int = 0) -> Iterator[tuple[Items, slice]]:
        """Yield arguments for :meth:`read` that cover the operand.

        Each block takes about ``n_bytes`` as float64. The default of 0 stands for the size that
        suits a check of all values.
        """
        block_bytes = n_bytes or costs().inputs.scan_block_bytes
        row_bytes = max(self.n_features * FLOAT64.itemsize, 1)
        rows_per_block = max(block_bytes // row_bytes, 1)
        items_per_block = max(rows_per_block // max(self.n_rows, 1), 1)
        for items in item_groups(self.batch, items_per_block):
            for rows in gen_slices(0, self.n_rows, rows_per_block):
                yield items, rows

    def _run_on_blocks(
        self, work: Callable[[tuple[Items, slice], Progress], None], n_jobs: int | None
    ) -> None:
        """Call ``work`` for blocks that cover the operand, on several threads if it is large."""
        sizes = costs().inputs
        is_large = math.prod(self.shape) > sizes.max_serial_values
        n_threads = count_threads(n_jobs) if is_large else 1
        run_tasks(work, self.blocks(sizes.task_bytes), n_threads)

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[float, float]:
        """Return the lowest and the highest among the values and 0.

        Both are NaN if a value is NaN, unless ``skip_nan`` is true. Integers stay exact.
        """
        minimum = np.fmin if skip_nan else np.minimum
        maximum = np.fmax if skip_nan else np.maximum
        lows: list[float] = []
        highs: list[float] = []

        def scan(task: tuple[Items, slice], progress: Progress) -> None:
            items, rows = task
            block = self.read(items, rows)
            if block.dtype.itemsize == 2:  # NumPy compares half floats one at a time.
                block = as_contiguous(block, FLOAT32)
            lows.append(minimum.reduce(block, axis=None, initial=0))
            highs.append(maximum.reduce(block, axis=None, initial=0))

        self._run_on_blocks(scan, n_jobs)
        if not lows:
            return 0, 0
        return reduce(minimum, lows), reduce(maximum, highs)

    def is_surely_finite(self, dtype: np.dtype, n_jobs: int | None) -> bool:
        """Return whether a quicker check than :meth:`min_max` finds all values finite in ``dtype``.

        False says nothing about the values, since the operand may have no such check.
        """
        return False

    def own_index(self, items: Items) -> Items:
        """Turn an index into the broadcast batch into one into this operand's own batch axes."""
        return own_items(self.batch, items)


class DenseOperand(Operand):
    """A NumPy array of any dtype and layout. Masked values are read as NaN."""

    def __init__(self, data: np.ndarray, name: str, columns: ColumnNames | None = None) -> None:
        super().__init__(data, name, columns)
        self._is_masked = hasattr(data, "mask")
        self._array = data if self._is_masked else np.asarray(data)
        if self._is_masked:
            self.dtype = FLOAT32 if is_narrow(data.dtype) else np.result_type(data, 1.0, FLOAT64)

    def read(self, items: Items, rows: slice) -> np.ndarray:
        block = self._array[(*self.own_index(items), rows)]
        if self._is_masked:
            block = filled_with_nan(block, self.dtype)
        return block if block.ndim == 3 else block[None]

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[float, float]:
        array = self._array
        is_small = 0 < array.nbytes <= costs().inputs.scan_block_bytes
        if is_small and array.dtype.char in _FAST_ARGMIN_TYPE_CODES and not self._is_masked:
            low = array.item(array.argmin())
            high = array.item(array.argmax())
            if not math.isnan(low):  # argmin stops at the first NaN, and cannot skip it.
                return min(low, 0), max(high, 0)
        return super().min_max(n_jobs, skip_nan)

    def reads_in_place(self, dtype: np.dtype) -> bool:
        return not self._is_masked and is_contiguous(self._array, dtype)

    def is_surely_finite(self, dtype: np.dtype, n_jobs: int | None) -> bool:
        array = self._array
        flags = array.flags
        # `forc` means contiguous in Fortran or in C order, so that ravel makes no copy.
        if self._is_masked or not flags.forc:
            return False
        if array.dtype == _FLOAT16:
            return _all_finite_float16(array.ravel("K"))
        if array.dtype in (FLOAT32, dtype) and flags.aligned:
            return all_finite(array.ravel("K"), n_jobs)
        return False

    def has_same_rows(self, other: Operand) -> bool:
        if self.data is other.data:
            return True
        if not isinstance(other, DenseOperand) or self.shape != other.shape:
            return False
        if self._is_masked or other._is_masked:
            return self.has_same_blocks(other)
        return are_equal(self._array, other._array, equal_nan=True, n_jobs=1)

    def data_of(self, rows: RowSelection) -> np.ndarray:
        # `take` picks narrow rows four times as fast, but would copy a strided array whole.
        is_plain = type(self.data) is np.ndarray and self.data.flags.c_contiguous
        if is_plain and self.data.flags.aligned and isinstance(rows, np.ndarray):
            return self.data.take(rows, axis=0)
        return self.data[rows]

    def copy_of_data(self, n_jobs: int | None = 1) -> np.ndarray:
        if isinstance(self.data, np.memmap) and self.data.mode == "r":
            return self.data
        if self._is_masked:
            return self.data.copy()
        copied = np.empty(self.shape, self._array.dtype)

        def copy_block(task: tuple[Items, slice], progress: Progress) -> None:
            items, rows = task
            copied[(*items, rows)] = self._array[(*items, rows)]

        self._run_on_blocks(copy_block, n_jobs)
        return copied


class BFloat16Operand(DenseOperand):
    """The bits of a bfloat16 tensor, which are widened to float32 a block at a time."""

    def __init__(self, data: np.ndarray, name: str) -> None:
        super().__init__(data, name)
        self.dtype = FLOAT32

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return widened(super().read(items, rows))


class ObjectOperand(Operand):
    """A sequence of any objects, such as strings, for a Python function to compare.

    Each object counts as a row of one feature, and :meth:`read` leaves out the features' axis.
    """

    def __init__(self, data: np.ndarray, name: str) -> None:
        super().__init__(data[:, None], name)
        self.data = data

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return self.data[None, rows]
