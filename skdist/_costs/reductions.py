"""The time of a reduction on the CPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReductionCosts:
    """These numbers change a call's time, and never a bit of its result."""
