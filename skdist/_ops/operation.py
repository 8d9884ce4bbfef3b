"""A call of a public function with its backward pass, for arrays and for tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skdist._backends.dispatch import select_engine
from skdist._core.problem import Problem
from skdist._core.validation import pose_scipy
from skdist._inputs.convert import as_numbers
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import device_context
from skdist._inputs.mixed import FrameOperand
from skdist._inputs.operand import DenseOperand, Operand
from skdist._inputs.sparse import SparseOperand
from skdist._inputs.tensors import check_partners, is_tensor, to_array, to_tensor
from skdist._metrics.parameters import own_copy, snapshot
from skdist._metrics.spec import Params
from skdist._utils.chunking import UNBATCHED
from skdist._utils.options import FLOAT32, FLOAT64, Options


def _check_differentiable(problem: Problem, advice: str = "") -> None:
    if not problem.spec.differentiable:
        raise ValueError(
            f"The metric {problem.spec.name!r} has no gradient; nor has any metric of counts or "
            f"sets, gower, or a function of two rows. A skdist.Metric has one.{advice}"
        )


def _fitted(grad: Any, distances: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    grad = as_numbers(grad, "grad")
    try:
        grad = np.broadcast_to(grad, shape)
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


def matrix_gradients(problem: Problem, grad: Any, distances: Any, wrt: str) -> list[Any]:
    shape = (*problem.batch, problem.n_rows, problem.n_columns)
    grad, distances = _fitted(grad, distances, shape)
    return select_engine(problem, grad=grad, distances=distances).matrix_backward(
        grad, distances, wrt
    )


def self_gradients(problem: Problem, grad: Any, distances: Any, wrt: str) -> list[Any]:
    """For a matrix whose one input gives both the rows and the columns."""
    by_rows, by_columns = matrix_gradients(problem, grad, distances, "xy")
    with device_context(by_rows):
        by_rows += by_columns
    return [by_rows]


def _condensed_gradients(problem: Problem, grad: Any, distances: Any, wrt: str) -> list[Any]:
    shape = (*problem.batch, problem.n_rows * (problem.n_rows - 1) // 2)
    grad, distances = _fitted(grad, distances, shape)
    return [
        select_engine(problem, grad=grad, distances=distances).condensed_backward(grad, distances)
    ]


def paired_gradients(problem: Problem, grad: Any, distances: Any, wrt: str) -> list[Any]:
    """Each pair becomes a batch item with one row on each side, under the same metric."""

    def as_items(operand: Operand) -> Operand:
        if isinstance(operand, SparseOperand | FrameOperand):  # No larger than its tensor partner.
            return DenseOperand(
                operand.read(UNBATCHED, slice(0, operand.n_rows))[0][:, None], operand.name
            )
        return type(operand)(operand.data[:, None], operand.name)

    spec = replace(problem.spec, fitter=None, build=lambda *_, **__: problem.metric)
    x, y = as_items(problem.x), as_items(problem.y)
    batched = replace(problem, spec=spec, x=x, y=y, batch=x.batch)
    given = None if distances is None else distances[:, None, None]
    found = matrix_gradients(batched, grad[:, None, None], given, wrt)
    return [gradient[:, 0] for gradient in found]


@dataclass(frozen=True)
class Operation:
    """A function bound to all but its inputs, which PyTorch hands over only inside its own node.

    Attributes
    ----------
    pose : ``pose(*inputs, out=...)`` gives the problem.
    gradients : ``gradients(problem, grad, distances, wrt)`` gives an array for each side.
    solve : ``solve(problem, out)`` gives the distances.
    """

    pose: Callable[..., Problem]
    gradients: Callable[[Problem, Any, Any, str], list[Any]]
    solve: Callable[[Problem, Any], Any]

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        if not any(map(is_tensor, (*inputs, out))):
            return self.solve(self.pose(*inputs, out=out), out)
        from skdist._ops.torch_autograd import untraced

        return untraced(self._on_tensors, inputs, out)

    def _on_tensors(self, inputs: tuple[Any, ...], out: Any) -> Any:
        import torch

        from skdist._ops.torch_autograd import Distances

        check_partners(*inputs, out)
        tensors = [each for each in (*inputs, out) if is_tensor(each)]
        is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if out is None:
            operation = replace(self, pose=self._pose_tracked) if is_tracked else self
            if is_tracked:
                inputs = tuple(each if is_tensor(each) else snapshot(each) for each in inputs)
            return Distances.apply(operation, *(*inputs, None)[:2])
        if is_tracked:
            raise ValueError("out cannot be used where a gradient is required. Leave it out.")
        if is_tensor(out) and out.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"out must have dtype float32 or float64, got {out.dtype}.")
        array = to_array(out, "out") if is_tensor(out) else out
        self.solve(self.pose(*inputs, out=array), array)
        if is_tensor(out):
            to_tensor(array)  # On a GPU, this makes PyTorch's stream wait for the values.
            torch.autograd.graph.increment_version(out)
        return out

    def _pose_tracked(self, *inputs: Any, out: Any) -> Problem:
        problem = self.pose(*inputs, out=out)
        _check_differentiable(problem, " To go without, detach the tensors.")
        return problem

    def forward(self, *inputs: Any) -> Any:
        return to_tensor(self.solve(self.pose(*inputs, out=None), None))

    def backward(self, wrt: str, grad: Any, distances: Any, *inputs: Any) -> tuple[Any, ...]:
        return tuple(map(to_tensor, self._gradients(wrt, grad, distances, inputs)))

    def _gradients(self, wrt: str, grad: Any, distances: Any, inputs: Any) -> list[Any]:
        problem = self.pose(*inputs, out=None)
        _check_differentiable(problem)
        if not problem.spec.is_too_steep(problem.dtype, problem.params):
            return self.gradients(problem, grad, distances, wrt)
        found = self.gradients(replace(problem, dtype=FLOAT64), grad, None, wrt)
        return [gradient.astype(FLOAT32) for gradient in found]

    def vjp(self, grad: Any, distances: Any, *inputs: Any) -> tuple[Any, ...]:
        """The gradient with respect to each input."""
        refuse_dask("A backward pass", "", grad=grad, distances=distances)
        wrt = "xy"[: len(inputs)]
        if not any(map(is_tensor, (grad, distances, *inputs))):
            return tuple(self._gradients(wrt, grad, distances, inputs))
        from skdist._ops.torch_autograd import Gradients, untraced

        check_partners(grad, distances, *inputs)
        return untraced(Gradients.apply, self, wrt, grad, distances, *(*inputs, None)[:2])


def cdist_call(metric: Any, params: Params, options: Options) -> Operation:
    params = own_copy(params)
    return Operation(
        lambda XA, XB, out: pose_scipy({"XA": XA, "XB": XB}, metric, params, options, out),
        matrix_gradients,
        lambda problem, out: select_engine(problem).matrix(out, slice(0, problem.n_rows)),
    )


def pdist_call(metric: Any, params: Params, options: Options) -> Operation:
    params = own_copy(params)
    return Operation(
        lambda X, out: pose_scipy({"X": X}, metric, params, options, out),
        _condensed_gradients,
        lambda problem, out: select_engine(problem).condensed(out),
    )
