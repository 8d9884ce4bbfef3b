"""The sizes at which a reduction sits in the tile loop."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FusionChoices:
    """These numbers change the last bits of a result, so they are never calibrated at run time."""
