"""A short way for small calls on plain arrays, where the general one would take most of the time.

It gives the same bits as the general way, and leaves to it anything unusual, errors included.
The smallest calls take two microseconds, so every step here counts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy import empty, ndarray

from skdist._cpu.blocks import SHORTEST_THREADED_NS, worthwhile_threads
from skdist._cpu.direct import FEWEST_TILED_PAIRS, DirectRoute
from skdist._cpu.guarded import GuardedRoute
from skdist._metrics import find_record
from skdist._metrics.record import Context, MetricRecord, Recipe
from skdist._operands import DenseOperand
from skdist._options import FLOAT32, FLOAT64, MIB
from skdist._product_form import FEWEST_GUARDED_ROWS, guarded_formula, trial_rows
from skdist._threads import count_threads, run_tasks
from skdist_kernels.layout import Layout

_FULL, _CONDENSED = int(Layout.FULL), int(Layout.CONDENSED)
_LONGEST_NS, _FEWEST_PAIRS_A_ROW = 8_000_000, 100
_MOST_SCRATCH = 4 * MIB
"""This way does not look up ``working_memory``, so it keeps well within the bound's own margin."""


class _ShortRoute:
    """All that can be decided before the rows are known."""

    __slots__ = (
        "check_values",
        "direct",
        "dtype",
        "most_tiny",
        "pair_loop",
        "prepare",
        "recipe",
        "table",
    )

    def __init__(self, record: MetricRecord, recipe: Recipe, given: np.dtype, width: int) -> None:
        self.recipe, self.dtype = recipe, _result_dtype(given)
        self.direct = direct = DirectRoute(recipe, self.dtype, width)
        self.table, self.pair_loop = direct.table, self._first_call
        has_checks = record.admit is not None or record.non_negative_input
        self.check_values = record.check_values if has_checks else None
        self.prepare = direct.prepare.for_c_order(given)
        affordable = SHORTEST_THREADED_NS / (direct.pair_ns + 2 * direct.row_ns)
        self.most_tiny = min(FEWEST_TILED_PAIRS, int(affordable))

    def fastest(self, x: np.ndarray, y: np.ndarray, n_features: int) -> DirectRoute | GuardedRoute:
        formula = guarded_formula(self.recipe, 1, len(x), *y.shape)
        if formula is None:
            return self.direct
        rows, columns = trial_rows(len(x), len(y), n_features)
        guarded = GuardedRoute(formula, self.recipe, y[columns])
        return guarded if guarded.pays_for(x[rows]) else self.direct

    def _first_call(self, arguments: tuple[Any, ...]) -> None:
        self.pair_loop = self.direct.pair_loop
        self.pair_loop(arguments)


def _result_dtype(given: np.dtype) -> np.dtype:
    return FLOAT32 if given == FLOAT32 else FLOAT64


def _make_route(metric: str, given: np.dtype, width: int, **params: Any) -> _ShortRoute | None:
    record = find_record(metric)
    converts_exactly = given in (FLOAT32, FLOAT64) or (given.kind in "biu" and given.itemsize < 8)
    if record.learn or not (converts_exactly or (given.kind in "iu" and not record.encode)):
        return None
    record.check_names(params)
    context = Context(width, _result_dtype(given), boolean=given.kind == "b")
    recipe = record.build(context, **params)
    return _ShortRoute(record, recipe, given, width) if isinstance(recipe, Recipe) else None


_plain_route = lru_cache(maxsize=256)(_make_route)
_route_with = lru_cache(maxsize=256, typed=True)(_make_route)  # squared=1 is not squared=True.


def _is_middling(
    route: _ShortRoute, XA: np.ndarray, XB: np.ndarray | None, duration: float
) -> bool:
    """Whether a call that is worth some threads would gain nothing from the general way."""
    direct, Y = route.direct, XA if XB is None else XB
    n, m = len(XA), len(Y)
    is_ready = route.prepare is None and XA.flags.carray and Y.flags.carray
    # Here rows are prepared all at once, on one thread.
    if duration > _LONGEST_NS or not (is_ready or n * m >= (n + m) * _FEWEST_PAIRS_A_ROW):
        return False
    could_be_halved = XB is not None and n == m and not (XA[-1] != XB[-1]).any()
    return direct.scratch_bytes(n, m) <= _MOST_SCRATCH and not could_be_halved


def _share_out(
    route: DirectRoute | GuardedRoute, x: np.ndarray, y: np.ndarray, out: np.ndarray, n_threads: int
) -> None:
    """Cut the longer side into one part for each thread."""
    n, m, shares = len(x), len(y), [part / n_threads for part in range(n_threads + 1)]
    if out.ndim == 1:
        edges = pairwise(round(n - n * math.sqrt(1 - share)) for share in shares)
        blocks = [(x[a:b], y[a:], (a, a, out, _CONDENSED, n)) for a, b in edges]
    elif n >= m // 4:
        edges = pairwise(round(n * share) for share in shares)
        blocks = [(x[a:b], y, (a, 0, out, _FULL, n)) for a, b in edges]
    else:
        edges = pairwise(round(m * share) for share in shares)
        blocks = [(x, y[a:b], (0, a, out, _FULL, n)) for a, b in edges]

    def work(block: tuple[Any, ...]) -> Iterator[int]:
        route.store(*block)
        yield 0

    run_tasks(work, blocks, n_threads)


def short_call(XA: Any, XB: Any, metric: Any, params: dict[str, Any]) -> np.ndarray | None:
    """``cdist``, or ``pdist`` if ``XB`` is None; None if the call must go the general way."""
    if type(XA) is not ndarray or type(metric) is not str:
        return None
    given = XA.dtype
    try:
        n, width = XA.shape
        if XB is None:
            m, n_pairs = n, n * (n - 1) // 2
        elif type(XB) is ndarray and XB.dtype is given:
            m, other_width = XB.shape
            n_pairs = n * m
            if other_width != width:
                return None
        else:
            return None
        if params:
            route = _route_with(metric, given, width, **params)
        else:
            route = _plain_route(metric, given, width)
    except (TypeError, ValueError):
        return None
    if route is None:
        return None
    is_tiny, direct = 0 < n_pairs <= route.most_tiny, route.direct
    if not is_tiny:
        duration = n_pairs * direct.pair_ns + (n + m) * direct.row_ns
        if duration > SHORTEST_THREADED_NS and not _is_middling(route, XA, XB, duration):
            return None
    if route.check_values:
        for name, array in ({"X": XA} if XB is None else {"XA": XA, "XB": XB}).items():
            route.check_values(DenseOperand(array, name), params)
    prepare = route.prepare
    x = (prepare(XA) if prepare else XA) if XA.flags.carray else direct.prepare(XA)
    if XB is None:
        y, out, layout = x, empty(n_pairs, route.dtype), _CONDENSED
    else:
        y = (prepare(XB) if prepare else XB) if XB.flags.carray else direct.prepare(XB)
        out, layout = empty((n, m), route.dtype), _FULL
    if is_tiny:
        route.pair_loop((x, y, route.table, 0, 0, 0, out, layout, n))
    elif duration <= SHORTEST_THREADED_NS:
        chosen = direct if n < FEWEST_GUARDED_ROWS else route.fastest(x, y, width)
        chosen.store(x, y, (0, 0, out, layout, n))
    else:
        n_threads = min(count_threads(None), worthwhile_threads(duration))
        _share_out(route.fastest(x, y, width), x, y, out, n_threads)
    return out
