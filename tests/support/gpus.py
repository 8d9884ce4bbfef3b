"""Fixtures that put the library on a GPU: the emulator, or under the gpu marker a real one."""

import numpy as np
import pytest

from emulator import ORDERS, EmulatedGpu
from skdist._inputs import devices

CUDA = {"device": "cuda"}
TINY = {"device": "cuda", "working_memory": 1e-3}  # Blocks of one tile.

# Sections for ``changed_costs``, which open a route at sizes that the emulator can afford.
SMALL_PRODUCTS = {"cuda_forms": {"min_expanded_terms": 0}}
ANY_PRODUCTS = {
    "cuda_forms": {
        "min_expanded_terms": 0,
        "min_expanded_features": 0,
        "min_expanded_rows": 0,
        "max_recomputed_share": 1,
    }
}
ANY_PRODUCTS_ON_ORDINARY_CORES = {
    "cuda_forms": ANY_PRODUCTS["cuda_forms"] | {"min_split_product_features": 2**62}
}
ANY_PREFILTER = {
    "cuda": {
        "prefilter_min_references_per_neighbor": 0,
        "prefilter_min_query_instructions": 0,
        "prefilter_min_call_instructions": 0,
    }
}

_REAL = pytest.param("real", marks=pytest.mark.gpu)


def install(monkeypatch, *gpus):
    """Make these the machine's GPUs, or the reasons why they do not work."""
    monkeypatch.setattr(devices, "_found", dict(enumerate(gpus)))
    return gpus[0]


def _gpu(request, monkeypatch):
    if request.param != "real":
        return install(monkeypatch, EmulatedGpu(request.param))
    gpu = devices.require_gpu(0)
    # The largest tiles would otherwise run only on matrices too large for the reference.
    monkeypatch.setattr(gpu, "n_processors", EmulatedGpu.n_processors)
    if request.config.getoption("--no-gpu-pool"):
        gpu.xp.cuda.set_allocator(None)
    return gpu


def _checked(gpu):
    yield gpu
    assert not (isinstance(gpu, EmulatedGpu) and gpu.cuda.races)


@pytest.fixture(params=["shuffled", _REAL])
def gpu(request, monkeypatch):
    yield from _checked(_gpu(request, monkeypatch))


@pytest.fixture(params=[*ORDERS, _REAL])
def gpu_in_each_order(request, monkeypatch):
    yield from _checked(_gpu(request, monkeypatch))


@pytest.fixture
def emulated(monkeypatch):
    """For tests that look inside the GPU."""
    yield from _checked(install(monkeypatch, EmulatedGpu()))


def put(gpu, array):
    """Copy to the GPU, keeping C or Fortran order."""
    with gpu.selected():
        return gpu.xp.asarray(np.asarray(array))


def get(gpu, result):
    """Copy a result that must be on the GPU, or a tuple of them, to the host."""
    if isinstance(result, tuple):
        return tuple(get(gpu, part) for part in result)
    assert gpu.holds(result)
    return result.get()
