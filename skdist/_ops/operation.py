"""A call with its kind of result: the forward and the backward pass, on plain arrays."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skdist._backends.common.elementwise import add_into, rounded_to
from skdist._backends.dispatch import select_engine
from skdist._backends.stored import write_in_strips
from skdist._core.problem import Call, Problem
from skdist._core.requests import Condensed, Engine, Request
from skdist._core.results import warn_of_nan
from skdist._core.validation import make_problem
from skdist._inputs.convert import as_numbers
from skdist._inputs.dask_array import refuse_dask
from skdist._utils.memory import is_stored
from skdist._utils.options import FLOAT32, FLOAT64


def solve(problem: Problem, request: Request, out: Any = None, engine: Engine | None = None) -> Any:
    request.check(problem)
    if out is not None and is_stored(out) and not problem.is_dask:
        return write_in_strips(solve, problem, request, out)
    result = (engine or select_engine(problem)).run(request, out)
    # The tasks of a Dask result give their own warnings.
    if problem.call.sklearn and not problem.is_dask:
        distances = request.distances_in(result)
        if distances is not None:
            warn_of_nan(problem.spec, problem.may_hold_nan, distances, request.first_row)
    return result


def _check_differentiable(problem: Problem, advice: str = "") -> None:
    if not problem.spec.differentiable:
        raise ValueError(
            f"The metric {problem.spec.name!r} has no gradient; nor has any metric of counts or "
            f"sets, gower, or a function of two rows. A skdist.Metric has one.{advice}"
        )


def _check_incoming(grad: Any, distances: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    grad = as_numbers(grad, "grad")
    try:
        grad = grad if grad.shape == shape else np.broadcast_to(grad, shape)
    except ValueError:
        raise ValueError(
            f"grad has shape {grad.shape}, which does not broadcast to that of the distances, "
            f"{shape}."
        ) from None
    if distances is not None:
        distances = as_numbers(distances, "distances")
        if distances.shape != shape:
            raise ValueError(
                f"distances must be the result of the forward pass, of shape {shape}, "
                f"got shape {distances.shape}."
            )
    return grad, distances


@dataclass(frozen=True)
class Operation:
    """``is_tracked`` says that a backward pass will follow the forward one."""

    call: Call
    request: Request
    is_tracked: bool = False

    def forward(self, *inputs: Any, out: Any = None) -> Any:
        problem = make_problem(self.call, *inputs, out=out)
        if self.is_tracked:
            _check_differentiable(problem, " To go without, detach the tensors.")
        return solve(problem, self.request, out)

    def vjp(self, wrt: str, grad: Any, result: Any, *inputs: Any) -> tuple[Any, ...]:
        """The gradients for ``wrt``, where "x" is the first input and "y" the second."""
        refuse_dask("A backward pass", "", grad=grad, distances=result)
        problem = make_problem(self.call, *inputs)
        _check_differentiable(problem)
        grad, result = _check_incoming(grad, result, self.request.shape(problem))
        others = {"grad": grad, "distances": result}
        is_widened = problem.spec.is_too_steep(problem.dtype, problem.call.params)
        if is_widened:
            problem, result = replace(problem, dtype=FLOAT64), None
        # A lone input gives both the rows and the columns, unless each pair stands only once.
        has_two_roles = len(inputs) == 1 and not isinstance(self.request, Condensed)
        engine = select_engine(problem, **others)
        gradients = engine.vjp(self.request, "xy" if has_two_roles else wrt, grad, result)
        if has_two_roles:
            add_into(gradients[0], gradients.pop())
        return tuple(rounded_to(FLOAT32, each) if is_widened else each for each in gradients)
