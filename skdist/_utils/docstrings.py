"""The parts of the docstrings that all functions share."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

Documented = TypeVar("Documented", bound=Callable[..., Any])

# A text is indented as in the docstring of a function. It may use the names that come after it.
_SHARED = {
    "argmin": """X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The queries.
    Y : array-like, sparse matrix or DataFrame of shape (m, n_features)
        The references.
    axis : {0, 1}, default=1
        The axis of the matrix to search along: 0 finds a row of ``X`` for each row of ``Y``.
    {metric}
    metric_kwargs : dict, default=None
        The metric's parameters, in the form that scikit-learn takes them.""",
    "X and Y": """X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The first rows.
    Y : array-like, sparse matrix or DataFrame of shape (m, n_features), default=None
        The second rows. None means ``X`` again.""",
    "paired rows": """X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The first row of each pair.
    Y : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The second row of each pair.""",
    "paired values": """Returns
    -------
    array of shape (n,)
        The distance from each row of ``X`` to the same row of ``Y``.""",
    "labelled": """X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The rows, or their square matrix under ``metric="precomputed"``.
    labels : array-like of shape (n,) or (n_labelings, n)
        The cluster of each row. Several labelings share one pass over the distances.""",
    "queries": """X : array-like, sparse matrix or DataFrame of shape (n_queries, n_features)
        The queries. With None they are the fitted rows, and each leaves itself out.""",
    "radii": """radius : float or array-like of shape (n_queries,), default=None
        The largest distance to keep, for all queries or for each. None means the estimator's
        ``radius``.""",
    "mask": """mask : bool array of shape (``n_samples_fit_``,), default=None
        Only the fitted rows for which it is true can be found.""",
    "fitted groups": """among : {"same", "other"}, default=None
        Whether a query finds only the rows of its own group, or only the rest. The rows' groups
        are those given to :meth:`fit`, which None ignores.
    query_groups : array-like of shape (n_queries,), default=None
        The group of each query, which ``among`` needs unless ``X`` is None.""",
    "groups": """among : {"same", "other"}, default=None
        Whether a query finds only the references of its own group, or only the rest.
    groups : array-like of shape (m,), default=None
        The group of each reference, as integers or strings, for ``among``. If the queries are the
        references, it serves for both. In a batch, each item may have its own.
    query_groups : array-like of shape (n,), default=None
        The group of each query. It matches a reference's by value.""",
    "max_distance": """max_distance : float, default=None
        If given, only references within it are found, and a list that stays short is padded with
        the distance inf, and with the number of references as the index. Without it, too few
        references for a query are an error. ``np.inf`` only asks for the padding.""",
    "graph_rows": """X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        The rows, or a ``NearestNeighbors`` that was fitted on them.""",
    "graph_mode": """mode : {"connectivity", "distance"}, default="connectivity"
        Whether an edge holds 1 or its distance. A distance of 0 is stored explicitly.""",
    "graph_settings": """metric : str, Metric or callable, default="minkowski"
        The metric, which may be any that :func:`pairwise_distances` takes.
    p : float, default=2
        The power for ``metric="minkowski"``.
    metric_params : dict, default=None
        The metric's other parameters.
    include_self : bool or "auto", default=False
        Whether a row can find itself. "auto" means that it can if ``mode="connectivity"``.
    **options
        ``n_jobs``, ``dtype``, ``device``, ``working_memory`` and ``progress``, as for
        :class:`NearestNeighbors`.""",
    "kneighbors_settings": """n_neighbors : int, default=5
        Number of neighbours that a prediction comes from.
    {weights}
    {tuning}
    p : float, default=2
        The power for ``metric="minkowski"``.
    metric : str, Metric or callable, default="minkowski"
        The metric, which may be any that :func:`pairwise_distances` takes.
    {metric_params}
    {dtype}
    {resources}""",
    "kneighbors_attributes": """effective_metric_ : str or callable
        The metric in use, named as by :class:`NearestNeighbors`.
    effective_metric_params_ : dict
        The parameters of that metric, learned ones included.
    n_samples_fit_ : int
        The number of fitted rows.
    {features}""",
    "features": """n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (``n_features_in_``,)
        The names of the features, if ``X`` was a DataFrame whose column names are all strings.""",
    "weights": """weights : {"uniform", "distance"} or callable, default="uniform"
        Whether neighbours count equally, by 1 over their distances, or by a function that maps an
        array of distances to their weights.""",
    "tuning": """algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Accepted for compatibility with scikit-learn. It is checked, and has no effect.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn. It is checked, and has no effect.""",
    "metric_params": """metric_params : dict, default=None
        The metric's parameters. ``V``, ``VI`` and gower's ranges are learned if not given.""",
    "clustered_rows": """X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        The rows, or their square matrix under ``metric="precomputed"``.
    y : None
        Ignored.""",
    "sample_weight": """sample_weight : array-like of shape (n_samples,), default=None
        How much each row counts towards ``min_samples``. A weight may be negative.""",
    "gamma": """gamma : float, default=None
        The factor in the kernel's formula. None means 1 / n_features.""",
    "dense_output": """dense_output : bool, default=True
        If False, and both inputs are sparse, the result is a CSR matrix.""",
    "matrix": """Returns
    -------
    array of shape (n, m)
        The values, as the same kind of array as the input.""",
    "metric": """metric : str, Metric or callable, default="euclidean"
        The name of a metric, a :class:`Metric`, or a function of two rows.""",
    "out": """out : ndarray, default=None
        A C-contiguous float32 or float64 array for the result. It may be a ``np.memmap``.""",
    "options": """{dtype}
    method : {"auto", "direct"}, default="auto"
        ``"auto"`` uses a matrix product for the pairs where that is accurate. ``"direct"`` computes
        each value from its two rows and the metric's parameters alone, which can be slower.
    {resources}""",
    "dtype": """dtype : {np.float32, np.float64}, default=None
        The dtype of the result and of the arithmetic. By default float32 if every input is
        float32 or narrower floating point, and otherwise float64.""",
    "resources": """device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to compute. Under ``"auto"`` a call runs where its arrays are, so host arrays go
        to a GPU only under ``"cuda"``.
    n_jobs : int, default=None
        Number of CPU threads. -1 means all cores. So does None, unless ``OMP_NUM_THREADS``,
        ``NUMBA_NUM_THREADS`` or ``threadpoolctl`` allows fewer.
    working_memory : float, default=None
        Scratch memory in MiB, beyond the inputs and the result. None means scikit-learn's
        ``working_memory`` setting. A call always takes the little that its smallest block needs.
    progress : bool, default=False
        Whether to show a progress bar.""",
    "params": """**params
        The metric's parameters, such as ``p``, ``w``, ``V`` or ``VI``.""",
}


def with_shared_docs(target: Documented) -> Documented:
    """Replace each name of ``_SHARED`` that stands in braces in the docstring by its text."""
    text = target.__doc__ or ""
    # The indentation is read from a heading, as it depends on the nesting and on Python's version.
    before_heading = re.search(r"\n *(?=Parameters)", text)
    line_break = before_heading[0] if before_heading else "\n"
    for name, shared in _SHARED.items():
        text = text.replace("{" + name + "}", shared.replace("\n    ", line_break))
    target.__doc__ = text
    return target
