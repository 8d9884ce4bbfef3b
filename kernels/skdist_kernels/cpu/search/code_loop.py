"""The loop that scans the codes of references, and refines the pairs that their bound lets pass.

::

    for each piece of the references, until too many pairs have passed:
        for each stretch of its panels that fits the cache:
            for each tile of queries:
                for each panel: sum over the words in registers, and list the pairs that pass
                refine the listed pairs that still pass, and tighten their queries' thresholds

A *score* is the sum over the words less half the reference's bias, so a near pair scores high.
A reference is refined from its stored row, which is widened and prepared on the spot.
"""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skdist_kernels.cpu.dense.along_rows import AlongRows, pair_value, scalar_scope
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, F64, I32, I64, Code, Pointer, Value
from skdist_kernels.cpu.llvm.small_integers import CodeType, byte_dot
from skdist_kernels.cpu.llvm.stored import Number, convert_row
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.cpu.search.codes import panel_lanes
from skdist_kernels.cpu.sinks.selections import ZOOM, Selection
from skdist_kernels.expression import Expr, scalar
from skdist_kernels.formula import BOUND, Formula, Parameters
from skdist_kernels.lazy import bounded_cache, cached_property

_CACHED_BYTES = 2**17
_MAX_LISTED = 24  # So many rows can be on their way from memory at once.
_PREFETCHED_LINES = 6
_LOWEST, _HIGHEST = -(2**31), 2**31 - 1
MARGIN = scalar("margin")


class Scan(NamedTuple):
    """The kernel's arguments, before those of the sink.

    Attributes
    ----------
    x, x_codes, x_errors : the prepared queries, and what ``encode_loop`` made of them.
    rows, panels : the stored references, and their codes.
    starts, step, order : where each place of a piece is among ``rows``, as in ``encode_loop``.
    budget : float64: the pairs that may yet be refined, what each scanned pair adds to that, and
        the largest rounding error of a reference.
    thresholds, scratch : room for an int32 for each query, padded to a tile, and for two rows.
    """

    x: Any
    x_codes: Any
    x_errors: Any
    rows: Any
    panels: Any
    starts: Any
    step: Any
    order: Any
    param_buffer: Any
    budget: Any
    thresholds: Any
    scratch: Any


@dataclass(frozen=True)
class CodeLoop:
    """Rows whose value is within ``BOUND`` are at most ``radius`` apart in the codes' norm.

    ``maps`` prepare a ``stored`` row. The loop returns the number of pieces that it has scanned.
    """

    formula: Formula
    radius: Expr
    maps: tuple[Expr, ...]
    kind: CodeType
    stored: Number
    dtype: np.dtype
    sink: Selection
    height: int

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters([*self.formula.roots, *self.maps, self.radius, ZOOM, MARGIN])

    @cached_property
    def kernel(self) -> Kernel:
        reals, codes = ArrayType(self.dtype, 2), ArrayType(np.int32, 3)
        doubles, integers = ArrayType(np.float64, 1), ArrayType(np.int64, 1)
        own = [reals, codes, doubles, ArrayType(self.stored.storage, 2), codes, integers, INTEGER]
        own += [integers, reals, doubles, ArrayType(np.int32, 1), reals]
        digests = self.formula.digest, [each.digest for each in (self.radius, *self.maps)]

        def write(code: Code, *arguments: Any) -> Value:
            sink = self.sink.bind(code, code.constant(0), arguments[len(own) :])
            return _Writer(self, Scan(*arguments[: len(own)]), sink).write()

        identity = "codes", digests, self.sink.digest, self.kind, self.stored, self.height
        return build_kernel(write, [*own, *self.sink.types(self.dtype)], *identity)


code_loop = bounded_cache(CodeLoop)


def tile_height(n_queries: int) -> int:
    """As many queries as leave registers for a panel and for the step's own work."""
    dot = byte_dot()
    if n_queries < 4:
        return 1
    return 12 if current_target().registers == 32 and dot and dot.offset == 128 else 4


