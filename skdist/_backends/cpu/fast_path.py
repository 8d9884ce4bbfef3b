"""A fast path for small calls on plain arrays, where the general one would take most of the time.

It gives the same bits as the general path, and leaves to it anything unusual, errors included.
The smallest calls take two microseconds, so every step here counts.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from numpy import arange, empty, may_share_memory, ndarray

from skdist._backends.common.expanded import MIN_GUARDED_ROWS
from skdist._backends.cpu.blocks import MIN_THREADED_NS, threads_for
from skdist._backends.cpu.short_route import ShortRoute, is_read_plainly, short_route
from skdist._inputs.arrays import as_array
from skdist._inputs.dask_array import is_dask
from skdist._metrics import find_spec
from skdist._utils.cache_keys import is_cacheable, to_cache_key
from skdist._utils.options import FLOAT64
from skdist._utils.scans import all_finite
from skdist_kernels.cpu.selections import Nearest
from skdist_kernels.cpu.sort_loop import sort_loop
from skdist_kernels.layout import Layout

_FULL, _CONDENSED = int(Layout.FULL), int(Layout.CONDENSED)
_MAX_LIST, _MAX_CONVERTED, _MAX_COPIED = 64, 2**16, 2**15
_MAX_KEPT = 10_000  # Listing so many neighbours is worth a second thread.
_MIN_ITEMS_A_THREAD = 8  # With fewer, whole items would not share out evenly.

_plain_route = lru_cache(maxsize=256)(short_route)
_route_with = lru_cache(maxsize=64, typed=True)(short_route)  # squared=1 is not squared=True.


def _converted_call(XA: Any, XB: Any, metric: str, params: dict[str, Any]) -> ndarray | None:
    """For a short list, as in ``cdist([point], rows)``, or for arrays of two dtypes."""
    given = [XA] if XB is None else [XA, XB]
    for each in given:
        is_short_list = type(each) is list and len(each) <= _MAX_LIST and not is_dask(each)
        if not (is_short_list or type(each) is ndarray):
            return None
    try:
        arrays, spec = [as_array(each, "") for each in given], find_spec(metric)
    except (TypeError, ValueError):
        return None
    if not all(type(each) is ndarray and is_read_plainly(each.dtype) for each in arrays):
        return None
    if arrays[0].dtype != arrays[-1].dtype:
        if spec.check_input or spec.encode:
            return None
        if any(a.size > _MAX_CONVERTED and a.dtype != FLOAT64 for a in arrays):
            return None
        arrays = [each.astype(FLOAT64, copy=False) for each in arrays]
    return short_call(arrays[0], None if XB is None else arrays[1], metric, params)


def find_route(metric: str, X: ndarray, sklearn: bool, params: dict[str, Any]) -> ShortRoute | None:
    try:
        keys = to_cache_key(params)
        return (
            _route_with(metric, X.dtype, X.shape[-1], sklearn, **keys)
            if is_cacheable(keys)
            else None
        )
    except (TypeError, ValueError):
        return None


def _batched_call(
    XA: ndarray, XB: ndarray | None, metric: str, params: dict[str, Any]
) -> ndarray | None:
    Y = XA if XB is None else XB
    route = find_route(metric, XA, False, params)
    if route is None or route.needs_values or Y.ndim != 3 or Y.shape[::2] != XA.shape[::2]:
        return None
    n_items, n, m = len(XA), XA.shape[1], Y.shape[1]
    duration, n_threads = route.direct_ns(n_items, n, m), 1
    if duration > MIN_THREADED_NS:
        if not route.can_share_out(XA, XB, duration):
            return None
        n_threads = threads_for(duration, None)
        if n_items < n_threads * _MIN_ITEMS_A_THREAD:
            return None
    x = route.direct.prepare(XA)
    if XB is None:
        out = empty((n_items, n * (n - 1) // 2), route.dtype)
        y, sink = x, (0, 0, out[:, None], _CONDENSED, n)
    else:
        out = empty((n_items, n, m), route.dtype)
        y, sink = route.direct.prepare(XB), (0, 0, out, _FULL, n)
    if n_threads == 1:
        route.direct.store(x, y, sink)
    else:
        route.fill_items(x, y, sink, n_threads)
    return out


def short_search(
    X: Any, Y: Any, k: Any, metric: Any, params: dict[str, Any]
) -> tuple[ndarray, ndarray] | None:
    """``kneighbors``, or None if the call must go the general path."""
    references, skip_self = (X, 1) if Y is None else (Y, 0)
    if not (type(X) is type(references) is ndarray and type(metric) is str and type(k) is int):
        return None
    if not (X.ndim == 2 and X.size and X.shape[1:] == references.shape[1:]):
        return None
    n, m, route = len(X), len(references), find_route(metric, X, True, params)
    if route is None or route.needs_values or route.spec.nan_cause:
        return None
    if route.direct_ns(1, n, m) > MIN_THREADED_NS:
        return None
    if not 0 < k <= m - skip_self or n * k > _MAX_KEPT:
        return None
    for rows in (X,) if Y is None else (X, Y):
        if not (rows.dtype == route.dtype and rows.flags.carray and all_finite(rows.ravel(), 1)):
            return None
    lists, prepare = Nearest.new_lists(n, k, route.dtype), route.direct.prepare
    x = prepare(X)
    route.direct.feed(x, x if Y is None else prepare(Y), Nearest, (0, 0, *lists, 0, skip_self))
    if k > Nearest.MAX_SORTED:
        distances, indices = (each.ravel() for each in lists)
        sort_loop(route.dtype, indices.dtype)(distances, indices, arange(n + 1) * k)
    return lists


def short_call(XA: Any, XB: Any, metric: Any, params: dict[str, Any]) -> ndarray | None:
    """``cdist``, or ``pdist`` if ``XB`` is None; None if the call must go the general path."""
    if type(metric) is not str:
        return None
    other = XA if XB is None else XB
    if not (type(XA) is type(other) is ndarray and XA.dtype == other.dtype):
        return _converted_call(XA, XB, metric, params)
    if XA.ndim == 3:
        return _batched_call(XA, XB, metric, params)
    try:
        n, width = XA.shape
        if XB is None:
            m, n_pairs = n, n * (n - 1) // 2
        else:
            m, other_width = XB.shape
            n_pairs = n * m
            if other_width != width:
                return None
        if params:
            route = find_route(metric, XA, False, params)
        else:
            route = _plain_route(metric, XA.dtype, width)
    except (TypeError, ValueError):
        return None
    if route is None:
        return None
    is_tiny, direct = 0 < n_pairs <= route.max_tiny, route.direct
    if not is_tiny:
        duration = n_pairs * direct.pair_ns + (n + m) * direct.row_ns
        if duration > MIN_THREADED_NS and not route.can_share_out(XA, XB, duration):
            return None
    prepare, prepare_any = route.prepare, direct.prepare
    if route.needs_values:
        inputs = {"X": XA} if XB is None else {"XA": XA, "XB": XB}
        if not route.admits(params, **inputs):
            return None
        if route.spec.samples_references and m:
            prepare = prepare_any = route.preparation_for(other)
    x = (prepare(XA) if prepare else XA) if XA.flags.carray else prepare_any(XA)
    if XB is None:
        y, out, layout = x, empty(n_pairs, route.dtype), _CONDENSED
    else:
        y = (prepare(XB) if prepare else XB) if XB.flags.carray else prepare_any(XB)
        out, layout = empty((n, m), route.dtype), _FULL
    if is_tiny:
        route.pair_loop((x, y, route.param_buffer, 0, 0, 0, out, layout, n))
    elif duration <= MIN_THREADED_NS and n < MIN_GUARDED_ROWS:
        direct.store(x, y, (0, 0, out, layout, n))
    else:
        route.fill(x, y, out, duration)
    return out


def short_call_into(
    out: Any, XA: Any, XB: Any, metric: Any, params: dict[str, Any]
) -> ndarray | None:
    """:func:`short_call`, for a result so small that a copy to ``out`` costs next to nothing."""
    if not (type(out) is ndarray and out.flags.carray and out.size <= _MAX_COPIED):
        return None
    for rows in (XA,) if XB is None else (XA, XB):
        if type(rows) is not ndarray or rows.dtype != out.dtype or may_share_memory(rows, out):
            return None
    result = short_call(XA, XB, metric, params)
    if result is None or result.shape != out.shape or result.dtype != out.dtype:
        return None
    out[...] = result
    return out
