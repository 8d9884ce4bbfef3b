"""Run a metric's row preparations on blocks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import methodcaller

import numpy as np

from skdist._inputs.operand import as_contiguous
from skdist._metrics.spec import BoundMetric, Params
from skdist._metrics.steps import Binarize, RowMap, Step, ToSphere, Whiten
from skdist._utils.linalg import inner_products
from skdist._utils.options import FLOAT64
from skdist_kernels.cpu.pair_loop import row_dtype
from skdist_kernels.cpu.row_loop import row_loop
from skdist_kernels.derivative import row_vjp
from skdist_kernels.expression import cost

BlockMap = Callable[[np.ndarray], np.ndarray]


def _whiten(step: Whiten, block: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return inner_products(np.subtract(block, step.centre, order="C"), step.matrix)


def _to_sphere(block: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return ToSphere.apply(np, block)


def _block_map(step: Step, values: Params, dtype: np.dtype) -> BlockMap:
    match step:
        case RowMap(expression):
            loop = row_loop(expression, dtype)
            return loop.mapping(loop.parameters.to_buffer(values, dtype))
        case Whiten():
            return partial(_whiten, step)
        case ToSphere():
            return _to_sphere
        case Binarize():
            return step.apply


class Preparation:
    """From raw blocks to those that the formula reads.

    Attributes
    ----------
    width : the features, or words, in a prepared row.
    row_ns, row_bytes : the rough time, and the most scratch, for one row.
    """

    def __init__(self, metric: BoundMetric, dtype: np.dtype, n_features: int) -> None:
        self.dtype, self._real = row_dtype(metric.formula, dtype), dtype
        self._steps, self._values = metric.steps, metric.values
        self._maps = [_block_map(step, metric.values, dtype) for step in metric.steps]
        self.width, self.row_ns, self.row_bytes = n_features, 0.0, 0
        for step in metric.steps:
            self._account_for(step, dtype.itemsize)

    def _account_for(self, step: Step, itemsize: int) -> None:
        match step:
            case RowMap(expression):
                self.row_ns += 10 + self.width * itemsize * cost([expression]) / 400
                self.row_bytes += self.width * itemsize
            case Whiten():
                self.row_ns += self.width * (2 + self.width / 16)
                self.row_bytes += 32 * self.width
            case ToSphere():
                self.width, self.row_ns, self.row_bytes = 3, 100, 128
            case Binarize(n_bits, to_words):
                n_truths = self.width if n_bits is None else n_bits
                self.row_ns += self.width / 4
                self.width = (n_truths + 31) // 32 if to_words else n_truths
                self.row_bytes += n_truths + self.width * itemsize

    def for_c_order(self, given: np.dtype) -> BlockMap | None:
        """The quickest way to prepare aligned C-contiguous blocks; None if they are ready."""
        match self._steps:
            case []:
                return None if given == self.dtype else methodcaller("astype", self.dtype)
            case [Binarize(to_words=True)]:
                return self._maps[0]
            case [RowMap()] if given == self.dtype:
                return self._maps[0]
        return self

    def __call__(self, block: np.ndarray) -> np.ndarray:
        for step, apply in zip(self._steps, self._maps):
            block = apply(block if isinstance(step, Binarize) else as_contiguous(block, self._real))
        return as_contiguous(block, self.dtype)

    def vjp(self, block: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The gradient with respect to a raw ``block``, from ``gradient`` by its prepared rows."""
        dtype, blocks = self.dtype, [block]
        for apply in self._maps[:-1]:
            blocks.append(apply(as_contiguous(blocks[-1], dtype)))
        for step in reversed(self._steps):
            rows = as_contiguous(blocks.pop(), dtype)
            match step:
                case RowMap(expression):
                    loop = row_loop(row_vjp(expression), dtype)
                    param_buffer = loop.parameters.to_buffer(self._values, dtype)
                    out = np.empty(gradient.shape, dtype)
                    gradient = loop(rows, param_buffer, as_contiguous(gradient, dtype), out)
                case Whiten():
                    matrix = np.ascontiguousarray(step.matrix.T)
                    gradient = inner_products(as_contiguous(gradient, FLOAT64), matrix)
                case ToSphere():
                    gradient = ToSphere.vjp(np, rows, gradient)
        return gradient
