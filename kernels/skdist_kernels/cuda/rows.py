"""Kernels that give a few threads one row, or one pair of rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import Kernel, teams
from skdist_kernels.cuda.render import AT_FEATURE, PAIR, Scope
from skdist_kernels.expression import Expr, walk
from skdist_kernels.formula import Formula, Parameters
from skdist_kernels.lazy import bounded_cache

_MAP_ROW = f"void map_row({PAIR}, Team team, Row<Result> out)"
_WARP, _FEATURES_PER_THREAD = 32, 8


def element_dtype(roots: Sequence[Expr], dtype: np.dtype) -> np.dtype:
    """The dtype of the rows that ``roots`` read, where the arithmetic is in ``dtype``."""
    return np.dtype(np.int32) if any(node.kind == "word" for node in walk(roots)) else dtype


def row_teams(n_rows: int, n_features: int, max_size: int = _WARP) -> tuple[int, int]:
    """The blocks and the team size for rows of that length."""
    return teams(n_rows, min(n_features // _FEATURES_PER_THREAD, max_size))


def write_row(scope: Scope, root: Expr, assignment: str = "=") -> None:
    """Write the statements by which `team` gives `out` the value of ``root`` at each feature."""
    scope.reduce([root], "team")
    scope.write("#pragma unroll 4")
    loop = "for (Index feature = team.member; feature < out.size; feature += team.size)"
    with scope.block(loop, AT_FEATURE):
        scope.write(f"out[feature] {assignment} {scope.evaluate(root)};")


class RowKernel:
    """Maps (items, rows, features) to (items, rows, width); a width of None keeps the features.

    With ``any_order`` a row is shared by several threads, whose count depends on its length alone.
    """

    def __init__(
        self, scope: Scope, element: np.dtype, result: np.dtype, width: int | None, any_order: bool
    ) -> None:
        self.parameters, self._result, self._width = scope.parameters, result, width
        self._max_team = _WARP if any_order else 1
        types = {"Real": scope.dtype, "Element": element, "Result": result}
        self.kernel = Kernel("rows", types, scope.text)

    def __call__(
        self, gpu: Gpu, x: DeviceArray, param_buffers: DeviceArray, y: DeviceArray | None = None
    ) -> DeviceArray:
        """With ``y``, row i of one goes with row i of the other."""
        y = x if y is None else y
        n_items, n_rows = max(len(x), len(y), len(param_buffers)), x.shape[1]
        width = x.shape[2] if self._width is None else self._width
        out = gpu.xp.empty((n_items, n_rows, width), self._result)
        n_teams = n_items * n_rows if width else 0
        n_blocks, team_size = row_teams(n_teams, x.shape[2], self._max_team)
        self.kernel(gpu, n_blocks, x, y, param_buffers, team_size, out)
        return out


def totals_kernel(roots: Sequence[Expr], formula: Formula, dtype: np.dtype) -> RowKernel:
    """Gives each row its own reductions, as float64, which holds any of them exactly."""
    scope = Scope(dtype, formula.parameters)
    with scope.block(_MAP_ROW):
        scope.reduce(roots, "team")
        with scope.block("if (team.member == 0 && out.size)"):
            for index, root in enumerate(roots):
                scope.write(f"out[{index}] = {scope.evaluate(root)};")
    # A rounded sum must have the bits that it has in paired_kernel.
    any_order = formula.any_order or all(root.op == "max" or root.kind == "word" for root in roots)
    element = element_dtype(roots, dtype)
    return RowKernel(scope, element, np.dtype(np.float64), len(roots), any_order)


@bounded_cache
def row_kernel(root: Expr, dtype: np.dtype) -> RowKernel:
    """Gives each row a new one, with the value of ``root`` at each feature."""
    scope = Scope(dtype, Parameters([root]))
    with scope.block(_MAP_ROW):
        write_row(scope, root)
    return RowKernel(scope, dtype, dtype, None, any_order=True)


@bounded_cache
def paired_kernel(formula: Formula, dtype: np.dtype) -> RowKernel:
    """Gives ``formula`` for row i of x with row i of y, to the bit as a tile does."""
    scope = Scope(dtype, formula.parameters)
    scope.define_pair_value("pair_value", formula)
    with scope.block(_MAP_ROW):
        scope.write("if (out.size) out[0] = pair_value(param_buffer, x, y);")
    return RowKernel(scope, element_dtype([formula.value], dtype), dtype, 1, any_order=False)
