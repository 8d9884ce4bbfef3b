"""The adapter for autograd: an operation and its backward pass as one node of PyTorch's graph."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol

import torch

from skdist._ops.operation import Operation
from skdist._ops.tensors import as_guest, check_partners, is_tensor, on_arrays, to_arrays
from skdist._utils.memory import snapshot


class Differentiable(Protocol):
    """Both methods get plain tensors, whatever transform is under way, and give new ones."""

    def forward(self, *inputs: Any) -> Any: ...

    def backward(self, wrt: str, grad: Any, distances: Any, *inputs: Any) -> tuple[Any, ...]:
        """The gradients for ``wrt``: "x" is the first input, and "y" the second."""


@dataclass(frozen=True)
class OnTensors:
    """An operation on arrays, as a ``Differentiable``."""

    operation: Operation

    def forward(self, *inputs: Any) -> Any:
        return on_arrays(self.operation.forward, **dict(zip(self.operation.call.names, inputs)))

    def backward(self, wrt: str, grad: Any, distances: Any, *inputs: Any) -> tuple[Any, ...]:
        named = dict(zip(self.operation.call.names, inputs))
        return on_arrays(partial(self.operation.vjp, wrt), grad=grad, distances=distances, **named)


def _one_at_a_time(function: Any, size: int, axes: tuple[Any, ...], arguments: Any) -> list[Any]:
    """A mapped axis is not simply a batch axis: some functions have none, or learn across it."""
    return [
        function.apply(
            *(
                argument.select(axis, index) if isinstance(axis, int) else argument
                for argument, axis in zip(arguments, axes)
            )
        )
        for index in range(size)
    ]


class Distances(torch.autograd.Function):
    """``apply(operation, x, y)``, where ``y`` is None if there is one input."""

    @staticmethod
    def forward(operation: Differentiable, x: Any, y: Any) -> Any:
        return operation.forward(x) if y is None else operation.forward(x, y)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operation, *operands = inputs
        ctx.arrays = [None if torch.is_tensor(each) else each for each in operands]
        ctx.save_for_backward(
            output, *(each if torch.is_tensor(each) else None for each in operands)
        )

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        distances, *tensors = ctx.saved_tensors
        x, y = (array if tensor is None else tensor for tensor, array in zip(tensors, ctx.arrays))
        _, needs_x, needs_y = ctx.needs_input_grad
        wrt = "x" * needs_x + "y" * needs_y
        found = Gradients.apply(ctx.operation, wrt, grad, distances, x, y)
        return None, found[0] if needs_x else None, found[-1] if needs_y else None

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, int]:
        return torch.stack(_one_at_a_time(Distances, info.batch_size, axes, arguments)), 0


class Gradients(torch.autograd.Function):
    """The backward pass as a node too, so that a second derivative fails and is not just 0."""

    @staticmethod
    def forward(
        operation: Differentiable, wrt: str, grad: Any, distances: Any, x: Any, y: Any
    ) -> tuple[Any, ...]:
        return operation.backward(wrt, grad, distances, *((x,) if y is None else (x, y)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """The backward pass only raises, so it needs nothing."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise RuntimeError(
            "skdist has no second derivative of distances. Write the metric with PyTorch's own "
            "operations where you need one."
        )

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, int]:
        found = _one_at_a_time(Gradients, info.batch_size, axes, arguments)
        return tuple(map(torch.stack, zip(*found))), 0


# PyTorch would work these out again in every call, for a tenth of a small one's time.
for _node in (Distances, Gradients):
    _node.forward.__signature__ = inspect.signature(_node.forward)  # type: ignore[union-attr]


def forward(operation: Operation, inputs: tuple[Any, ...], out: Any) -> Any:
    """Run an operation where an input or ``out`` is a tensor."""
    check_partners(*inputs, out)
    tensors = filter(is_tensor, (*inputs, out))
    is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if out is None:
        if is_tracked:  # PyTorch notices only changes to the tensors that it saves.
            operation = Operation(operation.call.with_own_params(), operation.request, True)
            inputs = tuple(each if is_tensor(each) else snapshot(each) for each in inputs)
        return Distances.apply(OnTensors(operation), *(*inputs, None)[:2])
    if is_tracked:
        raise ValueError("out cannot be used where a gradient is required. Leave it out.")
    if is_tensor(out) and out.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"out must have dtype float32 or float64, got {out.dtype}.")
    with as_guest(*inputs, out):
        array, *arrays = to_arrays({"out": out, **dict(zip(operation.call.names, inputs))})
        operation.forward(*arrays, out=array)
    if is_tensor(out):
        torch.autograd.graph.increment_version(out)
    return out
