"""The kernels of src/rows.cu, which give a few threads one row, or one pair of rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import Kernel, TeamGrid, team_grid
from skdist_kernels.cuda.render import AT_FEATURE, PAIR, Scope
from skdist_kernels.expression import Expr, walk
from skdist_kernels.formula import Formula, Parameters
from skdist_kernels.lazy import bounded_cache

_MAP_ROW = f"void map_row({PAIR}, Team team, Row<Result> out)"

_WARP = 32
"""The largest team that can sum along a row, as its threads exchange their sums by shuffles."""

_FEATURES_PER_THREAD = 8
"""A team has a thread for this many features. That sets its order of addition, and so last bits."""


def element_dtype(roots: Sequence[Expr], dtype: np.dtype) -> np.dtype:
    """Return the dtype of the rows that ``roots`` read, where the arithmetic is in ``dtype``."""
    reads_words = any(node.kind == "word" for node in walk(roots))
    return np.dtype(np.int32) if reads_words else dtype


def row_grid(n_rows: int, n_features: int, max_team_size: int = _WARP) -> TeamGrid:
    """Give each row a team whose size depends on the length of the rows alone."""
    return team_grid(n_rows, min(n_features // _FEATURES_PER_THREAD, max_team_size))


def write_row(scope: Scope, root: Expr, assignment: str = "=") -> None:
    """Write the loop in which ``team`` assigns ``root`` at each feature to the row ``out``."""
    scope.reduce([root], "team")
    scope.write("#pragma unroll 4")
    loop = "for (Index feature = team.member; feature < out.size; feature += team.size)"
    with scope.block(loop, AT_FEATURE):
        scope.write(f"out[feature] {assignment} {scope.evaluate(root)};")


class RowKernel:
    """A kernel that maps a block (items, rows, features) to a new one (items, rows, width).

    Parameters
    ----------
    scope : Scope
        The text of the function ``map_row``.
    element, result : numpy.dtype
        The dtypes of the input and of the output.
    width : int or None
        The length of an output row. None means that of an input row.
    any_order : bool
        Whether a team may share a row. It then adds the features in another order than a tile.
    """

    def __init__(
        self,
        scope: Scope,
        *,
        element: np.dtype,
        result: np.dtype,
        width: int | None,
        any_order: bool,
    ) -> None:
        self.parameters = scope.parameters
        types = {"Real": scope.dtype, "Element": element, "Result": result}
        self.kernel = Kernel("rows", types, scope.text)
        self._result = result
        self._width = width
        self._max_team_size = _WARP if any_order else 1

    def __call__(
        self, gpu: Gpu, x: DeviceArray, param_buffers: DeviceArray, y: DeviceArray | None = None
    ) -> DeviceArray:
        """Return the new block. With ``y``, row i of x goes with row i of y."""
        if y is None:
            y = x
        _, n_rows, n_features = x.shape
        n_items = max(len(x), len(y), len(param_buffers))
        width = n_features if self._width is None else self._width
        out = gpu.xp.empty((n_items, n_rows, width), self._result)
        if out.size:
            grid = row_grid(n_items * n_rows, n_features, self._max_team_size)
            self.kernel(gpu, grid.n_blocks, x, y, param_buffers, grid.team_size, out)
        return out


def totals_kernel(roots: Sequence[Expr], formula: Formula, dtype: np.dtype) -> RowKernel:
    """Return a kernel for each row's own reductions. float64 holds any of them exactly."""
    scope = Scope(dtype, formula.parameters)
    with scope.block(_MAP_ROW):
        scope.reduce(roots, "team")
        with scope.block("if (team.member == 0 && out.size)"):
            for index, root in enumerate(roots):
                scope.write(f"out[{index}] = {scope.evaluate(root)};")
    # Maxima and counts are the same in any order. A rounded sum must have the bits that it has in
    # paired_kernel, unless the formula allows another order.
    are_exact = all(root.op == "max" or root.kind == "word" for root in roots)
    return RowKernel(
        scope,
        element=element_dtype(roots, dtype),
        result=np.dtype(np.float64),
        width=len(roots),
        any_order=formula.any_order or are_exact,
    )


@bounded_cache
def row_kernel(root: Expr, dtype: np.dtype) -> RowKernel:
    """Return a kernel that maps each row to a new one, with ``root`` at each feature."""
    scope = Scope(dtype, Parameters([root]))
    with scope.block(_MAP_ROW):
        write_row(scope, root)
    return RowKernel(scope, element=dtype, result=dtype, width=None, any_order=True)


@bounded_cache
def paired_kernel(formula: Formula, dtype: np.dtype) -> RowKernel:
    """Return a kernel for ``formula`` of row i of x and row i of y, with the bits of a tile."""
    scope = Scope(dtype, formula.parameters)
    scope.define_pair_value("pair_value", formula)
    with scope.block(_MAP_ROW):
        scope.write("if (out.size) out[0] = pair_value(param_buffer, x, y);")
    element = element_dtype([formula.value], dtype)
    return RowKernel(scope, element=element, result=dtype, width=1, any_order=False)
