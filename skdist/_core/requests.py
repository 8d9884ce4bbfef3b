"""The kinds of result. Each is one record, a *request*, for which every engine has a driver.

This module has the base classes and the three requests for distances themselves. The others are
the three in searches.py, and ``RowFold``, ``Histogram`` and ``Silhouette``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from skdist._core.problem import Problem
from skdist._core.results import allocate_on
from skdist._inputs.devices import gpu_index
from skdist._inputs.sparse import SparseOperand
from skdist._metrics import PRECOMPUTED
from skdist._metrics.spec import MetricSpec
from skdist._utils.chunking import length

if TYPE_CHECKING:
    from skdist._inputs.types import Array
    from skdist_kernels.cuda.gpu import Gpu

Result: TypeAlias = Any
"""An array, or a tuple of arrays, as the request says. The engine says whether they are NumPy's,
CuPy's or Dask's, so no static type fits."""

Run: TypeAlias = Callable[["Request"], Result]
"""A function that runs a request on one problem."""


def is_sparse_graph(problem: Problem) -> bool:
    """Say whether the input is a graph of distances, in which an absent entry means "far"."""
    return problem.spec is PRECOMPUTED and isinstance(problem.x, SparseOperand)


def refuse_sparse_graph(problem: Problem) -> None:
    """Raise TypeError if the distances are precomputed and sparse, as a graph of neighbours is."""
    if is_sparse_graph(problem):
        raise TypeError(
            f"{problem.x.name} is a sparse matrix of precomputed distances, whose absent entries "
            "would all count as neighbours at distance 0. Pass a dense matrix."
        )


class Request:
    """What a call wants to know about the distances."""

    refuses_sparse_graph: ClassVar[bool] = False
    """Whether the result would mislead if absent entries of a precomputed matrix counted as 0."""

    @property
    def first_row(self) -> int:
        """The row of the whole matrix at which the result begins."""
        return 0

    def check(self, problem: Problem) -> None:
        """Raise if the problem has no such result."""
        if self.refuses_sparse_graph:
            refuse_sparse_graph(problem)

    def shape(self, problem: Problem) -> tuple[int, ...]:
        """Return the shape of each array of the result."""
        raise NotImplementedError

    def for_problem(self, problem: Problem) -> Request:
        """Return the request with whatever it leaves open until the problem is known."""
        return self

    def for_item(self, index: tuple[int, ...]) -> Self:
        """Return the request for one item of the batch."""
        return self

    def on_host(self) -> Self:
        """Return the request for the CPU, with a copy of any array that it has on a GPU."""
        return self

    def distances_in(self, result: Result) -> Array | None:
        """Return the values to check for scikit-learn's NaN warning, with a row for each query."""
        return None

    def with_nan_cause(self, spec: MetricSpec) -> MetricSpec:
        """Return the metric for that warning, with any cause of NaN that the request adds."""
        return spec


RequestT = TypeVar("RequestT", bound=Request)


def with_arrays_mapped(request: RequestT, function: Callable[[Array], Array]) -> RequestT:
    """Return a copy of a request that is a dataclass, with a function applied to each array."""
    arrays = {
        name: function(value)
        for name, value in vars(request).items()
        if isinstance(value, np.ndarray) or gpu_index(value) is not None
    }
    return replace(request, **arrays)  # type: ignore[type-var]


class Engine(Protocol):
    """A back end that is bound to a problem."""

    def run(self, request: Request, out: Array | None = None) -> Result:
        """Compute the result. Only the three requests for distances take ``out``."""

    def vjp(self, request: Request, wrt: str, grad: Array, result: Result | None) -> list[Array]:
        """Return a gradient for each letter of ``wrt``.

        "x" and "y" are the operands, whose gradients have their shapes. A fold also has "v", its
        weights or offsets. ``grad`` has the shape of the result, and any dtype. ``result`` is that
        of the forward pass, or None to have it computed again where it is needed.
        """


@dataclass(frozen=True)
class Matrix(Request):
    """All the distances, or those of some ``rows``."""

    rows: slice | None = None

    @property
    def first_row(self) -> int:
        return 0 if self.rows is None else self.rows.start

    def shape(self, problem: Problem) -> tuple[int, ...]:
        n_rows = problem.n_rows if self.rows is None else length(self.rows)
        return *problem.batch, n_rows, problem.n_columns

    def distances_in(self, result: Array) -> Array:
        return result


@dataclass(frozen=True)
class Condensed(Request):
    """The distances of the pairs i < j of one input, row after row."""

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return *problem.batch, problem.n_rows * (problem.n_rows - 1) // 2


@dataclass(frozen=True)
class Paired(Request):
    """The distance from each row of one input to the row of the other with the same index."""

    def check(self, problem: Problem) -> None:
        if problem.n_rows != problem.n_columns:
            raise ValueError(
                f"X and Y must have the same shape, got {problem.x.shape} and {problem.y.shape}."
            )

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return *problem.batch, problem.n_rows

    def distances_in(self, result: Array) -> Array | None:
        return result.reshape(-1) if result.size else None


class Reduction(Request):
    """A result for each row of the matrix, which is never held whole.

    Dask computes one in four steps. It cuts the request with ``for_block``, gets a partial result
    for each block from ``on_columns``, combines those of a row with ``merge``, and calls ``finish``
    once on what that leaves.
    """

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return *problem.batch, problem.n_rows

    def dtypes(self, problem: Problem) -> tuple[np.dtype, ...]:
        """Return the dtype of each array of the result. A lone array is not put in a tuple."""
        return (problem.dtype,)

    def new_results(self, problem: Problem, gpu: Gpu | None = None) -> list[Array]:
        """Allocate the arrays of the result on a GPU, or on the host for None."""
        shape = self.shape(problem)
        advice = "Pass fewer rows at a time."
        return [allocate_on(gpu, shape, dtype, advice) for dtype in self.dtypes(problem)]

    def for_block(self, rows: slice, columns: slice) -> Reduction:
        """Return the request for a problem that has only these rows and columns."""
        return self

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> Result:
        """Return the partial result for one block.

        ``run`` computes on that block alone, and gives host arrays. The block has these ``columns``
        of the whole matrix. If it ``is_diagonal``, its rows meet themselves.
        """
        raise NotImplementedError

    def merge(self, *parts: Result) -> Result:
        """Combine the partial results for neighbouring columns, which come in their order."""
        raise NotImplementedError

    def finish(self, merged: Result) -> Result:
        """Return the result, given the merged partial results of all columns."""
        return merged


def as_result(arrays: list[Array]) -> Result:
    """Return a lone array as it is, and several as a tuple."""
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def arrays_of(result: Result) -> tuple[Array, ...]:
    """Return the arrays of a result, be they one or several."""
    return result if isinstance(result, tuple) else (result,)
