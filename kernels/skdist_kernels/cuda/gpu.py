"""The interface of a GPU: all that the library asks of one. ``cupy_gpu`` implements it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import cupy

DeviceArray: TypeAlias = "cupy.ndarray"
"""An array in the memory of a GPU."""

_VIEW_STRUCT = struct.Struct("Q6q")
"""The struct ``View`` of src/views.cuh: a pointer, three lengths and three strides."""
_VIEW_DTYPE = np.dtype(f"V{_VIEW_STRUCT.size}")


class View(NamedTuple):
    """A kernel's argument that is an array of shape (items, rows, columns)."""

    array: DeviceArray
    is_written: bool

    def packed(self, address: int) -> np.ndarray:
        """Return the bytes of the kernel's struct, with the first element at ``address``."""
        # The axes are spelled out, as this runs dozens of times in a call of 100 microseconds.
        n_items, n_rows, n_columns = self.array.shape
        item_bytes, row_bytes, column_bytes = self.array.strides
        itemsize = self.array.itemsize
        # An axis of length 1 gets the stride 0, which makes it broadcast.
        item_stride = item_bytes // itemsize if n_items > 1 else 0
        row_stride = row_bytes // itemsize if n_rows > 1 else 0
        column_stride = column_bytes // itemsize if n_columns > 1 else 0
        content = _VIEW_STRUCT.pack(
            address, n_items, n_rows, n_columns, item_stride, row_stride, column_stride
        )
        return np.frombuffer(content, _VIEW_DTYPE)


Argument = View | np.generic
"""An argument of a kernel: an array, or a number of the exact type that the kernel takes."""


class ValueRange(NamedTuple):
    """The least and the greatest of 0 and an array's numbers, and whether it also holds NaN."""

    low: float
    high: float
    has_nan: bool


class Program(Protocol):
    """CUDA source text, and the name of the kernel in it."""

    name: str
    source: str


class Event(Protocol):
    """A point in the work of a stream."""

    @property
    def done(self) -> bool:
        """Whether all the work before this point has ended."""

    def synchronize(self) -> None:
        """Block the calling thread until all the work before this point has ended."""


class Lender(Protocol):
    """Another library, whose stream and memory the kernels use while they work on its arrays."""

    def __cuda_stream__(self) -> tuple[int, int]:
        """Return the version of CUDA's stream protocol, and the stream's handle."""

    def allocate(self, n_bytes: int) -> tuple[int, object]:
        """Return an address, and an owner that frees it when dropped, or raise MemoryError."""

    def cached_bytes(self) -> int:
        """Return the memory that the library holds on the GPU, but does not use."""


class Gpu(Protocol):
    """One GPU. Work is queued in order on the current stream, and only inside ``selected``.

    Attributes
    ----------
    xp : module
        The array module, which is CuPy.
    out_of_memory : type
        The exception that ``xp`` raises when the GPU is full.
    name : str
        The name of the model.
    n_processors : int
        The number of streaming multiprocessors.
    uploaded_bytes : int
        The total size of all uploads so far. Each holds pinned memory until it has run.
    """

    xp: ModuleType
    out_of_memory: type[MemoryError]
    name: str
    n_processors: int
    uploaded_bytes: int

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has tensor cores that the kernels can use. The first look may compile."""

    # The current device, stream and allocator.

    def selected(self) -> AbstractContextManager[object]:
        """Return a context in which this is the calling thread's current GPU."""

    def borrowing(self, lender: Lender) -> AbstractContextManager[object]:
        """Return a context that selects this GPU, with another library's stream and allocator."""

    def current_context(self) -> Callable[[], AbstractContextManager[object]]:
        """Return a way to select this GPU on any thread, with this thread's stream and memory."""

    # Memory.

    def wrap(
        self,
        address: int,
        size: int,
        owner: object,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...] | None,
    ) -> DeviceArray:
        """View ``size`` bytes of another library's memory as an array, which keeps ``owner``."""

    def index_of(self, address: int) -> int:
        """Return the index of the GPU, this one or another, that holds an address."""

    def holds(self, array: object) -> bool:
        """Return whether ``array`` is an array of ``xp`` on this GPU."""

    def free_bytes(self) -> int:
        """Return the memory that ``xp`` can still allocate."""

    # Work on the current stream.

    def launch(self, kernel: Program, n_blocks: int, arguments: Sequence[Argument]) -> None:
        """Queue a kernel. ``Kernel.__call__`` has checked the arguments."""

    def upload(self, block: np.ndarray) -> DeviceArray:
        """Queue a copy to the GPU, in C order. ``block`` may be changed at once."""

    def download(self, block: DeviceArray) -> Callable[[], np.ndarray]:
        """Queue a copy to pinned host memory, and return a function that waits for it."""

    def record_event(self) -> Event:
        """Return an event that follows the work queued so far."""

    def note_backlog(self, end: Event) -> None:
        """Say that long work is queued up to ``end``, so that a wait must let Ctrl-C through."""

    # The functions of ``whole_arrays``. They are methods so that a caller which only holds a GPU's
    # array need not import the CUDA kernels. Each selects the GPU itself.

    def are_equal(
        self, a: DeviceArray, b: DeviceArray, dtypes: tuple[str, str], equal_nan: bool
    ) -> bool: ...

    def differs(
        self, a: DeviceArray, b: DeviceArray, dtypes: tuple[str, str], equal_nan: bool
    ) -> DeviceArray: ...

    def min_max(self, array: DeviceArray) -> Callable[[], ValueRange]: ...

    def sums_by_label(
        self, values: DeviceArray, labels: DeviceArray, n_labels: int
    ) -> DeviceArray: ...

    def add(self, values: DeviceArray, terms: DeviceArray) -> None: ...

    def decay(self, values: DeviceArray, rate: float) -> None: ...

    def astype(self, values: DeviceArray, dtype: np.dtype) -> DeviceArray: ...

    def self_test(self) -> None: ...
