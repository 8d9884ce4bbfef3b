"""A call with its kind of result: the forward pass and its derivatives, on plain arrays."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from skdist._backends.common.elementwise import add_into, rounded_to
from skdist._backends.common.engine import LocalEngine
from skdist._backends.common.pair_pass import JVP
from skdist._backends.cpu import fast_path
from skdist._backends.dispatch import select_engine
from skdist._backends.stored import write_in_strips
from skdist._core.binding import Binding
from skdist._core.problem import CDIST, PAIRWISE, PDIST, Call, Problem
from skdist._core.requests import Condensed, Engine, Matrix, Paired, Request
from skdist._core.results import warn_of_nan
from skdist._core.searches import KNearest
from skdist._core.validation import as_operand_for, make_problem
from skdist._inputs.convert import as_numbers, as_operand
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.operand import placeholder
from skdist._metrics import find_spec
from skdist._metrics.spec import MetricSpec
from skdist._utils.memory import is_stored
from skdist._utils.options import FLOAT32, FLOAT64

_MIN_FAST_MEMORY = 64  # In MiB. The fast path's scratch is small beside this.


def solve(problem: Problem, request: Request, out: Any = None, engine: Engine | None = None) -> Any:
    request.check(problem)
    if out is not None and is_stored(out) and not problem.is_dask:
        return write_in_strips(solve, problem, request, out)
    result = (engine or select_engine(problem)).run(request, out)
    # The tasks of a Dask result give their own warnings.
    if problem.call.sklearn and not problem.is_dask:
        distances = request.distances_in(result)
        if distances is not None:
            spec = request.with_nan_cause(problem.spec)
            warn_of_nan(spec, problem.may_hold_nan, distances, request.first_row)
    return result


def check_differentiable(spec: MetricSpec, advice: str = "") -> None:
    if not spec.differentiable:
        raise ValueError(
            f"The metric {spec.name!r} has no gradient; nor has any metric of counts or "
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


class _Checked(NamedTuple):
    """What a forward pass found out. It holds no input, whose lifetime is the framework's affair.

    ``fits_on`` names the sides that batch items estimate their own parameters from.
    """

    call: Call
    spec: MetricSpec
    batch: tuple[int, ...]
    dtype: np.dtype
    fits_on: str
    binding: Binding | None

    @classmethod
    def of(cls, problem: Problem) -> _Checked:
        facts = problem.spec, problem.batch, problem.dtype
        if problem.fits_by_item:
            sides = "".join("x" if each is problem.x else "y" for each in problem.fits_on)
            return cls(problem.call, *facts, sides, None)
        call = replace(problem.call, params=problem.fitted_params)
        return cls(call, *facts, "", problem.binding)

    def problem(self, *inputs: Any) -> Problem:
        """The problem again, without a look at any value."""
        call, spec = self.call, self.spec
        operands = [as_operand_for(spec, *each, call.batched) for each in zip(inputs, call.names)]
        x, y = operands[0], operands[-1]
        fits_on = tuple(x if side == "x" else y for side in self.fits_on)
        problem = Problem(call, spec, x, y, self.batch, self.dtype, fits_on, True)
        if self.binding is not None:
            problem.binding = self.binding
        return problem


@dataclass(eq=False)
class Operation:
    """In ``wrt``, "x" is the first input and "y" the second.

    Attributes
    ----------
    is_tracked : whether derivatives will follow the forward pass, for the same inputs.
    fits_on_x : whether missing parameters are estimated from the first input alone.
    """

    call: Call
    request: Request
    is_tracked: bool = False
    fits_on_x: bool = False
    _checked: _Checked | None = field(default=None, init=False)

    def forward(self, *inputs: Any, out: Any = None) -> Any:
        problem = make_problem(self.call, *inputs, out=out)
        if self.is_tracked:
            check_differentiable(problem.spec, " To go without, detach the tensors.")
        result = solve(problem, self.request, out)
        # Nothing is estimated for an empty result.
        if self.is_tracked and 0 not in self.request.shape(problem):
            self._checked = _Checked.of(problem)
        return result

    def _fast_arguments(self) -> tuple[Any, Any, Any] | None:
        """The metric, the parameters and the options as the fast path takes them."""
        call = self.call
        dtype, method, device, n_jobs, working_memory, progress = call.options
        if working_memory < _MIN_FAST_MEMORY or call.ensure_all_finite is not call.sklearn:
            return None
        return call.metric, call.params, (dtype, method, device, n_jobs, None, progress)

    def fast_forward(self, *inputs: Any) -> Any:
        """The same as ``forward``, for inputs that the fast path has not seen yet."""
        request, x, y = self.request, inputs[0], inputs[-1]
        found: Any = None
        if (how := self._fast_arguments()) is None or (
            self.is_tracked and not find_spec(self.call.metric).differentiable
        ):
            return self.forward(*inputs)
        if isinstance(request, Paired):
            found = fast_path.paired(x, y, *how)
        elif isinstance(request, KNearest):
            found = fast_path.nearest(x, y, request.k, request.filter.skip_self, *how)
        elif isinstance(request, Matrix | Condensed):
            style = PDIST if isinstance(request, Condensed) else CDIST
            found = fast_path.matrix(x, y, *how, None, PAIRWISE if self.call.sklearn else style)
        if found is None:
            return self.forward(*inputs)
        if self.is_tracked and not isinstance(request, KNearest):
            # The fast path neither broadcasts nor estimates.
            spec, batch = find_spec(self.call.metric), np.shape(x)[:-2]
            self._checked = _Checked(self.call, spec, batch, found.dtype, "", None)
        return found

    def fast_vjp(self, wrt: str, grad: Any, result: Any, *inputs: Any) -> tuple[Any, ...]:
        """The same as ``vjp``, for inputs that a forward pass has accepted."""
        request, how, found = self.request, self._fast_arguments(), None
        if how is not None and isinstance(request, Paired):
            found = fast_path.paired_gradients(wrt, grad, result, inputs, *how)
        elif how is not None and isinstance(request, Condensed if len(inputs) == 1 else Matrix):
            found = fast_path.gradients(grad, result, inputs, *how, wrt, self.call.sklearn)
        return self.vjp(wrt, grad, result, *inputs) if found is None else found

    def _problem(self, inputs: tuple[Any, ...]) -> Problem:
        if self._checked is not None:
            return self._checked.problem(*inputs)
        # A graph keeps no operation between its passes, but its forward pass has run the checks.
        call = replace(self.call, ensure_all_finite=False) if self.is_tracked else self.call
        problem = make_problem(call, *inputs)
        check_differentiable(problem.spec)
        return replace(problem, fits_on=(problem.x,)) if self.fits_on_x else problem

    def vjp(self, wrt: str, grad: Any, result: Any, *inputs: Any) -> tuple[Any, ...]:
        """The gradient for each input in ``wrt``."""
        refuse_dask("A backward pass", "", grad=grad, distances=result)
        problem = self._problem(inputs)
        grad, result = _check_incoming(grad, result, self.request.shape(problem))
        wide, others = _widened(problem), {"grad": grad, "distances": result}
        engine, sides = select_engine(wide, **others), self._sides(wrt, inputs)
        found = engine.vjp(self.request, sides, grad, result if wide is problem else None)
        return _gathered(found, len(wrt), problem.dtype)

    def jvp(self, *arguments: Any) -> Any:
        """The tangent of the result, from a tangent for each input and then the inputs."""
        return self._along(JVP, None, arguments)[0]

    def hvp(self, wrt: str, grad: Any, *arguments: Any) -> tuple[Any, ...]:
        """The tangent of each gradient, with ``grad`` held still. The rest is as for ``jvp``."""
        return self._along(wrt, grad, arguments)

    def _along(self, wrt: str, grad: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not isinstance(self.request, Matrix | Condensed | Paired):
            raise RuntimeError("This reduction has a gradient, but no other derivative.")
        given, inputs = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
        problem = self._problem(inputs)
        x, y = (
            as_operand(placeholder(of.shape, FLOAT32) if each is None else each, "", batched=True)
            for each, of in ((given[0], problem.x), (given[-1], problem.y))
        )
        # These passes write to their results in place, so they run where those belong.
        wide = replace(_widened(problem), call=problem.call.with_options(device="auto"))
        engine = select_engine(wide)
        assert isinstance(engine, LocalEngine)
        if wrt == JVP:
            return _gathered([engine.jvp(self.request, (x, y))], 1, problem.dtype)
        grad, _ = _check_incoming(grad, None, self.request.shape(problem))
        found = engine.vjp(self.request, self._sides(wrt, inputs), grad, None, (x, y))
        return _gathered(found, len(wrt), problem.dtype)

    def _sides(self, wrt: str, inputs: tuple[Any, ...]) -> str:
        """A lone input gives both the rows and the columns, unless each pair stands only once."""
        return "xy" if len(inputs) == 1 and not isinstance(self.request, Condensed) else wrt


def _widened(problem: Problem) -> Problem:
    """The problem in the dtype that its derivatives must be worked out in."""
    is_too_steep = problem.spec.is_too_steep(problem.dtype, problem.call.params)
    return replace(problem, dtype=FLOAT64) if is_too_steep else problem


def _gathered(arrays: list[Any], count: int, dtype: np.dtype) -> tuple[Any, ...]:
    """Add up the two roles of a lone input, and undo any widening."""
    if len(arrays) > count:
        add_into(arrays[0], arrays.pop())
    return tuple(each if each.dtype == dtype else rounded_to(dtype, each) for each in arrays)
