"""``pairwise_reduce`` in PyTorch's own operations on the whole matrix.

It serves only forward mode and second derivatives, which have no fused loops.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from skdist._core.requests import Matrix
from skdist._ops.operation import Operation
from skdist._ops.pytorch.autograd import Distances, OnTensors
from skdist._ops.pytorch.tensors import is_tensor
from skdist._ops.reduce import Reduce
from skdist_kernels.backward import DISTANCE
from skdist_kernels.derivative import slope
from skdist_kernels.expression import Expr, walk

_LOGIC = {"and": "logical_and", "or": "logical_or", "not": "logical_not"}


def _apply(node: Expr, args: Iterable[Any]) -> Any:
    """The other operations have the names of PyTorch's."""
    return getattr(torch, _LOGIC.get(node.op, node.op))(*args)


def _evaluate(roots: list[Expr], distances: Any, values: Any) -> dict[Expr, Any]:
    known = {DISTANCE: distances}
    for node in walk(roots):
        if node.args:
            known[node] = _apply(node, map(known.get, node.args))
        elif node != DISTANCE:
            number = values[node.label] if node.op == "scalar" else node.label
            known[node] = torch.tensor(number, dtype=distances.dtype, device=distances.device)
    return known


def _transformed(term: Expr, distances: Any, values: Any) -> Any:
    """An infinite slope counts as 0, as in the gradient, and so does a branch that is not taken.

    PyTorch would multiply either by 0 and get NaN, so each step is held still where it is unused.
    """
    rate, nodes = slope(term, DISTANCE).expr(), list(walk([term]))
    known = _evaluate([term, rate], distances.detach(), values)
    is_used = {term: known[rate].isfinite()}
    for node in reversed(nodes):
        masks = [is_used[node]] * len(node.args)
        if node.op == "where":
            masks[1:] = masks[0] & known[node.args[0]], masks[0] & ~known[node.args[0]]
        for arg, mask in zip(node.args, masks):
            is_used[arg] = is_used.get(arg, False) | mask
    known[DISTANCE] = distances
    for node in nodes:
        if node.args and node.kind == "float":
            args = (known[arg].where(is_used[node], known[arg].detach()) for arg in node.args)
            known[node] = _apply(node, args)
    return known[term].expand_as(distances)


def reduced(reduce: Reduce, like: Any, x: Any, y: Any, vector: Any) -> Any:
    """The result with its axis of outputs, in the dtype and on the device of ``like``."""
    operation = Operation(reduce.call, Matrix())
    if is_tensor(x) or is_tensor(y):
        distances = Distances.call(OnTensors(operation), x, y)
    else:
        distances = torch.from_numpy(operation.forward(x, y))
    terms = _transformed(reduce.term, distances.to(like), reduce.values)
    n, m = terms.shape[-2:]
    kept = ~(torch.eye(n, m, dtype=torch.bool, device=like.device) & reduce.skip_self)
    if vector is None:
        vector = torch.ones(m) if reduce.kind == "sum" else torch.zeros(m)
    vector = torch.as_tensor(vector, dtype=like.dtype, device=like.device)
    if reduce.kind == "sum":
        sums = terms.where(kept, 0) @ vector.reshape(m, -1)
        return sums / (kept.to(like) @ vector.reshape(m, -1)) if reduce.reduce == "mean" else sums
    sign = -1 if reduce.reduce == "min" else 1
    terms = (sign * (terms + vector)).where(kept, -math.inf)
    if reduce.kind == "logsumexp":
        # A row whose columns are all masked has no slope, where PyTorch would give NaN.
        return terms.where(~like.isinf(), 0).logsumexp(-1, keepdim=True)
    return sign * terms.max(-1, keepdim=True).values
