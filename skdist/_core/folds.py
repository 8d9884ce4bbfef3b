"""The request behind ``pairwise_reduce``: a fold along each row, with its weights or offsets."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from skdist._core.fold_weights import factors_fit_float32, mean_scaling, offsets_fit_float32
from skdist._core.problem import Problem
from skdist._core.requests import Reduction, Result, Run, arrays_of, as_result, with_arrays_mapped
from skdist._inputs.devices import on_host
from skdist._metrics.spec import MetricSpec, Params
from skdist._utils.chunking import UNBATCHED, Block, Items, length, of_items
from skdist._utils.options import FLOAT32, FLOAT64
from skdist_kernels.backward import DISTANCE
from skdist_kernels.expression import Expr
from skdist_kernels.folds import COLUMN_OFFSET, Fold, FoldArrays, FoldRule, cached_fold
from skdist_kernels.layout import Diagonal

if TYPE_CHECKING:
    from skdist._inputs.types import Array

_INT64 = np.dtype(np.int64)

_NO_COLUMN = -1
"""A marked column that lies in no block."""


class MarkedColumns(NamedTuple):
    """Which pairs of a block have a gradient.

    Attributes
    ----------
    columns : int64 ndarray of shape (items or 1, rows)
        One column for each row, counted from the start of the block. It may lie outside.
    only_marked_count : bool
        If true, only that column has a gradient. Otherwise it alone has none.
    """

    columns: np.ndarray
    only_marked_count: bool


class BlockVectors(NamedTuple):
    """The parts of a fold's arrays for one block, as they are. Each may lack its axis of items."""

    weights: Array | None
    weight_scales: Array | None
    row_offsets: Array | None
    column_offsets: Array | None


def _of_items(array: Array | None, n_own_axes: int, items: Items) -> Array | None:
    return None if array is None else of_items(array, n_own_axes, items)


def _along_last(array: Array | None, part: slice) -> Array | None:
    return None if array is None else array[..., part]


def kernel_array(
    values: np.ndarray | None,
    ndim: int,
    dtype: np.dtype,
    padding: int = 0,
    scales: np.ndarray | None = None,
) -> np.ndarray:
    """Copy values, times any ``scales``, into ``ndim`` axes, with zeros after each row."""
    if values is None:
        return np.zeros((1,) * (ndim - 1) + (0,), dtype)
    values = values[(None,) * (ndim - values.ndim)]
    count = values.shape[-1]
    padded = np.zeros((*values.shape[:-1], count + padding), dtype)
    with np.errstate(over="ignore", under="ignore"):
        if scales is None:
            padded[..., :count] = values
        else:
            np.multiply(values, scales, out=padded[..., :count])
    return padded


