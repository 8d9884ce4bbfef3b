"""The minimum spanning tree of a problem's rows, with the checks that it needs."""

from __future__ import annotations

import math
import numbers
from functools import partial

import numpy as np

from skdist._backends.common.boruvka import Edges, Forest, Lists
from skdist._backends.dispatch import select_engine
from skdist._backends.spanning import SpanningSearch
from skdist._core.problem import Problem
from skdist._core.requests import Paired
from skdist._core.searches import KNearest
from skdist._core.subproblems import for_pairs
from skdist._inputs.devices import on_host
from skdist._inputs.picking import equal_rows, read_at
from skdist._metrics import METRICS, PRECOMPUTED, MetricArgument, find_spec
from skdist._utils.chunking import sample_rows
from skdist._utils.reporting import progress_bar

_SPARE_NEIGHBORS = 5  # With fewer, more rows are searched again. More slow the first pass.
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
    """Single entries of the matrix, on the host."""
    if problem.spec is PRECOMPUTED:
        return read_at(problem.x, rows, columns).astype(problem.dtype)
    distances = np.empty(len(rows), problem.dtype)
    for part, pairs in for_pairs(problem, rows, columns):
        distances[part] = on_host(select_engine(pairs).run(Paired()))
    return distances


def _copies(problem: Problem, lists: Lists) -> np.ndarray:
    """The rows that equal their nearest row, if that has a lower index."""
    (distances, indices), own = lists, np.arange(problem.n_rows)
    if problem.spec.takes_any_rows or problem.n_rows == 1:
        return own[:0]
    rows = np.flatnonzero((indices[:, 0] < own) & (distances[:, 0] == distances[:, 1]))
    # A distance of 0 proves nothing, as it may come from an underflow or from missing values.
    return rows[equal_rows(problem.x, rows, indices[rows, 0], problem.options.budget)]


def _check_symmetry(problem: Problem, rows: np.ndarray, columns: np.ndarray) -> None:
    """Compare some pairs with their mirror images, unless the metric is known to be symmetric."""
    if problem.spec.symmetric:
        return
    there, back = distances_of(problem, rows, columns), distances_of(problem, columns, rows)
    # A user's formula or matrix may round differently in the two directions.
    tolerance = np.sqrt(np.finfo(problem.dtype).eps)
    scale = abs(there[np.isfinite(there)]).max(initial=0)
    differs = ~np.isclose(there, back, 0, tolerance * scale, equal_nan=True)
    if differs.any():
        first = differs.argmax()
        raise ValueError(
            f"{_NEEDS_SYMMETRY}, but metric={problem.spec.name!r} gives {there[first]} from row "
            f"{rows[first]} to row {columns[first]}, and {back[first]} back. Use the mean of the "
            "two directions."
        )


def _nan_error(problem: Problem, what: str) -> ValueError:
    spec = problem.spec
    cause = f", because {spec.nan_cause}" if spec.nan_cause else ""
    return ValueError(
        f"A spanning tree cannot hold NaN, but under metric={spec.name!r} {what}{cause}. "
        "Drop or fill in such rows."
    )


def spanning_tree(problem: Problem, min_samples: int, k: int) -> tuple[Edges, Lists]:
    """The tree's edges in the order of their pairs, and the ``k >= min_samples`` nearest rows."""
    n, spec = problem.n_rows, problem.spec
    KNearest(k).check(problem)
    if METRICS.get(spec.name) is spec and not spec.symmetric:
        raise ValueError(
            f"{_NEEDS_SYMMETRY}, and metric={spec.name!r} is not. For distributions, "
            "'jensenshannon' and 'hellinger' are."
        )
    sample = np.arange(n)[sample_rows(n, 32)]
    _check_symmetry(problem, *(sample[each] for each in np.triu_indices(len(sample), 1)))

    search = SpanningSearch(problem)
    lists = search.nearest(min(max(k, min_samples + _SPARE_NEIGHBORS), n))
    if len(lacking := np.flatnonzero(np.isnan(lists[0][:, k - 1]))):
        what = f"the rows {lacking[:5].tolist()} have fewer than {k} distances that are not NaN"
        raise _nan_error(problem, what)
    floors = np.full(n, -np.inf, problem.dtype)
    if min_samples > 1:
        floors[:] = lists[0][:, min_samples - 1]

    forest = Forest(lists, floors, _copies(problem, lists), partial(search.outside, floors))
    lists = lists[0][:, :k].copy(), lists[1][:, :k].copy()  # That frees the spare neighbours.
    parts = [Edges(np.empty(0, problem.dtype), np.empty(0, np.int64))]
    with progress_bar(problem.options.progress, n - 1, "edge") as report:
        while forest.n_components > 1:
            parts.append(forest.grow())
            if not len(parts[-1].pairs):
                apart = np.flatnonzero(forest.labels == np.bincount(forest.labels).argmin())
                what = f"only NaN joins a group with the rows {apart[:5].tolist()} to the others"
                raise _nan_error(problem, what)
            report(len(parts[-1].pairs))
    tree = Edges.joined(*parts)
    tree = tree.at(np.argsort(tree.pairs))
    _check_symmetry(problem, *tree.ends)
    return tree, lists
