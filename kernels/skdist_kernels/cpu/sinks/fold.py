"""The sink that folds each row, and the loop that gives a fold's gradient by the distances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skdist_kernels.backward import DISTANCE, GRAD
from skdist_kernels.cpu.dense.along_rows import scalar_scope
from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, I32, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.render import Scope
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.cpu.sinks.span import MAX_LANES, SpanSink
from skdist_kernels.expression import Expr, digest_of, walk
from skdist_kernels.folds import COLUMN, COLUMN_OFFSET, NEW, OLD, ROW_OFFSET, Fold, State
from skdist_kernels.layout import Diagonal
from skdist_kernels.lazy import bounded_cache

RUN = 512
"""The columns in a run of values that are fed from memory. Blocks must start on a multiple."""

_VECTORS_AT_ONCE = 4
"""Independent vectors that a fold works on together, to hide the latency of its formula."""


class FoldArguments(NamedTuple):
    """The run-time arguments of a :class:`FoldSink`, or the type of each.

    All arrays cover only the block. An array that the fold does not read is empty.

    Attributes
    ----------
    row0, column0 : int
        The place of the block in the whole matrix.
    diagonal : Diagonal
        What becomes of the pairs of a row with itself.
    states : float64 array of shape (items, rows, outputs, state size), with the last two joined
        The states that the block is merged into.
    spare : array
        The scratch from ``new_spare``.
    runs : array
        The scratch from ``new_runs``.
    param_buffer : array of shape (scalars,)
        The values of the fold's scalars.
    weights : array of shape (items, outputs, columns)
    row_offsets : array of shape (items, rows)
    column_offsets : array of shape (items, columns)
    """

    row0: Argument
    column0: Argument
    diagonal: Argument
    states: Argument
    spare: Argument
    runs: Argument
    param_buffer: Argument
    weights: Argument
    row_offsets: Argument
    column_offsets: Argument


def lanes_for(dtype: np.dtype) -> int:
    """Return how many columns a fold takes in one step."""
    return _VECTORS_AT_ONCE * current_target().vector_bytes // dtype.itemsize


def new_runs(fold: Fold, n_outputs: int, dtype: np.dtype) -> np.ndarray:
    """Return an empty state for each lane of each output. A kernel leaves them empty again."""
    runs = np.empty((n_outputs, fold.rule.state_size, MAX_LANES), dtype)
    runs[:] = np.reshape(fold.rule.empty, (-1, 1))
    return runs.ravel()


def _merged(merge: State, old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
    """Write the code that merges two states."""
    known = dict(zip(OLD, old)) | dict(zip(NEW, new))
    scope = Scope(old[0].code, old[0].element, known)
    return [scope.evaluate(number) for number in merge]


def _load_offsets(
    root: Expr,
    row_offsets: Array,
    column_offsets: Array,
    item: Value,
    i: Value,
    j: Value,
    width: int,
) -> dict[Expr, Value]:
    """Load the offsets that ``root`` reads, for row ``i`` and ``width`` columns from ``j`` on."""
    nodes = set(walk([root]))
    offsets = {}
    if ROW_OFFSET in nodes:
        offsets[ROW_OFFSET] = row_offsets.item(item).data.load(i, 1)
    if COLUMN_OFFSET in nodes:
        offsets[COLUMN_OFFSET] = column_offsets.item(item).data.load(j, width)
    return offsets


def _is_lane(lane: Value, width: int) -> Value:
    """Return a mask that is true in that lane alone, or nowhere if the lane is out of range."""
    # Clamping first keeps a far lane from wrapping into range as a 32-bit number.
    clamped = lane.at_least(-1).at_most(width).cast(I32)
    return lane.code.lane_numbers(width).eq(clamped)


class FoldSink(SpanSink):
    """The sink that folds each row into its states.

    Each vector lane folds its own columns of a run. When the run ends, the lanes are merged with
    each other, and then into the row's float64 state.
    """

    def __init__(self, fold: Fold, dtype: np.dtype) -> None:
        super().__init__(fold.digest, dtype.name)
        self.fold = fold
        self.lanes = lanes_for(dtype)

    def types(self, dtype: np.dtype) -> FoldArguments:
        return FoldArguments(
            row0=INTEGER,
            column0=INTEGER,
            diagonal=INTEGER,
            states=ArrayType(np.float64, 3),
            spare=ArrayType(dtype, 1),
            runs=ArrayType(dtype, 1),
            param_buffer=ArrayType(dtype, 1),
            weights=ArrayType(dtype, 3),
            row_offsets=ArrayType(dtype, 2),
            column_offsets=ArrayType(dtype, 2),
        )

    def take_span(self, i: Value, values: Pointer, start: Value, stop: Value) -> None:
        with self.code.loop(start, stop, self.lanes) as j:
            states = self._states_of_pairs(i, j, values.load(j, self.lanes), stop)
            self._add_to_run(j, states)
        self._end_run(i)

    def take_row(self, i: Value, values: Pointer, count: Value) -> None:
        with self.code.loop(0, count, RUN) as start:
            self.take_span(i, values, start, (start + RUN).at_most(count))

    def _n_outputs(self) -> Value:
        return self.args.weights.shape[1] if self.fold.is_weighted else self.code.constant(1)

    def _run_of(self, output: Value) -> list[Pointer]:
        """Return the place of the lanes for each number of an output's state."""
        size = self.fold.rule.state_size
        start = self.args.runs.data + output * (size * MAX_LANES)
        return [start + slot * MAX_LANES for slot in range(size)]

    def _states_of_pairs(self, i: Value, j: Value, values: Value, stop: Value) -> list[Value]:
        """Return the state of each pair in a vector. It is empty for a pair that is left out."""
        code = self.code
        args = self.args
        fold = self.fold
        width = self.lanes
        diagonal_lane = args.row0 + i - args.column0 - j
        # Few vectors hold the diagonal or the end of the row, so the rest skip the masks.
        is_edge = (j + width > stop) | ((diagonal_lane >= 0) & (diagonal_lane < width))

        def on_diagonal_if(treatment: Diagonal) -> Value:
            return _is_lane(args.diagonal.eq(treatment).select(diagonal_lane, -1), width)

        distances = code.variable(values)
        with code.when(is_edge, likely=False):
            distances.value = on_diagonal_if(Diagonal.ZERO).select(0, values)

        columns = (code.lane_numbers(width) + j.cast(I32)).cast(values.element)
        offsets = _load_offsets(
            fold.term, args.row_offsets, args.column_offsets, self.item, i, j, width
        )
        scope = scalar_scope(fold.parameters, args.param_buffer.data)
        scope = scope.given({DISTANCE: distances.value, COLUMN: columns, **offsets})
        state = [code.variable(scope.evaluate(number).spread(width)) for number in fold.of_pair]

        with code.when(is_edge, likely=False):
            is_wanted = code.first_lanes(width, stop - j) & ~on_diagonal_if(Diagonal.SKIP)
            for number, empty in zip(state, fold.rule.empty):
                number.value = is_wanted.select(number.value, empty)
        return [number.value for number in state]

    def _add_to_run(self, j: Value, states: list[Value]) -> None:
        """Merge the states of the pairs from column ``j`` on into the run of each output."""
        with self.code.loop(0, self._n_outputs()) as output:
            new = list(states)
            if self.fold.is_weighted:
                new[0] *= self.args.weights.item(self.item).row(output).load(j, self.lanes)
            run = self._run_of(output)
            old = [place.load(0, self.lanes) for place in run]
            # LLVM would turn a choice between old and new into a masked store, which AMD emulates.
            self.code.forget_memory()
            for place, before, after in zip(run, old, _merged(self.fold.merge_later, old, new)):
                if after is not before:
                    place[0] = after

    def _end_run(self, i: Value) -> None:
        """Merge the run of each output into the state of row ``i``, and empty it."""
        rule = self.fold.rule
        with self.code.loop(0, self._n_outputs()) as output:
            run = self._run_of(output)
            new = [place.load(0, self.lanes) for place in run]
            for place, empty in zip(run, rule.empty):
                place[0] = new[0].like(empty)

            while new[0].width > 1:
                low_halves, high_halves = zip(*(number.halves() for number in new))
                new = _merged(self.fold.merge_in_run, low_halves, high_halves)
            new = [number.cast(F64) for number in new]
            if rule.column_slot is not None:
                # Within a run, columns count from the start of the block, to be exact in float32.
                new[rule.column_slot] += self.args.column0.cast(F64)

            state = self.args.states.item(self.item).row(i) + output * rule.state_size
            old = [state[slot] for slot in range(rule.state_size)]
            for slot, number in enumerate(_merged(rule.merge, old, new)):
                state[slot] = number