@dataclass(frozen=True, eq=False)
class RowFold(Reduction):
    """A fold along each row of the matrix. The result has shape (..., rows, outputs).

    Make one with :meth:`of`. Each array may have batch axes in front of the shape given here, which
    broadcast to those of the problem. For the CUDA engine, each may also be on its GPU.

    Attributes
    ----------
    fold : Fold
        The rule and the term.
    values : dict
        The values of the term's scalars.
    skip_self : bool
        Whether row i leaves out column i.
    weights : array of shape (outputs, columns) or None
        The weights as they were given.
    column_offsets, row_offsets : arrays of shape (columns,) and (rows,), or None
        What the term reads as ``COLUMN_OFFSET`` and ``ROW_OFFSET``.
    weight_scales : array of shape (outputs, 1) or None
        The factors by which the weights of a mean are multiplied before they are rounded.
    divisors : array of shape (rows or 1, outputs) or None
        The numbers by which the results of a mean are divided.
    dtype : dtype
        The dtype of a result that is not a column.
    needs_float64 : bool
        Whether the weights or the offsets are beyond the range of float32 arithmetic.
    wants_columns : bool
        Whether the result is a pair, whose second array has the column that each row selects.
    chosen : array of shape (rows,) or None
        Those columns, in a backward pass.
    is_partial : bool
        Whether the result is the float64 states, of shape (..., rows, outputs, state size).
    """

    fold: Fold
    values: Params
    skip_self: bool = False
    weights: Array | None = None
    column_offsets: Array | None = None
    row_offsets: Array | None = None
    weight_scales: Array | None = None
    divisors: Array | None = None
    dtype: np.dtype = FLOAT64
    needs_float64: bool = False
    wants_columns: bool = False
    chosen: Array | None = None
    is_partial: bool = False

    @classmethod
    def of(
        cls,
        rule: FoldRule,
        problem: Problem,
        *,
        transform: Expr = DISTANCE,
        values: Params | None = None,
        weights: Array | None = None,
        offsets: Array | None = None,
        skip_self: bool = False,
        wants_columns: bool = False,
    ) -> RowFold:
        """Return the request that folds ``transform``, whose scalars have these ``values``.

        The caller has checked that the rule takes the ``weights`` or the ``offsets``, that their
        shapes fit the problem, and that no weight is infinite and nothing is NaN.
        """
        is_float32 = problem.dtype == FLOAT32
        weight_scales = None
        divisors = None
        needs_float64 = False
        if weights is not None and rule.is_mean:
            scaling = mean_scaling(weights, skip_self)
            weight_scales = scaling.weight_scales
            divisors = scaling.divisors
            needs_float64 = is_float32 and not scaling.fits_float32
        elif weights is not None:
            needs_float64 = is_float32 and not factors_fit_float32(weights)
        elif rule.is_mean:
            n_terms = problem.n_columns - 1 if skip_self else problem.n_columns
            divisors = np.full((1, 1), float(n_terms))

        term = transform
        if offsets is not None:
            term = transform + COLUMN_OFFSET
            needs_float64 |= is_float32 and not offsets_fit_float32(offsets)

        return cls(
            fold=cached_fold(rule, term, weights is not None),
            values=values or {},
            skip_self=skip_self,
            weights=weights,
            column_offsets=offsets,
            weight_scales=weight_scales,
            divisors=divisors,
            dtype=problem.dtype,
            needs_float64=needs_float64,
            wants_columns=wants_columns,
        )

    @property
    def rule(self) -> FoldRule:
        return self.fold.rule

    @property
    def n_outputs(self) -> int:
        return 1 if self.weights is None else self.weights.shape[-2]

    @property
    def vector_batch(self) -> tuple[int, ...]:
        """The batch axes of the weights or of the offsets of the columns."""
        if self.weights is not None:
            return self.weights.shape[:-2]
        return () if self.column_offsets is None else self.column_offsets.shape[:-1]

    def shape(self, problem: Problem) -> tuple[int, ...]:
        shape = *problem.batch, problem.n_rows, self.n_outputs
        return (*shape, self.rule.state_size) if self.is_partial else shape

    def dtypes(self, problem: Problem) -> tuple[np.dtype, ...]:
        return self._dtypes()

    def _dtypes(self) -> tuple[np.dtype, ...]:
        if self.is_partial:
            return (FLOAT64,)
        dtype = _INT64 if self.rule.returns_column else self.dtype
        return (dtype, _INT64) if self.wants_columns else (dtype,)

    def distances_in(self, result: Result) -> Array | None:
        values = arrays_of(result)[0]
        if self.rule.returns_column or not values.size:
            return None
        return values.reshape(-1, self.n_outputs)

    def with_nan_cause(self, spec: MetricSpec) -> MetricSpec:
        if self.fold.term == DISTANCE:
            return spec
        cause = "the transform or the offsets gave it"
        return replace(spec, nan_cause=f"{spec.nan_cause} or {cause}" if spec.nan_cause else cause)

    def for_item(self, index: tuple[int, ...]) -> RowFold:
        return replace(
            self,
            weights=_of_items(self.weights, 2, index),
            column_offsets=_of_items(self.column_offsets, 1, index),
            row_offsets=_of_items(self.row_offsets, 1, index),
            weight_scales=_of_items(self.weight_scales, 2, index),
            divisors=_of_items(self.divisors, 2, index),
            chosen=_of_items(self.chosen, 1, index),
        )

    def on_host(self) -> RowFold:
        return with_arrays_mapped(self, on_host)

    # What the CPU and CUDA engines call.

    def working_problem(self, problem: Problem) -> Problem:
        """Return the problem in the dtype that the fold must be computed in."""
        if self.needs_float64 and problem.dtype != FLOAT64:
            return replace(problem, dtype=FLOAT64)
        return problem

    def diagonal(self, problem: Problem) -> Diagonal:
        """Say what becomes of the pair of a row with itself."""
        if self.skip_self:
            return Diagonal.SKIP
        return Diagonal.ZERO if problem.has_zero_diagonal else Diagonal.KEEP

    def vectors(self, block: Block) -> BlockVectors:
        """Return views of the arrays that the kernels read for a block."""
        items = block.items
        return BlockVectors(
            weights=_of_items(_along_last(self.weights, block.columns), 2, items),
            weight_scales=_of_items(self.weight_scales, 2, items),
            row_offsets=_of_items(_along_last(self.row_offsets, block.rows), 1, items),
            column_offsets=_of_items(_along_last(self.column_offsets, block.columns), 1, items),
        )

    def arrays(self, problem: Problem, block: Block, padding: int = 0) -> FoldArrays[np.ndarray]:
        """Return what the CPU reads for a block, with ``padding`` zeros after each row."""
        dtype = problem.dtype
        vectors = self.vectors(block)
        return FoldArrays(
            param_buffer=self.fold.parameters.to_buffer(self.values, dtype)[0],
            weights=kernel_array(vectors.weights, 3, dtype, padding, vectors.weight_scales),
            row_offsets=kernel_array(vectors.row_offsets, 2, dtype, padding),
            column_offsets=kernel_array(vectors.column_offsets, 2, dtype, padding),
        )

    def marked_columns(self, problem: Problem, block: Block) -> MarkedColumns:
        """Say which pairs of a block have a gradient."""
        rows = block.rows
        if self.chosen is not None:
            chosen = self.chosen[(*block.items, rows)]
            return MarkedColumns(chosen - block.columns.start, only_marked_count=True)
        if self.diagonal(problem) == Diagonal.KEEP:
            columns = np.full(length(rows), _NO_COLUMN, np.int64)
        else:
            columns = np.arange(rows.start, rows.stop, dtype=np.int64) - block.columns.start
        return MarkedColumns(columns[None], only_marked_count=False)

    def deliver(self, results: list[np.ndarray], states: np.ndarray, block: Block) -> None:
        """Store the results of whole rows, from states of shape (items, rows, outputs, size)."""
        divisors = self.divisors_of(block.items, block.rows)
        with np.errstate(all="ignore"):
            for result, values in zip(results, self.finalized(states, divisors), strict=True):
                result[(*block.items, block.rows)] = values

    def finalized(self, states: Array, divisors: Array | None) -> list[Array]:
        """Return each array of the result for some rows, in float64 and on their states' device."""
        if self.is_partial:
            return [states]
        values = self.rule.finalize_states(states)
        if divisors is not None:
            values = values / divisors
        if not self.wants_columns:
            return [values]
        # If every term of a row is infinitely bad, none has replaced the empty state's column.
        columns = states[..., self.rule.column_slot]
        return [values, np.where(columns < np.inf, columns, 0)]

    def divisors_of(self, items: Items, rows: slice) -> Array | None:
        """Return the divisors of some rows, which broadcast against their results."""
        divisors = _of_items(self.divisors, 2, items)
        if divisors is None or divisors.shape[-2] == 1:
            return divisors
        return divisors[..., rows, :]

    # What the Dask engine calls.

    def for_block(self, rows: slice, columns: slice) -> RowFold:
        return replace(
            self,
            weights=_along_last(self.weights, columns),
            column_offsets=_along_last(self.column_offsets, columns),
            row_offsets=_along_last(self.row_offsets, rows),
            divisors=self.divisors_of(UNBATCHED, rows),
        )

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> np.ndarray:
        states = run(replace(self, skip_self=self.skip_self and is_diagonal, is_partial=True))
        if self.rule.column_slot is not None:
            states[..., self.rule.column_slot] += columns.start
        return states

    def merge(self, *parts: np.ndarray) -> np.ndarray:
        return functools.reduce(self.rule.merge_states, parts)

    def finish(self, merged: np.ndarray) -> Result:
        with np.errstate(all="ignore"):
            arrays = zip(self.finalized(merged, self.divisors), self._dtypes(), strict=True)
            return as_result([values.astype(dtype) for values, dtype in arrays])
