"""Names for the kinds of input, for use in annotations. No optional library is imported."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import cupy
    import dask.array
    import scipy.sparse


class Shaped(Protocol):
    """Any container with a shape: a frame, a sparse matrix, a tensor, a GPU or Dask array."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class StoredArray(Protocol):
    """An array that gives or takes its values only by the slice, as those of h5py and zarr do."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: Any, /) -> Any: ...

    def __setitem__(self, index: Any, values: Any, /) -> None: ...


ArrayInput: TypeAlias = ArrayLike | Shaped | Sequence[object]
"""Rows or numbers as a user passes them, before any check or conversion."""

DeviceArray: TypeAlias = "cupy.ndarray"
"""An array in the memory of a GPU."""

Array: TypeAlias = "np.ndarray | cupy.ndarray"
"""An array whose values are in memory, on the host or on a GPU."""

DaskArray: TypeAlias = "dask.array.Array"
"""An array whose values Dask has yet to compute."""

SparseMatrix: TypeAlias = "scipy.sparse.sparray | scipy.sparse.spmatrix"
"""A SciPy sparse array or matrix."""

ColumnNames: TypeAlias = list[Hashable]
"""The labels of a frame's columns, in their order."""
