"""A short way for small calls on clean arrays, where the general one would take most of the time.

It gives the same bits as the general way, and leaves to it anything unusual, errors included.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from skdist._cpu.blocks import SHORTEST_THREADED_NS
from skdist._cpu.direct import DirectRoute
from skdist._metrics import find_record
from skdist._metrics.record import Context, MetricRecord, Recipe
from skdist._operands import DenseOperand
from skdist._options import FLOAT32, FLOAT64
from skdist_kernels.cpu.sinks import Layout

_FULL, _CONDENSED = int(Layout.FULL), int(Layout.CONDENSED)


class _ShortRoute(DirectRoute):
    """A route, with all that can be decided before the rows are known."""

    def __init__(self, record: MetricRecord, recipe: Recipe, given: np.dtype, width: int) -> None:
        super().__init__(recipe, _result_dtype(given), width)
        has_checks = record.admit is not None or record.non_negative_input
        self.check_values = record.check_values if has_checks else None
        self.reads_as_given = not recipe.steps and given == self.dtype


def _result_dtype(given: np.dtype) -> np.dtype:
    return FLOAT32 if given == FLOAT32 else FLOAT64


@lru_cache(maxsize=256, typed=True)
def _find(metric: str, given: np.dtype, n_features: int, **params: Any) -> _ShortRoute | None:
    record = find_record(metric)
    converts_exactly = given in (FLOAT32, FLOAT64) or (given.kind in "biu" and given.itemsize < 8)
    if record.learn or not (converts_exactly or (given.kind in "iu" and not record.encode)):
        return None
    record.check_names(params)
    context = Context(n_features, _result_dtype(given), boolean=given.kind == "b")
    recipe = record.build(context, **params)
    return _ShortRoute(record, recipe, given, n_features) if isinstance(recipe, Recipe) else None


def short_call(XA: Any, XB: Any, metric: Any, params: dict[str, Any]) -> np.ndarray | None:
    """``cdist``, or ``pdist`` if ``XB`` is None; None if the call must go the general way."""
    if type(XA) is not np.ndarray or type(metric) is not str:
        return None
    try:
        n, n_features = XA.shape
        route = _find(metric, XA.dtype, n_features, **params)
    except (TypeError, ValueError):
        return None
    if XB is None:
        m, n_pairs = n, n * (n - 1) // 2
    elif type(XB) is np.ndarray and XB.dtype == XA.dtype and XB.shape[1:] == (n_features,):
        m = len(XB)
        n_pairs = n * m
    else:
        return None
    if route is None or n_pairs * route.pair_ns + (n + m) * route.row_ns > SHORTEST_THREADED_NS:
        return None
    if route.check_values:
        for name, array in ({"X": XA} if XB is None else {"XA": XA, "XB": XB}).items():
            route.check_values(DenseOperand(array, name), params)
    as_given = route.reads_as_given
    x = XA[None] if as_given and XA.flags.carray else route.prepare(XA[None])
    if XB is None:
        out = np.empty(n_pairs, route.dtype)
        route.store(x, x, (0, 0, out[None, None], _CONDENSED, n))
    else:
        y = XB[None] if as_given and XB.flags.carray else route.prepare(XB[None])
        out = np.empty((n, m), route.dtype)
        route.store(x, y, (0, 0, out[None], _FULL, 0))
    return out
