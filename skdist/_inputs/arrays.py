"""Whatever NumPy can read, as an array of real numbers, or an error with the cause."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from skdist._inputs.tables import is_missing
from skdist._utils.options import FLOAT64, is_instance

_OTHER_DATA = "For other data use metric='gower' or a function of two rows."


def is_frame(value: object) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "polars", "DataFrame")


def is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" or dtype.type.__name__ == "bfloat16"


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    """Integers stay integers where they can, since hamming compares them exactly."""
    if all(isinstance(value, numbers.Integral) for value in array.flat):
        exact = np.array(array.tolist()).reshape(array.shape)
        if exact.dtype.kind in "biu":
            return exact

    def convert(value: Any) -> float:
        if is_missing(value):
            return math.nan
        if isinstance(value, str | bytes):
            raise ValueError(
                f"{name} must hold real numbers, got the string {value!r}. {_OTHER_DATA}"
            )
        if isinstance(value, complex):
            raise ValueError(f"Complex data not supported: {name} holds the complex {value!r}.")
        try:
            return float(value)
        except (TypeError, OverflowError) as error:
            raise TypeError(f"{name} must hold real numbers: {error}.") from None

    return np.fromiter(map(convert, array.flat), FLOAT64, array.size).reshape(array.shape)


def as_real(array: np.ndarray, name: str) -> np.ndarray:
    if is_real(array.dtype):
        return array
    if array.dtype.kind == "O":
        return _from_objects(np.ma.filled(array, math.nan), name)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {array.dtype}.")
    raise ValueError(f"{name} must hold real numbers, got dtype {array.dtype}. {_OTHER_DATA}")


def _advice_for(value: Any, name: str) -> str:
    if is_instance(value, "polars", "LazyFrame"):
        return f"Pass {name}.collect()."
    if is_instance(value, "scipy.sparse", "sparray", "spmatrix"):
        return f"It must be dense here, so pass {name}.toarray()."
    if isinstance(value, Mapping):
        return f"For a dict of columns, pass pandas.DataFrame({name})."
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return f"Pass list({name})."
    return "Pass an array or a list."


def as_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return np.asarray(value) if isinstance(value, np.matrix) else value
    has_masks = isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value))
    try:
        array = np.ma.stack(value) if has_masks else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"The rows of {name} must all have one length: {error}") from None
    # NumPy wraps whatever it cannot read in an array with no axes.
    if not array.ndim and array.dtype.kind in "OSU" and not isinstance(value, numbers.Number):
        got = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(
            f"{name} is {got}, which NumPy cannot read as an array of numbers. "
            + _advice_for(value, name)
        )
    return array


def as_written(value: Any, name: str) -> np.ndarray:
    """Convert to an array in which numbers stay numbers, even if there are strings too."""
    array = as_array(value, name)
    is_changed = array.dtype.kind in "SU" and not isinstance(value, np.ndarray)
    return np.array(value, object) if is_changed else array
