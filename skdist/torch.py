"""Distances and neighbours for a training loop, with the signatures of PyTorch's own functions.

With a built-in metric and numbers as its parameters, ``torch.compile`` keeps them in its graph.
"""

from __future__ import annotations

from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError("skdist.torch needs PyTorch. Install it, or skdist's torch extra.") from error

from skdist._metrics.user import Metric
from skdist._ops.pytorch import autograd as torch_autograd
from skdist._ops.pytorch.operators import make_operation
from skdist._ops.pytorch.tensors import is_capturing, untraced
from skdist._utils.options import check_choice, check_count

__all__ = ["cdist", "kneighbors", "pdist"]

_METHODS = {
    "use_mm_for_euclid_dist_if_necessary": "auto",
    "use_mm_for_euclid_dist": "auto",
    "donot_use_mm_for_euclid_dist": "direct",
}


def _eager(x: Any, y: Any, kind: str, metric: Any, params: Any, method: str, k: int) -> Any:
    is_search = kind == "kneighbors"
    operation = make_operation(kind, metric, params, method, k, is_search and y is None)
    node = torch_autograd.Neighbors if is_search else torch_autograd.Distances
    return torch_autograd.forward(operation, (x,) if y is None else (x, y), node=node)


def _run(x: Any, y: Any, kind: str, metric: Any, params: Any, method: str, k: int = 0) -> Any:
    if torch.compiler.is_compiling() or is_capturing(x):
        is_plain = all(each is None or isinstance(each, (int, float)) for each in params.values())
        if is_plain and isinstance(metric, str):
            from skdist._ops.pytorch.graph import in_graph

            return in_graph(x, y, kind, metric, method, k, tuple(params), tuple(params.values()))
    return untraced(_eager, x, y, kind, metric, params, method, k)


def _with_power(p: Any, metric: Any, params: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A metric gets the default ``p`` only if it needs one. Most refuse any other."""
    if metric is None:
        return "minkowski", {"p": float(p), **params}
    needs_p = isinstance(metric, Metric) and "p" in metric._parameters
    return metric, {"p": p, **params} if needs_p or p != 2 else params


def _in_result_dtype(distances: Any, x: Any, y: Any) -> Any:
    """Under autocast a distance stays in float32, as that of ``torch.cdist`` does."""
    dtype = x.dtype if y is None else torch.promote_types(x.dtype, y.dtype)
    if distances.dtype == dtype or (not x.is_meta and torch.is_autocast_enabled(x.device.type)):
        return distances
    return distances.to(dtype)


def _check(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}.")
    if tensor.ndim < 2:
        raise ValueError(f"{name} must have at least 2 axes, got shape {tuple(tensor.shape)}.")


def _check_both(x1: Any, x2: Any) -> None:
    _check("x1", x1)
    _check("x2", x2)
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(
            "x1 and x2 must have the same number of columns, "
            f"got {x1.shape[-1]} and {x2.shape[-1]}."
        )


def cdist(
    x1: torch.Tensor,
    x2: torch.Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
    *,
    metric: Any = None,
    **params: Any,
) -> torch.Tensor:
    """Compute the distance from each row of ``x1`` to each row of ``x2``.

    Parameters
    ----------
    x1 : Tensor of shape (..., n, n_features)
        The first rows. Leading axes are a batch, and broadcast against those of ``x2``.
    x2 : Tensor of shape (..., m, n_features)
        The second rows.
    p : float, default=2.0
        From 0 to infinity.
    compute_mode : str, default="use_mm_for_euclid_dist_if_necessary"
        PyTorch's three modes are all accurate here. ``"donot_use_mm_for_euclid_dist"`` means
        ``method="direct"``, and the other two ``method="auto"``.
    metric : str or Metric, default=None
        Any metric of :func:`skdist.cdist`. None means the p-norm.
    **params
        The metric's parameters, which are constants.

    Returns
    -------
    Tensor of shape (..., n, m)
        The distances, in the dtype of the input, or at least float32 under autocast.

    Examples
    --------
    >>> import torch, skdist.torch
    >>> x = torch.tensor([[30000.0, 0.0]], requires_grad=True)
    >>> skdist.torch.cdist(x, torch.tensor([[30002.0, 0.0]])).sum().backward()
    >>> x.grad
    tensor([[-1.,  0.]])
    """
    _check_both(x1, x2)
    check_choice("compute_mode", compute_mode, _METHODS)
    distances = _run(x1, x2, "cdist", *_with_power(p, metric, params), _METHODS[compute_mode])
    return _in_result_dtype(distances, x1, x2)


def pdist(
    input: torch.Tensor, p: float = 2.0, *, metric: Any = None, **params: Any
) -> torch.Tensor:
    """Compute the distance between each two rows of ``input``, in condensed form.

    Parameters
    ----------
    input : Tensor of shape (..., n, n_features)
        The rows. Leading axes are a batch, which PyTorch's own function does not take.
    p : float, default=2.0
        From 0 to infinity.
    metric : str or Metric, default=None
        Any metric of :func:`skdist.pdist`. None means the p-norm.
    **params
        The metric's parameters, which are constants.

    Returns
    -------
    Tensor of shape (..., n * (n - 1) // 2)
        The distances, in the dtype of the input, or at least float32 under autocast.

    Examples
    --------
    >>> import torch, skdist.torch
    >>> skdist.torch.pdist(torch.tensor([[0.0, 0.0], [3.0, 4.0], [3.0, 0.0]]))
    tensor([5., 3., 4.])
    """
    _check("input", input)
    distances = _run(input, None, "pdist", *_with_power(p, metric, params), "auto")
    return _in_result_dtype(distances, input, None)


def kneighbors(
    x1: torch.Tensor,
    x2: torch.Tensor | None = None,
    n_neighbors: int = 5,
    *,
    metric: Any = "euclidean",
    **params: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Find the nearest rows of ``x2`` to each row of ``x1``, with differentiable distances.

    The result is that of :func:`skdist.kneighbors`, and NaN or infinity in the input is an error
    here too. Neither pass holds the matrix, and the backward one reads only the pairs found.

    Parameters
    ----------
    x1 : Tensor of shape (..., n, n_features)
        The queries. Leading axes are a batch, and broadcast against those of ``x2``.
    x2 : Tensor of shape (..., m, n_features), default=None
        The references. With None they are the rows of ``x1``, and each leaves itself out.
    n_neighbors : int, default=5
        How many to find for each query.
    metric : str or Metric, default="euclidean"
        Any metric of :func:`skdist.kneighbors`.
    **params
        The metric's parameters, which are constants.

    Returns
    -------
    distances : Tensor of shape (..., n, n_neighbors)
        In rising order, and in the dtype of the input, or at least float32 under autocast.
    indices : int64 Tensor of shape (..., n, n_neighbors)
        The rows of ``x2`` that they lead to.

    Examples
    --------
    >>> import torch, skdist.torch
    >>> references = torch.tensor([[0.0, 9.0], [3.0, 4.0]], requires_grad=True)
    >>> distances, indices = skdist.torch.kneighbors(torch.zeros(1, 2), references, 1)
    >>> distances.sum().backward()
    >>> references.grad
    tensor([[0.0000, 0.0000],
            [0.6000, 0.8000]])
    """
    _check_both(x1, x1 if x2 is None else x2)
    k = check_count("n_neighbors", n_neighbors)
    distances, indices = _run(x1, x2, "kneighbors", metric, params, "auto", k)
    return _in_result_dtype(distances, x1, x2), indices
