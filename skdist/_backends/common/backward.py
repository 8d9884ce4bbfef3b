"""The backward driver. Each task owns some rows of a gradient, and sums over all the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from skdist._backends.common.preparation import Preparation
from skdist._backends.common.tangents import DualPreparation
from skdist._core.folds import RowFold
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Reduction, Request
from skdist._utils.chunking import Block, Items, gen_slices, item_groups, round_up
from skdist._utils.options import FLOAT64


class Task(NamedTuple):
    """Rows of one side. Several ``groups`` of items share them if that operand broadcasts."""

    side: str
    groups: list[Items]
    rows: slice
    target: Any


def _parts_of(result: Any, batch: tuple[int, ...], size: int) -> Iterator[tuple[list[Items], Any]]:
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


class BackwardPass:
    """For a problem whose items share their parameters. ``grad`` is read a block at a time.

    A device's subclass sets ``prepare``, cuts the work, and runs ``work`` on each task. Blocks of
    the other side's rows start on whole runs, so their size changes no bit.
    """

    prepare: Preparation | DualPreparation
    run_length: int

    def __init__(self, problem: Problem, request: Request, grad: Any, result: Any) -> None:
        self.problem, self.request, self.grad, self.dtype = problem, request, grad, problem.dtype
        self.is_condensed = isinstance(request, Condensed)
        self.distances: Any = None if isinstance(request, Reduction) else result
        self.operands = {"x": problem.x, "y": problem.y}

    def run(self, gradients: dict[str, Any]) -> None:
        """Fill the gradient of each side."""
        raise NotImplementedError

    def _accumulate(self, role: str, x: Any, y: Any, block: Block, accumulators: Any) -> int:
        """Add the pairs of two prepared blocks to the side ``role``, and return their count."""
        raise NotImplementedError

    def _read(self, side: str) -> Any:
        """What ``prepare`` takes for that side."""
        return self.operands[side]

    def _forward(self, x: Any, y: Any) -> Any:
        """The distances between two prepared blocks."""
        raise NotImplementedError

    def _fold_gradient(self, request: RowFold, block: Block, x: Any, y: Any) -> Any:
        """A fold's ``pair_gradient``, which is a kernel of each device."""
        raise NotImplementedError

    def _load(self, values: Any) -> Any:
        """Bring an array with a number for each pair to the device, in the working dtype."""
        raise NotImplementedError

    def _unfold(self, condensed: Any, block: Block) -> Any:
        """Like ``_load``, from the condensed form, with zeros on and below the diagonal."""
        raise NotImplementedError

    def _deliver(self, gradient: Any, target: Any) -> None:
        raise NotImplementedError

    def read_grad(self, block: Block, x: Any, y: Any) -> Any:
        if self.is_condensed:
            return self._unfold(self.grad[block.items], block)
        if isinstance(self.request, RowFold):
            return self._fold_gradient(self.request, block, x, y)
        values = self.request.pair_gradient(self.grad, block, partial(self._forward, x, y))
        shape = max(len(x), len(y)), x.shape[1], y.shape[1]
        return self._load(values if values.shape == shape else np.broadcast_to(values, shape))

    def read_distances(self, block: Block) -> Any:
        if self.is_condensed:
            return self._unfold(self.distances[block.items], block)
        return self._load(self.distances[(*block.items, block.rows, block.columns)])

    def tasks(self, side: str, gradient: Any, n_items: int, height: int) -> Iterator[Task]:
        for groups, part in _parts_of(gradient, self.problem.batch, n_items):
            for rows in gen_slices(0, part.shape[-2], height):
                yield Task(side, groups, rows, part[..., rows, :])

    def work(self, task: Task, width: int, new_accumulators: Callable[..., Any]) -> Iterator[int]:
        """Do a task against ``width`` other rows at a time, and yield each block's pair count.

        ``new_accumulators`` takes their shape.
        """
        prepare: Any = self.prepare
        is_shared = task.target.ndim == 2
        summed = prepare.xp.zeros((1, *task.target.shape), FLOAT64) if is_shared else None
        for items in task.groups:
            with np.errstate(all="ignore"):
                stages = prepare.stages(prepare.load(self._read(task.side), items, task.rows))
            own, n_items = stages[-1], len(self.grad[items])
            accumulators = new_accumulators((n_items, *own.shape[1:]))
            for role, others in self._others(task, width):
                with np.errstate(all="ignore"):
                    other = prepare(self._read("y" if role == "x" else "x"), items, others)
                x, y, block = own, other, Block(items, task.rows, others)
                if role == "y":
                    x, y, block = other, own, Block(items, others, task.rows)
                yield self._accumulate(role, x, y, block, accumulators)
            with np.errstate(all="ignore"):
                gradient = prepare.vjp(stages, accumulators)
                if not is_shared:
                    self._deliver(gradient, task.target)
                    return
                # One item at a time, so that the order of the sum ignores the grouping.
                for item in range(n_items):
                    summed += prepare.convert(gradient[item : item + 1], FLOAT64)
                if items is task.groups[-1]:
                    self._deliver(summed, task.target[None])

    def _others(self, task: Task, width: int) -> Iterator[tuple[str, slice]]:
        """The rows to sum over, each with the role that the task's rows play against them."""
        count, run = self.operands["y" if task.side == "x" else "x"].n_rows, self.run_length
        roles = [(task.side, 0, count)]
        if self.is_condensed:
            before = min(round_up(task.rows.stop, run), count)
            roles = [("y", 0, before), ("x", task.rows.start // run * run, count)]
        for role, start, stop in roles:
            for rows in gen_slices(start, stop, max(width // run, 1) * run):
                yield role, rows
