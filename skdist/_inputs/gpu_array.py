"""Inputs that are on a GPU already."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._inputs.devices import require_gpu
from skdist._inputs.operand import Operand
from skdist._utils.chunking import Items
from skdist._utils.options import MIB
from skdist_kernels.cuda.equality import are_equal
from skdist_kernels.cuda.gpu import DeviceArray


class DeviceOperand(Operand):
    """Kernels read it in place. Host code, such as an estimate of ``V``, reads it by the block."""

    def __init__(self, data: DeviceArray, name: str) -> None:
        super().__init__(data, name)
        self.gpu = require_gpu(data.device.id)

    def view(self, items: Items, rows: slice) -> DeviceArray:
        """What ``read`` gives, but on the GPU."""
        block = self.data[(*self.own_index(items), rows)]
        return block if block.ndim == 3 else block[None]

    def read(self, items: Items, rows: slice) -> np.ndarray:
        with self.gpu.selected():
            return self.gpu.download(self.view(items, rows))()

    def has_same_rows(self, other: Operand) -> bool:
        if self.data is other.data:
            return True
        if not isinstance(other, DeviceOperand) or self.shape != other.shape:
            return False
        with self.gpu.selected():
            dtypes = self.dtype.name, other.dtype.name
            return are_equal(self.gpu, self.data, other.data, dtypes, equal_nan=False)

    def copy_of_data(self) -> np.ndarray:
        """On the host, so that a pickle of it loads anywhere."""
        with self.gpu.selected():
            return self.data.get()

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[Any, Any]:
        if not self.data.size:
            return 0, 0
        with self.gpu.selected():
            blocks: Any = [self.data]
            if skip_nan and self.dtype.kind not in "biu":
                views = (self.view(*where) for where in self.blocks(8 * MIB))
                blocks = (self.gpu.xp.where(view == view, view, 0) for view in views)
            ends = [end.get()[()] for block in blocks for end in (block.min(), block.max())]
        return np.min(ends, initial=0), np.max(ends, initial=0)
