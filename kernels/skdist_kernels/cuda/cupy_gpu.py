"""A GPU through CuPy. The module is passed in, so that the tests can pass an emulator of it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from skdist_kernels.cuda import whole_arrays
from skdist_kernels.cuda.compile import OPTIONS, cached_binary
from skdist_kernels.cuda.gpu import Argument, DeviceArray, Event, Lender, Program, View
from skdist_kernels.cuda.launch import THREADS
from skdist_kernels.cuda.tensor_check import tensor_cores_are_accurate
from skdist_kernels.lazy import bounded_cache, cached_property

if TYPE_CHECKING:
    from cupy.cuda import Function, MemoryPointer, Stream

_MIN_TENSOR_CORE_CAPABILITY = (8, 0)
"""The first compute capability with the instruction mma.m16n8k16, which src/panels.cuh uses."""


class CupyGpu:
    """The implementation of :class:`skdist_kernels.cuda.gpu.Gpu`, which documents the methods."""

    are_equal = whole_arrays.are_equal
    differs = whole_arrays.differs
    min_max = whole_arrays.min_max
    sums_by_label = whole_arrays.sums_by_label
    add = whole_arrays.add
    decay = whole_arrays.decay
    astype = whole_arrays.astype
    self_test = whole_arrays.self_test

    def __init__(self, cupy: ModuleType, index: int) -> None:
        self.xp = cupy
        self.index = index
        self.out_of_memory = cupy.cuda.memory.OutOfMemoryError
        self._cuda = cupy.cuda

        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.n_processors: int = properties["multiProcessorCount"]
        self.capability = (properties["major"], properties["minor"])

        self.uploaded_bytes = 0
        self._backlog_end: Event | None = None
        self._compile_target = (*self.capability, cupy.cuda.nvrtc.getVersion())
        self._cached_function = bounded_cache(self._load_function)
        self._load_lock = threading.Lock()
        self._lender: ContextVar[Lender | None] = ContextVar("lender", default=None)
        with self.selected():
            self._download_stream = cupy.cuda.Stream(non_blocking=True)

    @cached_property
    def has_tensor_cores(self) -> bool:
        return self.capability >= _MIN_TENSOR_CORE_CAPABILITY and tensor_cores_are_accurate(self)

    def selected(self) -> AbstractContextManager[object]:
        return self._cuda.Device(self.index)

    def borrowing(self, lender: Lender) -> AbstractContextManager[object]:
        with self.selected():
            stream = self._cuda.Stream.from_external(lender)
        return self._working_on(stream, lender)

    def current_context(self) -> Callable[[], AbstractContextManager[object]]:
        with self.selected():
            stream = self._cuda.get_current_stream()
        return partial(self._working_on, stream, self._lender.get())

    @contextmanager
    def _working_on(self, stream: Stream, lender: Lender | None) -> Iterator[None]:
        """Select this GPU, a stream and any lender's allocator, and then restore all three."""
        with self.selected(), ExitStack() as restorations:
            # At its end, ``with stream`` would go back to the stream of the enclosing ``with``, and
            # so lose one that the caller has chosen with ``use``.
            callers_stream = self._cuda.get_current_stream()
            restorations.callback(callers_stream.use)
            stream.use()
            if lender is not None:
                token = self._lender.set(lender)
                restorations.callback(self._lender.reset, token)
                allocator = partial(self._allocate_from, lender)
                restorations.enter_context(self._cuda.using_allocator(allocator))
            yield

    def _allocate_from(self, lender: Lender, n_bytes: int) -> MemoryPointer:
        try:
            address, owner = lender.allocate(n_bytes)
        except MemoryError:
            raise self.out_of_memory(n_bytes, 0) from None
        return self._foreign_pointer(address, n_bytes, owner)

    def _foreign_pointer(self, address: int, size: int, owner: object) -> MemoryPointer:
        memory = self._cuda.UnownedMemory(address, size, owner, self.index)
        return self._cuda.MemoryPointer(memory, 0)

    def wrap(
        self,
        address: int,
        size: int,
        owner: object,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...] | None,
    ) -> DeviceArray:
        return self.xp.ndarray(shape, dtype, self._foreign_pointer(address, size, owner), strides)

    def index_of(self, address: int) -> int:
        if not address:  # The array is empty.
            return self.index
        return self._cuda.runtime.pointerGetAttributes(address).device

    def holds(self, array: object) -> bool:
        if not isinstance(array, self.xp.ndarray):
            return False
        # An empty array has no memory, so its device says nothing.
        return not array.size or array.device.id == self.index

    def free_bytes(self) -> int:
        unallocated, _ = self._cuda.runtime.memGetInfo()
        lender = self._lender.get()
        if lender is not None:
            return unallocated + lender.cached_bytes()

        pool = self.xp.get_default_memory_pool()
        free = unallocated + pool.free_bytes()
        limit = pool.get_limit()
        if limit:
            return min(free, limit - pool.used_bytes())
        return free

    def launch(self, kernel: Program, n_blocks: int, arguments: Sequence[Argument]) -> None:
        # CuPy passes a NumPy array of one element by value, which is how a struct is passed.
        values = [
            argument.packed(argument.array.data.ptr) if isinstance(argument, View) else argument
            for argument in arguments
        ]
        with self._load_lock:
            function = self._cached_function(kernel.source, kernel.name)
        function((n_blocks,), (THREADS,), tuple(values))

    def _load_function(self, source: str, name: str) -> Function:
        """Compile a kernel, or read it from the disk. The function keeps its module loaded."""
        module = self._cuda.Module()
        module.load(cached_binary(source, self._compile_target, self._compile))
        return module.get_function(name)

    def _compile(self, source: str) -> bytes:
        # RawModule would add -ftz=true, which overrides any other setting.
        binary, _ = self._cuda.compiler.compile_using_nvrtc(source, OPTIONS)
        return binary

    def _pinned_like(self, block: np.ndarray | DeviceArray) -> np.ndarray:
        memory = self._cuda.alloc_pinned_memory(block.nbytes)
        return np.frombuffer(memory, block.dtype, block.size).reshape(block.shape)

    def upload(self, block: np.ndarray) -> DeviceArray:
        if not block.size:
            return self.xp.empty(block.shape, block.dtype)
        # CuPy would send pinned input without a copy, and the caller might change it in mid-send.
        staged = self._pinned_like(block)
        staged[...] = block
        self.uploaded_bytes += block.nbytes
        return self.xp.array(staged)

    def download(self, block: DeviceArray) -> Callable[[], np.ndarray]:
        if not block.size:
            return block.get
        source = self.xp.ascontiguousarray(block)
        pinned = self._pinned_like(block)
        # On a stream of its own, the copy overlaps the kernels that are queued next.
        self._download_stream.wait_event(self._cuda.get_current_stream().record())
        source.get(stream=self._download_stream, out=pinned, blocking=False)
        copy = _PendingCopy(self._download_stream.record(), source, pinned)
        return partial(self._wait_for, copy)

    def _wait_for(self, copy: _PendingCopy) -> np.ndarray:
        backlog_end = self._backlog_end
        if backlog_end is not None and not backlog_end.done:
            # Python sees no Ctrl-C inside the driver, but does while it waits for a thread.
            waiter = threading.Thread(target=self._wait_quietly, args=(copy,), daemon=True)
            waiter.start()
            waiter.join()
        copy.end.synchronize()
        return copy.values

    def _wait_quietly(self, copy: _PendingCopy) -> None:
        """Wait for a copy. The caller's own wait comes next, and raises any error of the GPU."""
        with suppress(RuntimeError), self.selected():
            copy.end.synchronize()

    def record_event(self) -> Event:
        return self._cuda.get_current_stream().record()

    def note_backlog(self, end: Event) -> None:
        self._backlog_end = end


class _PendingCopy:
    """A copy to the host, whose ``values`` are complete after the event ``end``."""

    def __init__(self, end: Event, source: DeviceArray, values: np.ndarray) -> None:
        self.end = end
        self.values = values
        # Even if the caller is interrupted, neither buffer may return to its pool in mid-copy.
        finalizer = weakref.finalize(self, _keep_until, end, source, values)
        finalizer.atexit = False


def _keep_until(event: Event, *buffers: object) -> None:
    """Wait for an event. The buffers are arguments only so that they live until then."""
    event.synchronize()
