"""The requests of a neighbour search: the k nearest, and all within a radius."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skdist._core.filters import ALL_PAIRS, Filter
from skdist._core.problem import Problem
from skdist._core.requests import Reduction, Run
from skdist._inputs.sparse import SparseOperand
from skdist._metrics import PRECOMPUTED
from skdist._utils.chunking import length
from skdist._utils.compare import rounded_down


def _refuse_graph(problem: Problem) -> None:
    if problem.spec is PRECOMPUTED and isinstance(problem.x, SparseOperand):
        raise TypeError(
            f"{problem.x.name} is a sparse matrix of precomputed distances, whose absent entries "
            "would all count as neighbours at distance 0. Pass a dense matrix."
        )


@dataclass(frozen=True, eq=False)
class KNearest(Reduction):
    """The distances and the indices of each row's first k columns in a stable sort.

    Only the CPU takes a mask, ``allowed``, with a bool for each column.
    """

    k: int
    filter: Filter = ALL_PAIRS

    def check(self, problem: Problem) -> None:
        _refuse_graph(problem)
        if self.k > (available := problem.n_columns - self.filter.skip_self):
            others = " other than itself" if self.filter.skip_self else ""
            raise ValueError(
                f"n_neighbors={self.k} is too large: each query has only {available} "
                f"references{others}."
            )

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return *problem.batch, problem.n_rows, self.k

    def dtypes(self, problem: Problem) -> tuple[np.dtype, ...]:
        return problem.dtype, np.dtype(np.int64)

    def distances_in(self, result: Any) -> Any:
        return result[0].reshape(-1, self.k) if result[0].size else None

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> Any:
        skip_self = self.filter.skip_self and is_diagonal
        k = min(self.k, length(columns) - skip_self)
        # A lone row that leaves itself out finds nothing, but a search needs a k of 1 or more.
        distances, indices = run(KNearest(max(k, 1), Filter(skip_self and k > 0)))
        return distances[:, :k], indices[:, :k] + columns.start

    def merge(self, *parts: Any) -> Any:
        distances, indices = (np.concatenate(arrays, axis=1) for arrays in zip(*parts))
        order = np.argsort(distances, axis=1, kind="stable")[:, : self.k]
        return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)


@dataclass(frozen=True, eq=False)
class InRadius(Reduction):
    """The values, indices and row starts of the sorted radius graph, always on the host.

    ``radius`` is a number, or an array with one for each row.
    """

    radius: Any
    filter: Filter = ALL_PAIRS

    def check(self, problem: Problem) -> None:
        _refuse_graph(problem)
        if np.shape(self.radius) not in ((), (problem.n_rows,)):
            raise ValueError(
                f"radius must be a number or have shape ({problem.n_rows},), one for each query, "
                f"got shape {self.radius.shape}."
            )

    def bound(self, dtype: np.dtype) -> Any:
        """For each radius, the largest number of that dtype which NumPy would call <= it."""
        return rounded_down(self.radius, dtype)[()]

    def for_block(self, rows: slice, columns: slice) -> InRadius:
        return replace(self, radius=self.radius[rows]) if np.ndim(self.radius) else self

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> Any:
        values, indices, starts = run(
            replace(self, filter=Filter(self.filter.skip_self and is_diagonal))
        )
        return values, indices.astype(np.int64) + columns.start, starts.astype(np.int64)

    def merge(self, *parts: Any) -> Any:
        values, indices, starts = zip(*parts)
        rows = np.concatenate([np.arange(len(each) - 1).repeat(np.diff(each)) for each in starts])
        distances = np.concatenate(values)
        order = np.lexsort((distances, rows))  # It is stable, as the tie rule needs.
        return distances[order], np.concatenate(indices)[order], np.sum(starts, axis=0)
