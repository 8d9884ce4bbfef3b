"""``pairwise_reduce`` as nodes of PyTorch's graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from skdist._core.results import map_arrays
from skdist._metrics import find_spec
from skdist._ops.pytorch.dense_reduce import reduced
from skdist._ops.pytorch.nodes import Node, detached, save, saved
from skdist._ops.pytorch.tensors import check_partners, is_tensor, on_plain_tensors, untraced
from skdist._ops.reduce import Reduce
from skdist._utils.memory import snapshot


@dataclass(frozen=True, eq=False)
class _OnTensors:
    reduce: Reduce = field(repr=False)  # The tracer compares the text of two traces.

    def run(self, method: Any, x: Any, y: Any, vector: Any, **before: Any) -> tuple[Any, ...]:
        inputs = {**before, "X": x, "Y": y, self.reduce.vector_name: vector}
        found = untraced(on_plain_tensors, method, inputs)
        # Only the rows decide where a call runs, so a tensor of weights may be elsewhere.
        [device] = {each.device for each in inputs.values() if is_tensor(each)}
        return tuple(each.to(device) for each in (found if isinstance(found, tuple) else [found]))


def _dense(
    operation: _OnTensors, result: Any, inputs: list[Any]
) -> tuple[Callable[..., Any], list[Any], list[bool]]:
    """The reduction as a function of the inputs that can move, those, and a flag for each input."""
    reduce = operation.reduce
    has_gradient = [find_spec(reduce.call.metric).differentiable] * 2 + [True]
    moves = [can and is_tensor(x) and x.is_floating_point() for x, can in zip(inputs, has_gradient)]

    def function(*moving: Any) -> Any:
        given = iter(moving)
        arguments = (next(given) if each else fixed for each, fixed in zip(moves, inputs))
        return reduced(reduce, result.detach(), *arguments)

    return function, list(itertools.compress(inputs, moves)), moves


def _pushed_forward(function: Callable[..., Any], inputs: list[Any], tangents: Any) -> Any:
    """A JVP as the transpose of the VJP, since forward mode cannot be nested."""
    result, pull = torch.func.vjp(function, *(forward_ad.unpack_dual(x).primal for x in inputs))
    along = tuple(torch.zeros_like(x) if t is None else t for t, x in zip(tangents, inputs))
    return torch.func.vjp(pull, map_arrays(torch.zeros_like, result))[1](along)[0]


class _Reduced(Node):
    """A minimum or a maximum has a second output: the column of each."""

    @staticmethod
    def forward(operation: _OnTensors, x: Any, y: Any, vector: Any) -> tuple[Any, ...]:
        reduce = operation.reduce
        return operation.run(
            partial(reduce.forward, wants_columns=reduce.kind == "max"), x, y, vector
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.mark_non_differentiable(*output[1:])
        save(ctx, *inputs, *(*output, None)[:2])

    @staticmethod
    def backward(ctx: Any, grad: Any, *_: Any) -> tuple[Any, ...]:
        operation, *inputs, result, chosen = saved(ctx)
        wrt = "".join(name for name, needed in zip("xyv", ctx.needs_input_grad[1:]) if needed)
        found = dict(zip(wrt, _Vjp.call(operation, wrt, grad, detached(result), chosen, *inputs)))
        return None, *map(found.get, "xyv")

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        operation, *inputs, result, chosen = saved(ctx)
        dense, moving, moves = _dense(operation, result, inputs)
        found = _pushed_forward(dense, moving, itertools.compress(tangents, moves))
        return (found, None)[: 1 + (chosen is not None)]


class _Vjp(Node):
    @staticmethod
    def forward(
        operation: _OnTensors, wrt: str, grad: Any, result: Any, chosen: Any, *inputs: Any
    ) -> tuple[Any, ...]:
        def method(*arrays: Any) -> tuple[Any, ...]:
            return tuple(operation.reduce.vjp(wrt, *arrays))

        return operation.run(method, *inputs, grad=grad, result=result, chosen=chosen)

    @staticmethod
    def _as_function(ctx: Any) -> tuple[Callable[..., Any], list[Any], list[bool]]:
        """This node on the dense matrix, its arguments, and which of the three inputs they hold."""
        operation, wrt, grad, result, _, *inputs = saved(ctx)
        dense, moving, moves = _dense(operation, result, inputs)
        names = list(itertools.compress("xyv", moves))

        def function(grad: Any, *given: Any) -> tuple[Any, ...]:
            found = torch.func.vjp(dense, *given)[1](grad)
            return tuple(found[names.index(name)] for name in wrt)

        return function, [grad, *moving], moves

    @staticmethod
    def backward(ctx: Any, *vectors: Any) -> tuple[Any, ...]:
        function, arguments, moves = _Vjp._as_function(ctx)
        for_grad, *rest = torch.func.vjp(function, *arguments)[1](vectors)
        return None, None, for_grad, None, None, *(rest.pop(0) if each else None for each in moves)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        function, arguments, moves = _Vjp._as_function(ctx)
        along = [tangents[2], *itertools.compress(tangents[5:], moves)]
        return _pushed_forward(function, arguments, along)


def forward(reduce: Reduce, x: Any, y: Any, vector: Any) -> Any:
    """Run the reduction where an input is a tensor."""
    tensors = check_partners(x, y, vector)
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        tracks_rows = any(is_tensor(each) and each.requires_grad for each in (x, y))
        # PyTorch notices only changes to the tensors that it saves.
        call = reduce.call.with_own_params()
        if reduce.kind == "logsumexp":  # The backward pass needs the direct result.
            call = call.with_options(method="direct")
        reduce = replace(reduce, call=call, tracks_rows=tracks_rows)
        x, y, vector = (each if is_tensor(each) else snapshot(each) for each in (x, y, vector))
    return _Reduced.call(_OnTensors(reduce), x, y, vector)[0]
