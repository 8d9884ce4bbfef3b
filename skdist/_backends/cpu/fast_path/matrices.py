"""The fast path for distances in full: a matrix, a batch of matrices, or paired rows.

The smallest calls take about a microsecond, so ``matrix`` makes as few calls as it can for them,
and NumPy's names are imported one by one to save their look-up.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from numpy import empty, may_share_memory, ndarray

from skdist._backends.cpu.blocks import Limits, Workload, cut_matrix, threads_for
from skdist._backends.cpu.fast_path.shortcut import Shortcut, array_if_short_list, find_shortcut
from skdist._backends.cpu.routes.direct import DirectRoute, GuardedRoute
from skdist._backends.cpu.routes.guarded import choose_guarded, may_guard
from skdist._core.problem import CDIST, PAIRWISE, PDIST, Style
from skdist._core.requests import Condensed, Matrix, Paired
from skdist._core.results import warn_of_nan, zero_diagonal
from skdist._costs import costs
from skdist._metrics import MetricArgument
from skdist._metrics.spec import Params
from skdist._utils.chunking import Block
from skdist._utils.options import OptionValues
from skdist._utils.routes import RouteName, note_route, open_records
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.cpu.llvm.arguments import new_record
from skdist_kernels.cpu.sinks.base import StoreArguments
from skdist_kernels.layout import Layout

# A kernel reads a plain integer more quickly than a member of an enumeration.
_FULL = int(Layout.FULL)
_CONDENSED = int(Layout.CONDENSED)


def matrix(
    X: Any,
    Y: Any,
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
    out: Any,
    style: Style,
) -> ndarray | None:
    """Return the distances of ``cdist``, ``pdist`` or ``pairwise_distances``, or else None.

    ``style`` says which of the three it is. For one input, ``Y`` is ``X``.
    """
    if type(X) is not ndarray or type(Y) is not ndarray:
        has_one_input = Y is X
        X = array_if_short_list(X)
        Y = X if has_one_input else array_if_short_list(Y)
        if type(X) is not ndarray or type(Y) is not ndarray:
            return None
    shape: tuple[int, ...]
    try:
        n, n_features = X.shape
        if style is PDIST:
            m = n
            n_pairs = n * (n - 1) // 2
            shape = (n_pairs,)
            layout = _CONDENSED
        else:
            m, y_features = Y.shape
            if y_features != n_features:
                return None
            n_pairs = n * m
            shape = (n, m)
            layout = _FULL
    except ValueError:  # An input does not have two axes.
        return _batch(X, Y, metric, params, options, style) if out is None else None
    if not n_pairs or not n_features:
        return None
    path = find_shortcut(X, Y, n_features, metric, style is PAIRWISE, params, options)
    if path is None:
        return None

    is_tiny = n_pairs <= path.max_tiny_pairs
    if not is_tiny:
        duration = path.duration(n, m, n_pairs)
        is_brief = duration <= path.min_threaded_ns
        if not is_brief and _gains_from_engine(path, X, Y, style, duration):
            return None
    if out is None:
        out = empty(shape, path.dtype)
    elif not _is_plain_out(path, out, shape, X, Y):
        return None

    if path.takes_input_as_is and X.flags.carray and (Y is X or Y.flags.carray):
        x, y = X, Y
    else:
        only_load = n >= path.min_guarded_rows and _defers_preparation(path, n, m)
        rows = path.prepared(X, Y, style.names, only_load)
        if rows is None:
            return None
        x, y = rows

    if is_tiny:
        # The zeros say that the rows are not paired, and that the block starts at row 0 and
        # column 0. Naming them, as DirectRoute.store does, would add a fifth to the time.
        path.pair_loop((x, y, path.param_buffer, 0, 0, 0, out, layout, n))
    else:
        whole = new_record(StoreArguments, (0, 0, out, layout, n))
        if is_brief and n < path.min_guarded_rows and n * m < path.min_rescaled_pairs:
            path.route.store(x, y, whole)
        else:
            _store_by_fastest_route(path, x, y, whole, duration)

    if open_records:
        note_route(RouteName.FAST_PATH)
        if is_tiny:
            note_route(RouteName.PAIR_LOOP)
    if style is PAIRWISE:
        if Y is X and path.spec.zero_diagonal:
            zero_diagonal(out)
        if path.spec.nan_cause:
            warn_of_nan(path.spec, may_hold_nan=False, distances=out)
    return out


def _is_plain_out(
    path: Shortcut, out: object, shape: tuple[int, ...], X: ndarray, Y: ndarray
) -> bool:
    """Return whether it is clear at a glance that ``out`` can take the result."""
    if type(out) is not ndarray or out.shape != shape or out.dtype != path.dtype:
        return False
    return out.flags.carray and not (may_share_memory(out, X) or may_share_memory(out, Y))


def _gains_from_engine(
    path: Shortcut, X: ndarray, Y: ndarray, style: Style, duration: float
) -> bool:
    """Return whether a job that is long enough for several threads is better left to the engine."""
    n, m = X.shape[-2], Y.shape[-2]
    limits = path.limits
    if duration > limits.max_threaded_ns:
        return True
    # The engine prepares rows on all its threads. Here one thread prepares them all beforehand.
    needs_preparing = path.converts_rows or not (X.flags.carray and Y.flags.carray)
    if needs_preparing and n * m < (n + m) * limits.min_prepared_row_pairs:
        return True
    if path.route.scratch_bytes(n, m) > limits.max_scratch_bytes:
        return True
    # The engine computes only half of a symmetric matrix. Equal last rows are a hint of one.
    return style is not PDIST and n == m and not (X[-1] != Y[-1]).any()


def _defers_preparation(path: Shortcut, n: int, m: int) -> bool:
    """Return whether the call tries a guarded route that prepares the rows as it packs them."""
    prepare = path.route.prepare
    method = path.binding.options.method
    return prepare.deferred is not None and may_guard(prepare, method, 1, n, m)


def _store_by_fastest_route(
    path: Shortcut, x: ndarray, y: ndarray, whole: StoreArguments, duration: float
) -> None:
    """Fill a matrix by the route that the engine would choose.

    The rows are prepared, or only loaded if ``_defers_preparation``.
    """
    n, m = len(x), len(y)
    prepare = path.route.prepare
    options = path.binding.options
    guarded = choose_guarded(prepare, options.method, n, m, x.__getitem__, y.__getitem__)
    if guarded is None and _defers_preparation(path, n, m):
        has_one_input = y is x
        x = prepare.of_array(x)
        y = x if has_one_input else prepare.of_array(y)
    _store(path, guarded or path.route, x, y, whole, threads_for(duration, options.n_jobs))


def _store(
    path: Shortcut,
    route: DirectRoute | GuardedRoute,
    x: ndarray,
    y: ndarray,
    whole: StoreArguments,
    n_threads: int,
) -> None:
    """Fill the output of ``whole``, for rows of shape (n, width) or (items, n, width)."""
    if n_threads == 1:
        route.store(x, y, whole)
        return

    def store_block(block: Block, progress: Progress) -> None:
        items, rows, columns = block
        if x.ndim == 2:
            x_block, y_block = x[rows], y[columns]
            out = whole.out
        else:
            x_block, y_block = x[items][:, rows], y[items][:, columns]
            out = whole.out[items]
        arguments = StoreArguments(rows.start, columns.start, out, whole.layout, whole.n)
        route.store(x_block, y_block, arguments)

    shape = (*x.shape[:-1], y.shape[-2])
    blocks = _blocks_for_threads(path.workload, shape, whole.layout == _CONDENSED, n_threads)
    run_tasks(store_block, blocks, n_threads)


@lru_cache(maxsize=64)
def _blocks_for_threads(
    workload: Workload, shape: tuple[int, ...], is_triangle: bool, n_threads: int
) -> tuple[Block, ...]:
    """Cut matrices of shape (..., n, m), or their upper triangles, as the engine cuts them.

    The result is cached, because the cutting would add a twentieth to the shortest threaded call.
    """
    batch = shape[:-2]
    n, m = shape[-2:]
    n_items = math.prod(batch)
    n_pairs = n_items * (n * m // 2 if is_triangle else n * m)
    # The job is brief and its rows are ready, so only a thread's share of the pairs limits a block.
    limits = Limits(
        n_threads=n_threads,
        budget=costs().fast_path.max_scratch_bytes,
        side=n_items * max(n, m),
        pairs=math.ceil(n_pairs / n_threads),
    )
    return tuple(cut_matrix(workload, limits, batch, slice(0, n), m, is_triangle))


def _batch(
    X: ndarray,
    Y: ndarray,
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
    style: Style,
) -> ndarray | None:
    """Return the matrices of ``cdist`` or ``pdist`` for one batch axis, or else None."""
    if style.sklearn or X.ndim != 3 or Y.ndim != 3:
        return None
    n_items, n, n_features = X.shape
    m = Y.shape[1]
    n_pairs = n * (n - 1) // 2 if style is PDIST else n * m
    if Y.shape != (n_items, m, n_features) or not n_pairs or not X.size:
        return None
    path = find_shortcut(X, Y, n_features, metric, style.sklearn, params, options)
    if path is None:
        return None
    # Estimated parameters and the centre of a guarded form differ from item to item.
    checked = path.binding.options
    if path.spec.fitter or may_guard(path.route.prepare, checked.method, n_items, n, m):
        return None

    duration = n_items * (path.duration(n, m, n_pairs) + costs().blocks.item_ns)
    n_threads = 1
    if duration > path.min_threaded_ns:
        n_threads = threads_for(duration, checked.n_jobs)
        has_few_items = n_items < n_threads * path.limits.min_thread_items
        if has_few_items or _gains_from_engine(path, X, Y, style, duration):
            return None
    rows = path.prepared(X, Y, style.names)
    if rows is None:
        return None

    x, y = rows
    if style is PDIST:
        out = empty((n_items, n_pairs), path.dtype)
        whole = StoreArguments(0, 0, out[:, None], _CONDENSED, n)
    else:
        out = empty((n_items, n, m), path.dtype)
        whole = StoreArguments(0, 0, out, _FULL, n)
    _store(path, path.route, x, y, whole, n_threads)
    note_route(RouteName.FAST_PATH)
    return out


def whole_matrix(
    request: Matrix,
    inputs: tuple[Any, ...],
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
    sklearn: bool,
) -> ndarray | None:
    """Return all the distances between the inputs, or else None."""
    if request.rows is not None:
        return None
    style = PAIRWISE if sklearn else CDIST
    return matrix(inputs[0], inputs[-1], metric, params, options, None, style)


def condensed(
    request: Condensed,
    inputs: tuple[Any, ...],
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
    sklearn: bool,
) -> ndarray | None:
    """Return the condensed distances of one input, under SciPy's conventions, or else None."""
    if sklearn:
        return None
    return matrix(inputs[0], inputs[0], metric, params, options, None, PDIST)


