"""The segment that rules pairs out of a euclidean or cityblock search by the codes of its rows."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from skdist._backends.common.bounds import generous
from skdist._backends.cpu.search.estimate import SinkArguments
from skdist._backends.cpu.search.quantizer import ONE_PIECE, ScalarQuantizer
from skdist._backends.cpu.search.segments import BoundReferences, Segment, shuffled
from skdist._costs import costs
from skdist._utils.chunking import gen_slices, round_up
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.cpu.llvm.compile import Kernel
from skdist_kernels.cpu.llvm.ir import CACHE_LINE
from skdist_kernels.cpu.llvm.small_integers import CodeType
from skdist_kernels.cpu.llvm.stored import Number
from skdist_kernels.cpu.search.code_loop import BudgetSlot, ScanArguments, code_loop, tile_height
from skdist_kernels.cpu.search.codes import WORD_BYTES, panel_lanes
from skdist_kernels.cpu.search.stored_rows import StoredDistance, new_scratch
from skdist_kernels.cpu.sinks.selections import Selection
from skdist_kernels.formula import BOUND

_ROUTE_NAMES = {8: RouteName.CODES_8, 16: RouteName.CODES_16}


def compare_ns(code_type: CodeType, width: int) -> float:
    """About the time to compare two codes, when there are many queries."""
    table = costs().search
    n_bytes = WORD_BYTES * (code_type.n_words(width) + table.code_overhead_words)
    factor = table.cityblock_code_factor if code_type.p == 1 else 1
    return n_bytes * table.code_byte_ns * factor


def _aligned_words(shape: tuple[int, ...]) -> np.ndarray:
    """An array that starts on a cache line. A load that straddles two takes twice as long."""
    size = math.prod(shape)
    words = np.empty(size + CACHE_LINE // WORD_BYTES, np.int32)
    first = (-words.ctypes.data % CACHE_LINE) // WORD_BYTES
    return words[first : first + size].reshape(shape)


class BoundScan(NamedTuple):
    """The kernel of a scan, with the values of its parameters for one quantizer."""

    kernel: Kernel
    param_buffer: np.ndarray


class QuantizedSegment(Segment):
    """References behind a prefilter of their codes.

    The rows are cut into *pieces*, each of every so-manyth row, and each piece is shuffled. In the
    data's own order, nearly every row of a time series would be the nearest so far.

    Parameters
    ----------
    prepared : the segment's prepared rows, if they are at hand. They stand in for the stored ones.
    scans : a cache of kernels, which segments with one quantizer and one kind of rows may share.

    Attributes
    ----------
    reads_stored_rows : whether the kernel prepares a row as it is stored, and needs no copy.
    has_given_up : whether some scan has given the codes up, because they let too much pass.
    """

    has_structure = True

    def __init__(
        self,
        references: BoundReferences,
        span: slice,
        quantizer: ScalarQuantizer,
        n_threads: int = 1,
        prepared: np.ndarray | None = None,
        scans: dict[Hashable, BoundScan] | None = None,
    ) -> None:
        super().__init__(references, span)
        table = costs().search
        self.quantizer = quantizer
        self.pair_ns = compare_ns(quantizer.code_type, quantizer.width)
        self._max_refining_ns: float | None = None
        self.has_given_up = False
        self._scans = {} if scans is None else scans
        if quantizer.projection is None:
            self._route_name = _ROUTE_NAMES[quantizer.code_type.bits]
        else:
            self._route_name = RouteName.PROJECTED_CODES

        self.reads_stored_rows = prepared is None and references.stored_distance is not None
        if prepared is None and not self.reads_stored_rows:
            prepared = np.ascontiguousarray(references.rows(span))
        self._prepared = prepared

        piece_rows = self.n_rows // table.code_pieces
        piece_rows = min(max(piece_rows, table.min_piece_rows), table.max_piece_rows)
        self._n_pieces = math.ceil(self.n_rows / piece_rows)
        # The rows of a piece lie this far apart, also in a part that has only some of the pieces.
        self._row_step = self._n_pieces
        self._starts = shuffled(self._n_pieces)
        self._order = shuffled(round_up(self.n_rows / self._n_pieces, panel_lanes()))
        self._piece_panels = len(self._order) // panel_lanes()
        n_panels = self._n_pieces * self._piece_panels
        self._panels = _aligned_words((n_panels, 1 + quantizer.n_words, panel_lanes()))
        self._largest_error = np.array([self._encode(n_threads)])

    def _encode(self, n_threads: int) -> float:
        """Fill the panels, and return the largest rounding error."""
        quantizer = self.quantizer
        step = self._row_step
        if self._prepared is not None and quantizer.projection is None:
            return quantizer.encode_references(
                self._prepared, self._starts, step, self._order, self._panels
            )

        # Rows that must be prepared or projected go a piece at a time, to take little memory.
        errors = []

        def encode_piece(piece: int, progress: Progress) -> None:
            first = int(self._starts[piece])
            if self._prepared is None:
                rows = self.references.rows(self.every(step, first))
            else:
                rows = self._prepared[first::step]
            panels = self._panels[piece * self._piece_panels :]
            errors.append(quantizer.encode_references(rows, ONE_PIECE, 1, self._order, panels))

        run_tasks(encode_piece, range(self._n_pieces), n_threads)
        return max(errors)

    def _bind_scan(self, sink: Selection, height: int) -> BoundScan:
        references = self.references
        metric = references.metric
        quantizer = self.quantizer
        radius = metric.pruning_radius if quantizer.code_type.p == 2 else BOUND
        assert radius is not None
        distance = references.stored_distance
        if distance is None or not self.reads_stored_rows:
            prepared_form = Number("f", references.dtype.itemsize)
            distance = StoredDistance(metric.formula, (), prepared_form, references.dtype)
        loop = code_loop(distance, generous(radius), quantizer.code_type, sink, height)
        values = {
            **references.values,
            "code_scale": quantizer.scale,
            "code_margin": quantizer.margin,
        }
        return BoundScan(loop.kernel, loop.parameters.to_buffer(values, references.dtype))

    def filtered_query_ns(self, share: float, n_queries: int) -> float:
        return self.n_rows * self.pair_ns * (1 + costs().search.code_read_queries / n_queries)

    def splittable_ns(self, n_queries: int) -> float:
        return n_queries * self.filtered_query_ns(share=1, n_queries=n_queries)

    def parts(self, count: int) -> list[Segment]:
        """Share out the pieces. Each part keeps the whole span, through which its rows lie."""
        parts: list[Segment] = []
        for pieces in gen_slices(0, self._n_pieces, math.ceil(self._n_pieces / count)):
            part = copy.copy(self)
            part._starts = self._starts[pieces]
            part._n_pieces = len(part._starts)
            part._panels = self._panels[pieces.start * self._piece_panels :]
            parts.append(part)
        return parts

    def expect_finer_codes(self) -> None:
        """Give these codes up sooner, since finer ones and not a direct scan will follow."""
        # Those take twice as long, so they win once refining takes as long as the scan.
        self._max_refining_ns = self.pair_ns

    def scan(
        self, x: np.ndarray, sink: Selection, arguments: SinkArguments, k: int, progress: Progress
    ) -> None:
        self.scan_from(0, x, sink, arguments, k, progress)

    def scan_from(
        self,
        first_piece: int,
        x: np.ndarray,
        sink: Selection,
        arguments: SinkArguments,
        k: int,
        progress: Progress,
    ) -> None:
        """Do what :meth:`scan` does, for the pieces from ``first_piece`` on."""
        note_route(self._route_name)
        table = costs().search
        # Even perfect codes let about k·ln(rows) pairs pass while a query's bound is still loose.
        n_unavoidable = table.loose_bound_factor * k * math.log(self.n_rows)
        budget = np.empty(len(BudgetSlot))
        budget[BudgetSlot.PAIRS_LEFT] = len(x) * (n_unavoidable + table.free_refined_pairs)
        max_refining_ns = self._max_refining_ns
        if max_refining_ns is None:
            max_refining_ns = table.give_up_factor * self.direct_pair_ns(len(x))
        budget[BudgetSlot.GAIN_PER_PAIR] = max_refining_ns / self.references.refine_ns

        next_piece = self.scan_codes(first_piece, x, sink, arguments, budget, progress)
        if next_piece < self._n_pieces:
            self.has_given_up = True
            self.scan_rest(next_piece, x, sink, arguments, k, progress)

    def scan_rest(
        self,
        first_piece: int,
        x: np.ndarray,
        sink: Selection,
        arguments: SinkArguments,
        k: int,
        progress: Progress,
    ) -> None:
        """Scan the pieces from ``first_piece`` on without these codes."""
        for first in self._starts[first_piece:].tolist():
            arguments = sink.count_seen(arguments, len(self._order))
            self.scan_directly(self.every(self._row_step, first), x, sink, arguments, k, progress)

    def scan_codes(
        self,
        first_piece: int,
        x: np.ndarray,
        sink: Selection,
        arguments: SinkArguments,
        budget: np.ndarray,
        progress: Progress,
    ) -> int:
        """Scan pieces until the ``budget`` of refined pairs is spent, and return the next one."""
        n_queries = len(x)
        height = tile_height(n_queries)
        scan = self._scans.get((sink, height))
        if scan is None:
            scan = self._scans[sink, height] = self._bind_scan(sink, height)

        table = costs()
        pair_ns = table.search.slow_scan_factor * self.pair_ns
        piece_ns = pair_ns * (n_queries + table.search.code_read_queries) * len(self._order)
        pieces_at_once = math.ceil(table.blocks.max_block_ns / piece_ns)

        queries = self.quantizer.encode_queries(x)
        rows = self.references.stored_rows(self.span) if self._prepared is None else self._prepared
        thresholds = np.empty(n_queries + height, np.int32)
        scratch = new_scratch(x)
        sink_arguments = sink.shift_columns(arguments, self.span.start)
        piece = first_piece
        while piece < self._n_pieces and budget[BudgetSlot.PAIRS_LEFT] >= 0:
            own_arguments = ScanArguments(
                x=x,
                x_codes=queries.codes,
                x_errors=queries.errors,
                rows=rows,
                panels=self._panels[piece * self._piece_panels :],
                y_error=self._largest_error,
                starts=self._starts[piece : piece + pieces_at_once],
                step=self._row_step,
                order=self._order,
                param_buffer=scan.param_buffer,
                budget=budget,
                thresholds=thresholds,
                scratch=scratch,
            )
            piece += scan.kernel(own_arguments + sink_arguments)
            progress.step()
        return piece
