"""The fast path, for small calls on plain arrays, where validation would take most of the time.

It uses the binding and the routes of the general path, and gives each thread one block. Each
function returns None for whatever is unusual, large or wrong, and the general path takes over.
``options`` are the arguments of ``check_options``. The smallest calls take about a microsecond, so
every step here counts.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from numpy import arange, empty, errstate, may_share_memory, ndarray

from skdist._backends.common import expanded
from skdist._backends.cpu.backward import BackwardRoute, paired_gradient_loop, unfold
from skdist._backends.cpu.blocks import MIN_THREADED_NS, threads_for
from skdist._backends.cpu.routes.direct import ITEM_NS
from skdist._backends.cpu.search.index import Index
from skdist._backends.cpu.shortcut import MAX_SCRATCH, Shortcut, find_shortcut
from skdist._core.binding import result_dtype
from skdist._core.problem import CDIST, PAIRWISE, PDIST, Style
from skdist._core.references import PreparedReferences
from skdist._core.requests import Condensed, Matrix, Paired, Request
from skdist._core.results import warn_of_nan, zero_diagonal
from skdist._core.searches import KNearest
from skdist._inputs.arrays import as_array
from skdist._inputs.dask_array import is_dask
from skdist._inputs.operand import DenseOperand, as_contiguous
from skdist._metrics.spec import Params
from skdist._utils.options import FLOAT32, FLOAT64
from skdist._utils.routes import RouteName, note_route, open_records
from skdist._utils.threads import run_yielding_tasks
from skdist_kernels.cpu.search.sort_loop import sort_loop
from skdist_kernels.cpu.sinks.base import StoreArguments
from skdist_kernels.cpu.sinks.selections import ALL_COLUMNS, NEAREST, NearestArguments
from skdist_kernels.layout import Layout

_FULL, _CONDENSED = int(Layout.FULL), int(Layout.CONDENSED)
_MAX_LIST_ROWS, _MIN_ITEMS_A_THREAD = 64, 8
_MAX_NEIGHBOURS = 10_000  # Listing more is faster on two threads.
_new = tuple.__new__  # It makes a named tuple in half the time.


def _as_array(value: Any) -> Any:
    """Convert a short list of rows, as in ``cdist([point], rows)``."""
    if type(value) is list and len(value) <= _MAX_LIST_ROWS and not is_dask(value):
        with contextlib.suppress(TypeError, ValueError):
            return as_array(value, "")
    return value


def _is_plain_out(out: Any, shape: tuple[int, ...], dtype: Any, X: ndarray, Y: ndarray) -> bool:
    if not (type(out) is ndarray and out.shape == shape and out.dtype == dtype):
        return False
    return out.flags.carray and not (may_share_memory(out, X) or may_share_memory(out, Y))


def _even_blocks(x: ndarray, y: ndarray, whole: StoreArguments, count: int) -> list[Any]:
    """The rows, the columns and the sink's arguments of blocks with about as many pairs each."""
    n, m, (_, _, out, layout, side) = len(x), len(y), whole
    shares = [part / count for part in range(count + 1)]
    if layout == _CONDENSED and x.ndim == 2:
        edges = pairwise(round(n - n * math.sqrt(1 - share)) for share in shares)
        return [(x[a:b], y[a:], StoreArguments(a, a, out, layout, side)) for a, b in edges]
    if n < m // 4:
        edges = pairwise(round(m * share) for share in shares)
        return [(x, y[a:b], StoreArguments(0, a, out)) for a, b in edges]
    edges = pairwise(round(n * share) for share in shares)
    if x.ndim == 2:
        return [(x[a:b], y, StoreArguments(a, 0, out)) for a, b in edges]
    return [(x[a:b], y[a:b], StoreArguments(0, 0, out[a:b], layout, side)) for a, b in edges]


def _store(route: Any, x: ndarray, y: ndarray, whole: StoreArguments, n_threads: int) -> None:
    def work(block: tuple[Any, ...]) -> Iterator[int]:
        route.store(*block)
        yield 0

    if n_threads == 1:
        route.store(x, y, whole)
    else:
        run_yielding_tasks(work, _even_blocks(x, y, whole, n_threads), n_threads)


