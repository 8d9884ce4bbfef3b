"""The sizes of a GPU's blocks, and the choice of its search.

Every number here is an estimate, and was not measured on a GPU. The benchmark group ``gpu`` depends
on all of them.
"""

from dataclasses import dataclass

_MIB = 2**20


@dataclass(frozen=True)
class CudaCosts:
    """These numbers change a call's time, and never a bit of its result."""

    usable_free_memory_share: float = 4 / 5
    """The share of a GPU's free memory that a call plans to use. The rest absorbs fragmentation."""

    max_block_instruction_bytes: int = 2**39
    """The most work in one block, as instructions times the bytes of the dtype.

    Ctrl-C is seen only between blocks. This is estimated to take milliseconds on a large GPU, and
    under a second on a small one.
    """

    max_block_pairs: int = 2**34
    """The most pairs in one block, however cheap the metric is."""

    max_block_pair_scratch_bytes: int = 256 * _MIB
    """The most scratch for the pairs of one block.

    A block for the host has four buffers, so each holds 64 MiB: small enough that the copy of one
    block overlaps the kernel of the next.
    """

    max_block_side_bytes: int = 1024 * _MIB
    """The most scratch for the rows of one side of a block."""

    tall_block_columns: int = 2048
    """The width that a reduction's blocks keep, before the rest of their pairs go into height.

    A reduction has a thread for each row's state, so only tall blocks fill a GPU.
    """

    max_unpaced_upload_bytes: int = 1 * _MIB
    """The uploads that a job on device arrays may queue before it waits for an earlier block."""

    max_strip_rows: int = 2**16
    """The most queries that a search takes across the references at a time."""

    max_strip_hits: int = 2**20
    """The most pairs within a radius that are downloaded and sorted at a time."""

    search_blocks_per_processor: int = 4
    """The thread blocks for each multiprocessor that a search with few queries tries to reach.

    It does so by giving each query several partial lists of neighbours.
    """

    min_partial_list_tiles: int = 2
    """The fewest tiles that feed one partial list. Every pair of the first tile enters the list."""

    prefilter_min_references_per_neighbor: int = 32
    """The fewest references for each neighbour wanted, below which too few can be ruled out."""

    prefilter_min_query_instructions: int = 2**21
    """The least work of a direct search for one query, at which the prefilter repays its rounds."""

    prefilter_min_call_instructions: int = 2**33
    """The least work of a whole direct search, at which the prefilter repays its launches."""

    prefilter_speedup_factor: int = 8
    """How many pairs the prefilter tests in the time of one direct pair. It sizes the blocks."""

    max_resident_free_memory_share: float = 1 / 2
    """The largest share of a GPU's free memory that a copy of fitted rows may take."""

    resident_upload_bytes: int = 16 * _MIB
    """The size of the pieces in which fitted rows are uploaded, which bounds the pinned memory."""

    max_copy_threads: int = 16
    """The most host threads that copy a downloaded block into the result."""

    min_copy_thread_bytes: int = 2 * _MIB
    """The smallest part of such a copy that is worth a thread."""
