"""The loop that scans the codes of references, and refines the pairs that their bound lets pass.

::

    for each piece of the references, until too many pairs have passed:
        for each stretch of its panels that fits the cache:
            for each tile of queries:
                for each panel: sum over the words in registers, and list the pairs that pass
                refine the listed pairs that still pass, and tighten their queries' thresholds

A pair's *score* is the sum over the words less half the reference's bias. The distance of the two
codes, to the power p, is then the query's bias less twice the score, so a near pair scores high.
A reference is refined from its stored row, which is widened and prepared on the spot.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.dense.along_rows import scalar_scope
from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, I32, I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.small_integers import CodeType, byte_dot
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.cpu.search.codes import panel_lanes
from skdist_kernels.cpu.search.stored_rows import StoredDistance, prefetch_row
from skdist_kernels.cpu.sinks.selections import Selection
from skdist_kernels.expression import Expr, scalar
from skdist_kernels.formula import BOUND, Parameters
from skdist_kernels.lazy import bounded_cache, cached_property

ERROR_SLACK = 1.01
"""A rounding error is itself a float32 sum of up to 2¹⁴ terms, which is off by less than 1%."""

_SCALE = scalar("code_scale")
_MARGIN = scalar("code_margin")
_STRETCH_BYTES = 2**17
"""The codes that all tiles of queries scan in turn, while they stay in the second-level cache."""
_MAX_LISTED = 24
"""So many rows can be on their way from memory at once."""
_ALL_PASS = -(2**31)
_NONE_PASS = 2**31 - 1
"""The lowest threshold and the highest."""
_SHORT_TILE = 4
_TALL_TILE = 12


class BudgetSlot(IntEnum):
    """The places in the float64 array that tells a scan when to give up."""

    PAIRS_LEFT = 0
    """The pairs that may yet be refined. The scan updates it, and stops once it is negative."""
    GAIN_PER_PAIR = 1
    """What each scanned pair adds to that."""


class _ListSlot(IntEnum):
    """The places in an entry of the list of pairs that have passed."""

    QUERY = 0
    REFERENCE = 1
    SCORE = 2


class ScanArguments(NamedTuple):
    """The kernel's arguments, before those of the sink.

    Attributes
    ----------
    x, x_codes, x_errors : the prepared queries, and what ``encode_loop`` made of them.
    rows, panels : the stored references, and their codes.
    y_error : one float64, the largest rounding error of a reference.
    starts, step, order : where each place of a piece is among ``rows``, as in ``encode_loop``.
    param_buffer : the values of the loop's ``parameters``.
    budget : an array with the places of ``BudgetSlot``.
    thresholds : room for an int32 for each query, and for one more tile of queries.
    scratch : the result of ``new_scratch``.
    """

    x: Argument
    x_codes: Argument
    x_errors: Argument
    rows: Argument
    panels: Argument
    y_error: Argument
    starts: Argument
    step: Argument
    order: Argument
    param_buffer: Argument
    budget: Argument
    thresholds: Argument
    scratch: Argument


@dataclass(frozen=True)
class CodeLoop:
    """A compiled scan, whose kernel returns the number of pieces that it has scanned.

    Besides the metric's parameters it reads two scalars. ``code_scale`` leads from the units of
    prepared rows to those of codes, and ``code_margin`` covers the floating-point error of that.

    Attributes
    ----------
    distance : the metric, by which a pair that passes is refined.
    radius : rows whose value is within ``BOUND`` are at most so far apart, in the codes' norm.
    height : the queries in a tile.
    """

    distance: StoredDistance
    radius: Expr
    code_type: CodeType
    sink: Selection
    height: int

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters([*self.distance.roots, self.radius, _SCALE, _MARGIN])

    @cached_property
    def kernel(self) -> Kernel:
        dtype = self.distance.dtype
        own_types = ScanArguments(
            x=ArrayType(dtype, 2),
            x_codes=ArrayType(np.int32, 3),
            x_errors=ArrayType(np.float64, 1),
            rows=ArrayType(self.distance.stored.storage, 2),
            panels=ArrayType(np.int32, 3),
            y_error=ArrayType(np.float64, 1),
            starts=ArrayType(np.int64, 1),
            step=INTEGER,
            order=ArrayType(np.int64, 1),
            param_buffer=ArrayType(dtype, 2),
            budget=ArrayType(np.float64, 1),
            thresholds=ArrayType(np.int32, 1),
            scratch=ArrayType(dtype, 2),
        )

        def write(code: Code, *arguments: Array | Value) -> Value:
            own = ScanArguments._make(arguments[: len(own_types)])
            sink = self.sink.bind(code, code.constant(0), arguments[len(own_types) :])
            return _ScanWriter(self, own, sink).write()

        types = [*own_types, *self.sink.types(dtype)]
        identity = [self.distance.identity, self.sink.digest, self.radius.digest]
        return build_kernel(write, types, "codes", identity, self.code_type, self.height)


code_loop = bounded_cache(CodeLoop)


def tile_height(n_queries: int) -> int:
    """The queries in a tile: as many as leave registers for a panel and for the step's own work."""
    if n_queries < _SHORT_TILE:
        return 1
    dot = byte_dot()
    # Only the VNNI instructions, whose offset is 128, add to their sums with no spare register.
    has_vnni = dot is not None and dot.offset == 128
    return _TALL_TILE if has_vnni and current_target().registers == 32 else _SHORT_TILE


