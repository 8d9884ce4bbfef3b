"""The emulator must catch the faults that it is there to catch."""

import copy

import numpy as np
import pytest

from emulator import ORDERS, EmulatedGpu, KernelFaultError, RaceError
from gpus import put
from samples import normal
from skdist_kernels.cuda.tiles import tile_loop
from skdist_kernels.expression import X, Y, total
from skdist_kernels.formula import Formula

LOOP = tile_loop(Formula(total(abs(X - Y))), np.dtype(np.float64), 20)
XA, XB = normal(1, 70, 20), normal(1, 9, 20, seed=1)
EXACT = abs(XA[:, :, None] - XB[:, None]).sum(axis=3)


def is_right(order, old="", new=""):
    """Run the product's store kernel with one piece of its source replaced."""
    kernel = copy.copy(LOOP.kernel("store"))
    assert not old or kernel.source.count(old) == 1
    kernel.source = kernel.source.replace(old, new) if old else kernel.source
    gpu = EmulatedGpu(order)
    with gpu.selected():
        out, nothing = gpu.xp.empty(EXACT.shape, np.float64), gpu.xp.empty((1, 1, 0), np.float64)
        unused = [nothing] * 3 + [gpu.xp.empty((1, 1, 0), np.int32)] * 2
        no_flag = gpu.xp.empty((1, 1, 0), np.int64)
        kernel(gpu, 2, gpu.upload(XA), gpu.upload(XB), *unused, out, 0, no_flag, 0, 0, 0)
    return np.allclose(out.get(), EXACT, rtol=1e-13, atol=0)


@pytest.mark.parametrize("order", ORDERS)
def test_a_missing_barrier_is_caught(order):
    assert not is_right(order, "__syncthreads();  // The pages are whole", "//")
    assert is_right(order)


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        ("if (depth + f < count) ", "", "heap-buffer-overflow(.|\n)*READ"),
        ("wanted = real_columns & ", "wanted = ", "heap-buffer-overflow(.|\n)*WRITE"),
        ("start / DEPTH & 1", "start / DEPTH", "Sanitizer.* in Page.*put"),
        (
            "__syncthreads();  // The pages are free",
            "if (threadIdx.x) __syncthreads();//",
            "diverg",
        ),
    ],
    ids=["read past the row", "write past the matrix", "shared index", "divergent barrier"],
)
def test_a_fault_is_reported(old, new, report):
    with pytest.raises(KernelFaultError, match=report):
        is_right("forward", old, new)
    assert is_right("forward")


def test_the_launcher_checks_its_arguments():
    gpu, kernel = EmulatedGpu(), LOOP.kernel("store")
    good, narrow, words, flag = (put(gpu, np.zeros((1, 1, 1), dtype)) for dtype in "dfil")
    arguments = [good] * 5 + [words, words, good, 0, flag] + [0] * 3
    for bad in (narrow, good[0], np.zeros((1, 1, 1))):
        with pytest.raises(TypeError, match="store takes x"):
            kernel(gpu, 1, bad, *arguments[1:])
    with pytest.raises(TypeError, match="integer"):
        kernel(gpu, 1, *arguments[:-1], 0.5)
    with pytest.raises(ValueError, match="shorter"):
        kernel(gpu, 1, *arguments[:-1])
    kernel(gpu, 0, *arguments)
    assert not gpu.launches


def test_a_stream_that_does_not_wait_is_caught():
    gpu = EmulatedGpu()
    values, side = put(gpu, np.ones(3)), gpu.cuda.Stream()
    with gpu.selected(), side, pytest.raises(RaceError, match="neither waits"):
        values.get()
    side.wait_event(gpu.cuda.get_current_stream().record())
    with gpu.selected(), side:
        assert values.get().sum() == 3


def test_memory_that_is_freed_under_another_stream_is_caught():
    gpu = EmulatedGpu()
    values = put(gpu, np.ones(3))
    gpu.record_event().synchronize()
    with gpu.selected(), gpu.cuda.Stream():
        values += 1
    del values
    assert gpu.cuda.races


def test_pinned_memory_is_read_and_written_late():
    gpu = EmulatedGpu()
    pinned = np.frombuffer(gpu.cuda.alloc_pinned_memory(8))
    values = put(gpu, pinned)
    pinned[0] = 1
    with pytest.raises(RaceError, match="Pinned"):
        values.get()
    values.get(out=pinned, blocking=False)
    assert np.isnan(pinned[0])
    gpu.record_event().synchronize()
    assert pinned[0] == 0


def test_cupys_own_arithmetic_and_overlap_test_are_as_weak_as_the_real_ones():
    gpu = EmulatedGpu()
    tiny = put(gpu, np.float32([-1e-40, 0]))
    with gpu.selected():
        assert tiny.min().get() == (tiny + tiny).get()[0] == tiny.astype(float).get()[0] == 0
        assert gpu.xp.ascontiguousarray(tiny[::-1]).get()[1] < 0
    again = gpu.wrap(tiny.data.ptr + 4, 4, tiny, (1,), np.float32, None)
    assert gpu.xp.may_share_memory(tiny, tiny[1:])
    assert not gpu.xp.may_share_memory(tiny, again)
