"""The direct route for dense blocks, by whichever loop is faster. Both give the same bits."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from skdist._cpu.preparation import Preparation
from skdist._metrics.record import Recipe
from skdist_kernels.cpu.order import SHORTEST_DEALT_ROW
from skdist_kernels.cpu.pair_loop import pair_loop
from skdist_kernels.cpu.tile_loop import tile_loop
from skdist_kernels.lazy import cached_property

_NS_PER_INSTRUCTION_BYTE = 0.003


class DirectRoute:
    """A recipe bound to a dtype and a number of features. It holds no data."""

    def __init__(self, recipe: Recipe, dtype: np.dtype, n_features: int) -> None:
        self.formula, self.dtype = recipe.formula, dtype
        self.table = recipe.formula.parameters.table(recipe.values, dtype)
        self.prepare = Preparation(recipe, dtype, n_features)
        parts = recipe.formula.contraction
        self.row_bytes = self.prepare.width * self.prepare.dtype.itemsize
        instructions = self.row_bytes * parts.term_cost + dtype.itemsize * parts.finish_cost
        self.pair_ns = _NS_PER_INSTRUCTION_BYTE * instructions + dtype.itemsize / 10
        self.row_ns = self.prepare.row_ns + 2 + self.row_bytes / 16
        # The pair loop reads a short row one feature at a time.
        width = self.prepare.width
        self._few_rows = 3 if width >= SHORTEST_DEALT_ROW else 1 if width <= 6 else 0

    @cached_property
    def pair_loop(self) -> Any:
        return pair_loop(self.formula, self.dtype)

    @cached_property
    def tile_loop(self) -> Any:
        return tile_loop(self.formula, self.dtype)

    def is_thin(self, n: int, m: int) -> bool:
        """Whether packing would cost more than it saves."""
        return n * m <= 128 or n <= self._few_rows or m <= self._few_rows + 1

    def store(self, x: np.ndarray, y: np.ndarray, sink: tuple[Any, ...]) -> None:
        if self.is_thin(x.shape[1], y.shape[1]):
            self.pair_loop((x, y, self.table, 0) + sink)
        else:
            self.tile_loop(x, y, self.table, sink)


_routes: weakref.WeakKeyDictionary[Recipe, tuple[Any, DirectRoute]] = weakref.WeakKeyDictionary()


def direct_route(recipe: Recipe, dtype: np.dtype, n_features: int) -> DirectRoute:
    """The route that this recipe had last time, if it still fits."""
    shape, route = _routes.get(recipe, (None, None))
    if route is None or shape != (dtype, n_features):
        route = DirectRoute(recipe, dtype, n_features)
        _routes[recipe] = (dtype, n_features), route
    return route
