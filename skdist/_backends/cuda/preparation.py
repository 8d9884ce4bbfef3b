"""Row preparations on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from skdist._backends.common.preparation import BlockMap, DerivativeLoop, Preparation
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.operand import Operand
from skdist._metrics.spec import BoundMetric, Params
from skdist._utils.chunking import Items
from skdist._utils.linalg import INNER_PRODUCT
from skdist._utils.options import FLOAT64
from skdist_kernels.cuda import derivatives
from skdist_kernels.cuda.convert import as_numbers, as_truths
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import empty_argument
from skdist_kernels.cuda.rows import row_kernel
from skdist_kernels.cuda.tiles import TileRows, tile_loop
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Formula, Parameters

_LOADED_COPIES = 3
"""The copies that loading makes of a row once it is read: converted, contiguous and pinned."""

_STEP_FEATURE_BYTES = 4 * 8
"""An allowance of four float64 numbers for one feature in one preparation step."""


def upload_params(gpu: Gpu, parameters: Parameters, values: Params, dtype: np.dtype) -> DeviceArray:
    """Return a metric's values on the GPU, as parameter buffers of shape (items, 1, numbers)."""
    return gpu.upload(parameters.to_buffer(values, dtype)[:, None])


class CudaPreparation(Preparation):
    """Brings blocks of an operand to a GPU, and runs a metric's preparation steps there."""

    derivative_loops = derivatives

    def __init__(self, gpu: Gpu, metric: BoundMetric, dtype: np.dtype, n_features: int) -> None:
        # The base class uses these two as it builds the steps.
        self._gpu = gpu
        self.xp = gpu.xp
        super().__init__(metric, dtype, n_features)

    def row_bytes(self, operand: Operand) -> int:
        """Return the most scratch that preparing one row takes, on the GPU or on the host."""
        step_bytes = _STEP_FEATURE_BYTES * self.width * len(self.steps)
        is_on_gpu = isinstance(operand, GpuOperand)
        if is_on_gpu and operand.dtype == self.dtype and self.binarize is None:
            return step_bytes
        read_bytes = operand.n_features * operand.dtype.itemsize
        loaded_bytes = _LOADED_COPIES * self.width * self.dtype.itemsize
        return read_bytes + loaded_bytes + step_bytes

    def load(self, operand: Operand, items: Items, rows: slice) -> DeviceArray:
        if not isinstance(operand, GpuOperand):
            return self._upload(self.load_on_host(operand.read(items, rows)))
        block = operand.view(items, rows)
        if self.binarize is None:
            return self.convert(block, self.dtype)
        return as_truths(self._gpu, block, self.binarize.n_bits, self.dtype)

    def convert(self, block: DeviceArray, dtype: np.dtype) -> DeviceArray:
        return as_numbers(self._gpu, block, dtype)

    def _upload(self, array: np.ndarray) -> DeviceArray:
        return self._gpu.upload(array)

    def _row_map(self, expression: Expr) -> Callable[..., DeviceArray]:
        gpu = self._gpu
        kernel = row_kernel(expression, self.dtype)
        param_buffers = upload_params(gpu, kernel.parameters, self.metric.values, self.dtype)

        def map_rows(x: DeviceArray, y: DeviceArray | None = None) -> DeviceArray:
            return kernel(gpu, x, param_buffers, y)

        return map_rows

    def bind(self, build: Callable[..., Callable], formula: Formula, *how: str) -> DerivativeLoop:
        gpu = self._gpu
        loop = build(formula, self.dtype, *how)
        param_buffers = upload_params(gpu, formula.parameters, self.metric.values, self.dtype)

        def run_loop(
            x: DeviceArray,
            x_tangent: DeviceArray,
            y: DeviceArray,
            y_tangent: DeviceArray,
            *other_arguments: DeviceArray | int,
        ) -> None:
            loop(gpu, x, x_tangent, y, y_tangent, param_buffers, *other_arguments)

        return run_loop

    def product_with(self, matrix: np.ndarray) -> BlockMap:
        # CuPy's matmul may be set to a lower precision, and its bits depend on the block's size.
        gpu = self._gpu
        loop = tile_loop(INNER_PRODUCT, FLOAT64, matrix.shape[1])
        no_params = empty_argument(gpu, FLOAT64)

        @cache
        def uploaded_matrix() -> TileRows:
            return loop.block(gpu, "y", gpu.upload(matrix[None]), no_params)

        def multiply(block: DeviceArray) -> DeviceArray:
            n_items, n_rows, _ = block.shape
            out = gpu.xp.empty((n_items, n_rows, len(matrix)), FLOAT64)
            rows = loop.block(gpu, "x", self.convert(block, FLOAT64), no_params)
            loop.store(gpu, rows, uploaded_matrix(), no_params, out)
            return out

        return multiply
