"""A real GPU, through CuPy. Importing this module imports CuPy."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import cupyx
import numpy as np

from skdist_kernels.cuda.compile import OPTIONS, cached_binary
from skdist_kernels.cuda.gpu import Argument, DeviceArray, Program, View
from skdist_kernels.cuda.launch import THREADS
from skdist_kernels.cuda.tensor_check import tensor_cores_are_accurate
from skdist_kernels.lazy import cached_property


def _build(source: str) -> bytes:
    # RawModule would add -ftz=true, which overrides any other setting.
    return cupy.cuda.compiler.compile_using_nvrtc(source, OPTIONS)[0]


class CupyGpu:
    """See :class:`skdist_kernels.cuda.gpu.Gpu`."""

    xp = cupy
    out_of_memory = cupy.cuda.memory.OutOfMemoryError

    def __init__(self, index: int) -> None:
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.n_processors: int = properties["multiProcessorCount"]
        self._index = index
        self._target = (properties["major"], properties["minor"], cupy.cuda.nvrtc.getVersion())
        self._functions: dict[str, Any] = {}
        self._lock = threading.Lock()
        with self.selected():
            self._copies = cupy.cuda.Stream(non_blocking=True)

    @cached_property
    def has_tensor_cores(self) -> bool:
        return self._target[0] >= 8 and tensor_cores_are_accurate(self)

    def selected(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self._index)

    def holds(self, array: Any) -> bool:
        # An empty array has no memory, and so no telling device.
        return isinstance(array, cupy.ndarray) and (
            not array.size or array.device.id == self._index
        )

    def free_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        limit = pool.get_limit()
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
            if kernel.source not in self._functions:
                module = cupy.cuda.Module()
                module.load(cached_binary(kernel.source, self._target, _build))
                self._functions[kernel.source] = module.get_function(kernel.name)
            return self._functions[kernel.source]

    def upload(self, block: np.ndarray) -> DeviceArray:
        # CuPy copies the block to a pinned buffer first, and keeps that until it has been sent.
        return cupy.array(np.ascontiguousarray(block))

    def download(self, block: DeviceArray) -> Callable[[], np.ndarray]:
        if not block.size:
            return block.get
        block = cupy.ascontiguousarray(block)
        pinned = cupyx.empty_pinned(block.shape, block.dtype)
        # On a stream of its own, the copy overlaps the kernels that are queued next.
        self._copies.wait_event(cupy.cuda.get_current_stream().record())
        block.get(stream=self._copies, out=pinned, blocking=False)
        done = self._copies.record()

        def wait() -> np.ndarray:
            done.synchronize()
            return pinned

        # Even if the caller is interrupted, neither buffer may return to its pool in mid-copy.
        weakref.finalize(wait, lambda *_: done.synchronize(), block, pinned).atexit = False
        return wait

    def mark(self) -> Callable[[], None]:
        return cupy.cuda.get_current_stream().record().synchronize
