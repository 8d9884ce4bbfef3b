"""The backward pass on the CPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from skdist._backends.common.backward import BackwardPass, Task
from skdist._backends.common.pair_pass import PairPass
from skdist._backends.cpu.blocks import Costs, Limits
from skdist._backends.cpu.reductions import padded_block
from skdist._backends.cpu.routes.direct import DirectRoute
from skdist._backends.cpu.scratch import borrowed_zeros
from skdist._core.binding import Binding
from skdist._core.folds import RowFold
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Request
from skdist._inputs.operand import as_contiguous
from skdist._utils.chunking import Block, length, round_up
from skdist._utils.options import FLOAT32, FLOAT64
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import run_yielding_tasks
from skdist_kernels.backward import DISTANCE, backward, pair_gradient
from skdist_kernels.cpu.block_loops import unfold_loop
from skdist_kernels.cpu.gradients.backward_loop import GROUP, RUN, STRIP, backward_loop
from skdist_kernels.cpu.sinks.base import StoreArguments
from skdist_kernels.cpu.sinks.fold import pair_gradient_loop
from skdist_kernels.cpu.sinks.span import MAX_LANES

_MIN_EXPANDED_FEATURES = 16
_MIN_TASK_NS = 400_000
_PAIR_NS, _TANGENT_COST = 10, 20
"""A pair taken alone has a fixed cost, and one with tangents costs so many forward passes."""


class BackwardRoute(Costs):
    """The loops for the sides in ``wrt``, and the forward passes that they need."""

    def __init__(self, binding: Binding, wrt: str, has_distances: bool) -> None:
        self.prepare, dtype = binding.derive(DirectRoute).prepare, binding.dtype
        metric, width = self.prepare.metric, self.prepare.width
        may_expand = binding.options.method == "auto" and width >= _MIN_EXPANDED_FEATURES
        self.loops, self._param_buffers = {}, {}
        for side in wrt:
            derived = backward(metric.formula, side, dtype)
            is_expanded = may_expand and derived.squared_gap is not None
            self.loops[side] = backward_loop(derived, dtype, is_expanded)
            self._param_buffers[side] = derived.parameters.to_buffer(metric.values, dtype)
        self._forward = {
            leaf: DirectRoute(binding, formula)
            for loop in self.loops.values()
            for leaf, formula in loop.backward.inputs.items()
            if not (leaf == DISTANCE and has_distances)
        }
        work = max(loop.term_cost for loop in self.loops.values())
        self.pair_ns = 1 + 0.004 * max(width * dtype.itemsize, 32) * work
        self.pair_ns += sum(route.pair_ns for route in self._forward.values())
        self.row_ns = self.prepare.row_ns + 10 + width / 4
        self.pair_bytes = (2 + len(self._forward)) * dtype.itemsize
        self.row_bytes = self.prepare.row_bytes + 32 * (max(width, binding.n_features) + 16)

    def accumulate(
        self, side: str, x: Any, y: Any, accumulators: Any, grad: Any, distances: Callable[[], Any]
    ) -> None:
        """Add the pairs of two prepared blocks to the ``accumulators`` of one of them."""
        loop, forward = self.loops[side], self._forward
        inputs = [
            forward[leaf].values(x, y) if leaf in forward else distances()
            for leaf in loop.backward.inputs
        ]
        loop(x, y, self._param_buffers[side], accumulators, [grad, *inputs])


def paired_gradient_loop(binding: Binding, side: str) -> Callable[..., Any]:
    """The loop that ``PairPass`` runs for paired rows whose distances are known."""
    prepare = binding.derive(DirectRoute).prepare
    formula = pair_gradient(prepare.metric.formula, side, binding.dtype, True)
    return prepare.bind(prepare.derivative_loops.paired_rows_loop, formula)


def unfold(condensed: np.ndarray, n: int, rows: slice, columns: slice, dtype: np.dtype) -> Any:
    """A block of each item's square of side ``n``, with zeros on and below the diagonal."""
    new = np.empty if rows.stop <= columns.start else np.zeros
    out = new((len(condensed), length(rows), length(columns)), dtype)
    unfold_loop(condensed.dtype, dtype)((condensed, n, rows.start, columns.start, out))
    return out


def _unfoldable(values: Any, dtype: np.dtype) -> Any:
    if values is None or (values.dtype in (FLOAT32, FLOAT64) and values.flags.aligned):
        return values
    # What was broadcast is converted only once.
    distinct = values[tuple(slice(None if stride else 1) for stride in values.strides)]
    return np.broadcast_to(as_contiguous(distinct, dtype), values.shape)


