"""The search for each row's nearest row in another group."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._backends.cpu.search.index import SegmentBlocks
from skdist._backends.cpu.search.kd_tree import Tree
from skdist._backends.cpu.search.searchers import NearestSearcher
from skdist._backends.cpu.search.segments import Wanted
from skdist._backends.cpu.sources.base import BlockSource
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._core.problem import Problem
from skdist._core.searches import KNearest
from skdist_kernels.cpu.sinks.selections import NEAREST_OUTSIDE, OutsideArguments


def tree_in(source: BlockSource) -> Tree | None:
    """The k-d tree that a search has built for its one call, if it has."""
    first = source.segments[0] if isinstance(source, SegmentBlocks) else None
    return first if isinstance(first, Tree) else None


class OutsideSearcher(NearestSearcher):
    """``grouping`` is the sink's ``queries``, ``groups`` and ``floors``.

    A ``tree`` must have been marked with those groups.
    """

    sink = NEAREST_OUTSIDE

    def __init__(
        self,
        problem: Problem,
        source: BlockSource,
        grouping: tuple[np.ndarray, ...],
        tree: Tree | None,
    ) -> None:
        self._grouping, self._tree = grouping, tree
        super().__init__(problem, source, KNearest(1))

    def _indexed(self, source: BlockSource, wanted: Wanted) -> BlockSource | None:
        if self._tree is None:
            return None
        assert isinstance(source, DenseBlocks)
        return SegmentBlocks(source, [self._tree])

    def _arguments(self, *first: Any) -> Any:
        return OutsideArguments(*first, *self._grouping)
