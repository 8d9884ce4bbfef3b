"""The backward passes of ``cdist`` and ``pdist``."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from skdist._backends.cpu import fast_path
from skdist._core.problem import CDIST, PDIST
from skdist._core.requests import Condensed, Matrix
from skdist._inputs.types import ArrayInput
from skdist._metrics import MetricArgument
from skdist._ops.entry import compute_gradients, make_call
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import RawOptions


@with_shared_docs
def cdist_backward(
    grad: ArrayInput,
    XA: ArrayInput,
    XB: ArrayInput,
    metric: MetricArgument = "euclidean",
    *,
    distances: ArrayInput | None = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> tuple[Any, Any]:
    """Compute the gradients of ``(grad * cdist(XA, XB)).sum()`` for ``XA`` and ``XB``.

    A pair at zero distance contributes 0, and so does a coordinate whose term has a kink or an
    infinite slope. Coordinates that tie for a maximum share its gradient. Parameters are
    constants, even estimated ones. Counts and sets, gower and functions of two rows have no
    gradient.

    Parameters
    ----------
    grad : array-like that broadcasts to shape (..., n, m)
        The gradient of a loss with respect to the distances.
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
        The gradient for ``XA``, summed over the batch axes along which ``XA`` was broadcast.
    grad_XB : array with the shape of ``XB``
        The gradient for ``XB``, summed in the same way.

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
    options = dtype, method, device, n_jobs, working_memory, progress
    request = fast_path.Vjp(Matrix(), wrt="xy", grad=grad, result=distances)
    gradients = fast_path.run(request, (XA, XB), metric, params, options, sklearn=False)
    if gradients is None:
        call = make_call(metric, params, RawOptions._make(options), CDIST)
        gradients = compute_gradients(call, Matrix(), grad, distances, XA, XB)
    grad_XA, grad_XB = gradients
    return grad_XA, grad_XB


@with_shared_docs
def pdist_backward(
    grad: ArrayInput,
    X: ArrayInput,
    metric: MetricArgument = "euclidean",
    *,
    distances: ArrayInput | None = None,
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Any:
    """Compute the gradient of ``(grad * pdist(X)).sum()`` with respect to ``X``.

    Singular points and parameters are treated as in :func:`cdist_backward`.

    Parameters
    ----------
    grad : array-like that broadcasts to shape (..., n * (n - 1) // 2)
        The gradient of a loss with respect to the condensed distances.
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
    options = dtype, method, device, n_jobs, working_memory, progress
    request = fast_path.Vjp(Condensed(), wrt="x", grad=grad, result=distances)
    gradients = fast_path.run(request, (X,), metric, params, options, sklearn=False)
    if gradients is None:
        call = make_call(metric, params, RawOptions._make(options), PDIST)
        gradients = compute_gradients(call, Condensed(), grad, distances, X)
    (grad_X,) = gradients
    return grad_X
