"""The public function that compares two whole arrays."""

from __future__ import annotations

import numbers
import sys
from typing import Any

import numpy as np

from skdist._inputs.arrays import as_array, is_real
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import as_cupy, gpu_index, gpu_of
from skdist._inputs.types import ArrayInput, DeviceArray
from skdist._ops.pytorch.compat import untraced
from skdist._ops.pytorch.tensors import as_guest, is_tensor, to_array
from skdist._utils.compare import are_equal, first_look, widened
from skdist._utils.options import BFLOAT16_BITS, check_flag
from skdist_kernels.cpu.equality import EQUAL, UNDECIDED

_ARRAY = np.ndarray
"""Looking the class up in NumPy's module would add a twentieth to the time of the shortest call."""


def _as_host_array(value: object, name: str) -> np.ndarray:
    """Convert an argument to a NumPy array of numbers, which may be complex or masked."""
    array = to_array(value, name) if is_tensor(value) else value
    array = as_array(array, name) if gpu_index(array) is None else as_cupy(array).get()
    if array.dtype.kind == "O":
        holds_numbers = all(isinstance(entry, numbers.Number) for entry in array.flat)
    else:
        is_complex = array.dtype.kind == "c"
        holds_numbers = is_real(array.dtype) or is_complex or array.dtype == BFLOAT16_BITS
    if not holds_numbers:
        raise TypeError(
            f"{name} must be a dense array of numbers, got {type(value).__name__} with "
            f"dtype {array.dtype}."
        )
    return array


def _as_device_array(value: Any, name: str) -> tuple[DeviceArray, str]:
    """Return a view of an argument that is on a GPU, and the name of its dtype.

    CuPy has no bfloat16, so such a tensor is viewed as 16-bit integers.
    """
    if not is_tensor(value):
        array = as_cupy(value)
        return array, array.dtype.name
    torch = sys.modules["torch"]
    if value.dtype == torch.bfloat16:
        bits = value.detach().resolve_neg().view(torch.int16)
        return to_array(bits, name), "bfloat16"
    array = to_array(value, name)
    return array, array.dtype.name


def _equal_on_gpu(a: object, b: object, equal_nan: bool) -> bool:
    a_array, a_dtype = _as_device_array(a, "a")
    b_array, b_dtype = _as_device_array(b, "b")
    gpu = gpu_of({"a": a_array, "b": b_array})
    assert gpu is not None
    if a_array.shape != b_array.shape:
        return False
    return gpu.are_equal(a_array, b_array, (a_dtype, b_dtype), equal_nan)


def _equal_masked(a: np.ndarray, b: np.ndarray, equal_nan: bool) -> bool:
    """Compare two arrays of one shape, in which a masked entry counts as NaN."""
    is_hidden = np.ma.getmaskarray(a) | np.ma.getmaskarray(b)
    if is_hidden.any() and not equal_nan:
        return False
    shown = []
    for array in (a, b):
        values = widened(np.ma.getdata(array))
        # Where the other array is masked, this one must be masked too, or be NaN.
        opposite = values[is_hidden & ~np.ma.getmaskarray(array)]
        if (opposite == opposite).any():
            return False
        shown.append(values[~is_hidden])
    return are_equal(shown[0], shown[1], equal_nan)


def _equal(a: object, b: object, equal_nan: bool) -> bool:
    """Compare two arguments of any kind: on their GPU if both are on one, and else on the host."""
    with as_guest(a, b):
        if gpu_index(a) is not None and gpu_index(b) is not None:
            return _equal_on_gpu(a, b, equal_nan)
        a_array = _as_host_array(a, "a")
        b_array = _as_host_array(b, "b")
    if a_array.shape != b_array.shape:
        return False
    if hasattr(a_array, "mask") or hasattr(b_array, "mask"):
        return _equal_masked(a_array, b_array, equal_nan)
    return are_equal(np.asarray(a_array), np.asarray(b_array), equal_nan)


def equal(a: ArrayInput, b: ArrayInput, *, equal_nan: bool = False) -> bool:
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
    if type(a) is _ARRAY and type(b) is _ARRAY and type(equal_nan) is bool:
        ndim = a.ndim
        kernel = first_look(a.dtype, b.dtype, ndim, equal_nan) if ndim == b.ndim else None
        if kernel is not None:
            verdict = kernel((a, b))
            if verdict != UNDECIDED:
                return verdict == EQUAL
    equal_nan = check_flag("equal_nan", equal_nan)
    refuse_dask("equal", "(a == b).all() compares block by block.", a=a, b=b)
    return untraced(_equal, a, b, equal_nan)
