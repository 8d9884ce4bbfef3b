"""Dense blocks of a formula, in the direct form or in a guarded one."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from skdist._backends.common.expanded import trial_rows
from skdist._backends.cpu.routes.direct import DirectRoute, GuardedRoute
from skdist._backends.cpu.routes.guarded import choose_guarded
from skdist._backends.cpu.sources.base import BlockSource
from skdist._core.problem import Problem
from skdist._costs import costs
from skdist._inputs.operand import Operand
from skdist._metrics.spec import BoundMetric
from skdist._utils.chunking import UNBATCHED, Block, Items, item_groups, length
from skdist_kernels.cpu.sinks.base import StoreArguments
from skdist_kernels.lazy import cached_property

_ROW_TOTALS_BYTES = 32
"""Room for a row's own reductions, such as its norm: four float64 numbers."""


class DenseBlocks(BlockSource):
    """Reads blocks of rows as dense arrays, prepares them, and computes their pairs by a route.

    Attributes
    ----------
    x, y : Operand
        The operands as the metric reads them.
    route : DirectRoute
        The direct form.
    prepare : CpuPreparation
        Reads a block of an operand, and runs the metric's row preparations on it.
    """

    def __init__(self, problem: Problem, metric: BoundMetric) -> None:
        super().__init__(problem.dtype)
        self.problem = problem
        self.metric = metric
        self.x, self.y = problem.encoded
        route = problem.binding.derive(DirectRoute)
        self.route = route
        self.prepare = route.prepare.centred_on(problem.references or problem.y)

        self._read_ns = 0.0
        self._read_bytes = _ROW_TOTALS_BYTES
        if not (self.prepare.loads_in_place(self.x) and self.prepare.loads_in_place(self.y)):
            # A row is then held twice, as it is stored and as it is converted.
            stored_itemsize = max(self.x.dtype.itemsize, self.y.dtype.itemsize)
            self._read_ns += self.x.n_features * costs().sources.converted_value_ns
            self._read_bytes += self.x.n_features * (self.dtype.itemsize + stored_itemsize)

        self.pair_ns = route.pair_ns
        self.pair_bytes = 0
        self.copies_rows = self.prepare.copies_rows_of(self.y)
        self.row_ns = self._read_ns + route.row_ns
        prepared_bytes = route.prepare.row_bytes + route.row_bytes
        self.row_bytes = self._read_bytes + prepared_bytes + route.packed_bytes

    def _read_for_guarded(self, operand: Operand, items: Items, rows: slice) -> np.ndarray:
        """Read rows for a guarded route, which runs a deferred step itself as it packs them."""
        if self.prepare.deferred:
            return self.prepare.load(operand, items, rows)
        return self.prepare(operand, items, rows)

    @cached_property
    def _guarded(self) -> GuardedRoute | None:
        """The first batch item's guarded route, if a trial shows that it is faster."""
        problem = self.problem
        first_item = next(item_groups(problem.batch, 1))
        return choose_guarded(
            self.prepare,
            problem.options.method,
            problem.n_rows,
            problem.n_columns,
            read_x=partial(self._read_for_guarded, self.x, first_item),
            read_y=partial(self._read_for_guarded, self.y, first_item),
            batch_size=math.prod(problem.batch) if problem.batch else None,
        )

    def prepare_to_store(self) -> None:
        if self._guarded is None:
            return
        # A pair then takes fewer instructions, and a row more, so larger blocks suit.
        table = costs().sources
        route = self.route
        self.pair_ns = route.pair_ns * table.guarded_pair_share
        self.row_ns = self._read_ns + route.row_ns * table.guarded_row_factor
        prepared_bytes = 0 if self.prepare.deferred else route.prepare.row_bytes
        self.row_bytes = self._read_bytes + prepared_bytes + route.packed_bytes

    def store(self, block: Block, arguments: StoreArguments) -> None:
        guarded = self._guarded
        read = self.prepare if guarded is None else self._read_for_guarded
        x = read(self.x, block.items, block.rows)
        is_on_diagonal = self.y is self.x and block.rows == block.columns
        y = x if is_on_diagonal else read(self.y, block.items, block.columns)
        if guarded is None:
            self.route.store(x, y, arguments)
            return
        if self.y.batch:
            # Each item has a centre of its own.
            _, sampled_rows = trial_rows(self.x.n_rows, self.y.n_rows, self.x.n_features)
            guarded = guarded.centred_on(read(self.y, block.items, sampled_rows))
        guarded.store(x, y, arguments)

    def paired(self, rows: slice) -> np.ndarray:
        x = self.prepare(self.x, UNBATCHED, rows)
        y = self.prepare(self.y, UNBATCHED, rows)
        out = np.empty((1, length(rows), 1), self.dtype)
        self.route.paired(x, y, out)
        return out.ravel()
