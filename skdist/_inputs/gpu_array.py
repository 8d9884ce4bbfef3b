"""Inputs that are on a GPU already."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from skdist._inputs.devices import require_gpu
from skdist._inputs.operand import Operand
from skdist._inputs.types import DeviceArray
from skdist._utils.chunking import Items
from skdist_kernels.lazy import cached_property

if TYPE_CHECKING:
    from skdist_kernels.cuda.gpu import ValueRange


class GpuOperand(Operand):
    """A CuPy array as an operand.

    CUDA kernels read it in place. Host code, such as the estimate of ``V``, downloads it a block at
    a time.
    """

    def __init__(self, data: DeviceArray, name: str) -> None:
        super().__init__(data, name)
        self.gpu = require_gpu(data.device.id)
        # The CPU's threads read it too, and their own streams would not wait for its values.
        self._on_callers_stream = self.gpu.current_context()

    def view(self, items: Items, rows: slice) -> DeviceArray:
        """Return the block that ``read`` gives, but as a view on the GPU."""
        block = self.data[(*self.own_index(items), rows)]
        return block if block.ndim == 3 else block[None]

    def read(self, items: Items, rows: slice) -> np.ndarray:
        with self._on_callers_stream():
            wait_for_block = self.gpu.download(self.view(items, rows))
            return wait_for_block()

    def has_same_rows(self, other: Operand) -> bool:
        if self.data is other.data:
            return True
        if not isinstance(other, GpuOperand) or self.shape != other.shape:
            return False
        dtypes = (self.dtype.name, other.dtype.name)
        return self.gpu.are_equal(self.data, other.data, dtypes, equal_nan=False)

    def copy_of_data(self) -> np.ndarray:
        """Return a copy on the host, so that a pickle of it loads anywhere."""
        with self.gpu.selected():
            return self.data.get()

    @cached_property
    def _value_range(self) -> ValueRange:
        return self.gpu.min_max(self.data)

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[float, float]:
        values = self._value_range
        if values.has_nan and not skip_nan:
            return np.nan, np.nan
        return values.low, values.high
