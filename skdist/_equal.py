"""Equality of whole arrays."""

from __future__ import annotations

import numbers
import sys
from typing import Any

import numpy as np

from skdist._inputs.arrays import as_array, is_real
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import as_cupy, gpu_index, gpu_of
from skdist._ops.pytorch.tensors import as_guest, is_tensor, to_array, untraced
from skdist._utils.compare import are_equal, first_look, widened
from skdist._utils.options import BFLOAT16_BITS, check_flag
from skdist_kernels.cpu.equality import EQUAL, UNDECIDED

_ARRAY = np.ndarray  # Looking it up in the module would add a twentieth to the shortest call.


def _as_array(value: Any, name: str) -> np.ndarray:
    array = to_array(value, name) if is_tensor(value) else value
    array = as_array(array, name) if gpu_index(array) is None else as_cupy(array).get()
    if array.dtype.kind == "O":
        holds_numbers = all(isinstance(each, numbers.Number) for each in array.flat)
    else:
        holds_numbers = is_real(array.dtype) or array.dtype.kind == "c"
    if not (holds_numbers or array.dtype == BFLOAT16_BITS):
        raise TypeError(
            f"{name} must be a dense array of numbers, got {type(value).__name__} with "
            f"dtype {array.dtype}."
        )
    return array


def _as_stored(value: Any, name: str) -> tuple[Any, str]:
    """A GPU array, and the name of its dtype. A bfloat16 tensor comes as its bits, with no copy."""
    if is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16:
        bits = value.detach().resolve_neg().view(sys.modules["torch"].int16)
        return to_array(bits, name), "bfloat16"
    array = to_array(value, name) if is_tensor(value) else as_cupy(value)
    return array, array.dtype.name


def _equal_masked(a: Any, b: Any, equal_nan: bool) -> bool:
    """A masked entry is NaN."""
    hidden = np.ma.getmaskarray(a) | np.ma.getmaskarray(b)
    a, b = (np.ma.array(widened(np.ma.getdata(each)), mask=np.ma.getmask(each)) for each in (a, b))
    if hidden.any() and not (
        equal_nan and all((each != each).filled(True)[hidden].all() for each in (a, b))
    ):
        return False
    return are_equal(a.data[~hidden], b.data[~hidden], equal_nan)


def equal(a: Any, b: Any, *, equal_nan: bool = False) -> bool:
    """Tell whether two arrays have the same shape and the same values.

    Values are compared exactly, whatever the two dtypes, and −0.0 equals 0.0. Arrays are read in
    place, large ones on several threads, and the search stops at the first difference.

    Parameters
    ----------
    a, b : array-like
        Bool, integer, floating or complex arrays or tensors, with any strides.
    equal_nan : bool, default=False
        Whether NaN equals NaN. A masked entry is NaN, and so is a complex number with one.

    Returns
    -------
    bool
        True if no entry differs.

    Examples
    --------
    >>> import numpy as np
    >>> from skdist import equal
    >>> equal([0, 1], [-0.0, 1.0])
    True
    >>> equal([2**53 + 1], [2.0**53])
    False
    >>> equal([np.nan], [np.nan]), equal([np.nan], [np.nan], equal_nan=True)
    (False, True)
    """
    # Most arrays that differ do so early, and then these few lines are the whole cost.
    if type(a) is type(b) is _ARRAY and type(equal_nan) is bool and (ndim := a.ndim) == b.ndim:
        kernel = first_look(a.dtype, b.dtype, ndim, equal_nan)
        if kernel and (verdict := kernel((a, b))) != UNDECIDED:
            return verdict == EQUAL
    equal_nan = check_flag("equal_nan", equal_nan)
    refuse_dask("equal", "(a == b).all() compares block by block.", a=a, b=b)
    return untraced(_equal, a, b, equal_nan)


def _equal(a: Any, b: Any, equal_nan: bool) -> bool:
    with as_guest(a, b):
        if gpu_index(a) is not None and gpu_index(b) is not None:
            (a, b), dtypes = zip(_as_stored(a, "a"), _as_stored(b, "b"))
            gpu: Any = gpu_of({"a": a, "b": b})
            return a.shape == b.shape and gpu.are_equal(a, b, dtypes, equal_nan)
        a, b = _as_array(a, "a"), _as_array(b, "b")
    if a.shape != b.shape:
        return False
    if hasattr(a, "mask") or hasattr(b, "mask"):
        return _equal_masked(a, b, equal_nan)
    return are_equal(np.asarray(a), np.asarray(b), equal_nan)
