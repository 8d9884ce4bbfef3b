"""All that the library asks of a GPU. CuPy provides it, and in the tests so does an emulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

DeviceArray = Any
_VIEW = np.dtype([("data", np.uint64), ("shape", np.int64, 3), ("strides", np.int64, 3)])


@dataclass(frozen=True)
class View:
    """An array argument."""

    array: DeviceArray
    is_written: bool

    def packed(self, address: int) -> np.ndarray:
        """The struct of views.cuh, for the array's first element at ``address``."""
        shape, itemsize = self.array.shape, self.array.dtype.itemsize
        steps = zip(shape, self.array.strides, strict=True)
        strides = [stride // itemsize if length > 1 else 0 for length, stride in steps]
        return np.array([(address, shape, strides)], _VIEW)


Argument = View | np.generic


class Program(Protocol):
    """Source text, and the name of the kernel in it."""

    name: str
    source: str


class Gpu(Protocol):
    """One card. Work is queued in order on the current stream, and only inside ``selected``.

    Attributes
    ----------
    xp : the array module.
    out_of_memory : what it raises when the card is full.
    n_processors : the card's streaming multiprocessors.
    has_tensor_cores : whether it has those of compute capability 8.0, or later ones.
    """

    xp: Any
    out_of_memory: type[MemoryError]
    name: str
    n_processors: int
    has_tensor_cores: bool

    def selected(self) -> AbstractContextManager[Any]:
        """Make this the calling thread's current card."""

    def holds(self, array: object) -> bool:
        """Whether ``array`` is an array of ``xp`` on this card."""

    def free_bytes(self) -> int:
        """The memory that ``xp`` can still allocate."""

    def launch(self, kernel: Program, n_blocks: int, arguments: Sequence[Argument]) -> None:
        """Queue a kernel, with arguments that calling it has checked."""

    def upload(self, block: np.ndarray) -> DeviceArray:
        """Queue a copy to the card, in C order. ``block`` may be changed at once."""

    def download(self, block: DeviceArray) -> Callable[[], np.ndarray]:
        """Queue a copy to pinned host memory, and return a function that waits for it."""

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the work queued so far."""
