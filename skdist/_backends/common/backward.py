"""The backward driver, for both devices.

Each task owns some rows of a gradient, and sums over all the rows of the other side. So no two
tasks write to the same place, and the order of each sum does not depend on the threads.

A *side* is "x" or "y", the operand that a gradient belongs to. A *role* is the place that the
task's rows take in a pair. The two differ only in a condensed matrix, where a row is the "y" of
its pairs with earlier rows, and the "x" of those with later rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from skdist._backends.common.preparation import Preparation
from skdist._core.folds import RowFold
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Reduction, Request
from skdist._inputs.types import Array
from skdist._utils.chunking import Block, Items, gen_slices, item_groups, round_up
from skdist._utils.options import FLOAT64
from skdist._utils.threads import Progress

Rows = Any
"""An ``Array`` of shape (items, rows, features), or in a pass with tangents a ``Dual`` of two."""
NewAccumulators = Callable[[tuple[int, ...]], Rows]
"""Gives the zeros, of some shape, to which a task adds its pairs."""

_OTHER_SIDE = {"x": "y", "y": "x"}


class Task(NamedTuple):
    """Some rows of one side's gradient."""

    side: str
    groups: list[Items]
    """The batch items to sum over. There can be several groups only if the operand broadcasts."""
    rows: slice
    target: Array
    """Has the shape (items, rows, features), or (rows, features) for the sum over all items."""


def _parts_of(
    gradient: Array, batch: tuple[int, ...], max_items: int
) -> Iterator[tuple[list[Items], Array]]:
    """Cover a gradient with parts, and yield the groups of batch items that make each part."""
    n_missing_axes = len(batch) - (gradient.ndim - 2)
    own_batch = (1,) * n_missing_axes + gradient.shape[:-2]
    gradient = gradient.reshape(own_batch + gradient.shape[-2:])
    if own_batch == batch:
        for items in item_groups(batch, max_items):
            yield [items], gradient[items]
        return

    # Each item of a broadcast operand sums over the axes along which it was repeated.
    repeats = tuple(count if own_count == 1 else 1 for count, own_count in zip(batch, own_batch))
    for own_index in np.ndindex(own_batch):
        groups = []
        for repeated in item_groups(repeats, max_items):
            axes = zip(repeats, repeated, own_index)
            groups.append(tuple(along if count > 1 else own for count, along, own in axes))
        yield groups, gradient[own_index]


