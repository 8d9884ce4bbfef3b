"""Parameters as the key of a cache. An array goes in by value, as its owner may change it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_VALUES = 2**12


class ArrayKey(tuple[np.dtype, tuple[int, ...], bytes]):
    """A dtype, a shape and the bytes. A named tuple would take twice as long to make."""

    __slots__ = ()


def to_cache_key(params: Mapping[str, Any]) -> dict[str, Any]:
    """``params``, with a hashable copy of each small array of numbers."""
    keys = {**params}
    for name, value in params.items():
        if type(value) is np.ndarray and value.size <= _MAX_VALUES and value.dtype.kind in "biuf":
            keys[name] = ArrayKey((value.dtype, value.shape, value.tobytes()))
    return keys


def from_cache_key(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters again, with read-only arrays."""
    return {
        name: np.frombuffer(key[2], key[0]).reshape(key[1]) if type(key) is ArrayKey else key
        for name, key in keys.items()
    }


def is_cacheable(keys: Mapping[str, Any]) -> bool:
    """Whether equal keys of the same types are sure to mean the same."""
    return all(key is None or type(key) in (int, float, bool, ArrayKey) for key in keys.values())
