"""The emulator's side of ``skdist_kernels.cuda.gpu.Gpu``."""

import contextlib
import ctypes
import os
import struct
import subprocess
import tempfile
import threading

import numpy as np

from emulator import build
from emulator.arrays import ArrayModule, DeviceArray, OutOfMemoryError
from skdist_kernels.cuda.gpu import View

ORDERS = ("forward", "reverse", "shuffled")


class KernelFaultError(Exception):
    """A sanitizer, or the check of barriers, stopped a kernel."""


def _numbers(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def _sized(content):
    return _numbers(len(content)) + bytes(content)


def _extent(array):
    """Return the memory from an array's lowest element to its highest, and where element 0 is."""
    if not array.size:
        return bytearray(), 0
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
    before = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.itemsize
    return (ctypes.c_char * size).from_address(array.ctypes.data - before), before


class _Worker:
    """The process that runs kernels. It starts on first use, and again after a fault."""

    def __init__(self):
        self._process, self._lock, self._libraries = None, threading.Lock(), {}

    def run(self, kernel, order, n_blocks, arguments):
        with self._lock:
            if kernel.source not in self._libraries:
                self._libraries[kernel.source] = os.fsencode(build.library(kernel)) + b"\0"
            request = [_sized(self._libraries[kernel.source])]
            request.append(_numbers(ORDERS.index(order), n_blocks, len(arguments)))
            written = []
            for argument in arguments:
                if isinstance(argument, View):
                    memory, offset = _extent(argument.array.values)
                    request += [_sized(argument.packed(0).tobytes()), _sized(memory)]
                    request.append(_numbers(offset, argument.is_written))
                    written += [memory] * argument.is_written
                else:
                    request += [_sized(argument.tobytes()), _numbers(-1)]
            self._exchange(b"".join(request), written)

    def _exchange(self, request, written):
        if self._process is None:
            self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
            self._process = subprocess.Popen(
                [build.worker()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
            )
        # If the exchange is cut short, the next one must not meet the rest of its reply.
        process, self._process = self._process, None
        process.stdin.write(request)
        process.stdin.flush()
        if not process.stdout.read(1):
            process.communicate()
            with self._log as log:
                log.seek(0)
                raise KernelFaultError(log.read())
        for memory in written:
            process.stdout.readinto(memory)
        self._process = process


_worker = _Worker()


class EmulatedGpu:
    """A GPU with ``memory`` bytes, whose blocks and threads take their turns in ``order``."""

    name = "emulator"
    n_processors = 2
    has_tensor_cores = True
    out_of_memory = OutOfMemoryError

    def __init__(self, order="shuffled", memory=2**30, index=0):
        self.order, self.index, self.xp = order, index, ArrayModule(self, memory)
        self.launches, self.bytes_moved = [], 0
        self._local = threading.local()

    @contextlib.contextmanager
    def selected(self):
        before, self._local.is_selected = self.is_selected(), True
        try:
            yield
        finally:
            self._local.is_selected = before

    def is_selected(self):
        return getattr(self._local, "is_selected", False)

    def holds(self, array):
        return isinstance(array, DeviceArray) and array.xp is self.xp

    def free_bytes(self):
        return self.xp.capacity - self.xp.used

    def launch(self, kernel, n_blocks, arguments):
        assert self.is_selected()
        self.launches.append((kernel, n_blocks))
        _worker.run(kernel, self.order, n_blocks, arguments)

    def upload(self, block):
        assert self.is_selected()
        assert isinstance(block, np.ndarray)
        self.bytes_moved += block.nbytes
        return self.xp.asarray(np.ascontiguousarray(block))

    def download(self, block):
        assert self.is_selected()
        assert self.holds(block)
        self.bytes_moved += block.nbytes
        # Copying as late as a real GPU may shows up a buffer that is reused too early.
        return block.get

    def mark(self):
        return lambda: None
