"""Histograms on a GPU. Their sums are integers, to which the thread blocks add in any order."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from skdist._backends.cuda.fold_arrays import as_argument
from skdist._backends.cuda.route import Route
from skdist._backends.cuda.streaming import queued_blocks
from skdist._core.histogram import Histogram
from skdist._core.pair_weights import MAX_UNCARRIED_PAIRS, ProductSums, SplitWeights
from skdist._inputs.devices import few_on_host, moved_to
from skdist._inputs.types import Array
from skdist._utils.chunking import Items, length, of_items
from skdist._utils.options import FLOAT64
from skdist_kernels.cuda.counts import SideWeights, add_counts
from skdist_kernels.cuda.gpu import Gpu

_INT32 = np.dtype(np.int32)

_SQUARE_ALLOWANCE = 2
"""A square block on the diagonal may exceed the limit on pairs, but by less than this factor."""


def count_pairs(request: Histogram, result: Array, route: Route, budget: int) -> None:
    """Fill the result, which may be on the GPU or on the host."""
    gpu = route.gpu
    problem = route.problem
    edges = as_argument(gpu, request.kernel_bins(route.dtype).edges, route.dtype)
    limits = route.limits(budget)
    weights = _weights_on(gpu, request)
    if weights is None:
        sums = None
        words = gpu.xp.zeros((1, request.n_bins, 1), np.int64)
    else:
        sums = ProductSums(gpu, *weights, request.n_bins)
        words = sums.words
        limits = replace(limits, pairs=min(limits.pairs, MAX_UNCARRIED_PAIRS // _SQUARE_ALLOWANCE))

    all_rows = slice(0, problem.n_rows)
    for block, pairs, _ in queued_blocks(route, limits, route.direct, all_rows, request.is_upper):
        block_weights = None
        if weights is not None and sums is not None:
            sums.make_room(block.n_items * length(block.rows) * length(block.columns))
            row_weights, column_weights = weights
            block_weights = (
                _part_of(gpu, row_weights, block.items, block.rows),
                _part_of(gpu, column_weights, block.items, block.columns),
            )
        add_counts(
            gpu,
            pairs.loop,
            block.n_items,
            x=pairs.x(block.rows),
            y=pairs.y(block.columns),
            param_buffers=pairs.param_buffers,
            diagonal=block.rows.start - block.columns.start if request.is_upper else None,
            edges=edges,
            weights=block_weights,
            words=words,
        )

    totals = words.reshape(-1) if sums is None else sums.totals()
    result[...] = totals if gpu.holds(result) else few_on_host(totals)


def _weights_on(gpu: Gpu, request: Histogram) -> tuple[SplitWeights, SplitWeights] | None:
    """Return the split weights of the rows and of the columns, with their arrays on the GPU."""
    weights = request.split_weights()
    if weights is None:
        return None

    def moved(side: SplitWeights) -> SplitWeights:
        return side._replace(factors=moved_to(gpu, side.factors), slots=moved_to(gpu, side.slots))

    rows, columns = weights
    moved_rows = moved(rows)
    return moved_rows, moved_rows if columns is rows else moved(columns)


def _part_of(gpu: Gpu, weights: SplitWeights, items: Items, rows: slice) -> SideWeights:
    return SideWeights(
        factors=as_argument(gpu, of_items(weights.factors[..., rows], 1, items), FLOAT64),
        slots=as_argument(gpu, of_items(weights.slots[..., rows], 1, items), _INT32),
    )
