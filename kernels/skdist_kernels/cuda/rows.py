"""Kernels that give a thread one row, or one pair of rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import THREADS, Kernel, parts
from skdist_kernels.cuda.render import AT_FEATURE, PAIR, Scope
from skdist_kernels.expression import Expr, walk
from skdist_kernels.formula import Formula, Parameters

_MAP_ROW = f"void map_row({PAIR}, Row<Result> out)"


def element_dtype(roots: Sequence[Expr], dtype: np.dtype) -> np.dtype:
    """The dtype of the rows that ``roots`` read, where the arithmetic is in ``dtype``."""
    return np.dtype(np.int32) if any(node.kind == "word" for node in walk(roots)) else dtype


class RowKernel:
    """Maps (items, rows, features) to (items, rows, width); a width of None keeps the features."""

    def __init__(self, scope: Scope, element: np.dtype, result: np.dtype, width: int | None):
        self.parameters, self._result, self._width = scope.parameters, result, width
        types = {"Real": scope.dtype, "Element": element, "Result": result}
        self.kernel = Kernel("rows", types, scope.text)

    def __call__(
        self, gpu: Gpu, x: DeviceArray, tables: DeviceArray, y: DeviceArray | None = None
    ) -> DeviceArray:
        """With ``y``, row i of one goes with row i of the other."""
        y = x if y is None else y
        n_items, n_rows = max(len(x), len(y), len(tables)), x.shape[1]
        width = x.shape[2] if self._width is None else self._width
        out = gpu.xp.empty((n_items, n_rows, width), self._result)
        self.kernel(gpu, parts(n_items * n_rows, THREADS) if width else 0, x, y, tables, out)
        return out


def totals_kernel(roots: Sequence[Expr], parameters: Parameters, dtype: np.dtype) -> RowKernel:
    """Gives each row its own reductions, as float64, which holds any of them exactly."""
    scope = Scope(dtype, parameters)
    with scope.block(_MAP_ROW):
        scope.reduce(roots)
        for index, root in enumerate(roots):
            scope.write(f"out[{index}] = {scope.evaluate(root)};")
    return RowKernel(scope, element_dtype(roots, dtype), np.dtype(np.float64), len(roots))


@cache
def row_kernel(root: Expr, dtype: np.dtype) -> RowKernel:
    """Gives each row a new one, with the value of ``root`` at each feature."""
    scope = Scope(dtype, Parameters([root]))
    with scope.block(_MAP_ROW):
        scope.reduce([root])
        with scope.block("for (Index feature = 0; feature < out.size; ++feature)", AT_FEATURE):
            scope.write(f"out[feature] = {scope.evaluate(root)};")
    return RowKernel(scope, dtype, dtype, None)


@cache
def paired_kernel(formula: Formula, dtype: np.dtype) -> RowKernel:
    """Gives ``formula`` for row i of x with row i of y, to the bit as a tile does."""
    scope = Scope(dtype, formula.parameters)
    scope.define_pair_value("pair_value", formula)
    with scope.block(_MAP_ROW):
        scope.write("out[0] = pair_value(table, x, y);")
    return RowKernel(scope, element_dtype([formula.value], dtype), dtype, 1)
