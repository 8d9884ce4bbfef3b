"""The time of the CPU's derivative loops."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackwardCosts:
    """These numbers change a call's time, and never a bit of its result."""
