"""The time of the CPU's derivative loops.

The numbers are estimates for 2 AMD Zen 3 cores. The benchmark groups ``gradients`` and
``training`` depend on them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackwardCosts:
    """These numbers change a call's time, and never a bit of its result."""

    # The tiled backward pass.
    pair_ns: float = 1
    """The fixed time for a pair, which covers reading its incoming gradient."""
    instruction_byte_ns: float = 0.004
    """The time of one vector instruction, divided by the bytes that it works on."""
    min_counted_row_bytes: int = 32
    """A narrower row takes as long as one of this size, which fills a vector register."""
    row_ns: float = 10
    """The fixed time to get a prepared row ready."""
    feature_ns: float = 1 / 4
    """The time to get each of its features ready."""
    min_task_ns: int = 400_000
    """A task gets enough rows to last this long, which amortises Python's overhead."""
    pairs_to_preparing_ratio: int = 20
    """A task should spend this many times as long on its pairs as on preparing the other side."""

    # The passes that take one pair at a time.
    lone_pair_ns: float = 10
    """The fixed time for a pair."""
    lone_pair_forward_passes: int = 4
    """The gradient of a pair takes as long as this many forward passes."""
    tangent_forward_passes: int = 20
    """A pair with tangents takes as long as this many forward passes."""
    lone_row_forward_passes: int = 4
    """Preparing a row, with its VJP, takes as long as this many forward preparations."""

    max_kept_scratch_bytes: int = 2 * 2**20
    """Accumulators up to this size are kept for the next call, which saves their page faults."""
