import gc
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# It is read when skdist is imported, here and in the processes that the tests start.
os.environ["SKDIST_CHECK_KERNELS"] = "1"

# The workers fill every core, so a peer's idle threads must sleep and not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# A full collection walks all of PyTorch and every compiled kernel, and compiling sets off many.
gc.set_threshold(*gc.get_threshold()[:2], 300)

pytest.register_assert_rewrite("helpers", "reference", "emulator")
pytest_plugins = ["gpus", "platforms", "routes"]

# A first call compiles, so no example can be held to a deadline.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture(params=["auto", "direct"])
def method(request):
    """Small calls take the fast path with one method, and the general path with the other."""
    from costs import changed_costs  # It imports skdist, which must wait for the settings above.

    with changed_costs(fast_path={"is_enabled": request.param == "auto"}):
        yield request.param


@pytest.fixture(scope="module", autouse=True)
def thread_limits_are_restored():
    """A limit that one module left behind would keep all later tests off the threaded routes."""

    def limits():
        return {name: value for name, value in os.environ.items() if name.endswith("_NUM_THREADS")}

    before = limits()
    yield
    assert limits() == before


def pytest_collection_finish():
    """What has been imported by now lives to the end, so no collection need walk it again."""
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption(
        "--no-gpu-pool", action="store_true", help="give each CuPy array its own allocation"
    )
