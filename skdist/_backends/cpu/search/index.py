"""The index of fitted references: a list of segments that grows as rows are appended."""

from __future__ import annotations

import threading
from collections.abc import Callable

from skdist._backends.cpu.search.segments import BoundReferences, Segment
from skdist._core.references import Extensible
from skdist._costs import costs
from skdist._inputs.operand import Operand

SegmentBuilder = Callable[[BoundReferences, slice], Segment]


class Index(Extensible):
    """The segments of fitted references. They are built once, and then never change.

    Each segment has more than twice the rows of the next. So there are few of them, and a row that
    was appended is built into a new one only a few times.

    Attributes
    ----------
    segments : empty until the index is built, and then covering all the references in order.
    query_ns : about the time that one query takes, once the index is built.
    """

    def __init__(
        self, references: BoundReferences, build_segment: SegmentBuilder, is_eager: bool
    ) -> None:
        self.references = references
        self.segments: list[Segment] = []
        self.query_ns = 0.0
        self._build_segment = build_segment
        self._is_eager = is_eager
        self._n_searches = 0.0
        self._lock = threading.Lock()

    def build_if_amortized(self, n_queries: int) -> bool:
        """Count a search, and say whether the index is ready for it.

        Unless the index is eager, it is built only once the searches without it have taken about
        as long as building will. So at most half of the time is ever wasted.
        """
        if self.segments:
            return True
        table = costs().search
        if not self._is_eager and self._n_searches < table.index_build_searches:
            # Many queries share their pass over the references, and gain little from an index.
            weight = 1 + n_queries / table.shared_pass_queries
            self._n_searches += min(weight, table.index_build_searches / table.min_amortizing_calls)
            return False
        with self._lock:
            if not self.segments:
                self._complete([])
        return True

    def extended(self, operand: Operand) -> Index:
        """The index for more rows, which shares this one's larger segments."""
        references = self.references.with_operand(operand)
        index = Index(references, self._build_segment, self._is_eager)
        if self.segments:
            index._complete([segment.with_references(references) for segment in self.segments])
        return index

    def _complete(self, segments: list[Segment]) -> None:
        """Add a segment for the rows after ``segments``, and merge into it those that are small."""
        n_rows = self.references.operand.n_rows
        min_rows = costs().search.min_segment_rows
        first = segments[-1].span.stop if segments else 0
        if first < n_rows:
            while segments and segments[-1].n_rows <= max(2 * (n_rows - first), min_rows):
                first = segments.pop().span.start
            segments.append(self._build_segment(self.references, slice(first, n_rows)))
        self.query_ns = sum(segment.pair_ns * segment.n_rows for segment in segments)
        self.segments = segments  # This comes last, as other threads take it to mean "ready".
