"""Input that no one dtype may hold exactly: a frame's columns, and integers with missing values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from skdist._inputs.operand import Operand, placeholder
from skdist._inputs.stored import StoredOperand
from skdist._inputs.tables import arrays_of, table_of_numbers
from skdist._utils.chunking import UNBATCHED, Items
from skdist._utils.compare import are_equal
from skdist._utils.options import FLOAT64
from skdist_kernels.lazy import cached_property

OBJECT = np.dtype(object)


def has_large_integers(array: np.ndarray) -> bool:
    """Whether it holds integers that float64 may round, be they masked or not."""
    if array.dtype.kind not in "iu" or array.itemsize < 8:
        return False
    values = np.asarray(array)
    return max(-int(values.min(initial=0)), int(values.max(initial=0))) > 2**53


class MixedOperand(Operand):
    """It reads in a common dtype. Where that ``rounds`` integers, it can read as objects too."""

    rounds: bool

    def read_as(self, dtype: np.dtype, items: Items, rows: slice) -> np.ndarray:
        raise NotImplementedError

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return self.read_as(self.dtype, items, rows)

    def has_same_rows(self, other: Operand) -> bool:
        if self.data is other.data:
            return True
        if not isinstance(other, MixedOperand) or self.shape != other.shape:
            return False
        # hamming tells apart integers that read as one float.
        dtypes = (OBJECT, OBJECT) if self.rounds or other.rounds else (self.dtype, other.dtype)
        return all(
            are_equal(self.read_as(dtypes[0], *at), other.read_as(dtypes[1], *at), True, n_jobs=1)
            for at in self.blocks()
        )


class MaskedIntegerOperand(MixedOperand):
    """A masked array that has large integers."""

    rounds = True

    def __init__(self, data: np.ndarray, name: str) -> None:
        super().__init__(data, name)
        self.dtype = FLOAT64

    def read_as(self, dtype: np.dtype, items: Items, rows: slice) -> np.ndarray:
        block = self.data[(*self.own_index(items), rows)].astype(dtype).filled(math.nan)
        return block if block.ndim == 3 else block[None]


def _common_dtype(arrays: list[np.ndarray]) -> np.dtype:
    dtypes = {FLOAT64 if hasattr(array, "mask") else array.dtype for array in arrays}
    common = np.result_type(*dtypes)
    return common if common.kind != "f" or all(each.kind == "f" for each in dtypes) else FLOAT64


class FrameOperand(MixedOperand):
    """A table of numbers, whose columns are joined a block at a time. Some may be masked."""

    def __init__(self, data: dict[str, Any], name: str) -> None:
        self._arrays = arrays_of(data)
        self._masked = [k for k, array in enumerate(self._arrays) if hasattr(array, "mask")]
        self._values = [np.asarray(array) for array in self._arrays]
        shape = len(self._arrays[0]), len(self._arrays)
        super().__init__(placeholder(shape, _common_dtype(self._arrays)), name, data["names"])
        self.data = data

    @cached_property
    def rounds(self) -> bool:
        return self.dtype.kind == "f" and any(map(has_large_integers, self._values))

    def read_as(self, dtype: np.dtype, items: Items, rows: slice) -> np.ndarray:
        by_column = np.array([values[rows] for values in self._values], dtype)
        for k in self._masked:
            by_column[k, np.ma.getmaskarray(self._arrays[k][rows])] = math.nan
        return by_column.T[None]

    def data_of(self, rows: slice) -> Any:
        """Copy the rows into one array, which is quicker to read again, unless that would round."""
        if self.rounds:
            return table_of_numbers([array[rows].copy() for array in self._arrays], self.columns)
        return self.read(UNBATCHED, rows)[0]

    def copy_of_data(self) -> Any:
        return self.data_of(slice(None))


def indexable_data(operand: Operand) -> Any:
    """The data as one array or sparse matrix, for which a frame or a file must be read whole."""
    if isinstance(operand, FrameOperand):
        return operand.read(UNBATCHED, slice(None))[0]
    if isinstance(operand, StoredOperand):
        return operand.data_of(slice(None))
    return operand.data
