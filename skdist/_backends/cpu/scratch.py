"""Scratch that outlives a call. Fresh pages can take longer to fault in than a small job takes."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from skdist._utils.options import MIB

_MAX_KEPT_BYTES = 2 * MIB
_spares: deque[np.ndarray] = deque(maxlen=4)


@contextmanager
def borrowed_zeros() -> Iterator[Callable[[tuple[int, ...]], np.ndarray]]:
    """Give a function like ``np.zeros``. Its result lasts until its next call, or the exit."""
    try:
        spare = _spares.pop()
    except IndexError:
        spare = np.empty(0)

    def zeros(shape: tuple[int, ...]) -> np.ndarray:
        nonlocal spare
        size = math.prod(shape)
        if size * spare.itemsize > _MAX_KEPT_BYTES:
            return np.zeros(shape)
        if size > spare.size:
            spare = np.empty(size)
        spare[:size].fill(0)
        return spare[:size].reshape(shape)

    yield zeros
    _spares.append(spare)
