"""The centres of clusters whose rows have weights. A row with a negative label is in no cluster."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from skdist._core.problem import Problem
from skdist._inputs.devices import on_host
from skdist._inputs.operand import Operand
from skdist._inputs.picking import picked
from skdist._reductions import pairwise_reduce
from skdist._utils.reporting import progress_bar


def _count_clusters(labels: np.ndarray) -> int:
    return max(int(labels.max()) + 1, 0)


def weighted_centroids(operand: Operand, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mean of each cluster's rows."""
    members = np.flatnonzero(labels >= 0)
    clusters = labels[members]
    n_clusters = _count_clusters(labels)
    shares = weights[members] / np.bincount(clusters, weights[members])[clusters]
    membership = sparse.csc_matrix((shares, (clusters, members)), (n_clusters, operand.n_rows))
    centroids = np.zeros((n_clusters, operand.n_features))
    for items, rows in operand.blocks():
        centroids += membership[:, rows] @ operand.read(items, rows)[0].astype(np.float64)
    return centroids


def weighted_medoids(problem: Problem, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the index of the row in each cluster with the lowest weighted sum of distances."""
    order = np.argsort(labels, kind="stable")
    starts = labels[order].searchsorted(np.arange(_count_clusters(labels) + 1))
    options = problem.options._replace(dtype=problem.dtype, progress=False)._asdict()
    medoids = np.empty(len(starts) - 1, np.intp)
    with progress_bar(problem.options.progress, len(medoids), "medoid") as report:
        for cluster in range(len(medoids)):
            members = order[starts[cluster] : starts[cluster + 1]]
            totals = pairwise_reduce(
                picked(problem.x, members),
                metric=problem.call.metric,
                weights=weights[members],
                **options,
                **problem.fitted_params,
            )
            medoids[cluster] = members[on_host(totals).argmin()]
            report(1)
    return medoids
