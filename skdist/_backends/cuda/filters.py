"""A search's filter on a GPU."""

from __future__ import annotations

import numpy as np

from skdist._core.filters import Filter
from skdist_kernels.cpu.sinks.rules import FLOORS, OTHER_GROUPS, SAME_GROUP
from skdist_kernels.cuda.filters import DeviceFilter
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import empty_argument

_KERNEL_RULES = {SAME_GROUP, OTHER_GROUPS, FLOORS}
"""The rules that src/filter.cuh knows."""


def kernels_apply(pair_filter: Filter) -> bool:
    """Say whether the CUDA kernels can apply a filter. The engine sends any other to the CPU."""
    return _KERNEL_RULES.issuperset(pair_filter.rules)


def upload_filter(
    gpu: Gpu, pair_filter: Filter, n_queries: int, dtype: np.dtype, max_distance: float = np.nan
) -> DeviceFilter:
    """Send the arrays of a filter to the GPU. Each may have one axis of batch items."""
    if not kernels_apply(pair_filter):
        raise NotImplementedError("The CUDA kernels cannot apply this filter. Pass device='cpu'.")
    arrays = pair_filter.for_sink(dtype).arrays

    def upload(values: np.ndarray | None, own_dtype: np.dtype | type) -> DeviceArray:
        if values is None:
            return empty_argument(gpu, own_dtype)
        return gpu.upload(np.array(values, own_dtype, ndmin=3))

    skipped = empty_argument(gpu, np.int64)
    if pair_filter.skip_self:
        skipped = gpu.xp.arange(n_queries, dtype=np.int64)[None, None]
    return DeviceFilter(
        skipped=skipped,
        query_groups=upload(arrays.get("query_groups"), np.int32),
        query_floors=upload(arrays.get("query_floors"), dtype),
        allowed=upload(pair_filter.allowed, np.uint8),
        groups=upload(arrays.get("groups"), np.int32),
        floors=upload(arrays.get("floors"), dtype),
        wants_same_group=int(pair_filter.among == "same"),
        max_distance=max_distance,
    )
