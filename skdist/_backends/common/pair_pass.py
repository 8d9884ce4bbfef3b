"""The passes that take one pair at a time: paired rows, and derivatives along a tangent."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from skdist._backends.common.backward import BackwardPass, Task
from skdist._backends.common.preparation import Preparation
from skdist._backends.common.tangents import Dual, DualPreparation
from skdist._core.requests import Paired
from skdist._inputs.operand import Operand
from skdist._utils.chunking import Block, gen_slices, item_groups, length
from skdist._utils.options import FLOAT64
from skdist_kernels.backward import pair_gradient, pair_hvp, pair_jvp
from skdist_kernels.formula import Formula

JVP = "pairs"
"""Where results are named by their side, this names the tangent of the distances."""
Tangents = tuple[Operand, Operand]


def _blocks(*rows: Any) -> list[Any]:
    """Each block and its tangent. A formula that reads none is given the block twice."""
    pairs = (
        (each.value, each.tangent) if isinstance(each, Dual) else (each, each) for each in rows
    )
    return list(itertools.chain(*pairs))


class PairPass(BackwardPass):
    """With ``tangents`` it gives the tangent of each gradient, or that of the distances.

    A device's subclass calls ``start``, and runs each of the ``jobs`` to its end.
    """

    tangents: Tangents | None

    @property
    def is_paired(self) -> bool:
        return isinstance(self.request, Paired)

    @property
    def n_pairs(self) -> int:
        problem = self.problem
        return math.prod(problem.batch) * problem.n_rows * (self.is_paired or problem.n_columns)

    def run_along(self, tangents: Tangents | None, results: dict[str, Any]) -> None:
        self.tangents = tangents
        self.run(results)

    def start(self, prepare: Preparation) -> None:
        self._plain, self._loops = prepare, prepare.derivative_loops
        self._bind: Callable[..., Any] = cache(prepare.bind)
        self.prepare = prepare if self.tangents is None else DualPreparation(prepare)

    def _read(self, side: str) -> Any:
        operand = self.operands[side]
        return operand if self.tangents is None else Dual(operand, self.tangents[side == "y"])

    def jobs(
        self, results: dict[str, Any], max_rows: int, max_pairs: int
    ) -> Iterator[Iterator[int]]:
        """Each job writes a part of its own, and yields each block's count of pairs."""
        n, m = self.problem.n_rows, self.problem.n_columns
        item_pairs = n if self.is_paired else n * m
        n_items = max(min(max_pairs // item_pairs, max_rows // max(n, m)), 1)
        height = max(min(max_rows, max_pairs if self.is_paired else math.isqrt(max_pairs)), 1)
        for side, result in results.items():
            if side == JVP:
                for items in item_groups(self.problem.batch, n_items):
                    for rows in gen_slices(0, n, height):
                        yield self._store_jvp(Task("x", [items], rows, result[items]), height)
            else:
                for task in self.tasks(side, result, n_items, height):
                    yield self.work(task, height, partial(self._new_accumulators, side))

    def _store_jvp(self, task: Task, width: int) -> Iterator[int]:
        _, [items], rows, out = task
        store = self._bind(self._loops.pair_values_loop, pair_jvp(self._plain.metric.formula))
        side = self.problem.n_rows if self.is_condensed else 0
        with np.errstate(all="ignore"):
            x = self.prepare(self._read("x"), items, rows)
        every = gen_slices(rows.start if side else 0, self.problem.n_columns, width)
        for columns in [rows] if self.is_paired else every:
            with np.errstate(all="ignore"):
                y = self.prepare(self._read("y"), items, columns)
            target = out[:, None] if side else out[:, rows, None if self.is_paired else columns]
            store(*_blocks(x, y), self.is_paired, rows.start, columns.start, side, target)
            yield len(out) * length(rows) * (self.is_paired or length(columns))

    def _others(self, task: Task, width: int) -> Iterator[tuple[str, slice]]:
        return iter([(task.side, task.rows)]) if self.is_paired else super()._others(task, width)

    def _formulas(self, side: str) -> list[Formula]:
        """What gives the gradient with respect to the prepared rows, and then its tangent."""
        formula = self._plain.metric.formula
        first = pair_gradient(formula, side, self.dtype, self.distances is not None)
        if self.tangents is None:
            return [first]
        # Only the VJP of a preparation reads the gradient itself.
        return [*([first] if self._plain.steps else []), pair_hvp(formula, side)]

    def _new_accumulators(self, side: str, shape: tuple[int, ...]) -> Any:
        xp = self.prepare.xp
        arrays = [
            xp.empty(shape, self.dtype) if self.is_paired else xp.zeros(shape, FLOAT64)
            for _ in self._formulas(side)
        ]
        return arrays[0] if self.tangents is None else Dual(arrays[0], arrays[-1])

    def _accumulate(self, role: str, x: Any, y: Any, block: Block, accumulators: Any) -> int:
        if self.is_paired:
            given = self.grad, self.grad if self.distances is None else self.distances
            pairs = [self._load(each[(*block.items, block.rows, None)]) for each in given]
        else:
            pairs = [self.read_grad(block, x, y)]
        how = () if self.is_paired else (role,)
        build = self._loops.paired_rows_loop if self.is_paired else self._loops.summed_rows_loop
        for formula, out in zip(self._formulas(role), _blocks(accumulators)):
            self._bind(build, formula, *how)(*_blocks(x, y), *pairs, out)
        return pairs[0].size
