"""Blocks of sparse rows, under a metric that can ignore the columns where both are zero."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from skdist._backends.cpu.blocks import even_step
from skdist._backends.cpu.sources.base import BlockSource, Search
from skdist._core.binding import Binding
from skdist._core.problem import Problem
from skdist._core.references import Extensible
from skdist._inputs.operand import Entries, Operand, as_contiguous
from skdist._inputs.sparse import SparseOperand
from skdist._metrics.spec import BoundMetric
from skdist._metrics.steps import Binarize, RowMap
from skdist._utils.chunking import Block, entry_slices, gen_slices, length
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import count_threads
from skdist_kernels.cpu.dense.pair_loop import row_dtype
from skdist_kernels.cpu.sinks.base import STORE, Sink, StoreArguments
from skdist_kernels.cpu.sparse.loop import MAX_ROWS, Index, build_index, sparse_loop
from skdist_kernels.cpu.sparse.rows import SparseFormula, SparseRows
from skdist_kernels.layout import Layout
from skdist_kernels.zeros import vanishes_at_zero

_ENTRY_BYTES = 96
"""For an entry as read, as prepared and as indexed, with its share of the buckets."""
_MIN_ENTRIES, _CACHED_ENTRIES, _MAX_ENTRIES = 2**12, 2**16, 2**19
_ONE_STRIP = 16  # So few rows are not cut up, unless their entries call for it.
# Narrow rows that share this much of their columns are faster in dense tiles.
_DENSE_SHARE, _DENSE_WIDTH = 1 / 50, 2**14


_SparseRoute = tuple[SparseFormula, np.ndarray]
"""A formula and its parameter buffer."""


def _sparse_route(binding: Binding) -> _SparseRoute | None:
    """None unless the metric can ignore the columns where both rows are zero."""
    metric, dtype = binding.metric, binding.dtype
    assert isinstance(metric, BoundMetric)
    if not all(isinstance(step, RowMap | Binarize) for step in metric.steps):
        return None
    maps = tuple(step.expression for step in metric.steps if isinstance(step, RowMap))
    if not vanishes_at_zero([*metric.formula.roots, *maps], metric.values, dtype):
        return None
    sparse = SparseFormula(metric.formula, maps, dtype)
    return sparse, sparse.parameters.to_buffer(metric.values, dtype)


def _mean_entries(operand: Operand) -> float:
    return operand.mean_entries if isinstance(operand, SparseOperand) else operand.n_features


def sparse_blocks(problem: Problem, metric: BoundMetric) -> SparseBlocks | None:
    """The source of the problem's blocks, unless dense blocks suit it better."""
    x, y = problem.x, problem.y
    if not (isinstance(x, SparseOperand) or isinstance(y, SparseOperand)) or problem.batch:
        return None
    width = x.n_features
    if width <= _DENSE_WIDTH and _mean_entries(x) * _mean_entries(y) >= _DENSE_SHARE * width**2:
        return None
    route = problem.binding.derive(_sparse_route)
    return None if route is None else SparseBlocks(problem, metric, route)


