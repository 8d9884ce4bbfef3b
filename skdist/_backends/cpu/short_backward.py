"""The fast path for a backward pass: all the rows as one block, to the same bits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from skdist._backends.cpu.backward_route import BackwardRoute, unfolded
from skdist._backends.cpu.blocks import MIN_THREADED_NS, threads_for
from skdist._backends.cpu.fast_path import find_route
from skdist._backends.cpu.memo import cached
from skdist._backends.cpu.short_route import MAX_SCRATCH
from skdist._inputs.operand import as_contiguous
from skdist._utils.threads import run_tasks

_MAX_NS = {1: MIN_THREADED_NS, 2: 4 * MIN_THREADED_NS}
"""By the number of inputs, since each one's gradient takes one thread."""


def _are_plain(inputs: tuple[Any, ...], given: list[Any]) -> bool:
    """Whether all are arrays of floats, with the very shapes that go together."""
    if not all(type(each) is np.ndarray and each.dtype.kind == "f" for each in (*inputs, *given)):
        return False
    XA, XB = inputs[0], inputs[-1]
    if not (XA.ndim == 2 and XA.shape[1:] == XB.shape[1:] and XA.dtype == XB.dtype and XA.size):
        return False
    shape = (len(XA), len(XB)) if len(inputs) == 2 else (len(XA) * (len(XA) - 1) // 2,)
    return all(each.shape == shape and each.size for each in given)


def _backward_route(
    XA: np.ndarray, m: int, metric: str, params: dict[str, Any], has_distances: bool
) -> BackwardRoute | None:
    forward = find_route(metric, XA, False, params)
    if forward is None or forward.needs_values or forward.dtype != XA.dtype:
        return None
    if not forward.spec.differentiable or forward.spec.is_too_steep(XA.dtype, params):
        return None
    # Making a route compiles it, in vain if the call is large and goes to a GPU.
    if forward.direct_ns(1, len(XA), m) > _MAX_NS[2]:
        return None
    wanted = XA.dtype, XA.shape[1], "xy", "auto", has_distances
    return cached(BackwardRoute, forward.metric, *wanted)


def short_backward(
    grad: Any, distances: Any, metric: Any, params: dict[str, Any], *inputs: Any
) -> tuple[np.ndarray, ...] | None:
    """The gradient of ``cdist`` by two inputs, or of ``pdist`` by one, or None."""
    given = [grad] if distances is None else [grad, distances]
    if type(metric) is not str or not _are_plain(inputs, given):
        return None
    XA, XB, is_condensed = inputs[0], inputs[-1], len(inputs) == 1
    n, m, route = len(XA), len(XB), _backward_route(XA, len(XB), metric, params, len(given) == 2)
    if route is None:
        return None
    duration = 2 * n * m * route.pair_ns + (n + m) * route.row_ns
    scratch = n * m * route.pair_bytes + (n + m) * route.row_bytes
    if duration > _MAX_NS[len(inputs)] or scratch > MAX_SCRATCH:
        return None
    pairs = [as_contiguous(each, XA.dtype) for each in given]
    if is_condensed:
        pairs = [unfolded(each[None], n, slice(0, n), slice(0, n), XA.dtype) for each in pairs]
    x = route.prepare(XA[None])
    y = x if is_condensed else route.prepare(XB[None])
    gradients = [np.empty(rows.shape, XA.dtype) for rows in inputs]

    def work(index: int) -> Iterator[int]:
        wrt = "yx" if is_condensed else "xy"[index]
        accumulators = route.loops[wrt[0]].new_accumulators(*(x, y)[index].shape)
        for side in wrt:
            route.add(side, x, y, accumulators, *pairs)
        with np.errstate(all="ignore"):
            gradients[index][...] = route.prepare.vjp(inputs[index][None], accumulators)
        yield 0

    run_tasks(work, range(len(inputs)), min(threads_for(duration, None), len(inputs)))
    return tuple(gradients)
