"""Rows packed for tensor cores, as src/panels.cuh lays them out."""

from __future__ import annotations

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import Kernel, ceil_div
from skdist_kernels.cuda.render import Scope
from skdist_kernels.expression import Expr, X, Y
from skdist_kernels.formula import Parameters

PANEL = 128
"""The rows in a panel."""

MAX_PACKED_FEATURES = 2**16
"""The most features of a packed row. Beyond it a panel is too large, and a prefilter too coarse."""

_BAND = 16
"""The rows that one thread block packs."""

_STEP = 16
"""The features that one instruction of a tensor core sums."""

_WORD = np.dtype(np.int32)
_HALVES_PER_WORD = 2
_HEADER_WORDS_PER_ROW = 2
"""A row's scale and its squared norm."""


def _row_words(n_features: int, n_parts: int) -> int:
    padded_features = ceil_div(n_features, _STEP) * _STEP
    return _HEADER_WORDS_PER_ROW + n_parts * padded_features // _HALVES_PER_WORD


def packed_row_bytes(n_features: int, n_parts: int) -> int:
    """Return the bytes that one row takes in a panel, with one float16 part a value or two."""
    return _WORD.itemsize * _row_words(n_features, n_parts)


class Packer:
    """The kernel that packs ``value``, an expression of one feature of a row, into panels.

    With one part, each value is rounded to float16. With two, a second float16 holds what the
    rounding lost.
    """

    def __init__(self, value: Expr, parameters: Parameters, dtype: np.dtype, n_parts: int) -> None:
        self._n_parts = n_parts
        scope = Scope(dtype, parameters)
        scope.define_constant("N_PARTS", n_parts)
        head = (
            "inline Real value_to_pack(ParamBuffer<Real> param_buffer, Index feature, "
            "Element element)"
        )
        with scope.block(head, {X: "element", Y: "element"}):
            scope.write(f"return {scope.evaluate(value)};")
        self.kernel = Kernel("pack", {"Real": dtype, "Element": dtype}, scope.text)

    def __call__(
        self, gpu: Gpu, side: str, rows: DeviceArray, param_buffers: DeviceArray
    ) -> DeviceArray:
        """Pack the rows (items, rows, features) of side "x" or "y" as (items, panels, words)."""
        _, n_rows, n_features = rows.shape
        n_items = max(len(rows), len(param_buffers))
        n_panels = ceil_div(n_rows, PANEL)
        panel_words = PANEL * _row_words(n_features, self._n_parts)
        panels = gpu.xp.empty((n_items, n_panels, panel_words), _WORD)
        n_bands = n_items * n_panels * PANEL // _BAND
        self.kernel(gpu, n_bands, rows, param_buffers, side == "y", panels)
        return panels
