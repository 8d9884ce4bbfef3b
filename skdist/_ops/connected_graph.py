"""A graph of nearest rows that a spanning tree has made connected, and new rows' edges to it."""

from __future__ import annotations

import numpy as np

from skdist._backends.common.boruvka import Edges
from skdist._core.problem import Problem
from skdist._core.results import as_graph
from skdist._core.searches import NeighborLists
from skdist._inputs.types import SparseMatrix
from skdist._ops.spanning import distances_of, spanning_tree
from skdist._utils.memory import GRAPH_ADVICE, check_fits
from skdist_kernels.cpu.search.sort_loop import sort_loop

_ENTRY_BYTES = 48
"""The memory for an entry of the result, and for the five int64 indices that lead to it."""


def _sorted_graph(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> SparseMatrix:
    """Return a graph whose rows are sorted by distance, as scikit-learn's searches expect."""
    from scipy import sparse

    graph = sparse.csr_array((values, (rows, columns)), shape)
    # SciPy's spanning tree, and so HDBSCAN, takes a stored zero for a missing edge.
    graph.data[graph.data == 0] = np.finfo(graph.dtype).tiny
    starts = graph.indptr.astype(np.int64)
    sort = sort_loop(graph.dtype, graph.indices.dtype)
    sort(graph.data, graph.indices, starts)
    return as_graph(graph.data, graph.indices, starts, shape[1])


def _edges(problem: Problem, n_neighbors: int) -> Edges:
    """Return the pairs of different rows that the nearest and the tree join, with distances."""
    tree, (distances, indices) = spanning_tree(problem, n_neighbors, n_neighbors + 1)
    rows = np.arange(problem.n_rows)
    edges = Edges.joined(Edges.between(rows[:, None], indices, distances), tree)
    edges = edges.at(np.argsort(edges.pairs))

    # A tree edge that weighs more than its length is shorter than a core distance. So it is among
    # the nearest too, and the lower of its two weights is its length.
    first_copies = np.flatnonzero(np.diff(edges.pairs, prepend=-1))
    edges = Edges(np.minimum.reduceat(edges.weights, first_copies), edges.pairs[first_copies])
    low_ends, high_ends = edges.ends
    return edges.at(np.flatnonzero(low_ends != high_ends))


def connected_graph(problem: Problem, n_neighbors: int) -> SparseMatrix:
    """Join each row to itself, to its nearest rows and to its neighbours in HDBSCAN's tree."""
    n_rows = problem.n_rows
    edges = _edges(problem, n_neighbors)
    low_ends, high_ends = (ends.astype(np.int32) for ends in edges.ends)
    rows = np.arange(n_rows, dtype=np.int32)
    if problem.has_zero_diagonal:
        diagonal = np.zeros(n_rows, problem.dtype)
    else:
        diagonal = distances_of(problem, rows, rows)
    return _sorted_graph(
        values=np.concatenate([diagonal, edges.weights, edges.weights]),
        rows=np.concatenate([rows, low_ends, high_ends]),
        columns=np.concatenate([rows, high_ends, low_ends]),
        shape=(n_rows, n_rows),
    )


def graph_of_queries(
    problem: Problem, nearest: NeighborLists, pattern: tuple[np.ndarray, np.ndarray]
) -> SparseMatrix:
    """Join each query to its ``nearest``, and to the graph neighbours of the first of them.

    ``pattern`` is the ``indices`` and the ``indptr`` of the references' graph.
    """
    distances, indices = nearest
    graph_indices, graph_starts = pattern
    n, m = problem.n_rows, problem.n_columns
    queries = np.arange(n)

    # Each query takes over the graph's row for its first neighbour.
    first_neighbors = indices[:, 0]
    counts = np.diff(graph_starts)[first_neighbors].astype(np.int64)
    n_entries = int(counts.sum())
    what = f"A graph of at least {n_entries:,} entries"
    check_fits(n_entries * _ENTRY_BYTES, what, GRAPH_ADVICE)
    own_starts = counts.cumsum() - counts
    shifts = graph_starts[first_neighbors] - own_starts
    rows = queries.repeat(counts)
    columns = graph_indices[np.arange(n_entries) + shifts.repeat(counts)]

    is_known = np.isin(rows * m + columns, queries[:, None] * m + indices, assume_unique=True)
    rows = rows[~is_known]
    columns = columns[~is_known]
    return _sorted_graph(
        values=np.concatenate([distances.ravel(), distances_of(problem, rows, columns)]),
        rows=np.concatenate([queries.repeat(indices.shape[1]), rows]),
        columns=np.concatenate([indices.ravel(), columns]),
        shape=(n, m),
    )
