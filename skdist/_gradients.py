"""The backward passes of ``cdist`` and ``pdist``."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from skdist._backends.cpu.short_backward import short_backward
from skdist._ops.operation import cdist_call, pdist_call
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_options


@with_shared_docs
def cdist_backward(
    grad: Any,
    XA: Any,
    XB: Any,
    metric: Any = "euclidean",
    *,
    distances: Any = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> tuple[Any, Any]:
    """Compute the gradients of ``(grad * cdist(XA, XB)).sum()`` by ``XA`` and ``XB``.

    A pair at zero distance contributes 0, and so does a coordinate whose term has a kink or an
    infinite slope. Coordinates that tie for a maximum share its gradient. Parameters are
    constants, even estimated ones. Counts and sets, gower and functions of two rows have no
    gradient.

    Parameters
    ----------
    grad : array-like that broadcasts to shape (..., n, m)
        The gradient of a loss by the distances.
    XA : array-like of shape (..., n, n_features)
        The first rows.
    XB : array-like of shape (..., m, n_features)
        The second rows.
    {metric}
    distances : array-like of shape (..., n, m), default=None
        The result of :func:`cdist` for the same arguments, which saves computing it again.
    {options}
    {params}

    Returns
    -------
    grad_XA : array with the shape of ``XA``
        Summed over the batch axes along which ``XA`` was broadcast.
    grad_XB : array with the shape of ``XB``
        Likewise.

    Examples
    --------
    >>> from skdist import cdist_backward
    >>> grad_XA, grad_XB = cdist_backward([[1, 10]], [[3, 4]], [[0, 0], [3, 5]])
    >>> grad_XA
    array([[ 0.6, -9.2]])
    >>> grad_XB
    array([[-0.6, -0.8],
           [ 0. , 10. ]])
    """
    is_plain = dtype is n_jobs is working_memory is None and progress is False
    if is_plain and method == device == "auto":
        found = short_backward(grad, distances, metric, params, XA, XB)
        if found is not None:
            return found[0], found[1]
    options = check_options(dtype, method, device, n_jobs, working_memory, progress)
    grad_XA, grad_XB = cdist_call(metric, params, options).vjp(grad, distances, XA, XB)
    return grad_XA, grad_XB


@with_shared_docs
def pdist_backward(
    grad: Any,
    X: Any,
    metric: Any = "euclidean",
    *,
    distances: Any = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Any:
    """Compute the gradient of ``(grad * pdist(X)).sum()`` by ``X``.

    Singular points and parameters are treated as in :func:`cdist_backward`.

    Parameters
    ----------
    grad : array-like that broadcasts to shape (..., n * (n - 1) // 2)
        The gradient of a loss by the condensed distances.
    X : array-like of shape (..., n, n_features)
        The rows.
    {metric}
    distances : array-like of shape (..., n * (n - 1) // 2), default=None
        The result of :func:`pdist` for the same arguments, which saves computing it again.
    {options}
    {params}

    Returns
    -------
    array with the shape of ``X``
        The gradient.

    Examples
    --------
    >>> from skdist import pdist_backward
    >>> pdist_backward(1, [[0], [1], [5]], "cityblock")
    array([[-2.],
           [ 0.],
           [ 2.]])
    """
    is_plain = dtype is n_jobs is working_memory is None and progress is False
    if is_plain and method == device == "auto":
        found = short_backward(grad, distances, metric, params, X)
        if found is not None:
            return found[0]
    options = check_options(dtype, method, device, n_jobs, working_memory, progress)
    return pdist_call(metric, params, options).vjp(grad, distances, X)[0]
