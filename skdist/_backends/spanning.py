"""The searches of a spanning tree, on the engine that its problem chooses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from skdist._backends.common.boruvka import Lists
from skdist._backends.cpu.engine import CpuEngine
from skdist._backends.cpu.search.kd_tree import Tree
from skdist._backends.cpu.search.outside import OutsideSearcher, tree_in
from skdist._backends.cpu.search.searchers import NearestSearcher
from skdist._backends.dispatch import select_engine
from skdist._core.problem import Problem
from skdist._core.requests import Matrix
from skdist._core.searches import KNearest
from skdist._core.subproblems import for_rows
from skdist._inputs.devices import on_host
from skdist._utils.chunking import gen_slices
from skdist_kernels.cpu.block_loops import feed_loop
from skdist_kernels.cpu.sinks.selections import NEAREST_OUTSIDE, OutsideArguments


class SpanningSearch:
    """Searches among the rows of one operand. All results are on the host."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._engine = problem, select_engine(problem)
        self._tree: Tree | None = None

    def nearest(self, k: int) -> Lists:
        """The k nearest of every row, which may include itself."""
        if not isinstance(self._engine, CpuEngine):
            distances, indices = self._engine.run(KNearest(k))
            return on_host(distances), on_host(indices)
        searcher = NearestSearcher(self._problem, self._engine.source, KNearest(k))
        self._tree = tree_in(searcher.source)
        return searcher.run()

    def outside(self, floors: np.ndarray, rows: np.ndarray, groups: np.ndarray) -> Lists:
        """The nearest of these rows in another group, with distances raised to the ``floors``."""
        lists = NEAREST_OUTSIDE.new_lists(len(rows), 1, self._problem.dtype)
        tree = self._tree and self._tree.with_groups(groups)
        for part, problem in for_rows(self._problem, rows):
            grouping, own = (rows[part], groups, floors), (lists[0][part], lists[1][part])
            if isinstance(self._engine, CpuEngine):
                source = CpuEngine(problem).source
                own[0][:], own[1][:] = OutsideSearcher(problem, source, grouping, tree).run()
            else:
                direct = replace(problem, call=problem.call.with_options(method="direct"))
                _select_from_strips(direct, grouping, own)
        return lists


def _select_from_strips(problem: Problem, grouping: tuple[np.ndarray, ...], lists: Lists) -> None:
    """Let a GPU compute strips of the matrix, and select from them on the host."""
    engine, feed = select_engine(problem), feed_loop(NEAREST_OUTSIDE, problem.dtype)
    height = max(problem.options.budget // 8 // (problem.n_columns * problem.dtype.itemsize), 1)
    for rows in gen_slices(0, problem.n_rows, height):
        arguments = OutsideArguments(rows.start, 0, lists[0][rows], lists[1][rows], 0, *grouping)
        feed((on_host(engine.run(Matrix(rows))), *arguments))