def shortcut_for_paired(
    X: Any, Y: Any, metric: MetricArgument, params: Params, options: OptionValues, sklearn: bool
) -> Shortcut | None:
    """Return the shortcut for a brief job on two arrays of one shape, or else None."""
    if type(X) is not ndarray or type(Y) is not ndarray:
        return None
    if X.shape != Y.shape or X.ndim < 2 or not X.size:
        return None
    n_features = X.shape[-1]
    path = find_shortcut(X, Y, n_features, metric, sklearn, params, options)
    if path is None:
        return None
    if X.ndim > 2 and path.spec.fitter:
        return None  # Such a metric treats each batch item by itself.
    n_pairs = X.size // n_features
    is_brief = path.duration(n_pairs, n_pairs, n_pairs) <= path.min_threaded_ns
    return path if is_brief else None


def paired(
    request: Paired,
    inputs: tuple[Any, ...],
    metric: MetricArgument,
    params: Params,
    options: OptionValues,
    sklearn: bool,
) -> ndarray | None:
    """Return the distance from each row of one input to the same row of the other, or else None."""
    X, Y = inputs[0], inputs[-1]
    path = shortcut_for_paired(X, Y, metric, params, options, sklearn)
    if path is None:
        return None
    n_features = X.shape[-1]
    rows = path.prepared(X.reshape(-1, n_features), Y.reshape(-1, n_features), PAIRWISE.names)
    if rows is None:
        return None
    x, y = rows
    out = empty(X.shape[:-1], path.dtype)
    path.route.paired(x, y, out.reshape(-1, 1))
    if sklearn and path.spec.nan_cause:
        warn_of_nan(path.spec, may_hold_nan=False, distances=out.reshape(-1))
    return out
