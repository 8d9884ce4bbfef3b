"""Row preparations on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from skdist._backends.common.preparation import BlockMap, Preparation
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.operand import Operand
from skdist._metrics.spec import BoundMetric, Params
from skdist._utils.chunking import Items
from skdist._utils.linalg import INNER_PRODUCT
from skdist._utils.options import FLOAT64
from skdist_kernels.cuda import derivatives
from skdist_kernels.cuda.convert import as_numbers, as_truths
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.rows import row_kernel
from skdist_kernels.cuda.tiles import tile_loop
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Formula, Parameters


def upload_params(gpu: Gpu, parameters: Parameters, values: Params, dtype: np.dtype) -> DeviceArray:
    return gpu.upload(parameters.to_buffer(values, dtype)[:, None])


class CudaPreparation(Preparation):
    derivative_loops = derivatives

    def __init__(self, gpu: Gpu, metric: BoundMetric, dtype: np.dtype, n_features: int) -> None:
        self._gpu, self.xp = gpu, gpu.xp
        super().__init__(metric, dtype, n_features)

    def row_bytes(self, operand: Operand) -> int:
        """The most scratch for one row, on the GPU or on the host."""
        is_ready = isinstance(operand, GpuOperand) and operand.dtype == self.dtype
        # A row is read, converted, made contiguous and pinned.
        moving = operand.n_features * operand.dtype.itemsize + 3 * self.width * self.dtype.itemsize
        mapping = 32 * self.width * len(self.steps)
        return mapping if is_ready and not self.binarize else moving + mapping

    def load(self, operand: Operand, items: Items, rows: slice) -> DeviceArray:
        if not isinstance(operand, GpuOperand):
            return self._upload(self.load_on_host(operand.read(items, rows)))
        if self.binarize is None:
            return self.convert(operand.view(items, rows), self.dtype)
        return as_truths(self._gpu, operand.view(items, rows), self.binarize.n_bits, self.dtype)

    def convert(self, block: DeviceArray, dtype: np.dtype) -> DeviceArray:
        return as_numbers(self._gpu, block, dtype)

    def _upload(self, array: np.ndarray) -> DeviceArray:
        return self._gpu.upload(array)

    def _row_map(self, expression: Expr) -> Callable[..., DeviceArray]:
        gpu, kernel = self._gpu, row_kernel(expression, self.dtype)
        param_buffers = upload_params(gpu, kernel.parameters, self.metric.values, self.dtype)
        return lambda x, y=None: kernel(gpu, x, param_buffers, y)

    def bind(self, build: Callable[..., Any], formula: Formula, *how: str) -> Callable[..., Any]:
        gpu, loop = self._gpu, build(formula, self.dtype, *how)
        param_buffers = upload_params(gpu, formula.parameters, self.metric.values, self.dtype)
        return lambda *arguments: loop(gpu, *arguments[:4], param_buffers, *arguments[4:])

    def product_with(self, matrix: np.ndarray) -> BlockMap:
        # CuPy's matmul may be set to a lower precision, and its bits depend on the block's size.
        gpu, loop = self._gpu, tile_loop(INNER_PRODUCT, FLOAT64, matrix.shape[1])
        no_params = gpu.xp.empty((1, 1, 0), FLOAT64)
        columns = cache(lambda: loop.block(gpu, "y", gpu.upload(matrix[None]), no_params))

        def multiply(block: DeviceArray) -> DeviceArray:
            out = gpu.xp.empty((*block.shape[:2], len(matrix)), FLOAT64)
            rows = loop.block(gpu, "x", self.convert(block, FLOAT64), no_params)
            loop.store(gpu, rows, columns(), no_params, out)
            return out

        return multiply
