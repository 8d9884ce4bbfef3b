"""The minimum spanning tree of a problem's rows, with the checks that it needs."""

from __future__ import annotations

import math
import numbers
from functools import partial

import numpy as np

from skdist._backends.common.boruvka import Edges, Forest
from skdist._backends.dispatch import select_engine
from skdist._backends.spanning import SpanningSearch
from skdist._core.problem import Problem
from skdist._core.requests import Paired
from skdist._core.searches import KNearest, NeighborLists
from skdist._core.subproblems import for_pairs
from skdist._costs import costs
from skdist._inputs.devices import on_host
from skdist._inputs.picking import equal_rows, read_at
from skdist._metrics import METRICS, PRECOMPUTED, MetricArgument, find_spec
from skdist._utils.chunking import sample_rows
from skdist._utils.reporting import progress_bar

_SYMMETRY_SAMPLE_ROWS = 32
"""All pairs of so many rows are tested for symmetry before any search."""
_MAX_ROWS_NAMED = 5
"""An error lists at most this many rows."""
_NEEDS_SYMMETRY = "A spanning tree needs a symmetric metric"


def refuse_condensed(X: object, metric: MetricArgument) -> None:
    """Raise ValueError for a 1D array of numbers whose length is that of a condensed matrix."""
    if isinstance(X, list | tuple) and X and isinstance(X[0], numbers.Real):
        size = len(X)
    elif isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype.kind in "iuf":
        size = X.size
    else:
        return
    n = (1 + math.isqrt(1 + 8 * size)) // 2
    # A function of two rows may take single numbers as its rows.
    if size and n * (n - 1) // 2 == size and not find_spec(metric).is_function:
        raise ValueError(
            f"X must be a 2D array, got a 1D one of shape ({size},). If it is the condensed matrix "
            f"of {n} rows, pass scipy.spatial.distance.squareform(X) with metric='precomputed'. If "
            "it is one feature, pass np.reshape(X, (-1, 1))."
        )


def distances_of(problem: Problem, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return single entries of the matrix, on the host."""
    if problem.spec is PRECOMPUTED:
        return read_at(problem.x, rows, columns).astype(problem.dtype)
    distances = np.empty(len(rows), problem.dtype)
    for part, pairs in for_pairs(problem, rows, columns):
        distances[part] = on_host(select_engine(pairs).run(Paired()))
    return distances


def _redundant_copies(problem: Problem, nearest: NeighborLists, floors: np.ndarray) -> np.ndarray:
    """Return the rows whose only edge in the tree is that to an equal row with a lower index.

    If the floors do not raise that edge, it comes before all others of the copy. Each of those is
    then the last of a triangle, as the equal row has an edge of the same weight and a lower pair.
    """
    if problem.spec.takes_any_rows or problem.n_rows == 1:
        return np.empty(0, np.int64)
    distances, indices = nearest
    has_earlier_nearest = indices[:, 0] < np.arange(problem.n_rows)
    is_tie = distances[:, 0] == distances[:, 1]
    rows = np.flatnonzero(has_earlier_nearest & is_tie & (floors <= distances[:, 0]))
    # A distance of 0 proves nothing, as it may come from an underflow or from missing values.
    return rows[equal_rows(problem.x, rows, indices[rows, 0], problem.options.budget)]


def _check_symmetry(problem: Problem, rows: np.ndarray, columns: np.ndarray) -> None:
    """Compare some pairs with their mirror images, unless the metric is known to be symmetric."""
    if problem.spec.symmetric:
        return
    there = distances_of(problem, rows, columns)
    back = distances_of(problem, columns, rows)
    # A user's formula or matrix may round differently in the two directions.
    largest = abs(there[np.isfinite(there)]).max(initial=0)
    tolerance = np.sqrt(np.finfo(problem.dtype).eps) * largest
    differs = ~np.isclose(there, back, rtol=0, atol=tolerance, equal_nan=True)
    if differs.any():
        first = differs.argmax()
        raise ValueError(
            f"{_NEEDS_SYMMETRY}, but metric={problem.spec.name!r} gives {there[first]} from row "
            f"{rows[first]} to row {columns[first]}, and {back[first]} back. Use the mean of the "
            "two directions."
        )


def refuse_asymmetric(problem: Problem) -> None:
    """Raise ValueError if the metric is asymmetric by its definition, or on a sample of rows."""
    spec = problem.spec
    if METRICS.get(spec.name) is spec and not spec.symmetric:
        raise ValueError(
            f"{_NEEDS_SYMMETRY}, and metric={spec.name!r} is not. For distributions, "
            "'jensenshannon' and 'hellinger' are."
        )
    sample = np.arange(problem.n_rows)[sample_rows(problem.n_rows, _SYMMETRY_SAMPLE_ROWS)]
    earlier, later = np.triu_indices(len(sample), 1)
    _check_symmetry(problem, sample[earlier], sample[later])


def _nan_error(problem: Problem, what: str) -> ValueError:
    spec = problem.spec
    cause = f", because {spec.nan_cause}" if spec.nan_cause else ""
    return ValueError(
        f"A spanning tree cannot hold NaN, but under metric={spec.name!r} {what}{cause}. "
        "Drop or fill in such rows."
    )


def _grow_tree(problem: Problem, forest: Forest) -> Edges:
    """Grow a forest until it is one tree, and return all its edges."""
    parts = [Edges(np.empty(0, problem.dtype), np.empty(0, np.int64))]
    with progress_bar(problem.options.progress, problem.n_rows - 1, "edge") as report:
        while forest.n_components > 1:
            added = forest.grow()
            if not len(added.pairs):
                smallest = np.bincount(forest.labels).argmin()
                rows = np.flatnonzero(forest.labels == smallest)[:_MAX_ROWS_NAMED].tolist()
                what = f"only NaN joins a group with the rows {rows} to the others"
                raise _nan_error(problem, what)
            parts.append(added)
            report(len(added.pairs))
    return Edges.joined(*parts)


def spanning_tree(problem: Problem, min_samples: int, k: int) -> tuple[Edges, NeighborLists]:
    """Return the tree's edges in the order of their pairs, and each row's k nearest rows.

    ``k`` must be at least ``min_samples``.
    """
    n_rows = problem.n_rows
    KNearest(k).check(problem)
    refuse_asymmetric(problem)

    search = SpanningSearch(problem)
    n_neighbors = max(k, min_samples + costs().search.spare_neighbors)
    distances, indices = search.nearest(min(n_neighbors, n_rows))
    lacking = np.flatnonzero(np.isnan(distances[:, k - 1]))[:_MAX_ROWS_NAMED].tolist()
    if lacking:
        what = f"the rows {lacking} have fewer than {k} distances that are not NaN"
        raise _nan_error(problem, what)
    floors = np.full(n_rows, -np.inf, problem.dtype)
    if min_samples > 1:
        floors[:] = distances[:, min_samples - 1]

    copies = _redundant_copies(problem, (distances, indices), floors)
    forest = Forest((distances, indices), floors, copies, partial(search.outside, floors))
    # The copies free the memory of the spare neighbours.
    distances = distances[:, :k].copy()
    indices = indices[:, :k].copy()

    tree = _grow_tree(problem, forest)
    tree = tree.at(np.argsort(tree.pairs))
    _check_symmetry(problem, *tree.ends)
    return tree, (distances, indices)
