"""Drop-in replacements for ``torch.cdist`` and ``torch.pdist``.

They are registered as operators, so ``torch.compile`` keeps them inside its graph.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from skdist import _matrices
from skdist._core.problem import CDIST, PDIST
from skdist._core.requests import Condensed, Matrix
from skdist._ops.entry import make_call
from skdist._ops.operation import Operation
from skdist._ops.tensors import on_arrays

try:
    import torch
except ImportError as error:
    raise ImportError("skdist.torch needs PyTorch. Install it, or skdist's torch extra.") from error

from skdist._ops.torch_autograd import Distances, OnTensors

__all__ = ["cdist", "pdist"]

_METHODS = {
    "use_mm_for_euclid_dist_if_necessary": "auto",
    "use_mm_for_euclid_dist": "auto",
    "donot_use_mm_for_euclid_dist": "direct",
}


def _forward(rows: list[Any], p: float, method: str) -> Any:
    function: Any = _matrices.cdist if len(rows) == 2 else _matrices.pdist
    named = dict(zip(("x1", "x2"), rows))
    return on_arrays(partial(function, metric="minkowski", p=p, method=method), **named)


def _forward_shape(rows: list[Any], p: float, method: str) -> Any:
    x, y = rows[0], rows[-1]
    n, m = x.shape[-2], y.shape[-2]
    pairs = (n, m) if len(rows) == 2 else (n * (n - 1) // 2,)
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return x.new_empty((*batch, *pairs), dtype=_working_dtype(rows))


def _backward(
    wrt: str, grad: Any, distances: Any, rows: list[Any], p: float, method: str
) -> list[Any]:
    style, request = (CDIST, Matrix()) if len(rows) == 2 else (PDIST, Condensed())
    call = make_call("minkowski", {"p": p}, (None, method, "auto", None, None, False), style)
    return list(OnTensors(Operation(call, request)).backward(wrt, grad, distances, *rows))


def _backward_shapes(
    wrt: str, grad: Any, distances: Any, rows: list[Any], p: float, method: str
) -> list[Any]:
    return [distances.new_empty(rows["xy".index(side)].shape) for side in wrt]


def _working_dtype(rows: list[Any]) -> Any:
    return torch.float64 if any(each.dtype == torch.float64 for each in rows) else torch.float32


_ARGUMENTS = "Tensor[] rows, float p, str method"
for _name, _schema, _kernel, _shapes in (
    ("minkowski", f"({_ARGUMENTS}) -> Tensor", _forward, _forward_shape),
    (
        "minkowski_backward",
        f"(str sides, Tensor grad, Tensor distances, {_ARGUMENTS}) -> Tensor[]",
        _backward,
        _backward_shapes,
    ),
):
    torch.library.define(f"skdist::{_name}", _schema)
    torch.library.impl(f"skdist::{_name}", "default", _kernel)
    torch.library.register_fake(f"skdist::{_name}", _shapes)


@dataclass(frozen=True)
class _Minkowski:
    p: float
    method: str

    def forward(self, *inputs: Any) -> Any:
        return torch.ops.skdist.minkowski(list(inputs), self.p, self.method)

    def backward(self, wrt: str, grad: Any, distances: Any, *inputs: Any) -> tuple[Any, ...]:
        arguments = wrt, grad, distances, list(inputs), self.p, self.method
        return tuple(torch.ops.skdist.minkowski_backward(*arguments))


def _check(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}.")
    if tensor.ndim < 2:
        raise ValueError(f"{name} must have at least 2 axes, got shape {tuple(tensor.shape)}.")


def cdist(
    x1: torch.Tensor,
    x2: torch.Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> torch.Tensor:
    """Compute the p-norm distance from each row of ``x1`` to each row of ``x2``.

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

    Returns
    -------
    Tensor of shape (..., n, m)
        The distances, in the dtype of the input. They can be differentiated once.

    Examples
    --------
    >>> import torch, skdist.torch
    >>> x = torch.tensor([[30000.0, 0.0]], requires_grad=True)
    >>> skdist.torch.cdist(x, torch.tensor([[30002.0, 0.0]])).sum().backward()
    >>> x.grad
    tensor([[-1.,  0.]])
    """
    _check("x1", x1)
    _check("x2", x2)
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(
            "x1 and x2 must have the same number of columns, "
            f"got {x1.shape[-1]} and {x2.shape[-1]}."
        )
    if compute_mode not in _METHODS:
        raise ValueError(
            f"compute_mode must be one of {', '.join(_METHODS)}, got {compute_mode!r}."
        )
    # The compiler refuses a node that is given one tensor twice.
    partner = x2.view_as(x2) if x2 is x1 else x2
    distances = Distances.apply(_Minkowski(float(p), _METHODS[compute_mode]), x1, partner)
    return distances.to(torch.promote_types(x1.dtype, x2.dtype))


def pdist(input: torch.Tensor, p: float = 2.0) -> torch.Tensor:
    """Compute the p-norm distance between each two rows of ``input``, in condensed form.

    Parameters
    ----------
    input : Tensor of shape (..., n, n_features)
        The rows. Leading axes are a batch, which PyTorch's own function does not take.
    p : float, default=2.0
        From 0 to infinity.

    Returns
    -------
    Tensor of shape (..., n * (n - 1) // 2)
        The distances, in the dtype of the input. They can be differentiated once.

    Examples
    --------
    >>> import torch, skdist.torch
    >>> skdist.torch.pdist(torch.tensor([[0.0, 0.0], [3.0, 4.0], [3.0, 0.0]]))
    tensor([5., 3., 4.])
    """
    _check("input", input)
    return Distances.apply(_Minkowski(float(p), "auto"), input, None).to(input.dtype)
