"""Parameters as the key of a cache. An array goes in by value, as its owner may change it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_ARRAY_SIZE = 2**12
"""A larger array is not made a key, as the cache would keep too many bytes alive."""
_IMMUTABLE_TYPES = {type(None), int, float, bool}

Entry = tuple[str, Any, type | np.dtype, tuple[int, ...] | None]
"""A parameter's name, value, type and shape.

An array has its bytes as the value, and its dtype as the type. Any other value has no shape. The
tuple is a plain one, because the fast path has no time to build a named one.
"""
Key = tuple[Entry, ...]


def to_cache_key(params: Mapping[str, object]) -> Key | None:
    """Return a hashable copy, or None if a value is neither a number nor a small array."""
    entries: list[Entry] = []
    for name, value in params.items():
        if type(value) in _IMMUTABLE_TYPES:
            # The type counts, because 1 equals True, while squared=1 is an error.
            entries.append((name, value, type(value), None))
        elif (
            type(value) is np.ndarray
            and value.size <= _MAX_ARRAY_SIZE
            and value.dtype.kind in "biuf"
        ):
            entries.append((name, value.tobytes(), value.dtype, value.shape))
        else:
            return None
    return tuple(entries)


def from_cache_key(key: Key) -> dict[str, Any]:
    """Return the parameters that a key was made from, with read-only arrays."""
    params = {}
    for name, value, value_type, shape in key:
        if isinstance(value_type, np.dtype):
            params[name] = np.frombuffer(value, value_type).reshape(shape)
        else:
            params[name] = value
    return params
