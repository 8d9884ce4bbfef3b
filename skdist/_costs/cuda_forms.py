"""The sizes at which a GPU takes a guarded form, or another order of a sum.

Every number here is an estimate, and was not measured on a GPU. The euclidean and cosine matrices
of the benchmark group ``gpu`` depend on them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CudaFormChoices:
    """These numbers change the last bits of a result, so they are never calibrated at run time."""

    min_expanded_terms: int = 2**32
    """The fewest terms (pairs times features) of a call for which the expanded form is tried.

    The trial, the norms and the packing take the host a fixed time.
    """

    min_expanded_features: int = 24
    """The fewest features for the expanded form. It is taken over from the CPU."""

    min_expanded_rows: int = 128
    """The fewest rows of each side for the expanded form. It is taken over from the CPU."""

    max_recomputed_share: float = 0.005
    """The largest share of the sampled pairs that may fail the expanded form's guard.

    It is far smaller than on a CPU, because a thread that recomputes a pair holds up its warp.
    """

    min_split_product_features: int = 0
    """The fewest features for which a float32 expanded form runs on tensor cores, if there are any.

    Shorter rows take it on the ordinary cores. No width is known at which those are faster.
    """

    fold_merging_threads: int = 2**16
    """The threads that are to merge a fold's runs. With fewer results, each row is cut into parts.

    That is about two thread blocks for each of an H100's 132 multiprocessors.
    """

    min_fold_part_runs: int = 64
    """The fewest runs in such a part, below which the second merge takes what the first saves."""
