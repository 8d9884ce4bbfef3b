"""All that the library asks of a GPU. CuPy provides it, and in the tests so does an emulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from skdist_kernels.cuda.launch import Argument, Kernel

DeviceArray = Any


class Gpu(Protocol):
    """One card. Work is queued in order on the current stream, and only inside ``selected``.

    Attributes
    ----------
    xp : the array module.
    out_of_memory : what it raises when the card is full.
    n_processors : the card's streaming multiprocessors.
    """

    xp: Any
    out_of_memory: type[MemoryError]
    name: str
    n_processors: int

    def selected(self) -> AbstractContextManager[Any]:
        """Make this the calling thread's current card."""

    def holds(self, array: object) -> bool:
        """Whether ``array`` is an array of ``xp`` on this card."""

    def free_bytes(self) -> int:
        """The memory that ``xp`` can still allocate."""

    def launch(self, kernel: Kernel, n_blocks: int, arguments: Sequence[Argument]) -> None:
        """Queue a kernel, with arguments that calling it has checked."""

    def upload(self, block: np.ndarray) -> DeviceArray:
        """Queue a copy to the card, in C order. ``block`` may be changed at once."""

    def download(self, block: DeviceArray) -> Callable[[], np.ndarray]:
        """Queue a copy to pinned host memory, and return a function that waits for it."""

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the work queued so far."""
