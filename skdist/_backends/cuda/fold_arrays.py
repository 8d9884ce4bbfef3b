"""A fold's weights and offsets as the CUDA kernels read them, from whichever device holds them."""

from __future__ import annotations

import numpy as np

from skdist._core.folds import RowFold, kernel_array
from skdist._inputs.types import Array
from skdist._utils.chunking import Block, Items
from skdist._utils.options import FLOAT64
from skdist_kernels.cuda.convert import as_numbers
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import empty_argument
from skdist_kernels.folds import FoldArrays

_KERNEL_AXES = 3


def as_argument(
    gpu: Gpu, values: Array | None, dtype: np.dtype, scales: Array | None = None
) -> DeviceArray:
    """Return values, times any ``scales`` from their own device, as a kernel's array of ``dtype``.

    An array that is on the GPU and needs no change is read in place. None gives an empty array.
    """
    if values is None:
        return empty_argument(gpu, dtype)
    if not gpu.holds(values):
        return gpu.upload(kernel_array(values, _KERNEL_AXES, dtype, scales=scales))
    values = values[(None,) * (_KERNEL_AXES - values.ndim)]
    if scales is not None:
        values = as_numbers(gpu, values, FLOAT64) * scales
    return as_numbers(gpu, values, dtype)


def column_bytes(request: RowFold) -> int:
    """Return the most memory that :class:`GpuFoldArrays` takes for one column.

    A weight may be held in float64, again when it is scaled, and then in the working dtype.
    """
    return 3 * FLOAT64.itemsize * request.n_outputs


class GpuFoldArrays:
    """Gives the arrays of a fold for one block after another.

    If ``max_columns`` allows, the vector of all columns is converted and uploaded only once for
    each group of batch items.
    """

    def __init__(
        self, gpu: Gpu, request: RowFold, dtype: np.dtype, n_columns: int, max_columns: int
    ) -> None:
        self._gpu = gpu
        self._request = request
        self._dtype = dtype
        self._all_columns = slice(0, n_columns) if n_columns <= max_columns else None
        scalars = request.fold.parameters.to_buffer(request.values, dtype)
        self._param_buffer = gpu.upload(scalars[None])
        self._kept_items: Items | None = None
        self._kept: list[DeviceArray] = []

    def for_block(self, block: Block) -> FoldArrays[DeviceArray]:
        if self._all_columns is None:
            weights, column_offsets = self._of_columns(block)
        else:
            weights, column_offsets = (array[..., block.columns] for array in self._whole(block))
        row_offsets = self._request.vectors(block).row_offsets
        return FoldArrays(
            param_buffer=self._param_buffer,
            weights=weights,
            row_offsets=as_argument(self._gpu, row_offsets, self._dtype),
            column_offsets=column_offsets,
        )

    def _whole(self, block: Block) -> list[DeviceArray]:
        """Return the weights and the offsets of all columns, for the items of a block."""
        assert self._all_columns is not None
        is_shared = not self._request.vector_batch
        if not (self._kept and (is_shared or self._kept_items == block.items)):
            self._kept.clear()  # The old arrays are freed before the next are made.
            self._kept = self._of_columns(block._replace(columns=self._all_columns))
            self._kept_items = block.items
        return self._kept

    def _of_columns(self, block: Block) -> list[DeviceArray]:
        vectors = self._request.vectors(block)
        return [
            as_argument(self._gpu, vectors.weights, self._dtype, vectors.weight_scales),
            as_argument(self._gpu, vectors.column_offsets, self._dtype),
        ]
