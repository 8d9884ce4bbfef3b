"""The sizes at which a reduction sits in the tile loop."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FusionChoices:
    """These numbers change the last bits of a result, so they are never calibrated at run time.

    A fused reduction takes each pair straight from the CPU's tile loop. Any other reads blocks of
    distances that were stored first. All the numbers were set on 2 AMD Zen 3 cores, and the
    benchmark group ``reductions`` depends on them.
    """

    max_features: int = 23
    """The widest rows that are fused. Wider ones take far longer than a trip through the cache."""

    max_outputs: int = 16
    """The most columns of weights with which a fold is fused."""

    min_pairs: int = 2**22
    """The smallest matrix that is fused. It needs a kernel for each metric and transform."""

    min_side_rows: int = 384
    """The fewest rows on each side of a fused fold. With fewer, packing takes what fusing saves."""

    min_searched_pairs: int = 2**21
    """The smallest matrix whose least distance in each row is left to a neighbour search.

    A search gives the bits of the direct form. Below this size its set-up takes what it saves.
    """
