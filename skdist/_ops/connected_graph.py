"""A graph of nearest rows that a spanning tree has made connected, and new rows' edges to it."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._backends.common.boruvka import Edges, Lists
from skdist._core.problem import Problem
from skdist._core.results import as_graph
from skdist._ops.spanning import distances_of, spanning_tree
from skdist._utils.memory import GRAPH_ADVICE, check_fits
from skdist_kernels.cpu.search.sort_loop import sort_loop

_ENTRY_BYTES = 48  # For an entry of the result, and for the indices that lead to it.


def _sorted_graph(
    values: Any, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> Any:
    """Rows are sorted by distance, as scikit-learn's neighbour searches expect."""
    from scipy import sparse

    graph = sparse.csr_array((values, (rows, columns)), shape)
    # SciPy's spanning tree, and so HDBSCAN, takes a stored zero for a missing edge.
    graph.data[graph.data == 0] = np.finfo(graph.dtype).tiny
    starts = graph.indptr.astype(np.int64)
    sort_loop(graph.dtype, graph.indices.dtype)(graph.data, graph.indices, starts)
    return as_graph(graph.data, graph.indices, starts, shape[1])


def _edges(problem: Problem, n_neighbors: int) -> Edges:
    """The pairs of different rows that the nearest and the tree join, each with its distance."""
    tree, (distances, indices) = spanning_tree(problem, n_neighbors, n_neighbors + 1)
    edges = Edges.joined(Edges.between(np.arange(len(indices))[:, None], indices, distances), tree)
    edges = edges.at(np.argsort(edges.pairs))
    firsts = np.flatnonzero(np.diff(edges.pairs, prepend=-1))
    # A tree edge that weighs more than its length is shorter than a core distance. So it is among
    # the nearest too, and the lower of its two weights is its length.
    edges = Edges(np.minimum.reduceat(edges.weights, firsts), edges.pairs[firsts])
    return edges.at(np.flatnonzero(np.not_equal(*edges.ends)))


def connected_graph(problem: Problem, n_neighbors: int) -> Any:
    """Join each row to itself, to its nearest rows and to its neighbours in HDBSCAN's tree."""
    edges, n = _edges(problem, n_neighbors), problem.n_rows
    own, low, high = (each.astype(np.int32) for each in (np.arange(n), *edges.ends))
    has_zeros = problem.has_zero_diagonal
    diagonal = np.zeros(n, problem.dtype) if has_zeros else distances_of(problem, own, own)
    values = np.concatenate([diagonal, edges.weights, edges.weights])
    return _sorted_graph(values, np.r_[own, low, high], np.r_[own, high, low], (n, n))


def graph_of_queries(problem: Problem, nearest: Lists, pattern: Any) -> Any:
    """Join each query to its ``nearest``, and to the neighbours of the first of them.

    ``pattern`` is the ``indices`` and the ``indptr`` of the references' graph.
    """
    (distances, indices), (neighbors, starts) = nearest, pattern
    own, m, first = np.arange(problem.n_rows), problem.n_columns, indices[:, 0]
    counts = np.diff(starts)[first].astype(np.int64)
    total = int(counts.sum())
    check_fits(total * _ENTRY_BYTES, f"A graph of at least {total:,} entries", GRAPH_ADVICE)
    places = np.arange(total) + (starts[first] - (counts.cumsum() - counts)).repeat(counts)
    rows, columns = own.repeat(counts), neighbors[places]
    is_new = ~np.isin(rows * m + columns, own[:, None] * m + indices, assume_unique=True)
    rows, columns = rows[is_new], columns[is_new]
    return _sorted_graph(
        np.concatenate([distances.ravel(), distances_of(problem, rows, columns)]),
        np.r_[own.repeat(indices.shape[1]), rows],
        np.r_[indices.ravel(), columns],
        (len(own), m),
    )
