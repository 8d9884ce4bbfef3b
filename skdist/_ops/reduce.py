"""``pairwise_reduce`` as an operation, whose third input is the vector of weights or offsets."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from skdist._backends.dispatch import select_engine
from skdist._core.binding import result_dtype
from skdist._core.folds import RowFold
from skdist._core.problem import Call, Problem
from skdist._core.requests import Reduction, Request, Result
from skdist._inputs.convert import as_numbers
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import gpu_holding, gpu_index, gpu_of, on_host
from skdist._inputs.types import Array, ArrayInput
from skdist._inputs.vectors import check_values, start_value_check
from skdist._metrics.spec import Params
from skdist._ops.operation import (
    Operation,
    check_differentiable,
    in_dtype,
    operand_gradients,
    solve,
    widened_if_steep,
)
from skdist._ops.pytorch.tensors import as_constant, is_tensor, needs_derivative
from skdist._utils.options import check_choice
from skdist_kernels.backward import DISTANCE
from skdist_kernels.expression import Expr, with_numbers_as_scalars
from skdist_kernels.folds import FOLD_RULES, FoldRule
from skdist_kernels.tracing import trace

# The vector is copied if the copy takes no more than this share of the working memory.
_MAX_COPIED_SHARE = 1 / 8


def _as_number(value: object) -> object:
    """Return the number in a tensor or a GPU array that has one value, and all else unchanged."""
    if not (is_tensor(value) or gpu_index(value) is not None):
        return value
    if math.prod(value.shape) != 1:  # type: ignore[attr-defined]
        raise TypeError(
            f"transform can use only single numbers, got an array of shape {tuple(value.shape)}. "  # type: ignore[attr-defined]
            "For a number for each row of Y, pass weights or offsets."
        )
    if is_tensor(value):
        if needs_derivative(value):
            raise ValueError(
                "transform uses a tensor that needs a gradient, but its numbers are constants. "
                "Scale the input instead: for a bandwidth h, pass X / h and Y / h, and leave h out "
                "of the transform. To go without that gradient, use h.detach()."
            )
        value = value.detach()
    return as_constant(value, "A number in transform").item()


def _traced(transform: Callable[[Any], Any] | None) -> tuple[Expr, Params]:
    """Return a transform as an expression of ``DISTANCE``, and the values of its numbers."""
    if transform is None:
        return DISTANCE, {}
    if not callable(transform):
        raise TypeError(f"transform must be a function of one number or None, got {transform!r}.")
    way_out = "reduce the blocks of pairwise_distances_chunked"
    expression = trace(
        transform, DISTANCE, subject="transform", way_out=way_out, as_number=_as_number
    )
    return with_numbers_as_scalars(expression)


@dataclass(eq=False, kw_only=True)
class Reduce(Operation):
    """The operation that folds each row of the transformed distances.

    Its inputs are X, Y or None, and the *vector*: the weights, the offsets or None. Its result has
    shape (..., n, n_outputs), with an output for each column of the weights.

    Attributes
    ----------
    request : Request
        It says only that this is a reduction. Each pass makes a ``RowFold`` for its own vector.
    rule : FoldRule
        The fold's record.
    transform : Expr
        The user's transform, as an expression of ``DISTANCE``.
    values : dict
        The values of the numbers in the transform.
    skip_self : bool
        Whether each row leaves itself out.
    is_on_tensors : bool
        Whether an input is a tensor. The result is then on a GPU even if only the vector is.
    """

    request: Request = field(default_factory=Reduction)
    rule: FoldRule
    transform: Expr
    values: Params
    skip_self: bool
    is_on_tensors: bool = False

    @classmethod
    def of(
        cls,
        call: Call,
        reduce: str,
        transform: Callable[[Any], Any] | None,
        skip_self: bool,
        is_on_tensors: bool = False,
    ) -> Reduce:
        """Make the operation from the arguments of ``pairwise_reduce``, and check them."""
        check_choice("reduce", reduce, FOLD_RULES)
        expression, values = _traced(transform)
        return cls(
            call=call,
            rule=FOLD_RULES[reduce],
            transform=expression,
            values=values,
            skip_self=skip_self,
            is_on_tensors=is_on_tensors,
        )

    @property
    def vector_name(self) -> str:
        return "weights" if self.rule.takes_weights else "offsets"

    @property
    def input_names(self) -> tuple[str, ...]:
        return *self.call.names, self.vector_name

    @property
    def n_vector_axes(self) -> int:
        """The axes of the vector after its batch axes. Weights that have no batch may lack one."""
        return 2 if self.rule.takes_weights else 1

    @property
    def has_gradient(self) -> bool:
        return self.rule.pair_gradient is not None

    @property
    def returns_columns(self) -> bool:
        """Whether ``forward`` returns a pair: the values, and the columns that ``vjp`` needs."""
        return self.is_on_tensors and self.has_gradient and self.rule.selects_column

    def tracked(self, tracks_operands: bool) -> Self:
        call = self.call.with_own_params()
        if self.rule.gradient_reads_result:
            # `FoldBackward` needs the bits of the direct form, and would compute the result again.
            call = call.with_options(method="direct")
        return replace(self, call=call, is_tracked=True, tracks_operands=tracks_operands)

    def forward(  # type: ignore[override]
        self, x: ArrayInput, y: ArrayInput | None = None, vector: ArrayInput | None = None
    ) -> Result:
        scanned = None
        if vector is not None:
            refuse_dask("pairwise_reduce", "", **{self.vector_name: vector})
            vector = as_numbers(vector, self.vector_name)
            # On a GPU this only queues a scan, so the check of the operands waits for it too.
            scanned = start_value_check(vector, self.vector_name)
        problem = self._with_batch_of(vector, self._validate((x, y)))
        if self.skip_self and problem.n_columns == 1 and self.rule.needs_a_pair:
            raise ValueError(
                f"X has only one row, so with exclude_self there is no distance to take the "
                f"{self.rule.name} of."
            )
        if scanned is not None:
            # An infinite offset is allowed, as the usual way to mask a column.
            check_values(scanned, allows_infinity=self.rule.takes_offsets)

        engine = select_engine(
            problem, **{self.vector_name: vector if self.is_on_tensors else None}
        )
        request = self._fold(problem, vector)
        result = solve(problem, request, engine=engine)
        self._remember(problem, request)
        return result

    def vjp(  # type: ignore[override]
        self,
        wrt: str,
        grad: Array,
        result: Result | None,
        x: ArrayInput,
        y: ArrayInput | None = None,
        vector: Array | None = None,
    ) -> tuple[Array, ...]:
        """Compute the gradients for inputs that a forward pass has accepted.

        ``grad`` has the shape of the result. If it is on a GPU, so are all the gradients.
        """
        operands = (x,) if y is None else (x, y)
        if vector is not None:
            vector = as_numbers(vector, self.vector_name)
        problem = self._with_batch_of(vector, self._problem_again(operands))
        request = self._fold(problem, vector)

        wrt_operands = wrt.removesuffix("v")
        backward_problem = problem
        if wrt_operands:
            check_differentiable(problem.spec)
            backward_problem = widened_if_steep(problem)

        engine = select_engine(backward_problem, grad=grad)
        gradients = engine.vjp(request, self._sides(wrt, len(operands)), grad, result)
        if vector is None or "v" not in wrt:
            return operand_gradients(gradients, len(wrt), problem.dtype)
        for_vector = in_dtype(gradients.pop(), result_dtype(None, vector.dtype, vector.dtype))
        for_operands = operand_gradients(gradients, len(wrt_operands), problem.dtype)
        return *for_operands, for_vector.reshape(vector.shape)

    def _may_take_fast_path(self) -> bool:
        return False

    def _with_batch_of(self, vector: Array | None, problem: Problem) -> Problem:
        """Return the problem with the vector's batch axes too, or raise if its shape is wrong."""
        if vector is None:
            return problem
        shape = vector.shape
        if self.rule.takes_weights and len(shape) == 1:
            shape = (*shape, 1)
        n_batch_axes = len(shape) - self.n_vector_axes
        has_columns = n_batch_axes >= 0 and shape[n_batch_axes] == problem.n_columns
        if not (has_columns and shape[-1]):
            raise self._shape_error(vector, problem)
        if not n_batch_axes:
            return problem
        try:
            batch = np.broadcast_shapes(problem.batch, shape[:n_batch_axes])
        except ValueError:
            raise self._shape_error(vector, problem) from None
        return problem if batch == problem.batch else replace(problem, batch=batch)

    def _shape_error(self, vector: Array, problem: Problem) -> ValueError:
        """Return the error for a vector that fits neither the whole batch nor each item."""
        m = problem.n_columns
        batch = "".join(f"{size}, " for size in problem.batch) or "..., "
        advice = ""
        if self.rule.takes_weights:
            shared = f"({m},) or ({m}, c)"
            own = f"({batch}{m}, c)"
            if vector.shape[-1:] == (m,):
                advice = " For one weight a row in each item, pass weights[..., None]."
        else:
            shared = f"({m},)"
            own = f"({batch}{m})"
        return ValueError(
            f"{self.vector_name} must have an entry for each row of {problem.y.name}. Its shape "
            f"must be {shared}, which all batch items share, or {own}, which gives each item its "
            f"own. Got shape {vector.shape}.{advice}"
        )

    def _fold(self, problem: Problem, vector: Array | None) -> RowFold:
        """Make the request for a problem and a valid vector."""
        if vector is not None:
            # The vector stays on its GPU only if the result will be there too.
            operands_gpu = gpu_of({problem.x.name: problem.x.data, problem.y.name: problem.y.data})
            if not self.is_on_tensors and gpu_holding(vector) is not operands_gpu:
                vector = on_host(vector)
            if self.rule.takes_weights:  # The fold takes a row for each output.
                vector = vector[None] if vector.ndim == 1 else vector.swapaxes(-1, -2)
            # A copy is faster to read, and a lazy result must not see later changes to the vector.
            is_small = vector.nbytes <= problem.options.budget * _MAX_COPIED_SHARE
            if isinstance(vector, np.ndarray) and (problem.is_dask or is_small):
                vector = vector.copy()
        return RowFold.of(
            self.rule,
            problem,
            transform=self.transform,
            values=self.values,
            weights=vector if self.rule.takes_weights else None,
            offsets=None if self.rule.takes_weights else vector,
            skip_self=self.skip_self,
            wants_columns=self.returns_columns,
        )
