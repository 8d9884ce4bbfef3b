"""The merges that every method finds, and the linkage matrix that they become."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdist._linkage.loops.numbering import SIZE_COLUMN, numbering_loop

HEIGHT_COLUMN = 2
"""The column of a linkage matrix that has the distance of the two merged clusters."""


class Merges(NamedTuple):
    """The n - 1 merges of n rows, in any order in which a cluster is made before it is used.

    Attributes
    ----------
    pairs : int64 array of shape (n - 1, 2)
        One row from each of the two clusters.
    heights : float64 array of shape (n - 1,)
        The distance between the two clusters.
    """

    pairs: np.ndarray
    heights: np.ndarray

    @classmethod
    def empty(cls, n_rows: int) -> Merges:
        return cls(np.empty((n_rows - 1, 2), np.int64), np.empty(n_rows - 1))

    def as_linkage_matrix(self) -> np.ndarray:
        """Return SciPy's Z, but with the two clusters of a merge in the order of its pair."""
        order = np.argsort(self.heights, kind="stable")
        n_clusters = 2 * len(order) + 1
        Z = np.empty((len(order), SIZE_COLUMN + 1))
        Z[:, HEIGHT_COLUMN] = self.heights[order]
        parents = np.arange(n_clusters, dtype=np.int64)
        numbering_loop()((self.pairs[order], parents, np.ones(n_clusters), Z))
        return Z
