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
from skdist._metrics.record import Context, Recipe
from skdist._operands import DenseOperand
from skdist._options import FLOAT32, FLOAT64
from skdist_kernels.cpu.sinks import Layout

DEFAULT_OPTIONS = (None, "auto", "auto", None, None, False)
_FULL, _CONDENSED = int(Layout.FULL), int(Layout.CONDENSED)


@lru_cache(maxsize=256, typed=True)
def _find(metric: str, dtype: np.dtype, n_features: int, **params: Any) -> Any:
    record = find_record(metric)
    if dtype not in (FLOAT32, FLOAT64) or record.learn is not None:
        return None
    record.check_names(params)
    recipe = record.build(Context(n_features, dtype), **params)
    if not isinstance(recipe, Recipe):
        return None
    checks = record.admit is not None or record.non_negative_input
    return DirectRoute(recipe, dtype, n_features), record.check_values if checks else None


def short_call(XA: Any, XB: Any, metric: Any, params: dict[str, Any]) -> np.ndarray | None:
    """``cdist``, or ``pdist`` if ``XB`` is None; None if the call must go the general way."""
    if type(XA) is not np.ndarray or XA.ndim != 2 or type(metric) is not str:
        return None
    n, n_features = XA.shape
    dtype = XA.dtype
    if XB is None:
        m, n_pairs = n, n * (n - 1) // 2
    elif type(XB) is np.ndarray and XB.dtype == dtype and XB.shape[1:] == (n_features,):
        m = len(XB)
        n_pairs = n * m
    else:
        return None
    try:
        route, admit = _find(metric, dtype, n_features, **params)
    except (TypeError, ValueError):
        return None
    if n_pairs * route.pair_ns + (n + m) * route.row_ns > SHORTEST_THREADED_NS:
        return None
    if admit is not None:
        for name, array in ({"X": XA} if XB is None else {"XA": XA, "XB": XB}).items():
            admit(DenseOperand(array, name), params)
    x = route.prepare(XA[None])
    if XB is None:
        out = np.empty(n_pairs, dtype)
        route.store(x, x, (0, 0, out[None, None], _CONDENSED, n))
    else:
        out = np.empty((n, m), dtype)
        route.store(x, route.prepare(XB[None]), (0, 0, out[None], _FULL, 0))
    return out
