"""The registered operators, which are what a compiled or exported graph holds.

An operator takes only tensors and plain values, so a call goes in as JSON text.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from skdist._core.filters import Filter
from skdist._core.problem import Style
from skdist._core.requests import Condensed, Matrix, Paired, Request
from skdist._core.searches import KNearest
from skdist._ops.entry import make_call
from skdist._ops.operation import Operation
from skdist._ops.pytorch.autograd import Distances, Neighbors, OnTensors, Vjp
from skdist._ops.pytorch.nodes import Node

_SCIPY, _SKLEARN = Style(("x1", "x2"), False, True), Style(("x1", "x2"), True, True)
_STYLES = {"cdist": _SCIPY, "pdist": Style(("input",), False, True)}


def make_operation(
    kind: str, metric: Any, params: dict[str, Any], method: str, k: int = 0, is_alone: bool = False
) -> Operation:
    """``kind`` is "cdist", "pdist", "kneighbors", or "paired" for the derivatives of a search."""
    options = None, method, "auto", None, None, False
    call = make_call(metric, params, options, _STYLES.get(kind, _SKLEARN))
    requests: dict[str, Request] = {"cdist": Matrix(), "pdist": Condensed(), "paired": Paired()}
    request = requests.get(kind) or KNearest(k, Filter(is_alone))
    return Operation(call, request, fits_on_x=is_alone)


def describe(**arguments: Any) -> str:
    """The text for the arguments of :func:`make_operation`."""
    return json.dumps(arguments, sort_keys=True)


_arguments = lru_cache(maxsize=256)(json.loads)


@dataclass(frozen=True)
class Registered:
    """A ``Differentiable`` that runs the operators."""

    call: str

    def forward(self, x: Any, y: Any) -> Any:
        is_search = _arguments(self.call)["kind"] == "kneighbors"
        return (_ops.kneighbors if is_search else _ops.distances)(self.call, x, y)

    def vjp(self, wrt: str, grad: Any, distances: Any, x: Any, y: Any) -> tuple[Any, ...]:
        return tuple(_ops.vjp(self.call, wrt, grad, distances, x, y))

    def jvp(self, x_tangent: Any, y_tangent: Any, x: Any, y: Any) -> Any:
        return _ops.jvp(self.call, x_tangent, y_tangent, x, y)

    def hvp(self, wrt: str, grad: Any, x_tangent: Any, y_tangent: Any, x: Any, y: Any) -> Any:
        return tuple(_ops.hvp(self.call, wrt, grad, x_tangent, y_tangent, x, y))

    def paired(self, fits_on_x: bool) -> Registered:
        changes = {"kind": "paired", "is_alone": fits_on_x}
        return Registered(describe(**_arguments(self.call) | changes))


def _run(method: str, call: str, *arguments: Any) -> Any:
    operation = make_operation(**_arguments(call))
    # A backward pass in a graph always follows a forward pass that has checked the inputs.
    operation.is_tracked = method != "forward"
    return getattr(OnTensors(operation, is_in_graph=True), method)(*arguments)


def _empty(shape: Any, x: Any, y: Any) -> Any:
    is_narrow = all(each.dtype != torch.float64 for each in (x, y) if each is not None)
    return x.new_empty(shape, dtype=torch.float32 if is_narrow else torch.float64)


def _fake_result(call: str, *arguments: Any) -> Any:
    *_, x, y = arguments
    given, other = _arguments(call), x if y is None else y
    n, m, batch = (
        x.shape[-2],
        other.shape[-2],
        torch.broadcast_shapes(x.shape[:-2], other.shape[:-2]),
    )
    if given["kind"] == "kneighbors":
        distances = _empty((*batch, n, given["k"]), x, y)
        return distances, torch.empty_like(distances, dtype=torch.int64)
    pairs = {"cdist": (n, m), "pdist": (n * (n - 1) // 2,), "paired": (n,)}[given["kind"]]
    return _empty((*batch, *pairs), x, y)


def _fake_gradients(call: str, wrt: str, *arguments: Any) -> list[Any]:
    *_, x, y = arguments
    return [_empty((x if side == "x" else y).shape, x, y) for side in wrt]


def _register(
    name: str, schema: str, kernel: Any, fake: Any, node: type[Node] | None = None
) -> None:
    """With a ``node``, the operator is differentiable on its own, as an exported graph needs."""
    name = f"skdist::{name}"
    torch.library.define(name, schema)
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, fake)
    if node is None:
        return

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        node.setup_context(ctx, (Registered(inputs[0]), *inputs[1:]), output)

    def backward(ctx: Any, *grads: Any) -> Any:
        return node.backward(ctx, *(grads[0] if isinstance(grads[0], list) else grads))

    torch.library.register_autograd(name, backward, setup_context=setup_context)


_ops = torch.ops.skdist
_ROWS, _TANGENTS = "Tensor x, Tensor? y", "Tensor? x_tangent, Tensor? y_tangent"
_forward = partial(_run, "forward")
_register("distances", f"(str call, {_ROWS}) -> Tensor", _forward, _fake_result, Distances)
_register(
    "kneighbors", f"(str call, {_ROWS}) -> (Tensor, Tensor)", _forward, _fake_result, Neighbors
)
_register(
    "vjp",
    f"(str call, str wrt, Tensor grad, Tensor? distances, {_ROWS}) -> Tensor[]",
    partial(_run, "vjp"),
    _fake_gradients,
    Vjp,
)
_register("jvp", f"(str call, {_TANGENTS}, {_ROWS}) -> Tensor", partial(_run, "jvp"), _fake_result)
_register(
    "hvp",
    f"(str call, str wrt, Tensor grad, {_TANGENTS}, {_ROWS}) -> Tensor[]",
    partial(_run, "hvp"),
    _fake_gradients,
)


def _as_general(rows: list[Any], p: float, method: str) -> tuple[Registered, Any, Any]:
    kind = "cdist" if len(rows) == 2 else "pdist"
    call = describe(kind=kind, metric="minkowski", params={"p": float(p)}, method=method)
    return Registered(call), rows[0], rows[1] if len(rows) == 2 else None


def _minkowski(*arguments: Any) -> Any:
    operation, x, y = _as_general(*arguments)
    return operation.forward(x, y)


def _minkowski_backward(wrt: str, grad: Any, distances: Any, *arguments: Any) -> list[Any]:
    operation, x, y = _as_general(*arguments)
    return list(operation.vjp(wrt, grad, distances.detach(), x, y))


# Saved graphs name these two, which now expand to the operators above.
_MINKOWSKI = "Tensor[] rows, float p, str method"
for _name, _schema, _expansion in (
    ("skdist::minkowski", f"({_MINKOWSKI}) -> Tensor", _minkowski),
    (
        "skdist::minkowski_backward",
        f"(str sides, Tensor grad, Tensor distances, {_MINKOWSKI}) -> Tensor[]",
        _minkowski_backward,
    ),
):
    torch.library.define(_name, _schema)
    torch.library.impl(_name, "CompositeImplicitAutograd", _expansion)
