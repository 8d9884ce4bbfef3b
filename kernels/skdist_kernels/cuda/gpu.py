"""All that the library asks of a GPU. ``cupy_gpu`` provides it."""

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


class Lender(Protocol):
    """Another library, whose stream and memory the kernels use while they work on its arrays."""

    def __cuda_stream__(self) -> tuple[int, int]:
        """The version of CUDA's stream protocol, and the stream's handle."""

    def allocate(self, n_bytes: int) -> tuple[int, object]:
        """An address, and an owner that frees it when dropped. It may raise MemoryError."""

    def cached_bytes(self) -> int:
        """The memory that the library holds on the GPU, but does not use."""


class Gpu(Protocol):
    """One GPU. Work is queued in order on the current stream, and only inside ``selected``.

    Attributes
    ----------
    xp : the array module.
    out_of_memory : what it raises when the GPU is full.
    n_processors : the GPU's streaming multiprocessors.
    are_equal, min_max, add, decay, astype, self_test : those of ``whole_arrays``, as methods.
    """

    xp: Any
    out_of_memory: type[MemoryError]
    name: str
    n_processors: int
    are_equal: Any
    min_max: Any
    add: Any
    decay: Any
    astype: Any
    self_test: Any

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has tensor cores that the kernels can use. The first call may compile."""

    def selected(self) -> AbstractContextManager[Any]:
        """Make this the calling thread's current GPU."""

    def borrowing(self, lender: Lender) -> AbstractContextManager[Any]:
        """Select this GPU, with the stream and the allocator of another library."""

    def capture(self) -> Callable[[], AbstractContextManager[Any]]:
        """Return a way to select this GPU on any thread, with this thread's stream and memory."""

    def wrap(self, address: int, size: int, owner: object, *layout: Any) -> DeviceArray:
        """View ``size`` bytes of foreign memory with a ``layout`` of shape, dtype and strides."""

    def index_of(self, address: int) -> int:
        """The index of the GPU, this one or another, that holds an address."""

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
