"""Dense blocks of a formula: direct, in a guarded form, or behind a prefilter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from skdist._backends.common.expanded import candidate_formula, trial_rows
from skdist._backends.cpu.blocks import keeps_many
from skdist._backends.cpu.routes.direct import DirectRoute, GuardedRoute
from skdist._backends.cpu.routes.guarded import fastest_guarded
from skdist._backends.cpu.search.prefilter import Coder, Codes, code_types, refine_ns
from skdist._backends.cpu.search.segments import Searched, Segment, moved
from skdist._backends.cpu.sources.base import BlockSource, Search
from skdist._core.problem import Problem
from skdist._core.references import PreparedReferences
from skdist._inputs.operand import Operand
from skdist._metrics.spec import BoundMetric
from skdist._utils.chunking import UNBATCHED, Block, Items, item_groups, length
from skdist_kernels.cpu.llvm.small_integers import CodeType
from skdist_kernels.cpu.sinks.base import Sink, StoreArguments
from skdist_kernels.cpu.sinks.selections import NEAREST, Selection
from skdist_kernels.lazy import cached_property

_BOUNDED_ROWS, _CODED_ROWS, _CODED_VALUES = 5, 24, 512
"""With fewer queries, a first bound and codes take longer than they save."""
_GRID_ROWS = 64


class DenseBlocks(BlockSource):
    def __init__(self, problem: Problem, metric: BoundMetric) -> None:
        super().__init__(problem.dtype)
        self.problem, self.metric = problem, metric
        self.x, self.y = problem.encoded
        self.route = route = problem.binding.derive(DirectRoute)
        self.prepare = route.prepare.centred_on(problem.references or problem.y)
        is_packed = route.prepare.binarize and route.prepare.binarize.n_bits
        read = np.dtype(np.uint8) if is_packed else self.dtype
        self._read_ns, self._read_bytes = 0, 32
        if not (self.x.reads_in_place(read) and self.y.reads_in_place(read)):
            itemsize = max(self.x.dtype.itemsize, self.y.dtype.itemsize)
            self._read_ns += self.x.n_features
            self._read_bytes += self.x.n_features * (self.dtype.itemsize + itemsize)
        self.pair_ns, self.row_ns, self.pair_bytes = route.pair_ns, self._read_ns + route.row_ns, 0
        self.row_bytes = self._read_bytes + route.prepare.row_bytes
        self.row_bytes += route.row_bytes + route.packed_bytes

    @cached_property
    def _trial_rows(self) -> tuple[slice, slice]:
        return trial_rows(self.x.n_rows, self.y.n_rows, self.x.n_features)

    @cached_property
    def _for_guarded(self) -> Callable[[Operand, Items, slice], np.ndarray]:
        """Reads rows in the form that a guarded route takes."""
        return self.prepare.load if self.prepare.deferred else self.prepare

    def _sample(self, items: Items) -> np.ndarray:
        return self._for_guarded(self.y, items, self._trial_rows[1])

    @cached_property
    def _guarded(self) -> GuardedRoute | None:
        """The first batch item's guarded route, if a trial shows that it is faster."""
        problem, first = self.problem, next(item_groups(self.problem.batch, 1))
        n_pairs = 0 if problem.batch else problem.n_rows * problem.n_columns
        formula = candidate_formula(problem, self.metric, self.route.prepare.width)

        def read_x() -> np.ndarray:
            return self._for_guarded(self.x, first, self._trial_rows[0])

        method, read_y = problem.options.method, partial(self._sample, first)
        return fastest_guarded(self.prepare, method, n_pairs, formula, read_x, read_y)

    def prepare_to_store(self) -> None:
        if self._guarded:
            # A pair then takes fewer instructions, and a row more, so larger blocks suit.
            route = self.route
            copied = 0 if self.prepare.deferred else route.prepare.row_bytes
            self.pair_ns = route.pair_ns * 2 / 3
            self.row_ns = self._read_ns + 2 * route.row_ns
            self.row_bytes = self._read_bytes + copied + route.packed_bytes

    def store(self, block: Block, arguments: StoreArguments) -> None:
        read = self._for_guarded if self._guarded else self.prepare
        x = read(self.x, block.items, block.rows)
        on_diagonal = self.y is self.x and block.rows == block.columns
        y = x if on_diagonal else read(self.y, block.items, block.columns)
        if self._guarded and self.y.batch:
            self._guarded.centred_on(self._sample(block.items)).store(x, y, arguments)
        else:
            (self._guarded or self.route).store(x, y, arguments)

    def paired(self, rows: slice) -> np.ndarray:
        x, y = (self.prepare(operand, UNBATCHED, rows) for operand in (self.x, self.y))
        out = np.empty((1, length(rows), 1), self.dtype)
        self.route.paired(x, y, out)
        return out.ravel()

    @cached_property
    def searched(self) -> Searched:
        references = PreparedReferences(self.y)
        references.first = self.problem.references or self.problem.y
        return Searched(self.problem.binding, references)

    @cached_property
    def _code_types(self) -> list[CodeType]:
        """The codes to search with, the next first. One that lets too much pass is dropped."""
        is_direct = self.problem.options.method == "direct"
        return [] if is_direct else code_types(self.metric, self.route.prepare.width)

    @property
    def searched_pair_ns(self) -> float:
        """About the time for one pair of a large search, which stores nothing."""
        return self.pair_ns * (1 / 4 if self._code_types else 3 / 4)

    @cached_property
    def _coders(self) -> Callable[[CodeType], Coder]:
        return cache(partial(Coder, sample=self._whole.sample(_GRID_ROWS)))

    @cached_property
    def _whole(self) -> Segment:
        return Segment(self.searched, slice(0, self.y.n_rows))

    def search(self, rows: slice, sink: Sink, n_wanted: int) -> Search:
        x, searched = self.prepare(self.x, UNBATCHED, rows)[0], self.searched
        filters = not keeps_many(self.y.n_rows, n_wanted)
        # Narrow rows save less, and a call's set-up takes longer than few references do.
        extra = _CODED_VALUES * (1 / x.shape[1] + 128 / max(self.y.n_rows, 1))
        may_encode = filters and len(x) >= _CODED_ROWS + extra
        needs_bound = filters and len(x) >= _BOUNDED_ROWS and sink is NEAREST

        def offer(columns: slice, arguments: Any) -> Iterator[None] | None:
            nonlocal needs_bound
            y, kinds = searched.rows(columns), self._code_types if may_encode else []
            # Blocks come in the data's order, even if the rows of each are shuffled.
            if needs_bound and not (kinds and len(y) == self.y.n_rows) and self._whole.drifts:
                self._whole.bound_by_sample(x, arguments)
            needs_bound = False
            if kinds and isinstance(sink, Selection):
                codes = Codes(searched, columns, self._coders(kinds[0]), y)
                given = x, sink, moved(arguments, -columns.start), n_wanted
                return self._scan_or_drop(codes, kinds[1:], given)
            searched.offer(x, y, sink, arguments, n_wanted)
            return None

        return offer

    def _scan_or_drop(self, codes: Codes, finer: list[CodeType], given: Any) -> Iterator[None]:
        if finer:  # They would take twice as long.
            codes.max_refined = codes.pair_ns / refine_ns(self.searched)
        yield from codes.scan(*given)
        if codes.has_failed:
            self._code_types = finer
