"""Rule pairs out of a euclidean or cityblock search by codes: rows rounded to 8 or 16 bits.

A row is moved to a centre, scaled, clipped to a box and rounded. Clipping never moves two points
apart, and the norm of what the rounding changed is measured. So by the triangle inequality::

    zoom · distance ≥ distance of the codes − the query's error − the reference's error

A row may first be projected, which never moves two points apart either.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from skdist._backends.common.bounds import generous
from skdist._backends.common.expanded import CITYBLOCK
from skdist._backends.cpu.blocks import MAX_BLOCK_NS
from skdist._backends.cpu.search.projection import Projection, robust_box
from skdist._backends.cpu.search.segments import Searched, Segment, having_met, moved, shuffled
from skdist._inputs.operand import BFloat16Operand, DenseOperand
from skdist._metrics.spec import BoundMetric
from skdist._metrics.steps import RowMap
from skdist._utils.chunking import round_up
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import run_yielding_tasks
from skdist_kernels.cpu.llvm.ir import CACHE_LINE
from skdist_kernels.cpu.llvm.small_integers import CodeType, byte_dot
from skdist_kernels.cpu.llvm.stored import Number
from skdist_kernels.cpu.search.code_loop import Scan, code_loop, tile_height
from skdist_kernels.cpu.search.codes import encode_loop, panel_lanes
from skdist_kernels.cpu.sinks.selections import WITHIN, Selection
from skdist_kernels.formula import BOUND

_MAX_WIDTH = 2**14  # Wider rows leave too few levels within a 32-bit sum.
_MIN_PIECE, _MAX_PIECE, _PIECES = 256, 4096, 16
_NS_PER_CODE_BYTE = 0.0025
_ONLY_ZERO = np.zeros(1, np.int64)
_SPARE = 16  # The kernels write whole vectors, and the thresholds fill whole tiles.


def code_types(metric: BoundMetric, width: int) -> list[CodeType]:
    """The codes that bound this metric on this CPU, the coarsest first."""
    is_euclidean = metric.euclidean is not None and metric.pruning_radius is not None
    if not (is_euclidean or metric.formula == CITYBLOCK) or width > _MAX_WIDTH:
        return []
    return [CodeType(bits, 2 if is_euclidean else 1) for bits in ((8, 16) if byte_dot() else (16,))]


def scan_ns(kind: CodeType, width: int) -> float:
    """About the time to compare two codes, when there are many queries."""
    return _NS_PER_CODE_BYTE * 4 * (kind.n_words(width) + 3) * (3 - kind.p)


def refine_ns(searched: Searched) -> float:
    return 25 + searched.route.row_bytes / 20 + searched.prepare.row_ns


class Coder:
    """The grid that suits a sample of prepared references."""

    def __init__(
        self, kind: CodeType, sample: np.ndarray, projection: Projection | None = None
    ) -> None:
        self.kind, self.projection, info = kind, projection, np.finfo(sample.dtype)
        points = self._points(sample)
        self.width, (centre, reach) = points.shape[1], robust_box(points)
        self.n_words, edge = kind.n_words(self.width), kind.edge(self.width)
        scale = projection.scale if projection else 1
        # Any zoom is correct, as long as the dtype can hold it.
        zoom = edge / reach if float(info.tiny) < edge / reach * scale < float(info.max) else 1
        self._grid = np.r_[zoom, edge, centre].astype(points.dtype)
        # Each coordinate of each of two rows is rounded twice before it is clipped.
        margin = 4 * float(info.eps) * edge * self.width ** (1 / kind.p)
        margin += 2 * projection.error * zoom if projection else 0
        self.values = {"zoom": zoom * scale, "margin": margin}
        self.kernels: dict[Any, Any] = {}  # All the codes on one grid share them.
        self._loops = [encode_loop(kind, points.dtype, is_query) for is_query in (False, True)]

    def _points(self, rows: np.ndarray) -> np.ndarray:
        return self.projection(rows) if self.projection else rows

    def _encode(self, for_queries: bool, rows: np.ndarray, *places_and_results: Any) -> None:
        scratch = np.empty((panel_lanes(), self.n_words + _SPARE), np.int32)
        self._loops[for_queries]((self._points(rows), self._grid, *places_and_results, scratch))

    def encode_queries(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        codes, errors = np.empty((len(x), 1 + self.n_words, 1), np.int32), np.empty(len(x))
        self._encode(True, x, np.arange(len(x), dtype=np.int64), 1, _ONLY_ZERO, codes, errors)
        return codes, errors

    def encode_pieces(self, rows: np.ndarray, starts: np.ndarray, step: int, *rest: Any) -> float:
        """Fill ``panels`` in an ``order``, and return the largest rounding error."""
        error = np.zeros(1)
        self._encode(False, rows, starts, step, *rest, error)
        return float(error[0])


def _aligned_words(shape: tuple[int, ...]) -> np.ndarray:
    """A load that straddles two cache lines takes twice as long."""
    words = np.empty(math.prod(shape) + CACHE_LINE // 4, np.int32)
    return words[-words.ctypes.data % CACHE_LINE // 4 :][: math.prod(shape)].reshape(shape)


def _stored_form(searched: Searched) -> Number | None:
    """How the references are stored, if a kernel can prepare a row from that."""
    operand = searched.references.operand
    if not (isinstance(operand, DenseOperand) and operand.reads_in_place(operand.data.dtype)):
        return None
    if not all(isinstance(step, RowMap) for step in searched.metric.steps):
        return None
    dtype = operand.data.dtype
    kind = "E" if isinstance(operand, BFloat16Operand) else dtype.kind
    is_plain = kind in "Efiu" and dtype.itemsize <= 8 and dtype.isnative
    return Number(kind, dtype.itemsize) if is_plain else None


class Codes(Segment):
    """References behind their codes.

    They are cut into pieces of every so-manyth row, and each is shuffled. In the data's own order,
    nearly every row of a time series would be the nearest so far.

    Attributes
    ----------
    max_refined : the share of the pairs that may pass before a direct scan would be faster.
    has_failed : whether more have passed in some scan.
    """

    def __init__(
        self,
        searched: Searched,
        span: slice,
        coder: Coder,
        prepared: np.ndarray | None = None,
        n_threads: int = 1,
    ) -> None:
        """``prepared`` rows stand in for the stored ones."""
        super().__init__(searched, span)
        self.coder, self.has_failed = coder, False
        self.pair_ns = scan_ns(coder.kind, coder.width)
        self.max_refined = 2 * searched.route.pair_ns / refine_ns(searched)
        self._stored = _stored_form(searched) if prepared is None else None
        self._prepared = prepared
        if prepared is None and self._stored is None:
            self._prepared = np.ascontiguousarray(searched.rows(span))
        size = min(max(self.n_rows // _PIECES, _MIN_PIECE), _MAX_PIECE)
        self._starts = shuffled(math.ceil(self.n_rows / size))
        self._order = shuffled(round_up(self.n_rows / len(self._starts), panel_lanes()))
        self._n_panels = len(self._order) // panel_lanes()
        shape = len(self._starts) * self._n_panels, 1 + coder.n_words, panel_lanes()
        self._panels = _aligned_words(shape)
        self._error = self._encode(n_threads)

    def _encode(self, n_threads: int) -> float:
        step, errors = len(self._starts), []
        if self._prepared is not None and self.coder.projection is None:
            places = self._starts, step, self._order
            return self.coder.encode_pieces(self._prepared, *places, self._panels)

        def work(piece: int) -> Iterator[int]:
            first = int(self._starts[piece])
            if self._prepared is None:
                rows = self.searched.rows(self.every(step, first))
            else:
                rows = self._prepared[first::step]
            panels = self._panels[piece * self._n_panels :]
            errors.append(self.coder.encode_pieces(rows, _ONLY_ZERO, 1, self._order, panels))
            yield 0

        run_yielding_tasks(work, range(step), n_threads)
        return max(errors)

    def _kernel(self, sink: Selection, height: int) -> tuple[Any, np.ndarray]:
        kernels, key = self.coder.kernels, (sink, height, self._stored)
        if key not in kernels:
            searched, kind, metric = self.searched, self.coder.kind, self.searched.metric
            radius = metric.pruning_radius if kind.p == 2 else BOUND
            assert radius is not None
            maps = [s.expression for s in metric.steps if self._stored and isinstance(s, RowMap)]
            stored = self._stored or Number("f", searched.dtype.itemsize)
            given = metric.formula, generous(radius), tuple(maps), kind, stored, searched.dtype
            loop, values = code_loop(*given, sink, height), {**searched.values, **self.coder.values}
            buffer = loop.parameters.to_buffer(values, searched.dtype)
            kernels[key] = loop.kernel, buffer
        return kernels[key]

    def _rows(self) -> np.ndarray:
        if self._stored is None:
            return self._prepared  # type: ignore[return-value]
        return np.asarray(self.searched.references.operand.data)[self.span].view(
            self._stored.storage
        )

    def scan(self, x: np.ndarray, sink: Selection, arguments: Any, n_wanted: int) -> Iterator[None]:
        note_route(
            RouteName.PROJECTED_CODES
            if self.coder.projection
            else RouteName[f"CODES_{self.coder.kind.bits}"]
        )
        # Even perfect codes let about this many pairs pass while the bounds are still loose.
        allowance = len(x) * (3 * n_wanted * math.log(self.n_rows) + 64)
        budget = np.array([allowance, self.max_refined, 0])
        return self._scan(budget, x, sink, arguments, n_wanted)

    def count_refined(self, x: np.ndarray, bounds: np.ndarray) -> float:
        """The pairs that pass, if each query has this bound from the start."""
        budget = np.array([len(x) * self.n_rows, 0.0, 0])
        for _ in self._scan(budget, x, WITHIN, WITHIN.counting(bounds), 0):
            pass
        return len(x) * self.n_rows - budget[0]

    def _scan(
        self, budget: np.ndarray, x: np.ndarray, sink: Selection, arguments: Any, n_wanted: int
    ) -> Iterator[None]:
        """``budget`` is that of :class:`Scan`. Once it is spent, the rest is scanned directly."""
        n, step, budget[2] = len(x), len(self._starts), self._error
        kernel, param_buffer = self._kernel(sink, tile_height(n))
        queries, rows = (x, *self.coder.encode_queries(x)), self._rows()
        room = np.empty(n + _SPARE, np.int32), np.empty((2, x.shape[1] + 4 * _SPARE), x.dtype)
        own = moved(arguments, self.span.start)
        at_once = math.ceil(MAX_BLOCK_NS / (4 * self.pair_ns * (n + 8) * len(self._order)))
        done = 0
        while done < step and budget[0] >= 0:
            starts, panels = (
                self._starts[done : done + at_once],
                self._panels[done * self._n_panels :],
            )
            scan = Scan(
                *queries, rows, panels, starts, step, self._order, param_buffer, budget, *room
            )
            done += kernel(scan + own)
            yield
        for first in self._starts[done:].tolist():
            self.has_failed, arguments = True, having_met(arguments, len(self._order))
            yield from self.scan_directly(x, sink, arguments, n_wanted, self.every(step, first))
