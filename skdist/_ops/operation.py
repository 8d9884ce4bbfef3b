"""An operation is a call with its kind of result. It has a forward pass and derivative passes.

All of them work on plain arrays. The package ``pytorch`` makes autograd nodes of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, cast

import numpy as np

from skdist._backends.common.elementwise import add_into, rounded_to
from skdist._backends.common.engine import LocalEngine
from skdist._backends.cpu import fast_path
from skdist._backends.dispatch import select_engine
from skdist._backends.stored import write_in_strips
from skdist._core.binding import Binding
from skdist._core.problem import Call, Problem
from skdist._core.references import PreparedReferences
from skdist._core.requests import Condensed, Engine, Matrix, Paired, Request, Result
from skdist._core.results import warn_of_nan
from skdist._core.validation import as_operand_for, make_problem
from skdist._inputs.convert import as_alike, as_numbers, as_operand
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.operand import Operand, placeholder
from skdist._inputs.types import Array, ArrayInput, StoredArray
from skdist._metrics import find_spec
from skdist._metrics.spec import MetricSpec
from skdist._utils.memory import is_stored
from skdist._utils.options import FLOAT32, FLOAT64

INPUT_LETTERS = "xyv"
"""The letters by which ``wrt`` names the inputs: the two operands, and a reduction's vector."""

_DETACH_ADVICE = " To go without, detach the tensors."


def solve(
    problem: Problem, request: Request, out: ArrayInput | None = None, engine: Engine | None = None
) -> Result:
    """Compute a request for a validated problem, and warn of NaN where scikit-learn would.

    The result goes into ``out`` if that is given. By default the engine is ``select_engine``'s.
    """
    request.check(problem)
    request = request.for_problem(problem)
    if out is not None and is_stored(out) and not problem.is_dask:
        return write_in_strips(solve, problem, request, cast(StoredArray, out))
    if engine is None:
        engine = select_engine(problem)
    result = engine.run(request, out)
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
            f"The metric {spec.name!r} has no gradient. The metrics of counts and sets, gower and "
            f"functions of two rows have none, but a skdist.Metric has one.{advice}"
        )


class _Validated(NamedTuple):
    """What a forward pass has learned of its inputs, so that later passes need not read them.

    It holds no input, because autograd decides how long those live.

    Attributes
    ----------
    call : Call
        The call, with any parameters that were estimated for the whole batch.
    spec, batch, dtype
        The same as in ``Problem``.
    fits_on : str
        The letters of the operands from which each batch item estimates its own parameters.
    binding : Binding or None
        The binding, if all items share one and the general path has made it.
    """

    call: Call
    spec: MetricSpec
    batch: tuple[int, ...]
    dtype: np.dtype
    fits_on: str = ""
    binding: Binding | None = None

    @classmethod
    def of(cls, problem: Problem) -> _Validated:
        validated = cls(
            call=problem.call, spec=problem.spec, batch=problem.batch, dtype=problem.dtype
        )
        if problem.fits_by_item:
            letters = ["x" if operand is problem.x else "y" for operand in problem.fits_on]
            return validated._replace(fits_on="".join(letters))
        fitted_call = replace(problem.call, params=problem.fitted_params)
        return validated._replace(call=fitted_call, binding=problem.binding)

    def problem_for(self, inputs: Sequence[ArrayInput]) -> Problem:
        """Make the problem again for the same operands, without a look at any value."""
        operands = [
            as_operand_for(self.spec, value, name, self.call.batched)
            for value, name in zip(inputs, self.call.names)
        ]
        if self.spec.takes_any_rows:
            operands = as_alike(operands)
        by_letter = {"x": operands[0], "y": operands[-1]}
        problem = Problem(
            call=self.call,
            spec=self.spec,
            x=by_letter["x"],
            y=by_letter["y"],
            batch=self.batch,
            dtype=self.dtype,
            fits_on=tuple(by_letter[letter] for letter in self.fits_on),
            may_hold_nan=True,
        )
        if self.binding is not None:
            problem.binding = self.binding
        return problem


