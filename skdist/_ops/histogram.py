"""``pairwise_histogram`` on plain arrays, and the check of its weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from skdist._backends.dispatch import select_engine
from skdist._core.histogram import Histogram
from skdist._core.problem import Call, Problem
from skdist._core.requests import Result
from skdist._core.validation import make_problem
from skdist._inputs.convert import as_numbers
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.operand import Operand
from skdist._inputs.types import Array, ArrayInput
from skdist._inputs.vectors import check_values, start_value_check
from skdist._ops.operation import solve
from skdist._ops.pytorch.tensors import is_tensor


def _as_pair(weights: ArrayInput) -> Sequence[ArrayInput | None]:
    """Return the weights of X and of Y, or raise if they are not a pair of arrays."""
    parts = weights if isinstance(weights, tuple | list) else ()
    if len(parts) == 2 and not any(map(np.isscalar, parts)):
        return parts
    raise TypeError(
        "With Y, weights must be a pair (weights of X, weights of Y), of which one may be None. "
        f"Got {weights!r:.60}."
    )


def weights_by_name(weights: ArrayInput | None, has_y: bool) -> dict[str, ArrayInput | None]:
    """Return the weights of each input, under the names that errors give them."""
    if weights is None:
        return {}
    by_name: dict[str, ArrayInput | None] = {"weights": weights}
    if has_y:
        by_name = dict(zip(("weights[0]", "weights[1]"), _as_pair(weights)))
    for name, value in by_name.items():
        if is_tensor(value) and value.requires_grad:
            raise ValueError(
                f"{name} requires a gradient, but a histogram has none. Pass {name}.detach(), or "
                "sum a smooth transform with pairwise_reduce."
            )
    return by_name


def _checked_weights(
    value: ArrayInput | None, name: str, operand: Operand, problem: Problem
) -> Array:
    """Return one finite number for each row of an operand. None stands for ones."""
    n_rows = operand.n_rows
    if value is None:
        return np.ones(n_rows)
    refuse_dask("pairwise_histogram", "", **{name: value})
    weights = as_numbers(value, name)

    own_batch = weights.shape[:-1]
    sizes = zip(reversed(own_batch), reversed(problem.batch))
    fits_batch = len(own_batch) <= len(problem.batch) and all(
        own in (1, size) for own, size in sizes
    )
    if weights.shape[-1:] != (n_rows,) or not fits_batch:
        shapes = f"({n_rows},)"
        if problem.batch:
            own_shape = (*problem.batch, n_rows)
            shapes += f", which all batch items share, or {own_shape}, which gives each its own"
        raise ValueError(
            f"{name} must have one number for each row of {operand.name}. Its shape must be "
            f"{shapes}. Got shape {weights.shape}."
        )
    scanned = start_value_check(weights, name)
    if scanned is not None:
        check_values(scanned, allows_infinity=False)
    # A lazy result must not see later changes to the weights.
    return weights.copy() if problem.is_dask and isinstance(weights, np.ndarray) else weights


def histogram(
    call: Call, edges: np.ndarray, names: list[str], *inputs: ArrayInput | None
) -> Result:
    """Return the histogram of one operand or two.

    The ``inputs`` are the operands, and then the weights that have these ``names``, if any.
    """
    n_operands = len(inputs) - len(names)
    problem = make_problem(call, *inputs[:n_operands])
    is_upper = n_operands == 1
    if not names:
        return solve(problem, Histogram(edges, is_upper))

    sides = zip(inputs[n_operands:], names, (problem.x, problem.y))
    weights = [_checked_weights(value, name, operand, problem) for value, name, operand in sides]
    request = Histogram(edges, is_upper, row_weights=weights[0], column_weights=weights[-1])
    return solve(problem, request, engine=select_engine(problem, **dict(zip(names, weights))))
