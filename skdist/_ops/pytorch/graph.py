"""The way into a graph that PyTorch is capturing.

This imports the compiler, which takes seconds, so it is itself imported only during a capture.
"""

from __future__ import annotations

from typing import Any

import torch

from skdist._ops.pytorch.autograd import Distances, Neighbors
from skdist._ops.pytorch.operators import Registered, describe


def _specialised(number: Any) -> Any:
    """A parameter shapes the kernel, so the graph cannot keep it symbolic."""
    if isinstance(number, torch.SymFloat):
        return float(number)
    return int(number) if isinstance(number, torch.SymInt) else number


# Dynamo cannot trace a node that has a forward mode. The stage after it can, under any transform.
@torch.compiler.allow_in_graph
def in_graph(
    x: Any, y: Any, kind: str, metric: str, method: str, k: int, names: Any, values: Any
) -> Any:
    params = dict(zip(names, map(_specialised, values)))
    how = {"method": method, "k": _specialised(k), "is_alone": y is None and kind == "kneighbors"}
    operation = Registered(describe(kind=kind, metric=metric, params=params, **how))
    # An eager trace records the operator itself, and so can be saved.
    if torch.jit.is_tracing():
        return operation.forward(x, y)
    return (Neighbors if kind == "kneighbors" else Distances).apply(operation, x, y)
