"""Parameters as the key of a cache. An array goes in by value, as its owner may change it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_VALUES = 2**12
_IMMUTABLE = {type(None), int, float, bool}
Key = tuple[tuple[Any, ...], ...]


def to_cache_key(params: Mapping[str, Any]) -> Key | None:
    """A hashable copy, or None if a value is neither a number nor a small array."""
    key: list[tuple[Any, ...]] = []
    for name, value in params.items():
        kind = type(value)
        if kind is np.ndarray and value.size <= _MAX_VALUES and value.dtype.kind in "biuf":
            key.append((name, value.tobytes(), value.dtype, value.shape))
        elif kind in _IMMUTABLE:
            key.append((name, value, kind, None))  # 1 equals True, but squared=1 is an error.
        else:
            return None
    return tuple(key)


def from_cache_key(key: Key) -> dict[str, Any]:
    """The parameters again, with read-only arrays."""
    return {
        name: value if shape is None else np.frombuffer(value, kind).reshape(shape)
        for name, value, kind, shape in key
    }
