"""Loops that evaluate a derivative one pair at a time, with the features in the vector lanes.

The formula's reductions may nest, and it may read a tangent beside each row. Every loop is a kernel
of ``(x, x's tangent, y, y's tangent, param_buffer, ...)``, with blocks (items, rows, features).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skdist_kernels.backward import DISTANCE, GRAD
from skdist_kernels.cpu.dense.along_rows import AlongRows
from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArgumentType, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, Array, Code, Value
from skdist_kernels.cpu.sinks.base import condensed_start
from skdist_kernels.derivative import X_TANGENT, Y_TANGENT
from skdist_kernels.formula import Formula
from skdist_kernels.lazy import bounded_cache


class _Item(NamedTuple):
    """The arguments that every loop starts with, for one batch item."""

    x: Array
    x_tangent: Array
    y: Array
    y_tangent: Array
    param_buffer: Array

    def pair(self, formula: Formula, i: Value, j: Value) -> AlongRows:
        """Start on the expressions of one pair."""
        n_features = self.x.shape[1]
        pair = AlongRows.of(
            formula.parameters, self.param_buffer.data, n_features, x=self.x.row(i), y=self.y.row(j)
        )
        pair.sources[X_TANGENT] = [self.x_tangent.row(i)]
        pair.sources[Y_TANGENT] = [self.y_tangent.row(j)]
        return pair


def _build(
    formula: Formula,
    dtype: np.dtype,
    write_item: Callable[..., None],
    own_types: list[ArgumentType],
    *identity: object,
) -> Kernel:
    """Compile a loop over the batch items of its last argument.

    ``write_item(code, item, *own_arguments)`` writes the loops for one of them.
    """
    n_shared = len(_Item._fields)

    def write(code: Code, *arguments: Argument) -> None:
        n_items = arguments[-1].shape[0]
        with code.loop(0, n_items) as index:
            of_item = [each.item(index) if isinstance(each, Array) else each for each in arguments]
            write_item(code, _Item._make(of_item[:n_shared]), *of_item[n_shared:])

    rows = ArrayType(dtype, 3)
    types = [rows, rows, rows, rows, ArrayType(dtype, 2), *own_types]
    return build_kernel(write, types, "derivative", formula.digest, *identity)


@bounded_cache
def paired_rows_loop(formula: Formula, dtype: np.dtype) -> Kernel:
    """Return the loop that stores a row for row i of x with row i of y.

    Its own arguments are ``(grad, distances, out)``. The first two have shape (items, rows, 1).
    """

    def write_item(code: Code, item: _Item, grad: Array, distances: Array, out: Array) -> None:
        with code.loop(0, item.x.shape[0]) as i:
            pair = item.pair(formula, i, i)
            pair.scope.known[GRAD] = grad.row(i)[0]
            pair.scope.known[DISTANCE] = distances.row(i)[0]
            store = out.row(i).__setitem__
            if formula.fallback is None:
                pair.each_feature(formula.value, store)
                return
            is_accurate = pair.evaluate(formula.guards[0])
            with code.branch(is_accurate, likely=True) as (then, otherwise):
                with then:
                    pair.branched().each_feature(formula.value, store)
                with otherwise:
                    pair.branched().each_feature(formula.fallback.value, store)

    block = ArrayType(dtype, 3)
    return _build(formula, dtype, write_item, [block, block, block], "paired")


@bounded_cache
def summed_rows_loop(formula: Formula, dtype: np.dtype, side: str) -> Kernel:
    """Return the loop that adds each pair's row to the float64 sums of its row on ``side``.

    Its own arguments are ``(grad, sums)``.
    """

    def write_item(code: Code, item: _Item, grad: Array, sums: Array) -> None:
        with (
            code.loop(0, item.x.shape[0]) as i,
            code.loop(0, item.y.shape[0]) as j,
            code.when(grad.row(i)[j].ne(0)),
        ):
            pair = item.pair(formula, i, j)
            pair.scope.known[GRAD] = grad.row(i)[j]
            target = sums.row(i if side == "x" else j)

            def add(feature: Value, values: Value) -> None:
                target[feature] = target.load(feature, values.width) + values.cast(F64)

            pair.each_feature(formula.value, add)

    own_types: list[ArgumentType] = [ArrayType(dtype, 3), ArrayType(np.float64, 3)]
    return _build(formula, dtype, write_item, own_types, "summed", side)


@bounded_cache
def pair_values_loop(formula: Formula, dtype: np.dtype) -> Kernel:
    """Return the loop that stores a number for each pair.

    Its own arguments are ``(paired, top, left, side, out)``. If ``paired`` is 1, row i meets row i
    alone. Unless ``side`` is 0, ``out`` is the condensed form of a square with that side, in which
    the block starts at ``(top, left)``.
    """

    def write_item(
        code: Code, item: _Item, paired: Value, top: Value, left: Value, side: Value, out: Array
    ) -> None:
        is_paired = paired.ne(0)
        is_full = side.eq(0)
        n_columns = is_paired.select(1, item.y.shape[0])
        with code.loop(0, item.x.shape[0]) as i:
            row = top + i
            condensed_offset = condensed_start(row, side) + left
            target = out.row(is_full.select(i, 0)) + is_full.select(0, condensed_offset)
            first_column = is_full.select(0, (row + 1 - left).at_least(0))
            with code.loop(first_column, n_columns) as j:
                pair = item.pair(formula, i, is_paired.select(i, j))
                target[j] = pair.evaluate(formula.value)

    own_types = [INTEGER, INTEGER, INTEGER, INTEGER, ArrayType(dtype, 3)]
    return _build(formula, dtype, write_item, own_types, "values")
