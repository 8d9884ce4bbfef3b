"""From the arguments of a public function to an operation, on arrays or on tensors."""

from __future__ import annotations

from typing import Any

from skdist._core.problem import PAIRWISE, Call, Style
from skdist._core.requests import Request
from skdist._metrics import find_spec
from skdist._metrics.spec import Params
from skdist._ops.operation import Operation
from skdist._ops.pytorch.tensors import as_constant, is_tensor, untraced
from skdist._utils.options import check_options


def make_call(
    metric: Any,
    params: Params,
    options: tuple[Any, ...],
    style: Style = PAIRWISE,
    ensure_all_finite: Any = True,
) -> Call:
    """``options`` are the arguments of ``check_options``."""
    checked = check_options(*options)
    if params and not find_spec(metric).takes_any_rows:
        params = {name: as_constant(value, name) for name, value in params.items()}
    return Call(metric, params, checked, *style, style.sklearn and ensure_all_finite)


def compute(call: Call, request: Request, *inputs: Any, out: Any = None) -> Any:
    """Run a request. On tensors the result is differentiable."""
    if not any(map(is_tensor, (*inputs, out))):
        return Operation(call, request).forward(*inputs, out=out)
    from skdist._ops.pytorch import autograd as torch_autograd

    return untraced(torch_autograd.forward, Operation(call, request), inputs, out)


def compute_gradients(call: Call, request: Request, grad: Any, result: Any, *inputs: Any) -> Any:
    """The gradient with respect to each input."""
    operation = Operation(call, request)
    if not any(map(is_tensor, (grad, result, *inputs))):
        return operation.vjp("xy"[: len(inputs)], grad, result, *inputs)
    from skdist._ops.pytorch import autograd as torch_autograd

    return untraced(torch_autograd.gradients, operation, grad, result, inputs)
