"""The backward pass on the CPU: its loops, the size of its tasks, and their scratch."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from skdist._backends.common.backward import BackwardPass, Task
from skdist._backends.common.pair_pass import PairPass
from skdist._backends.common.preparation import DerivativeLoop
from skdist._backends.cpu.blocks import Limits, Workload
from skdist._backends.cpu.feeder import BlockBuffer, padded_block
from skdist._backends.cpu.routes.direct import DirectRoute
from skdist._core.binding import Binding
from skdist._core.folds import RowFold
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Request
from skdist._costs import costs
from skdist._inputs.operand import as_contiguous
from skdist._utils.chunking import Block, length, round_up
from skdist._utils.options import FLOAT32, FLOAT64
from skdist._utils.reporting import progress_bar
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.backward import DISTANCE, backward, pair_gradient
from skdist_kernels.cpu.block_loops import unfold_loop
from skdist_kernels.cpu.gradients.backward_loop import (
    GROUP,
    RUN,
    STRIP,
    BackwardLoop,
    backward_loop,
)
from skdist_kernels.cpu.sinks.base import StoreArguments
from skdist_kernels.cpu.sinks.fold import pair_gradient_loop
from skdist_kernels.cpu.sinks.span import MAX_LANES
from skdist_kernels.expression import Expr

# A row's scratch is counted in float64 copies: the row, its accumulator, and those of the VJP.
_ROW_COPIES = 4
_DUAL_ROW_COPIES = 2 * _ROW_COPIES
_MAX_PADDED_FEATURES = 16
"""The tiled loop pads a row of accumulators to whole vectors, by up to this many features."""
_PAIR_ARRAYS = 2
"""A block holds its incoming gradient and its distances."""

_spare_scratch: deque[np.ndarray] = deque(maxlen=4)
"""The accumulators of the last few tasks. A deque is safe from many threads without a lock."""


@contextmanager
def _borrowed_zeros() -> Iterator[Callable[[tuple[int, ...]], np.ndarray]]:
    """Give a function like ``np.zeros``, whose result lasts until its next call or the exit.

    The memory is kept for later tasks, because fresh pages can take longer to fault in than a
    small job takes.
    """
    try:
        spare = _spare_scratch.pop()
    except IndexError:
        spare = np.empty(0)

    def zeros(shape: tuple[int, ...]) -> np.ndarray:
        nonlocal spare
        size = math.prod(shape)
        if size * spare.itemsize > costs().backward.max_kept_scratch_bytes:
            return np.zeros(shape)
        if size > spare.size:
            spare = np.empty(size)
        spare[:size].fill(0)
        return spare[:size].reshape(shape)

    yield zeros
    _spare_scratch.append(spare)


class BackwardRoute(Workload):
    """The tiled gradient loops for the sides in ``wrt``, and the forward passes that they need.

    A gradient reads some numbers for each pair, such as its distance. Each of those is computed by
    a forward pass over the block, except for distances that the caller has.
    """

    def __init__(self, binding: Binding, wrt: str, has_distances: bool) -> None:
        self.prepare = binding.derive(DirectRoute).prepare
        self.loops: dict[str, BackwardLoop] = {}
        self._param_buffers: dict[str, np.ndarray] = {}
        self._forward_routes: dict[Expr, DirectRoute] = {}

        metric = self.prepare.metric
        width = self.prepare.width
        dtype = binding.dtype
        is_wide = width >= costs().forms.min_expanded_gradient_features
        may_expand = is_wide and binding.options.method == "auto"
        for side in wrt:
            derived = backward(metric.formula, side, dtype)
            is_expanded = may_expand and derived.squared_gap is not None
            self.loops[side] = backward_loop(derived, dtype, is_expanded)
            self._param_buffers[side] = derived.parameters.to_buffer(metric.values, dtype)
            for leaf, formula in self.loops[side].backward.inputs.items():
                if not (has_distances and leaf == DISTANCE):
                    self._forward_routes[leaf] = DirectRoute(binding, formula)

        table = costs().backward
        term_cost = max(loop.term_cost for loop in self.loops.values())
        counted_bytes = max(width * dtype.itemsize, table.min_counted_row_bytes)
        gradient_ns = table.pair_ns + table.instruction_byte_ns * counted_bytes * term_cost
        self.pair_ns = gradient_ns + sum(route.pair_ns for route in self._forward_routes.values())
        self.row_ns = self.prepare.row_ns + table.row_ns + width * table.feature_ns
        self.pair_bytes = (_PAIR_ARRAYS + len(self._forward_routes)) * dtype.itemsize
        padded_width = max(width, binding.n_features) + _MAX_PADDED_FEATURES
        self.row_bytes = self.prepare.row_bytes + _ROW_COPIES * padded_width * FLOAT64.itemsize

    def accumulate(
        self,
        side: str,
        x: np.ndarray,
        y: np.ndarray,
        accumulators: np.ndarray,
        grad: np.ndarray,
        read_distances: Callable[[], np.ndarray],
    ) -> None:
        """Add the pairs of two prepared blocks to the ``accumulators`` of one of them."""
        loop = self.loops[side]
        pair_arrays = [grad]
        for leaf in loop.backward.inputs:
            if leaf in self._forward_routes:
                pair_arrays.append(self._forward_routes[leaf].values(x, y))
            else:
                pair_arrays.append(read_distances())
        loop(x, y, self._param_buffers[side], accumulators, pair_arrays)


def paired_gradient_loop(binding: Binding, side: str) -> DerivativeLoop:
    """Return the loop that ``PairPass`` runs for paired rows whose distances are known."""
    prepare = binding.derive(DirectRoute).prepare
    has_distances = True
    formula = pair_gradient(prepare.metric.formula, side, binding.dtype, has_distances)
    return prepare.bind(prepare.derivative_loops.paired_rows_loop, formula)


def unfold(
    condensed: np.ndarray, n: int, rows: slice, columns: slice, dtype: np.dtype
) -> np.ndarray:
    """Return a block of each item's square of side ``n``, with zeros on and below the diagonal."""
    shape = (len(condensed), length(rows), length(columns))
    is_above_diagonal = rows.stop <= columns.start
    out = np.empty(shape, dtype) if is_above_diagonal else np.zeros(shape, dtype)
    unfold_loop(condensed.dtype, dtype)((condensed, n, rows.start, columns.start, out))
    return out


