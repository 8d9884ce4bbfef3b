"""The adapter for autograd: an operation and its derivatives as nodes of PyTorch's graph.

``Distances`` has a ``Vjp`` and a ``Jvp``. Both are linear in the vectors that they take, so their
own derivatives are these two again, and an ``Hvp``. Every node takes the operation first, and the
inputs ``x`` and ``y`` last; ``y`` is None if there is one input.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
from torch.autograd import Function

from skdist._core.requests import Paired
from skdist._ops.operation import Operation
from skdist._ops.pytorch.nodes import Node, detached, save, saved
from skdist._ops.pytorch.tensors import (
    as_guest,
    check_partners,
    is_tensor,
    on_plain_tensors,
    to_arrays,
    untraced,
)
from skdist._ops.pytorch.threads import run_on_team
from skdist._utils.memory import snapshot
from skdist._utils.threads import borrowed_team


class Differentiable(Protocol):
    """The methods of ``Operation``. They get plain tensors, whatever transform is under way."""

    def forward(self, x: Any, y: Any) -> Any: ...

    def vjp(self, wrt: str, grad: Any, distances: Any, x: Any, y: Any) -> tuple[Any, ...]: ...

    def jvp(self, x_tangent: Any, y_tangent: Any, x: Any, y: Any) -> Any: ...

    def hvp(self, wrt: str, grad: Any, x_tangent: Any, y_tangent: Any, x: Any, y: Any) -> Any: ...

    def paired(self, fits_on_x: bool) -> Differentiable:
        """The same metric between row i and row i."""


@dataclass(eq=False)
class OnTensors:
    """An operation on arrays, as a ``Differentiable``."""

    operation: Operation = field(repr=False)  # The tracer compares the text of two traces.
    is_in_graph: bool = False

    def _run(self, method: Callable[..., Any], x: Any, y: Any, **before: Any) -> Any:
        inputs = zip(self.operation.call.names, (x,) if y is None else (x, y))
        # A compiled function may call backward, and the compiler then sees these frames too.
        return untraced(self._as_guest, method, {**before, **dict(inputs)})

    def _as_guest(self, method: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        is_training = self.operation.is_tracked or self.is_in_graph
        token = borrowed_team.set(run_on_team if is_training else None)
        try:
            return on_plain_tensors(method, arguments)
        finally:
            borrowed_team.reset(token)

    def forward(self, x: Any, y: Any) -> Any:
        return self._run(self.operation.fast_forward, x, y)

    def vjp(self, wrt: str, grad: Any, distances: Any, x: Any, y: Any) -> tuple[Any, ...]:
        method = self.operation.fast_vjp if self.operation.is_tracked else self.operation.vjp
        return self._run(partial(method, wrt), x, y, grad=grad, distances=distances)

    def jvp(self, x_tangent: Any, y_tangent: Any, x: Any, y: Any) -> Any:
        return self._run(self.operation.jvp, x, y, **_named(x_tangent, y_tangent, y))

    def hvp(self, wrt: str, grad: Any, x_tangent: Any, y_tangent: Any, x: Any, y: Any) -> Any:
        tangents = _named(x_tangent, y_tangent, y)
        return self._run(partial(self.operation.hvp, wrt), x, y, grad=grad, **tangents)

    def for_other_inputs(self) -> OnTensors:
        return OnTensors(replace(self.operation))

    def paired(self, fits_on_x: bool) -> OnTensors:
        return OnTensors(Operation(self.operation.call, Paired(), True, fits_on_x))


def _named(x_tangent: Any, y_tangent: Any, y: Any) -> dict[str, Any]:
    return {"x_tangent": x_tangent} | ({} if y is None else {"y_tangent": y_tangent})


def _by_side(sides: str, values: Any) -> tuple[Any, Any]:
    """Spread values for some sides over both, with None for a side that has none."""
    return values[0] if "x" in sides else None, values[-1] if "y" in sides else None


def _for_needed(needs: Any, node: type[Node], operation: Any, *arguments: Any) -> tuple[Any, Any]:
    """Call a node that takes ``wrt``, for those of the two sides that autograd needs."""
    wrt = "x" * needs[0] + "y" * needs[1]
    return _by_side(wrt, wrt and node.call(operation, wrt, *arguments))


class Distances(Node):
    @staticmethod
    def forward(operation: Differentiable, x: Any, y: Any) -> Any:
        return operation.forward(x, y)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save(ctx, *inputs, output)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        operation, x, y, distances = saved(ctx)
        needs = ctx.needs_input_grad[1:]
        return None, *_for_needed(needs, Vjp, operation, grad, detached(distances), x, y)

    @staticmethod
    def jvp(ctx: Any, _: None, x_tangent: Any, y_tangent: Any) -> Any:
        operation, x, y, _ = saved(ctx)
        return Jvp.call(operation, x_tangent, y_tangent, x, y)


class Vjp(Node):
    """The distances only spare it some work, so they come detached."""

    @staticmethod
    def forward(
        operation: Differentiable, wrt: str, grad: Any, distances: Any, x: Any, y: Any
    ) -> tuple[Any, ...]:
        return operation.vjp(wrt, grad, distances, x, y)

    @staticmethod
    def backward(ctx: Any, *vectors: Any) -> tuple[Any, ...]:
        operation, wrt, grad, _, x, y = saved(ctx)
        tangents, needs = _by_side(wrt, vectors), ctx.needs_input_grad
        for_grad = Jvp.call(operation, *tangents, x, y) if needs[2] else None
        for_rows = _for_needed(
            needs[4:], Hvp, operation, _last(grad), *tangents, _last(x), _last(y)
        )
        return None, None, for_grad, None, *for_rows

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        operation, wrt, grad, distances, x, y = saved(ctx)
        found = Hvp.call(operation, wrt, _last(grad), *tangents[4:], _last(x), _last(y))
        if tangents[2] is None:
            return found
        return tuple(map(torch.add, found, Vjp.call(operation, wrt, tangents[2], distances, x, y)))


class Jvp(Node):
    @staticmethod
    def forward(operation: Differentiable, x_tangent: Any, y_tangent: Any, x: Any, y: Any) -> Any:
        return operation.jvp(x_tangent, y_tangent, x, y)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        operation, *tangents, x, y = saved(ctx)
        needs = ctx.needs_input_grad
        for_tangents = _for_needed(needs[1:3], Vjp, operation, grad, None, x, y)
        for_rows = _for_needed(
            needs[3:], Hvp, operation, _last(grad), *tangents, _last(x), _last(y)
        )
        return None, *for_tangents, *for_rows

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(
            "skdist cannot apply forward mode twice. Take one of the two derivatives in reverse "
            "mode, as torch.func.hessian does."
        )


class Hvp(Node):
    """It is differentiable in the tangents. Its other tensors must come through ``_last``."""

    @staticmethod
    def forward(
        operation: Differentiable,
        wrt: str,
        grad: Any,
        x_tangent: Any,
        y_tangent: Any,
        x: Any,
        y: Any,
    ) -> tuple[Any, ...]:
        return operation.hvp(wrt, grad, x_tangent, y_tangent, x, y)

    @staticmethod
    def backward(ctx: Any, *vectors: Any) -> tuple[Any, ...]:
        operation, wrt, grad, _, _, x, y = saved(ctx)
        needs, tangents = ctx.needs_input_grad[3:5], _by_side(wrt, vectors)
        return (
            None,
            None,
            None,
            *_for_needed(needs, Hvp, operation, grad, *tangents, x, y),
            None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_third()


def _refuse_third() -> NoReturn:
    raise RuntimeError(
        "skdist has no third derivative of distances. Write the metric with PyTorch's own "
        "operations where you need one."
    )


class _Last(Function):
    """The identity, with no derivative. Autograd reaches it only if a third one is asked for."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Any) -> Any:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """The derivatives only raise, so they need nothing."""

    @staticmethod
    def backward(ctx: Any, grad: Any) -> NoReturn:
        _refuse_third()

    jvp = backward


def _last(value: Any) -> Any:
    return _Last.apply(value) if is_tensor(value) else value


class _Listed:
    """Each row and its k neighbours as paired rows, of shape (k, ..., n, features)."""

    def __init__(self, ctx: Any) -> None:
        operation, self._x, y, distances, indices = saved(ctx)
        self._y = self._x if y is None else y
        self.operation = untraced(operation.paired, y is None)
        self.distances = distances.movedim(-1, 0)
        *batch, m, width = self._y.shape
        starts = torch.arange(0, self._y.numel() // width, m, device=indices.device)
        self._places = (indices.movedim(-1, 0) + starts.reshape(*batch, 1)).reshape(-1)
        self._shape = (*self.distances.shape, width)
        self.rows = self.spread(self._x, self._y)

    def spread(self, x: Any, y: Any) -> tuple[Any, Any]:
        listed = y.reshape(-1, self._shape[-1]).index_select(0, self._places)
        return x.expand(self._shape), listed.view(self._shape)

    def sum_for_x(self, gradient: Any) -> Any:
        return gradient.sum_to_size(self._x.shape)

    def sum_for_y(self, gradient: Any) -> Any:
        rows = gradient.reshape(-1, self._shape[-1])
        zeros = rows.new_zeros(self._y.shape).flatten(end_dim=-2)
        if rows.is_cuda:  # There, scatter_add uses atomics, whose order changes from run to run.
            return zeros.index_put((self._places,), rows, accumulate=True).view(self._y.shape)
        return zeros.scatter_add(0, self._places[:, None].expand_as(rows), rows).view(self._y.shape)


class Neighbors(Node):
    """The indices are constants, so the derivatives are those of paired distances."""

    @staticmethod
    def forward(operation: Differentiable, x: Any, y: Any) -> Any:
        return operation.forward(x, y)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.has_y = inputs[-1] is not None
        save(ctx, *inputs, *output)

    @staticmethod
    def backward(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
        listed, needs = _Listed(ctx), ctx.needs_input_grad[1:] if ctx.has_y else (True, True)
        pairs = grad.movedim(-1, 0), detached(listed.distances)
        x, y = _for_needed(needs, Vjp, listed.operation, *pairs, *listed.rows)
        x = x if x is None else listed.sum_for_x(x)
        y = y if y is None else listed.sum_for_y(y)
        return (None, x, y) if ctx.has_y else (None, torch.add(x, y), None)

    @staticmethod
    def jvp(ctx: Any, _: None, x_tangent: Any, y_tangent: Any) -> tuple[Any, None]:
        listed = _Listed(ctx)
        tangents = listed.spread(x_tangent, y_tangent if ctx.has_y else x_tangent)
        return Jvp.call(listed.operation, *tangents, *listed.rows).movedim(0, -1), None


def forward(
    operation: Operation, inputs: tuple[Any, ...], out: Any = None, node: type[Node] = Distances
) -> Any:
    """Run an operation where an input or ``out`` is a tensor."""
    tensors = check_partners(*inputs, out)
    is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if out is None:
        if is_tracked:  # PyTorch notices only changes to the tensors that it saves.
            call = operation.call.with_own_params() if operation.call.params else operation.call
            operation = Operation(call, operation.request, is_tracked=True)
        if is_tracked and len(tensors) < len(inputs):
            inputs = tuple(each if is_tensor(each) else snapshot(each) for each in inputs)
        return node.call(OnTensors(operation), *(*inputs, None)[:2])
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


def gradients(operation: Operation, grad: Any, distances: Any, inputs: tuple[Any, ...]) -> Any:
    """Run a backward pass where an argument is a tensor."""
    wrt, rows = "xy"[: len(inputs)], (*inputs, None)[:2]
    return Vjp.call(OnTensors(operation), wrt, grad, detached(distances), *rows)
