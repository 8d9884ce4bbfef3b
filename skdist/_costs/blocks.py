"""How the CPU cuts a job into blocks and shares them among threads.

The times were tuned on 2 AMD Zen 3 cores. The benchmark groups ``core`` and ``sweep`` depend on
all of these numbers, and a number's docstring names any other group that does.
"""

from dataclasses import dataclass

_MIB = 2**20


@dataclass(frozen=True)
class BlockCosts:
    """These numbers change a call's time, and never a bit of its result."""

    min_threaded_ns: int = 500_000
    """A job up to this long takes one thread, as waking another takes longer than it saves."""
    thread_serial_ns: int = 100_000
    """The time for which each thread of a job holds the GIL. It was timed on an Intel Xeon."""
    max_block_ns: int = 30_000_000
    """The longest block. Ctrl-C is noticed between blocks, so this is a choice, not a timing."""
    item_ns: int = 80
    """The time to set up the loops of one batch item."""

    max_thread_blocks: int = 4
    """A thread gets up to this many blocks for the sake of an even load. It is an estimate."""
    min_balancing_block_ns: int = 2_000_000
    """No block is cut shorter than this for the sake of an even load."""
    pairs_to_packing_ratio: int = 100
    """A block should spend this many times as long on its pairs as on packing its columns."""
    max_oversize_ratio: float = 1.1
    """A block may exceed its limit of pairs by this ratio, which saves a narrow last block."""

    cached_bytes: int = 4 * _MIB
    """The scratch of a block that is expected to stay in the cache. It is an estimate."""
    min_cached_side_rows: int = 1024
    """The cache does not limit a block to fewer rows than this, as packing would then dominate."""
    thread_scratch_bytes: int = _MIB // 4
    """The scratch of a thread apart from its rows. It is an estimate (group ``memory``)."""
    budget_margin_bytes: int = 4 * _MIB
    """The threads' smallest blocks may together exceed ``working_memory`` by this much."""

    scan_chunk_bytes: int = _MIB
    """A scan for a difference or for NaN can stop after each chunk of this size (``gradients``)."""
    scan_thread_bytes: int = 4 * _MIB
    """Such a scan takes one more thread for each so many bytes."""
