"""Dask arrays as operands. Nothing here imports Dask, or computes anything."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator

import numpy as np

from skdist._inputs.operand import Operand
from skdist._inputs.types import DaskArray
from skdist._utils.chunking import Items
from skdist._utils.options import is_instance


def is_dask(value: object) -> bool:
    """Return whether ``np.asarray(value)`` would make Dask compute."""
    if "dask" not in sys.modules or type(value) is np.ndarray:
        return False
    if isinstance(value, list | tuple):
        one_of_each_type = {type(element): element for element in value}
        return any(map(is_dask, one_of_each_type.values()))
    # An xarray object has the method even when its values are in memory.
    has_method = hasattr(type(value), "__dask_graph__")
    return has_method and sys.modules["dask"].is_dask_collection(value)


def no_dask_form(caller: str, name: str, advice: str) -> TypeError:
    """Make the error for a Dask array that ``caller`` could only take by computing it."""
    return TypeError(
        f"{caller} cannot take a Dask array as {name}, and will not load it unasked. "
        f"If it fits in memory, pass {name}.compute(). {advice}".rstrip()
    )


def refuse_dask(caller: str, advice: str, /, **inputs: object) -> None:
    """Raise if Dask has yet to compute any of the named ``inputs``."""
    for name, value in inputs.items():
        if is_dask(value):
            raise no_dask_form(caller, name, advice)


def check_dask_array(value: DaskArray, name: str) -> None:
    """Raise unless a Dask collection is an array of known shape."""
    if not is_instance(value, "dask.array", "Array"):
        raise TypeError(
            f"{name} is a {type(value).__name__} that Dask has yet to compute, but not a Dask "
            "array. Make it one, with .to_dask_array(lengths=True) for a DataFrame, .data for "
            "xarray, or dask.array.stack for a list."
        )
    if any(map(math.isnan, value.shape)):
        raise ValueError(
            f"{name} has unknown chunk sizes (its shape is {value.shape}). Call "
            f"{name}.compute_chunk_sizes() first, or use to_dask_array(lengths=True)."
        )


class DaskOperand(Operand):
    """A Dask array, whose values are not at hand.

    It shows no blocks, so every check of values passes. Each task checks its own blocks later.
    """

    def __init__(self, data: DaskArray, name: str) -> None:
        # An array with one axis is a sequence of objects for a Python function.
        super().__init__(data[:, None] if data.ndim == 1 else data, name)
        self.data = data

    def read(self, items: Items, rows: slice) -> np.ndarray:
        raise TypeError(f"{self.name} is a Dask array, which only its tasks may read.")

    def blocks(self, n_bytes: int = 0) -> Iterator[tuple[Items, slice]]:
        return iter(())

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[float, float]:
        return 0, 0

    def has_same_rows(self, other: Operand) -> bool:
        # Dask names an array by a hash of the computation that makes it.
        return isinstance(other, DaskOperand) and self.data.name == other.data.name
