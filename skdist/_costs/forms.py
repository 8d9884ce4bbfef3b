"""The sizes at which a matrix or a gradient takes a guarded form."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FormChoices:
    """These numbers change the last bits of a result, so they are never calibrated at run time."""
