"""Single linkage, whose merges are the edges of the minimum spanning tree."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from skdist._core.problem import Problem
from skdist._linkage.merges import Merges
from skdist._ops.spanning import spanning_tree


def merge_along_tree(problem: Problem, min_samples: int = 1) -> Merges:
    """Return the edges of the tree, with HDBSCAN's weights if ``min_samples`` is above 1.

    The first row of a pair is the one on the side of row 0. scikit-learn grows its trees from that
    row, and the numbers of its clusters follow from this order.
    """
    tree, _ = spanning_tree(problem, min_samples, min_samples)
    lower, higher = tree.ends
    shape = (problem.n_rows, problem.n_rows)
    graph = sparse.csr_matrix((np.ones(len(lower)), (lower, higher)), shape)
    _, parents = breadth_first_order(graph, 0, directed=False)
    pairs = np.column_stack([lower, higher])
    is_reversed = parents[lower] == higher
    pairs[is_reversed] = pairs[is_reversed, ::-1]
    return Merges(pairs, tree.weights.astype(np.float64))
