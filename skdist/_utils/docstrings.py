"""The parts of the docstrings that all functions share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Documented = TypeVar("Documented", bound=Callable[..., Any])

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
    "gamma": """gamma : float, default=None
        The scale. None means 1 / n_features.""",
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
    "options": """dtype : {np.float32, np.float64}, default=None
        The dtype of the result and of the arithmetic. By default float32 if every input is
        float32 or narrower floating point, and otherwise float64.
    method : {"auto", "direct"}, default="auto"
        ``"auto"`` takes the fastest route that keeps the accuracy promise. ``"direct"`` never
        uses an expanded (GEMM) form, so a value depends on its own two rows alone.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to compute. Under ``"auto"`` a call runs where its arrays are, so host arrays go
        to a GPU only under ``"cuda"``.
    n_jobs : int, default=None
        CPU threads; -1 means all cores. None means all cores too, unless ``OMP_NUM_THREADS``,
        ``NUMBA_NUM_THREADS`` or ``threadpoolctl`` allows fewer.
    working_memory : float, default=None
        MiB of scratch memory, beyond the inputs and the result. By default scikit-learn's
        ``working_memory`` setting.
    progress : bool, default=False
        Whether to show a progress bar.""",
    "params": """**params
        The metric's parameters, such as ``p``, ``w``, ``V`` or ``VI``.""",
}


def with_shared_docs(target: Documented) -> Documented:
    """Fill in each name of ``_SHARED`` that stands in braces."""
    text = target.__doc__ or ""
    # Python 3.13 removes a docstring's indentation.
    indent = "\n    " if "\n    Parameters" in text else "\n"
    for name, shared in _SHARED.items():
        text = text.replace(f"{{{name}}}", shared.replace("\n    ", indent))
    target.__doc__ = text
    return target