def _batch(
    X: ndarray, Y: ndarray, metric: Any, params: Params, options: Any, style: Style
) -> ndarray | None:
    if style.sklearn or not (X.ndim == Y.ndim == 3 and X.size and Y.size):
        return None
    (n_items, n, width), m = X.shape, Y.shape[1]
    path = find_shortcut(X, Y, width, metric, False, params, options)
    if path is None or path.spec.fitter:
        return None
    n_pairs, n_threads = n * (n - 1) // 2 if style is PDIST else n * m, 1
    if X.shape[::2] != Y.shape[::2] or not n_pairs or path.guarded(n_items, n, m):
        return None
    duration = n_items * (path.duration(n, m, n_pairs) + ITEM_NS)
    if duration > MIN_THREADED_NS:
        n_threads = threads_for(duration, path.binding.options.n_jobs)
        if n_items < n_threads * _MIN_ITEMS_A_THREAD or not path.can_share(X, Y, style, duration):
            return None
    rows = path.prepared(X, Y, style.names)
    if rows is None:
        return None
    out = empty((n_items, n_pairs) if style is PDIST else (n_items, n, m), path.dtype)
    target, layout = (out[:, None], _CONDENSED) if style is PDIST else (out, _FULL)
    _store(path.route, rows[0], rows[1], StoreArguments(0, 0, target, layout, n), n_threads)
    note_route(RouteName.FAST_PATH)
    return out


def matrix(
    X: Any, Y: Any, metric: Any, params: Params, options: Any, out: Any, style: Style
) -> ndarray | None:
    """The distances, which are condensed for ``PDIST``."""
    if not (type(X) is type(Y) is ndarray):
        X, Y = (_as_array(X),) * 2 if Y is X else (_as_array(X), _as_array(Y))
        if not (type(X) is type(Y) is ndarray):
            return None
    shape: Any
    try:
        n, width = X.shape
        if style is PDIST:
            m, layout = n, _CONDENSED
            shape = n_pairs = n * (n - 1) // 2
        else:
            m, other_width = Y.shape
            shape, n_pairs, layout = (n, m), n * m if other_width == width else 0, _FULL
    except ValueError:
        return _batch(X, Y, metric, params, options, style) if out is None else None
    path = find_shortcut(X, Y, width, metric, style is PAIRWISE, params, options)
    if path is None or not n_pairs or not width:
        return None
    is_tiny = n_pairs <= path.max_tiny
    if not is_tiny:
        duration = path.duration(n, m, n_pairs)
        if duration > MIN_THREADED_NS and not path.can_share(X, Y, style, duration):
            return None
    if out is None:
        out = empty(shape, path.dtype)
    elif not _is_plain_out(out, (shape,) if style is PDIST else shape, path.dtype, X, Y):
        return None
    if path.is_ready and X.flags.carray and (Y is X or Y.flags.carray):
        x, y = X, Y
    elif rows := path.prepared(X, Y, style.names, n >= expanded.MIN_ROWS and path.defers(n, m)):
        x, y = rows
    else:
        return None
    if is_tiny:  # Naming the sink's arguments would add a fifth to the time.
        path.pair_loop((x, y, path.param_buffer, 0, 0, 0, out, layout, n))
    elif duration <= MIN_THREADED_NS and n < expanded.MIN_ROWS:
        path.route.store(x, y, _new(StoreArguments, (0, 0, out, layout, n)))
    else:
        n_threads = threads_for(duration, path.binding.options.n_jobs)
        _store(*path.fastest(x, y), StoreArguments(0, 0, out, layout, n), n_threads)
    if open_records:
        note_route(RouteName.FAST_PATH)
        if is_tiny:
            note_route(RouteName.PAIR_LOOP)
    if style is PAIRWISE:
        if Y is X and path.spec.zero_diagonal:
            zero_diagonal(out)
        if path.spec.nan_cause:
            warn_of_nan(path.spec, False, out)
    return out


def nearest(
    X: Any, Y: Any, k: Any, skip_self: bool, metric: Any, params: Params, options: Any
) -> tuple[ndarray, ndarray] | None:
    """The distances and indices of each row's k nearest."""
    if not (type(X) is type(Y) is ndarray and type(k) is int and X.ndim == 2 and X.size):
        return None
    path = find_shortcut(X, Y, X.shape[1], metric, True, params, options)
    if path is None or X.shape[1:] != Y.shape[1:]:
        return None
    n, m = len(X), len(Y)
    is_brief = path.duration(n, m, n * m) <= MIN_THREADED_NS and n * k <= _MAX_NEIGHBOURS
    if not (is_brief and 0 < k <= m - skip_self):
        return None
    rows = path.prepared(X, Y, PAIRWISE.names)
    if rows is None:
        return None
    lists = NEAREST.new_lists(n, k, path.dtype)
    path.route.feed(rows[0], rows[1], NEAREST, NearestArguments(0, 0, *lists, 0, skip_self))
    return _finished(path, *lists)


