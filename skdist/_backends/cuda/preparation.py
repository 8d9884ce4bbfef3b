"""Bring blocks to the GPU, and run a metric's row preparations there."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from skdist._inputs.gpu_array import DeviceOperand
from skdist._inputs.operand import Operand, as_contiguous
from skdist._metrics.spec import BoundMetric, Params
from skdist._metrics.steps import Binarize, RowMap, Step, ToSphere, Whiten
from skdist._utils.chunking import Items
from skdist._utils.linalg import INNER_PRODUCT
from skdist._utils.options import FLOAT64
from skdist_kernels.cuda.convert import as_numbers, as_truths
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import ceil_div
from skdist_kernels.cuda.rows import element_dtype, row_kernel
from skdist_kernels.cuda.tiles import tile_loop
from skdist_kernels.derivative import row_vjp
from skdist_kernels.formula import Parameters

BlockMap = Callable[[DeviceArray], DeviceArray]


def upload_params(gpu: Gpu, parameters: Parameters, values: Params, dtype: np.dtype) -> DeviceArray:
    return gpu.upload(parameters.to_buffer(values, dtype)[:, None])


def fetch(gpu: Gpu, operand: Operand, items: Items, rows: slice, dtype: np.dtype) -> DeviceArray:
    """A block (items, rows, features) on the GPU, in place if it is there with that dtype."""
    if isinstance(operand, DeviceOperand):
        return as_numbers(gpu, operand.view(items, rows), dtype)
    return gpu.upload(as_contiguous(operand.read(items, rows), dtype))


def product_with(gpu: Gpu, matrix: np.ndarray) -> BlockMap:
    """Maps each row to ``matrix @ row`` in float64, whatever precision CuPy's matmul is set to."""
    loop = tile_loop(INNER_PRODUCT, FLOAT64, matrix.shape[1])
    param_buffers = upload_params(gpu, INNER_PRODUCT.parameters, {}, FLOAT64)
    columns = loop.block(gpu, "y", gpu.upload(matrix[None]), param_buffers)

    def multiply(block: DeviceArray) -> DeviceArray:
        out = gpu.xp.empty((*block.shape[:2], len(matrix)), FLOAT64)
        loop.store(gpu, loop.block(gpu, "x", block, param_buffers), columns, param_buffers, out)
        return out

    return multiply


def block_map(gpu: Gpu, step: Step, metric: BoundMetric, dtype: np.dtype) -> BlockMap:
    match step:
        case RowMap(expression):
            kernel = row_kernel(expression, dtype)
            param_buffers = upload_params(gpu, kernel.parameters, metric.values, dtype)
            return lambda block: kernel(gpu, block, param_buffers)
        case Whiten():
            multiply, centre = product_with(gpu, step.matrix), gpu.upload(step.centre)

            def whiten(block: DeviceArray) -> DeviceArray:
                return as_numbers(gpu, multiply(as_numbers(gpu, block, FLOAT64) - centre), dtype)

            return whiten
        case ToSphere():
            return lambda block: ToSphere.apply(gpu.xp, block)
    raise TypeError(f"{step} must be the first step of a recipe.")


class Preparation:
    """From an operand to the blocks that the formula reads.

    Attributes
    ----------
    width : the features, or words, in a prepared row.
    """

    def __init__(self, gpu: Gpu, metric: BoundMetric, dtype: np.dtype, n_features: int) -> None:
        self._gpu, self.dtype = gpu, element_dtype([metric.formula.value], dtype)
        steps = list(metric.steps)
        self._binarize: Binarize | None = None
        self.width = 3 if ToSphere() in steps else n_features
        if steps and isinstance(steps[0], Binarize):
            self._binarize = first = steps[0]
            n_truths = n_features if first.n_bits is None else first.n_bits
            self.width, steps = ceil_div(n_truths, 32) if first.to_words else n_truths, steps[1:]
        self._metric, self._steps = metric, steps
        self._maps = [block_map(gpu, step, metric, dtype) for step in steps]

    def row_bytes(self, operand: Operand) -> int:
        """The most scratch for one row, on the GPU or on the host."""
        is_ready = isinstance(operand, DeviceOperand) and operand.dtype == self.dtype
        # Read, converted, made contiguous and pinned.
        moving = operand.n_features * operand.dtype.itemsize + 3 * self.width * self.dtype.itemsize
        mapping = 24 * self.width * len(self._maps)
        return mapping if is_ready and not self._binarize else moving + mapping

    def _first(self, operand: Operand, items: Items, rows: slice) -> DeviceArray:
        gpu, step = self._gpu, self._binarize
        if step is None:
            return fetch(gpu, operand, items, rows, self.dtype)
        if isinstance(operand, DeviceOperand):
            return as_truths(gpu, operand.view(items, rows), step.n_bits, self.dtype)
        return gpu.upload(as_contiguous(step.apply(operand.read(items, rows)), self.dtype))

    def __call__(self, operand: Operand, items: Items, rows: slice) -> DeviceArray:
        block = self._first(operand, items, rows)
        for step in self._maps:
            block = step(block)
        return block

    def stages(self, operand: Operand, items: Items, rows: slice) -> list[DeviceArray]:
        """The block before each step, and after the last."""
        blocks = [self._first(operand, items, rows)]
        for step in self._maps:
            blocks.append(step(blocks[-1]))
        return blocks

    def vjp(self, stages: list[DeviceArray], gradient: DeviceArray) -> DeviceArray:
        """The gradient with respect to the first of ``stages``, from ``gradient`` by the last."""
        gpu, dtype = self._gpu, self.dtype
        for step, rows in reversed(list(zip(self._steps, stages))):
            match step:
                case RowMap(expression):
                    kernel = row_kernel(row_vjp(expression), dtype)
                    param_buffers = upload_params(
                        gpu, kernel.parameters, self._metric.values, dtype
                    )
                    gradient = kernel(gpu, rows, param_buffers, as_numbers(gpu, gradient, dtype))
                case Whiten():
                    gradient = product_with(gpu, step.matrix.T)(as_numbers(gpu, gradient, FLOAT64))
                case ToSphere():
                    gradient = ToSphere.vjp(gpu.xp, rows, gradient)
        return gradient
