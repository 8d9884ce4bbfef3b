"""Blocks of a metric that is a function of two rows, in Python or compiled by numba."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numba
import numpy as np

from skdist._backends.cpu.sources.base import BlockSource
from skdist._core.problem import Problem
from skdist._costs import costs
from skdist._inputs.operand import Operand, as_contiguous
from skdist._inputs.sparse import SparseOperand
from skdist._metrics.spec import BoundFunction, Params
from skdist._utils.chunking import UNBATCHED, Block, Items, length
from skdist._utils.options import FLOAT64
from skdist._utils.routes import RouteName, note_route

_INT64 = np.dtype(np.int64)
_VALUE_BYTES = 3 * FLOAT64.itemsize
"""A value may be held three times: as it is read, widened, and in a dtype that numba accepts."""

Rows: TypeAlias = Any
"""The rows of one batch item: a 2D array, a 1D array of objects, or a list of sparse rows."""


def _fill(
    function: Callable[..., float],
    x: Rows,
    y: Rows,
    out: np.ndarray,
    first_diagonal: int,
    is_paired: bool,
    is_exchanged: bool,
    extra: tuple[object, ...],
) -> None:
    """Call a function for the pairs (i, j) with j - i >= ``first_diagonal``.

    If the rows are paired, ``out`` has one column, for the pairs (i, i). This loop runs as it is
    for a Python function, and numba compiles it for a function of its own.
    """
    for i in range(out.shape[0]):
        for j in range(max(i + first_diagonal, 0), out.shape[1]):
            row = x[i]
            other = y[i if is_paired else j]
            if is_exchanged:
                out[i, j] = function(other, row, *extra)
            else:
                out[i, j] = function(row, other, *extra)


@cache
def _compiled_fill() -> Callable[..., None]:
    return numba.njit(nogil=True)(_fill)


@cache
def _compiled_probe() -> Callable[[object], None]:
    return numba.njit(lambda value: None)


def _check_typeable(metric: str, name: str, value: object) -> None:
    """Make a trial call, since ``numba.typeof`` accepts values that numba cannot unbox."""
    try:
        _compiled_probe()(value)
    except (TypeError, ValueError, OverflowError, NotImplementedError, numba.NumbaError):
        raise TypeError(
            f"The metric {metric!r} is compiled by numba, which cannot take {name}={value!r:.80}. "
            "Pass a number, a NumPy array of numbers, or a tuple of those."
        ) from None


def _positional_params(metric: str, function: Callable, params: Params) -> tuple[object, ...]:
    """Return the arguments that follow the two rows, since compiled code passes no keywords."""
    try:
        bound = inspect.signature(function).bind(None, None, **params)
    except TypeError as error:
        raise TypeError(f"The metric {metric!r} cannot take its parameters: {error}.") from None
    bound.apply_defaults()
    after_rows = list(bound.arguments.items())[2:]
    for name, value in after_rows:
        _check_typeable(metric, name, value)
    return tuple(value for _, value in after_rows)


def _distinct(x: Operand, y: Operand) -> list[Operand]:
    return [x] if y is x else [x, y]


def _dtype_for_integers(x: Operand, y: Operand) -> np.dtype:
    """Choose a dtype in which no difference wraps. An integer one lets values be indices."""
    integers = [operand for operand in _distinct(x, y) if operand.dtype.kind in "iu"]
    if all(operand.dtype.itemsize < _INT64.itemsize for operand in integers):
        return _INT64
    ends = [int(end) for operand in integers for end in operand.min_max()]
    return _INT64 if max(ends) - min(ends) <= np.iinfo(_INT64).max else FLOAT64


class _FunctionBlocks(BlockSource):
    """Calls a function for each pair of a block. A subclass reads the rows and runs the loop."""

    def __init__(self, problem: Problem, metric: BoundFunction) -> None:
        super().__init__(problem.dtype)
        self.x = problem.x
        self.y = problem.y
        self.row_bytes = _VALUE_BYTES * self.x.n_features
        self._metric = metric
        self._name = problem.spec.name
        self._integer_dtype = _dtype_for_integers(self.x, self.y)

    def _read(self, operand: Operand, items: Items, rows: slice) -> Sequence[Rows] | np.ndarray:
        """Return some rows of each of some batch items."""
        raise NotImplementedError

    def _run(self, x: Rows, y: Rows, out: np.ndarray, first_diagonal: int, is_paired: bool) -> None:
        """Run ``_fill`` for the rows of one item."""
        raise NotImplementedError

    def _widened(self, dtype: np.dtype) -> np.dtype:
        """Return a dtype in which differences neither wrap nor overflow early."""
        if dtype.kind in "iu":
            return self._integer_dtype
        is_float = dtype.kind == "f" or dtype.name == "bfloat16"
        return self.dtype if is_float and dtype.itemsize < self.dtype.itemsize else dtype

    def values(self, block: Block, above_diagonal: bool) -> np.ndarray:
        note_route(RouteName.FUNCTION)
        x = self._read(self.x, block.items, block.rows)
        y = self._read(self.y, block.items, block.columns)
        n, m = length(block.rows), length(block.columns)
        out = np.empty((max(len(x), len(y)), n, m), self.dtype)
        first_diagonal = block.rows.start - block.columns.start + 1 if above_diagonal else -n
        for item, matrix in enumerate(out):
            # An operand with a single item broadcasts.
            self._run(x[item % len(x)], y[item % len(y)], matrix, first_diagonal, is_paired=False)
        return out

    def paired(self, rows: slice) -> np.ndarray:
        note_route(RouteName.FUNCTION)
        x = self._read(self.x, UNBATCHED, rows)[0]
        y = self._read(self.y, UNBATCHED, rows)[0]
        out = np.empty((length(rows), 1), self.dtype)
        self._run(x, y, out, first_diagonal=-len(out), is_paired=True)
        return out.ravel()


class PythonFunctionBlocks(_FunctionBlocks):
    """Calls a Python function, which may take rows of any kind."""

    holds_gil = True

    def __init__(self, problem: Problem, metric: BoundFunction) -> None:
        super().__init__(problem, metric)
        self.pair_ns = costs().sources.python_pair_ns
        # scikit-learn hands a function sparse rows, and SciPy dense ones.
        self._keeps_sparse = problem.call.sklearn

    def _read(self, operand: Operand, items: Items, rows: slice) -> Sequence[Rows] | np.ndarray:
        if self._keeps_sparse and isinstance(operand, SparseOperand):
            dtype = self._widened(operand.dtype)
            return [[row.astype(dtype, copy=False) for row in operand.sparse_rows(rows)]]
        block = operand.read_for_function(items, rows)
        return block.astype(self._widened(block.dtype), copy=False)

    def _distance(self, row: object, other: object) -> float:
        value = self._metric.function(row, other, **self._metric.params)
        try:
            return float(value.item() if isinstance(value, np.ndarray) else value)
        except (TypeError, ValueError):
            raise TypeError(
                f"The metric {self._name!r} must return one real number, got {value!r:.80}."
            ) from None

    def _run(self, x: Rows, y: Rows, out: np.ndarray, first_diagonal: int, is_paired: bool) -> None:
        try:
            _fill(self._distance, x, y, out, first_diagonal, is_paired, self._metric.exchanged, ())
        except Exception as error:
            self._explain_rows(error)
            raise

    def _explain_rows(self, error: Exception) -> None:
        """Add a note to the function's error if its rows were objects that became arrays."""
        for operand in _distinct(self.x, self.y):
            if operand.row_type:
                error.add_note(
                    f"The {operand.row_type} objects in {operand.name} have one length, so the "
                    "metric got each as a NumPy array. To keep them as they are, pass an object "
                    f"array: np.fromiter({operand.name}, object)."
                )


