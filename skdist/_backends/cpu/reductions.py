"""Folds and the silhouette on the CPU."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from skdist._backends.cpu.feeder import BUDGET_PARTS, Feeder
from skdist._backends.cpu.row_walk import RowWalk, StoredBlock
from skdist._backends.cpu.sources.base import BlockSource
from skdist._core.folds import RowFold
from skdist._core.problem import Problem
from skdist._core.requests import Result, as_result
from skdist._core.silhouette import Silhouette
from skdist._costs import costs
from skdist._metrics.spec import BoundMetric
from skdist._utils.chunking import UNBATCHED, Block, gen_slices, length, round_up
from skdist._utils.threads import Progress
from skdist_kernels.backward import DISTANCE
from skdist_kernels.cpu.sinks.fold import FoldArguments, fold_sink, new_runs
from skdist_kernels.cpu.sinks.histogram import label_sums_loop
from skdist_kernels.cpu.sinks.span import MAX_LANES, SPAN, new_spare
from skdist_kernels.expression import cost

_STATE_NUMBER_BYTES = 16
"""The memory for one number of a row's state: a float64, and a temporary when it is finalized."""


class _FoldStates:
    """The states of a fold for a strip of rows, and the sink that adds to them."""

    def __init__(
        self, feeder: Feeder, request: RowFold, results: list[np.ndarray], strip: Block
    ) -> None:
        self._feeder = feeder
        self._request = request
        self._results = results
        self._strip = strip
        dtype = feeder.problem.dtype
        self._sink = fold_sink(request.fold, dtype)
        self._states = request.rule.new_states(strip.n_items, length(strip.rows), request.n_outputs)
        self._runs = new_runs(request.fold, request.n_outputs, dtype)

    def _arguments(self, block: Block) -> FoldArguments:
        problem = self._feeder.problem
        arrays = self._request.arrays(problem, block, padding=MAX_LANES)
        return FoldArguments(
            row0=block.rows.start,
            column0=block.columns.start,
            diagonal=int(self._request.diagonal(problem)),
            states=self._states.reshape(block.n_items, length(block.rows), -1),
            spare=new_spare(problem.dtype),
            runs=self._runs,
            param_buffer=arrays.param_buffer,
            weights=arrays.weights,
            row_offsets=arrays.row_offsets,
            column_offsets=arrays.column_offsets,
        )

    def add(self, columns: slice, block: StoredBlock) -> None:
        arguments = self._arguments(self._strip._replace(columns=columns))
        self._feeder.feed_stored(block.by_rows(), self._sink, arguments)

    def add_fused(self, columns: slice) -> None:
        """Take in the next columns straight from the tile loop."""
        block = self._strip._replace(columns=columns)
        self._feeder.feed_fused(block, self._sink, self._arguments(block))

    def deliver(self) -> None:
        self._request.deliver(self._results, self._states, self._strip)


def _fold_ns(request: RowFold, dtype: np.dtype) -> float:
    """Estimate the time to fold one pair into all outputs."""
    fold = request.fold
    n_instructions = cost(fold.of_pair) + cost(fold.merge_in_run) * request.n_outputs
    return max(n_instructions, 1) * dtype.itemsize * costs().reductions.fold_instruction_byte_ns


def _row_bytes(request: RowFold) -> int:
    """Return the memory for the states of one row."""
    return request.n_outputs * request.rule.state_size * _STATE_NUMBER_BYTES


def _column_bytes(problem: Problem, request: RowFold) -> int:
    """Return the memory for the weights, or the offset, of one column."""
    return request.n_outputs * problem.dtype.itemsize


def _should_fuse(feeder: Feeder, request: RowFold) -> bool:
    fusion = costs().fusion
    problem = feeder.problem
    return (
        feeder.can_fuse
        and min(problem.n_rows, problem.n_columns) >= fusion.min_side_rows
        and request.n_outputs <= fusion.max_outputs
    )


