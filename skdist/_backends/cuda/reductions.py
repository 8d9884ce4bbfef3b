"""Folds, silhouettes and histograms on a GPU. Only a few numbers a row come back to the host."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from skdist._backends.cuda.route import Route
from skdist._backends.cuda.streaming import queued_blocks
from skdist._core.folds import RowFold
from skdist._core.histogram import Histogram
from skdist._core.requests import Result, as_result
from skdist._core.silhouette import Silhouette
from skdist._utils.chunking import Block, length
from skdist_kernels.backward import DISTANCE
from skdist_kernels.cuda.folds import fold_kernels
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.folds import SUM, Fold, FoldArrays

_ANY_SHIFT = -(2**62)
"""A ``min_shift`` for count.cu that lets every pair count, and leaves room to add an index."""

_NARROWEST_TILE = 32
"""No tile has fewer columns, so a fold stores at most one run for so many pairs."""

_STATE_NUMBER_BYTES = 16
"""The memory for one number of a row's state: a float64, for this strip and for the next."""


def upload_3d(gpu: Gpu, array: np.ndarray) -> DeviceArray:
    """Copy an array to the GPU, with axes of length 1 in front to make the three of a kernel."""
    return gpu.upload(np.array(array, ndmin=3))


def upload_fold_arrays(gpu: Gpu, arrays: FoldArrays[np.ndarray]) -> FoldArrays[DeviceArray]:
    return FoldArrays._make(upload_3d(gpu, array) for array in arrays)


def _fold_blocks(
    route: Route,
    budget: int,
    request: RowFold,
    arrays_for: Callable[[Block], FoldArrays[np.ndarray]],
    deliver: Callable[[np.ndarray, Block], None],
) -> None:
    """Fold each strip of rows across all columns, and hand its states on the host to ``deliver``.

    ``arrays_for`` gives the weights and offsets of each block.
    """
    gpu = route.gpu
    problem = route.problem
    kernels = fold_kernels(request.fold, route.dtype)

    n_numbers = request.n_outputs * request.rule.state_size
    pair_bytes = math.ceil(n_numbers * route.dtype.itemsize / _NARROWEST_TILE)
    row_bytes = n_numbers * _STATE_NUMBER_BYTES
    column_bytes = 2 * request.n_outputs * route.dtype.itemsize  # The weights of two blocks.
    limits = route.limits(budget, pair_bytes, (row_bytes, column_bytes))

    all_rows = slice(0, problem.n_rows)
    for block, pairs, _ in queued_blocks(route, limits, route.direct, all_rows, upper=False):
        n_rows = length(block.rows)
        if block.columns.start == 0:
            empty_states = request.rule.new_states(block.n_items, n_rows, request.n_outputs)
            states = gpu.upload(empty_states.reshape(block.n_items, n_rows, n_numbers))
        kernels.add_block(
            gpu,
            pairs.loop,
            x=pairs.x(block.rows),
            y=pairs.y(block.columns),
            param_buffers=pairs.param_buffers,
            row0=block.rows.start,
            column0=block.columns.start,
            diagonal=request.diagonal(problem),
            arrays=upload_fold_arrays(gpu, arrays_for(block)),
            states=states,
        )
        if block.columns.stop == problem.n_columns:
            wait_for_states = gpu.download(states)
            deliver(wait_for_states().reshape(empty_states.shape), block)


def fold_rows(request: RowFold, route: Route, budget: int) -> Result:
    """Return a fold's result on the host."""
    results = request.new_results(route.problem)
    arrays_for = partial(request.arrays, route.problem)
    _fold_blocks(route, budget, request, arrays_for, deliver=partial(request.deliver, results))
    return as_result(results)


def silhouette(request: Silhouette, route: Route, budget: int) -> np.ndarray:
    """Return the silhouettes on the host.

    The sums are a fold with an output for each cluster, whose weights are 1 for the cluster's own
    columns. Those weights are made a block at a time.
    """
    problem = route.problem
    [result] = request.new_results(problem)
    cluster_sums = RowFold(
        fold=Fold(SUM, DISTANCE, is_weighted=True),
        values={},
        skip_self=request.skip_self,
        weights=np.broadcast_to(0.0, (request.n_clusters, problem.n_columns)),
    )

    def arrays_for(block: Block) -> FoldArrays[np.ndarray]:
        arrays = cluster_sums.arrays(problem, block)
        np.put_along_axis(arrays.weights[0], request.column_labels[:, block.columns], 1, axis=0)
        return arrays

    def deliver(states: np.ndarray, block: Block) -> None:
        result[block.rows] = request.from_sums(SUM.finalize_states(states[0]), block.rows)

    _fold_blocks(route, budget, cluster_sums, arrays_for, deliver)
    return result


def count_pairs(request: Histogram, route: Route, budget: int) -> np.ndarray:
    """Return the number of pairs in each bin, on the host."""
    gpu = route.gpu
    edges = upload_3d(gpu, request.kernel_bins(route.dtype).edges)
    counts = gpu.xp.zeros((1, 1, request.n_bins), np.int64)
    limits = route.limits(budget)
    all_rows = slice(0, route.problem.n_rows)
    for block, pairs, _ in queued_blocks(route, limits, route.direct, all_rows, request.is_upper):
        min_shift = block.rows.start - block.columns.start + 1 if request.is_upper else _ANY_SHIFT
        pairs.loop.run_on_tiles(
            gpu,
            pairs.loop.kernel("count"),
            block.n_items,
            pairs.x(block.rows),
            pairs.y(block.columns),
            pairs.param_buffers,
            min_shift,
            edges,
            counts,
        )
    wait_for_counts = gpu.download(counts)
    return wait_for_counts().ravel()
