"""A run of references that is searched as one, and the direct scan that any run can fall back on.

A subclass keeps a structure that rules most pairs out. Those that remain are computed directly, so
a structure changes the speed of a search and never its result.
"""

from __future__ import annotations

import copy
import math
from functools import lru_cache
from typing import Any, Self

import numpy as np

from skdist._backends.common.bounds import underflow_of
from skdist._backends.cpu.preparation import CpuPreparation
from skdist._backends.cpu.routes.direct import DirectRoute
from skdist._backends.cpu.search.estimate import SinkArguments, keeps_many, max_stored_pairs
from skdist._core.binding import Binding
from skdist._core.filters import Filter
from skdist._costs import costs
from skdist._inputs.operand import BFloat16Operand, DenseOperand, Operand
from skdist._metrics.spec import BoundMetric
from skdist._metrics.steps import RowMap
from skdist._utils.chunking import UNBATCHED, gen_slices, length, sample_rows
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import Progress
from skdist_kernels.cpu.dense.tile_loop import tile_loop
from skdist_kernels.cpu.llvm.stored import Number
from skdist_kernels.cpu.search.stored_rows import StoredDistance
from skdist_kernels.cpu.sinks.rules import NO_FILTER
from skdist_kernels.cpu.sinks.selections import NEAREST, Nearest, NearestArguments, Selection
from skdist_kernels.formula import Parameters
from skdist_kernels.lazy import cached_property

_MAX_STORED_BYTES = 8
"""No kernel reads a longdouble."""
_DRIFT_SAMPLES = 15
"""So many rows, each with its successor, show whether the references drift."""


@lru_cache(maxsize=64)
def shuffled(count: int) -> np.ndarray:
    """The numbers below ``count`` in a fixed random order. The caller must not change them."""
    return np.random.default_rng(0).permutation(count).astype(np.int64)


