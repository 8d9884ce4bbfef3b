"""The loop that projects rows on some axes, and appends the norm of what those leave out.

::

    for each strip of rows:
        centre, scale and clip the strip into the scratch, in float64
        for each panel of axes, and each tile of rows: sum over the features in registers
        subtract each row's squared coordinates from its squared norm, and take the root

The axes are packed once, by :func:`pack_axes`, so that a lone query reads them only once.
"""

from __future__ import annotations

import operator
from functools import cache
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.dense.packing import round_up
from skdist_kernels.cpu.llvm.arguments import Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.target import current_target

_TILE_ROWS = 4
"""With two vectors each, their sums hide the latency of a multiply-add, and fit any CPU."""
_STRIP_ROWS = 8 * _TILE_ROWS
"""So many rows share each read of a panel, while it stays in the cache."""


class ProjectArguments(NamedTuple):
    """The arguments of :func:`projection_loop`. All but ``rows`` are float64.

    Attributes
    ----------
    rows : shape (rows, features).
    centre, scale : a row becomes (row − centre) · scale, clipped to [-1, 1]. The scale has one
        element.
    panels : the result of :func:`pack_axes`.
    points : shape (rows, axes + 1), for the result. Each row must be followed by room up to the
        width of the panels, as :func:`new_points` leaves it.
    clipped : the scratch from :func:`new_strip`.
    """

    rows: Argument
    centre: Argument
    scale: Argument
    panels: Argument
    points: Argument
    clipped: Argument


def _panel_axes() -> int:
    """Return the axes in a panel, which is two vectors wide."""
    return 2 * current_target().vector_bytes // np.dtype(np.float64).itemsize


def pack_axes(axes: np.ndarray) -> np.ndarray:
    """Turn axes of shape (axes, features) into an array [panel, feature, axis].

    The last panel is filled up with zeros. There is at least one such axis, in the place of the
    remainder.
    """
    n_axes, n_features = axes.shape
    padded = np.zeros((round_up(n_axes + 1, _panel_axes()), n_features))
    padded[:n_axes] = axes
    by_panel = padded.reshape(-1, _panel_axes(), n_features)
    return np.ascontiguousarray(by_panel.swapaxes(1, 2))


def new_points(n_rows: int, width: int, panels: np.ndarray) -> np.ndarray:
    """Return room for the points of so many rows, with the padding that the kernel writes to."""
    n_panels, _, panel_axes = panels.shape
    return np.empty((n_rows, n_panels * panel_axes))[:, :width]


def new_strip(rows: np.ndarray) -> np.ndarray:
    """Return the scratch for a strip of these rows."""
    n_rows, n_features = rows.shape
    return np.empty((min(n_rows, _STRIP_ROWS), n_features))


def _squared_norm(row: Pointer, length: Value) -> Value:
    code = row.code
    width = _panel_axes()
    running = code.variable(code.constant(0, F64, width))
    with code.loop(0, length, width) as first:
        values = row.load_first(first, width, length - first)
        running.value = values.fma(values, running.value)
    return running.value.folded(operator.add)


def _write_clipping(args: ProjectArguments, row: Pointer, target: Pointer) -> None:
    """Centre, scale and clip one row. NaN stays NaN."""
    scale = args.scale.data[0]
    for feature, width in row.code.vector_loop(0, args.rows.shape[1], _panel_axes()):
        centred = row.load(feature, width).cast(F64) - args.centre.data.load(feature, width)
        target[feature] = (centred * scale).at_least(-1).at_most(1)


def _write_tile(args: ProjectArguments, top: Value, rows: list[Value], panel: Value) -> None:
    """Store the coordinates on one panel of axes, for some rows of the strip from ``top`` on."""
    code = top.code
    width = _panel_axes()
    sums = [code.variable(code.constant(0, F64, width)) for _ in rows]
    with code.loop(0, args.rows.shape[1]) as feature:
        axes = args.panels.row(panel).load(feature * width, width)
        for row, running in zip(rows, sums, strict=True):
            running.value = axes.fma(args.clipped.row(row)[feature], running.value)
    for row, running in zip(rows, sums, strict=True):
        args.points.row(top + row)[panel * width] = running.value


def _write(code: Code, *arguments: Array) -> None:
    args = ProjectArguments._make(arguments)
    n_rows, n_features = args.rows.shape
    n_axes = args.points.shape[1] - 1
    with code.loop(0, n_rows, _STRIP_ROWS) as top:
        height = (n_rows - top).at_most(_STRIP_ROWS)
        with code.loop(0, height) as row:
            _write_clipping(args, args.rows.row(top + row), args.clipped.row(row))

        with (
            code.loop(0, args.panels.shape[0]) as panel,
            code.loop(0, height, _TILE_ROWS) as first,
        ):
            # The last row of the strip stands in for those that would pad its last tile.
            rows = [(first + member).at_most(height - 1) for member in range(_TILE_ROWS)]
            _write_tile(args, top, rows, panel)

        with code.loop(0, height) as row:
            point = args.points.row(top + row)
            whole = _squared_norm(args.clipped.row(row), n_features)
            point[n_axes] = abs(whole - _squared_norm(point, n_axes)).intrinsic("sqrt")


@cache
def projection_loop(dtype: np.dtype) -> Kernel:
    """Return the kernel that projects rows of ``dtype``. It takes ``ProjectArguments``."""
    types = ProjectArguments(
        rows=ArrayType(dtype, 2),
        centre=ArrayType(np.float64, 1),
        scale=ArrayType(np.float64, 1),
        panels=ArrayType(np.float64, 3),
        points=ArrayType(np.float64, 2),
        clipped=ArrayType(np.float64, 2),
    )
    return build_kernel(_write, list(types), "project")
