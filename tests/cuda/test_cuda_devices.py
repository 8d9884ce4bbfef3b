"""Which device a call runs on, what it says when there is none, and the memory that it takes."""

import sys
from types import SimpleNamespace

import dask.array
import numpy as np
import pytest

import skdist
from costs import changed_costs
from emulator import EmulatedGpu, KernelFaultError
from gpus import ANY_PRODUCTS, get, install, put
from helpers import FUNCTIONS, assert_same_bits, outputs, rejected, run_python
from samples import normal
from skdist._inputs import devices
from skdist_kernels.cuda.compile import cached_binary

X = normal(6, 3)


class _CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


def _cupy(driver=13000, count=1, status=0):
    def count_devices():
        if status:
            raise _CudaError(status)
        return count

    runtime = SimpleNamespace(
        driverGetVersion=lambda: driver, getDeviceCount=count_devices, CUDARuntimeError=_CudaError
    )
    return SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))


@pytest.fixture
def unprobed(monkeypatch):
    monkeypatch.setattr(devices, "_found", {})
    monkeypatch.setattr(devices, "_was_started", False)


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize(
    ("cupy", "device", "words"),
    [
        (None, "cuda", ["CuPy is not installed", "pip install"]),
        (_cupy(driver=0), "cuda", ["No NVIDIA driver", "Install"]),
        (_cupy(status=100), "cuda", ["no CUDA device 0", "CUDA_VISIBLE_DEVICES"]),
        (_cupy(count=0), "cuda:3", ["no CUDA device 3", "shows 0"]),
        (_cupy(status=35), "cuda", ["status 35", "driver is as new"]),
    ],
)
def test_what_is_missing_is_named(monkeypatch, capsys, cupy, device, words):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with rejected(*words, error=RuntimeError):
        skdist.pdist(X, device=device)
    assert_same_bits(skdist.pdist(X, n_jobs=1), skdist.pdist(X, device="cpu"))
    skdist.show_versions()
    assert f"GPU: none. {devices.find_gpu()}\n" in capsys.readouterr().out


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("flushes", [False, True])
def test_the_probe_runs_once_and_checks_its_answer(monkeypatch, capsys, flushes):
    gpu = EmulatedGpu()
    if flushes:
        gpu.download = lambda block: lambda: block.get().round(30)
    monkeypatch.setattr(devices, "_open", lambda index: gpu)
    skdist.show_versions()
    skdist.show_versions()
    assert ("test kernel gave" if flushes else "GPU: emulator") in capsys.readouterr().out
    assert len(gpu.launches) == 1


