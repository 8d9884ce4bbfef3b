"""Blocks of sparse rows, under a metric that can ignore the columns where both are zero."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skdist._backends.cpu.blocks import even_step
from skdist._backends.cpu.sources.base import BlockSource, Feed
from skdist._core.binding import Binding
from skdist._core.problem import Problem
from skdist._core.references import Extensible
from skdist._costs import costs
from skdist._inputs.operand import Entries, Operand, as_contiguous
from skdist._inputs.sparse import SparseOperand
from skdist._metrics.spec import BoundMetric
from skdist._metrics.steps import Binarize, RowMap
from skdist._utils.chunking import Block, entry_slices, gen_slices, length
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import count_threads
from skdist_kernels.cpu.dense.pair_loop import row_dtype
from skdist_kernels.cpu.sinks.base import STORE, BlockArguments, Sink, StoreArguments
from skdist_kernels.cpu.sparse.inverted_index import MAX_ROWS, InvertedIndex, build_index
from skdist_kernels.cpu.sparse.loop import sparse_loop
from skdist_kernels.cpu.sparse.rows import SparseFormula, SparseRows
from skdist_kernels.layout import Layout
from skdist_kernels.zeros import vanishes_at_zero

_ENTRY_BYTES = 96
"""The memory of an entry as read, as prepared and as indexed, with its share of the buckets."""
_ROW_BYTES = 64
"""The memory of a row apart from its entries and its facts: its start, and its blank entry."""
_FACT_BYTES = 8
"""A fact is a float64."""
_PANEL_OBJECT_BYTES = 2048
"""The memory of the Python objects that hold a panel."""
_BITS_PER_BYTE = 8


class _SparseRoute(NamedTuple):
    """A metric's formula for sparse rows, with the values of its parameters."""

    formula: SparseFormula
    param_buffer: np.ndarray


def _sparse_route(binding: Binding) -> _SparseRoute | None:
    """Return the route, or None unless the metric can ignore the columns where both rows are 0."""
    metric = binding.metric
    dtype = binding.dtype
    assert isinstance(metric, BoundMetric)
    if not all(isinstance(step, RowMap | Binarize) for step in metric.steps):
        return None
    maps = tuple(step.expression for step in metric.steps if isinstance(step, RowMap))
    if not vanishes_at_zero([*metric.formula.roots, *maps], metric.values, dtype):
        return None
    formula = SparseFormula(metric.formula, maps, dtype)
    return _SparseRoute(formula, formula.parameters.to_buffer(metric.values, dtype))


def _mean_entries(operand: Operand) -> float:
    return operand.mean_entries if isinstance(operand, SparseOperand) else operand.n_features


def _is_faster_dense(x: Operand, y: Operand) -> bool:
    """Say whether the rows are so narrow and so full that dense tiles are faster."""
    forms = costs().forms
    width = x.n_features
    if width > forms.densified_max_features:
        return False
    return _mean_entries(x) * _mean_entries(y) >= forms.densified_min_share * width**2


def sparse_blocks(problem: Problem, metric: BoundMetric) -> SparseBlocks | None:
    """Return the source of the problem's blocks, or None if dense blocks suit it better."""
    has_sparse_rows = isinstance(problem.x, SparseOperand) or isinstance(problem.y, SparseOperand)
    if not has_sparse_rows or problem.batch or _is_faster_dense(problem.x, problem.y):
        return None
    route = problem.binding.derive(_sparse_route)
    return None if route is None else SparseBlocks(problem, metric, route)


def _true_entries(entries: Entries, n_bits: int | None) -> Entries:
    """Return an entry of 1 for each value that is true, or for each set bit of packed bytes."""
    starts, columns, values = entries
    if n_bits is not None:
        set_bits = np.flatnonzero(np.unpackbits(values))
        entry_of_bit, place_in_byte = np.divmod(set_bits, _BITS_PER_BYTE)
        columns = columns[entry_of_bit] * np.int64(_BITS_PER_BYTE) + place_in_byte
        is_counted = columns < n_bits  # The last byte may end in padding.
        columns = columns[is_counted]
        starts = set_bits[is_counted].searchsorted(starts * np.int64(_BITS_PER_BYTE))
    return Entries(starts, columns, np.ones(len(columns), bool))


