"""``pairwise_reduce`` as an operation, whose third input is the vector of weights or offsets."""

from __future__ import annotations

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
from skdist._inputs.devices import on_host
from skdist._inputs.types import Array, ArrayInput
from skdist._metrics.spec import Params
from skdist._ops.operation import (
    Operation,
    check_differentiable,
    in_dtype,
    operand_gradients,
    solve,
    widened_if_steep,
)
from skdist._utils.options import FLOAT64, check_choice
from skdist_kernels.backward import DISTANCE
from skdist_kernels.expression import Expr, with_numbers_as_scalars
from skdist_kernels.folds import FOLD_RULES, FoldRule
from skdist_kernels.tracing import trace

# The vector is copied if the copy takes no more than this share of the working memory.
_MAX_COPIED_SHARE = 1 / 8


def _traced(transform: Callable[[Any], Any] | None) -> tuple[Expr, Params]:
    """Return a transform as an expression of ``DISTANCE``, and the values of its numbers."""
    if transform is None:
        return DISTANCE, {}
    if not callable(transform):
        raise TypeError(f"transform must be a function of one number or None, got {transform!r}.")
    way_out = "reduce the blocks of pairwise_distances_chunked"
    expression = trace(transform, DISTANCE, subject="transform", way_out=way_out)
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
    def has_gradient(self) -> bool:
        return self.rule.pair_gradient is not None

    @property
    def returns_columns(self) -> bool:
        """Whether ``forward`` returns a pair: the values, and the columns that ``vjp`` needs."""
        return self.is_on_tensors and self.has_gradient and self.rule.selects_column

    def tracked(self, tracks_operands: bool) -> Self:
        call = self.call.with_own_params()
        if self.rule.gradient_reads_result:
            # The backward pass can then use the result as it is. `vjp` gives the reason.
            call = call.with_options(method="direct")
        return replace(self, call=call, is_tracked=True, tracks_operands=tracks_operands)

    def forward(  # type: ignore[override]
        self, x: ArrayInput, y: ArrayInput | None = None, vector: ArrayInput | None = None
    ) -> Result:
        problem = self._validate((x, y))
        if self.skip_self and problem.n_columns == 1 and self.rule.needs_a_pair:
            raise ValueError(
                f"exclude_self leaves a lone row no distance to take the {self.rule.name} of."
            )
        host_vector = None
        if vector is not None:
            refuse_dask("pairwise_reduce", "", **{self.vector_name: vector})
            host_vector = self._on_host(vector)
            self._check_vector(host_vector, problem)
        request = self._fold(problem, host_vector)
        engine = None
        if self.is_on_tensors:
            engine = select_engine(problem, **{self.vector_name: vector})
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
        problem = self._problem_again(operands)
        request = self._fold(problem, None if vector is None else self._on_host(vector))

        wrt_operands = wrt.removesuffix("v")
        backward_problem = problem
        if wrt_operands:
            check_differentiable(problem.spec)
            backward_problem = widened_if_steep(problem)
        if self.rule.gradient_reads_result and self.call.options.method != "direct":
            # The backward pass compares direct distances with the result, as in exp(term - result).
            # That would magnify the rounding of any other route, so the result is computed again.
            direct_call = problem.call.with_options(method="direct")
            backward_problem = replace(backward_problem, call=direct_call)
            result = None

        engine = select_engine(backward_problem, grad=grad)
        gradients = engine.vjp(request, self._sides(wrt, len(operands)), grad, result)
        if vector is None or "v" not in wrt:
            return operand_gradients(gradients, len(wrt), problem.dtype)
        for_vector = in_dtype(gradients.pop(), result_dtype(None, vector.dtype, vector.dtype))
        for_operands = operand_gradients(gradients, len(wrt_operands), problem.dtype)
        return *for_operands, for_vector.reshape(vector.shape)

    def _may_take_fast_path(self) -> bool:
        return False

    def _on_host(self, vector: ArrayInput) -> np.ndarray:
        return on_host(as_numbers(vector, self.vector_name))

    def _check_vector(self, vector: np.ndarray, problem: Problem) -> None:
        """Raise unless the vector has a valid entry for each column of the matrix."""
        m = problem.n_columns
        if self.rule.takes_weights:
            max_axes = 2
            shapes = f"({m},) or ({m}, c)"
        else:
            max_axes = 1
            shapes = f"({m},)"
        if vector.shape[:1] != (m,) or vector.ndim > max_axes or not vector.size:
            raise ValueError(
                f"{self.vector_name} must have shape {shapes}, with an entry for each row of "
                f"{problem.y.name}, got shape {vector.shape}."
            )
        # NaN and the infinities show in the extremes, which take no memory to find.
        for extreme in np.array([vector.min(), vector.max()], FLOAT64):
            if self.rule.takes_weights and not np.isfinite(extreme):
                raise ValueError(f"weights must be finite, got {extreme}.")
            # An infinite offset is allowed, as the usual way to mask a column.
            if np.isnan(extreme):
                raise ValueError(f"offsets must not be NaN, got {extreme}.")

    def _fold(self, problem: Problem, vector: np.ndarray | None) -> RowFold:
        """Make the request for a problem and a valid vector."""
        if vector is not None:
            if self.rule.takes_weights:
                vector = np.atleast_2d(vector.T)  # The fold takes a row for each output.
            # A copy is faster to read, and a lazy result must not see later changes to the vector.
            if problem.is_dask or vector.nbytes <= problem.options.budget * _MAX_COPIED_SHARE:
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