def _finished(path: Shortcut, distances: ndarray, indices: ndarray) -> tuple[ndarray, ndarray]:
    n, k = distances.shape
    if k > NEAREST.MAX_SORTED:
        starts = arange(n + 1, dtype=indices.dtype) * k
        sort_loop(path.dtype, indices.dtype)(distances.ravel(), indices.ravel(), starts)
    if path.spec.nan_cause:
        warn_of_nan(path.spec, False, distances)
    note_route(RouteName.FAST_PATH)
    return distances, indices


def nearest_fitted(
    X: Any,
    references: PreparedReferences,
    k: int,
    allowed: ndarray | None,
    metric: Any,
    params: Params,
    options: Any,
) -> tuple[ndarray, ndarray] | None:
    """The k nearest among the ``allowed`` references, of which there are enough, by their index."""
    X, y = _as_array(X), references.operand
    if not (type(X) is ndarray and X.ndim == 2 and X.size and isinstance(y, DenseOperand)):
        return None
    n, width = X.shape
    if width != y.n_features or not 0 < k <= y.n_rows or (X.dtype == bool) != (y.dtype == bool):
        return None
    if options[0] is None:
        options = result_dtype(None, X.dtype, y.dtype), *options[1:]
    if X.dtype != options[0] and X.dtype.kind == "f" and options[0] in (FLOAT32, FLOAT64):
        X = as_contiguous(X, FLOAT32 if options[0] == FLOAT32 else FLOAT64)
    path = find_shortcut(X, X, width, metric, True, params, options)
    if path is None or path.spec.encode or path.spec.samples_references:
        return None
    index = Index.of(path.binding, references)
    if index.n_rows != y.n_rows and not index.update_if_earned(n):
        return None
    # A lone query in an index cannot share its work among threads.
    if (n - index.is_pruning) * index.query_ns > MIN_THREADED_NS:
        return None
    rows = path.prepared(X, X, PAIRWISE.names)
    if rows is None:
        return None
    lists = NEAREST.new_lists(n, k, path.dtype)
    arguments = NearestArguments(0, 0, *lists, 0, 0, ALL_COLUMNS if allowed is None else allowed)
    for segment in index.segments:
        for _ in segment.scan(rows[0], NEAREST, arguments, k):
            pass
    return _finished(path, *lists)


def _for_paired(X: Any, Y: Any, metric: Any, params: Params, options: Any) -> Shortcut | None:
    """The shortcut for a brief job on two arrays of one shape."""
    if not (type(X) is type(Y) is ndarray and X.shape == Y.shape and X.ndim >= 2 and X.size):
        return None
    path = find_shortcut(X, Y, X.shape[-1], metric, True, params, options)
    if path is None or (X.ndim > 2 and path.spec.fitter):
        return None
    n = X.size // X.shape[-1]
    return path if path.duration(n, n, n) <= MIN_THREADED_NS else None


def paired(X: Any, Y: Any, metric: Any, params: Params, options: Any) -> ndarray | None:
    """The distance from each row to its partner."""
    if (path := _for_paired(X, Y, metric, params, options)) is None:
        return None
    shape = -1, X.shape[-1]
    rows = path.prepared(X.reshape(shape), Y.reshape(shape), PAIRWISE.names)
    if rows is None:
        return None
    out = empty(X.shape[:-1], path.dtype)
    path.route.paired(rows[0], rows[1], out.reshape(-1, 1))
    warn_of_nan(path.spec, False, out.reshape(-1))
    note_route(RouteName.FAST_PATH)
    return out


def _has_plain_gradient(path: Shortcut, params: Params) -> bool:
    spec = path.spec
    return spec.differentiable and not (path.reads_values or spec.is_too_steep(path.dtype, params))


def paired_gradients(
    wrt: str, grad: Any, distances: Any, inputs: Any, metric: Any, params: Params, options: Any
) -> tuple[ndarray, ...] | None:
    """The gradients of :func:`paired`, from a ``grad`` and distances of its result's shape."""
    path = _for_paired(inputs[0], inputs[1], metric, params, options)
    if path is None or not _has_plain_gradient(path, params):
        return None
    if not all(type(each) is ndarray and each.dtype.kind == "f" for each in (grad, distances)):
        return None
    prepare, dtype, shape, results = path.route.prepare, path.dtype, inputs[0].shape, []
    pairs = [as_contiguous(each.reshape(-1, 1), dtype) for each in (grad, distances)]
    stages = [
        prepare.stages(as_contiguous(rows.reshape(1, -1, shape[-1]), dtype)) for rows in inputs
    ]
    x, y = stages[0][-1], stages[1][-1]
    for side in wrt:
        gradient = empty(x.shape, dtype)
        path.binding.derive(paired_gradient_loop, side)(x, x, y, y, *pairs, gradient)
        if prepare.steps:
            with errstate(all="ignore"):
                gradient = as_contiguous(prepare.vjp(stages[side == "y"], gradient), dtype)
        results.append(gradient.reshape(shape))
    note_route(RouteName.FAST_PATH)
    return tuple(results)


