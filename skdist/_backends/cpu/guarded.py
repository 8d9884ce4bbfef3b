"""The route through a guarded form, which is taken only where a sample shows that it pays."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._backends.common.expanded import guard_values
from skdist._metrics.spec import BoundMetric
from skdist_kernels.cpu.tile_loop import tile_loop
from skdist_kernels.formula import Formula
from skdist_kernels.layout import Layout

_MAX_RECOMPUTED = 0.03


class GuardedRoute:
    """A guarded form, centred on each item of a ``sample`` of the prepared references."""

    def __init__(self, formula: Formula, metric: BoundMetric, sample: np.ndarray) -> None:
        self.formula, self._sample = formula, sample
        self._loop = tile_loop(formula, sample.dtype)
        self._param_buffer = self._loop.parameters.to_buffer(
            guard_values(metric, sample), sample.dtype
        )

    def is_faster_for(self, x: np.ndarray) -> bool:
        """Whether few pairs between this sample of rows and that of references are redone."""
        out = np.empty((x.shape[-2], self._sample.shape[-2]), x.dtype)
        n_redone = self.store(x, self._sample, (0, 0, out, Layout.FULL, 0))
        return n_redone <= _MAX_RECOMPUTED * out.size

    def store(self, x: np.ndarray, y: np.ndarray, sink: tuple[Any, ...]) -> int:
        return self._loop(x, y, self._param_buffer, sink)
