"""Turn a filtered search into plain searches among copies of the rows that it allows.

A mask leaves one set of references, and ``among="same"`` one for each group. Each set then gets
whichever structure suits it, so the time falls with the allowed rows for any metric and any kind
of input. The copies keep the order of their indices, and so ties fall as they would have.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skdist._backends.cpu.search.gathering import new_gatherer
from skdist._backends.cpu.search.plan import filtered_search_ns, unindexed_pair_ns
from skdist._backends.cpu.sources.base import BlockSource
from skdist._core.filters import Filter
from skdist._core.problem import Problem
from skdist._core.requests import Result
from skdist._core.searches import Search
from skdist._core.subproblems import with_operands
from skdist._costs import costs
from skdist._inputs.operand import DenseOperand
from skdist._inputs.picking import can_pick_at_once, pickable_slices, picked
from skdist._metrics import PRECOMPUTED
from skdist._utils.reporting import progress_bar
from skdist._utils.routes import RouteName, note_route


class _Part(NamedTuple):
    """The indices of some queries, and of all the references that they may find."""

    queries: np.ndarray
    references: np.ndarray


def _allowed_rows(pair_filter: Filter, n_references: int) -> np.ndarray:
    if pair_filter.allowed is None:
        return np.arange(n_references)
    return np.flatnonzero(pair_filter.allowed)


def _part_sizes(problem: Problem, pair_filter: Filter) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of queries and the number of references in each part."""
    if pair_filter.among != "same":
        return np.array([problem.n_rows]), np.array([pair_filter.n_allowed])
    assert pair_filter.groups is not None and pair_filter.query_groups is not None
    allowed_groups = pair_filter.groups[_allowed_rows(pair_filter, problem.n_columns)]
    n_queries = np.bincount(pair_filter.query_groups)
    n_references = np.bincount(allowed_groups, minlength=len(n_queries))[: len(n_queries)]
    return n_queries[n_queries > 0], n_references[n_queries > 0]


def _parts(problem: Problem, pair_filter: Filter) -> Iterator[_Part]:
    allowed = _allowed_rows(pair_filter, problem.n_columns)
    if pair_filter.among != "same":
        yield _Part(np.arange(problem.n_rows), allowed)
        return
    assert pair_filter.groups is not None and pair_filter.query_groups is not None
    references = allowed[pair_filter.groups[allowed].argsort(kind="stable")]
    reference_groups = pair_filter.groups[references]
    queries = pair_filter.query_groups.argsort(kind="stable")
    groups, first_places = np.unique(pair_filter.query_groups[queries], return_index=True)
    for group, own_queries in zip(groups, np.split(queries, first_places[1:]), strict=True):
        start, stop = reference_groups.searchsorted([group, group + 1])
        yield _Part(own_queries, references[start:stop])


def narrowing_pays(problem: Problem, source: BlockSource, request: Search) -> bool:
    """Say whether the parts fit the budget, and would be searched faster than the whole."""
    pair_filter = request.filter
    if not pair_filter.is_narrowing:
        return False
    # A query can leave itself out of a part only if it has the same group as a reference.
    has_own_groups = pair_filter.query_groups is not pair_filter.groups
    if problem.spec is PRECOMPUTED or (pair_filter.skip_self and has_own_groups):
        return False

    table = costs().search
    n_queries, n_references = _part_sizes(problem, pair_filter)
    if not can_pick_at_once(problem.y, int(n_references.max()), problem.options.budget):
        return False
    n_copied = float(n_queries.sum() + n_references.sum())
    if not isinstance(problem.y, DenseOperand):
        # Other operands may have to read all their rows to pick a few.
        n_copied += len(n_queries) * problem.n_columns * table.skipped_row_share
    narrowed_ns = len(n_queries) * table.part_ns + n_copied * source.row_ns * table.copy_row_factor
    narrowed_ns += float(n_queries @ n_references) * unindexed_pair_ns(source)
    return narrowed_ns < filtered_search_ns(source, problem, pair_filter) * table.narrowing_factor


def _subproblems(problem: Problem, part: _Part, skip_self: bool) -> Iterator[tuple[_Part, Problem]]:
    """Yield problems that cover a part. In one of them the queries may be the references."""
    y = picked(problem.y, part.references)
    queries = part.queries
    if skip_self:
        yield _Part(part.references, part.references), with_operands(problem, y, y)
        queries = np.setdiff1d(queries, part.references, assume_unique=True)
    for some in pickable_slices(problem.options.budget, (problem.x, queries)):
        x = picked(problem.x, queries[some])
        yield _Part(queries[some], part.references), with_operands(problem, x, y)


def run_narrowed(
    problem: Problem, request: Search, run: Callable[[Problem, Search], Result]
) -> Result:
    """Compute a search by ``run`` on each of its parts, and gather their results."""
    note_route(RouteName.NARROWED)
    pair_filter = request.filter
    gathered = new_gatherer(problem, request)
    # The parts do the work of the mask, and of groups that a query must share.
    among = "other" if pair_filter.among == "other" else None
    rest = replace(pair_filter, allowed=None, among=among)  # type: ignore[arg-type]
    request = replace(request, filter=rest)
    with progress_bar(problem.options.progress, problem.n_rows, "query") as report:
        for part in _parts(problem, pair_filter):
            if len(part.references):
                for own, subproblem in _subproblems(problem, part, rest.skip_self):
                    result = run(subproblem, request.for_picked(*own))
                    gathered.add(own.queries, own.references, result)
            report(len(part.queries))
    return gathered.result()
