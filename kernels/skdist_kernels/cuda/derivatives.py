"""Kernels that evaluate a derivative one pair at a time, with a team of threads on the features.

Each takes the GPU, and then the arguments of its namesake in ``cpu/derivative_loop.py``.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist_kernels.backward import GRAD
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import Kernel
from skdist_kernels.cuda.render import PAIR, Scope
from skdist_kernels.cuda.rows import row_teams, write_row
from skdist_kernels.derivative import X_TANGENT, Y_TANGENT
from skdist_kernels.formula import Formula
from skdist_kernels.lazy import bounded_cache

_PAIR = f"{PAIR}, Row<const Element> x_tangent, Row<const Element> y_tangent, Team team"
_GIVEN = {GRAD: "grad", X_TANGENT: "x_tangent[feature]", Y_TANGENT: "y_tangent[feature]"}
_N_ROW_ARGUMENTS = 6  # Four blocks, the parameters and grad.


class _PairRows:
    def __init__(self, formula: Formula, dtype: np.dtype, side: str, is_paired: bool) -> None:
        scope = Scope(dtype, formula.parameters)
        scope.write(f"constexpr bool IS_PAIRED = {is_paired:d}, IS_X = {side == 'x':d};")
        with scope.block(f"void pair_row({_PAIR}, Real grad, Row<Result> out)", _GIVEN):
            # The teams of a warp shuffle together, so they cannot branch on a guard.
            write_row(scope, (formula.fallback or formula).value, "=" if is_paired else "+=")
        types = {"Real": dtype, "Element": dtype, "Result": dtype if is_paired else np.float64}
        self.kernel = Kernel("pair_rows", types, scope.text)

    def __call__(self, gpu: Gpu, *arrays: DeviceArray) -> None:
        n_items, n_rows, n_features = arrays[-1].shape
        n_blocks, team_size = row_teams(n_items * n_rows, n_features)
        self.kernel(gpu, n_blocks, *arrays[:_N_ROW_ARGUMENTS], team_size, arrays[-1])


class _PairValues:
    def __init__(self, formula: Formula, dtype: np.dtype) -> None:
        scope = Scope(dtype, formula.parameters)
        with scope.block(f"Real pair_value({_PAIR})", _GIVEN):
            scope.reduce([formula.value], "team")
            scope.write(f"return {scope.evaluate(formula.value)};")
        self.kernel = Kernel("pair_values", {"Real": dtype, "Element": dtype}, scope.text)

    def __call__(self, gpu: Gpu, *arguments: Any) -> None:
        x, _, y, _, _, paired, *_, out = arguments
        n_pairs = len(out) * x.shape[1] * (1 if paired else y.shape[1])
        n_blocks, team_size = row_teams(n_pairs, x.shape[2])
        self.kernel(gpu, n_blocks, *arguments[:-1], team_size, out)


@bounded_cache
def paired_rows_loop(formula: Formula, dtype: np.dtype) -> _PairRows:
    return _PairRows(formula, dtype, "x", is_paired=True)


@bounded_cache
def summed_rows_loop(formula: Formula, dtype: np.dtype, side: str) -> _PairRows:
    return _PairRows(formula, dtype, side, is_paired=False)


pair_values_loop = bounded_cache(_PairValues)
