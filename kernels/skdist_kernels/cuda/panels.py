"""Rows packed for tensor cores, as src/panels.cuh lays them out."""

from __future__ import annotations

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import Kernel, ceil_div
from skdist_kernels.cuda.render import Scope
from skdist_kernels.expression import Expr, X, Y
from skdist_kernels.formula import Parameters

PANEL = 128
MAX_PACKED_FEATURES = 2**16
"""The most features: beyond this one panel is too large, and a prefilter too coarse."""
_BAND, _STEP = 16, 16


def _panel_words(n_features: int, n_parts: int) -> int:
    return PANEL * (2 + ceil_div(n_features, _STEP) * n_parts * _STEP // 2)


def packed_row_bytes(n_features: int, n_parts: int) -> int:
    return 4 * _panel_words(n_features, n_parts) // PANEL


class Packer:
    """Packs ``value``, an expression of one row's feature, in one float16 part or in two."""

    def __init__(self, value: Expr, parameters: Parameters, dtype: np.dtype, n_parts: int) -> None:
        self._n_parts = n_parts
        scope = Scope(dtype, parameters)
        scope.write(f"constexpr int N_PARTS = {n_parts};")
        head = "inline Real packed(ParamBuffer<Real> param_buffer, Index feature, Element value)"
        with scope.block(head, {X: "value", Y: "value"}):
            scope.write(f"return {scope.evaluate(value)};")
        self.kernel = Kernel("pack", {"Real": dtype, "Element": dtype}, scope.text)

    def __call__(
        self, gpu: Gpu, side: str, rows: DeviceArray, param_buffers: DeviceArray
    ) -> DeviceArray:
        """From (items, rows, features) to (items, panels, words)."""
        n_items, (_, n_rows, n_features) = max(len(rows), len(param_buffers)), rows.shape
        n_panels = ceil_div(n_rows, PANEL)
        shape = n_items, n_panels, _panel_words(n_features, self._n_parts)
        panels = gpu.xp.empty(shape, np.int32)
        self.kernel(
            gpu, n_items * n_panels * PANEL // _BAND, rows, param_buffers, side == "y", panels
        )
        return panels
