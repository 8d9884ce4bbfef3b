"""The time of the CPU's sources of blocks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceCosts:
    """These numbers change a call's time, and never a bit of its result."""
