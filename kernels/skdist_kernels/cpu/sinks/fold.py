"""The sink that folds each row, and the loop that gives a fold's gradient by the distances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from skdist_kernels.backward import DISTANCE, GRAD
from skdist_kernels.cpu.dense.along_rows import scalar_scope
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, I32, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.render import Scope
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.cpu.sinks.span import MAX_LANES, SpanSink
from skdist_kernels.expression import Expr, walk
from skdist_kernels.folds import COLUMN, NEW, OF_COLUMN, OF_ROW, OLD, Fold, State
from skdist_kernels.layout import Diagonal
from skdist_kernels.lazy import bounded_cache

RUN = 512
"""The columns in a run of values that are fed from memory. Blocks must start on a multiple."""


class FoldArguments(NamedTuple):
    """Rows count from ``row0`` in the whole matrix, but from 0 in these arrays, as columns do.

    Attributes
    ----------
    states : of shape (items, rows, outputs * 2).
    runs : of shape (outputs, 2, ``MAX_LANES``), flat, and holding empty states.
    weights : of shape (items, outputs, columns).
    of_rows, of_columns : of shape (items, rows) and (items, columns).
    """

    row0: Any
    column0: Any
    diagonal: Any
    states: Any
    spare: Any
    runs: Any
    param_buffer: Any
    weights: Any
    of_rows: Any
    of_columns: Any


def lanes_for(dtype: np.dtype) -> int:
    return 4 * current_target().vector_bytes // dtype.itemsize


def _merge(merged: State, old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
    scope = Scope(old[0].code, old[0].element, dict(zip((*OLD, *NEW), (*old, *new))))
    return [scope.evaluate(each) for each in merged]


def _numbers(
    root: Expr, of_rows: Array, of_columns: Array, item: Value, i: Value, j: Value, width: int
) -> dict[Expr, Value]:
    """Load those that ``root`` reads. The array of another is empty."""
    places = {OF_ROW: (of_rows, i, 1), OF_COLUMN: (of_columns, j, width)}
    used = set(walk([root]))
    return {
        leaf: array.item(item).data.load(at, lanes)
        for leaf, (array, at, lanes) in places.items()
        if leaf in used
    }


class FoldSink(SpanSink):
    """Each lane folds its own columns of a run, and the lanes meet when the run is closed."""

    def __init__(self, fold: Fold, dtype: np.dtype) -> None:
        super().__init__(fold.digest, dtype.name)
        self.fold, self.lanes = fold, lanes_for(dtype)

    def types(self, dtype: np.dtype) -> FoldArguments:
        arrays = (ArrayType(dtype, ndim) for ndim in (1, 1, 1, 3, 2, 2))
        return FoldArguments(INTEGER, INTEGER, INTEGER, ArrayType(np.float64, 3), *arrays)

    def take_span(self, i: Value, values: Pointer, start: Value, stop: Value) -> None:
        with self.code.loop(start, stop, self.lanes) as j:
            self._add(i, j, values.load(j, self.lanes), stop)
        self._close(i)

    def take_row(self, i: Value, values: Pointer, count: Value) -> None:
        with self.code.loop(0, count, RUN) as start:
            self.take_span(i, values, start, (start + RUN).at_most(count))

    @property
    def _n_outputs(self) -> Value:
        return self.args.states.shape[2] >> 1 if self.fold.is_weighted else self.code.constant(1)

    def _run(self, output: Value) -> list[Pointer]:
        start = self.args.runs.data + output * (2 * MAX_LANES)
        return [start, start + MAX_LANES]

    def _add(self, i: Value, j: Value, values: Value, stop: Value) -> None:
        code, args, fold, width = self.code, self.args, self.fold, values.width
        lanes, own = code.lane_numbers(width), args.row0 + i - args.column0 - j
        is_edge = (j + width > stop) | ((own >= 0) & (own < width))

        def on_diagonal(treatment: Diagonal) -> Value:
            lane = args.diagonal.eq(treatment).select(own.at_least(-1).at_most(width), -1)
            return lanes.eq(lane.cast(I32))

        distances = code.variable(values)
        with code.when(is_edge, likely=False):
            distances.value = on_diagonal(Diagonal.ZERO).select(0, values)
        known = {DISTANCE: distances.value, COLUMN: (lanes + j.cast(I32)).cast(values.element)}
        known |= _numbers(fold.term, args.of_rows, args.of_columns, self.item, i, j, width)
        scope = scalar_scope(fold.parameters, args.param_buffer.data).given(known)
        state = [code.variable(scope.evaluate(each).spread(width)) for each in fold.of_pair]
        with code.when(is_edge, likely=False):
            wanted = code.first_lanes(width, stop - j) & ~on_diagonal(Diagonal.SKIP)
            for part, empty in zip(state, fold.empty):
                part.value = wanted.select(part.value, empty)
        with code.loop(0, self._n_outputs) as output:
            new, run = [part.value for part in state], self._run(output)
            if fold.is_weighted:
                new[0] *= args.weights.item(self.item).row(output).load(j, width)
            old = [part.load(0, width) for part in run]
            code.forget_memory()  # A choice would become a masked store, which AMD's CPUs emulate.
            for place, before, after in zip(run, old, _merge(fold.stepped, old, new)):
                if after is not before:
                    place[0] = after

    def _close(self, i: Value) -> None:
        fold, args = self.fold, self.args
        with self.code.loop(0, self._n_outputs) as output:
            run = self._run(output)
            new = [part.load(0, self.lanes) for part in run]
            for part, empty in zip(run, fold.empty):
                part[0] = new[0].like(empty)
            while new[0].width > 1:
                new = _merge(fold.merged_in_run, *zip(*(part.halves() for part in new)))
            new = [part.cast(F64) for part in new]
            if fold.holds_column:
                new[1] += args.column0.cast(F64)
            state = args.states.item(self.item).row(i) + 2 * output
            state[0], state[1] = _merge(fold.merged, [state[0], state[1]], new)


@bounded_cache
def pair_gradient_loop(fold: Fold, dtype: np.dtype) -> Kernel:
    """A kernel that replaces each distance (items, rows, columns) by the gradient by it.

    It takes ``(distances, grad, param_buffer, weights, of_rows, of_columns, marked, only)``.
    ``grad`` has shape (items, rows, outputs). Each row has a ``marked`` column, which is left
    out, or else is the ``only`` one that counts. Rows of distances are padded, as the columns are.
    """
    width = lanes_for(dtype)

    def write(code: Code, distances: Array, grad: Array, param_buffer: Array, *rest: Any) -> None:
        weights, of_rows, of_columns, marked, only = rest
        scope = scalar_scope(fold.parameters, param_buffer.data)
        with code.loop(0, distances.shape[0]) as item, code.loop(0, distances.shape[1]) as i:
            row, incoming = distances.item(item).row(i), grad.item(item).row(i)
            with code.loop(0, distances.shape[2], width) as j:
                total = code.variable(incoming[0].spread(width))
                if fold.is_weighted:
                    total.value = total.value.like(0)
                    with code.loop(0, grad.shape[2]) as output:
                        own = weights.item(item).row(output).load(j, width)
                        total.value = own.fma(incoming[output], total.value)
                lane = (marked.item(item).data[i] - j).at_least(-1).at_most(width).cast(I32)
                counts = code.lane_numbers(width).eq(lane).eq(only.ne(0))
                known = {DISTANCE: row.load(j, width), GRAD: counts.select(total.value, 0)}
                known |= _numbers(fold.pair_gradient, of_rows, of_columns, item, i, j, width)
                row[j] = scope.given(known).evaluate(fold.pair_gradient)

    arguments = [ArrayType(dtype, ndim) for ndim in (3, 3, 1, 3, 2, 2)]
    arguments += [ArrayType(np.int64, 2), INTEGER]
    return build_kernel(write, arguments, "fold gradient", fold.digest)
