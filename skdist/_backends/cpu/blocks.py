"""How a matrix is cut into blocks that fit the time and the memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from skdist._costs import costs
from skdist._utils.chunking import Block, gen_slices, item_groups, length, round_up
from skdist._utils.options import Options
from skdist._utils.threads import count_threads

_TILE_SIDE = 16
"""The side of the smallest block, which is about one register tile."""
_MIN_ROUNDED_MULTIPLES = 4
"""A step is rounded up only if it is longer than so many multiples, and so grows by a quarter."""


class Workload:
    """The time and the memory that the blocks of one job take.

    Attributes
    ----------
    pair_ns, row_ns : float
        The rough time for one pair, and for getting one row of a block ready.
    pair_bytes, row_bytes : int
        The most scratch that a block needs for each pair, and for each row.
    holds_gil : bool
        Whether the work holds the GIL, and so takes one thread unless ``n_jobs`` is given.
    holds_columns : bool
        Whether all columns are ready, so that they cost a block no time or scratch.
    copies_rows : bool
        Whether a block's rows may be copied as they are read or prepared.
    """

    pair_ns: float = 1.0
    row_ns: float = 1.0
    pair_bytes: int = 0
    row_bytes: int = 0
    holds_gil: bool = False
    holds_columns: bool = False
    copies_rows: bool = True


def even_step(count: int, limit: float, multiple: int = 1) -> int:
    """Return the step that cuts ``count`` evenly into pieces of at most about ``limit``."""
    n_pieces = math.ceil(count / max(limit, 1))
    step = math.ceil(count / n_pieces)
    if step > _MIN_ROUNDED_MULTIPLES * multiple:
        return round_up(step, multiple)
    return step


def threads_for(duration: float, n_jobs: int | None) -> int:
    """Return the threads for a job of so many nanoseconds: fewer than ``n_jobs`` if it is short."""
    table = costs().blocks
    if duration <= table.min_threaded_ns:
        return 1
    # On n threads the job takes about duration / n + n * thread_serial_ns, which is least here.
    n_useful = int(math.sqrt(duration / table.thread_serial_ns))
    return min(count_threads(n_jobs), max(n_useful, 1))


def _efficient_side(work: Workload) -> float:
    """Return the rows that a block needs before the packing of its columns is negligible."""
    return costs().blocks.pairs_to_packing_ratio * work.row_ns / work.pair_ns


def _threads_within_budget(work: Workload, options: Options, duration: float) -> int:
    """Return the threads for a job, of which each needs the memory for its smallest block."""
    if work.holds_gil and options.n_jobs is None:
        return 1
    n_threads = threads_for(duration, options.n_jobs)
    if n_threads == 1:
        return 1
    table = costs().blocks
    thread_bytes = 2 * _TILE_SIDE * work.row_bytes + table.thread_scratch_bytes
    n_affordable = (options.budget + table.budget_margin_bytes) // thread_bytes
    return max(min(n_threads, n_affordable), 1)


def _blocks_per_thread(work: Workload, n_pairs: int, duration: float, n_threads: int) -> int:
    """Return how many blocks even out the load, without being too brief or too small."""
    table = costs().blocks
    n_long_enough = duration / table.min_balancing_block_ns
    n_large_enough = n_pairs / _efficient_side(work) ** 2
    n_blocks = min(n_long_enough, n_large_enough) / n_threads
    return max(math.ceil(min(table.max_thread_blocks, n_blocks)), 1)


class Limits(NamedTuple):
    """The number of threads that a job takes, and the largest size of their blocks."""

    n_threads: int
    budget: int
    """The bytes of scratch for each thread."""
    side: int
    """The most rows in a block, and also the most columns."""
    pairs: int
    """The most pairs in a block."""

    @classmethod
    def of(
        cls, work: Workload, options: Options, n_pairs: int, n_rows: int, other_ns: float = 0
    ) -> Limits:
        """Plan a job of ``n_pairs`` pairs, ``n_rows`` rows on both sides, and ``other_ns`` more.

        A thread's budget has a quarter for a block's rows, a quarter for its columns, and half for
        its pairs.
        """
        table = costs().blocks
        duration = n_pairs * work.pair_ns + n_rows * work.row_ns + other_ns
        n_threads = _threads_within_budget(work, options, duration)
        budget = options.budget // n_threads

        row_bytes = max(work.row_bytes, 1)
        side_in_budget = budget // 4 // row_bytes
        side_in_cache = max(table.cached_bytes // row_bytes, table.min_cached_side_rows)
        side_in_time = int(table.max_block_ns / work.row_ns)
        side = min(side_in_budget, side_in_cache, side_in_time)

        pairs = table.max_block_ns / work.pair_ns
        if work.pair_bytes:
            pairs = min(pairs, min(budget // 2, table.cached_bytes) / work.pair_bytes)
        if n_threads > 1:
            n_blocks = n_threads * _blocks_per_thread(work, n_pairs, duration, n_threads)
            pairs = min(pairs, n_pairs / n_blocks)

        return cls(
            n_threads=n_threads,
            budget=budget,
            side=max(side, _TILE_SIDE),
            pairs=max(math.ceil(pairs), _TILE_SIDE**2),
        )


def _strip_height(work: Workload, limits: Limits, n: int, m: int) -> int:
    """Return the rows in each block of a matrix of shape (n, m)."""
    # Whole rows write the result best, but a block of few rows spends its time on packing.
    for_whole_rows = limits.pairs / min(m, limits.side)
    lowest = min(_efficient_side(work), math.sqrt(limits.pairs))
    n_strips = math.ceil(n / min(max(for_whole_rows, lowest), limits.side))
    # The threads share a lone strip by its columns, unless it is tall and they fit in one block.
    if n_strips > 1 or m <= min(n, limits.side):
        n_strips = round_up(n_strips, limits.n_threads)
    return math.ceil(n / n_strips)


def cut_matrix(
    work: Workload, limits: Limits, batch: tuple[int, ...], rows: slice, m: int, upper: bool
) -> Iterator[Block]:
    """Cover ``rows`` of a matrix with ``m`` columns, or of its ``upper`` triangle, with blocks.

    A block holds several whole batch items if they are small enough, and else a part of one.
    """
    n = length(rows)
    item_pairs = n * m // 2 if upper else n * m
    max_items = min(limits.pairs // max(item_pairs, 1), limits.side // max(n, m))
    if max_items > 0:
        longest_axis = max(batch, default=1)
        n_groups = round_up(longest_axis / max_items, limits.n_threads)
        for items in item_groups(batch, math.ceil(longest_axis / n_groups)):
            yield Block(items, rows, slice(0, m))
        return

    height = _strip_height(work, limits, n, m)
    max_width = min(costs().blocks.max_oversize_ratio * limits.pairs / height, limits.side)
    for items in item_groups(batch, 1):
        for strip in gen_slices(rows.start, rows.stop, height):
            first_column = strip.start if upper else 0
            width = even_step(m - first_column, max_width, _TILE_SIDE)
            for columns in gen_slices(first_column, m, width):
                yield Block(items, strip, columns)


def pairs_in(block: Block, is_triangle: bool) -> int:
    """Return about how many pairs of one item a block computes, for the progress bar."""
    rows = block.rows
    columns = block.columns
    n_pairs = length(rows) * length(columns)
    if is_triangle:
        on_diagonal = max(min(rows.stop, columns.stop) - columns.start, 0)
        n_pairs -= on_diagonal**2 // 2
    return n_pairs
