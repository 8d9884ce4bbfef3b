"""The values that KNNImputer fills in. A *donor* for a cell is a fitted row that has its column."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdist._core.filters import Filter
from skdist._core.problem import Problem
from skdist._core.searches import NO_INDEX, KNearest
from skdist._core.subproblems import for_rows, with_operands
from skdist._costs import costs
from skdist._estimators.base import nearest_on_host
from skdist._estimators.weights import Weighting, neighbor_weights
from skdist._inputs.picking import picked
from skdist._utils.chunking import gen_slices
from skdist._utils.reporting import progress_bar

_ENTRY_BYTES = 256
"""The budget for an entry of a list. The entry and its temporaries take a quarter of that."""
_ROWS_PER_REPORT = 2048
"""A progress bar moves after so many rows, which are enough for a search to run at full speed."""


class _Donors(NamedTuple):
    """The nearest donors of some cells, with a row for each cell.

    A place for which no donor has a distance holds NaN, and any valid index.
    """

    distances: np.ndarray
    indices: np.ndarray


class Imputation:
    """Finds the values for the missing cells of a problem's queries.

    One search lists a few times k neighbours for each query, and most cells find their k donors
    there. The other cells get a search among the donors of their column.

    Parameters
    ----------
    problem : Problem
        The distances from the queries to the fitted rows.
    fitted : ndarray
        The fitted rows.
    is_present : bool ndarray
        Whether each cell of the fitted rows has a value.
    """

    def __init__(
        self,
        problem: Problem,
        fitted: np.ndarray,
        is_present: np.ndarray,
        n_neighbors: int,
        weighting: Weighting,
    ) -> None:
        self._problem = problem
        self._fitted = fitted
        self._is_present = is_present
        self._n_donors = np.count_nonzero(is_present, axis=0)
        self._n_neighbors = n_neighbors
        self._weighting = weighting
        self._list_length = min(costs().linkage.donor_factor * n_neighbors, len(fitted))

    def fill(self, values: np.ndarray, is_missing: np.ndarray) -> None:
        """Write into ``values`` where ``is_missing``, apart from the columns that have no donor."""
        problem = self._problem
        is_wanted = is_missing & (self._n_donors > 0)
        receivers = np.flatnonzero(is_wanted.any(axis=1))
        rows_at_once = max(problem.options.budget // (self._list_length * _ENTRY_BYTES), 1)
        if problem.options.progress:
            rows_at_once = min(rows_at_once, _ROWS_PER_REPORT)
        with progress_bar(problem.options.progress, len(receivers), "row") as report:
            for chunk in gen_slices(0, len(receivers), rows_at_once):
                for part, queries in for_rows(problem, receivers[chunk]):
                    rows = receivers[chunk][part]
                    self._fill_rows(queries, rows, values, is_wanted[rows])
                    report(len(rows))

    def _fill_rows(
        self, queries: Problem, rows: np.ndarray, values: np.ndarray, is_wanted: np.ndarray
    ) -> None:
        listed = _search(queries, self._list_length, Filter())
        # A short list, or one of all the fitted rows, has every donor that there is a distance to.
        has_all = np.isnan(listed.distances[:, -1]) | (self._list_length == len(self._fitted))
        for column in np.flatnonzero(is_wanted.any(axis=0)).tolist():
            cells = np.flatnonzero(is_wanted[:, column])
            is_donor = np.ascontiguousarray(self._is_present[:, column])
            k = min(self._n_neighbors, int(self._n_donors[column]))
            donors = _first_donors(listed, cells, is_donor, k)
            short = np.flatnonzero(np.isnan(donors.distances[:, -1]) & ~has_all[cells])
            if len(short):
                others = with_operands(queries, picked(queries.x, cells[short]), queries.y)
                found = _search(others, k, Filter(allowed=is_donor))
                donors.distances[short] = found.distances
                donors.indices[short] = found.indices
            values[rows[cells], column] = self._mean_of(donors, column, is_donor)

    def _mean_of(self, donors: _Donors, column: int, is_donor: np.ndarray) -> np.ndarray:
        """Return the weighted mean of each cell's donors, or the column's mean if it has none."""
        fitted_column = self._fitted[:, column]
        is_known = ~np.isnan(donors.distances)
        has_donor = is_known[:, 0]
        means = np.empty(len(has_donor))
        if not has_donor.all():
            means[:] = fitted_column[is_donor].mean(dtype=np.float64)
        if not has_donor.any():
            return means

        is_known = is_known[has_donor]
        weights = neighbor_weights(self._weighting, donors.distances[has_donor])
        if weights is None:
            weights = is_known.astype(np.float64)
        weights = np.where(is_known & ~np.isnan(weights), weights, 0)
        totals = weights.sum(axis=1)
        if not totals.all():
            raise ValueError(
                f"All donors of some cell in column {column} get zero weights. Pass weights that "
                "leave each cell a donor."
            )
        donated = np.where(is_known, fitted_column[donors.indices[has_donor]], 0)
        means[has_donor] = (donated * weights).sum(axis=1) / totals
        return means


def _search(queries: Problem, k: int, allowed: Filter) -> _Donors:
    """Return the k nearest allowed rows among those whose distance is not NaN."""
    distances, indices = nearest_on_host(queries, KNearest(k, allowed, max_distance=np.inf))
    is_empty = indices == NO_INDEX
    distances[is_empty] = np.nan
    indices[is_empty] = 0
    return _Donors(distances, indices)


def _first_donors(listed: _Donors, cells: np.ndarray, is_donor: np.ndarray, k: int) -> _Donors:
    """Return the first k donors in the lists of some cells."""
    indices = listed.indices[cells]
    distances = np.where(is_donor[indices], listed.distances[cells], np.nan)
    # NaN sorts last, and the others are in order already.
    places = np.isnan(distances).argsort(axis=1, kind="stable")[:, :k]
    return _Donors(np.take_along_axis(distances, places, 1), np.take_along_axis(indices, places, 1))
