"""Expressions of ``skdist_kernels``, evaluated with PyTorch's own differentiable operations."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from skdist._metrics.spec import Params
from skdist_kernels.backward import DISTANCE
from skdist_kernels.derivative import slope
from skdist_kernels.expression import Expr, walk

# All other operations of an expression have the names of PyTorch's functions.
_TORCH_NAMES = {"and": "logical_and", "or": "logical_or", "not": "logical_not"}


def _apply(node: Expr, arguments: Iterable[Tensor]) -> Tensor:
    function = getattr(torch, _TORCH_NAMES.get(node.op, node.op))
    return function(*arguments)


def evaluate(
    roots: Sequence[Expr], leaves: Mapping[Expr, Tensor], scalars: Params | None = None
) -> dict[Expr, Tensor]:
    """Return the value of every node under the roots.

    ``leaves`` has the values of the variables, and ``scalars`` those of the named numbers. Numbers
    take the dtype and the device of the first leaf.
    """
    like = next(iter(leaves.values()))
    values = dict(leaves)
    for node in walk(roots):
        if node in values:
            continue
        if node.args:
            values[node] = _apply(node, [values[argument] for argument in node.args])
        else:
            number = scalars[str(node.label)] if scalars and node.op == "scalar" else node.label
            values[node] = torch.tensor(number, dtype=like.dtype, device=like.device)
    return values


def differentiable_where(condition: Tensor, tensor: Tensor) -> Tensor:
    """Return the tensor's values, through which a gradient flows only where the condition holds."""
    return tensor.where(condition, tensor.detach())


def transformed(transform: Expr, distances: Tensor, scalars: Params) -> Tensor:
    """Apply an expression of ``DISTANCE`` to a matrix, with the derivatives that skdist defines.

    An infinite slope counts as 0, and so does the slope of a branch that is not taken. PyTorch
    would multiply either by 0 and get NaN. Each step therefore lets a gradient through only at the
    entries where the result uses it.
    """
    derivative = slope(transform, DISTANCE).expr()
    values = evaluate([transform, derivative], {DISTANCE: distances.detach()}, scalars)
    nodes = list(walk([transform]))

    # From the result back to the leaves, find the entries at which each node is used.
    is_used = {transform: values[derivative].isfinite()}
    for node in reversed(nodes):
        uses = [is_used[node]] * len(node.args)
        if node.op == "where":
            condition = values[node.args[0]]
            uses = [is_used[node], is_used[node] & condition, is_used[node] & ~condition]
        for argument, use in zip(node.args, uses):
            is_used[argument] = is_used.get(argument, False) | use

    # From the leaves to the result, compute the numbers again, now with their gradients.
    values[DISTANCE] = distances
    for node in nodes:
        if node.args and node.kind == "float":
            arguments = [differentiable_where(is_used[node], values[each]) for each in node.args]
            values[node] = _apply(node, arguments)
    return values[transform].expand_as(distances)
