"""Scalar quantization: rows become codes of 8 or 16 bits, whose distance bounds that of the rows.

A row is moved to a centre, scaled, clipped to a cube and rounded. Clipping never moves two points
apart, and the norm of what the rounding changed is measured. So by the triangle inequality::

    scale · distance ≥ distance of the codes − the query's error − the reference's error

A row may first be projected, which never moves two points apart either.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdist._backends.common.expanded import CITYBLOCK
from skdist._backends.cpu.search.projection import Cube, Projection
from skdist._costs import costs
from skdist._metrics.spec import BoundMetric
from skdist_kernels.cpu.llvm.compile import Kernel
from skdist_kernels.cpu.llvm.small_integers import CodeType, byte_dot
from skdist_kernels.cpu.search.codes import (
    ENCODED_AT_ONCE,
    EncodeArguments,
    GridSlot,
    encode_loop,
    panel_lanes,
)
from skdist_kernels.lazy import cached_property

_MAX_WIDTH = 2**14
"""Wider rows would leave too few levels for each integer, as their sum must fit in 32 bits."""

ONE_PIECE = np.zeros(1, np.int64)
"""The ``starts`` of rows that form a single piece."""


def code_types(metric: BoundMetric, width: int) -> list[CodeType]:
    """The codes that can bound this metric on this CPU, the coarsest first."""
    if width > _MAX_WIDTH:
        return []
    if metric.euclidean is not None and metric.pruning_radius is not None:
        p = 2
    elif metric.formula == CITYBLOCK:
        p = 1
    else:
        return []
    has_bytes = byte_dot() is not None
    return [CodeType(bits, p) for bits in costs().search.code_bits if bits > 8 or has_bytes]


class Encoded(NamedTuple):
    """The codes of some rows, and for each the norm of what the rounding changed."""

    codes: np.ndarray
    errors: np.ndarray


class ScalarQuantizer:
    """Rounds prepared rows of ``dtype`` to a grid that fills ``cube``.

    With a ``projection``, the cube is that of the projected points.

    Attributes
    ----------
    width, n_words : the integers of a code, and the 32-bit words that hold them.
    scale : the factor from the distance of two prepared rows to that of their codes.
    margin : what floating-point errors can add to the distance of two codes.
    """

    def __init__(
        self, code_type: CodeType, dtype: np.dtype, cube: Cube, projection: Projection | None = None
    ) -> None:
        self.code_type = code_type
        self.projection = projection
        self.width = len(cube.centre)
        self.n_words = code_type.n_words(self.width)

        limits = np.finfo(dtype)
        max_code = code_type.max_code(self.width)
        projection_scale = 1.0 if projection is None else projection.scale
        grid_scale = max_code / cube.half_width
        if not float(limits.tiny) < grid_scale * projection_scale < float(limits.max):
            grid_scale = 1.0  # Any scale is correct, as long as the dtype can hold it.
        self.scale = grid_scale * projection_scale

        point_dtype = dtype if projection is None else np.dtype(np.float64)
        self._grid = np.empty(GridSlot.CENTRE + self.width, point_dtype)
        self._grid[GridSlot.SCALE] = grid_scale
        self._grid[GridSlot.MAX_CODE] = max_code
        self._grid[GridSlot.CENTRE :] = cube.centre.clip(max=np.finfo(point_dtype).max)

        # A coordinate is rounded twice before it is clipped, by the subtraction and the product.
        # Each time it changes by less than ε·max_code, and a pair has two rows.
        coordinate_error = 4 * float(limits.eps) * max_code
        self.margin = coordinate_error * self.width ** (1 / code_type.p)
        if projection is not None:
            self.margin += 2 * projection.error * grid_scale

    @cached_property
    def _query_loop(self) -> Kernel:
        return encode_loop(self.code_type, self._grid.dtype, for_queries=True)

    @cached_property
    def _reference_loop(self) -> Kernel:
        return encode_loop(self.code_type, self._grid.dtype, for_queries=False)

    def _arguments(
        self,
        rows: np.ndarray,
        starts: np.ndarray,
        step: int,
        order: np.ndarray,
        panels: np.ndarray,
        errors: np.ndarray,
    ) -> EncodeArguments:
        return EncodeArguments(
            rows=rows if self.projection is None else self.projection(rows),
            grid=self._grid,
            starts=starts,
            step=step,
            order=order,
            panels=panels,
            errors=errors,
            scratch=np.empty((panel_lanes(), self.n_words + ENCODED_AT_ONCE), np.int32),
        )

    def encode_queries(self, x: np.ndarray) -> Encoded:
        """The packed codes of prepared queries, of shape (queries, 1 + words, 1)."""
        codes = np.empty((len(x), 1 + self.n_words, 1), np.int32)
        errors = np.empty(len(x))
        order = np.arange(len(x), dtype=np.int64)
        self._query_loop(self._arguments(x, ONE_PIECE, 1, order, codes, errors))
        return Encoded(codes, errors)

    def encode_references(
        self, rows: np.ndarray, starts: np.ndarray, step: int, order: np.ndarray, panels: np.ndarray
    ) -> float:
        """Fill ``panels`` as ``EncodeArguments`` says, and return the largest rounding error."""
        error = np.zeros(1)
        self._reference_loop(self._arguments(rows, starts, step, order, panels, error))
        return float(error[0])

    def round_by_numpy(self, points: np.ndarray) -> Encoded:
        """The unpacked codes, as floats, of rows that are already projected if they need to be.

        A trial uses these, so that no kernel is compiled for codes that are then rejected.
        """
        max_code = self._grid[GridSlot.MAX_CODE]
        with np.errstate(all="ignore"):
            scaled = points - self._grid[GridSlot.CENTRE :]
            scaled *= self._grid[GridSlot.SCALE]
        np.fmax(scaled, -max_code, out=scaled)  # NaN becomes -max_code, as in the kernel.
        np.minimum(scaled, max_code, out=scaled)
        codes = np.rint(scaled)
        scaled -= codes
        with np.errstate(under="ignore"):
            errors = np.linalg.norm(scaled, ord=self.code_type.p, axis=1)
        return Encoded(codes, errors)
