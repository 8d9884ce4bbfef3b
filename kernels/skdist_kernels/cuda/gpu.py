"""All that the library asks of a GPU. CuPy provides it, and in the tests so does an emulator."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

DeviceArray = Any
_VIEW = struct.Struct("Q6q")
_VIEW_DTYPE = np.dtype(f"V{_VIEW.size}")


class View(NamedTuple):
    """An array argument."""

    array: DeviceArray
    is_written: bool

    def packed(self, address: int) -> np.ndarray:
        """The struct of views.cuh, for the array's first element at ``address``."""
        # Spelled out, as this runs dozens of times in a call of a hundred microseconds.
        (items, rows, columns), size = self.array.shape, self.array.itemsize
        by_item, by_row, by_column = self.array.strides
        strides = (
            by_item // size if items > 1 else 0,
            by_row // size if rows > 1 else 0,
            by_column // size if columns > 1 else 0,
        )
        return np.frombuffer(_VIEW.pack(address, items, rows, columns, *strides), _VIEW_DTYPE)


Argument = View | np.generic


class Program(Protocol):
    """Source text, and the name of the kernel in it."""

    name: str
    source: str


class Gpu(Protocol):
    """One GPU. Work is queued in order on the current stream, and only inside ``selected``.

    Attributes
    ----------
    xp : the array module.
    out_of_memory : what it raises when the GPU is full.
    n_processors : the GPU's streaming multiprocessors.
    """

    xp: Any
    out_of_memory: type[MemoryError]
    name: str
    n_processors: int

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has ones that the kernels can use. The first asking may compile."""

    def selected(self) -> AbstractContextManager[Any]:
        """Make this the calling thread's current GPU."""

    def holds(self, array: object) -> bool:
        """Whether ``array`` is an array of ``xp`` on this GPU."""

    def free_bytes(self) -> int:
        """The memory that ``xp`` can still allocate."""

    def launch(self, kernel: Program, n_blocks: int, arguments: Sequence[Argument]) -> None:
        """Queue a kernel, with arguments that calling it has checked."""

    def upload(self, block: np.ndarray) -> DeviceArray:
        """Queue a copy to the GPU, in C order. ``block`` may be changed at once."""

    def download(self, block: DeviceArray) -> Callable[[], np.ndarray]:
        """Queue a copy to pinned host memory, and return a function that waits for it."""

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the work queued so far."""
