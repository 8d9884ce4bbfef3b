"""Folds and histograms on a GPU. Only a few numbers a row come back to the host."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from skdist._backends.cuda.route import Route
from skdist._backends.cuda.streaming import queued_blocks
from skdist._core.folds import RowFold
from skdist._core.histogram import Histogram
from skdist._core.silhouette import Silhouette
from skdist._utils.chunking import Block, length
from skdist_kernels.backward import DISTANCE
from skdist_kernels.cuda.folds import fold_kernels
from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.folds import Fold

_NO_LEAD = -(2**62)
_MIN_TILE = 32


def upload_3d(gpu: Gpu, *arrays: np.ndarray) -> list[DeviceArray]:
    return [gpu.upload(np.array(each, ndmin=3)) for each in arrays]


def _fold(
    route: Route,
    budget: int,
    request: RowFold,
    arrays_of: Callable[[Block], list[np.ndarray]],
    deliver: Callable[[np.ndarray, Block], None],
) -> None:
    gpu, fold, n_outputs, size = route.gpu, request.fold, request.n_outputs, route.dtype.itemsize
    kernels, diagonal = fold_kernels(fold, route.dtype), request.diagonal(route.problem)
    run_bytes = math.ceil(2 * size * n_outputs / _MIN_TILE)
    limits = route.limits(budget, run_bytes, (32 * n_outputs, 2 * size * n_outputs))
    all_rows = slice(0, route.problem.n_rows)
    for block, pairs, _ in queued_blocks(route, limits, route.direct, all_rows, upper=False):
        (_, rows, columns), n_items = block, block.n_items
        if columns.start == 0:
            empty = fold.new_states(n_items, length(rows), n_outputs)
            states = gpu.upload(empty.reshape(n_items, length(rows), -1))
        blocks = pairs.x(rows), pairs.y(columns), pairs.param_buffers
        arrays = upload_3d(gpu, *arrays_of(block))
        kernels.add(gpu, pairs.loop, blocks, (rows.start, columns.start), diagonal, arrays, states)
        if columns.stop == route.problem.n_columns:
            deliver(gpu.download(states)().reshape(empty.shape), block)


def fold_rows(request: RowFold, route: Route, budget: int) -> Any:
    problem = route.problem
    results = request.new_results(problem)
    arrays_of, deliver = partial(request.arrays, problem), partial(request.deliver, results)
    _fold(route, budget, request, arrays_of, deliver)
    return tuple(results) if request.wants_columns else results[0]


def silhouette(request: Silhouette, route: Route, budget: int) -> np.ndarray:
    """The sums are a fold with an output for each cluster, whose weights are made by the block."""
    problem, n_clusters = route.problem, len(request.sizes)
    [result] = request.new_results(problem)
    zeros = np.broadcast_to(0.0, (n_clusters, problem.n_columns))
    sums = RowFold(Fold("sum", DISTANCE, is_weighted=True), {}, request.skip_self, zeros)

    def arrays_of(block: Block) -> list[np.ndarray]:
        arrays = sums.arrays(problem, block)
        np.put_along_axis(arrays[1][0], request.of_columns[:, block.columns], 1, axis=0)
        return arrays

    def deliver(states: np.ndarray, block: Block) -> None:
        result[block.rows] = request.from_sums(sums.fold.results(states[0]), block.rows)

    _fold(route, budget, sums, arrays_of, deliver)
    return result


def count_pairs(request: Histogram, route: Route, budget: int) -> np.ndarray:
    gpu = route.gpu
    [edges] = upload_3d(gpu, request.kernel_edges(route.dtype))
    counts = gpu.xp.zeros((1, 1, *request.shape(route.problem)), np.int64)
    limits, all_rows = route.limits(budget), slice(0, route.problem.n_rows)
    for block, pairs, _ in queued_blocks(route, limits, route.direct, all_rows, request.is_upper):
        _, rows, columns = block
        lead = rows.start - columns.start + 1 if request.is_upper else _NO_LEAD
        given = pairs.x(rows), pairs.y(columns), pairs.param_buffers, lead, edges, counts
        pairs.loop.run_on_tiles(gpu, pairs.loop.kernel("count"), block.n_items, *given)
    return gpu.download(counts)().ravel()
