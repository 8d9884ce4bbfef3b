"""The passes that take one pair at a time: paired rows, and derivatives along a tangent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from skdist._backends.common.backward import BackwardPass, Rows, Task
from skdist._backends.common.preparation import Preparation
from skdist._backends.common.tangents import Dual, DualPreparation
from skdist._core.requests import Paired
from skdist._inputs.operand import Operand
from skdist._inputs.types import Array
from skdist._utils.chunking import Block, Items, gen_slices, item_groups, length
from skdist._utils.options import FLOAT64
from skdist._utils.threads import Progress
from skdist_kernels.backward import pair_gradient, pair_hvp, pair_jvp
from skdist_kernels.formula import Formula

JVP = "pairs"
"""Where results are named by their side, this names the tangent of the distances."""
Tangents = tuple[Operand, Operand]
"""The tangents of x and of y."""
Job = Callable[[Progress], None]
"""Writes a part of a result that no other job writes."""


def _as_dual(rows: Rows) -> Dual:
    """A loop always takes tangents. Where its formula reads none, the rows stand in for them."""
    return rows if isinstance(rows, Dual) else Dual(value=rows, tangent=rows)


class PairPass(BackwardPass):
    """A pass whose loops take one pair at a time.

    Without tangents it gives the gradients of paired distances. With tangents it gives the tangent
    of each gradient, which is a Hessian-vector product, or that of the distances.

    A device's subclass implements ``run``: it calls ``start``, and then each job of ``cut_jobs``.
    """

    tangents: Tangents | None

    @property
    def is_paired(self) -> bool:
        return isinstance(self.request, Paired)

    @property
    def n_pairs(self) -> int:
        """The number of pairs in the whole batch."""
        return math.prod(self.problem.batch) * self._n_item_pairs

    @property
    def _n_item_pairs(self) -> int:
        if self.is_paired:
            return self.problem.n_rows
        return self.problem.n_rows * self.problem.n_columns

    def run_along(self, tangents: Tangents | None, results: dict[str, Array]) -> None:
        """Fill the ``results``, whose keys are sides or ``JVP``."""
        self.tangents = tangents
        self.run(results)

    def start(self, prepare: Preparation) -> None:
        """Take the device's preparation, which also gives the loops."""
        self.prepare = prepare
        self._prepare_duals = DualPreparation(prepare)
        self._bind = cache(prepare.bind)

    def cut_jobs(self, results: dict[str, Array], max_rows: int, max_pairs: int) -> Iterator[Job]:
        """Cut the work into jobs, whose blocks keep within these limits."""
        n, m = self.problem.n_rows, self.problem.n_columns
        n_items = max(min(max_pairs // self._n_item_pairs, max_rows // max(n, m)), 1)
        # A block of all pairs is square, and a block of paired rows has one pair a row.
        rows_within_pairs = max_pairs if self.is_paired else math.isqrt(max_pairs)
        height = max(min(max_rows, rows_within_pairs), 1)
        for side, result in results.items():
            if side == JVP:
                for items in item_groups(self.problem.batch, n_items):
                    for rows in gen_slices(0, n, height):
                        yield partial(self._store_jvp, result[items], items, rows, height)
            else:
                new_accumulators = partial(self._new_accumulators, side)
                for task in self.tasks(side, result, n_items, height):
                    yield partial(self.run_task, task, height, new_accumulators)

    def _stages(self, side: str, items: Items, rows: slice) -> list[Rows]:
        if self.tangents is None:
            return super()._stages(side, items, rows)
        x_tangent, y_tangent = self.tangents
        tangent = x_tangent if side == "x" else y_tangent
        loaded = Dual(
            value=self.prepare.load(self.operands[side], items, rows),
            tangent=self.prepare.load(tangent, items, rows),
        )
        return self._prepare_duals.stages(loaded)

    def _vjp(self, stages: list[Rows], accumulators: Rows) -> Array:
        if self.tangents is None:
            return super()._vjp(stages, accumulators)
        return self._prepare_duals.vjp(stages, accumulators)

    def _other_rows(self, task: Task, width: int) -> Iterator[tuple[str, slice]]:
        if self.is_paired:
            return iter([(task.side, task.rows)])
        return super()._other_rows(task, width)

    def _store_jvp(
        self, out: Array, items: Items, rows: slice, width: int, progress: Progress
    ) -> None:
        """Store the tangent of the distances from some rows, ``width`` columns at a time."""
        formula = pair_jvp(self.prepare.metric.formula)
        store = self._bind(self.prepare.derivative_loops.pair_values_loop, formula)
        # The loop takes the side of a condensed matrix, and 0 for any other result.
        condensed_side = self.problem.n_rows if self.is_condensed else 0
        if self.is_paired:
            column_blocks = [rows]
        else:
            first_column = rows.start if self.is_condensed else 0
            column_blocks = list(gen_slices(first_column, self.problem.n_columns, width))

        with np.errstate(all="ignore"):
            x = self._stages("x", items, rows)[-1]
            for columns in column_blocks:
                y = self._stages("y", items, columns)[-1]
                if self.is_paired:
                    target = out[:, rows, None]
                elif self.is_condensed:
                    target = out[:, None]
                else:
                    target = out[:, rows, columns]
                store(
                    x.value,
                    x.tangent,
                    y.value,
                    y.tangent,
                    self.is_paired,
                    rows.start,
                    columns.start,
                    condensed_side,
                    target,
                )
                n_row_pairs = 1 if self.is_paired else length(columns)
                progress.step(len(out) * length(rows) * n_row_pairs)

    def _formulas(self, side: str) -> list[Formula]:
        """Return the formulas of the gradient for the prepared rows, of its tangent, or of both."""
        formula = self.prepare.metric.formula
        gradient = pair_gradient(formula, side, self.dtype, self.distances is not None)
        if self.tangents is None:
            return [gradient]
        # With tangents, only the VJP of a preparation step reads the gradient itself.
        if self.prepare.steps:
            return [gradient, pair_hvp(formula, side)]
        return [pair_hvp(formula, side)]

    def _new_accumulators(self, side: str, shape: tuple[int, ...]) -> Rows:
        """Return an array for each of the formulas. A lone one serves as both parts of a dual."""
        xp = self.prepare.xp
        n_arrays = len(self._formulas(side))
        if self.is_paired:  # A paired row has one term, which is stored and not added.
            arrays = [xp.empty(shape, self.dtype) for _ in range(n_arrays)]
        else:
            arrays = [xp.zeros(shape, FLOAT64) for _ in range(n_arrays)]
        if self.tangents is None:
            return arrays[0]
        return Dual(value=arrays[0], tangent=arrays[-1])

    def _accumulate(self, role: str, x: Rows, y: Rows, block: Block, accumulators: Rows) -> int:
        loops = self.prepare.derivative_loops
        x, y = _as_dual(x), _as_dual(y)
        accumulators = _as_dual(accumulators)
        formulas_and_outs = zip(self._formulas(role), (accumulators.value, accumulators.tangent))
        if self.is_paired:
            index = (*block.items, block.rows, None)
            grad = self._load(self.grad[index])
            # If the distances are not known, the formula reads none, and any array will do.
            distances = grad if self.distances is None else self._load(self.distances[index])
            for formula, out in formulas_and_outs:
                store = self._bind(loops.paired_rows_loop, formula)
                store(x.value, x.tangent, y.value, y.tangent, grad, distances, out)
        else:
            grad = self.read_grad(block, x.value, y.value)
            for formula, out in formulas_and_outs:
                add = self._bind(loops.summed_rows_loop, formula, role)
                add(x.value, x.tangent, y.value, y.tangent, grad, out)
        return grad.size
