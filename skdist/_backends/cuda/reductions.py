"""Folds and silhouettes on a GPU. The states of a strip of rows stay there until it is finished."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from skdist._backends.cuda.fold_arrays import GpuFoldArrays, column_bytes
from skdist._backends.cuda.route import Route
from skdist._backends.cuda.streaming import queued_blocks
from skdist._core.folds import RowFold
from skdist._core.problem import Problem
from skdist._core.silhouette import Silhouette
from skdist._costs import costs
from skdist._inputs.devices import moved_to
from skdist._inputs.types import Array
from skdist._utils.chunking import length
from skdist._utils.options import FLOAT64
from skdist_kernels.cuda.folds import RowParts, fold_kernels
from skdist_kernels.cuda.labels import add_by_label
from skdist_kernels.cuda.launch import NO_DIAGONAL, ceil_div
from skdist_kernels.layout import Layout

_STATE_NUMBER_BYTES = 32
"""The memory for one float64 of a row's state, and for three temporaries when it is finished."""


def _row_parts(request: RowFold, problem: Problem, tile: int) -> RowParts:
    """Cut the rows into parts if they are few and long. The memory plays no role in that."""
    choices = costs().cuda_forms
    n_runs = ceil_div(problem.n_columns, tile)
    n_states = math.prod(problem.batch) * problem.n_rows * request.n_outputs
    wanted_parts = ceil_div(choices.fold_merging_threads, n_states)
    # The parts are merged in turn too, so they are no more than the runs in each.
    shortest = max(choices.min_fold_part_runs, math.isqrt(n_runs))
    runs_per_part = max(ceil_div(n_runs, wanted_parts), shortest)
    return RowParts(n_parts=ceil_div(n_runs, runs_per_part), runs_per_part=runs_per_part)


def fold_rows(request: RowFold, results: list[Array], route: Route, budget: int) -> None:
    """Fill the arrays of a fold's result, which may be on the GPU or on the host."""
    gpu = route.gpu
    problem = route.problem
    kernels = fold_kernels(request.fold, route.dtype)

    state_shape = request.n_outputs, request.rule.state_size
    n_numbers = request.n_outputs * request.rule.state_size
    # Each tile stores one run for each of its rows.
    tile = route.loop(route.metric.formula).tile
    pair_bytes = n_numbers * route.dtype.itemsize / tile
    parts = _row_parts(request, problem, tile)
    row_bytes = n_numbers * (_STATE_NUMBER_BYTES + parts.n_parts * FLOAT64.itemsize)
    limits = route.limits(budget, pair_bytes, (row_bytes, column_bytes(request)))
    limits = replace(limits, is_tall=True)
    arrays = GpuFoldArrays(gpu, request, route.dtype, problem.n_columns, limits.columns)

    all_rows = slice(0, problem.n_rows)
    for block, pairs, queue in queued_blocks(route, limits, route.direct, all_rows, upper=False):
        if block.columns.start == 0:
            states = gpu.xp.empty(
                (block.n_items * parts.n_parts, length(block.rows), n_numbers), FLOAT64
            )
        kernels.add_block(
            gpu,
            pairs.loop,
            x=pairs.x(block.rows),
            y=pairs.y(block.columns),
            param_buffers=pairs.param_buffers,
            row0=block.rows.start,
            column0=block.columns.start,
            diagonal=request.diagonal(problem),
            arrays=arrays.for_block(block),
            parts=parts,
            states=states,
        )
        if block.columns.stop < problem.n_columns:
            continue

        divisors = request.divisors_of(block.items, block.rows)
        if divisors is not None:
            divisors = moved_to(gpu, divisors)
        merged = kernels.merged_parts(gpu, states, parts)
        finalized = request.finalized(merged.reshape(*merged.shape[:2], *state_shape), divisors)
        for result, values in zip(results, finalized, strict=True):
            rounded = gpu.astype(gpu.xp.ascontiguousarray(values), result.dtype)
            queue.send(rounded, result[(*block.items, block.rows)])


def _with_labels_on_gpu(request: Silhouette, route: Route) -> Silhouette:
    """Upload the labels. Outside Dask the rows and the columns have the same, which go once."""
    gpu = route.gpu
    row_labels = gpu.upload(request.row_labels)
    are_shared = request.column_labels is request.row_labels
    return replace(
        request,
        row_labels=row_labels,
        column_labels=row_labels if are_shared else gpu.upload(request.column_labels),
        cluster_sizes=gpu.upload(request.cluster_sizes),
    )


def silhouette(request: Silhouette, result: Array, route: Route, budget: int) -> None:
    """Fill the silhouettes. Each block of distances is stored, and then summed by its labels."""
    gpu = route.gpu
    problem = route.problem
    request = _with_labels_on_gpu(request, route)
    row_bytes = request.n_clusters * _STATE_NUMBER_BYTES
    limits = route.limits(budget, route.dtype.itemsize, (row_bytes, 0))
    limits = replace(limits, is_tall=True)

    all_rows = slice(0, problem.n_rows)
    for block, pairs, queue in queued_blocks(route, limits, route.direct, all_rows, upper=False):
        rows = block.rows
        columns = block.columns
        if columns.start == 0:
            sums = gpu.xp.zeros((1, request.n_clusters, length(rows)), np.float64)
        distances = gpu.xp.empty((1, length(rows), length(columns)), route.dtype)
        pairs.store(rows, columns, distances, Layout.FULL)
        diagonal = rows.start - columns.start if request.skip_self else NO_DIAGONAL
        add_by_label(gpu, distances, request.column_labels[None, :, columns], sums, diagonal)
        del distances  # It is freed before the next block is made.
        if columns.stop == problem.n_columns:
            queue.send(request.from_sums(sums[0].transpose(), rows), result[rows])
