"""The start of the general path, which takes a public function's arguments to an operation."""

from __future__ import annotations

from typing import Any

from skdist._core.problem import PAIRWISE, Call, Style
from skdist._core.requests import Request
from skdist._inputs.types import ArrayInput
from skdist._metrics import MetricArgument, find_spec
from skdist._metrics.spec import Params
from skdist._ops.operation import Operation
from skdist._ops.pytorch.compat import untraced
from skdist._ops.pytorch.tensors import as_constant, is_tensor
from skdist._utils.options import RawOptions, check_options


def make_call(
    metric: MetricArgument,
    params: Params,
    options: RawOptions,
    style: Style = PAIRWISE,
    ensure_all_finite: bool | str = True,
) -> Call:
    """Check the options, and gather all the arguments of a call but its inputs.

    A parameter that is a tensor or a GPU array becomes a host array, unless the metric is a Python
    function, which gets its parameters as they were given.
    """
    checked_options = check_options(options)
    if params and not find_spec(metric).takes_any_rows:
        params = {name: as_constant(value, name) for name, value in params.items()}
    return Call(
        metric=metric,
        params=params,
        options=checked_options,
        names=style.names,
        sklearn=style.sklearn,
        batched=style.batched,
        ensure_all_finite=ensure_all_finite if style.sklearn else False,
    )


def _has_tensor(*values: object) -> bool:
    return any(map(is_tensor, values))


def compute(
    call: Call, request: Request, *inputs: ArrayInput | None, out: ArrayInput | None = None
) -> Any:
    """Return the result of a request, as the inputs' kind. On tensors it is differentiable."""
    operation = Operation(call, request)
    if not _has_tensor(*inputs, out):
        return operation.forward(*inputs, out=out)
    from skdist._ops.pytorch import autograd

    return untraced(autograd.forward, operation, inputs, out)


def compute_gradients(
    call: Call, request: Request, grad: ArrayInput, result: ArrayInput | None, *inputs: ArrayInput
) -> tuple[Any, ...]:
    """Return the gradient for each input, from the gradient ``grad`` for the request's result.

    ``result`` is that of the forward pass, or None if the caller has not kept it.
    """
    operation = Operation(call, request)
    if not _has_tensor(grad, result, *inputs):
        wrt = "x" if len(inputs) == 1 else "xy"
        return operation.vjp(wrt, grad, result, *inputs)
    from skdist._ops.pytorch import autograd

    return untraced(autograd.gradients, operation, grad, result, inputs)
