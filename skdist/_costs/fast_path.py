"""The sizes up to which a call takes the fast path."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FastPathCosts:
    """These numbers change a call's time, and never a bit of its result."""