class BoundReferences:
    """The references under one binding, with the direct route that measures them.

    Attributes
    ----------
    prepare : turns rows into what the metric's formula reads. The queries need the same one.
    width : the features of a prepared row.
    values : the metric's parameters, and the ``underflow`` that a pruning radius reads.
    rows_at_once : how many rows to prepare at a time.
    lone_query_rows : the same for one query, which packs nothing that is read again. So rows that
        it reads in place need not fit the cache.
    stored_distance : the metric for a kernel that reads the rows where they are, if one can.
    refine_ns : about the time to compute one pair by itself.
    """

    def __init__(self, binding: Binding, operand: Operand, prepare: CpuPreparation) -> None:
        assert isinstance(binding.metric, BoundMetric)
        self.operand = operand
        self.prepare = prepare
        self.options = binding.options
        self.metric = binding.metric
        self.dtype = binding.dtype
        self.route = binding.derive(DirectRoute)
        self.width = prepare.width
        self.values = {**self.metric.values, "underflow": underflow_of(self.metric, self.dtype)}

        table = costs().search
        row_bytes = prepare.row_bytes + self.route.row_bytes + self.route.packed_bytes
        rows_in_budget = int(self.options.budget * table.prepared_budget_share) // row_bytes
        rows_in_cache = costs().blocks.cached_bytes // row_bytes
        self.rows_at_once = max(min(rows_in_budget, rows_in_cache), table.min_prepared_rows)
        self.lone_query_rows = self.rows_at_once
        if not prepare.copies_rows_of(operand):
            self.lone_query_rows = max(rows_in_budget, self.rows_at_once)
        read_ns = table.refine_pair_ns + self.route.row_bytes * table.refine_byte_ns
        self.refine_ns = read_ns + prepare.row_ns
        self.stored_distance = self._find_stored_distance()

    def _find_stored_distance(self) -> StoredDistance | None:
        operand = self.operand
        if not (isinstance(operand, DenseOperand) and operand.reads_in_place(operand.data.dtype)):
            return None
        maps = tuple(step.expression for step in self.metric.steps if isinstance(step, RowMap))
        if len(maps) < len(self.metric.steps):
            return None
        dtype = operand.data.dtype
        kind = "E" if isinstance(operand, BFloat16Operand) else dtype.kind
        if kind not in "Efiu" or dtype.itemsize > _MAX_STORED_BYTES or not dtype.isnative:
            return None
        return StoredDistance(self.metric.formula, maps, Number(kind, dtype.itemsize), self.dtype)

    @cached_property
    def stored_param_buffer(self) -> np.ndarray:
        """The parameters that ``stored_distance`` reads."""
        assert self.stored_distance is not None
        return Parameters(self.stored_distance.roots).to_buffer(self.values, self.dtype)

    def stored_rows(self, span: slice) -> np.ndarray:
        """A view of some rows, as ``stored_distance`` reads them."""
        assert self.stored_distance is not None
        return np.asarray(self.operand.data)[span].view(self.stored_distance.stored.storage)

    def with_operand(self, operand: Operand) -> BoundReferences:
        """The same binding for rows that begin with the present ones."""
        references = copy.copy(self)
        references.operand = operand
        return references

    def rows(self, rows: slice) -> np.ndarray:
        """Prepared rows, of shape (rows, width)."""
        return self.prepare(self.operand, UNBATCHED, rows)[0]

    def offer(
        self, x: np.ndarray, y: np.ndarray, sink: Selection, arguments: SinkArguments, k: int
    ) -> None:
        """Compute every pair of prepared rows, for a sink that keeps about ``k`` for each query."""
        table = costs().search
        route = self.route
        # The filtering tile computes each pair that passes a second time. For a sink that skips a
        # query's own group, all the near pairs within that group would pass.
        many_would_pass = sink.skips_own_group or keeps_many(self.operand.n_rows, k)
        if len(x) >= table.min_tile_queries and not many_would_pass:
            note_route(RouteName.FILTERING_TILE)
            tile_loop(route.formula, self.dtype, sink)(x, y, route.param_buffer, arguments)
            return
        n_columns = max_stored_pairs(self.options, self.dtype) // len(x)
        for part in gen_slices(0, len(y), max(n_columns, table.min_stored_columns)):
            route.feed(x, y[part], sink, sink.shift_columns(arguments, part.start))


