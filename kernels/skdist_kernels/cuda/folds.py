"""A fold as CUDA C++, and the launches of its kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from skdist_kernels.backward import DISTANCE, GRAD
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import THREADS, Kernel, ceil_div
from skdist_kernels.cuda.render import Scope
from skdist_kernels.cuda.tiles import TileLoop, TileRows
from skdist_kernels.expression import Expr, as_expr
from skdist_kernels.folds import (
    COLUMN,
    COLUMN_OFFSET,
    NEW,
    OLD,
    ROW_OFFSET,
    Fold,
    FoldArrays,
    State,
)
from skdist_kernels.layout import Diagonal
from skdist_kernels.lazy import bounded_cache, cached_property

_FLOAT64 = np.dtype(np.float64)

_PAIR_PARAMETERS = (
    "ParamBuffer<Real> param_buffer, Real distance, Row<const Real> row_offsets, Index row, "
    "Row<const Real> column_offsets, Index column"
)
"""The C++ parameters that every rendered function of one pair begins with."""

_PAIR_LEAVES = {
    DISTANCE: "distance",
    ROW_OFFSET: "row_offsets[row]",
    COLUMN_OFFSET: "column_offsets[column]",
}

_STATE_LEAVES = {
    **{leaf: f"old_state.numbers[{slot}]" for slot, leaf in enumerate(OLD)},
    **{leaf: f"new_state.numbers[{slot}]" for slot, leaf in enumerate(NEW)},
}


def _define_function(
    scope: Scope, signature: str, leaves: Mapping[Expr, str], results: Sequence[Expr]
) -> None:
    """Write a function that returns ``results``. ``leaves`` gives the C++ for what they read."""
    with scope.block(f"inline {signature}", leaves):
        names = ", ".join(scope.evaluate(result) for result in results)
        scope.write(f"return {{{names}}};")


class RowParts(NamedTuple):
    """How each row of a fold is cut into parts, whose states are merged side by side."""

    n_parts: int
    runs_per_part: int


class FoldKernels:
    """The kernels of one fold in one dtype, forward and backward."""

    def __init__(self, fold: Fold, dtype: np.dtype) -> None:
        self.fold = fold
        self.dtype = dtype

    def _new_scope(self, dtype: np.dtype) -> Scope:
        scope = Scope(dtype, self.fold.parameters)
        scope.define_constant("IS_WEIGHTED", self.fold.is_weighted)
        return scope

    def _define_state(self, scope: Scope, merge: State) -> None:
        """Write the type of a state, the empty one, and the function that merges two."""
        scope.define_constant("STATE_SIZE", self.fold.rule.state_size)
        scope.write("struct State { Real numbers[STATE_SIZE]; };")
        signature = "State merged(State old_state, State new_state)"
        _define_function(scope, signature, _STATE_LEAVES, merge)
        empty = [as_expr(number) for number in self.fold.rule.empty]
        _define_function(scope, "State empty_state()", {}, empty)

    @cached_property
    def rendered(self) -> str:
        """The text that src/fold.cu needs beside a metric's formula."""
        scope = self._new_scope(self.dtype)
        self._define_state(scope, self.fold.merge_in_run)
        signature = f"State state_of_pair({_PAIR_PARAMETERS}, Real column_in_tile)"
        leaves = {**_PAIR_LEAVES, COLUMN: "column_in_tile"}
        _define_function(scope, signature, leaves, self.fold.of_pair)
        return scope.text

    @cached_property
    def merge_states(self) -> Kernel:
        """The kernel that merges the runs of a block into the float64 states of its rows."""
        scope = self._new_scope(_FLOAT64)
        self._define_state(scope, self.fold.rule.merge)
        slot = self.fold.rule.column_slot
        scope.define_constant("COLUMN_SLOT", -1 if slot is None else slot)
        return Kernel("merge_states", {"Real": _FLOAT64, "Run": self.dtype}, scope.text)

    @cached_property
    def fold_gradient(self) -> Kernel:
        """The kernel that replaces each distance by the fold's gradient by it."""
        scope = self._new_scope(self.dtype)
        signature = f"Real pair_gradient({_PAIR_PARAMETERS}, Real grad)"
        leaves = {**_PAIR_LEAVES, GRAD: "grad"}
        _define_function(scope, signature, leaves, [self.fold.pair_gradient])
        return Kernel("fold_gradient", {"Real": self.dtype}, scope.text)

    def add_block(
        self,
        gpu: Gpu,
        loop: TileLoop,
        *,
        x: TileRows,
        y: TileRows,
        param_buffers: DeviceArray,
        row0: int,
        column0: int,
        diagonal: Diagonal,
        arrays: FoldArrays[DeviceArray],
        parts: RowParts,
        states: DeviceArray,
    ) -> None:
        """Fold the pairs of ``x`` and ``y`` into the states of their rows.

        The block starts at (``row0``, ``column0``) in the whole matrix, on a whole tile. Each of
        ``arrays`` has three axes, and ``states`` has shape (items * parts, rows, outputs * state
        size). They need no first values.
        """
        _, n_rows, n_numbers = states.shape
        n_items = len(states) // parts.n_parts
        n_runs = ceil_div(y.rows.shape[1], loop.tile)
        runs = gpu.xp.empty((n_items * n_runs, n_rows, n_numbers), self.dtype)
        loop.run_on_tiles(
            gpu,
            loop.kernel("fold", self.rendered),
            n_items,
            x,
            y,
            param_buffers,
            row0 - column0,
            diagonal,
            arrays.param_buffer,
            arrays.weights,
            arrays.row_offsets,
            arrays.column_offsets,
            runs,
        )
        self._merge(gpu, runs, column0 // loop.tile, loop.tile, parts, states)

    def _merge(
        self,
        gpu: Gpu,
        runs: DeviceArray,
        first_run: int,
        run_length: int,
        parts: RowParts,
        states: DeviceArray,
    ) -> None:
        n_blocks = ceil_div(states.size // self.fold.rule.state_size, THREADS)
        self.merge_states(
            gpu, n_blocks, runs, first_run, run_length, parts.runs_per_part, parts.n_parts, states
        )

    def merged_parts(self, gpu: Gpu, states: DeviceArray, parts: RowParts) -> DeviceArray:
        """Return the states of whole rows, of shape (items, rows, outputs * state size)."""
        if parts.n_parts == 1:
            return states
        merged = gpu.xp.empty((len(states) // parts.n_parts, *states.shape[1:]), _FLOAT64)
        # The parts pass for the runs of a float64 fold.
        whole_row = RowParts(n_parts=1, runs_per_part=parts.n_parts)
        fold_kernels(self.fold, _FLOAT64)._merge(gpu, states, 0, 0, whole_row, merged)
        return merged

    def replace_by_gradient(
        self,
        gpu: Gpu,
        distances: DeviceArray,
        *,
        grad: DeviceArray,
        arrays: FoldArrays[DeviceArray],
        chosen: DeviceArray,
        column0: int,
        skipped_diagonal: int,
    ) -> None:
        """Replace each distance by the gradient by it. src/fold_gradient.cu gives the shapes."""
        self.fold_gradient(
            gpu,
            ceil_div(distances.size, THREADS),
            distances,
            grad,
            arrays.param_buffer,
            arrays.weights,
            arrays.row_offsets,
            arrays.column_offsets,
            chosen,
            column0,
            skipped_diagonal,
        )


fold_kernels = bounded_cache(FoldKernels)
