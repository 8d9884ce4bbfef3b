"""The arguments with which a kernel applies a search's filter, as src/filter.cuh has them."""

from __future__ import annotations

from typing import NamedTuple

from skdist_kernels.cuda.gpu import DeviceArray


class DeviceFilter(NamedTuple):
    """A filter on the GPU. An array has shape (1, items or 1, rows), or is empty if it is unused.

    Attributes
    ----------
    skipped, query_groups, query_floors
        For each query, the reference that it may not find, its group and its floor.
    allowed, groups, floors
        For each reference of the whole search, whether it may be found, its group and its floor.
    wants_same_group : int
        It is 1 if a query finds only its own group, and 0 if it finds only the others.
    max_distance : float
        No farther pair is found, unless this is NaN.
    """

    skipped: DeviceArray
    query_groups: DeviceArray
    query_floors: DeviceArray
    allowed: DeviceArray
    groups: DeviceArray
    floors: DeviceArray
    wants_same_group: int
    max_distance: float

    def for_queries(self, rows: slice | DeviceArray) -> DeviceFilter:
        """Return the filter for a block of queries, or for those with some indices."""

        def cut(values: DeviceArray) -> DeviceArray:
            return values[:, :, rows] if values.size else values

        return self._replace(
            skipped=cut(self.skipped),
            query_groups=cut(self.query_groups),
            query_floors=cut(self.query_floors),
        )
