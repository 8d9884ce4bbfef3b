"""Kernels as source text, and the one way to launch them."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Any

import numpy as np

from skdist_kernels.cuda.gpu import Argument, DeviceArray, Gpu, View

THREADS, RUN = 256, 128  # As in src/.
_MAX_BLOCKS = 2**31 - 1
_C_TYPES = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    **{f"int{bits}": f"signed {c}" for bits, c in ((8, "char"), (16, "short"), (32, "int"))},
    **{f"uint{bits}": f"unsigned {c}" for bits, c in ((8, "char"), (16, "short"), (32, "int"))},
    "int64": "long long",
    "uint64": "unsigned long long",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
_SHORT_FLOATS = {"float16": "Half", "bfloat16": "Bfloat"}
_FIXED_TYPES = {"Index": "int64", "int": "int32", "double": "float64"}


def ceil_div(whole: int, part: int) -> int:
    """How many parts of a given size cover ``whole``."""
    return -(-whole // part)


def teams(n_rows: int, n_wanted: int) -> tuple[int, int]:
    """The blocks and the team size that give each row about ``n_wanted`` threads."""
    size = min(1 << max(n_wanted - 1, 0).bit_length(), THREADS)
    return ceil_div(n_rows * size, THREADS), size


def _expand(file_name: str, rendered: str, seen: set[str]) -> str:
    """A file of src/ with each header in place, once, so that the text is the whole cache key."""
    if file_name in seen:
        return ""
    seen.add(file_name)
    folder = resources.files(__package__) / "src"
    text = rendered if file_name == "rendered.cuh" else (folder / file_name).read_text("utf-8")
    return re.sub(r'#include "(.+)"', lambda found: _expand(found[1], rendered, seen), text)


class Kernel:
    """The kernel in src/``name``.cu, with named ``types`` and ``rendered`` text spliced in.

    CuPy checks neither the number nor the types of a kernel's arguments. A call here checks both
    against the signature in the source.
    """

    def __init__(self, name: str, types: Mapping[str, Any], rendered: str = "") -> None:
        dtypes = {alias: np.dtype(dtype) for alias, dtype in types.items()}
        aliases = [f"using {alias} = {_C_TYPES[dtype.name]};" for alias, dtype in dtypes.items()]
        self.name = name
        self.source = _expand(f"{name}.cu", "\n".join([*aliases, rendered]), set())
        (signature,) = re.findall(rf"KERNEL\(\w+\) {name}\(([^)]*)\)", self.source)
        self._parameters = [
            (parameter, access, np.dtype({**_FIXED_TYPES, **types}[alias]))
            for access, alias, parameter in re.findall(r"(?:(In|Out)<)?(\w+)>? (\w+)", signature)
        ]

    def __call__(self, gpu: Gpu, n_blocks: int, *values: Any) -> None:
        arguments: list[Argument] = []
        for (name, access, dtype), value in zip(self._parameters, values, strict=True):
            if not access:
                arguments.append(dtype.type(operator.index(value) if dtype.kind == "i" else value))
            elif gpu.holds(value) and value.dtype == dtype and value.ndim == 3:
                arguments.append(View(value, access == "Out"))
            else:
                raise TypeError(f"{self.name} takes {name} as a 3-D device array of {dtype}.")
        if n_blocks > _MAX_BLOCKS:
            raise ValueError(f"{self.name} cannot run {n_blocks} blocks in one launch.")
        if n_blocks:  # CuPy would run one block of an empty grid.
            gpu.launch(self, n_blocks, arguments)


@cache
def plain_kernel(name: str, dtype: np.dtype) -> Kernel:
    """A kernel that knows no formula."""
    return Kernel(name, {"Real": dtype})


@cache
def typed_kernel(name: str, **dtypes: str) -> Kernel:
    """A kernel for arrays of any dtypes, which are named because NumPy has no bfloat16.

    It takes 16-bit floats ``as_stored``. For each alias T, the type TForm gives their value.
    """
    types = {alias: "uint16" if each in _SHORT_FLOATS else each for alias, each in dtypes.items()}
    forms = [f"using {alias}Form = {_SHORT_FLOATS.get(n, alias)};" for alias, n in dtypes.items()]
    return Kernel(name, types, "\n".join(forms))


def as_stored(array: DeviceArray, dtype: str) -> DeviceArray:
    return array.view(np.uint16) if dtype in _SHORT_FLOATS else array
