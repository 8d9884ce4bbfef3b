"""The sizes at which a GPU takes a guarded form."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CudaFormChoices:
    """These numbers change the last bits of a result, so they are never calibrated at run time."""
