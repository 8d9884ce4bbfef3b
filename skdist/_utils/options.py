"""The keyword options that every function shares."""

from __future__ import annotations

import math
import numbers
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])
"""Marks the memory of a bfloat16 tensor, for which NumPy has no dtype of its own."""
MIB = 2**20
_DEVICE = re.compile(r"auto|cpu|cuda(:[0-9]+)?")


class RawOptions(NamedTuple):
    """The options as the caller gave them. ``check_options`` turns them into ``Options``."""

    dtype: Any = None
    method: str = "auto"
    device: str = "auto"
    n_jobs: int | None = None
    working_memory: float | None = None
    progress: bool = False


class Options(NamedTuple):
    """The options, once checked."""

    dtype: np.dtype | None
    method: str
    device: str
    n_jobs: int | None
    working_memory: float
    progress: bool

    @property
    def budget(self) -> int:
        """``working_memory`` in bytes."""
        return int(self.working_memory * MIB)


def sklearn_setting(name: str, default: Any) -> Any:
    """A setting of scikit-learn's, which cannot have been changed unless it was imported."""
    get_config: Any = getattr(sys.modules.get("sklearn"), "get_config", dict)
    return get_config().get(name, default)


def is_instance(value: object, module: str, *names: str) -> bool:
    """Test for classes of an optional package without importing it."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n, ()) for n in names))


def is_integer(value: object) -> bool:
    return isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}.")


def check_count(name: str, value: Any, lowest: int = 1) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if value < lowest:
        raise ValueError(f"{name} must be at least {lowest}, got {value}.")
    return int(value)


def check_number(name: str, value: Any, *, positive: bool = False) -> float:
    """A real number that is not negative. Infinity passes."""
    wanted = "a positive number" if positive else "a non-negative number"
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (int, float, numbers.Real)):  # The first two are far quicker to test.
        raise TypeError(f"{name} must be {wanted}, got {value!r}.")
    try:
        number = float(value)
    except OverflowError:
        number = -math.inf if value < 0 else math.inf
    if not (number > 0 if positive else number >= 0):
        raise ValueError(f"{name} must be {wanted}, got {value}.")
    return number


def check_radius(radius: Any, signed: bool) -> Any:
    """Return ``radius`` unconverted, since a NumPy scalar compares in its own precision."""
    if isinstance(radius, np.ndarray):
        radius = radius[()]
    may_be_negative = signed and isinstance(radius, numbers.Real)
    if check_number("radius", abs(radius) if may_be_negative else radius) == math.inf:
        return math.inf if radius > 0 else -math.inf
    return radius


def _check_dtype(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        is_pytorchs = type(dtype).__module__ == "torch"
        checked = np.dtype(str(dtype).removeprefix("torch.") if is_pytorchs else dtype)
    except TypeError:
        raise TypeError(f"dtype must be float32, float64 or None, got {dtype!r}.") from None
    if checked not in (FLOAT32, FLOAT64):
        raise ValueError(f"dtype must be float32, float64 or None, got {checked}.")
    return checked


def check_options(
    dtype: Any, method: Any, device: Any, n_jobs: Any, working_memory: Any, progress: Any
) -> Options:
    if not isinstance(method, str) or method not in ("auto", "direct"):
        raise ValueError(f"method must be 'auto' or 'direct', got {method!r}.")
    if not isinstance(device, str) or not _DEVICE.fullmatch(device):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {device!r}.")
    if n_jobs is not None and (not is_integer(n_jobs) or n_jobs == 0):
        raise ValueError(
            f"n_jobs must be None, a number of threads, or -1 for all cores, got {n_jobs!r}."
        )
    if working_memory is None:
        working_memory = sklearn_setting("working_memory", None)
    if working_memory is None:
        working_memory = int(os.environ.get("SKLEARN_WORKING_MEMORY", "1024"))
    mebibytes = min(check_number("working_memory", working_memory, positive=True), 2.0**40)
    return Options(
        _check_dtype(dtype),
        method,
        device,
        None if n_jobs is None else int(n_jobs),
        mebibytes,
        check_flag("progress", progress),
    )
