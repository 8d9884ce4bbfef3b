"""A stand-in for ``cupy.cuda``: the current device, stream and allocator, and memory."""

import contextlib
import ctypes
import threading
import weakref
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from emulator.counts import Counts
from emulator.streams import LOCK, Stream
from skdist_kernels.lazy import cached_property

_ADDRESSES = weakref.WeakValueDictionary()


class OutOfMemoryError(MemoryError):
    pass


class PinnedMemory(bytearray):
    pass


def is_pinned(host):
    while isinstance(host, np.ndarray | memoryview):
        host = host.base if isinstance(host, np.ndarray) else host.obj
    return isinstance(host, PinnedMemory)


class History:
    """The last write, and the last use, of some memory by each stream."""

    def __init__(self):
        self.writes, self.uses = {}, {}


class Memory:
    def __init__(self, cuda, ptr, size, owner, history):
        self.cuda, self.ptr, self.size, self.owner, self.history = cuda, ptr, size, owner, history
        self.bytes = (ctypes.c_char * size).from_address(ptr) if size else bytearray()
        _ADDRESSES[id(self)] = self


def memory_at(address):
    return next(each for each in list(_ADDRESSES.values()) if 0 <= address - each.ptr < each.size)


class _ThreadState(threading.local):
    is_selected = False
    stream = None
    entered_streams = ()
    allocator = None


class Cuda:
    """One GPU, whose pool has ``capacity`` bytes. ``races`` lists those found on freeing memory."""

    memory = SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
    nvrtc = SimpleNamespace(getVersion=lambda: (13, 0))
    alloc_pinned_memory = PinnedMemory

    def __init__(self, index, capacity):
        self.index, self.capacity, self.used, self.peak = index, capacity, 0, 0
        self.local, self.host_clock, self.races = _ThreadState(), {}, []
        self._streams, self._foreign = {}, defaultdict(History)
        self.counts = Counts()
        self._default = self.Stream()
        properties = {"name": b"emulator", "multiProcessorCount": 2, "major": 9, "minor": 0}
        self.runtime = SimpleNamespace(
            getDeviceProperties=lambda index: properties,
            memGetInfo=lambda: (self.capacity - self.used, self.capacity),
            pointerGetAttributes=lambda at: SimpleNamespace(device=memory_at(at).cuda.index),
        )
        self.Stream.from_external = lambda other: self._streams[other.__cuda_stream__()[1]]

    @cached_property
    def Stream(self):
        def new_stream(non_blocking=True):
            stream = Stream(self)
            return self._streams.setdefault(stream.ptr, stream)

        return new_stream

    def Device(self, index):
        assert index == self.index
        return _Device(self)

    def get_current_stream(self):
        return self.local.stream or self._default

    @contextlib.contextmanager
    def using_allocator(self, allocator):
        before, self.local.allocator = self.local.allocator, allocator
        try:
            yield
        finally:
            self.local.allocator = before

    def UnownedMemory(self, ptr, size, owner, device_id):
        assert device_id == self.index
        return Memory(self, ptr, size, owner, self._foreign[ptr] if size else History())

    def MemoryPointer(self, memory, offset):
        return SimpleNamespace(mem=memory, ptr=memory.ptr + offset)

    def alloc(self, size):
        if self.local.allocator is not None:
            return self.local.allocator(size)
        with LOCK:
            if self.used + size > self.capacity:
                raise OutOfMemoryError(f"Out of memory allocating {size} bytes.")
            self.used += size
            self.peak = max(self.peak, self.used)
        owner = np.zeros(size, np.uint8)
        memory = Memory(self, owner.ctypes.data, size, owner, History())
        weakref.finalize(memory, self._free, size, self.get_current_stream(), memory.history)
        return self.MemoryPointer(memory, 0)

    def _free(self, size, stream, history):
        # A pool hands the memory out again at once, on the stream that allocated it.
        with LOCK:
            self.used -= size
            if not stream.follows(history.uses):
                self.races.append("Memory went back to the pool while another stream used it.")


class _Device:
    def __init__(self, cuda):
        self.id, self._local = cuda.index, cuda.local

    def __enter__(self):
        self._before, self._local.is_selected = self._local.is_selected, True

    def __exit__(self, *error):
        self._local.is_selected = self._before
