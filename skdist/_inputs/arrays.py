"""Conversion of whatever NumPy can read to an array, with errors that name the cause."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from skdist._inputs.tables import is_missing
from skdist._utils.options import FLOAT64, is_instance

_OTHER_DATA_ADVICE = "For other data use metric='gower' or a function of two rows."

_ADVICE_BY_ATTRIBUTE = {
    "collect": "Pass {name}.collect().",
    "toarray": "It must be dense here, so pass {name}.toarray().",
    "tocsr": "Pass {name}.tocsr().",
    "get_coordinates": "Pass {name}.get_coordinates().",
    "obsm": "Pass {name}.X, or one of the matrices in {name}.obsm.",
}
"""The advice for a container that NumPy cannot read, by an attribute that its class has."""

_KNOWN_FRAME_CLASSES = (
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
)
"""The modules and names of the frames that are recognised without importing narwhals."""

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


def is_frame(value: object) -> bool:
    """Return whether ``value`` is a frame, of any library, whose values are in memory."""
    if not hasattr(type(value), "columns"):
        return False
    if any(is_instance(value, module, name) for module, name in _KNOWN_FRAME_CLASSES):
        return True
    from narwhals.stable import v2 as narwhals

    wrapped = narwhals.from_native(value, eager_only=True, pass_through=True)
    return isinstance(wrapped, narwhals.DataFrame)


def is_real(dtype: np.dtype) -> bool:
    """Return whether a dtype holds bools, integers or floats."""
    return dtype.kind in "biuf" or dtype.type.__name__ == "bfloat16"


def _cell_as_float(cell: Any, name: str) -> float:
    if is_missing(cell):
        return math.nan
    if isinstance(cell, str | bytes):
        raise ValueError(
            f"{name} must hold real numbers, got the string {cell!r}. {_OTHER_DATA_ADVICE}"
        )
    if isinstance(cell, complex):
        raise ValueError(f"Complex data not supported: {name} holds the complex {cell!r}.")
    try:
        return float(cell)
    except (TypeError, OverflowError) as error:
        raise TypeError(f"{name} must hold real numbers: {error}.") from None


def _objects_as_real(array: np.ndarray, name: str) -> np.ndarray:
    """Convert an array of objects. Integers stay integers if they can, for hamming to compare."""
    if all(isinstance(cell, numbers.Integral) for cell in array.flat):
        integers = np.array(array.tolist()).reshape(array.shape)
        if integers.dtype.kind in "biu":
            return integers
    floats = (_cell_as_float(cell, name) for cell in array.flat)
    return np.fromiter(floats, FLOAT64, array.size).reshape(array.shape)


def as_real(array: np.ndarray, name: str) -> np.ndarray:
    """Return an array of a real dtype as it is, convert one of objects, and refuse any other."""
    if is_real(array.dtype):
        return array
    if array.dtype.kind == "O":
        return _objects_as_real(np.ma.filled(array, math.nan), name)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {array.dtype}.")
    raise ValueError(
        f"{name} must hold real numbers, got dtype {array.dtype}. {_OTHER_DATA_ADVICE}"
    )


def check_real_dtype(dtype: np.dtype, name: str) -> None:
    """Raise what :func:`as_real` would, for an input whose values are not at hand."""
    as_real(np.empty(0, dtype), name)


def _has_shape(value: object) -> bool:
    return hasattr(value, "shape") and not isinstance(value, memoryview)


def _is_row(cell: object) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _conversion_advice(value: object, name: str) -> str:
    """Say how to turn ``value`` into something that can be read."""
    for attribute, advice in _ADVICE_BY_ATTRIBUTE.items():
        if hasattr(type(value), attribute):
            return advice.format(name=name)
    if isinstance(value, Mapping):
        if value and all(np.isscalar(cell) or not np.iterable(cell) for cell in value.values()):
            return f"For a dict that is one row, pass pandas.DataFrame([{name}])."
        return f"For a dict of columns, pass pandas.DataFrame({name})."
    if isinstance(value, list | tuple) and is_instance(value[0], "torch", "Tensor"):
        return f"Pass torch.stack({name})."
    if isinstance(value, Iterable) and not isinstance(value, Sequence) and not _has_shape(value):
        return f"Pass list({name})."
    return "Pass an array or a list of numbers."


def unreadable(value: object, name: str, cell: object = None) -> TypeError:
    """Make the error for input that no conversion takes. ``cell`` is an entry that is no number."""
    description = "None" if value is None else f"of type {type(value).__name__}"
    if cell is not None:
        description += f" and holds {type(cell).__name__} objects"
    return TypeError(
        f"{name} is {description}, which cannot be read as an array of numbers. "
        + _conversion_advice(value, name)
    )


def as_array(value: Any, name: str) -> np.ndarray:
    """Convert any object as ``np.asarray`` does, but keep masks and give clear errors."""
    if isinstance(value, np.matrix):
        return np.asarray(value)
    if isinstance(value, np.ndarray):
        return value
    is_list = isinstance(value, list | tuple)
    if not is_list and _has_shape(value):
        has_protocol = any(hasattr(value, protocol) for protocol in _ARRAY_PROTOCOLS)
        if not has_protocol:  # NumPy would index it again and again, to find its axes.
            raise unreadable(value, name)
    has_masked_rows = is_list and any(map(np.ma.isMaskedArray, value))
    try:
        array = np.ma.stack(value) if has_masked_rows else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"The rows of {name} must all have one length: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise unreadable(value, name, cell=value[0] if is_list else None) from error
    # NumPy wraps whatever it cannot read in an array with no axes.
    if array.ndim == 0 and array.dtype.kind in "OSU" and not isinstance(value, numbers.Number):
        raise unreadable(value, name)
    return array


def as_written(value: object, name: str) -> np.ndarray:
    """Convert to an array in which numbers stay numbers, even if there are strings too."""
    array = as_array(value, name)
    numpy_chose_text = array.dtype.kind in "SU" and not isinstance(value, np.ndarray)
    return np.array(value, object) if numpy_chose_text else array


def with_missing_rows(rows: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Spread ``rows`` over the positions where ``is_present`` is true, and mask the others."""
    if is_present.all():
        return rows
    shape = (len(is_present), rows.shape[1])
    matrix = np.ma.array(np.zeros(shape, rows.dtype), mask=True)
    matrix[is_present] = rows
    return matrix


def stacked_rows(cells: np.ndarray, name: str) -> np.ndarray | None:
    """Stack a 1D array whose cells are rows into a matrix, and return None for any other array.

    A missing cell gives a masked row.
    """
    if cells.dtype.kind != "O" or cells.ndim != 1:
        return None
    first_present = next((cell for cell in cells if not is_missing(cell)), None)
    if not _is_row(first_present):
        return None
    is_present = np.array([not is_missing(cell) for cell in cells])
    rows = as_real(as_written(list(cells[is_present]), name), name)
    if rows.ndim != 2:
        raise TypeError(
            f"{name} holds arrays of shape {rows.shape[1:]}, but each cell must be one row of "
            "numbers. Flatten them, or stack them into one array to make a batch."
        )
    return with_missing_rows(rows, is_present)
