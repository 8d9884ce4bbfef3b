"""Kernels for what has no formula: a function of two rows, or a matrix that is given."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from skdist._cpu.blocks import Block, BlockKernel
from skdist._metrics.record import FunctionRecipe
from skdist._operands import UNBATCHED, Items, Operand, clean, length
from skdist._problem import Problem
from skdist._sparse_operand import SparseOperand


class PrecomputedKernel(BlockKernel):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.dtype)
        self.matrix = problem.x
        if not problem.x.reads_in_place(self.dtype):
            self.row_bytes = problem.x.n_features * problem.x.dtype.itemsize

    def values(self, block: Block, above_diagonal: bool) -> np.ndarray:
        return clean(self.matrix.read(UNBATCHED, block.rows)[..., block.columns], self.dtype)


def _fill(
    function: Any, x: Any, y: Any, out: Any, lead: int, paired: bool, exchanged: bool, extra: Any
) -> None:
    """Row i meets the columns from i + ``lead`` on, or its own partner alone."""
    for i in range(out.shape[0]):
        for j in range(max(i + lead, 0), out.shape[1]):
            a, b = x[i], y[i if paired else j]
            out[i, j] = function(b, a, *extra) if exchanged else function(a, b, *extra)


@cache
def _compiled_fill() -> Callable[..., None]:
    return numba.njit(nogil=True)(_fill)


class FunctionKernel(BlockKernel):
    """Calls a Python function, or a numba-compiled one without the GIL."""

    def __init__(self, problem: Problem, recipe: FunctionRecipe) -> None:
        super().__init__(problem.dtype)
        self.x, self.y, self.name = problem.x, problem.y, problem.record.name
        self.holds_gil = problem.record.takes_any_rows
        self._keeps_sparse = self.holds_gil and problem.sklearn
        self.row_bytes = 16 * self.x.n_features
        function, params, self._exchanged = recipe.function, recipe.params, recipe.exchanged
        if self.holds_gil:
            self.pair_ns, self._fill, self._extra = 5000, _fill, ()
            self._function = lambda x, y: self._as_number(function(x, y, **params))
        else:
            self.pair_ns, self._fill = 20 + self.x.n_features, _compiled_fill()
            self._function, self._extra = function, self._positional(function, params)

    def _positional(self, function: Any, params: Any) -> tuple[Any, ...]:
        try:
            bound = inspect.signature(function.py_func).bind(None, None, **params)
        except TypeError as error:
            raise TypeError(
                f"The metric {self.name!r} cannot take its parameters: {error}."
            ) from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())[2:]

    def _as_number(self, value: Any) -> float:
        try:
            return float(value.item() if isinstance(value, np.ndarray) else value)
        except (TypeError, ValueError):
            raise TypeError(
                f"The metric {self.name!r} must return one real number, got {value!r:.80}."
            ) from None

    def _rows(self, operand: Operand, items: Items, rows: slice) -> Any:
        if self._keeps_sparse and isinstance(operand, SparseOperand):
            return [operand.sparse_rows(rows)]
        block = operand.read_for_function(items, rows)
        if self.holds_gil:
            return block
        is_native = block.dtype.kind in "biu" and block.dtype.isnative
        return block if is_native else np.ascontiguousarray(clean(block, self.dtype))

    def _run(self, x: Any, y: Any, out: np.ndarray, lead: int, paired: bool) -> None:
        try:
            self._fill(self._function, x, y, out, lead, paired, self._exchanged, self._extra)
        except numba.TypingError as error:
            if self.holds_gil:
                raise
            cause = next(iter(str(error).splitlines()[1:]), "")
            raise TypeError(
                f"numba cannot compile the metric {self.name!r} as a function from two rows of "
                f"{x.dtype} to one number. {cause}"
            ) from None

    def values(self, block: Block, above_diagonal: bool) -> np.ndarray:
        x, y = (
            self._rows(self.x, block.items, block.rows),
            self._rows(self.y, block.items, block.columns),
        )
        n, m = length(block.rows), length(block.columns)
        out = np.empty((max(len(x), len(y)), n, m), self.dtype)
        lead = block.rows.start - block.columns.start + 1 if above_diagonal else -n
        for item, matrix in enumerate(out):
            self._run(x[item % len(x)], y[item % len(y)], matrix, lead, paired=False)
        return out

    def paired(self, rows: slice) -> np.ndarray:
        x, y = (self._rows(operand, UNBATCHED, rows)[0] for operand in (self.x, self.y))
        out = np.empty((length(rows), 1), self.dtype)
        self._run(x, y, out, -len(out), paired=True)
        return out.ravel()
