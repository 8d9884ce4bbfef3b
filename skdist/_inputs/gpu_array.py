"""Inputs that are on a GPU already."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from skdist._inputs.devices import few_on_host, require_gpu
from skdist._inputs.operand import Operand
from skdist._inputs.types import DeviceArray
from skdist._utils.chunking import Items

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
        self._wait_for_range: Callable[[], ValueRange] | None = None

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
        if not self.is_comparable_to(other):
            return False
        return not few_on_host(self.differs_from(other)).item()

    def is_comparable_to(self, other: Operand) -> bool:
        """Return whether another operand is on a GPU too, and has the same shape."""
        return isinstance(other, GpuOperand) and self.shape == other.shape

    def differs_from(self, other: Operand) -> DeviceArray:
        """Queue a comparison with such an operand, and return a flag that is 0 if it is equal."""
        dtypes = (self.dtype.name, other.dtype.name)
        return self.gpu.differs(self.data, other.data, dtypes, equal_nan=False)

    def copy_of_data(self, n_jobs: int | None = 1) -> np.ndarray:
        """Return a copy on the host, so that a pickle of it loads anywhere."""
        with self.gpu.selected():
            return self.data.get()

    def start_min_max(self) -> Callable[[], ValueRange]:
        """Queue the scan that ``min_max`` reads, once, and return a function that waits for it."""
        if self._wait_for_range is None:
            self._wait_for_range = self.gpu.min_max(self.data)
        return self._wait_for_range

    def min_max(self, n_jobs: int | None = 1, skip_nan: bool = False) -> tuple[float, float]:
        wait_for_range = self.start_min_max()
        values = wait_for_range()
        if values.has_nan and not skip_nan:
            return np.nan, np.nan
        return values.low, values.high


def scan_together(operands: Sequence[Operand]) -> None:
    """Find the range of each operand of floats that is on a GPU, with one wait for them all."""
    waits = [
        operand.start_min_max()
        for operand in operands
        if isinstance(operand, GpuOperand) and operand.dtype.kind not in "biu"
    ]
    # The scans end in the order in which they were queued.
    if waits:
        waits[-1]()
