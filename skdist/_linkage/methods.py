"""The checks of a linkage's input, and the choice of the way to its merges."""

from __future__ import annotations

import numpy as np
from scipy.cluster import hierarchy

from skdist._backends.dispatch import select_engine
from skdist._core.problem import Call, Problem, Style
from skdist._core.requests import Condensed
from skdist._core.validation import make_problem
from skdist._inputs.convert import check_finite
from skdist._inputs.devices import gpu_index, on_host
from skdist._inputs.operand import DenseOperand
from skdist._linkage.centroids import merge_centroids, suits_centroids
from skdist._linkage.matrix import merge_on_matrix, new_matrix
from skdist._linkage.merges import HEIGHT_COLUMN, Merges
from skdist._linkage.single import merge_along_tree
from skdist._metrics import METRICS, MetricArgument, find_spec
from skdist._metrics.spec import Params
from skdist._utils.options import FLOAT64

LINKAGE = Style(names=("y",), sklearn=False, batched=False)
METHODS = ("single", "complete", "average", "weighted", "ward", "centroid", "median")
_EUCLIDEAN_METHODS = ("ward", "centroid", "median")
_LEFT_TO_SCIPY = ("centroid", "median")
"""Under these methods a merge can bring a cluster nearer to a third, so no chain finds them."""


def check_metric(method: str, metric: MetricArgument, params: Params) -> None:
    """Raise ValueError if the method is defined by centroids, and the metric is not euclidean."""
    if method not in _EUCLIDEAN_METHODS:
        return
    name = find_spec(metric).name
    if find_spec(metric) is not METRICS["euclidean"]:
        raise ValueError(
            f"`method={method}` requires the distance metric to be Euclidean, got {name!r}."
        )
    if params.get("squared") or params.get("boxsize") is not None:
        raise ValueError(f"`method={method}` takes neither squared=True nor a boxsize.")


def refuse_work_on_distances(call: Call) -> None:
    """Raise for an argument that is about computing distances, where those are given."""
    if call.params:
        raise TypeError(
            f"The distances are given, so there is no metric to take {[*call.params]}. "
            "Leave those parameters out."
        )
    if call.options.device not in ("auto", "cpu"):
        raise ValueError(
            f"The distances are given, so there is nothing for device={call.options.device!r} to "
            "compute. Leave it out."
        )


def problem_to_link(call: Call, rows: object) -> Problem:
    """Check the rows, and return the problem of their distances."""
    problem = make_problem(call, rows)
    if problem.n_rows < 2:
        raise ValueError(
            f"Linkage needs at least 2 rows, but {call.names[0]} has {problem.n_rows}."
        )
    if not problem.spec.is_function:
        check_finite(problem.x, problem.dtype, problem.spec.allows_nan, call.options.n_jobs)
    return problem


def new_matrix_for(method: str, n_rows: int, dtype: np.dtype) -> np.ndarray:
    """Return an empty condensed matrix, or raise MemoryError if the method cannot work with it."""
    if method not in _LEFT_TO_SCIPY:
        return new_matrix(n_rows, dtype)
    # SciPy converts the matrix to float64, and then copies it.
    return new_matrix(n_rows, dtype, n_copies=2 if dtype == FLOAT64 else 5)


def condensed_distances(problem: Problem, method: str) -> np.ndarray:
    """Return a new condensed matrix of a problem's rows, on the host."""
    distances = new_matrix_for(method, problem.n_rows, problem.dtype)
    engine = select_engine(problem)
    if gpu_index(problem.x.data) is None:
        return engine.run(Condensed(), distances)
    return on_host(engine.run(Condensed()))


def _as_linkage_matrix(merges: Merges) -> np.ndarray:
    Z = merges.as_linkage_matrix()
    if not np.isfinite(Z[:, HEIGHT_COLUMN]).all():
        raise ValueError("The distance between two clusters overflows. Scale the data down.")
    return Z


def link_matrix(
    distances: np.ndarray, method: str, n_jobs: int | None, progress: bool
) -> np.ndarray:
    """Return the linkage matrix for a condensed matrix, which may be overwritten."""
    if not DenseOperand(distances[:, None], "y").is_surely_finite(distances.dtype, n_jobs):
        raise ValueError(
            "The condensed distance matrix must contain only finite values, but the distance "
            "between two rows is NaN or infinite."
        )
    if method in _LEFT_TO_SCIPY:
        return hierarchy.linkage(distances, method)
    return _as_linkage_matrix(merge_on_matrix(distances, method, progress))


def link_rows(problem: Problem, method: str) -> np.ndarray:
    """Return the linkage matrix for a problem's rows, with the two clusters of a merge unsorted."""
    spec = problem.spec
    # Nothing is known of a user's metric, so the spanning tree tests that for symmetry itself.
    is_asymmetric = METRICS.get(spec.name) is spec and not spec.symmetric
    if method == "single" and not is_asymmetric:
        return _as_linkage_matrix(merge_along_tree(problem))
    if suits_centroids(problem, method):
        return _as_linkage_matrix(merge_centroids(problem))
    options = problem.options
    distances = condensed_distances(problem, method)
    return link_matrix(distances, method, options.n_jobs, options.progress)
