import numpy as np
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("helpers", "reference", "emulator")
pytest_plugins = ["gpus", "routes"]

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
    return request.param


def pytest_addoption(parser):
    parser.addoption(
        "--no-gpu-pool", action="store_true", help="give each CuPy array its own allocation"
    )
