"""The time of the CPU's dense loops, and the choice among those that give the same bits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RouteCosts:
    """These numbers change a call's time, and never a bit of its result."""
