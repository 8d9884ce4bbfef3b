"""Blocks of what has no formula: a function of two rows, or a matrix that is given."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from skdist._backends.cpu.sources.base import BlockSource
from skdist._core.problem import Problem
from skdist._inputs.operand import Operand, as_contiguous
from skdist._inputs.sparse import SparseOperand
from skdist._metrics.spec import BoundFunction
from skdist._utils.chunking import UNBATCHED, Block, Items, length
from skdist._utils.options import FLOAT64
from skdist._utils.routes import RouteName, note_route

_INT64 = np.dtype(np.int64)


class PrecomputedBlocks(BlockSource):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.dtype)
        self.matrix = problem.x
        if not problem.x.reads_in_place(self.dtype):
            self.row_bytes = problem.x.n_features * problem.x.dtype.itemsize

    def values(self, block: Block, above_diagonal: bool) -> np.ndarray:
        note_route(RouteName.PRECOMPUTED)
        return as_contiguous(
            self.matrix.read(UNBATCHED, block.rows)[..., block.columns], self.dtype
        )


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


@cache
def _compiled_probe() -> Callable[[Any], None]:
    return numba.njit(lambda value: None)


def _check_typeable(metric: str, name: str, value: Any) -> None:
    """Make a trial call, since ``numba.typeof`` accepts values that numba cannot unbox."""
    try:
        _compiled_probe()(value)
    except (TypeError, ValueError, OverflowError, NotImplementedError, numba.NumbaError):
        raise TypeError(
            f"The metric {metric!r} is compiled by numba, which cannot take {name}={value!r:.80}. "
            "Pass a number, a NumPy array of numbers, or a tuple of those."
        ) from None


def _dtype_for_integers(x: Operand, y: Operand) -> np.dtype:
    """Choose a dtype in which no difference wraps. An integer one lets values be indices."""
    integers = [each for each in dict.fromkeys([x, y]) if each.dtype.kind in "iu"]
    if all(each.dtype.itemsize < 8 for each in integers):
        return _INT64
    ends = [int(end) for each in integers for end in each.min_max()]
    return _INT64 if max(ends) - min(ends) < 2**63 else FLOAT64


class FunctionBlocks(BlockSource):
    """Calls a Python function, or a numba-compiled one without the GIL."""

    def __init__(self, problem: Problem, metric: BoundFunction) -> None:
        super().__init__(problem.dtype)
        self.x, self.y, self.name = problem.x, problem.y, problem.spec.name
        self.holds_gil = problem.spec.takes_any_rows
        self._keeps_sparse = self.holds_gil and problem.call.sklearn
        self.row_bytes = 24 * self.x.n_features
        self._integers = _dtype_for_integers(self.x, self.y)
        self._refusals: dict[tuple[np.dtype, np.dtype], str] = {}
        function, params, self._exchanged = metric.function, metric.params, metric.exchanged
        self._fill: Callable[..., None]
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
        extra = dict(list(bound.arguments.items())[2:])
        for name, value in extra.items():
            _check_typeable(self.name, name, value)
        return tuple(extra.values())

    def _as_number(self, value: Any) -> float:
        try:
            return float(value.item() if isinstance(value, np.ndarray) else value)
        except (TypeError, ValueError):
            raise TypeError(
                f"The metric {self.name!r} must return one real number, got {value!r:.80}."
            ) from None

    def _roomy(self, dtype: np.dtype) -> np.dtype:
        """A dtype in which differences neither wrap nor overflow early."""
        if dtype.kind in "iu":
            return self._integers
        is_float = dtype.kind == "f" or dtype.name == "bfloat16"
        return self.dtype if is_float and dtype.itemsize < self.dtype.itemsize else dtype

    def _rows(self, operand: Operand, items: Items, rows: slice) -> Any:
        if self._keeps_sparse and isinstance(operand, SparseOperand):
            dtype = self._roomy(operand.dtype)
            return [[row.astype(dtype, copy=False) for row in operand.sparse_rows(rows)]]
        block = operand.read_for_function(items, rows)
        if self.holds_gil:
            return block.astype(self._roomy(block.dtype), copy=False)
        if block.dtype.kind in "biu":
            return block.astype(block.dtype.newbyteorder("="), copy=False)
        return np.ascontiguousarray(as_contiguous(block, self.dtype))

    def _explain_rows(self, error: Exception) -> None:
        for operand in dict.fromkeys([self.x, self.y]):
            if operand.row_type:
                error.add_note(
                    f"The {operand.row_type} objects in {operand.name} have one length, so the "
                    "metric got each as a NumPy array. To keep them as they are, pass an object "
                    f"array: np.fromiter({operand.name}, object)."
                )

    def _run(self, x: Any, y: Any, out: np.ndarray, lead: int, paired: bool) -> None:
        note_route(RouteName.FUNCTION)
        rest = (out, lead, paired, self._exchanged, self._extra)
        if self.holds_gil:
            try:
                return self._fill(self._function, x, y, *rest)
            except Exception as error:
                self._explain_rows(error)
                raise
        # A declared signature, or work on bits, may need the caller's dtypes, or float64.
        roomy = self._roomy(x.dtype), self._roomy(y.dtype)
        for dtypes in dict.fromkeys([roomy, (x.dtype, y.dtype), (FLOAT64, FLOAT64)]):
            if dtypes not in self._refusals:
                rows = (each.astype(dtype, copy=False) for each, dtype in zip((x, y), dtypes))
                try:
                    return self._fill(self._function, *rows, *rest)
                except numba.TypingError as error:
                    self._refusals[dtypes] = next(iter(str(error).splitlines()[1:]), "")
        raise TypeError(
            f"numba cannot compile the metric {self.name!r} as a function from two rows of "
            f"{roomy[0]} to one number. {self._refusals[roomy]}"
        )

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
