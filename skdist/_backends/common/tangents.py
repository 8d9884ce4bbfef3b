"""Row preparations in forward mode: each block of rows goes with a block of tangents."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from skdist._backends.common.preparation import Preparation
from skdist._metrics.steps import RowMap, Step, ToSphere, Whiten
from skdist._utils.chunking import Items
from skdist._utils.options import FLOAT64
from skdist_kernels.derivative import row_jvp, row_vjp_tangent
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Formula


@dataclass(frozen=True)
class Dual:
    """An operand or a block, and its tangent, which has the same shape."""

    value: Any
    tangent: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def __len__(self) -> int:
        return len(self.value)


class DualPreparation:
    """A ``Preparation`` for duals. The tangent of a gradient is a Hessian-vector product."""

    def __init__(self, plain: Preparation) -> None:
        self.plain, self.xp, self.convert = plain, plain.xp, plain.convert
        build = plain.derivative_loops.paired_rows_loop
        self._loop: Callable[[Expr], Any] = cache(lambda root: plain.bind(build, Formula(root)))

    def load(self, operand: Dual, items: Items, rows: slice) -> Dual:
        blocks = (self.plain.load(each, items, rows) for each in (operand.value, operand.tangent))
        return Dual(*blocks)

    def stages(self, block: Dual) -> list[Dual]:
        duals = [block]
        for step, value in zip(self.plain.steps, self.plain.stages(block.value)[1:]):
            duals.append(Dual(value, self.convert(self._jvp(step, duals[-1]), self.plain.dtype)))
        return duals

    def __call__(self, operand: Dual, items: Items, rows: slice) -> Dual:
        return self.stages(self.load(operand, items, rows))[-1]

    def vjp(self, stages: list[Dual], gradient: Dual) -> Any:
        """Pass a gradient back to the first of ``stages``, and return its tangent alone."""
        for step, rows in reversed(list(zip(self.plain.steps, stages))):
            value = self.plain.step_vjp(step, rows.value, gradient.value)
            gradient = Dual(value, self._vjp_tangent(step, rows, gradient))
        return gradient.tangent

    def _along_rows(self, root: Expr, x: Dual, y: Dual) -> Any:
        dtype, blocks = self.plain.dtype, (x.value, x.tangent, y.value, y.tangent)
        out = self.xp.empty(y.shape, dtype)
        # The loop also takes a grad and distances, which a row map does not read.
        self._loop(root)(*(self.convert(each, dtype) for each in blocks), x.value, x.value, out)
        return out

    def _jvp(self, step: Step, rows: Dual) -> Any:
        if isinstance(step, RowMap):
            return self._along_rows(row_jvp(step.expression), rows, rows)
        if isinstance(step, Whiten):
            return self.plain.product_with(step.matrix)(rows.tangent)
        angles, northward, north, east = self._on_sphere(rows)
        point = ToSphere.apply(self.xp, angles)
        return north * ToSphere.apply(self.xp, northward) + east * self._turned(point)

    def _vjp_tangent(self, step: Step, rows: Dual, gradient: Dual) -> Any:
        if isinstance(step, RowMap):
            return self._along_rows(row_vjp_tangent(step.expression), rows, gradient)
        change = self.plain.step_vjp(step, rows.value, gradient.tangent)
        if isinstance(step, Whiten):
            return change
        angles, northward, north, east = self._on_sphere(rows)
        change = change + north * self.plain.step_vjp(step, northward, gradient.value)
        return change - east * self.plain.step_vjp(step, angles, self._turned(gradient.value))

    def _on_sphere(self, rows: Dual) -> tuple[Any, Any, Any, Any]:
        """The angles, those a quarter turn to the north, and the two parts of the tangent.

        A quarter turn differentiates a sine and a cosine, so no second formula is needed.
        """
        angles, tangent = self.convert(rows.value, FLOAT64), self.convert(rows.tangent, FLOAT64)
        northward = self.xp.stack([angles[..., 0] + math.pi / 2, angles[..., 1]], -1)
        return angles, northward, tangent[..., :1], tangent[..., 1:]

    def _turned(self, points: Any) -> Any:
        """The velocity of points that turn eastwards around the poles."""
        return self.xp.stack([-points[..., 1], points[..., 0], 0 * points[..., 2]], -1)
