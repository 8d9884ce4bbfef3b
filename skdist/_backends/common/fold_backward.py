"""The backward pass of a fold on any local engine, which never holds the matrix either.

The gradient by the rows is the usual backward pass, fed with the fold's gradient by each distance.
The gradient by the weights or offsets is a sum down each column, and so a fold of the transpose.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from skdist._backends.common.elementwise import rounded_to, sums_by_label
from skdist._core.fold_weights import factors_fit_float32, sum_of_others
from skdist._core.folds import RowFold
from skdist._core.problem import Problem
from skdist._core.requests import Request, Result, arrays_of
from skdist._core.validation import make_problem
from skdist._inputs.devices import device_context, in_float64, moved_to
from skdist._inputs.mixed import indexable_data
from skdist._metrics import PRECOMPUTED, Exchanged, find_spec
from skdist._utils.options import FLOAT32, FLOAT64
from skdist_kernels.expression import Expr, substitute
from skdist_kernels.folds import COLUMN_OFFSET, ROW_OFFSET, SUM, cached_fold

if TYPE_CHECKING:
    from skdist._inputs.types import Array
    from skdist_kernels.cuda.gpu import Gpu


class _Engine(Protocol):
    """What the backward pass of a fold asks of a local engine."""

    def run(self, request: Request) -> Result: ...

    def vjp_by_rows(
        self, request: Request, wrt: str, grad: Array, result: Result | None
    ) -> list[Array]: ...


class FoldBackward:
    """One backward pass of a fold.

    Parameters
    ----------
    engine_for : callable
        It returns an engine for a problem, on the device that is to compute.
    gpu : Gpu or None
        The GPU on which those engines' results belong, or None for the host. Every array with a
        number for each row or column stays there.
    problem, request
        Those of the forward pass.
    grad : array of shape (..., rows, outputs)
        The gradient by the result.
    result : array, pair of arrays or None
        What the forward pass returned. It is computed again if it lacks what is needed.
    """

    def __init__(
        self,
        engine_for: Callable[[Problem], _Engine],
        gpu: Gpu | None,
        problem: Problem,
        request: RowFold,
        grad: Array,
        result: Result | None,
    ) -> None:
        self._engine_for = engine_for
        self._dtype = problem.dtype
        self._gpu = gpu
        given = () if result is None else arrays_of(result)
        self._given = [moved_to(gpu, array) for array in given]
        grad = moved_to(gpu, grad)

        # From here on, `grad` is the gradient by a mean's sum, before that is divided.
        if request.divisors is not None:
            with device_context(grad), np.errstate(all="ignore"):
                grad = in_float64(grad) / moved_to(gpu, request.divisors)
            if problem.dtype == FLOAT32 and not factors_fit_float32(grad):
                request = replace(request, needs_float64=True)
        self._grad = grad
        self._problem = request.working_problem(problem)

        if request.rule.selects_column:
            request = replace(request, chosen=self._chosen_columns(request))
        if request.rule.gradient_reads_result:
            request = replace(request, row_offsets=self._direct_result(request))
        self._request = request

    def _chosen_columns(self, request: RowFold) -> Array:
        """Return the column that each row selected."""
        if len(self._given) == 2:
            _, columns = self._given
        else:
            _, columns = self._engine_for(self._problem).run(replace(request, wants_columns=True))
        return columns[..., 0]

    def _direct_result(self, request: RowFold) -> Array:
        """Return each row's result, with the bits that the backward pass's own terms would give.

        A softmax is exp(term - result), which would blow up a gap between the bits of two routes or
        of two dtypes. So this also turns the rest of the pass to the direct form.
        """
        problem = self._problem
        self._problem = replace(problem, call=problem.call.with_options(method="direct"))
        is_direct = problem.options.method == "direct"
        if self._given and is_direct and self._given[0].dtype == problem.dtype:
            result = self._given[0]
        else:
            forward = replace(request, dtype=problem.dtype, wants_columns=False)
            result = self._engine_for(self._problem).run(forward)
        return result[..., 0]

    def by_rows(self, sides: str) -> list[Array]:
        """Return the gradient by each of the operands "x" and "y" in ``sides``."""
        engine = self._engine_for(self._problem)
        gradients = engine.vjp_by_rows(self._request, sides, self._grad, None)
        if self._problem.dtype == self._dtype:
            return gradients
        with np.errstate(over="ignore", under="ignore"):
            return [rounded_to(self._dtype, gradient) for gradient in gradients]

    def by_vector(self) -> Array:
        """Return the gradient by the weights (..., columns, outputs) or offsets (..., columns).

        It has the vector's own batch axes. It is float64, since tiny weights of a mean have a
        gradient beyond the range of float32.
        """
        request = self._request
        with device_context(self._grad), np.errstate(all="ignore"):
            if request.chosen is not None:
                return self._sums_by_choice(request.chosen)[..., 0]
            if request.weights is None:
                return self._sums_down_columns(request.fold.term_gradient)[..., 0]

            gradient = self._sums_down_columns(request.fold.term)
            if request.weight_scales is None:
                return gradient
            scales = moved_to(self._gpu, request.weight_scales)
            return (gradient - self._through_divisors()) * scales.swapaxes(-1, -2)

    def _sums_by_choice(self, chosen: Array) -> Array:
        """Return the sum of ``grad`` over the rows that chose each column, as (..., columns, 1)."""
        problem = self._problem
        by_item = math.prod(problem.batch), problem.n_rows
        grad = in_float64(self._grad).reshape(by_item)
        sums = sums_by_label(grad, chosen.reshape(by_item), problem.n_columns)
        return self._summed_over_sharers(sums.reshape(*problem.batch, problem.n_columns, 1))

    def _sums_down_columns(self, term: Expr) -> Array:
        """Return Σᵢ grad[i, output] · term(i, j), of shape (..., columns, outputs)."""
        request = self._request
        exchanged_term = substitute(term, {ROW_OFFSET: COLUMN_OFFSET, COLUMN_OFFSET: ROW_OFFSET})
        down_columns = RowFold(
            fold=cached_fold(SUM, exchanged_term, is_weighted=True),
            values=request.values,
            skip_self=request.skip_self,
            weights=self._grad.swapaxes(-1, -2),
            column_offsets=request.row_offsets,
            row_offsets=request.column_offsets,
            dtype=FLOAT64,
        )
        sums = self._engine_for(_transposed(self._problem)).run(down_columns)
        return self._summed_over_sharers(sums)

    def _through_divisors(self) -> Array:
        """Return what each scaled weight of a mean takes from the results by being in a divisor."""
        if self._given:
            result = self._given[0]
        else:
            result = self._engine_for(self._problem).run(self._request)
        by_row = self._summed_over_sharers(self._grad * in_float64(result))
        if self._request.skip_self:
            return sum_of_others(by_row.swapaxes(-1, -2)).swapaxes(-1, -2)
        return by_row.sum(axis=-2, keepdims=True)

    def _summed_over_sharers(self, values: Array) -> Array:
        """Sum an array of shape (*batch, a, b) over the items that share one vector."""
        batch = self._problem.batch
        own_batch = self._request.vector_batch
        padded_batch = (1,) * (len(batch) - len(own_batch)) + own_batch
        axes = tuple(axis for axis, size in enumerate(batch) if padded_batch[axis] != size)
        if axes:
            values = values.sum(axis=axes)
        return values.reshape(*own_batch, *values.shape[-2:])


def _transposed(problem: Problem) -> Problem:
    """Return the problem whose matrix is the transpose of this one's."""
    if problem.spec is PRECOMPUTED:
        matrix = indexable_data(problem.x)
        # The forward pass has checked the values.
        call = replace(problem.call, ensure_all_finite=False)
        transposed = make_problem(
            call, matrix.T if matrix.ndim == 2 else matrix.swapaxes(-1, -2), matrix
        )
        return replace(transposed, batch=problem.batch, dtype=problem.dtype)
    call = replace(problem.call, metric=Exchanged(problem.call.metric))
    return replace(problem, call=call, spec=find_spec(call.metric), x=problem.y, y=problem.x)