class BackwardPass:
    """The VJP of a request, for a problem whose batch items share their parameters.

    A device's subclass implements ``run``: it sets ``prepare``, cuts the work with ``tasks``, and
    calls ``run_task`` on each. Blocks of the other side's rows start on multiples of
    ``run_length``, so their size changes no bit.

    Parameters
    ----------
    problem : Problem
    request : Request
        The kind of result that is differentiated.
    grad : array or None
        The gradient with respect to that result, which is read a block at a time. Only the pass
        that gives the tangent of the distances has none.
    result : array or None
        The result itself. If it holds the distances, they need not be computed again.
    """

    prepare: Preparation
    run_length: int
    """The number of pairs that the device's kernel sums before it adds them to an accumulator."""

    def __init__(
        self, problem: Problem, request: Request, grad: Array | None, result: Array | None
    ) -> None:
        self.problem = problem
        self.request = request
        self._grad = grad
        self.dtype = problem.dtype
        self.is_condensed = isinstance(request, Condensed)
        self.distances = None if isinstance(request, Reduction) else result
        self.operands = {"x": problem.x, "y": problem.y}

    @property
    def grad(self) -> Array:
        assert self._grad is not None
        return self._grad

    # What a device implements.

    def run(self, gradients: dict[str, Array]) -> None:
        """Fill the gradient of each side."""
        raise NotImplementedError

    def _accumulate(self, role: str, x: Rows, y: Rows, block: Block, accumulators: Rows) -> int:
        """Add the pairs of two prepared blocks to the rows in ``role``, and return their count."""
        raise NotImplementedError

    def _fold_gradient(self, request: RowFold, block: Block, x: Array, y: Array) -> Array:
        """Return the gradient of a fold with respect to each distance of a block."""
        raise NotImplementedError

    def _load(self, values: Array) -> Array:
        """Bring an array with a number for each pair to the device, in the working dtype."""
        raise NotImplementedError

    def _unfold(self, condensed: Array, block: Block) -> Array:
        """Load a block from the condensed form, with zeros on and below the diagonal."""
        raise NotImplementedError

    def _deliver(self, gradient: Array, target: Array) -> None:
        """Write a finished part of a gradient to its place, which may be on another device."""
        raise NotImplementedError

    def _add_items(self, gradient: Array, total: Array) -> None:
        """Add each item to a float64 total in turn, so that the order ignores their grouping."""
        for item in range(len(gradient)):
            total += self.prepare.convert(gradient[item : item + 1], FLOAT64)

    # What a pass with tangents overrides.

    def _stages(self, side: str, items: Items, rows: slice) -> list[Rows]:
        """Load some rows of one side, and return them before and after each preparation step."""
        return self.prepare.stages(self.prepare.load(self.operands[side], items, rows))

    def _vjp(self, stages: list[Rows], accumulators: Rows) -> Array:
        """Turn the gradient with respect to prepared rows into that for the rows as loaded."""
        return self.prepare.vjp(stages, accumulators)

    # The driver.

    def read_grad(self, block: Block, x: Rows, y: Rows) -> Array:
        """Return the gradient with respect to each distance between two prepared blocks."""
        if isinstance(self.request, RowFold):
            return self._fold_gradient(self.request, block, x, y)
        return self._read_pairs(self.grad, block)

    def read_distances(self, block: Block) -> Array:
        """Return a block of the distances that the forward pass gave."""
        assert self.distances is not None
        return self._read_pairs(self.distances, block)

    def _read_pairs(self, values: Array, block: Block) -> Array:
        if self.is_condensed:
            return self._unfold(values[block.items], block)
        return self._load(values[(*block.items, block.rows, block.columns)])

    def tasks(self, side: str, gradient: Array, n_items: int, height: int) -> Iterator[Task]:
        """Cut a gradient into tasks of ``height`` rows, which take ``n_items`` items at a time."""
        for groups, part in _parts_of(gradient, self.problem.batch, n_items):
            for rows in gen_slices(0, part.shape[-2], height):
                yield Task(side=side, groups=groups, rows=rows, target=part[..., rows, :])

    def run_task(
        self, task: Task, width: int, new_accumulators: NewAccumulators, progress: Progress
    ) -> None:
        """Do a task against ``width`` other rows at a time, and report each block's pairs."""
        is_summed_over_items = task.target.ndim == 2
        if not is_summed_over_items:
            [items] = task.groups
            with np.errstate(all="ignore"):
                gradient = self._gradient_of(task, items, width, new_accumulators, progress)
                self._deliver(gradient, task.target)
            return

        total = self.prepare.xp.zeros((1, *task.target.shape), FLOAT64)
        with np.errstate(all="ignore"):
            for items in task.groups:
                gradient = self._gradient_of(task, items, width, new_accumulators, progress)
                self._add_items(gradient, total)
            self._deliver(total, task.target[None])

    def _gradient_of(
        self,
        task: Task,
        items: Items,
        width: int,
        new_accumulators: NewAccumulators,
        progress: Progress,
    ) -> Array:
        """Return the gradient of a task's rows for each item of one group."""
        stages = self._stages(task.side, items, task.rows)
        own = stages[-1]
        n_items = len(self.grad[items])
        accumulators = new_accumulators((n_items, *own.shape[1:]))
        for role, other_rows in self._other_rows(task, width):
            other = self._stages(_OTHER_SIDE[role], items, other_rows)[-1]
            if role == "x":
                block = Block(items, task.rows, other_rows)
                n_pairs = self._accumulate(role, own, other, block, accumulators)
            else:
                block = Block(items, other_rows, task.rows)
                n_pairs = self._accumulate(role, other, own, block, accumulators)
            progress.step(n_pairs)
        return self._vjp(stages, accumulators)

    def _other_rows(self, task: Task, width: int) -> Iterator[tuple[str, slice]]:
        """Yield the role of the task's rows against each block of the rows to sum over."""
        n_others = self.operands[_OTHER_SIDE[task.side]].n_rows
        run_length = self.run_length
        step = max(width // run_length, 1) * run_length
        if not self.is_condensed:
            for rows in gen_slices(0, n_others, step):
                yield task.side, rows
            return

        # Both ranges reach across the diagonal to a whole run, where the gradient reads as 0.
        end_of_earlier = min(round_up(task.rows.stop, run_length), n_others)
        for rows in gen_slices(0, end_of_earlier, step):
            yield "y", rows
        start_of_later = task.rows.start // run_length * run_length
        for rows in gen_slices(start_of_later, n_others, step):
            yield "x", rows
