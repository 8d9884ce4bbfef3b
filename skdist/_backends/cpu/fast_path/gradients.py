"""The fast path for small backward passes, which run the engine's loops on one block."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from skdist._backends.cpu.backward import BackwardRoute, paired_gradient_loop, unfold
from skdist._backends.cpu.blocks import threads_for
from skdist._backends.cpu.fast_path.matrices import shortcut_for_paired
from skdist._backends.cpu.fast_path.shortcut import Shortcut, Vjp, find_shortcut
from skdist._core.requests import Condensed, Matrix, Paired
from skdist._inputs.operand import as_contiguous
from skdist._metrics import MetricArgument
from skdist._metrics.spec import Params
from skdist._utils.options import OptionValues
from skdist._utils.threads import Progress, run_tasks


def _is_float_array(value: object) -> bool:
    return type(value) is ndarray and value.dtype.kind == "f"


def _has_plain_gradient(path: Shortcut) -> bool:
    """Return whether the gradient needs neither a look at the values nor a wider dtype."""
    if not path.spec.differentiable or path.reads_values:
        return False
    return not path.spec.is_too_steep(path.dtype, path.binding.params)


def _paired_gradients(path: Shortcut, request: Vjp, X: ndarray, Y: ndarray) -> tuple[ndarray, ...]:
    """Return the gradients of the distances between paired rows."""
    prepare = path.route.prepare
    dtype = path.dtype
    grad = as_contiguous(request.grad.reshape(-1, 1), dtype)
    distances = as_contiguous(request.result.reshape(-1, 1), dtype)
    # The stages of an input are its rows before and after each step of the metric's preparation.
    as_one_item = (1, -1, X.shape[-1])
    x_stages = prepare.stages(as_contiguous(X.reshape(as_one_item), dtype))
    y_stages = prepare.stages(as_contiguous(Y.reshape(as_one_item), dtype))
    x, y = x_stages[-1], y_stages[-1]

    gradients = []
    for side in request.wrt:
        gradient = np.empty(x.shape, dtype)
        loop = path.binding.derive(paired_gradient_loop, side)
        # The loop takes each input with its tangent, which a first derivative does not read.
        loop(x, x, y, y, grad, distances, gradient)
        if prepare.steps:
            stages = x_stages if side == "x" else y_stages
            with np.errstate(all="ignore"):
                gradient = as_contiguous(prepare.vjp(stages, gradient), dtype)
        gradients.append(gradient.reshape(X.shape))
    return tuple(gradients)


def _as_block(values: ndarray, n: int, dtype: np.dtype) -> ndarray:
    """Return a number for each pair as a matrix. Condensed values fill its upper triangle."""
    values = as_contiguous(values, dtype)
    if values.ndim == 2:
        return values
    return unfold(values[None], n, slice(0, n), slice(0, n), dtype)


def _matrix_gradients(
    path: Shortcut, request: Vjp, X: ndarray, Y: ndarray, is_condensed: bool
) -> tuple[ndarray, ...] | None:
    """Return the gradients of ``cdist`` or ``pdist``, or None if one block would be too large."""
    n, m = len(X), len(Y)
    dtype = path.dtype
    has_distances = request.result is not None
    route = path.binding.derive(BackwardRoute, "xy", has_distances)
    # Every pair is visited twice: once for its row, and once for its column.
    duration = 2 * n * m * route.pair_ns + (n + m) * route.row_ns
    scratch_bytes = n * m * route.pair_bytes + (n + m) * route.row_bytes
    max_duration = path.min_threaded_ns if is_condensed else path.limits.max_two_gradients_ns
    if duration > max_duration or scratch_bytes > path.limits.max_scratch_bytes:
        return None

    grad = _as_block(request.grad, n, dtype)
    # Without distances the route computes its own, and never reads these.
    distances = _as_block(request.result, n, dtype) if has_distances else grad
    x_stages = route.prepare.stages(as_contiguous(X[None], dtype))
    y_stages = x_stages if is_condensed else route.prepare.stages(as_contiguous(Y[None], dtype))
    x, y = x_stages[-1], y_stages[-1]
    gradients = {side: np.empty(X.shape if side == "x" else Y.shape, dtype) for side in request.wrt}

    def fill_gradient(side: str, progress: Progress) -> None:
        stages = x_stages if side == "x" else y_stages
        # A row of pdist is the column of its pairs with earlier rows, and the row of the others.
        roles = "yx" if is_condensed else side
        accumulators = route.loops[roles[0]].new_accumulators(stages[-1].shape)
        for role in roles:
            route.accumulate(role, x, y, accumulators, grad, lambda: distances)
        with np.errstate(all="ignore"):
            gradients[side][...] = route.prepare.vjp(stages, accumulators)

    n_threads = min(threads_for(duration, path.binding.options.n_jobs), len(gradients))
    run_tasks(fill_gradient, request.wrt, n_threads)
    return tuple(gradients.values())


def vjp(
    request: Vjp,
    inputs: tuple[Any, ...],
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
    sklearn: bool,
) -> tuple[ndarray, ...] | None:
    """Return the gradient for each input in ``request.wrt``, or else None."""
    X, Y = inputs[0], inputs[-1]
    grad = request.grad
    distances = request.result
    if not _is_float_array(grad) or not grad.size:
        return None
    if distances is not None and not (_is_float_array(distances) and distances.shape == grad.shape):
        return None

    forward = request.request
    if type(forward) is Paired and len(inputs) == 2:
        path = shortcut_for_paired(X, Y, metric, params, options, sklearn)
        if path is None or not _has_plain_gradient(path):
            return None
        if distances is None or grad.shape != X.shape[:-1]:
            return None
        return _paired_gradients(path, request, X, Y)

    is_condensed = len(inputs) == 1
    if type(forward) is not (Condensed if is_condensed else Matrix):
        return None
    if not (_is_float_array(X) and _is_float_array(Y)):
        return None
    if X.ndim != 2 or X.shape[1:] != Y.shape[1:] or not X.size:
        return None
    n, m = len(X), len(Y)
    result_shape = (n * (n - 1) // 2,) if is_condensed else (n, m)
    if grad.shape != result_shape:
        return None
    path = find_shortcut(X, Y, X.shape[1], metric, sklearn, params, options)
    if path is None or not _has_plain_gradient(path):
        return None
    return _matrix_gradients(path, request, X, Y, is_condensed)
