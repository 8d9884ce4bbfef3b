"""The request behind the silhouette: each row's sum of distances to each cluster, and its score."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skdist._core.problem import Problem
from skdist._core.requests import Reduction, Run
from skdist._utils.options import FLOAT64


@dataclass(frozen=True, eq=False)
class Silhouette(Reduction):
    """The result has shape (rows, labelings). The clusters of all labelings are numbered in turn.

    Attributes
    ----------
    of_rows, of_columns : the cluster of each, of shape (labelings, rows or columns).
    sizes : the rows in each cluster.
    starts : each labeling's first cluster.
    is_partial : whether the result is the sums, of shape (rows, clusters).
    """

    of_rows: np.ndarray
    of_columns: np.ndarray
    sizes: np.ndarray
    starts: np.ndarray
    dtype: np.dtype
    skip_self: bool = True
    is_partial: bool = False

    @classmethod
    def of(cls, labelings: np.ndarray, dtype: np.dtype) -> Silhouette:
        """``labelings`` has shape (labelings, rows), and any labels that can be sorted."""
        clusters, sizes = np.empty(labelings.shape, np.int64), []
        for labels, numbers in zip(labelings, clusters):
            try:
                _, numbers[:], counts = np.unique(labels, return_inverse=True, return_counts=True)
            except TypeError:
                kinds = ", ".join(sorted({type(label).__name__ for label in labels}))
                raise TypeError(
                    f"labels must be all numbers or all strings, got {kinds}."
                ) from None
            if not 1 < len(counts) < len(labels):
                raise ValueError(
                    f"Number of labels is {len(counts)}. Valid values are 2 to n_samples - 1 "
                    "(inclusive)."
                )
            sizes.append(counts)
        starts = np.cumsum([0, *map(len, sizes[:-1])])
        clusters += starts[:, None]
        return cls(clusters, clusters, np.concatenate(sizes), starts, dtype)

    def shape(self, problem: Problem) -> tuple[int, ...]:
        return problem.n_rows, len(self.sizes if self.is_partial else self.starts)

    def dtypes(self, problem: Problem) -> tuple[np.dtype, ...]:
        return (FLOAT64 if self.is_partial else self.dtype,)

    def distances_in(self, result: Any) -> Any:
        return result

    def from_sums(self, sums: np.ndarray, rows: slice) -> np.ndarray:
        """The result for some rows, from their sums of shape (rows, clusters)."""
        if self.is_partial:
            return sums
        own = self.of_rows[:, rows].T
        with np.errstate(all="ignore"):
            inside = np.take_along_axis(sums, own, 1) / (self.sizes[own] - 1)
            means = sums / self.sizes
            np.put_along_axis(means, own, np.inf, 1)
            nearest = np.minimum.reduceat(means, self.starts, axis=1)
            scores = (nearest - inside) / np.maximum(inside, nearest)
            # By convention a row that is alone in its cluster scores 0, and so does 0 / 0.
            return np.where((self.sizes[own] == 1) | (inside == nearest), 0, scores).astype(
                self.dtype
            )

    def for_block(self, rows: slice, columns: slice) -> Silhouette:
        return replace(self, of_rows=self.of_rows[:, rows], of_columns=self.of_columns[:, columns])

    def on_columns(self, run: Run, columns: slice, is_diagonal: bool) -> Any:
        return run(replace(self, skip_self=is_diagonal, is_partial=True))

    def merge(self, *parts: Any) -> Any:
        return np.sum(parts, axis=0)

    def finish(self, merged: Any) -> Any:
        return self.from_sums(merged, slice(None))