def gradients(
    grad: Any,
    distances: Any,
    inputs: tuple[Any, ...],
    metric: Any,
    params: Params,
    options: Any,
    wrt: str = "xy",
    sklearn: bool = False,
) -> tuple[ndarray, ...] | None:
    """The gradients of cdist for two inputs, or of pdist for one. Each takes one thread."""
    pairs = [grad] if distances is None else [grad, distances]
    if not all(type(each) is ndarray and each.dtype.kind == "f" for each in (*inputs, *pairs)):
        return None
    X, Y, is_condensed = inputs[0], inputs[-1], len(inputs) == 1
    is_matching = X.ndim == 2 and X.shape[1:] == Y.shape[1:]
    path = (
        find_shortcut(X, Y, X.shape[1], metric, sklearn, params, options) if is_matching else None
    )
    if path is None or not _has_plain_gradient(path, params):
        return None
    n, m, dtype = len(X), len(Y), path.dtype
    shape = (n * (n - 1) // 2,) if is_condensed else (n, m)
    if not (X.size and grad.size and all(each.shape == shape for each in pairs)):
        return None
    route = path.binding.derive(BackwardRoute, "xy", distances is not None)
    duration = 2 * n * m * route.pair_ns + (n + m) * route.row_ns
    scratch = n * m * route.pair_bytes + (n + m) * route.row_bytes
    if duration > MIN_THREADED_NS * len(inputs) ** 2 or scratch > MAX_SCRATCH:
        return None
    pairs = [as_contiguous(each, dtype) for each in pairs]
    if is_condensed:
        pairs = [unfold(each[None], n, slice(0, n), slice(0, n), dtype) for each in pairs]
    stages = [route.prepare.stages(as_contiguous(rows[None], dtype)) for rows in inputs]
    wanted = [index for index in range(len(inputs)) if "xy"[index] in wrt]
    results = {index: empty(inputs[index].shape, dtype) for index in wanted}

    def work(index: int) -> Iterator[int]:
        x, y, roles = stages[0][-1], stages[-1][-1], "yx" if is_condensed else "xy"[index]
        accumulators = route.loops[roles[0]].new_accumulators(stages[index][-1].shape)
        for role in roles:
            route.accumulate(role, x, y, accumulators, pairs[0], lambda: pairs[-1])
        with errstate(all="ignore"):
            results[index][...] = route.prepare.vjp(stages[index], accumulators)
        yield 0

    n_threads = min(threads_for(duration, path.binding.options.n_jobs), len(wanted))
    run_yielding_tasks(work, wanted, n_threads)
    note_route(RouteName.FAST_PATH)
    return tuple(results.values())


class Vjp(NamedTuple):
    """Asks for the gradients of the result of ``request`` for the inputs in ``wrt``."""

    request: Request
    wrt: str
    grad: Any
    result: Any


def run(
    request: Request | Vjp,
    inputs: tuple[Any, ...],
    metric: Any,
    params: Params,
    options: tuple[Any, ...],
    sklearn: bool,
) -> Any:
    """Return the result of a request, or None if the general path must compute it."""
    x, y = inputs[0], inputs[-1]
    if isinstance(request, Vjp):
        forward, wrt, grad, result = request
        if type(forward) is Paired:
            return paired_gradients(wrt, grad, result, inputs, metric, params, options)
        if type(forward) is (Condensed if len(inputs) == 1 else Matrix):
            return gradients(grad, result, inputs, metric, params, options, wrt, sklearn)
    elif type(request) is Paired:
        return paired(x, y, metric, params, options)
    elif type(request) is KNearest and request.filter.allowed is None:
        return nearest(x, y, request.k, request.filter.skip_self, metric, params, options)
    elif type(request) is Condensed:
        return matrix(x, x, metric, params, options, None, PDIST)
    elif type(request) is Matrix:
        return matrix(x, y, metric, params, options, None, PAIRWISE if sklearn else CDIST)
    return None
