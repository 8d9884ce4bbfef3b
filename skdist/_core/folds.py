"""The request behind ``pairwise_reduce``: a fold along each row, with its weights or offsets."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skdist._core.problem import Problem
from skdist._core.requests import Reduction, Run
from skdist._metrics.spec import MetricSpec, Params
from skdist._utils.chunking import Block, length
from skdist_kernels.backward import DISTANCE
from skdist_kernels.folds import Fold
from skdist_kernels.layout import Diagonal


def _at(array: np.ndarray | None, n_axes: int, index: tuple[Any, ...]) -> Any:
    """Index the batch axes, if an array with ``n_axes`` of its own has any."""
    return array if array is None or array.ndim == n_axes else array[index]


@dataclass(frozen=True, eq=False)
class RowFold(Reduction):
    """The result has shape (..., rows, outputs). All arrays are on the host.

    Attributes
    ----------
    values : those of the fold's scalars.
    weights, of_columns, of_rows : of shape (outputs, columns), (columns,) and (rows,). Each may
        have all the batch's axes in front.
    divisors : the results are divided by them. Their shape is (rows or 1, outputs).
    wants_columns : whether a maximum comes with the column that attains it.
    chosen : those columns, for the backward pass.
    """

    fold: Fold
    values: Params
    skip_self: bool = False
    weights: np.ndarray | None = None
    of_columns: np.ndarray | None = None
    of_rows: np.ndarray | None = None
    divisors: np.ndarray = field(default_factory=lambda: np.ones((1, 1)))
    wants_columns: bool = False
    chosen: np.ndarray | None = None

    @property
    def n_outputs(self) -> int:
        return 1 if self.weights is None else self.weights.shape[-2]

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return *problem.batch, problem.n_rows, self.n_outputs

    def dtypes(self, problem: Problem) -> tuple[np.dtype, ...]:
        return (problem.dtype, np.dtype(np.int64))[: 1 + self.wants_columns]

    def distances_in(self, result: Any) -> Any:
        values = result[0] if self.wants_columns else result
        return values.reshape(-1, self.n_outputs) if values.size else None

    def with_nan_cause(self, spec: MetricSpec) -> MetricSpec:
        if self.fold.term in (DISTANCE, -DISTANCE):
            return spec
        causes = filter(None, [spec.nan_cause, "the transform or the offsets gave it"])
        return replace(spec, nan_cause=" or ".join(causes))

    def diagonal(self, problem: Problem) -> Diagonal:
        if self.skip_self:
            return Diagonal.SKIP
        return Diagonal.ZERO if problem.has_zero_diagonal else Diagonal.KEEP

    def arrays(self, problem: Problem, block: Block, padding: int = 0) -> list[np.ndarray]:
        """A block's parameter buffer, weights, ``of_rows`` and ``of_columns``, for the kernels."""

        def part(array: np.ndarray | None, n_axes: int, chunk: slice) -> np.ndarray:
            if array is None:
                return np.zeros((1,) * n_axes + (0,), problem.dtype)
            given = _at(array, n_axes, block.items)[..., chunk]
            given = given if given.ndim > n_axes else given[None]
            padded = np.zeros((*given.shape[:-1], length(chunk) + padding), problem.dtype)
            with np.errstate(over="ignore", under="ignore"):
                padded[..., : length(chunk)] = given
            return padded

        return [
            self.fold.parameters.to_buffer(self.values, problem.dtype)[0],
            part(self.weights, 2, block.columns),
            part(self.of_rows, 1, block.rows),
            part(self.of_columns, 1, block.columns),
        ]

    def marked_columns(self, problem: Problem, block: Block) -> tuple[np.ndarray, bool]:
        """A column of the block for each item and row, and whether it alone has a gradient.

        Otherwise it alone has none.
        """
        if self.chosen is not None:
            return self.chosen[(*block.items, block.rows)] - block.columns.start, True
        if self.diagonal(problem) == Diagonal.KEEP:
            return np.full((1, length(block.rows)), -1, np.int64), False
        own = np.arange(block.rows.start, block.rows.stop, dtype=np.int64) - block.columns.start
        return own[None], False

    def deliver(self, results: list[np.ndarray], states: np.ndarray, block: Block) -> None:
        """Turn the states (items, rows, outputs, 2) of whole rows into their results."""
        where, divisors = (*block.items, block.rows), self._divisors_of(block.rows)
        with np.errstate(all="ignore"):
            results[0][where] = self.fold.results(states) / divisors
        if self.wants_columns:
            # If every term is -inf, none has beaten the empty state.
            results[1][where] = np.nan_to_num(states[..., 1], posinf=0)

    def _divisors_of(self, rows: slice) -> np.ndarray:
        return self.divisors[rows] if len(self.divisors) > 1 else self.divisors

    def for_item(self, index: tuple[int, ...]) -> RowFold:
        return replace(
            self,
            weights=_at(self.weights, 2, index),
            of_columns=_at(self.of_columns, 1, index),
            of_rows=_at(self.of_rows, 1, index),
            chosen=_at(self.chosen, 1, index),
        )

    def for_block(self, rows: slice, columns: slice) -> RowFold:
        weights, of_columns = (
            None if each is None else each[..., columns] for each in (self.weights, self.of_columns)
        )
        divisors = self._divisors_of(rows)
        return replace(self, weights=weights, of_columns=of_columns, divisors=divisors)

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> Any:
        return run(replace(self, skip_self=self.skip_self and is_diagonal))

    def merge(self, *parts: Any) -> Any:
        # A minimum is the maximum of the negated terms, divided by -1.
        extreme = np.maximum if self.divisors[0, 0] > 0 else np.minimum
        ufunc = {"sum": np.add, "max": extreme, "logsumexp": np.logaddexp}[self.fold.kind]
        with np.errstate(all="ignore"):
            return functools.reduce(ufunc, parts)
