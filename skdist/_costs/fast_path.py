"""The sizes up to which a call takes the fast path."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FastPathCosts:
    """These numbers change a call's time, and never a bit of its result."""

    is_enabled: bool = True
    """Whether any call takes the fast path. Tests turn it off to reach the engine with few rows."""
