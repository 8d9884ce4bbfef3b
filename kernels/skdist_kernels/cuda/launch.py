"""Kernels as source text, and the one way to launch them."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from skdist_kernels.cuda.gpu import Argument, DeviceArray, Gpu, View

THREADS = 256
"""The threads in a block of any kernel, as in src/views.cuh."""

RUN = 128
"""The terms that are summed in the working precision before they join a total, as in src/."""

NO_DIAGONAL = 2**62
"""A difference between a column and a row that no pair has."""

_BLOCKS_PER_PROCESSOR = 8
"""The most blocks that a multiprocessor runs at once, as it has room for 2,048 threads."""

_MAX_BLOCKS = 2**31 - 1
"""CUDA's limit on the length of a grid."""

_C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "signed short",
    "int32": "signed int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
_SHORT_FLOATS = {"float16": "Half", "bfloat16": "Bfloat"}
"""The struct of src/short_floats.cuh that gives the value of each 16-bit float's bits."""

_FIXED_TYPES: dict[str, np.dtype] = {
    "Index": np.dtype(np.int64),
    "int": np.dtype(np.int32),
    "Byte": np.dtype(np.uint8),
    "double": np.dtype(np.float64),
}
"""The types in a kernel's signature that are the same in every compilation."""

_INCLUDE = re.compile(r'#include "(.+)"')
_PARAMETER = re.compile(r"(?:(?P<access>In|Out)<)?(?P<type>\w+)>? (?P<name>\w+)")
"""A parameter of a kernel, such as ``In<Real> values`` or ``Index k``."""


def ceil_div(whole: int, part: int) -> int:
    """Return how many parts of a given size cover ``whole``."""
    return -(-whole // part)


def resident_blocks(gpu: Gpu) -> int:
    """Return the most thread blocks that the GPU can run at once."""
    return _BLOCKS_PER_PROCESSOR * gpu.n_processors


class TeamGrid(NamedTuple):
    """The launch of a kernel that gives each row to a team of neighbouring threads."""

    n_blocks: int
    team_size: int


def team_grid(n_rows: int, wanted_size: int) -> TeamGrid:
    """Give each row a team of ``wanted_size``, rounded up to a power of two within a block."""
    power_of_two = 1 << max(wanted_size - 1, 0).bit_length()
    team_size = min(power_of_two, THREADS)
    return TeamGrid(n_blocks=ceil_div(n_rows * team_size, THREADS), team_size=team_size)


def empty_argument(gpu: Gpu, dtype: DTypeLike) -> DeviceArray:
    """Return an array with no elements, for an argument that a launch does not use."""
    return gpu.xp.empty((1, 1, 0), dtype)


def _source_with_headers(file_name: str, rendered: str, included: set[str]) -> str:
    """Return a file of src/ with each header in place, once, so that the text is the cache key.

    The header rendered.cuh is not a file: it stands for the text ``rendered``.
    """
    if file_name in included:
        return ""
    included.add(file_name)
    if file_name == "rendered.cuh":
        text = rendered
    else:
        text = (resources.files(__package__) / "src" / file_name).read_text("utf-8")
    return _INCLUDE.sub(lambda match: _source_with_headers(match[1], rendered, included), text)


class _Parameter(NamedTuple):
    """One parameter in the signature of a kernel."""

    name: str
    dtype: np.dtype
    is_array: bool
    is_written: bool


class Kernel:
    """The kernel in src/``name``.cu, completed by some type aliases and some rendered text.

    CuPy checks neither the number nor the types of a kernel's arguments. A call of this object
    checks both against the signature in the source.
    """

    def __init__(self, name: str, types: Mapping[str, DTypeLike], rendered: str = "") -> None:
        dtypes = {alias: np.dtype(dtype) for alias, dtype in types.items()}
        aliases = [f"using {alias} = {_C_TYPES[dtype.name]};" for alias, dtype in dtypes.items()]
        self.name = name
        self.source = _source_with_headers(f"{name}.cu", "\n".join([*aliases, rendered]), set())

        (signature,) = re.findall(rf"KERNEL\(\w+\) {name}\(([^)]*)\)", self.source)
        known_types = _FIXED_TYPES | dtypes
        self._parameters = [
            _Parameter(
                name=match["name"],
                dtype=known_types[match["type"]],
                is_array=match["access"] is not None,
                is_written=match["access"] == "Out",
            )
            for match in _PARAMETER.finditer(signature)
        ]

    def __call__(self, gpu: Gpu, n_blocks: int, *values: DeviceArray | float) -> None:
        """Queue ``n_blocks`` blocks of ``THREADS`` threads, with the kernel's arguments."""
        arguments: list[Argument] = []
        for parameter, value in zip(self._parameters, values, strict=True):
            if parameter.is_array:
                arguments.append(self._array_argument(gpu, parameter, value))
            elif parameter.dtype.kind == "i":
                # This refuses a float, which NumPy would truncate.
                integer = operator.index(value)  # type: ignore[arg-type]
                arguments.append(parameter.dtype.type(integer))
            else:
                arguments.append(parameter.dtype.type(value))
        if n_blocks > _MAX_BLOCKS:
            raise ValueError(f"{self.name} cannot run {n_blocks} blocks in one launch.")
        if n_blocks:  # CuPy would run one block of an empty grid.
            gpu.launch(self, n_blocks, arguments)

    def _array_argument(self, gpu: Gpu, parameter: _Parameter, array: DeviceArray) -> View:
        if not (gpu.holds(array) and array.dtype == parameter.dtype and array.ndim == 3):
            raise TypeError(
                f"{self.name} takes {parameter.name} as a 3-D device array of {parameter.dtype}."
            )
        return View(array, parameter.is_written)


@cache
def plain_kernel(name: str, dtype: np.dtype) -> Kernel:
    """Return a kernel that needs no rendered text, for numbers of one dtype."""
    return Kernel(name, {"Real": dtype})


@cache
def typed_kernel(name: str, **dtypes: str) -> Kernel:
    """Return a kernel for arrays of any dtypes. They are given by name, as NumPy has no bfloat16.

    Each keyword T makes two aliases. T is the type as it is stored, which for a 16-bit float is its
    bits (see :func:`as_stored`), and TValue is a type that converts those to their value.
    """
    stored_types = {}
    value_aliases = []
    for alias, dtype in dtypes.items():
        stored_types[alias] = "uint16" if dtype in _SHORT_FLOATS else dtype
        value_aliases.append(f"using {alias}Value = {_SHORT_FLOATS.get(dtype, alias)};")
    return Kernel(name, stored_types, "\n".join(value_aliases))


def as_stored(array: DeviceArray, dtype: str) -> DeviceArray:
    """View an array that holds the named dtype as a :func:`typed_kernel` takes it."""
    return array.view(np.uint16) if dtype in _SHORT_FLOATS else array
