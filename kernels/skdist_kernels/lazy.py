"""Things that are computed on first use."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

bounded_cache = lru_cache(maxsize=512)
"""The cache for whatever is keyed by a formula, as a user can write any number of those."""


class cached_property(Generic[Result]):  # noqa: N801
    """A property that is computed once, as functools has it, but without a lock.

    Python 3.11 shares that lock among all instances of a class.
    A child that was forked while another thread held that lock would wait for ever.
    """

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