class _ScanWriter:
    """Writes the kernel of a :class:`CodeLoop`."""

    def __init__(self, loop: CodeLoop, args: ScanArguments, sink: Selection) -> None:
        self.loop = loop
        self.args = args
        self.sink = sink
        self.code = sink.code
        self.lanes = panel_lanes()
        self.thresholds = args.thresholds.data
        self.scope = scalar_scope(loop.parameters, args.param_buffer.data)

        tile_size = loop.height * self.lanes
        self.scores = self.code.stack(I32, tile_size)
        # A list that is not yet full must have room for a whole tile.
        self.listed = self.code.stack(I64, len(_ListSlot) * (_MAX_LISTED + tile_size))
        self.n_listed = self.code.variable(0)
        self.n_refined = self.code.variable(0)

    def write(self) -> Value:
        code = self.code
        args = self.args
        budget = args.budget.data
        n_queries = args.x.shape[0]
        with code.loop(0, n_queries + self.loop.height) as i:
            self.thresholds[i] = _NONE_PASS  # That stays for the padding of the last tile.
            with code.when(i < n_queries):
                self._update_threshold(i)

        piece = code.variable(0)
        with code.repeat_while(
            lambda: (piece.value < args.starts.shape[0]) & (budget[BudgetSlot.PAIRS_LEFT] >= 0)
        ):
            self.n_refined.value = code.constant(0)
            self._scan_piece(piece.value)
            n_scanned = (n_queries * args.order.shape[0]).cast(F64)
            balance = budget[BudgetSlot.PAIRS_LEFT] + budget[BudgetSlot.GAIN_PER_PAIR] * n_scanned
            budget[BudgetSlot.PAIRS_LEFT] = balance - self.n_refined.value.cast(F64)
            piece.value = piece.value + 1
        return piece.value

    def _scan_piece(self, piece: Value) -> None:
        code = self.code
        n_panels = self.args.order.shape[0] // self.lanes
        stretch = code.constant(_STRETCH_BYTES) // self.args.panels.strides[0] + 1
        with (
            code.loop(0, n_panels, stretch) as first,
            code.loop(0, self.args.x.shape[0], self.loop.height) as top,
        ):
            stop = (first + stretch).at_most(n_panels)
            panel = code.variable(first)
            with code.repeat_while(lambda: panel.value < stop):
                # This inner loop has no call, so its operands stay in registers.
                with code.repeat_while(
                    lambda: (panel.value < stop) & (self.n_listed.value < _MAX_LISTED)
                ):
                    self._scan_tile(top, piece, panel.value, n_panels)
                    panel.value = panel.value + 1
                self._refine_listed()

    def _update_threshold(self, i: Value) -> None:
        """Set the lowest score at which a reference may be within the bound of query ``i``."""
        args = self.args
        scope = self.scope.given({BOUND: self.sink.bound(i)})
        radius = scope.evaluate(self.loop.radius).cast(F64)
        scale = scope.evaluate(_SCALE).cast(F64)
        margin = scope.evaluate(_MARGIN).cast(F64)
        rounding_errors = args.x_errors.data[i] + args.y_error.data[0]
        farthest = radius * scale + rounding_errors * ERROR_SLACK + margin
        limit = farthest if self.loop.code_type.p == 1 else farthest * farthest

        # A pair passes if bias − 2 · score ≤ limit. The 1 covers the halving of the reference's
        # bias, and the cast. A limit of NaN or infinity lets every pair pass.
        query_bias = args.x_codes.row(i)[0].cast(F64)
        threshold = (query_bias - limit) * 0.5 - 1
        self.thresholds[i] = (threshold > _ALL_PASS).select(threshold, _ALL_PASS).cast(I32)

    def _score_tile(self, top: Value, panel_words: Pointer) -> list[Value]:
        """For each query of the tile that starts at ``top``, its scores with a panel."""
        code = self.code
        code_type = self.loop.code_type
        lanes = self.lanes
        last_query = self.args.x.shape[0] - 1
        queries = [
            self.args.x_codes.row((top + row).at_most(last_query))
            for row in range(self.loop.height)
        ]
        sums = [code.variable(code_type.start(panel_words.load(0, lanes))) for _ in queries]

        def add_words(first: Value, count: int) -> None:
            y = [panel_words.load((first + word) * lanes, lanes) for word in range(count)]
            for query, running in zip(queries, sums, strict=True):
                x = [query[first + word] for word in range(count)]
                running.value = code_type.step(running.value, x, y)

        # Place 0 holds the biases, so the words run from 1.
        at_once = code_type.words_at_once
        stop = self.args.panels.shape[1]
        first_single = stop - (stop - 1) % at_once
        with code.loop(1, first_single, at_once) as word:
            add_words(word, at_once)
        with code.loop(first_single, stop) as word:
            add_words(word, 1)
        return [code_type.close(running.value) for running in sums]

    def _scan_tile(self, top: Value, piece: Value, panel: Value, n_panels: Value) -> None:
        """Score a tile of queries against a panel, and list the pairs that pass."""
        code = self.code
        scores = self._score_tile(top, self.args.panels.row(piece * n_panels + panel))
        passes = [score >= self.thresholds[top + row] for row, score in enumerate(scores)]
        with code.when(functools.reduce(operator.or_, passes).any(), likely=False):
            rows_that_pass = code.constant(0)
            for row, score in enumerate(scores):
                self.scores[row * self.lanes] = score
                rows_that_pass |= passes[row].any().cast(I64) << row
            with code.each_bit(rows_that_pass) as passing_row:
                own_scores = self.scores + passing_row * self.lanes
                self._list_pairs(top + passing_row, own_scores, piece, panel)

    def _list_pairs(self, i: Value, scores: Pointer, piece: Value, panel: Value) -> None:
        """List the references of a panel that pass for query ``i``, and prefetch their rows."""
        code = self.code
        args = self.args
        passes = scores.load(0, self.lanes) >= self.thresholds[i]
        with code.each_bit(passes.as_flags()) as lane:
            j = args.starts.data[piece] + args.order.data[panel * self.lanes + lane] * args.step
            with code.when(j < args.rows.shape[0]), code.when(self.sink.needs_distance(i, j)):
                entry = self.listed + len(_ListSlot) * self.n_listed.value
                entry[_ListSlot.QUERY] = i
                entry[_ListSlot.REFERENCE] = j
                entry[_ListSlot.SCORE] = scores[lane].cast(I64)
                self.n_listed.value = self.n_listed.value + 1
                prefetch_row(args.rows.row(j))

    def _refine_listed(self) -> None:
        """Compute the listed pairs that still pass, hand them to the sink, and empty the list."""
        code = self.code
        args = self.args
        with code.loop(0, self.n_listed.value) as place:
            entry = self.listed + len(_ListSlot) * place
            i = entry[_ListSlot.QUERY]
            j = entry[_ListSlot.REFERENCE]
            with code.when(entry[_ListSlot.SCORE] >= self.thresholds[i].cast(I64)):
                value = self.loop.distance.value(
                    self.loop.parameters,
                    args.param_buffer.data,
                    args.x.row(i),
                    args.rows.row(j),
                    args.scratch,
                )
                self.n_refined.value = self.n_refined.value + 1
                with code.when(~(value > self.sink.bound(i))):
                    self.sink.take(i, j, value)
                    self._update_threshold(i)
        self.n_listed.value = code.constant(0)
