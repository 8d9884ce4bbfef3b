"""The segment that computes only the pairs which a narrow filter allows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdist._backends.cpu.search.estimate import SinkArguments
from skdist._backends.cpu.search.segments import Segment
from skdist._core.filters import Filter
from skdist._costs import costs
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import Progress
from skdist_kernels.cpu.search.listed_loop import ListedArguments, listed_loop
from skdist_kernels.cpu.search.stored_rows import new_scratch
from skdist_kernels.cpu.sinks.selections import Selection

_GROUP_ENDS = np.array([0, 1], np.int32)
"""A group's rows end where those of the next number would start."""


class _ByGroup(NamedTuple):
    """The rows of a segment in the order of their groups, and those groups."""

    columns: np.ndarray
    groups: np.ndarray


class ListedSegment(Segment):
    """The rows of another segment, of which each query meets only those in a list.

    ``columns`` and ``runs`` are as in ``ListedArguments``, for all the queries of the search.
    """

    has_structure = True

    def __init__(
        self, segment: Segment, columns: np.ndarray, runs: np.ndarray, query_ns: float
    ) -> None:
        super().__init__(segment.references, segment.span)
        self.pair_ns = query_ns / self.n_rows
        self._columns = columns
        self._runs = runs

    def scan(
        self, x: np.ndarray, sink: Selection, arguments: SinkArguments, k: int, progress: Progress
    ) -> None:
        note_route(RouteName.LISTED)
        references = self.references
        distance = references.stored_distance
        assert distance is not None
        own_arguments = ListedArguments(
            x=x,
            rows=references.stored_rows(self.span),
            columns=self._columns,
            runs=self._runs if len(self._runs) == 1 else self._runs[arguments.row0 :],
            param_buffer=references.stored_param_buffer,
            scratch=new_scratch(x),
        )
        kernel = listed_loop(distance, sink)
        kernel(own_arguments + sink.shift_columns(arguments, self.span.start))


def _by_group(segment: Segment, pair_filter: Filter) -> _ByGroup:
    """Sort a segment's rows by their groups. That is done only once for fitted groups."""
    assert pair_filter.groups is not None
    kept = segment.for_fitted_groups if pair_filter.has_fitted_groups else pair_filter.derived
    by_group = kept.get((_ByGroup, segment.span.start))
    if by_group is None:
        groups = pair_filter.groups[segment.span].astype(np.int32, copy=False)
        columns = groups.argsort(kind="stable").astype(np.int64, copy=False)
        by_group = _ByGroup(columns, groups[columns])
        kept[_ByGroup, segment.span.start] = by_group
    return by_group


def listed_if_faster(segment: Segment, pair_filter: Filter, n_queries: int) -> Segment | None:
    """Return lists of the rows that a filter allows, if they beat the segment's own search."""
    references = segment.references
    if references.stored_distance is None:
        return None

    # Lists come from the groups or from the mask. The sink applies the rest of the filter.
    n_in_group = n_allowed = float(segment.n_rows)
    if pair_filter.among == "same":
        assert pair_filter.query_groups is not None
        by_group = _by_group(segment, pair_filter)
        group_runs = by_group.groups.searchsorted(pair_filter.query_groups[:, None] + _GROUP_ENDS)
        n_in_group = float((group_runs[:, 1] - group_runs[:, 0]).sum()) / n_queries
    if pair_filter.allowed is not None:
        n_allowed *= pair_filter.n_allowed / len(pair_filter.allowed)
    n_listed = min(n_in_group, n_allowed)
    query_ns = (n_listed + 1) * references.refine_ns  # Even an empty list takes some time.
    share = n_listed / segment.n_rows
    rival_ns = segment.filtered_query_ns(share, n_queries) * costs().search.listed_factor
    if share == 1 or query_ns >= rival_ns:
        return None

    if n_in_group <= n_allowed:
        return ListedSegment(segment, by_group.columns, group_runs, query_ns)
    assert pair_filter.allowed is not None
    columns = np.flatnonzero(pair_filter.allowed[segment.span])
    return ListedSegment(segment, columns, np.array([[0, len(columns)]]), query_ns)
