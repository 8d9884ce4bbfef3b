"""Kernels that evaluate a derivative one pair at a time, with a team of threads on the features.

Each takes the GPU, and then the arguments of its namesake in cpu/gradients/derivative_loop.py.
Rows and their tangents are blocks of shape (items, rows, features).
"""

from __future__ import annotations

import numpy as np

from skdist_kernels.backward import GRAD
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.gradients import add_runs
from skdist_kernels.cuda.launch import RUN, Kernel, ceil_div
from skdist_kernels.cuda.render import PAIR, Scope
from skdist_kernels.cuda.rows import row_grid, write_row
from skdist_kernels.derivative import X_TANGENT, Y_TANGENT
from skdist_kernels.formula import Formula
from skdist_kernels.lazy import bounded_cache

_PAIR_WITH_TANGENTS = (
    f"{PAIR}, Row<const Element> x_tangent, Row<const Element> y_tangent, Team team"
)
_LEAVES = {GRAD: "grad", X_TANGENT: "x_tangent[feature]", Y_TANGENT: "y_tangent[feature]"}


def _pair_rows_kernel(formula: Formula, dtype: np.dtype, side: str, is_paired: bool) -> Kernel:
    """Render src/pair_rows.cu, which stores a pair's row if ``is_paired``, or else sums them."""
    scope = Scope(dtype, formula.parameters)
    scope.define_constant("IS_PAIRED", is_paired)
    scope.define_constant("OWNS_X", side == "x")
    # The teams of a warp shuffle together, so they cannot branch on a guard. They all take the
    # fallback, which holds for every pair.
    safe_formula = formula.fallback or formula
    with scope.block(f"void pair_row({_PAIR_WITH_TANGENTS}, Real grad, Row<Result> out)", _LEAVES):
        write_row(scope, safe_formula.value, assignment="=" if is_paired else "+=")
    result = dtype if is_paired else np.dtype(np.float64)
    return Kernel("pair_rows", {"Real": dtype, "Element": dtype, "Result": result}, scope.text)


class PairRowsLoop:
    """A derivative that has a value for each feature of a pair.

    ``side`` is the one whose rows get the sums over their pairs, or None for paired rows.
    """

    def __init__(self, formula: Formula, dtype: np.dtype, side: str | None) -> None:
        self.kernel = _pair_rows_kernel(formula, dtype, side or "x", is_paired=side is None)
        self._side = side

    def __call__(
        self,
        gpu: Gpu,
        x: DeviceArray,
        x_tangent: DeviceArray,
        y: DeviceArray,
        y_tangent: DeviceArray,
        param_buffers: DeviceArray,
        grad: DeviceArray,
        *distances_and_out: DeviceArray,
    ) -> None:
        """Fill the last argument, or add to it.

        Paired rows also pass their distances before it, which only the CPU's guard reads.
        """
        out = distances_and_out[-1]
        n_items, n_rows, n_features = out.shape
        rows = out
        if self._side is not None:
            others = y if self._side == "x" else x
            n_runs = ceil_div(others.shape[1], RUN)
            rows = gpu.xp.zeros((n_items * n_runs, n_rows, n_features), out.dtype)

        n_blocks, team_size = row_grid(len(rows) * n_rows, n_features)
        self.kernel(gpu, n_blocks, x, x_tangent, y, y_tangent, param_buffers, grad, team_size, rows)
        if rows is not out:
            add_runs(gpu, rows, out)


class PairValuesLoop:
    """A derivative that has one value for each pair."""

    def __init__(self, formula: Formula, dtype: np.dtype) -> None:
        scope = Scope(dtype, formula.parameters)
        with scope.block(f"Real pair_value({_PAIR_WITH_TANGENTS})", _LEAVES):
            scope.reduce([formula.value], "team")
            scope.write(f"return {scope.evaluate(formula.value)};")
        self.kernel = Kernel("pair_values", {"Real": dtype, "Element": dtype}, scope.text)

    def __call__(
        self,
        gpu: Gpu,
        x: DeviceArray,
        x_tangent: DeviceArray,
        y: DeviceArray,
        y_tangent: DeviceArray,
        param_buffers: DeviceArray,
        is_paired: bool,
        top: int,
        left: int,
        condensed_side: int,
        out: DeviceArray,
    ) -> None:
        """Fill ``out``. The other arguments are described in src/pair_values.cu."""
        _, n_rows, n_features = x.shape
        n_columns = 1 if is_paired else y.shape[1]
        grid = row_grid(len(out) * n_rows * n_columns, n_features)
        self.kernel(
            gpu,
            grid.n_blocks,
            x,
            x_tangent,
            y,
            y_tangent,
            param_buffers,
            is_paired,
            top,
            left,
            condensed_side,
            grid.team_size,
            out,
        )


@bounded_cache
def paired_rows_loop(formula: Formula, dtype: np.dtype) -> PairRowsLoop:
    """Return the loop that stores a row for row i of x with row i of y."""
    return PairRowsLoop(formula, dtype, side=None)


@bounded_cache
def summed_rows_loop(formula: Formula, dtype: np.dtype, side: str) -> PairRowsLoop:
    """Return the loop that adds each pair's row to the float64 row of its ``side``."""
    return PairRowsLoop(formula, dtype, side)


@bounded_cache
def pair_values_loop(formula: Formula, dtype: np.dtype) -> PairValuesLoop:
    """Return the loop that stores a number for each pair."""
    return PairValuesLoop(formula, dtype)
