"""How the CPU cuts a job into blocks and shares them among threads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockCosts:
    """These numbers change a call's time, and never a bit of its result."""