@dataclass(eq=False)
class Operation:
    """A call and a request, with the passes that compute and differentiate their result.

    The inputs of a pass are one operand or two. ``Reduce`` adds a vector as the third. A string
    ``wrt`` names the inputs to differentiate by, in the order of ``INPUT_LETTERS``.

    Attributes
    ----------
    call : Call
        The metric, its parameters and the options.
    request : Request
        The kind of result.
    is_tracked : bool
        Whether derivative passes will follow the forward pass, for the same inputs. They then do
        not validate those again.
    tracks_operands : bool
        Whether those derivatives include one by an operand, for which the metric needs a gradient.
    fits_on_x : bool
        Whether the derivative passes estimate missing parameters from the first operand alone.
    """

    call: Call
    request: Request
    is_tracked: bool = False
    tracks_operands: bool = True
    fits_on_x: bool = False
    _validated: _Validated | None = field(default=None, init=False)

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names that the public function gives its inputs."""
        return self.call.names

    @property
    def n_result_axes(self) -> int:
        """The number of axes that the result has after its batch axes."""
        return 1 if isinstance(self.request, Condensed | Paired) else 2

    @property
    def has_independent_items(self) -> bool:
        """Whether the call takes batch axes, and no item's result depends on another item."""
        return self.call.batched and find_spec(self.call.metric).fitter is None

    def tracked(self, tracks_operands: bool) -> Self:
        """Return a copy for a forward pass that derivatives will follow.

        The copy has its own parameters, as the caller may change them between the passes.
        """
        call = self.call.with_own_params() if self.call.params else self.call
        return type(self)(call, self.request, is_tracked=True, tracks_operands=tracks_operands)

    def forward(
        self, *inputs: ArrayInput | PreparedReferences | None, out: ArrayInput | None = None
    ) -> Result:
        """Validate the inputs and compute the result, into ``out`` if that is given."""
        problem = self._validate(inputs, out)
        result = solve(problem, self.request, out)
        self._remember(problem, self.request)
        return result

    def fast_forward(self, *inputs: ArrayInput) -> Result:
        """Do as ``forward`` does, but try the fast path first."""
        call = self.call
        if not self._may_take_fast_path():
            return self.forward(*inputs)
        spec = find_spec(call.metric)
        if self.is_tracked and not spec.differentiable:
            return self.forward(*inputs)  # It raises the error.
        result = fast_path.run(
            self.request, inputs, call.metric, call.params, call.options, call.sklearn
        )
        if result is None:
            return self.forward(*inputs)
        # A search gives a tuple. Its derivatives belong to another operation, on paired rows.
        if self.is_tracked and not isinstance(result, tuple):
            # The fast path neither broadcasts nor estimates parameters.
            batch = result.shape[: -self.n_result_axes]
            self._validated = _Validated(call=call, spec=spec, batch=batch, dtype=result.dtype)
        return result

    def vjp(
        self, wrt: str, grad: ArrayInput, result: Result | None, *inputs: ArrayInput | None
    ) -> tuple[Array, ...]:
        """Compute the gradient for each input in ``wrt``, from the gradient of the result.

        ``result`` is that of the forward pass. If it is None, what is needed is computed again.
        """
        refuse_dask("A backward pass", "", grad=grad, distances=result)
        problem = self._differentiable_problem(inputs)
        shape = self.request.shape(problem)
        grad = _checked_grad(grad, shape)
        if result is not None:
            result = _checked_result(result, shape)
        wide_problem = widened_if_steep(problem)
        engine = select_engine(wide_problem, grad=grad, distances=result)
        if wide_problem is not problem:
            result = None  # It is too coarse for the wider dtype.
        gradients = engine.vjp(self.request, self._sides(wrt, len(inputs)), grad, result)
        return operand_gradients(gradients, len(wrt), problem.dtype)

    def fast_vjp(
        self, wrt: str, grad: ArrayInput, result: Result | None, *inputs: ArrayInput
    ) -> tuple[Array, ...]:
        """Do as ``vjp`` does, but try the fast path first. A forward pass has seen the inputs."""
        if self._may_take_fast_path():
            call = self.call
            request = fast_path.Vjp(self.request, wrt, grad, result)
            gradients = fast_path.run(
                request, inputs, call.metric, call.params, call.options, call.sklearn
            )
            if gradients is not None:
                return gradients
        return self.vjp(wrt, grad, result, *inputs)

    def jvp(self, tangents: Sequence[Array | None], inputs: Sequence[ArrayInput]) -> Array:
        """Compute the tangent of the result. Each input has a tangent, where None means zeros."""
        problem = self._differentiable_problem(inputs)
        engine = self._engine_for_tangents(problem)
        tangent = engine.jvp(self.request, _tangent_operands(problem, tangents))
        return in_dtype(tangent, problem.dtype)

    def hvp(
        self,
        wrt: str,
        grad: ArrayInput,
        tangents: Sequence[Array | None],
        inputs: Sequence[ArrayInput],
    ) -> tuple[Array, ...]:
        """Compute the tangent of each gradient that ``vjp`` gives, with ``grad`` held constant."""
        problem = self._differentiable_problem(inputs)
        engine = self._engine_for_tangents(problem)
        grad = _checked_grad(grad, self.request.shape(problem))
        sides = self._sides(wrt, len(inputs))
        products = engine.vjp(self.request, sides, grad, None, _tangent_operands(problem, tangents))
        return operand_gradients(products, len(wrt), problem.dtype)

    def _may_take_fast_path(self) -> bool:
        """The fast path checks for NaN and infinity under scikit-learn's conventions alone."""
        return self.call.ensure_all_finite is self.call.sklearn

    def _validate(self, inputs: Sequence[object], out: ArrayInput | None = None) -> Problem:
        """Make the problem of a forward pass."""
        problem = make_problem(self.call, *inputs, out=out)
        if self.is_tracked and self.tracks_operands:
            check_differentiable(problem.spec, _DETACH_ADVICE)
        return problem

    def _remember(self, problem: Problem, request: Request) -> None:
        """Keep what a forward pass has validated, if derivative passes will follow."""
        # For an empty result no parameter was estimated, and perhaps none can be.
        if self.is_tracked and 0 not in request.shape(problem):
            self._validated = _Validated.of(problem)

    def _problem_again(self, inputs: Sequence[ArrayInput | None]) -> Problem:
        """Make the problem of a derivative pass, with no more validation than it needs."""
        if self._validated is not None:
            return self._validated.problem_for(inputs)  # type: ignore[arg-type]
        call = self.call
        if self.is_tracked:
            # A graph keeps no operation between its passes, but its forward pass has checked this.
            call = replace(call, ensure_all_finite=False)
        problem = make_problem(call, *inputs)
        if self.fits_on_x:
            return replace(problem, fits_on=(problem.x,))
        return problem

    def _differentiable_problem(self, inputs: Sequence[ArrayInput | None]) -> Problem:
        problem = self._problem_again(inputs)
        check_differentiable(problem.spec)
        return problem

    def _engine_for_tangents(self, problem: Problem) -> LocalEngine:
        """Select the engine for ``jvp`` and ``hvp``."""
        if not isinstance(self.request, Matrix | Condensed | Paired):
            raise RuntimeError("This reduction has a gradient, but no other derivative.")
        # These passes write to their results in place, so they run where those belong.
        call = problem.call.with_options(device="auto")
        engine = select_engine(replace(widened_if_steep(problem), call=call))
        assert isinstance(engine, LocalEngine)
        return engine

    def _sides(self, wrt: str, n_operands: int) -> str:
        """Return the letters of the gradients that an engine must compute for those in ``wrt``.

        A lone operand gives both the rows and the columns of the matrix, and so has a gradient as
        each. The condensed form is the exception, since the engines add those two up themselves.
        """
        if n_operands == 1 and not isinstance(self.request, Condensed):
            return wrt.replace("x", "xy")
        return wrt


