"""Keep what was worked out from a recipe, which would be most of a small call's time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from skdist._metrics.spec import Recipe

Route = TypeVar("Route")
_MOST_REMEMBERED = 16
_routes: weakref.WeakKeyDictionary[Recipe, dict[Any, Any]] = weakref.WeakKeyDictionary()


def remembered(make: Callable[..., Route], recipe: Recipe, *arguments: Hashable) -> Route:
    """``make(recipe, *arguments)``, which must not keep the recipe, for as long as that lives."""
    made, key = _routes.setdefault(recipe, {}), (make, *arguments)
    route = made.get(key)
    if route is None:
        if len(made) >= _MOST_REMEMBERED:  # A metric with no parameters has one recipe for ever.
            made.clear()
        route = made[key] = make(recipe, *arguments)
    return route
