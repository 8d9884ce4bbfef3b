"""The launch of src/count.cu, which adds a block of pairs to a histogram."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import NO_DIAGONAL, Kernel, empty_argument
from skdist_kernels.cuda.tiles import TileLoop, TileRows
from skdist_kernels.layout import WORD_BITS


class SideWeights(NamedTuple):
    """The float64 factor and the int32 slot of each row of one side, as (1, items, rows)."""

    factors: DeviceArray
    slots: DeviceArray


def count_kernel(loop: TileLoop, is_weighted: bool) -> Kernel:
    """Return the kernel that counts the pairs of a loop, or sums their weights."""
    constants = [
        f"constexpr bool IS_WEIGHTED = {'true' if is_weighted else 'false'};",
        f"constexpr int WORD_BITS = {WORD_BITS};",
        f"using SharedWord = {'unsigned long long' if is_weighted else 'unsigned'};",
    ]
    return loop.kernel("count", "\n".join(constants))


def add_counts(
    gpu: Gpu,
    loop: TileLoop,
    n_items: int,
    *,
    x: TileRows,
    y: TileRows,
    param_buffers: DeviceArray,
    diagonal: int | None,
    edges: DeviceArray,
    weights: tuple[SideWeights, SideWeights] | None,
    words: DeviceArray,
) -> None:
    """Add the pairs of ``x`` and ``y`` to ``words``. src/count.cu gives the shapes.

    If there is a ``diagonal``, only the pairs (i, j) with j - i above it count.
    """
    kernel = count_kernel(loop, is_weighted=weights is not None)
    if weights is None:
        unused = SideWeights(empty_argument(gpu, np.float64), empty_argument(gpu, np.int32))
        weights = unused, unused
    row_weights, column_weights = weights
    min_shift = -NO_DIAGONAL if diagonal is None else diagonal + 1
    loop.run_on_tiles(
        gpu,
        kernel,
        n_items,
        x,
        y,
        param_buffers,
        min_shift,
        edges,
        *row_weights,
        *column_weights,
        words,
    )
