"""The backward pass of one metric over dense blocks."""

from __future__ import annotations

import numpy as np

from skdist._backends.cpu.blocks import Costs
from skdist._backends.cpu.direct import DirectRoute
from skdist._backends.cpu.preparation import Preparation
from skdist._metrics.spec import BoundMetric
from skdist._utils.chunking import length
from skdist_kernels.backward import DISTANCE, backward
from skdist_kernels.cpu.backward_loop import backward_loop
from skdist_kernels.cpu.block_loops import unfold_loop
from skdist_kernels.layout import Layout

_MIN_EXPANDED_FEATURES = 16


class BackwardRoute(Costs):
    """The loops for some sides of a metric, and the forward passes that they need."""

    def __init__(
        self,
        metric: BoundMetric,
        dtype: np.dtype,
        n_features: int,
        wrt: str,
        method: str,
        has_distances: bool,
    ) -> None:
        self.prepare = Preparation(metric, dtype, n_features)
        width = self.prepare.width
        may_multiply = method == "auto" and width >= _MIN_EXPANDED_FEATURES
        self.loops, self.param_buffers = {}, {}
        for side in wrt:
            derived = backward(metric.formula, side, dtype)
            products = may_multiply and derived.squared_gap is not None
            self.loops[side] = backward_loop(derived, dtype, products)
            self.param_buffers[side] = derived.parameters.to_buffer(metric.values, dtype)
        self.forward = {
            leaf: DirectRoute(BoundMetric(formula, metric.values), dtype, width)
            for loop in self.loops.values()
            for leaf, formula in loop.backward.inputs.items()
            if not (leaf == DISTANCE and has_distances)
        }
        work = max(loop.term_cost for loop in self.loops.values())
        self.pair_ns = 1 + 0.004 * max(width * dtype.itemsize, 32) * work
        self.pair_ns += sum(route.pair_ns for route in self.forward.values())
        self.row_ns = self.prepare.row_ns + 10 + width / 4
        self.pair_bytes = (2 + len(self.forward)) * dtype.itemsize
        self.row_bytes = self.prepare.row_bytes + 32 * (max(width, n_features) + 16)

    def add(
        self,
        side: str,
        x: np.ndarray,
        y: np.ndarray,
        accumulators: np.ndarray,
        grad: np.ndarray,
        distances: np.ndarray | None = None,
    ) -> None:
        """Add the pairs of two prepared blocks to the ``accumulators`` of one of them."""
        loop, pairs = self.loops[side], [grad]
        for leaf in loop.backward.inputs:
            if leaf in self.forward:
                pairs.append(np.empty((max(len(x), len(y)), *grad.shape[-2:]), grad.dtype))
                self.forward[leaf].store(x, y, (0, 0, pairs[-1], Layout.FULL, 0))
            else:
                assert distances is not None
                pairs.append(distances)
        loop(x, y, self.param_buffers[side], accumulators, pairs)

    def reads_distances(self, side: str) -> bool:
        return DISTANCE in self.loops[side].backward.inputs and DISTANCE not in self.forward


def unfolded(
    condensed: np.ndarray, n: int, rows: slice, columns: slice, dtype: np.dtype
) -> np.ndarray:
    """A block of each item's square of side ``n``, with zeros on and below the diagonal."""
    new = np.empty if rows.stop <= columns.start else np.zeros
    out = new((len(condensed), length(rows), length(columns)), dtype)
    unfold_loop(condensed.dtype, dtype)((condensed, n, rows.start, columns.start, out))
    return out
