"""Inputs, as rows that are read a block at a time and never changed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from skdist._utils.chunking import UNBATCHED, Items, gen_slices, item_groups
from skdist._utils.compare import all_finite, are_equal, widened
from skdist._utils.options import FLOAT32, MIB
from skdist._utils.threads import count_threads, run_yielding_tasks
from skdist_kernels.cpu.block_loops import transpose_loop
from skdist_kernels.cpu.llvm.stored import Number, convert_loop

_SCAN_BYTES = MIB // 2
_MIN_FOR_A_KERNEL = 2**12
_FLOAT16, _HALF = np.dtype(np.float16), Number("f", 2)


class Entries(NamedTuple):
    """The values of some rows that are not zero, as CSR with rising columns."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def is_contiguous(block: np.ndarray, dtype: np.dtype) -> bool:
    """Whether a kernel can read ``block`` in place."""
    adjacent = block.strides[-1] == dtype.itemsize or block.shape[-1] <= 1
    return block.dtype == dtype and adjacent and block.flags.aligned


def as_contiguous(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if is_contiguous(block, dtype):
        return block
    if block.size >= _MIN_FOR_A_KERNEL and 2 <= block.ndim <= 3:
        if dtype.kind == "f" and is_contiguous(block, _FLOAT16):  # NumPy takes one at a time.
            out = np.empty(block.shape, dtype)
            convert_loop(_HALF, dtype)((block.view(_HALF.storage), out))
            return out
        # A DataFrame is in Fortran order, and NumPy transposes one value at a time.
        columns = block.swapaxes(-1, -2)
        if is_contiguous(columns, dtype):
            out = np.empty(block.shape, dtype)
            transpose_loop(dtype)((columns, out))
            return out
    if block.itemsize <= dtype.itemsize:  # Nothing can overflow, and errstate takes microseconds.
        return block.astype(dtype, order="C")
    with np.errstate(over="ignore", under="ignore"):
        return block.astype(dtype, order="C")


def _are_finite_halves(bits: np.ndarray) -> bool:
    """Infinity and NaN have the highest bits of either sign, so two maxima find them."""
    parts = (bits[part] for part in gen_slices(0, len(bits), _SCAN_BYTES // 2))
    return all(part.view(np.int16).max() < 0x7C00 and part.max() < 0xFC00 for part in parts)


def placeholder(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that takes no memory, for an operand that makes its values as it is read."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def is_narrow(dtype: np.dtype) -> bool:
    """Whether input of this dtype asks for a float32 result."""
    return dtype.type.__name__ in ("float32", "float16", "bfloat16")


class Operand:
    """An input of shape (..., rows, features).

    Attributes
    ----------
    data : the rows in plain form, fit to be pickled and converted again.
    name : the argument's name, for messages.
    columns : a DataFrame's column names.
    row_type : the name of the rows' own class, if they were objects that became rows of an array.
    """

    row_type: str | None = None

    def __init__(self, data: Any, name: str, columns: list[Any] | None = None) -> None:
        self.data, self.name, self.columns = data, name, columns
        self.dtype: np.dtype = data.dtype
        self.shape: tuple[int, ...] = tuple(data.shape)
        self.batch, self.n_rows, self.n_features = self.shape[:-2], self.shape[-2], self.shape[-1]

    def read(self, items: Items, rows: slice) -> np.ndarray:
        """A dense host block (items, rows, features); its first axis is 1 where it broadcasts."""
        raise NotImplementedError

    def read_for_function(self, items: Items, rows: slice) -> Any:
        """A copy for a user's function, which may write to it, indexed by item and then by row."""
        return np.array(self.read(items, rows), order="C")

    def entries(self, rows: slice) -> Entries:
        """Some rows of an operand without a batch."""
        block = self.read(UNBATCHED, rows)[0]
        stored = block != 0
        starts = np.concatenate([[0], np.count_nonzero(stored, axis=1).cumsum()])
        return Entries(starts, np.flatnonzero(stored) % self.n_features, block[stored])

    @property
    def row_starts(self) -> np.ndarray:
        """The most entries that can stand before each row, and in all."""
        return np.arange(self.n_rows + 1) * self.n_features

    def values(self) -> Iterator[np.ndarray]:
        """Small arrays that hold every value between them."""
        return (self.read(*where) for where in self.blocks())

    def reads_in_place(self, dtype: np.dtype) -> bool:
        """Whether blocks of ``dtype`` cost no memory."""
        return False

    def item(self, index: tuple[int, ...]) -> Operand:
        """The rows for one item of the broadcast batch."""
        if not self.batch:
            return self
        return type(self)(self.data[self.own_index(index)], self.name)

    def has_same_rows(self, other: Operand) -> bool:
        return self.data is other.data

    def has_same_blocks(self, other: Operand) -> bool:
        """Compare with an operand of the same shape, a block at a time. NaN equals NaN."""
        pairs = ((self.read(*at), other.read(*at)) for at in self.blocks())
        return all(are_equal(a, b, equal_nan=True, n_jobs=1) for a, b in pairs)

    def data_of(self, rows: slice) -> Any:
        """Plain data for some of the rows."""
        return self.data[rows]

    def copy_of_data(self) -> Any:
        """Plain data that later changes to the caller's input do not reach."""
        return self.data.copy()

    def blocks(self, n_bytes: int = _SCAN_BYTES) -> Iterator[tuple[Items, slice]]:
        """Cover the operand with blocks of about ``n_bytes`` as float64."""
        step = max(n_bytes // (8 * self.n_features or 1), 1)
        for items in item_groups(self.batch, max(step // (self.n_rows or 1), 1)):
            for rows in gen_slices(0, self.n_rows, step):
                yield items, rows

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[Any, Any]:
        """The lowest and highest of the values and 0; NaN if there is one, unless skipped."""
        lowest, highest = (np.fmin, np.fmax) if skip_nan else (np.minimum, np.maximum)
        found: list[list[Any]] = []

        def scan(where: tuple[Items, slice]) -> Iterator[int]:
            block = self.read(*where)
            if block.dtype.itemsize == 2:  # NumPy compares half floats one at a time.
                block = as_contiguous(block, FLOAT32)
            found.append([end.reduce(block, axis=None, initial=0) for end in (lowest, highest)])
            yield 0

        is_large = math.prod(self.shape) > MIB
        run_yielding_tasks(
            scan, self.blocks(4 * _SCAN_BYTES), count_threads(n_jobs) if is_large else 1
        )
        lows, highs = zip(*found or [[0, 0]])
        return reduce(lowest, lows), reduce(highest, highs)

    def is_surely_finite(self, dtype: np.dtype, n_jobs: int | None) -> bool:
        """Whether a quicker look than :meth:`min_max` finds all values finite in ``dtype``."""
        return False

    def own_index(self, items: Items) -> Items:
        if not self.batch:
            return ()
        own = items[len(items) - len(self.batch) :]
        return tuple(
            index if size > 1 else slice(None) if isinstance(index, slice) else 0
            for index, size in zip(own, self.batch, strict=True)
        )


class DenseOperand(Operand):
    """A NumPy array of any dtype and layout, perhaps masked."""

    def __init__(self, data: np.ndarray, name: str, columns: list[Any] | None = None) -> None:
        super().__init__(data, name, columns)
        self._is_masked = hasattr(data, "mask")
        self._array = data if self._is_masked else np.asarray(data)
        if self._is_masked:
            self.dtype = FLOAT32 if is_narrow(data.dtype) else np.result_type(data, 1.0, "d")

    def read(self, items: Items, rows: slice) -> np.ndarray:
        block: Any = self._array[(*self.own_index(items), rows)]
        if self._is_masked:
            block = block.astype(self.dtype).filled(np.nan)
        return block if block.ndim == 3 else block[None]

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[Any, Any]:
        array = self._array
        if 0 < array.nbytes <= _SCAN_BYTES and array.dtype.char in "dlq" and not self._is_masked:
            # On a small array, a ufunc's reduction takes several times as long. Both stop at NaN.
            low, high = array.item(array.argmin()), array.item(array.argmax())
            if low == low:
                return min(low, 0), max(high, 0)
        return super().min_max(n_jobs, skip_nan)

    def reads_in_place(self, dtype: np.dtype) -> bool:
        return not self._is_masked and is_contiguous(self._array, dtype)

    def is_surely_finite(self, dtype: np.dtype, n_jobs: int | None) -> bool:
        array, flags = self._array, self._array.flags
        if array.dtype == _FLOAT16 and flags.forc and not self._is_masked:
            return _are_finite_halves(array.ravel("K").view(np.uint16))
        is_plain = array.dtype in (FLOAT32, dtype) and flags.forc and flags.aligned
        return is_plain and not self._is_masked and all_finite(array.ravel("K"), n_jobs)

    def has_same_rows(self, other: Operand) -> bool:
        if self.data is other.data:
            return True
        if not isinstance(other, DenseOperand) or self.shape != other.shape:
            return False
        if self._is_masked or other._is_masked:
            return self.has_same_blocks(other)
        return are_equal(self._array, other._array, equal_nan=True, n_jobs=1)

    def copy_of_data(self) -> Any:
        if isinstance(self.data, np.memmap) and self.data.mode == "r":
            return self.data
        return self.data.copy() if self._is_masked else np.array(self.data, order="C")


class BFloat16Operand(DenseOperand):
    """The bits of a bfloat16 tensor, widened a block at a time."""

    def __init__(self, data: np.ndarray, name: str) -> None:
        super().__init__(data, name)
        self.dtype = FLOAT32

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return widened(super().read(items, rows))


class ObjectOperand(Operand):
    """A sequence of anything, such as strings, for a Python function to compare."""

    def __init__(self, data: np.ndarray, name: str) -> None:
        super().__init__(data[:, None], name)
        self.data = data

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return self.data[None, rows]
