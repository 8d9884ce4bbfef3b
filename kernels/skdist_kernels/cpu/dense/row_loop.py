"""The loops over single rows, which prepare them or give a number for each."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from skdist_kernels.cpu.dense.along_rows import AlongRows
from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import I64, Array, Code, Value
from skdist_kernels.expression import Expr, X, largest
from skdist_kernels.formula import Parameters
from skdist_kernels.lazy import bounded_cache

_MAX_ABS = largest(abs(X))


class RowLoop:
    """Evaluates ``root`` for each row, giving a new row or one number as ``root`` does.

    If ``root`` reads ``y`` as well as ``x``, row i of one goes with row i of the other.
    """

    def __init__(self, root: Expr, dtype: np.dtype, result_dtype: np.dtype) -> None:
        self.root = root
        self.result_dtype = result_dtype
        self.parameters = Parameters([root])
        rows = ArrayType(dtype, 3)
        types = [rows, rows, ArrayType(dtype, 2), ArrayType(result_dtype, 3)]
        self._kernel: Kernel = build_kernel(self._write, types, "rows", root.digest)

    def _write(self, code: Code, x: Array, y: Array, param_buffer: Array, out: Array) -> None:
        with code.loop(0, out.shape[0]) as item, code.loop(0, x.shape[1]) as index:
            rows = {"x": x.item(item).row(index), "y": y.item(item).row(index)}
            row = AlongRows.of(self.parameters, param_buffer.item(item).data, x.shape[2], **rows)
            target = out.item(item).row(index)

            def store(feature: Value | int, values: Value) -> None:
                target[feature] = values.cast(target.element)

            if self.root.per_feature:
                row.each_feature(self.root, store)
            else:
                store(0, row.evaluate(self.root))

    def mapping(self, param_buffer: np.ndarray) -> Callable[..., np.ndarray]:
        """Return a quicker function of ``x`` and perhaps ``y``, for a root that gives a row."""
        kernel = self._kernel
        dtype = self.result_dtype

        def mapped(x: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
            y = x if y is None else y
            out = np.empty(y.shape, dtype)
            kernel((x, y, param_buffer, out))
            return out

        return mapped

    def __call__(
        self,
        x: np.ndarray,
        param_buffer: np.ndarray,
        y: np.ndarray | None = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Map (items, rows, features) to the same shape, or to (items, rows, 1)."""
        if out is None:
            shape = x.shape if self.root.per_feature else (*x.shape[:-1], 1)
            out = np.empty(shape, self.result_dtype)
        self._kernel((x, x if y is None else y, param_buffer, out))
        return out


@bounded_cache
def row_loop(root: Expr, dtype: np.dtype, result_dtype: np.dtype | None = None) -> RowLoop:
    return RowLoop(root, dtype, dtype if result_dtype is None else result_dtype)


@cache
def finite_loop(dtype: np.dtype) -> Kernel:
    """Return a kernel of two contiguous 1-D arrays, which gives 1 if both are all finite."""

    def is_finite(array: Array) -> Value:
        # There are no parameters, so the array itself can stand in for their buffer.
        row = AlongRows.of(Parameters([]), array.data, array.shape[0], x=array.data)
        return row.evaluate(_MAX_ABS) < math.inf

    def write(code: Code, first: Array, second: Array) -> Value:
        return (is_finite(first) & is_finite(second)).cast(I64)

    return build_kernel(write, [ArrayType(dtype, 1)] * 2, "finite")
