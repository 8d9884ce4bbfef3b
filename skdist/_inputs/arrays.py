"""Whatever NumPy can read, as an array of real numbers, or an error with the cause."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from skdist._inputs.tables import is_missing
from skdist._utils.options import FLOAT64, is_instance

_OTHER_DATA = "For other data use metric='gower' or a function of two rows."
_CONVERSIONS = {
    "collect": "Pass {}.collect().",
    "toarray": "It must be dense here, so pass {}.toarray().",
    "tocsr": "Pass {}.tocsr().",
    "get_coordinates": "Pass {}.get_coordinates().",
    "obsm": "Pass {0}.X, or one of the matrices in {0}.obsm.",
}
"""The advice for a container that NumPy cannot read, by an attribute that its class has."""
_KNOWN_FRAMES = ("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "RecordBatch")
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


def is_frame(value: object) -> bool:
    """Whether it is a frame, of any library, whose values are in memory."""
    if not hasattr(type(value), "columns"):
        return False
    if any(is_instance(value, *each) for each in _KNOWN_FRAMES):
        return True
    from narwhals.stable import v2 as narwhals

    wrapped = narwhals.from_native(value, eager_only=True, pass_through=True)
    return isinstance(wrapped, narwhals.DataFrame)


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
    for attribute, advice in _CONVERSIONS.items():
        if hasattr(type(value), attribute):
            return advice.format(name)
    if isinstance(value, Mapping):
        return f"For a dict of columns, pass pandas.DataFrame({name})."
    if isinstance(value, list | tuple) and is_instance(value[0], "torch", "Tensor"):
        return f"Pass torch.stack({name})."
    if isinstance(value, Iterable) and not isinstance(value, Sequence) and not _has_shape(value):
        return f"Pass list({name})."
    return "Pass an array or a list of numbers."


def _has_shape(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, memoryview)


def unreadable(value: Any, name: str, cell: Any = None) -> TypeError:
    """The last error for any input. ``cell`` is an entry that is not a number."""
    got = "None" if value is None else f"of type {type(value).__name__}"
    if cell is not None:
        got += f" and holds {type(cell).__name__} objects"
    return TypeError(
        f"{name} is {got}, which cannot be read as an array of numbers. {_advice_for(value, name)}"
    )


def as_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return np.asarray(value) if isinstance(value, np.matrix) else value
    is_list = isinstance(value, list | tuple)
    if not is_list and _has_shape(value) and not any(hasattr(value, p) for p in _ARRAY_PROTOCOLS):
        raise unreadable(value, name)  # NumPy would index it again and again, to find its axes.
    has_masks = is_list and any(map(np.ma.isMaskedArray, value))
    try:
        array = np.ma.stack(value) if has_masks else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"The rows of {name} must all have one length: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise unreadable(value, name, value[0] if is_list else None) from error
    # NumPy wraps whatever it cannot read in an array with no axes.
    if not array.ndim and array.dtype.kind in "OSU" and not isinstance(value, numbers.Number):
        raise unreadable(value, name)
    return array


def stacked_rows(cells: np.ndarray, name: str) -> np.ndarray | None:
    """The matrix of a 1D array whose cells are rows, or None. A missing cell is a row of NaN."""
    if cells.dtype.kind != "O" or cells.ndim != 1:
        return None
    first = next((cell for cell in cells if not is_missing(cell)), None)
    if not (isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0):
        return None
    present = np.array([not is_missing(cell) for cell in cells])
    rows = as_real(as_written(list(cells[present]), name), name)
    if rows.ndim != 2:
        raise TypeError(
            f"{name} holds arrays of shape {rows.shape[1:]}, but each cell must be one row of "
            "numbers. Flatten them, or stack them into one array to make a batch."
        )
    return with_missing_rows(rows, present)


def with_missing_rows(rows: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Spread the rows over the places that are ``present``, and mask the others."""
    if present.all():
        return rows
    matrix = np.ma.array(np.zeros((len(present), rows.shape[1]), rows.dtype), mask=True)
    matrix[present] = rows
    return matrix


def as_written(value: Any, name: str) -> np.ndarray:
    """Convert to an array in which numbers stay numbers, even if there are strings too."""
    array = as_array(value, name)
    is_changed = array.dtype.kind in "SU" and not isinstance(value, np.ndarray)
    return np.array(value, object) if is_changed else array
