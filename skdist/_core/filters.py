"""The one record that says which pairs a search may find."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Filter:
    """The pairs of a query and a reference that a search is allowed to find.

    Attributes
    ----------
    skip_self : bool
        Whether query i may not find reference i.
    allowed : ndarray of shape (n_references,) or None
        Whether each reference may be found. None allows them all.
    """

    skip_self: bool = False
    allowed: np.ndarray | None = None


ALL_PAIRS = Filter()
