"""The part of a search's filter that the CUDA kernels can apply."""

from __future__ import annotations

from skdist._core.filters import Filter


def check_filter(pair_filter: Filter) -> None:
    """Raise if a filter asks for more than ``skip_self``, which is all that the kernels apply.

    The engine sends such a search to the CPU, so this only keeps a mistake there from going unseen.
    """
    if pair_filter.excludes_any:
        raise NotImplementedError(
            "A search on a GPU can leave out each query itself, but cannot apply any other filter. "
            "Pass device='cpu'."
        )
