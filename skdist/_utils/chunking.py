"""Ways to cut rows, entries and batch items into pieces."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

Items = tuple[Any, ...]
"""An index into the batch axes that leaves one axis: integers and one slice, or ``(None,)``."""
UNBATCHED: Items = (None,)


class Block(NamedTuple):
    """A part of a batch of matrices."""

    items: Items
    rows: slice
    columns: slice

    @property
    def n_items(self) -> int:
        return math.prod(length(at) for at in self.items if isinstance(at, slice))


def round_up(count: float, multiple: int) -> int:
    return max(math.ceil(count / multiple), 1) * multiple


def gen_slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def length(chunk: slice) -> int:
    return chunk.stop - chunk.start


def sample_rows(n_rows: int, count: int = 64, shift: float = 0) -> slice:
    """About ``count`` evenly spaced rows, starting ``shift`` of the spacing in."""
    step = max(n_rows // count, 1)
    return slice(int(shift * step), n_rows, step)


def item_groups(batch: tuple[int, ...], size: int) -> Iterator[Items]:
    """Cover the batch with groups of at most ``size`` items along its longest axis."""
    if not batch:
        yield UNBATCHED
        return
    axis = batch.index(max(batch))
    for index in np.ndindex(batch[:axis] + batch[axis + 1 :]):
        for chunk in gen_slices(0, batch[axis], size):
            yield (*index[:axis], chunk, *index[axis:])


def entry_slices(starts: np.ndarray, rows: slice, max_entries: int) -> Iterator[slice]:
    """Cover ``rows`` with slices of at most ``max_entries``, or of one row that has more."""
    first = rows.start
    while first < rows.stop:
        limit = starts.dtype.type(min(int(starts[first]) + max_entries, int(starts[-1])))
        stop = min(max(int(starts.searchsorted(limit, "right")) - 1, first + 1), rows.stop)
        yield slice(first, stop)
        first = stop
