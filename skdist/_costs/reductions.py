"""The time of a reduction on the CPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReductionCosts:
    """These numbers change a call's time, and never a bit of its result.

    All are estimates for 2 AMD Zen 3 cores. The benchmark group ``reductions`` depends on them,
    unless a number names another.
    """

    min_block_bytes: int = 2**17
    """The size of a stored block of distances under the smallest ``working_memory``."""

    max_block_bytes: int = 2**21
    """The largest stored block of distances. It must stay in the cache until it is reduced."""

    min_symmetric_row_bytes: int = 192
    """The narrowest rows for which transposing a block is faster than computing it again."""

    min_symmetric_thread_blocks: float = 2
    """A block also serves its transpose only if each thread gets so many of the upper triangle."""

    max_symmetric_side_runs: int = 2
    """The longest side of such a block, in runs. It was timed on an Intel Xeon."""

    max_small_block_threads: int = 8
    """Up to so many threads, its side is one run."""

    min_fused_rows: int = 96
    """The lowest block of a fused fold, over whose rows the packing of its columns is spread."""

    spare_fused_strips: int = 16
    """A long fused fold has about so many more strips than threads, which even out their load."""

    max_fused_columns: int = 2**15
    """The widest block of a fused fold."""

    preferred_block_columns: int = 1024
    """The width of a stored block that its height is chosen for."""

    sink_share_of_block_time: float = 0.25
    """The share of the longest time between two checks for Ctrl-C that a sink may take."""

    min_sink_pairs: int = 8192
    """The pairs that a sink takes at once, however slow it is."""

    fold_instruction_byte_ns: float = 0.005
    """The time of one instruction of a fold, for each byte of a distance."""

    histogram_pair_ns: float = 2.0
    """The time to count a distance in its bin."""

    weighted_pair_ns: float = 3.0
    """The time to add the product of a pair's weights to its bin."""

    silhouette_pair_ns: float = 0.5
    """The time to transpose a distance for the silhouette."""

    silhouette_labeling_ns: float = 0.25
    """The time to add a distance to its cluster's sum, for each labeling."""

    mirror_byte_ns: float = 0.25
    """The time to copy a byte of a matrix to the other triangle (benchmark group ``core``)."""
