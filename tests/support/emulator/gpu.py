"""The product's own ``CupyGpu`` over the stand-in for CuPy, with kernels that run on the host."""

import ctypes
import os
import struct
import subprocess
import tempfile
import threading

import numpy as np

from emulator import build
from emulator.arrays import ArrayModule
from emulator.counts import Counts
from skdist_kernels.cuda.cupy_gpu import CupyGpu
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


class EmulatedGpu(CupyGpu):
    """A GPU with ``memory`` bytes, whose blocks and threads take their turns in ``order``.

    One that ``is_dry`` counts its launches and runs none of them, so it can take a job of any size.
    """

    n_processors = 2
    has_tensor_cores = True

    def __init__(self, order="shuffled", memory=2**30, index=0, is_dry=False):
        super().__init__(ArrayModule(index, memory, is_dry), index)
        self.order, self.cuda = order, self.xp.cuda
        self.launches, self.streams_used = [], set()

    def count(self, function, *args, **keywords):
        """Call a function, and return the ``Counts`` of what it asked of this GPU."""
        counts = self.cuda.counts = Counts()
        function(*args, **keywords)
        self.cuda.counts = Counts()
        return counts

    def launch(self, kernel, n_blocks, arguments):
        assert self.cuda.local.is_selected
        stream, views = self.cuda.get_current_stream(), [a for a in arguments if type(a) is View]
        writes = [view.array.memory for view in views if view.is_written]
        stream.enqueue([view.array.memory for view in views], writes)
        self.launches.append((kernel, n_blocks))
        self.cuda.counts.grids.append((kernel.name, n_blocks))
        self.streams_used.add(stream)
        if not self.xp.is_dry:
            _worker.run(kernel, self.order, n_blocks, arguments)

    def upload(self, block):
        assert isinstance(block, np.ndarray)
        return super().upload(block)

    def download(self, block):
        assert self.holds(block)
        return super().download(block)