class _Writer:
    def __init__(self, loop: CodeLoop, scan: Scan, sink: Selection) -> None:
        self.loop, self.scan, self.sink, self.code = loop, scan, sink, sink.code
        self.lanes, self.thresholds = panel_lanes(), scan.thresholds.data
        self.scope = scalar_scope(loop.parameters, scan.param_buffer.data)
        self.scores = self.code.stack(I32, loop.height * self.lanes)
        # An entry is a query, a reference and their score.
        self.listed = self.code.stack(I64, 3 * (_MAX_LISTED + loop.height * self.lanes))
        self.n_listed, self.n_refined = self.code.variable(0), self.code.variable(0)

    def write(self) -> Value:
        code, scan, height, budget = self.code, self.scan, self.loop.height, self.scan.budget.data
        n, n_panels = scan.x.shape[0], scan.order.shape[0] // self.lanes
        with code.loop(0, n + height) as i:
            self.thresholds[i] = _HIGHEST
            with code.when(i < n):
                self._update_threshold(i)
        stretch = code.constant(_CACHED_BYTES) // scan.panels.strides[0] + 1
        piece = code.variable(0)
        with code.repeat_while(lambda: (piece.value < scan.starts.shape[0]) & (budget[0] >= 0)):
            self.n_refined.value = code.constant(0)
            with code.loop(0, n_panels, stretch) as first, code.loop(0, n, height) as top:
                stop, panel = (first + stretch).at_most(n_panels), code.variable(first)
                # The inner loop has no call, so its operands stay in registers.
                with code.repeat_while(lambda: panel.value < stop):
                    with code.repeat_while(
                        lambda: (panel.value < stop) & (self.n_listed.value < _MAX_LISTED)
                    ):
                        self._write_tile(top, piece.value, panel.value, n_panels)
                        panel.value = panel.value + 1
                    self._write_refine()
            n_pairs = (n * scan.order.shape[0]).cast(F64)
            budget[0] = budget[0] + budget[1] * n_pairs - self.n_refined.value.cast(F64)
            piece.value = piece.value + 1
        return piece.value

    def _update_threshold(self, i: Value) -> None:
        scan, scope = self.scan, self.scope.given({BOUND: self.sink.bound(i)})
        radius, zoom, margin = (
            scope.evaluate(n).cast(F64) for n in (self.loop.radius, ZOOM, MARGIN)
        )
        # The factor covers the rounding of the errors themselves.
        reach = radius * zoom + (scan.x_errors.data[i] + scan.budget.data[2]) * 1.01 + margin
        limit = reach if self.loop.kind.p == 1 else reach * reach
        threshold = (scan.x_codes.row(i)[0].cast(F64) - limit) * 0.5 - 1
        self.thresholds[i] = (threshold > _LOWEST).select(threshold, _LOWEST).cast(I32)

    def _write_tile(self, top: Value, piece: Value, panel: Value, n_panels: Value) -> None:
        code, scan, kind, lanes = self.code, self.scan, self.loop.kind, self.lanes
        words, rows = scan.panels.row(piece * n_panels + panel), range(self.loop.height)
        last = scan.x.shape[0] - 1
        queries = [scan.x_codes.row((top + row).at_most(last)) for row in rows]
        sums = [code.variable(kind.start(words.load(0, lanes))) for _ in rows]

        def add(word: Value, count: int) -> None:
            y = [words.load((word + k) * lanes, lanes) for k in range(count)]
            for query, running in zip(queries, sums, strict=True):
                running.value = kind.step(running.value, [query[word + k] for k in range(count)], y)

        at_once, stop = kind.words_at_once, scan.panels.shape[1]
        rest = stop - (stop - 1) % at_once
        with code.loop(1, rest, at_once) as word:
            add(word, at_once)
        with code.loop(rest, stop) as word:
            add(word, 1)
        scores = [kind.close(running.value) for running in sums]
        passes = [score >= self.thresholds[top + row] for row, score in zip(rows, scores)]
        with code.when(functools.reduce(operator.or_, passes).any(), likely=False):
            hit_rows = code.constant(0)
            for row, score in zip(rows, scores):
                self.scores[row * lanes] = score
                hit_rows |= passes[row].any().cast(I64) << row
            with code.each_bit(hit_rows) as hit:
                self._write_list(top + hit, self.scores + hit * lanes, piece, panel)

    def _write_list(self, i: Value, scores: Pointer, piece: Value, panel: Value) -> None:
        code, scan = self.code, self.scan
        with code.each_bit((scores.load(0, self.lanes) >= self.thresholds[i]).as_flags()) as lane:
            j = scan.starts.data[piece] + scan.order.data[panel * self.lanes + lane] * scan.step
            with code.when(j < scan.rows.shape[0]), code.when(self.sink.needs_distance(i, j)):
                entry = self.listed + 3 * self.n_listed.value
                entry[0], entry[1], entry[2] = i, j, scores[lane].cast(I64)
                self.n_listed.value = self.n_listed.value + 1
                for line in range(_PREFETCHED_LINES):
                    scan.rows.row(j).advance(line * CACHE_LINE).prefetch()

    def _write_refine(self) -> None:
        code, scan = self.code, self.scan
        with code.loop(0, self.n_listed.value) as place:
            i, j, score = (self.listed[3 * place + field] for field in range(3))
            with code.when(score >= self.thresholds[i].cast(I64)):
                given = scan.param_buffer.data, scan.x.shape[1], scan.x.row(i), scan.rows.row(j)
                value = code.function(self._distance)(
                    *given, scan.scratch.row(0), scan.scratch.row(1)
                )
                self.n_refined.value = self.n_refined.value + 1
                with code.when(~(value > self.sink.bound(i))):
                    self.sink.take(i, j, value)
                    self._update_threshold(i)
        self.n_listed.value = code.constant(0)

    def _distance(
        self, code: Code, param_buffer: Pointer, width: Value, x: Pointer, y: Pointer, *spare: Any
    ) -> Value:
        """The direct value for a stored row, to the bit as the other routes prepare and sum it."""
        loop, targets = self.loop, itertools.cycle(spare)
        if loop.stored != Number("f", loop.dtype.itemsize):
            y, source = next(targets), y
            convert_row(loop.stored, source, y, width)
        for expression in loop.maps:
            row, y = AlongRows.of(loop.parameters, param_buffer, width, x=y), next(targets)
            row.each_feature(expression, y.__setitem__)
        return pair_value(loop.formula, loop.parameters, param_buffer, width, x, y)