def test_small_calls_import_nothing_for_the_gpu():
    run_python("""
        import sys, numpy, skdist
        skdist.cdist(numpy.eye(3), numpy.eye(3), n_jobs=1)
        assert not skdist._inputs.devices._found
        assert not [name for name in sys.modules if "cupy" in name or "kernels.cuda" in name]
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork.")
def test_a_forked_child_keeps_off_the_gpu():
    run_python("""
        import os, numpy, pytest, skdist
        from skdist._inputs import devices as GPUs
        GPUs._found[0], GPUs._was_started = object(), True
        if os.fork():
            assert os.wait()[1] == 0
        else:
            assert skdist.cdist([[0.0]], [[2.0]]) == 2
            with pytest.raises(RuntimeError, match="fork.*spawn"):
                skdist.cdist([[0.0]], [[2.0]], device="cuda")
    """)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_function_goes_to_the_gpu_that_is_named(monkeypatch, function):
    first, second = EmulatedGpu(), EmulatedGpu(index=1)
    install(monkeypatch, first, second)
    expected = outputs(function, X, X[::-1], device="cpu")
    assert not second.launches
    for pair in zip(outputs(function, X, X[::-1], device="cuda:1"), expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=2e-13)
    assert second.launches
    assert not first.launches


def test_arrays_stay_on_their_own_gpu(monkeypatch):
    first, second = EmulatedGpu(), EmulatedGpu(index=1)
    install(monkeypatch, first, second)
    held = put(second, X)
    for device in ("auto", "cuda", "cuda:1"):
        assert second.holds(skdist.cdist(held, held[:2], "cityblock", device=device))
    assert second.cuda.counts.downloaded_bytes == 0
    with rejected("another GPU"):
        skdist.pdist(held, device="cuda:0")
    with rejected("XA and XB are on different GPUs"):
        skdist.cdist(put(first, X), held)


def test_a_function_of_two_rows_says_that_it_cannot_run_there(emulated):
    with rejected("cannot run on a GPU", "Metric"):
        skdist.pdist(X, lambda a, b: 0.0, device="cuda")


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_host_arrays_stay_on_the_cpu_under_auto(monkeypatch, function):
    monkeypatch.setattr(devices, "_probe", lambda index: pytest.fail("A GPU was looked for."))
    rows = normal(1500, 256, dtype=np.float32)
    expected = outputs(function, rows, rows[::-1], "canberra", device="cpu")
    assert_same_bits(outputs(function, rows, rows[::-1], "canberra"), expected)


def test_a_fault_is_not_hidden_behind_the_cpu(emulated):
    def launch(*arguments):
        raise KernelFaultError

    emulated.launch = launch
    with pytest.raises(KernelFaultError):
        skdist.pairwise_distances(X, device="cuda")


@pytest.mark.parametrize("function", ["cdist", "radius_neighbors"])
def test_a_result_may_exceed_the_gpu(monkeypatch, function):
    rows, expected = normal(300, 2), None
    for memory in (2**30, 2**19):
        gpu = install(monkeypatch, EmulatedGpu(memory=memory))
        result = outputs(function, rows, rows[::-1], "cityblock", device="cuda")
        assert_same_bits(result, expected or result)
        expected = result
    assert gpu.cuda.used == 0


def test_an_input_may_exceed_the_gpu(monkeypatch):
    gpu = install(monkeypatch, EmulatedGpu(memory=2**17))
    queries, references = normal(3, 20), normal(1000, 20, seed=1)
    assert references.nbytes > gpu.cuda.capacity
    found = skdist.kneighbors(queries, references, 1, metric="cityblock", device="cuda")
    assert_same_bits(found[1][:, 0], abs(queries[:, None] - references).sum(axis=2).argmin(axis=1))


def test_scratch_stays_within_working_memory(emulated):
    rows = normal(520, 4)
    skdist.cdist(rows, rows[::-1], "cosine", device="cuda", working_memory=1)
    assert 0 < emulated.cuda.peak <= 2**20 < len(rows) ** 2 * rows.itemsize


def test_blocks_shrink_when_the_gpu_has_less_than_it_says(emulated):
    rows = normal(300, 2)
    expected = skdist.cdist(rows, rows[::-1], device="cuda")
    emulated.cuda.capacity, emulated.free_bytes = expected.nbytes - 1, lambda: 2**30
    assert_same_bits(skdist.cdist(rows, rows[::-1], device="cuda"), expected)


def test_a_result_too_large_for_the_gpu(monkeypatch):
    gpu = install(monkeypatch, EmulatedGpu(memory=2**16))
    with rejected("100, 100", "GiB", "host arrays", "chunked", error=MemoryError):
        skdist.pairwise_distances(put(gpu, normal(100, 2)))


def test_self_distances_visit_one_triangle(emulated):
    rows, counts = normal(256, 2), []
    for other in (rows[::-1], rows.copy()):
        emulated.launches.clear()
        skdist.cdist(rows, other, "cityblock", device="cuda", working_memory=1e-3)
        counts.append(sum(kernel.name == "store" for kernel, _ in emulated.launches))
    assert counts == [4, 3]


@pytest.mark.parametrize("options", [{}, {"working_memory": 1e-3}])
def test_equal_operands_on_a_gpu_are_recognised_there(gpu, options):
    """The expanded form is not symmetric to the bit, so only a mirrored triangle is."""
    rows = normal(2, 140, 30, dtype=np.float32)
    changed = rows.copy()
    changed[-1, -1, -1] += 1
    held = put(gpu, rows)
    with changed_costs(**ANY_PRODUCTS):
        expected = get(gpu, skdist.cdist(held, held))
        assert_same_bits(get(gpu, skdist.cdist(held, put(gpu, rows), **options)), expected)
        found = get(gpu, skdist.cdist(held, put(gpu, changed), **options))
    assert_same_bits(expected, expected.swapaxes(1, 2))
    np.testing.assert_allclose(found, skdist.cdist(rows, changed), rtol=1e-5)


def test_an_interrupt_leaves_little_queued_and_the_next_call_works(emulated):
    rows, queued = normal(400, 1), []

    def interrupt():
        queued.append(sum(kernel.name == "nearest" for kernel, _ in emulated.launches))
        raise KeyboardInterrupt

    emulated.record_event = lambda: SimpleNamespace(synchronize=interrupt)
    with pytest.raises(KeyboardInterrupt):
        skdist.kneighbors(rows, None, 1, working_memory=1e-3, device="cuda")
    assert queued == [2]
    assert emulated.holds(skdist.pdist(put(emulated, rows[:3])))


def test_a_dask_array_does_not_mix_with_one_on_a_gpu(emulated):
    with rejected("Dask", "GPU", error=TypeError):
        skdist.cdist(dask.array.from_array(X), put(emulated, X))


def test_the_progress_bar_ends_at_its_total(emulated, capsys):
    skdist.pdist(put(emulated, X), progress=True)
    assert "100%" in capsys.readouterr().err


def test_compiled_kernels_are_kept_and_rebuilt_if_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    built = []

    def load(target="sm_90"):
        return cached_binary("text", target, lambda source: built.append(source) or b"binary")

    assert (load(), load(), len(built)) == (b"binary", b"binary", 1)
    (entry,) = tmp_path.glob("skdist/*")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (load(), load(), len(built)) == (b"binary", b"binary", 2)
    assert (load("sm_80"), len(built)) == (b"binary", 3)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(entry))  # Nothing can be written below a file.
    assert (load(), len(built)) == (b"binary", 4)
