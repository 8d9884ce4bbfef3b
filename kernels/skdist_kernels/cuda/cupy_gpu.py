"""A GPU through CuPy, which is passed in, so that the tests can pass an emulator of it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from skdist_kernels.cuda import whole_arrays
from skdist_kernels.cuda.compile import OPTIONS, cached_binary
from skdist_kernels.cuda.gpu import Argument, DeviceArray, Lender, Program, View
from skdist_kernels.cuda.launch import THREADS
from skdist_kernels.cuda.tensor_check import tensor_cores_are_accurate
from skdist_kernels.lazy import bounded_cache, cached_property


class CupyGpu:
    """See :class:`skdist_kernels.cuda.gpu.Gpu`."""

    are_equal = whole_arrays.are_equal
    min_max = whole_arrays.min_max
    add = whole_arrays.add
    decay = whole_arrays.decay
    astype = whole_arrays.astype
    self_test = whole_arrays.self_test

    def __init__(self, cupy: Any, index: int) -> None:
        self.xp, self._cuda, self.index = cupy, cupy.cuda, index
        self.out_of_memory = cupy.cuda.memory.OutOfMemoryError
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.n_processors: int = properties["multiProcessorCount"]
        self.capability = properties["major"], properties["minor"]
        self._target = (*self.capability, cupy.cuda.nvrtc.getVersion())
        self._loaded = bounded_cache(self._load)
        self._lock = threading.Lock()
        self._lender: ContextVar[Lender | None] = ContextVar("lender", default=None)
        with self.selected():
            self._copies = cupy.cuda.Stream(non_blocking=True)

    @cached_property
    def has_tensor_cores(self) -> bool:
        return self.capability >= (8, 0) and tensor_cores_are_accurate(self)

    def selected(self) -> AbstractContextManager[Any]:
        return self._cuda.Device(self.index)

    def borrowing(self, lender: Lender) -> AbstractContextManager[Any]:
        with self.selected():
            return self._working_on(self._cuda.Stream.from_external(lender), lender)

    def capture(self) -> Callable[[], AbstractContextManager[Any]]:
        with self.selected():
            return partial(self._working_on, self._cuda.get_current_stream(), self._lender.get())

    @contextmanager
    def _working_on(self, stream: Any, lender: Lender | None) -> Iterator[None]:
        with self.selected(), stream, ExitStack() as stack:
            if lender is not None:
                stack.callback(self._lender.reset, self._lender.set(lender))
                stack.enter_context(self._cuda.using_allocator(partial(self._borrow, lender)))
            yield

    def _borrow(self, lender: Lender, n_bytes: int) -> Any:
        try:
            address, owner = lender.allocate(n_bytes)
        except MemoryError:
            raise self.out_of_memory(n_bytes, 0) from None
        return self._pointer(address, n_bytes, owner)

    def _pointer(self, address: int, size: int, owner: object) -> Any:
        memory = self._cuda.UnownedMemory(address, size, owner, self.index)
        return self._cuda.MemoryPointer(memory, 0)

    def wrap(self, address: int, size: int, owner: object, *layout: Any) -> DeviceArray:
        shape, dtype, strides = layout
        return self.xp.ndarray(shape, dtype, self._pointer(address, size, owner), strides)

    def index_of(self, address: int) -> int:
        return self._cuda.runtime.pointerGetAttributes(address).device if address else self.index

    def holds(self, array: Any) -> bool:
        # An empty array has no memory, so its device says nothing.
        is_cupys = isinstance(array, self.xp.ndarray)
        return is_cupys and (not array.size or array.device.id == self.index)

    def free_bytes(self) -> int:
        free, lender = self._cuda.runtime.memGetInfo()[0], self._lender.get()
        if lender is not None:
            return free + lender.cached_bytes()
        pool = self.xp.get_default_memory_pool()
        free, limit = free + pool.free_bytes(), pool.get_limit()
        return min(free, limit - pool.used_bytes()) if limit else free

    def launch(self, kernel: Program, n_blocks: int, arguments: Sequence[Argument]) -> None:
        # CuPy passes a NumPy array of one element by value.
        values = [
            argument.packed(argument.array.data.ptr) if isinstance(argument, View) else argument
            for argument in arguments
        ]
        self._function(kernel)((n_blocks,), (THREADS,), tuple(values))

    def _function(self, kernel: Program) -> Any:
        with self._lock:
            return self._loaded(kernel.source, kernel.name)

    def _load(self, source: str, name: str) -> Any:
        """The function keeps its module loaded."""
        module = self._cuda.Module()
        module.load(cached_binary(source, self._target, self._build))
        return module.get_function(name)

    def _build(self, source: str) -> bytes:
        # RawModule would add -ftz=true, which overrides any other setting.
        return self._cuda.compiler.compile_using_nvrtc(source, OPTIONS)[0]

    def _pinned_like(self, block: Any) -> np.ndarray:
        memory = self._cuda.alloc_pinned_memory(block.nbytes)
        return np.frombuffer(memory, block.dtype, block.size).reshape(block.shape)

    def upload(self, block: np.ndarray) -> DeviceArray:
        if not block.size:
            return self.xp.empty(block.shape, block.dtype)
        # CuPy sends pinned memory as it is, and the caller's might change before that is done.
        staged = self._pinned_like(block)
        staged[...] = block
        return self.xp.array(staged)

    def download(self, block: DeviceArray) -> Callable[[], np.ndarray]:
        if not block.size:
            return block.get
        block, pinned = self.xp.ascontiguousarray(block), self._pinned_like(block)
        # On a stream of its own, the copy overlaps the kernels that are queued next.
        self._copies.wait_event(self._cuda.get_current_stream().record())
        block.get(stream=self._copies, out=pinned, blocking=False)
        done = self._copies.record()

        def wait() -> np.ndarray:
            done.synchronize()
            return pinned

        # Even if the caller is interrupted, neither buffer may return to its pool in mid-copy.
        weakref.finalize(wait, lambda *_: done.synchronize(), block, pinned).atexit = False
        return wait

    def mark(self) -> Callable[[], None]:
        return self._cuda.get_current_stream().record().synchronize
