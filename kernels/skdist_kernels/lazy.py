"""Things that are computed on first use."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

bounded_cache = lru_cache(maxsize=512)
"""For whatever is keyed by a formula, as a user can write any number of those."""


class cached_property(Generic[Result]):  # noqa: N801
    """As in functools, without the lock that Python 3.11 shares among all instances of a class.

    A child that was forked while another thread held that lock would wait for ever.
    """

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