class CpuBackwardPass(BackwardPass):
    run_length = RUN

    def __init__(self, problem: Problem, request: Request, grad: Any, result: Any) -> None:
        if isinstance(request, Condensed):
            grad, result = (_unfoldable(each, problem.dtype) for each in (grad, result))
        super().__init__(problem, request, grad, result)

    def run(self, gradients: dict[str, np.ndarray]) -> None:
        problem, n_items, wrt = self.problem, math.prod(self.problem.batch), "".join(gradients)
        wrt = "xy" if self.is_condensed else wrt
        self._route = problem.binding.derive(BackwardRoute, wrt, self.distances is not None)
        self.prepare = self._route.prepare.centred_on(problem.references or problem.y)
        n_pairs = len(gradients) * n_items * problem.n_rows * problem.n_columns
        n_rows = n_items * (problem.n_rows + problem.n_columns)
        limits = Limits.of(self._route, problem.options, n_pairs, n_rows)
        tasks = itertools.chain(*(self._cut(limits, *each) for each in gradients.items()))

        def work(task: Task) -> Iterator[int]:
            width = min(limits.side, limits.pairs // length(task.rows))
            new_accumulators = self._route.loops[task.side].new_accumulators
            with borrowed_zeros() as zeros:
                yield from self.work(task, width, partial(new_accumulators, zeros=zeros))

        with progress_bar(problem.options.progress, n_pairs) as report:
            run_yielding_tasks(work, tasks, limits.n_threads, report)

    def _cut(self, limits: Limits, side: str, gradient: np.ndarray) -> Iterator[Task]:
        n, m = (self.problem.n_rows, self.problem.n_columns)[:: 1 if side == "x" else -1]
        n_items = max(min(limits.pairs // (n * m), limits.side // max(n, m, GROUP)), 1)
        # A task gets enough rows to amortise preparing the other rows, and Python's overhead.
        row_ns, pair_ns = self._route.row_ns, self._route.pair_ns
        height = max(STRIP, 20 * row_ns / pair_ns, _MIN_TASK_NS / (m * pair_ns + row_ns))
        height = min(height, limits.side, max(limits.pairs // min(m, RUN), STRIP))
        n_strips = math.ceil(n / height)
        if math.prod(gradient.shape[:-2]) < limits.n_threads:
            n_strips = round_up(n_strips, limits.n_threads)
        return self.tasks(side, gradient, n_items, round_up(n / n_strips, GROUP))

    def _accumulate(self, role: str, x: Any, y: Any, block: Block, accumulators: Any) -> int:
        grad, distances = self.read_grad(block, x, y), partial(self.read_distances, block)
        self._route.accumulate(role, x, y, accumulators, grad, distances)
        return grad.size

    def _forward(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.problem.binding.derive(DirectRoute).values(x, y)

    def _fold_gradient(self, request: RowFold, block: Block, x: Any, y: Any) -> np.ndarray:
        values = padded_block((max(len(x), len(y)), x.shape[1], y.shape[1]), self.dtype)
        self.problem.binding.derive(DirectRoute).store(x, y, StoreArguments(0, 0, values))
        grad = np.ascontiguousarray(self.grad[(*block.items, block.rows)], self.dtype)
        arrays = request.arrays(self.problem, block, MAX_LANES)
        marked = request.marked_columns(self.problem, block)
        pair_gradient_loop(request.fold, self.dtype)((values, grad, *arrays, *marked))
        return values

    def _load(self, values: np.ndarray) -> np.ndarray:
        return as_contiguous(values, self.dtype)

    def _unfold(self, condensed: np.ndarray, block: Block) -> np.ndarray:
        return unfold(condensed, self.problem.n_rows, block.rows, block.columns, self.dtype)

    def _deliver(self, gradient: np.ndarray, target: np.ndarray) -> None:
        target[...] = gradient


class CpuPairPass(PairPass, CpuBackwardPass):
    def run(self, gradients: dict[str, np.ndarray]) -> None:
        problem, costs = self.problem, Costs()
        forward = problem.binding.derive(DirectRoute)
        self.start(forward.prepare.centred_on(problem.references or problem.y))
        costs.pair_ns = _PAIR_NS + forward.pair_ns * (4 if self.tangents is None else _TANGENT_COST)
        costs.row_ns, costs.pair_bytes = 4 * forward.row_ns, 2 * self.dtype.itemsize
        costs.row_bytes = 4 * forward.prepare.row_bytes + 64 * (forward.prepare.width + 1)
        n_pairs = len(gradients) * self.n_pairs
        n_rows = math.prod(problem.batch) * (problem.n_rows + problem.n_columns)
        limits = Limits.of(costs, problem.options, n_pairs, n_rows)
        with progress_bar(problem.options.progress, n_pairs) as report:
            jobs = self.jobs(gradients, limits.side, limits.pairs)
            run_yielding_tasks(iter, jobs, limits.n_threads, report)
