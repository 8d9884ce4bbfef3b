"""The time of a search on the CPU, and the choice of its structure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchCosts:
    """These numbers change a call's time, and never a bit of its result."""
