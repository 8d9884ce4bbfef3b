"""The copy of fitted references that stays on a GPU between calls."""

from __future__ import annotations

import os
import threading
import weakref
from dataclasses import replace

import numpy as np

from skdist._core.problem import Problem
from skdist._costs import costs
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.operand import DenseOperand, Operand
from skdist._utils.chunking import gen_slices
from skdist_kernels.cuda.gpu import DeviceArray, Event, Gpu

_inherited: list[object] = []
"""What a forked child has dropped of its parent's. Even freeing it would call the driver."""


class ResidentRows:
    """Fitted rows on a GPU, which calls on any stream may read.

    A memory pool reuses a freed array at once, in the order of the stream that allocated it alone.
    So each call leaves an event on its own stream, and the array is freed only after all of them.
    """

    def __init__(self, gpu: Gpu, array: DeviceArray) -> None:
        self.gpu = gpu
        self.array = array
        self._pending_reads: list[Event] = []
        self._lock = threading.Lock()
        finalizer = weakref.finalize(self, _release, array, self._pending_reads, os.getpid())
        finalizer.atexit = False

    def record_read(self) -> None:
        """Keep the array until the work that is now queued on the current stream has ended."""
        event = self.gpu.record_event()
        with self._lock:
            unfinished = [earlier for earlier in self._pending_reads if not earlier.done]
            self._pending_reads[:] = [*unfinished, event]


def _release(array: DeviceArray, pending_reads: list[Event], owner_pid: int) -> None:
    """Wait for the reads of ``array``, which is freed when this function returns."""
    if os.getpid() != owner_pid:
        _inherited.append((array, pending_reads))
        return
    for event in pending_reads:
        event.synchronize()


class ResidentOperand(GpuOperand):
    """Resident rows as the operand of one call. It keeps them alive for as long as the call."""

    def __init__(self, rows: ResidentRows, name: str) -> None:
        super().__init__(rows.array, name)
        self._rows = rows

    def record_read(self) -> None:
        self._rows.record_read()


def with_resident_references(gpu: Gpu, problem: Problem) -> Problem:
    """Return the problem with its fitted references on the GPU, if they have a copy there.

    An eager fit makes the copy at once. Otherwise the second call on this GPU does.
    """
    prepared = problem.prepared
    references = problem.y
    if prepared is None or references is not prepared.operand:
        return problem
    if problem.spec.encode or not _can_be_copied_as_it_is(references):
        return problem

    # The key is absent before the first call, and its value is None while there is no copy.
    key = (ResidentRows, gpu)
    wants_copy = prepared.is_eager or key in prepared.derived
    resident = prepared.derived.setdefault(key, None)
    if wants_copy and (resident is None or len(resident.array) != references.n_rows):
        # The old copy is dropped first, to make room for the new one.
        del resident
        prepared.derived[key] = None
        resident = _upload(gpu, references)
        prepared.derived[key] = resident
    if resident is None:
        return problem

    operand = ResidentOperand(resident, references.name)
    if problem.x is references:
        return replace(problem, x=operand, y=operand)
    return replace(problem, y=operand)


def _can_be_copied_as_it_is(operand: Operand) -> bool:
    """Return whether an operand is a plain array, whose bytes a kernel can read."""
    if type(operand) is not DenseOperand:
        return False
    dtype = operand.dtype
    # CuPy has no arrays of longdouble or bfloat16.
    is_known_to_cupy = dtype.kind in "biuf" and dtype.type is not np.longdouble
    return is_known_to_cupy and dtype.isnative and operand.reads_in_place(dtype)


def _upload(gpu: Gpu, references: Operand) -> ResidentRows | None:
    """Copy the rows to the GPU, unless they would take the memory that searches need."""
    table = costs().cuda
    rows = references.data
    with gpu.selected():
        if rows.nbytes > gpu.free_bytes() * table.max_resident_free_memory_share:
            return None
        array = gpu.xp.empty(references.shape, references.dtype)
        rows_per_piece = table.resident_upload_bytes // rows[0].nbytes + 1
        for piece in gen_slices(0, references.n_rows, rows_per_piece):
            array[piece] = gpu.upload(rows[piece])
        # A later call may be on another stream, which would not wait for this one.
        gpu.record_event().synchronize()
    return ResidentRows(gpu, array)
