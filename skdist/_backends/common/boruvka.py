"""Borůvka's algorithm on a complete graph of which only the shortest edges are known.

In each round every component takes its cheapest edge to another. Edges are ordered by their weight
and then by their pair of indices, so the tree is unique. Each row has a *horizon*: an edge up to
which all of its edges to other components are known. A row is searched only if its horizon comes
before the cheapest known edge of its component.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skdist._core.searches import NeighborLists
from skdist_kernels.cpu.search.edge_loop import INDEX_BITS, cheapest_edge_loop
from skdist_kernels.cpu.search.union_loop import join_components

_NO_PAIR = np.iinfo(np.int64).max

SearchOutside = Callable[[np.ndarray, np.ndarray], NeighborLists]
"""Takes some rows and the component of every row, and finds each one's cheapest edge out."""


class Edges(NamedTuple):
    """Undirected edges.

    Attributes
    ----------
    weights : ndarray
        The weight of each edge.
    pairs : int64 ndarray
        The lower index of each edge in the high bits, and the higher index in the low bits. So the
        numbers are in the order of the pairs.
    """

    weights: np.ndarray
    pairs: np.ndarray

    @classmethod
    def between(cls, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> Edges:
        """Return the edges between indices that broadcast to the shape of ``weights``."""
        pairs = np.minimum(rows, columns, dtype=np.int64)
        pairs <<= INDEX_BITS
        pairs |= np.maximum(rows, columns)
        return cls(weights.flatten(), pairs.ravel())

    @classmethod
    def joined(cls, *parts: Edges) -> Edges:
        weights = np.concatenate([part.weights for part in parts])
        pairs = np.concatenate([part.pairs for part in parts])
        return cls(weights, pairs)

    def at(self, places: np.ndarray | slice) -> Edges:
        return Edges(self.weights[places], self.pairs[places])

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower index of each edge, and the higher."""
        return self.pairs >> INDEX_BITS, self.pairs & (2**INDEX_BITS - 1)


class Forest:
    """A spanning forest, which starts without edges and grows a round at a time.

    Parameters
    ----------
    nearest : NeighborLists
        The nearest rows of each row.
    floors : ndarray
        An edge weighs the largest of its length and the floors of its two ends.
    unsearched : ndarray
        Rows that have no edge in the tree beyond those in ``nearest``.
    search : callable
        The search for the edges that ``nearest`` lacks.

    Attributes
    ----------
    labels : int32 ndarray
        The component of each row, counted from 0.
    n_components : int
        The number of components.
    """

    def __init__(
        self,
        nearest: NeighborLists,
        floors: np.ndarray,
        unsearched: np.ndarray,
        search: SearchOutside,
    ) -> None:
        distances, indices = nearest
        rows = np.arange(len(floors))
        self.labels = rows.astype(np.int32)
        self.n_components = len(rows)
        self._search = search

        weights = distances
        has_floors = floors.max(initial=-np.inf) != -np.inf  # A floor of -inf raises no weight.
        if has_floors:
            weights = floors.take(indices)
            np.maximum(weights, floors[:, None], out=weights)
            np.maximum(weights, distances, out=weights)
        self._known = Edges.between(rows[:, None], indices, weights)
        self._horizons = Edges.between(rows, indices[:, -1], distances[:, -1])
        self._horizons.weights[unsearched] = np.nan  # NaN comes before no edge.

    def grow(self) -> Edges:
        """Run one round, and return the edges that it adds. With none, only NaN leads further."""
        cheapest = Edges(
            weights=np.full(self.n_components, np.inf, self._known.weights.dtype),
            pairs=np.full(self.n_components, _NO_PAIR),
        )
        self._known = self._offer(self._known, cheapest)
        rows = self._unsure_rows(cheapest)
        # The component with the most to search can wait, since every other one still merges.
        waiting = np.bincount(self.labels[rows], minlength=1).argmax()
        is_waiting = self.labels[rows] == waiting
        self._look_outside(rows[~is_waiting], cheapest)
        if is_waiting.any():
            cheapest.pairs[waiting] = _NO_PAIR
        return self._merge(cheapest)

    def _offer(self, edges: Edges, cheapest: Edges) -> Edges:
        """Update each component's ``cheapest``, and return the edges that are not within one."""
        keep_cheapest = cheapest_edge_loop(edges.weights.dtype)
        n_kept = keep_cheapest((self.labels, *edges, *cheapest))
        return edges.at(slice(n_kept))

    def _unsure_rows(self, cheapest: Edges) -> np.ndarray:
        """Return the rows whose horizon comes before the cheapest edge of their component."""
        rows = np.flatnonzero(self._horizons.weights <= cheapest.weights.take(self.labels))
        horizons = self._horizons.at(rows)
        own = cheapest.at(self.labels[rows])
        return rows[(horizons.weights < own.weights) | (horizons.pairs < own.pairs)]

    def _look_outside(self, rows: np.ndarray, cheapest: Edges) -> None:
        """Find the cheapest edge of each of these rows, which becomes its new horizon."""
        if not len(rows):
            return
        weights, columns = self._search(rows, self.labels)
        found = Edges.between(rows[:, None], columns, weights)
        self._horizons.weights[rows] = found.weights
        self._horizons.pairs[rows] = found.pairs
        self._known = Edges.joined(self._known, self._offer(found, cheapest))

    def _merge(self, cheapest: Edges) -> Edges:
        """Join the components by their cheapest edges, and return each of those edges once."""
        edges = cheapest.at(np.flatnonzero(cheapest.pairs != _NO_PAIR))
        # Two components may choose the same edge, which then joins them only the first time.
        union = join_components(self.labels, self.n_components, *edges.ends)
        self.labels = union.labels
        self.n_components = union.n_components
        return edges.at(np.flatnonzero(union.has_joined))
