"""Work that PyTorch cannot see into, as nodes that its transforms and its tracer can handle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import Function, forward_ad


def is_transforming() -> bool:
    """Whether ``torch.func``, ``vmap`` or ``torch.jit.trace`` is under way."""
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


class Node(Function):
    """It saves all its arguments, and is mapped one item at a time."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save(ctx, *inputs)

    @classmethod
    def call(cls, *arguments: Any) -> Any:
        """Like ``apply``, whose search for default arguments takes a tenth of a small call."""
        if is_transforming():
            return cls.apply(*arguments)
        arguments = unwrap_dead_wrappers(arguments)
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return super(Function, cls).apply(*arguments)
        return cls.forward(*arguments)

    @classmethod
    def vmap(cls, info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, int]:
        """A mapped axis is not a batch axis: some functions have none, or learn across it."""

        def item(argument: Any, axis: Any, index: int) -> Any:
            if hasattr(argument, "for_other_inputs"):  # An operation remembers what it has checked.
                return argument.for_other_inputs()
            return argument.select(axis, index) if isinstance(axis, int) else argument

        if not info.batch_size:
            raise ValueError("skdist cannot be mapped over an axis of length 0.")
        found = [
            cls.apply(*(item(*each, index) for each in zip(arguments, axes)))
            for index in range(info.batch_size)
        ]
        is_tuple = isinstance(found[0], tuple)
        return tuple(map(torch.stack, zip(*found))) if is_tuple else torch.stack(found), 0


def save(ctx: Any, *values: Any) -> None:
    tensors = [each if isinstance(each, torch.Tensor) else None for each in values]
    ctx.others = [each if tensor is None else None for each, tensor in zip(values, tensors)]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def saved(ctx: Any) -> list[Any]:
    return [other if each is None else each for each, other in zip(ctx.saved_tensors, ctx.others)]


@dataclass(frozen=True)
class _Work:
    """The tracer checks a trace by its text, so that must not hold a function's address."""

    function: Callable[..., Any] = field(repr=False)


class _Opaque(Node):
    @staticmethod
    def forward(work: _Work, *inputs: Any) -> Any:
        result = work.function(*inputs)
        if not all(map(torch.is_tensor, result if isinstance(result, tuple) else [result])):
            raise RuntimeError(
                f"This call gives a {type(result).__name__} and not a tensor, so it cannot run "
                "under torch.func, vmap or tracing. Call it outside them."
            )
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Its inputs are detached, so it is never differentiated."""


def run_detached(function: Callable[..., Any], *inputs: Any) -> Any:
    """Call a function of plain tensors, so that a transform or a trace calls it for each input."""
    if not is_transforming():
        return function(*inputs)
    constants = {id(each): detached(each) for each in inputs}
    return _Opaque.apply(_Work(function), *(constants[id(each)] for each in inputs))
