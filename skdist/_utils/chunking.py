"""Ways to cut rows, entries and batch items into pieces."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

Items = tuple[int | slice | None, ...]
"""An index into the batch axes that leaves one axis: integers and one slice, or ``(None,)``."""
UNBATCHED: Items = (None,)
"""The index for an array with no batch axes, which gives it an axis of one item."""


class Block(NamedTuple):
    """A part of a batch of matrices."""

    items: Items
    rows: slice
    columns: slice

    @property
    def n_items(self) -> int:
        """The number of batch items in the block."""
        return count_items(self.items)


def count_items(items: Items) -> int:
    """Return the number of batch items that an index selects."""
    return math.prod(length(index) for index in items if isinstance(index, slice))


def round_up(count: float, multiple: int) -> int:
    """Return the least positive multiple of ``multiple`` that is at least ``count``."""
    return max(math.ceil(count / multiple), 1) * multiple


def gen_slices(start: int, stop: int, step: int) -> Iterator[slice]:
    """Cover the range from ``start`` to ``stop`` with slices of at most ``step``."""
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def length(chunk: slice) -> int:
    """Return the length of a slice that has a start and a stop, and no step."""
    return chunk.stop - chunk.start


def sample_rows(n_rows: int, count: int = 64, shift: float = 0) -> slice:
    """Return about ``count`` evenly spaced rows, of which the first is ``shift`` spacings in."""
    step = max(n_rows // count, 1)
    return slice(int(shift * step), n_rows, step)


def item_groups(batch: tuple[int, ...], size: int) -> Iterator[Items]:
    """Cover the batch with groups of at most ``size`` items along its longest axis."""
    if not batch:
        yield UNBATCHED
        return
    axis = batch.index(max(batch))
    other_axes = batch[:axis] + batch[axis + 1 :]
    for index in np.ndindex(other_axes):
        for chunk in gen_slices(0, batch[axis], size):
            yield (*index[:axis], chunk, *index[axis:])


def entry_slices(starts: np.ndarray, rows: slice, max_entries: int) -> Iterator[slice]:
    """Cover ``rows`` of a CSR matrix, whose ``indptr`` is ``starts``, with slices.

    Each slice has at most ``max_entries`` entries, unless it is one row that has more.
    """
    first = rows.start
    while first < rows.stop:
        limit = min(int(starts[first]) + max_entries, int(starts[-1]))
        # With a key of another dtype, searchsorted would convert the whole array.
        last_within_limit = int(starts.searchsorted(starts.dtype.type(limit), "right")) - 1
        stop = min(max(last_within_limit, first + 1), rows.stop)
        yield slice(first, stop)
        first = stop


def own_items(batch: tuple[int, ...], items: Items) -> Items:
    """Turn an index into a broadcast batch into one into an array whose own axes are ``batch``."""
    if not batch:
        return ()
    own: list[int | slice | None] = []
    for index, size in zip(items[-len(batch) :], batch, strict=True):
        if size > 1:
            own.append(index)
        elif isinstance(index, slice):
            own.append(slice(None))
        else:
            own.append(0)
    return tuple(own)


def of_items(array: np.ndarray, n_own_axes: int, items: Items) -> np.ndarray:
    """Index the batch axes, if there are any, in front of an array's own. They may broadcast."""
    batch = array.shape[:-n_own_axes]
    return array[own_items(batch, items)] if batch else array
