"""The keyword options that every function shares, and the checks of simple arguments."""

from __future__ import annotations

import math
import numbers
import os
import re
import sys
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

import numpy as np

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])
"""Marks the memory of a bfloat16 tensor, for which NumPy has no dtype of its own."""

MIB = 2**20

_DEVICE_PATTERN = re.compile(r"auto|cpu|cuda(:[0-9]+)?")

_DEFAULT_WORKING_MEMORY = 1024
"""scikit-learn's default, in MiB."""
_MIN_WORKING_MEMORY = 1 / MIB
"""One byte, in MiB. Like any budget that is smaller than a tile, it gives one tile."""
_MAX_WORKING_MEMORY = 2.0**40
"""A larger value, such as infinity, is lowered to this, whose bytes fit a 64-bit integer."""

Radius: TypeAlias = float | np.number
"""A checked radius. A NumPy scalar is kept as it is, since it compares in its own precision."""


class RawOptions(NamedTuple):
    """The options as the caller gave them. ``check_options`` turns them into ``Options``."""

    dtype: Any = None
    method: str = "auto"
    device: str = "auto"
    n_jobs: int | None = None
    working_memory: float | None = None
    progress: bool = False


OptionValues: TypeAlias = tuple[Any, str, str, int | None, float | None, bool]
"""The fields of ``RawOptions`` in any tuple.

A public function hands a plain tuple to the fast path, because building a named one would add
noticeably to the time of the smallest call.
"""


class Options(NamedTuple):
    """The options once they are checked, with scikit-learn's ``working_memory`` filled in."""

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
    """Return a setting of scikit-learn's, without importing it.

    No setting can have been changed unless scikit-learn has been imported.
    """
    get_config = getattr(sys.modules.get("sklearn"), "get_config", None)
    if get_config is None:
        return default
    return get_config().get(name, default)


def is_instance(value: object, module: str, *names: str) -> bool:
    """Test for the named classes of an optional package, without importing it."""
    loaded = sys.modules.get(module)
    if loaded is None:
        return False
    classes = tuple(getattr(loaded, name, ()) for name in names)
    return isinstance(value, classes)


def is_integer(value: object) -> bool:
    """Return whether a value is an integer of Python or NumPy. A bool is not."""
    return isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)


def check_flag(name: str, value: object) -> bool:
    """Return an argument that must be True or False."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise unless an argument is one of some strings."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}.")


def check_count(name: str, value: Any, lowest: int = 1) -> int:
    """Return an argument that must be an integer of at least ``lowest``."""
    if type(value) is not int and not is_integer(value):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if value < lowest:
        raise ValueError(f"{name} must be at least {lowest}, got {value}.")
    return int(value)


def check_number(name: str, value: object, *, positive: bool = False) -> float:
    """Return an argument that must be a real number and not negative. Infinity is accepted."""
    wanted = "a positive number" if positive else "a non-negative number"
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    # int and float are real numbers too, but are far quicker to test for.
    if not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be {wanted}, got {value!r}.")
    try:
        number = float(value)
    except OverflowError:
        number = -math.inf if value < 0 else math.inf
    # NaN fails both comparisons.
    is_in_range = number > 0 if positive else number >= 0
    if not is_in_range:
        raise ValueError(f"{name} must be {wanted}, got {value}.")
    return number


def check_radius(radius: Any, signed: bool, name: str = "radius") -> Radius:
    """Return one radius, which may be negative only under a metric whose values are ``signed``."""
    if isinstance(radius, np.ndarray):
        radius = radius[()]
    if signed and isinstance(radius, numbers.Real):
        size = check_number(name, abs(radius))
    else:
        size = check_number(name, radius)
    if size == math.inf:
        # The radius may be an integer that no float can hold.
        return math.inf if radius > 0 else -math.inf
    return radius


def _check_dtype(dtype: Any) -> np.dtype | None:
    """Return the option ``dtype`` as NumPy's. The caller may have given one of PyTorch's."""
    if dtype is None:
        return None
    is_from_pytorch = type(dtype).__module__ == "torch"
    try:
        checked = np.dtype(str(dtype).removeprefix("torch.") if is_from_pytorch else dtype)
    except TypeError:
        raise TypeError(f"dtype must be float32, float64 or None, got {dtype!r}.") from None
    if checked not in (FLOAT32, FLOAT64):
        raise ValueError(f"dtype must be float32, float64 or None, got {checked}.")
    return checked


def _check_n_jobs(n_jobs: int | None) -> int | None:
    if n_jobs is None:
        return None
    if not is_integer(n_jobs) or n_jobs == 0:
        raise ValueError(
            f"n_jobs must be None, a number of threads, or -1 for all cores, got {n_jobs!r}."
        )
    return int(n_jobs)


def default_working_memory() -> float:
    """Return scikit-learn's setting ``working_memory`` as a positive number of MiB.

    scikit-learn takes a setting of 0 or less to mean as little memory as it can work with.
    """
    setting = sklearn_setting("working_memory", None)
    if setting is None:
        setting = int(os.environ.get("SKLEARN_WORKING_MEMORY", _DEFAULT_WORKING_MEMORY))
    if isinstance(setting, (int, float, numbers.Real)) and setting <= 0:
        return _MIN_WORKING_MEMORY
    return check_number("working_memory", setting, positive=True)


def _check_working_memory(working_memory: float | None) -> float:
    if working_memory is None:
        mebibytes = default_working_memory()
    else:
        mebibytes = check_number("working_memory", working_memory, positive=True)
    return min(mebibytes, _MAX_WORKING_MEMORY)


def check_options(options: OptionValues) -> Options:
    """Return the options in their plain form, or raise an error that names the wrong one."""
    dtype, method, device, n_jobs, working_memory, progress = options
    if not isinstance(method, str) or method not in ("auto", "direct"):
        raise ValueError(f"method must be 'auto' or 'direct', got {method!r}.")
    if not isinstance(device, str) or not _DEVICE_PATTERN.fullmatch(device):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {device!r}.")
    return Options(
        dtype=_check_dtype(dtype),
        method=method,
        device=device,
        n_jobs=_check_n_jobs(n_jobs),
        working_memory=_check_working_memory(working_memory),
        progress=check_flag("progress", progress),
    )
