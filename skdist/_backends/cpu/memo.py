"""Keep what was worked out from a metric, which would be most of a small call's time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from skdist._metrics.spec import BoundMetric

Route = TypeVar("Route")
_MAX_CACHED = 16
_routes: weakref.WeakKeyDictionary[BoundMetric, dict[Any, Any]] = weakref.WeakKeyDictionary()


def cached(make: Callable[..., Route], metric: BoundMetric, *arguments: Hashable) -> Route:
    """``make(metric, *arguments)``, which must not keep the metric, for as long as that lives."""
    made, key = _routes.setdefault(metric, {}), (make, *arguments)
    route = made.get(key)
    if route is None:
        if len(made) >= _MAX_CACHED:  # A metric with no parameters has one metric for ever.
            made.clear()
        route = made[key] = make(metric, *arguments)
    return route