def _checked_grad(grad: ArrayInput, shape: tuple[int, ...]) -> Array:
    """Return the gradient of the result as an array of the result's shape."""
    array = as_numbers(grad, "grad")
    if array.shape == shape:
        return array
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"grad has shape {array.shape}, which does not broadcast to that of the distances, "
            f"{shape}."
        ) from None


def _checked_result(distances: ArrayInput, shape: tuple[int, ...]) -> Array:
    array = as_numbers(distances, "distances")
    if array.shape != shape:
        raise ValueError(
            f"distances must be the result of the forward pass, of shape {shape}, "
            f"got shape {array.shape}."
        )
    return array


def _tangent_operands(
    problem: Problem, tangents: Sequence[Array | None]
) -> tuple[Operand, Operand]:
    """Return the tangents of the rows and of the columns. A lone operand's serves as both."""

    def as_tangent_of(operand: Operand, tangent: Array | None) -> Operand:
        if tangent is None:
            tangent = placeholder(operand.shape, FLOAT32)  # Zeros that take no memory.
        return as_operand(tangent, "", batched=True)

    return as_tangent_of(problem.x, tangents[0]), as_tangent_of(problem.y, tangents[-1])


def widened_if_steep(problem: Problem) -> Problem:
    """Return the problem in float64 if its own dtype is too coarse for the metric's derivatives."""
    if problem.spec.is_too_steep(problem.dtype, problem.call.params):
        return replace(problem, dtype=FLOAT64)
    return problem


def in_dtype(array: Array, dtype: np.dtype) -> Array:
    return array if array.dtype == dtype else rounded_to(dtype, array)


def operand_gradients(by_side: list[Array], n_wanted: int, dtype: np.dtype) -> tuple[Array, ...]:
    """Turn an engine's gradients for the sides of the matrix into those of the operands.

    The two gradients of a lone operand are added up, and any widening is undone.
    """
    if len(by_side) > n_wanted:
        as_rows, as_columns = by_side
        add_into(as_rows, as_columns)
        by_side = [as_rows]
    return tuple(in_dtype(gradient, dtype) for gradient in by_side)