fold_sink = bounded_cache(FoldSink)


@bounded_cache
def pair_gradient_loop(fold: Fold, dtype: np.dtype) -> Kernel:
    """Return a kernel that stores the fold's gradient by each distance of a block.

    The kernel takes a tuple of:

    distances, out : arrays of shape (items, rows, columns)
        Their rows must be padded to a multiple of ``lanes_for(dtype)``. One item of distances may
        serve all items.
    grad : array of shape (items, rows, outputs)
        The gradient by the fold's results.
    param_buffer, weights, row_offsets, column_offsets
        As in :class:`FoldArguments`.
    marked_columns : int64 array of shape (items, rows)
        One column of the block for each row.
    only_marked_count : bool
        If true, only the marked column has a gradient. Otherwise it alone has none.
    """
    width = lanes_for(dtype)

    def write(
        code: Code,
        distances: Array,
        out: Array,
        grad: Array,
        param_buffer: Array,
        weights: Array,
        row_offsets: Array,
        column_offsets: Array,
        marked_columns: Array,
        only_marked_count: Value,
    ) -> None:
        def incoming_gradient(item: Value, row_grad: Pointer, j: Value) -> Value:
            """Return the gradient of each column, summed over the outputs with its weights."""
            total = code.variable(row_grad[0].spread(width))
            if fold.is_weighted:
                total.value = total.value.like(0)
                with code.loop(0, grad.shape[2]) as output:
                    output_weights = weights.item(item).row(output).load(j, width)
                    total.value = output_weights.fma(row_grad[output], total.value)
            return total.value

        scope = scalar_scope(fold.parameters, param_buffer.data)
        with code.loop(0, out.shape[0]) as item, code.loop(0, out.shape[1]) as i:
            row = distances.item(item).row(i)
            target = out.item(item).row(i)
            row_grad = grad.item(item).row(i)
            with code.loop(0, out.shape[2], width) as j:
                incoming = incoming_gradient(item, row_grad, j)
                is_marked = _is_lane(marked_columns.item(item).data[i] - j, width)
                has_gradient = is_marked.eq(only_marked_count.ne(0))
                known = {DISTANCE: row.load(j, width), GRAD: has_gradient.select(incoming, 0)}
                known |= _load_offsets(
                    fold.pair_gradient, row_offsets, column_offsets, item, i, j, width
                )
                target[j] = scope.given(known).evaluate(fold.pair_gradient)

    argument_types = [
        ArrayType(dtype, 3),  # distances
        ArrayType(dtype, 3),  # out
        ArrayType(dtype, 3),  # grad
        ArrayType(dtype, 1),  # param_buffer
        ArrayType(dtype, 3),  # weights
        ArrayType(dtype, 2),  # row_offsets
        ArrayType(dtype, 2),  # column_offsets
        ArrayType(np.int64, 2),  # marked_columns
        INTEGER,  # only_marked_count
    ]
    identity = digest_of(fold.pair_gradient.digest, fold.is_weighted)
    return build_kernel(write, argument_types, "fold gradient", identity)