class Segment:
    """The references in ``span``, which are scanned directly.

    Attributes
    ----------
    pair_ns : about the time of a search, for each query and each of these references.
    has_structure : whether the segment keeps something that rules pairs out.
    for_fitted_groups : what searches have derived from the groups that the rows were fitted with.
    """

    has_structure = False

    def __init__(self, references: BoundReferences, span: slice) -> None:
        self.references = references
        self.span = span
        self.n_rows = length(span)
        self.pair_ns = references.route.pair_ns * costs().search.tile_pair_share
        self.for_fitted_groups: dict[object, Any] = {}

    def with_references(self, references: BoundReferences) -> Self:
        """The same segment of a longer operand, so that the shorter one can be freed."""
        segment = copy.copy(self)
        segment.references = references
        return segment

    def for_search(self, pair_filter: Filter, k: int, n_queries: int) -> Segment:
        """The segment in the form that suits one search, in which a radius search has a k of 0."""
        return self

    def splittable_ns(self, n_queries: int) -> float:
        """About the time of a scan if :meth:`parts` can share that out, and otherwise 0."""
        if self.has_structure:
            return 0
        return n_queries * self.n_rows * self.direct_pair_ns(n_queries)

    def parts(self, count: int) -> list[Segment]:
        """Up to ``count`` segments with no row in common, which together scan as this one does."""
        spans = gen_slices(self.span.start, self.span.stop, math.ceil(self.n_rows / count))
        return [Segment(self.references, span) for span in spans]

    def direct_pair_ns(self, n_queries: int) -> float:
        """About the time of a pair in a direct scan, whose queries share the time for a row."""
        route = self.references.route
        return route.pair_ns * costs().search.tile_pair_share + route.row_ns / n_queries

    def filtered_query_ns(self, share: float, n_queries: int) -> float:
        """About the time for one of some queries, if a filter allows this share of the rows."""
        return self.n_rows * self.direct_pair_ns(n_queries)

    def every(self, step: int, first: int = 0) -> slice:
        """Every ``step``-th row of the segment from its row ``first``, among all references."""
        return slice(self.span.start + first, self.span.stop, step)

    def sample(self, count: int, shift: float = 0) -> np.ndarray:
        """About ``count`` evenly spaced rows, prepared, starting ``shift`` of the spacing in."""
        rows = sample_rows(self.n_rows, count, shift)
        return self.references.rows(self.every(rows.step, rows.start))

    def scan(
        self, x: np.ndarray, sink: Selection, arguments: SinkArguments, k: int, progress: Progress
    ) -> None:
        """Offer a sink every pair with the prepared queries ``x`` that it might keep.

        ``arguments`` are those for column 0 of the whole matrix. The sink keeps about ``k`` pairs
        for each query.
        """
        self.scan_directly(self.every(1), x, sink, arguments, k, progress)

    def scan_directly(
        self,
        columns: slice,
        x: np.ndarray,
        sink: Selection,
        arguments: SinkArguments,
        k: int,
        progress: Progress,
    ) -> None:
        """Do what :meth:`scan` does, with no structure, for some evenly spaced references."""
        references = self.references
        n_in_time = costs().blocks.max_block_ns / references.route.pair_ns / len(x)
        n_in_memory = references.lone_query_rows if len(x) == 1 else references.rows_at_once
        n_at_once = math.ceil(min(n_in_memory, n_in_time))
        arguments = sink.shift_columns(arguments, columns.start)
        if columns.step != 1:
            arguments = arguments._replace(step=columns.step)
        for part in gen_slices(columns.start, columns.stop, n_at_once * columns.step):
            y = references.rows(slice(part.start, part.stop, columns.step))
            references.offer(x, y, sink, arguments, k)
            arguments = sink.shift_columns(arguments, len(y))
            progress.step()

    @cached_property
    def drifts(self) -> bool:
        """Whether rows lie much nearer to their successors than to others, as in a time series."""
        references = self.references
        step = max(self.n_rows // (_DRIFT_SAMPLES + 1), 2)
        rows = references.rows(self.every(step, first=0))[:_DRIFT_SAMPLES]
        successors = references.rows(self.every(step, first=1))[:_DRIFT_SAMPLES]
        if len(successors) < 2:
            return False
        rows = rows[: len(successors)]
        if references.metric.pruning_radius is None:
            values = references.route.values(rows[None], successors[None])[0]
            to_successor = values.diagonal()
            to_far_row = values.diagonal(1)
        else:
            # The metric grows with the euclidean distance, which needs no kernel to be compiled.
            with np.errstate(all="ignore"):
                to_successor = np.square(rows - successors, dtype=np.float64).sum(axis=1)
                to_far_row = np.square(rows[:-1] - successors[1:], dtype=np.float64).sum(axis=1)
        n_much_nearer = np.count_nonzero(to_successor < to_far_row.min() / 2)
        return bool(n_much_nearer > len(rows) / 2)

    def bound_by_sample(self, x: np.ndarray, sink: Nearest, arguments: NearestArguments) -> None:
        """Give empty lists a bound, so that rows which draw ever nearer do not all enter them."""
        if sink.excludes_any(arguments):
            return
        references = self.references
        count = min(self.n_rows // costs().search.bounding_step_rows, references.rows_at_once)
        y = self.sample(max(count, 1))
        k = sink.n_to_bound(arguments)
        distances, indices = NEAREST.new_lists(len(x), k, references.dtype)
        trial = NEAREST.arguments(NO_FILTER, distances, indices)
        references.offer(x, y[shuffled(len(y))], NEAREST, trial, k)
        # A sample with fewer than k rows leaves NaN in the list, which is no bound.
        sink.set_bound(arguments, distances.max(axis=1, keepdims=True))
