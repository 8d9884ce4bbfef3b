"""The short way for a backward pass: all the rows as one block, to the same bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._cpu.backward_route import BackwardRoute, unfolded
from skdist._cpu.blocks import SHORTEST_THREADED_NS
from skdist._cpu.memo import remembered
from skdist._cpu.short_calls import find_route
from skdist._cpu.short_route import MOST_SCRATCH
from skdist._operands import clean


def _brief_route(
    XA: Any, XB: Any, metric: Any, params: dict[str, Any], has_distances: bool
) -> BackwardRoute | None:
    if not (type(XA) is type(XB) is np.ndarray and type(metric) is str and XA.dtype == XB.dtype):
        return None
    if not (XA.ndim == 2 and XA.shape[1:] == XB.shape[1:] and XA.size and XB.size):
        return None
    forward = find_route(metric, XA, False, params)
    if forward is None or forward.has_checks or forward.dtype != XA.dtype:
        return None
    if not forward.record.differentiable or forward.record.is_too_steep(XA.dtype, params):
        return None
    (n, width), m = XA.shape, len(XB)
    route = remembered(BackwardRoute, forward.recipe, XA.dtype, width, "xy", "auto", has_distances)
    duration = 2 * n * m * route.pair_ns + (n + m) * route.row_ns
    scratch = n * m * route.pair_bytes + (n + m) * route.row_bytes
    return route if duration <= SHORTEST_THREADED_NS and scratch <= MOST_SCRATCH else None


def short_backward(
    grad: Any, distances: Any, metric: Any, params: dict[str, Any], *inputs: Any
) -> tuple[np.ndarray, ...] | None:
    """The gradient of ``cdist`` by two inputs, or of ``pdist`` by one, or None."""
    XA, XB = inputs[0], inputs[-1]
    route = _brief_route(XA, XB, metric, params, distances is not None)
    if route is None:
        return None
    n, is_condensed = len(XA), len(inputs) == 1
    shape = (n * (n - 1) // 2,) if is_condensed else (n, len(XB))
    pairs: list[Any] = [grad, None]
    for index, values in enumerate([grad] if distances is None else [grad, distances]):
        if not (type(values) is np.ndarray and values.shape == shape and values.dtype.kind == "f"):
            return None
        pairs[index] = clean(values, XA.dtype)
        if is_condensed:
            pairs[index] = unfolded(pairs[index][None], n, slice(0, n), slice(0, n), XA.dtype)
    x = route.prepare(XA[None])
    y = x if is_condensed else route.prepare(XB[None])
    gradients = []
    for raw, own, sides in zip(inputs, (x, y), ["yx"] if is_condensed else "xy"):
        totals = route.loops[sides[0]].new_totals(*own.shape)
        for side in sides:
            route.add(side, x, y, totals, *pairs)
        with np.errstate(all="ignore"):
            gradients.append(route.prepare.pull_back(raw[None], totals)[0].astype(XA.dtype))
    return tuple(gradients)
