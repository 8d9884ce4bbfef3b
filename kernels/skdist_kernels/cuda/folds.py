"""A fold as CUDA C++, and the launches of its kernels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from skdist_kernels.backward import DISTANCE, GRAD
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import THREADS, Kernel, ceil_div
from skdist_kernels.cuda.render import Scope
from skdist_kernels.cuda.tiles import TileLoop, TileRows
from skdist_kernels.expression import Expr, as_expr
from skdist_kernels.folds import COLUMN, NEW, OF_COLUMN, OF_ROW, OLD, Fold, State
from skdist_kernels.lazy import bounded_cache, cached_property

_FLOAT64 = np.dtype(np.float64)
_OF_PAIR = (
    "(ParamBuffer<Real> param_buffer, Real distance, Real number, Row<const Real> of_rows, "
    "Index row, Row<const Real> of_columns, Index column)"
)
_KNOWN = {DISTANCE: "distance", OF_ROW: "of_rows[row]", OF_COLUMN: "of_columns[column]"}
_KNOWN |= dict.fromkeys((COLUMN, GRAD), "number")
_KNOWN |= dict(zip((*OLD, *NEW), ("a.first", "a.second", "b.first", "b.second")))


def _define(scope: Scope, head: str, results: Sequence[Expr]) -> None:
    with scope.block(f"inline {head}", _KNOWN):
        scope.write(f"return {{{', '.join(map(scope.evaluate, results))}}};")


class FoldKernels:
    """``arrays`` are a fold's parameter buffer, weights, ``of_rows`` and ``of_columns``, in 3D."""

    def __init__(self, fold: Fold, dtype: np.dtype) -> None:
        self.fold, self.dtype = fold, dtype

    def _scope(self, dtype: np.dtype, merged: State | None = None) -> Scope:
        scope = Scope(dtype, self.fold.parameters)
        scope.write(f"constexpr bool IS_WEIGHTED = {int(self.fold.is_weighted)};")
        if merged:
            scope.write("struct State { Real first, second; };")
            _define(scope, "State merged(State a, State b)", merged)
        return scope

    @cached_property
    def rendered(self) -> str:
        """What src/fold.cu needs beside a formula."""
        scope = self._scope(self.dtype, self.fold.merged_in_run)
        _define(scope, "State empty_state()", [as_expr(each) for each in self.fold.empty])
        _define(scope, f"State state_of_pair{_OF_PAIR}", self.fold.of_pair)
        return scope.text

    @cached_property
    def merge_states(self) -> Kernel:
        text = self._scope(_FLOAT64, self.fold.merged).text
        return Kernel("merge_states", {"Real": _FLOAT64, "Run": self.dtype}, text)

    @cached_property
    def fold_gradient(self) -> Kernel:
        scope = self._scope(self.dtype)
        _define(scope, f"Real pair_gradient{_OF_PAIR}", [self.fold.pair_gradient])
        return Kernel("fold_gradient", {"Real": self.dtype}, scope.text)

    def add(
        self,
        gpu: Gpu,
        loop: TileLoop,
        blocks: tuple[TileRows, TileRows, DeviceArray],
        corner: tuple[int, int],
        diagonal: int,
        arrays: Sequence[DeviceArray],
        states: DeviceArray,
    ) -> None:
        """Fold a block, which starts on a whole tile, into states (items, rows, outputs * 2)."""
        n_runs = ceil_div(blocks[1].rows.shape[1], loop.tile)
        runs = gpu.xp.empty((len(states) * n_runs, *states.shape[1:]), self.dtype)
        own = corner[0] - corner[1], diagonal, *arrays, runs
        loop.run_on_tiles(gpu, loop.kernel("fold", self.rendered), len(states), *blocks, *own)
        columns = (corner[1], loop.tile) if self.fold.holds_column else (0, 0)
        self.merge_states(gpu, ceil_div(states.size // 2, THREADS), runs, *columns, states)

    def gradient(self, gpu: Gpu, distances: DeviceArray, *rest: object) -> None:
        self.fold_gradient(gpu, ceil_div(distances.size, THREADS), distances, *rest)


fold_kernels = bounded_cache(FoldKernels)
