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

from skdist_kernels.cpu.search.edge_loop import INDEX_BITS, cheapest_edge_loop

_NO_PAIR = np.iinfo(np.int64).max

Lists = tuple[np.ndarray, np.ndarray]
"""The distances and indices of some rows' neighbours, in the order of a stable sort."""
SearchOutside = Callable[[np.ndarray, np.ndarray], Lists]
"""From some rows, and the component of every row, to the cheapest edge of each out of its own."""


class Edges(NamedTuple):
    weights: np.ndarray
    pairs: np.ndarray

    @classmethod
    def between(cls, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> Edges:
        pairs = np.minimum(rows, columns, dtype=np.int64)
        pairs <<= INDEX_BITS
        pairs |= np.maximum(rows, columns)
        return cls(weights.flatten(), pairs.ravel())

    @classmethod
    def joined(cls, *parts: Edges) -> Edges:
        return cls(*map(np.concatenate, zip(*parts)))

    def at(self, places: np.ndarray | slice) -> Edges:
        return Edges(self.weights[places], self.pairs[places])

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower index of each edge, and the higher."""
        return self.pairs >> INDEX_BITS, self.pairs & (2**INDEX_BITS - 1)


class Forest:
    """It starts from each row's nearest rows. An edge weighs at least the ``floors`` of its ends.

    ``copies`` are rows that equal their nearest row, which has a lower index. Every other edge of
    a copy is the last in a triangle with that row, so a copy is never searched.

    Attributes
    ----------
    labels, n_components : the component of each row, counted from 0, and their number.
    """

    def __init__(
        self, lists: Lists, floors: np.ndarray, copies: np.ndarray, search: SearchOutside
    ) -> None:
        (distances, indices), rows = lists, np.arange(len(floors))
        self.labels, self.n_components, self._search = rows.astype(np.int32), len(rows), search
        weights = floors.take(indices)
        for lower in (floors[:, None], distances):
            np.maximum(weights, lower, out=weights)
        self._known = Edges.between(rows[:, None], indices, weights)
        self._horizons = Edges.between(rows, indices[:, -1], distances[:, -1])
        self._horizons.weights[copies] = np.nan

    def grow(self) -> Edges:
        """Run one round, and return the edges that it adds. With none, only NaN leads further."""
        count, dtype = self.n_components, self._known.weights.dtype
        best = Edges(np.full(count, np.inf, dtype), np.full(count, _NO_PAIR))
        self._known = self._offer(self._known, best)
        rows = self._unsure_rows(best)
        # The component with the most to search can wait, since every other one still merges.
        waiting = np.bincount(self.labels[rows], minlength=1).argmax()
        is_waiting = self.labels[rows] == waiting
        self._look_outside(rows[~is_waiting], best)
        if is_waiting.any():
            best.pairs[waiting] = _NO_PAIR
        return self._merge(best)

    def _offer(self, edges: Edges, best: Edges) -> Edges:
        """Update each component's ``best``, and return the edges that are not within one."""
        n_kept = cheapest_edge_loop(edges.weights.dtype)((self.labels, *edges, *best))
        return edges.at(slice(n_kept))

    def _unsure_rows(self, best: Edges) -> np.ndarray:
        rows = np.flatnonzero(self._horizons.weights <= best.weights.take(self.labels))
        horizons, own = self._horizons.at(rows), best.at(self.labels[rows])
        return rows[(horizons.weights < own.weights) | (horizons.pairs < own.pairs)]

    def _look_outside(self, rows: np.ndarray, best: Edges) -> None:
        if not len(rows):
            return
        weights, columns = self._search(rows, self.labels)
        found = Edges.between(rows[:, None], columns, weights)
        self._horizons.weights[rows], self._horizons.pairs[rows] = found
        self._known = Edges.joined(self._known, self._offer(found, best))

    def _merge(self, best: Edges) -> Edges:
        from scipy import sparse
        from scipy.sparse.csgraph import connected_components

        has_edge = best.pairs != _NO_PAIR
        owners = np.flatnonzero(has_edge)
        edges = best.at(owners)
        low, high = (self.labels[end] for end in edges.ends)
        others, starts = np.where(low == owners, high, low), np.r_[0, has_edge.cumsum()]
        graph = sparse.csr_array((np.ones(len(owners)), others, starts), (len(has_edge),) * 2)
        self.n_components, merged = connected_components(graph, directed=False)
        self.labels = merged.take(self.labels)
        # An edge that both of its components chose counts once.
        return edges.at(np.flatnonzero((best.pairs[others] != edges.pairs) | (owners < others)))