def _as_unfoldable(condensed: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a condensed array as :func:`unfold` reads it: aligned, in float32 or float64."""
    if condensed.dtype in (FLOAT32, FLOAT64) and condensed.flags.aligned:
        return condensed
    # An axis that was broadcast has a stride of 0, and is converted only once.
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in condensed.strides)
    return np.broadcast_to(as_contiguous(condensed[distinct], dtype), condensed.shape)


class CpuBackwardPass(BackwardPass):
    """The tiled backward pass, whose tasks are shared among threads."""

    run_length = RUN

    def __init__(
        self, problem: Problem, request: Request, grad: np.ndarray | None, result: np.ndarray | None
    ) -> None:
        if isinstance(request, Condensed):
            if grad is not None:
                grad = _as_unfoldable(grad, problem.dtype)
            if result is not None:
                result = _as_unfoldable(result, problem.dtype)
        super().__init__(problem, request, grad, result)
        self._distance_buffer = BlockBuffer()
        self._grad_buffer = BlockBuffer()

    def run(self, gradients: dict[str, np.ndarray]) -> None:
        problem = self.problem
        roles = "xy" if self.is_condensed else "".join(gradients)
        has_distances = self.distances is not None or isinstance(self.request, RowFold)
        self._route = problem.binding.derive(BackwardRoute, roles, has_distances)
        self.prepare = self._route.prepare.centred_on(problem.references or problem.y)

        n_items = math.prod(problem.batch)
        n_pairs = len(gradients) * n_items * problem.n_rows * problem.n_columns
        n_rows = n_items * (problem.n_rows + problem.n_columns)
        limits = Limits.of(self._route, problem.options, n_pairs, n_rows)

        def work(task: Task, progress: Progress) -> None:
            width = min(limits.side, limits.pairs // length(task.rows))
            loop = self._route.loops[task.side]
            with _borrowed_zeros() as zeros:
                self.run_task(task, width, partial(loop.new_accumulators, zeros=zeros), progress)

        with progress_bar(problem.options.progress, n_pairs) as report:
            run_tasks(work, self._cut_tasks(gradients, limits), limits.n_threads, report)

    def _cut_tasks(self, gradients: dict[str, np.ndarray], limits: Limits) -> Iterator[Task]:
        n, m = self.problem.n_rows, self.problem.n_columns
        n_items = max(min(limits.pairs // (n * m), limits.side // max(n, m, GROUP)), 1)
        for side, gradient in gradients.items():
            n_own = n if side == "x" else m
            n_others = m if side == "x" else n
            n_strips = math.ceil(n_own / self._task_height(limits, n_others))
            # With fewer batch items than threads, the strips must keep all threads busy.
            if math.prod(gradient.shape[:-2]) < limits.n_threads:
                n_strips = round_up(n_strips, limits.n_threads)
            yield from self.tasks(side, gradient, n_items, round_up(n_own / n_strips, GROUP))

    def _task_height(self, limits: Limits, n_others: int) -> float:
        """Return about how many rows a task should own, if it sums over ``n_others`` rows."""
        table = costs().backward
        route = self._route
        amortises_preparing = table.pairs_to_preparing_ratio * route.row_ns / route.pair_ns
        amortises_python = table.min_task_ns / (n_others * route.pair_ns + route.row_ns)
        wanted = max(STRIP, amortises_preparing, amortises_python)
        # A block is at least one run wide.
        within_pairs = max(limits.pairs // min(n_others, RUN), STRIP)
        return min(wanted, limits.side, within_pairs)

    def _accumulate(
        self, role: str, x: np.ndarray, y: np.ndarray, block: Block, accumulators: np.ndarray
    ) -> int:
        if isinstance(self.request, RowFold):
            # The fold's gradient needs the distances, and they then serve the metric's too.
            distances = self._block_distances(x, y)
            grad = self._gradient_by_distances(self.request, block, distances)
            self._route.accumulate(role, x, y, accumulators, grad, lambda: distances)
        else:
            grad = self.read_grad(block, x, y)
            read_distances = partial(self.read_distances, block)
            self._route.accumulate(role, x, y, accumulators, grad, read_distances)
        return grad.size

    def _fold_gradient(
        self, request: RowFold, block: Block, x: np.ndarray, y: np.ndarray
    ) -> np.ndarray:
        return self._gradient_by_distances(request, block, self._block_distances(x, y))

    def _block_distances(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the distances between two prepared blocks, which last until the next call."""
        # Items that differ only in their weights or offsets have the same distances.
        shape = max(len(x), len(y)), x.shape[1], y.shape[1]
        distances = padded_block(shape, self.dtype, self._distance_buffer.empty)
        self.problem.binding.derive(DirectRoute).store(x, y, StoreArguments(0, 0, distances))
        return distances

    def _gradient_by_distances(
        self, request: RowFold, block: Block, distances: np.ndarray
    ) -> np.ndarray:
        """Return a fold's gradient by each distance of a block, which lasts until the next call."""
        shape = block.n_items, *distances.shape[1:]
        out = padded_block(shape, self.dtype, self._grad_buffer.empty)
        grad = np.ascontiguousarray(self.grad[(*block.items, block.rows)], self.dtype)
        arrays = request.arrays(self.problem, block, MAX_LANES)
        marked = request.marked_columns(self.problem, block)
        pair_gradient_loop(request.fold, self.dtype)((distances, out, grad, *arrays, *marked))
        return out

    def _load(self, values: np.ndarray) -> np.ndarray:
        return as_contiguous(values, self.dtype)

    def _unfold(self, condensed: np.ndarray, block: Block) -> np.ndarray:
        return unfold(condensed, self.problem.n_rows, block.rows, block.columns, self.dtype)

    def _deliver(self, gradient: np.ndarray, target: np.ndarray) -> None:
        target[...] = gradient


class CpuPairPass(PairPass, CpuBackwardPass):
    """The pass that takes one pair at a time, whose jobs are shared among threads."""

    def run(self, gradients: dict[str, np.ndarray]) -> None:
        problem = self.problem
        forward = problem.binding.derive(DirectRoute)
        self.start(forward.prepare.centred_on(problem.references or problem.y))

        n_pairs = len(gradients) * self.n_pairs
        n_rows = math.prod(problem.batch) * (problem.n_rows + problem.n_columns)
        limits = Limits.of(self._workload(forward), problem.options, n_pairs, n_rows)
        jobs = self.cut_jobs(gradients, limits.side, limits.pairs)
        with progress_bar(problem.options.progress, n_pairs) as report:
            run_tasks(lambda job, progress: job(progress), jobs, limits.n_threads, report)

    def _workload(self, forward: DirectRoute) -> Workload:
        """Estimate the time and the memory of this pass from those of the forward pass."""
        table = costs().backward
        if self.tangents is None:
            n_forward_passes = table.lone_pair_forward_passes
        else:
            n_forward_passes = table.tangent_forward_passes
        work = Workload()
        work.pair_ns = table.lone_pair_ns + n_forward_passes * forward.pair_ns
        work.row_ns = table.lone_row_forward_passes * forward.row_ns
        work.pair_bytes = _PAIR_ARRAYS * self.dtype.itemsize
        # Each step runs for the rows and for the gradient, and for the tangents of both.
        step_bytes = 4 * forward.prepare.row_bytes
        copy_bytes = _DUAL_ROW_COPIES * (forward.prepare.width + 1) * FLOAT64.itemsize
        work.row_bytes = step_bytes + copy_bytes
        return work
