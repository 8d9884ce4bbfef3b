"""Lists of neighbours on the GPU, as src/neighbours.cuh has them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import ceil_div, plain_kernel, team_grid

_INDEX = np.dtype(np.int64)
_NO_INDEX = np.iinfo(_INDEX).max

# One thread block sorts all the lists that are merged into one. So more than _MAX_MERGED_AT_ONCE
# lists are first merged in groups.
_MAX_MERGED_AT_ONCE = 32
_GROUP_SIZE = 16


def entry_bytes(dtype: np.dtype) -> int:
    """Return the size of one neighbour: a distance of that dtype, and an index."""
    return dtype.itemsize + _INDEX.itemsize


def mergeable_count(n_lists: int) -> int:
    """Return the most partial lists, up to ``n_lists``, that :meth:`Neighbours.merged` takes."""
    if n_lists <= _MAX_MERGED_AT_ONCE:
        return n_lists
    return n_lists // _GROUP_SIZE * _GROUP_SIZE


@dataclass(frozen=True)
class Neighbours:
    """Distances and their indices, in two arrays of one shape whose last axis runs along a list."""

    distances: DeviceArray
    indices: DeviceArray

    @classmethod
    def empty(
        cls, gpu: Gpu, shape: tuple[int, ...], dtype: np.dtype, max_distance: float
    ) -> Neighbours:
        """Return lists whose entries sort after any neighbour within ``max_distance``.

        If that is NaN or infinite, they sort after any neighbour at all.
        """
        bound = np.nan
        if max_distance < np.inf:
            # The bound is never subnormal, as CuPy would flush that to 0.
            least_normal = np.finfo(dtype).tiny
            with np.errstate(over="ignore"):
                bound = np.nextafter(dtype.type(max_distance), dtype.type(np.inf))
            if abs(bound) < least_normal:
                bound = least_normal
        return cls(gpu.xp.full(shape, bound, dtype), gpu.xp.full(shape, _NO_INDEX, _INDEX))

    def __getitem__(self, key: tuple[int | slice, ...]) -> Neighbours:
        return Neighbours(self.distances[key], self.indices[key])

    def merged(self, gpu: Gpu) -> Neighbours:
        """Merge partial lists (rows, lists, k) into each row's sorted k nearest (rows, k).

        The partial lists are overwritten.
        """
        n_rows, n_lists, k = self.distances.shape
        lists = self
        if n_lists > _MAX_MERGED_AT_ONCE:
            lists = lists._nearest_in_groups(gpu, k, n_groups=n_rows * n_lists // _GROUP_SIZE)
        return lists._nearest_in_groups(gpu, k, n_groups=n_rows)

    def _nearest_in_groups(self, gpu: Gpu, k: int, n_groups: int) -> Neighbours:
        """Cut all the entries into equal groups, sort each, and return the first k of each."""
        distances = gpu.xp.ascontiguousarray(self.distances).reshape(1, n_groups, -1)
        indices = gpu.xp.ascontiguousarray(self.indices).reshape(1, n_groups, -1)
        # A step of the sorting network has one comparison for every two entries.
        grid = team_grid(n_groups, ceil_div(distances.shape[2], 2))
        sort = plain_kernel("sort", distances.dtype)
        sort(gpu, grid.n_blocks, grid.team_size, distances, indices)
        return Neighbours(distances, indices)[0, :, :k]