class _Panel(NamedTuple):
    """The references in ``span``, prepared and indexed by their columns."""

    span: slice
    rows: SparseRows
    by_column: InvertedIndex

    @property
    def n_bytes(self) -> int:
        arrays = [*self.rows, self.by_column.buckets, self.by_column.records]
        return sum(array.nbytes for array in arrays) + _PANEL_OBJECT_BYTES


class _FittedPanels(dict[int, _Panel], Extensible):
    """The panels of fitted references, by their first row."""

    def extended(self, operand: Operand) -> _FittedPanels:
        return _FittedPanels(self)


class SparseBlocks(BlockSource):
    """Computes blocks from the stored entries alone.

    A block is cut again by its entries, since a few rows may hold most of those. Its references are
    taken a *panel* at a time, and the first panels are kept for the next rows to use.
    """

    def __init__(self, problem: Problem, metric: BoundMetric, route: _SparseRoute) -> None:
        super().__init__(problem.dtype)
        self.x, self.y = problem.encoded
        self._formula, self._param_buffer = route
        self._binarize = next((step for step in metric.steps if isinstance(step, Binarize)), None)
        self._n_bits = None if self._binarize is None else self._binarize.n_bits
        self._width = self.x.n_features if self._n_bits is None else self._n_bits
        self._x_starts = self.x.row_starts
        self._y_starts = self.y.row_starts
        self._panel_rows = even_step(max(self.y.n_rows, 1), MAX_ROWS)

        self.pair_bytes = 0
        self.row_bytes = _ROW_BYTES + _FACT_BYTES * self._formula.n_facts
        self._estimate_times(_mean_entries(problem.x), _mean_entries(problem.y))
        self._divide_budget(problem.options.budget, count_threads(problem.options.n_jobs))

        self._kept: dict[tuple[int, int], _Panel] = {}
        self._lock = threading.Lock()
        self._fitted: _FittedPanels | None = None
        if problem.prepared is not None and self.y is problem.prepared.operand:
            key = (SparseBlocks, problem.binding.context)
            self._fitted = problem.prepared.derived.setdefault(key, _FittedPanels())
            self.holds_columns = True

    def _estimate_times(self, x_entries: float, y_entries: float) -> None:
        """Set ``pair_ns`` and ``row_ns``, from the mean number of entries in a row of each side."""
        table = costs().sources
        n_shared_columns = x_entries * y_entries / self._width
        term_ns = table.sparse_term_ns + self._formula.parts.term_cost * table.sparse_instruction_ns
        merge_ns = (x_entries + y_entries) * table.sparse_merge_entry_ns
        self.pair_ns = table.sparse_pair_ns + n_shared_columns * term_ns + merge_ns
        self.row_ns = table.sparse_row_ns + max(x_entries, y_entries) * table.sparse_entry_ns

    def _divide_budget(self, budget: int, n_threads: int) -> None:
        """Give a quarter of the budget to the panels in use, and a quarter to those kept."""
        table = costs().sources
        # With few rows on one side, the time goes into getting the others ready.
        shorter_side = min(self.x.n_rows, self.y.n_rows)
        is_thin = shorter_side * self.pair_ns < self.row_ns * table.sparse_thin_share

        n_affordable = max(budget // 4 // n_threads // _ENTRY_BYTES, table.min_panel_entries)
        n_wanted = table.thin_panel_entries if is_thin else table.max_panel_entries
        self._max_entries = min(n_affordable, n_wanted)
        if self._n_bits is not None:
            self._max_entries //= _BITS_PER_BYTE

        self._room_bytes = budget // 4
        # The estimate for an entry is generous, so about twice as many fit.
        keeps_all = int(self._y_starts[-1]) * _ENTRY_BYTES < 2 * self._room_bytes
        if self.x.n_rows <= table.sparse_strip_rows:
            self._room_bytes = 0  # No later rows will want a panel.
        elif keeps_all and not is_thin:
            self.row_ns = table.sparse_kept_row_ns

    def _prepare(self, side: str, rows: slice) -> SparseRows:
        """Read and prepare some rows of the side "x" or "y"."""
        note_route(RouteName.SPARSE)
        operand = self.x if side == "x" else self.y
        entries = operand.entries(rows)
        if self._binarize is not None:
            entries = _true_entries(entries, self._n_bits)
        values = as_contiguous(entries.values, row_dtype(self._formula.formula, self.dtype))
        return self._formula.prepare(
            side, entries.starts, entries.columns, values, self._param_buffer, self._width
        )

    def _new_panel(self, span: slice) -> _Panel:
        rows = self._prepare("y", span)
        return _Panel(span=span, rows=rows, by_column=build_index(rows, self._width))

    def _panels(self, columns: slice) -> Iterator[_Panel]:
        """Yield the panels of some references, and keep them while there is room."""
        # All blocks cut at the same multiples, so that they can share their panels.
        aligned_start = columns.start - columns.start % self._panel_rows
        for run in gen_slices(aligned_start, columns.stop, self._panel_rows):
            wanted = slice(max(run.start, columns.start), run.stop)
            for span in entry_slices(self._y_starts, wanted, self._max_entries):
                panel = self._kept.get((span.start, span.stop))
                if panel is None:
                    panel = self._new_panel(span)
                    self._keep(panel)
                yield panel

    def _keep(self, panel: _Panel) -> None:
        with self._lock:
            self._room_bytes -= panel.n_bytes
            if self._room_bytes > 0:
                self._kept[panel.span.start, panel.span.stop] = panel

    def _fitted_panels(self, fitted: _FittedPanels) -> Iterator[_Panel]:
        """Yield the panels of all the references. Appended rows change only the last one kept."""
        for run in gen_slices(0, self.y.n_rows, MAX_ROWS):
            for span in entry_slices(self._y_starts, run, costs().sources.max_panel_entries):
                panel = fitted.get(span.start)
                if panel is None or panel.span != span:
                    panel = self._new_panel(span)
                    fitted[span.start] = panel
                yield panel

    def _feed_piece(
        self, x: SparseRows, top: int, columns: slice, sink: Sink, arguments: BlockArguments
    ) -> None:
        """Hand a sink the pairs of prepared rows, which start at row ``top`` of its block."""
        loop = sparse_loop(self._formula, sink)
        searches_all = sink.filters and length(columns) == self.y.n_rows
        if self._fitted is not None and searches_all:
            panels = self._fitted_panels(self._fitted)
        else:
            panels = self._panels(columns)
        for panel in panels:
            column0 = arguments.column0 + panel.span.start - columns.start
            own_arguments = arguments._replace(column0=column0)
            loop(
                x, top, panel.rows, panel.by_column, self._param_buffer, self._width, own_arguments
            )

    def feed_rows(self, rows: slice, sink: Sink) -> Feed:
        pieces = list(entry_slices(self._x_starts, rows, self._max_entries))
        # Several pieces do not fit the budget together, so they are prepared for each block anew.
        only_piece = self._prepare("x", rows) if len(pieces) == 1 else None

        def feed(columns: slice, arguments: BlockArguments) -> None:
            for piece in pieces:
                x = self._prepare("x", piece) if only_piece is None else only_piece
                self._feed_piece(x, piece.start - rows.start, columns, sink, arguments)

        return feed

    def store(self, block: Block, arguments: StoreArguments) -> None:
        first_column = block.columns.start
        if arguments.layout != Layout.FULL and first_column == block.rows.start:
            # The sink skips what is left of the diagonal, so the block can start with a whole
            # panel, which all strips then share.
            overhang = first_column % self._panel_rows
            arguments = arguments._replace(column0=arguments.column0 - overhang)
            first_column -= overhang
        feed = self.feed_rows(block.rows, STORE)
        feed(slice(first_column, block.columns.stop), arguments)

    def paired(self, rows: slice) -> np.ndarray:
        parts = []
        for run in entry_slices(self._x_starts, rows, self._max_entries):
            for piece in entry_slices(self._y_starts, run, self._max_entries):
                x = self._prepare("x", piece)
                y = self._prepare("y", piece)
                parts.append(self._formula.paired(x, y, self._param_buffer, self._width))
        return np.concatenate(parts)
