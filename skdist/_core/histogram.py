"""The request behind ``pairwise_histogram``."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from skdist._core.pair_weights import SplitWeights, split_weights
from skdist._core.problem import Problem
from skdist._core.requests import Request, with_arrays_mapped
from skdist._inputs.devices import on_host
from skdist._metrics.parameters import as_floats
from skdist._utils.chunking import of_items
from skdist._utils.compare import rounded_down
from skdist._utils.options import FLOAT64

if TYPE_CHECKING:
    from skdist._inputs.types import Array, ArrayInput

_ROUNDING_MARGIN = 4
"""The part of a bin that is given up for the rounding of the test itself, in units of eps.

The kernel rounds once when it measures a position from its bin's middle, and ``half_width`` is
rounded once. Each error is below eps, as both numbers are below 1. The rest is a margin.
"""


def check_edges(bins: ArrayInput) -> np.ndarray:
    """Return ``bins`` as float64 edges, or raise ValueError if they do not increase."""
    edges = as_floats("bins", bins)
    if edges.ndim != 1 or len(edges) < 2:
        raise ValueError(
            f"bins must hold two or more edges, got shape {edges.shape}. For n bins of one width, "
            "pass np.linspace(low, high, n + 1)."
        )
    rises = edges[1:] > edges[:-1]
    if not rises.all():
        index = rises.argmin() + 1
        raise ValueError(
            f"bins must increase, but the edge at index {index} is {edges[index]}, after "
            f"{edges[index - 1]}."
        )
    return edges


class KernelBins(NamedTuple):
    """The bins of a histogram as the kernels take them, in the dtype of the distances.

    Attributes
    ----------
    edges : ndarray of shape (n_bins + 1,)
        The lowest number of that dtype in each bin, and then the highest in the last bin.
    scale : ndarray of shape (1,)
        The bins in a unit of distance. The *position* of a value is ``(value - edges[0]) * scale``.
    half_width : ndarray of shape (1,)
        A value whose position is less than this away from k + 0.5 is sure to lie in bin k. It is
        negative or NaN if the bins are too uneven for that ever to be sure.
    """

    edges: np.ndarray
    scale: np.ndarray
    half_width: np.ndarray


@dataclass(frozen=True, eq=False)
class Histogram(Request):
    """The number of pairs in each bin, or the sum of their weights, over all items of the batch.

    Attributes
    ----------
    edges : ndarray of shape (n_bins + 1,)
        The increasing edges. A bin holds its lower edge, and the last holds its upper edge too.
    is_upper : bool
        Whether only the pairs i < j count.
    row_weights, column_weights : arrays of shape (..., rows) and (..., columns), or None
        If they are given, a pair counts as the product of its two. Their batch axes broadcast to
        those of the problem. For the CUDA engine, each may be on its GPU.
    """

    edges: np.ndarray
    is_upper: bool
    row_weights: Array | None = None
    column_weights: Array | None = None

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the result."""
        return np.dtype(np.int64) if self.row_weights is None else FLOAT64

    @property
    def n_bins(self) -> int:
        return len(self.edges) - 1

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return (self.n_bins,)

    def for_item(self, index: tuple[int, ...]) -> Histogram:
        if self.row_weights is None or self.column_weights is None:
            return self
        return replace(
            self,
            row_weights=of_items(self.row_weights, 1, index),
            column_weights=of_items(self.column_weights, 1, index),
        )

    def for_block(self, rows: slice, columns: slice) -> Histogram:
        """Return the request for a block, which lies on the diagonal or wholly off it."""
        for_block = replace(self, is_upper=self.is_upper and rows == columns)
        if self.row_weights is None or self.column_weights is None:
            return for_block
        return replace(
            for_block,
            row_weights=self.row_weights[..., rows],
            column_weights=self.column_weights[..., columns],
        )

    def on_host(self) -> Histogram:
        return with_arrays_mapped(self, on_host)

    def split_weights(self) -> tuple[SplitWeights, SplitWeights] | None:
        """Return the weights of the rows and of the columns as the kernels take them, if any."""
        if self.row_weights is None or self.column_weights is None:
            return None
        rows = split_weights(self.row_weights)
        if self.column_weights is self.row_weights:
            return rows, rows
        return rows, split_weights(self.column_weights)

    def kernel_bins(self, dtype: np.dtype, relative_error: float = 0.0) -> KernelBins:
        """Return bins that sort the numbers of that dtype exactly as the float64 edges do.

        The ``half_width`` allows for values that have this ``relative_error``, and an absolute one
        of the smallest normal number.
        """
        lower_edges = -rounded_down(-self.edges[:-1], dtype)  # These are rounded up.
        edges = np.append(lower_edges, rounded_down(self.edges[-1], dtype))
        with np.errstate(all="ignore"):
            scale = dtype.type(self.n_bins / (self.edges[-1] - self.edges[0]))
            # Edge k should have position k. A rounded position never falls as the value grows, so
            # no value of another bin comes further into (k, k + 1) than the worst edge strays.
            positions = (edges - edges[0]) * scale
            worst_stray = abs(positions - np.arange(len(edges))).max()
            half_width = 0.5 - worst_stray - _ROUNDING_MARGIN * np.finfo(dtype).eps
            if relative_error:
                # Twice the error at the farthest edge covers the values just beyond that edge.
                error = relative_error * abs(self.edges).max() + float(np.finfo(dtype).tiny)
                half_width -= 2 * error * float(scale)
            return KernelBins(
                edges=edges,
                scale=np.array([scale], dtype),
                half_width=np.array([half_width], dtype),
            )
