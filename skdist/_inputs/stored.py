"""Arrays that give their values only when sliced, such as those of h5py and zarr."""

from __future__ import annotations

import math
import os
import threading

import numpy as np

from skdist._costs import costs
from skdist._inputs.arrays import as_array, as_real, is_real, unreadable
from skdist._inputs.operand import DenseOperand, Operand, RowSelection, filled_with_nan
from skdist._inputs.types import StoredArray
from skdist._utils.chunking import Items

_read_lock = threading.Lock()
"""Some libraries, such as netCDF4, crash if two threads read at once."""


def _renew_lock_after_fork() -> None:
    """Replace the lock, which a thread that the child does not have may be holding."""
    global _read_lock  # noqa: PLW0603
    _read_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock_after_fork)


def _load(stored: StoredArray, index: RowSelection | Items, name: str) -> np.ndarray:
    """Return ``stored[index]`` as a NumPy array."""
    with _read_lock:
        part = stored[index]
        try:
            return as_array(part, name)
        except TypeError as error:
            raise unreadable(stored, name) from error.__cause__


class StoredOperand(Operand):
    """A stored array that stays where it is, and is loaded a block at a time."""

    def __init__(self, data: StoredArray, name: str) -> None:
        super().__init__(data, name)
        self.stored_array = data
        # A library may unpack or mask what it has stored, so only a slice shows the real dtype.
        first_row = _load(data, (slice(0, 1),) * (len(self.shape) - 1), name)
        self.dtype = DenseOperand(as_real(first_row, name), name).dtype

    def read(self, items: Items, rows: slice) -> np.ndarray:
        block = _load(self.data, (*self.own_index(items), rows), self.name)
        if block.dtype != self.dtype or hasattr(block, "mask"):
            block = filled_with_nan(block, self.dtype)
        return block if block.ndim == 3 else block[None]

    def has_same_rows(self, other: Operand) -> bool:
        if self.data is other.data:
            return True
        if not isinstance(other, StoredOperand) or self.shape != other.shape:
            return False
        return self.has_same_blocks(other)

    def data_of(self, rows: RowSelection) -> np.ndarray:
        return _load(self.data, rows, self.name)

    def copy_of_data(self, n_jobs: int | None = 1) -> np.ndarray:
        return self.data_of(slice(None)).copy()


def is_read_by_block(stored: StoredArray) -> bool:
    """Return whether a stored array holds rows of numbers, and too many to load them at once."""
    is_large = math.prod(stored.shape) > costs().inputs.max_loaded_values
    return is_large and len(stored.shape) > 1 and is_real(stored.dtype)


def load_whole(stored: StoredArray, name: str) -> np.ndarray:
    """Return all values of a stored array, which may have no axes."""
    return _load(stored, slice(None) if stored.shape else (), name)
