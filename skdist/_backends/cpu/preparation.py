"""Row preparations on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from skdist._backends.common.preparation import BlockMap, Preparation, binarize
from skdist._inputs.operand import Operand, as_contiguous
from skdist._metrics.spec import BoundMetric
from skdist._metrics.steps import Binarize, Rank, RowMap, ToSphere, Whiten
from skdist._utils.chunking import Items
from skdist._utils.linalg import inner_products
from skdist._utils.options import FLOAT64
from skdist_kernels.cpu.dense.row_loop import row_loop
from skdist_kernels.cpu.gradients import derivative_loop
from skdist_kernels.expression import Expr, cost
from skdist_kernels.formula import Formula

Kernel = Callable[[tuple], int]


class CpuPreparation(Preparation):
    """``row_ns`` and ``row_bytes`` are the rough time, and the most scratch, for one row.

    ``deferred`` is an angular metric's one step, which its guarded forms run as they pack rows.
    """

    def __init__(self, metric: BoundMetric, dtype: np.dtype, n_features: int) -> None:
        super().__init__(metric, dtype, n_features)
        self.deferred: RowMap | None = None
        match metric.steps:
            case [RowMap() as only] if metric.euclidean and metric.euclidean.angular:
                self.deferred = only
        self.row_ns, self.row_bytes, size = 0.0, 0, self.width * dtype.itemsize
        for step in metric.steps:
            match step:
                case RowMap(expression):
                    row_ns, row_bytes = 10 + size * cost([expression]) / 400, size
                case Whiten():
                    row_ns, row_bytes = n_features * (2 + n_features / 16), 32 * n_features
                case ToSphere():
                    row_ns, row_bytes = 100, 128
                case Rank():
                    row_ns, row_bytes = 60 * n_features, 80 * n_features
                case Binarize(int(), to_words=True):
                    row_ns, row_bytes = 1, 4 * self.width
                case Binarize(n_bits):
                    row_ns, row_bytes = n_features / 4, (n_bits or n_features) + size
            self.row_ns, self.row_bytes = self.row_ns + row_ns, self.row_bytes + row_bytes

    convert = staticmethod(as_contiguous)
    derivative_loops = derivative_loop

    def load(self, operand: Operand, items: Items, rows: slice) -> np.ndarray:
        return self.load_on_host(operand.read(items, rows))

    def of_array(self, block: np.ndarray) -> np.ndarray:
        """Prepare rows that are at hand, in any layout."""
        return self.stages(self.load_on_host(block))[-1]

    def for_c_order(self, given: np.dtype) -> BlockMap | None:
        """The quickest way to prepare aligned C-contiguous rows, or None if they are ready."""
        match self.metric.steps:
            case [] if np.can_cast(given, self.dtype):
                return None if given == self.dtype else lambda rows: rows.astype(self.dtype)
            case [Binarize(to_words=True) as step]:
                return partial(binarize, step)
            case [RowMap()] if given == self.dtype:
                return self._maps[0]
        return self.of_array

    def _row_map(self, expression: Expr) -> Callable[..., np.ndarray]:
        loop = row_loop(expression, self.dtype)
        return loop.mapping(loop.parameters.to_buffer(self.metric.values, self.dtype))

    def bind(self, build: Callable[..., Any], formula: Formula, *how: str) -> Callable[..., Any]:
        loop = build(formula, self.dtype, *how)
        param_buffer = formula.parameters.to_buffer(self.metric.values, self.dtype)
        return lambda *arguments: loop((*arguments[:4], param_buffer, *arguments[4:]))

    def product_with(self, matrix: np.ndarray) -> BlockMap:
        matrix = np.ascontiguousarray(matrix)
        return lambda block: inner_products(as_contiguous(block, FLOAT64), matrix)