class CompiledFunctionBlocks(_FunctionBlocks):
    """Calls a function that numba has compiled, from a compiled loop without the GIL."""

    def __init__(self, problem: Problem, metric: BoundFunction) -> None:
        super().__init__(problem, metric)
        table = costs().sources
        self.pair_ns = table.compiled_pair_ns + self.x.n_features * table.compiled_feature_ns
        python_function = metric.function.py_func  # type: ignore[attr-defined]
        self._extra = _positional_params(self._name, python_function, metric.params)
        self._refusals: dict[tuple[np.dtype, np.dtype], str] = {}

    def _read(self, operand: Operand, items: Items, rows: slice) -> np.ndarray:
        block = operand.read_for_function(items, rows)
        if block.dtype.kind in "biu":
            return block.astype(block.dtype.newbyteorder("="), copy=False)
        return np.ascontiguousarray(as_contiguous(block, self.dtype))

    def _run(self, x: Rows, y: Rows, out: np.ndarray, first_diagonal: int, is_paired: bool) -> None:
        metric = self._metric
        fill = _compiled_fill()
        widened = (self._widened(x.dtype), self._widened(y.dtype))
        # A declared signature, or work on bits, may need the caller's dtypes, or float64.
        for x_dtype, y_dtype in [widened, (x.dtype, y.dtype), (FLOAT64, FLOAT64)]:
            if (x_dtype, y_dtype) in self._refusals:
                continue
            rows = x.astype(x_dtype, copy=False)
            others = y.astype(y_dtype, copy=False)
            how = (first_diagonal, is_paired, metric.exchanged)
            try:
                fill(metric.function, rows, others, out, *how, self._extra)
                return
            except numba.TypingError as error:
                # numba's first line only names the step that failed, and its second the cause.
                self._refusals[x_dtype, y_dtype] = "".join(str(error).splitlines()[1:2])
        raise TypeError(
            f"numba cannot compile the metric {self._name!r} as a function from two rows of "
            f"{widened[0]} to one number. {self._refusals[widened]}"
        )
