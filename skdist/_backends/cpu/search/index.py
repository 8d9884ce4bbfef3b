"""The index of fitted references: segments, each with the structure that is fastest for it."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from skdist._backends.cpu.blocks import keeps_many, threads_for
from skdist._backends.cpu.search.kd_tree import Tree, building_ns, may_have_tree, tree_of
from skdist._backends.cpu.search.prefilter import Coder, Codes, code_types, refine_ns
from skdist._backends.cpu.search.projection import Projection
from skdist._backends.cpu.search.segments import Searched, Segment, Wanted
from skdist._backends.cpu.sources.base import BlockSource, Search
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._core.binding import Binding
from skdist._core.references import Extensible, PreparedReferences
from skdist._inputs.operand import DenseOperand, Operand
from skdist._utils.chunking import UNBATCHED, length, sample_rows
from skdist_kernels.cpu.sinks.base import Sink
from skdist_kernels.cpu.sinks.selections import Selection

_MIN_CODED_ROWS, _MIN_PROJECTED_ROWS = 1024, 8192
_MIN_SEGMENT_ROWS = 256
_MIN_PROJECTED_WIDTH, _MAX_PROJECTED_WIDTH = 32, 1536  # Axes take time as the cube of the width.
_PROJECTED_WIDTHS = 8, 16, 32, 64, 96, 128, 192, 256
_TRIAL_QUERIES, _TRIAL_K, _TRIAL_ROWS = 32, 11, 2048
_NS_PER_BYTE = 0.015
"""Between the time to read a byte of a code for one query, and to compare it for one of many."""
_LOOSENESS = 3  # A running bound lets this many times more pairs pass than the final one.
_MIN_TREE_PAIRS = 2**18
_SURE_FEATURES = 5
"""With no more features than these, a tree is nearly always faster."""
_SEARCHES_TO_EARN = 40
"""Building an index takes about as long as so many searches without one, for one query each."""


def _best_coder(plain: Segment) -> Coder | None:
    """The coder that is fastest for a sample of the rows as queries, if any beats a direct scan."""
    searched, width = plain.searched, plain.searched.width
    kinds = code_types(searched.metric, width)
    best, best_ns = None, (searched.route.row_bytes + 8) * _NS_PER_BYTE
    # Sparse rows would have to be kept dense, to be refined.
    is_dense = isinstance(searched.references.operand, DenseOperand)
    if not (kinds and is_dense) or plain.n_rows < _MIN_CODED_ROWS:
        return best
    sample, x = plain.sample(_TRIAL_ROWS), plain.sample(_TRIAL_QUERIES, shift=0.37)
    bounds, projections = plain.last_distances(x, _TRIAL_K), []
    is_wide = _MIN_PROJECTED_WIDTH <= width <= _MAX_PROJECTED_WIDTH
    if kinds[0].p == 2 and is_wide and plain.n_rows >= _MIN_PROJECTED_ROWS:
        counts = [each - 1 for each in _PROJECTED_WIDTHS if each <= 0.7 * width]
        projections = Projection.principal(sample, counts)
    for kind in kinds:
        for projection in (*projections, None):
            n_words = kind.n_words(len(projection.axes) + 1 if projection else width)
            scan_ns = 4 * (n_words + 2) * _NS_PER_BYTE
            if scan_ns >= best_ns:
                break
            coder = Coder(kind, sample, projection)
            passed = Codes(searched, slice(0, len(sample)), coder, sample).count_refined(x, bounds)
            pair_ns = scan_ns + _LOOSENESS * refine_ns(searched) * passed / len(x) / len(sample)
            if pair_ns < best_ns:
                best, best_ns = coder, pair_ns
    return best


def _best_segment(searched: Searched, span: slice) -> Segment:
    plain, m = Segment(searched, span), length(span)
    tree = tree_of(searched, span) if may_have_tree(searched, m) else None
    wanted = Wanted.nearest(_TRIAL_K, m, searched.dtype)
    ns_a_query = m * plain.pair_ns / 2 + wanted.selection_ns
    if tree and tree.takes_less(ns_a_query, plain.sample(_TRIAL_QUERIES), wanted):
        return tree
    coder = _best_coder(plain)
    if coder is None:
        return plain
    n_threads = threads_for(m * searched.route.row_ns, searched.options.n_jobs)
    return Codes(searched, span, coder, n_threads=n_threads)


class Index(Extensible):
    """Each segment has more than twice the rows of the next.

    So there are few of them, and a row that was appended is built into a new one only a few times.
    """

    def __init__(self, binding: Binding, references: PreparedReferences) -> None:
        self.searched, self.segments = Searched(binding, references), list[Segment]()
        self._lock, self._n_searches, self.n_rows = threading.Lock(), 0.0, 0
        self.query_ns, self.is_pruning = 0.0, False

    @classmethod
    def of(cls, binding: Binding, references: PreparedReferences) -> Index:
        key = cls, binding.context
        return references.derived.get(key) or references.derived.setdefault(
            key, cls(binding, references)
        )

    def update_if_earned(self, n_queries: int) -> bool:
        """Count a search, and update if those before it have cost as much as that will."""
        is_earned = self.searched.references.is_eager or self._n_searches >= _SEARCHES_TO_EARN
        # Many queries share their pass over the references, and gain little from an index.
        self._n_searches += min(1 + n_queries / 32, _SEARCHES_TO_EARN / 4)
        if is_earned:
            self.update()
        return is_earned

    def update(self) -> None:
        """Take in the rows that have been appended."""
        m = self.searched.references.operand.n_rows
        with self._lock:
            if m == self.n_rows:
                return
            segments, first = self.segments.copy(), self.n_rows
            while segments and segments[-1].n_rows <= max(2 * (m - first), _MIN_SEGMENT_ROWS):
                first = segments.pop().span.start
            self.segments = [*segments, _best_segment(self.searched, slice(first, m))]
            self.query_ns = sum(each.pair_ns * each.n_rows for each in self.segments)
            self.is_pruning, self.n_rows = isinstance(self.segments[0], Tree | Codes), m

    def extended(self, operand: Operand) -> Index:
        index = copy.copy(self)
        index._lock = threading.Lock()
        index.searched = copy.copy(self.searched)
        index.searched.references = PreparedReferences(operand, self.searched.references.is_eager)
        index.segments = [copy.copy(segment) for segment in self.segments]
        for segment in index.segments:
            segment.searched = index.searched
        if index.segments:
            index.update()
        return index


def scan(
    segments: list[Segment], x: np.ndarray, sink: Selection, arguments: Any, n_wanted: int
) -> Iterator[None]:
    for segment in segments:
        yield from segment.scan(x, sink, arguments, n_wanted)


class SegmentBlocks(BlockSource):
    """Searches segments that between them hold all the references."""

    holds_columns = True

    def __init__(self, dense: DenseBlocks, segments: list[Segment]) -> None:
        super().__init__(dense.dtype)
        self._dense, self.segments = dense, segments
        self.pair_ns = sum(each.pair_ns * each.n_rows for each in segments) / dense.y.n_rows
        self.pair_bytes, self.row_ns, self.row_bytes = 0, dense.row_ns, dense.row_bytes

    def search(self, rows: slice, sink: Sink, n_wanted: int) -> Search:
        assert isinstance(sink, Selection)
        x = self._dense.prepare(self._dense.x, UNBATCHED, rows)[0]
        return lambda columns, arguments: scan(self.segments, x, sink, arguments, n_wanted)


def _tree_for_one_call(dense: DenseBlocks, wanted: Wanted) -> list[Segment]:
    searched, n, m = dense.searched, dense.x.n_rows, dense.y.n_rows
    n_bytes = m * (dense.row_bytes + 2 * dense.route.row_bytes)
    if n * m < _MIN_TREE_PAIRS or n_bytes > dense.problem.options.budget // 2:
        return []
    ns_a_query = m * dense.searched_pair_ns + wanted.selection_ns
    risk = 2 if searched.width <= _SURE_FEATURES else 20
    if not may_have_tree(searched, m) or n * ns_a_query < risk * building_ns(searched, m):
        return []
    # A query may leave one copy out, and a fitted search's mask any number.
    max_copies = wanted.k + 1 if wanted.k and dense.problem.prepared is None else 0
    tree = tree_of(searched, slice(0, m), max_copies)
    x = dense.prepare(dense.x, UNBATCHED, sample_rows(n, 16))
    return [tree] if tree and tree.takes_less(ns_a_query, x[0], wanted) else []


def indexed_blocks(source: BlockSource, wanted: Wanted) -> SegmentBlocks | None:
    """A source to search in place of ``source``, if an index is at hand or pays for itself."""
    if not isinstance(source, DenseBlocks):
        return None
    problem, segments = source.problem, []
    if problem.prepared is not None and source.y is problem.prepared.operand:
        index = Index.of(problem.binding, problem.prepared)
        if index.update_if_earned(problem.n_rows):
            segments = index.segments
    segments = segments or _tree_for_one_call(source, wanted)
    # Where little is ruled out, plain blocks have better ways to share the work.
    gains = (Tree,) if keeps_many(problem.n_columns, wanted.k // 4) else (Tree, Codes)
    return SegmentBlocks(source, segments) if segments and isinstance(segments[0], gains) else None
