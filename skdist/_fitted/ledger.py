"""What a fitted search knows of its rows beside their values: indices, groups and removals."""

from __future__ import annotations

import copy
from typing import NamedTuple

import numpy as np

from skdist._core.filters import ALL_PAIRS, Filter
from skdist._core.searches import GraphArrays, NeighborLists
from skdist._inputs.appending import Appender
from skdist._inputs.devices import gpu_of, on_host
from skdist._inputs.groups import GroupNumbers, Label
from skdist._ops.search_options import Among


class SavedLedger(NamedTuple):
    """The fields of a ledger as plain data. A pickle holds them as a dict."""

    n_indices: int
    indices: np.ndarray | None
    is_live: np.ndarray | None
    groups: np.ndarray | None
    labels: list[Label]


class Ledger:
    """The record of the rows that an estimator stores.

    A removed row is at first only marked, and stays stored. Once many are marked, the estimator
    drops them. A row's *place* among the stored rows is then lower than its *index*, by which the
    user knows it. Both are in the same order, so ties fall alike.

    A ledger's methods return a new one. Only ``mark`` changes an array in place.

    Attributes
    ----------
    n_indices : int
        The rows that were ever added, removed ones included.
    n_stored, n_marked : int
        The stored rows, and how many of them are marked as removed. After an interrupted removal,
        ``n_marked`` may be too high.
    indices : int64 array or None
        The index of each stored row, or None while no row has been dropped.
    is_live : bool array or None
        Whether each stored row can be found, or None while all can.
    groups : int32 array or None
        The number of each stored row's group, if the rows have labels.
    live_filter : Filter
        The filter of a search that may find every live row.
    """

    def __init__(self, n_rows: int, labels: np.ndarray | None = None) -> None:
        self.n_indices = n_rows
        self.n_stored = n_rows
        self.n_marked = 0
        self.indices: np.ndarray | None = None
        self.is_live: np.ndarray | None = None
        self.numbers = GroupNumbers()
        self.groups = None if labels is None else self._number(labels, n_rows)
        self._appender = Appender()
        self.live_filter = ALL_PAIRS

    @property
    def has_removals(self) -> bool:
        return self.indices is not None or self.is_live is not None

    def _number(self, labels: np.ndarray, n_rows: int) -> np.ndarray:
        if labels.shape != (n_rows,):
            raise ValueError(
                f"groups must have one label for each of the {n_rows} rows, got shape "
                f"{labels.shape}."
            )
        return self.numbers.learn(labels, "groups")

    def _set_live(self, is_live: np.ndarray | None) -> None:
        self.is_live = is_live
        # A filter keeps what a search has derived from its mask, so queries share one.
        self.live_filter = ALL_PAIRS if is_live is None else Filter(allowed=is_live)

    def appended(self, n_added: int, labels: np.ndarray | None) -> Ledger:
        """Return the ledger with more rows, in time proportional to their number."""
        if labels is None and self.groups is not None:
            raise ValueError("The fitted rows have groups, so the new rows need groups too.")
        if labels is not None and self.groups is None:
            raise ValueError("The fitted rows have no groups. To give rows groups, call fit again.")
        longer = copy.copy(self)
        longer.n_indices += n_added
        longer.n_stored += n_added
        longer._appender = self._appender.copy()
        extend = longer._appender.extended
        if labels is not None and self.groups is not None:
            longer.groups = extend("groups", self.groups, self._number(labels, n_added))
        if self.indices is not None:
            added = np.arange(self.n_indices, longer.n_indices)
            longer.indices = extend("indices", self.indices, added)
        if self.is_live is not None:
            longer._set_live(extend("is_live", self.is_live, np.ones(n_added, bool)))
        return longer

    def live_places(self, indices: np.ndarray) -> np.ndarray:
        """Return the distinct places of those of some rows that have not been removed."""
        places = np.unique(indices)
        if self.indices is not None:
            wanted = places
            places = self.indices.searchsorted(wanted)
            is_within = places < self.n_stored
            places = places[is_within]
            places = places[self.indices[places] == wanted[is_within]]
        return places if self.is_live is None else places[self.is_live[places]]

    def ready_to_mark(self, n_removed: int) -> Ledger:
        """Return the ledger that counts more removed rows. ``mark`` must follow."""
        counted = copy.copy(self)
        counted.n_marked += n_removed
        counted._set_live(np.ones(self.n_stored, bool) if self.is_live is None else self.is_live)
        return counted

    def mark(self, places: np.ndarray) -> None:
        """Make some rows unfindable, in one step that cannot be interrupted."""
        assert self.is_live is not None
        self.is_live[places] = False
        self._set_live(self.is_live)

    def places_left(self, removed: np.ndarray | None = None) -> np.ndarray:
        """Return the places of the live rows, apart from some that are about to be removed."""
        is_left = np.ones(self.n_stored, bool) if self.is_live is None else self.is_live.copy()
        if removed is not None:
            is_left[removed] = False
        return np.flatnonzero(is_left)

    def keeping(self, places: np.ndarray) -> Ledger:
        """Return the ledger for when only the live rows at these places are stored."""
        kept = Ledger(len(places))
        kept.n_indices = self.n_indices
        kept.indices = places if self.indices is None else self.indices[places]
        kept.numbers = self.numbers
        kept.groups = None if self.groups is None else self.groups[places]
        return kept

    def radii_by_place(self, radii: np.ndarray) -> np.ndarray:
        """From a radius for each index, return one for each stored row."""
        if self.indices is None or radii.ndim == 0:
            return radii
        if radii.shape != (self.n_indices,):
            raise ValueError(
                f"radius must be a number or have shape ({self.n_indices},), one for each query, "
                f"got shape {radii.shape}."
            )
        return radii[self.indices]

    def lists_by_index(self, lists: NeighborLists, is_self: bool) -> NeighborLists:
        """Turn lists of places into lists of indices, on the device that holds them.

        With ``is_self`` the queries were the stored rows, and each removed row gets only padding.
        """
        distances, places = lists
        indices = on_host(places)
        if self.indices is not None:
            is_found = indices < self.n_stored
            found = self.indices[indices[is_found]]
            indices = np.full(indices.shape, self.n_indices)
            indices[is_found] = found
        if is_self:
            distances = self._for_every_index(distances, np.inf)
            return distances, self._for_every_index(indices, self.n_indices)
        gpu = gpu_of({"distances": distances})
        if gpu is None:
            return distances, indices
        with gpu.selected():
            return distances, gpu.upload(indices)

    def _for_every_index(self, values: np.ndarray, padding: float) -> np.ndarray:
        """Spread a row for each stored row out to one for each index, and pad the removed ones."""
        spread = np.full((self.n_indices, values.shape[1]), padding, values.dtype)
        live = self.places_left()
        spread[live if self.indices is None else self.indices[live]] = values[live]
        return spread

    def graph_by_index(self, graph: GraphArrays, is_self: bool) -> GraphArrays:
        """Do the same for a graph, in which a removed row has no edges."""
        values, columns, starts = graph
        if self.indices is not None:
            columns = self.indices[columns]
        if not is_self:
            return values, columns, starts
        lengths = np.diff(starts)
        if self.is_live is not None:
            is_kept = self.is_live.repeat(lengths)
            values = values[is_kept]
            columns = columns[is_kept]
        lengths_by_index = self._for_every_index(lengths[:, None], 0)
        return values, columns, np.concatenate([[0], lengths_by_index.cumsum()])

    def filter(
        self,
        skip_self: bool,
        mask: np.ndarray | None,
        among: Among | None,
        query_labels: np.ndarray | None,
    ) -> Filter:
        """Return the filter of a search among the stored rows. ``mask`` goes by index."""
        allowed = self.is_live
        if mask is not None:
            by_place = mask if self.indices is None else mask[self.indices]
            allowed = by_place if allowed is None else by_place & allowed
        if among is None:
            return Filter(skip_self=skip_self, allowed=allowed)
        query_groups = self.groups
        if query_labels is not None:
            query_groups = self.numbers.look_up(query_labels, "query_groups")
        return Filter(
            skip_self=skip_self,
            allowed=allowed,
            among=among,
            query_groups=query_groups,
            groups=self.groups,
            has_fitted_groups=True,
        )

    def saved(self) -> SavedLedger:
        is_live = None if self.is_live is None else self.is_live.copy()
        return SavedLedger(self.n_indices, self.indices, is_live, self.groups, self.numbers.labels)

    @classmethod
    def loaded(cls, n_stored: int, saved: SavedLedger) -> Ledger:
        ledger = cls(n_stored)
        ledger.n_indices = saved.n_indices
        ledger.indices = saved.indices
        ledger.groups = saved.groups
        ledger.numbers = GroupNumbers(saved.labels)
        if saved.is_live is not None:
            # A pickle may be loaded as a read-only map, which `mark` could not write to.
            ledger._set_live(np.array(saved.is_live))
            ledger.n_marked = n_stored - int(np.count_nonzero(saved.is_live))
        return ledger
