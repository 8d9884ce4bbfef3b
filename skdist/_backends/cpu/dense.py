"""Dense blocks of a formula: direct, in a guarded form, or behind a prefilter."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from skdist._backends.common.expanded import candidate_formula, trial_rows
from skdist._backends.cpu.blocks import BlockSource, Search, fed_pairs, keeps_many
from skdist._backends.cpu.direct import DirectRoute, GuardedRoute
from skdist._backends.cpu.prefilter import Quantiser, prefilter_for
from skdist._core.problem import Problem
from skdist._metrics.spec import BoundMetric
from skdist._utils.chunking import UNBATCHED, Block, Items, item_groups, length
from skdist_kernels.cpu.sinks import Sink, StoreArguments
from skdist_kernels.cpu.tile_loop import tile_loop
from skdist_kernels.formula import Formula
from skdist_kernels.lazy import cached_property

_FILTERED_ROWS, _PREFILTER_ROWS = 5, 24
_MAX_REFINED = 0.05


class DenseBlocks(BlockSource):
    def __init__(self, problem: Problem, metric: BoundMetric) -> None:
        super().__init__(problem.dtype)
        self.problem, self.metric = problem, metric
        self.x, self.y = problem.encoded
        self.route = route = problem.binding.derive(DirectRoute)
        self.prepare = route.prepare.centred_on(problem.references or problem.y)
        self.pair_ns, self.row_ns, self.pair_bytes = route.pair_ns, route.row_ns, 0
        self.row_bytes = route.prepare.row_bytes + route.row_bytes + route.packed_bytes + 32
        if not (self.x.reads_in_place(self.dtype) and self.y.reads_in_place(self.dtype)):
            self.row_ns += self.x.n_features
            itemsize = max(self.x.dtype.itemsize, self.y.dtype.itemsize)
            self.row_bytes += self.x.n_features * (self.dtype.itemsize + itemsize)

    @cached_property
    def _trial_rows(self) -> tuple[slice, slice]:
        return trial_rows(self.x.n_rows, self.y.n_rows, self.x.n_features)

    def _centred(self, formula: Formula, items: Items) -> GuardedRoute:
        return GuardedRoute(formula, self.metric, self.prepare(self.y, items, self._trial_rows[1]))

    @cached_property
    def _guarded(self) -> GuardedRoute | None:
        """The first batch item's guarded route, if a trial shows that it is faster."""
        formula = candidate_formula(self.problem, self.metric, self.route.prepare.width)
        if formula is None:
            return None
        first = next(item_groups(self.problem.batch, 1))
        route, x = self._centred(formula, first), self.prepare(self.x, first, self._trial_rows[0])
        return route.if_faster_for(x)

    def prepare_to_store(self) -> None:
        _ = self._guarded

    def store(self, block: Block, arguments: StoreArguments) -> None:
        x = self.prepare(self.x, block.items, block.rows)
        on_diagonal = self.y is self.x and block.rows == block.columns
        y = x if on_diagonal else self.prepare(self.y, block.items, block.columns)
        if self._guarded and self.y.batch:
            self._centred(self._guarded.formula, block.items).store(x, y, arguments)
        else:
            (self._guarded or self.route).store(x, y, arguments)

    def paired(self, rows: slice) -> np.ndarray:
        x, y = (self.prepare(operand, UNBATCHED, rows) for operand in (self.x, self.y))
        out = np.empty((1, length(rows), 1), self.dtype)
        self.route.paired(x, y, out)
        return out.ravel()

    @property
    def searched_pair_ns(self) -> float:
        """About the time for one pair of a large search, which stores nothing."""
        return self.pair_ns * (1 / 4 if prefilter_for(self.metric) else 3 / 4)

    @cached_property
    def _quantiser(self) -> Quantiser:
        return Quantiser(self.prepare(self.y, UNBATCHED, self._trial_rows[1]), self.metric)

    def search(self, rows: slice, sink: Sink, n_wanted: int) -> Search:
        x, route, m = self.prepare(self.x, UNBATCHED, rows), self.route, self.y.n_rows
        # A tile only filters, and each pair that passes is computed again.
        filters = length(rows) >= _FILTERED_ROWS and not keeps_many(m, n_wanted)
        prefiltered = None
        if filters and sink.filters and length(rows) >= _PREFILTER_ROWS:
            prefiltered = self._prefiltered_search(x, sink, n_wanted)

        def offer(columns: slice, arguments: Any) -> None:
            nonlocal prefiltered
            y = self.prepare(self.y, UNBATCHED, columns)
            if not filters:
                self._feed(x, y, sink, arguments)
            elif prefiltered is None:
                tile_loop(route.formula, self.dtype, sink)(x, y, route.param_buffer, arguments)
            elif not prefiltered(y, arguments):
                prefiltered = None

        return offer

    def _feed(self, x: np.ndarray, y: np.ndarray, sink: Sink, arguments: Any) -> None:
        """Compute every pair, a few columns at a time, and hand them all to the sink."""
        step = max(fed_pairs(self.problem.options, self.dtype) // x.shape[1], 64)
        for first in range(0, y.shape[1], step):
            shifted = arguments._replace(column0=arguments.column0 + first) if first else arguments
            self.route.feed(x, y[:, first : first + step], sink, shifted)

    def _prefiltered_search(self, x: np.ndarray, sink: Sink, n_wanted: int) -> Any:
        """A function that offers prepared columns, and says whether to keep the prefilter."""
        prefilter = prefilter_for(self.metric)
        if prefilter is None or self.problem.options.method == "direct":
            return None
        loop = tile_loop(self.route.formula, self.dtype, sink, prefilter)
        quantiser = self._quantiser
        param_buffer = loop.parameters.to_buffer(
            {**self.metric.values, **quantiser.values}, self.dtype
        )
        coarse_x = quantiser(x)
        # Even a perfect prefilter passes about this many pairs while the bounds are still loose.
        allowance = x.shape[1] * (n_wanted * math.log(self.y.n_rows) + 64)

        def offer(y: np.ndarray, arguments: Any) -> bool:
            nonlocal allowance
            allowance += _MAX_REFINED * x.shape[1] * y.shape[1]
            allowance -= loop(x, y, param_buffer, arguments, (coarse_x, quantiser(y)))
            return allowance > 0

        return offer
