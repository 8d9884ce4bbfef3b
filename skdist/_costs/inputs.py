"""The sizes at which input is read in another way."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InputCosts:
    """These numbers change a call's time, and never a bit of its result."""
