"""The requests of a neighbour search: the k nearest, and all within a radius or their number."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias

import numpy as np

from skdist._core.filters import ALL_PAIRS, Filter
from skdist._core.problem import Problem
from skdist._core.requests import Reduction, Run
from skdist._inputs.devices import device_context
from skdist._utils.chunking import length
from skdist._utils.compare import rounded_down
from skdist._utils.options import Radius

if TYPE_CHECKING:
    from skdist._inputs.types import Array

NeighborLists: TypeAlias = tuple["Array", "Array"]
"""The distances and the indices of each query's neighbours, both of shape (..., queries, k)."""
GraphArrays: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The values, the indices and the row starts of a CSR graph."""

NO_INDEX = int(np.iinfo(np.int64).max)
"""The index of a place in a list that no reference has filled. It sorts after all others."""


@dataclass(frozen=True, eq=False)
class KNearest(Reduction):
    """The first k allowed columns of each row in a stable sort, as ``NeighborLists``.

    Attributes
    ----------
    k : int
        The length of a list.
    filter : Filter
        The pairs that may be found.
    max_distance : number or None
        If given, only references within it are found, and a list may stay short.
    padding_index : int or None
        The index that fills a short list up, with a distance of infinity. With None, such a place
        keeps ``NO_INDEX``, and a distance that sorts it last.
    """

    refuses_sparse_graph: ClassVar[bool] = True

    k: int
    filter: Filter = ALL_PAIRS
    max_distance: Radius | None = None
    padding_index: int | None = None

    @property
    def may_be_short(self) -> bool:
        """Whether a list may stay short, although there are k references or more."""
        return self.max_distance is not None or self.filter.excludes_any

    def bound(self, dtype: np.dtype) -> float:
        """Return the largest distance of that dtype that may be found, or NaN if any may."""
        if self.max_distance is None:
            return np.nan
        return float(rounded_down(self.max_distance, dtype))

    def check(self, problem: Problem) -> None:
        super().check(problem)
        self.filter.check_shapes(problem.batch, problem.n_rows, problem.n_columns)
        if self.max_distance is None:
            self.check_enough_allowed(problem.batch, problem.n_columns)

    def check_enough_allowed(self, batch: tuple[int, ...], n_references: int) -> None:
        """Raise ValueError if the filter leaves some query fewer than k references."""
        n_allowed = self.filter.fewest_allowed(batch, n_references)
        if self.k <= n_allowed:
            return
        others = " other than itself" if self.filter.skip_self else ""
        too_large = f"n_neighbors={self.k} is too large"
        if not self.filter.excludes_any:
            raise ValueError(f"{too_large}: each query has only {n_allowed} references{others}.")
        if self.filter.among is None:
            cause = "the mask, or the removal of rows, leaves each query"
        else:
            cause = f"under among={self.filter.among!r}, some query is allowed"
        raise ValueError(
            f"{too_large}: {cause} only {n_allowed} references{others}. To get padded lists, pass "
            "max_distance=np.inf."
        )

    def for_problem(self, problem: Problem) -> KNearest:
        if self.max_distance is None:
            return self
        return replace(self, padding_index=problem.n_columns)

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return *problem.batch, problem.n_rows, self.k

    def dtypes(self, problem: Problem) -> tuple[np.dtype, ...]:
        return problem.dtype, np.dtype(np.int64)

    def distances_in(self, result: NeighborLists) -> Array | None:
        distances, _ = result
        return distances.reshape(-1, self.k) if distances.size else None

    def for_item(self, index: tuple[int, ...]) -> KNearest:
        return replace(self, filter=self.filter.for_item(index))

    def for_block(self, rows: slice, columns: slice) -> KNearest:
        return replace(self, filter=self.filter.for_block(rows, columns))

    def for_picked(self, rows: np.ndarray, columns: np.ndarray) -> KNearest:
        """Return the request for the queries and references with these indices. It does not pad.

        The two must be one and the same array, or else have no index in common.
        """
        pair_filter = self.filter.for_picked(
            rows, columns, self.filter.skip_self and rows is columns
        )
        return replace(self, filter=pair_filter, padding_index=None)

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> NeighborLists:
        k = min(self.k, length(columns))
        distances, indices = run(replace(self, k=k, padding_index=None))
        # A block may leave places empty, even if the whole matrix does not.
        np.add(indices, columns.start, out=indices, where=indices != NO_INDEX)
        return distances, indices

    def merge(self, *parts: NeighborLists) -> NeighborLists:
        distances = np.concatenate([distances for distances, _ in parts], axis=1)
        indices = np.concatenate([indices for _, indices in parts], axis=1)
        order = np.lexsort((indices, distances), axis=1)[:, : self.k]
        return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)

    def finish(self, merged: NeighborLists) -> NeighborLists:
        """Pad the short lists, on the host or on a GPU."""
        if self.padding_index is None:
            return merged
        distances, indices = merged
        n_missing = self.k - indices.shape[-1]
        if n_missing:  # All of Dask's blocks together had fewer than k columns.
            widths = [(0, 0), (0, n_missing)]
            distances = np.pad(distances, widths)
            indices = np.pad(indices, widths, constant_values=NO_INDEX)
        with device_context(indices):
            is_empty = indices == NO_INDEX
            padded_distances = np.where(is_empty, distances.dtype.type(np.inf), distances)
            padded_indices = np.where(is_empty, self.padding_index, indices)
        return padded_distances, padded_indices


@dataclass(frozen=True, eq=False)
class RadiusSearch(Reduction):
    """A request about the allowed pairs within a radius.

    Attributes
    ----------
    radius : number or ndarray
        One radius, or one for each query.
    filter : Filter
        The pairs that may be found.
    """

    refuses_sparse_graph: ClassVar[bool] = True

    radius: Radius | np.ndarray
    filter: Filter = ALL_PAIRS

    def check(self, problem: Problem) -> None:
        super().check(problem)
        self.filter.check_shapes(problem.batch, problem.n_rows, problem.n_columns)
        if np.shape(self.radius) not in ((), (problem.n_rows,)):
            raise ValueError(
                f"radius must be a number or have shape ({problem.n_rows},), one for each query, "
                f"got shape {np.shape(self.radius)}."
            )

    def bound(self, dtype: np.dtype) -> np.ndarray:
        """Return for each radius the largest number of that dtype which NumPy would call <= it."""
        return rounded_down(self.radius, dtype)[()]

    def _radius_of(self, rows: slice | np.ndarray) -> Radius | np.ndarray:
        if isinstance(self.radius, np.ndarray) and self.radius.ndim:
            return self.radius[rows]
        return self.radius

    def for_block(self, rows: slice, columns: slice) -> Self:
        pair_filter = self.filter.for_block(rows, columns)
        return replace(self, radius=self._radius_of(rows), filter=pair_filter)

    def for_picked(self, rows: np.ndarray, columns: np.ndarray) -> Self:
        """Return the request for some queries and references, as ``KNearest.for_picked`` does."""
        pair_filter = self.filter.for_picked(
            rows, columns, self.filter.skip_self and rows is columns
        )
        return replace(self, radius=self._radius_of(rows), filter=pair_filter)


@dataclass(frozen=True, eq=False)
class InRadius(RadiusSearch):
    """Those pairs, as the ``GraphArrays`` of a sorted graph on the host."""

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> GraphArrays:
        values, indices, starts = run(self)
        return values, indices.astype(np.int64) + columns.start, starts.astype(np.int64)

    def merge(self, *parts: GraphArrays) -> GraphArrays:
        part_values, part_indices, part_starts = zip(*parts)
        row_numbers = np.arange(len(part_starts[0]) - 1)
        rows = np.concatenate([row_numbers.repeat(np.diff(starts)) for starts in part_starts])
        values = np.concatenate(part_values)
        indices = np.concatenate(part_indices)
        order = np.lexsort((values, rows))  # It is stable, as the tie rule needs.
        return values[order], indices[order], np.sum(part_starts, axis=0)


@dataclass(frozen=True, eq=False)
class CountInRadius(RadiusSearch):
    """The number of those pairs for each query."""

    def dtypes(self, problem: Problem) -> tuple[np.dtype, ...]:
        return (np.dtype(np.int64),)

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> np.ndarray:
        return run(self)

    def merge(self, *parts: np.ndarray) -> np.ndarray:
        return np.sum(parts, axis=0)


Search: TypeAlias = KNearest | InRadius | CountInRadius
