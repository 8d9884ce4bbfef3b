"""Drive the backward loop: each task owns some rows of a gradient, and sums over all others."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from skdist._backends.common.backward import shares_of, summed_gradients
from skdist._backends.cpu.backward_route import BackwardRoute, unfolded
from skdist._backends.cpu.blocks import Block, Limits
from skdist._backends.cpu.memo import cached
from skdist._core.problem import Problem
from skdist._inputs.operand import Operand, as_contiguous
from skdist._metrics.spec import BoundMetric
from skdist._utils.chunking import Items, gen_slices, length
from skdist._utils.memory import allocate
from skdist._utils.options import FLOAT32, FLOAT64
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import run_tasks
from skdist_kernels.cpu.backward_loop import GROUP, RUN, STRIP

_MIN_TASK_NS = 300_000


class _Task(NamedTuple):
    """Rows of one side. Several ``groups`` of items share them if that operand broadcasts."""

    side: str
    groups: list[Items]
    rows: slice
    target: np.ndarray


def _round_up(count: float, multiple: int) -> int:
    return max(math.ceil(count / multiple), 1) * multiple


class _BackwardPass:
    """A problem whose items share one metric, and the arrays with a number for each pair."""

    def __init__(
        self, problem: Problem, grad: Any, distances: Any, wrt: str, condensed: bool
    ) -> None:
        self.problem, self.dtype = problem, problem.dtype
        self.grad, self.distances = grad, distances
        self.condensed, self.operands = condensed, {"x": problem.x, "y": problem.y}
        assert isinstance(problem.metric, BoundMetric)
        wanted = "xy" if condensed else wrt, problem.options.method, distances is not None
        self.route = cached(
            BackwardRoute, problem.metric, self.dtype, problem.x.n_features, *wanted
        )

    def run(self, results: dict[str, np.ndarray]) -> None:
        problem, n_items = self.problem, math.prod(self.problem.batch)
        n_pairs = len(results) * n_items * problem.n_rows * problem.n_columns
        n_rows = n_items * (problem.n_rows + problem.n_columns)
        self.limits = Limits.of(self.route, problem.options, n_pairs, n_rows)
        tasks = itertools.chain(*(self._tasks(*each) for each in results.items()))
        with progress_bar(problem.options.progress, n_pairs) as report:
            run_tasks(self._work, tasks, self.limits.n_threads, report)

    def _tasks(self, side: str, result: np.ndarray) -> Iterator[_Task]:
        batch, limits = self.problem.batch, self.limits
        n, m = self.operands[side].n_rows, self._other(side).n_rows
        n_items = max(min(limits.pairs // (n * m), limits.side // max(n, m, GROUP)), 1)
        # A low task would spend its time preparing the other rows, and a brief one in Python.
        row_ns, pair_ns = self.route.row_ns, self.route.pair_ns
        height = max(STRIP, 20 * row_ns / pair_ns, _MIN_TASK_NS / (m * pair_ns + row_ns))
        height = min(height, limits.side, max(limits.pairs // min(m, RUN), STRIP))
        n_strips = math.ceil(n / height)
        if math.prod(result.shape[:-2]) < limits.n_threads:
            n_strips = _round_up(n_strips, limits.n_threads)
        strips = list(gen_slices(0, n, _round_up(n / n_strips, GROUP)))
        for groups, part in shares_of(result, batch, n_items):
            for rows in strips:
                yield _Task(side, groups, rows, part[..., rows, :])

    def _other(self, side: str) -> Operand:
        return self.operands["y" if side == "x" else "x"]

    def _work(self, task: _Task) -> Iterator[int]:
        is_shared = task.target.ndim == 2
        summed = np.zeros(task.target.shape) if is_shared else task.target
        for items in task.groups:
            raw = self.operands[task.side].read(items, task.rows)
            own, n_items = self.route.prepare(raw), len(self.grad[items])
            accumulators = self.route.loops[task.side].new_accumulators(n_items, *own.shape[1:])
            for side, others in self._others(task):
                self._add(side, items, task.rows, own, others, accumulators)
                yield n_items * length(task.rows) * length(others)
            with np.errstate(all="ignore"):
                gradient = self.route.prepare.vjp(raw, accumulators)
                if not is_shared:
                    task.target[...] = gradient
                    return
                for one in gradient:  # One at a time, so that the order ignores the grouping.
                    summed += one
                task.target[...] = summed

    def _others(self, task: _Task) -> Iterator[tuple[str, slice]]:
        """The spans of rows to sum over, in whole runs, each with the side that the task plays."""
        most = min(self.limits.side, self.limits.pairs / length(task.rows))
        step, m = max(int(most) // RUN, 1) * RUN, self._other(task.side).n_rows
        parts = [(task.side, 0, m)]
        if self.condensed:
            before = min(_round_up(task.rows.stop, RUN), m)
            parts = [("y", 0, before), ("x", task.rows.start // RUN * RUN, m)]
        for side, start, stop in parts:
            for chunk in gen_slices(start, stop, step):
                yield side, chunk

    def _add(
        self,
        side: str,
        items: Items,
        rows: slice,
        own: np.ndarray,
        others: slice,
        accumulators: Any,
    ) -> None:
        other = self.route.prepare(self._other(side).read(items, others))
        x, y = (own, other) if side == "x" else (other, own)
        block = Block(items, rows, others) if side == "x" else Block(items, others, rows)
        distances = self._read(self.distances, block) if self.route.reads_distances(side) else None
        self.route.add(side, x, y, accumulators, self._read(self.grad, block), distances)

    def _read(self, values: np.ndarray, block: Block) -> np.ndarray:
        items, rows, columns = block
        if not self.condensed:
            return as_contiguous(values[(*items, rows, columns)], self.dtype)
        return unfolded(values[items], self.problem.n_rows, rows, columns, self.dtype)


def _unfoldable(values: Any, dtype: np.dtype) -> Any:
    if values is None or (values.dtype in (FLOAT32, FLOAT64) and values.flags.aligned):
        return values
    # What was broadcast is converted only once.
    distinct = values[tuple(slice(None if stride else 1) for stride in values.strides)]
    return np.broadcast_to(as_contiguous(distinct, dtype), values.shape)


def gradients(
    problem: Problem, grad: Any, distances: Any, wrt: str, condensed: bool
) -> list[np.ndarray]:
    """The gradient with respect to each of ``wrt``, summed back to the shape of that operand."""
    if condensed:
        grad, distances = (_unfoldable(values, problem.dtype) for values in (grad, distances))

    def fill(problem: Problem, grad: Any, distances: Any, results: dict[str, Any]) -> None:
        _BackwardPass(problem, grad, distances, wrt, condensed).run(results)

    return summed_gradients(problem, grad, distances, wrt, allocate, fill)
