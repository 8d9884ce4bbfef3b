"""Loops that evaluate a derivative one pair at a time, with the features in the vector lanes.

The formula's reductions may nest, and it may read a tangent beside each row. Every loop is a kernel
of ``(x, x's tangent, y, y's tangent, param_buffer, ...)``, with blocks (items, rows, features).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from skdist_kernels.backward import DISTANCE, GRAD
from skdist_kernels.cpu.dense.along_rows import AlongRows
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, Array, Code, Value
from skdist_kernels.derivative import X_TANGENT, Y_TANGENT
from skdist_kernels.formula import Formula
from skdist_kernels.lazy import bounded_cache

PairAt = Callable[[Value, Value], AlongRows]


def _build(
    formula: Formula, dtype: np.dtype, body: Callable[..., None], more: list[Any], *identity: object
) -> Kernel:
    """``body(code, pair_at, n, m, *more)`` writes the loops for one item of the last argument."""

    def write(code: Code, *arguments: Any) -> None:
        with code.loop(0, arguments[-1].shape[0]) as item:
            x, x_tangent, y, y_tangent, params, *rest = (
                each.item(item) if isinstance(each, Array) else each for each in arguments
            )

            def pair_at(i: Value, j: Value) -> AlongRows:
                rows = {"x": x.row(i), "y": y.row(j)}
                pair = AlongRows.of(formula.parameters, params.data, x.shape[1], **rows)
                pair.sources |= {X_TANGENT: [x_tangent.row(i)], Y_TANGENT: [y_tangent.row(j)]}
                return pair

            body(code, pair_at, x.shape[0], y.shape[0], *rest)

    arguments = [*[ArrayType(dtype, 3)] * 4, ArrayType(dtype, 2), *more]
    return build_kernel(write, arguments, "derivative", formula.digest, *identity)


@bounded_cache
def paired_rows_loop(formula: Formula, dtype: np.dtype) -> Kernel:
    """With ``(grad, distances, out)``, stores a row for row i of x with row i of y.

    ``grad`` and ``distances`` have shape (items, rows, 1).
    """

    def body(code: Code, pair_at: PairAt, n: Value, m: Value, *arrays: Array) -> None:
        grad, distances, out = arrays
        with code.loop(0, n) as i:
            pair, store = pair_at(i, i), out.row(i).__setitem__
            pair.scope.known |= {GRAD: grad.row(i)[0], DISTANCE: distances.row(i)[0]}
            if formula.fallback is None:
                pair.each_feature(formula.value, store)
                return
            with code.branch(pair.evaluate(formula.guards[0]), likely=True) as (then, otherwise):
                with then:
                    pair.branched().each_feature(formula.value, store)
                with otherwise:
                    pair.branched().each_feature(formula.fallback.value, store)

    return _build(formula, dtype, body, [ArrayType(dtype, 3)] * 3, "paired")


@bounded_cache
def summed_rows_loop(formula: Formula, dtype: np.dtype, side: str) -> Kernel:
    """With ``(grad, accumulators)``, adds each pair's row to the float64 row of its ``side``."""

    def body(code: Code, pair_at: PairAt, n: Value, m: Value, grad: Array, sums: Array) -> None:
        with code.loop(0, n) as i, code.loop(0, m) as j, code.when(grad.row(i)[j].ne(0)):
            pair, target = pair_at(i, j), sums.row(i if side == "x" else j)
            pair.scope.known[GRAD] = grad.row(i)[j]

            def add(feature: Value, values: Value) -> None:
                target[feature] = target.load(feature, values.width) + values.cast(F64)

            pair.each_feature(formula.value, add)

    arrays = [ArrayType(dtype, 3), ArrayType(np.float64, 3)]
    return _build(formula, dtype, body, arrays, "summed", side)


@bounded_cache
def pair_values_loop(formula: Formula, dtype: np.dtype) -> Kernel:
    """With ``(paired, top, left, side, out)``, stores a number for each pair.

    With ``paired``, row i meets row i alone. Where ``side`` is not 0, ``out`` is one condensed row
    for a square of that side, in which the block starts at ``(top, left)``.
    """

    def body(code: Code, pair_at: PairAt, n: Value, m: Value, *arguments: Any) -> None:
        paired, top, left, side, out = arguments
        with code.loop(0, n) as i:
            row, is_full = top + i, side.eq(0)
            start = row * side - row * (row + 1) // 2 + left - row - 1
            target = out.row(is_full.select(i, 0)) + is_full.select(0, start)
            first = is_full.select(0, (row + 1 - left).at_least(0))
            with code.loop(first, paired.eq(0).select(m, 1)) as j:
                target[j] = pair_at(i, j + paired * i).evaluate(formula.value)

    return _build(formula, dtype, body, [*[INTEGER] * 4, ArrayType(dtype, 3)], "values")
