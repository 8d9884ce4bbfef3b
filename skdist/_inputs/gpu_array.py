"""Inputs that are on a GPU already."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._inputs.devices import require_gpu
from skdist._inputs.operand import Operand
from skdist._utils.chunking import Items
from skdist_kernels.lazy import cached_property


class GpuOperand(Operand):
    """Kernels read it in place. Host code, such as an estimate of ``V``, reads it by the block."""

    def __init__(self, data: Any, name: str) -> None:
        super().__init__(data, name)
        self.gpu = require_gpu(data.device.id)
        # The CPU's threads read it too, and their own streams would not wait for its values.
        self._on_callers_stream = self.gpu.capture()

    def view(self, items: Items, rows: slice) -> Any:
        """What ``read`` gives, but on the GPU."""
        block = self.data[(*self.own_index(items), rows)]
        return block if block.ndim == 3 else block[None]

    def read(self, items: Items, rows: slice) -> np.ndarray:
        with self._on_callers_stream():
            return self.gpu.download(self.view(items, rows))()

    def has_same_rows(self, other: Operand) -> bool:
        if self.data is other.data:
            return True
        if not isinstance(other, GpuOperand) or self.shape != other.shape:
            return False
        dtypes = self.dtype.name, other.dtype.name
        return self.gpu.are_equal(self.data, other.data, dtypes, equal_nan=False)

    def copy_of_data(self) -> np.ndarray:
        """The copy is on the host, so that a pickle of it loads anywhere."""
        with self.gpu.selected():
            return self.data.get()

    @cached_property
    def _range(self) -> tuple[Any, Any, bool]:
        return self.gpu.min_max(self.data)

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[Any, Any]:
        low, high, has_nan = self._range
        return (np.nan, np.nan) if has_nan and not skip_nan else (low, high)
