"""The kinds of result. Each is one record, which any engine runs and differentiates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from skdist._core.problem import Problem
from skdist._metrics.spec import MetricSpec
from skdist._utils.chunking import Block, length
from skdist._utils.memory import allocate

Run = Callable[["Request"], Any]


class Request:
    """What a call wants to know of the distances. A result is an array, or a tuple of them."""

    first_row = 0
    """The row of the whole matrix at which the result begins."""

    def check(self, problem: Problem) -> None:
        """Raise if the problem has no such result."""

    def shape(self, problem: Problem) -> tuple[int, ...]:
        raise NotImplementedError

    def for_item(self, index: tuple[int, ...]) -> Self:
        """The request for one item of the batch."""
        return self

    def distances_in(self, result: Any) -> Any:
        """The distances, with a row for each query, that scikit-learn's NaN warning is about."""
        return None

    def with_nan_cause(self, spec: MetricSpec) -> MetricSpec:
        """The metric as that warning describes it, with any cause of NaN that the request adds."""
        return spec

    def pair_gradient(self, grad: Any, block: Block, distances: Callable[[], Any]) -> Any:
        """The gradient with respect to a block of distances, from that of the result, ``grad``.

        It must broadcast to (items, rows, columns). Calling ``distances`` computes the block.
        """
        raise NotImplementedError


class Engine(Protocol):
    """A back end, bound to a problem."""

    def run(self, request: Request, out: Any = None) -> Any:
        """Compute the result, into ``out`` if that is given."""

    def vjp(self, request: Request, wrt: str, grad: Any, result: Any) -> list[Any]:
        """The gradient with respect to each operand in ``wrt``, "x" or "y", in its shape.

        ``grad``, and ``result`` unless it is None, have the result's shape and any dtype.
        """


@dataclass(frozen=True)
class Matrix(Request):
    """All the distances, or those of some ``rows``."""

    rows: slice | None = None

    @property
    def first_row(self) -> int:  # type: ignore[override]
        return self.rows.start if self.rows else 0

    def shape(self, problem: Problem) -> tuple[int, ...]:
        n_rows = length(self.rows) if self.rows else problem.n_rows
        return *problem.batch, n_rows, problem.n_columns

    def distances_in(self, result: Any) -> Any:
        return result

    def pair_gradient(self, grad: Any, block: Block, distances: Callable[[], Any]) -> Any:
        return grad[(*block.items, block.rows, block.columns)]


@dataclass(frozen=True)
class Condensed(Request):
    """The pairs i < j of one input, row after row."""

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return *problem.batch, problem.n_rows * (problem.n_rows - 1) // 2


@dataclass(frozen=True)
class Paired(Request):
    """Row i with row i."""

    def check(self, problem: Problem) -> None:
        if problem.n_rows != problem.n_columns:
            raise ValueError(
                f"X and Y must have the same shape, got {problem.x.shape} and {problem.y.shape}."
            )

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return *problem.batch, problem.n_rows

    def distances_in(self, result: Any) -> Any:
        return result.reshape(-1) if result.size else None


class Reduction(Request):
    """Something of each row of the matrix, which is never held whole.

    A new one needs ``reduce``, ``merge`` for Dask, and ``pair_gradient`` if it has a gradient.
    An engine may have a fused loop for a reduction, and then does not call ``reduce``.
    """

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return *problem.batch, problem.n_rows

    def dtypes(self, problem: Problem) -> tuple[np.dtype, ...]:
        """The dtype of each array of the result."""
        return (problem.dtype,)

    def new_results(self, problem: Problem) -> list[np.ndarray]:
        """Empty arrays for the result, on the host."""
        advice = "Pass fewer rows at a time."
        return [allocate(self.shape(problem), dtype, advice) for dtype in self.dtypes(problem)]

    def reduce(self, rows: Any) -> Any:
        """The result for whole rows of the matrix, which are a NumPy or a CuPy array."""
        raise NotImplementedError

    def for_block(self, rows: slice, columns: slice) -> Reduction:
        """The request for a problem that has only these rows and columns."""
        return self

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> Any:
        """The partial result from ``run``, which knows only some columns and gives host arrays."""
        return run(self)

    def finish(self, merged: Any) -> Any:
        """The result, from the merged partial results of all columns."""
        return merged

    def merge(self, *parts: Any) -> Any:
        """Combine the partial results for neighbouring columns, which come in their order."""
        raise NotImplementedError
