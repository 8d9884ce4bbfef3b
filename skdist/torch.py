"""Distances and neighbours for a training loop, with the signatures of PyTorch's own functions.

With a built-in metric and numbers as its parameters, ``torch.compile`` keeps them in its graph.
"""

from __future__ import annotations

from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError("skdist.torch needs PyTorch. Install it, or skdist's torch extra.") from error

from skdist._inputs.types import ArrayInput
from skdist._metrics import MetricArgument
from skdist._metrics.spec import Params
from skdist._metrics.user import Metric
from skdist._ops.pytorch import autograd as torch_autograd
from skdist._ops.pytorch.compat import untraced
from skdist._ops.pytorch.mapping import Outputs
from skdist._ops.pytorch.operators import TorchCall
from skdist._ops.pytorch.tensors import is_placeholder
from skdist._ops.search_options import Among, filter_of_call
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import check_choice, check_count

__all__ = ["cdist", "kneighbors", "pdist"]

_METHOD_OF_COMPUTE_MODE = {
    "use_mm_for_euclid_dist_if_necessary": "auto",
    "use_mm_for_euclid_dist": "auto",
    "donot_use_mm_for_euclid_dist": "direct",
}
_DEFAULT_P = 2.0


def _run(call: TorchCall, x: torch.Tensor, y: torch.Tensor | None) -> Outputs:
    """Add the call to the graph that is being recorded, or else compute it at once."""
    is_recording = torch.compiler.is_compiling() or is_placeholder(x)
    if is_recording and _fits_in_graph(call):
        from skdist._ops.pytorch.graph import in_graph

        return in_graph(
            x,
            y,
            kind=call.kind,
            metric=call.metric,
            param_names=tuple(call.params),
            param_values=tuple(call.params.values()),
            method=call.method,
            k=call.k,
            is_alone=call.is_alone,
            max_distance=call.max_distance,
        )
    return untraced(_run_eagerly, call, x, y)


def _fits_in_graph(call: TorchCall) -> bool:
    """Whether the metric is a name and its parameters are numbers, which a graph can hold."""
    values = [*call.params.values(), call.max_distance]
    has_plain_params = all(value is None or isinstance(value, (int, float)) for value in values)
    return has_plain_params and isinstance(call.metric, str)


def _run_eagerly(call: TorchCall, x: torch.Tensor, y: torch.Tensor | None) -> Outputs:
    inputs = (x,) if y is None else (x, y)
    return torch_autograd.forward(call.to_operation(), inputs, node=call.node)


def _search_in_groups(
    call: TorchCall,
    x: torch.Tensor,
    y: torch.Tensor | None,
    among: Among | None,
    groups: ArrayInput | None,
    query_groups: ArrayInput | None,
) -> Outputs:
    operation = call.to_operation(filter_of_call(x, y, among, groups, query_groups))
    return torch_autograd.forward(operation, (x,) if y is None else (x, y), node=call.node)


def _metric_with_p(
    metric: MetricArgument | None, p: float, params: Params
) -> tuple[MetricArgument, Params]:
    """Return the metric and its parameters, given the argument ``p`` of PyTorch's signatures.

    Most metrics refuse a ``p``, so the default is passed on only to one that requires it.
    """
    if metric is None:
        return "minkowski", {"p": float(p), **params}
    requires_p = isinstance(metric, Metric) and "p" in metric._parameters
    if requires_p or p != _DEFAULT_P:
        return metric, {"p": p, **params}
    return metric, params


def _in_result_dtype(
    distances: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None
) -> torch.Tensor:
    """Round the distances to the dtype of the input, as ``torch.cdist`` does outside autocast."""
    dtype = x.dtype if y is None else torch.promote_types(x.dtype, y.dtype)
    if distances.dtype == dtype:
        return distances
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return distances
    return distances.to(dtype)


def _check_operand(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}.")
    if tensor.ndim < 2:
        raise ValueError(f"{name} must have at least 2 axes, got shape {tuple(tensor.shape)}.")


def _check_operands(x1: torch.Tensor, x2: torch.Tensor) -> None:
    _check_operand("x1", x1)
    _check_operand("x2", x2)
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
    metric: MetricArgument | None = None,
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
        The order of the norm, from 0 to infinity.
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
    _check_operands(x1, x2)
    check_choice("compute_mode", compute_mode, _METHOD_OF_COMPUTE_MODE)
    metric, metric_params = _metric_with_p(metric, p, params)
    call = TorchCall("cdist", metric, metric_params, _METHOD_OF_COMPUTE_MODE[compute_mode])
    distances = _run(call, x1, x2)
    return _in_result_dtype(distances, x1, x2)


def pdist(
    input: torch.Tensor, p: float = 2.0, *, metric: MetricArgument | None = None, **params: Any
) -> torch.Tensor:
    """Compute the distance between each two rows of ``input``, in condensed form.

    Parameters
    ----------
    input : Tensor of shape (..., n, n_features)
        The rows. Leading axes are a batch, which PyTorch's own function does not take.
    p : float, default=2.0
        The order of the norm, from 0 to infinity.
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
    _check_operand("input", input)
    metric, metric_params = _metric_with_p(metric, p, params)
    distances = _run(TorchCall("pdist", metric, metric_params), input, None)
    return _in_result_dtype(distances, input, None)


@with_shared_docs
def kneighbors(
    x1: torch.Tensor,
    x2: torch.Tensor | None = None,
    n_neighbors: int = 5,
    *,
    metric: MetricArgument = "euclidean",
    among: Among | None = None,
    groups: ArrayInput | None = None,
    query_groups: ArrayInput | None = None,
    max_distance: float | None = None,
    **params: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Find the nearest rows of ``x2`` to each row of ``x1``, with differentiable distances.

    The result is that of :func:`skdist.kneighbors`, and NaN or infinity in the input is an error
    here too. Neither pass holds the matrix, and the backward one reads only the pairs found.
    Padding has no gradient. A search with groups runs outside a compiled graph.

    Parameters
    ----------
    x1 : Tensor of shape (..., n, n_features)
        The queries. Leading axes are a batch, and broadcast against those of ``x2``.
    x2 : Tensor of shape (..., m, n_features), default=None
        The references. With None they are the rows of ``x1``, and each leaves itself out.
    n_neighbors : int, default=5
        The number of neighbours to find for each query.
    metric : str or Metric, default="euclidean"
        Any metric of :func:`skdist.kneighbors`.
    {groups}
    {max_distance}
    **params
        The metric's parameters, which are constants.

    Returns
    -------
    distances : Tensor of shape (..., n, n_neighbors)
        The distances in rising order. They have the dtype of the input, or at least float32 under
        autocast.
    indices : int64 Tensor of shape (..., n, n_neighbors)
        The index of each neighbour among the references.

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
    _check_operands(x1, x1 if x2 is None else x2)
    k = check_count("n_neighbors", n_neighbors)
    call = TorchCall(
        "kneighbors", metric, params, k=k, is_alone=x2 is None, max_distance=max_distance
    )
    if among is None and groups is None and query_groups is None:
        distances, indices = _run(call, x1, x2)
    else:
        distances, indices = untraced(_search_in_groups, call, x1, x2, among, groups, query_groups)
    return _in_result_dtype(distances, x1, x2), indices
