"""How gradients are summed back to the shape of a broadcast operand, on any device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from skdist._core.problem import Problem
from skdist._utils.chunking import Items, item_groups
from skdist._utils.reporting import progress_bar

_ADVICE = "A gradient is dense, even of sparse rows. Pass fewer rows at a time."


def shares_of(result: Any, batch: tuple[int, ...], size: int) -> Iterator[tuple[list[Items], Any]]:
    """Cover a gradient with parts, each with the groups of at most ``size`` items that make it.

    A part (items, rows, features) has one group. A part (rows, features) is the sum of its groups.
    """
    own_batch = (1,) * (len(batch) + 2 - result.ndim) + result.shape[:-2]
    result = result.reshape(*own_batch, *result.shape[-2:])
    if own_batch == batch:
        for items in item_groups(batch, size):
            yield [items], result[items]
        return
    spread = tuple(count if own == 1 else 1 for count, own in zip(batch, own_batch))
    for index in np.ndindex(own_batch):
        groups = [
            tuple(at if count > 1 else own for at, own, count in zip(items, index, spread))
            for items in item_groups(spread, size)
        ]
        yield groups, result[index]


def summed_gradients(
    problem: Problem,
    grad: Any,
    distances: Any,
    wrt: str,
    allocate: Callable[[tuple[int, ...], np.dtype, str], Any],
    fill: Callable[[Problem, Any, Any, dict[str, Any]], object],
) -> list[Any]:
    """The gradient with respect to each of ``wrt``, in the shape of that operand.

    ``fill(problem, grad, distances, results)`` gets only work whose items share one metric.
    """
    operands = {side: getattr(problem, side) for side in wrt}
    results = {side: allocate(operands[side].shape, problem.dtype, _ADVICE) for side in wrt}
    if grad.size and problem.x.n_features and not problem.fits_by_item:
        fill(problem, grad, distances, results)
        return list(results.values())
    for result in results.values():
        result.fill(0)
    if grad.size and problem.x.n_features:
        with progress_bar(problem.options.progress, math.prod(problem.batch), "item") as report:
            for index, item in problem.items():
                given = None if distances is None else distances[index]
                parts = summed_gradients(item, grad[index], given, wrt, allocate, fill)
                for side, part in zip(wrt, parts):
                    results[side][operands[side].own_index(index)] += part
                if report is not None:
                    report(1)
    return list(results.values())
