"""``pairwise_reduce`` on plain arrays: its arguments as a fold, and its backward pass."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skdist._backends.dispatch import select_engine
from skdist._core.folds import RowFold
from skdist._core.problem import Call, Problem
from skdist._core.validation import make_problem
from skdist._inputs.convert import as_numbers
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import on_host
from skdist._inputs.mixed import indexable_data
from skdist._metrics import PRECOMPUTED, Exchanged, find_spec
from skdist._metrics.spec import Params
from skdist._ops.operation import Operation, check_differentiable, solve
from skdist._utils.options import check_choice
from skdist_kernels.backward import DISTANCE
from skdist_kernels.expression import Expr, substitute, with_numbers_as_scalars
from skdist_kernels.folds import OF_COLUMN, OF_ROW, Fold, Kind
from skdist_kernels.tracing import trace

_KINDS: dict[str, Kind] = {
    "sum": "sum",
    "mean": "sum",
    "min": "max",
    "max": "max",
    "logsumexp": "logsumexp",
}


def _traced(transform: Any) -> tuple[Expr, Params]:
    if transform is None:
        return DISTANCE, {}
    if not callable(transform):
        raise TypeError(f"transform must be a function of one number or None, got {transform!r}.")
    way_out = "reduce the blocks of pairwise_distances_chunked"
    return with_numbers_as_scalars(trace(transform, DISTANCE, subject="transform", way_out=way_out))


def _sum_of_others(weights: np.ndarray) -> np.ndarray:
    """For each weight, the sum of the rest. Subtracting a large one would cancel."""
    is_large = abs(weights) > abs(weights).sum() / 2
    return np.where(is_large, np.where(is_large, 0, weights).sum(), weights.sum() - weights)


@dataclass(frozen=True, eq=False)
class Reduce:
    """The inputs are X, Y or None, and the ``vector``: the weights, the offsets or None.

    ``term`` is the transform of ``DISTANCE``, and ``values`` has its numbers.
    """

    call: Call
    reduce: str
    term: Expr
    values: Params
    skip_self: bool
    tracks_rows: bool = False

    @classmethod
    def of(cls, call: Call, reduce: Any, transform: Any, skip_self: bool) -> Reduce:
        check_choice("reduce", reduce, _KINDS)
        return cls(call, reduce, *_traced(transform), skip_self)

    @property
    def kind(self) -> Kind:
        return _KINDS[self.reduce]

    @property
    def vector_name(self) -> str:
        return "weights" if self.kind == "sum" else "offsets"

    def _checked(self, vector: Any, problem: Problem) -> np.ndarray:
        """The vector with the columns of the matrix along its last axis. It may be a view."""
        name, m, is_sum = self.vector_name, problem.n_columns, self.kind == "sum"
        refuse_dask("pairwise_reduce", "", **{name: vector})
        array = on_host(as_numbers(vector, name))
        if array.shape[:1] != (m,) or array.ndim > 1 + is_sum or not array.size:
            raise ValueError(
                f"{name} must have shape ({m},){f' or ({m}, c)' * is_sum}, with an entry for each "
                f"row of {problem.x.name if problem.y is problem.x else problem.y.name}, got shape "
                f"{array.shape}."
            )
        # An infinite offset is the usual way to mask a column.
        ends = np.array([array.min(), array.max()], np.float64)
        is_bad = ~(abs(ends) <= np.finfo(problem.dtype).max) if is_sum else np.isnan(ends)
        if is_bad.any():
            wanted = f"be finite in {problem.dtype}" if is_sum else "not be NaN"
            raise ValueError(f"{name} must {wanted}, got {ends[is_bad][0]}.")
        array = np.atleast_2d(array.T) if is_sum else array
        # A copy is faster to read, and a lazy result must not see later changes to the vector.
        is_copied = problem.is_dask or array.nbytes <= problem.options.budget // 8
        return array.copy() if is_copied else array

    def _divisors(self, weights: np.ndarray | None, m: int) -> np.ndarray:
        if self.reduce != "mean":
            return np.full((1, 1), -1.0 if self.reduce == "min" else 1.0)
        if weights is None:
            return np.full((1, 1), float(m - self.skip_self))
        # One column at a time takes little memory, and is summed alike in any layout.
        columns = (np.ascontiguousarray(each, np.float64) for each in weights)
        sums = np.array(list(map(_sum_of_others if self.skip_self else np.sum, columns)))
        if not sums.all():
            others = " once a row's own is left out" if self.skip_self else ""
            raise ValueError(f"The weights of a mean must not sum to 0{others}.")
        return sums.reshape(len(weights), -1).T

    def _request(self, problem: Problem, vector: Any) -> RowFold:
        if self.skip_self and problem.n_columns == 1 and self.reduce in ("mean", "min", "max"):
            raise ValueError(
                f"exclude_self leaves a lone row no distance to take the {self.reduce} of."
            )
        array = None if vector is None else self._checked(vector, problem)
        weights, offsets = (array, None) if self.kind == "sum" else (None, array)
        term = self.term if offsets is None else self.term + OF_COLUMN
        fold = Fold(self.kind, -term if self.reduce == "min" else term, weights is not None)
        divisors = self._divisors(weights, problem.n_columns)
        return RowFold(fold, self.values, self.skip_self, weights, offsets, divisors=divisors)

    def forward(self, x: Any, y: Any, vector: Any, wants_columns: bool = False) -> Any:
        """The result with an axis of outputs, and perhaps the column of each extreme."""
        problem = make_problem(self.call, x, y)
        if self.tracks_rows:
            check_differentiable(problem.spec, " To go without, detach the tensors.")
        return solve(problem, replace(self._request(problem, vector), wants_columns=wants_columns))

    def vjp(
        self, wrt: str, grad: Any, result: Any, chosen: Any, x: Any, y: Any, vector: Any
    ) -> list[Any]:
        """The gradients in ``wrt``, where "v" is the vector. That one is on the host."""
        problem = make_problem(replace(self.call, ensure_all_finite=False), x, y)
        request, result = self._request(problem, vector), on_host(result)
        if self.kind == "logsumexp":
            # A share is exp(term - result), which would blow up the gap between two routes' bits.
            problem = replace(problem, call=problem.call.with_options(method="direct"))
            if self.call.options.method != "direct":
                result = on_host(select_engine(problem).run(request))
            request = replace(request, of_rows=result[..., 0])
        elif self.kind == "max":
            request = replace(request, chosen=on_host(chosen)[..., 0])
        grad, gradients = on_host(grad) / request.divisors, list[Any]()
        if rows := wrt.removesuffix("v"):
            operation = Operation(self.call, request, is_tracked=True)
            gradients += operation.vjp(rows, grad, None, *([x] if y is None else [x, y]))
        if "v" in wrt:
            found = self._vector_gradient(problem, request, grad, result)
            gradients.append(found.reshape(np.shape(vector)).astype(problem.dtype))
        return gradients

    def _vector_gradient(
        self, problem: Problem, request: RowFold, grad: np.ndarray, result: np.ndarray
    ) -> np.ndarray:
        """It is a sum down each column, which is a fold along the rows of the transpose."""
        m, fold = problem.n_columns, request.fold
        if request.chosen is not None:
            return np.bincount(request.chosen.ravel(), (grad * request.divisors).ravel(), m)
        term = fold.share if self.kind == "logsumexp" else fold.term
        down = RowFold(
            Fold("sum", substitute(term, {OF_ROW: OF_COLUMN, OF_COLUMN: OF_ROW}), is_weighted=True),
            self.values,
            self.skip_self,
            grad.swapaxes(-1, -2),
            request.of_rows,
            request.of_columns,
        )
        batch = tuple(range(len(problem.batch)))
        found = on_host(solve(_transposed(problem), down)).sum(batch, np.float64)
        if self.reduce == "mean":  # A weight is also a part of each divisor.
            through_divisors = (grad * result).sum(batch)
            found -= through_divisors.sum(axis=0) - (through_divisors if self.skip_self else 0)
        return found


def _transposed(problem: Problem) -> Problem:
    x, y, call = problem.x, problem.y, problem.call
    if problem.spec is PRECOMPUTED:
        matrix = indexable_data(x)
        return make_problem(call, matrix.T, matrix)
    call = replace(call, metric=Exchanged(call.metric))
    return replace(problem, call=call, spec=find_spec(call.metric), x=y, y=x)