def _true_entries(entries: Entries, n_bits: int | None) -> Entries:
    """A 1 for each value that is true, or for each set bit of packed bytes."""
    starts, columns, values = entries
    if n_bits is not None:
        places = np.flatnonzero(np.unpackbits(values))
        columns = columns[places // 8] * np.int64(8) + places % 8
        kept = columns < n_bits
        starts, columns = places[kept].searchsorted(starts * np.int64(8)), columns[kept]
    return Entries(starts, columns, np.ones(len(columns), bool))


class _FittedPanels(dict[int, tuple[int, SparseRows, Index]], Extensible):
    """The panels of fitted references by their first row: the end, the rows and their index."""

    def extended(self, operand: Operand) -> _FittedPanels:
        return _FittedPanels(self)


class SparseBlocks(BlockSource):
    """Blocks are cut again by their entries, since a few rows may hold most of those."""

    def __init__(self, problem: Problem, metric: BoundMetric, route: _SparseRoute) -> None:
        super().__init__(problem.dtype)
        self.x, self.y = problem.encoded
        self.sparse, self.param_buffer = route
        self.binarize = next((step for step in metric.steps if isinstance(step, Binarize)), None)
        n_bits = self.binarize.n_bits if self.binarize else None
        self.width = self.x.n_features if n_bits is None else n_bits

        in_x, in_y = _mean_entries(problem.x), _mean_entries(problem.y)
        term_ns = 1 + self.sparse.parts.term_cost / 2
        # Any pair may need a merge, and a block of nothing else must still end within a second.
        self.pair_ns = 1 + term_ns * in_x * in_y / self.width + (in_x + in_y) / 32
        self.row_ns = 50 + 10 * max(in_x, in_y)
        # With few rows on one side, the time goes into getting the others ready.
        is_thin = min(self.x.n_rows, self.y.n_rows) * self.pair_ns < self.row_ns / 2

        budget = problem.options.budget
        share = budget // 4 // count_threads(problem.options.n_jobs)
        limit = max(share // _ENTRY_BYTES, _MIN_ENTRIES)
        limit = min(limit, _CACHED_ENTRIES if is_thin else _MAX_ENTRIES)
        self._max_entries = limit if n_bits is None else limit // 8
        self._x_starts, self._y_starts = self.x.row_starts, self.y.row_starts
        self._step = even_step(max(self.y.n_rows, 1), MAX_ROWS)
        self._kept: dict[tuple[int, int], tuple[SparseRows, Index]] = {}
        self._room, self._lock = budget // 4, threading.Lock()
        if self.x.n_rows <= _ONE_STRIP:
            self._room = 0  # No later rows will want a panel, so each can reuse the last's memory.
        elif not is_thin and int(self._y_starts[-1]) * _ENTRY_BYTES < 2 * self._room:
            self.row_ns = 20
        self._fitted: dict[int, tuple[int, SparseRows, Index]] | None = None
        if problem.prepared is not None and self.y is problem.prepared.operand:
            key = SparseBlocks, problem.binding.context
            self._fitted, self.holds_columns = (
                problem.prepared.derived.setdefault(key, _FittedPanels()),
                True,
            )
        self.row_bytes, self.pair_bytes = 64 + 8 * self.sparse.n_facts, 0

    def _prepare(self, side: str, rows: slice) -> SparseRows:
        entries = (self.x if side == "x" else self.y).entries(rows)
        if self.binarize is not None:
            entries = _true_entries(entries, self.binarize.n_bits)
        note_route(RouteName.SPARSE)
        values = as_contiguous(entries.values, row_dtype(self.sparse.formula, self.dtype))
        starts, columns, _ = entries
        return self.sparse.prepare(side, starts, columns, values, self.param_buffer, self.width)

    def _panels(self, columns: slice) -> Iterator[tuple[int, SparseRows, Index]]:
        """The references, prepared and indexed. The first are kept for the next rows to use."""
        for run in gen_slices(columns.start - columns.start % self._step, columns.stop, self._step):
            run = slice(max(run.start, columns.start), run.stop)
            for chunk in entry_slices(self._y_starts, run, self._max_entries):
                panel = self._kept.get((chunk.start, chunk.stop))
                if panel is None:
                    rows = self._prepare("y", chunk)
                    panel = rows, build_index(rows, self.width)
                    with self._lock:
                        self._room -= sum(part.nbytes for part in (*rows, *panel[1][:2])) + 2048
                        if self._room > 0:
                            self._kept[chunk.start, chunk.stop] = panel
                yield chunk.start, *panel

    def _fitted_panels(self) -> Iterator[tuple[int, SparseRows, Index]]:
        """All the references. Appended rows change only the last of the panels that are kept."""
        assert self._fitted is not None
        for run in gen_slices(0, self.y.n_rows, MAX_ROWS):
            for chunk in entry_slices(self._y_starts, run, _MAX_ENTRIES):
                if self._fitted.get(chunk.start, (None,))[0] != chunk.stop:
                    rows = self._prepare("y", chunk)
                    self._fitted[chunk.start] = chunk.stop, rows, build_index(rows, self.width)
                yield chunk.start, *self._fitted[chunk.start][1:]

    def _offer(self, x: SparseRows, top: int, columns: slice, sink: Sink, arguments: Any) -> None:
        loop = sparse_loop(self.sparse, sink)
        is_fitted = self._fitted is not None and sink.filters and length(columns) == self.y.n_rows
        for left, y, index in self._fitted_panels() if is_fitted else self._panels(columns):
            own = arguments._replace(column0=arguments.column0 + left - columns.start)
            loop(x, top, y, index, self.param_buffer, self.width, own)

    def search(self, rows: slice, sink: Sink, n_wanted: int) -> Search:
        pieces = list(entry_slices(self._x_starts, rows, self._max_entries))
        whole = self._prepare("x", rows) if len(pieces) == 1 else None

        def offer(columns: slice, arguments: Any) -> None:
            for piece in pieces:
                x = whole or self._prepare("x", piece)
                self._offer(x, piece.start - rows.start, columns, sink, arguments)

        return offer

    def store(self, block: Block, arguments: StoreArguments) -> None:
        first = block.columns.start
        if arguments.layout != Layout.FULL and first == block.rows.start:
            # The sink skips what is left of the diagonal, so all strips can share one index.
            arguments = arguments._replace(column0=arguments.column0 - first % self._step)
            first -= first % self._step
        self.search(block.rows, STORE, 0)(slice(first, block.columns.stop), arguments)

    def paired(self, rows: slice) -> np.ndarray:
        parts = [
            self.sparse.paired(
                self._prepare("x", piece), self._prepare("y", piece), self.param_buffer, self.width
            )
            for run in entry_slices(self._x_starts, rows, self._max_entries)
            for piece in entry_slices(self._y_starts, run, self._max_entries)
        ]
        return np.concatenate(parts)
