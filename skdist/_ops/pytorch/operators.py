"""The registered operators, which are what a compiled or exported graph holds.

An operator takes only tensors and plain values, so the rest of a call goes in as JSON text. Saved
graphs hold that text and the operators' names, so neither may change.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from skdist._core.filters import Filter
from skdist._core.problem import Style
from skdist._core.requests import Condensed, Matrix, Paired, Request
from skdist._core.searches import KNearest
from skdist._metrics import MetricArgument, find_spec
from skdist._metrics.spec import Params
from skdist._ops.entry import make_call
from skdist._ops.operation import Operation
from skdist._ops.pytorch.autograd import Distances, OperationNode, Vjp
from skdist._ops.pytorch.compat import untraced
from skdist._ops.pytorch.differentiable import OnTensors
from skdist._ops.pytorch.mapping import Outputs
from skdist._ops.pytorch.neighbors import Neighbors
from skdist._ops.pytorch.nodes import Context
from skdist._ops.search_options import check_max_distance
from skdist._utils.options import RawOptions

_SEARCH_STYLE = Style(names=("x1", "x2"), sklearn=True, batched=True)
_STYLES = {
    "cdist": Style(names=("x1", "x2"), sklearn=False, batched=True),
    "pdist": Style(names=("input",), sklearn=False, batched=True),
    "kneighbors": _SEARCH_STYLE,
    "paired": _SEARCH_STYLE,
}
_REQUESTS: dict[str, Request] = {"cdist": Matrix(), "pdist": Condensed(), "paired": Paired()}
_OPTIONS = {method: RawOptions(method=method) for method in ("auto", "direct")}


class TorchCall(NamedTuple):
    """A call of ``skdist.torch``, without its tensors.

    Attributes
    ----------
    kind : {"cdist", "pdist", "kneighbors", "paired"}
        The function. Paired distances give the derivatives of a search.
    metric, params, method
        The same as in ``skdist.cdist``.
    k : int
        The number of neighbours of a search.
    is_alone : bool
        Whether a search has one operand, whose rows each leave themselves out.
    max_distance : float or None
        The limit of a search, whose lists are then padded.
    """

    kind: str
    metric: MetricArgument
    params: Params
    method: str = "auto"
    k: int = 0
    is_alone: bool = False
    max_distance: float | None = None

    @property
    def node(self) -> type[OperationNode]:
        """The autograd node of the forward pass."""
        return Neighbors if self.kind == "kneighbors" else Distances

    def to_operation(self, pair_filter: Filter | None = None) -> Operation:
        """Return the operation. A search may have a filter of its own, which no text can hold."""
        options = _OPTIONS.get(self.method) or RawOptions(method=self.method)
        call = make_call(self.metric, self.params, options, _STYLES[self.kind])
        if self.kind == "kneighbors":
            request: Request = KNearest(
                k=self.k,
                filter=pair_filter or Filter(skip_self=self.is_alone),
                max_distance=check_max_distance(self.max_distance, find_spec(self.metric).signed),
            )
        else:
            request = _REQUESTS[self.kind]
        return Operation(call, request, fits_on_x=self.is_alone)

    def to_text(self) -> str:
        """Return the call as an operator takes it. Its metric and parameters must be plain."""
        return json.dumps(self._asdict(), sort_keys=True)


@lru_cache(maxsize=256)
def _from_text(text: str) -> TorchCall:
    return TorchCall(**json.loads(text))


@dataclass(frozen=True)
class Registered:
    """A ``Differentiable`` that calls the registered operators, so that a graph records them.

    ``text`` is that of a ``TorchCall``. No such call has a vector or the columns of extremes.
    """

    text: str

    @property
    def operation(self) -> Operation:
        return _from_text(self.text).to_operation()

    def forward(self, x: Tensor, y: Tensor | None, vector: None = None) -> Outputs:
        if _from_text(self.text).kind == "kneighbors":
            return torch.ops.skdist.kneighbors(self.text, x, y)
        return torch.ops.skdist.distances(self.text, x, y)

    def vjp(
        self,
        wrt: str,
        grad: Tensor,
        result: Tensor | None,
        x: Tensor,
        y: Tensor | None,
        vector: None = None,
        columns: None = None,
    ) -> tuple[Tensor, ...]:
        return tuple(torch.ops.skdist.vjp(self.text, wrt, grad, result, x, y))

    def jvp(
        self, x_tangent: Tensor | None, y_tangent: Tensor | None, x: Tensor, y: Tensor | None
    ) -> Tensor:
        return torch.ops.skdist.jvp(self.text, x_tangent, y_tangent, x, y)

    def hvp(
        self,
        wrt: str,
        grad: Tensor,
        x_tangent: Tensor | None,
        y_tangent: Tensor | None,
        x: Tensor,
        y: Tensor | None,
    ) -> tuple[Tensor, ...]:
        return tuple(torch.ops.skdist.hvp(self.text, wrt, grad, x_tangent, y_tangent, x, y))

    def paired(self, fits_on_x: bool) -> Registered:
        call = _from_text(self.text)._replace(kind="paired", is_alone=fits_on_x)
        return Registered(call.to_text())

    def for_other_inputs(self) -> Registered:
        return self


# The kernels, which compute an operator's outputs when a graph runs.


def _for_derivatives(text: str) -> OnTensors:
    """Return the operation of a derivative pass, which in a graph always follows a forward pass."""
    operation = _from_text(text).to_operation()
    operation.is_tracked = True
    return OnTensors(operation, is_in_graph=True)


def _forward_kernel(text: str, x: Tensor, y: Tensor | None) -> Outputs:
    operation = _from_text(text).to_operation()
    return OnTensors(operation, is_in_graph=True).forward(x, y, vector=None)


def _vjp_kernel(
    text: str, wrt: str, grad: Tensor, distances: Tensor | None, x: Tensor, y: Tensor | None
) -> tuple[Tensor, ...]:
    return _for_derivatives(text).vjp(wrt, grad, distances, x, y, vector=None, columns=None)


def _jvp_kernel(text: str, *tangents_and_rows: Tensor | None) -> Tensor:
    return _for_derivatives(text).jvp(*tangents_and_rows)


def _hvp_kernel(
    text: str, wrt: str, grad: Tensor, *tangents_and_rows: Tensor | None
) -> tuple[Tensor, ...]:
    return _for_derivatives(text).hvp(wrt, grad, *tangents_and_rows)


# The fake kernels, which give the compiler the shapes and dtypes of those outputs. The operands
# are the last two arguments of every operator.


def _empty_output(shape: Sequence[int], x: Tensor, y: Tensor | None) -> Tensor:
    has_float64 = x.dtype == torch.float64 or (y is not None and y.dtype == torch.float64)
    return x.new_empty(shape, dtype=torch.float64 if has_float64 else torch.float32)


def _fake_result(text: str, *arguments: Tensor) -> Outputs:
    x, y = arguments[-2:]
    call = _from_text(text)
    references = x if y is None else y
    batch = torch.broadcast_shapes(x.shape[:-2], references.shape[:-2])
    n, m = x.shape[-2], references.shape[-2]
    if call.kind == "kneighbors":
        distances = _empty_output((*batch, n, call.k), x, y)
        return distances, torch.empty_like(distances, dtype=torch.int64)
    item_shapes = {"cdist": (n, m), "pdist": (n * (n - 1) // 2,), "paired": (n,)}
    return _empty_output((*batch, *item_shapes[call.kind]), x, y)


def _fake_gradients(text: str, wrt: str, *arguments: Tensor) -> list[Tensor]:
    x, y = arguments[-2:]
    operands = {"x": x, "y": y}
    return [_empty_output(operands[letter].shape, x, y) for letter in wrt]


# The kernels copy between the host and the GPU, so the compiler must keep them out of a CUDA
# graph. Older versions of PyTorch lack the tag that tells it so.
_TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def _register(
    name: str, schema: str, kernel: Callable[..., Outputs], fake: Callable[..., object]
) -> None:
    torch.library.define(name, schema, tags=_TAGS)
    torch.library.impl(name, "default", partial(untraced, kernel))
    torch.library.register_fake(name, fake)


def _register_gradient(name: str, node: type[OperationNode]) -> None:
    """Make an operator differentiable on its own by a node's rule, as an exported graph needs.

    The operator has the node's leading arguments, with a text in place of the ``Differentiable``.
    The node's further arguments, which only a reduction uses, are None.
    """

    def setup_context(ctx: Context, inputs: tuple[Tensor, ...], output: Outputs) -> None:
        text, *arguments = inputs
        unused = [None] * (len(node.roles) - len(inputs))
        node.setup_context(ctx, (Registered(text), *arguments, *unused), output)

    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # An operator that returns a list gets the gradients of its outputs in one list.
        if isinstance(grads[0], list):
            grads = tuple(grads[0])
        return node.backward(ctx, *grads)[: len(ctx.needs_input_grad)]

    torch.library.register_autograd(name, backward, setup_context=setup_context)


_OPERANDS = "Tensor x, Tensor? y"
_TANGENTS = "Tensor? x_tangent, Tensor? y_tangent"

_register(
    "skdist::distances",
    schema=f"(str call, {_OPERANDS}) -> Tensor",
    kernel=_forward_kernel,
    fake=_fake_result,
)
_register(
    "skdist::kneighbors",
    schema=f"(str call, {_OPERANDS}) -> (Tensor, Tensor)",
    kernel=_forward_kernel,
    fake=_fake_result,
)
_register(
    "skdist::vjp",
    schema=f"(str call, str wrt, Tensor grad, Tensor? distances, {_OPERANDS}) -> Tensor[]",
    kernel=_vjp_kernel,
    fake=_fake_gradients,
)
_register(
    "skdist::jvp",
    schema=f"(str call, {_TANGENTS}, {_OPERANDS}) -> Tensor",
    kernel=_jvp_kernel,
    fake=_fake_result,
)
_register(
    "skdist::hvp",
    schema=f"(str call, str wrt, Tensor grad, {_TANGENTS}, {_OPERANDS}) -> Tensor[]",
    kernel=_hvp_kernel,
    fake=_fake_gradients,
)
_register_gradient("skdist::distances", Distances)
_register_gradient("skdist::kneighbors", Neighbors)
_register_gradient("skdist::vjp", Vjp)


# Graphs that an earlier release saved name two more operators, which expand to those above. Their
# list of ``rows`` has two tensors for cdist and one for pdist.


def _as_general(rows: list[Tensor], p: float, method: str) -> tuple[Registered, Tensor, Tensor]:
    """Return the ``Differentiable`` of a Minkowski operator, and its operands ``x`` and ``y``."""
    if len(rows) == 2:
        kind = "cdist"
        x, y = rows
    else:
        kind = "pdist"
        x = rows[0]
        y = None
    call = TorchCall(kind=kind, metric="minkowski", params={"p": float(p)}, method=method)
    return Registered(call.to_text()), x, y


def _minkowski(rows: list[Tensor], p: float, method: str) -> Tensor:
    registered, x, y = _as_general(rows, p, method)
    return registered.forward(x, y)


def _minkowski_backward(
    sides: str, grad: Tensor, distances: Tensor, rows: list[Tensor], p: float, method: str
) -> list[Tensor]:
    registered, x, y = _as_general(rows, p, method)
    return list(registered.vjp(sides, grad, distances.detach(), x, y))


def _register_expansion(name: str, schema: str, expansion: Callable[..., object]) -> None:
    torch.library.define(name, schema, tags=_TAGS)
    torch.library.impl(name, "CompositeImplicitAutograd", expansion)


_MINKOWSKI = "Tensor[] rows, float p, str method"

_register_expansion("skdist::minkowski", f"({_MINKOWSKI}) -> Tensor", _minkowski)
_register_expansion(
    "skdist::minkowski_backward",
    f"(str sides, Tensor grad, Tensor distances, {_MINKOWSKI}) -> Tensor[]",
    _minkowski_backward,
)
