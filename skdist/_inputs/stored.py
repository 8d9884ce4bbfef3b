"""Arrays that give their values only when sliced, such as those of h5py and zarr."""

from __future__ import annotations

import math
import os
import threading
from typing import Any

import numpy as np

from skdist._inputs.arrays import as_array, as_real, is_real, unreadable
from skdist._inputs.operand import DenseOperand, Operand
from skdist._utils.chunking import Items
from skdist._utils.options import MIB

_MAX_LOADED_VALUES = MIB // 4
"""Up to this, one read of the whole is the quickest, and too small to count as scratch."""

_lock = threading.Lock()
"""Some libraries, such as netCDF4, crash if two threads read at once."""


def _after_fork() -> None:
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _slice(data: Any, index: Any, name: str) -> np.ndarray:
    with _lock:
        part = data[index]
        try:
            return as_array(part, name)
        except TypeError as error:
            raise unreadable(data, name) from error.__cause__


class StoredOperand(Operand):
    """Its dtype is that of a slice, since a library may unpack or mask what it has stored."""

    def __init__(self, data: Any, name: str) -> None:
        super().__init__(data, name)
        first = _slice(data, (slice(0, 1),) * (len(self.shape) - 1), name)
        self.dtype = DenseOperand(as_real(first, name), name).dtype

    def read(self, items: Items, rows: slice) -> np.ndarray:
        block = _slice(self.data, (*self.own_index(items), rows), self.name)
        if block.dtype != self.dtype or hasattr(block, "mask"):
            block = np.ma.filled(block.astype(self.dtype), math.nan)
        return block if block.ndim == 3 else block[None]

    def has_same_rows(self, other: Operand) -> bool:
        if self.data is other.data:
            return True
        if not isinstance(other, StoredOperand) or self.shape != other.shape:
            return False
        return self.has_same_blocks(other)

    def data_of(self, rows: slice) -> Any:
        return _slice(self.data, rows, self.name)

    def copy_of_data(self) -> Any:
        return self.data_of(slice(None)).copy()


def loaded_if_small(value: Any, name: str) -> Any:
    """The values of a stored array, if they are few or are not rows of numbers."""
    is_large = math.prod(value.shape) > _MAX_LOADED_VALUES and len(value.shape) > 1
    if is_large and is_real(value.dtype):
        return value
    return _slice(value, slice(None) if value.shape else (), name)
