"""How a matrix is cut into blocks that fit the time and the memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skdist._utils.chunking import Block, gen_slices, item_groups, length
from skdist._utils.options import MIB, Options
from skdist._utils.threads import count_threads

MIN_THREADED_NS = 500_000
"""Below this, waking another thread takes longer than it saves."""
MAX_BLOCK_NS = 30_000_000  # Ctrl-C is noticed between blocks.
_BLOCKS_PER_THREAD = 4
CACHED_BYTES = 4 * MIB
_TILE_SIDE = 16


class Costs:
    """What it takes to work on a block.

    Attributes
    ----------
    pair_ns, row_ns : rough times for one pair, and for getting one row of a block ready.
    pair_bytes, row_bytes : the most scratch that a block needs for each.
    holds_gil : whether it holds the GIL, and so takes one thread unless ``n_jobs`` is given.
    holds_columns : whether all columns are ready, so that they cost a block no time or scratch.
    """

    pair_ns = row_ns = 1.0
    pair_bytes = row_bytes = 0
    holds_gil = holds_columns = False


def even_step(count: int, limit: float, multiple: int = 1) -> int:
    """The step that cuts ``count`` evenly into pieces of at most about ``limit``."""
    step = math.ceil(count / math.ceil(count / max(limit, 1)))
    return math.ceil(step / multiple) * multiple if step > 4 * multiple else step


def keeps_many(m: int, n_wanted: int) -> bool:
    """Whether so many of ``m`` columns would pass a filter that it is better to have none."""
    return m < max(256 * n_wanted, 1024)


def fed_pairs(options: Options, dtype: np.dtype) -> int:
    """How many distances such a search may hold at a time, on each of many threads."""
    return min(max(options.budget // 256, MIB // 8), MIB) // dtype.itemsize


def threads_for(duration: float, n_jobs: int | None) -> int:
    """The threads for a job of so many nanoseconds: fewer than ``n_jobs`` if it is short."""
    if duration <= MIN_THREADED_NS:
        return 1
    return min(count_threads(n_jobs), int(2 * duration / MIN_THREADED_NS))


def _efficient_side(source: Costs) -> float:
    """The rows that a block needs before getting its columns ready takes just 1% of its time."""
    return 100 * source.row_ns / source.pair_ns


class Limits(NamedTuple):
    """How many threads a job takes, and how large each of their blocks may be."""

    n_threads: int
    budget: int
    """Bytes for each thread."""
    side: int
    """Rows, and also columns, in a block."""
    pairs: int

    @classmethod
    def of(
        cls, source: Costs, options: Options, n_pairs: int, n_rows: int, other_ns: float = 0
    ) -> Limits:
        duration = n_pairs * source.pair_ns + n_rows * source.row_ns + other_ns
        is_alone = source.holds_gil and options.n_jobs is None
        n_threads = 1 if is_alone else threads_for(duration, options.n_jobs)
        if n_threads > 1:
            tile_bytes = 2 * _TILE_SIDE * source.row_bytes + MIB // 4
            n_threads = max(min(n_threads, (options.budget + 4 * MIB) // tile_bytes), 1)
        budget, row_bytes = options.budget // n_threads, max(source.row_bytes, 1)
        side = min(budget // 4 // row_bytes, max(CACHED_BYTES // row_bytes, 1024))
        pairs = MAX_BLOCK_NS / source.pair_ns
        if source.pair_bytes:
            pairs = min(pairs, min(budget // 2, CACHED_BYTES) / source.pair_bytes)
        if n_threads > 1:
            # Several blocks a thread even out the load, unless they are too brief or too small.
            brief = duration / (4 * MIN_THREADED_NS)
            small = n_pairs / _efficient_side(source) ** 2
            rounds = math.ceil(min(_BLOCKS_PER_THREAD, min(brief, small) / n_threads))
            pairs = min(pairs, n_pairs / (n_threads * max(rounds, 1)))
        side = min(side, int(MAX_BLOCK_NS / source.row_ns))
        return cls(n_threads, budget, max(side, _TILE_SIDE), max(math.ceil(pairs), _TILE_SIDE**2))


def cut_matrix(
    source: Costs, limits: Limits, batch: tuple[int, ...], rows: slice, m: int, upper: bool
) -> Iterator[Block]:
    """Cover ``rows`` of a matrix with ``m`` columns, or of its upper triangle."""
    n = length(rows)
    n_items = min(limits.pairs // (n * m // (2 if upper else 1) or 1), limits.side // max(n, m))
    if n_items:
        longest = max(batch, default=1)
        n_groups = math.ceil(longest / n_items)
        n_groups += -n_groups % limits.n_threads
        for items in item_groups(batch, math.ceil(longest / n_groups)):
            yield Block(items, rows, slice(0, m))
        return
    # Whole rows write the result best, but a block of few rows spends its time on packing.
    lowest = min(_efficient_side(source), math.sqrt(limits.pairs))
    height = min(max(limits.pairs / min(m, limits.side), lowest), limits.side)
    n_strips = math.ceil(n / height)
    if n_strips > 1 or (n >= m and m <= limits.side):
        n_strips += -n_strips % limits.n_threads
    height = math.ceil(n / n_strips)
    width = min(1.1 * limits.pairs / height, limits.side)
    for items in item_groups(batch, 1):
        for strip in gen_slices(rows.start, rows.stop, height):
            first = strip.start if upper else 0
            for columns in gen_slices(first, m, even_step(m - first, width, _TILE_SIDE)):
                yield Block(items, strip, columns)