def _fold_in_tile_loop(feeder: Feeder, request: RowFold, results: list[np.ndarray]) -> None:
    """Share out strips of rows, and walk each across the columns in blocks of whole spans."""
    table = costs().reductions
    limits = feeder.limits
    n, m = feeder.problem.n_rows, feeder.problem.n_columns
    max_pairs = min(limits.pairs, feeder.max_sink_pairs)
    part_bytes = limits.budget // BUDGET_PARTS

    # Starting and finalizing a strip holds the GIL, so a long job has tall strips of narrow blocks.
    widest = min(max(table.max_fused_columns, SPAN), m)
    for_few_strips = n // (limits.n_threads + table.spare_fused_strips)
    wanted_height = max(max_pairs // widest, for_few_strips, table.min_fused_rows)
    max_height = min(
        wanted_height, max_pairs // min(SPAN, m), limits.side, part_bytes // _row_bytes(request)
    )
    n_strips = round_up(n / max(max_height, 1), limits.n_threads)
    height = math.ceil(n / n_strips)
    max_width = min(
        table.max_fused_columns,
        limits.side,
        max_pairs // height,
        part_bytes // _column_bytes(feeder.problem, request),
    )
    width = max(max_width // SPAN, 1) * SPAN

    def work(rows: slice, progress: Progress) -> None:
        states = _FoldStates(feeder, request, results, Block(UNBATCHED, rows, slice(0, m)))
        for columns in gen_slices(0, m, width):
            states.add_fused(columns)
            progress.step(length(rows) * length(columns))
        states.deliver()

    feeder.run(work, gen_slices(0, n, height))


def is_nearest_search(problem: Problem, request: RowFold) -> bool:
    """Whether a fold is the least distance of each row, and a search finds that faster.

    A search would pass over NaN, so it serves only where none can arise.
    """
    if not (request.rule.keeps_least_term and request.fold.term == DISTANCE):
        return False
    metric = problem.binding.metric
    return (
        isinstance(metric, BoundMetric)
        and metric.pruning_radius is not None
        and not (problem.may_hold_nan or problem.spec.nan_cause)
        and problem.n_columns > 1
        and problem.n_rows * problem.n_columns >= costs().fusion.min_searched_pairs
    )


def fold_rows(problem: Problem, source: BlockSource, request: RowFold) -> Result:
    """Compute a fold, in the tile loop or from stored blocks."""
    results = request.new_results(problem)
    feeder = Feeder(problem, source, _fold_ns(request, problem.dtype))
    if _should_fuse(feeder, request):
        _fold_in_tile_loop(feeder, request, results)
    else:
        walk = RowWalk(
            feeder,
            new_states=partial(_FoldStates, feeder, request, results),
            row_bytes=_row_bytes(request),
            column_bytes=_column_bytes(problem, request),
        )
        walk.run()
    return as_result(results)


class _ClusterSums:
    """The sums of distances from a strip of rows to each cluster.

    They are kept with a row for each cluster. A column of distances is then added to one such row
    with whole vectors, and the time is the same however many clusters there are.
    """

    def __init__(self, request: Silhouette, result: np.ndarray, strip: Block) -> None:
        self._request = request
        self._result = result
        self._rows = strip.rows
        self._sums = np.zeros((request.n_clusters, length(strip.rows)))

    def add(self, columns: slice, block: StoredBlock) -> None:
        rows = self._rows
        [distances] = block.by_columns()
        first = max(rows.start, columns.start)
        stop = min(rows.stop, columns.stop)
        if self._request.skip_self and first < stop:
            diagonal = np.arange(first, stop)
            distances[diagonal - columns.start, diagonal - rows.start] = 0
        labels = self._request.column_labels[:, columns]
        label_sums_loop(distances.dtype)((distances, labels, self._sums))

    def deliver(self) -> None:
        self._result[self._rows] = self._request.from_sums(self._sums.T, self._rows)


def silhouette(problem: Problem, source: BlockSource, request: Silhouette) -> np.ndarray:
    """Compute the silhouettes from stored blocks."""
    [result] = request.new_results(problem)
    table = costs().reductions
    sink_ns = table.silhouette_pair_ns + request.n_labelings * table.silhouette_labeling_ns
    walk = RowWalk(
        Feeder(problem, source, sink_ns),
        new_states=partial(_ClusterSums, request, result),
        row_bytes=request.n_clusters * _STATE_NUMBER_BYTES,
    )
    walk.run()
    return result
