"""Skip the tests that need what this platform lacks. Nothing is skipped on x86-64 Linux."""

import inspect
import re
import sys

import numpy as np
import pytest

HAS_EXTENDED_PRECISION = np.finfo(np.longdouble).eps < np.finfo(np.float64).eps
NO_EXTENDED_PRECISION = "The reference needs a longdouble that is wider than float64."
_EMULATOR_FIXTURES = {"gpu", "gpu_in_each_order", "emulated"}
# In the tests' own process, assert_accurate decides for itself by the result's dtype.
_USES_LONGDOUBLE = (
    r"(?s)longdouble|mpmath|error_bound|reference_gradients|worked_example|differences\("
    r"|run_python.*assert_accurate"
)


def _source_of(item):
    """The test's own text, and that of the functions of its module that it names."""
    if not hasattr(item, "function"):
        return ""
    own = inspect.getsource(item.function)
    helpers = (getattr(item.module, name, None) for name in set(re.findall(r"\w+", own)))
    local = (f for f in helpers if inspect.isfunction(f) and f.__module__ == item.module.__name__)
    return own + "".join(map(inspect.getsource, local))


def reason_to_skip(item, platform=sys.platform, has_extended_precision=HAS_EXTENDED_PRECISION):
    if platform == "linux" and has_extended_precision:
        return None
    source = _source_of(item)
    if not has_extended_precision and re.search(_USES_LONGDOUBLE, source):
        return NO_EXTENDED_PRECISION
    if platform == "win32" and re.search(r"os\.fork|os\.kill|chmod", source):
        return "Windows has no fork, signals or file modes."
    if platform == "linux" or item.get_closest_marker("gpu"):
        return None
    if re.search(r"/proc/|RLIMIT_AS", source):
        return "Only Linux has /proc, and enforces a limit on the address space."
    if item.path.parent.name == "cuda" or _EMULATOR_FIXTURES & {*getattr(item, "fixturenames", ())}:
        return "The CUDA emulator needs Linux, and g++ with its sanitizers."
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))
