"""Lists of neighbours on the GPU, as src/neighbours.cuh has them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import ceil_div, plain_kernel, teams

_NO_INDEX = np.iinfo(np.int64).max
_FAN_IN = 16


def mergeable(n_lists: int) -> int:
    """The most partial lists, up to ``n_lists``, that :meth:`Neighbours.merged` takes."""
    return n_lists if n_lists <= 2 * _FAN_IN else n_lists // _FAN_IN * _FAN_IN


@dataclass(frozen=True)
class Neighbours:
    """Two arrays of one shape, whose last axis runs along a list."""

    distances: DeviceArray
    indices: DeviceArray

    @classmethod
    def empty(cls, gpu: Gpu, shape: tuple[int, ...], dtype: np.dtype) -> Neighbours:
        return cls(gpu.xp.full(shape, np.nan, dtype), gpu.xp.full(shape, _NO_INDEX, np.int64))

    def __getitem__(self, key: Any) -> Neighbours:
        return Neighbours(self.distances[key], self.indices[key])

    def __setitem__(self, key: Any, other: Neighbours) -> None:
        self.distances[key], self.indices[key] = other.distances, other.indices

    def merged(self, gpu: Gpu) -> Neighbours:
        """From (rows, lists, k) to the sorted first k of each row. This uses the lists up."""
        n_rows, n_lists, k = self.distances.shape
        if n_lists <= 2 * _FAN_IN:
            return self._first(gpu, k, n_rows)
        # One block sorts a row, so many lists go by groups first.
        return self._first(gpu, k, n_rows * n_lists // _FAN_IN)._first(gpu, k, n_rows)

    def _first(self, gpu: Gpu, k: int, n_lists: int) -> Neighbours:
        joined = map(gpu.xp.ascontiguousarray, (self.distances, self.indices))
        lists = Neighbours(*(each.reshape(1, n_lists, -1) for each in joined))
        n_blocks, team_size = teams(n_lists, ceil_div(lists.distances.shape[2], 2))
        kernel = plain_kernel("sort", lists.distances.dtype)
        kernel(gpu, n_blocks, team_size, lists.distances, lists.indices)
        return lists[0, :, :k]
