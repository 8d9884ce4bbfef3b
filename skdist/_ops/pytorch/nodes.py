"""The base of skdist's autograd nodes, which lets PyTorch's transforms and tracer handle them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import Function

from skdist._ops.pytorch import compat
from skdist._ops.pytorch.compat import untraced
from skdist._ops.pytorch.mapping import MappedCall, Outputs, run_under_legacy_vmap

Value = TypeVar("Value")


class Context(Protocol):
    """The object in which autograd keeps a node's state between the passes.

    ``saved_others`` is our own attribute. It has the saved values that are not tensors.
    """

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor | None, ...]
    saved_others: list[object]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def save_for_forward(self, *tensors: Tensor | None) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...


class VmapInfo(Protocol):
    """What ``torch.vmap`` tells a node's rule."""

    batch_size: int


def is_transforming() -> bool:
    """Whether ``torch.func``, ``torch.vmap`` or ``torch.jit.trace`` is under way."""
    return compat.is_func_transform_active() or torch.jit.is_tracing()


def detached(value: Value) -> Value:
    return cast(Value, value.detach()) if isinstance(value, Tensor) else value


def save(ctx: Context, *values: object) -> None:
    """Keep values for the derivatives. PyTorch holds the tensors, and notices changes to them."""
    tensors: list[Tensor | None] = [None] * len(values)
    others = list(values)
    for position, value in enumerate(values):
        if value is not None and isinstance(value, Tensor):
            tensors[position] = value
            others[position] = None
    ctx.saved_others = others
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def saved(ctx: Context) -> list[Any]:
    """Return the values that ``save`` was given, in their order."""
    pairs = zip(ctx.saved_tensors, ctx.saved_others)
    return [other if tensor is None else tensor for tensor, other in pairs]


class Node(Function):
    """An autograd function whose work PyTorch cannot see into.

    A subclass has ``forward``, and ``vjp_rule`` in place of ``backward``. Unless it says otherwise,
    it saves all its arguments, and ``vmap`` calls it once for each item.
    """

    @classmethod
    def call(cls, *arguments: object) -> Any:
        """Run the node as ``apply`` does, but faster, and also under PyTorch's older vmap."""
        if compat.any_is_wrapped(arguments):
            legacy_level = compat.legacy_vmap_level(arguments)
            if legacy_level:
                return run_under_legacy_vmap(cls.call_mapped, arguments, legacy_level)
            return cls.apply(*arguments)
        if is_transforming():
            return cls.apply(*arguments)
        # The search of `apply` for default arguments would take a tenth of a small call.
        if torch.is_grad_enabled() or compat.is_forward_mode_active():
            return compat.apply_directly(cls, arguments)
        return cls.forward(*arguments)

    @classmethod
    def call_mapped(cls, mapped: MappedCall) -> Outputs:
        """Run the node for all mapped items, and return outputs whose first axis counts them."""
        return mapped.run_by_item(cls.call)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Outputs) -> None:
        save(ctx, *inputs)

    @classmethod
    def backward(cls, ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # A compiled function may call backward, and the compiler would then trace the rule.
        return untraced(cls.vjp_rule, ctx, *grads)

    @classmethod
    def vmap(
        cls, info: VmapInfo, in_dims: Sequence[object], *arguments: object
    ) -> tuple[Outputs, int]:
        # For an argument that is a list of rows, PyTorch gives a list of Nones.
        axes = [axis if isinstance(axis, int) else None for axis in in_dims]
        mapped = MappedCall(size=info.batch_size, axes=axes, arguments=arguments)
        mapped_axis_of_outputs = 0
        return cls.call_mapped(mapped), mapped_axis_of_outputs


@dataclass(frozen=True)
class _Work:
    """A function as an argument of a node.

    The tracer checks a trace by its text, which therefore must not hold the function's address.
    """

    function: Callable[..., Outputs] = field(repr=False)


class _Opaque(Node):
    """A node that calls any function of plain tensors, and has no derivative."""

    @staticmethod
    def forward(work: _Work, *inputs: object) -> Outputs:
        result = work.function(*inputs)
        parts = result if isinstance(result, tuple) else (result,)
        if not all(map(torch.is_tensor, parts)):
            raise RuntimeError(
                f"This call gives a {type(result).__name__} and not a tensor, so it cannot run "
                "under torch.func, vmap or tracing. Call it outside them."
            )
        return result

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Outputs) -> None:
        """Save nothing. The inputs are detached, so the node is never differentiated."""


def run_detached(function: Callable[..., Value], *inputs: object) -> Value:
    """Call a function of plain tensors, in such a way that a transform or a trace can repeat it."""
    if not is_transforming():
        return function(*inputs)
    # A tensor that is given twice stays one tensor.
    constant_by_id = {id(value): detached(value) for value in inputs}
    constants = [constant_by_id[id(value)] for value in inputs]
    return _Opaque.apply(_Work(function), *constants)
