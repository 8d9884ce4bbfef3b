"""Row preparations in forward mode: each block of rows goes with a block of tangents."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from skdist._backends.common.preparation import Preparation
from skdist._inputs.types import Array
from skdist._metrics.steps import RowMap, Step, ToSphere, Whiten
from skdist._utils.options import FLOAT64
from skdist_kernels.derivative import row_jvp, row_vjp_tangent
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Formula


@dataclass(frozen=True)
class Dual:
    """A block of rows and its tangent, which has the same shape."""

    value: Array
    tangent: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape


class _MovingAngles(NamedTuple):
    """Latitudes and longitudes with their tangents, in float64."""

    angles: Array
    turned_north: Array
    """The angles a quarter turn to the north.

    A quarter turn differentiates a sine and a cosine. So a function of the point on the sphere,
    taken here, is its own derivative by the latitude, and needs no second formula.
    """
    latitude_tangent: Array
    longitude_tangent: Array


class DualPreparation:
    """The steps of a ``Preparation``, and their VJPs, with their tangents."""

    def __init__(self, plain: Preparation) -> None:
        self._plain = plain
        self._loops: dict[Expr, Callable[..., object]] = {}

    def stages(self, block: Dual) -> list[Dual]:
        """Return a loaded block, and what each step makes of it."""
        plain = self._plain
        duals = [block]
        for step, value in zip(plain.steps, plain.stages(block.value)[1:]):
            tangent = plain.convert(self._step_jvp(step, duals[-1]), plain.dtype)
            duals.append(Dual(value=value, tangent=tangent))
        return duals

    def vjp(self, stages: list[Dual], gradient: Dual) -> Array:
        """Pass a gradient back to the first of ``stages``, and return its tangent alone."""
        for step, rows in reversed(list(zip(self._plain.steps, stages))):
            gradient = Dual(
                value=self._plain.step_vjp(step, rows.value, gradient.value),
                tangent=self._step_vjp_tangent(step, rows, gradient),
            )
        return gradient.tangent

    def _step_jvp(self, step: Step, rows: Dual) -> Array:
        """Return the tangent of what a step makes of the rows."""
        if isinstance(step, RowMap):
            return self._along_rows(row_jvp(step.expression), rows, rows)
        if isinstance(step, Whiten):
            return self._plain.product_with(step.matrix)(rows.tangent)
        moving = self._moving_angles(rows)
        by_latitude = ToSphere.apply(self._plain.xp, moving.turned_north)
        by_longitude = self._eastward(ToSphere.apply(self._plain.xp, moving.angles))
        return moving.latitude_tangent * by_latitude + moving.longitude_tangent * by_longitude

    def _step_vjp_tangent(self, step: Step, rows: Dual, gradient: Dual) -> Array:
        """Return the tangent of a step's VJP, which changes with the gradient and with the rows."""
        if isinstance(step, RowMap):
            return self._along_rows(row_vjp_tangent(step.expression), rows, gradient)
        step_vjp = self._plain.step_vjp
        by_gradient = step_vjp(step, rows.value, gradient.tangent)
        if isinstance(step, Whiten):  # The step is linear, so its VJP ignores the rows.
            return by_gradient
        moving = self._moving_angles(rows)
        by_latitude = step_vjp(step, moving.turned_north, gradient.value)
        # Turning the point to the east has the effect of turning the gradient to the west.
        by_longitude = -step_vjp(step, moving.angles, self._eastward(gradient.value))
        return (
            by_gradient
            + moving.latitude_tangent * by_latitude
            + moving.longitude_tangent * by_longitude
        )

    def _along_rows(self, expression: Expr, x: Dual, y: Dual) -> Array:
        """Evaluate an expression of two blocks and their tangents, for each row and feature."""
        plain = self._plain
        if expression not in self._loops:
            build = plain.derivative_loops.paired_rows_loop
            self._loops[expression] = plain.bind(build, Formula(expression))
        out = plain.xp.empty(y.shape, plain.dtype)
        unread = x.value  # The loop also takes a grad and distances, which a row map does not read.
        self._loops[expression](
            plain.convert(x.value, plain.dtype),
            plain.convert(x.tangent, plain.dtype),
            plain.convert(y.value, plain.dtype),
            plain.convert(y.tangent, plain.dtype),
            unread,
            unread,
            out,
        )
        return out

    def _moving_angles(self, rows: Dual) -> _MovingAngles:
        angles = self._plain.convert(rows.value, FLOAT64)
        tangent = self._plain.convert(rows.tangent, FLOAT64)
        latitude, longitude = angles[..., 0], angles[..., 1]
        return _MovingAngles(
            angles=angles,
            turned_north=self._plain.xp.stack([latitude + math.pi / 2, longitude], -1),
            latitude_tangent=tangent[..., :1],
            longitude_tangent=tangent[..., 1:],
        )

    def _eastward(self, points: Array) -> Array:
        """Return the velocity of points that turn eastwards around the poles."""
        return self._plain.xp.stack([-points[..., 1], points[..., 0], 0 * points[..., 2]], -1)
