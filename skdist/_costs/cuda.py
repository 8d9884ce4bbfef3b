"""The time of the CUDA kernels, and the choice among them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CudaCosts:
    """These numbers change a call's time, and never a bit of its result."""
