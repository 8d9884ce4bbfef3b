"""The way into a graph that PyTorch is recording.

Importing this module imports the compiler, which takes seconds, so that happens only once a graph
is being recorded.
"""

from __future__ import annotations

import torch
from torch import Tensor

from skdist._ops.pytorch.mapping import Outputs
from skdist._ops.pytorch.operators import Registered, TorchCall


def _specialised(number: float | None) -> float | None:
    """Fix a symbolic number at its value, since the parameters of a call shape its kernel."""
    if isinstance(number, torch.SymFloat):
        return float(number)
    if isinstance(number, torch.SymInt):
        return int(number)
    return number


# Dynamo, the compiler's first stage, cannot trace a node that has a forward mode. The decorator
# leaves this function to the next stage, which can do so under any transform.
@torch.compiler.allow_in_graph
def in_graph(
    x: Tensor,
    y: Tensor | None,
    kind: str,
    metric: str,
    param_names: tuple[str, ...],
    param_values: tuple[float | None, ...],
    method: str,
    k: int,
    is_alone: bool,
    max_distance: float | None,
) -> Outputs:
    """Record a ``TorchCall``. Its fields come one by one, as a graph takes only plain values."""
    call = TorchCall(
        kind=kind,
        metric=metric,
        params=dict(zip(param_names, map(_specialised, param_values))),
        method=method,
        k=int(k),
        is_alone=is_alone,
        max_distance=_specialised(max_distance),
    )
    registered = Registered(call.to_text())
    if torch.jit.is_tracing():
        # The tracer then records the operator and no Python node, so the trace can be saved.
        return registered.forward(x, y)
    return call.node.apply(registered, x, y, None)
